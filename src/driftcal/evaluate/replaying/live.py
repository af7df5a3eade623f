"""Playing a log to a `LiveCalibrator`, with outcomes that wait for their time to come."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.evaluate.replaying.log import Events, Survey
from driftcal.evaluate.replaying.plan import Plan
from driftcal.live.calibrator import LiveCalibrator

_BATCHES_PER_WINDOW = 20
"""The fewest. A batch is forecast from what was known at its start, so it must not last long."""

_TICK = 2e-6
"""Longer than the rounding of a live calibrator's clock."""

_WATCH_EVERY = 100
_REPORT = np.dtype([("time", "f8"), ("deadline", "f8"), ("row", "i8"), ("outcome", "f8")])


class LivePlayer:
    """Issues forecasts in time order, and reports each outcome once its time has passed.

    A log with no window runs on a clock that ticks once a batch, which gives the delay in rows.
    """

    def __init__(self, calibrator: Calibrator, plan: Plan, log: Survey) -> None:
        window = plan.window_for(log)
        self._counts_batches = window is None
        self._window = plan.lag + 0.5 if window is None else window
        self._batch_size, self._log_end = plan.batch_size, log.end
        self._has_outcome_times = log.has_outcome_times
        self.calibrator = LiveCalibrator(
            self._window,
            calibrator=calibrator,
            unreported=plan.unreported,
            keep_rate=plan.keep_rate,
        )
        self.watcher: Callable[[int], None] | None = None  # Told now and then of the rows played.
        self._played, self._clock = 0, 0.0
        self._reports = np.empty(0, _REPORT)  # Not yet delivered, in time order.
        self._report_times = np.empty(0)

    def play(self, events: Events) -> Floats:
        """Forecast the next rows. They are whole batches, except at the end of the log."""
        rows = np.arange(self._played, self._played + len(events))
        times = (rows // self._batch_size).astype(float) if self._counts_batches else events.times
        assert times is not None
        self._queue_reports(events, rows, times)
        forecasts = np.empty(events.scores.shape)
        for batch in self._batches(times):
            forecasts[batch] = self._issue(events[batch], rows[batch], times[batch])
            played = self._played + batch.stop
            if self.watcher and played % _WATCH_EVERY < batch.stop - batch.start:
                self.watcher(played)
        self._played, self._clock = self._played + len(events), float(times[-1])
        return forecasts

    def finish(self) -> None:
        """Deliver the remaining outcomes. Windows that outlast a log's outcome times stay open."""
        self._deliver(self._take_reports_before(np.inf))
        all_closed = self._clock + self._window + _TICK
        self.calibrator.advance(self._log_end if self._has_outcome_times else all_closed)
        if self._counts_batches:
            self.calibrator.restart()  # That clock would mean nothing to its next user.

    def warn_if_little_was_learned(self) -> None:
        """A window about as long as the log would make calibration look useless."""
        status = self.calibrator.status()
        learned = self.calibrator.summaries()["raw"].n_rows
        if status.pending and 2 * learned < status.resolved:
            warnings.warn(
                f"only {learned:,} of {status.resolved:,} outcomes were learned in full. The rest "
                "wait for earlier forecasts that have none, and whose windows outlast the log: "
                "shorten the window if the delays allow",
                stacklevel=1,
            )

    def _queue_reports(self, events: Events, rows: Ints, times: Floats) -> None:
        reports, deadlines = np.empty(len(events), _REPORT), times + self._window
        if events.outcome_times is None:
            reports["time"] = deadlines - _TICK
        else:
            reports["time"] = np.maximum(events.outcome_times, times)
        reports["deadline"] = np.where(reports["time"] <= deadlines + _TICK, deadlines, np.inf)
        reports["row"], reports["outcome"] = rows, events.outcomes
        arriving = reports[~np.isnan(reports["time"] + reports["outcome"])]
        queued = np.concatenate([self._reports, arriving])
        self._reports = queued.take(np.argsort(queued["time"], kind="stable"))
        self._report_times = self._reports["time"].copy()  # Contiguous, for searching.

    def _batches(self, times: Floats) -> Iterator[slice]:
        ends = np.searchsorted(times, times + self._window / _BATCHES_PER_WINDOW, side="right")
        start = 0
        while start < times.size:
            next_batch = start - start % self._batch_size + self._batch_size
            stop = min(int(ends[start]), next_batch)
            yield slice(start, stop)
            start = stop

    def _issue(self, batch: Events, rows: Ints, times: Floats) -> Floats:
        live, names = self.calibrator, {"segment": batch.segments, "model": batch.models}
        self._deliver(self._take_reports_before(times[0]))
        meanwhile = self._reports[: self._report_times.searchsorted(times[-1])]
        if not (meanwhile["deadline"] < times[-1] + _TICK).any():
            return np.asarray(live.issue(_ids(rows), batch.scores, time=times, **names))
        # Issuing moves the clock to the batch's end, which would shut out a punctual outcome. So
        # take the forecasts first, and then hand over what happened during the batch.
        live.advance(times[0])
        forecasts: Floats = live.calibrate(batch.scores, **names)
        meanwhile = self._take_reports_before(times[-1])
        self._deliver(meanwhile[meanwhile["row"] < rows[0]])
        live.issue(_ids(rows), batch.scores, time=times, **names)
        self._deliver(meanwhile[meanwhile["row"] >= rows[0]])
        return forecasts

    def _take_reports_before(self, time: float) -> NDArray[np.void]:
        n_due = self._report_times.searchsorted(time)
        due, self._reports = self._reports[:n_due], self._reports[n_due:]
        self._report_times = self._report_times[n_due:]
        return due

    def _deliver(self, reports: NDArray[np.void]) -> None:
        if reports.size:
            self.calibrator.resolve(_ids(reports["row"]), reports["outcome"], time=reports["time"])


def _ids(rows: Ints) -> Ints:
    """Negative, so that a saved state's open windows do not clash with its next user's ids."""
    return -1 - rows
