"""Adding rows up by subgroup and step of time, for the test.

All traffic and each version are compared with what was forecast. A value of context is tested
against its parent: the same version's rows in the same step, as in the test of Mantel
and Haenszel. So is the higher half of the forecasts, which shows whether their spread is right.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.mathematics import scale_odds
from driftcal.core.types import Floats, Ints
from driftcal.live.monitor.cusum import (
    EVENTS,
    EXPECTED,
    FORECASTS,
    OBSERVED,
    OWN,
    TESTED,
    is_enough,
    take_step,
)
from driftcal.live.table import Records

NO_SLOT, WHOLE, HIGHER = range(3)
"""Rows of the table of tests. Versions and cells come after."""

OF_WHOLE, OF_VERSIONS, OF_HIGHER, OF_CELLS = range(4)
"""Families of subgroups. Each group of cells is one."""

_SHARED, _VARIANCE = 3, 4  # After a step's own sums: what its parent's error implies.
_ODDS, _PIVOT, _RESIDUAL, _INFORMATION = range(4)
_LEAST_REST = 0.25
_DESIGN_MEMORY = 0.9  # For each step.


class Evidence(NamedTuple):
    """Rows in order of step. The last three are by scores or forecasts, row and class.

    Attributes:
        sampling: How many events each of a row's events stands for.
        exposure: The effective number of events behind its reports so far. See `early_evidence`.
    """

    steps: Ints
    times: Floats
    sampling: Floats
    forecasts: Floats
    exposure: Floats
    surprise: Floats


class Battery(NamedTuple):
    """The state of all tests.

    Attributes:
        by_slot: By slot, class, and scores or forecasts.
        dispersions: By family, and scores or forecasts.
        design: Two fading sums, whose ratio is the design effect of sampling.
    """

    by_slot: Records
    dispersions: Floats
    design: Floats


def run_tests(
    tests: Battery,
    evidence: Evidence,
    slots: Ints,
    strata: Ints,
    families: Ints,
    thresholds: Floats,
    tolerance: float,
    window: float,
    ended: Records,
) -> Records:
    """Test rows that are in some `slots`, and whose versions are numbered from 0 in `strata`.

    Returns the part of `ended` that holds the runs which ended.
    """
    shape = tests.by_slot.shape
    sums, touched = np.zeros((*shape, _VARIANCE + 1)), np.empty(shape[0], np.int64)
    parents, spans = np.zeros((strata.max() + 1, 4)), np.full((shape[0], 2), np.nan)
    given = slots, strata, families, thresholds, tolerance, window
    return ended[: _run(tests, evidence, *given, ended, sums, touched, spans, parents)]


@with_fixed_types
@loop_kernel
def _run(
    tests: Battery,
    evidence: Evidence,
    slots: Ints,
    strata: Ints,
    families: Ints,
    thresholds: Floats,
    tolerance: float,
    window: float,
    ended: Records,
    sums: Floats,
    touched: Ints,
    spans: Floats,
    parents: Floats,
) -> int:
    start = n_ended = 0
    while start < len(slots):
        stop = start
        while stop < len(slots) and evidence.steps[stop] == evidence.steps[start]:
            stop += 1
        n_touched = _find_touched(touched, spans, slots, evidence.times, start, stop)
        effective_weight = 1.0 / _design_effect(tests.design, evidence, start, stop)
        for k in range(sums.shape[1]):
            for about in range(2):
                _fit_parents(parents, strata, evidence, about, k, start, stop)
                total = _add_rows(sums, slots, parents, strata, evidence, about, k, start, stop)
                for slot in touched[:n_touched]:
                    test, family = tests.by_slot[slot, k, about], families[slot]
                    _add_step(
                        test, sums[slot, k, about], spans[slot], family, total, effective_weight
                    )
                    if not is_enough(test["pending"][TESTED]):
                        continue
                    run, own = ended[n_ended], tests.dispersions[family, about]
                    if take_step(test, own, thresholds[family], tolerance, window, run):
                        run["slot"], run["k"], run["about"] = slot, k, about
                        n_ended = min(n_ended + 1, ended.size - 1)
        for slot in touched[:n_touched]:
            spans[slot, 0] = np.nan
        start = stop
    return n_ended


@formula
def _find_touched(
    touched: Ints, spans: Floats, slots: Ints, times: Floats, start: int, stop: int
) -> int:
    """List the slots that a step's rows are in, and write the first and the last time of each."""
    n = 0
    for i in range(start, stop):
        for g in range(-1, slots.shape[1]):
            slot = slots[i, g] if g >= 0 else HIGHER
            span = spans[slot]
            if slot != NO_SLOT and span[0] != span[0]:
                span[0] = span[1] = times[i]
                touched[n], n = slot, n + 1
            span[0], span[1] = min(span[0], times[i]), max(span[1], times[i])
    return n


