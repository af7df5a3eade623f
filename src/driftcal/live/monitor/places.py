"""The places that are watched: the whole, each version, and each cell of context.

Each gathers sums until its next step. The whole and the versions are paid by the cohorts, as their
surprises grow. Cells are paid by rows.
"""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.mathematics import scale_odds, weight_at
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import share_of
from driftcal.live.evidence import cohorts as sums_of
from driftcal.live.evidence.cells import NO_CELL, VERSION, CellsOfRows
from driftcal.live.evidence.cohorts import time_of, worth_of
from driftcal.live.evidence.instalments import Instalment
from driftcal.live.evidence.lessons import Lesson, worth_of_all
from driftcal.live.ledger.rows import weight_of
from driftcal.live.model import shrinkage
from driftcal.live.model.level import surprise_of
from driftcal.live.monitor import runs
from driftcal.live.monitor.bands import CENTRES, band_of, pay_halves
from driftcal.live.monitor.runs import EVENTS, EXPECTED, N_SUMS, OBSERVED, SHARED, TIME
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require
from driftcal.live.table import Records, Table

WHOLE, LOWER, HIGHER, FIRST_VERSION = range(4)
"""Rows in the table of versions: the whole and the halves of its forecasts come first."""

_LEAST_COVERAGE = 0.8  # Where fewer outcomes are ever reported, they may be a chosen few.
_LEAST_EXPERIENCE = 0.2  # Windows. The first delays are so rough as to pass for dispersion.
_ODDS, _INFORMATION = range(2)  # Of the error that a version's cells share.
_LEAST_INFORMATION = 20.0


