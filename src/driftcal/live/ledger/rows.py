"""A row of the ledger, and the loops that write rows."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.index import ABSENT, Index, enter, fetch_ahead, row_of
from driftcal.live.status import ACCEPTED, CONTRADICTING, DUPLICATE, EXPIRED, REVISED, UNKNOWN
from driftcal.live.table import Records

SILENT = -1.0
"""The outcome of a row that has had no report."""

ROW = np.dtype(
    [
        ("low", "i8"),  # The two halves of the id's key.
        ("high", "i8"),
        ("time", "i8"),
        ("deadline", "i8"),  # The end of its window.
        ("outcome", "f8"),
        ("first_outcome", "f4"),  # Before any revision.
        ("delay", "f4"),  # Seconds until the first report,
        ("revised_after", "f4"),  # and until the latest revision.
        ("repeats", "f4"),
        ("sampling_weight", "f4"),
        ("propensity", "f4"),  # 0 if the outcome cannot be seen.
        ("version", "i4"),
        ("earlier", "i4"),  # For a shadow, how many rows back the same id is; otherwise 0.
        ("flags", "u1"),
    ]
)

CLOSED = 1
SCORED = 2  # Counted in the running summaries, or passed over for good.
SKIPPED = 4  # Closed while its outcome could not have been received.
OVERTAKEN = 8  # Its outcome came before it, and may yet be sent again.

CURSORS = np.dtype(
    [
        ("closed", "i8"),  # Every row before this one is closed.
        ("open", "i8"),
        ("due", "i8"),  # Rows that are closed but not scored.
    ]
)

COUNTS = np.dtype(
    [
        (name, "i8")
        for name in (
            *("issued", "resolved", "unreported", "blocked", "skipped", "untracked", "reissued"),
            *("shadowed", "overtaken", "duplicates", "unknown", "expired", "contradicting"),
            "revised",
            "amended",
        )
    ]
)
"""See `LiveStatus`."""


@formula
def weight_of(row: np.void, propensity: float) -> float:
    """How many events a row stands for."""
    return float(row["repeats"] * row["sampling_weight"] / propensity) if propensity else 0.0


@formula
def _before(rows: Records, position: int) -> int:
    """The same id's previous row, or a negative number."""
    return int(position - rows[position]["earlier"]) if rows[position]["earlier"] else ABSENT


@formula
def _open_row(rows: Records, position: int, start: int, version: int) -> int:
    """An id's open row under a version (for -1, its first)."""
    found = ABSENT
    while position >= start:
        row = rows[position]
        if not row["flags"] & CLOSED and (version < 0 or version == row["version"]):
            found = position
        position = _before(rows, position)
    return found


@formula
def _tally(counts: np.void, row: np.void, sign: int) -> None:
    """Add an open row to the count of its kind, or take it away."""
    if row["outcome"] != SILENT:
        counts["resolved"] += sign
    elif not row["propensity"]:
        counts["blocked"] += sign


@with_fixed_types
@loop_kernel
def enter_forecasts(
    index: Index,
    rows: Records,
    kept_scores: Floats,
    kept_served: Floats,
    all_cursors: Records,
    all_counts: Records,
    start: int,
    end: int,
    limit: int,
    keys: Ints,
    times: Ints,
    windows: Ints,
    versions: Ints,
    is_named: bool,
    scores: Floats,
    served: Floats,
    entered: NDArray[np.bool_],
    salt: int,
) -> int:
    """See `Ledger.add`. Returns the new end of the rows."""
    cursors, counts = all_cursors[0], all_counts[0]
    full = end + limit - cursors["open"]
    for i in range(len(keys)):
        fetch_ahead(index, rows, keys, i, salt)
        newest, version = row_of(index, rows, keys[i, 0], keys[i, 1], salt), versions[0]
        if versions.size > 1:
            version = versions[i]
        same = _open_row(rows, newest, start, version if is_named else -1)
        entered[i] = same == ABSENT and end < full
        if same != ABSENT:
            counts["reissued"] += 1
            for column in range(scores.shape[1]):
                served[i, column] = kept_served[same, column]
        elif end == full:
            counts["untracked"] += 1
        else:
            row, sibling = rows[end], _open_row(rows, newest, start, -1)
            row["low"], row["high"], row["version"] = keys[i, 0], keys[i, 1], version
            row["time"] = times[min(i, times.size - 1)]
            row["deadline"] = row["time"] + windows[min(i, windows.size - 1)]
            row["outcome"] = row["first_outcome"] = SILENT
            row["repeats"] = row["sampling_weight"] = row["propensity"] = 1.0
            if sibling != ABSENT:
                row["earlier"] = end - newest
                row["outcome"] = row["first_outcome"] = rows[sibling]["outcome"]
                row["propensity"] = rows[sibling]["propensity"]
                _tally(counts, row, 1)
                counts["shadowed"] += 1
            for column in range(scores.shape[1]):
                kept_scores[end, column] = scores[i, column]
                kept_served[end, column] = served[i, column]
            enter(index, rows, end, salt)
            end += 1
            counts["issued"] += 1
            cursors["open"] += 1
    return end


