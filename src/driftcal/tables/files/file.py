"""Base classes for the readers of each file format."""

import gzip
import re
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import duckdb
import pyarrow as pa

from driftcal.core.state.remote import Place
from driftcal.tables.database import Database, literal
from driftcal.tables.files.formats import is_gzipped

# A column is given a type only if that changes no cell's meaning: "007" and long ids stay text.
_PATTERNS = {
    pa.int64(): r"(0|-?[1-9]\d{0,17})?",
    pa.float64(): r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?)?",
    pa.bool_(): r"(?i)(true|false)?",
}


def folded(name: str) -> str:
    """A column name normalised for letter case, spacing and Unicode form, for loose matching."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """The positions of the names that match exactly or, if none does, loosely."""
    exact = [k for k, each in enumerate(names) if each == name]
    return exact or [k for k, each in enumerate(names) if folded(each) == folded(name)]


class Entry(NamedTuple):
    """One file of a table, as found in a directory listing or a transaction log."""

    place: Place
    size: int
    version: str  # Changes whenever the file's rows do.
    partitions: dict[str, str | None]
    view: Callable[["File"], "File"] | None = None  # Applies a Delta log to the raw file.


class File(ABC):
    """A table of named columns that can be read in batches, any number of times."""

    names: list[str]

    @abstractmethod
    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Yield the columns at these positions, in batches of rows."""

    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns' names, each with a type that represents all its cells without loss."""

    def line_of(self, row: int) -> int | None:
        """The line number on which a row starts, if the format has lines."""
        return None


class TextFile(File):
    """A text file whose cells DuckDB reads as strings.

    DuckDB's strict mode refuses irregular files, and its lenient mode silently loses rows, as after
    an unclosed quote. So Python parses such a file first, and either writes a normalised copy for
    DuckDB or names the faulty line.
    """

    _header_lines = 0

    def __init__(self, path: Path, name: str, encoding: str, database: Database) -> None:
        self._name = name
        self.path, self._encoding, self._database = path, encoding, database
        try:
            self._may_be_regular = "é".encode(encoding, "replace") == "é".encode()
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding") from None

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, Any]]:
        """Yield the line number and content of each non-empty row."""

    @abstractmethod
    def _write_normalised(self, file: IO[str]) -> None: ...

    @abstractmethod
    def _query(self, path: Path) -> str:
        """SQL for the rows of a regular or normalised file."""

    @abstractmethod
    def _cell(self, column: int) -> str:
        """SQL for a cell's text."""

    def _spelling(self, column: int) -> str:
        """SQL for the text from which a cell's type is inferred."""
        return self._cell(column)

    @cached_property
    def source(self) -> str:
        """SQL for the file's rows."""
        if self._may_be_regular and self._is_one_row_a_line():
            return f"({self._query(self.path)})"
        copy = self._database.new_file()
        with copy.open("w", encoding="utf-8", newline="") as file:
            self._write_normalised(file)
        return f"({self._query(copy)})"

    def _is_one_row_a_line(self) -> bool:
        """Count lines, since even strict DuckDB skips a very long one or a truncated gzip's end."""
        n_lines, last = 0, "\n"
        with self._open() as file:
            while block := file.read(2**20):
                n_lines, last = n_lines + block.count("\n"), block[-1]
        try:
            n_rows = self._database.value(f"SELECT count() FROM ({self._query(self.path)})")
        except (duckdb.InvalidInputException, duckdb.IOException):
            return False
        return bool(n_rows + self._header_lines == n_lines + (last != "\n"))

    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        query = f"SELECT {', '.join(map(self._cell, columns))} FROM {self.source}"
        for batch in self._database.batches(query, width=4 * len(columns)):
            yield batch.columns

    def schema(self) -> pa.Schema:
        choices = (
            "CASE "
            + " ".join(
                f"WHEN bool_and(regexp_full_match({self._spelling(k)}, {literal(pattern)})) "
                f"IS NOT false THEN '{kind}'"
                for kind, pattern in _PATTERNS.items()
            )
            + " ELSE 'string' END"
            for k in range(len(self.names))
        )
        (types,) = self._database.run(f"SELECT {', '.join(choices)} FROM {self.source}")
        return pa.schema(zip(self.names, types, strict=True))

    def line_of(self, row: int) -> int | None:
        return next((line for line, _ in islice(self._rows(), row, None)), None)

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        opener = gzip.open if is_gzipped(self.path) else open
        try:
            with opener(self.path, "rt", encoding=self._encoding, newline="") as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise ValueError(
                f"{self._name} is not {self._encoding} text: "
                "name its encoding, as in --encoding cp1252 or --encoding utf-16. "
                "Save a workbook as CSV"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self._name} is not a whole gzip file: {error}") from None


def compression_of(path: Path) -> str:
    """The `compression` option of DuckDB's readers."""
    return f"compression = '{'gzip' if is_gzipped(path) else 'uncompressed'}'"
