"""The correction that early reports call for, on top of what the calibrator has learned.

A silent forecast of age a is of class k with a chance in proportion to q_k·S_k(a), where S_k is
the share of that class still unreported at that age. Counting silence so gives each cohort a
surprise whose mean is 0 while the forecasts are right, however the delay depends on the outcome.

Several experts turn those surprises into a shift, and `hindsight` learns how far to trust each.
"""

import math

import numpy as np

from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.types import Floats
from driftcal.live.cohorts import (
    AT_ISSUE,
    AT_ISSUE_VARIANCE,
    PER_WINDOW,
    PRESENT,
    REPORTED,
    RING,
    cohort_span,
    is_open,
    reported_in,
)
from driftcal.live.delays import delay_bin
from driftcal.live.ids import Rows
from driftcal.live.shrinkage import EVENTS, EXPECTED, POOL, SURPRISE, VARIANCE, shrink

# The experts: no shift; what is certain without the delays; one step; then the fading means.
NO_SHIFT, CERTAIN, STEP, FADING = range(4)
_MEMORIES = np.array([1.5, 4.0, 12.0, 36.0, 400.0])  # In cohorts.
N_EXPERTS = FADING + _MEMORIES.size
_FADING_SPREAD = 0.5
_FADES = np.exp(-np.arange(PER_WINDOW + 1)[:, None] / _MEMORIES)

# How many cohorts ago a step may have come.
_STEP_AGES = np.array([1, 2, 4, 7, 10, 14, 19, 25, 32, 41, 52, 65, 80, 100, PER_WINDOW + 1])
_STEP_SPREADS = np.array([0.25, 1.0])
_LOG_ODDS_OF_STEP = math.log(0.003)
_LOG_ODDS_OF_OLD_ERROR = math.log(0.03)
_LOG_ODDS_OF_NEW_ERROR = math.log(0.5)

MIN_KNOWN = 10.0
"""With fewer outcomes of a class than this, its delays are taken as unknown."""

_STALL = 3.0
"""When a class misses this many reports in a row, further silence is put down to its feed."""

_ALL_EVENTS = POOL  # A fifth sum: the pool's events, however little is yet known of them.


