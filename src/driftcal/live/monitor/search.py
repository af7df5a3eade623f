"""Tests every subgroup's scores and forecasts for miscalibration, and keeps the incidents found.

Like the filter, the tests run twice. Settled rows update the settled tests, once. A copy of those
is run over the later rows as they now stand, and is discarded whenever their exposure is revised.

A Bonferroni correction splits the false alarm rate equally among the whole, the versions, the slope
and the context; then among the groups of cells; then among their subgroups, classes and charts.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MODEL
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import MAX_GROUPS, NO_CELL, VERSION
from driftcal.live.monitor.attribution import attribute
from driftcal.live.monitor.cusum import N_CHARTS, RUN, TEST
from driftcal.live.monitor.finding import CLASS
from driftcal.live.monitor.incidents import Incident
from driftcal.live.monitor.steps import (
    HIGHER,
    NO_SLOT,
    OF_CELLS,
    OF_HIGHER,
    OF_VERSIONS,
    WHOLE,
    Battery,
    Evidence,
    run_tests,
)
from driftcal.live.monitor.subgroups import Subgroups, by_serial
from driftcal.live.settings import USUAL_ALARM_GAP, Settings
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Records, Table

FALSE_FINDINGS = 0.05
"""The default bound on the probability that a calibrated stream ever has such a finding."""

MAX_TESTS = 2**14  # Subgroups times classes.
MAX_INCIDENTS = 200
SAMPLE_SIZE = 2048  # Rows that show how subgroups overlap.

SETTLED, CURRENT = range(2)

_FEWEST_ROWS = 16  # For a cell to be tested.
_IDLE = 2  # Windows with no forecast, after which a run is over.
_MOST_RUNS = 4096  # That may end between two settlements.


class Rows(NamedTuple):
    """Forecasts and their subgroups. `forecasts` is by (scores, forecasts), row and class."""

    serials: Ints
    is_shadow: NDArray[np.bool_]
    context: Floats
    forecasts: Floats


class Search(Stored):
    """The table of tests, in which each subgroup that is tested has a slot.

    Attributes:
        tests: By slot, settled or current, class, and scores or forecasts.
        wheres: Each slot's subgroup, or None if the slot is free.
        ended: The incidents that are settled.
        n_dropped: How many more of those there were, about scores and about forecasts.
        runs: The current tests' runs that have ended.
    """

    _arrays = ("dispersions", "design")
    _parts = ("table",)

    def __init__(self, subgroups: Subgroups, settings: Settings) -> None:
        self._subgroups, self._settings, self.table = subgroups, settings, Table(HIGHER + 1)
        self._limit = max(MAX_TESTS // subgroups.columns, 16)
        self.families: Ints = self.table.column("families", np.int64)
        self.serials: Ints = self.table.column("serials", np.int64)
        self.tests: Records = self.table.column("tests", TEST, 2, subgroups.columns, 2)
        self.of_cell: Ints = subgroups.cells.table.optional("slot", np.int64)
        self._n_rows: Floats = subgroups.cells.table.optional("rows", float)
        self.table.end, self.families[HIGHER] = HIGHER + 1, OF_HIGHER
        self.wheres: list[dict[str, str] | None] = [{}, {}, {}]
        self.dispersions, self.design = (
            np.zeros((2, OF_CELLS + MAX_GROUPS, 2, 2, 2)),
            np.zeros((2, 2)),
        )
        self.ended: list[Incident] = []
        self.runs, self.n_dropped = np.empty(0, RUN), np.zeros(2, np.int64)

    @property
    def has_runs(self) -> bool:
        """Whether any run is open, or has ended and is not settled."""
        return bool(self.runs.size or self.tests["sign"][:, CURRENT].any())

    def rewind(self) -> None:
        """Make the current tests a copy of the settled ones."""
        for state in (_as_bytes(self.tests).swapaxes(0, 1), self.dispersions, self.design):
            state[CURRENT] = state[SETTLED]
        self.runs = self.runs[:0]

    def test(self, rows: Rows, evidence: Evidence, new: Floats, slack: float = 0.0) -> None:
        """Run the current tests over the next rows.

        Args:
            new: Each row's weight if it has not been tested before, and otherwise 0.
            slack: What is added to the tolerance, in log-odds.
        """
        slots, settings = self._slots_of(rows, new), self._settings
        tests = Battery(self.tests[:, CURRENT], self.dispersions[CURRENT], self.design[CURRENT])
        strata = rows.serials - rows.serials.min()
        limits = self._thresholds(), math.log1p(settings.tolerance) + slack, float(settings.window)
        room = np.zeros(_MOST_RUNS + 1 - self.runs.size, RUN)  # The kernel reads it too.
        if (ended := run_tests(tests, evidence, slots, strata, self.families, *limits, room)).size:
            self.runs = np.concatenate([self.runs, ended])

    def settle(self, sample: Rows) -> None:
        """Take the current tests as final, and free the slots that are no longer wanted."""
        self.ended += [each for each in self.incidents(sample) if each.is_over]
        while len(self.ended) > MAX_INCIDENTS:
            least = min(self.ended[: MAX_INCIDENTS // 2], key=lambda each: each.loss)
            self.ended.remove(least)
            self.n_dropped[least.about] += 1
        current = self.tests[:, CURRENT]
        current["sign"][self._is_idle(current)] = 0
        self._free_slots()
        for state in (_as_bytes(self.tests).swapaxes(0, 1), self.dispersions, self.design):
            state[SETTLED] = state[CURRENT]
        self.runs = self.runs[:0]

    def incidents(self, sample: Rows) -> list[Incident]:
        """The unsettled incidents that no other incident explains."""
        if not self.has_runs:
            return []
        tests = self.tests[:, CURRENT]
        places = np.nonzero(tests["sign"])
        own, opened = tests[places], np.empty(places[0].size, RUN)
        opened["slot"], opened["k"], opened["about"], opened["until"] = *places, own["last"]
        for name in ("sign", "first", "since", "raised", "dispersion", "sums"):
            opened[name] = own[name]
        is_over = [True] * self.runs.size + self._is_idle(own).tolist()
        found = [
            Incident(*run[:-1], run[-1].tolist(), self._where_of(*run[:2]), over)  # type: ignore[call-arg]
            for run, over in zip(np.concatenate([self.runs, opened]).tolist(), is_over, strict=True)
            if self._subgroups.versions.n_made > 1 or self.families[run[0]] != OF_VERSIONS
        ]
        earliest = min((each.since for each in found), default=math.inf)
        known = [each for each in self.ended if each.until >= earliest]
        slots, named = self._slots_of(sample, None), []
        for about, forecasts in enumerate(sample.forecasts):
            some = [each for each in found + known if each.about == about]
            named += attribute(some, slots, forecasts, self._settings.window)
        return [each for each in named if not any(each is old for old in known)]

    def erase(self, is_named: Callable[[dict[str, str] | None], bool]) -> None:
        """Drop the tests and the incidents of some subgroups."""
        self.ended = [each for each in self.ended if not is_named(each.where)]
        self._keep_slots(~np.array(list(map(is_named, self.wheres))))

    def _is_idle(self, tests: Records) -> NDArray[np.bool_]:
        """Whether runs have had no forecasts for long. A small subgroup is allowed longer gaps."""
        now, window = self.tests["last"][WHOLE, CURRENT].max(), self._settings.window
        patience = np.maximum(
            _IDLE * window, (tests["last"] - tests["first"]) / (tests["n_steps"] + 1)
        )
        is_idle: NDArray[np.bool_] = now - tests["last"] > patience
        return is_idle

    def _where_of(self, slot: int, k: int) -> dict[str, str]:
        return (self.wheres[slot] or {}) | ({CLASS: str(k)} if self._subgroups.columns > 1 else {})

    def _thresholds(self) -> Floats:
        sizes = np.bincount(self.families[WHOLE:], minlength=OF_CELLS).clip(1)
        sizes[0] = 1
        sizes[OF_CELLS:] *= np.count_nonzero(self._subgroups.cells.groups["is_on"])
        n_tests = (OF_CELLS + 1) * sizes * self._subgroups.columns * 2 * N_CHARTS
        chance = FALSE_FINDINGS * USUAL_ALARM_GAP / self._settings.false_alarm_every
        thresholds: Floats = np.log(n_tests / min(chance, 1.0))
        return thresholds

    def _slots_of(self, rows: Rows, new: Floats | None) -> Ints:
        """Each row's slots. A shadow counts only for its version. With `new`, slots are added."""
        cells, versions = self._subgroups.cells, self._subgroups.versions.by_serial
        found = cells.find(rows.context, rows.serials, admit=new is not None)
        if rows.is_shadow.any():
            found[np.ix_(rows.is_shadow, cells.groups["second"] != VERSION)] = NO_CELL
        own = np.flatnonzero(self.families == OF_VERSIONS)
        of_version = dict(zip(self.serials[own].tolist(), own.tolist(), strict=True))
        if new is not None:
            for serial in versions.keys() - of_version.keys():
                (slot,) = self._admit(OF_VERSIONS, [{MODEL: versions[serial].name}])
                self.serials[slot], of_version[serial] = serial, slot
            if found.size:
                self._admit_cells(found, new)
        slots = np.empty((len(found), 2 + found.shape[1]), np.int64)
        slots[:, 0], slots[:, 1] = WHOLE * ~rows.is_shadow, by_serial(of_version, rows.serials)
        slots[:, 2:] = self.of_cell.take(found)
        return slots

    def _admit_cells(self, found: NDArray[np.int32], new: Floats) -> None:
        """Give slots to the cells that have had enough rows, busiest first, while there is room."""
        cells = self._subgroups.cells
        if new.any():
            cells.count(found, new, self._n_rows)
            cells.count(found * ~cells.is_single, new)  # The history counts the others.
        wanted = np.flatnonzero((self._n_rows >= _FEWEST_ROWS) & (self.of_cell == NO_SLOT))
        if wanted.size:
            room = max(self._limit - self.table.end + self.wheres.count(None), 0)
            wanted = wanted[np.argsort(-self._n_rows[wanted], kind="stable")[:room]]
            wheres = list(map(self._subgroups.where_of, wanted.tolist()))
            self.of_cell[wanted] = self._admit(OF_CELLS + cells.parts_of(wanted)[0], wheres)

    def _admit(self, families: Ints | int, wheres: list[dict[str, str]]) -> list[int]:
        free = [slot for slot, where in enumerate(self.wheres) if where is None][: len(wheres)]
        end = self.table.end + len(wheres) - len(free)
        slots = [*free, *range(self.table.end, end)]
        self.table.resize(end)
        self.wheres += [None] * (end - self.table.end)
        self.table.end, self.families[slots] = end, families
        for slot, where in zip(slots, wheres, strict=True):
            self.wheres[slot] = where
        return slots

    def _free_slots(self) -> None:
        """Free those whose subgroup has gone and, if the table is full, the least recently used."""
        tests = self.tests[:, CURRENT]
        is_kept = np.isin(self.serials, list(self._subgroups.versions.by_serial))
        is_kept &= self.families == OF_VERSIONS
        last = tests["last"].max(axis=(1, 2))
        is_full = self.table.end - self.wheres.count(None) >= self._limit
        is_kept[self.of_cell] = (last >= np.quantile(last, 0.25 * is_full))[self.of_cell]
        is_kept |= tests["sign"].any(axis=(1, 2))
        is_kept[: HIGHER + 1] = True
        self._keep_slots(is_kept)

    def _keep_slots(self, is_kept: NDArray[np.bool_]) -> None:
        self.runs = self.runs[is_kept[self.runs["slot"]]]
        self._n_rows *= is_kept[self.of_cell]
        self.of_cell *= is_kept[self.of_cell]
        self.table.clear(~is_kept)
        self.wheres = [w if kept else None for w, kept in zip(self.wheres, is_kept, strict=True)]
        for incident in self.ended:
            incident.slot *= bool(is_kept[incident.slot])

    def _reopen(self, incident: Incident, cell: int, serial: int) -> None:
        where = {column: value for column, value in incident.where.items() if column != CLASS}
        slot = incident.slot or (
            self.wheres.index(where, WHOLE) if where in self.wheres else NO_SLOT
        )
        if slot == NO_SLOT:
            family = OF_CELLS + self._subgroups.cells.parts_of(cell)[0] if cell else OF_VERSIONS
            (slot,) = self._admit(family, [where])
            self.serials[slot], self.of_cell[cell] = serial, slot * (cell != NO_CELL)
        tests = self.tests[slot, :, incident.k, incident.about]
        for name in ("sign", "since", "raised", "dispersion", "sums"):
            tests[name] = getattr(incident, name)
        tests["first"], tests["last"] = incident.first, incident.until

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["wheres"] = list(self.wheres)
        state.settings["ended"] = list(map(dataclasses.asdict, self.ended))
        state.arrays["runs"], state.arrays["n_dropped"] = self.runs.copy(), self.n_dropped.copy()
        return state

    def restore(self, state: State) -> None:
        """A state with no tests lists its open incidents instead, each with a cell or a serial."""
        self.ended = [Incident(**facts) for facts in state.settings["ended"]]
        self.n_dropped = state.array("n_dropped", np.int64, (2,))
        if "table" in state.parts:
            super().restore(state)
            self.wheres, self.runs = [*state.settings["wheres"]], state.array("runs", RUN, (None,))
        for facts, cell, serial in state.settings.get("current", ()):
            self._reopen(Incident(**facts), cell, serial)
        end, slots = self.table.end, np.array([each.slot for each in self.ended], np.int64)
        require(HIGHER < end == len(self.wheres), "the tests are invalid")
        require(self.runs.size <= _MOST_RUNS, "the tests are invalid")
        require_between(self.families, 0, OF_CELLS + MAX_GROUPS - 1, "a test")
        require_between(
            np.concatenate([self.of_cell, self.runs["slot"], slots]), 0, end - 1, "a test"
        )


def _as_bytes(records: Records) -> NDArray[np.uint8]:
    """NumPy would copy records a field at a time."""
    return records.view(np.uint8)
