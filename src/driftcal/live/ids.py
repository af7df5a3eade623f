"""Ids as 128-bit keys."""

from contextlib import suppress
from typing import Any

import numpy as np

from driftcal.core.types import Ints
from driftcal.live.siphash import digest_into, digests

MAX_ID_LENGTH = 1024


def as_keys(ids: Any) -> tuple[Ints, bool]:
    """Keys of shape (n, 2), and whether the caller passed a lone id.

    A 64-bit integer is its own key. Any other id is keyed by its digest.
    """
    if isinstance(ids, (str, int, np.integer)):
        keys = np.empty((1, 2), np.int64)
        if not write_key(keys, ids):
            digest_into(keys, _as_bytes(ids, None))
        return keys, True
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


def write_key(keys: Ints, one_id: Any) -> bool:
    """Write the key of an ordinary id. Returns whether it was one."""
    if isinstance(one_id, str) and len(one_id) <= MAX_ID_LENGTH:
        digest_into(keys, one_id.encode("utf-8", "surrogatepass"))
    elif _is_own_key(one_id):
        keys[0, 0], keys[0, 1] = one_id, 0
    else:
        return False
    return True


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
