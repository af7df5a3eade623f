"""The store as a SQLite file, for one process."""

import math
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from driftcal.serve.store.base import LeaseLost, Row, Store, StoreError
from driftcal.serve.store.schema import FORMAT, TABLES, Call, Lease, create_table, require_readable

FILE_NAME = "driftcal.db"

_OLDEST_SQLITE = (3, 24)  # For ON CONFLICT.
_APPLICATION_ID = int.from_bytes(b"dcal")
_SETTINGS = """
PRAGMA page_size = 16384;  -- For a new file. A batch then takes a quarter as many writes.
PRAGMA wal_autocheckpoint = 500;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;  -- On macOS, a plain fsync stops at the drive's cache.
PRAGMA secure_delete = OFF;  -- Some builds would overwrite every snapshot they drop.
PRAGMA journal_size_limit = 16777216;
"""
_NEW = [create_table(table, "BLOB") for table in TABLES]
_FROM_FORMAT_1 = [
    "ALTER TABLE streams RENAME TO old_streams",
    *(create_table(table, "BLOB") for table in ("streams", "maps", "terms", "probe")),
    "INSERT INTO streams SELECT name, snapshot, 0, 0, began, ended, catch_up "
    "FROM old_streams, outage",
    "DROP TABLE old_streams",
    "DROP TABLE outage",
]
_FROM_FORMAT_2 = [create_table(table, "BLOB") for table in ("deleted", "arrivals")]
_MIGRATIONS = [_FROM_FORMAT_1, _FROM_FORMAT_2]
# If the lease is lost, the subquery makes the verb NULL, which violates its constraint.
_FENCED_CALL = "(?, ?, (SELECT ? FROM streams WHERE name = ? AND fence = ?), ?, ?, ?)"


class SqliteStore(Store):
    """Holds an exclusive lock on the folder, so it is the only server and leases never expire."""

    lease_seconds = math.inf
    _ROW_LOCK = ""  # A transaction locks the whole file.

    def __init__(self, folder: Path) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            oldest = ".".join(map(str, _OLDEST_SQLITE))
            raise OSError(f"Python here has SQLite {sqlite3.sqlite_version}: {oldest} is needed")
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(str(folder / FILE_NAME))
        self._turnstile, self._in_use = threading.Lock(), threading.Lock()
        self._owner: int | None = None
        with ExitStack() as opened:
            try:
                _lock(opened.enter_context(_connect(folder / "lock", timeout=0)), folder)
                self._db = opened.enter_context(_connect(folder / FILE_NAME, timeout=5))
                self._prepare()
            except (sqlite3.Error, StoreError) as error:
                raise OSError(f"cannot open {self.location}: {error}") from None
            self._opened = opened.pop_all()

    def _prepare(self) -> None:
        [(application, version, n_tables)] = self.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if n_tables and application != _APPLICATION_ID:
            raise ValueError(f"{self.location} is a database, but not driftcal's")
        require_readable(version, self.location)
        self._db.executescript(_SETTINGS)
        if version < FORMAT:
            with self.transaction():
                for statement in chain(*_MIGRATIONS[version - 1 :]) if n_tables else _NEW:
                    self.run(statement)
                self.run(f"PRAGMA application_id = {_APPLICATION_ID}")
                self.run(f"PRAGMA user_version = {FORMAT}")

    def run(self, statement: str, **values: Any) -> list[Row]:
        with self._locked():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._locked():
            if self._db.in_transaction:
                yield
                return
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield

    def append(self, calls: Sequence[tuple[Lease, Call]]) -> None:
        """Uses as few statements as SQLite allows, since each must reacquire the GIL."""
        rows = [(lease.name, *call[:2], *lease, *call[2:]) for lease, call in calls]
        max_rows = self._db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // _FENCED_CALL.count(
            "?"
        )
        with self._locked() if len(rows) <= max_rows else self.transaction():
            for start in range(0, len(rows), max_rows):
                batch = rows[start : start + max_rows]
                statement = f"INSERT INTO calls VALUES {', '.join([_FENCED_CALL] * len(batch))}"
                try:
                    self._db.execute(statement, list(chain.from_iterable(batch)))
                except sqlite3.IntegrityError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_CONSTRAINT_NOTNULL:
                        raise
                    raise LeaseLost from None

    def renew(self) -> None:
        """Nothing to do: the folder's lock covers all leases."""

    def servers(self) -> set[int]:
        return {self.server}

    def vacuum(self) -> None:
        """`secure_delete` would miss the copies that a row leaves when it moves between pages."""
        with self._locked():
            self.run("VACUUM")
            if self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise StoreError("another program is reading the file, so old pages remain")

    def check_free_space(self, size: int) -> None:
        self.run("PRAGMA wal_checkpoint")  # So that the log's own space can be used again.
        super().check_free_space(size)

    def close(self) -> None:
        with self._locked():
            self._opened.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A reentrant lock on the connection. The turnstile prevents starvation."""
        with ExitStack() as stack:
            if self._owner != threading.get_ident():
                with self._turnstile:
                    stack.enter_context(self._in_use)
                self._owner = threading.get_ident()
                stack.callback(setattr, self, "_owner", None)
            try:
                yield
            except sqlite3.Error as error:
                raise StoreError(str(error)) from error


def _connect(path: Path, timeout: float) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False))


def _lock(file: sqlite3.Connection, folder: Path) -> None:
    """SQLite's file lock works on every system, and ends with the process however that ends."""
    try:
        file.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise OSError(f"{folder} is locked: another driftcal serve is already using it") from None
