"""The store's interface, and the queries that SQLite and PostgreSQL share."""

import os
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import IO, Any, NamedTuple, Protocol

from driftcal.serve.clock import Outage
from driftcal.serve.errors import StreamNotHeld
from driftcal.serve.store.schema import Call, Lease

Row = tuple[Any, ...]
Receiver = Callable[[float, dict[str, Any], bytes], None]

CHUNK_BYTES = 2**20
_BATCH_BYTES = 2**22
_BATCH_ROWS = 256
_KEYS = {"calls": "number", "terms": "number", "maps": "id", "pieces": "snapshot, start"}
_SIZES = {
    "calls": "length(body)",
    "terms": "0",
    "maps": "length(content)",
    "pieces": "length(content)",
}
_CURRENT = "(SELECT snapshot FROM streams WHERE name = :name)"
_DELETION = (
    "DELETE FROM streams WHERE name = :name",
    "DELETE FROM arrivals WHERE stream = :name",
    "INSERT INTO deleted VALUES (:name, (SELECT digest FROM maps WHERE stream = :name AND id = 1)) "
    "ON CONFLICT DO NOTHING",
)


class StoreError(OSError):
    """The database failed. A write may have been committed all the same, but never in part."""


class LeaseLost(StreamNotHeld):
    """A write was rejected: the stream has another holder, is deleted, or has lost commits."""


class Ownership(NamedTuple):
    """A stream's lease, and the server that holds it."""

    lease: Lease
    holder: int | None  # None once that server has stopped renewing.


class MessageQueue(Protocol):
    """Carries messages between servers, each at most once."""

    def send(self, server: int, head: dict[str, Any], body: bytes) -> None:
        """Queue a message."""

    async def run(self) -> None:
        """Send and receive until cancelled."""


