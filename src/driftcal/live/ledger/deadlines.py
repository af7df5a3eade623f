"""Closing windows as the clock passes them.

Most deadlines rise with the rows, and a cursor finds them. The rest wait in a binary heap.
"""

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Ints
from driftcal.live.ledger.rows import CLOSED, SCORED, SILENT, SKIPPED
from driftcal.live.table import Records

NEVER = 2**62


class Deadlines:
    """Knows which window ends next. It is rebuilt from the rows, and so is never saved."""

    def __init__(self) -> None:
        self._heap = np.empty(16, np.int64)
        self._size, self._latest = 0, -NEVER
        self.next = NEVER

    def reserve(self, extra: int) -> None:
        """Make room for this many rows out of order."""
        if self._size + extra > self._heap.size:
            self._heap = np.resize(self._heap, 2 * (self._size + extra))

    def add(self, rows: Records, start: int, end: int) -> None:
        """Watch new rows."""
        self._size, self._latest, earliest = _add(
            self._heap, self._size, self._latest, rows, start, end
        )
        if earliest < self.next:
            self.next = earliest

    def shift(self, distance: int) -> None:
        """Follow the rows, which have moved this far towards the front."""
        self._heap[: self._size] -= distance

    def close(
        self, rows: Records, end: int, cursors: Records, counts: Records, now: int, skip: bool
    ) -> None:
        """Close the windows that ended before `now`."""
        self._size, self.next = _close(
            self._heap, self._size, rows, end, cursors, counts, now, SKIPPED if skip else 0
        )


@with_fixed_types
@loop_kernel
def _add(
    heap: Ints, size: int, latest: int, rows: Records, start: int, end: int
) -> tuple[int, int, int]:
    earliest = NEVER
    for position in range(start, end):
        if rows[position]["flags"] & CLOSED:
            continue
        deadline = rows[position]["deadline"]
        earliest = min(earliest, deadline)
        if deadline >= latest:
            latest = deadline
            continue
        place, size = size, size + 1
        while place and rows[heap[(place - 1) // 2]]["deadline"] > deadline:
            heap[place] = heap[(place - 1) // 2]
            place = (place - 1) // 2
        heap[place] = position
    return size, latest, earliest


@formula
def _pop(heap: Ints, size: int, rows: Records) -> int:
    """Drop the earliest. Returns the new size."""
    size -= 1
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and rows[heap[child + 1]]["deadline"] < rows[heap[child]]["deadline"]:
            child += 1
        if rows[heap[child]]["deadline"] >= rows[heap[size]]["deadline"]:
            break
        heap[place], place = heap[child], child
    heap[place] = heap[size]
    return size


@formula
def _close_row(row: np.void, cursors: np.void, counts: np.void, mark: int) -> None:
    if not row["flags"] & CLOSED:
        row["flags"] |= CLOSED | mark
        cursors["open"] -= 1
        cursors["due"] += not row["flags"] & SCORED
        counts["unreported"] += row["outcome"] == SILENT and row["propensity"] > 0


@with_fixed_types
@loop_kernel
def _close(
    heap: Ints,
    size: int,
    rows: Records,
    end: int,
    cursors: Records,
    counts: Records,
    now: int,
    mark: int,
) -> tuple[int, int]:
    while size and rows[heap[0]]["deadline"] < now:
        _close_row(rows[heap[0]], cursors[0], counts[0], mark)
        size = _pop(heap, size, rows)
    position = cursors[0]["closed"]
    while position < end and (rows[position]["deadline"] < now or rows[position]["flags"] & CLOSED):
        _close_row(rows[position], cursors[0], counts[0], mark)
        position += 1
    cursors[0]["closed"] = position
    in_order = rows[position]["deadline"] if position < end else NEVER
    return size, min(in_order, rows[heap[0]]["deadline"] if size else NEVER)
