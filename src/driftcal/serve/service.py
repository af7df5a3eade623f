"""The life cycle of one server's streams: creation, requests, snapshots, deletion, shutdown."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from driftcal.core.state.saveable import State
from driftcal.serve import calibrators, snapshots
from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.events import Kind, read_events
from driftcal.serve.leases import Leases
from driftcal.serve.limits import MAX_STREAMS
from driftcal.serve.publishing import KEEP_DAYS, Publisher, pin_conflict
from driftcal.serve.store.base import Store, StoreError
from driftcal.serve.store.schema import Action, Lease
from driftcal.serve.stream import Reply, Stream
from driftcal.serve.writer import HeldStream

_HEARTBEAT = 0.25
_RENEWALS_PER_LEASE = 10
_SNAPSHOT_RETRY = 30.0
_SECONDS_TO_STOP = 1.0  # No snapshot starts after this. The other logs are replayed at startup.

_log = logging.getLogger(__name__)


class Service:
    """The streams that one server holds. For any other, its methods raise `StreamNotHeld`."""

    def __init__(
        self,
        store: Store,
        wall_clock: Callable[[], float] = time.time,
        keep_maps: float = KEEP_DAYS,
    ) -> None:
        self.store, self.wall_clock = store, wall_clock
        self.leases = Leases(store, wall_clock, self._load)
        self._writer = self.leases.writer
        self._publisher = Publisher(store, self._writer, wall_clock, keep_maps)
        self._creation_lock = asyncio.Lock()  # So that a lease renewal waits for one at most.
        try:
            self.leases.start()
            self._unpurged = store.unpurged()
        except StoreError as error:
            raise OSError(f"cannot read {store.location}: {error}") from None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the writer and the background jobs. On exit, snapshot the longest logs."""
        await self.leases.renew()
        is_stopping, has_stopped = asyncio.Event(), asyncio.Event()
        renewal = min(self.store.lease_seconds / _RENEWALS_PER_LEASE, 1)
        writer = asyncio.create_task(self._writer.run())
        renewer = asyncio.create_task(_repeat(self.leases.renew, renewal, has_stopped))
        publisher = asyncio.create_task(
            _repeat(self._publisher.publish_due, _HEARTBEAT, is_stopping)
        )
        maintenance = [
            asyncio.create_task(_repeat(job, _HEARTBEAT, is_stopping))
            for job in (self._tick, self._compact_logs)
        ]
        try:
            yield
        finally:
            self.leases.is_stopping = True
            is_stopping.set()
            publisher.cancel()
            await asyncio.gather(*maintenance)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            costs = {h: h.stream.replay_cost for h in self._writer.held.values() if h.stream}
            for held in sorted(costs, key=costs.__getitem__, reverse=True):
                if costs[held] and time.monotonic() < deadline:
                    await self._try_snapshot(held)
            self._writer.stop()
            has_stopped.set()
            await asyncio.gather(writer, renewer)
            self.leases.stop()

    @property
    def write_error(self) -> str | None:
        """Why writes are being rejected, if they are."""
        return self._writer.write_error or self.leases.write_error

    def unloadable(self) -> list[str]:
        """The streams that this server holds, and has failed to load."""
        return sorted(name for name, held in self._writer.held.items() if held.load_error)

    def names(self) -> list[str]:
        """The streams that this server holds."""
        return list(self._writer.held)

    def reading(self, name: str) -> AbstractAsyncContextManager[Stream]:
        """Exclusive access to a stream with no uncommitted changes. Its requests wait meanwhile."""
        return self._writer.borrow(self.leases.held(name))

    async def submit(self, name: str, kind: Kind, body: bytes) -> Reply:
        """Apply a request's events, and return the response once they are committed."""
        held = self.leases.held(name)
        if (stream := held.stream) is None:
            async with self._writer.borrow(held) as stream:  # Waits until it is loaded.
                pass
        reply: Reply = await self._writer.submit(held, read_events(kind, body, stream.live))
        return reply

    async def create(self, stream: Stream) -> bool:
        """Add a stream, and hold it. Returns False if its name is taken."""
        async with self._creation_lock, self.leases.lock:
            if lease := await asyncio.to_thread(self._create, stream):
                self.leases.add(lease).set_loaded(stream)
            return lease is not None

    async def delete(self, name: str) -> None:
        """Delete a stream. Its rows are purged in the background."""
        held = self.leases.held(name)
        async with self.leases.lock:
            await asyncio.to_thread(self.store.delete, held.lease)
            self.leases.drop(name)
        self._unpurged.append(name)

    async def pin(self, name: str, map_id: int | None, reason: str | None) -> Reply:
        """Keep a map in force, or with None follow the latest again."""
        return await self._publisher.pin(self.leases.held(name), map_id, reason)

    async def apply_action(self, name: str, action: Action, arguments: Any) -> Reply:
        """Apply and commit an operator's action. It blocks only that stream."""
        held = self.leases.held(name)
        async with self._writer.borrow(held) as stream:
            return await self._writer.commit(
                held, stream, lambda: stream.apply_action(action, arguments, self.wall_clock())
            )

    async def apply_and_publish(self, name: str, action: Action, arguments: Any) -> Reply:
        """Commit an action that changes the map, and publish the new map at once."""
        reply, held = await self.apply_action(name, action, arguments), self.leases.held(name)
        await (self._snapshot(held) if action == "erase" else self._publisher.publish_now(held))
        async with self._writer.borrow(held) as stream:
            if warnings := list(filter(None, [reply.get("warning"), pin_conflict(stream)])):
                reply["warning"] = "; ".join(warnings)
            in_force = stream.in_force.activation.to_dict()
            return reply | {"settings": stream.settings, "in_force": in_force}

    async def state(self, name: str) -> State:
        """A copy of any stream. One that is held elsewhere is rebuilt from the store."""
        with suppress(StreamNotHeld):
            async with self.reading(name) as stream:
                return await asyncio.to_thread(stream.state)
        return await asyncio.to_thread(lambda: snapshots.load(name, self.store).state())

    def _create(self, stream: Stream) -> Lease | None:
        file, stream.snapshot_size = snapshots.as_file(stream.state())
        with file, self.store.transaction():
            if lease := self.store.create(stream.name):
                if len(self.store.names()) > MAX_STREAMS:
                    detail = f"there are already {MAX_STREAMS:,} streams: delete one"
                    raise RequestError(429, detail)
                self.store.write_snapshot(lease, 0, file)
                self._publisher.attach(stream, lease, is_new=True)
        return lease

    def _load(self, lease: Lease) -> Stream:
        self.store.require(lease)
        stream = snapshots.load(lease.name, self.store)
        calibrators.warm_up(stream.inputs)
        self._publisher.attach(stream, lease)
        return stream

    async def _tick(self) -> None:
        self._writer.request_tick()

    async def _compact_logs(self) -> None:
        for held in list(self._writer.held.values()):
            is_due = held.stream and held.stream.needs_snapshot
            if is_due and time.monotonic() >= held.next_snapshot and not self.leases.is_stopping:
                await self._try_snapshot(held)
        with suppress(StoreError):  # The next round tries again.
            while self._unpurged and not self.leases.is_stopping:
                await asyncio.to_thread(self.store.purge, self._unpurged[0])
                del self._unpurged[0]

    async def _try_snapshot(self, held: HeldStream) -> None:
        try:
            if not held.snapshot_lock.locked():
                await self._snapshot(held)
        except (StreamNotHeld, RequestError):
            return
        except Exception as error:
            _log.warning("cannot snapshot stream %r: %r", held.lease.name, error)
            held.next_snapshot = time.monotonic() + _SNAPSHOT_RETRY

    async def _snapshot(self, held: HeldStream) -> None:
        """Replace a stream's log by a snapshot. Its requests wait only while it is copied.

        An erasure is applied to the stored maps before it leaves the log, so no crash can lose it.
        """
        async with held.snapshot_lock:
            async with self._writer.borrow(held) as stream:
                number, cost, last_call = stream.n_calls, stream.replay_cost, stream.last_call
                erasures = list(stream.pending_erasures)
                state = [await asyncio.to_thread(stream.state)]
            if erasures:
                await self._publisher.erase(held, stream, erasures)
            # The thread has the only reference, so that the copy is freed off the loop too.
            size = await asyncio.to_thread(lambda: self._save(held.lease, number, state.pop()))
            stream.snapshot_size, stream.snapshot_time = size, last_call
            stream.replay_cost -= cost
            if erasures:
                await asyncio.to_thread(self.store.vacuum)
                del stream.pending_erasures[: len(erasures)]

    def _save(self, lease: Lease, number: int, state: State) -> int:
        file, size = snapshots.as_file(state)
        del state
        with file:
            if self.store.head(lease.name)[0] < number:  # Otherwise the last attempt did commit.
                self.store.write_snapshot(lease, number, file)
        self.store.purge(lease.name)
        return size


async def _repeat(job: Callable[[], Awaitable[None]], seconds: float, until: asyncio.Event) -> None:
    while not until.is_set():
        try:
            await job()
        except Exception:  # One failure must not end the job.
            _log.exception("%s failed", job.__name__)
        with suppress(TimeoutError):
            await asyncio.wait_for(until.wait(), seconds)
