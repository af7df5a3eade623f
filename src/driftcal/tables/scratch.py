"""Writing a temporary table as Parquet files."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_BYTES_PER_GROUP = 2**22
# These encodings are as quick as none, and save a third of the disk.
_FEW_VALUES = ["outcomes", "part", "segments", "models"]
_COUNTERS = ["rows", "outcome_rows"]
_SORTED_BY = ["times", "rows"]


class ScratchTable:
    """Writes batches of rows in a background thread. A change of schema starts another file."""

    def __init__(self, new_file: Callable[[], Path]) -> None:
        self._new_file, self.cells_per_row = new_file, 1
        self._files: list[Path] = []
        self._runs: list[pa.Table] = []
        self._n_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)

    def add(self, rows: pa.Table) -> None:
        """Add the next rows."""
        is_retyped = self._runs and rows.schema != self._runs[0].schema
        if is_retyped or self._n_bytes >= _BYTES_PER_GROUP:
            self._flush()
        self._runs.append(rows)
        self._n_bytes += rows.nbytes
        self.cells_per_row = max(self.cells_per_row, rows.nbytes // (8 * len(rows) + 1))

    def finish(self) -> list[Path]:
        """Write the remaining rows, and return the files."""
        self._flush()
        self._writing.result()
        self.close()
        return self._files

    def close(self) -> None:
        """Stop writing, whether or not it is finished."""
        self._thread.shutdown()
        self._end_file()

    def _flush(self) -> None:
        self._writing.result()
        self._writing = self._thread.submit(self._write, pa.concat_tables(self._runs))
        self._runs, self._n_bytes = [], 0

    def _write(self, rows: pa.Table) -> None:
        with self._explaining_errors():
            if self._writer is None or self._writer.schema != rows.schema:
                self._end_file()
                self._files.append(self._new_file())
                self._writer = pq.ParquetWriter(
                    self._files[-1],
                    rows.schema,
                    compression="none",
                    use_dictionary=_FEW_VALUES,
                    column_encoding=dict.fromkeys(_COUNTERS, "DELTA_BINARY_PACKED"),
                    write_statistics=_SORTED_BY,
                )
            self._writer.write_table(rows)

    def _end_file(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with self._explaining_errors():
                writer.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise scratch_error(self._files[-1].parent, error) from None


def scratch_error(folder: object, error: Exception) -> OSError:
    """The error for a full temporary folder, or for lack of memory."""
    return OSError(f"cannot work on the log in {folder}: {error}")
