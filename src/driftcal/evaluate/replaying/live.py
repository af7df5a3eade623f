"""Playing a log to a `LiveCalibrator`, with outcomes that wait for their time to come."""

import copy
import math
import warnings
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.evaluate.goals import Issued
from driftcal.evaluate.replaying.log import Events, Survey
from driftcal.evaluate.replaying.plan import DAY, Plan
from driftcal.evaluate.replaying.reports import DueReports, ReportQueue, Reports
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.times import SECOND

_TICK = 2e-6
"""Longer than the rounding of a live calibrator's clock."""

_USUAL_PENDING, _MOST_PENDING = 20_000_000, 500_000_000

# The live calibrator's arguments, and the columns that fill them.
_DESCRIBING = {"segment": "segments", "model": "models", "context": "context"}
_RECORDING = _DESCRIBING | {
    "window": "windows",
    "sample_weight": "weights",
    "sampling_weight": "sampling_weights",
}
_DECIDING = {"observed": "observed", "propensity": "propensities"}


class LivePlayer:
    """Issues forecasts in time order, and reports each outcome once its time has passed.

    A log with no window runs on a clock that ticks once a batch, which gives the delay in rows.

    Attributes:
        issued: Of the rows that were played last.
    """

    def __init__(self, calibrator: LiveCalibrator, plan: Plan, log: Survey) -> None:
        self.calibrator, self._plan, self._log = calibrator, plan, log
        self._counts_batches = plan.window_for(log) is None
        self.window = _window_of(plan, log)
        self._played, self._clock = 0, calibrator.status().clock
        self._n_closed = 0  # Rows whose windows end within the log.
        self._queue, self._reports = ReportQueue(), DueReports()
        self._n_announced, self._sorter = 0, ThreadPoolExecutor(1)
        self._coming: deque[Future[Reports]] = deque()

    @classmethod
    def around(cls, calibrator: Calibrator, plan: Plan, log: Survey) -> Self:
        """A player with a new live calibrator, which has room for the whole log."""
        live = LiveCalibrator(
            _window_of(plan, log),
            calibrator=calibrator,
            unreported=plan.unreported,
            keep_rate=plan.keep_rate,
            max_pending=min(max(_USUAL_PENDING, 2 * log.n_rows), _MOST_PENDING),
            **plan.steering,
        )
        return cls(live, plan, log)

    def expect(self, events: Events) -> None:
        """Queue the outcomes of forecasts that the calibrator issued before this log began."""
        assert events.times is not None
        self._queue_reports(events, np.full(len(events), -1), events.times)

    def announce(self, events: Events) -> None:
        """Have another thread sort the outcomes of rows that will be played after those before."""
        rows, times = self._numbered(events, self._n_announced)
        self._n_announced += len(events)

        def due() -> Reports:
            self._queue_reports(events, rows, times)
            return self._queue.take_before(times[-1])

        self._coming.append(self._sorter.submit(due))

    def play(self, events: Events) -> Floats:
        """Forecast the next rows. They are whole batches, except at the end of the log."""
        if not self._coming:
            self.announce(events)
        self._reports.add(self._coming.popleft().result())
        rows, times = self._numbered(events, self._played)
        forecasts = np.empty(events.scores.shape)
        self.issued = Issued(rows, times, np.empty((len(events), len(self._plan.goals))))
        edges = [*self._plan.batch_starts(events, self._log).tolist(), len(events)]
        for batch in map(slice, edges, edges[1:]):
            self._catch_up(times[batch])
            self.issued.cuts[batch] = list(map(self._cut_of, self._plan.goals))
            forecasts[batch] = self._issue(events[batch], rows[batch], times[batch])
            latest = float(times[batch.stop - 1])
            self._clock = latest if self._clock is None else max(self._clock, latest)
        self._played += len(events)
        self._n_closed += int(np.searchsorted(times, self._log.end - self.window))
        return forecasts

    def finish(self) -> None:
        """Deliver the remaining outcomes. Windows stay open where more outcomes may follow."""
        log, end = self._log, (self._clock or 0) + self.window + _TICK
        is_silence_early = self._plan.unreported == "negative" and self._plan.wait_for(log)
        if log.has_outcome_times or (not self._counts_batches and is_silence_early):
            end = log.end
        self._sorter.shutdown()
        self._reports.add(self._queue.take_before(np.inf))
        self._pass_midnights(end)
        reports = self._reports.take_before(np.inf)
        reports["time"] = np.minimum(reports["time"], end)
        self._deliver(reports)
        self.calibrator._pass_time(end, is_exact=True)
        if self._counts_batches:
            self.calibrator.restart()  # That clock would mean nothing to its next user.

    def is_in_doubt(self, events: Events) -> NDArray[np.bool_]:
        """Which of some rows that have been played may have lost their reports to the feed."""
        stream, n = self.calibrator._stream, len(events)
        health, vocabulary = stream.monitor.feed.health, stream.vocabulary
        if not health.gaps.size or events.times is None:
            return np.zeros(n, bool)
        context = vocabulary.encode(vocabulary.read(events.context, events.segments, n), n, False)
        return health.is_in_doubt(np.rint(events.times * SECOND).astype(np.int64), context)

    def for_later_use(self) -> LiveCalibrator:
        """The calibrator as it ended, if later outcomes can find its open forecasts.

        Under made-up ids they cannot, so a copy leaves those unlearned and holds no passing effect.
        """
        if self._log.has_ids or self._counts_batches:
            return self.calibrator
        live = copy.deepcopy(self.calibrator)
        if self._plan.unreported == "negative":
            live.decide(-1 - np.arange(self._n_closed, self._played), observed=False)
        live._stream.model.map = live._stream.lasting_map()
        return live

    def warn_if_little_was_learned(self) -> None:
        """Until windows close, silence may be delay, so calibration would look useless."""
        status = self.calibrator.status()
        closed = self.calibrator.summaries()["raw"].n_rows + status.skipped
        if 20 * status.pending > status.resolved > 2 * closed:
            warnings.warn(
                f"only {closed:,} of {status.resolved:,} outcomes are from closed windows and many "
                "forecasts have none, so little is learned: shorten the window if the delays allow",
                stacklevel=1,
            )

    def _numbered(self, events: Events, first: int) -> tuple[Ints, Floats]:
        """Each row's place in the replay, and its time on the replay's clock."""
        rows = np.arange(first, first + len(events))
        ticks = rows // self._plan.batch_size
        times = ticks.astype(float) if self._counts_batches else events.times
        assert times is not None
        return rows, times

    def _queue_reports(self, events: Events, rows: Ints, times: Floats) -> None:
        deadlines = times + np.fmin(
            self.window, np.inf if events.windows is None else events.windows
        )
        if events.outcome_times is None:
            heard = deadlines - _TICK
        else:
            heard = np.maximum(events.outcome_times, times)
        deadlines = np.where(heard <= deadlines + _TICK, deadlines, np.inf)
        arrives = ~np.isnan(heard + events.outcomes)
        if events.observed is not None:
            arrives &= events.observed
        columns: tuple[Any, ...] = heard, deadlines, rows, _ids(events, rows), events.outcomes
        self._queue.add(*(column[arrives] for column in columns))

    def _pass_midnights(self, time: float) -> None:
        """Do what nightly updates would do before `time`, so that a replay agrees with them."""
        if self._counts_batches or self._clock is None:
            return
        for midnight in range(int(self._clock // DAY + 1) * DAY, math.ceil(time), DAY):
            self._deliver(self._reports.take_before(midnight))
            self.calibrator.advance(midnight)
            self._clock = midnight

    def _catch_up(self, times: Floats) -> None:
        """Hand over all that happened before a batch."""
        self._pass_midnights(times[0] + _TICK)
        self._deliver(self._reports.take_before(times[0]))
        if self._clock is not None and times[-1] - self._clock > self.window:
            self.calibrator._pass_time(times[0])  # The gap is the log's, and no fault of a clock.

    def _cut_of(self, goal: str) -> float:
        """The latest that the stream has noted, by which it judges the goal too."""
        noted = self.calibrator._stream.monitor.promises.cuts.get(goal)
        if noted is None:
            return self.calibrator.threshold(**self._plan.goals[goal]).value
        return float(noted[-1, 1])

    def _issue(self, batch: Events, rows: Ints, times: Floats) -> Floats:
        live, reports = self.calibrator, self._reports
        if not reports.has_deadline_before(times[-1], _TICK):
            return self._record(batch, rows, times)
        # Issuing moves the clock to the batch's end, which would shut out a punctual outcome. So
        # take the forecasts first, and then hand over what happened during the batch.
        live._pass_time(times[0])
        forecasts: Floats = live.calibrate(batch.scores, **_given(batch, _DESCRIBING))
        meanwhile = reports.take_before(times[-1])
        self._deliver(meanwhile[meanwhile["row"] < rows[0]])
        self._record(batch, rows, times)
        self._deliver(meanwhile[meanwhile["row"] >= rows[0]])
        return forecasts

    def _record(self, batch: Events, rows: Ints, times: Floats) -> Floats:
        ids, arguments = _ids(batch, rows), _given(batch, _RECORDING)
        forecasts = self.calibrator.issue(ids, batch.scores, time=times, **arguments)
        if batch.observed is not None or batch.propensities is not None:
            self.calibrator.decide(ids, **{"observed": True} | _given(batch, _DECIDING))
        return np.asarray(forecasts)

    def _deliver(self, reports: Reports) -> None:
        if reports.size:
            self.calibrator.resolve(reports["id"], reports["outcome"], time=reports["time"])


def _window_of(plan: Plan, log: Survey) -> float:
    return plan.window_for(log) or plan.lag + 0.5


def _given(events: Events, columns: dict[str, str]) -> dict[str, Any]:
    found = {argument: getattr(events, column) for argument, column in columns.items()}
    return {argument: values for argument, values in found.items() if values is not None}


def _ids(events: Events, rows: Ints) -> NDArray[Any]:
    """The log's own. Or else negative, so that they do not clash with a later user's counter."""
    return -1 - rows if events.ids is None else events.ids
