"""The one writer: it applies requests in order, commits them in groups, and only then replies.

Calibrators are called on the event loop, and the store on a thread. Between applying a group and
committing it, memory is ahead of the store. So a reader queues like any request, and is lent the
stream between two groups. Nobody sees what might yet be lost, and however long the reader takes,
only that stream waits.

Any call on a large stream may take seconds, as when its ledger grows or many windows close. So
each of its turns is taken apart from the others', on a thread, and again only that stream waits.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from driftcal.serve import outages
from driftcal.serve.events import Events
from driftcal.serve.limits import Refusal
from driftcal.serve.outages import Outage
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import Reply, Stream

_GROUP_BYTES = 2**19  # Applying a group holds up the event loop.
_GROUP_REQUESTS = 1000
_LEAST_ROOM = 2**16
_LARGE_STREAM = 200_000  # Open windows. The slowest call on fewer takes about a tenth of a second.

_log = logging.getLogger(__name__)


class NotHere(Exception):
    """This server does not hold the stream that is named. Another may."""


class _Request(NamedTuple):
    events: Events | None  # None for a reader.
    reply: asyncio.Future[Any]


@dataclass(eq=False)
class Held:
    """A stream whose lease this server has, and the requests that wait for it.

    Attributes:
        stream: None until it is loaded, and again if a failed commit leaves it ahead of the store.
        fault: Why it could not be loaded, if it could not.
        apart: Its turn on a thread, while that lasts.
        saving: Held while a snapshot is made, since each drops the drafts of any other.
    """

    lease: Lease
    stream: Stream | None = None
    fault: Exception | None = None
    is_lent: bool = False
    is_tick_due: bool = False
    apart: asyncio.Task[None] | None = None
    noted: Outage | None = None
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: deque[_Request] = field(default_factory=deque)

    @property
    def is_free(self) -> bool:
        """Whether it is loaded, and nobody is using it."""
        return self.stream is not None and not self.is_lent and not self.apart

    def refuse_all(self, fault: Exception) -> None:
        """Fail the waiting requests, and all later ones until `fault` is cleared."""
        self.fault = fault
        while self.waiting:
            _settle(self.waiting.popleft().reply, fault)


_Group = list[tuple[Held, _Request]]
_Changed = dict[Held, Stream]  # A stream may be dropped meanwhile. Its calls must then fail.


class Writer:
    """Takes the requests of all the streams that this server holds.

    Attributes:
        trouble: Why writes are being refused, if they are.
    """

    def __init__(
        self, store: Store, wall_clock: Callable[[], float], reload: Callable[[Held], None]
    ) -> None:
        self._store, self._wall_clock, self._reload = store, wall_clock, reload
        self._disk = ThreadPoolExecutor(1, "writer")
        self._threads = ThreadPoolExecutor(thread_name_prefix="large stream")
        self._n_apart = 0
        self.held: dict[str, Held] = {}
        self.trouble: str | None = None
        self._room_needed = 0
        self._ready: dict[Held, None] = {}  # Those with requests, in the order of their turns.
        self._wake = asyncio.Event()
        self._is_tick_due = self._is_stopping = False
        self._behind_until = 0.0

    def submit(self, held: Held, events: Events | None) -> asyncio.Future[Any]:
        """Queue events. Their reply comes once they are committed."""
        if held.fault:
            raise held.fault.with_traceback(None)
        held.waiting.append(_Request(events, asyncio.get_running_loop().create_future()))
        self.resume(held)
        return held.waiting[-1].reply

    @asynccontextmanager
    async def borrow(self, held: Held) -> AsyncIterator[Stream]:
        """The stream, just as the store has it. It takes no request until it is given back."""
        loan = self.submit(held, None)
        try:
            yield await loan
        finally:
            if loan.done() and not loan.cancelled() and not loan.exception():
                held.is_lent = False
                self.resume(held)

    async def commit(self, held: Held, stream: Stream, work: Callable[[], Reply]) -> Reply:
        """Change a borrowed stream on a thread, and commit the calls that this leaves."""

        def work_and_save() -> Reply:
            reply = work()
            self.save(held, stream)
            return reply

        if self.trouble:
            raise Refusal(503, self.trouble)
        try:
            return await asyncio.to_thread(work_and_save)
        except Refusal:
            raise
        except BaseException as error:
            self._reload(held)
            if isinstance(error, LeaseLost):
                raise NotHere(held.lease.name) from None
            raise

    def save(self, held: Held, stream: Stream) -> None:
        """Commit a borrowed stream's calls, in this thread's transaction if it has one."""
        self._save({held: stream})

    def resume(self, held: Held) -> None:
        """Give a stream its turn, if it has requests and can take them."""
        if held.waiting and held.is_free:
            self._ready[held] = None
            self._wake.set()

    def beat(self) -> None:
        """Have the clocks move, with or without traffic."""
        self._is_tick_due = True
        self._wake.set()

    def stop(self) -> None:
        """End `run` once no request is ready."""
        self._is_stopping = True
        self._wake.set()

    async def run(self) -> None:
        """Take requests until stopped."""
        while self._ready or self._n_apart or not self._is_stopping:
            if not self._ready:
                await self._wake.wait()
            self._wake.clear()
            is_tick_due, self._is_tick_due = self._is_tick_due, False
            ticking = list(self.held.values()) if is_tick_due else []
            for held in ticking:
                held.is_tick_due = True
            for held in [*self._ready, *ticking]:
                if held.is_free and held.stream and held.stream.live.remembered >= _LARGE_STREAM:
                    self._set_apart(held)
            turns, group = _next_group(self._ready)
            if group or is_tick_due:
                await self._take(group, [held for held in ticking if not held.apart])
            for held in turns:
                self._lend(held)
        self._disk.shutdown()
        self._threads.shutdown()

    def _set_apart(self, held: Held) -> None:
        self._ready.pop(held, None)
        _, group = _next_group({held: None})

        async def take_turn() -> None:
            await self._take(group, [held] if held.is_tick_due else [], is_apart=True)
            held.apart = None
            self._n_apart -= 1
            self._lend(held)
            self._wake.set()

        self._n_apart += 1
        held.apart = asyncio.create_task(take_turn())

    async def _take(self, group: _Group, ticking: list[Held], is_apart: bool = False) -> None:
        changed: _Changed = {}
        replies: list[Reply | Exception]
        try:
            await self._prepare(group, ticking)
            if is_apart:
                work = self._threads.submit(self._apply_and_save, group, ticking, changed)
                replies = await asyncio.wrap_future(work)
            else:
                replies = _apply(group, ticking, changed)
                if changed:
                    await self._on_disk(self._save, changed)
        except Exception as error:
            replies = [self._failure(error, group)] * len(group)
            for held in changed:
                self._reload(held)
            if isinstance(error, LeaseLost):
                replies = [NotHere(held.lease.name) for held, _ in group]
        for (_, request), reply in zip(group, replies, strict=True):
            _settle(request.reply, reply)

    def _lend(self, held: Held) -> None:
        while held.is_free and held.waiting and not held.waiting[0].events:
            if not (loan := held.waiting.popleft().reply).done():
                held.is_lent = True
                loan.set_result(held.stream)
        self.resume(held)

    async def _prepare(self, group: _Group, ticking: list[Held]) -> None:
        if self.trouble:  # Undoing a group is slow, so first make sure that it has a chance.
            await self._on_disk(self._store.prove_room, self._room_needed)
            self.trouble = None
            _log.info("the store takes writes again")
        # A stream that keeps a request waiting is not listening, so its clock must show the gap.
        quiet = (held for held in ticking if not (held.is_lent and held.waiting))
        await self._read_clocks(dict.fromkeys([*(held for held, _ in group), *quiet]))

    def _apply_and_save(
        self, group: _Group, ticking: list[Held], changed: _Changed
    ) -> list[Reply | Exception]:
        replies = _apply(group, ticking, changed)
        self._save(changed)
        return replies

    def _save(self, changed: _Changed) -> None:
        for held, stream in changed.items():
            if not stream.unsaved:  # A retry is answered from memory, which a failover outdates.
                self._store.require(held.lease)
        if calls := [(held.lease, call) for held, each in changed.items() for call in each.unsaved]:
            self._store.append(calls)
        for stream in changed.values():
            stream.unsaved.clear()

    async def _read_clocks(self, listening: Iterable[Held]) -> None:
        wall, gap, lead = self._wall_clock(), 0.0, 0.0
        news: dict[Held, Outage] = {}
        for held in listening:
            if held.stream:
                clock = held.stream.clock
                last, lead = clock.now, max(lead, clock.read(wall) - wall)
                if clock.outage != held.noted:
                    news[held], gap = clock.outage, max(gap, clock.now - last)
        if min(lead, wall + lead - self._behind_until) > outages.LONGEST_PAUSE:
            self._behind_until = wall + lead
            _log.warning("the clock went back %.0f s: no window closes meanwhile", lead)
        if news:
            await self._on_disk(self._store.note, {h.lease: each for h, each in news.items()})
            for held, outage in news.items():
                held.noted = outage
            which = repr(held.lease.name) if len(news) == 1 else f"{len(news):,} streams"
            _log.warning("resuming %s after %.1f s without a sign of life", which, gap)

    def _failure(self, error: Exception, group: _Group) -> Exception:
        if isinstance(error, LeaseLost):
            return error
        is_foreseen = isinstance(error, StoreError)
        if not self.trouble:
            _log.error("refusing writes: %s", error, exc_info=not is_foreseen)
            sizes = (len(request.events.body) for _, request in group if request.events)
            self._room_needed = _LEAST_ROOM + 2 * sum(sizes)
            for held in self.held.values():
                if held.stream:
                    held.stream.clock.interrupt()
        self.trouble = (
            f"the store failed: {error}" if is_foreseen else "an internal error undid the request"
        )
        return Refusal(503, self.trouble)

    def _on_disk(self, work: Callable[[Any], None], argument: Any) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._disk, work, argument)


def _next_group(ready: dict[Held, None]) -> tuple[list[Held], _Group]:
    """Take out the streams whose turn it is, and their requests up to any reader's."""
    turns: list[Held] = []
    group: _Group = []
    room = _GROUP_BYTES
    while ready and room > 0:
        turns.append(held := next(iter(ready)))
        del ready[held]
        while held.is_free and held.waiting and room > 0:
            if (events := held.waiting[0].events) is None:
                break
            group.append((held, held.waiting.popleft()))
            room -= len(events.body) + _GROUP_BYTES // _GROUP_REQUESTS
    return turns, group


def _apply(group: _Group, ticking: list[Held], changed: _Changed) -> list[Reply | Exception]:
    """Each request's reply. A stream joins `changed` first, in case it fails part way."""
    replies: list[Reply | Exception] = []
    for held, (events, _) in group:
        if (stream := held.stream) is None or events is None:
            replies.append(NotHere(held.lease.name))
            continue
        changed[held] = stream
        try:
            replies.append(stream.take(events))
        except Refusal as refusal:
            replies.append(refusal)
    for held in ticking:
        held.is_tick_due = False
        # An outcome that is waiting beats the clock.
        if (stream := held.stream) and not held.is_lent and not held.waiting:
            had_request, changed[held] = held in changed, stream
            stream.tick()
            if not stream.unsaved and not had_request:
                del changed[held]
    return replies


def _settle(reply: asyncio.Future[Any], result: Reply | Exception) -> None:
    if reply.done():  # Nobody is waiting any more.
        return
    if isinstance(result, Exception):
        reply.set_exception(result)
    else:
        reply.set_result(result)
