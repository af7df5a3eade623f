"""The questions that a live calibrator answers. None of them changes it."""

import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from driftcal.core.context import MODEL, Values
from driftcal.core.names import as_names
from driftcal.core.types import Floats, Ints
from driftcal.live import arguments
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import spread_over
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.monitor.finding import CLASS, Finding
from driftcal.live.monitor.nowcast import Pending, chances_of, nowcast
from driftcal.live.monitor.outlook import Outlook, look, members, progress_of, tabulate
from driftcal.live.monitor.selection import Selection, select
from driftcal.live.times import SECOND, as_instant
from driftcal.metrics import Estimate
from driftcal.metrics.intervals import Z

if TYPE_CHECKING:
    from driftcal.live.stream import Stream

_MOST_PENDING = 2**13  # Silent rows, and as many reported, from which a nowcast is made.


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
            pending = self._pending(chosen, span)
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
                    variance = stream.variance(version, scores[own], table[own])
                    z, margin = logit(q.clip(1e-12, 1 - 1e-12)), Z * np.sqrt(variance)
                    low, high = expit(z - margin), expit(z + margin)
                    ends[:, own] = q, np.minimum(low, q), np.maximum(high, q)
        is_lone = rows == 1 and np.ndim(p) == (0 if self._binary else 1)
        return Estimate(*(self._shaped(end, is_lone) for end in ends))

    def _select(self, where: Any) -> Selection:
        return select(where, self._stream.monitor.subgroups, self._stream.monitor.history)

    def _look(self, chosen: Selection, span: tuple[int, int]) -> Outlook:
        stream, has_finding = self._stream, False
        if chosen.series <= 0:
            places = (each.where.items() for each in stream.findings(UNSET))
            has_finding = chosen.where in ({c: v for c, v in p if c != CLASS} for p in places)
        return look(stream.monitor.sources, stream.model.feed, chosen, span, has_finding)

    def _pending(self, chosen: Selection, span: tuple[int, int]) -> Pending | None:
        """The open rows that are chosen. Of many, a sample of the silent and of the reported."""
        stream, ledger = self._stream, self._stream.ledger
        rows = members(stream.monitor.sources, chosen, ledger.finished)
        facts = ledger.rows.take(rows)
        weights = facts["repeats"].astype(float) * facts["sampling_weight"]
        weights *= (facts["propensity"] > 0) / np.maximum(facts["propensity"], 1e-9)
        is_open = (facts["flags"] & CLOSED == 0) & (weights > 0)
        is_open &= (facts["time"] >= span[0]) & (facts["time"] < span[1])
        kept: list[Ints] = []
        for is_silent in (True, False):
            own = np.flatnonzero(is_open & ((facts["outcome"] == SILENT) == is_silent))
            kept.append(own[spread_over(own.size, _MOST_PENDING)])
            weights[kept[-1]] *= weights[own].sum() / max(weights[kept[-1]].sum(), 1e-300)
        if not kept[0].size:
            return None
        own = np.concatenate(kept)
        progress = progress_of(stream.monitor.sources, stream.model.feed, rows[own])
        return Pending(weights[own], *stream.in_hindsight(rows[own], bool(chosen.codes)), progress)

    @abstractmethod
    def _check_scores(self, p: ArrayLike) -> Floats: ...
    @abstractmethod
    def _read(self, context: Any, segment: Any, rows: int) -> dict[str, Values]: ...
    @abstractmethod
    def _stream_for(self, scores: Floats) -> "Stream": ...
    @abstractmethod
    def _shaped(self, forecasts: Floats, lone: bool) -> Any: ...
