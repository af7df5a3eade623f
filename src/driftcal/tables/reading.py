"""Converting a table's cells to checked columns, named after the fields of `Events`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from driftcal.core import checks
from driftcal.core.types import Floats
from driftcal.evaluate.replaying.log import Events
from driftcal.live.times import as_duration
from driftcal.tables.columns import Columns
from driftcal.tables.files.table import Part
from driftcal.tables.values import outcomes
from driftcal.tables.values.cells import Cells, Mask, as_lists, as_mask, as_table
from driftcal.tables.values.dates import DateReader
from driftcal.tables.values.ids import INTEGERS, as_live_ids, read_ids
from driftcal.tables.values.names import NameReader, as_names
from driftcal.tables.values.scores import ScoreReader, from_logits
from driftcal.tables.values.times import TimeReader

_Chunk = dict[str, Cells]
_Readers = dict[str, tuple[str | None, Callable[[Cells], Any]]]
_CONTEXT = "context_"


def forecast_names(columns: Columns) -> list[str]:
    """The columns that describe a forecast."""
    c = columns
    others = c.id, c.time, c.weight, c.segment, c.model, c.row_window, c.sampling_weight
    return [*c.score, *filter(None, (*others, c.observed, c.propensity)), *c.context, *c.number]


def outcome_names(columns: Columns) -> list[str]:
    """The columns that describe an outcome, apart from its id."""
    return [*columns.outcome, *filter(None, (columns.predicted, columns.outcome_time))]


class Reader:
    """Reads all the parts of a log by the same conventions. A row with no score is skipped.

    Args:
        time_cells: Reads every time in the log again, to infer the order of day and month.
        require_times: If false, forecast times that cannot be read are NaN rather than an error.
    """

    def __init__(
        self,
        columns: Columns,
        time_cells: Callable[[], Iterable[Cells]] = list,
        require_times: bool = True,
    ) -> None:
        self._columns = c = columns
        self._require_times = require_times
        self.scores, self.names = ScoreReader(c.scale, c.positive), NameReader()
        self._dates = DateReader(c.date_order, time_cells)
        self.times = TimeReader(self._dates, c.time_unit or "s")
        self._labels = outcomes.outcome_reader(c.score, c.positive, c.negative, c.classes)
        self._ignored = set(map(outcomes.label_of, c.ignore_label))
        self.n_rows = self.n_skipped = self.n_ignored = 0

    def resolved_columns(self, columns: Columns) -> Columns:
        """The columns with the inferred date order and negative labels, for later updates."""
        return replace(columns, date_order=self._dates.order, negative=self._labels.negatives)

    def emit_warnings(self) -> None:
        """After the last row, warn if the scale or the labels were probably mistaken."""
        self.scores.emit_warnings()
        self._labels.emit_warnings()

    def forecasts(
        self, parts: Sequence[Part], with_outcomes: bool
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield batches of checked forecasts, each with the index of its part."""
        c = self._columns
        names = forecast_names(c) + outcome_names(c) * with_outcomes
        # A table may gain a context column in the course of its life.
        optional = [name for name in c.context + c.number if any(p.has(name) for p in parts)]
        for number, part in enumerate(parts):
            if part.is_blank:
                continue
            answers = list(map(part.find, c.score + c.outcome * with_outcomes))
            if len(set(answers)) < len(answers):
                raise ValueError("each --score and the --outcome must name a different column")
            first_row = self.n_rows
            for cells in part.cells(names, optional):
                chunk = dict(zip(names, cells, strict=True))
                self.n_rows += cells[0].rows.size
                keep = ~np.logical_and.reduce([chunk[name].blanks() for name in c.score])
                self.n_skipped += int((~keep).sum())
                if chunk := self._kept(chunk, keep, with_outcomes):
                    found = {"rows": first_row + chunk[c.score[0]].rows} | self._forecasts(chunk)
                    yield number, _table(found | (self._outcomes(chunk) if with_outcomes else {}))

    def outcomes(self, parts: Sequence[Part]) -> Iterator[tuple[int, pa.Table]]:
        """Yield batches of checked outcomes likewise, without the rows that are pending."""
        id_name, done = self._columns.outcome_id or self._columns.id or "", 0
        names = [id_name, *outcome_names(self._columns)]
        for number, part in enumerate(parts):
            for cells in part.cells(names):
                chunk, keep = (
                    dict(zip(names, cells, strict=True)),
                    np.ones(cells[0].rows.size, bool),
                )
                if chunk := self._kept(chunk, keep, True):
                    found = {"ids": read_ids(chunk[id_name])} | self._outcomes(chunk)
                    found["rows"] = np.arange(done, done := done + len(found["ids"]))
                    yield number, _table(found).filter(~np.isnan(found["outcomes"]))

    def _kept(self, chunk: _Chunk, keep: Mask, with_outcomes: bool) -> _Chunk:
        if self._ignored and with_outcomes:
            is_ignored = outcomes.is_among(chunk[self._columns.outcome[0]], self._ignored)
            self.n_ignored += int((keep & is_ignored).sum())
            keep = keep & ~is_ignored
        return {name: cells.where(keep) for name, cells in chunk.items()} if keep.any() else {}

    def _forecasts(self, chunk: _Chunk) -> dict[str, Any]:
        c = self._columns
        scores = self.scores.read([chunk[name] for name in c.score])
        readers: _Readers = {
            "ids": (c.id, self._ids),
            "times": (c.time, self._forecast_times),
            "weights": (c.weight, lambda cells: self._within(cells, "a weight", 0)),
            "segments": (c.segment, self.names.read),
            "models": (c.model, self.names.read),
            "windows": (c.row_window, self._windows),
            "sampling_weights": (c.sampling_weight, self._sampling_weights),
            "observed": (c.observed, self._booleans),
        }
        for k, name in enumerate(c.context + c.number):
            read = self._numbers if name in c.number else self._categories
            readers[f"{_CONTEXT}{k}"] = name, read
        found = {field: read(chunk[name]) for field, (name, read) in readers.items() if name}
        if c.propensity:
            found["propensities"] = self._propensities(chunk[c.propensity], found.get("observed"))
        return {"scores": scores if scores.ndim == 1 else as_lists(scores)} | found

    def _outcomes(self, chunk: _Chunk) -> dict[str, Any]:
        c, columns = self._columns, [chunk[name] for name in self._columns.outcome]
        if c.predicted:
            values = outcomes.agreement(columns[0], chunk[c.predicted])
        elif len(columns) > 1:
            values = outcomes.one_hot(columns, c.score)
        elif columns:
            values = self._labels.read(columns[0])
        else:  # The table lists the positives.
            values = np.ones(next(iter(chunk.values())).rows.size)
        times = {"outcome_times": self._times(chunk[c.outcome_time])} if c.outcome_time else {}
        return {"outcomes": values} | times

    def _ids(self, cells: Cells) -> pa.Array:
        ids = read_ids(cells)
        cells.require(as_mask(ids.is_valid()), "a row that has a score must have an id")
        return ids

    def _times(self, cells: Cells) -> Floats:
        return self.times.read(cells, self.scores.decimal_mark)

    def _forecast_times(self, cells: Cells) -> Floats:
        if not self._require_times:
            try:
                return self._times(cells)
            except ValueError:
                return np.full(cells.rows.size, np.nan)
        times = self._times(cells)
        cells.require(~np.isnan(times), "a row that has a score must have a time")
        return times

    def _categories(self, cells: Cells) -> pa.Array:
        """Category names. In a text file, True and TRUE become "true", as a boolean does."""
        names = self.names.read(cells)
        if cells.is_typed:
            return names
        lower = pc.ascii_lower(names)
        return pc.if_else(pc.is_in(lower, pa.array(["true", "false"])), lower, names)

    def _numbers(self, cells: Cells) -> Floats:
        return cells.numbers(self.scores.decimal_mark, "it must be a number, or blank")

    def _within(
        self, cells: Cells, what: str, low: float, high: float = checks.MAX_WEIGHT
    ) -> Floats:
        advice = f"{what} must be a number from {low:g} to {high:g}"
        numbers = cells.numbers(self.scores.decimal_mark, advice)
        cells.require((numbers >= low) & (numbers <= high), advice)
        return numbers

    def _sampling_weights(self, cells: Cells) -> Floats:
        return self._within(cells, "a sampling weight", 1)

    def _booleans(self, cells: Cells) -> Mask:
        is_true = outcomes.is_among(cells, (1.0, "yes"))
        cells.require(is_true | outcomes.is_among(cells, (0.0, "no")), "it must be true or false")
        return is_true

    def _propensities(self, cells: Cells, observed: Mask | None) -> Floats:
        """Propensities. That of an unobserved row is not used, so it may be blank or 0."""
        propensities = np.ones(cells.rows.size)
        counts = np.ones(cells.rows.size, bool) if observed is None else observed
        if counts.any():
            propensities[counts] = self._within(cells.where(counts), "a propensity", 1e-6, 1)
        return propensities

    def _windows(self, cells: Cells) -> Floats:
        advice = "a window must be seconds, or a duration such as 90s, 15m, 72h or 400d"
        if pa.types.is_duration(cells.values.type):
            seconds = cells.values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
        elif cells.is_numeric:
            seconds = cells.numbers(None, advice)
        else:
            texts, codes = cells.distinct()
            seconds = np.array(list(map(_seconds_in, texts)))[codes]
        cells.require(cells.blanks() | (seconds >= 0) & (seconds < np.inf), advice)
        return np.asarray(seconds, float)


