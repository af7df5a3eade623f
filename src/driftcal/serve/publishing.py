"""Publishing numbered maps, and pinning the one that is in force."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

from driftcal.core.context import MODEL
from driftcal.core.maps.context_map import ContextMap
from driftcal.live import LiveCalibrator
from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.maps import MapArchive
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import MapInForce, Reply, Stream
from driftcal.serve.writer import HeldStream, Writer

KEEP_DAYS = 30.0

# A new stream learns fastest, so the interval between maps grows with their number.
_MIN_INTERVAL, _INTERVAL_PER_MAP, _MAX_INTERVAL = 1.0, 0.1, 60.0
_LARGE_MAP_BYTES = 2**19  # Larger maps are published less often, which bounds their storage.
_SLEEP_PER_CPU_SECOND = 9  # Limits publishing to a tenth of a core.
_MAPS_BETWEEN_PRUNING = 16

_log = logging.getLogger(__name__)


@dataclass
class _Publication:
    """A stream's maps, the number of calls in the latest, and the earliest time for the next."""

    archive: MapArchive
    n_calls: int = -1
    next_due: float = 0.0


class Publisher:
    """Publishes the maps of the streams that this server holds."""

    def __init__(
        self, store: Store, writer: Writer, wall_clock: Callable[[], float], keep_days: float
    ) -> None:
        self._store, self._writer, self._wall_clock = store, writer, wall_clock
        self._keep_seconds = keep_days * 86_400
        self._streams: WeakKeyDictionary[Stream, _Publication] = WeakKeyDictionary()
        self._lock = asyncio.Lock()

    def attach(self, stream: Stream, lease: Lease, is_new: bool = False) -> None:
        """Set a stream's map in force, publishing a first one if it has none. This blocks."""
        archive = MapArchive(self._store, stream.name, is_new)
        self._streams[stream] = _Publication(archive)
        if archive.activation_at() is None:
            self._publish(stream, lease, stream.live.freeze(context=True), stream.n_calls)
        self._refresh(stream)

    async def publish_due(self) -> None:
        """Publish a map of each stream that has changed, unless its last is too recent."""
        for held in list(self._writer.held.values()):
            if (stream := held.stream) is None:
                continue
            latest = self._streams[stream]
            if latest.n_calls == stream.n_calls or self._wall_clock() < latest.next_due:
                continue
            try:
                await asyncio.sleep(_SLEEP_PER_CPU_SECOND * await self.publish_now(held))
            except (StreamNotHeld, RequestError):
                continue
            except Exception as error:
                is_expected = isinstance(error, StoreError)
                _log.warning("no new map of %r: %s", stream.name, error, exc_info=not is_expected)
                latest.next_due = self._wall_clock() + 5 * _MIN_INTERVAL

    async def publish_now(self, held: HeldStream) -> float:
        """Publish a stream's map, if it has changed. Returns the CPU time used."""
        async with self._writer.borrow(held) as stream:
            n_calls = stream.n_calls
            frozen, freezing = await asyncio.to_thread(_timed_freeze, stream.live)
        async with self._lock:  # The lock is FIFO, so maps are stored in the order of freezing.
            storing = await asyncio.to_thread(self._publish, stream, held.lease, frozen, n_calls)
        return freezing + storing

    async def pin(self, held: HeldStream, map_id: int | None, reason: str | None) -> Reply:
        """Keep a map in force, or with None follow the latest again."""

        def pin() -> Reply:
            archive, now = self._streams[stream].archive, self._wall_clock()
            if map_id and (content := archive.content(map_id)):
                _require_goals(stream, map_id, _parse(content))
            with self._store.transaction():
                before = archive.activation_at()
                if not archive.pin(held.lease, map_id, now):
                    raise RequestError(404, f"stream {stream.name!r} has no map {map_id}")
                if (activation := archive.activation_at()) and activation != before:
                    entry = {"map": activation.map, "reason": reason}
                    stream.apply_action("pin" if map_id else "unpin", entry, now)
                    self._writer.save(held, stream)
            self._refresh(stream)
            reply: Reply = stream.in_force.activation.to_dict()
            if conflict := pin_conflict(stream):
                reply["warning"] = conflict
            return reply

        async with self._writer.borrow(held) as stream, self._lock:
            return await self._writer.commit(held, stream, pin)

    async def erase(self, held: HeldStream, stream: Stream, pairs: list[tuple[str, str]]) -> None:
        """Remove each column's value from every map that is kept."""
        quoted = [json.dumps(value).encode() for _, value in pairs]

        def without(content: bytes) -> bytes:
            if not any(text in content for text in quoted):
                return content
            frozen = _parse(content)
            for column, value in pairs:
                frozen = frozen.without(column, value)
            return frozen.to_json().encode()

        await self.publish_now(held)  # Any map that is published later lacks those values.
        await asyncio.to_thread(self._streams[stream].archive.rewrite, held.lease, without)
        async with self._lock:
            await asyncio.to_thread(self._refresh, stream)

    def _publish(self, stream: Stream, lease: Lease, frozen: ContextMap, n_calls: int) -> float:
        start, latest = time.thread_time(), self._streams[stream]
        content, now = frozen.to_json().encode(), self._wall_clock()
        map_id = latest.archive.publish(lease, content, now)
        self._refresh(stream, {map_id: frozen})
        if map_id % _MAPS_BETWEEN_PRUNING == 0:
            latest.archive.prune(now - self._keep_seconds)
        # Old maps may have been pruned, but activations are numbered from the stream's start.
        n_maps = max(latest.archive.count(), stream.in_force.activation.number)
        interval = min(max(n_maps * _INTERVAL_PER_MAP, _MIN_INTERVAL), _MAX_INTERVAL)
        interval *= max(len(content) / _LARGE_MAP_BYTES, 1)
        latest.n_calls, latest.next_due = n_calls, now + interval
        return time.thread_time() - start

    def _refresh(self, stream: Stream, parsed: dict[int, ContextMap] | None = None) -> None:
        """Set `stream.in_force` from the store, parsing the map only if it is new."""
        archive, old = self._streams[stream].archive, getattr(stream, "in_force", None)
        if (activation := archive.activation_at()) is None:
            raise LeaseLost(stream.name)
        is_same = old and old.activation.digest == activation.digest
        frozen = old.frozen if old and is_same else (parsed or {}).get(activation.map)
        frozen = frozen or _parse(archive.content(activation.map) or b"")
        stream.in_force = MapInForce(activation, frozen)