@formula
def _verdict(row: np.void, outcome: float, time: int, revise: bool) -> int:
    """An id that is known and has an outcome never counts as expired, unless it is revised."""
    in_time = not row["flags"] & CLOSED and time <= row["deadline"]
    if row["outcome"] == SILENT or (
        in_time and row["flags"] & OVERTAKEN and row["outcome"] == outcome
    ):
        return ACCEPTED if in_time else EXPIRED
    if row["outcome"] == outcome:
        return DUPLICATE
    if revise:
        return REVISED if in_time else EXPIRED
    return CONTRADICTING


@with_fixed_types
@loop_kernel
def enter_outcomes(
    index: Index,
    rows: Records,
    all_counts: Records,
    start: int,
    end: int,
    unconfirmed: Ints,
    keys: Ints,
    outcomes: Floats,
    times: Ints,
    revise: bool,
    verdicts: NDArray[np.uint8],
    totals: Ints,
    salt: int,
) -> None:
    """See `Ledger.resolve`. The true times of the last rows may still be `unconfirmed`."""
    counts = all_counts[0]
    for verdict in range(totals.size):
        totals[verdict] = 0
    for i in range(len(keys)):
        fetch_ahead(index, rows, keys, i, salt)
        position, best = row_of(index, rows, keys[i, 0], keys[i, 1], salt), UNKNOWN
        while position >= start:
            row = rows[position]
            time = times[min(i, times.size - 1)]
            if position >= end - unconfirmed.size:
                time += row["time"] - unconfirmed[position - end]
            verdict = _verdict(row, outcomes[i], time, revise)
            if verdict in (ACCEPTED, REVISED):
                _tally(counts, row, -1)
                row["outcome"], waited = outcomes[i], max(time - row["time"], 0) / 1e6
                if verdict == ACCEPTED:
                    row["first_outcome"], row["delay"] = outcomes[i], waited
                else:
                    row["revised_after"] = waited
                row["flags"] &= 255 - OVERTAKEN
                _tally(counts, row, 1)
            if best == UNKNOWN or verdict in (ACCEPTED, REVISED):
                best = verdict
            position = _before(rows, position)
        verdicts[i] = best
        totals[best] += 1
    counts["duplicates"] += totals[DUPLICATE]
    counts["unknown"] += totals[UNKNOWN]
    counts["expired"] += totals[EXPIRED]
    counts["contradicting"] += totals[CONTRADICTING]
    counts["revised"] += totals[REVISED]


@loop_kernel
def enter_decisions(
    index: Index,
    rows: Records,
    all_counts: Records,
    start: int,
    keys: Ints,
    propensities: Floats,
    verdicts: NDArray[np.uint8],
    salt: int,
) -> None:
    """See `Ledger.decide`."""
    for i in range(len(keys)):
        fetch_ahead(index, rows, keys, i, salt)
        position = row_of(index, rows, keys[i, 0], keys[i, 1], salt)
        verdicts[i] = EXPIRED if position >= start else UNKNOWN
        while position >= start:
            row = rows[position]
            if not row["flags"] & CLOSED:
                _tally(all_counts[0], row, -1)
                row["propensity"], verdicts[i] = propensities[i], ACCEPTED
                _tally(all_counts[0], row, 1)
            position = _before(rows, position)


@loop_kernel
def find_open(
    index: Index, rows: Records, start: int, keys: Ints, versions: Ints, found: Ints, salt: int
) -> None:
    """Write the open row of each key under its version (or any, for -1), or `ABSENT`."""
    for i in range(len(keys)):
        fetch_ahead(index, rows, keys, i, salt)
        newest = row_of(index, rows, keys[i, 0], keys[i, 1], salt)
        found[i] = _open_row(rows, newest, start, versions[min(i, versions.size - 1)])


@with_fixed_types
@loop_kernel
def take_due(taken: Ints, rows: Records, start: int, end: int) -> int:
    """Mark rows that are closed as scored, until `taken` is full. Returns how many there were."""
    n = 0
    for position in range(start, end):
        if n == taken.size:
            break
        if rows[position]["flags"] & (CLOSED | SCORED) == CLOSED:
            rows[position]["flags"] |= SCORED
            taken[n], n = position, n + 1
    return n
