"""One table, whether it is a file, many files or a frame."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from driftcal.tables.database import Database
from driftcal.tables.files.delimited import Delimited
from driftcal.tables.files.file import File, TextFile, folded
from driftcal.tables.files.formats import files_of, format_of, partitions_of
from driftcal.tables.files.json_lines import JsonLines
from driftcal.tables.files.parquet import Frame, Parquet
from driftcal.tables.values.cells import Cells, quoted

_NAMES_SHOWN = 30


class Part:
    """One file of a table, with the columns that its folders' names add. It opens when needed."""

    def __init__(self, table: "Table", path: Path | None) -> None:
        self._table, self.path = table, path
        self._is_one_of_many = path != table.path
        self.name = str(path or table.name)

    @cached_property
    def file(self) -> File:
        """Its reader."""
        table, path = self._table, self.path
        if path is None:
            return Frame(table.given)
        if format_of(path) == "parquet":
            return Parquet(path, table.database)
        if format_of(path) == "jsonl":
            return JsonLines(path, table.encoding, table.database)
        wanted = set(map(folded, table.wanted)) - set(map(folded, self._in_folders))
        return Delimited(path, table.encoding, table.database, list(wanted))

    @property
    def _in_folders(self) -> dict[str, str | None]:
        return partitions_of(self.path) if self.path and self._is_one_of_many else {}

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The value of each column that the file itself lacks."""
        own = set(map(folded, self.file.names))
        return {key: text for key, text in self._in_folders.items() if folded(key) not in own}

    @property
    def names(self) -> list[str]:
        """All its columns."""
        return [*self.file.names, *self.partitions]

    def has(self, name: str) -> bool:
        """Whether some column has this name, at least loosely."""
        return folded(name) in map(folded, self.names)

    def find(self, name: str) -> int:
        """The column that has this name: exactly, or else loosely."""
        names = self.names
        found = [k for k, each in enumerate(names) if each == name] or [
            k for k, each in enumerate(names) if folded(each) == folded(name)
        ]
        if len(found) > 1:
            raise ValueError(
                f"{self.name} has {len(found)} columns named {name!r}: rename all but one"
            )
        if not found:
            shown = ", ".join(map(quoted, names[:_NAMES_SHOWN]))
            more = ", ..." * (len(names) > _NAMES_SHOWN)
            raise ValueError(f"{self.name} has no column {name!r}: it has {shown}{more}")
        return found[0]

    def read(self, columns: Sequence[int | None]) -> Iterator[list[pa.Array]]:
        """Some columns, a run of rows at a time. None stands for one that is all blank."""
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
        """The named columns, a run of rows at a time."""
        columns = [None if n in optional and not self.has(n) else self.find(n) for n in names]
        titles = [n if k is None else self.names[k] for n, k in zip(names, columns, strict=True)]
        is_typed, done = not isinstance(self.file, TextFile), 0
        for arrays in self.read(columns):
            rows = np.arange(done, done + len(arrays[0]))
            done += rows.size
            make = partial(Cells.of, rows=rows, place=self._place, is_typed=is_typed)
            if rows.size:
                yield list(map(make, titles, arrays))

    def _place(self, row: int) -> str:
        line = self.file.line_of(row)
        named = f" of {self.name}" * (self._is_one_of_many or self._table.is_one_of_two)
        return f"row {row + 1}{'' if line is None else f' (line {line})'}{named}"


class Table:
    """The parts of a file, a folder, a pattern or a frame.

    Args:
        wanted: The names that a text file's header should hold.
        role: What to call a frame, where there are two tables.
    """

    def __init__(
        self, given: Any, wanted: Sequence[str], encoding: str, database: Database, role: str = ""
    ) -> None:
        self.given, self.wanted, self.encoding, self.database = given, wanted, encoding, database
        self.path = Path(given) if isinstance(given, str | os.PathLike) else None
        self.name, self.is_one_of_two = str(self.path or f"the {role or 'frame'}"), bool(role)
        paths: Sequence[Path | None] = files_of(self.path) if self.path else [None]
        self.parts = [Part(self, path) for path in paths]

    def refuse_to_overwrite(self, path: Path, flag: str) -> None:
        """An output must not replace an input, nor be read as one by the next run."""
        if path.exists() and any(part.path and part.path.samefile(path) for part in self.parts):
            raise ValueError(f"{flag} {path} would overwrite the log: choose another name")
        if self.path and self.path.is_dir() and path.resolve().is_relative_to(self.path.resolve()):
            raise ValueError(f"{flag} {path} would become part of {self.name}: put it elsewhere")
