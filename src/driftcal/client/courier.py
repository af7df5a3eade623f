"""The background work of one stream in one process: batches go out, and maps come in."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from driftcal.client.outbox import BATCH_EVENTS, Outbox
from driftcal.client.servers import Servers, Unanswered
from driftcal.client.spool import Spool
from driftcal.core.maps.frozen import FrozenMap

_PACK_EVERY = 0.25
_ROUTES = {"revisions": "outcomes"}

_log = logging.getLogger("driftcal.client")


class KnownMap(NamedTuple):
    """A map, its id and entity tag, and when a server last said that it was in force."""

    frozen: FrozenMap
    id: int | None = None
    tag: str = ""
    confirmed: float = -math.inf


def fetch_map(servers: Servers, known: KnownMap | None, spool: Spool | None) -> KnownMap:
    """The map in force.

    Raises:
        Unanswered: No server gave one that this release can read.
    """
    reply = servers.request("maps/current", tag=known.tag if known else "")
    if known and reply.status == 304:
        if spool:
            with suppress(OSError):  # The copy then seems older than it is.
                spool.confirm_map()
        return known._replace(confirmed=time.time())
    try:
        frozen, map_id = FrozenMap.from_json(reply.body), int(reply.headers.get("Driftcal-Map", ""))
    except ValueError as error:
        raise Unanswered(f"the server's map is unusable: {error}", reply.status) from None
    if spool:
        try:
            spool.write_map(map_id, reply.body.decode())
        except OSError as error:
            _log.warning("map %d is kept in memory only: %s", map_id, error)
    return KnownMap(frozen, map_id, reply.headers.get("ETag", ""), time.time())


class Courier:
    """Runs on a thread, and with a spool on a second, so that no network delays writing to it.

    Attributes:
        errors: Why "maps" are not arriving, and why "events" are not leaving.
    """

    def __init__(
        self,
        name: str,
        servers: Servers,
        known: KnownMap,
        spool: Spool | None,
        capacity: int,
        refresh: float,
    ) -> None:
        self._name, self._servers, self._spool, self._refresh = name, servers, spool, refresh
        self.map, self.outbox, self.pid = known, Outbox(name, capacity, spool), os.getpid()
        self.errors: dict[str, str] = {}
        self._wake, self._is_stopped = threading.Event(), threading.Event()
        self._next_fetch = time.monotonic() + refresh
        for work in (self._run, self._keep_spooling) if spool else (self._run,):
            threading.Thread(target=work, name=f"driftcal {name}", daemon=True).start()

    def flush(self, timeout: float | None) -> bool:
        """Whether all events so far have left in time."""
        mark = self.outbox.pack()
        self._wake.set()
        return self.outbox.wait_for(mark, timeout)

    def stop(self) -> None:
        """End the threads, once any request is over."""
        self._is_stopped.set()
        self._wake.set()
        self.outbox.abandon()

    def _keep_spooling(self) -> None:
        while not self._is_stopped.wait(_PACK_EVERY):
            self.outbox.pack()

    def _run(self) -> None:
        while not self._is_stopped.is_set():
            self._wake.clear()
            if time.monotonic() >= self._next_fetch and not self._servers.wait:
                self._try("maps", self._fetch)
                # Maps and events take turns, so that neither's failures starve the other.
                self._next_fetch = time.monotonic() + self._servers.wait + self._refresh
            is_busy = self._try("events", self._send_next)
            self.outbox.log_dropped()
            if self.outbox.n_loose >= BATCH_EVENTS:
                self.outbox.pack()
            elif not is_busy:
                self._wake.wait(min(self._servers.wait or math.inf, _PACK_EVERY, self._refresh))
                if "events" not in self.errors:  # In an outage, let the batches fill up.
                    self.outbox.pack()
        self._servers.close()

    def _try(self, what: str, work: Callable[[], bool]) -> bool:
        """Do some work, and log when it begins to fail and when it recovers."""
        try:
            has_worked = work()
        except Exception as error:  # The thread must outlive anything, or the map would go stale.
            if what not in self.errors:
                message = "stream %r cannot exchange %s, and keeps answering from map %s: %s"
                is_foreseen = isinstance(error, OSError)
                _log.warning(
                    message, self._name, what, self.map.id, error, exc_info=not is_foreseen
                )
            self.errors[what] = str(error)
            return False
        if self.errors.pop(what, None):
            _log.info("stream %r exchanges %s again", self._name, what)
        return has_worked

    def _fetch(self) -> bool:
        self.map = fetch_map(self._servers, self.map, self._spool)
        return True

    def _send_next(self) -> bool:
        if (first := self.outbox.first()) is None:
            return False
        batch, body = first
        route, refused = _ROUTES.get(batch.kind, batch.kind), []
        while (reply := self._servers.request(route, body)).status == 422:
            if (row := reply.json().get("event")) is None:
                break
            request = json.loads(body)  # One bad event must not cost the others.
            del request["events"][row]
            body = json.dumps(request, ensure_ascii=False).encode()
            refused.append(reply.json()["detail"])
        answer = reply.json()
        if reply.status not in (200, 409):
            refused = [answer.get("detail", f"status {reply.status}")] * batch.size
        if refused:
            self.outbox.count_dropped(len(refused), f"the server refused them: {refused[0]}")
        if answer.get("expired"):
            self.outbox.count_dropped(answer["expired"], "their window ended before they arrived")
        if batch.kind == "decisions" and answer.get("unknown"):  # An unknown outcome is held.
            self.outbox.count_dropped(answer["unknown"], "they decide on unknown forecasts")
        self.outbox.remove_first()
        return True