@formula
def _design_effect(design: Floats, evidence: Evidence, start: int, stop: int) -> float:
    """A step's own would be least when it had a rare outcome, and so give that more weight."""
    design[0], design[1] = _DESIGN_MEMORY * design[0], _DESIGN_MEMORY * design[1]
    for i in range(start, stop):
        for k in range(evidence.surprise.shape[2]):
            exposure = evidence.exposure[FORECASTS, i, k]
            square = evidence.surprise[FORECASTS, i, k] ** 2 / exposure if exposure > 0.0 else 0.0
            design[0], design[1] = design[0] + square * evidence.sampling[i], design[1] + square
    return float(design[0] / design[1]) if design[1] else 1.0


@formula
def _fit_parents(
    parents: Floats, strata: Ints, evidence: Evidence, about: int, k: int, start: int, stop: int
) -> None:
    """By Newton's method, the factor on each version's odds that its outcomes suggest.

    The pivot is its mean forecast, weighted by the information.
    """
    for parent in parents:
        parent[_ODDS] = 1.0
    for _ in range(8):
        for parent in parents:
            parent[_PIVOT], parent[_RESIDUAL], parent[_INFORMATION] = 0.0, 0.0, 1e-9
        for i in range(start, stop):
            parent, q = parents[strata[i]], evidence.forecasts[about, i, k]
            shared, exposure = scale_odds(q, parent[_ODDS]), evidence.exposure[about, i, k]
            parent[_RESIDUAL] += evidence.surprise[about, i, k] - exposure * (shared - q)
            parent[_INFORMATION] += exposure * shared * (1.0 - shared)
            parent[_PIVOT] += exposure * shared * (1.0 - shared) * q
        largest = 0.0
        for parent in parents:
            step = min(max(parent[_RESIDUAL] / parent[_INFORMATION], -1.5), 1.5)
            parent[_ODDS] *= math.exp(step)
            parent[_PIVOT] /= parent[_INFORMATION]
            largest = max(largest, abs(step))
        if largest < 0.05:
            break


@formula
def _add_rows(
    sums: Floats,
    slots: Ints,
    parents: Floats,
    strata: Ints,
    evidence: Evidence,
    about: int,
    k: int,
    start: int,
    stop: int,
) -> float:
    """Add a step's rows to their slots' sums. Returns the variance of all their outcomes."""
    total = 1e-100
    for i in range(start, stop):
        parent, q = parents[strata[i]], evidence.forecasts[about, i, k]
        shared, exposure = scale_odds(q, parent[_ODDS]), evidence.exposure[about, i, k]
        observed = exposure * q + evidence.surprise[about, i, k]
        variance = exposure * shared * (1.0 - shared)
        total += variance
        for g in range(-int(slots[i, 0] == WHOLE and q > parent[_PIVOT]), slots.shape[1]):
            own = sums[slots[i, g] if g >= 0 else HIGHER, k, about]
            own[EVENTS] += exposure
            own[OBSERVED] += observed
            own[EXPECTED] += exposure * q
            own[_SHARED] += exposure * shared
            own[_VARIANCE] += variance
    return total


@formula
def _add_step(
    test: np.void, sums: Floats, span: Floats, family: int, total: float, effective_weight: float
) -> None:
    """Move a step's sums to a test's. A part varies less about a parent that it is much of."""
    if sums[EVENTS] > 0.0:
        own, tested = test["pending"][OWN], test["pending"][TESTED]
        if not own[EVENTS]:
            test["began"] = span[0]
            test["first"] = test["first"] if test["n_steps"] else span[0]
        test["last"], is_part = span[1], family >= OF_HIGHER
        expected = sums[_SHARED] if is_part else sums[EXPECTED]
        effective_weight /= max(1.0 - sums[_VARIANCE] / total, _LEAST_REST) if is_part else 1.0
        tested[EVENTS] += effective_weight * sums[EVENTS]
        tested[OBSERVED] += effective_weight * sums[OBSERVED]
        tested[EXPECTED] += effective_weight * expected
        for j in range(3):
            own[j] += sums[j]
    for j in range(sums.size):
        sums[j] = 0.0
