"""The open forecasts, summed by cohort: one version's forecasts from one period, with like windows.

A period is a 128th of the window. A cohort's forecasts are about equally old, so the delays say how
many of their outcomes should have been reported by now. Every sum is of weights, and can be taken
with a group-by.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.lanes import fetch
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import chance_of, share_of
from driftcal.live.ledger.index import AHEAD
from driftcal.live.ledger.ledger import Ledger, News
from driftcal.live.ledger.rows import CLOSED, SETTLED, SILENT, weight_of
from driftcal.live.settings import PER_WINDOW
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records, Table

COHORT = np.dtype(
    [
        ("is_used", "i8"),
        ("version", "i8"),
        ("scale", "i8"),  # How many half-doublings its windows are under the stream's.
        ("start", "i8"),  # Of its period.
        ("deadline", "i8"),  # The latest of its rows'.
        ("rows", "i8"),
        ("unsettled", "i8"),
        ("silent", "i8"),  # Rows whose outcome can be seen, and has not been.
        ("lateness", "f8"),  # Σ (time - start) over its rows.
        ("windows", "f8"),  # Σ window over its rows.
        ("weight", "f8"),
        ("information", "f8"),  # Σ w·q·(1 - q), over the classes too.
        ("noise", "f8"),  # The same, each times the events that one sampled event stands for.
    ]
)

# For each class: Σw·q of the raw score, of the forecast served, and of that forecast before the
# level's shift; Σw·q·(1 - q) of the last; and Σw·y.
RAW, SERVED, EXPECTED, VARIANCE, REPORTED = range(5)

_FINEST_SCALE = 14  # Shorter windows share cohorts, which bounds how many there can be.
_RECENT = 64  # Slots that are tried before all are searched.


class Cohorts(Stored):
    """The cohorts that have a row unsettled or open, each in a slot of a table.

    Attributes:
        active: The slots in use, oldest first.
        slot_of: Each ledger row's slot.
    """

    _parts = ("table",)

    def __init__(self, ledger: Ledger, window: int, n_classes: int) -> None:
        self._ledger, self._window, self.table = ledger, window, Table(4)
        self.records: Records = self.table.column("cohorts", COHORT)
        self.sums: Floats = self.table.column("sums", float, n_classes, REPORTED + 1)
        self.slot_of = ledger.table.column("cohort", np.int32)
        self.active: Ints = np.empty(0, np.int64)
        self._recent: Ints = np.zeros(_RECENT, np.int64)

    def place(self, rows: slice) -> None:
        """Find or open the cohort of each new row. This may be repeated, and adds to no sum."""
        ledger, table, position = self._ledger, self.table, rows.start
        while position < rows.stop:
            position, table.end = _place(
                self.records,
                table.end,
                self._recent,
                ledger.rows,
                self.slot_of,
                position,
                rows.stop,
                self._window,
            )
            if position < rows.stop:
                table.resize(table.capacity * 3 // 2)

    def count(self, news: News, raw_of: Callable[[Any], Floats], expected: Floats) -> None:
        """Add placed rows and changes.

        `raw_of` gives some ledger rows' raw probabilities, and `expected` has a forecast for each.
        """
        ledger, changes = self._ledger, news.changes

        def add(rows: Any, propensities: Any, sign: int) -> None:
            _add_forecasts(
                self.records,
                self.sums,
                ledger.rows[rows],
                self.slot_of[rows],
                raw_of(rows),
                ledger.served[rows],
                expected[rows],
                propensities.astype(float),
                sign,
            )

        is_new = news.rows.stop > news.rows.start
        if is_new:
            add(news.rows, ledger.rows["propensity"][news.rows], 1)
        n_decided = _add_outcomes(
            self.records,
            self.sums,
            ledger.rows,
            self.slot_of,
            news.rows.start,
            news.rows.stop,
            changes,
        )
        if n_decided:
            decided = changes[ledger.rows["propensity"][changes["row"]] != changes["propensity"]]
            add(decided["row"], decided["propensity"], -1)
            add(decided["row"], ledger.rows["propensity"][decided["row"]], 1)
        if is_new:
            self.active = _sorted_slots(self.records, self.active)

    def settle(self, is_ripe: NDArray[np.bool_], n_ripe: int) -> Ints:
        """Take the rows that have closed, and the `n_ripe` of ripe slots that have outcomes."""
        ledger, rows = self._ledger, self._ledger.in_play
        taken = np.empty(ledger.n_due + n_ripe, np.int64)
        notes = self.records, ledger.rows, self.slot_of, ledger.cursors
        return taken[: _settle(taken, *notes, is_ripe, rows.start, rows.stop)]

    def finished(self, now: int) -> Ints:
        """The slots whose rows are all closed and settled."""
        return _finished(self.records, self.active, now)

    def release(self, slots: Ints) -> None:
        """Free slots, and whatever other parts have noted in them."""
        self.table.clear(slots)
        self.active = _sorted_slots(self.records, self.active)

    @property
    def n_heard(self) -> int:
        """How many rows have an outcome, or can have none."""
        return _n_heard(self.records)

    def restore(self, state: State) -> None:
        super().restore(state)
        self.active = _sorted_slots(self.records, self.active[:0])
        slots = self.slot_of[self._ledger.in_play]
        require_between(slots, 0, self.table.end - 1, "a cohort")


@formula
def time_of(cohort: np.void) -> float:
    """When a cohort's forecasts were issued, on average."""
    return float(cohort["start"] + cohort["lateness"] / cohort["rows"])


