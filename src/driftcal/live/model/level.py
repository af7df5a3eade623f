"""The shift in a version's level that early reports call for, beyond what its curve has learned.

A silent forecast is of class k with a chance in proportion to q_k·(1 - F_k). Counting silence so
gives each cohort a surprise whose mean is 0 while the forecasts are right, however the delay
depends on the outcome. Several experts turn the surprises into a shift, and `hindsight` mixes them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence import cohorts as sums_of
from driftcal.live.evidence.cohorts import time_of, worth_of
from driftcal.live.model.changepoints import (
    ALL_EVENTS,
    LOG_ODDS_OF_ERROR,
    N_BLOCKS,
    SPREADS,
    block_of,
    discount,
    latest_error,
)
from driftcal.live.model.delays import MIN_KNOWN
from driftcal.live.model.shrinkage import EVENTS, EXPECTED, POOL, SURPRISE, VARIANCE, shrink
from driftcal.live.settings import PER_WINDOW
from driftcal.live.table import Records

# The experts: no shift; what is certain without the delays; steps; then the fading means.
NO_SHIFT, CERTAIN, STEPS, FADING = range(4)
_MEMORIES = np.array([1.5, 4.0, 12.0, 36.0, 400.0])  # In periods.
N_EXPERTS = FADING + _MEMORIES.size
_FADING_SPREAD, _TOLD_MUCH = 1.0, 0.25

_BLOCKS_ALIKE = 3.0  # An error in the delays is shared by about this many neighbours.
_STEPS_PER_PERIOD = 8e-4  # Of each size.
_LOG_ODDS_AT_RELEASE = math.log(0.15)
_LOG_ODDS_IF_NEW = math.log(0.5)  # Of an error in a version that is little tried.

_ALIKE = 0.6  # The least information of a class, as a share of the most.

_SILENT = POOL  # In place of `ALL_EVENTS`, in the blocks of what is certain.


class Readings(NamedTuple):
    """The cohorts, with what the model has noted of each slot."""

    cohorts: Records
    active: Ints
    sums: Floats
    expected: Floats  # By class, as the curve would have it now.
    trusted: Floats  # See `Feed`.
    due: Floats
    is_unheard: NDArray[np.bool_]


class Lineage(NamedTuple):
    """A version and its forerunners, newest first, and until when each one's cohorts count."""

    serials: Ints
    until: Ints


@loop_kernel
def surprise_of(
    pools: Floats, events: float, expected: Floats, reported: Floats, shares: Floats
) -> None:
    """Write one cohort's pool for each class, scaled by the share of its information now in.

    That share is Var(E[y | reports so far]) / Var(y). On entry, pools hold the whole variance.
    """
    silent, foreseen_silent = events, 0.0
    for k in range(len(pools)):
        silent -= reported[k]
        foreseen_silent += expected[k] * (1.0 - shares[min(k, shares.size - 1)])
    silent = max(silent, 0.0)
    for k in range(len(pools)):
        rate, unreported = expected[k] / events, 1.0 - shares[min(k, shares.size - 1)]
        if_silent = expected[k] * unreported / foreseen_silent if foreseen_silent else rate
        whole = expected[k] * (1.0 - rate)
        hidden = min(silent, foreseen_silent) * if_silent * (1.0 - if_silent)
        told = 1.0 - hidden / whole if whole > max(hidden, 0.0) else 0.0
        pools[k, SURPRISE] = reported[k] + silent * if_silent - expected[k] if told else 0.0
        pools[k, EVENTS], pools[k, EXPECTED] = told * events, told * expected[k]
        pools[k, VARIANCE], pools[k, ALL_EVENTS] = told * pools[k, VARIANCE], events


@with_fixed_types
@kernel
def propose(
    shifts: Floats,
    readings: Readings,
    lineage: Lineage,
    known: Floats,
    is_new: bool,
    latest: int,
    window: int,
) -> None:
    """Write each expert's shift of each class. Ages are counted back from `latest`."""
    n_classes, n_blocks = len(shifts), N_BLOCKS + lineage.serials.size
    early, certain = np.zeros((2, n_classes, n_blocks, POOL + 1))
    depths, ages = np.full(n_blocks, -1), np.zeros(n_blocks)
    _gather(early, certain, depths, ages, readings, lineage, latest, window)
    log_odds, n_used = np.empty(n_blocks), 0
    for block in range(n_blocks):
        if depths[block] >= 0:
            is_release = n_used > 0 and depths[block] != depths[n_used - 1]
            gap = ages[n_used - 1] - ages[block] if n_used else 1.0
            log_odds[n_used] = math.log(_STEPS_PER_PERIOD * max(gap, 1.5))
            if is_release:
                log_odds[n_used] = _LOG_ODDS_AT_RELEASE
            depths[n_used], ages[n_used] = depths[block], ages[block]
            for k in range(n_classes):
                for column in range(POOL + 1):
                    early[k, n_used, column] = early[k, block, column]
            n_used += 1
    log_odds[0] = _LOG_ODDS_IF_NEW if is_new else LOG_ODDS_OF_ERROR
    pool = np.empty(POOL + 1)
    for k in range(n_classes):
        shift = _certain_shift(certain[k], pool)
        for expert in range(CERTAIN, N_EXPERTS):
            shifts[k, expert] = shift
        if known[k] >= MIN_KNOWN:
            blocks = early[k, :n_used]
            for i, memory in enumerate(_MEMORIES):
                shifts[k, FADING + i] = _fading_shift(blocks, ages, memory, known[k], pool)
            for block in range(n_used):
                discount(blocks[block], known[k] / _BLOCKS_ALIKE)
            shifts[k, STEPS] = latest_error(blocks, log_odds)


