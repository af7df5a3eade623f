"""One arithmetic for binary and multiclass streams: a binary stream has classes 0 and 1.

A table of forecasts has one column a class, or if binary just the column of class 1.
"""

import math

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.maps.shapes import SoftmaxMap
from driftcal.core.mathematics import scale_odds
from driftcal.core.types import Floats, Inputs


@formula
def share_of(k: int, outcome: float) -> float:
    """How much of an outcome is of class k."""
    return max(0.0, 1.0 - abs(outcome - k))


@with_fixed_types
@loop_kernel
def _shift_into(result: Floats, forecasts: Floats, shifts: Floats) -> None:
    if forecasts.shape[1] == 1:
        odds = math.exp(shifts[0])
        for row in range(len(forecasts)):
            p = forecasts[row, 0]
            result[row, 0] = p if odds == 1.0 else scale_odds(p, odds)
        return
    for k in range(forecasts.shape[1]):
        weight = math.exp(shifts[k])
        for row in range(len(forecasts)):
            result[row, k] = forecasts[row, k] * weight
    for row in range(len(forecasts)):
        total = 0.0
        for k in range(forecasts.shape[1]):
            total += result[row, k]
        for k in range(forecasts.shape[1]):
            result[row, k] /= total


def shifted(forecasts: Floats, shifts: Floats) -> Floats:
    """A new table, with a shift added to the log-odds, or to each class's log probability."""
    result = np.empty(forecasts.shape)
    _shift_into(result, forecasts, shifts)
    return result


def with_odds_scaled(scores: Floats, factor: float) -> Floats:
    """A one-column table with its odds multiplied. A factor of 1 returns the table itself."""
    return scores if factor == 1.0 else shifted(scores, np.array([math.log(factor)]))


def probabilities(scores: Floats, inputs: Inputs, keep_rate: float) -> Floats:
    """What a table of scores claims, after `keep_rate`."""
    if inputs == "binary":
        return with_odds_scaled(scores, keep_rate)
    if not scores.size:
        return scores
    return SoftmaxMap.of_temperature(inputs, 1.0).calibrate(scores).reshape(scores.shape)
