"""Replaying a log that is stored in files or data frames."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from driftcal.core.state.remote import Place
from driftcal.core.state.storage import save_state
from driftcal.core.types import Floats
from driftcal.evaluate.record import RAW
from driftcal.evaluate.replaying.engine import Replay
from driftcal.evaluate.replaying.log import Events
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan
from driftcal.evaluate.replaying.replay import (
    Methods,
    ReplayResult,
    calibrators_of,
    entries_of,
    result_of,
)
from driftcal.tables import timestamps
from driftcal.tables.columns import Columns
from driftcal.tables.database import Database, double
from driftcal.tables.history import TIME_OF, UpdateHistory, files_read, fingerprint_of
from driftcal.tables.joining import Join, join
from driftcal.tables.log import Log, Progress, no_progress
from driftcal.tables.messages import format_time, warn
from driftcal.tables.saved_state import with_metadata
from driftcal.tables.values.ids import INTEGERS

_MAX_BATCHES = 10_000


@dataclass(frozen=True, repr=False)
class TableReplay(ReplayResult):
    """A replay's result, with counts from reading and joining its tables."""

    join: Join | None = None  # If the log has ids.
    n_skipped: int = 0  # Rows with no score.
    n_ignored: int = 0  # Rows whose label was to be left out.


def _batch_size_for(n_rows: int) -> int:
    """The default for a log with ids: it grows with the log, to bound the number of batches."""
    return max(DEFAULT_BATCH_SIZE, -(-n_rows // _MAX_BATCHES))


class Backtest:
    """One replay, in steps: `read`, `play`, and then `result` and `save`.

    Args:
        batch_size: Overrides the plan's. None chooses the default for the log.
    """

    def __init__(
        self,
        database: Database,
        tables: tuple[Any, Any],
        columns: Columns,
        methods: Methods,
        plan: Plan,
        batch_size: int | None,
        as_of: Any,
    ) -> None:
        columns, watched = columns.watching(plan.watch)
        plan = replace(plan, watch=watched)
        _check(columns, plan, tables[1] is not None, as_of)
        self._columns, self._batch_size = columns, batch_size
        self.plan = plan if batch_size is None else replace(plan, batch_size=batch_size)
        self._entries = entries_of(methods)
        # Refuse an unsuitable method before the long read.
        for name, calibrator in calibrators_of(self._entries, columns.inputs, 1).items():
            if calibrator.inputs != columns.inputs:
                raise ValueError(f"{name} takes {calibrator.inputs} scores, not {columns.inputs}")
        self._as_of, self.log = timestamps.parse_time(as_of), Log(database, columns, *tables)
        self._join: Join | None = None
        self._history: UpdateHistory | None = None

    def read(self, advance: Progress = no_progress) -> None:
        """Check, join and profile the whole log."""
        log, columns = self.log, self._columns
        # Take fingerprints first, so that a file that changes during the read is read again.
        stamps = {name: list(map(fingerprint_of, getattr(log, name).parts)) for name in TIME_OF}
        log.read(advance)
        if not log.database.value("SELECT count() FROM forecasts"):
            raise ValueError(f"{log.forecasts.name} has no rows with a score")
        log.reader.emit_warnings()
        self._id_kind = log.id_kinds.get("forecasts", INTEGERS)
        has_dates = bool(log.reader.times.has_dates)
        self._latest = latest = log.latest_time()
        timestamps.check_as_of(self._as_of, latest, has_dates)
        timestamps.check_time_unit(self._as_of, latest, has_dates)
        if has_dates and self._as_of == math.inf and (self.plan.window or columns.outcome_time):
            timestamps.warn_if_in_the_future(latest)
        if columns.id and columns.outcome_time:
            end = self._as_of if self._as_of < math.inf else math.nextafter(latest, math.inf)
            files = {name: files_read(log.database, name, stamps[name], end) for name in TIME_OF}
            self._history = UpdateHistory(
                end, self._id_kind, log.is_two_tables, has_dates, self.plan.batch_size, files=files
            )
        if columns.scale == "logits":
            log.fit_margins(self._as_of)
        self._rows = self._known_rows()
        self.profile = log.profile(self._rows, self._as_of)
        if not self.profile.n_rows:
            moment = format_time(self._as_of, has_dates)
            raise ValueError(f"{log.forecasts.name} has no forecast from before {moment}")
        if self._join and self._join.matched and columns.repeated_forecasts == "all":
            answered = self.profile.n_rows - self.profile.pending
            self.profile.forecasts_per_outcome = answered / self._join.matched
        if columns.id and self._batch_size is None:
            self.plan = replace(self.plan, batch_size=_batch_size_for(self.profile.n_rows))
        methods = calibrators_of(self._entries, columns.inputs, self.plan.n_batches(self.profile))
        classes = (columns.classes or columns.score) if len(columns.score) > 1 else None
        self.engine = Replay(methods, self.plan, self.profile, classes, self._settings())

    def _known_rows(self) -> str:
        """SQL for each forecast with its outcome, as far as they were known."""
        columns, rows = self._columns, "forecasts"
        if columns.id:
            self._join = found = join(self.log, self.plan.window, self._as_of)
            if found.unmatched and not found.matched:
                raise ValueError(found.unmatched_message())
            found.emit_warnings()
            rows = "(SELECT * EXCLUDE (outcome_rows) FROM joined)"
        if self._as_of == math.inf:
            return rows
        as_of, wait = double(self._as_of), repr(self.plan.window or 0)
        wait = f"coalesce(windows, {wait})" if columns.row_window else wait
        known_at = "outcome_times" if columns.outcome_time else f"times + {wait}"
        return f"""(
            SELECT * REPLACE (if({known_at} >= {as_of}, NULL, outcomes) AS outcomes)
            FROM {rows} WHERE times < {as_of})"""

    def _settings(self) -> dict[str, object]:
        columns, log = self._columns, self.log
        named = {
            name.replace("_", " "): ", ".join(value) if isinstance(value, list) else value
            for name, value in columns.without(self.plan.watch).to_dict().items()
            if name not in ("scale", "encoding", "classes", "margin")
        }
        as_of = self._as_of < math.inf and format_time(self._as_of, self.profile.has_dates)
        return {"log": Path(log.forecasts.name).name, **named} | {
            "outcomes": Path(log.outcomes.name).name if log.is_two_tables else None,
            "as of": as_of or None,
            "rows without a score": log.reader.n_skipped or None,
        }

    def play(self) -> Iterator[tuple[Events, dict[str, Floats]]]:
        """Yield batches of events in time order, with every method's forecasts."""
        engine, columns = self.engine, self._columns
        yield from engine.run(self.log.events(self._rows, self._id_kind))
        if engine.record.n_rows:
            if not engine.record.summaries[RAW].weight:
                raise ValueError(f"every scored row has a weight of 0 in {columns.weight!r}")
        elif engine.record.n_in_outage:
            warn(
                f"nothing can be scored: all {engine.record.n_in_outage:,} rows that are old "
                "enough come from a time when the feed was losing outcomes. Check that table"
            )
        elif engine.n_left_out or (engine.n_pending and self.plan.unreported == "negative"):
            warn(
                "nothing can be scored yet: every forecast is younger than the time that its "
                "outcome may take. Give a longer log, or a shorter window"
            )
        else:
            raise ValueError(f"no row of {self.log.forecasts.name} has both a score and an outcome")

    def result(self, forecasts: dict[str, Floats]) -> TableReplay:
        """The scores and findings, with any forecasts that the caller kept."""
        reader, found = self.log.reader, vars(result_of(self.engine, forecasts))
        return TableReplay(
            **found, join=self._join, n_skipped=reader.n_skipped, n_ignored=reader.n_ignored
        )

    def save(self, path: Place) -> None:
        """Save the first method's final state, with the metadata that `apply` and `update` need."""
        engine, history, updates = self.engine, self._history, None
        calibrator = engine.calibrators[engine.record.headline]
        window = self.plan.window_for(self.profile)
        if history and window:
            timestamps.warn_if_long_after_last_row(history.as_of, self._latest, history.has_dates)
            history.batch_size = self.plan.batch_size
            history.store_rows(self.log.database, window)
            updates = history.to_state()
        if engine.live and window is None:
            warn(
                "with no --window, the saved state's window is only a placeholder. It suits apply "
                "and export; for live use, run driftcal configure STATE --window TIME, or "
                "replay with --time and --window"
            )
        elif not self._columns.id and self.plan.unreported == "negative" and engine.n_pending:
            calibrator = copy.deepcopy(calibrator)
            calibrator.restart()
            warn(
                f"with no --id, the {engine.n_pending:,} pending forecasts could never get their "
                "outcomes, so the saved state leaves them out"
            )
        until = self.profile.end if self.profile.has_dates and not updates else None
        columns = self.log.reader.resolved_columns(self.log.columns)
        save_state(with_metadata(calibrator, columns, updates, until), path)


def _check(columns: Columns, plan: Plan, is_two_tables: bool, as_of: Any) -> None:
    if columns.time is None and (plan.window or as_of is not None):
        raise ValueError("--window and --as-of need --time, the time of each forecast")
    if is_two_tables and not columns.id:
        raise ValueError("--outcomes needs --id, the column that the two tables share")
    if (columns.repeated_forecasts or columns.repeated_outcomes) and not columns.id:
        raise ValueError("--repeated-forecasts and --repeated-outcomes need --id")
    if columns.outcome_id and not is_two_tables:
        raise ValueError("--outcome-id names a column of the --outcomes table")
    if not columns.outcome and not (is_two_tables and plan.unreported == "negative"):
        raise ValueError(
            "name the column of outcomes with --outcome. An --outcomes table that lists only the "
            "positives needs none, but needs --unreported negative"
        )
    if not columns.outcome and (columns.positive or columns.ignore_label):
        raise ValueError("--positive and --ignore-label need --outcome, the column of labels")
    if columns.ignore_label and columns.id and plan.unreported == "negative":
        raise ValueError(
            "with --id and --unreported negative, a forecast whose label is ignored would become a "
            "negative: mark it in an --observed column instead"
        )
