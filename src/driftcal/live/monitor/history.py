"""Sums by period of issue, for all traffic, the versions and the first values of each column.

Any other subgroup gets a series when it has a finding. Rows are added once they have closed, and
`periods` adds the later ones. When the periods run out, old ones are merged in pairs, so the past
is all there but grows coarser.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, CellsOfRows
from driftcal.live.classes import share_of
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED, weight_of
from driftcal.live.monitor.subgroups import Subgroups, by_serial
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Records, Table
from driftcal.live.times import SECOND

# For each class. `VOLUME` is of all forecasts, and the rest are over those whose outcomes count or
# yet may: Σw, Σw·(events that one sampled event stands for), and Σw· the raw score, the forecast
# served and the outcome; and the part of `NOISE` that is positive.
VOLUME, WEIGHT, NOISE, RAW, SERVED, REPORTED, NOISE_REPORTED = range(N_SUMS := 7)

MAX_PERIODS = 256
MAX_SERIES, MAX_VALUES = 256, 64  # In all, and of one column.
NO_SERIES, OF_WHOLE, REFUSED = 0, 1, -1

_MAX_NUMBERS = 2**18  # Series times periods times classes.
_STRETCHES = 32
_RECENT_PERIODS, _AMPLE = 96, 0.1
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
    """The sums of the rows that have closed.

    Attributes:
        spans: The start and end of each period that had forecasts, in order.
        sums: By series, period and class.
        starts: By series, the time from which it is complete.
        of_version: Each version's series, by serial. `of_cell` is the same for cells.
    """

    def __init__(self, ledger: Ledger, subgroups: Subgroups, settings: Settings) -> None:
        self._ledger, self._subgroups, self._settings = ledger, subgroups, settings
        self.period, columns = period_for(settings.window), subgroups.columns
        self._most_periods = min(max(_MAX_NUMBERS // (4 * columns), 16), MAX_PERIODS)
        room = _MAX_NUMBERS // (self._most_periods * columns)
        self._most_series = min(max(room, 4), MAX_SERIES)
        self.spans: Ints = np.empty((0, 2), np.int64)
        self.table = Table(OF_WHOLE + 1)
        self.sums: Floats = self.table.column("sums", float, self._most_periods, columns, N_SUMS)
        self.starts: Ints = self.table.column("starts", np.int64)
        self.table.end, self.starts[:] = OF_WHOLE + 1, UNSET
        self.of_version: dict[int, int] = {}
        self.of_cell: Ints = subgroups.cells.table.optional("series", np.int64)

    def add(self, rows: slice, is_in_outage: NDArray[np.bool_]) -> None:
        """Take in closed rows, of which some closed while their feed was out."""
        ledger, cells, is_negative = self._ledger, self._subgroups.cells, self._settings.is_negative
        facts, versions = ledger.rows[rows], self._subgroups.versions.by_serial
        self._make_periods_for(facts["time"].copy())
        if self.of_version.keys() != versions.keys():
            self.of_version = {s: n for s, n in self.of_version.items() if s in versions}
            for serial in sorted(versions.keys() - self.of_version.keys()):
                self.of_version[serial] = self._new_series(self._most_series)
        found, serials = np.empty((facts.size, 0), np.int32), facts["version"].astype(np.int64)
        if len(cells.groups):
            found = self._cells_of(rows, serials)
            counts = ((facts["outcome"] != SILENT) | is_negative) & (facts["propensity"] > 0)
            singles = np.ascontiguousarray(found[:, : cells.is_single.sum()])
            cells.count(singles, facts["repeats"] * counts.astype(float))
        series = by_serial(self.of_version, serials), found, self.of_cell
        forecasts = self._subgroups.raw_of(ledger.scores[rows]), ledger.served[rows]
        _add_rows(self.sums, self.spans, *series, facts, is_in_outage, *forecasts, is_negative)

    def begin(self, cell: int, sums: Floats, start: int) -> None:
        """Give a cell a series, if there is room, with these sums of its periods from a time on."""
        if (series := self._new_series(self._most_series)) != REFUSED:
            self.sums[series, : len(sums)], self.starts[series] = sums, start
            self.of_cell[cell] = series

    def recent_error(self) -> Floats:
        """By class, the variance of recent periods' errors in log-odds, beyond chance."""
        sums = self.sums[OF_WHOLE, : len(self.spans)][-_RECENT_PERIODS:].T
        weight = sums[WEIGHT] + 1
        seen, served = ((sums[each] + 0.5) / weight for each in (REPORTED, SERVED))
        rate = (seen + served) / 2
        chance = (sums[NOISE] + 1) / (weight**2 * rate * (1 - rate))
        stakes = 1 / (chance + _AMPLE) ** 2  # Roughly each square's precision.
        excess = (logit(seen) - logit(served)) ** 2 - chance
        error: Floats = (stakes * excess).sum(axis=1) / (stakes.sum(axis=1) + 1 / _AMPLE**2)
        return error.clip(0)

    def long_run_error(self, serial: int) -> float | None:
        """A binary version's error in log-odds over all its history, if its changes tend to pass.

        They do if that has foretold the next quarter of the history better than the latest has.
        """
        sums = self.sums[max(self.of_version.get(serial, 0), 0), : len(self.spans), 0]
        totals = np.vstack([np.zeros(N_SUMS), sums[sums[:, WEIGHT] > 0].cumsum(axis=0)])
        if len(totals) <= (n := _STRETCHES):
            return None
        evenly = np.linspace(0, totals[-1, WEIGHT], n + 1)
        totals = np.column_stack([np.interp(evenly, totals[:, WEIGHT], each) for each in totals.T])

        def errors(starts: Ints, stops: Ints) -> Floats:
            own = (totals[stops] - totals[starts]).T
            seen, given = (logit((own[k] + 0.5) / (own[WEIGHT] + 1)) for k in (REPORTED, RAW))
            differences: Floats = seen - given
            return differences

        cuts = np.arange(n // 8, n - n // 8)
        coming = errors(cuts, np.minimum(cuts + n // 4, n))
        by_all, by_latest = (errors(each, cuts) - coming for each in (0 * cuts, cuts - n // 16))
        if by_latest @ by_latest < by_all @ by_all:
            return None
        return float(errors(np.array([0]), np.array([n]))[0])

    def spans_with(self, times: Ints) -> Ints:
        """The periods, with new ones for the times that none holds."""
        spans = self.spans
        last_ends = np.append(UNSET, spans[:, 1]).take(_holding(spans, times) + 1)
        # A new period lies between any older ones, which may be of another length.
        starts = np.maximum(times // self.period * self.period, last_ends)[times >= last_ends]
        if not starts.size:
            return spans
        starts = np.unique(starts)
        following = np.append(spans[:, 0], -UNSET)[spans[:, 0].searchsorted(starts)]
        ends = np.minimum((starts // self.period + 1) * self.period, following)
        spans = np.concatenate([spans, np.column_stack([starts, ends])])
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

    def _cells_of(self, rows: slice, serials: Ints) -> CellsOfRows:
        """The rows' cells of single columns, and then of the other groups that have any series.

        New ones of the first kind get a series, commonest first.
        """
        cells, groups = self._subgroups.cells, self._subgroups.cells.groups.copy()
        singles, context = np.flatnonzero(cells.is_single), self._ledger.context[rows]
        others = np.setdiff1d(cells.parts_of(np.flatnonzero(self.of_cell > 0))[0], singles)
        groups["is_on"], groups["is_on"][others] = cells.is_single, True
        every = cells.find(context, serials, True, groups)
        found = every.take(singles, axis=1)
        new = found[(self.of_cell[found] == NO_SERIES) & (found != NO_CELL)]
        if new.size:
            new, counts = np.unique(new, return_counts=True)
            new = new[np.argsort(-counts, kind="stable")]
            self.of_cell[new], own = REFUSED, cells.parts_of(new)[0]
            kept = cells.parts_of(np.flatnonzero(self.of_cell[: cells.table.end] > 0))[0]
            for group in np.unique(own):
                for cell in new[own == group][: MAX_VALUES - np.count_nonzero(kept == group)]:
                    self.of_cell[cell] = self._new_series(self._most_series * 3 // 4)
        return every.take(np.append(singles, others), axis=1)

    def _new_series(self, limit: int) -> int:
        """A series whose subgroup has gone, or else another if there is room."""
        table, is_used = self.table, np.arange(self.table.end) <= OF_WHOLE
        for series in self._indexes():
            is_used[series[series > 0]] = True
        if not is_used.all():
            table.clear(free := int(is_used.argmin()))
            self.starts[free] = UNSET
            return free
        if table.end >= limit:
            return REFUSED
        if table.end == table.capacity:
            table.resize(table.end * 5 // 4 + 1)
        self.starts[table.end], table.end = UNSET, table.end + 1
        return table.end - 1

    def _indexes(self) -> tuple[Ints, Ints]:
        return np.array(list(self.of_version.values()), np.int64), self.of_cell

    def to_state(self) -> State:
        end, versions = self.table.end, list(map(list, self.of_version.items()))
        arrays = {"sums": self.sums[:end, : len(self.spans)], "starts": self.starts[:end]}
        arrays = {name: each.copy() for name, each in (arrays | {"spans": self.spans}).items()}
        return State("part", {"versions": versions}, arrays)

    def restore(self, state: State) -> None:
        self.spans = state.array("spans", np.int64, (None, 2))
        sums = state.array("sums", float, (None, len(self.spans), *self.sums.shape[2:]))
        is_in_order = (np.diff(self.spans.reshape(-1)) >= 0).all()
        fits = len(self.spans) <= self._most_periods and OF_WHOLE < len(sums) <= MAX_SERIES
        require(is_in_order and fits, "the history is invalid")
        self.table.resize(len(sums))
        self.table.end, self.sums[:, : len(self.spans)] = len(sums), sums
        self.starts[:] = state.array("starts", np.int64, (len(sums),))
        self.of_version = {int(serial): int(n) for serial, n in state.settings["versions"]}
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


@formula
def sums_of_row(
    row: np.void, is_in_outage: bool, raw: float, served: float, k: int, negative: bool
) -> tuple[float, ...]:
    """What a row adds to the sums of class k, given its two forecasts of that class."""
    is_lost = is_in_outage or row["flags"] & SKIPPED
    if row["flags"] & CLOSED and row["outcome"] == SILENT and not negative:
        is_lost = True
    w = 0.0 if is_lost else weight_of(row, row["propensity"])
    volume = np.float64(row["repeats"]) * row["sampling_weight"]
    noise = w * row["sampling_weight"] / row["propensity"] if w else 0.0
    y = share_of(k, row["outcome"])
    return volume, w, noise, w * raw, w * served, w * y, noise * y


@formula
def _add_to(sums: Floats, part: tuple[float, ...]) -> None:
    """Add `sums_of_row`."""
    for column in range(N_SUMS):
        sums[column] += part[column]


@loop_kernel
def _add_rows(
    sums: Floats,
    spans: Ints,
    of_versions: Ints,
    cells: CellsOfRows,
    of_cell: Ints,
    rows: Records,
    is_in_outage: NDArray[np.bool_],
    raw: Floats,
    served: Floats,
    is_negative: bool,
) -> None:
    """A shadow counts only for its own version."""
    period, columns = -1, raw.shape[1]
    for i in range(rows.size):
        row = rows[i]
        period = _period_of(spans, row["time"], period)
        for k in range(columns):
            forecasts = raw[i, k], served[i, k]
            part = sums_of_row(row, is_in_outage[i], *forecasts, k + (columns == 1), is_negative)
            if of_versions[i] > NO_SERIES:
                _add_to(sums[of_versions[i], period, k], part)
            if not row["earlier"]:
                _add_to(sums[OF_WHOLE, period, k], part)
                for cell in cells[i]:
                    if of_cell[cell] > NO_SERIES:
                        _add_to(sums[of_cell[cell], period, k], part)
