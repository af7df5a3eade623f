"""A scratch DuckDB, which works in bounded memory on files in the temporary folder.

Large tables are views of plain Parquet files. DuckDB's own tables would compete with its joins and
sorts for memory, and are several times slower to scan once they have spilled.
"""

import glob
import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

from driftcal.tables.scratch import ScratchTable, scratch_error

CELLS_PER_CHUNK = 1_000_000
_MEGABYTES, _JOIN_MEGABYTES = 450, 350
_CELLS_PER_SORT, _CELLS_SAMPLED = 8_000_000, 1_000_000
_MAX_SORTS = 32  # Each sort scans the whole table, if that is unordered.


class Database:
    """A context manager for an in-process database, whose files are deleted on exit."""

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
        self._fetcher = self._stack.enter_context(ThreadPoolExecutor(2))
        self.run("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._stack.close()
        if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
            raise KeyboardInterrupt from None  # DuckDB swallows it.
        if isinstance(error, duckdb.OperationalError | duckdb.InvalidInputException):
            raise scratch_error(self.folder, error) from None

    def reserve_columns(self, n_columns: int) -> None:
        """Raise the memory limit for rows this wide: DuckDB's per-column buffers cannot spill."""
        if n_columns > self._widest:
            self._widest = n_columns
            self._set_limit(self._megabytes)

    @contextmanager
    def extra_memory_for_join(self) -> Iterator[None]:
        """Raise the memory limit during a join, before the replay needs that memory."""
        self._set_limit(_MEGABYTES + _JOIN_MEGABYTES)
        yield
        self._set_limit(_MEGABYTES)

    def _set_limit(self, megabytes: int) -> None:
        self._megabytes = megabytes
        self.run(f"SET memory_limit = '{megabytes + self._widest}MB'")

    def new_file(self) -> Path:
        """A name for a scratch file."""
        return Path(self.folder, f"scratch-{next(self._numbers)}")

    def run(self, sql: str, *values: object, **tables: Any) -> list[tuple[Any, ...]]:
        """Execute a statement and return its rows. It may refer to the Arrow `tables` by name."""
        with self._registered(tables):
            return self._connection.execute(sql, values).fetchall()

    def arrow(self, sql: str, *values: object, **tables: Any) -> pa.Table:
        """As `run`, but returns an Arrow table."""
        with self._registered(tables):
            return self._connection.sql(sql, params=values or None).to_arrow_table()

    @contextmanager
    def _registered(self, tables: dict[str, Any]) -> Iterator[None]:
        for name, table in tables.items():
            self._connection.register(name, table)
        yield
        for name in tables:
            self._connection.unregister(name)

    def value(self, sql: str, *values: object) -> Any:
        """The one value of a query."""
        return self.run(sql, *values)[0][0]

    def names(self, rows: str) -> list[str]:
        """The columns of a table or a subquery."""
        return [name for name, *_ in self.run(f"DESCRIBE FROM {rows}")]

    def batches(self, sql: str, width: int | None = None) -> Iterator[pa.RecordBatch]:
        """Stream a query's rows in batches. Other statements may run meanwhile.

        `width` is the number of cells in a row; by default, twice that of the widest table.
        """
        yield from self._fetched(*self._started(sql, width))

    def sorted_batches(self, rows: str, *order: str) -> Iterator[pa.RecordBatch]:
        """Stream a table's rows, sorted by some columns.

        One large sort would spill to disk. Instead, each range of the first column is sorted
        separately, while the previous range is consumed.
        """
        ranges = self._ranges(rows, order[0])
        queries = (f"FROM {rows} WHERE {each} ORDER BY {', '.join(order)}" for each in ranges)
        for started in self.ahead(map(self._started, queries)):
            yield from self._fetched(*started)

    def ahead(self, items: Iterator[Any]) -> Iterator[Any]:
        """Prefetch each item in another thread while the previous one is used."""
        coming = self._fetcher.submit(next, items, None)
        try:
            while (item := coming.result()) is not None:
                coming = self._fetcher.submit(next, items, None)
                yield item
        finally:
            wait([coming])  # Before its cursor or file closes.

    def _ranges(self, rows: str, column: str) -> list[str]:
        """Conditions that cut a table into parts of about the same size, in a column's order."""
        n_cells = self.value(f"SELECT count() FROM {rows}") * self._cells_per_row
        n_ranges = min(1 + n_cells // _CELLS_PER_SORT, _MAX_SORTS)
        if n_ranges == 1:
            return ["true"]
        shares = [k / n_ranges for k in range(1, n_ranges)]
        sample = f"{rows} USING SAMPLE {min(100, 100 * _CELLS_SAMPLED / n_cells):f}% (bernoulli)"
        inner = self.value(f"SELECT quantile_disc({column}, {shares}) FROM {sample}") or []
        starts = ["true", *(f"{column} >= '{edge!r}'" for edge in inner)]
        ends = [*(f"{column} < '{edge!r}'" for edge in inner), "true"]
        return [f"{start} AND {end}" for start, end in zip(starts, ends, strict=True)]

    def _started(self, sql: str, width: int | None = None) -> tuple[Any, Any]:
        n_rows = 1 + CELLS_PER_CHUNK // (width or 2 * self._cells_per_row)
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        return cursor, cursor.sql(sql).to_arrow_reader(n_rows)

    def _fetched(self, cursor: Any, reader: Any) -> Iterator[pa.RecordBatch]:
        with cursor:
            yield from self.ahead(reader)

    def new_table(self) -> ScratchTable:
        """An empty table to add rows to, and then to pass to `keep`."""
        return self._stack.enter_context(closing(ScratchTable(self.new_file)))

    def keep(self, name: str, scratch: ScratchTable) -> None:
        """Finish a scratch table and name it. It must have been given at least a schema."""
        self._define(name, f"FROM {read_parquet(scratch.finish())}")
        self._cells_per_row = max(self._cells_per_row, scratch.cells_per_row)

    def store(self, name: str, sql: str) -> None:
        """Materialise a query's rows under a name, which the query itself may refer to."""
        scratch = self.new_table()
        scratch.add(self.arrow(f"FROM ({sql}) LIMIT 0"))
        for batch in self.batches(sql):
            scratch.add(pa.table(batch))
        self.keep(name, scratch)

    def hide(self, name: str, condition: str) -> None:
        """Redefine a table to leave out the rows that meet a condition."""
        self._define(name, f"FROM ({self._views[name]}) WHERE ({condition}) IS NOT true")

    def _define(self, name: str, sql: str) -> None:
        self._views[name] = sql
        self.run(f"CREATE OR REPLACE VIEW {name} AS {sql}")


def read_parquet(files: list[Path]) -> str:
    """SQL for the rows of scratch files, with no partition columns from their folders' names."""
    options = "union_by_name = true, hive_partitioning = false"
    return f"read_parquet([{', '.join(map(only, files))}], {options})"


def literal(text: str) -> str:
    """Text as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def double(number: float) -> str:
    """A float as an exact SQL literal."""
    return f"'{float(number)!r}'::DOUBLE"


def only(path: Path) -> str:
    """A SQL literal for a glob pattern that matches only this file."""
    return literal(glob.escape(str(path.absolute())))
