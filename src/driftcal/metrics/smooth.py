"""The smooth calibration error of Błasiok and Nakkiran (2023)."""

import bisect

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core.types import Floats
from driftcal.metrics.bins import WEIGHT, even_bins
from driftcal.metrics.rows import rows_to_score

_WIDTHS = (np.arange(2, 1025) / 1024).tolist()
_POOLS = 2**15  # Rows are pooled once, far more finely than the narrowest kernel can see.


def smooth_ece(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> float:
    """An ECE with no bins to choose.

    Residuals are smoothed by a Gaussian of width σ that reflects at 0 and 1, and their absolute
    value is averaged. σ is the narrowest width that is no less than the error it gives. A forecast
    of exactly 0 or 1 counts as less than a row.

    >>> round(smooth_ece([1, 0], [0.3, 0.3]), 6)
    0.2
    """
    rows, _ = rows_to_score(y_true, y_pred, sample_weight, sampling_weight, ignore_index)
    table = even_bins(rows, _POOLS)
    weights, observed, expected = table[table[:, WEIGHT] > 0].T
    forecasts, residuals = expected / weights, observed - expected

    def error(width: float) -> float:
        gaps, density = (_smoothed(forecasts, values, width) for values in (residuals, weights))
        return float(np.abs(gaps).sum() / density.sum())

    narrowest = bisect.bisect(_WIDTHS, False, hi=len(_WIDTHS) - 1, key=lambda w: error(w) <= w)
    return error(_WIDTHS[narrowest])


def _smoothed(forecasts: Floats, values: Floats, width: float) -> Floats:
    """Values placed at their forecasts, smoothed, and read off at even steps from 0 to 1.

    The grids, and the kernel's reach of 1/2, are those of the authors' relplot, so that figures
    can be compared with published ones.
    """
    from scipy.ndimage import gaussian_filter1d

    resolution = round(10 / width)
    steps = max(1000, resolution)
    below = np.minimum(forecasts * steps, steps - 1).astype(np.int64)
    share_above = forecasts * steps - below
    grid = np.bincount(below, values * (1 - share_above), steps + 1)
    grid += np.bincount(below + 1, values * share_above, steps + 1)
    reach = int(steps * min(0.5, 8 * width))
    smooth = gaussian_filter1d(grid, width * steps, mode="mirror", radius=reach)
    readings = np.linspace(0, steps, max(200, resolution))
    return np.asarray(np.interp(readings, np.arange(steps + 1), smooth))
