"""The engine behind findings and history. It reads the ledger and the exposure, never the filter.

Each period's sample is tested once, when most of its reports are in and their exposure is sure.
Every row is scored, and joins the history, once it has closed.
"""

from dataclasses import replace

import numpy as np

from driftcal.core.state import State
from driftcal.core.types import Ints
from driftcal.live.cells import FEWEST_TO_CUT, SAMPLE
from driftcal.live.exposure.feed import Exposure
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.rows import SILENT, SKIPPED
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.feed import FeedHealth
from driftcal.live.monitor.finding import Finding
from driftcal.live.monitor.history import History
from driftcal.live.monitor.incidents import Incidents
from driftcal.live.monitor.monitor import Monitor
from driftcal.live.monitor.places import Places
from driftcal.live.monitor.pulse import Pulse
from driftcal.live.monitor.search import Search
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored

STEPS_PER_WINDOW = 32
_MANY_ROWS = 1000  # These also make a step.
_MOST_IN, _ALL_IN = 0.7, 0.97  # The share of reports due; the second before any window has closed.
_SURE = 0.1**2  # The most variance of the exposure.
_REVIEW_EVERY = 16  # Steps, if no run has changed.
_AT_ONCE = 2**18


class Survey(Stored):
    """Gathers evidence as the stream refreshes, and tests it in steps.

    Attributes:
        untested: Forecasts from this time on have not been tested.
        noted: The number of the first ledger row that has not been noted.
        next_review: That number at which the cells are next reviewed.
    """

    _arrays = ("untested", "noted", "next_review")
    _parts = ("cells", "health", "places", "search", "incidents", "pulse", "history")

    def __init__(self, sources: Sources, monitor: Monitor) -> None:
        self.sources, self._monitor, settings = sources, monitor, sources.settings
        self.cells, self.health, self.places = sources.cells, FeedHealth(sources), Places(sources)
        self.search = Search(sources, self.places, settings)
        self.incidents = Incidents(sources, self.places, self.search, settings.window)
        self.pulse = Pulse(sources, monitor, self.health)
        self.history = History(sources, self.places, settings.window)
        self.untested, self.noted, self.next_review = UNSET, 0, FEWEST_TO_CUT
        self._step = -(-settings.periods_per_window // STEPS_PER_WINDOW)

    def restore(self, state: State) -> None:
        """A part that an earlier version did not have starts empty."""
        fresh = {
            name: getattr(self, name).to_state() for name in self._parts if name not in state.parts
        }
        super().restore(replace(state, parts=fresh | state.parts))

    def add_columns(self) -> None:
        """The vocabulary has new columns."""
        self.cells.add_columns()
        self.next_review = min(self.next_review, self.noted + FEWEST_TO_CUT)

    def note(self, n_reports: int) -> bool:
        """Note new forecasts and reports. Returns whether the cells were reviewed."""
        ledger, versions = self.sources.ledger, self.sources.versions
        if n_reports:
            self.pulse.outcomes.note(ledger.clock.now)
        if (start := self.noted - ledger.n_moved) >= ledger.end:
            return False
        self.search.first = min(self.search.first, float(ledger.rows[start]["time"]))
        self.pulse.forecasts.note(int(ledger.rows[ledger.end - 1]["time"]))
        self.noted, n_versions = ledger.n_moved + ledger.end, self.places.versions.end
        self.places.follow_versions()
        if self.places.versions.end != n_versions:
            self.cells.choose_pairs(len(versions.by_serial))
        if self.noted < self.next_review or not len(self.cells.groups):
            return False
        remembered = max(ledger.end - ledger.table.start, SAMPLE)
        self.next_review = self.noted + min(self.noted, remembered)
        self.cells.review(ledger.context[ledger.spread(SAMPLE)], list(versions.by_serial))
        return True

    def observe(self, sample: Sample, exposure: Exposure, periods: range, flush: bool) -> None:
        """Take a judgement of some periods, and test those that are ready."""
        self.health.update(exposure, periods)
        length = self.sources.settings.period
        present, untested = self.sources.ledger.clock.now // length, -(-self.untested // length)
        start, stop = sample.start_of(untested), sample.start_of(min(periods.stop, present))
        if periods.start > untested or start >= stop:
            return
        own, feed = sample.rows["period"][start:stop], exposure.feed
        enough = _MOST_IN if feed.delays.is_complete else _ALL_IN
        is_ready = feed.completeness[exposure.states[start:stop]] >= enough
        is_sure = exposure.variance[:, int(self.sources.is_negative) :].max(axis=1) <= _SURE
        is_ready &= is_sure[exposure.bands[start:stop]]
        is_ready &= sample.rows["time"][start:stop] <= exposure.as_of
        is_ready |= own < present - self.sources.settings.periods_per_window
        waiting = np.flatnonzero(np.bincount(own - own[0], 0.5 - is_ready) > 0)
        until = int(own[0] + waiting[0]) if waiting.size else min(periods.stop, present)
        stop = sample.start_of(until)
        if not (flush or until - own[0] >= self._step or stop - start >= _MANY_ROWS):
            return
        self.untested = until * length
        rows = start + np.flatnonzero(exposure.weights[start:stop])
        steps = (sample.rows["period"][rows] - own[0]) // self._step
        for some in np.split(rows, 1 + np.flatnonzero(np.diff(steps))) if rows.size else ():
            due = feed.due[exposure.states[some]][:, feed.delays.channels.slot_of]
            self.places.add(sample.take(some), exposure.outcomes[some], exposure.weights[some], due)
            has_changed = self.search.step()
            if has_changed or (self.incidents.current and self.search.n_steps % _REVIEW_EVERY == 0):
                self.incidents.review()

    def close(self) -> None:
        """Score the rows that have closed, and add them to the history."""
        ledger, settings = self.sources.ledger, self.sources.settings
        first, due = ledger.finished, ledger.take_due()
        for start in range(0, due.size, _AT_ONCE):
            self._score(due[start : start + _AT_ONCE])
        for start in range(first, ledger.finished, _AT_ONCE):
            rows = slice(start, min(start + _AT_ONCE, ledger.finished))
            is_unheard = self.health.is_unheard(ledger.rows["time"][rows], ledger.context[rows])
            self.history.add(rows, is_unheard)
        present = ledger.clock.now // settings.period
        self.health.forget_before(present - 3 * settings.periods_per_window)
        self.pulse.step(ledger.clock.now, self.search.first)

    def _score(self, rows: Ints) -> None:
        sources, ledger = self.sources, self.sources.ledger
        facts, raw = ledger.rows.take(rows), sources.raw_of(rows)
        is_seen = (facts["flags"] & SKIPPED == 0) & (facts["propensity"] > 0)
        self._monitor.watch_outcomes(rows[is_seen], raw[is_seen])
        is_skipped = facts["flags"] & SKIPPED > 0
        if self.health.gaps.size:
            is_skipped |= self.health.is_unheard(facts["time"], ledger.context[rows])
        ledger.count.skipped += int(is_skipped.sum())
        counts = is_seen & ~is_skipped & ((facts["outcome"] != SILENT) | sources.is_negative)
        serials = facts["version"][counts]
        lowest = int(serials.min()) if serials.size else 0
        for place, n in enumerate(np.bincount(serials - lowest).tolist()):
            if version := sources.versions.by_serial.get(lowest + place):
                version.n_learned += n
        counts &= facts["earlier"] == 0  # Shadows stay out of the scores and the alarms.
        if counts.any():
            self._monitor.add(rows[counts], raw[counts])

    def findings(self, now: int, has_news: bool, ended: bool) -> list[Finding]:
        """Worst first. A feed of positives alone, or of nothing, says nothing of the scores."""
        found = self.pulse.findings(now, self.search.first, has_news, ended)
        if self.pulse.outcomes.last != UNSET and not self._monitor.positives_only.is_plain:
            found += self.incidents.findings(ended, self._monitor.lateness.too_late)
        return sorted(found, key=lambda each: (-each.loss, each.until is not None, -each.since))
