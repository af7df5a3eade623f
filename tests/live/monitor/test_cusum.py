"""The test itself, against its bound and against known change points."""

import numpy as np
import pytest
from scipy.special import expit

from driftcal.live.monitor.cusum import N_CHARTS, RUN, TEST
from driftcal.live.monitor.steps import HIGHER, OF_CELLS, WHOLE, Battery, Evidence, run_tests

EVENTS, RATE = 400, 0.2


def runs_of(errors, threshold=7.0, tolerance=0.1, seed=0):
    """The runs of the whole, as (sign, since, until), given each step's true error in log-odds."""
    n, rng = len(errors), np.random.default_rng(seed)
    observed = rng.binomial(EVENTS, expit(np.log(RATE / (1 - RATE)) + np.asarray(errors)))
    tables = (np.ones((2, n, 1)) * np.c_[x] for x in ([RATE], [EVENTS], observed - EVENTS * RATE))
    evidence = Evidence(np.arange(n), np.arange(n, dtype=float), np.ones(n), *tables)
    state = np.zeros((HIGHER + 1, 2, 1, 2), TEST)[:, 0]
    tests = Battery(state, np.zeros((OF_CELLS, 2, 2, 2)), np.zeros(2))
    slots, zeros = np.full((n, 1), WHOLE), np.zeros(n, np.int64)
    limits = np.full(OF_CELLS, threshold), tolerance, 32.0
    ended = run_tests(tests, evidence, slots, zeros, zeros[:3], *limits, np.empty(999, RUN))
    found = ended[(ended["slot"] == WHOLE) & (ended["about"] == 0)][["sign", "since", "until"]]
    last = state[WHOLE, 0, 0]
    return found.tolist() + [(last["sign"], last["since"], None)] * bool(last["sign"])


@pytest.mark.parametrize(("tolerance", "error"), [(0.0, 0.0), (0.2, 0.2), (0.2, -0.2)])
def test_false_runs_are_within_the_bound_even_at_the_edge_of_the_tolerance(tolerance, error):
    threshold = np.log(N_CHARTS / 0.1)
    n_false = sum(bool(runs_of([error] * 500, threshold, tolerance, seed)) for seed in range(300))
    assert n_false <= 30


def test_an_error_within_the_tolerance_stays_quiet_however_long():
    assert not runs_of([0.09] * 20_000)
    assert runs_of([0.09] * 20_000, tolerance=0.0)


def test_each_change_is_dated():
    errors = np.repeat([0, 0.7, 0, -0.7, -2.5], [300, 60, 300, 300, 20])
    signs, starts, ends = zip(*runs_of(errors), strict=True)
    assert signs == (1, -1, -1)
    assert starts == pytest.approx([300, 660, 960], abs=2)
    assert ends == pytest.approx([360, 960, None], abs=2)


def test_a_slight_error_that_was_always_there_is_dated_to_the_start():
    assert sum(runs_of([-0.25] * 200, seed=seed)[0][1] == 0 for seed in range(50)) >= 47


def test_one_wrong_step_is_enough_in_a_steady_stream_and_not_in_a_bursty_one():
    steady, bursty = np.zeros(300), np.random.default_rng(1).normal(0, 0.6, 300)
    steady[250] = bursty[250] = 1.3
    assert runs_of(steady) == [(1, 250, 251)]
    assert not runs_of(bursty)
