"""Parquet files and in-memory data frames, both read through Arrow to preserve their types."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from driftcal.tables import database
from driftcal.tables.files.file import File


class Parquet(File):
    """A Parquet file, streamed page by page so that memory does not depend on row group size."""

    def __init__(self, path: Path, name: str, scratch: database.Database) -> None:
        self.path, self._name, self._ahead = path, name, scratch.ahead
        with self._open() as file:
            self._schema = file.schema_arrow
            instants = {leaf.path for leaf in file.schema if leaf.physical_type == "INT96"}
        self.names = self._schema.names
        for k, field in enumerate(self._schema):
            if field.name in instants and field.type.tz is None:  # Spark and Hive write UTC.
                self._schema = self._schema.set(k, field.with_type(pa.timestamp("us", "UTC")))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self.path.open("rb") as file:
            try:
                # In nanoseconds, Spark's timestamps overflow after the year 2262.
                yield pq.ParquetFile(
                    file, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
                )
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{self._name} is damaged, or is not Parquet: {error}") from None

    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.names[k] for k in columns]
        is_all = list(columns) == list(range(len(self.names)))
        wanted = None if is_all else list(dict.fromkeys(names))
        with self._open() as file:
            batches = file.iter_batches(_rows_per_batch(names), columns=wanted, use_threads=False)
            for batch in self._ahead(batches):
                yield batch.columns if is_all else [batch.column(name) for name in names]

    def schema(self) -> pa.Schema:
        return self._schema


class Frame(File):
    """A pandas or Polars frame, an Arrow table or a dict. Only the columns read are converted."""

    def __init__(self, frame: Any) -> None:
        keys = frame if isinstance(frame, Mapping) else getattr(frame, "column_names", None)
        if keys is None and not hasattr(frame, "__arrow_c_stream__"):
            raise TypeError(
                f"a table must be a path, or a pandas or Polars frame, not a {type(frame).__name__}"
            )
        self._frame, self._keys = frame, list(frame.columns if keys is None else keys)
        self.names = list(map(str, self._keys))

    def _table(self, columns: Sequence[int]) -> pa.Table:
        arrays = []
        for k in columns:
            try:
                arrays.append(pa.table({"": self._frame[self._keys[k]]})[0])
            except pa.ArrowException as error:
                raise ValueError(f"column {self.names[k]!r} has mixed types: {error}") from None
        return pa.table(arrays, [self.names[k] for k in columns])

    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        for batch in self._table(columns).to_batches(_rows_per_batch(columns)):
            yield batch.columns

    def schema(self) -> pa.Schema:
        return self._table(range(len(self.names))).schema


def _rows_per_batch(columns: Sequence[object]) -> int:
    """Shrinks only with the root of the width, to amortise a wide table's cost per column."""
    return max(1, database.CELLS_PER_CHUNK // (2 * math.isqrt(2 * len(columns))))
