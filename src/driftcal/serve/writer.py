"""The single writer, which applies requests in order, commits them in groups, and then replies.

Calibrators are called on the event loop, and the store on a thread. Between applying a group and
committing it, memory is ahead of the store. So a reader queues like any request, and borrows the
stream between two groups: it never sees uncommitted data, and blocks only that stream.

A call on a large stream may take seconds, as when its ledger grows or many windows close. Its
requests are therefore applied on a thread, in groups of their own.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from driftcal.serve import clock
from driftcal.serve.clock import Outage
from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.events import Events
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import Reply, Stream

_GROUP_BYTES = 2**19  # Applying a group blocks the event loop.
_GROUP_REQUESTS = 1000
_MIN_FREE_BYTES = 2**16
_LARGE_STREAM = 200_000  # Open windows. The slowest call on fewer takes about a tenth of a second.

_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    events: Events | None  # None for a reader.
    reply: asyncio.Future[Any]


@dataclass(eq=False)
class HeldStream:
    """A stream whose lease this server has, and its queue of requests.

    Attributes:
        stream: None until it is loaded, and while it is reloaded after a failed commit.
        load_error: Why it is unavailable, if it is.
        task: The task that is processing its requests on a thread, if any.
        saved_outage: Its latest outage as the store has it.
        next_snapshot: After a failed snapshot, the monotonic time before which none is due.
        snapshot_lock: Serializes snapshots, since each deletes any other that is incomplete.
    """

    lease: Lease
    stream: Stream | None = None
    load_error: Exception | None = None
    is_borrowed: bool = False
    is_tick_due: bool = False
    task: asyncio.Task[None] | None = None
    saved_outage: Outage | None = None
    next_snapshot: float = 0.0
    snapshot_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    queue: deque[_Request] = field(default_factory=deque)

    @property
    def is_free(self) -> bool:
        """Whether it is loaded and not in use."""
        return self.stream is not None and not self.is_borrowed and not self.task

    def set_loaded(self, stream: Stream) -> None:
        """Start using a stream that has been created or loaded."""
        self.stream, self.load_error, self.saved_outage = stream, None, stream.clock.outage

    def fail_requests(self, error: Exception) -> None:
        """Fail the queued requests, and all later ones until `load_error` is cleared."""
        self.load_error = error
        while self.queue:
            _resolve(self.queue.popleft().reply, error)


_Group = list[tuple[HeldStream, _Request]]
_Changed = dict[HeldStream, Stream]  # If one is dropped meanwhile, its commit must still fail.


class Writer:
    """Processes the requests of all the streams that this server holds.

    Attributes:
        write_error: Why writes are being rejected, if they are.
    """

    def __init__(
        self, store: Store, wall_clock: Callable[[], float], reload: Callable[[HeldStream], None]
    ) -> None:
        self._store, self._wall_clock, self._reload = store, wall_clock, reload
        self._store_thread = ThreadPoolExecutor(1, "writer")
        self._threads = ThreadPoolExecutor(thread_name_prefix="large stream")
        self._n_tasks = 0
        self.held: dict[str, HeldStream] = {}
        self.write_error: str | None = None
        self._bytes_needed = 0
        self._ready: dict[HeldStream, None] = {}  # An ordered set, served round robin.
        self._wake = asyncio.Event()
        self._is_tick_due = self._is_stopping = False
        self._clock_warned_until = 0.0

    def submit(self, held: HeldStream, events: Events | None) -> asyncio.Future[Any]:
        """Queue events, or with None a reader. The future resolves after the commit."""
        if held.load_error:
            raise held.load_error.with_traceback(None)
        held.queue.append(_Request(events, asyncio.get_running_loop().create_future()))
        self.schedule(held)
        return held.queue[-1].reply

    @asynccontextmanager
    async def borrow(self, held: HeldStream) -> AsyncIterator[Stream]:
        """Exclusive access to a stream with no uncommitted changes. Its requests wait meanwhile."""
        borrowing = self.submit(held, None)
        try:
            yield await borrowing
        finally:
            if borrowing.done() and not borrowing.cancelled() and not borrowing.exception():
                held.is_borrowed = False
                self.schedule(held)

    async def commit(self, held: HeldStream, stream: Stream, work: Callable[[], Reply]) -> Reply:
        """Run `work`, which changes a borrowed stream, on a thread, and commit the change."""

        def work_and_save() -> Reply:
            reply = work()
            self.save(held, stream)
            return reply

        if self.write_error:
            raise RequestError(503, self.write_error)
        try:
            return await asyncio.to_thread(work_and_save)
        except RequestError:
            raise
        except BaseException as error:
            self._reload(held)
            if isinstance(error, LeaseLost):
                raise StreamNotHeld(held.lease.name) from None
            raise

    def save(self, held: HeldStream, stream: Stream) -> None:
        """Commit a borrowed stream's calls, in this thread's transaction if it has one."""
        self._save({held: stream})

    def schedule(self, held: HeldStream) -> None:
        """Mark a stream as ready, if it has queued requests and is free."""
        if held.queue and held.is_free:
            self._ready[held] = None
            self._wake.set()

    def request_tick(self) -> None:
        """Advance every stream's clock in the next group, even if it has no requests."""
        self._is_tick_due = True
        self._wake.set()

    def stop(self) -> None:
        """End `run` once no request is ready."""
        self._is_stopping = True
        self._wake.set()

    async def run(self) -> None:
        """Process requests until stopped."""
        while self._ready or self._n_tasks or not self._is_stopping:
            if not self._ready:
                await self._wake.wait()
            self._wake.clear()
            is_tick_due, self._is_tick_due = self._is_tick_due, False
            ticking = list(self.held.values()) if is_tick_due else []
            for held in ticking:
                held.is_tick_due = True
            for held in [*self._ready, *ticking]:
                if held.is_free and held.stream and held.stream.live.remembered >= _LARGE_STREAM:
                    self._start_on_thread(held)
            scheduled, group = _next_group(self._ready)
            if group or is_tick_due:
                await self._process(group, [held for held in ticking if not held.task])
            for held in scheduled:
                self._serve_borrowers(held)
        self._store_thread.shutdown()
        self._threads.shutdown()

    def _start_on_thread(self, held: HeldStream) -> None:
        self._ready.pop(held, None)
        _, group = _next_group({held: None})

        async def process_and_resume() -> None:
            await self._process(group, [held] if held.is_tick_due else [], on_thread=True)
            held.task = None
            self._n_tasks -= 1
            self._serve_borrowers(held)
            self._wake.set()

        self._n_tasks += 1
        held.task = asyncio.create_task(process_and_resume())

    async def _process(
        self, group: _Group, ticking: list[HeldStream], on_thread: bool = False
    ) -> None:
        """Apply, commit and answer a group. On failure, reload the streams that it changed."""
        changed: _Changed = {}
        replies: list[Reply | Exception]
        try:
            await self._prepare(group, ticking)
            if on_thread:
                work = self._threads.submit(self._apply_and_save, group, ticking, changed)
                replies = await asyncio.wrap_future(work)
            else:
                replies = _apply(group, ticking, changed)
                if changed:
                    await self._on_store_thread(self._save, changed)
        except Exception as error:
            if isinstance(error, LeaseLost):
                replies = [StreamNotHeld(held.lease.name) for held, _ in group]
            else:
                replies = [self._record_failure(error, group)] * len(group)
            for held in changed:
                self._reload(held)
        for (_, request), reply in zip(group, replies, strict=True):
            _resolve(request.reply, reply)

    def _serve_borrowers(self, held: HeldStream) -> None:
        while held.is_free and held.queue and not held.queue[0].events:
            if not (borrowing := held.queue.popleft().reply).done():
                held.is_borrowed = True
                borrowing.set_result(held.stream)
        self.schedule(held)

    async def _prepare(self, group: _Group, ticking: list[HeldStream]) -> None:
        if self.write_error:  # Rolling back is slow, so first check that a commit can succeed.
            await self._on_store_thread(self._store.check_free_space, self._bytes_needed)
            self.write_error = None
            _log.info("the store takes writes again")
        # A borrowed stream with queued requests is unavailable, so its clock must show a gap.
        idle = (held for held in ticking if not (held.is_borrowed and held.queue))
        await self._read_clocks(dict.fromkeys([*(held for held, _ in group), *idle]))

    def _apply_and_save(
        self, group: _Group, ticking: list[HeldStream], changed: _Changed
    ) -> list[Reply | Exception]:
        replies = _apply(group, ticking, changed)
        self._save(changed)
        return replies

    def _save(self, changed: _Changed) -> None:
        for held, stream in changed.items():
            if not stream.unsaved:  # A duplicate was answered from memory, which may be stale.
                self._store.require(held.lease)
        if calls := [(held.lease, call) for held, each in changed.items() for call in each.unsaved]:
            self._store.append(calls)
        for stream in changed.values():
            stream.unsaved.clear()

    async def _read_clocks(self, available: Iterable[HeldStream]) -> None:
        """Advance these streams' clocks, and save any outage that this reveals."""
        wall, gap, ahead = self._wall_clock(), 0.0, 0.0
        outages: dict[HeldStream, Outage] = {}
        for held in available:
            if held.stream:
                own = held.stream.clock
                last, ahead = own.now, max(ahead, own.read(wall) - wall)
                if own.outage != held.saved_outage:
                    outages[held], gap = own.outage, max(gap, own.now - last)
        if min(ahead, wall + ahead - self._clock_warned_until) > clock.MAX_PAUSE_SECONDS:
            self._clock_warned_until = wall + ahead
            _log.warning("the clock went back %.0f s: no window closes meanwhile", ahead)
        if outages:
            by_lease = {held.lease: outage for held, outage in outages.items()}
            await self._on_store_thread(self._store.save_outages, by_lease)
            for held, outage in outages.items():
                held.saved_outage = outage
            which = repr(held.lease.name) if len(outages) == 1 else f"{len(outages):,} streams"
            _log.warning("resuming %s after %.1f s of outage", which, gap)

    def _record_failure(self, error: Exception, group: _Group) -> RequestError:
        """Reject writes until the store recovers, and count that time as an outage."""
        is_expected = isinstance(error, StoreError)
        if not self.write_error:
            _log.error("refusing writes: %s", error, exc_info=not is_expected)
            sizes = (len(request.events.body) for _, request in group if request.events)
            self._bytes_needed = _MIN_FREE_BYTES + 2 * sum(sizes)
            for held in self.held.values():
                if held.stream:
                    held.stream.clock.interrupt()
        self.write_error = (
            f"the store failed: {error}" if is_expected else "an internal error undid the request"
        )
        return RequestError(503, self.write_error)

    def _on_store_thread(self, work: Callable[[Any], None], argument: Any) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._store_thread, work, argument)


