"""The bookkeeping of a live calibrator, on checked input: what happens when the clock moves."""

from dataclasses import asdict, dataclass

import numpy as np

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.book import Book, Entries
from driftcal.live.clock import MAX_SECONDS, SECOND, Times, in_seconds
from driftcal.live.cohorts import cohort_span
from driftcal.live.feed import Lateness, PositivesOnly
from driftcal.live.learner import ALL, Group, Learner
from driftcal.live.monitor import Monitor
from driftcal.live.part import Part, require
from driftcal.live.rows import SILENT
from driftcal.live.settings import Settings
from driftcal.live.status import UNKNOWN, LiveStatus, Resolution
from driftcal.live.versions import SAMPLE, Version

# Events are learned in groups: about a 32nd of a window's worth, within these sizes.
_GROUPS_PER_WINDOW = 32
_SMALLEST_GROUP, _LARGEST_GROUP = 32, 16_384
_LONGEST_WAIT = 0.25  # In windows.
_MOST_AT_ONCE = 2**18


@dataclass
class Counts:
    """See `LiveStatus`."""

    issued: int = 0
    resolved: int = 0
    unreported: int = 0
    skipped: int = 0
    untracked: int = 0
    reissued: int = 0
    duplicates: int = 0
    unknown: int = 0
    expired: int = 0
    contradicting: int = 0


