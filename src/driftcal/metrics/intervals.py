"""A figure with its 95% interval, and the intervals that several metrics share."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core.types import Floats

UPPER_QUANTILE = 0.975
Z = NormalDist().inv_cdf(UPPER_QUANTILE)


class Estimate(NamedTuple):
    """A figure and the ends of its 95% interval. A figure that the rows cannot give is NaN."""

    value: float
    low: float = -math.inf
    high: float = math.inf


def around(value: float, margin: float) -> Estimate:
    """value ± margin."""
    return Estimate(float(value), float(value - margin), float(value + margin))


def wilson(rate: ArrayLike, count: ArrayLike) -> tuple[Floats, Floats]:
    """The ends of Wilson's interval for a rate seen in `count` rows."""
    rate, count = np.clip(rate, 0, 1), np.asarray(count)
    centre = (count * rate + Z**2 / 2) / (count + Z**2)
    margin = Z * np.sqrt(count * rate * (1 - rate) + Z**2 / 4) / (count + Z**2)
    return np.clip(centre - margin, 0, rate), np.clip(centre + margin, rate, 1)


def count_ratio(weight: float, observed: float, expected: float, squared_error: float) -> Estimate:
    """Observed over expected, from the sums of w, w·y, w·p and w·(y - p)² over independent rows.

    The interval is Wilson's, on the effective sample size. Sharp forecasts leave less
    to chance than a coin of the same rate, and their squared error bounds how much. Two more
    errors are assumed, so that a lucky run does not pass for certainty.

    A fractional outcome stands for a mix of 0s and 1s, so add y·(1 - y) to its squared error.
    """
    if not expected:
        return Estimate(math.inf, math.inf) if observed else Estimate(math.nan, 0.0)
    rate = observed / weight
    rows = weight * max(1.0, observed * (1 - rate) / (squared_error + 2))
    low, high = (float(end) * weight / expected for end in wilson(rate, rows))
    return Estimate(observed / expected, low, high)
