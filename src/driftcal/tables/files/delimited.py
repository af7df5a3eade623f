"""CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from driftcal.tables.database import Database, literal, only
from driftcal.tables.files.file import TextFile, compression_of, folded
from driftcal.tables.messages import quoted
from driftcal.tables.values.cells import NUMBER

MAX_CELL_LENGTH = 2**24
MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t| "
_is_number = re.compile(NUMBER).match


class _Header(NamedTuple):
    lines_above: int
    separator: str
    is_spaced: bool  # A space follows each separator.
    names: list[str]


class Delimited(TextFile):
    """A delimited text file, whose header line and separator are found from the wanted names."""

    _header_lines = 1

    def __init__(
        self, path: Path, name: str, encoding: str, database: Database, wanted: Sequence[str]
    ) -> None:
        super().__init__(path, name, encoding, database)
        csv.field_size_limit(MAX_CELL_LENGTH)
        with self._open() as file:
            top = list(itertools.islice(file, MAX_TITLE_LINES + 2))
        keys = set(map(folded, wanted))
        self._header = header = max(
            _possible_headers(top),
            key=lambda header: _header_rank(header, keys),
            default=_Header(0, ",", False, []),
        )
        if not header.names:
            raise ValueError(f"{name} is empty")
        if "\0" in "".join(header.names):
            raise ValueError(f"{name} is not {encoding} text: try --encoding utf-16-le")
        first = next(line for line in top if line.strip()).strip()
        if _looks_like_data(first, header, keys):
            raise ValueError(
                f"{name} has no header: it starts with {quoted(first)}. "
                "Add a first line that names its columns"
            )
        self.separator = header.separator
        self.names = [""] * _has_row_names(header, top) + header.names
        self.has_quoting = self.separator != "\t" or not self._quotes_are_text()
        self._may_be_regular &= not (header.lines_above or header.is_spaced or len(self.names) == 1)
        self._longest_row = 2**20
        database.reserve_columns(len(self.names))

    def _quotes_are_text(self) -> bool:
        """Whether quotes in a TSV file are literal, as databases write them.

        Spreadsheets quote cells instead. A line that fails to parse with quoting shows that quotes
        are literal, unless some line is too short to be a row, which indicates a quoted line break.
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
        above, width = self._header.lines_above, len(self.names)
        with self._open() as file:
            reader = csv.reader(
                itertools.islice(file, above, None),
                delimiter=self.separator,
                skipinitialspace=self._header.is_spaced,
                quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
                strict=True,
            )
            line = above + 1
            try:
                for row in reader:
                    # In a lone column, "" is how a row with no value is written.
                    if row and (width == 1 or "".join(row).strip()) and line > above + 1:
                        yield line, row if len(row) == width else self._fitted(row, line)
                    line = above + reader.line_num + 1
            except csv.Error as error:
                raise ValueError(
                    f"line {line} of {self._name} has a quote that is unclosed or out of place, "
                    f"or a cell of over {MAX_CELL_LENGTH:,} characters ({error})"
                ) from None

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """Pad or trim trailing empty cells. Any other difference in width may shift columns."""
        width = len(self.names)
        if "".join(row[width:] + self.names[len(row) :]).strip():
            hint = ". If R wrote row names, give it row.names = FALSE" * (len(row) == width + 1)
            raise ValueError(
                f"line {line} of {self._name} is {quoted(self.separator.join(row))}: "
                f"a row needs {width} cells, like the header on line "
                f"{self._header.lines_above + 1}, and it has {len(row)}{hint}"
            )
        return (row + [""] * width)[:width]

    def _write_normalised(self, file: IO[str]) -> None:
        writer = csv.writer(file, delimiter=self.separator, quoting=csv.QUOTE_ALL)
        writer.writerow(range(len(self.names)))
        for _, row in self._rows():
            self._longest_row = max(self._longest_row, 4 * writer.writerow(row))

    def _query(self, path: Path) -> str:
        cells = list(map(self._cell, range(len(self.names))))
        quote = '"' * (self.has_quoting or path != self.path)
        is_row = rf"regexp_matches(concat({', '.join(cells)}), '[^\s\v\pZ]')"
        return f"""
            FROM read_csv(
                {only(path)}, {compression_of(path)}, auto_detect = false, header = true,
                delim = {literal(self.separator)}, quote = '{quote}', escape = '{quote}',
                columns = {dict.fromkeys(cells, "VARCHAR")}, hive_partitioning = false,
                max_line_size = {self._longest_row}, buffer_size = {4 * self._longest_row}
            ) WHERE {len(cells) == 1} OR {is_row}"""

    def _cell(self, column: int) -> str:
        return f"c{column}"


def _looks_like_data(first_line: str, header: _Header, wanted: set[str]) -> bool:
    """Whether a file starts with numbers, and no line has enough wanted names to be a header."""
    cells = re.split(f"[{_SEPARATORS}]+", first_line)
    n_numbers = sum(bool(_is_number(cell)) for cell in cells)
    n_by_chance = int(n_numbers == len(cells))  # A column named "0" may match a row of numbers.
    n_found = len(wanted.intersection(map(folded, header.names)))
    return 3 * n_numbers >= len(cells) and n_found <= n_by_chance < len(wanted)


def _has_row_names(header: _Header, lines: list[str]) -> bool:
    """R's write.table starts each row with a quoted name, which has no cell in the header."""
    pair = lines[header.lines_above :][:2]
    if len(pair) < 2 or not all(line.startswith('"') for line in pair):
        return False
    first = next(csv.reader(pair[1:], delimiter=header.separator))
    return len(first) == len(header.names) + 1 and bool(first[-1].strip())


def _possible_headers(lines: list[str]) -> Iterable[_Header]:
    for number, separator in itertools.product(
        range(len(lines[: MAX_TITLE_LINES + 1])), _SEPARATORS
    ):
        is_spaced = lines[number].count(separator) == lines[number].count(f"{separator} ") > 0
        try:
            names = next(
                csv.reader(lines[number:], delimiter=separator, skipinitialspace=is_spaced)
            )
        except csv.Error:
            continue
        if "".join(names).strip() and not (number and all(map(_is_number, names))):
            yield _Header(number, separator, is_spaced, names)


def _header_rank(header: _Header, wanted: set[str]) -> tuple[int, bool, int, int]:
    """Prefer the first line with every wanted name; failing that, the closest, for the error."""
    found = wanted.intersection(map(folded, header.names))
    earliness = -header.lines_above if found == wanted else 0
    return (
        len(found),
        header.separator != " ",
        earliness,
        sum(bool(name.strip()) for name in header.names),
    )
