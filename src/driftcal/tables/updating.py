"""Updating a saved state with the rows that its tables have gained."""

import math
import time
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.state.remote import Place
from driftcal.evaluate.replaying.live import LivePlayer
from driftcal.evaluate.replaying.log import EventQueue
from driftcal.evaluate.replaying.plan import Plan
from driftcal.export.sql.dialects import DIALECTS
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.status import Change
from driftcal.tables import diagnostics, timestamps
from driftcal.tables.database import Database, double
from driftcal.tables.files.table import Part
from driftcal.tables.history import KIND, TIME_OF, Files, UpdateHistory, files_read, fingerprint_of
from driftcal.tables.joining import OLD, Join, join
from driftcal.tables.log import Log, Progress, no_progress
from driftcal.tables.publishing import publish_map
from driftcal.tables.saved_state import load_saved, locked, with_metadata
from driftcal.tables.steering import BY_UPDATE, StateEditor

_ROWS_PER_STEP = 65_536
_MARGIN = 0.001


@dataclass(frozen=True)
class Update:
    """The result of one update.

    Attributes:
        live: The updated calibrator, as it was saved.
        as_of: The time, in seconds, up to which the state has seen the tables.
        join: Counts from joining the new rows.
        n_files: The number of files that were read.
        n_late: Rows that were learned, although timed before the previous update.
        n_lost: Such rows that arrived too late to be learned.
        map_number: The number of the published map, if any.
        warnings: The text of each warning that the update issued.
        n_skipped: Rows with no score, in the files that were read.
        changes: The audit trail's entry for this update, if it changed the settings.
    """

    live: LiveCalibrator
    as_of: float
    join: Join
    n_files: int
    n_late: int
    n_lost: int
    has_dates: bool = field(repr=False)
    map_number: int | None = None
    warnings: list[str] = field(default_factory=list)
    n_skipped: int = 0
    changes: list[Change] = field(default_factory=list)


def run_update(
    state: Place,
    tables: tuple[Any, Any],
    as_of: Any,
    publish: Place | None,
    dialect: str,
    advance: Progress = no_progress,
    **settings: Any,
) -> Update:
    """Replace the state atomically, then publish its map. A rerun completes an interrupted one."""
    moment = timestamps.parse_time(as_of)
    checks.check_choice(dialect, "dialect", list(DIALECTS))
    if isinstance(publish, Path) and publish.exists() and not publish.is_dir():
        raise ValueError(f"--publish {publish} must be a folder")
    with (
        warnings.catch_warnings(record=True) as caught,
        locked(state) as lock,
        Database() as database,
    ):
        warnings.simplefilter("always", UserWarning)
        live, _, columns, updates, _ = saved = load_saved(state)
        if columns is None or updates is None:
            raise ValueError(
                f"{state} does not say which rows it has learned: "
                "save it from a replay with --id, --time and --outcome-time"
            )
        if updates.kind != KIND:
            raise ValueError(f"{state} is kept by Spark, and holds no ids: use spark.update")
        history = UpdateHistory.from_state(updates)
        if history.is_two_tables != (tables[1] is not None):
            raise ValueError(
                f"{state} learned from two tables: name the second with --outcomes"
                if history.is_two_tables
                else f"{state} learned from one table that holds outcomes too: leave out --outcomes"
            )
        editor, had = StateEditor(saved, state), columns.context
        editor.apply_settings(**settings, reason=BY_UPDATE)
        columns, changes = editor.columns or columns, live.changes()[-1:] * editor.has_changed
        run = _UpdateRun(live, history, Log(database, columns, *tables))
        if publish:
            run.log.refuse_to_overwrite(publish, "--publish")
        known = live.findings()
        for name in columns.context:  # Even with no new file, a misspelt column must not be saved.
            if name not in had and not run.log.forecasts.has(name):
                raise ValueError(f"{run.log.forecasts.name} has no column {name!r} to watch")
        done = replace(run.process(moment, advance), changes=changes)
        diagnostics.warn_of_findings(live, known)
        if run.has_changed or changes:
            history.store_rows(database, live.window.total_seconds())
            lock.save(
                with_metadata(live, run.log.reader.resolved_columns(columns), history.to_state())
            )
        if publish:
            number = publish_map(live, publish, columns, dialect, lock.check)
            done = replace(done, map_number=number)
    for each in {str(each.message): each for each in caught}.values():
        warnings.warn(each.message, stacklevel=3)
        if issubclass(each.category, UserWarning | RuntimeWarning):
            done.warnings.append(str(each.message))
    return done


class _Listing:
    """One table's files, split into those that must be read and those that are unchanged."""

    def __init__(self, parts: list[Part], known: Files, as_of: float) -> None:
        stamps = np.array(list(map(fingerprint_of, parts)), np.int64)
        self.unread = known[np.isin(known["stamp"], stamps) & (known["next"] >= as_of)]
        self._others = known[~np.isin(known["stamp"], self.unread["stamp"])]
        is_wanted = ~np.isin(stamps, self.unread["stamp"])
        self.parts = [part for part, wanted in zip(parts, is_wanted, strict=True) if wanted]
        self.stamps: list[int] = stamps[is_wanted].tolist()

    def n_unexpected(self, read: Files) -> int:
        """How many more old rows these files hold than were learned from the files they replace."""
        old = read[read["taken"] > 0]
        first, last = old["first"].min(initial=math.inf), old["last"].max(initial=-math.inf)
        replaced = self._others[(self._others["last"] >= first) & (self._others["first"] <= last)]
        return int(old["taken"].sum() - replaced["taken"].sum())


