"""CSV and TSV files."""

import codecs
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from driftcal.cli.files.cells import Cells, quoted
from driftcal.cli.files.table import CELLS_PER_CHUNK, NextForecasts, TextTable, folded

MAX_CELL_LENGTH = 2**24
MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t|"

# A column is given a type only if that changes no cell's meaning: "007" and long ids stay text.
_SPELLINGS = {
    pa.int64(): r"^(0|-?[1-9]\d{0,17})?$",
    pa.float64(): r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?)?$",
    pa.bool_(): r"(?i)^(true|false)?$",
}


class _Header(NamedTuple):
    lines_above: int
    separator: str
    is_spaced: bool  # A space follows each separator.
    names: list[str]


class Delimited(TextTable):
    """Finds its header and separator from the names of the columns that are wanted."""

    def __init__(self, path: Path, encoding: str, wanted: Sequence[str]) -> None:
        super().__init__(path, encoding)
        csv.field_size_limit(MAX_CELL_LENGTH)
        with self._open() as file:
            top = list(itertools.islice(file, MAX_TITLE_LINES + 1))
        keys = set(map(folded, wanted))
        self._header = max(
            _possible_headers(top),
            key=lambda header: _likeness(header, keys),
            default=_Header(0, ",", False, []),
        )
        self.names = self._header.names
        if not self.names:
            raise ValueError(f"{path} is empty")
        if "\0" in "".join(self.names):
            raise ValueError(f"{path} is not {encoding} text: try --encoding utf-16-le")

    def _rows(self) -> Iterator[tuple[list[list[str]], list[int]]]:
        """Runs of rows that are not empty, with the line on which each ends."""
        header, width = self._header, len(self.names)
        rows_per_chunk = max(1, CELLS_PER_CHUNK // width)
        with self._open() as file:
            below_title = itertools.islice(file, header.lines_above, None)
            reader = csv.reader(
                below_title,
                delimiter=header.separator,
                skipinitialspace=header.is_spaced,
                strict=True,
            )
            rows: list[list[str]] = []
            lines, line = [], header.lines_above
            try:
                next(reader)
                line = header.lines_above + reader.line_num
                for row in reader:
                    start, line = line + 1, header.lines_above + reader.line_num
                    if not (row and (row[0].strip() or "".join(row).strip())):
                        continue
                    rows.append(row if len(row) == width else self._fitted(row, start))
                    lines.append(start)
                    if len(rows) == rows_per_chunk:
                        yield rows, lines
                        rows, lines = [], []
            except csv.Error as error:
                raise ValueError(
                    f"line {line + 1} of {self.path} has a quote that is unclosed or out of place, "
                    f"or a cell of over {MAX_CELL_LENGTH:,} characters ({error})"
                ) from None
            if rows:
                yield rows, lines

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """Only trailing separators may differ from the header's: anything else may shift cells."""
        width = len(self.names)
        if "".join(row[width:] + self.names[len(row) :]).strip():
            raise ValueError(
                f"line {line} of {self.path} is {quoted(self._header.separator.join(row))}: "
                f"a row needs {width} cells, like the header on line "
                f"{self._header.lines_above + 1}, and it has {len(row)}"
            )
        return (row + [""] * width)[:width]

    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """Some columns, a run of rows at a time."""
        done = 0
        for rows, lines in self._rows():
            place = np.arange(done, done + len(rows)), np.array(lines)
            done += len(rows)
            yield [
                Cells(self.names[k], pa.array([row[k] for row in rows], pa.string()), *place)
                for k in columns
            ]

    def schema(self) -> pa.Schema:
        """Every column, with a type that holds all its cells as they are."""
        fitting = [list(_SPELLINGS) for _ in self.names]
        for chunk in self.chunks(range(len(self.names))):
            for kinds, cells in zip(fitting, chunk, strict=True):
                kinds[:] = [
                    kind
                    for kind in kinds
                    if pc.all(pc.match_substring_regex(cells.values, _SPELLINGS[kind])).as_py()
                ]
        types = [kinds[0] if kinds else pa.string() for kinds in fitting]
        return pa.schema(zip(self.names, types, strict=True))

    def copy_with(
        self, out: IO[bytes], names: Sequence[str], forecasts: NextForecasts, separator: str | None
    ) -> None:
        """Write the rows again with columns added, each cell as it was."""
        text_out = codecs.getwriter("utf-8")(out)
        writer = csv.writer(text_out, delimiter=separator or self._header.separator)
        writer.writerow([*self.names, *names])
        for rows, _ in self._rows():
            for column in forecasts(len(rows)).T:
                text = pa.array(column, from_pandas=True).cast(pa.string()).fill_null("")
                spelled = pc.replace_substring(text, ".", self.decimal_mark)
                for row, forecast in zip(rows, spelled.to_pylist(), strict=True):
                    row.append(forecast)
            writer.writerows(rows)


def _possible_headers(lines: list[str]) -> Iterable[_Header]:
    for number, separator in itertools.product(range(len(lines)), _SEPARATORS):
        is_spaced = lines[number].count(separator) == lines[number].count(f"{separator} ") > 0
        try:
            names = next(
                csv.reader(lines[number:], delimiter=separator, skipinitialspace=is_spaced)
            )
        except csv.Error:
            continue
        if "".join(names).strip():
            yield _Header(number, separator, is_spaced, names)


def _likeness(header: _Header, wanted: set[str]) -> tuple[int, int, int]:
    """The first line with every wanted name wins. Failing that, the nearest shows in the error."""
    found = wanted.intersection(map(folded, header.names))
    earliness = -header.lines_above if found == wanted else 0
    return len(found), earliness, sum(bool(name.strip()) for name in header.names)
