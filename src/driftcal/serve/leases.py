"""Which streams this server holds. It renews their leases, and takes over expired ones."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.store.base import LeaseLost, Ownership, Store, StoreError
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import Stream
from driftcal.serve.writer import HeldStream, Writer

_RETRY_STORE, _RETRY_CORRUPT = 0.25, 30.0

_log = logging.getLogger(__name__)


class Leases:
    """Keeps the writer's streams consistent with the leases in the store.

    Attributes:
        holders: Each stream's server at the last renewal, or None if its lease had expired.
        write_error: Why leases cannot be renewed, if they cannot.
        lock: Taken to add or drop a stream, so that a renewal with older data cannot undo that.
    """

    def __init__(
        self, store: Store, wall_clock: Callable[[], float], load: Callable[[Lease], Stream]
    ) -> None:
        self._store, self._load = store, load
        self.writer = Writer(store, wall_clock, self._reload)
        self.holders: dict[str, int | None] = {}
        self.write_error: str | None = None
        self.lock = asyncio.Lock()
        self.is_stopping = False
        self._valid_until = 0.0
        self._expired_last_time: set[Lease] = set()
        self._thread = ThreadPoolExecutor(1, "leases")  # Its own, so that no other work delays it.
        self._loaders: dict[HeldStream, asyncio.Task[None]] = {}
        self._loading = asyncio.Semaphore(2)

    def start(self) -> None:
        """Load all streams now, if the store is exclusive to this server. This blocks."""
        if self._store.lease_seconds == math.inf:
            for ownership in self._renew_and_claim().values():
                self.add(ownership.lease).set_loaded(self._load(ownership.lease))
            self._valid_until = math.inf

    def held(self, name: str) -> HeldStream:
        """A stream whose lease is valid. A process that was paused must first renew it."""
        if (held := self.writer.held.get(name)) is None or time.monotonic() > self._valid_until:
            raise StreamNotHeld(name)
        return held

    def add(self, lease: Lease) -> HeldStream:
        """Start holding a stream, which is not loaded yet."""
        self.drop(lease.name)
        held = self.writer.held[lease.name] = HeldStream(lease)
        self.holders[lease.name] = self._store.server
        return held

    def drop(self, name: str) -> None:
        """Stop holding a stream. Its queued requests are forwarded."""
        self.holders.pop(name, None)
        if held := self.writer.held.pop(name, None):
            held.stream = None
            held.fail_requests(StreamNotHeld(name))

    async def renew(self) -> None:
        """Renew the leases, drop the streams that were lost, and load those that were gained."""
        if self._valid_until == math.inf:
            return
        async with self.lock:
            started = time.monotonic()
            try:
                owners = await asyncio.wrap_future(self._thread.submit(self._renew_and_claim))
            except StoreError as error:
                if not self.write_error:
                    _log.error("cannot renew leases: %s", error)
                self.write_error = f"the store failed: {error}"
                return
            owned = {each.lease for each in owners.values() if each.holder == self._store.server}
            known = {held.lease for held in self.writer.held.values()}
            for lease in known - owned:
                _log.warning("stream %r is no longer held here", lease.name)
                self.drop(lease.name)
            for lease in owned - known:
                _log.info("taking over stream %r", lease.name)
                self._reload(self.add(lease))
            self.holders = {name: each.holder for name, each in owners.items()}
            self._valid_until, self.write_error = started + self._store.lease_seconds, None

    def _renew_and_claim(self) -> dict[str, Ownership]:
        """Renew, take over a fair share of the expired leases, and return every stream's owner."""
        store = self._store
        store.renew()
        owners = store.ownerships()
        expired = [each.lease for each in owners.values() if each.holder is None]
        if expired and not self.is_stopping:
            share = math.ceil(len(owners) / max(len(store.servers()), 1))
            n_wanted = share - sum(each.holder == store.server for each in owners.values())
            # Another server may not take its share, so take any that is still expired.
            wanted = [lease for lease in expired if lease in self._expired_last_time]
            for lease in store.take_over({*wanted, *expired[: max(n_wanted, 0)]}):
                owners[lease.name] = Ownership(lease, store.server)
        self._expired_last_time = set(expired)
        return owners

    def _reload(self, held: HeldStream) -> None:
        held.stream = None
        if held not in self._loaders:
            self._loaders[held] = asyncio.create_task(self._load_with_retries(held))

    async def _load_with_retries(self, held: HeldStream) -> None:
        name = held.lease.name
        while held.stream is None and self.writer.held.get(name) is held:
            try:
                async with self._loading:
                    stream = await asyncio.to_thread(self._load, held.lease)
            except LeaseLost:
                if self.writer.held.get(name) is held:
                    self.drop(name)
            except Exception as error:
                is_transient = isinstance(error, StoreError)
                if not is_transient:
                    _log.error("%s", error, exc_info=not isinstance(error, ValueError))
                held.fail_requests(RequestError(503, f"stream {name!r} cannot be loaded: {error}"))
                await asyncio.sleep(_RETRY_STORE if is_transient else _RETRY_CORRUPT)
            else:
                if self.writer.held.get(name) is held:
                    held.set_loaded(stream)
                    self.writer.schedule(held)
        del self._loaders[held]

    def stop(self) -> None:
        """Cancel loading."""
        for loader in self._loaders.values():
            loader.cancel()
        self._thread.shutdown()
