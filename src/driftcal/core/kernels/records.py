"""Named tuples of arrays, packed into one record.

A kernel takes a record as one pointer, and knows the shapes within it when it compiles. That makes
it much quicker to enter, to run and to compile than with the arrays apart.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LINE = 64

Record = NDArray[np.void]
"""An array of one record. A kernel reads `record[0].part.field`."""


def pack(**parts: Any) -> tuple[Record, list[Any]]:
    """The record, and each named tuple again with views of the record in place of its arrays."""

    layout = _layout({name: _layout(_formats(part)) for name, part in parts.items()})
    memory = np.zeros(layout.itemsize + _LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _LINE
    record = memory[start : start + layout.itemsize].view(layout)
    views = []
    for name, part in parts.items():
        views.append(part._make(record[name][field][0] for field in part._fields))
        for view, array in zip(views[-1], part, strict=True):
            view[...] = array
    return record, views


def _formats(part: Any) -> dict[str, Any]:
    return {name: np.dtype((array.dtype, array.shape)) for name, array in part._asdict().items()}


def _layout(formats: dict[str, Any]) -> Any:
    """Fields that each start on a cache line, so that no vector straddles two."""
    sizes = (-(-each.itemsize // _LINE) * _LINE for each in formats.values())
    *offsets, size = itertools.accumulate(sizes, initial=0)
    fields: Any = {"names": [*formats], "formats": [*formats.values()], "offsets": offsets}
    # `np.record` gives Python the attributes that numba has, for when it is disabled.
    return np.dtype((np.record, np.dtype(fields | {"itemsize": size}, align=True)))
