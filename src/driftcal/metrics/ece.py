"""Calibration errors over equal bins of the forecast."""

import math

import numpy as np
from numpy.typing import ArrayLike

from driftcal.metrics.bins import DEFAULT_BINS, WEIGHT, choose_bins, effective_sizes, mean_gap
from driftcal.metrics.rows import Rows, rows_to_score
from driftcal.metrics.scores import score_rows


def expected_calibration_error(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    n_bins: int = DEFAULT_BINS,
    *,
    sample_weight: ArrayLike | None = None,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    bins: ArrayLike | None = None,
) -> float:
    """The row-weighted mean of |mean outcome - mean forecast| over equal bins of [0, 1].

    It evaluates the probability of the positive class. `n_bins` comes third, as in streamcal.

    >>> round(expected_calibration_error([1, 1], [0.2, 0.8], n_bins=2), 6)
    0.5
    """
    rows, _ = rows_to_score(y_true, y_pred, sample_weight, sampling_weight, ignore_index)
    return mean_gap(choose_bins(n_bins, bins)(rows))


def debiased_ece(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_bins: int = DEFAULT_BINS,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    bins: ArrayLike | None = None,
) -> float:
    """The root mean square gap over equal bins, less the part that chance alone would give.

    A bin of n rows with outcome rate r has r·(1 - r) / (n - 1) taken from its squared gap, and a
    bin of one row adds nothing (Kumar, Liang and Ma, 2019).

    >>> debiased_ece([1, 1, 1, 0], [0.5] * 4)
    0.0
    """
    rows, sampling = rows_to_score(y_true, y_pred, sample_weight, sampling_weight, ignore_index)
    table = (binning := choose_bins(n_bins, bins))(rows)
    effective = effective_sizes(table, binning, rows, sampling)
    used = effective > 1 + 1e-9 * bool(
        sampling.size
    )  # One sampled row has an effective size of 1, but for rounding.
    weight, observed, expected = table[used].T
    rate = observed / weight
    squared_gaps = (rate - expected / weight) ** 2 - rate * (1 - rate) / (effective[used] - 1)
    return math.sqrt(max(0.0, weight @ squared_gaps / table[:, WEIGHT].sum()))


def top_label_ece(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_bins: int = DEFAULT_BINS,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    bins: ArrayLike | None = None,
) -> float:
    """The ECE of the likeliest class's probability, against whether that class was right.

    It takes binary or multiclass forecasts. A tie goes to the first class.

    >>> round(top_label_ece([1, 1], [0.2, 0.8], n_bins=2), 6)
    0.3
    """
    (y, p, weights), _ = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index, multiclass=True
    )
    if p.ndim == 1:
        right, confidence = np.where(p > 0.5, y, 1 - y), np.maximum(p, 1 - p)
    else:
        right, confidence, _, _ = score_rows(y, p)
    return mean_gap(choose_bins(n_bins, bins)(Rows(right, confidence, weights)))


def classwise_ece(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_bins: int = DEFAULT_BINS,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    bins: ArrayLike | None = None,
) -> float:
    """The mean over classes of each one's ECE against the rest, for binary or multiclass forecasts.

    >>> round(classwise_ece([0], [[0.5, 0.3, 0.2]]), 4)
    0.3333
    """
    (y, p, weights), _ = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index, multiclass=True
    )
    binning = choose_bins(n_bins, bins)
    if p.ndim == 1:
        y, p = np.column_stack([1 - y, y]), np.column_stack([1 - p, p])
    columns = (y[:, k] if y.ndim == 2 else y == k for k in range(p.shape[1]))
    classes = (Rows(c.astype(float), q.copy(), weights) for c, q in zip(columns, p.T, strict=True))
    return float(np.mean([mean_gap(binning(rows)) for rows in classes]))
