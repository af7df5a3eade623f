"""What the readers of all formats share."""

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
_SPELLINGS = {
    pa.int64(): r"(0|-?[1-9]\d{0,17})?",
    pa.float64(): r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?)?",
    pa.bool_(): r"(?i)(true|false)?",
}


def folded(name: str) -> str:
    """A name as people would match it, whatever its letter case, spacing or accents' encoding."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """The places of a name among others: exactly, or else loosely."""
    exact = [k for k, each in enumerate(names) if each == name]
    return exact or [k for k, each in enumerate(names) if folded(each) == folded(name)]


class Entry(NamedTuple):
    """A file of a table, as a listing or a table's log knows it."""

    place: Place
    size: int
    version: str  # Changes whenever its rows do.
    partitions: dict[str, str | None]
    view: Callable[["File"], "File"] | None = None  # What the log makes of this Parquet file.


class File(ABC):
    """Named columns, which are read in runs of rows and as often as needed."""

    names: list[str]

    @abstractmethod
    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Some columns, a run of rows at a time."""

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Every column, with a type that holds all its cells as they are."""

    def line_of(self, row: int) -> int | None:
        """The line on which a row starts, as an editor counts them."""
        return None


class TextFile(File):
    """DuckDB reads it, as text.

    DuckDB's strict reader refuses a file that is untidy, and its lenient one loses rows in silence.
    So such a file first goes through Python's reader, which tidies it or names the faulty line.
    """

    _header_lines = 0

    def __init__(self, path: Path, name: str, encoding: str, database: Database) -> None:
        self._name = name
        self.path, self._encoding, self._database = path, encoding, database
        try:
            self._may_be_tidy = "é".encode(encoding, "replace") == "é".encode()
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding") from None

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, Any]]:
        """Each row that is not empty, after the line on which it starts."""

    @abstractmethod
    def _write_tidily(self, file: IO[str]) -> None: ...

    @abstractmethod
    def _query(self, path: Path) -> str:
        """SQL for the rows of a tidy file."""

    @abstractmethod
    def _cell(self, column: int) -> str:
        """SQL for a cell's text."""

    def _spelling(self, column: int) -> str:
        """SQL for the text that shows a cell's type."""
        return self._cell(column)

    @cached_property
    def source(self) -> str:
        """SQL for the file's rows."""
        if self._may_be_tidy and self._is_one_row_a_line():
            return f"({self._query(self.path)})"
        copy = self._database.new_file()
        with copy.open("w", encoding="utf-8", newline="") as file:
            self._write_tidily(file)
        return f"({self._query(copy)})"

    def _is_one_row_a_line(self) -> bool:
        """Even its strict reader passes over a very long line, or the end of a cut gzip file."""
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
        """Some columns, a run of rows at a time."""
        query = f"SELECT {', '.join(map(self._cell, columns))} FROM {self.source}"
        for batch in self._database.batches(query, width=4 * len(columns)):
            yield batch.columns

    def schema(self) -> pa.Schema:
        """Every column, with a type that holds all its cells as they are."""
        choices = (
            "CASE "
            + " ".join(
                f"WHEN bool_and(regexp_full_match({self._spelling(k)}, {literal(pattern)})) "
                f"IS NOT false THEN '{kind}'"
                for kind, pattern in _SPELLINGS.items()
            )
            + " ELSE 'string' END"
            for k in range(len(self.names))
        )
        (types,) = self._database.run(f"SELECT {', '.join(choices)} FROM {self.source}")
        return pa.schema(zip(self.names, types, strict=True))

    def line_of(self, row: int) -> int | None:
        """The line on which a row starts, as an editor counts them."""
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
    """As an option of DuckDB's readers."""
    return f"compression = '{'gzip' if is_gzipped(path) else 'uncompressed'}'"