@formula
def window_of(cohort: np.void) -> float:
    """A cohort's mean window."""
    return float(cohort["windows"] / cohort["rows"])


@formula
def worth_of(cohort: np.void) -> float:
    """How many independent events one unit of a cohort's weight is worth (Kish, 1965)."""
    return float(min(cohort["information"] / cohort["noise"], 1.0)) if cohort["noise"] > 0 else 1.0


@with_fixed_types
@loop_kernel
def _n_heard(cohorts: Records) -> int:
    total = 0
    for cohort in cohorts:
        total += cohort["rows"] - cohort["silent"]
    return total


@with_fixed_types
@kernel
def _sorted_slots(cohorts: Records, before: Ints) -> Ints:
    """The slots that have rows, by start and then by slot. Most are in order in `before`."""
    slots, is_placed, n = np.empty(cohorts.size, np.int64), np.zeros(cohorts.size, np.int64), 0
    for slot in before:
        if cohorts[slot]["rows"]:
            slots[n], is_placed[slot], n = slot, 1, n + 1
    for slot in range(cohorts.size):
        if cohorts[slot]["rows"] and not is_placed[slot]:
            place, start, n = n, cohorts[slot]["start"], n + 1
            while place and (cohorts[slots[place - 1]]["start"], slots[place - 1]) > (start, slot):
                slots[place], place = slots[place - 1], place - 1
            slots[place] = slot
    return slots[:n]


@with_fixed_types
@kernel
def _finished(cohorts: Records, active: Ints, now: int) -> Ints:
    slots, n = np.empty(active.size, np.int64), 0
    for slot in active:
        if not cohorts[slot]["unsettled"] and cohorts[slot]["deadline"] < now:
            slots[n], n = slot, n + 1
    return slots[:n]


@formula
def _is(cohort: np.void, version: int, scale: int, start: int) -> bool:
    is_alike = cohort["version"] == version and cohort["scale"] == scale
    return bool(cohort["start"] == start and is_alike and cohort["is_used"])


@with_fixed_types
@loop_kernel
def _place(
    cohorts: Records,
    used: int,
    recent: Ints,
    rows: Records,
    slot_of: Ints,
    first: int,
    stop: int,
    stream_window: int,
) -> tuple[int, int]:
    """Returns the row that found no free slot, or else `stop`, and how many slots are used."""
    window = scale = span = start = 0
    for position in range(first, stop):
        row = rows[position]
        if row["deadline"] - row["time"] != window:
            window = row["deadline"] - row["time"]
            scale = min(int(2.0 * math.log2(stream_window / window)), _FINEST_SCALE)
            span, start = math.ceil(stream_window / 2.0 ** (scale / 2) / PER_WINDOW), -(2**62)
        if not 0 <= row["time"] - start < span:  # Spares most rows a slow division.
            start = row["time"] // span * span
        hint = (row["version"] * 7 + scale) & (_RECENT - 1)
        slot = recent[hint]
        if not _is(cohorts[slot], row["version"], scale, start):
            slot = used
            for other in range(used - 1, -1, -1):
                if _is(cohorts[other], row["version"], scale, start):
                    slot = other
                    break
                if not cohorts[other]["is_used"]:
                    slot = other
            if slot == cohorts.size:
                return position, used
            cohort, recent[hint], used = cohorts[slot], slot, max(used, slot + 1)
            if not cohort["is_used"]:
                cohort["version"], cohort["scale"], cohort["start"] = row["version"], scale, start
                cohort["is_used"], cohort["deadline"] = 1, start
        slot_of[position] = slot
    return stop, used


