"""The background worker of one stream in one process. It sends batches, and polls for maps."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from driftcal.client.buffer import BATCH_EVENTS, EventBuffer
from driftcal.client.spool import Spool
from driftcal.client.transport import Transport, Unavailable
from driftcal.core.maps.frozen import FrozenMap

_PACK_INTERVAL = 0.25
_ROUTES = {"revisions": "outcomes"}

_log = logging.getLogger("driftcal.client")


class CachedMap(NamedTuple):
    """A map, its id and ETag, and when a server last confirmed that it was in force."""

    frozen: FrozenMap
    id: int | None = None
    etag: str = ""
    confirmed: float = -math.inf


def fetch_map(transport: Transport, cached: CachedMap | None, spool: Spool | None) -> CachedMap:
    """The map in force.

    Raises:
        Unanswered: No server gave one that this release can read.
    """
    reply = transport.get_map(cached.etag if cached else "")
    if cached and reply.status == 304:
        if spool:
            with suppress(OSError):  # The copy then seems older than it is.
                spool.confirm_map()
        return cached._replace(confirmed=time.time())
    try:
        frozen, map_id = FrozenMap.from_json(reply.body), int(reply.headers.get("Driftcal-Map", ""))
    except ValueError as error:
        raise Unavailable(f"the server's map is unusable: {error}", reply.status) from None
    if spool:
        try:
            spool.write_map(map_id, reply.body.decode())
        except OSError as error:
            _log.warning("map %d is kept in memory only: %s", map_id, error)
    return CachedMap(frozen, map_id, reply.headers.get("ETag", ""), time.time())


class Worker:
    """Runs on a thread. A second one writes to any spool, so that the network cannot delay that.

    Attributes:
        errors: The current errors of fetching "maps" and of sending "events", if any.
    """

    def __init__(
        self,
        name: str,
        transport: Transport,
        cached: CachedMap,
        spool: Spool | None,
        capacity: int,
        refresh: float,
    ) -> None:
        self._name, self._transport, self._spool, self._refresh = name, transport, spool, refresh
        self.map, self.buffer, self.pid = cached, EventBuffer(name, capacity, spool), os.getpid()
        self.errors: dict[str, str] = {}
        self._wake, self._is_stopped = threading.Event(), threading.Event()
        self._next_fetch = time.monotonic() + refresh
        for work in (self._run, self._keep_spooling) if spool else (self._run,):
            threading.Thread(target=work, name=f"driftcal {name}", daemon=True).start()

    def flush(self, timeout: float | None) -> bool:
        """Wait until all events so far have been sent. Returns False on timeout."""
        n_batches = self.buffer.pack()
        self._wake.set()
        return self.buffer.wait_for(n_batches, timeout)

    def stop(self) -> None:
        """End the threads, after any request in progress."""
        self._is_stopped.set()
        self._wake.set()
        self.buffer.release_waiters()

    def _keep_spooling(self) -> None:
        while not self._is_stopped.wait(_PACK_INTERVAL):
            self.buffer.pack()

    def _run(self) -> None:
        while not self._is_stopped.is_set():
            self._wake.clear()
            if time.monotonic() >= self._next_fetch and not self._transport.wait:
                self._try("maps", self._fetch)
                # Maps and events take turns, so that neither's failures starve the other.
                self._next_fetch = time.monotonic() + self._transport.wait + self._refresh
            is_busy = self._try("events", self._send_next)
            self.buffer.log_dropped()
            if self.buffer.n_unbatched >= BATCH_EVENTS:
                self.buffer.pack()
            elif not is_busy:
                self._wake.wait(
                    min(self._transport.wait or math.inf, _PACK_INTERVAL, self._refresh)
                )
                if "events" not in self.errors:  # In an outage, let the batches fill up.
                    self.buffer.pack()
        self._transport.close()

    def _try(self, what: str, work: Callable[[], bool]) -> bool:
        """Do some work, and log when it begins to fail and when it recovers."""
        try:
            did_work = work()
        except Exception as error:  # The thread must survive any error, or the map would go stale.
            if what not in self.errors:
                message = "stream %r cannot exchange %s, and keeps answering from map %s: %s"
                is_expected = isinstance(error, OSError)
                _log.warning(
                    message, self._name, what, self.map.id, error, exc_info=not is_expected
                )
            self.errors[what] = str(error)
            return False
        if self.errors.pop(what, None):
            _log.info("stream %r exchanges %s again", self._name, what)
        return did_work

    def _fetch(self) -> bool:
        self.map = fetch_map(self._transport, self.map, self._spool)
        return True

    def _send_next(self) -> bool:
        """Send the oldest batch, if there is one, and count the events that had no effect."""
        if (first := self.buffer.first()) is None:
            return False
        batch, body = first
        route, refused = _ROUTES.get(batch.kind, batch.kind), []
        while (reply := self._transport.post_batch(route, body)).status == 422:
            if (row := reply.json().get("event")) is None:
                break
            request = json.loads(body)  # One bad event must not cost the others.
            del request["events"][row]
            body = json.dumps(request, ensure_ascii=False).encode()
            refused.append(reply.json()["detail"])
        result = reply.json()
        if reply.status not in (200, 409):
            refused = [result.get("detail", f"status {reply.status}")] * batch.size
        if refused:
            self.buffer.count_dropped(len(refused), f"the server refused them: {refused[0]}")
        if result.get("expired"):
            self.buffer.count_dropped(result["expired"], "their window ended before they arrived")
        if batch.kind == "decisions" and result.get("unknown"):  # Unknown outcomes are kept.
            self.buffer.count_dropped(result["unknown"], "they decide on unknown forecasts")
        self.buffer.remove_first()
        return True
