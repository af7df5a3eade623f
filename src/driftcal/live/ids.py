"""Ids as 128-bit keys, and the hash index that finds a key's row."""

import secrets
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.types import Ints

MAX_ID_LENGTH = 1024
ABSENT = -1

Rows = NDArray[np.void]
Index = NDArray[np.int32]

SALT = secrets.randbits(63)
"""Keeps ids from being chosen to collide. The index is never saved, so no result depends on it."""

_LINE = 16  # Entries of the index in one cache line.


def as_keys(ids: Any) -> tuple[Ints, bool]:
    """Keys of shape (n, 2), and whether the caller passed a lone id.

    A 64-bit integer is its own key. Any other id is keyed by its BLAKE2 digest.
    """
    if isinstance(ids, (str, int, np.generic)):
        return np.frombuffer(bytearray(_key(ids, None)), "<i8").reshape(1, 2), True
    if isinstance(ids, (list, tuple, range)):  # NumPy would turn [1, "a"] into ["1", "a"].
        array = np.array(ids) if set(map(type, ids)) == {int} else None
        if array is None or array.dtype.kind != "i":
            return _keys_one_by_one(ids), False
    else:
        array = np.asarray(ids)
        if array.ndim == 0:
            return _keys_one_by_one([array.item()]), True
        if array.shape[1:] not in ((), (1,)):
            raise ValueError(f"ids has shape {array.shape}, not one id a row")
        array = array.reshape(-1)
    if array.dtype.kind != "i" and not (array.dtype.kind == "u" and (array < 2**63).all()):
        return _keys_one_by_one(array.tolist()), False
    keys = np.zeros((array.size, 2), np.int64)
    keys[:, 0] = array
    return keys, False


def _keys_one_by_one(ids: Any) -> Ints:
    keys = bytearray().join(map(_key, ids, range(len(ids))))
    return np.frombuffer(keys, "<i8").reshape(-1, 2)


def _key(one_id: Any, row: int | None) -> bytes:
    if isinstance(one_id, str) and len(one_id) <= MAX_ID_LENGTH:
        return blake2b(one_id.encode("utf-8", "surrogatepass"), digest_size=16).digest()
    if isinstance(one_id, (int, np.integer)) and not isinstance(one_id, bool):
        number = int(one_id)
        if -(2**63) <= number < 2**63:
            return number.to_bytes(8, "little", signed=True) + bytes(8)
        return blake2b(hex(number).encode(), digest_size=16, person=b"integer").digest()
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
