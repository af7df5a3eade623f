"""Writing typed rows in a format that may not be the one they were read from."""

import json
import warnings
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from driftcal.cli.files.cells import NUMBER
from driftcal.cli.files.formats import SEPARATORS, Format

_FORMULA = r"^[=@+\-\t\r]"


def write_batches(
    file: IO[bytes], kind: Format, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> None:
    """Write a whole file."""
    if kind == "jsonl":
        for batch in batches:
            _write_json_lines(file, batch)
        return
    if kind == "parquet":
        writer = pq.ParquetWriter(file, schema)
    else:
        options = pyarrow.csv.WriteOptions(delimiter=SEPARATORS[kind])
        header = _for_csv(pa.RecordBatch.from_pylist([], schema)).schema
        writer = pyarrow.csv.CSVWriter(file, header, write_options=options)
        batches = map(_for_csv, batches)
    with writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_json_lines(file: IO[bytes], batch: pa.RecordBatch) -> None:
    columns = []
    for column in batch.columns:
        if pa.types.is_floating(column.type):  # JSON has no NaN.
            column = pc.if_else(pc.is_nan(column), None, column)
        columns.append(column.cast(pa.string()) if pa.types.is_temporal(column.type) else column)
    for record in pa.record_batch(columns, batch.schema.names).to_pylist():
        file.write(f"{json.dumps(record, ensure_ascii=False, default=_cell_text)}\n".encode())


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
    return pa.array(map(_cell_text, column.to_pylist()), pa.string())


def _cell_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)


def _defused(text: pa.Array) -> pa.Array:
    """Text that was safe in its own format must not become a formula in a spreadsheet."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, NUMBER)
    )
    if not pc.any(is_formula).as_py():
        return text
    warnings.warn(
        "text that a spreadsheet would run as a formula is written after an apostrophe: "
        "write Parquet or JSON Lines to keep it exactly",
        stacklevel=1,
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
