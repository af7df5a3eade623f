"""Writing a copy of a table with columns of forecasts added."""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from driftcal.core.state.remote import Place
from driftcal.core.types import Floats, Ints
from driftcal.tables.database import literal
from driftcal.tables.files.delimited import Delimited
from driftcal.tables.files.formats import format_of, is_gzipped
from driftcal.tables.files.json_lines import JsonLines
from driftcal.tables.files.table import Table
from driftcal.tables.messages import quoted, warn
from driftcal.tables.values.cells import NUMBER, as_lists, as_table

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_FORMULA = r"^[=@+\-\t\r]"
_TEXT_OR_NOT_FINITE = re.compile(r'("(?:[^"\\]|\\.)*")|-?Infinity|NaN')
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


class Output:
    """Collects forecasts in any order, and writes each beside its row.

    The extension of `path` gives the format. With no path, the input's format is used, except that
    Parquet is written as CSV.
    """

    def __init__(
        self, table: Table, path: Place | None, column: str, scores: Sequence[str]
    ) -> None:
        self._parts, self._database = [p for p in table.parts if not p.is_blank], table.database
        if not self._parts:
            raise ValueError(f"{table.name} holds no CSV, TSV, Parquet or JSON Lines file")
        self._names = [column] if len(scores) == 1 else [f"{column}_{name}" for name in scores]
        self._own_format = format_of(self._parts[0].name)
        self._format = format_of(path) if path else self._own_format.replace("parquet", "csv")
        self._is_gzipped = path is not None and is_gzipped(path)
        for part in self._parts:
            if taken := next(filter(part.has, self._names), None):
                raise ValueError(
                    f"{part.name} already has a column {taken!r}: "
                    "name the new one with --out-column NAME"
                )
            name, count = Counter(part.names).most_common(1)[0]
            if count > 1 and (self._format not in _SEPARATORS or len(self._parts) > 1):
                raise ValueError(
                    f"only one CSV or TSV file can hold the {count} columns named {quoted(name)}"
                )
            self._database.reserve_columns(len(part.names))
        self._scratch = self._database.new_table()
        self.add(np.empty(0, np.int64), np.empty((0, len(scores))))

    def add(self, rows: Ints, forecasts: Floats) -> None:
        """Record the forecasts for some rows of the table."""
        lists = as_lists(forecasts.reshape(-1, len(self._names)))
        self._scratch.add(pa.table({"rows": rows, "forecasts": lists}))

    def write(self, file: IO[bytes], decimal_mark: str | None) -> None:
        """Write every row in the table's order, once all forecasts are in."""
        self._database.keep("output", self._scratch)
        self._forecasts = _Aligned(self._database.sorted_batches("output", "rows"))
        packed: Any = gzip.GzipFile("", "wb", 6, file, mtime=0) if self._is_gzipped else None
        with packed or nullcontext(file) as target:
            if self._format in _SEPARATORS:
                self._write_delimited(target, decimal_mark or ".")
            elif self._format == "jsonl":
                self._write_json_lines(target)
            else:
                schema = self._schema(is_typed=True)
                with pq.ParquetWriter(target, schema) as writer:
                    for batch in self._batches(schema):
                        writer.write_batch(batch)

    def _schema(self, is_typed: bool) -> pa.Schema:
        """The union of all parts' columns. A column with incompatible types becomes text."""
        schemas = [
            part.file.schema() if is_typed else pa.schema((n, "string") for n in part.file.names)
            for part in self._parts
        ]
        fields = list(schemas[0])
        if len(schemas) > 1:
            names = dict.fromkeys(name for schema in schemas for name in schema.names)
            fields = [
                _common([s.field(n) for s in schemas if n in s.names], schemas) for n in names
            ]
        stored = {field.name for field in fields}
        keys = dict.fromkeys(k for part in self._parts for k in part.partitions if k not in stored)
        fields += [pa.field(key, "string") for key in keys]
        fields += [pa.field(name, "double") for name in self._names]
        return pa.schema(fields, _spark_metadata(schemas, fields))

    def _batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        fields = list(schema)[: -len(self._names)]
        for part in self._parts:
            at = {name: k for k, name in enumerate(part.names)}
            is_alone = len(self._parts) == 1
            columns = range(len(fields)) if is_alone else [at.get(field.name) for field in fields]
            for arrays in part.read(columns):
                added = self._forecasts.take(len(arrays[0]), len(self._names))
                arrays = list(map(_as_type, arrays, fields))
                yield pa.record_batch(
                    arrays + [pa.array(q, from_pandas=True) for q in added.T], schema
                )

    def _write_delimited(self, file: IO[bytes], decimal_mark: str) -> None:
        first, separator, quote = self._parts[0].file, _SEPARATORS[self._format], '"'
        is_as_written = all(isinstance(part.file, Delimited) for part in self._parts)
        schema = self._schema(is_typed=not is_as_written)
        if isinstance(first, Delimited) and is_as_written:
            separator = first.separator if self._format == self._own_format else separator
            quote *= first.has_quoting or separator != "\t" or len(self._parts) > 1
        header, names = io.StringIO(), pa.array(schema.names)
        titles = names if is_as_written else _escape_formulas(names)
        csv.writer(header, delimiter=separator, lineterminator="\n").writerow(titles.to_pylist())
        file.write(header.getvalue().encode())
        copy = self._database.new_file()
        options = f"HEADER false, DELIMITER {literal(separator)}, QUOTE '{quote}', ESCAPE '{quote}'"
        for batch in self._batches(schema):
            cells = [self._as_text(column) for column in batch.columns]
            for k, field in enumerate(schema):
                if is_as_written and field.type == pa.float64():
                    cells[k] = pc.replace_substring(cells[k], ".", decimal_mark)
                elif not is_as_written and not pa.types.is_primitive(field.type):
                    cells[k] = _escape_formulas(cells[k])
            self._database.run(
                f"COPY (SELECT nullif(COLUMNS(*), '') FROM cells) TO {literal(str(copy))} "
                f"(FORMAT csv, {options})",
                cells=_numbered(cells),
            )
            file.write(copy.read_bytes())

    def _as_text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type):
            return pa.array(self._as_json("c0", [column]), pa.string())
        return _portable(column).cast(pa.string())

    def _as_json(self, value: str, columns: Iterable[pa.Array]) -> list[str | None]:
        """JSON has no NaN and no infinity, so they become null, however deep they lie."""
        cells = _numbered([_portable(column) for column in columns])
        rows = self._database.run(f"SELECT to_json({value})::VARCHAR FROM cells", cells=cells)
        return [
            _TEXT_OR_NOT_FINITE.sub(lambda match: match[1] or "null", text)
            if text and ("NaN" in text or "Infinity" in text)
            else text
            for (text,) in rows
        ]

    def _write_json_lines(self, file: IO[bytes]) -> None:
        files = [part.file for part in self._parts if isinstance(part.file, JsonLines)]
        if len(files) < len(self._parts):
            schema = self._schema(is_typed=True)
            pairs = ", ".join(f"{literal(name)}, c{k}" for k, name in enumerate(schema.names))
            for batch in self._batches(schema):
                lines = self._as_json(f"json_object({pairs})", batch.columns)
                file.write("".join(f"{line}\n" for line in lines).encode())
            return
        for part, source in zip(self._parts, files, strict=True):
            for texts in source.lines():  # Each stays as it was, with keys added at its end.
                forecasts = self._forecasts.take(len(texts), len(self._names)).tolist()
                for text, row in zip(texts, forecasts, strict=True):
                    added = {
                        n: q if q == q else None for n, q in zip(self._names, row, strict=True)
                    }
                    comma = ", " * bool(text[1:-1].strip())
                    file.write(
                        f"{text[:-1]}{comma}{json.dumps(part.partitions | added)[1:]}\n".encode()
                    )


