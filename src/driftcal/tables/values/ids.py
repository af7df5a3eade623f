"""Reading ids, so that 17, 17.0 and "17" all match."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.tables.values.cells import Cells, as_floats, as_mask

INTEGERS, TEXT = "integers", "text"

_INTEGER = r"^(0|-?[1-9]\d{0,18})$"
_WHOLE_FLOAT = r"^(-?\d{1,15})\.0+$"  # As pandas writes a column of integers that has a gap.
_ROUNDED = r"^\d(\.\d+)?[eE]\+\d\d$"
_LOST_DIGITS = "an id must be a whole number or text, and this one may have lost digits"


def read_ids(cells: Cells) -> pa.Array:
    """The ids as integers if all are whole numbers, and otherwise as text. A blank is null."""
    kind = cells.values.type
    if pa.types.is_floating(kind):
        numbers, exact = as_floats(cells.values), 2.0 ** {16: 11, 32: 24, 64: 53}[kind.bit_width]
        is_exact = (numbers == np.rint(numbers)) & (np.abs(numbers) < exact)
        cells.require(is_exact | np.isnan(numbers), _LOST_DIGITS)
        return pa.array(numbers, from_pandas=True).cast(pa.int64())
    if pa.types.is_signed_integer(kind):
        return cells.values.cast(pa.int64())
    text = cells.text()
    text = pc.if_else(pc.equal(text, ""), None, text)
    is_long = pc.greater(pc.utf8_length(text), MAX_ID_LENGTH).fill_null(False)
    cells.require(~as_mask(is_long), f"an id may have at most {MAX_ID_LENGTH:,} characters")
    if cells.is_text and cells.is_typed:
        return text
    cells.require(~as_mask(pc.match_substring_regex(text, _ROUNDED).fill_null(False)), _LOST_DIGITS)
    text = pc.replace_substring_regex(text, _WHOLE_FLOAT, r"\1")
    is_whole = _is_integer(text)
    return text.cast(pa.int64()) if is_whole.sum() + text.null_count == len(text) else text


def as_live_ids(ids: pa.Array, kind: str) -> NDArray[Any]:
    """Convert ids to the type that a live calibrator already has, since to it 17 is not "17"."""
    if pa.types.is_integer(ids.type) and kind == INTEGERS:
        return np.asarray(ids)
    text = ids.cast(pa.string())
    values: NDArray[Any] = text.to_numpy(zero_copy_only=False)
    if kind == INTEGERS:
        is_whole = _is_integer(text)
        values[is_whole] = text.filter(is_whole).cast(pa.int64()).to_pylist()
    return values


def _is_integer(text: pa.Array) -> NDArray[np.bool_]:
    fits = pc.or_(
        pc.less(pc.binary_length(text), 19), pc.less(pc.utf8_ltrim(text, "-"), str(2**63))
    )
    return as_mask(pc.and_(pc.match_substring_regex(text, _INTEGER), fits).fill_null(False))
