"""The one writer: it applies requests in order, commits them in groups, and only then replies.

Calibrators are called on the event loop, and the store on a thread of its own. Between applying
a group and committing it, memory is ahead of the disk. The writer holds `_turn` for that time,
and readers take it too, so nobody sees what might yet be lost.
"""

import asyncio
import io
import logging
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from driftcal.core.state import State
from driftcal.core.storage import write_state
from driftcal.core.types import Inputs
from driftcal.serve.events import Events, Kind, read_events
from driftcal.serve.limits import MAX_STREAMS, Refusal
from driftcal.serve.outages import Clock
from driftcal.serve.store import Store
from driftcal.serve.stream import Stream

Result = TypeVar("Result")

_HEARTBEAT = 0.25
_SNAPSHOT_RETRY = 30.0
_GROUP_BYTES = 2**19  # Applying a group holds up the event loop.
_GROUP_REQUESTS = 1000  # With two calls each, and two a stream, they fit one `Store.append`.
_PIECE_BYTES = 2**20
_LEAST_ROOM = 2**16

_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    name: str
    inputs: Inputs
    events: Events
    reply: asyncio.Future[dict[str, Any]]


class Service:
    """The streams of one store.

    Attributes:
        trouble: Why writes are being refused, if they are.
    """

    def __init__(self, store: Store, wall_clock: Callable[[], float] = time.time) -> None:
        self._store, self._disk = store, ThreadPoolExecutor(1, "store")
        try:
            self._streams = {name: Stream.load(name, store) for name in store.names()}
            self._saved_outage = store.outage()
        except sqlite3.Error as error:
            raise OSError(f"cannot read {store.path}: {error}") from None
        last_call = max((stream.last_call for stream in self._streams.values()), default=0.0)
        self._clock = Clock(wall_clock, last_call or None, self._saved_outage)
        self.trouble: str | None = None
        self._room_needed = 0
        self._ahead_of_disk: set[str] = set()
        self._waiting: deque[_Request] = deque()
        self._wake, self._turn = asyncio.Event(), asyncio.Lock()
        self._saving = asyncio.Lock()  # One snapshot, creation or deletion at a time.
        self._is_tick_due = self._is_stopping = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the writer. A clean stop leaves only snapshots, so no other release replays calls."""
        writer = asyncio.create_task(self._write())
        chores = [asyncio.create_task(chore) for chore in (self._beat(), self._keep_logs_short())]
        try:
            yield
        finally:
            async with self._saving:
                for chore in chores:
                    chore.cancel()
            self._is_stopping = True
            self._wake.set()
            await writer
            for name in [name for name, stream in self._streams.items() if stream.log_weight]:
                await self._snapshot(name)
            self._disk.shutdown()

    @property
    def inputs(self) -> set[Inputs]:
        """The kinds of score that its streams take."""
        return {stream.inputs for stream in self._streams.values()}

    def get(self, name: str) -> Stream:
        """A stream. Its settings can be read at any time, and the rest while `reading`."""
        if name not in self._streams:
            raise Refusal(404, f"there is no stream {name!r}: create it with PUT")
        return self._streams[name]

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[dict[str, Stream]]:
        """The streams, while they are just as the disk has them."""
        async with self._turn:
            await self._roll_back()
            yield self._streams

    def submit(self, name: str, kind: Kind, body: bytes) -> asyncio.Future[dict[str, Any]]:
        """Queue forecasts or outcomes. The reply comes once they are on disk."""
        stream = self.get(name)
        events = read_events(kind, body, stream.live)
        request = _Request(name, stream.inputs, events, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._wake.set()
        return request.reply

    async def create(self, new: Stream) -> bool:
        """Add a stream. Returns False if just such a stream is already there."""
        async with self._saving:
            if old := self._streams.get(new.name):
                if old.settings != new.settings:
                    detail = f"stream {new.name!r} already exists with other settings"
                    raise Refusal(409, detail, settings=old.settings)
                if new.seed not in (None, old.seed):
                    raise Refusal(409, f"stream {new.name!r} exists, and began from another state")
                return False
            if len(self._streams) >= MAX_STREAMS:
                raise Refusal(429, f"there are already {MAX_STREAMS:,} streams: delete one")
            new.snapshot_size = await self._save(new.name, 0, await serialised(new.state()))
            self._streams[new.name] = new
            return True

    async def delete(self, name: str) -> None:
        """Drop a stream, and all that it has learned."""
        async with self._saving, self.reading():
            await self._on_disk(self._store.delete, self.get(name).name)
            del self._streams[name]

    async def _beat(self) -> None:
        while True:
            self._is_tick_due = True
            self._wake.set()
            await asyncio.sleep(_HEARTBEAT)

    async def _write(self) -> None:
        while self._waiting or not self._is_stopping:
            if not self._waiting:
                await self._wake.wait()
            self._wake.clear()
            async with self._turn:
                group = self._next_group()
                try:
                    replies = await self._commit(group)
                except Exception as error:
                    replies = [self._failure(error, group)] * len(group)
            for request, reply in zip(group, replies, strict=True):
                with suppress(asyncio.InvalidStateError):  # Nobody is waiting any more.
                    if isinstance(reply, Refusal):
                        request.reply.set_exception(reply)
                    else:
                        request.reply.set_result(reply)

    def _next_group(self) -> list[_Request]:
        group: list[_Request] = []
        size = 0
        while self._waiting and size < _GROUP_BYTES and len(group) < _GROUP_REQUESTS:
            group.append(self._waiting.popleft())
            size += len(group[-1].events.body)
        return group

    async def _commit(self, group: list[_Request]) -> list[dict[str, Any] | Refusal]:
        if self.trouble:  # Undoing a group is slow, so first make sure that it has a chance.
            await self._roll_back()
            await self._on_disk(self._store.prove_room, self._room_needed)
            self.trouble = None
            _log.info("the store takes writes again")
        now, outage = self._clock.read(), self._clock.outage
        if outage != self._saved_outage:
            await self._on_disk(self._store.note, outage)
            self._saved_outage = outage
        replies = [self._apply(request, now) for request in group]
        if self._is_tick_due and not self._waiting:  # A waiting outcome beats the clock.
            self._is_tick_due = False
            self._tick(now)
        changed = [self._streams[name] for name in self._ahead_of_disk]
        if calls := [call for stream in changed for call in stream.unsaved]:
            await self._on_disk(self._store.append, calls)
        for stream in changed:
            stream.unsaved.clear()
        self._ahead_of_disk.clear()
        return replies

    def _apply(self, request: _Request, now: float) -> dict[str, Any] | Refusal:
        try:
            stream = self.get(request.name)
            if stream.inputs != request.inputs:
                raise Refusal(409, f"stream {request.name!r} was replaced during the request")
            self._ahead_of_disk.add(stream.name)
            return stream.take(request.events, now, self._clock.outage)
        except Refusal as refusal:
            return refusal

    def _tick(self, now: float) -> None:
        for name, stream in self._streams.items():
            self._ahead_of_disk.add(name)  # Beforehand, in case it fails part way.
            stream.tick(now, self._clock.outage)
            if not stream.unsaved:
                self._ahead_of_disk.remove(name)

    def _failure(self, error: Exception, group: list[_Request]) -> Refusal:
        is_foreseen = isinstance(error, Refusal)
        if not self.trouble:
            _log.error("refusing writes: %s", error, exc_info=not is_foreseen)
            self._room_needed = _LEAST_ROOM + 2 * sum(len(each.events.body) for each in group)
            self._clock.interrupt()
        self.trouble = str(error) if is_foreseen else "an internal error undid the request"
        return Refusal(503, self.trouble)

    async def _roll_back(self) -> None:
        """Rebuild from the disk each stream that a failed commit left ahead of it."""
        for name in list(self._ahead_of_disk):
            self._streams[name] = await self._on_disk(Stream.load, name, self._store)
            self._ahead_of_disk.remove(name)

    async def _keep_logs_short(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT)
            for name in [name for name, stream in self._streams.items() if stream.wants_snapshot]:
                if not await self._snapshot(name):
                    await asyncio.sleep(_SNAPSHOT_RETRY)

    async def _snapshot(self, name: str) -> bool:
        """Replace a stream's log. Requests wait only while its state is copied."""
        try:
            async with self._saving:
                async with self.reading():
                    if (stream := self._streams.get(name)) is None:
                        return True
                    number, weight = stream.n_calls, stream.log_weight
                    content = serialised(stream.state())
                size = await self._save(name, number, await content)
                stream = self._streams[name]  # It may have been rebuilt meanwhile.
                stream.snapshot_size = size
                stream.log_weight -= weight
        except Exception as error:
            _log.warning("stream %r keeps its log, for want of a snapshot: %r", name, error)
            return False
        return True

    async def _save(self, name: str, number: int, content: memoryview) -> int:
        store = self._store
        await self._on_disk(store.drop_drafts)
        try:
            for start in range(0, len(content), _PIECE_BYTES):
                piece = content[start : start + _PIECE_BYTES]
                await self._on_disk(store.add_piece, name, number, start, piece)
            await self._on_disk(store.adopt, name, number)
        except Refusal:
            await self._on_disk(store.drop_drafts)  # Leave what room there is to requests.
            raise
        return len(content)

    async def _on_disk(self, work: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)
        except sqlite3.Error as error:
            raise Refusal(503, f"the store failed, so nothing was recorded: {error}") from error


async def serialised(state: State) -> memoryview:
    """A state as the bytes of its file, made off the event loop."""
    file = io.BytesIO()
    await asyncio.to_thread(write_state, state, file)
    return file.getbuffer()
