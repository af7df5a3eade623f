"""A replay broken down by period, by each column of context and by class."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from driftcal.core.types import Floats, Ints
from driftcal.evaluate.comparison import ratio_in_blocks
from driftcal.evaluate.groups import (
    EXPECTED,
    OBSERVED,
    SQUARED_ERROR,
    WEIGHT,
    Breakdown,
    Sums,
    joined,
)
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.live.monitor.finding import CLASS
from driftcal.metrics.intervals import Estimate, Z, count_ratio, wilson

_MOST_SHOWN, _RANGES = 16, 8
_FEWEST_PERIODS, _MOST_PERIODS = 4, 30
_EVENTS_A_PERIOD = 50
_FAMILY_ERROR_RATE = 0.01  # That any value of a calibrated log is plainly off.
_TRIVIAL, _SWING = 1.05, 1.25  # Errors of a value, and of a period.


class Group(NamedTuple):
    """One value or class, with its observed over expected before and after calibration.

    Attributes:
        is_off: Whether its raw scores are off by more than chance explains, among so many values.
        blocks: Its sums by block of rows.
    """

    name: str
    weight: float
    observed: float
    expected: float
    raw: Estimate
    calibrated: Estimate
    is_off: bool
    blocks: Floats


class Ranking(NamedTuple):
    """The worst values of one column, how many it has, and the edges of its blocks."""

    column: str
    groups: list[Group]
    n_values: int
    edges: Ints


def ratios(sums: Sums) -> list[Estimate]:
    """Observed over expected in each group."""
    fields = ["weight", "observed", "expected", "squared_error"]
    return [count_ratio(*group) for group in sums[fields].tolist()]


def period_cuts(record: ReplayRecord) -> Ints:
    """The block edges that cut a replay into periods of equal rows, fewer if events are rare."""
    raw = record.summaries[RAW]
    if not raw.weight:
        raise ValueError("this replay scored no rows, so there is nothing to show")
    events = min(raw.observed, raw.weight - raw.observed) * raw.n_rows / raw.weight
    wanted = int(np.clip(events / _EVENTS_A_PERIOD, _FEWEST_PERIODS, _MOST_PERIODS))
    n_blocks = record.timeline.edges.size - 1
    return np.unique(np.linspace(0, n_blocks, wanted + 1).round().astype(np.int64))


def periods(record: ReplayRecord, method: str) -> Sums:
    """A method's sums over each period."""
    return joined(record.timeline.blocks(method), period_cuts(record)[:-1])


def significant_errors(record: ReplayRecord) -> list[float]:
    """The raw scores' observed over expected, in each period where it is clearly not 1."""
    found = ratios(periods(record, RAW))
    is_significant = (_is_off(each, len(found)) and minimum_error(each) > _SWING for each in found)
    return [each.value for each in itertools.compress(found, is_significant)]


def rankings(record: ReplayRecord) -> list[Ranking]:
    """One for the classes, and one for each column."""
    columns = ({CLASS: record.classes} if record.class_names else {}) | record.columns
    n_values = sum(len(each.lines) for each in columns.values())
    found = (_ranked(record, column, each, n_values) for column, each in columns.items())
    return [each for each in found if each.groups]


def minimum_error(ratio: Estimate) -> float:
    """The factor by which the interval misses 1, so that a small group does not rank first."""
    return max(ratio.low, 1 / max(ratio.high, 1e-300))


def _bonferroni_factor(n_tests: int) -> float:
    """Bonferroni's factor on a 95% interval."""
    return float(-ndtri(_FAMILY_ERROR_RATE / 2 / max(n_tests, 1)) / Z)


def _is_off(ratio: Estimate, n_tests: int) -> bool:
    margin = ratio.value - ratio.low if ratio.value > 1 else ratio.high - ratio.value
    return abs(ratio.value - 1) > _bonferroni_factor(n_tests) * margin


def _ranked(record: ReplayRecord, column: str, breakdown: Breakdown, n_tests: int) -> Ranking:
    """Values that are off now come first, and then those whose raw scores were furthest off."""
    names, blocks = _values_of(breakdown)
    names = [name.removeprefix("class ") if column == CLASS else name for name in names]
    totals = blocks.sum(axis=0).T
    weight, expected = totals[WEIGHT] + 1e-300, totals[EXPECTED] + 1e-300
    groups = []
    ends = wilson(totals[OBSERVED] / weight, weight / _bonferroni_factor(n_tests) ** 2)
    low, high = (end * weight / expected for end in ends)
    current = (each.where for each in record.findings if each.until is None)
    is_named = np.isin(names, [where[column] for where in current if column in where])
    order = np.lexsort((-np.maximum(low, 1 / (high + 1e-300)), ~is_named))
    for line in order[totals[WEIGHT, order] > 0][:_MOST_SHOWN]:
        own = blocks[:, line].T
        raw, calibrated = (
            ratio_in_blocks(
                own[[WEIGHT, OBSERVED, EXPECTED + side, SQUARED_ERROR + side]], breakdown.edges
            )
            for side in range(2)
        )
        counted = count_ratio(*totals[[WEIGHT, OBSERVED, EXPECTED, SQUARED_ERROR], line])
        is_off = _is_off(counted, n_tests) and minimum_error(raw) > _TRIVIAL
        sums = totals[[WEIGHT, OBSERVED, EXPECTED], line].tolist()
        groups.append(
            Group(names[line], sums[0], sums[1], sums[2], raw, calibrated, bool(is_off), own)
        )
    return Ranking(column, groups, len(names), breakdown.edges)


def _values_of(breakdown: Breakdown) -> tuple[list[str], Floats]:
    """Each value's name, and the sums by block and value. Numbers are joined in ranges."""
    lines, sums = breakdown.lines, breakdown.sums
    numbers = sorted(value for value in lines if isinstance(value, float) and value > -np.inf)
    members = {str(v): [line] for v, line in lines.items() if isinstance(v, str)}
    members |= {"": [lines[-np.inf]]} if -np.inf in lines else {}
    if numbers:
        weights = sums[:, [lines[each] for each in numbers], WEIGHT].sum(axis=0)
        ranges = (weights.cumsum() - weights / 2) * _RANGES // (weights.sum() + 1e-300)
        firsts = np.flatnonzero(np.diff(ranges, prepend=-1) + (len(numbers) <= _MOST_SHOWN))
        for first, stop in itertools.pairwise([*firsts.tolist(), len(numbers)]):
            ends = dict.fromkeys(f"{numbers[each]:,.10g}" for each in (first, stop - 1))
            members[" to ".join(ends)] = [lines[each] for each in numbers[first:stop]]
    names = list(members)
    order = [line for name in names for line in members[name]]
    starts = np.cumsum([0, *(len(members[name]) for name in names)])[:-1]
    return names, np.add.reduceat(sums[:, order], starts, axis=1) if names else sums[:, :0]
