"""Reading a whole log: checked once from end to end, then given back in time order."""

import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from driftcal.cli.files.cells import Cells, quoted
from driftcal.cli.files.dates import DateReader
from driftcal.cli.files.formats import open_table
from driftcal.cli.files.outcomes import Fractions, OutcomeReader
from driftcal.cli.files.scores import ScoreReader
from driftcal.cli.files.spool import Spool, by_class
from driftcal.cli.files.times import TimeReader
from driftcal.cli.options import ScoreScale
from driftcal.core import checks
from driftcal.core.types import Floats
from driftcal.evaluate.replaying.log import Events, Names, Survey
from driftcal.live.names import MAX_NAME_LENGTH

_NAMES_COMPARED = 10_000


@dataclass(frozen=True)
class Columns:
    """The name of the column that plays each part, after the fields of `Events`."""

    scores: Sequence[str]
    outcomes: str | None = None
    weights: str | None = None
    times: str | None = None
    outcome_times: str | None = None
    segments: str | None = None
    models: str | None = None


class LogReader:
    """Reads the named columns of one file. A row with no score is skipped."""

    def __init__(
        self,
        path: Path,
        columns: Columns,
        scale: ScoreScale,
        encoding: str,
        outcomes: OutcomeReader | None = None,
        date_order: str | None = None,
    ) -> None:
        others = {part: name for part, name in vars(columns).items() if isinstance(name, str)}
        self.table = open_table(path, encoding, [*columns.scores, *others.values()])
        self._score_columns = [self.table.find(name) for name in columns.scores]
        self._other_columns = {part: self.table.find(name) for part, name in others.items()}
        answers = [*self._score_columns, self._other_columns.get("outcomes")]
        if len(set(answers)) < len(answers):
            raise ValueError("each --score and the --outcome must name a different column")
        self._scores, self._outcomes = ScoreReader(scale), outcomes or Fractions()
        self._times = TimeReader(DateReader(date_order, self._time_cells))
        self._spellings: dict[tuple[str, str], str] = {}
        self._has_warned = False
        self.survey, self.n_skipped = Survey(), 0

    @contextmanager
    def in_time_order(self, advance: Callable[[int], None]) -> Iterator[Iterator[Events]]:
        """Check and survey the whole log, telling `advance` of rows read; then give its events."""
        with Spool("times" if "times" in self._other_columns else "rows") as spool:
            for events in self.in_file_order():
                spool.add(_as_columns(events))
                advance(len(events))
            yield map(_as_events, spool.in_order())

    def in_file_order(self) -> Iterator[Events]:
        """Runs of checked events."""
        n_scores = len(self._score_columns)
        for chunk in self.table.chunks([*self._score_columns, *self._other_columns.values()]):
            has_score = ~np.logical_and.reduce([cells.blanks() for cells in chunk[:n_scores]])
            self.n_skipped += int((~has_score).sum())
            if has_score.any():
                chunk = [cells.where(has_score) for cells in chunk]
                others = dict(zip(self._other_columns, chunk[n_scores:], strict=True))
                events = self._events(chunk[:n_scores], others)
                self.survey.add(events)
                yield events
        self.survey.has_dates = bool(self._times.has_dates)
        self.table.decimal_mark = self._scores.decimal_mark or "."
        if self.survey.n_rows:
            self._scores.warn_of_doubts()
            self._outcomes.warn_of_doubts()

    def _events(self, score_cells: list[Cells], others: dict[str, Cells]) -> Events:
        scores = self._scores.read(score_cells)
        readers = {
            "outcomes": self._outcomes.read,
            "weights": self._weights,
            "times": self._forecast_times,
            "outcome_times": lambda cells: self._times.read(cells, self._scores.decimal_mark),
            "segments": self._names,
            "models": self._names,
        }
        columns: dict[str, Any] = {part: readers[part](cells) for part, cells in others.items()}
        columns.setdefault("outcomes", np.full(len(scores), np.nan))
        return Events(score_cells[0].rows, scores, **columns)

    def _weights(self, cells: Cells) -> Floats:
        advice = f"a weight must be a number from 0 to {checks.MAX_WEIGHT:g}"
        weights = cells.numbers(self._scores.decimal_mark, advice)
        cells.require((weights >= 0) & (weights <= checks.MAX_WEIGHT), advice)
        return weights

    def _forecast_times(self, cells: Cells) -> Floats:
        times = self._times.read(cells, self._scores.decimal_mark)
        cells.require(~np.isnan(times), "a row that has a score must have a time")
        return times

    def _time_cells(self) -> Iterator[Cells]:
        columns = [k for part, k in self._other_columns.items() if part.endswith("times")]
        for chunk in self.table.chunks(columns):
            yield from chunk

    def _names(self, cells: Cells) -> Names:
        texts, codes = cells.distinct()
        names = [unicodedata.normalize("NFC", text) for text in texts]
        is_short = np.array([len(name) <= MAX_NAME_LENGTH for name in names])
        cells.require(is_short[codes], f"a name may have at most {MAX_NAME_LENGTH} characters")
        self._warn_of_lookalikes(cells.column, names)
        return np.array(names, object).take(codes)

    def _warn_of_lookalikes(self, column: str, names: list[str]) -> None:
        """Warn once: "ACME" beside "Acme." may be a typo, or may be a case-sensitive id."""
        if self._has_warned:
            return
        for name in names[: _NAMES_COMPARED - len(self._spellings)]:
            first = self._spellings.setdefault((column, name.casefold().rstrip(".")), name)
            if first != name:
                self._has_warned = True
                both = f"{quoted(first)} and {quoted(name)}"
                warnings.warn(f"{both} in {quoted(column)} count as different names", stacklevel=1)
                return


def _as_columns(events: Events) -> dict[str, Any]:
    columns = {part: column for part, column in vars(events).items() if column is not None}
    return by_class(columns.pop("scores")) | columns


def _as_events(batch: pa.RecordBatch) -> Events:
    columns: dict[str, Any] = {}
    for part, column in zip(batch.schema.names, batch.columns, strict=True):
        columns[part] = _names_of(column) if part in ("segments", "models") else column.to_numpy()
    scores = np.column_stack([columns.pop(part) for part in list(columns) if part.isdigit()])
    return Events(scores=scores[:, 0] if scores.shape[1] == 1 else scores, **columns)


def _names_of(column: pa.Array) -> Names:
    coded = column.dictionary_encode()
    return np.array(coded.dictionary.to_pylist(), object).take(np.asarray(coded.indices))
