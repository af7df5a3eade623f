"""Isotonic regression, for calibrators and metrics alike."""

import numpy as np

from driftcal.core.kernels.jit import kernel, loop_kernel
from driftcal.core.mathematics import weight_at
from driftcal.core.types import Floats, Ints


@loop_kernel
def pool_adjacent_violators(values: Floats, weights: Floats, ends: Ints) -> None:
    """Replace `values` with the nearest non-decreasing sequence in weighted least squares.

    Weights must be positive. They and `ends`, of the same length, are used as scratch space.
    """
    last = -1  # The front of the arrays is a stack of pooled blocks.
    for point in range(values.size):
        mean, weight = values[point], weights[point]
        while last >= 0 and values[last] > mean:
            weight += weights[last]
            mean += (values[last] - mean) * (weights[last] / weight)
            last -= 1
        last += 1
        values[last], weights[last], ends[last] = mean, weight, point
    for point in range(values.size - 1, -1, -1):
        if last > 0 and point <= ends[last - 1]:
            last -= 1
        values[point] = values[last]


@kernel
def _pool_ties(
    order: Ints, scores: Floats, outcomes: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats]:
    distinct, rates, totals = np.empty(order.size), np.zeros(order.size), np.zeros(order.size)
    count = 0
    for row in order:
        weight = weight_at(weights, row)
        if weight > 0.0:
            if count == 0 or scores[row] > distinct[count - 1]:
                distinct[count] = scores[row]
                count += 1
            rates[count - 1] += weight * outcomes[row]
            totals[count - 1] += weight
    for point in range(count):
        rates[point] /= totals[point]
    return distinct[:count], rates[:count], totals[:count]


def fit_isotonic(
    scores: Floats, outcomes: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats]:
    """The distinct scores in order, the isotonic fit at each, and the weight at each."""
    distinct, fitted, totals = _pool_ties(np.argsort(scores), scores, outcomes, weights)
    pool_adjacent_violators(fitted, totals.copy(), np.empty(fitted.size, np.int64))
    return distinct, np.clip(fitted, 0, 1, out=fitted), totals
