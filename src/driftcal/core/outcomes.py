"""Outcomes that are more than one class a row: soft labels, and padding."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks, pairing
from driftcal.core.types import Floats, Ints

_MOST_CLASSES = 16
_GOLDEN = (5**0.5 - 1) / 2


def without_padding(
    outcomes: ArrayLike, name: str, weights: Floats, ignore_index: int | None
) -> tuple[ArrayLike, Floats]:
    """Outcomes with 0 in place of `ignore_index`, and weights that leave those rows out."""
    if ignore_index is None:
        return outcomes, weights
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Real):
        raise TypeError(f"ignore_index is {ignore_index!r}: it must be a number, such as -100")
    values = checks.as_floats(outcomes, name)
    is_padding = values == ignore_index
    kept = ~is_padding.reshape(-1)
    if not is_padding.any() or weights.size not in (0, kept.size):
        return values, weights
    return np.where(is_padding, 0.0, values), weights * kept if weights.size else 1.0 * kept


def check_true_classes(
    values: ArrayLike, name: str, scores: ArrayLike, shape: tuple[int, ...], weights: Floats
) -> NDArray[Any]:
    """Class indices of shape (rows,), or soft labels of the scores' own shape (rows, classes)."""
    rows, n_classes = shape
    given = checks.as_floats(values, name, checks.CLASS_ADVICE)
    if rows and (given.shape == shape or (rows == 1 and given.shape == (n_classes,))):
        pairing.check_same_labels(pairing.labels_of(values), pairing.labels_of(scores), name)
        table = checks.check_class_probabilities(given, name)
        hard = checks.as_floats(scores, "scores").ravel()
        if np.count_nonzero(hard) == rows:  # One-hot, and not logits that are all 0.
            pairing.warn_if_swapped(hard, table.ravel(), weights, ("the table of scores", name))
        soft: Floats = table / table.sum(axis=1, keepdims=True)
        return soft
    if rows == 1 and given.ndim == 2 and given.shape[0] == n_classes and given.shape[1] > 1:
        raise ValueError(f"{name} has a row for each score: are the arguments swapped?")
    if weights.size == given.size and not weights.all():  # A row with no weight needs no class.
        given = np.where(weights.reshape(given.shape) > 0, given, 0.0)
    return checks.check_classes(given, name, rows, n_classes)


def spread_over_classes(soft: Floats) -> tuple[Ints, Ints, Floats]:
    """Soft labels as weighted rows of one class each: the row, the class and its share.

    A row spread over more than 16 classes is stood for by 16 of them, taken at even steps of its
    cumulative sum. That is unbiased, and keeps the cost linear in the classes.
    """
    wide = np.flatnonzero(np.count_nonzero(soft, axis=1) > _MOST_CLASSES)
    if wide.size:
        soft, offsets = soft.copy(), (wide[:, None] + 1) * _GOLDEN % 1
        taken = np.floor(soft[wide].cumsum(axis=1) * _MOST_CLASSES + offsets)
        soft[wide] = np.diff(taken, axis=1, prepend=0) / _MOST_CLASSES
    rows, classes = np.nonzero(soft)
    return rows, classes.copy(), soft[rows, classes]
