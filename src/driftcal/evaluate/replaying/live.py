"""Replays a log through a `LiveCalibrator`, reporting each outcome at its own time."""

import copy
import math
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.evaluate.goals import Issued
from driftcal.evaluate.replaying.log import Events, LogProfile
from driftcal.evaluate.replaying.plan import DAY, Plan
from driftcal.evaluate.replaying.reports import ReportQueue, Reports
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.settings import MAX_PENDING, Settings
from driftcal.live.times import SECOND

_TICK = 2e-6
"""Longer than the rounding of a live calibrator's clock."""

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
        issued: The positions, times and goals' cut-offs of the rows that were played last.
    """

    def __init__(self, calibrator: LiveCalibrator, plan: Plan, log: LogProfile) -> None:
        self.calibrator, self._plan, self._log = calibrator, plan, log
        self._counts_batches = plan.window_for(log) is None
        self.window = _window_of(plan, log)
        self._played, self._clock = 0, calibrator.status().clock
        self._n_closed = 0  # Rows whose windows end within the log.
        self._reports = ReportQueue()

    @classmethod
    def around(cls, calibrator: Calibrator, plan: Plan, log: LogProfile) -> Self:
        """A player with a new live calibrator, which has room for the whole log."""
        live = LiveCalibrator(
            _window_of(plan, log),
            calibrator=calibrator,
            unreported=plan.unreported,
            keep_rate=plan.keep_rate,
            max_pending=min(max(Settings.max_pending, 2 * log.n_rows), MAX_PENDING),
            **plan.steering,
        )
        return cls(live, plan, log)

    def expect(self, events: Events) -> None:
        """Queue the outcomes of forecasts that the calibrator issued before this log began."""
        assert events.times is not None
        self._queue_reports(events, np.full(len(events), -1), events.times)

    def play(self, events: Events) -> Floats:
        """Forecast the next rows. They are whole batches, except at the end of the log."""
        rows = np.arange(self._played, self._played + len(events))
        ticks = rows // self._plan.batch_size
        times = ticks.astype(float) if self._counts_batches else events.times
        assert times is not None
        self._queue_reports(events, rows, times)
        self._reports.prepare(times[-1])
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
        self._reports.prepare(np.inf)
        self._pass_midnights(end)
        reports = self._reports.take_before(np.inf)
        reports["time"] = np.minimum(reports["time"], end)
        self._deliver(reports)
        self.calibrator._pass_time(end, is_exact=True)
        if self._counts_batches:
            self.calibrator.restart()  # That clock would mean nothing to its next user.

    def is_in_outage(self, events: Events) -> NDArray[np.bool_]:
        """Which of some rows already played may have lost their reports in an outage."""
        stream, n = self.calibrator._stream, len(events)
        health, vocabulary = stream.monitor.feed.health, stream.vocabulary
        if not health.gaps.size or events.times is None:
            return np.zeros(n, bool)
        context = vocabulary.encode(vocabulary.read(events.context, events.segments, n), n, False)
        return health.is_in_outage(np.rint(events.times * SECOND).astype(np.int64), context)

    def for_later_use(self) -> LiveCalibrator:
        """The final calibrator, if later outcomes can find its open forecasts by id.

        With generated ids they cannot. A copy then ignores those rows, and drops transient effects.
        """
        if self._log.has_ids or self._counts_batches:
            return self.calibrator
        live = copy.deepcopy(self.calibrator)
        if self._plan.unreported == "negative":
            live.decide(-1 - np.arange(self._n_closed, self._played), observed=False)
        live._stream.model.map = live._stream.lasting_map()
        return live

    def warn_if_little_was_learned(self) -> None:
        """Warn if so few windows have closed that calibration would wrongly look useless."""
        status = self.calibrator.status()
        closed = self.calibrator.summaries()["raw"].n_rows + status.skipped
        if 20 * status.pending > status.resolved > 2 * closed:
            warnings.warn(
                f"only {closed:,} of {status.resolved:,} outcomes are from closed windows and many "
                "forecasts have none, so little is learned: shorten the window if the delays allow",
                stacklevel=1,
            )

    def _queue_reports(self, events: Events, rows: Ints, times: Floats) -> None:
        deadlines = times + events.windows_within(self.window)
        if events.outcome_times is None:
            reported = deadlines - _TICK
        else:
            reported = np.maximum(events.outcome_times, times)
        deadlines = np.where(reported <= deadlines + _TICK, deadlines, np.inf)
        arrives = ~np.isnan(reported + events.outcomes)
        if events.observed is not None:
            arrives &= events.observed
        columns: tuple[Any, ...] = reported, deadlines, rows, _ids(events, rows), events.outcomes
        self._reports.add(*(column[arrives] for column in columns))

    def _pass_midnights(self, time: float) -> None:
        """Do what nightly updates would do before `time`, so that a replay agrees with them."""
        if self._counts_batches or self._clock is None:
            return
        for midnight in range(int(self._clock // DAY + 1) * DAY, math.ceil(time), DAY):
            self._deliver(self._reports.take_before(midnight))
            self.calibrator.advance(midnight)
            self._clock = midnight

    def _catch_up(self, times: Floats) -> None:
        """Report all that happened before a batch."""
        self._pass_midnights(times[0] + _TICK)
        self._deliver(self._reports.take_before(times[0]))
        if self._clock is not None and times[-1] - self._clock > self.window:
            self.calibrator._pass_time(times[0])  # A real gap in the log, not a bad timestamp.

    def _cut_of(self, goal: str) -> float:
        """A goal's cut-off as the stream last recorded it, which its findings use too."""
        noted = self.calibrator._stream.monitor.promises.cuts.get(goal)
        if noted is None:
            return self.calibrator.threshold(**self._plan.goals[goal]).value
        return float(noted[-1, 1])

    def _issue(self, batch: Events, rows: Ints, times: Floats) -> Floats:
        live, reports = self.calibrator, self._reports
        if not reports.has_deadline_before(times[-1], _TICK):
            return self._record(batch, rows, times)
        # Issuing moves the clock to the batch's end, which would expire a punctual outcome. So
        # compute the forecasts first, and then report what happened during the batch.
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


def _window_of(plan: Plan, log: LogProfile) -> float:
    return plan.window_for(log) or plan.lag + 0.5


def _given(events: Events, columns: dict[str, str]) -> dict[str, Any]:
    found = {argument: getattr(events, column) for argument, column in columns.items()}
    return {argument: values for argument, values in found.items() if values is not None}


def _ids(events: Events, rows: Ints) -> NDArray[Any]:
    """The log's own ids, or else negative ones, which cannot clash with a user's later counter."""
    return -1 - rows if events.ids is None else events.ids
