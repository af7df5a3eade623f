"""Moving a stream whole from one store to another."""

import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from driftcal.serve.limits import MAX_STREAMS
from driftcal.serve.store.base import LeaseLost, Row, Store, StoreError


def require_movable(names: Iterable[str], source: Store, target: Store) -> None:
    """Refuse a list that could be moved only in part."""
    here, there = set(source.names()), set(target.names())
    for name in names:
        if name in there:
            raise ValueError(f"{target.place} already has a stream {name!r}")
        if name not in here:
            raise ValueError(f"{source.place} has no stream {name!r}")
        there.add(name)
    if len(there) > MAX_STREAMS:
        raise ValueError(f"{target.place} would have over {MAX_STREAMS:,} streams")


def move(name: str, source: Store, target: Store, keep: bool = False) -> None:
    """Copy a stream, check the copy, and unless told to `keep` it, delete the original.

    The stream's lease is taken first, so no server can acknowledge an event that the copy lacks.
    """
    with _renewing(source), _renewing(target):
        if (holding := source.holdings().get(name)) is None:
            raise ValueError(f"{source.place} has no stream {name!r}")
        if not (taken := source.take_over([holding.lease])):
            raise OSError(f"stream {name!r} is changing hands: try again")
        [lease] = taken
        with target.transaction():
            if not target.create(name, *source.head(name)):
                raise ValueError(f"{target.place} already has a stream {name!r}")
            original = hashlib.sha256()
            for table, row in _rows(source, name):
                target.insert(table, name, *row)
                original.update(_as_bytes(row))
            copy = hashlib.sha256()
            for _, row in _rows(target, name):
                copy.update(_as_bytes(row))
            if copy.digest() != original.digest():
                raise OSError(f"the copy of {name!r} differs from the original, so none was kept")
            if source.holdings().get(name, holding).lease != lease:
                raise OSError(f"a server took stream {name!r} back during the move: try again")
        if not keep:
            try:
                source.delete(lease)
            except LeaseLost:
                advice = f"delete the copy in {target.place}, which may lack events, and try again"
                raise OSError(f"a server took stream {name!r} back at the end: {advice}") from None
            source.sweep(name)


def _rows(store: Store, name: str) -> Iterator[tuple[str, Row]]:
    snapshot, start = store.head(name)[0], 0
    for piece in store.pieces(name, snapshot):
        yield "pieces", (snapshot, start, piece)
        start += len(piece)
    for table in ("calls", "maps"):
        for row in store.rows(table, name, after=snapshot if table == "calls" else 0):
            yield table, row
    for *term, pinned in store.rows("terms", name):
        yield "terms", (*term, bool(pinned))


def _as_bytes(row: Row) -> bytes:
    return b"".join(value if isinstance(value, bytes) else repr(value).encode() for value in row)


@contextmanager
def _renewing(store: Store) -> Iterator[None]:
    is_done = threading.Event()

    def renew() -> None:
        while not is_done.wait(min(store.lease_seconds / 5, 1)):
            with suppress(StoreError):  # If the lease lapses, the move finds out.
                store.renew()

    store.renew()
    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
