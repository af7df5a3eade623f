"""A table made of one file, many files or a data frame."""

import gzip
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from driftcal.core.state.remote import Place, Remote, is_same_file, locate
from driftcal.tables.database import Database
from driftcal.tables.files.delimited import Delimited
from driftcal.tables.files.file import Entry, File, TextFile, folded, matches
from driftcal.tables.files.formats import format_of, is_gzipped
from driftcal.tables.files.json_lines import JsonLines
from driftcal.tables.files.listing import entries_of
from driftcal.tables.files.nested import field_of
from driftcal.tables.files.parquet import Frame, Parquet
from driftcal.tables.messages import quoted
from driftcal.tables.values.cells import Cells, plain

_NAMES_SHOWN = 30
_MAX_BLANK_BYTES = 200  # Bytes. A gzip header may hold a name.


class Part:
    """One file of a table, with its partition columns. It is opened on first use."""

    def __init__(self, table: "Table", entry: Entry | None) -> None:
        self._table, self.entry = table, entry
        self._is_one_of_many = bool(entry and entry.place != table.place)
        self._in_folders = entry.partitions if entry else {}
        self.name = str(entry.place) if entry else table.name

    @cached_property
    def _path(self) -> Path:
        """A local path. A remote object is downloaded once, since a file is read several times."""
        assert self.entry
        if isinstance(place := self.entry.place, Path):
            return place
        copy = self._table.database.new_file().with_suffix(".gz" * is_gzipped(place))
        place.download(copy)
        return copy

    @cached_property
    def is_blank(self) -> bool:
        """Whether it is one of many files and holds only whitespace, as a job may leave it."""
        if not (self.entry and self._is_one_of_many) or self.entry.size > _MAX_BLANK_BYTES:
            return False
        content = self._path.read_bytes()
        with suppress(EOFError, OSError, zlib.error):
            content = gzip.decompress(content)
        return not content.strip()

    @cached_property
    def file(self) -> File:
        """The reader for its format."""
        table, entry = self._table, self.entry
        if entry is None or self.is_blank:
            return Frame({} if entry else table.given)
        if entry.view or format_of(self.name) == "parquet":
            file = Parquet(self._path, self.name, table.database)
            return entry.view(file) if entry.view else file
        source = self._path, self.name, table.encoding, table.database
        if format_of(self.name) == "jsonl":
            return JsonLines(*source)
        wanted = {folded(root) for name in table.wanted for root in _roots(name)}
        return Delimited(*source, list(wanted - set(map(folded, self._in_folders))))

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The values of the partition columns that are not stored in the file itself."""
        own = set(map(folded, self.file.names))
        return {key: text for key, text in self._in_folders.items() if folded(key) not in own}

    @property
    def names(self) -> list[str]:
        """The names of its stored columns, and then of its partition columns."""
        return [*self.file.names, *self.partitions]

    def has(self, name: str) -> bool:
        """Whether some column has this name, at least loosely."""
        return folded(name) in map(folded, self.names)

    def find(self, name: str) -> tuple[int, tuple[str, ...]]:
        """The position of the column that a name refers to, and the path of any nested field."""
        for root in reversed(_roots(name)):
            if len(found := matches(root, self.names)) > 1:
                raise ValueError(
                    f"{self.name} has {len(found)} columns named {root!r}: rename all but one"
                )
            if found:
                return found[0], tuple(name[len(root) :].split(".")[1:])
        raise self._missing(name)

    def _missing(self, name: str) -> ValueError:
        shown = ", ".join(map(quoted, self.names[:_NAMES_SHOWN]))
        more = ", ..." * (len(self.names) > _NAMES_SHOWN)
        return ValueError(f"{self.name} has no column {name!r}: it has {shown}{more}")

    def read(self, columns: Sequence[int | None]) -> Iterator[list[pa.Array]]:
        """Yield columns by position, in batches of rows. None gives a column of nulls."""
        width = len(self.file.names)
        own = [k for k in columns if k is not None and k < width]
        constants = {None: None} | dict(enumerate(self.partitions.values(), width))
        for arrays in self.file.read(own or [0]):
            stored, rows = iter(arrays), len(arrays[0])
            yield [
                pa.repeat(pa.scalar(constants[k], "string"), rows)
                if k in constants
                else next(stored)
                for k in columns
            ]

    def cells(self, names: Sequence[str], optional: Collection[str] = ()) -> Iterator[list[Cells]]:
        """Yield columns by name, in batches of rows. A missing `optional` one is all null."""
        if self.is_blank:
            return
        found = [(None, ()) if n in optional and not self.has(n) else self.find(n) for n in names]
        titles = [n if k is None else self.names[k] for n, (k, _) in zip(names, found, strict=True)]
        is_typed, done = not isinstance(self.file, TextFile), 0
        unseen = {k for k, (_, path) in enumerate(found) if path}
        for arrays in self.read([column for column, _ in found]):
            rows = np.arange(done, done + len(arrays[0]))
            done += rows.size
            if not rows.size:
                continue
            chunk = [
                Cells(title, plain(array), rows, self._describe_row, is_typed)
                for title, array in zip(titles, arrays, strict=True)
            ]
            for k, (_, path) in enumerate(found):
                chunk[k], is_there = field_of(chunk[k], path, self._table.database)
                unseen -= {k} if is_there else set()
            yield chunk
        if unseen and done:
            raise self._missing(names[min(unseen)])

    def _describe_row(self, row: int) -> str:
        line = self.file.line_of(row)
        named = f" of {self.name}" * (self._is_one_of_many or self._table.is_one_of_two)
        return f"row {row + 1}{'' if line is None else f' (line {line})'}{named}"


def _roots(name: str) -> list[str]:
    """The columns that may hold a dotted name, shortest first."""
    return list(accumulate(name.split("."), "{}.{}".format))


class Table:
    """The parts of a file, a folder, a glob pattern or a data frame.

    Args:
        wanted: The names that a text file's header should hold.
        role: The name of a data frame in messages, if the log has two tables.
    """

    def __init__(
        self, given: Any, wanted: Sequence[str], encoding: str, database: Database, role: str = ""
    ) -> None:
        self.given, self.wanted, self.encoding, self.database = given, wanted, encoding, database
        self.place = locate(given) if isinstance(given, str | os.PathLike | Remote) else None
        self.name, self.is_one_of_two = str(self.place or f"the {role or 'frame'}"), bool(role)
        entries: Sequence[Entry | None] = entries_of(self.place) if self.place else [None]
        self.parts = [Part(self, entry) for entry in entries]

    def has(self, name: str) -> bool:
        """Whether any part has this column. The last is the likeliest to have a recent one."""
        return any(part.has(name) for part in reversed(self.parts))

    def refuse_to_overwrite(self, place: Place, flag: str) -> None:
        """Refuse an output path that would replace an input, or be read as one by the next run."""
        if any(part.entry and is_same_file(part.entry.place, place) for part in self.parts):
            raise ValueError(f"{flag} {place} would overwrite the log: choose another name")
        if self.place and self.place.resolve() in (place.resolve(), *place.resolve().parents):
            raise ValueError(f"{flag} {place} would become part of {self.name}: put it elsewhere")
