"""What the monitor reads, and the names of what it finds there."""

import functools
from collections.abc import Callable
from typing import Any

from driftcal.core.context import MODEL
from driftcal.core.types import Floats
from driftcal.live.cells import VERSION, Cells
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.versions import Versions
from driftcal.live.ledger.vocabulary import Vocabulary
from driftcal.live.settings import Settings


class Sources:
    """The facts of a stream, and the monitor's own cells of context."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        vocabulary: Vocabulary,
        versions: Versions,
        probabilities: Callable[[Floats], Floats],
    ) -> None:
        self.settings, self.ledger, self.vocabulary = settings, ledger, vocabulary
        self.versions, self.probabilities = versions, probabilities
        self.columns = max(ledger.scores.shape[1], 1)
        self.is_negative = settings.unreported == "negative"
        self.cells = Cells(vocabulary, self.columns)

    def raw_of(self, rows: Any) -> Floats:
        """Some ledger rows' scores as probabilities, after `keep_rate`."""
        return self.probabilities(self.ledger.scores[rows])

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


@functools.lru_cache(256)
def _as_text(*values: float) -> list[str]:
    """With as few digits as tell them apart."""
    digits = next(d for d in range(4, 18) if len({f"{v:.{d}g}" for v in values}) == len(values))
    return [repr(float(f"{value:.{digits}g}")).removesuffix(".0") for value in values]
