"""Decisions on a stream's forecasts: where to cut, and what cutting there gives.

These are views of the ledger and the posterior. With many classes, the decision is to accept the
top label, so each row has one forecast to cut on and one outcome.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.ledger import spread_over
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.monitor import STEPS_PER_WINDOW
from driftcal.live.monitor.nowcast import Pending, chances_of, to_come
from driftcal.live.monitor.outlook import members
from driftcal.live.monitor.selection import Selection
from driftcal.live.table import Records
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate, Z
from driftcal.metrics.thresholds import (
    TINY,
    Counts,
    Goal,
    Performance,
    Threshold,
    confusion,
    p_value,
    performance_at,
    shortfall,
    thinned,
)

if TYPE_CHECKING:
    from driftcal.live.stream import Stream

_MOST_ROWS, _LATEST_ROWS = 2**14, 2**10  # Of the rows that stand for present traffic.
_LEAST_ERROR = 1 / 8  # In log-odds. No number of labels rules out a change that has yet to show.
_UNSEEN_ERROR = 1.0  # In log-odds, where no outcome is ever seen.
_LEAST_SHARE = 0.1  # Of a budget of labels, which is spread evenly in case the forecasts are wrong.
_UNKNOWN = Estimate(math.nan, 0.0, 1.0)
_NOTHING = Performance(_UNKNOWN, _UNKNOWN, _UNKNOWN, _UNKNOWN)


class _Traffic(NamedTuple):
    """Recent rows as the present map forecasts them, and falling cut-offs from infinity."""

    cuts: Floats
    labels: Floats  # How many recent labels each cut-off adds to those that are acted on.
    places: Ints  # By row, the first cut-off that acts on it.
    weights: Floats
    log_odds: Floats
    errors: Floats  # Their standard deviations.
    is_unseen: NDArray[np.bool_]  # No outcome is observed at such a score.

    def matrix(self, measure: str, z: float, more: float = 0.0) -> Counts:
        """The confusion matrix if the forecasts are z errors out against us, after more labels."""
        growth = 1 + more / max(self.labels.sum(), 1)
        errors = np.maximum(self.errors / math.sqrt(growth), self.errors.clip(0, _LEAST_ERROR))
        # Recall hardly depends on the level, so the error is how far the two sides move apart.
        shift = z * errors / (2 if measure == "recall" else 1)
        shift[self.is_unseen & (not more)] = math.copysign(math.inf, z) if z else 0.0
        sides = [expit(self.log_odds + sign * shift) for sign in (-1, 1)]
        total, sampled = (confusion(*(self._by_cut(q, power) for q in sides)) for power in (1, 2))
        heaviest = np.full(total.shape, self.weights.max())
        if measure == "alert_rate":
            events = self._by_cut(np.ones(self.weights.size), 2)
            return Counts(total, confusion(events, events), heaviest)
        per_label = self._events_per_label(more)
        # Precision is a mean over the rows acted on, so it barely depends on how many were drawn.
        return Counts(total, total * per_label + sampled * (measure != "precision"), per_label)

    def best(self, goal: Goal, more: float = 0.0) -> int:
        """The place of the most useful cut-off that meets a goal, or 0."""
        matrix = self.matrix(goal.measure, float(ndtri(goal.confidence)), more)
        good, bad = matrix.sides(goal.measure)
        if goal.confidence == 0.5:
            is_met = good.total / (good.total + bad.total + TINY) >= goal.share
        else:
            is_met = p_value(good, bad, goal.share) < 1 - goal.confidence
        met = np.flatnonzero(is_met[1:]) + 1
        return int(met[0 if goal.measure == "recall" else -1]) if met.size else 0

    def performance(self, place: int) -> Performance:
        """Of one cut-off."""
        each = ([self.matrix(m, z).at([place]) for z in (0, Z, -Z)] for m in Performance._fields)
        return Performance(*(performance_at(*own)[k] for k, own in enumerate(each)))

    def _events_per_label(self, more: float) -> Floats:
        """On each cell's side of the cut-off. No bound is tighter than those labels allow."""
        events = np.bincount(self.places, self.weights, self.cuts.size)
        both = np.array([events, self.labels + more * events / events.sum()])
        sums = confusion(both, both) + 1e-9
        ratios: Floats = (sums[::2] / sums[1::2]).repeat(2, axis=0)
        return ratios

    def _by_cut(self, q: Floats, power: int) -> Floats:
        parts = (self.weights * q) ** power, (self.weights * (1 - q)) ** power
        return np.array([np.bincount(self.places, part, self.cuts.size) for part in parts])


