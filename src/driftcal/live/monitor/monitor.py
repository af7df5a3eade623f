"""Runs all the checks of a stream. It reads the ledger and the exposure, and never the filter.

A period's sample is tested once most of its reports have arrived and their exposure is known, and
again whenever the model revises that. Each row is scored and added to the history when it closes.
"""

import math
from typing import Any

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.cells import FEWEST_TO_CUT, SAMPLE
from driftcal.live.exposure.feed import Exposure
from driftcal.live.ledger.archive import Archive
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.exclusions import Exclusion
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import SILENT, SKIPPED
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.constraints import Constraints
from driftcal.live.monitor.evidence import evidence_of
from driftcal.live.monitor.feed_findings import FeedFindings
from driftcal.live.monitor.finding import Finding, in_order, renamed, with_place
from driftcal.live.monitor.history import History
from driftcal.live.monitor.periods import Sources, keep_history
from driftcal.live.monitor.score_drift import MOST_ROWS, Block, ScoreDrift, with_anchors
from driftcal.live.monitor.search import SAMPLE_SIZE, Rows, Search
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.status import AlarmStatus
from driftcal.live.stored import Stored
from driftcal.live.times import HOUR, SECOND
from driftcal.metrics import RunningSummary

STEPS_PER_WINDOW = 32
_MANY_ROWS = 1000  # These also make a step.
_MOSTLY_REPORTED, _FULLY_REPORTED = 0.7, 0.97  # The second applies before any window has closed.
_MAX_VARIANCE = 0.1**2  # Of the exposure, for a row to be tested.
_LATE_SLACK = 3.0  # The share of outcomes that come too late is known only once they have come.
_BLOCK_ROWS, _NEWEST_ROWS = 64, 128  # The fewest rows that are checked for score drift.
_CHUNK = 2**18


