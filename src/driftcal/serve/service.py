"""One server's streams through their life: creation, requests, snapshots, deletion and the stop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from driftcal.core.state.saveable import State
from driftcal.serve import snapshots, starts
from driftcal.serve.events import Kind, read_events
from driftcal.serve.leases import Leases
from driftcal.serve.limits import MAX_STREAMS, Refusal
from driftcal.serve.publishing import KEEP_DAYS, Publisher, conflict_of
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.schema import Action, Lease
from driftcal.serve.stream import Reply, Stream, describe
from driftcal.serve.writer import Held, NotHere

_HEARTBEAT = 0.25
_RENEWALS_PER_LEASE = 10
_SNAPSHOT_RETRY = 30.0
_SECONDS_TO_STOP = 1.0  # No snapshot is begun after this. A log is as safe, only slower to load.

_log = logging.getLogger(__name__)


class Service:
    """The streams that one server holds. For any other, its methods raise `NotHere`."""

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
        self._creating = asyncio.Lock()
        self._next_snapshot: dict[Held, float] = {}
        try:
            self.leases.start()
            self._unswept = store.unswept()
        except StoreError as error:
            raise OSError(f"cannot read {store.place}: {error}") from None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the writer and the chores. A clean stop replaces the longest logs by snapshots."""
        await self.leases.renew()
        is_stopping, has_stopped = asyncio.Event(), asyncio.Event()
        renewal = min(self.store.lease_seconds / _RENEWALS_PER_LEASE, 1)
        writer = asyncio.create_task(self._writer.run())
        renewer = asyncio.create_task(_repeat(self.leases.renew, renewal, has_stopped))
        publisher = asyncio.create_task(
            _repeat(self._publisher.publish_due, _HEARTBEAT, is_stopping)
        )
        chores = [
            asyncio.create_task(_repeat(chore, _HEARTBEAT, is_stopping))
            for chore in (self._beat, self._keep_logs_short)
        ]
        try:
            yield
        finally:
            self.leases.is_leaving = True
            is_stopping.set()
            publisher.cancel()
            await asyncio.gather(*chores)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            weights = {h: h.stream.log_weight for h in self._writer.held.values() if h.stream}
            for held in sorted(weights, key=weights.__getitem__, reverse=True):
                if weights[held] and time.monotonic() < deadline:
                    await self._snapshot(held)
            self._writer.stop()
            has_stopped.set()
            await asyncio.gather(writer, renewer)
            self.leases.stop()

    @property
    def trouble(self) -> str | None:
        """Why writes are being refused, if they are."""
        return self._writer.trouble or self.leases.trouble

    def unloadable(self) -> list[str]:
        """The streams that this server holds, and has failed to load."""
        return sorted(name for name, held in self._writer.held.items() if held.fault)

    def names(self) -> list[str]:
        """The streams that this server holds."""
        return list(self._writer.held)

    def reading(self, name: str) -> AbstractAsyncContextManager[Stream]:
        """A stream, just as the store has it. Its requests wait meanwhile, and no others do."""
        return self._writer.borrow(self.leases.held(name))

    async def submit(self, name: str, kind: Kind, body: bytes) -> Reply:
        """Take a request's events. The reply comes once they are committed."""
        held = self.leases.held(name)
        if (stream := held.stream) is None:
            async with self._writer.borrow(held) as stream:
                pass
        reply: Reply = await self._writer.submit(held, read_events(kind, body, stream.live))
        return reply

    async def create(self, stream: Stream) -> bool:
        """Add a stream, and hold it. Returns False if its name is taken."""
        async with self._creating, self.leases.changing:
            if lease := await asyncio.to_thread(self._create, stream):
                self.leases.add(lease, stream)
            return lease is not None

    async def delete(self, name: str) -> None:
        """Drop a stream, and all that it has learned."""
        held = self.leases.held(name)
        async with self.leases.changing:
            await asyncio.to_thread(self.store.delete, held.lease)
            self.leases.drop(name)
        self._unswept.append(name)

    async def pin(self, name: str, map_id: int | None, reason: str | None) -> Reply:
        """Keep a map in force, or with None follow the latest again."""
        return await self._publisher.pin(self.leases.held(name), map_id, reason)

    async def act(self, name: str, action: Action, arguments: dict[str, Any]) -> Reply:
        """Commit an operator's call. Only that stream waits, however long it takes."""
        held = self.leases.held(name)
        async with self._writer.borrow(held) as stream:
            return await self._writer.commit(
                held, stream, lambda: stream.act(action, arguments, self.wall_clock())
            )

    async def change(self, name: str, action: Action, arguments: dict[str, Any]) -> Reply:
        """The same for a call that changes the map, which is then published at once."""
        reply, held = await self.act(name, action, arguments), self.leases.held(name)
        await (self._replace_log(held) if action == "erase" else self._publisher.publish_now(held))
        async with self._writer.borrow(held) as stream:
            if warnings := list(filter(None, [reply.get("warning"), conflict_of(stream)])):
                reply["warning"] = "; ".join(warnings)
            return reply | {"settings": stream.settings, "in_force": describe(stream.in_force.term)}

    async def state(self, name: str) -> State:
        """A copy of any stream. One that is held elsewhere is rebuilt from the store."""
        with suppress(NotHere):
            async with self.reading(name) as stream:
                return await asyncio.to_thread(stream.state)
        return await asyncio.to_thread(lambda: snapshots.load(name, self.store).state())

    def _create(self, stream: Stream) -> Lease | None:
        file, stream.snapshot_size = snapshots.as_file(stream.state())
        with file, self.store.transaction():
            if lease := self.store.create(stream.name):
                if len(self.store.names()) > MAX_STREAMS:
                    raise Refusal(429, f"there are already {MAX_STREAMS:,} streams: delete one")
                self.store.write_snapshot(lease, 0, file)
                self._publisher.attach(stream, lease, is_new=True)
        return lease

    def _load(self, lease: Lease) -> Stream:
        self.store.require(lease)
        stream = snapshots.load(lease.name, self.store)
        starts.rehearse(stream.inputs)
        self._publisher.attach(stream, lease)
        return stream

    async def _beat(self) -> None:
        self._writer.beat()

    async def _keep_logs_short(self) -> None:
        now = time.monotonic()
        self._next_snapshot = {held: due for held, due in self._next_snapshot.items() if due > now}
        for held in list(self._writer.held.values()):
            is_due = held.stream and held.stream.wants_snapshot and held not in self._next_snapshot
            if is_due and not self.leases.is_leaving:
                await self._snapshot(held)
        with suppress(StoreError):  # The next round tries again.
            while self._unswept and not self.leases.is_leaving:
                await asyncio.to_thread(self.store.sweep, self._unswept[0])
                del self._unswept[0]

    async def _snapshot(self, held: Held) -> None:
        try:
            if not held.saving.locked():
                await self._replace_log(held)
        except (NotHere, LeaseLost, Refusal):
            return
        except Exception as error:
            _log.warning(
                "stream %r keeps its log, for want of a snapshot: %r", held.lease.name, error
            )
            self._next_snapshot[held] = time.monotonic() + _SNAPSHOT_RETRY

    async def _replace_log(self, held: Held) -> None:
        """Only the stream's own requests wait, and only while it is copied.

        An erasure leaves the log only once it is done to the maps, so a crash cannot lose it.
        """
        async with held.saving:
            async with self._writer.borrow(held) as stream:
                number, weight, last_call = stream.n_calls, stream.log_weight, stream.last_call
                state, erasing = [await asyncio.to_thread(stream.state)], list(stream.erasing)
            if erasing:
                await self._publisher.erase(held, stream, erasing)
            # The thread has the only reference, so that the copy is freed off the loop too.
            size = await asyncio.to_thread(lambda: self._save(held.lease, number, state.pop()))
            stream.snapshot_size, stream.snapshot_time = size, last_call
            stream.log_weight -= weight
            if erasing:
                await asyncio.to_thread(self.store.scrub)
                del stream.erasing[: len(erasing)]

    def _save(self, lease: Lease, number: int, state: State) -> int:
        file, size = snapshots.as_file(state)
        del state
        with file:
            if self.store.head(lease.name)[0] < number:  # Else the last attempt did succeed.
                self.store.write_snapshot(lease, number, file)
        self.store.sweep(lease.name)
        return size


async def _repeat(
    chore: Callable[[], Awaitable[None]], seconds: float, until: asyncio.Event
) -> None:
    while not until.is_set():
        try:
            await chore()
        except Exception:  # Stopping for good would be worse, and silent.
            _log.exception("%s failed", chore.__name__)
        with suppress(TimeoutError):
            await asyncio.wait_for(until.wait(), seconds)