@kernel
def propose(
    shifts: Floats,
    ring: Rows,
    sums: Floats,
    heard: Floats,
    now: int,
    window: int,
    silence: Floats,
    known: Floats,
    is_new: bool,
) -> int:
    """Write each expert's shift of each class, and return how many reports they rest on.

    `is_new` says that the model is little tried, which makes an error likelier.
    """
    n_classes, span = sums.shape[1], cohort_span(window)
    since_step = np.zeros((n_classes, _STEP_AGES.size, POOL + 1))
    fading = np.zeros((n_classes, _MEMORIES.size, POOL + 1))
    # For each age in cohorts: its forecasts, and those of them still silent.
    events, silent = np.zeros(PER_WINDOW + 1), np.zeros(PER_WINDOW + 1)
    cohort, step = np.empty((n_classes, POOL + 1)), 0
    stalled, still_silent = np.empty(n_classes), np.empty(n_classes)
    for k in range(n_classes):
        stalled[k] = _stalled_for(k, ring, sums, now - heard[k], window)
    for age in range(PER_WINDOW + 1):
        number = now // span - age
        step += age >= _STEP_AGES[step]
        if is_open(ring, number, span, now - window):
            place = number % RING
            events[age] = ring[place]["events"]
            silent[age] = max(events[age] - reported_in(sums, place), 0.0)
            waited = now - number * span - ring[place]["lateness"] / events[age]
            for k in range(n_classes):
                listened = waited - stalled[k]
                still_silent[k] = silence[delay_bin(listened / window), k] if listened >= 0 else 1.0
            _pool_cohort(cohort, sums[place], events[age], silent[age], still_silent)
            for k in range(n_classes):
                for column in range(POOL + 1):
                    since_step[k, step, column] += cohort[k, column]
                    for memory in range(_MEMORIES.size):
                        fading[k, memory, column] += _FADES[age, memory] * cohort[k, column]
    for k in range(n_classes):
        shifts[k, CERTAIN] = _certain_shift(k, sums, now // span, events, silent, cohort[k])
        if known[k] < MIN_KNOWN:
            for expert in range(STEP, N_EXPERTS):
                shifts[k, expert] = shifts[k, CERTAIN]
            continue
        shifts[k, STEP] = _step_shift(since_step[k], known[k], is_new)
        for memory in range(_MEMORIES.size):
            _discount(fading[k, memory], known[k])
            shifts[k, FADING + memory] = shrink(fading[k, memory], _FADING_SPREAD)[0]
    return int(events.sum() - silent.sum())


@loop_kernel
def _stalled_for(k: int, ring: Rows, sums: Floats, quiet: float, window: int) -> float:
    """How much of the time that a class has been `quiet` is put down to its feed."""
    if quiet <= 0.0:
        return 0.0
    expected = 0.0
    for place in range(RING):
        if ring[place]["events"]:
            expected += sums[place, k, PRESENT]
    return max(quiet - _STALL * window / expected, 0.0) if expected > 0.0 else 0.0


@loop_kernel
def _pool_cohort(
    pools: Floats, sums: Floats, events: float, silent: float, silence: Floats
) -> None:
    """Write one cohort's pool for each class, scaled by the share of its information now in.

    That share is Var(E[y | reports so far]) / Var(y).
    """
    foreseen_silent = 0.0
    for k in range(len(pools)):
        foreseen_silent += sums[k, PRESENT] * silence[k]
    for k in range(len(pools)):
        expected = sums[k, PRESENT]
        rate = expected / events
        if_silent = expected * silence[k] / foreseen_silent if foreseen_silent else rate
        surprise = sums[k, REPORTED] + silent * if_silent - expected
        whole = expected * (1.0 - rate)
        hidden = min(silent, foreseen_silent) * if_silent * (1.0 - if_silent)
        told = 1.0 - hidden / whole if whole > max(hidden, 0.0) else 0.0
        pools[k, EVENTS], pools[k, EXPECTED] = told * events, told * expected
        pools[k, VARIANCE] = told * _present_variance(sums[k], events)
        pools[k, SURPRISE], pools[k, _ALL_EVENTS] = surprise if told else 0.0, events


@loop_kernel
def _present_variance(sums: Floats, events: float) -> float:
    """Σq·(1 - q) for one class of a cohort, as the calibrator would have it now."""
    then, now = sums[AT_ISSUE], sums[PRESENT]
    alike = then * (events - then)
    return sums[AT_ISSUE_VARIANCE] * now * (events - now) / alike if alike > 0.0 else 0.0


@loop_kernel
def _discount(pool: Floats, known: float) -> None:
    """Weaken a pool for the error in delays that were learned from only `known` outcomes."""
    if pool[EVENTS] > 0.0:
        doubt = (pool[_ALL_EVENTS] / pool[EVENTS] - 1.0) / known
        kept = 1.0 / (1.0 + pool[VARIANCE] * max(doubt, 0.0))
        for column in range(POOL):
            pool[column] *= kept


@loop_kernel
def _step_shift(pools: Floats, known: float, is_new: bool) -> float:
    """The posterior mean shift, if the level has stepped at most once, and probably not at all.

    `pools` are the spans between the ages at which it may have. The last step is before them all.
    """
    last = len(pools) - 1
    for step in range(last):
        for column in range(POOL + 1):
            pools[step + 1, column] += pools[step, column]
    best, total, weighted = 0.0, 1.0, 0.0  # Sums of exp(log odds - best), from no step at all.
    of_error = _LOG_ODDS_OF_NEW_ERROR if is_new else _LOG_ODDS_OF_OLD_ERROR
    for step in range(last + 1):
        _discount(pools[step], known)
        for spread in _STEP_SPREADS:
            shift, log_odds = shrink(pools[step], spread)
            log_odds += of_error if step == last else _LOG_ODDS_OF_STEP
            if log_odds > best:
                rebase = math.exp(best - log_odds)
                best, total, weighted = log_odds, total * rebase, weighted * rebase
            odds = math.exp(log_odds - best)
            total += odds
            weighted += odds * shift
    return weighted / total


@loop_kernel
def _certain_shift(
    k: int, sums: Floats, newest: int, sizes: Floats, silences: Floats, pool: Floats
) -> float:
    """The shift that is called for whatever the silent outcomes turn out to be.

    Young cohorts are mostly silent, which hides an error, so up to half of the events are left
    out if that makes it plainer.
    """
    events = expected = variance = reported = silent = plainest = 0.0
    all_events = sizes.sum()
    for age in range(PER_WINDOW, -1, -1):
        if sizes[age]:
            cohort = sums[(newest - age) % RING, k]
            events += sizes[age]
            silent += silences[age]
            expected += cohort[PRESENT]
            reported += cohort[REPORTED]
            variance += _present_variance(cohort, sizes[age])
            surprise = min(max(expected, reported), reported + silent) - expected
            if 2 * events >= all_events and surprise * surprise > plainest * events:
                plainest = surprise * surprise / events
                pool[EVENTS], pool[EXPECTED] = events, expected
                pool[VARIANCE], pool[SURPRISE] = variance, surprise
    if not plainest:
        return 0.0
    shift, evidence = shrink(pool, _STEP_SPREADS[-1])
    return shift / (1.0 + math.exp(-evidence - _LOG_ODDS_OF_OLD_ERROR))
