"""The store's interface, in SQL that both databases take."""

import os
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import IO, Any, NamedTuple, Protocol

from driftcal.serve.outages import Outage
from driftcal.serve.store.schema import Call, Lease

Row = tuple[Any, ...]
Receiver = Callable[[float, dict[str, Any], bytes], None]

PIECE_BYTES = 2**20
_PAGE_BYTES = 2**22
_STEP_ROWS = 256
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


class LeaseLost(Exception):
    """The stream has another holder, is deleted, or has lost commits. Nothing was written."""


class Holding(NamedTuple):
    """Who holds a stream."""

    lease: Lease
    holder: int | None  # None once that server has stopped renewing.


class Mailbox(Protocol):
    """Carries messages between servers, each at most once."""

    def send(self, server: int, head: dict[str, Any], body: bytes) -> None:
        """Queue a message."""

    async def run(self) -> None:
        """Send and receive until cancelled."""


class Store(ABC):
    """For each stream a snapshot, the calls made since, and its maps. Any thread may call it.

    Each write is durable when it returns. A write that takes a lease is fenced: it checks the
    lease in its own transaction, so a holder that has been replaced can change nothing.

    Attributes:
        place: Its address, fit to print.
        server: This opening's identity, among all that share the database.
        lease_seconds: How long its leases last after `renew`.
    """

    lease_seconds: float
    _ROW_LOCK: str  # Keeps a row that was read as it is, until the transaction ends.

    def __init__(self, place: str) -> None:
        self.place, self.server = place, unique()

    @abstractmethod
    def run(self, statement: str, **values: Any) -> list[Row]:
        """The rows of one statement, whose parameters are written as `:name`."""

    @abstractmethod
    def change(self, statement: str, **values: Any) -> int:
        """How many rows a statement changes."""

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
        """The servers whose leases are good."""

    @abstractmethod
    def close(self) -> None:
        """Give up all leases, and disconnect."""

    @contextmanager
    def fenced(self, lease: Lease) -> Iterator[None]:
        """A transaction during which the lease is good."""
        with self.transaction():
            self.require(lease)
            yield

    def require(self, lease: Lease) -> None:
        """Raise `LeaseLost` unless the lease is good."""
        held = f"SELECT 1 FROM streams WHERE name = :name AND fence = :fence {self._ROW_LOCK}"
        if not self.run(held, **lease._asdict()):
            raise LeaseLost(lease.name)

    def mailbox(self, receive: Receiver, on_loss: Callable[[], None]) -> Mailbox | None:
        """The way to the other servers, if there can be any.

        Args:
            receive: Takes each message's age in seconds, its head and its body.
            on_loss: Called when messages may have been lost.
        """
        return None

    def holdings(self) -> dict[str, Holding]:
        """Every stream, by name."""
        rows, alive = self.run("SELECT name, fence, holder FROM streams"), self.servers()
        return {
            name: Holding(Lease(name, fence), holder if holder in alive else None)
            for name, fence, holder in rows
        }

    def names(self) -> list[str]:
        """The streams, in order."""
        return sorted(name for (name,) in self.run("SELECT name FROM streams"))

    def has(self, name: str) -> bool:
        """Whether there is such a stream."""
        return bool(self.run("SELECT 1 FROM streams WHERE name = :name", name=name))

    def take_over(self, leases: Iterable[Lease]) -> list[Lease]:
        """Void these leases, and return new ones. Of servers that race for one, one gets it."""
        taken = []
        with self.transaction():
            for name, old in sorted(leases):
                new = Lease(name, unique())
                if self.change(
                    "UPDATE streams SET holder = :server, fence = :fence "
                    "WHERE name = :name AND fence = :old",
                    server=self.server,
                    old=old,
                    **new._asdict(),
                ):
                    taken.append(new)
        return taken

    def create(self, name: str, snapshot: int = 0, outage: Outage | None = None) -> Lease | None:
        """Add a stream, unless it exists. Write its snapshot in the same transaction."""
        lease = Lease(name, unique())
        if not self.change(
            "INSERT INTO streams "
            "VALUES (:name, :snapshot, :server, :fence, :began, :ended, :catch_up) "
            "ON CONFLICT DO NOTHING",
            snapshot=snapshot,
            server=self.server,
            **lease._asdict(),
            **(outage or Outage())._asdict(),
        ):
            return None
        for table in _KEYS:  # A deleted stream of this name may not have been swept yet.
            self.run(f"DELETE FROM {table} WHERE stream = :name", name=name)
        return lease

    def delete(self, lease: Lease) -> None:
        """Drop a stream. `sweep` then frees its room."""
        with self.fenced(lease):
            for statement in _DELETION:
                self.run(statement, name=lease.name)

    def head(self, name: str) -> tuple[int, Outage]:
        """The number of a stream's snapshot, and its latest outage."""
        query = "SELECT snapshot, began, ended, catch_up FROM streams WHERE name = :name"
        for snapshot, *outage in self.run(query, name=name):
            return snapshot, Outage(*outage)
        raise LeaseLost(name)

    def note(self, outages: Mapping[Lease, Outage]) -> None:
        """Replace each stream's latest outage, if its lease is still good."""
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
        """A stream's numbered rows, less its name. They are read a few megabytes at a time."""
        key = _KEYS[table]
        wanted = f"FROM {table} WHERE stream = :name AND {key} > :after"
        sizes = f"SELECT {key}, {_SIZES[table]} {wanted} ORDER BY {key} LIMIT 1000"
        page = f"SELECT * {wanted} AND {key} <= :last ORDER BY {key}"
        while ahead := self.run(sizes, name=name, after=after):
            total = 0
            for position, (last, size) in enumerate(ahead, 1):
                total += size
                if total >= _PAGE_BYTES or position == len(ahead):
                    for row in self.run(page, name=name, after=after, last=last):
                        yield row[1:]
                    after, total = last, 0

    def insert(self, table: str, *row: Any) -> None:
        """Add one whole row."""
        values = {f"column{index}": value for index, value in enumerate(row)}
        self.run(f"INSERT INTO {table} VALUES (:{', :'.join(values)})", **values)

    def pieces(self, name: str, snapshot: int) -> Iterator[bytes]:
        """A snapshot's bytes. They stop short if a newer one replaces it meanwhile."""
        query = (
            "SELECT content FROM pieces "
            "WHERE stream = :name AND snapshot = :snapshot AND start = :start"
        )
        start = 0
        while found := self.run(query, name=name, snapshot=snapshot, start=start):
            yield found[0][0]
            start += len(found[0][0])

    def write_snapshot(self, lease: Lease, number: int, file: IO[bytes]) -> None:
        """Make a file the stream's snapshot, a piece at a time so that calls get in between."""
        self._drop_drafts(lease)
        try:
            start = 0
            while piece := file.read(PIECE_BYTES):
                with self.fenced(lease):
                    self.insert("pieces", lease.name, number, start, piece)
                start += len(piece)
            with self.fenced(lease):
                adopt = "UPDATE streams SET snapshot = :number WHERE name = :name"
                self.run(adopt, number=number, name=lease.name)
        except StoreError:
            self._drop_drafts(lease)  # Leave what room there is to requests.
            raise

    def _drop_drafts(self, lease: Lease) -> None:
        held = "(SELECT snapshot FROM streams WHERE name = :name AND fence = :fence)"
        self.delete_in_steps("pieces", f"snapshot > {held}", **lease._asdict())

    def sweep(self, name: str) -> None:
        """Drop what a stream's snapshot has replaced, or all that a deleted stream has left."""
        if self.has(name):
            self.delete_in_steps("calls", f"number <= {_CURRENT}", name=name)
            self.delete_in_steps("pieces", f"snapshot < {_CURRENT}", name=name)
        else:
            for table in _KEYS:  # Pieces go last, since `unswept` looks for them.
                self.delete_in_steps(table, f"{_CURRENT} IS NULL", name=name)

    def unswept(self) -> list[str]:
        """The streams whose sweep was cut short."""
        rows = self.run(
            "SELECT DISTINCT stream FROM pieces LEFT JOIN streams ON name = stream "
            "WHERE name IS NULL OR pieces.snapshot < streams.snapshot"
        )
        return [name for (name,) in rows]

    def delete_in_steps(self, table: str, condition: str, **values: Any) -> None:
        """Delete rows of the stream `name`, in steps too short to hold up other writes."""
        key = _KEYS[table]
        wanted = f"FROM {table} WHERE stream = :name AND {condition} ORDER BY {key} LIMIT :limit"
        step = f"DELETE FROM {table} WHERE stream = :name AND ({key}) IN (SELECT {key} {wanted})"
        while ahead := self.run(f"SELECT {_SIZES[table]} {wanted}", limit=_STEP_ROWS, **values):
            totals = list(accumulate(size for (size,) in ahead))
            self.run(step, limit=max(bisect_right(totals, _PAGE_BYTES), 1), **values)

    def scrub(self) -> None:
        """Leave no trace of deleted rows in the files, where that is ours to do."""
        return

    def prove_room(self, size: int) -> None:
        """Raise unless this many bytes can be written."""
        self.insert("probe", os.urandom(size))
        self.run("DELETE FROM probe")


def unique() -> int:
    """Random, so that not even a stream that is deleted and made again repeats a fence."""
    return 1 + secrets.randbits(62)