class Store(ABC):
    """Stores a snapshot, a write-ahead log and numbered maps for each stream. It is thread-safe.

    Each write is durable when it returns. A write that takes a lease is fenced: it checks the
    lease in its own transaction, so a holder that has been replaced can change nothing.

    Attributes:
        location: Its address, without credentials.
        server: The id of this process, among all that share the database.
        lease_seconds: How long its leases last after `renew`.
    """

    lease_seconds: float
    _ROW_LOCK: str  # The clause that locks a selected row until the transaction ends.

    def __init__(self, location: str) -> None:
        self.location, self.server = location, random_id()

    @abstractmethod
    def run(self, statement: str, **values: Any) -> list[Row]:
        """The rows of one statement, whose parameters are written as `:name`."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Commit this thread's statements together, or not at all."""

    @abstractmethod
    def append(self, calls: Sequence[tuple[Lease, Call]]) -> None:
        """Log calls: all of them, or none if any lease is lost."""

    @abstractmethod
    def renew(self) -> None:
        """Extend all of this server's leases."""

    @abstractmethod
    def servers(self) -> set[int]:
        """The ids of the servers whose leases are valid."""

    @abstractmethod
    def close(self) -> None:
        """Give up all leases, and disconnect."""

    @contextmanager
    def fenced(self, lease: Lease) -> Iterator[None]:
        """A transaction during which the lease is guaranteed to be valid."""
        with self.transaction():
            self.require(lease)
            yield

    def require(self, lease: Lease) -> None:
        """Raise `LeaseLost` unless the lease is valid."""
        if not self._is_valid(lease):
            raise LeaseLost(lease.name)

    def _is_valid(self, lease: Lease) -> bool:
        query = f"SELECT 1 FROM streams WHERE name = :name AND fence = :fence {self._ROW_LOCK}"
        return bool(self.run(query, **lease._asdict()))

    def message_queue(self, receive: Receiver, on_loss: Callable[[], None]) -> MessageQueue | None:
        """The channel to the other servers, or None if the store cannot be shared.

        Args:
            receive: Called with each message's age in seconds, its head and its body.
            on_loss: Called when messages may have been lost.
        """
        return None

    def ownerships(self) -> dict[str, Ownership]:
        """The ownership of every stream, by name."""
        rows, alive = self.run("SELECT name, fence, holder FROM streams"), self.servers()
        return {
            name: Ownership(Lease(name, fence), holder if holder in alive else None)
            for name, fence, holder in rows
        }

    def names(self) -> list[str]:
        """The streams, in order."""
        return sorted(name for (name,) in self.run("SELECT name FROM streams"))

    def has(self, name: str) -> bool:
        """Whether there is such a stream."""
        return bool(self.run("SELECT 1 FROM streams WHERE name = :name", name=name))

    def take_over(self, leases: Iterable[Lease]) -> list[Lease]:
        """Replace these leases by new ones. If servers race for a lease, only one gets it."""
        update = "UPDATE streams SET holder = :server, fence = :fence WHERE name = :name"
        replacements = {Lease(name, random_id()): old for name, old in sorted(leases)}
        with self.transaction():
            for new, old in replacements.items():
                self.run(f"{update} AND fence = :old", server=self.server, old=old, **new._asdict())
            return [lease for lease in replacements if self._is_valid(lease)]

    def create(self, name: str, snapshot: int = 0, outage: Outage | None = None) -> Lease | None:
        """Add a stream, unless it exists. Write its snapshot in the same transaction."""
        lease = Lease(name, random_id())
        self.run(
            "INSERT INTO streams "
            "VALUES (:name, :snapshot, :server, :fence, :began, :ended, :catch_up) "
            "ON CONFLICT DO NOTHING",
            snapshot=snapshot,
            server=self.server,
            **lease._asdict(),
            **(outage or Outage())._asdict(),
        )
        if not self._is_valid(lease):
            return None
        for table in _KEYS:  # A deleted stream of this name may not have been purged yet.
            self.run(f"DELETE FROM {table} WHERE stream = :name", name=name)
        return lease

    def delete(self, lease: Lease) -> None:
        """Delete a stream. Call `purge` to free its space."""
        with self.fenced(lease):
            for statement in _DELETION:
                self.run(statement, name=lease.name)

    def head(self, name: str) -> tuple[int, Outage]:
        """The number of a stream's snapshot, and its latest outage."""
        query = "SELECT snapshot, began, ended, catch_up FROM streams WHERE name = :name"
        for snapshot, *outage in self.run(query, name=name):
            return snapshot, Outage(*outage)
        raise LeaseLost(name)

    def save_outages(self, outages: Mapping[Lease, Outage]) -> None:
        """Replace each stream's latest outage, if its lease is still valid."""
        with self.transaction():
            for lease, outage in sorted(outages.items()):
                self.run(
                    "UPDATE streams SET began = :began, ended = :ended, catch_up = :catch_up "
                    "WHERE name = :name AND fence = :fence",
                    **lease._asdict(),
                    **outage._asdict(),
                )

    def calls(self, name: str, after: int) -> Iterator[Call]:
        """The logged calls after this one, in order."""
        return map(Call._make, self.rows("calls", name, after))

    def rows(self, table: str, name: str, after: int = 0) -> Iterator[Row]:
        """A stream's rows in a table, without the name column, read a few megabytes at a time."""
        wanted = _first_rows(table, f"{_KEYS[table]} > :after")
        while limit := self._batch_size(table, wanted, name=name, after=after):
            for row in self.run(f"SELECT * {wanted}", name=name, after=after, limit=limit):
                yield row[1:]
                after = row[1]

    def insert(self, table: str, *row: Any) -> None:
        """Add one whole row."""
        values = {f"column{index}": value for index, value in enumerate(row)}
        self.run(f"INSERT INTO {table} VALUES (:{', :'.join(values)})", **values)

    def snapshot_chunks(self, name: str, snapshot: int) -> Iterator[bytes]:
        """A snapshot's bytes. They end early if a newer snapshot replaces it meanwhile."""
        query = (
            "SELECT content FROM pieces "
            "WHERE stream = :name AND snapshot = :snapshot AND start = :start"
        )
        start = 0
        while found := self.run(query, name=name, snapshot=snapshot, start=start):
            yield found[0][0]
            start += len(found[0][0])

    def write_snapshot(self, lease: Lease, number: int, file: IO[bytes]) -> None:
        """Make a file the stream's snapshot. Each chunk is its own short transaction."""
        self._delete_incomplete_snapshots(lease)
        try:
            start = 0
            while chunk := file.read(CHUNK_BYTES):
                with self.fenced(lease):
                    self.insert("pieces", lease.name, number, start, chunk)
                start += len(chunk)
            with self.fenced(lease):
                adopt = "UPDATE streams SET snapshot = :number WHERE name = :name"
                self.run(adopt, number=number, name=lease.name)
        except StoreError:
            self._delete_incomplete_snapshots(lease)  # Free the space for requests.
            raise

    def _delete_incomplete_snapshots(self, lease: Lease) -> None:
        held = "(SELECT snapshot FROM streams WHERE name = :name AND fence = :fence)"
        self.delete_in_batches("pieces", f"snapshot > {held}", **lease._asdict())

    def purge(self, name: str) -> None:
        """Delete the rows that a snapshot has superseded, or all rows of a deleted stream."""
        if self.has(name):
            self.delete_in_batches("calls", f"number <= {_CURRENT}", name=name)
            self.delete_in_batches("pieces", f"snapshot < {_CURRENT}", name=name)
        else:
            for table in _KEYS:  # `pieces` is last, since `unpurged` looks there.
                self.delete_in_batches(table, f"{_CURRENT} IS NULL", name=name)

    def unpurged(self) -> list[str]:
        """The streams whose purge was interrupted."""
        rows = self.run(
            "SELECT DISTINCT stream FROM pieces LEFT JOIN streams ON name = stream "
            "WHERE name IS NULL OR pieces.snapshot < streams.snapshot"
        )
        return [name for (name,) in rows]

    def delete_in_batches(self, table: str, condition: str, **values: Any) -> None:
        """Delete rows of the stream `name`, in batches too small to delay other writes."""
        key, wanted = _KEYS[table], _first_rows(table, condition)
        delete = f"DELETE FROM {table} WHERE stream = :name AND ({key}) IN (SELECT {key} {wanted})"
        while limit := self._batch_size(table, wanted, **values):
            self.run(delete, limit=limit, **values)

    def _batch_size(self, table: str, wanted: str, **values: Any) -> int:
        """How many of the wanted rows fit in a batch. It is 0 only if there are none."""
        sizes = self.run(f"SELECT {_SIZES[table]} {wanted}", limit=_BATCH_ROWS, **values)
        totals = list(accumulate(size for (size,) in sizes))
        return max(bisect_right(totals, _BATCH_BYTES), 1) if totals else 0

    def vacuum(self) -> None:
        """Remove deleted rows from the database's files, unless that is its administrator's job."""
        return

    def check_free_space(self, size: int) -> None:
        """Raise unless this many bytes can be written."""
        self.insert("probe", os.urandom(size))
        self.run("DELETE FROM probe")


def _first_rows(table: str, condition: str) -> str:
    return f"FROM {table} WHERE stream = :name AND {condition} ORDER BY {_KEYS[table]} LIMIT :limit"


def random_id() -> int:
    """A server id or a fencing token. It is random, so a recreated stream never repeats one."""
    return 1 + secrets.randbits(62)
