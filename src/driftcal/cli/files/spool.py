"""Holding more rows than fit in memory, and giving them back in order."""

import math
import tempfile
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self

import pyarrow as pa

from driftcal.core.types import Floats

_HELD_IN_MEMORY = 2**25
_SORT_MEGABYTES = 300  # And one more a column, since wide rows need larger buffers.
_CELLS_PER_BATCH = 400_000


class Spool:
    """Rows in a temporary file. They come back sorted by `key`, and then by "rows"."""

    def __init__(self, key: str) -> None:
        self._key, self._last_key, self._is_sorted = key, -math.inf, True
        self._file = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY)  # noqa: SIM115
        self._writer: pa.RecordBatchStreamWriter | None = None
        self._batches = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._batches.close()  # Ends a sort that was left half read, and removes its files.
        self._file.close()

    def add(self, columns: Mapping[str, Any]) -> None:
        """Append some rows."""
        keys = columns[self._key]
        if not keys.size:
            return
        self._is_sorted &= bool(self._last_key <= keys[0] and (keys[:-1] <= keys[1:]).all())
        self._last_key = keys[-1]
        batch = pa.record_batch(columns)
        self._writer = self._writer or pa.ipc.new_stream(self._file, batch.schema)
        self._writer.write_batch(batch)

    def in_order(self) -> Iterator[pa.RecordBatch]:
        """All the rows, once the last has been added."""
        return self._batches

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        if self._writer is None:
            return
        self._writer.close()
        self._file.seek(0)
        rows = pa.ipc.open_stream(self._file)
        yield from rows if self._is_sorted else _sorted(rows, self._key)


def by_class(table: Floats) -> dict[str, Floats]:
    """Scores or forecasts as columns for a spool, named "0", "1" and so on."""
    return {str(k): column for k, column in enumerate(table.reshape(len(table), -1).T)}


def _sorted(rows: pa.RecordBatchReader, key: str) -> Iterator[pa.RecordBatch]:
    import duckdb

    with tempfile.TemporaryDirectory(prefix="driftcal-") as folder:
        settings: dict[str, Any] = {
            "memory_limit": f"{_SORT_MEGABYTES + len(rows.schema)}MB",
            "threads": 2,  # Each needs its own share of that memory.
            "temp_directory": folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                connection.register("spool", rows)
                query = connection.sql(f'SELECT * FROM spool ORDER BY "{key}", "rows"')
                yield from query.to_arrow_reader(1 + _CELLS_PER_BATCH // len(rows.schema))
        except duckdb.Error as error:
            raise OSError(f"cannot sort the log in {folder}: {error}") from None
