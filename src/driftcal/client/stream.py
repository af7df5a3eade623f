"""A stream of the service, as a model server uses it."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from time import time as wall_clock
from typing import Any
from urllib.parse import urlencode

import numpy as np
from numpy.typing import ArrayLike

from driftcal.client import events as wire
from driftcal.client.transport import Transport
from driftcal.client.worker import CachedMap, Worker
from driftcal.core import checks
from driftcal.core.maps.context_map import ContextMap, threshold_in
from driftcal.core.maps.frozen import FrozenMap

_MAX_CLASSES = 1000
_SECONDS_TO_FLUSH = 60.0
_MIN_LOGIT = float(np.finfo(float).min)  # JSON has no -inf, the logit of a class that is ruled out.
_AFTER_FORK: dict[int, threading.Lock] = {}  # By process, so that no child inherits one locked.

_log = logging.getLogger("driftcal.client")


@dataclass(frozen=True)
class StreamStatus:
    """The state of a stream's client in this process.

    Attributes:
        map_id: The id of the map that forecasts come from, or None for a fallback.
        map_age: Seconds since a server last confirmed that this map was in force.
        buffered: The number of events that no server has acknowledged yet.
        dropped: The number of events that were lost, rejected, or too late to count.
        error: Why sending events or fetching maps is failing, if it is.
    """

    map_id: int | None
    map_age: float
    buffered: int
    dropped: int
    error: str | None


class Stream:
    """One stream of the service. Get it from `Client.stream`. It is thread-safe.

    `issue`, `calibrate` and `explain` use a cached map, and events are sent in the background, so
    none of these waits for the network.

    `configure`, `exclude`, `withdraw` and `erase` change the stream for all of its clients, whose
    forecasts follow within their `refresh` interval. Each first flushes this process's events, and
    returns once the change is committed. It raises `ValueError` if the service rejects the change,
    and `ConnectionError` if no server answers, in which case the change may have been made.
    """

    def __init__(
        self,
        name: str,
        start: Callable[[CachedMap], Worker],
        cached: CachedMap,
        connect: Callable[[], Transport],
    ) -> None:
        self.name, self._start, self._connect = name, start, connect
        self._worker, self._is_closed = start(cached), False
        self._warned_of: set[str] = set()

    def issue(
        self,
        ids: Any,
        p: ArrayLike,
        *,
        time: Any = None,
        segment: Any = None,
        model: Any = None,
        context: Any = None,
        window: Any = None,
        sample_weight: ArrayLike | None = None,
        sampling_weight: ArrayLike | None = None,
        goal: str | None = None,
        with_map: bool = False,
    ) -> Any:
        """Calibrate raw scores with the cached map, and queue the forecasts for the service.

        The arguments other than `goal` and `with_map` are those of `LiveCalibrator.issue`.

        Returns:
            The forecasts, or a tuple that starts with them. If `goal` names one of the stream's
            goals, the next item says whether each forecast reaches that goal's threshold. If
            `with_map` is true, the last item is the id of the map that was used.
        """
        worker = self._current_worker()
        frozen, map_id, _, _ = worker.map
        q, context = self._forecast(frozen, p, context, segment, model)
        result = _result(q, frozen, goal, map_id, with_map)
        if type(q) is float and (type(ids) is str or type(ids) is int):
            events = [{"id": wire.as_id(ids), "p": float(p), "q": q}]  # type: ignore[arg-type]
        else:
            events = wire.as_events(ids)
            shape = (-1,) if frozen.inputs == "binary" else (-1, np.shape(q)[-1])
            scores = np.maximum(checks.as_floats(p, "p"), _MIN_LOGIT)
            wire.add_rows(events, "p", scores.reshape(shape).tolist())
            wire.add_rows(events, "q", np.reshape(q, shape).tolist())
        wire.add_times(events, time)
        if segment is not None or model is not None:
            wire.add_names(events, "segment", segment)
            wire.add_names(events, "model", model)
        if context is not None:
            wire.add_context(events, context, getattr(frozen, "columns", {}))
        if not (window is sample_weight is sampling_weight is None):
            wire.add(events, "window", window, wire.as_window)
            wire.add(events, "sample_weight", sample_weight, wire.as_sample_weight)
            wire.add(events, "sampling_weight", sampling_weight, wire.as_sampling_weight)
        worker.buffer.add("served", events)
        return result

    def calibrate(
        self,
        p: ArrayLike,
        *,
        segment: Any = None,
        model: Any = None,
        context: Any = None,
        goal: str | None = None,
        with_map: bool = False,
    ) -> Any:
        """Return what `issue` would, without recording anything."""
        frozen, map_id, _, _ = self._current_worker().map
        q, _ = self._forecast(frozen, p, context, segment, model)
        return _result(q, frozen, goal, map_id, with_map)

    def explain(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> dict[str, Any]:
        """Break the cached map's correction into factors on the odds, by name."""
        frozen = self._current_worker().map.frozen
        if type(frozen) is not ContextMap:
            return frozen.explain(p)
        _, context = self._forecast(frozen, p, context, segment, model)
        return frozen.explain(p, context=context, segment=segment, model=model)

    def resolve(self, ids: Any, y: ArrayLike, *, time: Any = None, revise: bool = False) -> None:
        """Queue outcomes. The arguments are those of `LiveCalibrator.resolve`."""
        worker, events = self._current_worker(), wire.as_events(ids)
        if worker.map.frozen.inputs == "binary":
            wire.add_rows(events, "y", checks.check_outcomes(y, "y").tolist())
        else:
            wire.add_rows(events, "y", checks.check_classes(y, "y", None, _MAX_CLASSES).tolist())
        wire.add_times(events, time)
        worker.buffer.add("revisions" if revise else "outcomes", events)

    def decide(self, ids: Any, *, observed: ArrayLike, propensity: ArrayLike = 1.0) -> None:
        """Queue decisions. The arguments are those of `LiveCalibrator.decide`."""
        worker, events = self._current_worker(), wire.as_events(ids)
        if observed is None:
            raise ValueError("observed is None: it must be True or False")
        wire.add(events, "observed", observed, wire.as_flag)
        wire.add(events, "propensity", propensity, wire.as_probability)
        worker.buffer.add("decisions", events)

    def exclude(
        self, since: Any = None, until: Any = None, where: Any = None, reason: str | None = None
    ) -> int:
        """Exclude a period's forecasts from learning, as `LiveCalibrator.exclude` does.

        Returns:
            The exclusion's id, for `withdraw`.
        """
        ends = {"since": since, "until": until}
        span = {end: wire.as_time(time, end) for end, time in ends.items() if time is not None}
        reply = self._change("POST", "exclusions", {**span, "where": where, "reason": reason})
        return int(reply["exclusion"]["id"])

    def withdraw(self, exclusion: int, reason: str | None = None) -> None:
        """Withdraw an exclusion, given its id."""
        query = f"?{urlencode({'reason': reason})}" if reason else ""
        self._change("DELETE", f"exclusions/{exclusion:d}{query}", None)

    def configure(self, **settings: Any) -> None:
        """Change the stream's settings, as `LiveCalibrator.configure` does."""
        given = {k: v for k, v in settings.items() if v is not None or k == "odds_within"}
        if "window" in given:
            given["window"] = wire.as_window(given["window"], "window")
        given |= {k: [given[k]] for k in ("watch", "drop") if isinstance(given.get(k), str)}
        self._change("PATCH", "", given)

    def erase(self, values: Mapping[str, Any], reason: str | None = None) -> None:
        """Erase context values, such as `{"user": "u-17"}`, from all that the service stores."""
        self._change("POST", "erase", {"values": values, "reason": reason})

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every event so far has been acknowledged by a server, or dropped.

        Raises:
            TimeoutError: That took over `timeout` seconds. The events are still queued.
        """
        if not self._current_worker().flush(wire.as_timeout(timeout)):
            status = self.status()
            cause = status.error or "no server has answered"
            raise TimeoutError(f"{status.buffered:,} events of {self.name!r} are unsent: {cause}")

    def status(self) -> StreamStatus:
        """The cached map's id and age, the counts of unsent and lost events, and any error."""
        worker = self._worker if self._is_closed else self._current_worker()
        cached, buffer, errors = worker.map, worker.buffer, dict(worker.errors)
        age = max(wall_clock() - cached.confirmed, 0.0)
        error = errors.get("events") or errors.get("maps")
        return StreamStatus(cached.id, age, buffer.size, buffer.dropped, error)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}: map {self._worker.map.id}>"

    def _change(self, method: str, route: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        self.flush(_SECONDS_TO_FLUSH)
        with closing(self._connect()) as transport:
            reply = transport.change(method, route, wire.as_json(arguments))
        if warning := reply.get("warning"):
            _log.warning("stream %r is changed, but %s", self.name, warning)
        return reply

    def _forecast(
        self, frozen: FrozenMap, p: ArrayLike, context: Any, segment: Any, model: Any
    ) -> tuple[Any, Any]:
        """The forecasts, and the context that they were made from."""
        if type(frozen) is not ContextMap:  # A fallback may be a plain map.
            return frozen.calibrate(p), context
        try:
            return frozen.calibrate(p, context=context, segment=segment, model=model), context
        except TypeError:
            # Another process may have made a numeric column categorical, by sending an integer.
            context, names = wire.without_fractions(context, frozen.columns)
            if not names:
                raise
        for name in set(names) - self._warned_of:
            self._warned_of.add(name)
            _log.warning(
                "stream %r takes fractions in context[%r] as missing: its first values made it a "
                "category. If it is numeric, send it as a float under a new name",
                self.name,
                name,
            )
        return frozen.calibrate(p, context=context, segment=segment, model=model), context

    def _current_worker(self) -> Worker:
        """This process's worker. A forked child starts its own, with an empty buffer."""
        if self._is_closed:
            raise RuntimeError(f"the client of stream {self.name!r} is closed")
        if self._worker.pid != os.getpid():
            with _AFTER_FORK.setdefault(os.getpid(), threading.Lock()):
                if self._worker.pid != os.getpid():
                    self._worker = self._start(self._worker.map)
        return self._worker

    def _close(self) -> Worker:
        """Stop accepting events."""
        worker = self._current_worker()
        self._is_closed = True
        worker.buffer.close()
        return worker


def _result(q: Any, frozen: FrozenMap, goal: str | None, map_id: int | None, with_map: bool) -> Any:
    """A threshold is valid only for its own map's forecasts, so one call returns both."""
    if goal is None:
        return (q, map_id) if with_map else q
    acts = (q if frozen.inputs == "binary" else q.max(axis=-1)) >= threshold_in(frozen, goal)
    return (q, acts, map_id) if with_map else (q, acts)
