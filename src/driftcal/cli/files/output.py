"""Writing a file's rows again, with forecasts added."""

import gzip
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from driftcal.cli.files.cells import quoted
from driftcal.cli.files.conversion import write_batches
from driftcal.cli.files.delimited import Delimited
from driftcal.cli.files.formats import SEPARATORS, format_of
from driftcal.cli.files.json_lines import JsonLines
from driftcal.cli.files.spool import Spool, by_class
from driftcal.cli.files.table import NextForecasts, Table, folded, is_gzipped
from driftcal.core.types import Floats, Ints


class Output(Spool):
    """Collects forecasts in any order, and writes them beside the rows that they belong to.

    The name of `path` gives the format. With no path it is the table's own, or CSV for Parquet.
    """

    def __init__(self, table: Table, path: Path | None, column: str, scores: Sequence[str]) -> None:
        super().__init__("rows")
        self._table, self._is_gzipped = table, path is not None and is_gzipped(path)
        self._format = format_of(path or table.path)
        if path is None and self._format == "parquet":
            self._format = "csv"
        self._names = [column] if len(scores) == 1 else [f"{column}_{name}" for name in scores]
        self._check_names()

    def _check_names(self) -> None:
        for name in self._names:
            if folded(name) in map(folded, self._table.names):
                raise ValueError(
                    f"{self._table.path} already has a column {name!r}: "
                    "name the new one with --out-column NAME"
                )
        name, count = Counter(self._table.names).most_common(1)[0]
        if count > 1 and self._format in ("jsonl", "parquet"):
            raise ValueError(f"only CSV and TSV can hold the {count} columns named {quoted(name)}")

    def add_forecasts(self, rows: Ints, forecasts: Floats) -> None:
        """Note the forecasts for some rows of the file."""
        self.add({"rows": rows} | by_class(forecasts))

    def write(self, file: IO[bytes]) -> None:
        """Write every row in the file's order, once all forecasts are in."""
        packed: Any = gzip.GzipFile("", "wb", 6, file, mtime=0) if self._is_gzipped else None
        with packed or nullcontext(file) as target:
            self._write(target, _aligned(self.in_order(), len(self._names)))

    def _write(self, file: IO[bytes], forecasts: NextForecasts) -> None:
        table, kind = self._table, self._format
        if isinstance(table, Delimited) and kind in SEPARATORS:
            separator = None if kind == format_of(table.path) else SEPARATORS[kind]
            table.copy_with(file, self._names, forecasts, separator)
            return
        schema = table.schema()
        self._check_names()  # Later lines of JSON may have brought more keys.
        if isinstance(table, JsonLines) and kind == "jsonl":
            table.copy_with(file, self._names, forecasts)
            return
        extended = pa.schema([*schema, *((n, pa.float64()) for n in self._names)], schema.metadata)
        batches = (
            pa.record_batch([*batch.columns, *_as_columns(forecasts(len(batch)))], extended)
            for batch in table.batches(schema)
        )
        write_batches(file, kind, extended, batches)


def _as_columns(forecasts: Floats) -> list[pa.Array]:
    return [pa.array(column, mask=np.isnan(column)) for column in forecasts.T]


def _aligned(batches: Iterator[pa.RecordBatch], width: int) -> NextForecasts:
    """Spread sorted forecasts over the file's rows, some of which have none."""
    done, rows, values = 0, np.empty(0, np.int64), np.empty((0, width))

    def next_forecasts(n_rows: int) -> Floats:
        nonlocal done, rows, values
        forecasts = np.full((n_rows, width), np.nan)
        while True:
            n_here = rows.searchsorted(done + n_rows)
            forecasts[rows[:n_here] - done] = values[:n_here]
            rows, values = rows[n_here:], values[n_here:]
            if rows.size or (batch := next(batches, None)) is None:
                done += n_rows
                return forecasts
            rows, *columns = (column.to_numpy() for column in batch.columns)
            values = np.column_stack(columns)

    return next_forecasts
