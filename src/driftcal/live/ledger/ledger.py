"""Every forecast whose window is open, in the order issued, found by id.

    forgotten | `table.start`  closed, but still recognised | `closed`  mostly open | `table.end`

A row is entered, *closed* when its window ends, *scored* soon after, and at last forgotten.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger import rows as loops
from driftcal.live.ledger.clock import Clock
from driftcal.live.ledger.deadlines import Deadlines
from driftcal.live.ledger.early_outcomes import EarlyOutcomes
from driftcal.live.ledger.index import ABSENT, SALT, empty_index, enter_all, shift_all, size_for
from driftcal.live.ledger.rows import CLOSED, COUNTS, CURSORS, ROW, SILENT
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.status import ACCEPTED, VERDICTS
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Fields, Records, Table, fields_of

ANY_VERSION: Ints = np.full(1, -1)

GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly around a circle.
FEW_SILENT = 0.05  # With no more than this share silent, rows have had their outcomes.

_MIN_CAPACITY = 256
_MIN_RECOGNISED = 10_000
_LARGE = 200_000  # Rows. A larger ledger keeps less spare room.

Verdicts = NDArray[np.uint8]


class Forecasts(NamedTuple):
    """The checked rows of one call. Times, windows and versions may be one for all."""

    keys: Ints
    times: Ints
    windows: Ints
    versions: Ints
    is_named: bool  # If not, an id that is open under any version is a retry.
    scores: Floats  # One column, or one a class.
    context: Floats
    served: Floats
    repeats: Floats  # Empty if each row counts once.
    sampling_weights: Floats

    def take(self, rows: Ints) -> "Forecasts":
        """Some of the rows, in another order."""
        n = len(self.keys)
        fields: list[Any] = list(self)
        return Forecasts(*(f.take(rows, 0) if np.shape(f)[:1] == (n,) else f for f in fields))


def spread_over(n: int, most: int) -> Ints:
    """At most so many of n places. A fixed stride would fall in step with rows that take turns."""
    if n <= most:
        return np.arange(n)
    places: Floats = np.arange(most) + np.arange(most) * GOLDEN_RATIO % 1
    return (places * (n / most)).astype(np.int64)


class Ledger(Stored):
    """Remembers each forecast and its outcome until its window has closed.

    Attributes:
        count: `counts`, by attribute.
        finished: Every row before this one is closed and scored.
        n_moved: How far rows have moved towards the front. A row's position plus this is its
            number, which never changes.
    """

    _arrays = ("counts",)
    _parts = ("clock", "overtaking", "table")

    def __init__(self, window: int, columns: int, limit: int) -> None:
        self._limit, self.clock, self.overtaking = limit, Clock(window), EarlyOutcomes(window)
        self.table = Table(_MIN_CAPACITY)
        self.rows: Records = self.table.column("rows", ROW)
        self.scores: Floats = self.table.column("scores", float, columns)
        self.served: Floats = self.table.column("served", float, columns)
        self.context: Floats = self.table.column("context", float, 0)
        self.counts: Records = np.zeros(1, COUNTS)
        self.cursors: Records = np.zeros(1, CURSORS)
        self.finished, self.n_moved, self._totals = 0, 0, np.zeros(len(VERDICTS), np.int64)
        self._index, self.deadlines = empty_index(_MIN_CAPACITY), Deadlines()
        self._n_dropped = 0  # Since the index was filled.
        self._cursors: Fields = fields_of(self.cursors)
        self.count: Fields = fields_of(self.counts)

    @property
    def n_open(self) -> int:
        """How many rows have an open window."""
        return self._cursors.open

    @property
    def has_closed_any(self) -> bool:
        """Whether any window has closed yet."""
        return bool(self.count.issued > self._cursors.open)

    @property
    def end(self) -> int:
        """Where the rows end whose times are accepted."""
        return self.table.end - self.clock.unconfirmed.size

    def spread(self, most: int, start: int = 0, stop: int | None = None) -> Ints:
        """Rows spread over some, or all, of those that are remembered."""
        start, stop = max(start, self.table.start), self.table.end if stop is None else stop
        return start + spread_over(stop - start, most)

    def widen(self, n_columns: int) -> None:
        """Make room for more columns of context, which earlier rows did not have."""
        if n_columns > self.context.shape[1]:
            self.context = self.table.column("context", float, n_columns, fill=NOT_GIVEN)

    def reserve(self, extra: int) -> None:
        """Make room for more rows. If memory runs out, the ledger is as it was."""
        self.deadlines.reserve(extra)
        table = self.table
        if table.end + extra <= table.capacity:
            return
        used = table.end - table.start
        capacity = max(_MIN_CAPACITY, used + max(extra, used // 10, min(used, _LARGE) * 2 // 3))
        # Dropped rows clog the index. Filling it afresh is slow, so it has room for a few rounds.
        n_dropped, index = self._n_dropped + table.start, self._index
        is_stale = not 2 * (capacity + n_dropped) <= index.size < 16 * capacity
        if is_stale and index.size != size_for(room := capacity * 4 // 3):
            index = empty_index(room)
        table.resize(max(capacity, table.capacity))
        self._shift(distance := table.start)
        table.move_to_front()
        if is_stale:
            index.fill(ABSENT)
            enter_all(index, self.rows, used, SALT)
        elif distance:
            shift_all(index, distance)
        self._index, self._n_dropped = index, 0 if is_stale else n_dropped
        table.resize(capacity)

    def add(self, new: Forecasts) -> NDArray[np.bool_]:
        """Enter new rows while there is room, and give each retry its first forecast in `served`.

        They must have been reserved. Returns which rows were entered.
        """
        table, entered = self.table, np.empty(len(new.keys), np.bool_)
        start = table.end
        table.end = end = loops.enter_forecasts(
            self._index,
            self.rows,
            self.scores,
            self.served,
            self.cursors,
            self.counts,
            table.start,
            start,
            self._limit,
            new.keys,
            new.times,
            new.windows,
            new.versions,
            new.is_named,
            new.scores,
            new.served,
            entered,
            SALT,
        )
        self.deadlines.add(self.rows, start, end)
        is_whole = end - start == len(entered)
        if new.context.size:
            self.context[start:end] = new.context if is_whole else new.context[entered]
        if new.repeats.size:
            self.rows["repeats"][start:end] = new.repeats[entered]
        if new.sampling_weights.size:
            self.rows["sampling_weight"][start:end] = new.sampling_weights[entered]
        return entered

    def apply_early_outcomes(self, keys: Ints) -> Floats:
        """Enter any outcomes that were waiting for these new forecasts. Returns those in time."""
        keys, outcomes, reported = self.overtaking.claim(keys, self.clock.now)
        if outcomes.size:
            is_taken = self.resolve(keys, outcomes, reported, False)[0] == ACCEPTED
            self.rows["flags"][self.find(keys[is_taken], ANY_VERSION)] |= loops.OVERTAKEN
            outcomes = outcomes[is_taken]
            self.count.overtaken += outcomes.size
        return outcomes

    def resolve(
        self, keys: Ints, outcomes: Floats, times: Ints, revise: bool
    ) -> tuple[Verdicts, list[int]]:
        """Enter outcomes, for every version that forecast them. Returns verdicts and counts."""
        verdicts, totals = np.empty(len(keys), np.uint8), self._totals
        loops.enter_outcomes(
            self._index,
            self.rows,
            self.counts,
            self.table.start,
            self.table.end,
            self.clock.unconfirmed,
            keys,
            outcomes,
            times,
            revise,
            verdicts,
            totals,
            SALT,
        )
        return verdicts, totals.tolist()

    def decide(self, keys: Ints, propensities: Floats) -> Verdicts:
        """Enter each outcome's chance of being seen, or 0 if it will not be."""
        verdicts = np.empty(len(keys), np.uint8)
        loops.enter_decisions(
            self._index,
            self.rows,
            self.counts,
            self.table.start,
            keys,
            propensities,
            verdicts,
            SALT,
        )
        return verdicts

    def find(self, keys: Ints, versions: Ints) -> Ints:
        """The open row of each key under its version, or `ABSENT`."""
        found = np.empty(len(keys), np.int64)
        loops.find_open(self._index, self.rows, self.table.start, keys, versions, found, SALT)
        return found

    def close(self, skip: bool = False) -> None:
        """Close the windows that the clock has passed.

        With `skip` they are not learned from, unless nearly all of them have their outcomes.
        """
        if self.deadlines.next < (now := self.clock.now):
            if skip:
                rows = self.rows[self._cursors.closed : self.end]
                outcomes = rows["outcome"][(rows["deadline"] < now) & (rows["propensity"] > 0)]
                skip = bool((outcomes == SILENT).sum() > FEW_SILENT * outcomes.size)
            self.deadlines.close(self.rows, self.table.end, self.cursors, self.counts, now, skip)

    def take_window(self, old: int, new: int) -> None:
        """Give the rows that had the stream's old window its new one, and no row a longer one."""
        rows = self.rows[: self.table.end]
        windows = rows["deadline"] - rows["time"]
        rows["deadline"] = rows["time"] + np.where(windows == old, new, windows.clip(0, new))
        self._watch_deadlines()

    def restamp_unconfirmed(self) -> None:
        """Give the rows with unconfirmed times those times, which are now confirmed."""
        unconfirmed = self.rows[self.table.end - self.clock.unconfirmed.size : self.table.end]
        unconfirmed["deadline"] += self.clock.unconfirmed - unconfirmed["time"]
        unconfirmed["time"] = self.clock.unconfirmed
        self._watch_deadlines()

    def take_due(self) -> Ints:
        """The rows that have closed since the last call, in the order issued."""
        taken = np.empty(self._cursors.due, np.int64)
        taken = taken[: loops.take_due(taken, self.rows, self.finished, self.end)]
        self._cursors.due -= taken.size
        self.finished = min(self._cursors.closed, self.end)
        return taken

    def forget(self, needed: int) -> None:
        """Let go of old rows before a number. A late outcome is still recognised for the latest."""
        recognised = max(_MIN_RECOGNISED, self.n_open // 4)
        start = min(self.finished - recognised, needed - self.n_moved)
        self.table.start = max(self.table.start, start)

    def _shift(self, distance: int) -> None:
        self._cursors.closed -= distance
        self.deadlines.shift(distance)
        self.finished -= distance
        self.n_moved += distance

    def _watch_deadlines(self) -> None:
        deadlines, closed = Deadlines(), self._cursors.closed
        deadlines.reserve(self.table.end - closed)
        deadlines.add(self.rows, closed, self.table.end)
        self.deadlines = deadlines

    def to_state(self) -> State:
        state, start = super().to_state(), self.table.start
        state.arrays["finished"] = np.array(self.finished - start)
        state.arrays["n_forgotten"] = np.array(self.n_moved + start)
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        end, cursors, self.count = self.table.end, self._cursors, fields_of(self.counts)
        rows = self.rows[:end]
        self.finished = state.array("finished", np.int64, ()).item()
        self.n_moved = state.array("n_forgotten", np.int64, ()).item()
        self._check(rows)
        is_open = rows["flags"] & CLOSED == 0
        cursors.closed, cursors.open = is_open.argmax() if is_open.any() else end, is_open.sum()
        cursors.due = np.count_nonzero(rows["flags"] & (CLOSED | loops.SCORED) == CLOSED)
        require(cursors.open <= self._limit, "the ledger is over its limit")
        self._index, self._n_dropped = empty_index(self.table.capacity), 0
        enter_all(self._index, self.rows, end, SALT)
        self._watch_deadlines()

    def _check(self, rows: Records) -> None:
        largest = max(self.scores.shape[1] - 1, 1) if self.scores.shape[1] else np.inf
        held = np.array([outcome for outcome, _ in self.overtaking.held.values()])
        for outcomes in (rows["outcome"], rows["first_outcome"], held):
            require_between(outcomes[outcomes != SILENT], 0, largest, "an outcome")
        require_between(self.finished, 0, self.end, "a cursor")
        require_between(rows["delay"] + rows["revised_after"], 0, 1e11, "a delay")
        require_between(rows["earlier"], 0, 2**31, "a shadow")
        require_between(rows["deadline"] - rows["time"], 1, 2**62, "a window")
        require_between(rows["propensity"], 0, 1, "a propensity")
        require_between(rows["repeats"] * rows["sampling_weight"], 0, 1e31, "a weight")
        require_between(self.served, 0, 1, "a forecast")
