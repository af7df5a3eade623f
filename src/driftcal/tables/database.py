"""A scratch DuckDB, which works in bounded memory on files in the temporary folder.

Large tables are views of plain Parquet files. DuckDB's own tables would compete with its joins and
sorts for memory, and are several times slower to scan once they have spilled.
"""

import glob
import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

CELLS_PER_CHUNK = 1_000_000
_MEGABYTES, _MORE_FOR_A_JOIN = 450, 550
_BYTES_PER_GROUP = 2**22


class Database:
    """Everything in it is gone once its `with` block ends."""

    def __enter__(self) -> Self:
        self._stack, self._numbers = ExitStack(), itertools.count()
        self._megabytes, self._widest, self._cells_per_row = _MEGABYTES, 0, 1
        self._views: dict[str, str] = {}
        self.folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="driftcal-"))
        settings: dict[str, Any] = {
            "memory_limit": f"{_MEGABYTES}MB",
            "threads": 2,  # Each needs its own share of that memory.
            "temp_directory": self.folder,
            "enable_external_file_cache": False,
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
            raise _no_room(self.folder, error) from None

    def make_room(self, n_columns: int) -> None:
        """Allow for rows of this width. DuckDB's buffers for each column cannot spill."""
        if n_columns > self._widest:
            self._widest = n_columns
            self._set_limit(self._megabytes)

    @contextmanager
    def room_to_join(self) -> Iterator[None]:
        """Lend a join the memory that the replay's open windows will need after it."""
        self._set_limit(_MEGABYTES + _MORE_FOR_A_JOIN)
        yield
        self._set_limit(_MEGABYTES)

    def _set_limit(self, megabytes: int) -> None:
        self._megabytes = megabytes
        self.run(f"SET memory_limit = '{megabytes + self._widest}MB'")

    def new_file(self) -> Path:
        """A name for a scratch file."""
        return Path(self.folder, f"scratch-{next(self._numbers)}")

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

    def batches(self, sql: str, width: int | None = None) -> Iterator[pa.RecordBatch]:
        """A query's rows, each run fetched while the last is used. Other statements may run too.

        By default, the runs suit rows twice as wide as those of the widest table.
        """
        n_rows = 1 + CELLS_PER_CHUNK // (width or 2 * self._cells_per_row)
        with self._connection.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            rows: Any = cursor.sql(sql).to_arrow_reader(n_rows)
            coming = self._fetcher.submit(next, rows, None)
            try:
                while (batch := coming.result()) is not None:
                    coming = self._fetcher.submit(next, rows, None)
                    yield batch
            finally:
                wait([coming])  # Before its cursor closes.

    def draft(self) -> "Draft":
        """A table to add rows to, and then to `keep`."""
        return self._stack.enter_context(Draft(self))

    def keep(self, name: str, draft: "Draft") -> None:
        """Let a name stand for a draft, which must have been given rows or at least columns."""
        files = ", ".join(map(only, draft.finish()))
        self._cells_per_row = max(self._cells_per_row, draft.cells_per_row)
        options = "union_by_name = true, hive_partitioning = false"
        self._define(name, f"FROM read_parquet([{files}], {options})")

    def store(self, name: str, sql: str) -> None:
        """Let a name stand for a query's rows, in their order. The query may use the name."""
        draft = self.draft()
        draft.add(self._connection.sql(f"FROM ({sql}) LIMIT 0").to_arrow_table())
        for batch in self.batches(sql):
            draft.add(pa.table(batch))
        self.keep(name, draft)

    def hide(self, name: str, condition: str) -> None:
        """From now on, leave out a table's rows that meet a condition."""
        self._define(name, f"FROM ({self._views[name]}) WHERE ({condition}) IS NOT true")

    def _define(self, name: str, sql: str) -> None:
        self._views[name] = sql
        self.run(f"CREATE OR REPLACE VIEW {name} AS {sql}")


class Draft(ExitStack):
    """Writes runs of rows while the next are made. A change of types starts another file."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database, self.cells_per_row = database, 1
        self._files: list[Path] = []
        self._runs: list[pa.Table] = []
        self._n_bytes = 0
        self._writer: Any = None
        self.callback(lambda: self._writer and self._writer.close())
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] = self._thread.submit(lambda: None)

    def add(self, rows: pa.Table) -> None:
        """Add the next rows."""
        if self._n_bytes >= _BYTES_PER_GROUP or (
            self._runs and rows.schema != self._runs[0].schema
        ):
            self._flush()
        self._runs.append(rows)
        self._n_bytes += rows.nbytes
        self.cells_per_row = max(self.cells_per_row, rows.nbytes // (8 * len(rows) + 1))

    def finish(self) -> list[Path]:
        """Its files, once they are whole."""
        self._flush()
        self._writing.result()
        self.close()
        return self._files

    def _flush(self) -> None:
        self._writing.result()
        self._writing = self._thread.submit(self._write, pa.concat_tables(self._runs))
        self._runs, self._n_bytes = [], 0

    def _write(self, rows: pa.Table) -> None:
        try:
            if self._writer is None or self._writer.schema != rows.schema:
                self._writer and self._writer.close()
                self._files.append(self._database.new_file())
                self._writer = pq.ParquetWriter(
                    self._files[-1], rows.schema, compression="none", use_dictionary=False
                )
            self._writer.write_table(rows)
        except OSError as error:
            raise _no_room(self._database.folder, error) from None


def _no_room(folder: str, error: Exception) -> OSError:
    return OSError(f"cannot work on the log in {folder}: {error}")


def literal(text: str) -> str:
    """Text as SQL."""
    return "'" + text.replace("'", "''") + "'"


def double(number: float) -> str:
    """A float as SQL, exactly."""
    return f"'{float(number)!r}'::DOUBLE"


def only(path: Path) -> str:
    """As SQL, a pattern that matches this file alone."""
    return literal(glob.escape(str(path.absolute())))
