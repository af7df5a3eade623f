"""Sums by period of issue, for the whole, the versions and the first values of each column.

Rows are added once they have closed, in order. `outlook` adds the later ones. When the
periods run out, old ones are merged in pairs, so the past is all there but grows coarser.
"""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, CellsOfRows
from driftcal.live.classes import share_of
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED, weight_of
from driftcal.live.monitor.places import FIRST_VERSION, Places, class_of, row_of
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Records, Table
from driftcal.live.times import SECOND

# For each class. `VOLUME` is of all forecasts, and the rest are over those whose outcomes count or
# yet may: Σw, Σw·(events that one sampled event stands for), and Σw· the raw score, the forecast
# served and the outcome.
VOLUME, WEIGHT, NOISE, RAW, SERVED, REPORTED = range(6)
N_SUMS = 6

MAX_PERIODS = 256
MAX_SERIES, MAX_VALUES = 256, 64  # In all, and of one column.
NO_SERIES, OF_WHOLE, REFUSED = 0, 1, -1

_MAX_NUMBERS = 2**18  # Series times periods times classes.
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_ROUND_SECONDS = (
    *(1, 2, 5, 15, 30),
    *(n * _MINUTE for n in (1, 2, 5, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 7, 14, 28)),
)


def period_for(window: int) -> int:
    """A round duration near a 32nd of the window."""
    if window < 16 * SECOND:
        return -(-window // 32)
    lengths = np.array(_ROUND_SECONDS) * SECOND
    return int(lengths[np.abs(np.log(lengths * 32 / window)).argmin()])


class History(Stored):
    """The sums of the rows that are finished with.

    Attributes:
        spans: The start and end of each period that had forecasts, in order.
        sums: By series, period and class.
        of_version: Each version's series. `of_cell` is the same for cells.
    """

    _parts = ("table",)

    def __init__(self, sources: Sources, places: Places, window: int) -> None:
        self._sources, self._places, self.period = sources, places, period_for(window)
        self._most_periods = min(max(_MAX_NUMBERS // (4 * sources.columns), 16), MAX_PERIODS)
        room = _MAX_NUMBERS // (self._most_periods * sources.columns)
        self._most_series = min(max(room, 4), MAX_SERIES)
        self.spans: Ints = np.empty((0, 2), np.int64)
        self.table = Table(OF_WHOLE + 1)
        self.sums: Floats = self.table.column(
            "sums", float, self._most_periods, sources.columns, N_SUMS
        )
        self.table.end = OF_WHOLE + 1
        self.of_version: Ints = places.versions.column("series", np.int64)
        self.of_cell: Ints = sources.cells.table.column("series", np.int64)

    def add(self, rows: slice, is_unheard: NDArray[np.bool_]) -> None:
        """Take in closed rows, of which some closed while their feed was out."""
        sources, ledger = self._sources, self._sources.ledger
        self._make_periods_for(ledger.rows["time"][rows].copy())
        if not self.of_version[FIRST_VERSION : self._places.versions.end].all():
            self._admit_versions()
        cells = np.empty((rows.stop - rows.start, 0), np.int32)
        if len(sources.cells.groups):
            cells = self._cells_of(rows)
            facts = ledger.rows[rows]
            has_outcome = (facts["outcome"] != SILENT) | sources.is_negative
            sources.cells.count(
                cells, facts["repeats"] * (has_outcome & (facts["propensity"] > 0)).astype(float)
            )
        _add_rows(
            self.sums,
            self.spans,
            self._places.known_serials,
            self.of_version,
            cells,
            self.of_cell,
            ledger.rows[rows],
            is_unheard,
            sources.raw_of(rows),
            ledger.served[rows],
            sources.is_negative,
        )

    def spans_with(self, times: Ints) -> Ints:
        """The periods, with new ones for the times that none holds."""
        spans, starts = self.spans, _starts_lacking(self.spans, times, self.period)
        if not starts.size:
            return spans
        starts = np.array(sorted(set(starts.tolist())))
        spans = np.concatenate([spans, starts[:, None] + [0, self.period]])
        return spans[spans[:, 0].argsort()]

    def _make_periods_for(self, times: Ints) -> None:
        spans, n = self.spans_with(times), len(self.spans)
        while len(spans) > self._most_periods:
            spans = _merged(spans, self.period)
        if n and not np.array_equal(spans[:n], self.spans):
            sums, moves = self.sums[: self.table.end], _holding(spans, self.spans[:, 0])
            firsts = np.flatnonzero(np.diff(moves, prepend=-1))
            merged = np.add.reduceat(sums[:, :n], firsts, axis=1)
            sums[:], sums[:, moves[firsts]] = 0.0, merged
        self.spans = spans

    def _admit_versions(self) -> None:
        for row in range(FIRST_VERSION, self._places.versions.end):
            self.of_version[row] = self.of_version[row] or self._new_series(self._most_series)

    def _cells_of(self, rows: slice) -> CellsOfRows:
        """The rows' cells of single columns. New ones get a series, commonest first."""
        cells, singles = self._sources.cells, self._sources.cells.groups.copy()
        singles["is_on"] = is_single = (singles["second"] < 0) & ~singles["is_fine"]
        found = cells.find(self._sources.ledger.context[rows], np.zeros(1, np.int64), True, singles)
        found = np.ascontiguousarray(found[:, is_single])
        new = found[(self.of_cell[found] == NO_SERIES) & (found != NO_CELL)]
        if new.size:
            new, counts = np.unique(new, return_counts=True)
            new = new[np.argsort(-counts, kind="stable")]
            self.of_cell[new], groups = REFUSED, cells.parts_of(new)[0]
            kept = cells.parts_of(np.flatnonzero(self.of_cell[: cells.table.end] > 0))[0]
            for group in np.unique(groups):
                for cell in new[groups == group][: MAX_VALUES - np.count_nonzero(kept == group)]:
                    self.of_cell[cell] = self._new_series(self._most_series * 7 // 8)
        return found

    def _new_series(self, limit: int) -> int:
        """One whose place has gone, or else another if there is room."""
        table, is_used = self.table, np.arange(self.table.end) <= OF_WHOLE
        for series in self._indexes():
            is_used[series[series > 0]] = True
        if not is_used.all():
            table.clear(free := int(is_used.argmin()))
            return free
        if table.end >= limit:
            return REFUSED
        if table.end == table.capacity:
            table.resize(table.end * 5 // 4 + 1)
        table.end += 1
        return table.end - 1

    def _indexes(self) -> tuple[Ints, Ints]:
        n_versions, n_cells = self._places.versions.end, self._sources.cells.table.end
        return self.of_version[:n_versions], self.of_cell[:n_cells]

    def to_state(self) -> State:
        sums = self.sums[: self.table.end, : len(self.spans)].copy()
        return State("part", {}, {"spans": self.spans.copy(), "sums": sums})

    def restore(self, state: State) -> None:
        self.spans = state.array("spans", np.int64, (None, 2))
        sums = state.array("sums", float, (None, len(self.spans), *self.sums.shape[2:]))
        is_in_order = (np.diff(self.spans.reshape(-1)) >= 0).all()
        fits = len(self.spans) <= self._most_periods and OF_WHOLE < len(sums) <= MAX_SERIES
        require(is_in_order and fits, "the history is astray")
        self.table.resize(len(sums))
        self.table.end, self.sums[:, : len(self.spans)] = len(sums), sums
        for series in self._indexes():
            require_between(series, REFUSED, len(sums) - 1, "a history")


def _holding(spans: Ints, times: Ints) -> Ints:
    return spans[:, 0].searchsorted(times, "right") - 1


def _merged(spans: Ints, period: int) -> Ints:
    """Merge an eighth of the periods into the next: those that are shortest for their age."""
    pairs = np.arange(0, len(spans) - 1, 2)
    starts, ends = spans[pairs, 0], spans[pairs + 1, 1]
    coarseness = (ends - starts) / np.sqrt(spans[-1, 1] - ends + period)
    chosen, spans = pairs[coarseness.argsort(kind="stable")[: len(spans) // 8]], spans.copy()
    spans[chosen, 1] = spans[chosen + 1, 1]
    return np.delete(spans, chosen + 1, axis=0)


@formula
def _period_of(spans: Ints, time: int, guess: int) -> int:
    """The period that holds a time, or -1. Rows are nearly in order, so a guess is often right."""
    if guess >= 0 and spans[guess, 0] <= time < spans[guess, 1]:
        return guess
    for period in range(len(spans) - 1, -1, -1):
        if spans[period, 0] <= time:
            return period if time < spans[period, 1] else -1
    return -1


@kernel
def _starts_lacking(spans: Ints, times: Ints, length: int) -> Ints:
    """Where new periods would start, for the times that none holds. Some may be repeated."""
    starts, n, period = np.empty(times.size, np.int64), 0, -1
    for time in times:
        if not (n and 0 <= time - starts[n - 1] < length):
            period = _period_of(spans, time, period)
            if period < 0:
                starts[n], n = time // length * length, n + 1
    return starts[:n]


@formula
def sums_of_row(
    row: np.void, is_unheard: bool, raw: float, served: float, k: int, negative: bool
) -> tuple[float, ...]:
    """What a row adds to the sums of class k, given its two forecasts of that class."""
    is_lost = is_unheard or row["flags"] & SKIPPED
    if row["flags"] & CLOSED and row["outcome"] == SILENT and not negative:
        is_lost = True
    w = 0.0 if is_lost else weight_of(row, row["propensity"])
    volume = np.float64(row["repeats"]) * row["sampling_weight"]
    noise = w * row["sampling_weight"] / row["propensity"] if w else 0.0
    return volume, w, noise, w * raw, w * served, w * share_of(k, row["outcome"])


@formula
def _add_to(sums: Floats, part: tuple[float, ...]) -> None:
    """Add `sums_of_row`."""
    for column in range(N_SUMS):
        sums[column] += part[column]


@loop_kernel
def _add_rows(
    sums: Floats,
    spans: Ints,
    serials: Ints,
    of_version: Ints,
    cells: CellsOfRows,
    of_cell: Ints,
    rows: Records,
    is_unheard: NDArray[np.bool_],
    raw: Floats,
    served: Floats,
    is_negative: bool,
) -> None:
    """A shadow counts only for its own version."""
    period, columns = -1, raw.shape[1]
    for i in range(rows.size):
        row = rows[i]
        period, version = _period_of(spans, row["time"], period), row_of(serials, row["version"])
        for k in range(columns):
            forecasts = raw[i, k], served[i, k]
            part = sums_of_row(row, is_unheard[i], *forecasts, class_of(k, columns), is_negative)
            if of_version[version] > NO_SERIES:
                _add_to(sums[of_version[version], period, k], part)
            if not row["earlier"]:
                _add_to(sums[OF_WHOLE, period, k], part)
                for cell in cells[i]:
                    if of_cell[cell] > NO_SERIES:
                        _add_to(sums[of_cell[cell], period, k], part)
