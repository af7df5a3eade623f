"""Codes of labels that come in an array, found without making a Python object of each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.ids import as_keys
from driftcal.live.ledger.index import ABSENT, SALT, Index, empty_index, enter, enter_all, row_of
from driftcal.live.siphash import digests_of_texts
from driftcal.live.table import Records

LabelArray = NDArray[Any]

_FEWEST = 64  # Rows. A dict is quicker for fewer.
_ENTRY = np.dtype([("low", "i8"), ("high", "i8"), ("code", "f8")])


def is_label_array(given: Any, rows: int) -> bool:
    """Whether a column is many integers, or many texts that are short enough, one a row."""
    if rows < _FEWEST or type(given) is not np.ndarray or given.shape != (rows,):
        return False
    is_text = given.dtype.kind == "U" and 0 < given.itemsize <= 4 * MAX_NAME_LENGTH
    return given.dtype.isnative and (is_text or given.dtype.kind == "i")


def keys_of(labels: LabelArray) -> Ints:
    """An integer is its own key, and text is keyed by its digest."""
    return digests_of_texts(labels) if labels.dtype.kind == "U" else as_keys(labels)[0]


class Lookup:
    """A hash table from keys to codes. It is a cache, and is never saved."""

    def __init__(self) -> None:
        self._entries: Records = np.zeros(0, _ENTRY)
        self._index, self._n_entries = empty_index(1), 0

    def find(self, keys: Ints) -> Floats:
        """Each key's code, or -1."""
        codes = np.empty(len(keys))
        _find(codes, self._index, self._entries, keys, SALT)
        return codes

    def remember(self, keys: Ints, codes: Floats) -> None:
        """Take on keys, which may be repeated."""
        if (needed := self._n_entries + codes.size) > self._entries.size:
            entries, index = np.zeros(2 * needed, _ENTRY), empty_index(2 * needed)
            entries[: self._n_entries] = self._entries[: self._n_entries]
            enter_all(index, entries, self._n_entries, SALT)
            self._entries, self._index = entries, index
        self._n_entries = _enter(self._index, self._entries, self._n_entries, keys, codes, SALT)


@with_fixed_types
@loop_kernel
def _find(codes: Floats, index: Index, entries: Records, keys: Ints, salt: int) -> None:
    for i in range(codes.size):
        place = row_of(index, entries, keys[i, 0], keys[i, 1], salt)
        codes[i] = -1.0 if place == ABSENT else entries[place]["code"]


@with_fixed_types
@loop_kernel
def _enter(index: Index, entries: Records, n: int, keys: Ints, codes: Floats, salt: int) -> int:
    for i in range(codes.size):
        if row_of(index, entries, keys[i, 0], keys[i, 1], salt) == ABSENT:
            new = entries[n]
            new["low"], new["high"], new["code"] = keys[i, 0], keys[i, 1], codes[i]
            enter(index, entries, n, salt)
            n += 1
    return n