def cut_off_of(stream: "Stream", goal: Goal) -> float:
    """The `value` of `threshold_of`, without the cost of its estimates."""
    rows = _recent_rows(stream)
    if rows.size and (chosen := (traffic := _traffic_of(stream, rows)).best(goal)):
        return float(traffic.cuts[chosen])
    return _safest(goal)[0]


def _safest(goal: Goal) -> tuple[float, int]:
    """The cut-off that cannot miss a goal, and its place: to act on all, or on none."""
    return (0.0, -1) if goal.measure == "recall" else (math.inf, 0)


def threshold_of(stream: "Stream", goal: Goal) -> Threshold:
    """Recent traffic is forecast again by the present map, whose errors are taken against us."""
    fallback, its_place = _safest(goal)
    if not (rows := _recent_rows(stream)).size:
        return Threshold(fallback, *_NOTHING, None, "There are no recent forecasts to go by.")
    traffic = _traffic_of(stream, rows)
    unseen = np.average(traffic.is_unseen, weights=traffic.weights) * (goal.measure != "alert_rate")
    caveat = f" {unseen:.0%} of recent forecasts have scores at which no outcome was observed."
    caveat = caveat if unseen >= 0.01 else ""
    if chosen := traffic.best(goal):
        note = (
            "It assumes that the forecasts' errors stay within their intervals, and that traffic "
            f"stays as it was recently. Ask again whenever the map changes.{caveat}"
        )
        return Threshold(float(traffic.cuts[chosen]), *traffic.performance(chosen), 0, note)
    needed = None
    if goal.measure == "alert_rate":
        note = f"Recent forecasts are too few, or too many are tied, to show the {goal}."
    else:
        sizes = (max(int(traffic.labels.sum()), 128) * 2**doublings // 8 for doublings in range(14))
        needed = next((more for more in sizes if traffic.best(goal, more)), None)
        note = shortfall(goal, needed) + caveat
    return Threshold(fallback, *traffic.performance(its_place), needed, note)


def _recent_rows(stream: "Stream") -> Ints:
    """A sample of the last window's forecasts: by versions in use, and since the last release."""
    ledger, end = stream.ledger, stream.ledger.table.end
    versions, times = ledger.rows["version"], ledger.rows["time"]

    def since(start: int) -> Ints:
        rows = ledger.spread(_MOST_ROWS, start)
        served: Ints = rows[
            (ledger.rows["earlier"][rows] == 0) & (ledger.rows["repeats"][rows] > 0)
        ]
        return served

    latest = end - _LATEST_ROWS
    if not (rows := np.union1d(since(min(ledger.finished, end - _MOST_ROWS)), since(latest))).size:
        return rows
    step = stream.settings.window // STEPS_PER_WINDOW
    in_use = np.unique(versions[rows[(rows >= latest) | (times[rows] >= times[rows[-1]] - step)]])
    release = max(int(rows[(versions[rows] == serial).argmax()]) for serial in in_use)
    rows = since(min(release, latest))
    return rows[np.isin(versions[rows], in_use)]


def _traffic_of(stream: "Stream", rows: Ints) -> _Traffic:
    ledger = stream.ledger
    served, forecasts, variance = _forecast_again(stream, rows)
    weights = ledger.rows["repeats"][rows].astype(float) * ledger.rows["sampling_weight"][rows]
    values, ranks = np.unique(-served, return_inverse=True)
    starts = thinned(np.bincount(ranks, weights).astype(float))
    # Midway between two values, so that tied forecasts do not straddle it when they move.
    cuts = np.hstack([math.inf, -(values[starts[1:] - 1] + values[starts[1:]]) / 2, 0.0])

    def places_of(q: Floats) -> Ints:
        return (-cuts).searchsorted(-q)

    labelled = _labelled_rows(stream)
    kept = labelled[spread_over(labelled.size, _MOST_ROWS)]
    seen = _forecast_again(stream, kept)[0]
    labels = np.bincount(places_of(seen), ledger.rows["repeats"][kept], cuts.size)
    if stream.settings.is_negative and kept.size:  # Silence is observed too.
        seen = np.append(seen, served[ledger.rows["propensity"][rows] > 0])
    return _Traffic(
        cuts,
        labels.astype(float) * (labelled.size / max(kept.size, 1)),
        places_of(served),
        weights,
        logit(forecasts.clip(1e-12, 1 - 1e-12)),
        np.sqrt(variance),
        _is_blocked(stream, ledger.scores[rows], served) | _is_beyond(served, seen),
    )


def _labelled_rows(stream: "Stream") -> Ints:
    """The ledger's rows whose outcomes are known, and count."""
    ledger = stream.ledger
    own = slice(ledger.table.start, ledger.table.end)
    facts = ledger.rows[own]
    is_negative = (facts["flags"] & CLOSED > 0) & stream.settings.is_negative
    is_known = ((facts["outcome"] != SILENT) | is_negative) & (facts["earlier"] == 0)
    is_known &= (facts["propensity"] > 0) & (facts["flags"] & SKIPPED == 0)
    return own.start + np.flatnonzero(is_known & ~_is_excluded(stream, facts, ledger.context[own]))


def _is_excluded(stream: "Stream", facts: Records, context: Floats) -> NDArray[np.bool_]:
    numbers: Any = np.arange(facts.size)  # They ride along in place of the scores.
    kept = stream.archive.exclusions.applied_to(Sample(facts, numbers, numbers, context)).scores
    return np.isin(numbers, kept, invert=True)


def _forecast_again(stream: "Stream", rows: Ints) -> tuple[Floats, Floats, Floats]:
    """For the top label: what would be served, what is believed, and the variance of that."""
    forecasts, variance = stream.in_hindsight(rows, False)
    served = stream.limited(stream.ledger.scores[rows], forecasts)
    top = np.arange(rows.size), served.argmax(axis=1)
    return served[top], forecasts[top], variance[top]


def _is_blocked(stream: "Stream", scores: Floats, served: Floats) -> NDArray[np.bool_]:
    """Which rows are in the range of scores whose outcomes decisions always hide."""
    low, high = stream.monitor.feed.blind_spot.scores
    own = scores[:, 0] if stream.columns == 1 else served
    is_blocked: NDArray[np.bool_] = (own >= low) & (own <= high) & (high > 0)
    return is_blocked


def _is_beyond(served: Floats, seen: Floats) -> NDArray[np.bool_]:
    low, high = float(seen.min(initial=math.inf)), float(seen.max(initial=-math.inf))
    return (served < low) | (served > high)


class _Rows(NamedTuple):
    """Forecasts as they were served, with their outcomes or NaN, and their places in the ledger."""

    times: Ints
    served: Floats
    outcomes: Floats
    volumes: Floats  # How many events each is,
    weights: Floats  # and how many its outcome stands for. 0 if that will never be known.
    sampling: Floats
    places: Ints  # -1 for a row of the archive.
    is_blocked: NDArray[np.bool_]

    def take(self, rows: Any) -> "_Rows":
        return _Rows._make(column[rows] for column in self)


def performance_of(
    stream: "Stream", cut: Callable[[Ints], Any], chosen: Selection, span: tuple[int, int]
) -> Performance:
    """Of acting on the forecasts that were served at or above the `cut` of their time."""
    rows = _rows_of(stream, chosen, span)
    is_acted = rows.served >= cut(rows.times)
    if not (total := rows.volumes.sum()):
        return _NOTHING
    sides = rows.take(is_acted), rows.take(~is_acted)
    (acted, rest), rates = (side.volumes.sum() for side in sides), [_rate(stream, s) for s in sides]
    hits, misses = (np.nan_to_num(rate) * n for rate, n in zip(rates, (acted, rest), strict=True))
    alarms, passes = (acted - hits)[[0, 2, 1]], (rest - misses)[[0, 2, 1]]
    share, noise = acted / total, (rows.volumes * (rows.sampling - 1) * (rows.places < 0)).sum()
    margin = Z * math.sqrt(share * (1 - share) * noise) / total
    alerts = Estimate(*np.clip(share + margin * np.array([0, -1, 1]), 0, 1).tolist())
    return Performance(rates[0], _share(hits, misses), _share(alarms, passes), alerts)


def chances_to_label(forecasts: Floats, budget: int) -> Floats:
    """Neyman's allocation: in proportion to each outcome's standard deviation, up to 1."""
    q = forecasts.max(axis=1)
    spread = np.sqrt(q * (1 - q))
    sizes = spread + _LEAST_SHARE * spread.mean() + 1e-9
    if budget >= sizes.size:
        return np.ones(sizes.size)
    falling = np.sort(sizes)[::-1]
    scales = (budget - np.arange(sizes.size)) / falling[::-1].cumsum()[::-1]
    chances: Floats = (sizes * scales[(scales * falling <= 1).argmax()]).clip(0, 1)
    return chances


def drawn(chances: Floats, seed: list[Any]) -> NDArray[np.bool_]:
    """Systematic sampling in a random order: exactly as many as the chances add up to."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(chances.size)
    is_drawn = np.empty(chances.size, bool)
    marks = np.floor(chances[order].cumsum().round(9) + generator.random())
    is_drawn[order] = np.diff(marks, prepend=0) > 0
    return is_drawn


def _rows_of(stream: "Stream", chosen: Selection, span: tuple[int, int]) -> _Rows:
    """The ledger's rows, and before those the archive's sample."""
    ledger, sample = stream.ledger, stream.archive.closed
    earliest, first_in_ledger = _kept_since(stream)
    if UNSET < span[0] < earliest and earliest > stream.monitor.feed.first:
        raise ValueError(
            f"single forecasts are kept only from {earliest / SECOND}: "
            "give that time or a later one as since"
        )
    places = members(stream.monitor.sources, chosen, ledger.table.start)
    times = ledger.rows["time"][places]
    places = places[(times >= max(first_in_ledger, span[0])) & (times < span[1])]
    times = sample.rows["time"]
    is_own = chosen.holds(sample.rows["version"], sample.rows["is_shadow"] > 0, sample.context)
    is_own &= (times >= max(earliest, span[0])) & (times < min(first_in_ledger, span[1]))
    sample = sample.take(np.flatnonzero(is_own))
    old, new = sample.rows, ledger.rows.take(places)
    can_be_seen = (new["propensity"] > 0) & (new["flags"] & SKIPPED == 0)
    stands_for = can_be_seen / np.maximum(new["propensity"].astype(float), 1e-9)
    volumes = np.append(old["weight"], new["repeats"].astype(float) * new["sampling_weight"])
    times, outcomes = (np.append(old[name], new[name]) for name in ("time", "outcome"))
    scores, served, context = (
        np.vstack([getattr(sample, name), getattr(ledger, name)[places]])
        for name in ("scores", "served", "context")
    )
    is_open = np.append(np.zeros(old.size, bool), new["flags"] & CLOSED == 0)
    is_lost = stream.monitor.feed.health.is_in_doubt(times, context)
    is_lost |= (outcomes == SILENT) & (not stream.settings.is_negative)
    is_excluded = np.append(
        _is_excluded(stream, old, sample.context), _is_excluded(stream, new, context[old.size :])
    )
    counts = (is_open | ~is_lost) & ~is_excluded
    known = outcomes.clip(0) if stream.columns == 1 else outcomes == served.argmax(axis=1)
    return _Rows(
        times,
        served.max(axis=1),
        np.where(is_open & (outcomes == SILENT), np.nan, known),
        volumes,
        volumes * np.append(np.ones(old.size), stands_for) * counts,
        np.append(old["sampling"], new["sampling_weight"] * stands_for),
        np.append(np.full(old.size, -1), places),
        _is_blocked(stream, scores, served.max(axis=1)),
    )


def _kept_since(stream: "Stream") -> tuple[int, int]:
    """The time from which single forecasts are kept at all, and from which the ledger is read."""
    ledger, monitor = stream.ledger, stream.monitor
    if ledger.count.issued <= ledger.table.end - ledger.table.start:
        return UNSET, UNSET
    first = int(ledger.rows["time"][ledger.table.start]) + 1
    first = min(first, stream.archive.until * stream.settings.period)
    if monitor.feed.blind_spot.scores.any():  # The archive has nothing to stand for those rows.
        return first, first
    return min(first, max(monitor.settled, monitor.feed.first)), first


def _rate(stream: "Stream", rows: _Rows) -> Estimate:
    """Of positives. Where no outcome is ever observed there is only the forecast to go by."""
    if not (volume := rows.volumes.sum()):
        return _UNKNOWN
    is_unseen = rows.is_blocked | _is_beyond(rows.served, rows.served[rows.weights > 0])
    unseen, seen = rows.take(is_unseen), rows.take(~is_unseen)
    ends = logit(unseen.served) + Z * _UNSEEN_ERROR * np.array([[0], [-1], [1]])
    counts = expit(ends) @ unseen.volumes, seen.volumes.sum() * np.array(_seen_rate(stream, seen))
    value = float(sum(each[0] for each in counts))
    below, above = np.hypot(*(each[1:] - each[0] for each in counts))
    return Estimate(*(np.array([value, value - below, value + above]) / volume).clip(0, 1).tolist())


def _seen_rate(stream: "Stream", rows: _Rows) -> Estimate:
    """The mean forecast, plus the mean error of the rows whose outcomes are or will be known."""
    is_silent = np.isnan(rows.outcomes)
    weights, errors = rows.weights * ~is_silent, np.nan_to_num(rows.outcomes - rows.served)
    silent, coming, margins = _still_to_come(stream, rows)
    if not (weight := weights.sum() + silent):
        return Estimate(0.5, 0.0, 1.0)
    error = weights @ errors + coming
    if silent:
        error -= silent * np.average(rows.served, weights=rows.weights * is_silent)
    rate = min(max(np.average(rows.served, weights=rows.volumes) + error / weight, 0.0), 1.0)
    # Each known outcome stands for others, and one more may be as far off as any.
    others = (rows.sampling - min(weight / rows.volumes.sum(), 1.0)).clip(0).round(9)
    squares = np.where(is_silent, rows.served * (1 - rows.served), errors**2)
    heard = np.where(is_silent, silent / (rows.weights @ is_silent + TINY), 1.0)
    noise = (rows.weights * heard * others) @ squares
    noise += np.average(others, weights=rows.weights) ** 2 * np.array([rate, 1 - rate])
    below, above = np.sqrt(margins + Z**2 * noise) / weight
    return Estimate(float(rate), max(rate - below, 0.0), min(rate + above, 1.0))


def _still_to_come(stream: "Stream", rows: _Rows) -> tuple[float, float, Floats]:
    """The weight of outcomes yet to be reported, their positives, and its two squared margins."""
    pending = stream.pending(rows.places[(rows.places >= 0) & (rows.weights > 0)], False)
    if not pending:
        return 0.0, 0.0, np.zeros(2)
    pending = _of_top_label(pending, stream.ledger.served[pending.rows].argmax(axis=1))
    progress, is_off_pace = pending.progress, stream.monitor.feed.health.pace is not None
    chances = chances_of(pending, 0, stream.settings.is_negative, is_off_pace)
    # Reports that came early count as they came, and the rest in their place.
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
    """Many classes as two: the label that was served, and the rest."""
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
