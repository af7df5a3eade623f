"""Reading context: the other things that are known about each row, such as a country or an amount.

Floats are numbers. Anything else is a category, whose values are named as text.
"""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

import numpy as np

from driftcal.core.types import Floats

Kind = Literal["category", "number"]

Labels = list[str | int]
"""A category's values. An integer stands for its digits."""

Values = Labels | Floats
"""A checked column, with one value for all rows or one a row."""

SEGMENT, MODEL = "segment", "model"
MAX_NAME_LENGTH = 256
MISSING = ""
"""The name of a missing value in a category."""

MISSING_NUMBER = -math.inf
"""Infinite numbers are made finite, which leaves this for the missing ones."""

_LARGEST = float(np.finfo(np.float64).max)
_NUMPY_TYPE = np.dtype(object)
_FLOATS = (float, np.floating, Decimal)


def read_context(context: Any, rows: int, kinds: Mapping[str, Kind]) -> dict[str, Values]:
    """Check a dict of columns or a data frame. `kinds` has the columns that are already known.

    A new column that holds only missing values is left out, since its kind is unknown.
    """
    if context is None:
        return {}
    if not isinstance(context, Mapping) and not hasattr(context, "columns"):
        found = type(context).__name__
        raise TypeError(f"context is a {found}: it must be a dict of columns, or a data frame")
    names = list(context if isinstance(context, Mapping) else context.columns)
    columns = {}
    for name in names:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            limit = f"text of 1 to {MAX_NAME_LENGTH} characters"
            raise TypeError(f"context has a column named {name!r:.100}: a name must be {limit}")
        if name == MODEL:
            raise ValueError('context has a column named "model": pass it as model= instead')
        kind = "category" if name == SEGMENT else kinds.get(name)
        values = _read_column(context[name], f"context[{name!r}]", rows, kind)
        if values is not None:
            columns[name] = values
    return columns


def read_row(context: Any, kinds: Mapping[str, Kind]) -> dict[str, str | float]:
    """`read_context` for one row: a name for each category, and a float for each number.

    Plain values of known columns, which a model server passes for each event, skip the arrays.
    """
    row: dict[str, str | float] = {}
    if type(context) is dict:
        for name, value in context.items():
            kind, given = kinds.get(name), type(value)
            if kind == "category" and given is str and len(value) <= MAX_NAME_LENGTH:
                row[name] = value
            elif kind == "category" and given is int:
                row[name] = str(value)
            elif kind == "number" and given is float and -_LARGEST <= value <= _LARGEST:
                row[name] = value
            else:
                row |= _only_row(read_context({name: value}, 1, kinds))
        return row
    return _only_row(read_context(context, 1, kinds))


def _only_row(columns: dict[str, Values]) -> dict[str, str | float]:
    return {name: str(v[0]) if isinstance(v, list) else v.item() for name, v in columns.items()}


def _read_column(given: Any, argument: str, rows: int, kind: Kind | None) -> Values | None:
    if type(given) is str and kind != "number" and len(given) <= MAX_NAME_LENGTH:
        return [given]
    if type(given) is float and kind == "number" and math.isfinite(given):
        return np.array([given])
    array, is_declared_category = _as_array(given)
    if array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"{argument} has shape {array.shape}: give one, or one for each of {rows}")
    array = array.reshape(-1)
    if array.dtype.kind == "f" and kind != "category" and not is_declared_category:
        return None if kind is None and np.isnan(array).all() else _as_numbers(array)
    if array.dtype.kind == "U" and array.itemsize <= 4 * MAX_NAME_LENGTH and kind != "number":
        return array.tolist()  # type: ignore[no-any-return]
    if array.dtype.kind in "iu":
        return _as_numbers(array) if kind == "number" else array.tolist()
    values = array.tolist()
    types = set(map(type, values))
    if types == {str} and kind != "number" and max(map(len, values)) <= MAX_NAME_LENGTH:
        return list(values)
    present = [value for value in values if not is_missing(value)]
    if kind is None and not is_declared_category:
        if not present:
            return None
        all_real = all(map(_is_real, present))
        kind = "number" if all_real and any(isinstance(v, _FLOATS) for v in present) else None
    if kind == "number":
        return _as_numbers(np.array([_number(v, argument, row) for row, v in enumerate(values)]))
    return [_label(v, argument, row, is_declared_category) for row, v in enumerate(values)]


def _as_array(given: Any) -> tuple[np.ndarray[Any, Any], bool]:
    """An array, and whether a data frame's type says that its values are not numbers."""
    if isinstance(given, (list, tuple)):  # NumPy would turn [1, "a"] into ["1", "a"].
        return np.array(given, object), False
    if not isinstance(getattr(given, "dtype", _NUMPY_TYPE), np.dtype):
        type_name = str(given.dtype).lower()
        if not type_name.startswith(("float", "double", "decimal")):
            # NumPy would turn integers with a gap into floats.
            is_untyped = type_name in ("null", "object")
            values = given.to_list() if hasattr(given, "to_list") else given
            return np.fromiter(values, object, len(given)), not is_untyped
    array = np.asarray(given)
    return (array.astype("M8[us]") if array.dtype.kind == "M" else array), False


def _as_numbers(array: np.ndarray[Any, Any]) -> Floats:
    finite: Floats = np.clip(array.astype(np.float64), -_LARGEST, _LARGEST)
    return np.fmax(finite, MISSING_NUMBER, out=finite)


def _is_real(value: Any) -> bool:
    return isinstance(value, (numbers.Real, Decimal)) and not isinstance(value, bool)


def _number(value: Any, argument: str, row: int) -> float:
    if is_missing(value):
        return math.nan
    if not _is_real(value):
        raise TypeError(f"{argument}[{row}] is {value!r:.100}, but this column holds numbers")
    return float(value)


def _label(value: Any, argument: str, row: int, takes_fractions: bool) -> str:
    if is_missing(value):
        return MISSING
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, _FLOATS) and math.isfinite(value) and value == int(value):
        return str(int(value))
    if isinstance(value, _FLOATS) and not takes_fractions:
        raise TypeError(f"{argument}[{row}] is {value!r}, but this column holds categories")
    if isinstance(value, (list, tuple, dict, set, np.ndarray)):
        raise TypeError(f"{argument}[{row}] is a {type(value).__name__}: give one value a row")
    name = str(value)
    if len(name) > MAX_NAME_LENGTH:
        limit = f"the limit is {MAX_NAME_LENGTH}"
        raise ValueError(f"{argument}[{row}] has {len(name):,} characters: {limit}")
    return name


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, or pandas' NA or NaT."""
    if isinstance(value, _FLOATS):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # Avoids the import.


def bins_of(values: Floats, edges: Floats) -> np.ndarray[Any, Any]:
    """0 for a missing number; otherwise 1 more than the number of edges at or below it."""
    return np.where(values == MISSING_NUMBER, 0, 1 + edges.searchsorted(values, "right"))
