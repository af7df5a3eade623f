import copy
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import driftcal
from driftcal import RunningSummary
from driftcal.core import grid
from driftcal.core.state.saveable import restore, state_of
from tests.metrics import samples


def summary_of(*rows):
    summary = RunningSummary()
    summary.add(*rows)
    return summary


def figures(summary):
    names = "n_rows", "weight", "observed", "expected", "log_loss", "brier", "ece"
    return [getattr(summary, name) for name in names]


@pytest.mark.parametrize(
    ("rows", "ece"),
    [
        (samples.binary(slope=0.8), driftcal.expected_calibration_error),
        (samples.multiclass(sharpening=1.2), driftcal.top_label_ece),
    ],
)
def test_scores_equal_the_exact_functions(rows, ece):
    w = samples.repeats(len(rows[0]))
    summary = summary_of(*rows, w)
    exact = driftcal.log_loss(*rows, w), driftcal.brier_score(*rows, w), ece(*rows, sample_weight=w)
    assert (summary.log_loss, summary.brier, summary.ece) == pytest.approx(exact, rel=1e-12)
    assert (summary.n_rows, summary.weight) == (len(w), w.sum())


def test_ece_is_exact_on_and_around_every_edge():
    edges = np.concatenate([grid.EDGES, np.linspace(0, 1, 21), np.arange(21) / 20])
    p = np.concatenate([np.nextafter(edges, 0), edges, np.nextafter(edges, 1)]).repeat(3)
    y = np.random.default_rng(0).random(p.size) < p
    summary, exact = summary_of(y, p), driftcal.expected_calibration_error(y, p)
    assert summary.ece == pytest.approx(exact, rel=1e-12)
    pooled = driftcal.reliability_curve(*summary.pooled(), bins="even", n_bins=20)
    assert np.array_equal(
        pooled.count, driftcal.reliability_curve(y, p, bins="even", n_bins=20).count
    )


@pytest.mark.parametrize("centre", [0.0, -2.0, -7.0])
def test_pooled_rows_stay_within_their_documented_error(centre):
    y, p = samples.binary(200_000, slope=0.8, intercept=0.3, centre=centre)
    pooled = summary_of(y, p).pooled()
    assert len(pooled.weights) <= 205
    for metric, error in [
        (lambda *rows: driftcal.observed_over_expected(*rows).value, 1e-12),
        (lambda *rows: driftcal.calibration_intercept(*rows).value, 0.002),
        (lambda *rows: driftcal.calibration_slope(*rows).value, 0.005),
        (driftcal.smooth_ece, 0.001),
    ]:
        assert metric(*pooled) == pytest.approx(metric(y, p), abs=error)


def test_batching_changes_no_bit():
    y, p = samples.binary(1000)
    summary = RunningSummary()
    for rows in np.split(np.arange(1000), [1, 2, 2, 37, 600]):
        summary.add(y[rows], p[rows])
    assert figures(summary) == figures(summary_of(y, p))


def test_merging_is_adding():
    y, p = samples.binary(900)
    a, b, c = (summary_of(y[rows], p[rows]) for rows in np.split(np.arange(900), 3))
    before = figures(a)
    assert figures(a + b) == figures(b + a)
    assert figures(a + RunningSummary()) == before
    for merged in ((a + b) + c, a + (b + c), sum([a, b, c])):
        assert figures(merged) == pytest.approx(figures(summary_of(y, p)), rel=1e-12)
    sum([a]).add(1, 0.5)
    assert figures(a) == before


def test_an_empty_summary_has_no_scores():
    for summary in (summary_of([], []), summary_of([1], [0.5], [0])):
        assert all(map(math.isnan, (summary.log_loss, summary.brier, summary.ece)))


def test_a_refused_batch_leaves_no_trace():
    summary = summary_of(*samples.binary(50))
    before = figures(summary)
    with pytest.raises(ValueError, match=r"y_pred\[1\] is nan"):
        summary.add([0, 1], [0.5, np.nan])
    with pytest.raises(ValueError, match="cannot add 4-class forecasts to a summary of binary"):
        summary.add(*samples.multiclass(5))
    with pytest.raises(ValueError, match="cannot add 4-class"):
        summary + summary_of(*samples.multiclass(5))
    assert figures(summary) == before


def test_it_saves_and_copies_in_a_fixed_size(tmp_path):
    small, large = (summary_of(*samples.multiclass(rows)) for rows in (10, 50_000))
    driftcal.save(large, tmp_path / "summary")
    for twin in (driftcal.load(tmp_path / "summary"), copy.deepcopy(large)):
        assert (figures(twin), twin.n_classes) == (figures(large), 4)
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 8 < 6000


def test_format_1_still_opens():
    saved = driftcal.load(Path(__file__).parent / "fixtures" / "summary-1.driftcal")
    fresh = summary_of([1, 0, 0.5], [0.2, 0.2, 0.75], [1, 2, 3])
    assert figures(saved) == pytest.approx(figures(fresh), rel=1e-14)
    assert np.array(saved.pooled()) == pytest.approx(np.array(fresh.pooled()))


@pytest.mark.parametrize("pieces", [np.zeros((3, 3)), np.full((205, 3), -1.0)])
def test_a_damaged_state_is_refused(pieces):
    state = state_of(RunningSummary())
    with pytest.raises(driftcal.StateError, match="pieces"):
        restore(replace(state, arrays=state.arrays | {"pieces": pieces}))
