"""The rows that the model reads: all of them, or in a busy period a stratified sample.

A stratum is one period, version, outcome and band of scores. It keeps the `PER_STRATUM` rows whose
ids have the smallest hashes, weighted up to the stratum's total. So rare outcomes and rare scores
are all kept, the order of the rows makes no difference, and sampling a sample changes nothing.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core import grid
from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import SILENT, SKIPPED, weight_of
from driftcal.live.table import Records

PER_STRATUM = 128
CELLS_PER_BAND = 12  # Of the grid of scores: a factor of 8 in the odds.

SAMPLED = np.dtype(
    [
        ("period", "i8"),
        ("time", "i8"),
        ("weight", "f8"),  # How many events it stands for.
        ("sampling", "f8"),  # The part of that which is not repeats, and so adds no evidence.
        ("outcome", "f8"),
        ("first_outcome", "f4"),
        ("delay", "f4"),  # In seconds, like the next two.
        ("revised_after", "f4"),
        ("window", "f4"),
        ("version", "i4"),
        ("is_shadow", "i4"),
    ]
)

# Versions and classes beyond these share strata.
_VERSIONS, _CLASSES = 4, 47
_KINDS = _CLASSES + 1  # Silence or a class; or for a binary stream, three outcomes by 16 bands.
_STRATUM = np.dtype([("rows", "i8"), ("kept", "i8"), ("weight", "f8"), ("kept_weight", "f8")])
_ORDER_BITS = 32
_CANDIDATES = 1.5 * PER_STRATUM + 32  # Expected. Too few is then less likely than 1 in 10¹⁰.
_PRIMES = tuple(
    np.uint64(prime)
    for prime in (
        *(0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
        *(0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5),
    )
)


class Sample(NamedTuple):
    """Rows by period, and within a period in an order that other bits of the hash give."""

    rows: Records
    scores: Floats
    served: Floats
    context: Floats

    def take(self, rows: slice | Ints) -> "Sample":
        """Some of the rows."""
        if isinstance(rows, slice):
            return Sample._make(column[rows] for column in self)
        return Sample._make(column.take(rows, axis=0) for column in self)

    def thinned(self, most: int) -> "Sample":
        """At most so many rows, evenly spaced."""
        return self.take(slice(None, None, 1 + self.rows.size // most))

    def start_of(self, period: int) -> int:
        """The first row that is in this period or a later one."""
        return bisect_left(self.rows["period"], period)

    def joined(self, later: "Sample") -> "Sample":
        """These rows, and then those."""
        if not self.rows.size:
            return later
        # NumPy would join records a field at a time.
        rows = np.concatenate([self.rows.view(np.uint8), later.rows.view(np.uint8)]).view(SAMPLED)
        return Sample._make([rows, *map(np.concatenate, list(zip(self, later, strict=True))[1:])])


def sample_of(ledger: Ledger, first: int, periods: range, length: int) -> tuple[Sample, Ints]:
    """Sample some periods of a length, none of whose rows has a number under `first`.

    Also returns that number for each of those periods, and for the one after.
    """
    start = min(max(first - ledger.n_moved, ledger.table.start), ledger.end)
    rows, scores = ledger.rows[start : ledger.end], ledger.scores[start : ledger.end]
    strata = np.zeros(len(periods) * _VERSIONS * _KINDS, _STRATUM)
    stratum_of, firsts = np.empty(rows.size, np.int32), np.full(len(periods) + 1, rows.size)
    is_crowded = _stratify(stratum_of, strata, firsts, rows, scores, periods.start, length)
    positions, keys = np.empty((2, rows.size), np.int64)
    n = _find_candidates(positions, keys, stratum_of, strata, rows)
    positions, keys = positions[:n], keys[:n]
    if is_crowded:
        n = _keep_first(positions := positions.take(keys.argsort()), stratum_of, strata, rows)
    _write_order(keys := keys[:n], positions, stratum_of, rows)
    positions, sampled = positions.take(keys.argsort()), np.empty(n, SAMPLED)
    _copy(sampled, positions, stratum_of, strata, rows, periods.start)
    whole = ledger.scores, ledger.served, ledger.context
    tables = (table.take(start + positions, axis=0) for table in whole)
    firsts = np.minimum.accumulate(firsts[::-1])[::-1]
    return Sample(sampled, *tables), ledger.n_moved + start + firsts


@formula
def _hash(key: int) -> int:
    """XXH64 with seed 42, as Spark's `xxhash64` of a long."""
    p1, p2, p3, p4, p5 = _PRIMES
    h = np.uint64(np.int64(key).view(np.uint64)) * p2
    h = (p5 + np.uint64(50)) ^ ((h << np.uint64(31) | h >> np.uint64(33)) * p1)
    h = (h << np.uint64(27) | h >> np.uint64(37)) * p1 + p4
    h = (h ^ h >> np.uint64(33)) * p2
    h = (h ^ h >> np.uint64(29)) * p3
    return int(np.uint64(h ^ h >> np.uint64(32)).view(np.int64))


