"""Estimates the precision and recall of acting on the forecasts that a stream has served.

Known outcomes are combined with nowcasts of the rest. With many classes, the decision is whether
to accept the top label, so each row has one forecast and one binary outcome.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.nowcast import Pending, chances_of, to_come
from driftcal.live.monitor.periods import members
from driftcal.live.monitor.selection import Selection
from driftcal.live.table import Records
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate, Z
from driftcal.metrics.thresholds import TINY, Performance

if TYPE_CHECKING:
    from driftcal.live.stream import Stream

_UNSEEN_ERROR = 1.0  # In log-odds, for scores at which no outcome is ever observed.
_UNKNOWN = Estimate(math.nan, 0.0, 1.0)
NO_PERFORMANCE = Performance(_UNKNOWN, _UNKNOWN, _UNKNOWN, _UNKNOWN)


class _Rows(NamedTuple):
    """Forecasts as they were served, with their outcomes, or NaN while those are pending."""

    times: Ints
    served: Floats
    outcomes: Floats
    volumes: Floats  # How many events each is,
    weights: Floats  # and how many its outcome stands for. 0 if that will never be known.
    sampling: Floats
    positions: Ints  # In the ledger; -1 for a row of the archive.
    is_blocked: NDArray[np.bool_]

    def take(self, rows: Any) -> "_Rows":
        return _Rows._make(column[rows] for column in self)


def performance_of(
    stream: "Stream", cut: Callable[[Ints], Any], chosen: Selection, span: tuple[int, int]
) -> Performance:
    """The performance of acting on forecasts at or above `cut(time of issue)`."""
    rows = _rows_of(stream, chosen, span)
    is_acted = rows.served >= cut(rows.times)
    if not (total := rows.volumes.sum()):
        return NO_PERFORMANCE
    sides = rows.take(is_acted), rows.take(~is_acted)
    (acted, rest), rates = (side.volumes.sum() for side in sides), [_rate(stream, s) for s in sides]
    hits, misses = (np.nan_to_num(rate) * n for rate, n in zip(rates, (acted, rest), strict=True))
    alarms, passes = (acted - hits)[[0, 2, 1]], (rest - misses)[[0, 2, 1]]
    share, noise = acted / total, (rows.volumes * (rows.sampling - 1) * (rows.positions < 0)).sum()
    margin = Z * math.sqrt(share * (1 - share) * noise) / total
    alerts = Estimate(*np.clip(share + margin * np.array([0, -1, 1]), 0, 1).tolist())
    return Performance(rates[0], _share(hits, misses), _share(alarms, passes), alerts)


def is_excluded(stream: "Stream", facts: Records, context: Floats) -> NDArray[np.bool_]:
    """Which rows an exclusion covers."""
    numbers: Any = np.arange(facts.size)  # Passed as the scores, to see which rows are kept.
    kept = stream.archive.exclusions.applied_to(Sample(facts, numbers, numbers, context)).scores
    return np.isin(numbers, kept, invert=True)


def is_in_blind_spot(stream: "Stream", scores: Floats, served: Floats) -> NDArray[np.bool_]:
    """Which rows are in the range of scores whose outcomes decisions always hide."""
    low, high = stream.monitor.feed.blind_spot.scores
    own = scores[:, 0] if stream.columns == 1 else served
    is_blocked: NDArray[np.bool_] = (own >= low) & (own <= high) & (high > 0)
    return is_blocked


def is_outside(served: Floats, seen: Floats) -> NDArray[np.bool_]:
    """Which forecasts lie outside the range of those in `seen`."""
    low, high = float(seen.min(initial=math.inf)), float(seen.max(initial=-math.inf))
    return (served < low) | (served > high)


def _rows_of(stream: "Stream", chosen: Selection, span: tuple[int, int]) -> _Rows:
    """The chosen rows of the ledger, preceded by older ones from the archive's sample."""
    ledger, sample = stream.ledger, stream.archive.closed
    earliest, first_in_ledger = _kept_since(stream)
    if UNSET < span[0] < earliest and earliest > stream.monitor.feed.first:
        raise ValueError(
            f"single forecasts are kept only from {earliest / SECOND}: "
            "give that time or a later one as since"
        )
    positions = members(stream.monitor.sources, chosen, ledger.table.start)
    times = ledger.rows["time"][positions]
    positions = positions[(times >= max(first_in_ledger, span[0])) & (times < span[1])]
    times = sample.rows["time"]
    is_own = chosen.holds(sample.rows["version"], sample.rows["is_shadow"] > 0, sample.context)
    is_own &= (times >= max(earliest, span[0])) & (times < min(first_in_ledger, span[1]))
    sample = sample.take(np.flatnonzero(is_own))
    old, new = sample.rows, ledger.rows.take(positions)
    can_be_seen = (new["propensity"] > 0) & (new["flags"] & SKIPPED == 0)
    stands_for = can_be_seen / np.maximum(new["propensity"].astype(float), 1e-9)
    volumes = np.append(old["weight"], new["repeats"].astype(float) * new["sampling_weight"])
    times, outcomes = (np.append(old[name], new[name]) for name in ("time", "outcome"))
    scores, served, context = (
        np.vstack([getattr(sample, name), getattr(ledger, name)[positions]])
        for name in ("scores", "served", "context")
    )
    is_open = np.append(np.zeros(old.size, bool), new["flags"] & CLOSED == 0)
    is_lost = stream.monitor.feed.health.is_in_outage(times, context)
    is_lost |= (outcomes == SILENT) & (not stream.settings.is_negative)
    is_left_out = np.append(
        is_excluded(stream, old, sample.context), is_excluded(stream, new, context[old.size :])
    )
    counts = (is_open | ~is_lost) & ~is_left_out
    known = outcomes.clip(0) if stream.columns == 1 else outcomes == served.argmax(axis=1)
    return _Rows(
        times,
        served.max(axis=1),
        np.where(is_open & (outcomes == SILENT), np.nan, known),
        volumes,
        volumes * np.append(np.ones(old.size), stands_for) * counts,
        np.append(old["sampling"], new["sampling_weight"] * stands_for),
        np.append(np.full(old.size, -1), positions),
        is_in_blind_spot(stream, scores, served.max(axis=1)),
    )


