"""The questions that a live calibrator answers. None of them changes it."""

import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from driftcal.core.context import MODEL, Values
from driftcal.core.names import as_names
from driftcal.core.types import Floats
from driftcal.live import arguments
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.monitor.finding import Finding
from driftcal.live.monitor.nowcast import nowcast
from driftcal.live.monitor.outlook import Outlook, look, select, tabulate
from driftcal.live.times import SECOND, as_instant
from driftcal.metrics import Estimate
from driftcal.metrics.intervals import Z

if TYPE_CHECKING:
    from driftcal.live.stream import Stream


class Questions(ABC):
    """The part of `LiveCalibrator` that says what is going on."""

    _stream: "Stream"
    _lock: threading.Lock
    _binary: bool

    def findings(self, *, ended: bool = False, time: Any = None) -> list[Finding]:
        """What is wrong with the scores, the forecasts or the feed, worst first by its loss.

        Args:
            ended: Whether to add the findings that have ended.
            time: The present, for noticing that forecasts or outcomes have stopped. By default it
                is the stream's clock.
        """
        now = UNSET if time is None else as_instant(time)
        with self._lock:
            stream = self._stream
            now = max(now, stream.ledger.clock.now)
            return stream.survey.findings(now, stream.n_reports > 0, bool(ended))

    def history(self, where: Any = None) -> dict[str, NDArray[Any]]:
        """Columns with one row for each period of issue, ready for a data frame.

        They are `start` and `end` in seconds since 1970; the number of `forecasts`; the mean `raw`
        score and `served` forecast; the `observed` rate, allowing for outcomes still to come, with
        the `low` and `high` ends of its 95% interval; and how `complete` the outcomes are, from 0
        to 1. A multiclass stream has a row for each `class` too, unless `where` names one.

        Args:
            where: A value for some of "model", "class" and the columns of context, as in a finding.
        """
        return tabulate(*self._look(where, UNSET, NEVER))

    def nowcast(self, since: Any = None, until: Any = None, *, where: Any = None) -> Estimate:
        """The rate that some forecasts will have once all their outcomes are in.

        Args:
            since: The earliest time of issue to include. By default, the start of the history.
            until: The first to leave out.
            where: As in `history`. A multiclass stream must name a class.
        """
        first = UNSET if since is None else as_instant(since, "since")
        stop = NEVER if until is None else as_instant(until, "until")
        if stop <= first:
            raise ValueError(f"until is {until!r}: it must be later than since, {since!r}")
        outlook, k = self._look(where, first, stop)
        if k is None and outlook.sums.shape[1] > 1:
            raise ValueError(
                'a multiclass stream has a rate for each class: give where={"class": 0}'
            )
        if first < outlook.kept_since:
            raise ValueError(
                f"forecasts where {where!r} are kept only from {outlook.kept_since / SECOND}: "
                "give that time or a later one as since"
            )
        stream = self._stream
        known = max(stream.model.feed.delays.n_reports if stream.model.feed else 0.0, 10.0)
        return nowcast(outlook, k or 0, stream.settings.window, known)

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
                    variance = stream.model.map.variance(version, scores[own], table[own])
                    z, margin = logit(q.clip(1e-12, 1 - 1e-12)), Z * np.sqrt(variance)
                    low, high = expit(z - margin), expit(z + margin)
                    ends[:, own] = q, np.minimum(low, q), np.maximum(high, q)
        is_lone = rows == 1 and np.ndim(p) == (0 if self._binary else 1)
        return Estimate(*(self._shaped(end, is_lone) for end in ends))

    def _look(self, where: Any, since: int, until: int) -> tuple[Outlook, int | None]:
        with self._lock:
            survey = self._stream.survey
            chosen = select(where, survey.sources, survey.places, survey.history)
            known = survey.sources, survey.history, survey.health, self._stream.model.feed
            return look(*known, chosen, since, until), chosen.k

    @abstractmethod
    def _check_scores(self, p: ArrayLike) -> Floats: ...
    @abstractmethod
    def _read(self, context: Any, segment: Any, rows: int) -> dict[str, Values]: ...
    @abstractmethod
    def _stream_for(self, scores: Floats) -> "Stream": ...
    @abstractmethod
    def _shaped(self, forecasts: Floats, lone: bool) -> Any: ...
