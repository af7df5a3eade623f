"""What the readers of all formats share."""

import gzip
import re
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from driftcal.cli.files.cells import Cells, quoted
from driftcal.core.types import Floats

CELLS_PER_CHUNK = 200_000
_NAMES_SHOWN = 30

NextForecasts = Callable[[int], Floats]
"""Gives the forecasts for a file's next n rows, in shape (n, columns); NaN for no forecast."""


def folded(name: str) -> str:
    """A name as people would match it, whatever its letter case, spacing or accents' encoding."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_gzipped(path: Path) -> bool:
    """Whether a text file's name says that it is compressed."""
    return path.suffix.lower() == ".gz"


class Table(ABC):
    """A file of named columns, which is read in chunks and as often as needed."""

    path: Path
    names: list[str]
    decimal_mark = "."

    def find(self, name: str) -> int:
        """The column that has this name: exactly, or else loosely."""
        found = [k for k, each in enumerate(self.names) if each == name] or [
            k for k, each in enumerate(self.names) if folded(each) == folded(name)
        ]
        if len(found) > 1:
            raise ValueError(
                f"{self.path} has {len(found)} columns named {name!r}: rename all but one"
            )
        if not found:
            shown = ", ".join(map(quoted, self.names[:_NAMES_SHOWN]))
            more = ", ..." * (len(self.names) > _NAMES_SHOWN)
            raise ValueError(f"{self.path} has no column {name!r}: it has {shown}{more}")
        return found[0]

    @abstractmethod
    def chunks(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """Some columns, a run of rows at a time."""

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Every column, with a type that holds all its cells as they are."""

    @abstractmethod
    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Every column, in the types that `schema()` gave."""


class TextTable(Table):
    """A table whose cells are read as text."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self._encoding = path, encoding
        try:
            " ".encode(encoding)
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding") from None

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
                f"{self.path} is not {self._encoding} text: "
                "name its encoding, as in --encoding cp1252 or --encoding utf-16"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.path} is not a whole gzip file: {error}") from None

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Every column, in the types that `schema()` gave."""
        for chunk in self.chunks(range(len(self.names))):
            columns = [
                cells.values if kind == pa.string() else _typed(cells.values, kind)
                for cells, kind in zip(chunk, schema.types, strict=True)
            ]
            yield pa.record_batch(columns, schema)


def _typed(text: pa.Array, kind: pa.DataType) -> pa.Array:
    return pc.if_else(pc.equal(text, ""), None, text).cast(kind)
