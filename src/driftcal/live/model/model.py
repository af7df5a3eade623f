"""One filter, run twice.

    settled fit  ->  copy  ->  archive  ->  open rows, as they now stand  ->  map

Time is cut into epochs a window long. Once the epoch after it has closed too, an epoch updates the
settled fit, once. At a refresh, a copy of that fit is run over all later rows and gives the map. So
the map is a function of the settled fit and the ledger, and a revision is just another ledger.

To save work, the copy is kept at checkpoints of doubling age. Most refreshes start from the latest
one that is still fresh: a checkpoint lasts for as long as the rows behind it were old.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.feed import Exposure, Feed, UsualRates, reported_rates
from driftcal.live.ledger.archive import Archive
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.sample import Sample
from driftcal.live.ledger.versions import NO_VERSION, Version
from driftcal.live.model import passes
from driftcal.live.model.filter import Posterior
from driftcal.live.model.fit import Fit, Setting
from driftcal.live.model.last_map import fit_from
from driftcal.live.model.map import Map
from driftcal.live.model.sources import ROWS_IN_A_BLOCK
from driftcal.live.stored import Stored, arrays_of, tuple_from
from driftcal.live.times import SECOND

FEWEST_ROWS = 64  # Between checkpoints.
LAYOUT_LIFE = 1 / 2  # As a share of the span of its rows, and at most a window.
GROWTH = 4  # The layout is also revised when a version's forecasts have grown by this factor,
ANCHORED = 1000  # until it has made this many.
HOLD, LONGEST_HOLD = 1 / 8, 86_400 * SECOND  # For a stored map: in windows, and in all.

Observe = Callable[[Sample, Exposure, range], None]
"""A callback that gets a sample, its exposure, and the periods that are being learned."""


class Checkpoint(NamedTuple):
    """The posterior before a period, none of whose rows has a number under `first`.

    It is stale from a time on, or once the stream has had so many reports.
    """

    period: int
    first: int
    expires: int
    most_reports: float
    posterior: Posterior
    timing: Floats


class Model(Stored):
    """The settled fit, and the throw-away one that forecasts.

    Attributes:
        feed: As it was fitted with the layout of `fit`.
        held_until: Until then the settled fit is served as it is, since it came from a stored map.
    """

    _arrays = ("held_until",)
    _parts = ("settled", "fit")

    def __init__(self, setting: Setting, ledger: Ledger, archive: Archive) -> None:
        self._setting, self._ledger, self._archive = setting, ledger, archive
        self._settings, self.held_until, self._history = setting.settings, UNSET, 1
        self.usual: UsualRates = {}
        self.feed: Feed | None = None
        self._checkpoints: list[Checkpoint] = []
        self._n_issued: dict[int, int] = {}
        self.start_from(Fit(setting))

    def start_from(self, settled: Fit, time: float = 0.0) -> None:
        """Take a fit as all that is known so far, and serve it as it is at a time."""
        self.settled, self.fit = settled, settled.copy(self._setting)
        self.map = Map(self.fit, self.fit.posterior, time)
        self._checkpoints = []

    def take_over(self, served: Map) -> None:
        """Start from all that another model has learned. Its clock means nothing here."""
        settled = served.fit.copy(self._setting)
        settled.posterior = settled.grown(served.posterior)
        ranks = settled.sources["last_seen"].argsort(kind="stable").argsort()
        settled.sources["last_seen"] = UNSET + ranks
        self.start_from(settled, served.time)

    def start_from_map(self, stored: State) -> None:
        """Start without estimates. The stored map stands until there has been time to learn."""
        self.start_from(fit_from(stored, self._setting))
        if (now := self._ledger.clock.time) is not None:
            self.held_until = now + min(int(HOLD * self._settings.window), LONGEST_HOLD)

    @property
    def anchors(self) -> dict[int, float]:
        """By serial, the shift in log-odds that each version's scores get beyond its parent's."""
        sources = self.map.fit.sources
        serving = [
            self.map.fit.source_of(each) for each in self._setting.versions.by_serial.values()
        ]
        own = sources[[source for source in serving if source >= 0]]
        own = own[own["parent"] >= 0]
        shifts = own["anchor"] - sources["anchor"][own["parent"]]
        return dict(zip(own["version"].tolist(), shifts.tolist(), strict=True))

    def revise_settings(self) -> None:
        """The stream has other settings. The map stands until the next refresh, which is exact."""
        self._checkpoints = []
        for fit in (self.settled, self.fit):
            fit.cells.choose_pairs(np.unique(fit.sources["version"]).size)

    def forget(self, column: int, codes: Ints) -> None:
        """Drop the effects of some values of a category, whose codes are to be used again."""
        self.settled.lay_out(self.settled.sources, self.settled.cells.forget(column, codes))
        gone = {(column, code) for code in codes.tolist()}
        self.usual = {name: rate for name, rate in self.usual.items() if name not in gone}
        self._checkpoints = []

    def refresh(self, observe: Observe, settle: Observe, is_exact: bool) -> None:
        """Bring the map up to the ledger. If it need not be exact, start from a checkpoint."""
        now, period = self._ledger.clock.now, self._settings.period
        is_held = now < self.held_until
        self._archive.close(self._settings.periods_per_window // 8)
        if not is_held:
            self._settle(settle)
        self._drop_stale(is_exact)
        start = self._checkpoints[-1] if self._checkpoints else None
        sample, periods, firsts = self._archive.since(*(start[:2] if start else (UNSET, 0)))
        if not start:
            self.fit, self.feed = self.settled.copy(self._setting), None
            self._n_issued = {s: v.n_issued for s, v in self._setting.versions.by_serial.items()}
        if sample.rows.size:
            posterior = self._run(sample, start, (periods, firsts), observe)
        else:
            posterior = self.fit.grown(start.posterior if start else self.fit.posterior)
        served = (self.settled, self.settled.posterior) if is_held else (self.fit, posterior)
        self.map = Map(*served, now // period * (period / SECOND))

    def _run(
        self,
        sample: Sample,
        start: Checkpoint | None,
        firsts: tuple[range, Ints],
        observe: Observe,
    ) -> Posterior:
        """Run the throw-away fit over a sample, and leave checkpoints on the way."""
        fit, now, settings = self.fit, self._ledger.clock.now, self._settings
        present, window = now // settings.period, settings.periods_per_window
        span = present + 1 - max(start.period if start else UNSET, int(sample.rows[0]["period"]))
        if not (start and self.feed):
            self.feed = passes.begin(fit, sample, NEVER, self.usual, now)
        run = passes.prepare(fit, self.feed, sample, NEVER, now, start and start.timing)
        observe(sample, run.exposure, range(start.period if start else UNSET, present + 1))
        posterior = fit.grown(start.posterior if start else fit.posterior)
        if not start:
            self._history, life = min(span, window), min(LAYOUT_LIFE * span, window)
            self._keep(UNSET, 0, life, fit.posterior, run.exposure)
        done, passed, (periods, numbers) = 0, 0, firsts
        ages = window >> np.arange(window.bit_length() - 1)
        for age in ages[2 * ages <= span]:
            behind = sample.start_of(cut := present + 1 - int(age))
            if min(behind - passed, sample.rows.size - behind) >= FEWEST_ROWS:
                stop, passed = int(run.periods.searchsorted(cut)), behind
                run.update(posterior, done, stop)
                first, done = int(numbers[cut - periods.start]) if cut >= periods.start else 0, stop
                self._keep(cut, first, age, fit.grown(posterior), run.exposure)
        run.update(posterior, done, run.periods.size)
        return posterior

    def _keep(
        self, period: int, first: int, life: float, posterior: Posterior, exposure: Exposure
    ) -> None:
        """Leave a checkpoint for some periods, or for twice the reports that those bring."""
        ledger, count = self._ledger, self._ledger.count
        usual = count.resolved / max(count.issued, 1) * ledger.n_open * life / self._history
        expires = ledger.clock.now + int(life * self._settings.period)
        most = self._n_reports + 2 * float(usual)
        kept = Checkpoint(period, first, expires, most, posterior, exposure.timing)
        self._checkpoints.append(kept)

    @property
    def _n_reports(self) -> int:
        return self._ledger.count.resolved + self._ledger.count.revised

    def awaits_anchor(self) -> bool:
        """Whether the version used last is a release with far more scores than its anchor had."""
        latest = self._setting.versions.latest
        is_release = latest and latest.parent != NO_VERSION and latest.n_issued >= ROWS_IN_A_BLOCK
        return bool(latest and is_release and self._has_grown(latest))

    def _has_grown(self, version: Version) -> bool:
        then = self._n_issued.get(version.serial, 0)
        return then < ANCHORED and version.n_issued > GROWTH * then

    def _drop_stale(self, is_exact: bool) -> None:
        has_grown = any(map(self._has_grown, self._setting.versions.by_serial.values()))
        if is_exact or has_grown or self.fit.cells.n_columns < len(self._setting.vocabulary.kinds):
            self._checkpoints = []
        for place, each in enumerate(self._checkpoints):
            if each.expires <= self._ledger.clock.now or each.most_reports < self._n_reports:
                del self._checkpoints[place:]

    def _settle(self, observe: Observe) -> None:
        """Learn each epoch whose successor has closed, as it looked at that moment."""
        archive, length, fit = self._archive, self._settings.periods_per_window, self.settled
        while archive.closed.rows.size:
            stop = (int(archive.closed.rows[0]["period"]) // length + 1) * length
            if stop + length > archive.first_open:
                return
            archive.close(0)
            sample = archive.closed.take(slice(archive.closed.start_of(stop + length)))
            sample = archive.exclusions.applied_to(sample)
            if not sample.start_of(stop):
                archive.drop_before(stop)
                continue
            then = (stop + length) * self._settings.period + self._settings.window
            feed = passes.begin(fit, sample, stop, self.usual, then)
            run = passes.prepare(fit, feed, sample, stop, then, None)
            observe(sample, run.exposure, range(stop - length, stop))
            fit.posterior = fit.grown(fit.posterior)
            run.update(fit.posterior, 0, run.periods.size)
            found = run.design.cells[:, fit.n_curve_groups + 1 :] - fit.first_cell
            fit.cells.count(np.ascontiguousarray(found.clip(0)), run.evidence.weights)
            unsettled = np.unique(sample.rows["version"]).tolist()
            fit.drop_sources([*self._setting.versions.by_serial, *unsettled])
            self.usual |= reported_rates(feed)
            archive.drop_before(stop)
            self._checkpoints = []

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["usual"] = [[*name, rate] for name, rate in self.usual.items()]
        state.settings["n_issued"] = list(map(list, self._n_issued.items()))
        state.settings["time"], state.settings["history"] = self.map.time, self._history
        state.settings["is_held"] = self.map.fit is self.settled
        state.parts["served"] = arrays_of(self.map.posterior)
        kept = {str(i): arrays_of(each) for i, each in enumerate(self._checkpoints)}
        state.parts["checkpoints"] = State("part", parts=kept)
        if self.feed:
            state.parts["feed"] = arrays_of(self.feed)
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.usual = {(column, code): rate for column, code, rate in state.settings["usual"]}
        self._n_issued, self._history = dict(state.settings["n_issued"]), state.settings["history"]
        self.feed = tuple_from(Feed, state.parts["feed"]) if "feed" in state.parts else None
        kept = state.parts["checkpoints"].parts.values()
        self._checkpoints = [tuple_from(Checkpoint, each) for each in kept]
        for each in kept:
            self.fit.checked(each.parts["posterior"])
        served = self.settled if state.settings["is_held"] else self.fit
        posterior = served.grown(served.checked(state.parts["served"]))
        self.map = Map(served, posterior, state.settings["time"])
