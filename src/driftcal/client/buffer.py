"""The buffer of one stream's events that no server has acknowledged yet."""

import json
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, get_args

from driftcal.client.spool import Batch, Spool

Event = dict[str, Any]
Kind = Literal["served", "decisions", "outcomes", "revisions"]

BATCH_EVENTS = 2000
_BATCH_BYTES = 2**20
# A lost forecast only makes the sample smaller. A lost outcome or decision may make a negative.
_SHARE_FOR_FORECASTS = 0.9
_SECONDS_BETWEEN_WARNINGS = 10.0

_log = logging.getLogger("driftcal.client")


class EventBuffer:
    """Takes events from any thread, packs them into numbered batches, and yields those in order.

    Attributes:
        size: How many events it holds, in memory or in the spool.
        dropped: How many have been lost, for any reason.
    """

    def __init__(self, name: str, capacity: int, spool: Spool | None) -> None:
        self._name, self._spool = name, spool
        self._capacities = dict.fromkeys(get_args(Kind), capacity)
        self._capacities["served"] = capacity - int((1 - _SHARE_FOR_FORECASTS) * capacity + 0.5)
        # Two flat lists, since allocating an object for each call triggers more collections.
        self._unbatched: list[Event] = []
        self._kinds: list[Kind] = []
        self._batches = deque(spool.backlog() if spool else [])
        self._n_packed, self._n_removed = len(self._batches), 0
        self.size, self.dropped = sum(each.size for each in self._batches), 0
        self._is_closed = self._is_released = False
        self._lock, self._packing = threading.Lock(), threading.Lock()
        self._progress = threading.Condition()
        self._sender = _new_sender()
        self._n_logged, self._cause, self._next_warning = 0, "", 0.0

    def add(self, kind: Kind, events: list[Event]) -> None:
        """Add as many events as there is room for, and count the rest as dropped."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError(f"the client of stream {self._name!r} is closed")
            room = self._capacities[kind] - self.size
            kept = events if len(events) <= room else events[: max(room, 0)]
            self._unbatched += kept
            self._kinds += [kind] * len(kept)
            self.size += len(kept)
        if len(kept) < len(events):
            self.count_dropped(len(events) - len(kept), "the buffer is full")

    @property
    def n_unbatched(self) -> int:
        """How many events are not yet in a batch."""
        return len(self._unbatched)

    def close(self) -> None:
        """Reject further events, even from a call that is in progress."""
        with self._lock:
            self._is_closed = True

    def release_waiters(self) -> None:
        """End all calls to `wait_for`, since no more batches will be sent."""
        with self._progress:
            self._is_released = True
            self._progress.notify_all()

    def count_dropped(self, count: int, cause: str) -> None:
        """Count events as lost."""
        with self._lock:
            self.dropped += count
            self._cause = cause
        self.log_dropped()

    def log_dropped(self) -> None:
        """Log the events dropped since the last warning, at a limited rate."""
        with self._lock:
            if self.dropped == self._n_logged or time.monotonic() < self._next_warning:
                return
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            count, total, cause = self.dropped - self._n_logged, self.dropped, self._cause
            self._n_logged = total
        _log.warning("stream %r dropped %d events (%d so far): %s", self._name, count, total, cause)

    def pack(self) -> int:
        """Batch the unbatched events. Returns the number of batches so far, for `wait_for`."""
        with self._packing:
            with self._lock:
                kinds, added, self._kinds, self._unbatched = self._kinds, self._unbatched, [], []
            for kind, events in _batches_by_kind(kinds, added):
                self._pack(kind, events)
            return self._n_packed

    def first(self) -> tuple[Batch, bytes] | None:
        """The next batch to send, and its body."""
        while self._batches:
            batch = self._batches[0]
            if body := batch.body or (self._spool.read(batch) if self._spool else None):
                return batch, body
            if body is not None:
                self.count_dropped(batch.size, "their file in the spool is empty")
            self.remove_first()
        return None

    def remove_first(self) -> None:
        """Remove the batch that `first` returned."""
        batch = self._batches.popleft()
        if self._spool:
            with suppress(OSError):  # Sending it again does no harm.
                self._spool.remove(batch)
        with self._lock:
            self.size -= batch.size
        with self._progress:
            self._n_removed += 1
            self._progress.notify_all()

    def wait_for(self, n_batches: int, timeout: float | None) -> bool:
        """Wait until this many batches have been removed. Returns False on timeout."""
        with self._progress:
            self._progress.wait_for(
                lambda: self._n_removed >= n_batches or self._is_released, timeout
            )
            return self._n_removed >= n_batches

    def n_only_in_memory(self) -> int:
        """How many events would be lost with the process."""
        return self.n_unbatched + sum(batch.size for batch in list(self._batches) if batch.body)

    def _pack(self, kind: Kind, events: list[Event]) -> None:
        batch = Batch(self._sender, self._n_packed, kind, len(events))
        body = _body(batch, events)
        if len(body) > _BATCH_BYTES and len(events) > 1:
            self._pack(kind, events[: len(events) // 2])
            self._pack(kind, events[len(events) // 2 :])
            return
        if self._spool is None:
            batch = batch._replace(body=body)
        else:
            try:
                self._spool.write(batch, body)
            except OSError as error:
                _log.warning("stream %r keeps a batch in memory only: %s", self._name, error)
                # Change sender, or another process could send its later batches and skip this one.
                batch, self._sender = batch._replace(body=body), _new_sender()
        self._batches.append(batch)
        self._n_packed += 1


def _new_sender() -> str:
    """A unique sender name. Names sort by their time of creation."""
    return f"{time.time_ns():016x}-{secrets.token_hex(8)}"


def _batches_by_kind(kinds: list[Kind], events: list[Event]) -> Iterator[tuple[Kind, list[Event]]]:
    """Group events within chunks, so that in a backlog outcomes keep up with their forecasts."""
    for start in range(0, len(events), BATCH_EVENTS):
        chunk: dict[Kind, dict[bool, list[Event]]] = {kind: {} for kind in get_args(Kind)}
        rows = slice(start, start + BATCH_EVENTS)
        for kind, event in zip(kinds[rows], events[rows], strict=True):
            # No model means the latest version, which a server resolves once for each request.
            chunk[kind].setdefault("model" in event, []).append(event)
        yield from ((kind, each) for kind, groups in chunk.items() for each in groups.values())


def _body(batch: Batch, events: list[Event]) -> bytes:
    request = {"sender": batch.sender, "sequence": batch.sequence, "events": events}
    if batch.kind == "revisions":
        request["revise"] = True
    # A lone surrogate in one event's context would make the whole batch unreadable.
    return json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
