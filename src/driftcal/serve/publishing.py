"""Numbered maps: when a stream gets a new one, and which is in force."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from driftcal.core.context_map import ContextMap
from driftcal.live import LiveCalibrator
from driftcal.serve.limits import Refusal
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.maps import MapArchive
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import MapInForce, Stream
from driftcal.serve.writer import Held, NotHere, Writer

KEEP_DAYS = 30.0

# A young stream learns fastest, so the gap between maps starts short and grows with their number.
_SHORTEST_GAP, _GAP_PER_MAP, _LONGEST_GAP = 1.0, 0.1, 60.0
_LARGE_MAP_BYTES = 2**19  # Larger ones come less often, which bounds the room that they take.
_REST_PER_WORK = 9  # With many streams, maps come less often and requests keep their speed.
_MAPS_BETWEEN_SWEEPS = 16

_log = logging.getLogger(__name__)


class _Latest(NamedTuple):
    n_calls: int
    next_due: float


class Publisher:
    """Publishes the maps of the streams that this server holds."""

    def __init__(
        self, store: Store, writer: Writer, wall_clock: Callable[[], float], keep_days: float
    ) -> None:
        self._store, self._writer, self._wall_clock = store, writer, wall_clock
        self._keep_seconds = keep_days * 86_400
        self._latest: WeakKeyDictionary[Stream, _Latest] = WeakKeyDictionary()
        self._archives: WeakKeyDictionary[Stream, MapArchive] = WeakKeyDictionary()
        self._changing = asyncio.Lock()

    def attach(self, stream: Stream, lease: Lease, is_new: bool = False) -> None:
        """Give a stream its map in force, which is a first one if it has none. This blocks."""
        archive = self._archives[stream] = MapArchive(self._store, stream.name, is_new)
        if archive.term_at() is None:
            self._publish(stream, lease, stream.live.freeze(context=True), stream.n_calls)
        self._refresh(stream)

    async def publish_due(self) -> None:
        """Publish a map of each stream that has changed, unless its last is too recent."""
        for held in list(self._writer.held.values()):
            if (stream := held.stream) is None:
                continue
            latest = self._latest.get(stream, _Latest(-1, 0.0))
            if latest.n_calls != stream.n_calls and self._wall_clock() >= latest.next_due:
                await asyncio.sleep(_REST_PER_WORK * await self._try_to_publish(held, stream))

    async def _try_to_publish(self, held: Held, stream: Stream) -> float:
        """Returns the processor time that it took."""
        try:
            async with self._writer.borrow(held) as stream:
                n_calls = stream.n_calls
                frozen, freezing = await asyncio.to_thread(_timed_freeze, stream.live)
            async with self._changing:
                saving = await asyncio.to_thread(self._publish, stream, held.lease, frozen, n_calls)
        except (NotHere, LeaseLost, Refusal):
            return 0.0
        except Exception as error:
            is_foreseen = isinstance(error, StoreError)
            _log.warning("no new map of %r: %s", stream.name, error, exc_info=not is_foreseen)
            self._latest[stream] = _Latest(-1, self._wall_clock() + 5 * _SHORTEST_GAP)
            return 0.0
        return freezing + saving

    async def pin(self, held: Held, map_id: int | None) -> Stream:
        """Keep a map in force, or with None follow the latest again."""
        async with self._writer.borrow(held) as stream, self._changing:
            self._latest.pop(stream, None)  # If the store fails, the next map shows what it did.
            archive, now = self._archives[stream], self._wall_clock()
            if not await asyncio.to_thread(archive.pin, held.lease, map_id, now):
                raise Refusal(404, f"stream {stream.name!r} has no map {map_id}")
            await asyncio.to_thread(self._refresh, stream)
        return stream

    def _publish(self, stream: Stream, lease: Lease, frozen: ContextMap, n_calls: int) -> float:
        start, archive = time.thread_time(), self._archives[stream]
        content, now = frozen.to_json().encode(), self._wall_clock()
        map_id = archive.publish(lease, content, now)
        self._refresh(stream, {map_id: frozen})
        if map_id % _MAPS_BETWEEN_SWEEPS == 0:
            archive.forget_before(now - self._keep_seconds)
        # With few maps kept, the number of terms still shows the stream's age.
        n_maps = max(archive.count(), stream.in_force.term.number)
        gap = min(max(n_maps * _GAP_PER_MAP, _SHORTEST_GAP), _LONGEST_GAP)
        gap *= max(len(content) / _LARGE_MAP_BYTES, 1)
        self._latest[stream] = _Latest(n_calls, now + gap)
        return time.thread_time() - start

    def _refresh(self, stream: Stream, at_hand: dict[int, ContextMap] | None = None) -> None:
        archive, old = self._archives[stream], getattr(stream, "in_force", None)
        if (term := archive.term_at()) is None:
            raise LeaseLost(stream.name)
        frozen = old.frozen if old and old.term.map == term.map else (at_hand or {}).get(term.map)
        frozen = frozen or cast(ContextMap, ContextMap.from_json(archive.content(term.map) or b""))
        stream.in_force = MapInForce(term, frozen)


def _timed_freeze(live: LiveCalibrator) -> tuple[ContextMap, float]:
    start = time.thread_time()
    return live.freeze(context=True), time.thread_time() - start
