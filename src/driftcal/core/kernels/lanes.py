"""A SIMD vector of sixteen floats, for arrays so short that a loop's overhead would dominate.

What `load` gives has + - * / like a NumPy array, which it is when numba is disabled. In a kernel
it lives in vector registers: see `lanes_lowering`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Indices

WIDTH = 16


def load(row: Floats) -> Floats:
    """The first 16 numbers of a contiguous array."""
    return row[:WIDTH].copy()


def store(row: Floats, lanes: Floats) -> None:
    """Overwrite the first 16 numbers of a contiguous array."""
    row[:WIDTH] = lanes


def root(lanes: Floats) -> Floats:
    """The square root of each, or 0 where it is negative."""
    return np.sqrt(np.maximum(lanes, 0.0))


def total(lanes: Floats) -> float:
    """Their sum, in any order."""
    return float(lanes.sum())


def fetch(array: NDArray[Any], place: int) -> None:
    """Have an entry of any contiguous array brought into the cache, without waiting.

    It may lie outside the array.
    """


def look_up(table: Floats, places: Indices) -> Floats:
    """The numbers of a contiguous array at the first 16 places."""
    return table[places[:WIDTH]]


def look_up_pairs(table: Floats, places: Indices) -> tuple[Floats, Floats]:
    """What `look_up` gives, and the numbers just after those."""
    return table[places[:WIDTH]], table[places[:WIDTH] + 1]


def add_to(table: Floats, row: int, terms: tuple[float, ...]) -> None:
    """Add two or four floats to a row of a contiguous table as wide, in one instruction."""
    table[row] += terms
