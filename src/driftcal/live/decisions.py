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
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED
from driftcal.live.monitor.nowcast import Pending, chances_of, to_come
from driftcal.live.monitor.outlook import members
from driftcal.live.monitor.selection import Selection
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate, Z
from driftcal.metrics.thresholds import (
    MEASURES,
    Counts,
    Goal,
    Performance,
    Threshold,
    confusion,
    lower_bound,
    shortfall,
)

if TYPE_CHECKING:
    from driftcal.live.stream import Stream

_TRAFFIC = 2**14  # Rows that stand for the recent forecasts.
_CUTS = 512
_UNSEEN_ERROR = 1.0  # In log-odds, where no outcome is ever seen.
_LEAST_SHARE = 0.1  # Of a budget of labels, which is spread evenly in case the forecasts are wrong.
_UNKNOWN = Estimate(math.nan, 0.0, 1.0)
_NOTHING = Performance(_UNKNOWN, _UNKNOWN, _UNKNOWN, _UNKNOWN)


def threshold_of(stream: "Stream", goal: Goal, is_value_only: bool = False) -> Threshold:
    """Recent traffic is forecast again by the present map, whose errors are taken against us."""
    ledger, monitor = stream.ledger, stream.monitor
    start = min(ledger.finished, max(ledger.table.end - _TRAFFIC, 0))
    rows = ledger.spread(_TRAFFIC, start)
    rows = rows[(ledger.rows["earlier"][rows] == 0) & (ledger.rows["repeats"][rows] > 0)]
    none = 0.0 if goal.measure == "recall" else math.inf
    if not rows.size:
        return Threshold(none, *_NOTHING, None, "There are no recent forecasts to go by.")
    facts, (forecasts, variance) = ledger.rows.take(rows), stream.in_hindsight(rows, False)
    top = np.arange(rows.size), forecasts.argmax(axis=1)
    served, truth = stream.limited(ledger.scores[rows], forecasts)[top], forecasts[top]
    weights = facts["repeats"].astype(float) * facts["sampling_weight"]
    values, places = np.unique(-served, return_inverse=True)
    ranks = np.unique(np.geomspace(1, values.size, _CUTS // 2).astype(int))
    ends = np.union1d(ranks, values.size + 1 - ranks)  # Each cut-off takes so many distinct values.
    places = 1 + ends.searchsorted(places, "right")
    # Midway to the next value, so that tied forecasts do not straddle it when they move.
    lower = np.append(-values, 0.0)
    cuts = np.append(math.inf, (lower[ends - 1] + lower[ends]) / 2 * (ends < values.size))

    def by_cut(each: Any) -> Floats:
        sums: Any = np.bincount(places, each, cuts.size)
        return sums  # type: ignore[no-any-return]

    def counts(measure: str, z: float) -> tuple[Floats, Floats]:
        """Recall does not turn on the level, so there the rows on the two sides move apart."""
        shift = z * np.sqrt(variance[top]) / (1 + (measure == "recall"))
        each = [expit(logit(truth) + side * shift) for side in (-1, 1)]
        down, up = (confusion(by_cut(weights * q), by_cut(weights * (1 - q))) for q in each)
        return down[measure][0], (up if measure == "recall" else down)[measure][1]

    # No bound is tighter than the labels behind it allow, or the sample of traffic.
    n_labels = monitor.raw.n_rows + int(
        (
            ledger.rows["outcome"][ledger.finished :][: ledger.table.end - ledger.finished]
            != SILENT
        ).sum()
    )
    is_seen = facts["propensity"] > 0

    def bound(measure: str, confidence: float, side: int = 1, labels: float = n_labels) -> Floats:
        good, bad = counts(measure, side * float(ndtri(confidence)))[::side]
        n = rows.size if measure == "alert_rate" else labels
        if measure == "precision" and is_seen.any():  # Labels may be drawn unevenly.
            n = n * by_cut(is_seen).cumsum() / is_seen.sum() * weights.sum() / (good + bad + 1e-300)
        scale, ones = (n + 1e-9) / weights.sum(), np.ones(cuts.size)
        if confidence == 0.5 and labels:
            return good / (good + bad + 1e-300)
        good, bad = scale * good, scale * bad
        return lower_bound(Counts(good, good, ones), Counts(bad, bad, ones), confidence)

    def best(labels: float) -> int:
        met = 1 + np.flatnonzero(bound(goal.measure, goal.confidence, 1, labels)[1:] >= goal.share)
        return int(met[0 if goal.measure == "recall" else -1]) if met.size else 0

    chosen, needed = best(n_labels), None
    note = (
        "It assumes that traffic stays like the recent, and that the forecasts' errors stay within "
        "their intervals. Ask again whenever the map changes."
    )
    low, high = monitor.feed.blind_spot.scores.tolist()
    if high and goal.measure != "alert_rate":
        scores = ledger.scores[rows, 0] if stream.columns == 1 else served
        is_blind = (scores >= low) & (scores <= high)
        if goal.measure == "recall" or (is_blind & (places <= chosen)).any():
            chosen, note = 0, f"No outcomes are observed for scores from {low:.3g} to {high:.3g}."
    elif not (chosen or is_value_only):
        more = (max(n_labels, 16) * 2**doublings for doublings in range(11))
        needed = next((n - n_labels for n in more if best(n)), None)
        note = shortfall(goal, needed)
    value = float(cuts[chosen]) if chosen else none
    if is_value_only:  # The rest takes twenty times as many bounds.
        return Threshold(value, *_NOTHING, None, note)
    at, estimates = chosen or -(goal.measure == "recall"), []
    for measure in MEASURES:
        good, bad = (float(each[at]) for each in counts(measure, 0.0))
        least, rest = (float(bound(measure, 0.975, side)[at]) for side in (1, -1))
        ends_ = np.array([good / (good + bad), least, 1 - rest] if good + bad else _UNKNOWN)
        estimates.append(
            Estimate(*(ends_ if measure in MEASURES[:2] else 1 - ends_[[0, 2, 1]]).tolist())
        )
    return Threshold(value, *Performance(*estimates), 0 if chosen else needed, note)


class _Rows(NamedTuple):
    """Forecasts as they were served, with their outcomes or NaN, and their places in the ledger."""

    times: Ints
    served: Floats
    outcomes: Floats
    volumes: Floats  # How many events each is,
    weights: Floats  # and how many its outcome stands for. 0 if that will never be known.
    sampling: Floats
    places: Ints  # -1 for a row of the archive.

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
    ledger, sample, health = stream.ledger, stream.archive.closed, stream.monitor.feed.health
    first = UNSET
    if ledger.count.issued > ledger.table.end - ledger.table.start:
        first = min(
            int(ledger.rows["time"][ledger.table.start]) + 1,
            stream.archive.until * stream.settings.period,
        )
        kept_since = min(first, max(stream.monitor.settled, stream.monitor.feed.first))
        if UNSET < span[0] < kept_since and kept_since > stream.monitor.feed.first:
            raise ValueError(
                f"single forecasts are kept only from {kept_since / SECOND}, two to three windows "
                "back: give that time or a later one as since"
            )
    places = members(stream.monitor.sources, chosen, ledger.table.start)
    times = ledger.rows["time"][places]
    places = places[(times >= max(first, span[0])) & (times < span[1])]
    times = sample.rows["time"]
    is_own = chosen.holds(sample.rows["version"], sample.rows["is_shadow"] > 0, sample.context)
    sample = sample.take(
        np.flatnonzero(is_own & (times >= span[0]) & (times < min(first, span[1])))
    )
    new, old = ledger.rows.take(places), sample.rows
    shares = (
        (new["propensity"] > 0)
        * (new["flags"] & SKIPPED == 0)
        / np.maximum(new["propensity"], 1e-9)
    )
    volumes = np.append(old["weight"], new["repeats"].astype(float) * new["sampling_weight"])
    times, outcomes = (np.append(old[name], new[name]) for name in ("time", "outcome"))
    served = np.vstack([sample.served, ledger.served[places]])
    is_open = np.append(np.zeros(old.size, bool), new["flags"] & CLOSED == 0)
    is_lost = health.is_in_doubt(times, np.vstack([sample.context, ledger.context[places]]))
    is_lost |= (outcomes == SILENT) & (not stream.settings.is_negative)
    weights = volumes * np.append(np.ones(old.size), shares) * (is_open | ~is_lost)
    known = outcomes.clip(0) if stream.columns == 1 else outcomes == served.argmax(axis=1)
    return _Rows(
        times,
        served.max(axis=1),
        np.where(is_open & (outcomes == SILENT), np.nan, known),
        volumes,
        weights,
        np.append(old["sampling"], new["sampling_weight"] * shares),
        np.append(np.full(old.size, -1), places),
    )


def _rate(stream: "Stream", rows: _Rows) -> Estimate:
    """The mean forecast, plus the mean error of the rows whose outcomes are or will be known."""
    if not (volume := rows.volumes.sum()):
        return _UNKNOWN
    forecast, is_silent = rows.volumes @ rows.served / volume, np.isnan(rows.outcomes)
    unseen = expit(logit(forecast) + Z * _UNSEEN_ERROR * np.array([-1, 1]))
    weights, silent, coming, margins = rows.weights * ~is_silent, 0.0, 0.0, np.zeros(2)
    error = float(weights @ np.nan_to_num(rows.outcomes - rows.served))
    pending = stream.pending(rows.places[(rows.places >= 0) & (rows.weights > 0)], False)
    if pending:
        pending = _of_top_label(pending, stream.ledger.served[pending.rows].argmax(axis=1))
        is_off_pace = stream.monitor.feed.health.pace is not None
        chances = chances_of(pending, 0, stream.settings.is_negative, is_off_pace)
        shares = pending.weights * pending.progress.to_come * (pending.progress.outcomes == SILENT)
        # Reports that came early count as they came, and the rest in their place.
        silent = float(
            rows.weights
            @ is_silent
            * (shares.sum() / (pending.weights @ (pending.progress.outcomes == SILENT)))
        )
        coming, margins = to_come(
            pending, chances, silent, np.average(pending.progress.sampling, weights=shares)
        )
        error += coming - silent * np.average(rows.served, weights=rows.weights * is_silent)
    if not (weight := weights.sum() + silent):
        return Estimate(float(forecast), *unseen.tolist())
    rate = min(max(forecast + error / weight, 0.0), 1.0)
    # Each known outcome stands for others, and one more may be as far off as any.
    seen = min(weight / volume, 1.0)
    stands_for = np.maximum(rows.sampling / seen - 1, 0.0) if seen < 0.999 else rows.sampling - 1
    squares = np.where(
        is_silent, rows.served * (1 - rows.served), (rows.outcomes - rows.served) ** 2
    )
    heaviest = np.average(stands_for, weights=rows.weights)
    noise = (rows.weights * stands_for) @ squares + heaviest**2 * np.array([rate, 1 - rate])
    below, above = np.sqrt(margins + Z**2 * noise) / weight
    return Estimate(float(rate), max(rate - below, 0.0), min(rate + above, 1.0))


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
    value = part[0] / total
    lower = [part[1] / (part[1] + rest[0] + 1e-300), part[0] / (part[0] + rest[2])]
    upper = [part[2] / (part[2] + rest[0]), part[0] / (part[0] + rest[1] + 1e-300)]
    below, above = (math.dist(ends, [value] * 2) for ends in (lower, upper))
    return Estimate(float(value), max(value - below, 0.0), min(value + above, 1.0))
