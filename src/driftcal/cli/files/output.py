"""Writing a file's rows again, with forecasts added."""

import gzip
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from driftcal.cli.files.cells import quoted
from driftcal.cli.files.delimited import Delimited
from driftcal.cli.files.formats import Format, format_of
from driftcal.cli.files.json_lines import JsonLines
from driftcal.cli.files.spool import Spool, by_class
from driftcal.cli.files.table import NextForecasts, Table, folded
from driftcal.core.types import Floats, Ints

_FORMULA = r"^([=@\t\r]|[+-].*[^\d.,eE+-])"


class Output(Spool):
    """Collects forecasts in any order, and writes them beside the rows that they belong to."""

    def __init__(self, table: Table, path: Path | None, column: str, scores: Sequence[str]) -> None:
        super().__init__("rows")
        self._table, self._is_gzipped = table, path is not None and path.suffix.lower() == ".gz"
        own_format = format_of(table.path)
        self._format: Format = (
            format_of(path) if path else "csv" if own_format == "parquet" else own_format
        )
        self._names = [column] if len(scores) == 1 else [f"{column}_{name}" for name in scores]
        self._check_names()
        self._is_copy = (own_format == "jsonl") == (self._format == "jsonl") and "parquet" not in (
            own_format,
            self._format,
        )
        if isinstance(table, Delimited) and self._format != own_format:
            table.separator = "\t" if self._format == "tsv" else ","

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
        if self._is_gzipped:
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                self._write(packed)  # type: ignore[arg-type]
        else:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        table, forecasts = self._table, _aligned(self.in_order(), len(self._names))
        if isinstance(table, JsonLines) or not self._is_copy:
            schema = table.schema()
            self._check_names()  # Later lines of JSON may have brought more keys.
        if self._is_copy:
            assert isinstance(table, Delimited | JsonLines)
            text = io.TextIOWrapper(file, "utf-8", newline="")
            try:
                table.copy_with(text, self._names, forecasts)
            finally:
                text.detach()
            return
        batches = (self._extended(batch, forecasts) for batch in table.batches(schema))
        empty = self._extended(pa.RecordBatch.from_pylist([], schema), forecasts)
        if self._format == "parquet":
            with pq.ParquetWriter(file, empty.schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        elif self._format == "jsonl":
            for batch in batches:
                _write_json_lines(file, batch)
        else:
            options = pyarrow.csv.WriteOptions(delimiter="\t" if self._format == "tsv" else ",")
            with pyarrow.csv.CSVWriter(
                file, _for_csv(empty).schema, write_options=options
            ) as writer:
                for batch in batches:
                    writer.write_batch(_for_csv(batch))

    def _extended(self, batch: pa.RecordBatch, forecasts: NextForecasts) -> pa.RecordBatch:
        for name, column in zip(self._names, forecasts(len(batch)).T, strict=True):
            batch = batch.append_column(name, pa.array(column, from_pandas=True))
        return batch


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


def _write_json_lines(file: IO[bytes], batch: pa.RecordBatch) -> None:
    columns = []
    for column in batch.columns:
        if pa.types.is_floating(column.type):  # JSON has no NaN.
            column = pc.if_else(pc.is_nan(column), None, column)
        columns.append(column.cast(pa.string()) if pa.types.is_temporal(column.type) else column)
    for record in pa.record_batch(columns, batch.schema.names).to_pylist():
        file.write(f"{json.dumps(record, ensure_ascii=False, default=str)}\n".encode())


def _for_csv(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = []
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if not pa.types.is_primitive(column.type) and not pa.types.is_decimal(column.type):
            column = _defused(_as_text(column))
        columns.append(column)
    return pa.record_batch(columns, _defused(pa.array(batch.schema.names)).to_pylist())


def _as_text(column: pa.Array) -> pa.Array:
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return column.cast(pa.string())
    values = column.to_pylist()
    if pa.types.is_nested(column.type):
        return pa.array(
            [v if v is None else json.dumps(v, default=str) for v in values], pa.string()
        )
    return pa.array(
        [v if v is None else v.hex() if type(v) is bytes else str(v) for v in values], pa.string()
    )


def _defused(text: pa.Array) -> pa.Array:
    """Text that was safe in its own format must not become a formula in a spreadsheet."""
    is_formula = pc.match_substring_regex(text, f"(?s){_FORMULA}")
    if not pc.any(is_formula).as_py():
        return text
    warnings.warn(
        "text that a spreadsheet would run as a formula is written after an apostrophe: "
        "write Parquet or JSON Lines to keep it exactly",
        stacklevel=1,
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
