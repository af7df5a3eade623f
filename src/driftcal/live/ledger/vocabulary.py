"""The columns of context that a stream has seen, and a code for each value of a category."""

from collections.abc import Collection, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from driftcal.core.context import MISSING, SEGMENT, Kind, Labels, Values, read_context
from driftcal.core.maps.context_map import with_segment
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.stored import Stored, require

MAX_COLUMNS = 32
NOT_GIVEN = np.inf
"""In the ledger's context: the column was absent, or had no room for the value."""


class Category:
    """The values of one column. `names` has None where a code is free."""

    def __init__(self, names: list[str | None]) -> None:
        self.names = names
        self._free = [code for code, name in enumerate(names) if name is None][::-1]
        self._codes: dict[str | int, float] = {n: c for c, n in enumerate(names) if n is not None}

    def __len__(self) -> int:
        return len(self.names) - len(self._free)

    def encode(self, labels: Labels | Floats, limit: int, is_segment: bool) -> Floats:
        """`code_of` for each label."""
        codes = np.fromiter(map(self._codes.get, labels, repeat(-1.0)), float, len(labels))
        for row in np.flatnonzero(codes < 0).tolist() if codes.min() < 0 else ():
            codes[row] = self.code_of(labels[row], limit, is_segment)
        return codes

    def code_of(self, label: str | int, limit: int, is_segment: bool) -> float:
        """One label's code. A new value gets one if there are fewer than `limit`."""
        code = self._codes.get(name := str(label))
        if code is None:
            if len(self) >= limit or (is_segment and name == MISSING):
                return NOT_GIVEN
            code = self._admit(name)
        if label is not name:
            self._codes[label] = code  # An integer is next found as it is.
        return code

    def _admit(self, name: str) -> int:
        if not self._free:
            self._free.append(len(self.names))
            self.names.append(None)
        code = self._free.pop()
        self.names[code], self._codes[name] = name, code
        return code

    def without(self, codes: Ints) -> "Category":
        """The same values, less some."""
        names = list(self.names)
        for code in codes.tolist():
            names[code] = None
        return Category(names)


class Vocabulary(Stored):
    """Turns context into a table of numbers: a category's code, or a number as it is.

    Attributes:
        kinds: Each column's kind, in the order of the table.
    """

    def __init__(self, max_values: int, dropped: Collection[str] = ()) -> None:
        self.max_values, self.dropped = max_values, dropped
        self.kinds: dict[str, Kind] = {}
        self.categories: dict[str, Category] = {}

    def read(self, context: Any, segment: Any, rows: int) -> dict[str, Values]:
        """Checked context, less the columns that are dropped."""
        columns = with_segment(read_context(context, rows, self.kinds), segment, rows)
        return {name: values for name, values in columns.items() if name not in self.dropped}

    def rename(self, names: Mapping[str, str]) -> None:
        """Give some columns new names."""
        self.kinds = {names.get(name, name): kind for name, kind in self.kinds.items()}
        self.categories = {names.get(name, name): own for name, own in self.categories.items()}

    def add_columns(self, context: Mapping[str, Values]) -> None:
        """Take on the columns that are new."""
        for name in [name for name in context if name not in self.kinds]:
            is_number = isinstance(context[name], np.ndarray)
            self.kinds[name] = "number" if is_number else "category"
            if not is_number:
                self.categories[name] = Category([])

    def require_room(self, context: Mapping[str, Values]) -> None:
        """Refuse too many columns."""
        if (n_columns := len(self.kinds.keys() | context.keys())) > MAX_COLUMNS:
            raise ValueError(f"context makes {n_columns} columns: the limit is {MAX_COLUMNS}")

    def encode(self, context: Mapping[str, Values], rows: int, admit: bool) -> Floats:
        """One row each, and one column for each known. With `admit`, new values get a code."""
        table = np.empty((rows, len(self.kinds)))
        for place, name in enumerate(self.kinds):
            values = context.get(name)
            if values is None:
                table[:, place] = NOT_GIVEN
            elif name not in self.categories:
                table[:, place] = values
            else:
                limit = self.max_values if admit else 0
                table[:, place] = self.categories[name].encode(values, limit, name == SEGMENT)
        return table

    def encode_row(self, row: Mapping[str, str | float], table: Floats) -> None:
        """The same for one row, written in a table. New values get a code."""
        for place, name in enumerate(self.kinds):
            value = NOT_GIVEN if name in self.dropped else row.get(name, NOT_GIVEN)
            if isinstance(value, str):
                value = self.categories[name].code_of(value, self.max_values, name == SEGMENT)
            table[0, place] = value

    def full_columns(self) -> list[str]:
        """The categories that have no room for another value."""
        return [name for name, each in self.categories.items() if len(each) >= self.max_values]

    def to_state(self) -> State:
        names = {name: list(category.names) for name, category in self.categories.items()}
        return State("part", {"columns": [[name, names.get(name)] for name in self.kinds]})

    def restore(self, state: State) -> None:
        for column, names in state.settings["columns"]:
            self.kinds[str(column)] = "number" if names is None else "category"
            if names is not None:
                require(all(n is None or isinstance(n, str) for n in names), "a value is invalid")
                self.categories[column] = Category(list(names))
        require(len(self.kinds) <= MAX_COLUMNS, "there are too many columns")
