"""The questions that a live calibrator answers. None of them changes it."""

import math
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from driftcal.core import checks
from driftcal.core.context import MODEL, Values
from driftcal.core.names import as_names
from driftcal.core.types import Floats
from driftcal.live import arguments
from driftcal.live.decisions import performance_of, threshold_of
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.monitor.finding import CLASS, Finding
from driftcal.live.monitor.nowcast import chances_of, nowcast
from driftcal.live.monitor.outlook import Outlook, look, members, tabulate
from driftcal.live.monitor.selection import Selection, select
from driftcal.live.times import SECOND, as_instant
from driftcal.metrics import Estimate
from driftcal.metrics.intervals import Z
from driftcal.metrics.thresholds import Goal, Performance, Threshold

if TYPE_CHECKING:
    from driftcal.live.stream import Stream


class Questions(ABC):
    """The part of `LiveCalibrator` that says what is going on."""

    _stream: "Stream"
    _lock: threading.Lock
    _binary: bool

    def findings(self, *, ended: bool = False, time: Any = None) -> list[Finding]:
        """What is wrong with the scores, the forecasts or the feed: open ones first, by their loss.

        Args:
            ended: Whether to add the findings that have ended.
            time: The present, for noticing that forecasts or outcomes have stopped. By default it
                is the stream's clock.
        """
        now = UNSET if time is None else as_instant(time)
        with self._lock:
            found = self._stream.findings(now)
        return [each for each in found if ended or each.until is None]

    def history(self, where: Any = None) -> dict[str, NDArray[Any]]:
        """Columns with one row for each period of issue, ready for a data frame.

        They are `start` and `end` in seconds since 1970; the number of `forecasts`; the mean `raw`
        score and `served` forecast; the `observed` rate, allowing for outcomes still to come, with
        the `low` and `high` ends of its 95% interval; and how `complete` the outcomes are, from 0
        to 1. A multiclass stream has a row for each `class` too, unless `where` names one.

        Args:
            where: A value for some of "model", "class" and the columns of context, as in a finding.
        """
        with self._lock:
            chosen = self._select(where)
            return tabulate(self._look(chosen, (UNSET, NEVER)), chosen.k)

    def nowcast(self, since: Any = None, until: Any = None, *, where: Any = None) -> Estimate:
        """The rate that some forecasts will have once all their outcomes are in.

        Args:
            since: The earliest time of issue to include. By default, the start of the history.
            until: The first to leave out.
            where: As in `history`. A multiclass stream must name a class.
        """
        span = arguments.span(since, until)
        with self._lock:
            stream, chosen = self._stream, self._select(where)
            if chosen.k is None and stream.columns > 1:
                raise ValueError(
                    'a multiclass stream has a rate for each class: give where={"class": 0}'
                )
            outlook, k = self._look(chosen, span), chosen.k or 0
            if span[0] < outlook.kept_since:
                raise ValueError(
                    f"forecasts where {where!r} are kept only from {outlook.kept_since / SECOND}: "
                    "give that time or a later one as since"
                )
            rows = members(stream.monitor.sources, chosen, stream.ledger.finished)
            times = stream.ledger.rows["time"][rows]
            rows = rows[(times >= span[0]) & (times < span[1])]
            pending = stream.pending(rows, bool(chosen.codes))
            is_off_pace = stream.monitor.feed.health.pace is not None
            chances = pending and chances_of(pending, k, stream.settings.is_negative, is_off_pace)
        return nowcast(outlook.chosen[:, k].sum(axis=0), pending, chances)

    def interval(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> Estimate:
        """What `calibrate` returns, with a 95% interval for the true probability of each."""
        with self._lock:
            scores = self._check_scores(p)
            ends, rows = np.stack([scores] * 3), len(scores)
            if rows:
                stream = self._stream_for(scores)
                table = stream.vocabulary.encode(self._read(context, segment, rows), rows, False)
                known = stream.versions
                groups = arguments.by_version(as_names(model, MODEL, rows), known.meant_by)
                for name, own in groups.items():
                    version = known.peek(name)
                    q = stream.forecast(version, scores[own], table[own])
                    z = logit(
                        stream.unlimited(version, scores[own], table[own]).clip(1e-12, 1 - 1e-12)
                    )
                    margin = Z * np.sqrt(stream.variance(version, scores[own], table[own]))
                    low, high = expit(z - margin), expit(z + margin)
                    ends[:, own] = q, np.minimum(low, q), np.maximum(high, q)
        is_lone = rows == 1 and np.ndim(p) == (0 if self._binary else 1)
        return Estimate(*(self._shaped(end, is_lone) for end in ends))

    def threshold(
        self,
        *,
        precision: float | None = None,
        recall: float | None = None,
        false_positive_rate: float | None = None,
        alert_rate: float | None = None,
        confidence: float = 0.95,
    ) -> Threshold:
        """The cut-off on the present forecasts that meets one goal. See `driftcal.threshold`.

        It rests on recent traffic and on what has been learned, and its `note` says what that
        assumes. A `confidence` of 0.5 gives the best guess.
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
        """What acting on the forecasts served at or above a threshold will turn out to have given.

        It uses the outcomes that are in, and the forecasts for those that are not. The arguments
        are as in `nowcast`, and reach back two to three windows.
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

    def _look(self, chosen: Selection, span: tuple[int, int]) -> Outlook:
        stream, has_finding = self._stream, False
        if chosen.series <= 0:
            places = (each.where.items() for each in stream.findings(UNSET))
            has_finding = chosen.where in ({c: v for c, v in p if c != CLASS} for p in places)
        return look(stream.monitor.sources, stream.model.feed, chosen, span, has_finding)

    @abstractmethod
    def _check_scores(self, p: ArrayLike) -> Floats: ...
    @abstractmethod
    def _read(self, context: Any, segment: Any, rows: int) -> dict[str, Values]: ...
    @abstractmethod
    def _stream_for(self, scores: Floats) -> "Stream": ...
    @abstractmethod
    def _shaped(self, forecasts: Floats, lone: bool) -> Any: ...