@with_fixed_types
@loop_kernel
def _add_forecasts(
    cohorts: Records,
    sums: Floats,
    rows: Records,
    slots: Ints,
    raw: Floats,
    served: Floats,
    expected: Floats,
    propensities: Floats,
    sign: int,
) -> None:
    """Add rows' forecasts at these propensities, or take them away."""
    for i in range(rows.size):
        cohort, own = cohorts[slots[i]], sums[slots[i]]
        weight, information = sign * weight_of(rows[i], propensities[i]), 0.0
        for k in range(len(own)):
            q = chance_of(k, expected, i)
            own[k, RAW] += weight * chance_of(k, raw, i)
            own[k, SERVED] += weight * chance_of(k, served, i)
            own[k, EXPECTED] += weight * q
            own[k, VARIANCE] += weight * q * (1.0 - q)
            information += weight * q * (1.0 - q)
        cohort["weight"] += weight
        cohort["information"] += information
        if weight:
            cohort["noise"] += information * rows[i]["sampling_weight"] / propensities[i]


@formula
def _report(
    cohort: np.void, sums: Floats, row: np.void, outcome: float, propensity: float, sign: int
) -> None:
    """Add a row's outcome or silence, or take it away."""
    if outcome == SILENT:
        cohort["silent"] += sign * (propensity > 0)
        return
    for k in range(int(outcome), math.ceil(outcome) + 1):
        sums[k, REPORTED] += sign * weight_of(row, propensity) * share_of(k, outcome)


@with_fixed_types
@loop_kernel
def _add_outcomes(
    cohorts: Records,
    sums: Floats,
    rows: Records,
    slot_of: Ints,
    first: int,
    stop: int,
    changes: Records,
) -> int:
    """Add new rows, and swap each change for the row as it is. Counts the changed propensities."""
    n_decided = 0
    for position in range(first, stop):
        row, slot = rows[position], slot_of[position]
        cohort = cohorts[slot]
        cohort["rows"] += 1
        cohort["unsettled"] += not row["flags"] & SETTLED
        cohort["lateness"] += row["time"] - cohort["start"]
        cohort["windows"] += row["deadline"] - row["time"]
        cohort["deadline"] = max(cohort["deadline"], row["deadline"])
        _report(cohort, sums[slot], row, row["outcome"], row["propensity"], 1)
    for i, change in enumerate(changes):
        coming = changes[min(i + AHEAD, changes.size - 1)]["row"]
        fetch(rows, coming)
        fetch(slot_of, coming)
        row, slot = rows[change["row"]], slot_of[change["row"]]
        n_decided += row["propensity"] != change["propensity"]
        _report(cohorts[slot], sums[slot], row, change["outcome"], change["propensity"], -1)
        _report(cohorts[slot], sums[slot], row, row["outcome"], row["propensity"], 1)
    return n_decided


@with_fixed_types
@loop_kernel
def _settle(
    taken: Ints,
    cohorts: Records,
    rows: Records,
    slot_of: Ints,
    cursors: Records,
    is_ripe: NDArray[np.bool_],
    first: int,
    stop: int,
) -> int:
    """Counting down the ripe and the due rows ends the scan early, and keeps `taken` in bounds."""
    n_taken, n_ripe = 0, taken.size - cursors[0]["due"]
    while cursors[0]["unsettled"] < stop and rows[cursors[0]["unsettled"]]["flags"] & SETTLED:
        cursors[0]["unsettled"] += 1
    for position in range(max(first, cursors[0]["unsettled"]), stop):
        if not (n_ripe or cursors[0]["due"]):
            break
        row, slot = rows[position], slot_of[position]
        if not (cursors[0]["due"] or (is_ripe[slot] and cohorts[slot]["unsettled"])):
            continue
        if row["flags"] & SETTLED:
            continue
        is_closed, has_outcome = row["flags"] & CLOSED, row["outcome"] != SILENT
        is_wanted = n_ripe > 0 and is_ripe[slot] and (has_outcome or not row["propensity"])
        n_ripe -= is_wanted
        if is_closed or (is_wanted and has_outcome):
            row["flags"] |= SETTLED
            cohorts[slot]["unsettled"] -= 1
            cursors[0]["due"] -= is_closed
            taken[n_taken], n_taken = position, n_taken + 1
    return n_taken
