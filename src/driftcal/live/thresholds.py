"""Chooses the cut-off on a stream's forecasts that meets a goal, such as a minimum precision.

Recent rows are forecast again with the current map, and its posterior error is taken in the
unfavourable direction. With many classes, the decision is whether to accept the top label.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.ledger import spread_over
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED
from driftcal.live.monitor.monitor import STEPS_PER_WINDOW
from driftcal.live.performance import NO_PERFORMANCE, is_excluded, is_in_blind_spot, is_outside
from driftcal.metrics import thresholds
from driftcal.metrics.intervals import Z
from driftcal.metrics.thresholds import TINY, Counts, Goal, Performance, Threshold, confusion

if TYPE_CHECKING:
    from driftcal.live.stream import Stream

_MOST_ROWS, _LATEST_ROWS = 2**14, 2**10  # Of the rows that stand for present traffic.
_LEAST_ERROR = 1 / 8  # In log-odds. Labels cannot rule out a change too recent to show in them.


class _Traffic(NamedTuple):
    """Recent rows as the current map forecasts them, and the cut-offs in falling order."""

    cuts: Floats
    labels: Floats  # How many recent labels each cut-off adds to those that are acted on.
    first_cuts: Ints  # By row, the first cut-off that acts on it.
    weights: Floats
    log_odds: Floats
    errors: Floats  # Their standard deviations.
    is_unseen: NDArray[np.bool_]  # No outcome is observed at such a score.

    def matrix(self, measure: str, z: float, more: float = 0.0) -> Counts:
        """The confusion matrix with forecasts z standard errors worse, after `more` labels."""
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
        """The index of the most useful cut-off that meets a goal, or 0 if none does."""
        matrix = self.matrix(goal.measure, float(ndtri(goal.confidence)), more)
        good, bad = matrix.sides(goal.measure)
        if goal.confidence == 0.5:
            is_met = good.total / (good.total + bad.total + TINY) >= goal.share
        else:
            is_met = thresholds.p_value(good, bad, goal.share) < 1 - goal.confidence
        met = np.flatnonzero(is_met[1:]) + 1
        return int(met[0 if goal.measure == "recall" else -1]) if met.size else 0

    def performance(self, index: int) -> Performance:
        """The estimated performance of one cut-off."""
        each = ([self.matrix(m, z).at([index]) for z in (0, Z, -Z)] for m in Performance._fields)
        return Performance(*(thresholds.performance_at(*own)[k] for k, own in enumerate(each)))

    def _events_per_label(self, more: float) -> Floats:
        """By cell and cut-off, the events that a label stands for, which limits any bound."""
        events = np.bincount(self.first_cuts, self.weights, self.cuts.size)
        both = np.array([events, self.labels + more * events / events.sum()])
        sums = confusion(both, both) + 1e-9
        ratios: Floats = (sums[::2] / sums[1::2]).repeat(2, axis=0)
        return ratios

    def _by_cut(self, q: Floats, power: int) -> Floats:
        parts = (self.weights * q) ** power, (self.weights * (1 - q)) ** power
        return np.array([np.bincount(self.first_cuts, part, self.cuts.size) for part in parts])


def cut_off_of(stream: "Stream", goal: Goal) -> float:
    """The `value` of `threshold_of`, without the cost of its estimates."""
    rows = _recent_rows(stream)
    if rows.size and (chosen := (traffic := _traffic_of(stream, rows)).best(goal)):
        return float(traffic.cuts[chosen])
    return _safest(goal)[0]


def _safest(goal: Goal) -> tuple[float, int]:
    """The cut-off that cannot miss a goal, and its index: to act on all rows, or on none."""
    return (0.0, -1) if goal.measure == "recall" else (math.inf, 0)


def threshold_of(stream: "Stream", goal: Goal) -> Threshold:
    """See `LiveCalibrator.threshold`."""
    fallback, fallback_index = _safest(goal)
    if not (rows := _recent_rows(stream)).size:
        return Threshold(fallback, *NO_PERFORMANCE, None, "There are no recent forecasts to go by.")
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
        note = thresholds.shortfall(goal, needed) + caveat
    return Threshold(fallback, *traffic.performance(fallback_index), needed, note)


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
    starts = thresholds.thinned(np.bincount(ranks, weights).astype(float))
    # Midway between two values, so that tied forecasts do not straddle it when they move.
    cuts = np.hstack([math.inf, -(values[starts[1:] - 1] + values[starts[1:]]) / 2, 0.0])

    def cut_indices_of(q: Floats) -> Ints:
        return (-cuts).searchsorted(-q)

    labelled = _labelled_rows(stream)
    kept = labelled[spread_over(labelled.size, _MOST_ROWS)]
    seen = _forecast_again(stream, kept)[0]
    labels = np.bincount(cut_indices_of(seen), ledger.rows["repeats"][kept], cuts.size)
    if stream.settings.is_negative and kept.size:  # Silence is observed too.
        seen = np.append(seen, served[ledger.rows["propensity"][rows] > 0])
    return _Traffic(
        cuts,
        labels.astype(float) * (labelled.size / max(kept.size, 1)),
        cut_indices_of(served),
        weights,
        logit(forecasts.clip(1e-12, 1 - 1e-12)),
        np.sqrt(variance),
        is_in_blind_spot(stream, ledger.scores[rows], served) | is_outside(served, seen),
    )


def _labelled_rows(stream: "Stream") -> Ints:
    """The ledger's rows whose outcomes are known and usable."""
    ledger = stream.ledger
    own = slice(ledger.table.start, ledger.table.end)
    facts = ledger.rows[own]
    is_negative = (facts["flags"] & CLOSED > 0) & stream.settings.is_negative
    is_known = ((facts["outcome"] != SILENT) | is_negative) & (facts["earlier"] == 0)
    is_known &= (facts["propensity"] > 0) & (facts["flags"] & SKIPPED == 0)
    return own.start + np.flatnonzero(is_known & ~is_excluded(stream, facts, ledger.context[own]))


def _forecast_again(stream: "Stream", rows: Ints) -> tuple[Floats, Floats, Floats]:
    """For the top label: the forecast within the limits, without them, and its variance."""
    forecasts, variance = stream.reforecast(rows, False)
    served = stream.limited(stream.ledger.scores[rows], forecasts)
    top = np.arange(rows.size), served.argmax(axis=1)
    return served[top], forecasts[top], variance[top]
