"""Numbered maps: when a stream gets a new one, and which is in force."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from driftcal.core.context import MODEL
from driftcal.core.maps.context_map import ContextMap
from driftcal.live import LiveCalibrator
from driftcal.serve.limits import Refusal
from driftcal.serve.store.base import LeaseLost, Store, StoreError
from driftcal.serve.store.maps import MapArchive
from driftcal.serve.store.schema import Lease
from driftcal.serve.stream import MapInForce, Reply, Stream, describe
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
            return await self.publish_now(held)
        except (NotHere, LeaseLost, Refusal):
            return 0.0
        except Exception as error:
            is_foreseen = isinstance(error, StoreError)
            _log.warning("no new map of %r: %s", stream.name, error, exc_info=not is_foreseen)
            self._latest[stream] = _Latest(-1, self._wall_clock() + 5 * _SHORTEST_GAP)
            return 0.0

    async def publish_now(self, held: Held) -> float:
        """Publish a stream's map, if it has changed. Returns the processor time that it took."""
        async with self._writer.borrow(held) as stream:
            n_calls = stream.n_calls
            frozen, freezing = await asyncio.to_thread(_timed_freeze, stream.live)
        async with self._changing:  # It is fair, so no map overtakes one that was frozen earlier.
            saving = await asyncio.to_thread(self._publish, stream, held.lease, frozen, n_calls)
        return freezing + saving

    async def pin(self, held: Held, map_id: int | None, reason: str | None) -> Reply:
        """Keep a map in force, or with None follow the latest again."""

        def pin() -> Reply:
            archive, now = self._archives[stream], self._wall_clock()
            if map_id and (content := archive.content(map_id)):
                _require_goals(stream, map_id, _read(content))
            with self._store.transaction():
                before = archive.term_at()
                if not archive.pin(held.lease, map_id, now):
                    raise Refusal(404, f"stream {stream.name!r} has no map {map_id}")
                if (term := archive.term_at()) and term != before:
                    entry = {"map": term.map, "reason": reason}
                    stream.act("pin" if map_id else "unpin", entry, now)
                    self._writer.save(held, stream)
            self._refresh(stream)
            conflict = conflict_of(stream)
            return {**describe(stream.in_force.term), **({"warning": conflict} if conflict else {})}

        async with self._writer.borrow(held) as stream, self._changing:
            return await self._writer.commit(held, stream, pin)

    async def erase(self, held: Held, stream: Stream, pairs: list[tuple[str, str]]) -> None:
        """Remove each column's value from every map that is kept."""
        quoted = [json.dumps(value).encode() for _, value in pairs]

        def without(content: bytes) -> bytes:
            if not any(each in content for each in quoted):
                return content
            frozen = _read(content)
            for column, value in pairs:
                frozen = frozen.without(column, value)
            return frozen.to_json().encode()

        await self.publish_now(held)  # After this, no map with those values is on its way.
        await asyncio.to_thread(self._archives[stream].rewrite, held.lease, without)
        async with self._changing:
            await asyncio.to_thread(self._refresh, stream)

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
        is_same = old and old.term.digest == term.digest
        frozen = old.frozen if old and is_same else (at_hand or {}).get(term.map)
        stream.in_force = MapInForce(term, frozen or _read(archive.content(term.map) or b""))


def conflict_of(stream: Stream) -> str | None:
    """In what way a pinned map goes against the stream's settings, if it does."""
    (term, frozen), settings = stream.in_force, stream.live._stream.settings
    if not term.pinned:
        return None
    used = {column for each in frozen.terms for column in each.columns} - {MODEL}
    stale = sorted(used - (stream.live.columns.keys() - settings.hidden))
    faults = [f"uses the column {each!r}, which is renamed, dropped or watched" for each in stale]
    if settings.limits and frozen.limits != settings.limits:
        faults.append("was not made with the present odds_within")
    if missing := settings.goals.keys() - frozen.thresholds.keys():
        faults.append(f"has no cut-off for the goal {min(missing)!r}")
    return f"the pinned map {term.map} {', and '.join(faults)}" if faults else None


def _require_goals(stream: Stream, map_id: int, frozen: ContextMap) -> None:
    if missing := stream.settings.get("goals", {}).keys() - frozen.thresholds.keys():
        raise Refusal(
            422,
            f"map {map_id} has no cut-off for the goal {min(missing)!r}, so clients could not "
            "decide by it: pin a later map, or first remove the goal with PATCH",
        )


def _read(content: bytes) -> ContextMap:
    return cast(ContextMap, ContextMap.from_json(content))


def _timed_freeze(live: LiveCalibrator) -> tuple[ContextMap, float]:
    start = time.thread_time()
    return live.freeze(context=True), time.thread_time() - start
