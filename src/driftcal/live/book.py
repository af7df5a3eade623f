"""The book of forecasts: one row each, in issue order, found by id.

Cursors cut the rows into runs. A row is ready to be learned when its window has closed, or when it
and all before it have their outcomes, since no report that is still to come can then bias it.

    by window:    forgotten | `kept`  closed, but still recognised | `closed`  open | `end`
    by learning:  learned | `learned`  the backlog | `ready`  waiting | `end`
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.delays import NEVER
from driftcal.live.ids import SALT, Rows, find, index_of
from driftcal.live.part import Part, require
from driftcal.live.rows import (
    ROW,
    SILENT,
    enter_forecasts,
    enter_outcomes,
    first_awaited,
    first_open,
)

_MIN_CAPACITY = 256
_MIN_RECOGNISED = 10_000


class Entries(NamedTuple):
    """A view of some rows, which must not outlive the call that took it: the book's memory moves.

    Scores and forecasts have one column, or one a class.
    """

    rows: Rows
    scores: Floats
    forecasts: Floats


class Book(Part):
    """Remembers each forecast and its outcome until its window has closed."""

    def __init__(self, window: int, columns: int, limit: int) -> None:
        self._window, self._limit = window, limit
        self.rows: Rows = np.zeros(_MIN_CAPACITY, ROW)
        self._scores = np.zeros((_MIN_CAPACITY, columns))
        self._forecasts = self._scores.copy()
        self._index = index_of(self.rows, 0)
        self._kept = self._closed = self._learned = self._ready = self._end = 0
        self._first_silent = 0  # Saves looking again through rows that have their outcomes.

    @property
    def n_open(self) -> int:
        """How many rows have an open window."""
        return self._end - self._closed

    @property
    def backlog(self) -> int:
        """How many rows are ready to be learned."""
        return self._ready - self._learned

    @property
    def has_closed_any(self) -> bool:
        """Whether any window has closed yet."""
        return self._closed > 0

    @property
    def next_close(self) -> int | None:
        """When the window of the first open row ends."""
        return int(self.rows[self._closed]["time"]) + self._window if self.n_open else None

    def backlog_starts_before(self, time: int) -> bool:
        """Whether the oldest row of a backlog was issued before `time`."""
        return bool(self.rows[self._learned]["time"] < time)

    def add(
        self,
        keys: Ints,
        times: Ints,
        scores: Floats,
        forecasts: Floats,
        segments: Ints,
        version: Ints,
        as_of: Ints,
    ) -> tuple[NDArray[np.bool_], int, int]:
        """Enter new ids while there is room, and overwrite the forecast of an id that is open.

        `segments`, `version` and `as_of` hold one value, or one a row. Returns which rows were
        entered, how many, and how many were repeats.
        """
        room = min(len(keys), self._limit - self.n_open)
        if self._end + room > len(self.rows):
            self._make_room(room)
        entered, start = np.empty(len(keys), np.bool_), self._end
        self._end, repeats = enter_forecasts(
            self._index,
            self.rows,
            self._scores,
            self._forecasts,
            self._closed,
            start,
            room,
            keys,
            times,
            scores,
            forecasts,
            segments,
            version,
            as_of,
            entered,
            SALT,
        )
        return entered, self._end - start, repeats

    def overwrite(self, keys: Ints, forecasts: Floats) -> None:
        """Replace the forecasts of those keys that are open."""
        positions = find(self._index, self.rows, keys, SALT)
        is_open = positions >= self._closed
        self._forecasts[positions[is_open]] = forecasts[is_open]

    def resolve(
        self, keys: Ints, outcomes: Floats, times: Ints
    ) -> tuple[NDArray[np.uint8], list[int], Ints]:
        """Enter outcomes. Returns their verdicts, the count of each, and the rows that took one."""
        verdicts, counts, taken = enter_outcomes(
            self._index,
            self.rows,
            self._kept,
            self._closed,
            self._window,
            keys,
            outcomes,
            times,
            SALT,
        )
        return verdicts, counts.tolist(), taken

    def close(self, horizon: int) -> int:
        """Close the rows issued before `horizon`. Returns how many had no outcome."""
        self._closed, silent = first_open(self.rows, self._closed, self._end, horizon)
        self._ready = max(self._ready, self._closed)
        recognised = max(_MIN_RECOGNISED, self.n_open // 4)
        self._kept = max(self._kept, min(self._learned, self._closed - recognised))
        return silent

    def find_ready(self, span: int) -> None:
        """Add to the backlog all whole cohorts before the first outcome that is still awaited.

        Within a cohort the order of rows may be the caller's doing, such as positives first.
        """
        start = max(self._first_silent, self._ready)
        self._ready, self._first_silent = first_awaited(
            self.rows, self._ready, start, self._end, span
        )

    def take_backlog(self, most: int) -> Entries:
        """The oldest rows that await learning, which now count as learned."""
        run = slice(self._learned, min(self._learned + most, self._ready))
        self._learned = run.stop
        return self._entries(run)

    def sample_open(self, most: int) -> Entries:
        """Open rows, evenly spread."""
        return self._entries(slice(self._closed, self._end, 1 + self.n_open // most))

    def _entries(self, run: slice) -> Entries:
        return Entries(self.rows[run], self._scores[run], self._forecasts[run])

    def _make_room(self, extra: int) -> None:
        """Drop the forgotten rows, and leave enough to spare that each row is rarely moved."""
        used = self._end - self._kept
        capacity = max(_MIN_CAPACITY, used + max(extra, used * 2 // 3))
        for array in (self.rows, self._scores, self._forecasts):
            # In place, so that a large book is never held twice. NumPy moves bytes without a copy.
            raw = array.reshape(-1).view(np.uint8)
            stride = array.itemsize * math.prod(array.shape[1:])
            raw[: used * stride] = raw[self._kept * stride : self._end * stride]
            array.resize((capacity, *array.shape[1:]), refcheck=False)
        self._learned -= self._kept
        self._ready -= self._kept
        self._closed -= self._kept
        self._kept, self._first_silent, self._end = 0, 0, used
        self._index = index_of(self.rows, used)

    def to_state(self) -> State:
        entries = self._entries(slice(self._kept, self._end))
        arrays = {name: array.copy() for name, array in entries._asdict().items()}
        arrays["cursors"] = np.array([self._learned, self._closed, self._ready]) - self._kept
        return State("part", {}, arrays)

    def restore(self, state: State) -> None:
        rows = state.array("rows", ROW, (None,))
        shape = (len(rows), self._scores.shape[1])
        scores, forecasts = (state.array(name, float, shape) for name in ("scores", "forecasts"))
        self._learned, self._closed, self._ready = state.array("cursors", np.int64, (3,)).tolist()
        for cursor in (self._learned, self._closed):
            require(0 <= cursor <= self._ready <= len(rows), "the book's cursors are astray")
        require(len(rows) - self._closed <= self._limit, "the book is over its limit")
        require(((rows["delay"] >= 0) & (rows["delay"] <= NEVER)).all(), "a delay is astray")
        require(((forecasts >= 0) & (forecasts <= 1)).all(), "a forecast is not a probability")
        outcomes = rows["outcome"][rows["outcome"] != SILENT]
        require(
            ((outcomes >= 0) & (outcomes <= max(shape[1] - 1, 1))).all(), "an outcome is astray"
        )
        self.rows, self._scores, self._forecasts, self._end = rows, scores, forecasts, len(rows)
        self._make_room(0)
