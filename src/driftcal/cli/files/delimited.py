"""CSV and TSV files."""

import csv
import io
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
        self._has_quoting = self._header.separator != "\t" or not self._quotes_are_text()

    def _quotes_are_text(self) -> bool:
        """Spreadsheets quote the cells of a TSV file, but databases leave quotes as they are.

        A line that does not parse alone shows the second kind, unless a line is too short to be a
        row, as one is wherever a quoted cell holds a line break.
        """
        n_tabs, has_stray_quote = "\t".join(self.names).rstrip().count("\t"), False
        with self._open() as file:
            for line in itertools.islice(file, self._header.lines_above, None):
                if '"' not in line:
                    continue
                if line.count("\t") < n_tabs:
                    return False
                try:
                    next(csv.reader([line], delimiter="\t", strict=True))
                except csv.Error:
                    has_stray_quote = True
        return has_stray_quote

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, after the line on which it starts."""
        above, width = self._header.lines_above, len(self.names)
        with self._open() as file:
            reader = csv.reader(
                itertools.islice(file, above, None),
                delimiter=self._header.separator,
                skipinitialspace=self._header.is_spaced,
                quoting=csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE,
                strict=True,
            )
            line = above + 1
            try:
                for row in reader:
                    # In a lone column, "" is how a row with no value is written.
                    is_row = row and (row[0].strip() or width == 1 or "".join(row).strip())
                    if is_row and line > above + 1:
                        yield line, row if len(row) == width else self._fitted(row, line)
                    line = above + reader.line_num + 1
            except csv.Error as error:
                raise ValueError(
                    f"line {line} of {self.path} has a quote that is unclosed or out of place, "
                    f"or a cell of over {MAX_CELL_LENGTH:,} characters ({error})"
                ) from None

    def _runs(self) -> Iterator[tuple[list[int], list[list[str]]]]:
        """Runs of rows: their lines, and their cells by column."""
        rows, width = self._rows(), len(self.names)
        while True:
            lines, cells = [], []  # One flat list: a list a row would keep the collector busy.
            for line, row in itertools.islice(rows, 1 + CELLS_PER_CHUNK // width):
                lines.append(line)
                cells += row
            if not lines:
                return
            yield lines, [cells[k::width] for k in range(width)]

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
        for lines, texts in self._runs():
            place = np.arange(done, done + len(lines)), np.array(lines)
            done += len(lines)
            yield [Cells(self.names[k], pa.array(texts[k], pa.string()), *place) for k in columns]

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
        separator = separator or self._header.separator
        quote = '"' if self._has_quoting or separator != "\t" else None
        out.write(_encoded([[*self.names, *names]], separator))
        for lines, texts in self._runs():
            for column in forecasts(len(lines)).T:
                text = pa.array(column, from_pandas=True).cast(pa.string())
                texts.append(pc.replace_substring(text, ".", self.decimal_mark).to_pylist())
            out.write(_encoded(zip(*texts, strict=True), separator, quote))


def _encoded(rows: Iterable[Sequence[str]], separator: str, quote: str | None = '"') -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, quotechar=quote).writerows(rows)
    return text.getvalue().encode()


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
