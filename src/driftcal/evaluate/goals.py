"""How well a goal was met with calibrated forecasts, and with a fixed cut-off on the raw score.

The fixed cut-off is what a team would choose by hand: `driftcal.threshold` on the start of the log.
It decides only the rows that come after the outcomes that it was chosen from.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.evaluate.correlation import ratio_over_time
from driftcal.evaluate.groups import MAX_BLOCKS, Blocks
from driftcal.metrics.intervals import Estimate, wilson
from driftcal.metrics.scores import ScoredRows
from driftcal.metrics.thresholds import MEASURES, Goal, Performance, threshold

EARLY_SHARE = 0.2
_MOST_EARLY = 250_000  # Of more, the latest are used.

# The moving cut-off before the fixed one is ready, and then each of the two.
BEFORE, MOVING, FIXED = range(3)


class Issued(NamedTuple):
    """For some rows: their positions and times in the replay, and each goal's cut-off then."""

    rows: Ints
    times: Floats
    cuts: Floats


class GoalResult(NamedTuple):
    """The performance of the two decision rules, on the same rows.

    Attributes:
        n_rows: The last so many scored rows: those that the fixed cut-off decided, if there is one.
        calibrated: Of acting on the first method's forecasts, from the cut-off of their time.
        fixed: Of acting on raw scores from `fixed_cut`. Both are None if the log ends too soon.
    """

    goal: Goal
    n_rows: int
    calibrated: Performance
    fixed: Performance | None
    fixed_cut: float | None


class GoalSums(Blocks):
    """Confusion matrices by block of rows and decision rule.

    Args:
        n_rows: In the whole log.
        window: On the replay's clock.
    """

    def __init__(self, goal: Goal, n_rows: int, window: float, is_silence_negative: bool) -> None:
        super().__init__(MAX_BLOCKS, 3, 2, 2)
        self.goal, self._window, self._is_negative = goal, window, is_silence_negative
        self._n_early, self._n_compared = math.ceil(EARLY_SHARE * n_rows), 0
        self._early: list[Floats] = []
        self._ready = math.inf  # When the early rows' windows have all closed.
        self._fixed_cut: float | None = None

    def add(
        self,
        issued: Issued,
        raw: ScoredRows,
        calibrated: ScoredRows,
        weights: tuple[Floats, Floats],
        reported: Floats,
    ) -> None:
        """Add the next rows, with this goal's cut-offs, their repeats and sampling weights."""
        is_early = issued.rows < self._n_early
        if (is_kept := is_early & (issued.rows >= self._n_early - _MOST_EARLY)).any():
            self._early.append(
                np.array([raw.outcomes, raw.forecasts, *weights, reported])[:, is_kept]
            )
            self._ready = issued.times[is_kept][-1] + self._window
        is_compared = ~is_early & (issued.times > self._ready)
        if self._early and is_compared.any():
            self._choose()
        is_compared &= self._fixed_cut is not None
        self._n_compared += int(is_compared.sum())
        blocks, weight = self._place(is_early.size), weights[0] * weights[1]
        for rule, rows, cut, counted in (
            (np.where(is_compared, MOVING, BEFORE), calibrated, issued.cuts, weight),
            (FIXED, raw, self._fixed_cut or 0.0, weight * is_compared),
        ):
            cells = 12 * blocks + 4 * rule + (rows.forecasts >= cut)
            for outcome, shares in enumerate((1 - rows.outcomes, rows.outcomes)):
                sums = np.bincount(cells + 2 * outcome, counted * shares, self._sums.size)
                self._sums += sums.reshape(self._sums.shape)

    def _choose(self) -> None:
        outcomes, scores, repeats, sampling, reported = np.hstack(self._early)
        self._early, is_unreported = [], reported > self._ready
        repeats = repeats * (self._is_negative | ~is_unreported)
        if repeats.any():
            goal = {self.goal.measure: self.goal.target, "confidence": self.goal.confidence}
            self._fixed_cut = threshold(
                outcomes * ~is_unreported,
                scores,
                sample_weight=repeats,
                sampling_weight=sampling,
                **goal,
            ).value

    def result(self) -> GoalResult:
        """The totals."""
        if not self.sums[:, FIXED].any():
            return GoalResult(self.goal, self._n_rows, self._total(BEFORE), None, None)
        totals = self._total(MOVING), self._total(FIXED)
        return GoalResult(self.goal, self._n_compared, *totals, self._fixed_cut)

    def _total(self, rule: int) -> Performance:
        sums = self.sums[:, rule]
        first = int(sums.any(axis=(1, 2)).argmax())
        edges = self.edges[first:] - self.edges[first]
        return Performance(*(_rate(*share_of(each, sums[first:]), edges) for each in MEASURES))


def share_of(measure: str, sums: Floats) -> tuple[Floats, Floats]:
    """A measure's numerator and denominator, from sums by block, outcome and action."""
    (passes, alarms), (misses, hits) = np.moveaxis(sums, 0, -1)
    return {
        "precision": (hits, hits + alarms),
        "recall": (hits, hits + misses),
        "false_positive_rate": (alarms, alarms + passes),
        "alert_rate": (hits + alarms, hits + alarms + misses + passes),
    }[measure]


def _rate(above: Floats, below: Floats, edges: Ints) -> Estimate:
    """A ratio whose interval is at least as wide as it would be for independent rows."""
    if not below.sum():
        return Estimate(math.nan, 0.0, 1.0)
    value, low, high = ratio_over_time(above, below, edges)
    least, most = wilson(np.array(value), np.array(below.sum()))
    return Estimate(value, max(min(low, float(least)), 0.0), min(max(high, float(most)), 1.0))
