"""The calls of a client that change a stream for all of its users."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlencode

import numpy as np

from driftcal.client import events as wire
from driftcal.client.servers import Servers

_SECONDS_TO_FLUSH = 60.0

_log = logging.getLogger("driftcal.client")


class Steering(ABC):
    """Each call takes the arguments of `LiveCalibrator`'s, and waits until it is committed.

    It first flushes this process's events. Forecasts follow it within the client's `refresh`.

    Raises:
        ValueError: The service has refused it, and nothing has changed.
        ConnectionError: No server has answered. It may have been made all the same.
    """

    name: str
    _connect: Callable[[], Servers]

    def exclude(
        self, since: Any = None, until: Any = None, where: Any = None, reason: str | None = None
    ) -> int:
        """Learn nothing from the forecasts issued in a span. Returns the exclusion's id."""
        ends = {"since": since, "until": until}
        span = {end: wire.as_time(time, end) for end, time in ends.items() if time is not None}
        reply = self._change("POST", "exclusions", {**span, "where": where, "reason": reason})
        return int(reply["exclusion"]["id"])

    def withdraw(self, exclusion: int, reason: str | None = None) -> None:
        """End an exclusion, given its id."""
        query = f"?{urlencode({'reason': reason})}" if reason else ""
        self._change("DELETE", f"exclusions/{exclusion:d}{query}", None)

    def configure(self, **settings: Any) -> None:
        """Change the stream's settings. It keeps its open forecasts."""
        given = {k: v for k, v in settings.items() if v is not None or k == "odds_within"}
        if "window" in given:
            given["window"] = wire.as_window(given["window"], "window")
        given |= {k: [given[k]] for k in ("watch", "drop") if isinstance(given.get(k), str)}
        self._change("PATCH", "", given)

    def erase(self, values: Mapping[str, Any], reason: str | None = None) -> None:
        """Remove a value of each of some categories from all that the service keeps."""
        self._change("POST", "erase", {"values": values, "reason": reason})

    @abstractmethod
    def flush(self, timeout: float | None = None) -> None:
        """Return once a server has acknowledged every event so far."""

    def _change(self, method: str, route: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        self.flush(_SECONDS_TO_FLUSH)
        with closing(self._connect()) as servers:
            reply = servers.change(method, route, _plain(arguments))
        if warning := reply.get("warning"):
            _log.warning("stream %r is changed, but %s", self.name, warning)
        return reply


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple | set | frozenset) else value
