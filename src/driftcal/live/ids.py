"""Ids as 128-bit keys, and the hash index that finds a key's row."""

import secrets
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.types import Ints
from driftcal.live.siphash import digests

MAX_ID_LENGTH = 1024
ABSENT = -1

Rows = NDArray[np.void]
Index = NDArray[np.int32]

SALT = secrets.randbits(63)
"""Keeps ids from being chosen to collide. The index is never saved, so no result depends on it."""

_LINE = 16  # Entries of the index in one cache line.


def as_keys(ids: Any) -> tuple[Ints, bool]:
    """Keys of shape (n, 2), and whether the caller passed a lone id.

    A 64-bit integer is its own key. Any other id is keyed by its digest.
    """
    if _is_own_key(ids):
        return np.array([[ids, 0]], np.int64), True
    if isinstance(ids, (str, int)):
        return digests([_as_bytes(ids, None)]), True
    if isinstance(ids, (list, tuple, range)):  # NumPy would turn [1, "a"] into ["1", "a"].
        array = np.array(ids) if set(map(type, ids)) == {int} else None
        if array is None or array.dtype.kind != "i":
            return _keys_of_objects(ids), False
    else:
        array = np.asarray(ids)
        if array.ndim == 0:
            return _keys_of_objects([array.item()]), True
        if array.shape[1:] not in ((), (1,)):
            raise ValueError(f"ids has shape {array.shape}, not one id a row")
        array = array.reshape(-1)
    if array.dtype.kind != "i" and not (array.dtype.kind == "u" and (array < 2**63).all()):
        return _keys_of_objects(array.tolist()), False
    keys = np.zeros((array.size, 2), np.int64)
    keys[:, 0] = array
    return keys, False


def _is_own_key(one_id: Any) -> bool:
    is_integer = isinstance(one_id, (int, np.integer)) and not isinstance(one_id, bool)
    return is_integer and -(2**63) <= one_id < 2**63


def _keys_of_objects(ids: Any) -> Ints:
    if set(map(type, ids)) == {str} and max(map(len, ids)) <= MAX_ID_LENGTH:
        with suppress(UnicodeEncodeError):  # A lone surrogate takes the slow way.
            return digests(list(map(str.encode, ids)))
    keys = digests(list(map(_as_bytes, ids, range(len(ids)))))
    for row, one_id in enumerate(ids):
        if _is_own_key(one_id):
            keys[row] = one_id, 0
    return keys


def _as_bytes(one_id: Any, row: int | None) -> bytes:
    if isinstance(one_id, str) and len(one_id) <= MAX_ID_LENGTH:
        return one_id.encode("utf-8", "surrogatepass")
    if isinstance(one_id, (int, np.integer)) and not isinstance(one_id, bool):
        return b"\xff" + hex(one_id).encode()  # No text begins with that byte.
    name = "ids" if row is None else f"ids[{row}]"
    if isinstance(one_id, str):
        raise ValueError(f"{name} has {len(one_id):,} characters: the limit is {MAX_ID_LENGTH:,}")
    raise TypeError(f"{name} is {one_id!r}: an id must be a string or an integer")


def index_of(rows: Rows, used: int) -> Index:
    """An index of the first `used` rows, which stays at most half full when all rows are used."""
    index = np.full(1 << (2 * len(rows) - 1).bit_length(), ABSENT, np.int32)
    _enter_all(index, rows, used, SALT)
    return index


@loop_kernel
def _enter_all(index: Index, rows: Rows, used: int, salt: int) -> None:
    """Newest first, so that a key that was used twice finds its later row with no keys compared."""
    for row in range(used - 1, -1, -1):
        entry = _first_entry(index, rows[row]["low"], rows[row]["high"], salt)
        while index[entry] != ABSENT:
            entry = _next_entry(index, entry)
        index[entry] = row


@kernel
def find(index: Index, rows: Rows, keys: Ints, salt: int) -> Ints:
    """The row of each key, or `ABSENT`."""
    positions = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        positions[i] = index[entry_of(index, rows, keys[i, 0], keys[i, 1], salt)]
    return positions


@formula
def entry_of(index: Index, rows: Rows, low: int, high: int, salt: int) -> int:
    """The entry that holds a key's row, or the empty one where it belongs."""
    entry = _first_entry(index, low, high, salt)
    while index[entry] != ABSENT:
        held = rows[index[entry]]
        if held["low"] == low and held["high"] == high:
            break
        entry = _next_entry(index, entry)
    return entry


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
