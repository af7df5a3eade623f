"""The edge of every metric: checked rows of outcomes, forecasts and weights."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks
from driftcal.core.types import Floats


class Rows(NamedTuple):
    """Binary outcomes with forecasts of shape (n,), or class indices with shape (n, classes)."""

    outcomes: NDArray[Any]
    forecasts: Floats
    weights: Floats  # Empty when every row counts once.


def check_rows(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    multiclass: bool = True,
) -> Rows:
    """Check any number of rows. With `multiclass`, a table of forecasts has one column a class."""
    forecasts = checks.as_floats(y_pred, "y_pred")
    outcomes: NDArray[Any]
    if multiclass and forecasts.ndim == 2 and forecasts.shape[1] > 1:
        forecasts = checks.check_class_probabilities(forecasts, "y_pred")
        outcomes = checks.check_classes(y_true, "y_true", len(forecasts), forecasts.shape[1])
    else:
        forecasts = checks.check_scores(forecasts, "y_pred")
        outcomes = checks.check_outcomes(y_true, "y_true", forecasts.size)
    return Rows(outcomes, forecasts, checks.check_weights(sample_weight, outcomes.size))


def rows_to_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    multiclass: bool = False,
) -> Rows:
    """Check rows, and refuse a batch of which no mean can be taken."""
    rows = check_rows(y_true, y_pred, sample_weight, multiclass=multiclass)
    if not rows.outcomes.size:
        raise ValueError("y_true and y_pred are empty: a metric needs at least one row")
    if rows.weights.size and not rows.weights.any():
        raise ValueError("sample_weight is 0 on every row: a metric needs some weight")
    return rows


def mean_of(values: Floats, weights: Floats) -> float:
    """The mean of one value a row, under checked weights."""
    return float((values * weights).sum() / weights.sum() if weights.size else values.mean())
