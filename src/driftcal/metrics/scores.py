"""The proper scores: log loss and Brier, row by row and on average."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.metrics.rows import label_by_label, mean_of, rows_to_score

_CLIP = float(np.finfo(np.float64).eps)
_LN2 = math.log(2)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))


class ScoredRows(NamedTuple):
    """Each row's losses, and the yes-or-no question on which its calibration is measured.

    For multiclass rows that is the top label: whether it was right, and its probability.
    """

    outcomes: Floats
    forecasts: Floats
    log_losses: Floats
    squared_errors: Floats


@formula
def _surprise(p: float) -> float:
    """-ln p, with p kept one float64 epsilon from 0 and 1.

    Unlike the C library's logarithm it vectorises: p = 2^k·m with m within √2 of 1, and
    ln m = 2·atanh((m - 1) / (m + 1)) by its series.
    """
    bits = np.float64(min(max(p, _CLIP), 1.0 - _CLIP)).view(np.int64)
    k = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (k << 52)).view(np.float64)
    s, series = (m - 1.0) / (m + 1.0), 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (s * s) + coefficient
    return -(np.int32(k) * _LN2 + s * series)


@formula
def _binary_log_loss(y: float, p: float) -> float:
    return y * _surprise(p) + (1.0 - y) * _surprise(1.0 - p)


@loop_kernel
def _score_binary(
    outcomes: Floats, forecasts: Floats, log_losses: Floats, squared_errors: Floats
) -> None:
    for row in range(outcomes.size):
        log_losses[row] = _binary_log_loss(outcomes[row], forecasts[row])
        squared_errors[row] = (forecasts[row] - outcomes[row]) ** 2


@loop_kernel
def _score_classes(
    classes: Ints,
    table: Floats,
    right: Floats,
    confidence: Floats,
    log_losses: Floats,
    squared_errors: Floats,
) -> None:
    scale = 0.5 if table.shape[1] == 2 else 1.0  # Two columns score as the binary forecast does.
    for row in range(classes.size):
        top, largest, total = 0, -1.0, 0.0
        for k in range(table.shape[1]):
            total += (table[row, k] - (k == classes[row])) ** 2
            top = k if table[row, k] > largest else top
            largest = max(largest, table[row, k])
        right[row], confidence[row] = top == classes[row], largest
        log_losses[row] = _surprise(table[row, classes[row]])
        squared_errors[row] = scale * total


def _score_soft_labels(soft: Floats, table: Floats) -> ScoredRows:
    top = np.arange(len(table)), table.argmax(axis=1)
    log_losses = -(soft * np.log(np.clip(table, _CLIP, 1 - _CLIP))).sum(axis=1)
    squared_errors = ((table - soft) ** 2).sum(axis=1) / (2 if table.shape[1] == 2 else 1)
    return ScoredRows(soft[top], table[top], log_losses, squared_errors)


def score_rows(outcomes: NDArray[Any], forecasts: Floats) -> ScoredRows:
    """Score checked rows, binary or multiclass."""
    if outcomes.ndim == 2:
        return _score_soft_labels(outcomes, forecasts)
    n = outcomes.size
    if forecasts.ndim == 1:
        scored = ScoredRows(outcomes, forecasts, np.empty(n), np.empty(n))
        _score_binary(*scored)
    else:
        scored = ScoredRows(np.empty(n), np.empty(n), np.empty(n), np.empty(n))
        _score_classes(outcomes, forecasts, *scored)
    return scored


def _score(
    given: tuple[Any, ...], ignore_index: int | None, multilabel: bool
) -> tuple[ScoredRows, Floats]:
    y_true, y_pred, repeats, sampling = label_by_label(*given) if multilabel else given
    rows, _ = rows_to_score(y_true, y_pred, repeats, sampling, ignore_index, multiclass=True)
    return score_rows(rows.outcomes, rows.forecasts), rows.weights


def brier_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    multilabel: bool = False,
) -> float:
    """The mean of (forecast - outcome)².

    With one column of `y_pred` a class, `y_true` holds class indices and the squares are summed
    over classes. As in scikit-learn, the sum is halved when there are only two.

    >>> round(brier_score([1, 0], [0.2, 0.2]), 6)
    0.34
    """
    given = y_true, y_pred, sample_weight, sampling_weight
    scored, weights = _score(given, ignore_index, multilabel)
    return mean_of(scored.squared_errors, weights)


def log_loss(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    multilabel: bool = False,
) -> float:
    """The mean of -ln(the probability given to what happened), binary or multiclass.

    As in scikit-learn, probabilities are kept 2.2e-16 from 0 and 1, so a row costs at most 36.04.
    With `multilabel`, each column is a yes-or-no question of its own, and the mean is over all.

    >>> round(log_loss([2, 0], [[0.25, 0.25, 0.5], [0.5, 0.5, 0.0]]), 4)
    0.6931
    """
    given = y_true, y_pred, sample_weight, sampling_weight
    scored, weights = _score(given, ignore_index, multilabel)
    return mean_of(scored.log_losses, weights)