def _kept_since(stream: "Stream") -> tuple[int, int]:
    """The time from which single forecasts are kept at all, and from which the ledger is read."""
    ledger, monitor = stream.ledger, stream.monitor
    if ledger.count.issued <= ledger.table.end - ledger.table.start:
        return UNSET, UNSET
    first = int(ledger.rows["time"][ledger.table.start]) + 1
    first = min(first, stream.archive.until * stream.settings.period)
    if monitor.feed.blind_spot.scores.any():  # The archive holds no blocked rows.
        return first, first
    return min(first, max(monitor.settled, monitor.feed.first)), first


def _rate(stream: "Stream", rows: _Rows) -> Estimate:
    """The rate of positives. Where no outcome is ever observed, the forecast is used."""
    if not (volume := rows.volumes.sum()):
        return _UNKNOWN
    is_unseen = rows.is_blocked | is_outside(rows.served, rows.served[rows.weights > 0])
    unseen, seen = rows.take(is_unseen), rows.take(~is_unseen)
    ends = logit(unseen.served) + Z * _UNSEEN_ERROR * np.array([[0], [-1], [1]])
    counts = (
        expit(ends) @ unseen.volumes,
        seen.volumes.sum() * np.array(_observable_rate(stream, seen)),
    )
    value = float(sum(each[0] for each in counts))
    below, above = np.hypot(*(each[1:] - each[0] for each in counts))
    return Estimate(*(np.array([value, value - below, value + above]) / volume).clip(0, 1).tolist())


