"""The four parts of a live calibrator, and the order in which data moves through them.

    issue, resolve, decide -> ledger -> evidence -> model -> forecasts
                                            '-----> monitor

A call writes only to the ledger. The rest catches up in `refresh`: once a period or an hour, and
whenever enough outcomes have come to be worth hearing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from driftcal.core.calibrator import Calibrator
from driftcal.core.context import SEGMENT, Values
from driftcal.core.maps import SoftmaxMap
from driftcal.core.state import State
from driftcal.core.types import Floats
from driftcal.live.classes import with_odds_scaled
from driftcal.live.evidence.cells import Cells
from driftcal.live.evidence.cohorts import Cohorts
from driftcal.live.evidence.instalments import Instalment, Instalments
from driftcal.live.evidence.lessons import lesson_of, worth_of_all
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger, News
from driftcal.live.ledger.vocabulary import Vocabulary
from driftcal.live.model.model import Model
from driftcal.live.monitor.monitor import Monitor
from driftcal.live.monitor.sources import Sources
from driftcal.live.monitor.survey import Survey
from driftcal.live.settings import Settings
from driftcal.live.status import LiveStatus
from driftcal.live.stored import Stored
from driftcal.live.times import SECOND, in_seconds

# Rows are settled in lessons of about a 16th of a window's worth, within these sizes.
_LESSONS_PER_WINDOW = 16
_SMALLEST_LESSON, _LARGEST_LESSON = 32, 16_384
_LONGEST_WAIT = 1 / 16  # In windows.
_AFFORDABLE = 3600 * SECOND  # Work that is this far apart costs nothing, however long the window.
_MOST_AT_ONCE = 2**18
_MOST_UNCOUNTED = 2**14
_NEWS_WORTH_HEARING = 1 / 128  # New reports, as a share of those in open windows.


class Stream(Stored):
    """Moves the clock, and does what falls due.

    Attributes:
        n_reports: Outcomes since the last refresh.
        enough_reports: How many call for another.
    """

    _arrays = ("refreshed", "taught", "n_reports", "enough_reports")
    _parts = ("vocabulary", "ledger", "cohorts", "cells", "model", "monitor", "survey")

    def __init__(self, start: Calibrator, settings: Settings, columns: int) -> None:
        self.start, self.settings, self.columns = start, settings, columns
        self.vocabulary = Vocabulary(min(settings.max_segments, 2**26))
        self.ledger = ledger = Ledger(settings.window, columns, settings.max_pending)
        self.cohorts = Cohorts(ledger, settings.window, max(columns, 2))
        self.cells = Cells(ledger, self.vocabulary, max(columns, 1))
        self.instalments: Instalments | None = None
        self.model = Model(start, settings, ledger, self.cohorts, self.cells)
        self.monitor = Monitor(settings, ledger)
        sources = Sources(
            ledger, self.vocabulary, self.cohorts, self.cells, self.model, self.raw_of
        )
        self.survey = Survey(sources, self.monitor, settings)
        self.refreshed = self.taught = UNSET
        self.longest_window = np.array([settings.window])
        self.n_reports, self.enough_reports = 0, 1
        self._wait = min(settings.period, _AFFORDABLE)
        self._silent_wait = 2 * settings.period  # No hurry: reports may be in the next call.

    def encode(self, context: Mapping[str, Values], rows: int) -> Floats:
        """Context as the ledger holds it. New columns and values are taken on."""
        self.vocabulary.add_columns(context)
        if len(self.vocabulary.kinds) > self.ledger.context.shape[1]:
            self._add_columns()
        return self.vocabulary.encode(context, rows, admit=True)

    def advance(self, time: int, n_reports: int = 0, flush: bool = False) -> None:
        """Move the clock, and do what falls due. With `flush`, leave nothing unlearned."""
        clock = self.ledger.clock
        if self.n_reports and not n_reports:
            self.hear_before(time)
        if time > clock.now:
            clock.move_to(time)
            self.ledger.close()
        self.n_reports += n_reports
        wait = self._wait if self.n_reports else self._silent_wait
        is_time = clock.now - self.refreshed >= wait
        is_news = self.n_reports >= self.enough_reports
        if is_time or is_news or flush or self.ledger.n_uncounted > _MOST_UNCOUNTED:
            self.refresh(flush)

    def hear_before(self, time: int) -> None:
        """Before a long step, take in the reports that wait. After it, they would seem to lag."""
        if self.n_reports and time - self.ledger.clock.now >= self.settings.period:
            self.refresh()

    def skip(self, time: int) -> None:
        """Move the clock, and learn nothing from the windows that this closes."""
        clock = self.ledger.clock
        if clock.now != UNSET:
            self.refresh(flush=True)
        if time > clock.now:
            clock.move_to(time)
            self.ledger.close(skip=True)
        self.refresh(flush=True)

    def refresh(self, flush: bool = False) -> None:
        """Bring the evidence, the model and the monitor up to the ledger.

        New rows are counted first, while the model is still the one that forecast them. The levels
        come last, since they cover only what the curves have not just learned.
        """
        now, model, window = self.ledger.clock.now, self.model, self.settings.window
        model.feed.commit(now)
        news = self._count()
        if self.instalments and UNSET < self.refreshed < now:
            model.context.let_pass((now - self.refreshed) / window)
        readings = model.readings()
        has_read = model.feed.update(now, readings.expected, flush)
        self._pay(news, has_read)
        self.ledger.mark_counted(news)
        is_ripe, n_ripe = model.ripe(readings)
        is_due = self._is_lesson_due(now, self.ledger.n_due + n_ripe, flush)
        if is_due:
            self._settle(is_ripe, n_ripe)
            self.taught = now
        if self.instalments:
            model.context.centre(model.on_curves)
        if has_read or is_due or self.n_reports or flush:
            model.revise_levels(now)
        self.enough_reports = max(int(self.cohorts.n_heard * _NEWS_WORTH_HEARING), 1)
        self.survey.refresh(now, self.n_reports, flush)
        self.refreshed, self.n_reports = now, 0

    def unlearn(self) -> bool:
        """Take back what was learned early, if nothing else has been. Returns whether it could."""
        if self.ledger.has_closed_any or self.monitor.lateness.has_closed_any:
            return False
        self.ledger.unsettle()
        self.cohorts.records["unsettled"] = self.cohorts.records["rows"]
        self.model.forget_curves()
        self.monitor.forget_events()
        self.n_reports += self.enough_reports
        return True

    def recount(self) -> None:
        """Start the evidence and the levels from a ledger that was filled from elsewhere."""
        now, model = self.ledger.clock.now, self.model
        model.note(self.ledger.news().rows)
        self.ledger.mark_counted(self._count())
        model.feed.update(now, model.readings().expected, is_final=False)
        model.revise_levels(now)
        self.refreshed = self.taught = now

    def restarted(self, settings: Settings) -> "Stream":
        """A new stream that takes over what this one has learned."""
        stream = Stream(self.start, settings, self.columns)
        stream.vocabulary.restore(self.vocabulary.to_state())
        stream._add_columns(self.model.context.stack.weights.size)
        stream.cells.restore(self.cells.to_state())
        stream.survey.forget_cells()
        kept = (
            "versions",
            "context",
            *(("delays", "hindsight") if settings == self.settings else ()),
        )
        for part in kept:
            getattr(stream.model, part).restore(getattr(self.model, part).to_state())
        for version in stream.model.versions.by_name.values():
            version.born = version.last_used = NEVER
            version.level[:] = version.shifts[:] = version.carried[:] = 0.0
        stream.monitor.lateness.has_closed_any = self.ledger.clock.now != UNSET
        return stream

    def status(self) -> LiveStatus:
        """The counts, scores and alarms."""
        ledger, monitor, versions = self.ledger, self.monitor, self.model.versions
        counts = dict(zip(ledger.counts.dtype.names or (), ledger.counts[0].tolist(), strict=True))
        clock, behind = ledger.clock.time, self.model.feed.behind()
        return LiveStatus(
            **counts,
            pending=counts["issued"]
            - counts["resolved"]
            - counts["unreported"]
            - counts["blocked"],
            remembered=ledger.n_open,
            too_late=monitor.lateness.too_late,
            clock=in_seconds(clock),
            horizon=None if clock is None else in_seconds(clock - self.settings.window),
            segments=len(self.vocabulary.categories.get(SEGMENT, ())),
            models={name: version.n_learned for name, version in versions.by_name.items()},
            scores=monitor.scores(),
            alarm=monitor.alarm.status(),
            raw_alarm=monitor.raw_alarm.status(),
            behind=behind[0] / SECOND if behind else 0.0,
            retired=versions.n_retired,
            full_columns=self.vocabulary.full_columns(),
        )

    def raw_of(self, rows: Any) -> Floats:
        """Some ledger rows' scores as probabilities, after `keep_rate`."""
        scores, inputs = self.ledger.scores[rows], self.start.inputs
        if inputs == "binary":
            return with_odds_scaled(scores, self.settings.keep_rate)
        return SoftmaxMap.of_temperature(inputs, 1.0).calibrate(scores).reshape(scores.shape)

    def _add_columns(self, n_features: int = 0) -> None:
        if not self.vocabulary.kinds:
            return
        self.instalments = self.instalments or Instalments(self.ledger, self.cohorts)
        self.cells.add_columns()
        self.model.context.add_groups()
        self.model.context.widen(n_features)
        self.ledger.widen(len(self.vocabulary.kinds))

    def _count(self) -> News:
        """Add what is new in the ledger to the cohorts."""
        news, model = self.ledger.news(), self.model
        n_new = news.rows.stop - news.rows.start
        if n_new:
            if self.instalments:
                self.instalments.enrol(news.rows, self.cells.n_rows)
            self.cohorts.place(news.rows)
        if n_new or news.changes.size:
            self.cohorts.count(news, self.raw_of, model.expected)
        if n_new:
            model.note_cohorts()
            self.survey.note(news.rows)
            model.anchor_releases()
            if self.instalments:
                self.cells.review(n_new, list(model.versions.by_serial))
                if len(model.versions.by_serial) > 1:
                    model.context.follow_versions()
        return news

    def _pay(self, news: News, has_read: bool) -> None:
        """Teach the effects of context from early reports."""
        feed, context = self.model.feed, self.model.context
        if not self.instalments:
            return
        if self.settings.unreported == "ignore":
            if self.n_reports:
                paid = self.instalments.on_arrival(news, context.life)
                run_in = self.ledger.clock.now - self.instalments.run_in * self.settings.window
                young = [v.serial for v in self.model.versions.by_name.values() if v.born > run_in]
                context.judge(paid, worth := worth_of_all(self.cohorts), is_settled=False)
                context.learn(paid, worth, is_lasting=True, is_recent=True, young=young)
        elif has_read:
            paid = self.instalments.at_the_pace_of_positives(feed.due[:, 1], feed.trusted[:, 1])
            context.learn(paid, worth_of_all(self.cohorts), is_lasting=False, is_recent=True)
            self.survey.pay(paid)

    def _is_lesson_due(self, now: int, backlog: int, flush: bool) -> bool:
        """Even when it is affordable, a tiny lesson of stragglers alone would pass for a run."""
        n_open, waited = self.ledger.n_open, now - self.taught
        share = _LESSONS_PER_WINDOW * (4 if waited >= _AFFORDABLE else 1)
        size = min(max(n_open // share, _SMALLEST_LESSON), _LARGEST_LESSON, n_open)
        return flush or waited >= _LONGEST_WAIT * self.settings.window or backlog >= max(size, 1)

    def _settle(self, is_ripe: Any, n_ripe: int) -> None:
        """Learn and score the rows that are ready, and let go of the cohorts that are finished."""
        ledger, cohorts, model = self.ledger, self.cohorts, self.model
        is_negative, worth = self.settings.unreported == "negative", worth_of_all(cohorts)
        settled = cohorts.settle(is_ripe, n_ripe)
        for start in range(0, settled.size, _MOST_AT_ONCE):
            rows = settled[start : start + _MOST_AT_ONCE]
            is_unheard = model.feed.is_unheard[cohorts.slot_of[rows]]
            lesson = lesson_of(ledger, rows, is_unheard, is_negative)
            ledger.count.skipped += lesson.skipped.size
            model.feed.is_unheard[cohorts.slot_of[lesson.skipped]] = True
            raw = self.raw_of(lesson.rows)
            self.monitor.add(lesson, raw)
            self.survey.settle(lesson, raw)
            if lesson.rows.size:
                model.teach_curves(lesson, worth)
            if self.instalments:
                whole = Instalment(lesson.rows, lesson.outcomes, np.ones(lesson.rows.size))
                owed = whole if is_negative else self.instalments.in_full(lesson.rows)
                model.context.judge(whole, worth, is_settled=True)
                model.context.learn(owed, worth, is_lasting=True, is_recent=not is_negative)
        finished = cohorts.finished(ledger.clock.now)
        if finished.size:
            model.learn_from_closed(finished)
            self.survey.release(finished)
            cohorts.release(finished)
        first = ledger.settled
        ledger.forget()
        self.survey.retire(first, ledger.settled)

    def to_state(self) -> State:
        state = super().to_state()
        if self.instalments:
            state.parts["instalments"] = self.instalments.to_state()
        return state

    def restore(self, state: State) -> None:
        self.vocabulary.restore(state.parts["vocabulary"])
        stack = state.parts["model"].parts["context"].parts["stack"]
        self._add_columns(len(stack.array("curvature", float, (None, None))))
        super().restore(state)
        if self.instalments:
            self.instalments.restore(state.parts["instalments"])
