"""The public face of the package: it checks input, and lets one thread in at a time."""

import copy
import dataclasses
import threading
import warnings
from datetime import timedelta
from time import time as wall_clock
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.frozen import FrozenMap
from driftcal.core.state import Saveable, State, restore, state_of
from driftcal.core.types import Floats, Inputs
from driftcal.live.clock import (
    MICROSECOND,
    SECOND,
    Duration,
    Times,
    as_duration,
    as_instant,
    as_instants,
    in_seconds,
)
from driftcal.live.feed import LATE_SHARE
from driftcal.live.freezing import corrected
from driftcal.live.ids import as_keys
from driftcal.live.names import as_labels
from driftcal.live.settings import Settings, Unreported
from driftcal.live.status import LateOutcomesWarning, LiveStatus, Resolution, SegmentStatus
from driftcal.live.stream import Stream
from driftcal.metrics import RunningSummary

_UNKNOWN_COLUMNS = 0
_MAX_CLASSES = 10_000


class LiveCalibrator(Saveable, kind="live"):
    """Calibrates a deployed model whose outcomes come late, or never.

    It remembers each forecast until its window closes, and is safe to call from several threads.
    A refused call changes nothing.

    >>> live = LiveCalibrator("72h", unreported="negative", keep_rate=0.1)
    >>> live.issue(["a", "b"], [0.5, 0.2], time=0).round(4)
    array([0.0909, 0.0244])
    >>> live.resolve("a", 1, time=3600).accepted
    1
    >>> live.status().pending
    1

    Args:
        window: How long an outcome may take: a timedelta, seconds, or text such as "72h".
        calibrator: What each model version starts from; `AutoCalibrator()` by default. It is
            copied, and may be trained or multiclass.
        unreported: Whether a forecast with no outcome is dropped ("ignore") or a "negative".
        keep_rate: The share of negatives that the model's training kept.
        false_alarm_every: The least mean number of events between false alarms.
        tolerance: The error in the odds that the alarm lets pass: 0.1 is 10% either way.
        max_pending: With this many windows open, new forecasts are returned but not recorded.
        max_segments: Segments after this many get the forecast for the whole.
        max_models: One more version than this retires the least recently used.
    """

    def __init__(
        self,
        window: Duration,
        *,
        calibrator: Calibrator | None = None,
        unreported: Unreported = "ignore",
        keep_rate: float = 1.0,
        false_alarm_every: float = 1_000_000,
        tolerance: float = 0.1,
        max_pending: int = 20_000_000,
        max_segments: int = 100_000,
        max_models: int = 8,
    ) -> None:
        settings = Settings(
            as_duration(window) // MICROSECOND,
            unreported,
            keep_rate,
            false_alarm_every,
            tolerance,
            max_pending,
            max_segments,
            max_models,
        )
        self._set_up(AutoCalibrator() if calibrator is None else calibrator, settings, None)

    def _set_up(self, start: Calibrator, settings: Settings, columns: int | None) -> None:
        if not isinstance(start, Calibrator):
            raise TypeError(f"calibrator is {start!r}: it must be a driftcal calibrator")
        settings.require_suits(start.inputs)
        self._start, self._binary = copy.deepcopy(start), start.inputs == "binary"
        known = 1 if self._binary else getattr(start, "n_classes", None)
        if columns is not None and (columns != known if known else columns == 1):
            raise ValueError(f"{start!r} does not take scores with {columns} columns")
        self._stream = Stream(self._start, settings, known or columns or _UNKNOWN_COLUMNS)
        self._lock = threading.Lock()

    @property
    def window(self) -> timedelta:
        """How long an outcome may take."""
        return self._stream.settings.window * MICROSECOND

    @property
    def unreported(self) -> Unreported:
        """What becomes of a forecast with no outcome."""
        return self._stream.settings.unreported

    @property
    def keep_rate(self) -> float:
        """The share of negatives that the model's training kept."""
        return self._stream.settings.keep_rate

    @property
    def max_pending(self) -> int:
        """How many windows may be open at once."""
        return self._stream.settings.max_pending

    @property
    def remembered(self) -> int:
        """How many windows are open."""
        with self._lock:
            return self._stream.book.n_open

    @property
    def next_close(self) -> float | None:
        """When the next window ends, in seconds since 1970; None if none is open."""
        with self._lock:
            return in_seconds(self._stream.book.next_close)

    @property
    def inputs(self) -> Inputs:
        """What scores it takes: "binary", "logits" or "probabilities"."""
        return self._start.inputs

    @property
    def n_classes(self) -> int | None:
        """How many classes a multiclass stream has, once that is known."""
        return self._stream.columns if self._stream.columns > 1 else None

    def issue(
        self, ids: Any, p: ArrayLike, *, time: Any = None, segment: Any = None, model: Any = None
    ) -> Any:
        """Forecast, and remember the forecasts. An id that is still open gets its first again.

        Args:
            ids: A string or an integer, or one a row.
            p: The model's raw scores.
            time: A datetime or seconds since 1970, or one a row; now by default. Every row is
                forecast from what was known at the earliest.
            segment: A string or an integer, or one a row.
            model: The version that made the scores, named in the same way. If all versions so far
                have names, the default is the one used last.

        Warns:
            LateOutcomesWarning: The times span more than a window, so some close at once.
        """
        keys, lone = as_keys(ids)
        rows = len(keys)
        segments, models = as_labels(segment, "segment", rows), as_labels(model, "model", rows)
        with self._lock:
            scores = self._check_scores(p)
            if len(scores) != rows:
                raise ValueError(f"p has {len(scores)} rows of scores for {rows} ids")
            times = self._check_times(time, rows)
            if not rows:
                return self._shaped(scores.copy(), lone)
            self._require_within_horizon(times)
            stream = self._stream_for(scores)
            groups = stream.learner.group(models)
            # The last check, and the first change.
            codes = stream.learner.segments.encode(segments, admit=True)
            self._stream = stream
            forecasts, untracked = stream.issue(keys, times, scores, codes, groups)
        if untracked:
            message = f"{self.max_pending:,} windows are open, so new forecasts go unrecorded"
            warnings.warn(f"{message}: raise max_pending", RuntimeWarning, stacklevel=2)
        if times.latest - times.earliest > stream.settings.window:
            message = (
                f"these times span more than the window of {self.window}, so the earliest have "
                "closed before their outcomes can be reported. To play a log, use driftcal.replay"
            )
            warnings.warn(message, LateOutcomesWarning, stacklevel=2)
        self._warn_of_missing_negatives()
        return self._shaped(forecasts, lone)

    def resolve(self, ids: Any, y: ArrayLike, *, time: Any = None) -> Resolution:
        """Report outcomes, and learn what became of each.

        Args:
            ids: The ids that the forecasts were issued with.
            y: From 0 to 1, or class indices.
            time: When the outcomes became known, as in `issue`.

        Warns:
            LateOutcomesWarning: Many recent outcomes have missed their window, or only positives
                are reported. `issue` and `advance` may give the second warning too.
        """
        keys, _ = as_keys(ids)
        with self._lock:
            if self._binary:
                outcomes = checks.check_outcomes(y, "y")
            else:
                classes = checks.check_classes(y, "y", None, self.n_classes or _MAX_CLASSES)
                outcomes = classes.astype(np.float64)
            if outcomes.size != len(keys):
                raise ValueError(f"y has {outcomes.size} values for {len(keys)} ids")
            times = self._check_times(time, len(keys))
            if not len(keys):
                return Resolution(0, 0, 0, 0, 0, np.empty(0, np.uint8))
            resolution, too_late = self._stream.resolve(keys, outcomes, times)
        if too_late:
            message = (
                f"over {LATE_SHARE:.0%} of recent outcomes of one class came too late for the "
                f"window of {self.window}, or with unknown ids. That biases forecasts: lengthen it"
            )
            warnings.warn(message, LateOutcomesWarning, stacklevel=2)
        self._warn_of_missing_negatives()
        return resolution

    def honour(self, ids: Any, forecasts: ArrayLike) -> None:
        """Replace the remembered forecasts of those ids that are open.

        For rebuilding from a log: a retry then gets the forecast that was really served, even if
        a later release would make another.
        """
        keys, _ = as_keys(ids)
        with self._lock:
            if self._binary:
                table = checks.check_scores(forecasts, "forecasts").reshape(-1, 1)
            else:
                table = checks.check_class_probabilities(forecasts, "forecasts", self.n_classes)
            if len(table) != len(keys):
                raise ValueError(f"forecasts has {len(table)} rows for {len(keys)} ids")
            if self._stream.book.n_open:
                self._stream.book.overwrite(keys, table)

    def advance(self, time: Any = None, *, learn: bool = True) -> None:
        """Move the clock to `time`, or now, and learn all that is ready.

        With `learn=False` the windows that this closes teach nothing. Use that after an outage,
        when their outcomes may have gone unheard.
        """
        with self._lock:
            instant = as_instant(wall_clock() if time is None else time)
            if learn:
                self._stream.advance(instant, flush=True)
            else:
                self._stream.skip(instant)
        self._warn_of_missing_negatives()

    def restart(self, window: Duration | None = None, unreported: Unreported | None = None) -> None:
        """Keep what was learned, but drop the open forecasts, the clock, the counts and alarms."""
        with self._lock:
            settings = dataclasses.replace(
                self._stream.settings,
                window=as_duration(self.window if window is None else window) // MICROSECOND,
                unreported=self.unreported if unreported is None else unreported,
            )
            settings.require_suits(self.inputs)
            self._stream = self._stream.restarted(self._start, settings)

    def calibrate(self, p: ArrayLike, *, segment: Any = None, model: Any = None) -> Any:
        """What `issue` would return at the present clock. Nothing is recorded."""
        with self._lock:
            scores = self._check_scores(p)
            forecasts = scores.copy()
            if len(scores):
                stream, rows = self._stream_for(scores), len(scores)
                learner = stream.learner
                groups = learner.group(as_labels(model, "model", rows))
                codes = learner.segments.encode(as_labels(segment, "segment", rows), admit=False)
                versions = [learner.peek(name) for name, _ in groups]
                _, forecasts = stream.forecast(scores, codes, groups, versions)
        return self._shaped(
            forecasts, len(scores) == 1 and np.ndim(p) == (0 if self._binary else 1)
        )

    def freeze(self, segment: Any = None, model: Any = None) -> FrozenMap:
        """`calibrate` for one segment and version as an immutable map, to within 1e-6."""
        with self._lock:
            learner = self._stream.learner
            version = learner.peek(learner.group(as_labels(model, "model", 1))[0][0])
            code = learner.segments.encode(as_labels(segment, "segment", 1), admit=False)[0]
            weights = version.weights[0] * learner.segments.weights_of(code)
            frozen = version.calibrator.freeze()
        return corrected(frozen, self.keep_rate, weights)

    def status(self) -> LiveStatus:
        """Counts, scores and alarms, as of the latest time seen."""
        with self._lock:
            return self._stream.status()

    def summaries(self) -> dict[str, RunningSummary]:
        """Running summaries of the "raw" and the "issued" forecasts, over the events learned."""
        with self._lock:
            return self._stream.monitor.summaries()

    def segments(self) -> dict[str, SegmentStatus]:
        """Each segment's number of outcomes, and its correction."""
        with self._lock:
            return self._stream.learner.segments.describe(self._binary)

    def __repr__(self) -> str:
        return f"<LiveCalibrator of {self._start!r}: window {self.window}, {self.unreported}>"

    def _check_scores(self, p: ArrayLike) -> Floats:
        """Scores as a table with one column, or one a class."""
        inputs = self.inputs
        if inputs == "binary":
            return checks.check_scores(p, "p").reshape(-1, 1)
        shape = checks.check_logits(p, "p", inputs, self.n_classes).shape
        checks.check_count(shape[1], "the number of classes in p", 2, _MAX_CLASSES)
        return checks.as_floats(p, "p").reshape(shape)

    def _check_times(self, time: Any, rows: int) -> Times:
        if time is None:  # The system's clock may be set back, and now is never in the past.
            time = max(wall_clock(), (self._stream.clock or 0) / SECOND)
        return as_instants(time, rows)

    def _require_within_horizon(self, times: Times) -> None:
        horizon = self._stream.horizon
        if horizon is not None and times.earliest < horizon:
            advice = (
                f"it is over a window behind the clock, {in_seconds(self._stream.clock)}; "
                f"the horizon is {in_seconds(horizon)}. If the clock is wrong, call restart()"
            )
            checks.refuse("time", times.each / SECOND, int(times.each.argmin()), advice)

    def _warn_of_missing_negatives(self) -> None:
        if self._stream.lacks_negatives:
            self._stream.lacks_negatives = False
            message = (
                "many windows close with no outcome and every reported outcome is positive, which "
                'drives forecasts towards 1. If silence means a negative, use unreported="negative"'
            )
            warnings.warn(message, LateOutcomesWarning, stacklevel=3)

    def _stream_for(self, scores: Floats) -> Stream:
        """The stream, or a new one if these are the first scores to show the number of classes."""
        if self._stream.columns != _UNKNOWN_COLUMNS:
            return self._stream
        stream = Stream(self._start, self._stream.settings, scores.shape[1])
        stream.clock, stream.counts = self._stream.clock, self._stream.counts
        return stream

    def _shaped(self, forecasts: Floats, lone: bool) -> Any:
        if self._binary:
            return forecasts.item() if lone else forecasts.reshape(-1)
        return forecasts[0] if lone else forecasts

    def _to_state(self) -> State:
        with self._lock:
            stream = self._stream
            settings = {**dataclasses.asdict(stream.settings), "columns": stream.columns}
            parts = {"calibrator": state_of(self._start), "stream": stream.to_state()}
        return State(self._kind, settings, {}, parts)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        live, settings = cls.__new__(cls), dict(state.settings)
        columns = checks.check_count(settings.pop("columns"), "columns", 0, _MAX_CLASSES)
        live._set_up(restore(state.parts["calibrator"]), Settings(**settings), columns)
        live._stream.restore(state.parts["stream"])
        return live
