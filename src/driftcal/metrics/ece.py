"""Calibration errors over equal bins of the forecast."""

from numpy.typing import ArrayLike

from driftcal.metrics.bins import DEFAULT_BINS, even_bins, mean_gap
from driftcal.metrics.rows import rows_to_score


def expected_calibration_error(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    n_bins: int = DEFAULT_BINS,
    *,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The row-weighted mean of |mean outcome - mean forecast| over equal bins of [0, 1].

    It judges the probability of the positive class. `n_bins` comes third, as in streamcal.

    >>> round(expected_calibration_error([1, 1], [0.2, 0.8], n_bins=2), 6)
    0.5
    """
    return mean_gap(even_bins(rows_to_score(y_true, y_pred, sample_weight), n_bins))
