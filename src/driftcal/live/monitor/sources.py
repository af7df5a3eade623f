"""What the monitor reads, and the names of what it finds there."""

import functools
from collections.abc import Callable
from typing import Any

from driftcal.core.context import MODEL
from driftcal.core.types import Floats
from driftcal.live.evidence.cells import VERSION, Cells
from driftcal.live.evidence.cohorts import Cohorts
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.vocabulary import Vocabulary
from driftcal.live.model.delays import MIN_KNOWN
from driftcal.live.model.model import Model


class Sources:
    """The parts of a stream that the monitor reads."""

    def __init__(
        self,
        ledger: Ledger,
        vocabulary: Vocabulary,
        cohorts: Cohorts,
        cells: Cells,
        model: Model,
        raw_of: Callable[[Any], Floats],
    ) -> None:
        self.ledger, self.vocabulary, self.cohorts = ledger, vocabulary, cohorts
        self.cells, self.model, self.raw_of = cells, model, raw_of
        self.columns = max(ledger.scores.shape[1], 1)
        self.is_negative = model.delays.is_negative

    @property
    def knows_delays(self) -> bool:
        """Whether enough windows have closed to say what silence means."""
        return bool(self.model.delays.known.max() >= MIN_KNOWN)

    @property
    def coverage(self) -> float:
        """The share of outcomes that are known in the end."""
        known, closed = self.model.delays.coverage.tolist()
        return min(known / closed, 1.0) if closed and not self.is_negative else 1.0

    def where_of(self, cell: int) -> dict[str, str]:
        """A cell's values by name."""
        group, *codes = map(int, self.cells.parts_of(cell))
        where, versions = {}, self.model.versions.by_serial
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
