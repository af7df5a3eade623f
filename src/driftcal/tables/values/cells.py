"""A batch of one column's cells, with conversions that report the position of a bad value."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints
from driftcal.tables.messages import quoted

Mask = NDArray[np.bool_]

BLANKS = ("", "na", "null")
"""How spreadsheets, R and databases write a missing value."""

NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"


@dataclass(frozen=True)
class Cells:
    """A batch of one column's values, as text or in the type that the file stores."""

    column: str
    values: pa.Array
    rows: Ints  # From 0, without the header or empty rows.
    describe_row: Callable[[int], str]  # Names a row and its line, for an error.
    is_typed: bool  # Whether the format has types, so that "17" is deliberately a string.

    def refuse(self, index: int, advice: str) -> NoReturn:
        """Raise the error for one cell, naming its row, its column and its value."""
        value = self.values[int(index)]
        shown = quoted(value.as_py() if self.is_text or self.is_numeric else str(value))
        if not value.is_valid or shown == "''":
            shown = "blank"
        position = f"{self.describe_row(int(self.rows[index]))}, column {quoted(self.column)}"
        raise ValueError(f"{position} is {shown}: {advice}")

    def require(self, is_good: Mask, advice: str) -> None:
        """Raise an error for the first cell where `is_good` is false."""
        if not is_good.all():
            self.refuse(int(is_good.argmin()), advice)

    def where(self, keep: Mask) -> "Cells":
        """The cells that a mask selects."""
        if keep.all():
            return self
        return replace(self, values=self.values.filter(keep), rows=self.rows[keep])

    @property
    def is_text(self) -> bool:
        """Whether the values are strings."""
        return bool(self.values.type == pa.string())

    @property
    def is_numeric(self) -> bool:
        """Whether the values are integers or floats."""
        return bool(pa.types.is_floating(self.values.type) or pa.types.is_integer(self.values.type))

    def text(self) -> pa.Array:
        """Each cell as trimmed text. A null becomes the empty string."""
        try:
            return pc.utf8_trim_whitespace(self.values.cast(pa.string())).fill_null("")
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            self.refuse(0, f"a cell must hold one number or text, not {self.values.type}")

    def distinct(self) -> tuple[list[str], Ints]:
        """The distinct texts, in order of first appearance, and each cell's index among them."""
        is_plain = self.is_numeric or pa.types.is_boolean(self.values.type)
        values = self.values if is_plain else self.text()
        coded = values.dictionary_encode(null_encoding="encode")
        return replace(self, values=coded.dictionary).text().to_pylist(), coded.indices.to_numpy()

    def blanks(self) -> Mask:
        """A mask of the missing values."""
        if pa.types.is_primitive(self.values.type) or pa.types.is_nested(self.values.type):
            return as_mask(self.values.is_null())
        return as_mask(pc.is_in(pc.ascii_lower(self.text()), pa.array(BLANKS)))

    def numbers(self, decimal_mark: str | None, advice: str) -> Floats:
        """Each cell's number, or NaN if blank. With an unknown decimal mark, "1,250" is refused."""
        if self.is_numeric:
            return as_floats(self.values)
        text = pc.if_else(self.blanks(), None, self.text())
        if decimal_mark != ",":
            with suppress(pa.ArrowInvalid):  # Some cell has separators, or is not a number.
                return as_floats(text)
        plain = _normalise_numbers(text, decimal_mark)
        is_number = as_mask(pc.match_substring_regex(plain, NUMBER).fill_null(True))
        if not is_number.all():
            first = int(is_number.argmin())
            if re.fullmatch(r"[+-]?\d*[.,][\d.,]+", text[first].as_py()):
                mark = "comma" if decimal_mark == "," else "point"
                advice += f" (this file is read with a decimal {mark})"
            self.refuse(first, advice)
        return as_floats(plain)


def _normalise_numbers(text: pa.Array, decimal_mark: str | None) -> pa.Array:
    """Rewrite numbers such as "-1 234,5" as "-1234.5". Other text stays unparseable."""
    mark, other_mark = (",", ".") if decimal_mark == "," else (".", ",")
    grouping = f"[{other_mark if decimal_mark else ''}' \u00a0\u202f]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{mark}]\d*)?$"
    text = pc.replace_substring(text, "\u2212", "-")
    ungrouped = pc.replace_substring_regex(text, grouping, "")
    text = pc.if_else(pc.match_substring_regex(text, grouped), ungrouped, text)
    return pc.replace_substring(pc.replace_substring(text, other_mark, "?"), ",", ".")


def plain(values: pa.Array) -> pa.Array:
    """Decode dictionary, JSON, UUID and large-string arrays to Arrow's basic types."""
    if pa.types.is_dictionary(values.type):
        return plain(values.dictionary).take(values.indices)
    if getattr(values.type, "extension_name", "") == "arrow.json":
        return plain(values.storage)
    if values.type == pa.uuid():
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    is_text = values.type in (pa.large_string(), pa.string_view(), pa.null())
    return values.cast(pa.string()) if is_text else values


def as_lists(table: Floats) -> pa.Array:
    """A two-dimensional array as one column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(table.ravel(), table.shape[1])


def as_table(lists: pa.Array) -> Floats:
    """The inverse of `as_lists`."""
    return as_floats(lists.flatten()).reshape(len(lists), -1)


def as_floats(values: pa.Array) -> Floats:
    """Numbers, or text in plain notation, as a NumPy array with NaN for null."""
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def as_mask(values: pa.Array) -> Mask:
    """Booleans without nulls, as a NumPy array."""
    return np.asarray(values.to_numpy(zero_copy_only=False))
