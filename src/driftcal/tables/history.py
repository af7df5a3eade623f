"""The record of processed files and rows that lets updates learn each row exactly once."""

import hashlib
import math
import os
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state.saveable import State, StateError
from driftcal.tables.database import Database, double, literal, read_parquet
from driftcal.tables.files.table import Part
from driftcal.tables.joining import OLD, id_kind_of, make_ids_text
from driftcal.tables.values.ids import INTEGERS, TEXT

KIND = "updates"
TIME_OF = {"forecasts": "times", "outcomes": "outcome_times"}

GRACE = 7 * 86_400
"""How long rows are remembered beyond their window, so that late ones can be told from repeats."""
MAX_GRACE_ROWS = 5_000_000

_VERSION = 1
_KEPT = {
    "forecasts": ("ids", "times", "models", "windows"),
    "outcomes": ("ids", "outcomes", "outcome_times"),
}

FILE = np.dtype(
    [("stamp", "<i8"), ("taken", "<i8"), ("first", "<f8"), ("last", "<f8"), ("next", "<f8")]
)
"""A file's fingerprint, its count of learned rows, their time span, and the next row's time."""

Files = NDArray[np.void]


def fingerprint_of(part: Part) -> int:
    """A number that changes whenever a file does. It is random for a data frame."""
    if part.entry is None:
        return secrets.randbits(63)
    facts = os.fsencode(part.entry.version)
    return int.from_bytes(hashlib.blake2b(facts, digest_size=8).digest(), signed=True)


def files_read(database: Database, table: str, stamps: list[int], as_of: float) -> Files:
    """A record of each file that was read into a table."""
    files = np.array([(s, 0, math.inf, -math.inf, math.inf) for s in stamps], FILE)
    time = TIME_OF[table]
    for part, *facts in database.run(
        f"""
        SELECT part, count() FILTER ({time} < $1), coalesce(min({time}), 'inf'),
            coalesce(max({time}) FILTER ({time} < $1), '-inf'),
            coalesce(min({time}) FILTER ({time} >= $1), 'inf')
        FROM {table} GROUP BY part""",
        as_of,
    ):
        files[part] = stamps[part], *facts
    return files


@dataclass
class UpdateHistory:
    """The files that were read, and the rows from `since` to `as_of` that were learned.

    Saved states store the field names, so they must not change.
    """

    as_of: float
    id_kind: str
    is_two_tables: bool
    has_dates: bool
    batch_size: int
    since: float = -math.inf
    files: dict[str, Files] = field(default_factory=dict)
    rows: dict[str, bytes] = field(default_factory=dict)  # Each table's, as a Parquet file.

    def store_rows(self, database: Database, window: float) -> None:
        """Store the rows of the open window, and of the grace period before it."""
        horizon = self.as_of - window
        self.since = max(self.since, horizon - GRACE)
        recent = "FROM forecasts WHERE times >= $1 AND times < $2"
        if database.value(f"SELECT count() {recent}", self.since, horizon) > MAX_GRACE_ROWS:
            last = f"SELECT times {recent} ORDER BY times DESC LIMIT 1 OFFSET {MAX_GRACE_ROWS}"
            self.since = math.nextafter(database.value(last, self.since, horizon), math.inf)
        for table, time in TIME_OF.items():
            names = ", ".join(n for n in _KEPT[table] if n in database.names(table))
            copy = database.new_file()
            database.run(
                f"""COPY (SELECT {names} FROM {table} WHERE {time} >= ?)
                TO {literal(str(copy))} (FORMAT parquet, COMPRESSION zstd, PARQUET_VERSION v2)""",
                self.since,
            )
            self.rows[table] = copy.read_bytes()

    def merge_rows(self, database: Database, table: str, before: float) -> int:
        """Add the stored rows to a table, in place of any that were read again.

        Rows from before `since` are dropped. Returns the number of late rows: those that are new,
        but timed before `before`.
        """
        copy, time = database.new_file(), TIME_OF[table]
        copy.write_bytes(self.rows[table])
        database.run(f"CREATE OR REPLACE VIEW known AS FROM {read_parquet([copy])}")
        if id_kind_of(database, "known") == TEXT:
            make_ids_text(database, table)
        ids = "ids::VARCHAR" if id_kind_of(database, table) == TEXT else "ids"
        known = f"(SELECT * REPLACE ({ids} AS ids) FROM known)"
        same = (
            f"a.{n} IS NOT DISTINCT FROM b.{n}" for n in database.names("known") if n != "windows"
        )
        database.hide(table, f"{time} < {double(self.since)}")
        new = f"FROM {table} a ANTI JOIN {known} b ON {' AND '.join(same)}"
        old = f"SELECT *, -row_number() OVER () AS rows FROM {known}"
        database.store(table, f"{new} UNION ALL BY NAME {old}")
        late = f"SELECT count() FROM {table} WHERE NOT {OLD} AND {time} < ?"
        return int(database.value(late, before))

    def to_state(self) -> State:
        """Convert to a part of a state file."""
        settings = {k: v for k, v in vars(self).items() if k not in ("files", "rows")}
        arrays: dict[str, NDArray[Any]] = {}
        for table in TIME_OF:
            arrays[f"{table}_files"] = self.files[table]
            arrays[f"{table}_rows"] = np.frombuffer(self.rows[table], np.uint8)
        return State(KIND, settings, arrays, version=_VERSION)

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The inverse of `to_state`."""
        if state.version > _VERSION or state.settings.get("id_kind") not in (INTEGERS, TEXT):
            raise StateError("its record of updates needs a newer driftcal")
        files = {table: state.array(f"{table}_files", FILE, (None,)) for table in TIME_OF}
        rows = {
            table: state.array(f"{table}_rows", np.uint8, (None,)).tobytes() for table in TIME_OF
        }
        return cls(**state.settings, files=files, rows=rows)
