"""The client: its settings, opening streams, and flushing them at exit."""

import asyncio
import atexit
import logging
import multiprocessing.util
import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from driftcal.client.events import as_timeout
from driftcal.client.spool import Spool
from driftcal.client.stream import Stream
from driftcal.client.transport import Transport, Unavailable, parse_address
from driftcal.client.worker import CachedMap, Worker, fetch_map
from driftcal.core import checks
from driftcal.core.maps.frozen import FrozenMap

_STREAM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_SECONDS_AT_EXIT = 5.0
_SECONDS_TO_CHANGE = 600.0  # An erasure rewrites the store before it replies.
_OPEN: set["Client"] = set()

_log = logging.getLogger("driftcal.client")


class Client:
    """A client of `driftcal serve` that forecasts locally, and sends events in the background.

    Create one when the process starts, and close it, or use it as a context manager. It may be
    shared by threads, and created before a fork.

    Args:
        urls: One server's address, or several that share a database, in order of preference.
        token: The servers' bearer token.
        spool: A folder in which unsent events and the latest maps survive the process.
            Processes that use the same servers may share one.
        max_buffered: The most unsent events to keep for each stream. Further ones are dropped.
        refresh: Seconds between requests for the map in force.
        timeout: Seconds to wait for a server before trying the next.
        close_timeout: Seconds that `close` waits for the last events to be acknowledged.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        token: str | None = None,
        spool: str | os.PathLike[str] | None = None,
        max_buffered: int = 1_000_000,
        refresh: float = 1.0,
        timeout: float = 5.0,
        close_timeout: float = 60.0,
    ) -> None:
        self._addresses = list(map(parse_address, [urls] if isinstance(urls, str) else urls))
        if not self._addresses:
            raise ValueError("urls is empty: give at least one server's address")
        self._token = token and token.strip()
        if self._token and not self._token.isprintable():
            raise ValueError("the token has a control character in it")
        self._folder = None if spool is None else Path(spool).resolve()
        self._capacity = checks.check_count(max_buffered, "max_buffered", 1)
        self._refresh = checks.check_real(refresh, "refresh", 0.001, 86_400)
        self._timeout = checks.check_real(timeout, "timeout", 0.001, 86_400)
        self._close_timeout = checks.check_real(close_timeout, "close_timeout", 0, 86_400)
        self._streams: dict[str, Stream] = {}
        self._lock = threading.Lock()
        _OPEN.add(self)

    def stream(self, name: str, *, fallback: FrozenMap | None = None) -> Stream:
        """Open an existing stream of the service. The first call waits to fetch its map.

        If no server answers, the stream starts from the spool's latest map, or else `fallback`.

        Raises:
            LookupError: There is no such stream.
            PermissionError: The token is wrong.
            ConnectionError: No server answers, and there is no map to start from.
        """
        if self not in _OPEN:
            raise RuntimeError("the client is closed")
        if name in self._streams:
            return self._streams[name]
        if not _STREAM_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a stream's name: use letters, digits and . _ -")
        spool = Spool(self._folder / name) if self._folder else None
        cached = self._first_map(name, spool, fallback)

        def start(cached: CachedMap) -> Worker:
            return Worker(name, self._transport(name), cached, spool, self._capacity, self._refresh)

        def connect() -> Transport:
            timeout = max(self._timeout, _SECONDS_TO_CHANGE)
            return Transport(self._addresses, name, self._token, timeout)

        with self._lock:
            if name not in self._streams:
                self._streams[name] = Stream(name, start, cached, connect)
            return self._streams[name]

    def flush(self, timeout: float | None = None) -> None:
        """Call `Stream.flush` on every stream, within one overall `timeout`."""
        start, timeout = time.monotonic(), as_timeout(timeout)
        for stream in list(self._streams.values()):
            stream.flush(None if timeout is None else max(start + timeout - time.monotonic(), 0))

    def close(self) -> None:
        """Flush and stop. Events that cannot be sent in time stay in the spool, if there is one.

        Raises:
            TimeoutError: Some were neither acknowledged nor spooled, and are lost.
        """
        self._close(self._close_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<Client of {', '.join(address.geturl() for address in self._addresses)}>"

    def _transport(self, name: str) -> Transport:
        return Transport(self._addresses, name, self._token, self._timeout)

    def _first_map(self, name: str, spool: Spool | None, fallback: FrozenMap | None) -> CachedMap:
        deadline = time.monotonic() + self._timeout
        with closing(self._transport(name)) as transport:
            while True:
                try:
                    return fetch_map(transport, None, spool)
                except Unavailable as failure:
                    if failure.status == 404:
                        raise LookupError(str(failure)) from None
                    if failure.status in (401, 403):
                        raise PermissionError(str(failure)) from None
                    if cached := _offline_map(spool, fallback):
                        _log.warning("stream %r starts from an old map: %s", name, failure)
                        return cached
                    if failure.status == 200 or time.monotonic() + transport.wait > deadline:
                        raise ConnectionError(f"no map of {name!r}: {failure}") from None
                time.sleep(transport.wait)

    def _close(self, timeout: float) -> None:
        with self._lock:
            if self not in _OPEN:
                return
            _OPEN.remove(self)
        deadline, lost = time.monotonic() + timeout, 0
        for name, worker in [(name, each._close()) for name, each in self._streams.items()]:
            buffer = worker.buffer
            worker.flush(max(deadline - time.monotonic(), 0))
            worker.stop()
            if buffer.size:
                lost += (unsaved := buffer.n_only_in_memory())
                if unsaved:
                    buffer.count_dropped(unsaved, "the client closed before they could be sent")
                if spooled := buffer.size - unsaved:
                    _log.warning("stream %r leaves %d unsent events in the spool", name, spooled)
            if buffer.dropped:
                _log.warning("stream %r dropped %d events in all", name, buffer.dropped)
        if lost:
            raise TimeoutError(f"{lost:,} events are lost: no server took them in {timeout:g} s")


def _offline_map(spool: Spool | None, fallback: FrozenMap | None) -> CachedMap | None:
    try:
        if saved := spool and spool.read_map():
            map_id, text, confirmed = saved
            return CachedMap(FrozenMap.from_json(text), map_id, "", confirmed)
    except (OSError, ValueError, LookupError, TypeError) as error:
        _log.warning("the map in the spool is unusable: %r", error)
    return None if fallback is None else CachedMap(fallback)


@atexit.register
def _close_all() -> None:
    for client in list(_OPEN):
        with suppress(TimeoutError):  # It has been logged.
            client._close(min(client._close_timeout, _SECONDS_AT_EXIT))


def _close_with_worker(_: object = None) -> None:
    """A forked worker of `multiprocessing` ends without `atexit`, but does run these."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _resume_in_child() -> None:
    """Start polling for maps at the fork, and not only at the child's first forecast."""
    for client in list(_OPEN):
        client._lock = threading.Lock()
        for stream in client._streams.values():
            stream._current_worker()


_close_with_worker()
multiprocessing.util.register_after_fork(Client, _close_with_worker)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
