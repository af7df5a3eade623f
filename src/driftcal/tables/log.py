"""A log in one table or two, which is checked in full and then streamed in time order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from driftcal.core.maps.margins import KNEE, MarginScale
from driftcal.core.state.remote import Place
from driftcal.evaluate.replaying.log import LIVE_COLUMNS, Events, LogProfile
from driftcal.tables import reading
from driftcal.tables.columns import Columns
from driftcal.tables.database import Database, double
from driftcal.tables.files.table import Part, Table
from driftcal.tables.messages import warn
from driftcal.tables.values.cells import Cells, as_table
from driftcal.tables.values.ids import INTEGERS, TEXT

Progress = Callable[[int], None]
"""Called with the number of rows just processed."""


def no_progress(n_rows: int) -> None:
    """A `Progress` that shows nothing."""


_PROFILED = ["rows", "scores", "outcomes", "observed", "times", "outcome_times", "windows"]
_PROFILED += ["weights", "sampling_weights", "propensities"]
_OUTCOME_WORDS = ("outcome", "label", "y", "target")
_SAMPLED_LOGITS = 1_000_000
_TYPES = {"ids": "int64", "rows": "int64", "part": "int32", "models": "string"}


class Log:
    """Loads a log into the database's table `forecasts` and, if it has ids, `outcomes`.

    Attributes:
        id_kinds: For each table that was read, whether its ids were integers or text.
    """

    def __init__(self, database: Database, columns: Columns, forecasts: Any, outcomes: Any) -> None:
        self.database, self.columns = database, columns
        self.is_two_tables = outcomes is not None
        own, theirs = reading.forecast_names(columns), reading.outcome_names(columns)
        encoding = columns.encoding or "utf-8"
        if self.is_two_tables:
            theirs.append(columns.outcome_id or columns.id or "")
            self.forecasts = Table(forecasts, own, encoding, database, "forecasts")
            self.outcomes = Table(outcomes, theirs, encoding, database, "outcomes")
        else:
            self.forecasts = self.outcomes = Table(forecasts, own + theirs, encoding, database)
        self.reader = reading.Reader(columns, self._time_cells)
        self.id_kinds: dict[str, str] = {}
        self._parts: tuple[Sequence[Part], Sequence[Part]] = (), ()

    def refuse_to_overwrite(self, path: Place, flag: str) -> None:
        """Refuse an output that lies among the inputs."""
        for table in (self.forecasts, self.outcomes):
            table.refuse_to_overwrite(path, flag)

    def read(self, advance: Progress, parts: Sequence[Sequence[Part]] | None = None) -> None:
        """Check and load every row of each table, or only of the given parts."""
        forecasts, outcomes = parts or (self.forecasts.parts, self.outcomes.parts)
        self._parts = forecasts, outcomes
        has_ids = self.columns.id is not None
        self._load("forecasts", self.reader.forecasts(forecasts, not has_ids), advance)
        if has_ids:
            self._load("outcomes", self.reader.outcomes(outcomes), advance)
        if outcomes and not self.columns.outcome:
            for word in filter(outcomes[0].has, _OUTCOME_WORDS):
                warn(
                    f"every row of {self.outcomes.name} counts as a positive, although it has a "
                    f"column {word!r}: to use that, name it with --outcome"
                )

    def _load(self, name: str, runs: Iterator[tuple[int, pa.Table]], advance: Progress) -> None:
        scratch, is_empty = self.database.new_table(), True
        for part, rows in runs:
            if not len(rows):
                continue
            if "ids" in rows.column_names:
                is_text = self.id_kinds.get(name) == TEXT or pa.types.is_string(rows["ids"].type)
                self.id_kinds[name] = TEXT if is_text else INTEGERS
                rows = rows.append_column("part", pa.repeat(pa.scalar(part, "int32"), len(rows)))
            scratch.add(rows)
            advance(len(rows))
            is_empty = False
        if is_empty:
            own = ["outcomes"] if name == "outcomes" else ["scores", "times"]
            own += ["outcome_times"] * (name == "outcomes" and bool(self.columns.outcome_time))
            own += ["models"] * (name == "forecasts" and bool(self.columns.model))
            own += ["windows"] * (name == "forecasts" and bool(self.columns.row_window))
            types = [(n, _TYPES.get(n, "double")) for n in ("ids", "rows", "part", *own)]
            scratch.add(pa.schema(types).empty_table())
        self.database.keep(name, scratch)

    def _time_cells(self) -> Iterator[Cells]:
        names = self.columns.time, self.columns.outcome_time
        for parts, name in zip(self._parts, names, strict=True):
            for part in parts if name else ():
                yield from (cells for (cells,) in part.cells([name or ""]))

    def fit_margins(self, as_of: float) -> None:
        """Fit a rescaling to logits whose spread or centre is implausible for log-odds."""
        columns, database = self.columns, self.database
        known = "forecasts" + f" WHERE times < {double(as_of)}" * bool(columns.time)
        size = _SAMPLED_LOGITS // len(columns.score)
        query = f"SELECT scores FROM {known} ORDER BY hash(scores, rows) LIMIT {size}"
        runs = [batch[0] for batch in database.batches(query)]
        if not runs:
            return
        is_binary = len(columns.score) == 1
        scale = MarginScale.of(
            np.concatenate([np.asarray(r) if is_binary else as_table(r) for r in runs])
        )
        if scale != MarginScale() or (
            is_binary and database.value(f"SELECT max(abs(scores)) FROM {known}") > KNEE
        ):
            self.columns = replace(columns, margin=vars(scale).copy())
        if scale != MarginScale():
            warn(
                "the scores are not on the scale of log-odds, so the methods take "
                f"(score - {scale.centre:.4g}) / {scale.scale:.4g}. So do saved states and maps"
            )

    def latest_time(self) -> float:
        """The latest time in the rows that were read."""
        database, latest = self.database, -math.inf
        for table in ("forecasts", "outcomes")[: 1 + bool(self.columns.id)]:
            for name in {"times", "outcome_times"}.intersection(database.names(table)):
                latest = max(
                    latest, database.value(f"SELECT coalesce(max({name}), '-inf') FROM {table}")
                )
        return latest

    def profile(self, rows: str, end: float = math.inf) -> LogProfile:
        """Summarise a table or subquery for the replay engine. `end` is the as-of time, if any."""
        names = self.database.names(rows)
        profile, wanted = LogProfile(), [name for name in _PROFILED if name in names]
        for batch in self.database.batches(f"SELECT {', '.join(wanted)} FROM {rows}"):
            profile.add(reading.as_events(batch, self.columns))
        profile.has_live_columns = any(name.startswith(LIVE_COLUMNS) for name in names)
        profile.context = self.columns.context_names
        profile.has_dates, profile.has_ids = bool(self.reader.times.has_dates), "ids" in names
        score, outcome = self.columns.score[0], "".join(self.columns.outcome[:1])
        profile.names = f"--score {score}", f"--outcome {outcome}"
        profile.is_from_logits = self.columns.scale == "logits"
        profile.is_top_label = bool(self.columns.predicted)
        profile.end = end if end < math.inf else profile.end
        return profile

    def events(self, rows: str, id_kind: str) -> Iterator[Events]:
        """Stream a table or subquery in time order. Ties keep the order of the input."""
        order = ("times", "rows") if self.columns.time else ("rows",)
        for batch in self.database.sorted_batches(rows, *order):
            yield reading.as_events(batch, self.columns, id_kind)
