"""A row of the book, and the loops over rows."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.delays import NEVER, delay_bin
from driftcal.live.ids import ABSENT, Index, Rows, entry_of
from driftcal.live.status import ACCEPTED, CONTRADICTING, DUPLICATE, EXPIRED, UNKNOWN

SILENT = -1.0
"""The outcome of a row that has had no report."""

ROW = np.dtype(
    [
        ("low", "i8"),  # The two halves of the id's key.
        ("high", "i8"),
        ("time", "i8"),
        ("as_of", "i8"),
        ("outcome", "f8"),
        ("version", "i4"),
        ("segment", "i4"),
        ("delay", "i2"),
    ]
)


@loop_kernel
def enter_forecasts(
    index: Index,
    rows: Rows,
    kept_scores: Floats,
    kept_forecasts: Floats,
    closed: int,
    end: int,
    room: int,
    keys: Ints,
    times: Ints,
    scores: Floats,
    forecasts: Floats,
    segments: Ints,
    version: Ints,
    as_of: Ints,
    entered: NDArray[np.bool_],
    salt: int,
) -> tuple[int, int]:
    """See `Book.add`. Returns the new end of the rows, and how many keys were repeats."""
    full, repeats = end + room, 0
    for i in range(len(keys)):
        entry = entry_of(index, rows, keys[i, 0], keys[i, 1], salt)
        entered[i] = index[entry] < closed and end < full
        if index[entry] >= closed:
            repeats += 1
            for column in range(scores.shape[1]):
                forecasts[i, column] = kept_forecasts[index[entry], column]
        elif entered[i]:
            index[entry], row = end, rows[end]
            row["low"], row["high"], row["time"] = keys[i, 0], keys[i, 1], times[i]
            row["version"] = version[min(i, version.size - 1)]
            row["as_of"] = as_of[min(i, as_of.size - 1)]
            row["segment"] = segments[min(i, segments.size - 1)]
            row["outcome"], row["delay"] = SILENT, NEVER
            for column in range(scores.shape[1]):
                kept_scores[end, column] = scores[i, column]
                kept_forecasts[end, column] = forecasts[i, column]
            end += 1
    return end, repeats


@kernel
def enter_outcomes(
    index: Index,
    rows: Rows,
    kept: int,
    closed: int,
    window: int,
    keys: Ints,
    outcomes: Floats,
    times: Ints,
    salt: int,
) -> tuple[NDArray[np.uint8], Ints, Ints]:
    """See `Book.resolve`. An id that is known and has an outcome never counts as expired."""
    verdicts, counts = np.empty(len(keys), np.uint8), np.zeros(CONTRADICTING + 1, np.int64)
    taken = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        position = index[entry_of(index, rows, keys[i, 0], keys[i, 1], salt)]
        verdict = UNKNOWN
        if position != ABSENT and position >= kept:
            row = rows[position]
            if row["outcome"] != SILENT:
                verdict = DUPLICATE if row["outcome"] == outcomes[i] else CONTRADICTING
            elif position < closed or times[i] - row["time"] > window:
                verdict = EXPIRED
            else:
                verdict = ACCEPTED
                row["outcome"] = outcomes[i]
                row["delay"] = delay_bin((times[i] - row["time"]) / window)
                taken[counts[ACCEPTED]] = position
        verdicts[i] = verdict
        counts[verdict] += 1
    return verdicts, counts, taken[: counts[ACCEPTED]]


@loop_kernel
def first_open(rows: Rows, position: int, end: int, horizon: int) -> tuple[int, int]:
    """The first row whose window is open, and how many of those passed had no outcome."""
    silent = 0
    while position < end and rows[position]["time"] < horizon:
        silent += rows[position]["outcome"] == SILENT
        position += 1
    return position, silent


@loop_kernel
def first_awaited(rows: Rows, ready: int, position: int, end: int, span: int) -> tuple[int, int]:
    """The start of the cohort of the first row with no outcome, and that row."""
    while position < end and rows[position]["outcome"] != SILENT:
        time = rows[position]["time"]
        position += 1
        if position == end or (
            rows[position]["time"] > time and rows[position]["time"] // span > time // span
        ):
            ready = position
    return ready, position
