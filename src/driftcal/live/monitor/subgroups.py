"""The subgroups that the monitor knows: versions, classes and cells of context, and their names."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from driftcal.core.context import MODEL
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import VERSION, Cells
from driftcal.live.ledger.versions import Versions
from driftcal.live.ledger.vocabulary import Vocabulary


class Subgroups:
    """The monitor's cells are its own, so that the model's layout can change freely.

    Attributes:
        raw_of: Turns a table of scores into probabilities, after `keep_rate`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        versions: Versions,
        columns: int,
        raw_of: Callable[[Floats], Floats],
    ) -> None:
        self.vocabulary, self.versions, self.raw_of = vocabulary, versions, raw_of
        self.columns = max(columns, 1)
        self.cells = Cells(vocabulary, self.columns, vocabulary.dropped)

    def where_of(self, cell: int) -> dict[str, str]:
        """A cell's values by name."""
        group, *codes = map(int, self.cells.parts_of(cell))
        where, versions = {}, self.versions.by_serial
        for axis, code in zip(self.cells.groups[group].tolist()[:2], codes, strict=True):
            if axis == VERSION:
                where[MODEL] = versions[code].name if code in versions else "retired"
            elif axis > VERSION:
                column = list(self.vocabulary.kinds)[self.cells.axes["column"][axis]]
                where[column] = self.name_of(column, axis, code)
        return where

    def name_of(self, column: str, axis: int, code: int) -> str:
        """A category's value, or a number's range as text."""
        if column in self.vocabulary.categories:
            return self.vocabulary.categories[column].names[code] or ""
        edges = _as_text(*self.cells.edges_of(axis).tolist())
        if not code or not edges:
            return "any number" if code else ""
        if code == 1:
            return f"under {edges[0]}"
        return f"{edges[-1]} or more" if code > len(edges) else " to ".join(edges[code - 2 : code])


def by_serial(values: Mapping[int, int], serials: Ints) -> Ints:
    """Each row's value for its version, or 0."""
    lowest, highest = (int(serials.min()), int(serials.max())) if serials.size else (0, 0)
    table = np.array([values.get(serial, 0) for serial in range(lowest, highest + 1)])
    return table.take(serials - lowest)


@functools.lru_cache(256)
def _as_text(*values: float) -> list[str]:
    """With as few digits as tell them apart."""
    digits = next(d for d in range(4, 18) if len({f"{v:.{d}g}" for v in values}) == len(values))
    return [repr(float(f"{value:.{digits}g}")).removesuffix(".0") for value in values]