class Places(Stored):
    """Each place's sums since its last step.

    Attributes:
        serials: Of the versions, in order, after -1 for each earlier row.
        version_sums: By row of `serials`, class, and scores or forecasts.
        cell_sums: The same by cell.
        pivots: Where the halves part: Σ variance · log-odds, and Σ variance.
        is_paid: By cell, whether its sums may be enough for a step.
        ages: By cell, what shows how quickly its positives come. `NO_CELL` has the whole's.
    """

    _arrays = ("pivots",)
    _parts = ("versions",)

    def __init__(self, sources: Sources) -> None:
        self._sources, shape = sources, (sources.columns, 2)
        self.versions = Table(FIRST_VERSION + 1)
        self.serials: Ints = self.versions.column("serials", np.int64)
        self.version_sums: Floats = self.versions.column("sums", float, *shape, N_SUMS)
        self._shared: Floats = self.versions.column("shared", float, *shape, 2)
        self.serials[:FIRST_VERSION], self.versions.end = -1, FIRST_VERSION
        self.pivots = np.zeros((*shape, 2))
        self.cell_sums: Floats = sources.cells.table.column(
            "survey_unwatched", float, *shape, N_SUMS
        )
        self.is_paid = sources.cells.table.marks("survey_is_paid")
        self.ages: Floats = sources.cells.table.column("survey_ages", float, 4)
        slots = sources.cohorts.table
        # By slot: events, observed and expected, of its settled rows and as paid so far.
        self._settled: Floats = slots.column("survey_settled", float, *shape, 3)
        self._paid: Floats = slots.column("survey_paid", float, *shape, 3)
        self._shadows: Floats = slots.column("survey_shadows", float)

    @property
    def known_serials(self) -> Ints:
        """The part of `serials` that is in use."""
        return self.serials[: self.versions.end]

    def note(self, rows: slice) -> None:
        """Take on the versions of new rows, and count those that are shadows."""
        sources, table = self._sources, self.versions
        versions = sources.model.versions
        if versions.n_made - 1 > self.serials[table.end - 1]:
            new = sorted(s for s in versions.by_serial if s > self.serials[table.end - 1])
            table.keep(np.isin(self.known_serials, [-1, *versions.by_serial]))
            table.resize(table.end + len(new))
            self.serials[table.end :], table.end = new, table.capacity
        if sources.ledger.count.shadowed:
            is_shadow = sources.ledger.rows["earlier"][rows] > 0
            np.add.at(self._shadows, sources.cohorts.slot_of[rows][is_shadow], 1.0)

    def settle(self, lesson: Lesson, raw: Floats) -> Floats:
        """Note what settled rows came to, for their cohorts to pay. Returns their sums by band."""
        ledger, cohorts = self._sources.ledger, self._sources.cohorts
        bands = np.zeros((*self.pivots.shape[:2], CENTRES.size, 3))
        _settle(self._settled, bands, cohorts.slot_of, ledger.rows, ledger.served, raw, *lesson[:3])
        if lesson.weights.size:
            bands *= worth_of_all(cohorts)
        time = float(lesson.times[lesson.times.size // 2])
        pay_halves(self.version_sums[LOWER:FIRST_VERSION], self.pivots, bands, time)
        return bands

    def pay_versions(self, slots: Ints) -> None:
        """Pay the whole and the versions whatever these cohorts have shown since they last paid."""
        sources, feed = self._sources, self._sources.model.feed
        is_early = sources.knows_delays and sources.model.delays.experience >= _LEAST_EXPERIENCE
        _pay_versions(
            self.version_sums,
            self.known_serials,
            self._paid,
            self._settled,
            self._shadows,
            slots,
            sources.cohorts.records,
            sources.cohorts.sums,
            feed.trusted,
            feed.due,
            feed.is_unheard,
            is_early and sources.coverage >= _LEAST_COVERAGE,
            sources.is_negative,
        )

    def pay_cells(self, paid: Instalment, raw: Floats) -> None:
        """Pay the cells of some rows."""
        sources, ledger = self._sources, self._sources.ledger
        cells = sources.cells.of(paid.rows)
        _mark(self.is_paid, cells)
        _pay_cells(
            self.cell_sums,
            self.ages if sources.is_negative else self.ages[:0],
            self._shared,
            self.known_serials,
            cells,
            sources.cells.groups,
            ledger.rows,
            ledger.served,
            raw,
            paid,
            worth_of_all(sources.cohorts),
            ledger.clock.now,
        )

    def fade_shared(self) -> None:
        """At a step, let the error that cells share follow what comes next."""
        self._shared[..., _INFORMATION] /= 4

    def restore(self, state: State) -> None:
        super().restore(state)
        require(self.versions.end >= FIRST_VERSION, "the versions watched are astray")


@formula
def row_of(serials: Ints, serial: int) -> int:
    """A version's row, or `WHOLE` if it has been retired."""
    for row in range(serials.size - 1, FIRST_VERSION - 1, -1):
        if serials[row] == serial:
            return row
    return WHOLE


@formula
def class_of(k: int, columns: int) -> int:
    """The class that a column of forecasts is for."""
    return k + (columns == 1)


@loop_kernel
def _settle(
    settled: Floats,
    bands: Floats,
    slot_of: Ints,
    facts: Records,
    served: Floats,
    raw: Floats,
    rows: Ints,
    outcomes: Floats,
    weights: Floats,
) -> None:
    """A shadow counts for its cohort, but not in the stream's bands."""
    for i, row in enumerate(rows):
        weight, slot = weight_at(weights, i), slot_of[row]
        for k in range(raw.shape[1]):
            observed = weight * share_of(class_of(k, raw.shape[1]), outcomes[i])
            for about in range(2):
                q = served[row, k] if about else raw[i, k]
                _add_event(settled[slot, k, about], weight, observed, q)
                if not facts[row]["earlier"]:
                    _add_event(bands[k, about, band_of(q)], weight, observed, q)


@formula
def _add_event(sums: Floats, weight: float, observed: float, q: float) -> None:
    sums[EVENTS] += weight
    sums[OBSERVED] += observed
    sums[EXPECTED] += weight * q


@kernel
def _pay_versions(
    sums: Floats,
    serials: Ints,
    paid: Floats,
    settled: Floats,
    shadows: Floats,
    slots: Ints,
    cohorts: Records,
    cohort_sums: Floats,
    trusted: Floats,
    due: Floats,
    is_unheard: NDArray[np.bool_],
    is_early: bool,
    is_negative: bool,
) -> None:
    """A cohort shows its early surprise, until all of its rows that have outcomes are settled."""
    n_classes, columns = cohort_sums.shape[1], sums.shape[1]
    pools, shown = np.zeros((n_classes, shrinkage.POOL + 1)), np.empty(3)
    expected, shares = np.empty(n_classes), np.empty(due.shape[1])
    for slot in slots:
        cohort = cohorts[slot]
        waiting = cohort["unsettled"] - (0 if is_negative else cohort["silent"])
        is_settled = waiting <= 0 and cohort["unsettled"] < cohort["rows"]
        is_read = False  # A reading from before the delays were known has nothing due.
        for channel in range(shares.size):
            shares[channel] = due[slot, channel] / cohort["rows"]
            is_read |= is_early and shares[channel] > 0.0
        if is_unheard[slot] or cohort["weight"] < 1e-9 or not (is_settled or is_read):
            continue
        version, worth, time = row_of(serials, cohort["version"]), worth_of(cohort), time_of(cohort)
        served_share = 1.0 - shadows[slot] / cohort["rows"]
        for about in range(2):
            if not is_settled:
                for k in range(n_classes):
                    expected[k] = cohort_sums[slot, k, sums_of.SERVED if about else sums_of.RAW]
                surprise_of(pools, cohort["weight"], expected, trusted[slot], shares)
            for k in range(columns):
                pool = pools[class_of(k, columns)]
                shown[EVENTS], shown[EXPECTED] = pool[shrinkage.EVENTS], pool[shrinkage.EXPECTED]
                shown[OBSERVED] = shown[EXPECTED] + pool[shrinkage.SURPRISE]
                for column in range(3):
                    total = settled[slot, k, about, column] if is_settled else shown[column]
                    shown[column] = worth * (total - paid[slot, k, about, column])
                    paid[slot, k, about, column] = total
                _add(sums[WHOLE, k, about], shown, served_share, time)
                _add(sums[version, k, about], shown, 1.0 * (version != WHOLE), time)


@formula
def _add(sums: Floats, shown: Floats, share: float, time: float) -> None:
    for column in range(3):
        sums[column] += share * shown[column]
    sums[SHARED] += share * shown[EXPECTED]
    sums[TIME] += share * shown[EVENTS] * time


@loop_kernel
def _mark(is_paid: NDArray[np.bool_], cells: CellsOfRows) -> None:
    for row in cells:
        for cell in row:
            is_paid[cell] = True


@kernel
def _pay_cells(
    sums: Floats,
    ages: Floats,
    shared: Floats,
    serials: Ints,
    cells: CellsOfRows,
    groups: Records,
    rows: Records,
    served: Floats,
    raw: Floats,
    paid: Instalment,
    worth: float,
    now: int,
) -> None:
    """First move each version's shared error by a Newton step, then add the rows to their cells."""
    columns, moves = raw.shape[1], np.zeros(shared.shape[:3])
    odds, flat = np.exp(shared[:, :, :, _ODDS]), sums.reshape(-1)
    for is_adding in (False, True):
        for i, position in enumerate(paid.rows):
            row = rows[position]
            version, weight = row_of(serials, row["version"]), weight_of(row, row["propensity"])
            events = worth * weight * paid.shares[i]
            for k in range(columns):
                outcome = paid.outcomes[i] if columns == 1 else share_of(k, paid.outcomes[i])
                observed, q = worth * weight * outcome, (raw[i, k], served[position, k])
                own = odds[version, k]
                moved = scale_odds(q[0], own[0]), scale_odds(q[1], own[1])
                if is_adding:
                    time = events * row["time"]
                    part = (events, observed, events * q[0], events * moved[0], time)
                    both = (*part, events, observed, events * q[1], events * moved[1], time)
                    age = now - row["time"]
                    _spread(flat, ages, k, columns, both, cells[i], groups, row["earlier"], age)
                for about in range(0 if is_adding else 2):
                    information = events * moved[about] * (1.0 - moved[about])
                    moves[version, k, about] += observed - events * moved[about]
                    shared[version, k, about, _INFORMATION] += information
        if not is_adding:
            _move(shared, odds, moves)


@formula
def _move(shared: Floats, odds: Floats, moves: Floats) -> None:
    for version in range(len(shared)):
        for k in range(shared.shape[1]):
            for about in range(2):
                own = shared[version, k, about]
                step = moves[version, k, about] / (own[_INFORMATION] + _LEAST_INFORMATION)
                own[_ODDS] = min(max(own[_ODDS] + min(max(step, -1.5), 1.5), -12.0), 12.0)
                odds[version, k, about] = np.exp(own[_ODDS])


@loop_kernel
def _spread(
    sums: Floats,
    ages: Floats,
    k: int,
    columns: int,
    part: tuple[float, ...],
    cells: CellsOfRows,
    groups: Records,
    is_shadow: int,
    age: int,
) -> None:
    """Add a row's sums, for scores and then forecasts, to the flat sums of its cells.

    A shadow counts only in those of its own version.
    """
    for g in range(-1, cells.size):
        cell = cells[g] if g >= 0 else NO_CELL
        if g >= 0:
            if cell == NO_CELL or (is_shadow and groups[g]["second"] != VERSION):
                continue
            own = sums[(cell * columns + k) * len(part) :]
            for column in range(len(part)):
                own[column] += part[column]
        if len(ages):
            ages[cell, runs.POSITIVES] += part[OBSERVED]
            ages[cell, runs.POSITIVE_AGES] += part[OBSERVED] * age
            ages[cell, runs.SHARES] += part[N_SUMS + EXPECTED]
            ages[cell, runs.SHARE_AGES] += part[N_SUMS + EXPECTED] * age
