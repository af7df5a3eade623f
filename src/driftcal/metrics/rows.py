"""Input validation for every metric: checked rows of outcomes, forecasts and weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks, pairing
from driftcal.core.outcomes import check_true_classes, without_padding
from driftcal.core.sampling import check_sampling
from driftcal.core.types import Floats


class Rows(NamedTuple):
    """Binary outcomes and forecasts of shape (n,), or forecasts of shape (n, classes).

    The outcomes of those are class indices, or soft labels of the same shape.
    """

    outcomes: NDArray[Any]
    forecasts: Floats
    weights: Floats  # How many rows each stands for. Empty when every row counts once.


def check_rows(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    ignore_index: int | None = None,
    multiclass: bool = True,
) -> Rows:
    """Check any number of rows. With `multiclass`, a table of forecasts has one column a class."""
    forecasts = checks.as_floats(y_pred, "y_pred")
    pairing.check_same_rows(y_true=y_true, y_pred=y_pred, sample_weight=sample_weight)
    is_table = multiclass and forecasts.ndim == 2 and forecasts.shape[1] > 1
    if is_table:
        forecasts = checks.check_class_probabilities(forecasts, "y_pred", hint=_SEVERAL_LABELS)
    elif forecasts.ndim == 1 and getattr(y_true, "ndim", 1) == 2 and np.shape(y_true)[1] > 1:
        raise ValueError("y_true is a table and y_pred is not: are they swapped?")
    else:
        forecasts = checks.check_scores(forecasts, "y_pred")
    weights = checks.check_weights(sample_weight, len(forecasts))
    y_true, weights = without_padding(y_true, "y_true", weights, ignore_index)
    if is_table:
        classes = check_true_classes(y_true, "y_true", y_pred, forecasts.shape, weights)
        return Rows(classes, forecasts, weights)
    outcomes = checks.check_outcomes(y_true, "y_true", forecasts.size)
    pairing.warn_if_swapped(forecasts, outcomes, weights, ("y_pred", "y_true"))
    return Rows(outcomes, forecasts, weights)


_SEVERAL_LABELS = "; for several labels a row, pass multilabel=True to log_loss or brier_score"


def rows_to_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    *,
    multiclass: bool = False,
) -> tuple[Rows, Floats]:
    """Checked rows of which a mean can be taken, and their sampling weights if they have any."""
    rows = check_rows(
        y_true, y_pred, sample_weight, ignore_index=ignore_index, multiclass=multiclass
    )
    if not rows.outcomes.size:
        raise ValueError("y_true and y_pred are empty: a metric needs at least one row")
    if rows.weights.size and not rows.weights.any():
        cause = "sample_weight is 0 on every row" if ignore_index is None else "no row is left"
        raise ValueError(f"{cause}: a metric needs some weight")
    pairing.check_same_rows(y_true=y_true, sampling_weight=sampling_weight)
    weights, sampling = check_sampling(sampling_weight, rows.weights, len(rows.outcomes))
    return rows._replace(weights=weights), sampling


def label_by_label(y_true: ArrayLike, y_pred: ArrayLike, *weights: ArrayLike | None) -> list[Any]:
    """Tables of shape (rows, labels), and weights of rows, as one binary row for each cell."""
    pairing.check_same_rows(y_true=y_true, y_pred=y_pred)
    pairing.check_same_labels(pairing.labels_of(y_true), pairing.labels_of(y_pred), "y_true")
    outcomes, forecasts = checks.as_floats(y_true, "y_true"), checks.as_floats(y_pred, "y_pred")
    if outcomes.ndim != 2 or outcomes.shape != forecasts.shape:
        raise ValueError(
            f"y_true has shape {outcomes.shape} and y_pred {forecasts.shape}: with multilabel=True "
            "both have shape (rows, labels)"
        )
    rows, labels = outcomes.shape
    by_cell = (
        each
        if each is None or checks.is_number(each)
        else checks.check_weights(each, rows, name).repeat(labels)
        for each, name in zip(weights, ("sample_weight", "sampling_weight"), strict=True)
    )
    return [outcomes.ravel(), forecasts.ravel(), *by_cell]


def mean_of(values: Floats, weights: Floats) -> float:
    """The mean of one value a row, under checked weights."""
    return float((values * weights).sum() / weights.sum() if weights.size else values.mean())
