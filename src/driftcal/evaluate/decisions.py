"""The cost of acting on the forecasts, before and after calibration."""

from typing import NamedTuple, Self

import numpy as np

from driftcal.core import checks
from driftcal.core.types import Floats
from driftcal.evaluate.correlation import ratio_over_time
from driftcal.evaluate.groups import MAX_BLOCKS, Blocks
from driftcal.metrics import Estimate, RunningSummary

_MAX_COST = 1e15

# Which forecasts call for action on a row: 1 for the raw score, plus 2 for the calibrated one.
_NEITHER, _RAW_ALONE, _CALIBRATED_ALONE, _BOTH = range(4)


class Costs(NamedTuple):
    """What acting on a negative costs, and what missing a positive costs."""

    false_positive: float
    false_negative: float

    @classmethod
    def of(cls, cost_fp: float | None, cost_fn: float | None) -> Self | None:
        """Checked costs, or None if neither is given."""
        if cost_fp is None and cost_fn is None:
            return None
        if cost_fp is None or cost_fn is None:
            raise ValueError(
                "give the costs of both errors: --cost-fp and --cost-fn (cost_fp= and cost_fn=)"
            )
        return cls(
            checks.check_real(cost_fp, "the cost of a false positive", 0, _MAX_COST, above=True),
            checks.check_real(cost_fn, "the cost of a false negative", 0, _MAX_COST, above=True),
        )

    @property
    def threshold(self) -> float:
        """The probability from which acting costs no more, on average, than not acting."""
        return self.false_positive / (self.false_positive + self.false_negative)


class Policy(NamedTuple):
    """The result of acting on every forecast at or above a threshold. Counts are weighted."""

    acted: float
    false_positives: float
    false_negatives: float
    cost: float


class Decisions(NamedTuple):
    """Acting on the calibrated forecasts, compared with acting on the raw scores.

    Attributes:
        threshold: The probability from which acting is cheaper than not acting.
        changed: The weight of the rows on which the two decisions differ.
        saved: The cost with the `raw` scores less that with the `calibrated` forecasts.
    """

    threshold: float
    raw: Policy
    calibrated: Policy
    changed: float
    saved: Estimate


class DecisionSums(Blocks):
    """The weight of the rows by block, outcome, and which forecasts call for action."""

    def __init__(self, costs: Costs) -> None:
        super().__init__(MAX_BLOCKS, 2, 4)
        self.costs = costs

    def add(self, outcomes: Floats, raw: Floats, calibrated: Floats, weights: Floats) -> None:
        """Add the next rows. `weights` may be empty, for weights of 1."""
        threshold = self.costs.threshold
        actions = _RAW_ALONE * (raw >= threshold) + _CALIBRATED_ALONE * (calibrated >= threshold)
        cells = 4 * self._place(outcomes.size) + actions
        for outcome, shares in enumerate((1 - outcomes, outcomes)):
            counted = shares * weights if weights.size else shares
            self._sums[:, outcome] += np.bincount(cells, counted, 4 * MAX_BLOCKS).reshape(-1, 4)

    def result(self) -> Decisions:
        """The two policies."""
        negatives, positives = self.sums.swapaxes(0, 1)
        policies, block_costs = [], []
        for alone, other in ((_RAW_ALONE, _CALIBRATED_ALONE), (_CALIBRATED_ALONE, _RAW_ALONE)):
            wrong = negatives[:, [alone, _BOTH]].sum(axis=1)
            missed = positives[:, [other, _NEITHER]].sum(axis=1)
            cost = self.costs.false_positive * wrong + self.costs.false_negative * missed
            acted = wrong + positives[:, [alone, _BOTH]].sum(axis=1)
            policies.append(Policy(*(float(each.sum()) for each in (acted, wrong, missed, cost))))
            block_costs.append(cost)
        rows = negatives + positives
        a_row = ratio_over_time(block_costs[0] - block_costs[1], rows.sum(axis=1), self.edges)
        saved = Estimate(*(float(each * rows.sum()) for each in a_row))
        changed = float(rows[:, [_RAW_ALONE, _CALIBRATED_ALONE]].sum())
        return Decisions(self.costs.threshold, policies[0], policies[1], changed, saved)


def best_fixed_policy(raw: RunningSummary, costs: Costs) -> Policy:
    """The cheapest threshold on the raw score in hindsight, among the summary's 200 or so."""
    outcomes, _, weights = raw.pooled()
    weights = weights * (raw.weight / weights.sum())
    missed = np.append(0.0, np.cumsum(outcomes * weights))
    wrong, acted = (
        np.append(np.cumsum(each[::-1])[::-1], 0.0) for each in ((1 - outcomes) * weights, weights)
    )
    cost = costs.false_positive * wrong + costs.false_negative * missed
    return Policy(*(float(each[cost.argmin()]) for each in (acted, wrong, missed, cost)))
