"""Parquet files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from driftcal.cli.files.cells import Cells
from driftcal.cli.files.table import CELLS_PER_CHUNK, Table


class Parquet(Table):
    """Streams its pages, so that a huge row group needs no more memory than a small one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self.path.open("rb") as file:
            try:
                yield pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{self.path} is damaged, or is not Parquet: {error}") from None

    def _read(self, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        # Typed cells are small, and a wide table needs many to spread the cost of each column.
        rows = max(1, CELLS_PER_CHUNK // math.isqrt(2 * len(names or self.names)))
        with self._open() as file:
            yield from file.iter_batches(rows, columns=names, use_threads=False)

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """Some columns, a run of rows at a time."""
        names, done = [self.names[k] for k in columns], 0
        for batch in self._read(list(dict.fromkeys(names))):
            rows = np.arange(done, done + len(batch))
            done += len(batch)
            yield [Cells(name, batch.column(name), rows, None) for name in names]

    def schema(self) -> pa.Schema:
        """Every column, with the type that the file gives it."""
        return self._schema

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Every column, as it is stored."""
        return self._read(None)