class _Aligned:
    """Aligns forecasts, sorted by row number, with the table's rows. A row with none gets NaN."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches, self._done = batches, 0
        self._rows, self._values = np.empty(0, np.int64), np.empty((0, 1))

    def take(self, n_rows: int, width: int) -> Floats:
        forecasts = np.full((n_rows, width), np.nan)
        while True:
            n_here = self._rows.searchsorted(self._done + n_rows)
            forecasts[self._rows[:n_here] - self._done] = self._values[:n_here]
            self._rows, self._values = self._rows[n_here:], self._values[n_here:]
            if self._rows.size or (batch := next(self._batches, None)) is None:
                self._done += n_rows
                return forecasts
            self._rows, self._values = batch[0].to_numpy(), as_table(batch[1])


def _common(fields: list[pa.Field], schemas: list[pa.Schema]) -> pa.Field:
    try:
        each = [pa.schema([field]) for field in fields]
        field = pa.unify_schemas(each, promote_options="permissive").field(0)
    except pa.ArrowException:
        return pa.field(fields[0].name, pa.string())
    return field.with_nullable(field.nullable or len(fields) < len(schemas))


def _as_type(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == pa.string() != field.type:
        column = pc.if_else(pc.equal(column, ""), None, column)
    return (
        pa.nulls(len(column), field.type)
        if column.null_count == len(column)
        else column.cast(field.type)
    )


def _spark_metadata(schemas: list[pa.Schema], fields: list[pa.Field]) -> dict[bytes, bytes]:
    """Add the extra columns to Spark's schema metadata, without which Spark would ignore them."""
    metadata = dict(schemas[0].metadata or {})
    note = metadata.pop(_SPARK_SCHEMA, None)
    if note and all(schema.equals(schemas[0]) for schema in schemas):
        spark_schema = json.loads(note)
        spark_schema["fields"] += [
            {"name": field.name, "type": str(field.type), "nullable": True, "metadata": {}}
            for field in fields[len(schemas[0]) :]
        ]
        metadata[_SPARK_SCHEMA] = json.dumps(spark_schema).encode()
    return metadata


def _numbered(columns: list[pa.Array]) -> pa.Table:
    return pa.table(columns, [f"c{k}" for k in range(len(columns))])


def _portable(column: pa.Array) -> pa.Array:
    """Convert the types that DuckDB would alter or refuse. Bytes become hexadecimal."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        return pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
    if isinstance(column.type, pa.BaseExtensionType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    is_exact_as_text = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    return column.cast(pa.string()) if is_exact_as_text else column


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, NUMBER)
    )
    if not pc.any(is_formula).as_py():
        return text
    warn(
        "text that a spreadsheet would run as a formula is written after an apostrophe: "
        "write Parquet or JSON Lines to keep it exactly"
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