@kernel
def _gather(
    early: Floats,
    certain: Floats,
    depths: Ints,
    ages: Floats,
    readings: Readings,
    lineage: Lineage,
    latest: int,
    window: int,
) -> None:
    """Sum a lineage's cohorts into blocks, oldest first. No block spans a release."""
    pools, shares = np.empty((len(early), POOL + 1)), np.empty(readings.due.shape[1])
    for slot in readings.active:
        cohort, depth = readings.cohorts[slot], 0
        while depth < lineage.serials.size and lineage.serials[depth] != cohort["version"]:
            depth += 1
        events, worth, age = cohort["weight"], worth_of(cohort), latest - time_of(cohort)
        if depth == lineage.serials.size or cohort["start"] > lineage.until[depth]:
            continue
        if events < 1e-9 or readings.is_unheard[slot]:
            continue
        block = depths.size - 1 - block_of(age, window) - depth
        sums, expected, silent = readings.sums[slot], readings.expected[slot], events
        for channel in range(shares.size):
            shares[channel] = readings.due[slot, channel] / cohort["rows"]
        for k in range(len(pools)):
            silent -= sums[k, sums_of.REPORTED]
        for k in range(len(pools)):
            pools[k, VARIANCE] = variance_at(sums[k], expected[k], events)
            own = certain[k, block]
            own[EVENTS] += worth * events
            own[EXPECTED] += worth * expected[k]
            own[VARIANCE] += worth * pools[k, VARIANCE]
            own[SURPRISE] += worth * (sums[k, sums_of.REPORTED] - expected[k])
            own[_SILENT] += worth * max(silent, 0.0)
        surprise_of(pools, events, expected, readings.trusted[slot], shares)
        _level_out(pools)
        for k in range(len(pools)):
            for column in range(POOL + 1):
                early[k, block, column] += worth * pools[k, column]
        depths[block] = depth
        part = worth * events / early[0, block, ALL_EVENTS]
        ages[block] += part * (max(age, 0.0) * PER_WINDOW / window - ages[block])


@formula
def _level_out(pools: Floats) -> None:
    """Give every class much of the information of the best-known one.

    More of a quick class means fewer of each slow one. Over a slow class's own slight information,
    that small surprise would be a great fall, and the one error would be corrected several times.
    """
    most = 0.0
    for pool in pools:
        most = max(most, pool[EVENTS])
    for pool in pools:
        if 0.0 < pool[EVENTS] < _ALIKE * most:
            scale = _ALIKE * most / pool[EVENTS]
            for column in (EVENTS, EXPECTED, VARIANCE):
                pool[column] *= scale


@formula
def variance_at(sums: Floats, expected: float, events: float) -> float:
    """Σq·(1 - q) for one class of a cohort, if its forecasts were moved to sum to `expected`."""
    alike = sums[sums_of.EXPECTED] * (events - sums[sums_of.EXPECTED])
    moved = max(expected * (events - expected), 0.0)
    return float(sums[sums_of.VARIANCE] * moved / alike) if alike > 0.0 else 0.0


@formula
def _fading_shift(blocks: Floats, ages: Floats, memory: float, known: float, pool: Floats) -> float:
    """The shrunk mean of the blocks, each weighted by exp(-age / memory).

    Ages count from the youngest block that has told much, so that long delays leave short memories
    something to remember.
    """
    youngest = 0.0
    for block in range(len(blocks)):
        if blocks[block, EVENTS] >= _TOLD_MUCH * blocks[block, ALL_EVENTS]:
            youngest = ages[block]
    for column in range(POOL + 1):
        pool[column] = 0.0
    for block in range(len(blocks)):
        fade = math.exp(-max(ages[block] - youngest, 0.0) / memory)
        for column in range(POOL + 1):
            pool[column] += fade * blocks[block, column]
    discount(pool, known)
    return shrink(pool, _FADING_SPREAD)[0]


@formula
def _certain_shift(blocks: Floats, pool: Floats) -> float:
    """The shift that is called for whatever the silent outcomes turn out to be.

    Young cohorts are mostly silent, which hides an error, so up to half of the events are left
    out if that makes it plainer.
    """
    all_events = events = expected = variance = least = silent = plainest = 0.0
    for block in blocks:
        all_events += block[EVENTS]
    for block in blocks:
        events, expected = events + block[EVENTS], expected + block[EXPECTED]
        variance, least = variance + block[VARIANCE], least + block[SURPRISE]
        silent += block[_SILENT]
        surprise = min(max(0.0, least), least + silent)
        if 2 * events >= all_events and surprise * surprise > plainest * events:
            plainest = surprise * surprise / events
            pool[EVENTS], pool[EXPECTED] = events, expected
            pool[VARIANCE], pool[SURPRISE] = variance, surprise
    if not plainest:
        return 0.0
    shift, evidence = shrink(pool, SPREADS[-1])
    return shift / (1.0 + math.exp(-evidence - LOG_ODDS_OF_ERROR))
