"""What one night's update must know of those before it: which files and rows were taken."""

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
"""Of one file: how many rows were taken, their first and last times, and that of the next row."""

Files = NDArray[np.void]


def stamp_of(part: Part) -> int:
    """A number that changes whenever a file does. A frame is always new."""
    if part.entry is None:
        return secrets.randbits(63)
    facts = os.fsencode(part.entry.version)
    return int.from_bytes(hashlib.blake2b(facts, digest_size=8).digest(), signed=True)


def files_read(database: Database, table: str, stamps: list[int], as_of: float) -> Files:
    """A record of each file that was read into a table."""
    files, time = (
        np.array([(s, 0, math.inf, -math.inf, math.inf) for s in stamps], FILE),
        TIME_OF[table],
    )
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
class Memory:
    """Every row from `since` up to `as_of` that was taken, and every file that was read."""

    as_of: float
    id_kind: str
    is_two_tables: bool
    has_dates: bool
    batch_size: int
    since: float = -math.inf
    files: dict[str, Files] = field(default_factory=dict)
    rows: dict[str, bytes] = field(default_factory=dict)  # Each table's, as a Parquet file.

    def keep_rows(self, database: Database, window: float) -> None:
        """Remember the open window's rows, and those of the days of grace before it."""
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

    def recall_rows(self, database: Database, table: str, before: float) -> int:
        """Put the remembered rows in a table, in place of any that were read again.

        Rows from before `since` go too. Returns how many new ones are left from before `before`.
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
        """As a part of a state file."""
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
