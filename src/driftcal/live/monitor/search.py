"""The search over all places: who has a watch, and how much evidence the search as a whole demands.

A run may start at each step in each place. The chance of a false finding is shared out equally
among the families (the whole, the versions, the halves and each group of cells), then among a
family's places, classes and sides, and then over the steps in a series that sums to 1.
"""

import math

import numpy as np

from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.monitor import runs
from driftcal.live.monitor.places import FIRST_VERSION, WHOLE, Places
from driftcal.live.monitor.runs import MAIN, NOISE, QUIET, RUN
from driftcal.live.monitor.sources import Sources
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require, require_between
from driftcal.live.table import Records, Table

FALSE_FINDINGS = 0.05
"""The most chance that a calibrated stream ever has a finding about scores or forecasts."""

NO_WATCH = 0
OF_WHOLE, OF_VERSIONS, OF_HALVES, OF_CELLS = range(4)  # Families; then one a group of cells.

_MAX_WATCHES = 2**14  # Times classes.
_FIRST_STEP = 32


class Search(Stored):
    """A place gets a watch once it has enough for a step. If room runs out, the idlest lose theirs.

    Attributes:
        ids: For each watch, a number that is never used again.
        runs: By watch, class, scores or forecasts, side (too low, too high), and main or worse.
        first: When the first forecast was issued.
    """

    _arrays = ("n_steps", "n_made", "first")
    _parts = ("table",)

    def __init__(self, sources: Sources, places: Places, settings: Settings) -> None:
        self._sources, self._places, self._window = sources, places, float(settings.window)
        self.edge, columns = math.log1p(settings.tolerance), sources.columns
        self._limit = max(_MAX_WATCHES // columns, 16)
        self.table = Table(1)
        self.ids: Ints = self.table.column("ids", np.int64)
        self.families: Ints = self.table.column("families", np.int64)
        self.noises: Records = self.table.column("noises", NOISE, columns, 2)
        self.runs: Records = self.table.column("runs", RUN, columns, 2, 2, 2)
        self.of_version: Ints = places.versions.column("watch", np.int64)
        self.of_cell: Ints = sources.cells.table.column("watch", np.int64)
        self.table.end, self.n_steps, self.n_made, self.first = NO_WATCH + 1, 0, 0, math.inf
        self.pooled: Floats = np.zeros((OF_CELLS, 2, 2, 2))  # By family, as `NOISE` has `spread`.
        self._sizes = self._log_sizes()

    @property
    def thresholds(self) -> Floats:
        """The evidence that a run needs, by family."""
        n = self.n_steps + _FIRST_STEP
        share = math.log(_FIRST_STEP - 1) / (n * math.log(n) ** 2)
        return self._sizes - math.log(FALSE_FINDINGS * share)

    def step(self) -> bool:
        """Test every place that has enough. Returns whether a run was raised or ended."""
        places, n_changed = self._places, 0
        n_versions, n_cells = places.versions.end, self._sources.cells.table.end
        kinds = [(places.version_sums, np.arange(n_versions), self.of_version)]
        if n_cells > 1:
            paid = np.flatnonzero(places.is_paid[:n_cells])
            kinds.append((places.cell_sums, paid, self.of_cell))
        for sums, due, watch_of in kinds:
            found = np.empty(due.size, np.int64)
            if n_found := runs.find_unwatched(found, due, sums, watch_of):
                self._admit(found[:n_found], watch_of)
            if watch_of is self.of_cell:
                places.is_paid[due], places.is_paid[found[:n_found]] = False, True
            n_changed += runs.take_steps(
                due,
                sums,
                watch_of,
                self.families,
                self.noises,
                self.runs,
                self.pooled,
                self.thresholds,
                self.edge,
                self._window,
            )
        self.n_steps += 1
        return n_changed > 0

    def watch_with(self, watch_id: int) -> int:
        """The watch that has an id, or `NO_WATCH`."""
        watch = 1 + int(self.ids[1 : self.table.end].searchsorted(watch_id))
        return watch if watch < self.table.end and self.ids[watch] == watch_id else NO_WATCH

    def owners(self) -> Ints:
        """Each watch's row of the versions or its cell, as its family says; -1 if that has gone."""
        owners = np.full(self.table.end, -1)
        for watch_of in self._indexes():
            places = np.flatnonzero(watch_of)
            owners[watch_of[places]] = places
        return owners

    def _indexes(self) -> tuple[Ints, Ints]:
        n_versions, n_cells = self._places.versions.end, self._sources.cells.table.end
        return self.of_version[:n_versions], self.of_cell[:n_cells]

    def _admit(self, places: Ints, watch_of: Ints) -> None:
        cells, table = self._sources.cells, self.table
        if table.end + places.size > self._limit and self.n_steps % _FIRST_STEP == 0:
            self._make_room()
        if watch_of is self.of_cell:
            busiest = np.argsort(-cells.events[places], kind="stable")
            places = places[busiest[: max(self._limit - table.end, 0)]]
            families = OF_CELLS + cells.parts_of(places)[0]
        else:
            families = np.select(
                [places == WHOLE, places < FIRST_VERSION], [OF_WHOLE, OF_HALVES], OF_VERSIONS
            )
        new = np.arange(table.end, table.end + places.size)
        if table.end + places.size > table.capacity:
            table.resize(table.end * 5 // 4 + places.size)
        watch_of[places], self.families[new] = new, families
        self.ids[new] = self.n_made + np.arange(new.size)
        table.end, self.n_made = table.end + new.size, self.n_made + new.size
        # A place's first step began about a window before its mean, unless the stream is younger.
        sums = self._places.cell_sums if watch_of is self.of_cell else self._places.version_sums
        totals = sums[places].sum(axis=(1, 2))
        means = totals[:, runs.TIME] / totals[:, runs.EVENTS]
        began = np.where(means - self.first < self._window, self.first, means)
        if watch_of is self.of_version:
            versions = self._sources.versions.by_serial
            born = [versions[s].born if s in versions else 0 for s in self._places.serials[places]]
            began = np.maximum(np.where(places < FIRST_VERSION, self.first, born), self.first)
        self.noises["time"][new] = began[:, None, None]
        more = np.zeros((OF_CELLS + len(cells.groups) - len(self.pooled), 2, 2, 2))
        self.pooled = np.concatenate([self.pooled, more])
        self._sizes = self._log_sizes()

    def _make_room(self) -> None:
        end = self.table.end
        is_busy = (self.runs["state"][:end, ..., MAIN] != QUIET).any(axis=(1, 2, 3))
        is_busy |= self.families[:end] < OF_CELLS
        last = self.noises["time"][:end].max(axis=(1, 2))
        wanted = is_busy | (last > np.quantile(last, 0.25))
        wanted &= self.owners() >= 0
        wanted[NO_WATCH] = True
        renumbered = (wanted.cumsum() - 1) * wanted
        for watch_of in self._indexes():
            watch_of[:] = renumbered[watch_of]
        self.table.keep(wanted)

    def _log_sizes(self) -> Floats:
        sizes = np.bincount(
            self.families[NO_WATCH + 1 : self.table.end], minlength=len(self.pooled)
        )
        n_tests = 4 * self._sources.columns * max(int(np.count_nonzero(sizes)), 1)
        logs: Floats = np.log(n_tests * np.maximum(sizes, 1))
        return logs

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays["pooled"] = self.pooled.copy()
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.pooled = state.array("pooled", float, (None, 2, 2, 2))
        require(self.table.end and len(self.pooled) >= OF_CELLS, "the watches are astray")
        require_between(self.families[: self.table.end], 0, len(self.pooled) - 1, "a watch")
        for watch_of in self._indexes():
            require_between(watch_of, 0, self.table.end - 1, "a watch")
        self._sizes = self._log_sizes()