def _observable_rate(stream: "Stream", rows: _Rows) -> Estimate:
    """The mean forecast, plus the mean error of the rows whose outcomes are or will be known."""
    is_silent = np.isnan(rows.outcomes)
    weights, errors = rows.weights * ~is_silent, np.nan_to_num(rows.outcomes - rows.served)
    silent, coming, margins = _unreported(stream, rows)
    if not (weight := weights.sum() + silent):
        return Estimate(0.5, 0.0, 1.0)
    error = weights @ errors + coming
    if silent:
        error -= silent * np.average(rows.served, weights=rows.weights * is_silent)
    rate = min(max(np.average(rows.served, weights=rows.volumes) + error / weight, 0.0), 1.0)
    # The sampling variance, with one pseudo-observation at each extreme.
    others = (rows.sampling - min(weight / rows.volumes.sum(), 1.0)).clip(0).round(9)
    squares = np.where(is_silent, rows.served * (1 - rows.served), errors**2)
    factors = np.where(is_silent, silent / (rows.weights @ is_silent + TINY), 1.0)
    noise = (rows.weights * factors * others) @ squares
    noise += np.average(others, weights=rows.weights) ** 2 * np.array([rate, 1 - rate])
    below, above = np.sqrt(margins + Z**2 * noise) / weight
    return Estimate(float(rate), max(rate - below, 0.0), min(rate + above, 1.0))


def _unreported(stream: "Stream", rows: _Rows) -> tuple[float, float, Floats]:
    """The weight of outcomes yet to be reported, their positives, and two squared margins."""
    pending = stream.pending(rows.positions[(rows.positions >= 0) & (rows.weights > 0)], False)
    if not pending:
        return 0.0, 0.0, np.zeros(2)
    pending = _of_top_label(pending, stream.ledger.served[pending.rows].argmax(axis=1))
    progress, has_delay_shift = pending.progress, stream.monitor.feed.health.delay_shift is not None
    chances = chances_of(pending, 0, stream.settings.is_negative, has_delay_shift)
    # Early reports are already counted, so the nowcast covers only the remaining weight.
    weights = pending.weights * (progress.outcomes == SILENT)
    silent = float(
        rows.weights @ np.isnan(rows.outcomes) * np.average(progress.to_come, weights=weights)
    )
    design = np.average(progress.sampling, weights=weights * progress.to_come)
    coming, margins = to_come(pending, chances, silent, design)
    # A continuity correction: a few rows may well all turn out alike.
    margins = np.minimum(np.sqrt(margins) + design / 2, [coming, silent - coming])
    return silent, coming, margins**2


def _of_top_label(pending: Pending, labels: Ints) -> Pending:
    """Reduce many classes to two: the label that was served, and the rest."""
    if pending.forecasts.shape[1] == 1:
        return pending
    progress, is_top = pending.progress, labels[:, None] == np.arange(pending.forecasts.shape[1])
    sides = np.array([~is_top, is_top]) * (pending.forecasts + 1e-12)

    def paired(table: Floats) -> Floats:
        means: Floats = ((sides * table).sum(axis=2) / sides.sum(axis=2)).T
        return means

    outcomes = np.where(progress.outcomes == SILENT, SILENT, progress.outcomes == labels)
    due, variance = paired(progress.due), paired(progress.variance)
    return pending._replace(
        forecasts=pending.forecasts[is_top][:, None],
        variance=pending.variance[is_top][:, None],
        progress=progress._replace(outcomes=outcomes, due=due, variance=variance),
    )


def _share(part: Floats, rest: Floats) -> Estimate:
    """part / (part + rest), for two counts that each have an interval and independent errors."""
    if not (total := part[0] + rest[0]):
        return _UNKNOWN
    value = float(part[0] / total)
    lower = [part[1] / (part[1] + rest[0] + 1e-300), part[0] / (part[0] + rest[2])]
    upper = [part[2] / (part[2] + rest[0]), part[0] / (part[0] + rest[1] + 1e-300)]
    below, above = (math.dist(ends, [value] * 2) for ends in (lower, upper))
    return Estimate(value, max(value - below, 0.0), min(value + above, 1.0))
