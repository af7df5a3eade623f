"""The hash index that finds a row by its key, the fields `low` and `high`.

An entry's low bits hold a row. The rest hold a tag from the key's hash, so that a search need not
visit the rows of other keys, each of which would cost a trip to memory.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.kernels.lanes import fetch
from driftcal.core.types import Ints
from driftcal.live.table import Records

ABSENT = -1
_GONE = -2  # Its row was dropped, but a search must go on past it.

Index = NDArray[np.int32]

SALT = secrets.randbits(63)
"""Keeps ids from being chosen to collide. The index is never saved, so no result depends on it."""

AHEAD = 16
"""How many turns before its use a loop fetches a scattered entry, so that the waits overlap."""

_LINE = 16  # Entries of the index in one cache line.


def size_for(capacity: int) -> int:
    """That of an index which this many rows leave at most half full."""
    return 1 << (2 * capacity - 1).bit_length()


def empty_index(capacity: int) -> Index:
    """An index with room for this many rows."""
    return np.full(size_for(capacity), ABSENT, np.int32)


@loop_kernel
def enter_all(index: Index, rows: Records, used: int, salt: int) -> None:
    """Newest first, so that a key that was used twice finds its later row with no keys compared."""
    for row in range(used - 1, -1, -1):
        coming = rows[max(row - 2 * AHEAD, 0)]
        fetch(index, _hashed(index, coming["low"], coming["high"], salt)[0])
        entry, tag = _hashed(index, rows[row]["low"], rows[row]["high"], salt)
        while index[entry] != ABSENT:
            entry = _next_entry(index, entry)
        index[entry] = tag + row


@loop_kernel
def shift_all(index: Index, distance: int) -> None:
    """Follow rows that have moved towards the front, over those that were there."""
    for entry in range(index.size):
        held = index[entry]
        moved = held - distance if held & (index.size - 1) >= distance else _GONE
        index[entry] = held if held < 0 else moved


@formula
def row_of(index: Index, rows: Records, low: int, high: int, salt: int) -> int:
    """A key's latest row, or `ABSENT`."""
    held = index[_entry_of(index, rows, low, high, salt)]
    return ABSENT if held == ABSENT else int(held & (index.size - 1))


@formula
def enter(index: Index, rows: Records, row: int, salt: int) -> None:
    """Make a row the latest of its key."""
    low, high = rows[row]["low"], rows[row]["high"]
    index[_entry_of(index, rows, low, high, salt)] = _hashed(index, low, high, salt)[1] + row


@formula
def fetch_ahead(index: Index, rows: Records, keys: Ints, turn: int, salt: int) -> None:
    """In a loop over keys, fetch the first entries of a later one and the row of a nearer."""
    near, far = turn + AHEAD, turn + 2 * AHEAD
    if far < len(keys):
        entry = _hashed(index, keys[far, 0], keys[far, 1], salt)[0]
        for _ in range(3):
            fetch(index, entry)
            entry = _next_entry(index, entry)
        entry, tag = _hashed(index, keys[near, 0], keys[near, 1], salt)
        held = index[_tagged_from(index, entry, tag)]
        fetch(rows, 0 if held == ABSENT else held - tag)


@formula
def _entry_of(index: Index, rows: Records, low: int, high: int, salt: int) -> int:
    """The entry that holds a key's row, or the empty one where it belongs."""
    entry, tag = _hashed(index, low, high, salt)
    while True:
        entry = _tagged_from(index, entry, tag)
        if index[entry] == ABSENT:
            return entry
        row = rows[index[entry] - tag]
        if row["low"] == low and row["high"] == high:
            return entry
        entry = _next_entry(index, entry)


@formula
def _tagged_from(index: Index, entry: int, tag: int) -> int:
    """From this entry on, the first that has a tag or is empty."""
    while index[entry] != ABSENT and index[entry] & -index.size != tag:
        entry = _next_entry(index, entry)
    return entry


@formula
def _hashed(index: Index, low: int, high: int, salt: int) -> tuple[int, int]:
    """A key's first entry, and its tag.

    Consecutive integers share a cache line, so serial ids stay quick in an index of any size.
    """
    mixed = np.uint64((low // _LINE) ^ high ^ salt) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
    line, rest = int(np.int64(mixed >> np.uint64(28))), int(np.int64(mixed & np.uint64(2**28 - 1)))
    return (line * _LINE + low % _LINE) & (index.size - 1), (rest << 3) & -index.size


@formula
def _next_entry(index: Index, entry: int) -> int:
    """A line and one entry on, which visits every entry in the end."""
    return (entry + _LINE + 1) & (index.size - 1)