def _seconds_in(text: str) -> float:
    try:
        return as_duration(text.lower()).total_seconds() if text[-1:].isalpha() else float(text)
    except ValueError:
        return np.nan


def _table(columns: dict[str, Any]) -> pa.Table:
    """NaN becomes null, as SQL expects."""
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})


def as_events(rows: pa.Table | pa.RecordBatch, columns: Columns, id_kind: str = INTEGERS) -> Events:
    """Convert checked rows to the replay engine's input."""
    found: dict[str, Any] = {"outcomes": np.full(len(rows), np.nan)}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if name == "ids":
            found[name] = as_live_ids(column, id_kind)
        elif pa.types.is_string(column.type):
            found[name] = as_names(column)
        elif pa.types.is_nested(column.type):
            found[name] = as_table(column)
        else:
            found[name] = column.to_numpy(zero_copy_only=False)
    if columns.scale == "logits":
        logits, margin = found["scores"], columns.margin_scale
        found["scores"] = from_logits(logits, margin)
        found["unscaled"] = from_logits(logits, None) if margin else None
    names = columns.context + columns.number
    context = {
        n: found.pop(f"{_CONTEXT}{k}") for k, n in enumerate(names) if f"{_CONTEXT}{k}" in found
    }
    return Events(**found, context=context or None)
