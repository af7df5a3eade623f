"""JSON Lines files: one object a line."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from driftcal.cli.files.cells import Cells, quoted
from driftcal.cli.files.table import CELLS_PER_CHUNK, NextForecasts, TextTable, folded

_Line = tuple[int, str, dict[str, Any]]
_TYPES: list[tuple[set[type], pa.DataType]] = [
    ({int}, pa.int64()),
    ({int, float}, pa.float64()),
    ({bool}, pa.bool_()),
]


class JsonLines(TextTable):
    """A key that a line lacks is a blank cell."""

    def __init__(self, path: Path, encoding: str, wanted: Sequence[str]) -> None:
        super().__init__(path, encoding)
        keys: dict[str, Any] = {}
        for _, _, record in self._lines():
            if not record.keys() <= keys.keys():
                keys |= record
                if set(map(folded, wanted)) <= set(map(folded, keys)):
                    break
        if not keys:
            raise ValueError(f"{path} is empty")
        self.names = list(keys)  # Those met so far: `schema` finds the rest.

    def _lines(self) -> Iterator[_Line]:
        with self._open() as file:
            for number, line in enumerate(file, 1):
                if not (text := line.strip()):
                    continue
                try:
                    record, fault = json.loads(text), "it holds something else"
                except (ValueError, RecursionError) as error:
                    record, fault = None, getattr(error, "msg", str(error))
                if not isinstance(record, dict):
                    hint = "; try --encoding utf-16-le" * ("\0" in text[:2])
                    raise ValueError(
                        f"line {number} of {self.path} is {quoted(text)}: each line must be one "
                        f"whole JSON object ({fault}){hint}"
                    )
                yield number, text, record

    def _runs(self) -> Iterator[list[_Line]]:
        run, cells = [], 0
        for line in self._lines():
            run.append(line)
            cells += 1 + len(line[1]) // 10
            if cells >= CELLS_PER_CHUNK:
                yield run
                run, cells = [], 0
        if run:
            yield run

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """Some columns, a run of rows at a time."""
        done = 0
        for run in self._runs():
            numbers, _, records = zip(*run, strict=True)
            place = np.arange(done, done + len(run)), np.array(numbers)
            done += len(run)
            new_keys = sorted(set().union(*records) - set(self.names))
            chunk = []
            for name in (self.names[k] for k in columns):
                values = [record.get(name) for record in records]
                for respelled in (key for key in new_keys if folded(key) == folded(name)):
                    values = [
                        record.get(respelled) if value is None else value
                        for value, record in zip(values, records, strict=True)
                    ]
                chunk.append(Cells(name, pa.array(map(_text, values), pa.string()), *place))
            yield chunk

    def schema(self) -> pa.Schema:
        """Every key of every line. Mixed and nested values become JSON text."""
        found: dict[str, set[type]] = {name: set() for name in self.names}
        for _, _, record in self._lines():
            for key, value in record.items():
                is_huge = type(value) is int and abs(value) >= 2**63
                found.setdefault(key, set()).add(str if is_huge else type(value))
        self.names = list(found)
        return pa.schema(
            (
                key,
                next((kind for held, kind in _TYPES if types - {type(None)} <= held), pa.string()),
            )
            for key, types in found.items()
        )

    def copy_with(self, out: IO[bytes], names: Sequence[str], forecasts: NextForecasts) -> None:
        """Write each line as it was, with keys added at its end."""
        for run in self._runs():
            for (_, text, record), row in zip(run, forecasts(len(run)).tolist(), strict=True):
                added = {name: q if q == q else None for name, q in zip(names, row, strict=True)}
                out.write(f"{text[:-1]}{', ' * bool(record)}{json.dumps(added)[1:]}\n".encode())


def _text(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    return repr(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)
