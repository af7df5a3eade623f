"""Every forecast whose window is open, in the order issued, found by id.

    forgotten | `table.start`  closed, but still recognised | `closed`  mostly open | `table.end`

A row is entered; then *counted* by the evidence, which takes later changes from a journal; then
*settled*, when its window has *closed* or sooner if its cohort is ripe; and at last forgotten.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger import rows as loops
from driftcal.live.ledger.clock import Clock
from driftcal.live.ledger.deadlines import Deadlines
from driftcal.live.ledger.index import ABSENT, SALT, empty_index, enter_all, shift_all, size_for
from driftcal.live.ledger.overtaking import Overtaking
from driftcal.live.ledger.rows import CHANGE, CLOSED, COUNTS, CURSORS, ROW, SILENT
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.status import VERDICTS
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Fields, Records, Table, fields_of

ANY_VERSION: Ints = np.full(1, -1)

GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples are spread evenly around a circle, and never repeat a pattern."""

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


class News(NamedTuple):
    """What the evidence has not yet seen: a run of new rows, and changes to earlier ones."""

    rows: slice
    changes: Records


class Ledger(Stored):
    """Remembers each forecast and its outcome until its window has closed.

    Attributes:
        count: `counts`, by attribute.
        settled: Every row before this one is closed and settled.
    """

    _arrays = ("counts",)
    _parts = ("clock", "overtaking", "table")

    def __init__(self, window: int, columns: int, limit: int) -> None:
        self._limit, self.clock, self.overtaking = limit, Clock(window), Overtaking(window)
        self.table = Table(_MIN_CAPACITY)
        self.rows: Records = self.table.column("rows", ROW)
        self.scores: Floats = self.table.column("scores", float, columns)
        self.served: Floats = self.table.column("served", float, columns)
        self.context: Floats = self.table.column("context", float, 0)
        self.counts: Records = np.zeros(1, COUNTS)
        self.cursors: Records = np.zeros(1, CURSORS)
        self.settled, self._totals = 0, np.zeros(len(VERDICTS), np.int64)
        self._journal: Records = np.zeros(_MIN_CAPACITY, CHANGE)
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
    def n_due(self) -> int:
        """How many rows are closed but not settled."""
        return self._cursors.due

    @property
    def n_uncounted(self) -> int:
        """How many rows and changes the evidence has not yet seen."""
        return self.table.end - self._cursors.counted + self._cursors.changes

    @property
    def in_play(self) -> slice:
        """The counted rows, from the first that is open or is not yet settled."""
        return slice(self.settled, self._cursors.counted)

    def sample(self, most: int, turn: int = 0, rows: slice | None = None) -> Ints:
        """Rows spread over a run, or over all that is remembered. Each `turn` takes others."""
        start, stop = (rows.start, rows.stop) if rows else (self.table.start, self.table.end)
        if stop - start <= most:
            return np.arange(start, stop)
        # A fixed stride would fall in step with rows that take turns.
        turns = np.arange(turn, turn + most) * GOLDEN_RATIO
        places: Floats = np.arange(most) + (turns - np.floor(turns))
        return start + (places * ((stop - start) / most)).astype(np.int64)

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

    def apply_overtaking(self, keys: Ints) -> Floats:
        """Enter any outcomes that were waiting for these new forecasts, and return them."""
        keys, outcomes = self.overtaking.claim(keys, self.clock.now)
        if outcomes.size:
            self.resolve(keys, outcomes, np.array([self.clock.now]), False)
            self.rows["flags"][self.find(keys, ANY_VERSION)] |= loops.OVERTAKEN
            self.count.overtaken += outcomes.size
        return outcomes

    def resolve(
        self, keys: Ints, outcomes: Floats, times: Ints, revise: bool
    ) -> tuple[Verdicts, list[int]]:
        """Enter outcomes, for every version that forecast them. Returns verdicts and counts."""
        self._reserve_changes(len(keys))
        verdicts, totals = np.empty(len(keys), np.uint8), self._totals
        loops.enter_outcomes(
            self._index,
            self.rows,
            self._journal,
            self.cursors,
            self.counts,
            self.table.start,
            self.table.end,
            self.clock.doubted,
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
        self._reserve_changes(len(keys))
        verdicts = np.empty(len(keys), np.uint8)
        loops.enter_decisions(
            self._index,
            self.rows,
            self._journal,
            self.cursors,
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
        """Close the windows that the clock has passed. With `skip`, they will teach nothing."""
        if self.deadlines.next < (now := self.clock.now):
            self.deadlines.close(self.rows, self.table.end, self.cursors, self.counts, now, skip)

    def restamp_doubted(self) -> None:
        """Give the rows whose times leapt those times after all."""
        doubted = self.rows[self.table.end - self.clock.doubted.size : self.table.end]
        doubted["deadline"] += self.clock.doubted - doubted["time"]
        doubted["time"] = self.clock.doubted
        self._watch_deadlines()

    def news(self) -> News:
        """What has happened since `mark_counted`."""
        end = self.table.end - self.clock.doubted.size
        changes = self._journal[: self._cursors.changes]
        return News(slice(self._cursors.counted, end), changes)

    def mark_counted(self, news: News) -> None:
        """Empty the journal."""
        loops.unmark(self.rows, news.changes)
        self._cursors.counted, self._cursors.changes = news.rows.stop, 0

    def unsettle(self) -> None:
        """Take back every row that has settled. None may have closed."""
        self.rows["flags"][: self.table.end] &= 255 - loops.SETTLED
        self._cursors.unsettled = 0

    def forget(self) -> None:
        """Let go of old rows. A late outcome is still recognised for the latest of them."""
        self.settled = min(self._cursors.closed, self._cursors.counted)
        recognised = max(_MIN_RECOGNISED, self.n_open // 4)
        self.table.start = max(self.table.start, self.settled - recognised)

    def _reserve_changes(self, n_keys: int) -> None:
        cursors = self._cursors
        needed = cursors.changes + n_keys * (1 + cursors.most_shadows)
        if needed > self._journal.size:
            self._journal = np.resize(self._journal, 2 * min(needed, self.table.end + 1))

    def _shift(self, distance: int) -> None:
        self._cursors.closed -= distance
        self._cursors.unsettled = max(self._cursors.unsettled - distance, 0)
        self._cursors.counted -= distance
        self._journal["row"][: self._cursors.changes] -= distance
        self.deadlines.shift(distance)
        self.settled -= distance

    def _watch_deadlines(self) -> None:
        deadlines, closed = Deadlines(), self._cursors.closed
        deadlines.reserve(self.table.end - closed)
        deadlines.add(self.rows, closed, self.table.end)
        self.deadlines = deadlines

    def to_state(self) -> State:
        state, start = super().to_state(), self.table.start
        state.arrays["journal"] = self.news().changes.copy()
        state.arrays["journal"]["row"] -= start
        state.arrays["cursors"] = np.array([self.settled, self._cursors.counted]) - start
        state.arrays["most_shadows"] = np.array(self._cursors.most_shadows)
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        end, cursors, self.count = self.table.end, self._cursors, fields_of(self.counts)
        rows = self.rows[:end]
        self.settled, counted = state.array("cursors", np.int64, (2,)).tolist()
        journal = state.array("journal", CHANGE, (None,))
        self._check(rows, journal, counted)
        is_open = rows["flags"] & CLOSED == 0
        cursors.closed = is_open.argmax() if is_open.any() else end
        cursors.counted, cursors.open, cursors.changes = (
            counted,
            is_open.sum(),
            len(journal),
        )
        cursors.due = np.count_nonzero(rows["flags"] & (CLOSED | loops.SETTLED) == CLOSED)
        cursors.most_shadows = state.array("most_shadows", np.int64, ()).item()
        require(cursors.open <= self._limit, "the ledger is over its limit")
        require_between(cursors.most_shadows, bool(rows["earlier"].any()), 2**31, "a shadow")
        self._journal = np.resize(journal, len(journal) + _MIN_CAPACITY)
        self._index, self._n_dropped = empty_index(self.table.capacity), 0
        enter_all(self._index, self.rows, end, SALT)
        self._watch_deadlines()

    def _check(self, rows: Records, journal: Records, counted: int) -> None:
        largest = max(self.scores.shape[1] - 1, 1) if self.scores.shape[1] else np.inf
        held = np.array([outcome for outcome, _ in self.overtaking.held.values()])
        for outcomes in (rows["outcome"], journal["outcome"], held):
            require_between(outcomes[outcomes != SILENT], 0, largest, "an outcome")
        require_between(self.settled, 0, counted, "a cursor")
        require_between(counted + self.clock.doubted.size, 0, len(rows), "a cursor")
        require_between(journal["row"], self.settled, counted - 1, "a change")
        require_between(rows["earlier"], 0, 2**31, "a shadow")
        require_between(rows["deadline"] - rows["time"], 1, 2**62, "a window")
        require_between(rows["propensity"], 0, 1, "a propensity")
        require_between(rows["repeats"] * rows["sampling_weight"], 0, 1e31, "a weight")
        require_between(self.served, 0, 1, "a forecast")
