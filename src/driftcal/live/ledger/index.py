"""The hash index that finds a row by its key, the fields `low` and `high`."""

import secrets

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.lanes import fetch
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
        coming = rows[max(row - 4 * AHEAD, 0)]  # These turns are short.
        _fetch_entry(index, coming["low"], coming["high"], salt)
        entry = _first_entry(index, rows[row]["low"], rows[row]["high"], salt)
        while index[entry] != ABSENT:
            entry = _next_entry(index, entry)
        index[entry] = row


@loop_kernel
def shift_all(index: Index, distance: int) -> None:
    """Follow rows that have moved towards the front, over those that were there."""
    for entry, row in enumerate(index):
        index[entry] = row - distance if row >= distance else ABSENT if row == ABSENT else _GONE


@formula
def entry_of(index: Index, rows: Records, low: int, high: int, salt: int) -> int:
    """The entry that holds a key's row, or the empty one where it belongs."""
    entry = _first_entry(index, low, high, salt)
    while index[entry] != ABSENT:
        row = index[entry]
        if row != _GONE and rows[row]["low"] == low and rows[row]["high"] == high:
            break
        entry = _next_entry(index, entry)
    return entry


@formula
def fetch_ahead(index: Index, rows: Records, keys: Ints, turn: int, salt: int) -> None:
    """In a loop over keys, fetch the entry of a later one and the rows that a nearer may have."""
    near, far = turn + AHEAD, turn + 2 * AHEAD
    if far < len(keys):
        _fetch_entry(index, keys[far, 0], keys[far, 1], salt)
        entry = _first_entry(index, keys[near, 0], keys[near, 1], salt)
        fetch(rows, index[entry])
        fetch(rows, ABSENT if index[entry] == ABSENT else index[_next_entry(index, entry)])


@formula
def _fetch_entry(index: Index, low: int, high: int, salt: int) -> None:
    entry = _first_entry(index, low, high, salt)
    fetch(index, entry)
    fetch(index, _next_entry(index, entry))


@formula
def _first_entry(index: Index, low: int, high: int, salt: int) -> int:
    """Consecutive integers share a cache line, so serial ids stay quick in an index of any size."""
    mixed = np.uint64((low // _LINE) ^ high ^ salt) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
    return (int(np.int64(mixed >> np.uint64(28))) * _LINE + low % _LINE) & (index.size - 1)


@formula
def _next_entry(index: Index, entry: int) -> int:
    """A line and one entry on, which visits every entry in the end."""
    return (entry + _LINE + 1) & (index.size - 1)