class _UpdateRun:
    """One update of a live calibrator and of its saved history."""

    def __init__(self, live: LiveCalibrator, history: UpdateHistory, log: Log) -> None:
        self._live, self._history, self.log = live, history, log
        self._database, self._window = log.database, live.window.total_seconds()
        self._before, self.has_changed = history.as_of, False

    def process(self, as_of: float, advance: Progress) -> Update:
        """Read and join the unprocessed rows from before `as_of`, and learn from them."""
        log, history, database = self.log, self._history, self._database
        listings = {
            name: _Listing(getattr(log, name).parts, history.files[name], max(as_of, self._before))
            for name in TIME_OF
        }
        log.reader.times.has_dates = history.has_dates
        log.reader.names.has_warned = True  # The replay has already warned of lookalike names.
        log.read(advance, [listing.parts for listing in listings.values()])
        history.as_of = as_of = self._resolve_as_of(as_of)
        n_late = n_lost = 0
        for name, listing in listings.items():
            unexpected = listing.n_unexpected(
                files_read(database, name, listing.stamps, self._before)
            )
            read = files_read(database, name, listing.stamps, as_of)
            history.files[name] = np.concatenate([listing.unread, read])
            if name == "outcomes":
                self._drop_untimed_outcomes()
            n_late += (late := history.merge_rows(database, name, self._before))
            n_lost += max(0, unexpected - late)
        found = join(log, self._window, as_of)
        found.emit_warnings()
        self._warn_of_missing_rows(as_of)
        missed = self._play(as_of, advance) if as_of > self._before or n_late else 0
        diagnostics.warn_of_lost(n_lost + missed)
        parts = [part for listing in listings.values() for part in listing.parts if part.entry]
        n_files = len({part.name for part in parts if not part.is_blank})
        self.has_changed = bool(as_of > self._before or n_late or parts)
        counts = n_files, n_late - missed, n_lost + missed
        skipped = log.reader.n_skipped
        return Update(self._live, as_of, found, *counts, history.has_dates, n_skipped=skipped)

    def _resolve_as_of(self, as_of: float) -> float:
        """The time to update to: by default just after the last past row, and never backwards."""
        latest = self.log.latest_time()
        timestamps.check_as_of(as_of, max(latest, self._before), self._history.has_dates)
        now = max(time.time(), self._before + self._window)
        past = (
            self._database.value(f"SELECT max({column}) FROM {name} WHERE {column} < ?", now)
            for name, column in TIME_OF.items()
        )
        end = max([self._before, *(math.nextafter(t, math.inf) for t in past if t is not None)])
        if as_of == math.inf:
            as_of = end
        elif not any(as_of <= t < now for f in self._history.files.values() for t in f["next"]):
            as_of = timestamps.limit_as_of(as_of, end, self._history.has_dates)
        as_of = max(as_of, self._before)
        timestamps.check_time_unit(as_of, latest, self._history.has_dates)
        return as_of

    def _drop_untimed_outcomes(self) -> None:
        """Leave them out with a warning. If unreported means negative, negatives need no time."""
        matters = "outcomes > 0" if self._live.unreported == "negative" else "true"
        untimed = f"SELECT count() FROM outcomes WHERE outcome_times IS NULL AND {matters}"
        diagnostics.warn_of_untimed(self._database.value(untimed))
        self._database.hide("outcomes", "outcome_times IS NULL")

    def _warn_of_missing_rows(self, as_of: float) -> None:
        for table, column in TIME_OF.items():
            ((n_old, first, n_new),) = self._database.run(
                f"SELECT count() FILTER ({OLD}), min({column}), count() FILTER ({column} >= ?) "
                f"FROM {table}",
                self._before,
            )
            if n_old and not n_new:
                span = first, self._before, as_of
                diagnostics.warn_of_missing_rows(table, n_old, *span, self._history.has_dates)

    def _play(self, as_of: float, advance: Progress) -> int:
        """Learn the rows, and count on-time outcomes that landed after their window was closed."""
        log, live, kind = self.log, self._live, self._history.id_kind
        before, now = double(self._before), double(as_of)
        window = f"coalesce({'windows, ' * bool(log.columns.row_window)}{self._window!r})"
        is_on_time = f"outcome_times <= times + {window}"
        is_closed = f"times + {window} < {before}"
        # A forecast that lands after its window is shifted in time to fit, with its outcome.
        shift = f"greatest(0, {before} + {_MARGIN} - {window} - times)"
        new = f"""(
            SELECT * EXCLUDE (outcome_rows) REPLACE (
                times + {shift} AS times,
                if({shift} > 0 AND NOT {is_on_time}, NULL, outcomes) AS outcomes,
                if(outcomes IS NULL, NULL, least(outcome_times + {shift}, {now})) AS outcome_times)
            FROM joined WHERE NOT {OLD})"""
        answered = f"FROM joined WHERE {OLD} AND outcome_rows >= 0"
        earlier = f"""(
            SELECT rows, ids, 0::DOUBLE AS scores, outcomes, times, outcome_times,
                {window}::DOUBLE AS windows
            {answered} AND NOT ({is_closed} AND {is_on_time}))"""
        profile = log.profile(new, as_of)
        profile.has_outcome_times = True
        plan = Plan(self._history.batch_size, 0, self._window, live.unreported)
        player = LivePlayer(live, plan, profile)
        for events in log.events(earlier, kind):
            player.expect(events)
        queue = EventQueue(log.events(new, kind))
        while step := plan.next_step(queue, _ROWS_PER_STEP, profile):
            player.play(step)
            advance(len(step))
        player.finish()
        return int(
            self._database.value(f"SELECT count() {answered} AND {is_closed} AND {is_on_time}")
        )
