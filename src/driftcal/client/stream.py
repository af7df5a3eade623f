"""One stream, as a model server uses it."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import time as wall_clock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from driftcal.client import events as wire
from driftcal.client.courier import Courier, KnownMap
from driftcal.client.servers import Servers
from driftcal.client.steering import Steering
from driftcal.core import checks
from driftcal.core.maps.context_map import ContextMap, threshold_in
from driftcal.core.maps.frozen import FrozenMap

_MAX_CLASSES = 1000
_MASKED = float(np.finfo(float).min)  # JSON has no -inf, the logit of a class that is ruled out.
_AFTER_FORK: dict[int, threading.Lock] = {}  # By process, so that no child inherits one locked.

_log = logging.getLogger("driftcal.client")


@dataclass(frozen=True)
class StreamStatus:
    """How a stream stands in this process.

    Attributes:
        map_id: The map that forecasts come from. None for a fallback.
        map_age: Seconds since a server last said that this map was in force.
        buffered: Events that no server has acknowledged yet.
        dropped: Events that no server will ever get, or that came too late to count.
        error: Why events or maps are not getting through, if they are not.
    """

    map_id: int | None
    map_age: float
    buffered: int
    dropped: int
    error: str | None


class Stream(Steering):
    """Made by `Client.stream`. Only `flush` and changes wait. Any thread may call any method."""

    def __init__(
        self,
        name: str,
        start: Callable[[KnownMap], Courier],
        known: KnownMap,
        connect: Callable[[], Servers],
    ) -> None:
        self.name, self._start, self._connect = name, start, connect
        self._courier, self._is_closed = start(known), False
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
        """Forecast from the latest map, and queue what was served for the service to learn from.

        The arguments are those of `LiveCalibrator.issue`.

        Returns:
            The forecasts. With a `goal`, whether each reaches its cut-off comes next, and with
            `with_map`, last, the id of the map that both came from.
        """
        courier = self._running()
        frozen, map_id, _, _ = courier.map
        q, context = self._forecast(frozen, p, context, segment, model)
        result = _result(q, frozen, goal, map_id, with_map)
        if type(q) is float and (type(ids) is str or type(ids) is int):
            events = [{"id": wire.as_id(ids), "p": float(p), "q": q}]  # type: ignore[arg-type]
        else:
            events = wire.as_events(ids)
            shape = (-1,) if frozen.inputs == "binary" else (-1, np.shape(q)[-1])
            scores = np.maximum(checks.as_floats(p, "p"), _MASKED)
            wire.add_rows(events, "p", scores.reshape(shape).tolist())
            wire.add_rows(events, "q", np.reshape(q, shape).tolist())
        self._stamp(events, time)
        if segment is not None or model is not None:
            wire.add_names(events, "segment", segment)
            wire.add_names(events, "model", model)
        if context is not None:
            wire.add_context(events, context, getattr(frozen, "columns", {}))
        if not (window is sample_weight is sampling_weight is None):
            wire.add(events, "window", window, wire.as_window)
            wire.add(events, "sample_weight", sample_weight, wire.as_repeats)
            wire.add(events, "sampling_weight", sampling_weight, wire.as_weight)
        courier.outbox.add("served", events)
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
        """What `issue` would return. Nothing is queued."""
        frozen, map_id, _, _ = self._running().map
        q, _ = self._forecast(frozen, p, context, segment, model)
        return _result(q, frozen, goal, map_id, with_map)

    def explain(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> dict[str, Any]:
        """The factors on the odds that make up the latest map's correction."""
        frozen = self._running().map.frozen
        if type(frozen) is not ContextMap:
            return frozen.explain(p)
        _, context = self._forecast(frozen, p, context, segment, model)
        return frozen.explain(p, context=context, segment=segment, model=model)

    def resolve(self, ids: Any, y: ArrayLike, *, time: Any = None, revise: bool = False) -> None:
        """Queue outcomes. The arguments are those of `LiveCalibrator.resolve`."""
        courier, events = self._running(), wire.as_events(ids)
        if courier.map.frozen.inputs == "binary":
            wire.add_rows(events, "y", checks.check_outcomes(y, "y").tolist())
        else:
            wire.add_rows(events, "y", checks.check_classes(y, "y", None, _MAX_CLASSES).tolist())
        self._stamp(events, time)
        courier.outbox.add("revisions" if revise else "outcomes", events)

    def decide(self, ids: Any, *, observed: ArrayLike, propensity: ArrayLike = 1.0) -> None:
        """Queue decisions. The arguments are those of `LiveCalibrator.decide`."""
        courier, events = self._running(), wire.as_events(ids)
        if observed is None:
            raise ValueError("observed is None: it must be True or False")
        wire.add(events, "observed", observed, wire.as_flag)
        wire.add(events, "propensity", propensity, wire.as_chance)
        courier.outbox.add("decisions", events)

    def flush(self, timeout: float | None = None) -> None:
        """Return once a server has acknowledged every event so far that was not dropped.

        Raises:
            TimeoutError: That took over `timeout` seconds. The events are still queued.
        """
        if not self._running().flush(wire.as_timeout(timeout)):
            status = self.status()
            cause = status.error or "no server has answered"
            raise TimeoutError(f"{status.buffered:,} events of {self.name!r} are unsent: {cause}")

    def status(self) -> StreamStatus:
        """The map's id and age, and what has become of the events."""
        courier = self._courier if self._is_closed else self._running()
        known, outbox, errors = courier.map, courier.outbox, dict(courier.errors)
        age = max(wall_clock() - known.confirmed, 0.0)
        error = errors.get("events") or errors.get("maps")
        return StreamStatus(known.id, age, outbox.size, outbox.dropped, error)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}: map {self._courier.map.id}>"

    def _forecast(
        self, frozen: FrozenMap, p: ArrayLike, context: Any, segment: Any, model: Any
    ) -> tuple[Any, Any]:
        """The forecasts, and the context that they were made from."""
        if type(frozen) is not ContextMap:  # A fallback may be a plain map.
            return frozen.calibrate(p), context
        try:
            return frozen.calibrate(p, context=context, segment=segment, model=model), context
        except TypeError:
            # Any process may have made an amount a category, by sending a whole number first.
            context, names = wire.without_fractions(context, frozen.columns)
            if not names:
                raise
        for name in set(names) - self._warned_of:
            self._warned_of.add(name)
            _log.warning(
                "stream %r takes fractions in context[%r] as missing: its first values made it a "
                "category. If it is an amount, send it as a float under a new name",
                self.name,
                name,
            )
        return frozen.calibrate(p, context=context, segment=segment, model=model), context

    def _running(self) -> Courier:
        """This process's courier. A forked child leaves its parent's events to the parent."""
        if self._is_closed:
            raise RuntimeError(f"the client of stream {self.name!r} is closed")
        if self._courier.pid != os.getpid():
            with _AFTER_FORK.setdefault(os.getpid(), threading.Lock()):
                if self._courier.pid != os.getpid():
                    self._courier = self._start(self._courier.map)
        return self._courier

    def _close(self) -> Courier:
        """Take no more events."""
        courier = self._running()
        self._is_closed = True
        courier.outbox.seal()
        return courier

    @staticmethod
    def _stamp(events: list[dict[str, Any]], time: Any) -> None:
        if time is None:
            now = wall_clock()
            for event in events:
                event["time"] = now
        else:
            wire.add(events, "time", time, wire.as_time)


def _result(q: Any, frozen: FrozenMap, goal: str | None, map_id: int | None, with_map: bool) -> Any:
    """A cut-off holds only for its own map's forecasts, so one call gives both."""
    if goal is None:
        return (q, map_id) if with_map else q
    acts = (q if frozen.inputs == "binary" else q.max(axis=-1)) >= threshold_in(frozen, goal)
    return (q, acts, map_id) if with_map else (q, acts)
