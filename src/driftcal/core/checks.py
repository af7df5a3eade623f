"""Input validation: each argument becomes a NumPy array, or raises an error that names the cause.

A checked array is contiguous and writeable, so that each kernel compiles once. It may be the
caller's own array: read it, but never change or keep it.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import pairing
from driftcal.core.kernels.jit import (
    formula,
    indivisible,
    is_worthwhile,
    kernel,
    loop_kernel,
    with_fixed_types,
)
from driftcal.core.kernels.plain import if_plain
from driftcal.core.mathematics import MASKED_BELOW, headroom
from driftcal.core.types import Floats, Ints, Scale

MAX_WEIGHT = 1e15
"""Far above any count of rows, and low enough that no sum overflows."""

SUM_TOLERANCE = 0.02
"""How far class probabilities may sum from 1, since logs round them."""

UNWEIGHTED: Floats = np.empty(0)
"""The weights of a batch that has none; see `weight_at`."""

_ARRAY, _FLOAT64, _INT64 = np.ndarray, np.dtype(np.float64), np.dtype(np.int64)
_NUMBERS = float, int, bool
_SHORT = 20_000  # A kernel that kept the GIL for more rows would keep other threads waiting.
_ADVICE = {
    "score": "scores must be probabilities from 0 to 1",
    "outcome": (
        "outcomes must be 0 or 1, booleans, or a fraction between; "
        "name the positive class by passing `{name} == positive_label`"
    ),
    "weight": f"weights must be numbers from 0 to {MAX_WEIGHT:g}",
    "logit": "logits must be finite, or -inf for a masked class",
    "class": "classes must be given as column numbers, starting at 0",
    "stamp": "it must be the value that n_seen had when the forecast was issued",
}
CLASS_ADVICE = _ADVICE["class"]

Choice = TypeVar("Choice", bound=str)


def refuse(name: str, values: NDArray[Any], flat_index: int, advice: str) -> NoReturn:
    """Raise the error for one bad element, naming the argument, the position and the value."""
    position = ", ".join(map(str, np.unravel_index(flat_index, values.shape)))
    value = values.item(int(flat_index))
    error = TypeError if isinstance(value, str | bytes | complex) else ValueError
    raise error(f"{name}{f'[{position}]' if position else ''} is {value!r}: {advice}")


def as_floats(values: ArrayLike, name: str, advice: str = "it must be a number") -> Floats:
    """Real numbers of any container and type as float64, in the shape they came in."""
    if type(values) is np.ndarray and values.dtype is _FLOAT64 and values.flags.carray:
        return values
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        if (
            not array.ndim
            and isinstance(values, Iterable)
            and not isinstance(values, Sequence | _ARRAY)
        ):
            advice = "it must be a sequence, such as a list, an array or a frame"
        array = array if array.dtype.kind in "mM" else np.asarray(values, dtype=object)
        floats = list(map(_as_float, array.flat))
        if None in floats:
            refuse(name, array, floats.index(None), advice.format(name=name))
        return np.array(floats, np.float64).reshape(array.shape)
    return array.astype(np.float64, order="C")


def _as_float(value: Any) -> float | None:
    """Text, dates and complex numbers are not real numbers, though `float` takes some of them."""
    not_real = str, bytes, bytearray, complex, np.complexfloating, np.datetime64, np.timedelta64
    try:
        return None if isinstance(value, not_real) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_column(values: ArrayLike, name: str, advice: str, rows: int | None = None) -> Floats:
    """One number a row. A lone number is one row, and shape (n, 1) is squeezed."""
    array = np.array([values]) if type(values) is float else as_floats(values, name, advice)
    if array.ndim != 1:
        if array.ndim > 2 or (array.ndim == 2 and array.shape[1] != 1):
            hint = ""
            if advice is CLASS_ADVICE:
                hint = "; soft or one-hot labels must have the shape of the scores"
            elif array.shape[1:] == (2,):
                hint = f"; pass column 1 of predict_proba, `{name}[:, 1]`"
            raise ValueError(f"{name} has shape {array.shape}, not one number a row{hint}")
        array = array.reshape(-1)
    if rows is not None and array.size != rows:
        raise ValueError(f"{name} has {array.size} values for {rows} rows of scores")
    return array


def is_number(values: ArrayLike) -> bool:
    """Whether the caller passed a lone number, and so expects one back."""
    if type(values) is np.ndarray:
        return not values.ndim
    return isinstance(values, float) or np.ndim(values) == 0


@with_fixed_types
@formula
def all_within(values: Floats, high: float) -> bool:
    """Whether every value is from 0 to `high`."""
    signs = 0
    for row in range(values.size):
        signs |= headroom(values[row], high)
    return signs >= 0


@formula
def are_plain(scores: Floats, outcomes: Floats) -> bool:
    """Whether what `if_plain` gave is one short batch, which cannot be mistaken for a swap."""
    return 0 < scores.size == outcomes.size <= _SHORT and 0.0 < scores[0] < 1.0


@indivisible
@with_fixed_types
@loop_kernel
def need_no_work(p_raw: object, y: object) -> bool:
    """Whether scores and outcomes are known to pass every check just as they are."""
    scores, outcomes = if_plain(p_raw), if_plain(y)
    return are_plain(scores, outcomes) and all_within(scores, 1.0) and all_within(outcomes, 1.0)


def _require_within(values: Floats, high: float, name: str, advice: str) -> Floats:
    if values.size == 1 and 0.0 <= values.item() <= high:  # Quicker than entering a kernel.
        return values
    if is_worthwhile(values.size) and all_within(values.ravel(), high):
        return values
    within = (values >= 0) & (values <= high)
    if not within.all():
        refuse(name, values, int(within.argmin()), advice.format(name=name))
    return values


@indivisible
@with_fixed_types
@formula
def _are_scores(given: object) -> bool:
    scores = if_plain(given)
    return 0 < scores.size <= _SHORT and all_within(scores, 1.0)


def as_scores(values: ArrayLike, name: str, rows: int | None = None) -> Floats:
    """Scores of shape (n,), whose range is still to be checked."""
    return as_column(values, name, _ADVICE["score"], rows)


def check_scores(values: ArrayLike, name: str, rows: int | None = None) -> Floats:
    """Probabilities of the positive class, shape (n,)."""
    if type(values) is _ARRAY and rows is None and is_worthwhile(0) and _are_scores(values):
        return values
    return _require_within(as_scores(values, name, rows), 1.0, name, _ADVICE["score"])


def check_outcomes(values: ArrayLike, name: str, rows: int | None = None) -> Floats:
    """Binary outcomes from 0 to 1, shape (n,)."""
    advice = _ADVICE["outcome"]
    return _require_within(as_column(values, name, advice, rows), 1.0, name, advice)


def check_scores_and_outcomes(
    p_raw: ArrayLike, y: ArrayLike, trust_range: bool = False
) -> tuple[Floats, Floats]:
    """`check_scores` and `check_outcomes` with a fast path for arrays that need no conversion.

    With `trust_range`, the caller must see to it that they are from 0 to 1.
    """
    if type(p_raw) is _ARRAY and type(y) is _ARRAY:
        if y.dtype is not _FLOAT64 and y.dtype.kind in "ib":
            y = y.astype(_FLOAT64)
        if need_no_work(p_raw, y) or (trust_range and if_plain(p_raw).size == if_plain(y).size > 0):
            return p_raw, y
    elif type(p_raw) is float and type(y) in _NUMBERS and 0.0 <= p_raw <= 1.0 and 0 <= y <= 1:
        return np.array([p_raw]), np.array([y], _FLOAT64)
    pairing.check_same_rows(p_raw=p_raw, y=y)
    scores = check_scores(p_raw, "p_raw")
    return scores, check_outcomes(y, "y", scores.size)


def check_weights(values: ArrayLike | None, rows: int, name: str = "sample_weight") -> Floats:
    """One weight a row, or `UNWEIGHTED` for None."""
    if values is None:
        return UNWEIGHTED
    advice = _ADVICE["weight"]
    return _require_within(as_column(values, name, advice, rows), MAX_WEIGHT, name, advice)


def _as_whole_numbers(values: Floats, high: float, name: str, advice: str) -> Ints:
    first = _first_not_whole(values, high)
    if first >= 0:
        refuse(name, values, first, advice)
    return values.astype(np.int64)


@loop_kernel
def _first_not_whole(values: Floats, high: float) -> int:
    for row in range(values.size):
        if not (0.0 <= values[row] <= high and values[row] == np.floor(values[row])):
            return row
    return -1


def extremes(stamps: Ints) -> tuple[int, int]:
    """The earliest and the latest of some stamps."""
    return (stamps.item(),) * 2 if stamps.size == 1 else _extremes(stamps)


@with_fixed_types
@loop_kernel
def _extremes(stamps: Ints) -> tuple[int, int]:
    earliest, latest = 2**53, 0
    for row in range(stamps.size):
        earliest, latest = min(earliest, stamps[row]), max(latest, stamps[row])
    return earliest, latest


def check_stamps(values: ArrayLike, rows: int) -> Ints:
    """`as_of`, as one number for the batch or one a row."""
    if type(values) is int and 0 <= values <= 2**53:
        return np.array([values])
    if type(values) is _ARRAY and values.dtype is _INT64 and values.shape == (rows,):
        stamps = values if values.flags.carray else values.copy()
        earliest, latest = extremes(stamps)
        if earliest >= 0 and latest <= 2**53:
            return stamps
    advice = _ADVICE["stamp"]
    column = as_column(values, "as_of", advice, None if is_number(values) else rows)
    return _as_whole_numbers(column, 2.0**53, "as_of", advice)


def check_latest_stamp(stamps: Ints, n_seen: int) -> int:
    """The latest of some stamps, which cannot be ahead of the rows learned."""
    row = int(stamps.argmax()) if stamps.size > 1 else 0
    if stamps[row] > n_seen:
        refuse("as_of", stamps.squeeze(), row, f"it cannot be more than n_seen, which is {n_seen}")
    return int(stamps[row])


def check_classes(values: ArrayLike, name: str, rows: int | None, n_classes: int) -> Ints:
    """Class indices, shape (n,)."""
    classes = as_column(values, name, _ADVICE["class"], rows)
    advice = f"with {n_classes} columns of scores, classes run from 0 to {n_classes - 1}"
    advice += "; name a padding value with ignore_index"
    return _as_whole_numbers(classes, n_classes - 1.0, name, advice)


def _as_class_table(values: ArrayLike, name: str, advice: str, n_classes: int | None) -> Floats:
    table = as_floats(values, name, advice)
    if table.shape == (0,):
        return np.empty((0, n_classes or 2))
    if table.ndim not in (1, 2) or table.shape[-1] < 2:
        raise ValueError(
            f"{name} has shape {table.shape}: multiclass scores have shape (classes,) or "
            "(rows, classes), with at least two classes; reshape more axes into rows"
        )
    if n_classes is not None and table.shape[-1] != n_classes:
        raise ValueError(f"{name} has {table.shape[-1]} classes, but earlier rows had {n_classes}")
    return table


def check_class_probabilities(
    values: ArrayLike, name: str, n_classes: int | None = None, *, hint: str = ""
) -> Floats:
    """Rows of probabilities that sum to 1, shape (n, classes)."""
    table = _as_class_table(values, name, _ADVICE["score"], n_classes)
    table = np.atleast_2d(_require_within(table, 1.0, name, _ADVICE["score"]))
    sums = np.einsum("rk->r", table)
    wrong = np.abs(sums - 1) > SUM_TOLERANCE + 1e-9
    if wrong.any():
        row = wrong.argmax()
        raise ValueError(
            f"{name}[{row}] sums to {sums[row]:g}: class probabilities must sum to 1, "
            f"so divide rounded ones by their sum{hint}"
        )
    return table


@kernel
def _centre(logits: Floats, centred: Floats) -> int:
    """Subtract each row's largest logit. Returns the first row that has no softmax, or -1."""
    for row in range(logits.shape[0]):
        largest, has_nan = -math.inf, False
        for k in range(logits.shape[1]):
            largest = max(largest, logits[row, k])
            has_nan |= math.isnan(logits[row, k])
        if has_nan or math.isinf(largest):
            return row
        for k in range(logits.shape[1]):
            gap = logits[row, k] - largest
            centred[row, k] = gap if gap > MASKED_BELOW else -math.inf
    return -1