def _next_group(ready: dict[HeldStream, None]) -> tuple[list[HeldStream], _Group]:
    """Dequeue ready streams, and the requests of each up to its first reader."""
    scheduled: list[HeldStream] = []
    group: _Group = []
    bytes_left = _GROUP_BYTES
    while ready and bytes_left > 0:
        scheduled.append(held := next(iter(ready)))
        del ready[held]
        while held.is_free and held.queue and bytes_left > 0:
            if (events := held.queue[0].events) is None:
                break
            group.append((held, held.queue.popleft()))
            bytes_left -= len(events.body) + _GROUP_BYTES // _GROUP_REQUESTS
    return scheduled, group


def _apply(group: _Group, ticking: list[HeldStream], changed: _Changed) -> list[Reply | Exception]:
    """Each request's response. A stream is added to `changed` first, in case it fails part way."""
    replies: list[Reply | Exception] = []
    for held, (events, _) in group:
        if (stream := held.stream) is None or events is None:
            replies.append(StreamNotHeld(held.lease.name))
            continue
        changed[held] = stream
        try:
            replies.append(stream.apply_events(events))
        except RequestError as error:
            replies.append(error)
    for held in ticking:
        held.is_tick_due = False
        # A queued outcome must be applied before its window is closed.
        if (stream := held.stream) and not held.is_borrowed and not held.queue:
            had_request, changed[held] = held in changed, stream
            stream.tick()
            if not stream.unsaved and not had_request:
                del changed[held]
    return replies


def _resolve(reply: asyncio.Future[Any], result: Reply | Exception) -> None:
    if reply.done():  # The caller has cancelled.
        return
    if isinstance(result, Exception):
        reply.set_exception(result)
    else:
        reply.set_result(result)