def pin_conflict(stream: Stream) -> str | None:
    """A description of how a pinned map conflicts with the stream's settings, if it does."""
    (activation, frozen), settings = stream.in_force, stream.live._stream.settings
    if not activation.pinned:
        return None
    used = {column for term in frozen.terms for column in term.columns} - {MODEL}
    stale = sorted(used - (stream.live.columns.keys() - settings.hidden))
    causes = [f"uses the column {name!r}, which is renamed, dropped or watched" for name in stale]
    if settings.limits and frozen.limits != settings.limits:
        causes.append("was not made with the current odds_within")
    if missing := settings.goals.keys() - frozen.thresholds.keys():
        causes.append(f"has no threshold for the goal {min(missing)!r}")
    return f"the pinned map {activation.map} {', and '.join(causes)}" if causes else None


def _require_goals(stream: Stream, map_id: int, frozen: ContextMap) -> None:
    if missing := stream.settings.get("goals", {}).keys() - frozen.thresholds.keys():
        raise RequestError(
            422,
            f"map {map_id} has no threshold for the goal {min(missing)!r}, so clients could not "
            "decide by it: pin a later map, or first remove the goal with PATCH",
        )


def _parse(content: bytes) -> ContextMap:
    return cast(ContextMap, ContextMap.from_json(content))


def _timed_freeze(live: LiveCalibrator) -> tuple[ContextMap, float]:
    start = time.thread_time()
    return live.freeze(context=True), time.thread_time() - start