def _centre_in_numpy(logits: Floats, centred: Floats) -> int:
    largest = logits.max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        return int(np.isfinite(largest).argmin())
    with np.errstate(over="ignore"):
        np.subtract(logits, largest, out=centred)
    centred[centred <= MASKED_BELOW] = -np.inf
    return -1


def check_logits(
    values: ArrayLike, name: str, scale: Scale, n_classes: int | None = None
) -> Floats:
    """Multiclass scores as new, centred logits of shape (n, classes): each row's largest is 0."""
    if scale == "probabilities":
        with np.errstate(divide="ignore"):
            table = np.log(check_class_probabilities(values, name, n_classes))
    else:
        table = _as_class_table(values, name, _ADVICE["logit"], n_classes)
    rows = table.reshape(-1, table.shape[-1])
    centred = np.empty(rows.shape)
    row = (_centre if is_worthwhile(rows.size) else _centre_in_numpy)(rows, centred)
    if row >= 0:
        if (rows[row] == -np.inf).all():
            raise ValueError(f"{name}[{row}] is -inf for every class: one must be left unmasked")
        column = int(np.argmin(rows[row] < np.inf))
        refuse(name, table, row * rows.shape[1] + column, _ADVICE["logit"])
    return centred


def check_count(value: int, name: str, low: int = 1, high: float = math.inf) -> int:
    """A whole-number setting from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}: it must be a whole number")
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} is {value}: it must be {limits}")
    return int(value)


def check_real(
    value: float, name: str, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite setting from `low` to `high`; with `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}: it must be a number")
    number = float(value)
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        upper = "finite" if high == math.inf else f"at most {high:g}"
        lower = f"{'above' if above else 'at least'} {low:g}"
        raise ValueError(f"{name} is {value}: it must be {lower} and {upper}")
    return number


def check_choice(value: Choice, name: str, choices: Sequence[str]) -> Choice:
    """A setting that is one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}: it must be one of {', '.join(map(repr, choices))}")
    return value
