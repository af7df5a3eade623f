"""The read-only methods of a live calibrator."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks
from driftcal.core.context import MODEL, SEGMENT, Kind
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.names import as_names
from driftcal.core.types import Floats, Inputs
from driftcal.live import arguments
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.monitor.finding import CLASS, Finding
from driftcal.live.monitor.nowcast import chances_of, nowcast
from driftcal.live.monitor.periods import PeriodSums, history_table, members, sum_by_period
from driftcal.live.monitor.selection import Selection, select
from driftcal.live.performance import performance_of
from driftcal.live.settings import MAX_CLASSES, Unreported
from driftcal.live.status import LiveStatus, SegmentStatus
from driftcal.live.stream import Stream
from driftcal.live.thresholds import threshold_of
from driftcal.live.times import MICROSECOND, SECOND, as_instant, in_seconds
from driftcal.metrics import Estimate, RunningSummary
from driftcal.metrics.thresholds import Goal, Performance, Threshold


class Queries:
    """The properties and methods of `LiveCalibrator` that change nothing."""

    _stream: Stream
    _lock: threading.Lock
    _binary: bool

    @property
    def inputs(self) -> Inputs:
        """The kind of scores that it takes: "binary", "logits" or "probabilities"."""
        return self._stream.start.inputs

    @property
    def window(self) -> timedelta:
        """How long an outcome may take."""
        return self._stream.settings.window * MICROSECOND

    @property
    def unreported(self) -> Unreported:
        """Whether a forecast with no outcome is dropped ("ignore") or a "negative"."""
        return self._stream.settings.unreported

    @property
    def keep_rate(self) -> float:
        """The share of negatives that were kept in the model's training data."""
        return self._stream.settings.keep_rate

    @property
    def max_pending(self) -> int:
        """How many forecasts may have an open window at once."""
        return self._stream.settings.max_pending

    @property
    def remembered(self) -> int:
        """How many forecasts have an open window."""
        with self._lock:
            return self._stream.ledger.n_open

    @property
    def next_close(self) -> float | None:
        """When the next window ends, in seconds since 1970; None if none is open."""
        with self._lock:
            deadline = self._stream.ledger.deadlines.next
        return None if deadline == NEVER else in_seconds(deadline)

    @property
    def n_classes(self) -> int | None:
        """How many classes a multiclass stream has, once that is known."""
        return self._stream.columns if self._stream.columns > 1 else None

    @property
    def columns(self) -> dict[str, Kind]:
        """The context columns seen so far, each a "category" or a "number"."""
        with self._lock:
            kinds, dropped = self._stream.vocabulary.kinds, self._stream.settings.drop
            return {name: kind for name, kind in kinds.items() if name not in dropped}

    def calibrate(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> Any:
        """The forecasts that `issue` would return at the current clock. Nothing is recorded."""
        forecasts, names = self._evaluate(Stream.forecast, p, segment, model, context)
        self._warn_if_retired(names)
        return self._shaped(forecasts, self._is_scalar(p, forecasts))

    def interval(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> Estimate:
        """What `calibrate` returns, with a 95% interval for each true probability."""
        ends, names = self._evaluate(Stream.interval, p, segment, model, context)
        self._warn_if_retired(names)
        ends = np.moveaxis(ends, -1, 0).copy() if len(ends) else np.array([ends] * 3)
        return Estimate(*(self._shaped(end, self._is_scalar(p, end)) for end in ends))

    @overload
    def freeze(self, *, context: Literal[True], lasting: bool = False) -> ContextMap: ...
    @overload
    def freeze(
        self,
        segment: Any = None,
        model: Any = None,
        *,
        context: bool = False,
        lasting: bool = False,
    ) -> FrozenMap: ...
    def freeze(
        self,
        segment: Any = None,
        model: Any = None,
        *,
        context: bool = False,
        lasting: bool = False,
    ) -> FrozenMap:
        """The current calibration as an immutable map, which can be saved or exported.

        Args:
            segment: The segment that the map is for. It matches `calibrate` to within 1e-6.
            model: The model version that the map is for.
            context: Return an exact map of all context, segments and versions instead. Its
                `calibrate` takes `context`, `segment` and `model`.
            lasting: Leave out transient effects. This suits a map that will not be replaced soon.
        """
        if not isinstance(context, bool) or (context and not (segment is model is None)):
            raise ValueError(
                "context must be True or False, and with True the map holds every segment and "
                "model. For one of them, use freeze(context=True).select(context=, model=)"
            )
        with self._lock:
            stream = self._stream
            name = stream.versions.meant_by(str(as_names(model, MODEL, 1)[0]))
            only = None if context else (str(as_names(segment, SEGMENT, 1)[0]), name)
            whole = stream.freeze(only, lasting)
        self._warn_if_retired([name])
        return whole if context else whole.select(segment=segment, model=name)

    def explain(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> dict[str, Any]:
        """The factors on the odds that make up each correction. See `FrozenMap.explain`."""
        return self.freeze(context=True).explain(p, context=context, segment=segment, model=model)

    def status(self) -> LiveStatus:
        """Counts, scores and alarms, as of the latest time seen."""
        with self._lock:
            return self._stream.status()

    def summaries(self) -> dict[str, RunningSummary]:
        """Running metrics of the "raw" scores and "issued" forecasts whose windows have closed."""
        with self._lock:
            return self._stream.monitor.summaries()

    def segments(self) -> dict[str, SegmentStatus]:
        """Each segment's number of outcomes, and the factor on its odds."""
        with self._lock:
            return self._stream.segments()

    def findings(self, *, ended: bool = False, time: Any = None) -> list[Finding]:
        """Problems with the scores, the forecasts or the outcome feed: open first, then by loss.

        Args:
            ended: Whether to include the findings that have ended.
            time: The current time, for detecting that forecasts or outcomes have stopped. By
                default it is the stream's clock.
        """
        now = UNSET if time is None else as_instant(time)
        with self._lock:
            found = self._stream.findings(now)
        return [each for each in found if ended or each.until is None]

    def history(self, where: Any = None) -> dict[str, NDArray[Any]]:
        """Forecast and observed rates by period of issue, as columns for a data frame.

        They are `start` and `end` in seconds since 1970; the number of `forecasts`; the mean `raw`
        score and `served` forecast; the `observed` rate, allowing for outcomes still to come, with
        the `low` and `high` ends of its 95% interval; and how `complete` the outcomes are, from 0
        to 1. A multiclass stream has a row for each `class` too, unless `where` names one.

        Args:
            where: Values of "model", "class" or context columns, as in `Finding.where`.
        """
        with self._lock:
            chosen = self._select(where)
            return history_table(self._sums(chosen, (UNSET, NEVER)), chosen.k)

    def nowcast(self, since: Any = None, until: Any = None, *, where: Any = None) -> Estimate:
        """Estimate the final rate of positives, with a 95% interval, before all outcomes are in.

        Args:
            since: The earliest time of issue to include. By default, the start of the history.
            until: The end of the span, exclusive.
            where: As in `history`. A multiclass stream must name a class.
        """
        span = arguments.span(since, until)
        with self._lock:
            stream, chosen = self._stream, self._select(where)
            if chosen.k is None and stream.columns > 1:
                raise ValueError(
                    'a multiclass stream has a rate for each class: give where={"class": 0}'
                )
            periods, k = self._sums(chosen, span), chosen.k or 0
            if span[0] < periods.kept_since:
                raise ValueError(
                    f"forecasts where {where!r} are kept only from {periods.kept_since / SECOND}: "
                    "give that time or a later one as since"
                )
            rows = members(stream.monitor.sources, chosen, stream.ledger.finished)
            times = stream.ledger.rows["time"][rows]
            rows = rows[(times >= span[0]) & (times < span[1])]
            pending = stream.pending(rows, bool(chosen.codes))
            has_delay_shift = stream.monitor.feed.health.delay_shift is not None
            chances = pending and chances_of(
                pending, k, stream.settings.is_negative, has_delay_shift
            )
        return nowcast(periods.chosen[:, k].sum(axis=0), pending, chances)

    def threshold(
        self,
        *,
        precision: float | None = None,
        recall: float | None = None,
        false_positive_rate: float | None = None,
        alert_rate: float | None = None,
        confidence: float = 0.95,
    ) -> Threshold:
        """The threshold on the current forecasts that meets one goal, as `driftcal.threshold` does.

        Give a minimum `precision` or `recall`, or a maximum `false_positive_rate` or `alert_rate`.
        The result is estimated from recent traffic and the current calibration, and its `note`
        states the assumptions. A `confidence` of 0.5 gives the best guess.
        """
        goal = Goal.asked(precision, recall, false_positive_rate, alert_rate, confidence)
        with self._lock:
            return threshold_of(self._stream, goal)

    def performance(
        self,
        threshold: Threshold | float,
        since: Any = None,
        until: Any = None,
        *,
        where: Any = None,
    ) -> Performance:
        """Estimate the precision, recall and rates of acting on served forecasts >= `threshold`.

        It uses the outcomes that have arrived, and the forecasts for the rest. `since`, `until`
        and `where` are as in `nowcast`, and can reach back two to three windows.
        """
        value = threshold.value if isinstance(threshold, Threshold) else threshold
        cut = math.inf if value == math.inf else checks.check_real(value, "threshold", 0, 1)
        span = arguments.span(since, until)
        with self._lock:
            if (chosen := self._select(where)).k is not None:
                raise ValueError("the decision is to accept the top label, so where takes no class")
            return performance_of(self._stream, lambda _: cut, chosen, span)

    def _select(self, where: Any) -> Selection:
        return select(where, self._stream.monitor.subgroups, self._stream.monitor.history)

    def _sums(self, chosen: Selection, span: tuple[int, int]) -> PeriodSums:
        stream, has_finding = self._stream, False
        if chosen.series <= 0:
            places = (each.where.items() for each in stream.findings(UNSET))
            has_finding = chosen.where in ({c: v for c, v in p if c != CLASS} for p in places)
        return sum_by_period(stream.monitor.sources, stream.model.feed, chosen, span, has_finding)

    def _evaluate(
        self, method: Callable[..., Floats], p: ArrayLike, segment: Any, model: Any, context: Any
    ) -> tuple[Floats, Iterable[str]]:
        """Apply a method of `Stream` to each version's rows. Also returns the versions' names."""
        with self._lock:
            scores = self._check_scores(p)
            if not (rows := len(scores)):
                return scores.copy(), ()
            stream = self._stream.with_columns(scores.shape[1])
            columns = stream.vocabulary.read(context, segment, rows)
            table = stream.vocabulary.encode(columns, rows, admit=False)
            groups = arguments.by_version(as_names(model, MODEL, rows), stream.versions.meant_by)
            versions, compute = list(map(stream.versions.peek, groups)), partial(method, stream)
            return arguments.per_version(compute, groups, versions, scores, table), groups

    def _warn_if_retired(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._stream.versions.retired:
                message = f"model {name!r} was retired, and is forecast as a new version would be"
                warnings.warn(f"{message}: raise max_models", RuntimeWarning, stacklevel=3)

    def _is_scalar(self, p: ArrayLike, table: Floats) -> bool:
        return len(table) == 1 and np.ndim(p) == (0 if self._binary else 1)

    def _check_scores(self, p: ArrayLike) -> Floats:
        """Scores as a table with one column, or one a class."""
        inputs = self.inputs
        if inputs == "binary":
            return checks.check_scores(p, "p").reshape(-1, 1)
        shape = checks.check_logits(p, "p", inputs, self.n_classes).shape
        checks.check_count(shape[1], "the number of classes in p", 2, MAX_CLASSES)
        return checks.as_floats(p, "p").reshape(shape)

    def _shaped(self, forecasts: Floats, lone: bool) -> Any:
        if self._binary:
            return forecasts.item() if lone else forecasts.reshape(-1)
        return forecasts[0] if lone else forecasts
