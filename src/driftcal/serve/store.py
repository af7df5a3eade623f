"""The folder on disk: for each stream, one snapshot and the calls made since."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from driftcal.serve.outages import Outage

FORMAT = 1
"""Covers the tables and the bodies of logged calls. Snapshots carry the state format's number."""

FILE_NAME = "driftcal.db"
_APPLICATION_ID = int.from_bytes(b"dcal")
_TABLES = f"""
BEGIN;
CREATE TABLE streams (name TEXT PRIMARY KEY, snapshot INTEGER NOT NULL);
-- A snapshot is numbered by the last call it holds, and counts once `streams` names it.
CREATE TABLE pieces (
    stream TEXT, snapshot INTEGER, start INTEGER, content BLOB NOT NULL,
    PRIMARY KEY (stream, snapshot, start)
);
CREATE TABLE calls (
    stream TEXT, number INTEGER, verb TEXT NOT NULL, time REAL NOT NULL,
    body BLOB NOT NULL, forecasts BLOB NOT NULL,
    PRIMARY KEY (stream, number)
);
CREATE TABLE outage (began REAL, ended REAL, catch_up REAL, padding BLOB);
INSERT INTO outage VALUES (0, 0, 0, NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;  -- On macOS, a plain fsync stops at the drive's cache.
PRAGMA secure_delete = OFF;  -- Some builds would overwrite every snapshot they drop.
PRAGMA journal_size_limit = 8388608;
"""

Verb = Literal["forecasts", "outcomes", "advance", "skip"]


class Call(NamedTuple):
    """One call to a stream's calibrator, with all that is needed to make it again."""

    stream: str
    number: int
    verb: Verb
    time: float
    body: bytes
    forecasts: bytes  # As acknowledged, in little-endian doubles.


class Store:
    """Holds the folder's lock until closed. Each write is on disk when it returns, or raises.

    It is for one thread at a time.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / FILE_NAME
        with ExitStack() as opened:
            try:
                _lock(opened.enter_context(_connect(folder / "lock", timeout=0)), folder)
                self._db = opened.enter_context(_connect(self.path, timeout=5))
                self._prepare()
            except sqlite3.Error as error:
                raise OSError(f"cannot open {self.path}: {error}") from None
            self.close = opened.pop_all().close

    def _prepare(self) -> None:
        application, version, n_tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if n_tables and application != _APPLICATION_ID:
            raise ValueError(f"{self.path} is a database, but not driftcal's")
        if version > FORMAT:
            raise ValueError(
                f"{self.path} has format {version}, which is newer than this release reads "
                f"({FORMAT}): upgrade driftcal"
            )
        self._db.executescript(_SETTINGS if n_tables else _SETTINGS + _TABLES)

    def names(self) -> list[str]:
        """The streams."""
        return [name for (name,) in self._db.execute("SELECT name FROM streams")]

    def outage(self) -> Outage:
        """The latest outage."""
        return Outage(*self._db.execute("SELECT began, ended, catch_up FROM outage").fetchone())

    def snapshot(self, name: str) -> bytes:
        """A stream's latest whole snapshot."""
        pieces = self._db.execute(
            "SELECT content FROM pieces JOIN streams USING (snapshot) "
            "WHERE stream = :name AND name = :name ORDER BY start",
            {"name": name},
        )
        return b"".join(content for (content,) in pieces)

    def calls(self, name: str) -> Iterator[Call]:
        """The calls since that snapshot, in order."""
        rows = self._db.execute("SELECT * FROM calls WHERE stream = ? ORDER BY number", [name])
        return map(Call._make, rows)

    def note(self, outage: Outage) -> None:
        """Replace the latest outage."""
        self._db.execute("UPDATE outage SET began = ?, ended = ?, catch_up = ?", outage)

    def append(self, calls: Sequence[Call]) -> None:
        """Log up to 5,000 calls. One statement waits for the GIL once, and not once a row."""
        rows = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(calls))
        self._db.execute(f"INSERT INTO calls VALUES {rows}", list(chain.from_iterable(calls)))

    def add_piece(self, name: str, snapshot: int, start: int, content: memoryview) -> None:
        """Write part of a snapshot. Calls can be logged between one piece and the next."""
        self._db.execute("INSERT INTO pieces VALUES (?, ?, ?, ?)", [name, snapshot, start, content])

    def adopt(self, name: str, snapshot: int) -> None:
        """Make a finished snapshot the stream's own, and drop all that it replaces."""
        with self._transaction():
            for statement in (
                "REPLACE INTO streams VALUES (:name, :snapshot)",
                "DELETE FROM pieces WHERE stream = :name AND snapshot != :snapshot",
                "DELETE FROM calls WHERE stream = :name AND number <= :snapshot",
            ):
                self._db.execute(statement, {"name": name, "snapshot": snapshot})

    def drop_drafts(self) -> None:
        """Drop the pieces of snapshots that were never finished."""
        self._db.execute(
            "DELETE FROM pieces WHERE (stream, snapshot) NOT IN (SELECT * FROM streams)"
        )

    def delete(self, name: str) -> None:
        """Drop a stream."""
        with self._transaction():
            self._db.execute("DELETE FROM streams WHERE name = ?", [name])
            self._db.execute("DELETE FROM pieces WHERE stream = ?", [name])
            self._db.execute("DELETE FROM calls WHERE stream = ?", [name])

    def prove_room(self, size: int) -> None:
        """Raise unless this many bytes can be written."""
        self._db.execute("PRAGMA wal_checkpoint")  # So that the log's own space can be used again.
        self._db.execute("UPDATE outage SET padding = randomblob(?)", [size])
        self._db.execute("UPDATE outage SET padding = NULL")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield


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
