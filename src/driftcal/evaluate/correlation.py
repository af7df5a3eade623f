"""Intervals for sums over rows that are correlated in time."""

import math

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.metrics.intervals import UPPER_QUANTILE, Estimate, around

_MOST_COSINES = 16


def ratio_over_time(above: Floats, below: Floats, edges: Ints) -> Estimate:
    """Σ above / Σ below, for sums over the blocks of rows between consecutive `edges`.

    The variance of a long sum is its spectral density near frequency zero, whatever the correlation
    over shorter spans. So project the residuals on the first few cosines: each projection is
    roughly an independent draw of the sum's error, which makes the interval Student's. This is the
    equal-weighted cosine estimator of Lazarus, Lewis, Stock and Watson (2018), with their
    0.4·n^(2/3) cosines, but never more than 16.
    """
    from scipy.special import stdtrit

    total, n_rows = below.sum(), edges[-1]
    if not total:
        return Estimate(math.nan, math.nan, math.nan)
    ratio = float(above.sum() / total)
    n_cosines = min(_MOST_COSINES, int(0.4 * n_rows ** (2 / 3)))
    if not n_cosines:
        return Estimate(ratio)
    middles = (edges[:-1] + edges[1:]) / (2 * n_rows)
    cosines = math.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, n_cosines + 1), middles))
    errors = cosines @ ((above - ratio * below) / total)
    standard_error = math.hypot(*errors) / math.sqrt(n_cosines)
    return around(ratio, float(stdtrit(n_cosines, UPPER_QUANTILE)) * standard_error)
