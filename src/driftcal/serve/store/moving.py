"""Moving a stream from one store to another."""

import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from driftcal.serve.limits import MAX_STREAMS
from driftcal.serve.store.base import LeaseLost, Row, Store, StoreError
from driftcal.serve.store.schema import Lease


def require_movable(names: Iterable[str], source: Store, target: Store, replace: bool) -> None:
    """Check in advance that all of these streams can be moved."""
    here, there = set(source.names()), set(target.names())
    for name in names:
        if name not in here and not _source_digest(name, target):
            raise ValueError(f"{source.location} has no stream {name!r}")
        if name in here and name in there and not replace and not _is_copied(name, source, target):
            raise _name_taken(name, target)
        there.add(name)
    if len(there) > MAX_STREAMS:
        raise ValueError(f"{target.location} would have over {MAX_STREAMS:,} streams")


def move(
    name: str, source: Store, target: Store, keep: bool = False, replace: bool = False
) -> None:
    """Copy a stream, verify the copy, and delete the original unless `keep` is true.

    The stream's lease is taken first, so no server can acknowledge an event that the copy lacks.
    An interrupted move can be repeated.
    """
    if not source.has(name) and _source_digest(name, target):
        return
    with _renewing(source), _renewing(target):
        lease = _take_lease(name, source)
        if any(each.lease == lease for each in target.ownerships().values()):
            raise ValueError("--from and --to are the same store")
        if replace or not _is_copied(name, source, target):
            with target.transaction():
                if replace and target.has(name):
                    target.delete(_take_lease(name, target))
                digest = _copy(name, source, target)
                if not keep:
                    target.insert("arrivals", name, digest)
                if lease not in (each.lease for each in source.ownerships().values()):
                    raise OSError(f"a server took stream {name!r} back during the move: try again")
        if not keep:
            try:
                source.delete(lease)
            except LeaseLost:
                advice = (
                    f"the copy in {target.location} may lack events, so try again with --replace"
                )
                raise OSError(f"a server took stream {name!r} back at the end: {advice}") from None
            source.purge(name)


def _take_lease(name: str, store: Store) -> Lease:
    if (ownership := store.ownerships().get(name)) is None:
        raise ValueError(f"{store.location} has no stream {name!r}")
    if not (taken := store.take_over([ownership.lease])):
        raise OSError(f"stream {name!r} is being taken over by a server: try again")
    return taken[0]


def _copy(name: str, source: Store, target: Store) -> str:
    """Copy and verify a stream's rows, and return their digest."""
    if not target.create(name, *source.head(name)):
        raise _name_taken(name, target)
    for table, row in _rows(source, name):
        target.insert(table, name, *row)
    if (digest := _digest(name, source)) != _digest(name, target):
        raise OSError(f"the copy of {name!r} differs from the original, so none was kept")
    return digest


def _source_digest(name: str, target: Store) -> str | None:
    """The digest that a stream had when it was moved to this store, if it was."""
    rows = target.run("SELECT original FROM arrivals WHERE stream = :name", name=name)
    return rows[0][0] if rows else None


def _is_copied(name: str, source: Store, target: Store) -> bool:
    """Whether an earlier move copied all that the source has. The copy may have grown since."""
    original = _source_digest(name, target)
    return original is not None and original == _digest(name, source)


def _name_taken(name: str, target: Store) -> ValueError:
    return ValueError(
        f"{target.location} already has a stream {name!r}, which may differ from this one. Add "
        "--replace to overwrite it, or keep it and delete the other with DELETE /v1/streams/NAME"
    )


def _rows(store: Store, name: str) -> Iterator[tuple[str, Row]]:
    snapshot, start = store.head(name)[0], 0
    for chunk in store.snapshot_chunks(name, snapshot):
        yield "pieces", (snapshot, start, chunk)
        start += len(chunk)
    for table in ("calls", "maps"):
        for row in store.rows(table, name, after=snapshot if table == "calls" else 0):
            yield table, row
    for *activation, pinned in store.rows("terms", name):
        yield "terms", (*activation, bool(pinned))


def _digest(name: str, store: Store) -> str:
    digest = hashlib.sha256()
    for _, row in _rows(store, name):
        for value in row:
            digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return digest.hexdigest()


@contextmanager
def _renewing(store: Store) -> Iterator[None]:
    """Renew a store's leases on a background thread."""
    is_done = threading.Event()

    def renew() -> None:
        while not is_done.wait(min(store.lease_seconds / 5, 1)):
            with suppress(StoreError):  # An expired lease is detected by the move.
                store.renew()

    store.renew()
    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