class Stream(Part):
    """Moves each forecast from the book to the learner and the monitor once it is final.

    Attributes:
        lacks_negatives: Set when the feed turns out to hold only positives, for the owner to clear.
    """

    _parts = ("book", "learner", "monitor", "_lateness", "_positives_only")

    def __init__(self, start: Calibrator, settings: Settings, columns: int) -> None:
        self.settings, self.columns = settings, columns
        self._span = cohort_span(settings.window)
        self.clock: int | None = None
        self.counts = Counts()
        self.book = Book(settings.window, columns, settings.max_pending)
        self.learner = Learner(start, settings, max(columns, 2))
        self.monitor = Monitor(settings, start.inputs)
        self._lateness = Lateness(max(columns, 2))
        self._positives_only, self.lacks_negatives = PositivesOnly(), False

    @property
    def horizon(self) -> int | None:
        """Forecasts issued before this have closed."""
        return None if self.clock is None else self.clock - self.settings.window

    def forecast(
        self, scores: Floats, segments: Ints, groups: list[Group], versions: list[Version]
    ) -> tuple[Floats, Floats]:
        """Forecasts before and after the provisional correction."""
        if len(groups) == 1:
            settled = self.learner.segments.correct(versions[0].calibrate(scores), segments)
            return settled, versions[0].correct(settled)
        settled, forecasts = np.empty(scores.shape), np.empty(scores.shape)
        for (name, rows), version in zip(groups, versions, strict=True):
            own = segments[rows] if segments.size > 1 else segments
            settled[rows], forecasts[rows] = self.forecast(
                scores[rows], own, [(name, ALL)], [version]
            )
        return settled, forecasts

    def issue(
        self, keys: Ints, times: Times, scores: Floats, segments: Ints, groups: list[Group]
    ) -> tuple[Floats, int]:
        """Forecast as of the earliest time, and record. Also returns how many found no room."""
        self.advance(times.earliest)
        if times.earliest == times.latest:
            return self._record(keys, times.each, scores, segments, groups)
        order, forecasts = times.each.argsort(kind="stable"), np.empty(scores.shape)
        segments = segments[order] if segments.size > 1 else segments
        groups = [(name, rows if rows is ALL else rows[order]) for name, rows in groups]
        forecasts[order], untracked = self._record(
            keys[order], times.each[order], scores[order], segments, groups
        )
        self.advance(times.latest)
        return forecasts, untracked

    def _record(
        self, keys: Ints, times: Ints, scores: Floats, segments: Ints, groups: list[Group]
    ) -> tuple[Floats, int]:
        versions = self.learner.use(groups)
        settled, forecasts = self.forecast(scores, segments, groups, versions)
        serials, as_of = np.empty((2, len(keys) if len(groups) > 1 else 1), np.int64)
        for (_, rows), version in zip(groups, versions, strict=True):
            serials[rows], as_of[rows] = version.serial, version.calibrator.n_seen
        entered, n_entered, repeats = self.book.add(
            keys, times, scores, forecasts, segments, serials, as_of
        )
        for (_, rows), version in zip(groups, versions, strict=True):
            version.cohorts.add(
                times, settled, entered if rows is ALL else entered & rows, version.shifts
            )
        untracked = len(keys) - n_entered - repeats
        self.counts.issued += n_entered
        self.counts.reissued += repeats
        self.counts.untracked += untracked
        return forecasts, untracked

    def resolve(self, keys: Ints, outcomes: Floats, times: Times) -> tuple[Resolution, bool]:
        """Enter outcomes, then move the clock. Also returns whether they have become too late."""
        verdicts, counts, positions = self.book.resolve(keys, outcomes, times.each)
        resolution = Resolution(counts[0], counts[1], counts[2], counts[3], counts[4], verdicts)
        self.counts.resolved += resolution.accepted
        self.counts.duplicates += resolution.duplicate
        self.counts.unknown += resolution.unknown
        self.counts.expired += resolution.expired
        self.counts.contradicting += resolution.contradicting
        if resolution.unknown < len(keys):  # An unknown id may be a stray, with any time at all.
            latest = (
                int(times.each[verdicts != UNKNOWN].max()) if resolution.unknown else times.latest
            )
            self.advance(latest, self.learner.hear(self.book.rows, positions, latest))
        # Until a window has closed, an unknown id cannot be a late one.
        too_late = self.book.has_closed_any and self._lateness.has_begun(outcomes, verdicts)
        return resolution, too_late

    def advance(self, time: int, stale: list[Version] | None = None, flush: bool = False) -> None:
        """Move the clock, and do what falls due. With `flush`, leave nothing unlearned."""
        now, ticked = time, False
        if self.clock is not None and time <= self.clock:
            now = self.clock
        else:
            ticked = self.clock is None or now // self._span != self.clock // self._span
            self.clock = now
            self.counts.unreported += self.book.close(now - self.settings.window)
        self.book.find_ready(self._span)
        if ticked:
            self.learner.end_cohorts(now - self.settings.window, learn=True)
        learning = self.book.backlog and (
            flush or self._is_group_full() or (ticked and self._is_overdue(now))
        )
        if learning:
            self._learn_backlog()
        if ticked or learning:
            stale = list(self.learner.versions.values())
        if stale:
            self.learner.revise(now, stale)

    def skip(self, time: int) -> None:
        """Move the clock, and learn nothing from the windows that this closes."""
        self._learn_backlog()
        if self.clock is None or time > self.clock:
            self.counts.unreported += self.book.close(time - self.settings.window)
            self.counts.skipped += len(self.book.take_backlog(self.book.backlog).rows)
            self.learner.end_cohorts(time - self.settings.window, learn=False)
            self.clock = time
        self.learner.revise(self.clock, list(self.learner.versions.values()))

    def restarted(self, start: Calibrator, settings: Settings) -> "Stream":
        """A new stream that takes over what this one has learned."""
        self._learn_backlog()
        stream = Stream(start, settings, self.columns)
        stream.learner = self.learner
        stream.learner.restart(settings)
        return stream

    def _is_group_full(self) -> bool:
        n_open = self.book.n_open
        group = min(max(n_open // _GROUPS_PER_WINDOW, _SMALLEST_GROUP), _LARGEST_GROUP, n_open)
        return self.book.backlog >= group

    def _is_overdue(self, now: int) -> bool:
        longest = int((1 + _LONGEST_WAIT) * self.settings.window)
        return self.book.backlog_starts_before(now - longest)

    def _learn_backlog(self) -> None:
        book = self.book
        per_window = max(book.n_open, book.backlog)
        while book.backlog:
            ready = book.take_backlog(_MOST_AT_ONCE)
            n_ready = len(ready.rows)
            ready, outcomes = self._with_outcomes(ready)
            dropped, still_open = n_ready - outcomes.size, book.sample_open(SAMPLE)
            self.learner.learn(ready, outcomes, dropped, still_open, n_ready / per_window)
            if self.columns == 1 and self.settings.unreported == "ignore":
                self.lacks_negatives |= self._positives_only.has_begun(
                    ready.scores, outcomes, dropped
                )
            times = np.ascontiguousarray(ready.rows["time"])
            self.monitor.add(ready.scores, ready.forecasts, outcomes, times)

    def _with_outcomes(self, ready: Entries) -> tuple[Entries, Floats]:
        """The events that count, and their outcomes."""
        outcomes = ready.rows["outcome"].copy()
        silent = outcomes == SILENT
        if self.settings.unreported == "negative":
            return ready, np.maximum(outcomes, 0.0)
        if not silent.any():
            return ready, outcomes
        reported = np.flatnonzero(~silent)
        return Entries._make(array.take(reported, axis=0) for array in ready), outcomes[reported]

    def status(self) -> LiveStatus:
        """The counts, scores and alarms."""
        counts = self.counts
        return LiveStatus(
            **vars(counts),
            pending=counts.issued - counts.resolved - counts.unreported,
            remembered=self.book.n_open,
            too_late=self._lateness.too_late,
            clock=in_seconds(self.clock),
            horizon=in_seconds(self.horizon),
            segments=len(self.learner.segments),
            models={name: v.calibrator.n_seen for name, v in self.learner.versions.items()},
            scores=self.monitor.scores(),
            alarm=self.monitor.alarm.status(),
            raw_alarm=self.monitor.raw_alarm.status(),
        )

    def to_state(self) -> State:
        state = super().to_state()
        state.settings.update(clock=self.clock, counts=asdict(self.counts))
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        clock, counts = state.settings["clock"], dict(state.settings["counts"])
        limit = int(MAX_SECONDS * SECOND)
        self.clock = None if clock is None else checks.check_count(clock, "clock", -limit, limit)
        self.counts = Counts(**{name: checks.check_count(n, name, 0) for name, n in counts.items()})
        segments = state.parts["book"].arrays["rows"]["segment"]
        known = (segments >= 0) & (segments <= len(self.learner.segments))
        require(known.all(), "a segment is astray")
