"""A scratch DuckDB, which works in bounded memory and spills to the temporary folder."""

import glob
import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

CELLS_PER_CHUNK = 1_000_000
_MEGABYTES, _MORE_FOR_A_JOIN = 450, 150


class Database:
    """Everything in it is gone once its `with` block ends."""

    def __enter__(self) -> Self:
        self._stack, self._numbers = ExitStack(), itertools.count()
        self._megabytes, self._widest = _MEGABYTES, 0
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="driftcal-"))
        settings: dict[str, Any] = {
            "memory_limit": f"{_MEGABYTES}MB",
            "threads": 2,  # Each needs its own share of that memory.
            "temp_directory": self._folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        self._connection = self._stack.enter_context(duckdb.connect(config=settings))
        self._fetcher = self._stack.enter_context(ThreadPoolExecutor(1))
        self.run("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._stack.close()
        if isinstance(error, duckdb.OperationalError | duckdb.InvalidInputException):
            raise OSError(f"cannot work on the log in {self._folder}: {error}") from None

    def make_room(self, n_columns: int) -> None:
        """Allow for rows of this width. DuckDB's buffers for each column cannot spill."""
        if n_columns > self._widest:
            self._widest = n_columns
            self._set_limit()

    def make_room_to_join(self) -> None:
        """Allow for a join, which needs more than a sort."""
        self._megabytes = _MEGABYTES + _MORE_FOR_A_JOIN
        self._set_limit()

    def _set_limit(self) -> None:
        self.run(f"SET memory_limit = '{self._megabytes + self._widest}MB'")

    def new_file(self) -> Path:
        """A name for a scratch file."""
        return Path(self._folder, f"scratch-{next(self._numbers)}")

    def run(self, sql: str, *values: object, **tables: Any) -> list[tuple[Any, ...]]:
        """The rows of a statement, which may name Arrow `tables`."""
        for name, table in tables.items():
            self._connection.register(name, table)
        rows = self._connection.execute(sql, values).fetchall()
        for name in tables:
            self._connection.unregister(name)
        return rows

    def value(self, sql: str, *values: object) -> Any:
        """The one value of a query."""
        return self.run(sql, *values)[0][0]

    def names(self, rows: str) -> list[str]:
        """The columns of a table or a subquery."""
        return [name for name, *_ in self.run(f"DESCRIBE FROM {rows}")]

    def batches(self, sql: str, width: int = 8) -> Iterator[pa.RecordBatch]:
        """A query's rows, each run fetched while the last is used. Other statements may run too."""
        with self._connection.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            rows: Any = cursor.sql(sql).to_arrow_reader(1 + CELLS_PER_CHUNK // width)
            coming = self._fetcher.submit(next, rows, None)
            try:
                while (batch := coming.result()) is not None:
                    coming = self._fetcher.submit(next, rows, None)
                    yield batch
            finally:
                wait([coming])  # Before its cursor closes.

    def append(self, name: str, rows: pa.Table) -> None:
        """Add rows to a table, which the first of them create."""
        if self.run("FROM duckdb_tables() WHERE table_name = ?", name):
            self.run(f"INSERT INTO {name} BY NAME FROM added", added=rows)
        else:
            self.run(f"CREATE TABLE {name} AS FROM added", added=rows)


def literal(text: str) -> str:
    """Text as SQL."""
    return "'" + text.replace("'", "''") + "'"


def only(path: Path) -> str:
    """As SQL, a pattern that matches this file alone."""
    return literal(glob.escape(str(path.absolute())))
