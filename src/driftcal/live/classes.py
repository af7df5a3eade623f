"""One arithmetic for binary and multiclass streams: a binary stream has classes 0 and 1.

A table of forecasts has one column a class, or if binary just the column of class 1.
"""

import numpy as np

from driftcal.core.jit import formula, kernel
from driftcal.core.mathematics import scale_odds
from driftcal.core.types import Floats, Ints


@formula
def chance_of(k: int, forecasts: Floats, row: int) -> float:
    """The probability that a row gives class k."""
    if forecasts.shape[1] > 1:
        return forecasts[row, k]  # type: ignore[no-any-return]
    return forecasts[row, 0] if k else 1.0 - forecasts[row, 0]  # type: ignore[no-any-return]


@formula
def split(outcome: float) -> tuple[int, float]:
    """An outcome as a share of class k + 1 and the rest of class k. Returns k and that share.

    Only a binary outcome can be a fraction, so class k + 1 exists whenever its share is not 0.
    """
    k = int(outcome)
    return k, outcome - k


@formula
def share_of(k: int, outcome: float) -> float:
    """How much of an outcome is of class k."""
    return max(0.0, 1.0 - abs(outcome - k))


@kernel
def reweighted(forecasts: Floats, weights: Floats, choice: Ints) -> Floats:
    """Multiply each class by its weight, and renormalise.

    `choice` picks the row of `weights`: one for all forecasts, or one each.
    """
    result = np.empty(forecasts.shape)
    for row in range(len(forecasts)):
        chosen = choice[min(row, choice.size - 1)]
        if forecasts.shape[1] == 1:
            p, odds = forecasts[row, 0], weights[chosen, 1] / weights[chosen, 0]
            result[row, 0] = p if odds == 1.0 else scale_odds(p, odds)
            continue
        total = 0.0
        for k in range(forecasts.shape[1]):
            result[row, k] = forecasts[row, k] * weights[chosen, k]
            total += result[row, k]
        for k in range(forecasts.shape[1]):
            result[row, k] /= total
    return result


FIRST: Ints = np.zeros(1, np.int64)
"""The `choice` that gives every forecast the first row of weights."""


def with_odds_scaled(scores: Floats, factor: float) -> Floats:
    """A one-column table with its odds multiplied. A factor of 1 returns the table itself."""
    return scores if factor == 1.0 else reweighted(scores, np.array([[1.0, factor]]), FIRST)
