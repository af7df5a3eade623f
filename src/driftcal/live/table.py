"""A table of NumPy columns that are resized and moved together."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from driftcal.core.state.saveable import State
from driftcal.live.stored import Stored, require

Records = NDArray[np.void]


class Fields(Protocol):
    """Integers by name."""

    def __getattr__(self, name: str) -> int: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


def fields_of(record: Any) -> Fields:
    """An array of one record as attributes, which Python reads far faster than NumPy fields."""
    fields: Fields = np.ctypeslib.as_ctypes_type(record.dtype).from_buffer(record)
    return fields


class Table(Stored):
    """Named arrays with one entry a row, of which rows `start` to `end` are in use.

    Arrays are resized in place, so a large table is never held twice and owners may keep them. A
    view of one must not outlive the call that took it. Spare rows are zero.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.start, self.end = capacity, 0, 0
        self._columns: dict[str, NDArray[Any]] = {}
        self._may_lack: set[str] = set()

    def column(self, name: str, dtype: DTypeLike, *shape: int, fill: float = 0) -> NDArray[Any]:
        """Add a column, or widen one along its last axis with `fill`."""
        array = np.zeros((self.capacity, *shape), dtype)
        if name in self._columns:
            old = self._columns[name][: self.end]
            array[: self.end, ..., : old.shape[-1]] = old
            array[: self.end, ..., old.shape[-1] :] = fill
        self._columns[name] = array
        return array

    def optional(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        """Add a column that a saved table may lack."""
        self._may_lack.add(name)
        return self.column(name, dtype)

    def resize(self, capacity: int) -> None:
        """Change the capacity. If memory runs out part way, every column still holds all rows."""
        self.capacity = min(self.capacity, capacity)
        for array in self._columns.values():
            array.resize((capacity, *array.shape[1:]), refcheck=False)
        self.capacity = capacity

    def move_to_front(self) -> None:
        """Make `start` 0. This allocates nothing."""
        used = self.end - self.start
        for array in self._columns.values():
            raw, stride = array.reshape(-1).view(np.uint8), array[:1].nbytes
            raw[: used * stride] = raw[self.start * stride : self.end * stride]
            raw[used * stride : self.end * stride] = 0
        self.start, self.end = 0, used

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Drop the other rows, and close the gaps."""
        kept = {name: array[: self.end][wanted] for name, array in self._columns.items()}
        self.clear(slice(0, self.end))
        self.end = int(wanted.sum())
        for name, array in self._columns.items():
            array[: self.end] = kept[name]

    def clear(self, rows: Any) -> None:
        """Zero some rows."""
        for array in self._columns.values():
            array[rows] = 0

    def to_state(self) -> State:
        used = slice(self.start, self.end)
        return State(
            "part", {}, {name: array[used].copy() for name, array in self._columns.items()}
        )

    def restore(self, state: State) -> None:
        names = [n for n in self._columns if n in state.arrays or n not in self._may_lack]
        lengths = {len(state.arrays[name]) for name in names}
        require(len(lengths) == 1, "the columns of a table differ in length")
        self.start, self.end = 0, lengths.pop()
        self.resize(max(self.capacity, self.end))
        for name in names:
            array = self._columns[name]
            array[: self.end] = state.array(name, array.dtype, (self.end, *array.shape[1:]))