@with_fixed_types
@loop_kernel
def _stratify(
    stratum_of: NDArray[np.int32],
    strata: Records,
    firsts: Ints,
    rows: Records,
    scores: Floats,
    first_period: int,
    length: int,
) -> bool:
    """Returns whether any stratum has too many rows.

    A row that is outside the periods, or whose outcome cannot be seen, gets stratum -1.
    """
    period, began, is_crowded = 0, first_period * length, False
    for i in range(rows.size):
        row, stratum_of[i] = rows[i], -1
        if not 0 <= row["time"] - began < length:  # Avoids a slow division for most rows.
            period = row["time"] // length - first_period
            began = (first_period + period) * length
        if period < 0:
            continue
        firsts[min(period, firsts.size - 1)] = min(firsts[min(period, firsts.size - 1)], i)
        weight = weight_of(row, row["propensity"])
        if period < firsts.size - 1 and weight > 0 and not row["flags"] & SKIPPED:
            kind = 0 if row["outcome"] == SILENT else 1 + int(row["outcome"] + 0.5) % _CLASSES
            if scores.shape[1] == 1:
                kind += 3 * int(np.int64(grid.cell_of(scores[i, 0])) // CELLS_PER_BAND)
            stratum_of[i] = (period * _VERSIONS + row["version"] % _VERSIONS) * _KINDS + kind
            strata[stratum_of[i]]["rows"] += 1
            strata[stratum_of[i]]["weight"] += weight
            is_crowded |= strata[stratum_of[i]]["rows"] > PER_STRATUM
    return is_crowded


@with_fixed_types
@loop_kernel
def _find_candidates(
    positions: Ints, keys: Ints, stratum_of: NDArray[np.int32], strata: Records, rows: Records
) -> int:
    """The rows whose hashes are small enough to be worth sorting, and those hashes."""
    n = 0
    for i in range(rows.size):
        if stratum_of[i] >= 0:
            positions[n], keys[n] = i, _hash(rows[i]["low"])
            n += (keys[n] * 2.0**-64 + 0.5) * strata[stratum_of[i]]["rows"] < _CANDIDATES
    return n


@with_fixed_types
@loop_kernel
def _keep_first(
    positions: Ints, stratum_of: NDArray[np.int32], strata: Records, rows: Records
) -> int:
    """Move the first candidates of each stratum to the front, and return how many there are."""
    n = 0
    for position in positions:
        stratum, row = strata[stratum_of[position]], rows[position]
        if stratum["kept"] < PER_STRATUM:
            stratum["kept"] += 1
            stratum["kept_weight"] += weight_of(row, row["propensity"])
            positions[n], n = position, n + 1
    return n


@with_fixed_types
@loop_kernel
def _write_order(keys: Ints, positions: Ints, stratum_of: NDArray[np.int32], rows: Records) -> None:
    """By the whole hash, a crowded stratum's rows would all come first, and mislead the filter."""
    for i in range(keys.size):
        row, period = rows[positions[i]], np.int64(stratum_of[positions[i]]) // (_VERSIONS * _KINDS)
        draw = _hash(row["low"]) & (2**_ORDER_BITS - 1)
        keys[i] = (period << _ORDER_BITS | draw) * _VERSIONS + row["version"] % _VERSIONS


@with_fixed_types
@loop_kernel
def _copy(
    sampled: Records,
    positions: Ints,
    stratum_of: NDArray[np.int32],
    strata: Records,
    rows: Records,
    first_period: int,
) -> None:
    for i, position in enumerate(positions):
        stratum, row, own = strata[stratum_of[position]], rows[position], sampled[i]
        is_crowded = stratum["rows"] > PER_STRATUM
        factor = stratum["weight"] / stratum["kept_weight"] if is_crowded else 1.0
        own["period"] = first_period + np.int64(stratum_of[position]) // (_VERSIONS * _KINDS)
        own["sampling"] = factor * np.float64(row["sampling_weight"]) / row["propensity"]
        own["weight"] = own["sampling"] * row["repeats"]
        own["time"], own["window"] = row["time"], (row["deadline"] - row["time"]) / 1e6
        own["outcome"], own["first_outcome"] = row["outcome"], row["first_outcome"]
        own["delay"], own["revised_after"] = row["delay"], row["revised_after"]
        own["version"], own["is_shadow"] = row["version"], row["earlier"] > 0