class Monitor(Stored):
    """Collects evidence each time the stream refreshes.

    Attributes:
        settled: The settled tests cover the forecasts before this time.
        tested: The current tests cover those before this time.
        counted: Those before this time have been tested at least once.
        noted: The number of the first ledger row that `note` has not seen.
        pooled: The number of the first that is in no block of scores.
        next_review: The row number at which the cells are next reviewed.
        lacks_negatives: Set when the feed proves to hold only positives. The caller clears it.
    """

    _arrays = ("settled", "tested", "counted", "noted", "pooled", "next_review")
    _parts = ("raw", "issued", "cells", "feed", "search", "drift", "history", "promises")
    _optional = ("search", "drift", "history", "promises")

    def __init__(
        self, settings: Settings, ledger: Ledger, archive: Archive, subgroups: Subgroups
    ) -> None:
        self._settings, self._ledger, self.subgroups = settings, ledger, subgroups
        self.raw, self.issued, self.cells = RunningSummary(), RunningSummary(), subgroups.cells
        self.feed, self.lacks_negatives = FeedFindings(ledger, subgroups, settings), False
        self.search = Search(subgroups, settings)
        self.drift = ScoreDrift(subgroups, settings.window)
        self.history = History(ledger, subgroups, settings)
        self.promises = Constraints()  # The attribute's name is the key in saved states.
        self.sources = Sources(ledger, archive, subgroups, settings, self.history, self.feed.health)
        self.settled = self.tested = self.counted = UNSET
        self.noted, self.pooled, self.next_review = 0, 0, FEWEST_TO_CUT
        self._step = -(-settings.periods_per_window // STEPS_PER_WINDOW)

    def add_columns(self) -> None:
        """Add cells for the vocabulary's new columns."""
        self.cells.add_columns()
        self.next_review = min(self.next_review, self.noted + FEWEST_TO_CUT)

    def note(self, n_reports: int) -> bool:
        """Note new forecasts and reports. Returns whether the cells were reviewed."""
        ledger, feed = self._ledger, self.feed
        if n_reports:
            feed.outcomes.note(ledger.clock.now)
        if (start := self.noted - ledger.n_moved) < ledger.end:
            feed.first = min(feed.first, int(ledger.rows[start]["time"]))
            feed.forecasts.note(int(ledger.rows[ledger.end - 1]["time"]))
            self.noted = ledger.n_moved + ledger.end
        self._pool_scores()
        if (n_versions := len(self.subgroups.versions.by_serial)) > 1 and len(self.cells.groups):
            self.cells.choose_pairs(n_versions)
        if self.noted < self.next_review or not len(self.cells.groups):
            return False
        remembered = max(ledger.end - ledger.table.start, SAMPLE)
        self.next_review = self.noted + min(self.noted, remembered)
        serials = list(self.subgroups.versions.by_serial)
        self.cells.review(ledger.context[ledger.spread(SAMPLE)], serials)
        return True

    def rewind(self) -> None:
        """Discard the tests of the rows that are not settled."""
        self.search.rewind()
        self.tested = self.settled

    def rename(self, names: dict[str, str]) -> None:
        """Rename context columns in all tests and findings."""
        self.search.wheres = [where and renamed(where, names) for where in self.search.wheres]
        for incident in self.search.ended:
            incident.where = renamed(incident.where, names)
        for found in (self.feed.current, self.feed.ended):
            found[:] = [with_place(f, *[renamed(f.where, names)] * 2) for f in found]
        self.drift.rename(names)

    def erase(self, column: str, name: str | None) -> None:
        """Drop the tests and findings that name a value of a column, or with None any value."""

        def is_named(where: dict[str, str] | None) -> bool:
            return where is not None and column in where and name in (None, where[column])

        self.search.erase(is_named)
        for found in (self.feed.current, self.feed.ended):
            found[:] = [each for each in found if not is_named(each.where)]
        self.drift.moves = [each for each in self.drift.moves if not is_named(each.where)]

    def observe(self, sample: Sample, exposure: Exposure, periods: range, flush: bool) -> None:
        """Take the exposure of the periods up to the present, and test those that are ready."""
        length, now = self._settings.period, self._ledger.clock.now
        self.feed.health.update(sample, exposure, periods, now)
        if is_afresh := periods.start == UNSET:
            self.rewind()
        present, untested = now // length, -(-self.tested // length)
        start, stop = sample.start_of(untested), sample.start_of(present)
        if periods.start > untested or start >= stop:
            return
        own, feed = sample.rows["period"][start:stop], exposure.feed
        enough = _MOSTLY_REPORTED if feed.delays.is_complete else _FULLY_REPORTED
        completeness = feed.completeness[exposure.states[start:stop]]
        is_sure = (
            exposure.variance[:, int(self._settings.is_negative) :].max(axis=1) <= _MAX_VARIANCE
        )
        is_sure = is_sure[exposure.bands[start:stop]]
        if self._settings.is_negative:  # A faulty feed cannot explain an excess of reports.
            excess = exposure.outcomes[start:stop].clip(0) - sample.served[start:stop, 0]
            is_over = np.bincount(own - own[0], sample.rows["weight"][start:stop] * excess) > 0
            is_sure |= is_over[own - own[0]] & (completeness >= _FULLY_REPORTED)
        is_ready = (completeness >= enough) & is_sure
        is_ready &= sample.rows["time"][start:stop] <= exposure.as_of
        is_ready |= own < present - self._settings.periods_per_window
        waiting = np.flatnonzero(np.bincount(own - own[0], 0.5 - is_ready) > 0)
        until = int(own[0] + waiting[0]) if waiting.size else present
        stop = sample.start_of(until)
        if flush or is_afresh or until - own[0] >= self._step or stop - start >= _MANY_ROWS:
            self._test(sample, exposure, start, stop)
            self.tested = until * length

    def settle(self, sample: Sample, exposure: Exposure, periods: range) -> None:
        """Take the final exposure of some periods, and add them to the settled tests."""
        length = self._settings.period
        self.feed.health.update(sample, exposure, periods, self._ledger.clock.now)
        for incident in self.search.incidents(self._sample()):
            keep_history(self.sources, incident.where)
        self.search.rewind()
        start = sample.start_of(-(-self.settled // length))
        self._test(sample, exposure, start, sample.start_of(periods.stop))
        self.search.settle(self._rows_of(sample.thinned(SAMPLE_SIZE)))
        self.tested = self.settled = max(self.settled, periods.stop * length)

    def close(self) -> None:
        """Score the rows that have closed, and add them to the history."""
        ledger, health = self._ledger, self.feed.health
        first, due = ledger.finished, ledger.take_due()
        for start in range(0, due.size, _CHUNK):
            self._score(due[start : start + _CHUNK])
        for start in range(first, ledger.finished, _CHUNK):
            rows = slice(start, min(start + _CHUNK, ledger.finished))
            is_in_outage = health.is_in_outage(ledger.rows["time"][rows], ledger.context[rows])
            self.history.add(rows, is_in_outage)
        self.feed.step(ledger.clock.now)

    def findings(self, now: int, has_new_reports: bool, anchors: dict[int, float]) -> list[Finding]:
        """Open and ended findings. `anchors` are the shifts in log-odds given to new versions."""
        return in_order([finding for finding, _ in self._raised(now, has_new_reports, anchors)])

    def alarms(self, anchors: dict[int, float]) -> list[AlarmStatus]:
        """A summary of the findings about the scores, and one of those about the forecasts."""
        found, alarms = self._raised(self._ledger.clock.now, True, anchors), []
        for about, n_dropped in zip(("scores", "forecasts"), self.search.n_dropped, strict=True):
            own = [each for each in found if each[0].about == about]
            if not own:
                alarms.append(AlarmStatus(False, int(n_dropped)))
                continue
            lead, raised = max(own, key=lambda each: (each[0].until or math.inf, each[0].loss))
            count = len(own) + int(n_dropped)
            alarms.append(AlarmStatus(lead.until is None, count, lead.kind, lead.since, raised))
        return alarms

    def summaries(self) -> dict[str, RunningSummary]:
        """Copies of the two summaries."""
        return {"raw": self.raw + RunningSummary(), "issued": self.issued + RunningSummary()}

    def scores(self) -> dict[str, dict[str, float]]:
        """The summaries' main figures, once there are any."""
        figures = ("n_rows", "log_loss", "brier", "ece", "observed", "expected")
        return {
            name: {figure: getattr(summary, figure) for figure in figures}
            for name, summary in (("raw", self.raw), ("issued", self.issued))
            if summary.n_rows
        }

    def _raised(
        self, now: int, has_new_reports: bool, anchors: dict[int, float]
    ) -> list[tuple[Finding, float]]:
        """Each finding, and the time of the forecast that showed it."""
        moved = self.drift.findings(self._newest_scores())
        moved = with_anchors(moved, anchors, self.subgroups.versions, self._settings, now)
        for exclusion in self.sources.archive.exclusions.in_force:
            moved = [each for each in moved if not _is_within(each, exclusion, now)]
        others = self.feed.findings(now, has_new_reports, self.tested) + self.promises.findings
        found = [(f, f.since) for f in (*moved, *others)]
        # A feed of positives alone, or of nothing, says nothing of the scores.
        if self.feed.outcomes.last != UNSET and not self.feed.positives_only.is_plain:
            incidents = self.search.incidents(self._sample()) + self.search.ended
            current = [each for each in incidents if not each.is_over]
            given = self.feed.first, current, self._settings.watch
            found += [(each.finding(*given), each.raised / SECOND) for each in incidents]
        return found

    def _test(self, sample: Sample, exposure: Exposure, start: int, stop: int) -> None:
        """Test some rows. Late outcomes bias the counts, so they widen the tolerance."""
        feed, lateness, length = exposure.feed, self.feed.lateness, self._settings.period
        slack = -_LATE_SLACK * math.log1p(-min(lateness.worst[1], 0.99)) * lateness.too_late
        # Rows that came before any report may have come before the feed was connected.
        used = start + np.flatnonzero(exposure.weights[start:stop] * feed.delays.n_reports)
        steps = sample.rows["period"][used] // self._step
        firsts = steps.searchsorted(steps[:: max(_CHUNK // self.subgroups.columns, 1)])
        for own in np.split(used, np.unique(firsts)[1:]) if used.size else ():
            some = sample.take(own)
            rows, facts, weights = self._rows_of(some), some.rows, exposure.weights[own]
            due = feed.due[exposure.states[own]][:, feed.delays.channels.slot_of]
            known = exposure.outcomes[own], weights, due, self._settings.is_negative
            evidence = evidence_of(
                facts["period"] // self._step,
                facts["time"],
                facts["sampling"],
                rows.forecasts,
                *known,
            )
            self.search.test(rows, evidence, weights * (facts["time"] >= self.counted), slack)
            self.counted = max(self.counted, (int(facts["period"][-1]) + 1) * length)

    def _rows_of(self, sample: Sample) -> Rows:
        forecasts = np.array([self.subgroups.raw_of(sample.scores), sample.served])
        serials = sample.rows["version"].astype(np.int64)
        return Rows(serials, sample.rows["is_shadow"] > 0, sample.context, forecasts)

    def _sample(self) -> Rows:
        """Recent rows, if there is any incident to compare them with."""
        ledger = self._ledger
        rows = ledger.spread(SAMPLE_SIZE) if self.search.has_runs else np.empty(0, np.int64)
        forecasts = np.array([self.subgroups.raw_of(ledger.scores[rows]), ledger.served[rows]])
        serials = ledger.rows["version"][rows].astype(np.int64)
        return Rows(serials, ledger.rows["earlier"][rows] > 0, ledger.context[rows], forecasts)

    def _pool_scores(self) -> None:
        """Make a block of the rows since the last, once their hour or their step is over."""
        ledger, length = self._ledger, min(HOUR, self._step * self._settings.period)
        start = max(self.pooled - ledger.n_moved, ledger.table.start)
        is_enough = ledger.end - start >= _BLOCK_ROWS
        if is_enough and ledger.rows[start]["time"] // length < ledger.clock.now // length:
            self.drift.add(self._block_from(start))
            self.pooled = self.noted

    def _newest_scores(self) -> Block | None:
        """The latest batch, or the latest rows if it is small, that are not yet in a block."""
        ledger = self._ledger
        start = max(self.pooled - ledger.n_moved, ledger.table.start)
        if start >= ledger.end:
            return None
        times = ledger.rows["time"][start : ledger.end]
        return self._block_from(start + int((times >= times[-_NEWEST_ROWS:].min()).argmax()))

    def _block_from(self, start: int) -> Block:
        ledger = self._ledger
        rows = ledger.spread(MOST_ROWS, start, ledger.end)
        facts, raw = ledger.rows.take(rows), self.subgroups.raw_of(ledger.scores[rows])
        return Block(facts["time"], facts["version"], raw, ledger.context[rows])

    def _score(self, rows: Ints) -> None:
        ledger, is_negative = self._ledger, self._settings.is_negative
        facts, raw = ledger.rows.take(rows), self.subgroups.raw_of(ledger.scores[rows])
        is_skipped, is_reported = facts["flags"] & SKIPPED > 0, facts["outcome"] != SILENT
        is_seen = ~is_skipped & (facts["propensity"] > 0)
        if raw.shape[1] == 1 and not is_negative:
            reported, n_silent = is_seen & is_reported, int((is_seen & ~is_reported).sum())
            run = raw[reported], facts["outcome"][reported], n_silent
            self.lacks_negatives |= self.feed.positives_only.has_begun(*run)
        if self.feed.health.gaps.size:
            is_skipped |= self.feed.health.is_in_outage(facts["time"], ledger.context[rows])
        ledger.count.skipped += int(is_skipped.sum())
        counts = is_seen & ~is_skipped & (is_reported | is_negative)
        serials = facts["version"][counts]
        lowest = int(serials.min()) if serials.size else 0
        for place, n in enumerate(np.bincount(serials - lowest).tolist()):
            if version := self.subgroups.versions.by_serial.get(lowest + place):
                version.n_learned += n
        if (own := np.flatnonzero(counts & (facts["earlier"] == 0))).size:  # No shadows.
            self._add_to_summaries(rows[own], raw[own])

    def _add_to_summaries(self, rows: Ints, raw: Floats) -> None:
        facts, served = self._ledger.rows.take(rows), self._ledger.served.take(rows, axis=0)
        outcomes = facts["outcome"].clip(0)
        repeats: Any = facts["repeats"]
        sampling: Any = facts["sampling_weight"].astype(float) / facts["propensity"]
        if (sampling == 1).all() and (repeats == 1).all():
            repeats = sampling = None
        self.raw.add(outcomes, raw, repeats, sampling_weight=sampling)
        self.issued.add(outcomes, served, repeats, sampling_weight=sampling)


def _is_within(finding: Finding, exclusion: Exclusion, now: int) -> bool:
    """Whether an exclusion covers the middle of a finding, whose end is known only roughly."""
    (since, until), end = exclusion.span, finding.until or now / SECOND
    is_during = since <= (finding.since + end) / 2 < until
    return is_during and exclusion.where.items() <= finding.where.items()
