"""Carrying a saved replay on, with whatever the tables have gained since."""

import math
import time
import warnings
from collections.abc import Mapping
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
from driftcal.tables import doubts, moments
from driftcal.tables.database import Database, double
from driftcal.tables.files.table import Part
from driftcal.tables.joining import OLD, Join, join
from driftcal.tables.log import Advance, Log
from driftcal.tables.memory import KIND, TIME_OF, Files, Memory, files_read, stamp_of
from driftcal.tables.publishing import publish_map
from driftcal.tables.saved import claimed, load_noted, noted
from driftcal.tables.steering import BY_UPDATE, Steered

_ROWS_PER_STEP = 65_536
_MARGIN = 0.001


@dataclass(frozen=True)
class Update:
    """What one update did.

    Attributes:
        live: The calibrator, as it was saved.
        as_of: The state now holds what was known before this moment, in seconds.
        join: How the new rows were joined.
        n_files: How many files had to be read.
        n_late: Rows that were taken, although timed before the previous update.
        n_lost: Such rows that came too late to be used.
        map_number: That of the published map.
        warnings: What deserves a look. Each is raised as a warning too.
        n_skipped: Rows with no score, in the files that were read.
        changes: Its entry in the audit trail, if it changed the settings.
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
    advance: Advance,
    settings: Mapping[str, Any],
) -> Update:
    """The state is replaced in one step, and then the map is published. A rerun finishes either."""
    moment = moments.moment_of(as_of)
    checks.check_choice(dialect, "dialect", list(DIALECTS))
    if isinstance(publish, Path) and publish.exists() and not publish.is_dir():
        raise ValueError(f"--publish {publish} must be a folder")
    if isinstance(state, Path):
        state.stat()  # A missing state leaves no lock file behind.
    with (
        warnings.catch_warnings(record=True) as caught,
        claimed(state) as claim,
        Database() as database,
    ):
        warnings.simplefilter("always", UserWarning)
        live, _, columns, updates, _ = saved = load_noted(state)
        if columns is None or updates is None:
            raise ValueError(
                f"{state} does not say which rows it has taken: "
                "save it from a replay with --id, --time and --outcome-time"
            )
        if updates.kind != KIND:
            raise ValueError(f"{state} is kept by Spark, and holds no ids: use spark.update")
        memory = Memory.from_state(updates)
        if memory.is_two_tables != (tables[1] is not None):
            raise ValueError(
                f"{state} learned from two tables: name the second with --outcomes"
                if memory.is_two_tables
                else f"{state} learned from one table that holds outcomes too: leave out --outcomes"
            )
        steered, had = Steered(saved, state), columns.context
        steered.follow(**settings, reason=BY_UPDATE)
        columns, changes = steered.columns or columns, live.changes()[-1:] * steered.has_changed
        night = _Night(live, memory, Log(database, columns, *tables))
        if publish:
            night.log.refuse_to_overwrite(publish, "--publish")
        known = live.findings()
        if new := [name for name in columns.context if name not in had]:
            night.require(new)
        done = replace(night.take(moment, advance), changes=changes)
        doubts.warn_of_findings(live, known)
        if night.has_changed or changes:
            memory.keep_rows(database, live.window.total_seconds())
            claim.save(noted(live, night.log.reader.settled(columns), memory.to_state()))
        if publish:
            number = publish_map(live, publish, columns, dialect, claim.check)
            done = replace(done, map_number=number)
    for each in {str(each.message): each for each in caught}.values():
        warnings.warn(each.message, stacklevel=3)
        if issubclass(each.category, UserWarning | RuntimeWarning):
            done.warnings.append(str(each.message))
    return done


class _Listing:
    """One table's files, beside what is remembered of them."""

    def __init__(self, parts: list[Part], known: Files, as_of: float) -> None:
        stamps = np.array(list(map(stamp_of, parts)), np.int64)
        self.unread = known[np.isin(known["stamp"], stamps) & (known["next"] >= as_of)]
        self._others = known[~np.isin(known["stamp"], self.unread["stamp"])]
        is_wanted = ~np.isin(stamps, self.unread["stamp"])
        self.parts = [part for part, wanted in zip(parts, is_wanted, strict=True) if wanted]
        self.stamps: list[int] = stamps[is_wanted].tolist()

    def n_unexpected(self, read: Files) -> int:
        """How many more old rows these files hold than were taken from those that they replace."""
        old = read[read["taken"] > 0]
        first, last = old["first"].min(initial=math.inf), old["last"].max(initial=-math.inf)
        replaced = self._others[(self._others["last"] >= first) & (self._others["first"] <= last)]
        return int(old["taken"].sum() - replaced["taken"].sum())


class _Night:
    """One update of a calibrator and of the memory that is saved with it."""

    def __init__(self, live: LiveCalibrator, memory: Memory, log: Log) -> None:
        self._live, self._memory, self.log = live, memory, log
        self._database, self._window = log.database, live.window.total_seconds()
        self._before, self.has_changed = memory.as_of, False

    def require(self, names: list[str]) -> None:
        """A night with no new file must not save a misspelt column."""
        for name in names:
            if not any(part.has(name) for part in reversed(self.log.forecasts.parts)):
                raise ValueError(f"{self.log.forecasts.name} has no column {name!r} to watch")

    def take(self, as_of: float, advance: Advance) -> Update:
        log, memory, database = self.log, self._memory, self._database
        listings = {
            name: _Listing(getattr(log, name).parts, memory.files[name], max(as_of, self._before))
            for name in TIME_OF
        }
        log.reader.times.has_dates = memory.has_dates
        log.reader.names.has_warned = True  # The replay did, and a nightly warning must be news.
        log.read(advance, [listing.parts for listing in listings.values()])
        memory.as_of = as_of = self._settled(as_of)
        n_late = n_lost = 0
        for name, listing in listings.items():
            unexpected = listing.n_unexpected(
                files_read(database, name, listing.stamps, self._before)
            )
            read = files_read(database, name, listing.stamps, as_of)
            memory.files[name] = np.concatenate([listing.unread, read])
            self._warn_of_untimed(name)
            n_late += (late := memory.recall_rows(database, name, self._before))
            n_lost += max(0, unexpected - late)
        found = join(log, self._window, as_of)
        found.warn_of_doubts()
        self._warn_of_silence(as_of)
        missed = self._play(as_of, advance) if as_of > self._before or n_late else 0
        doubts.warn_of_lost(n_lost + missed)
        parts = [part for listing in listings.values() for part in listing.parts if part.entry]
        n_files = len({part.name for part in parts if not part.is_blank})
        self.has_changed = bool(as_of > self._before or n_late or parts)
        counts = n_files, n_late - missed, n_lost + missed
        skipped = log.reader.n_skipped
        return Update(self._live, as_of, found, *counts, memory.has_dates, n_skipped=skipped)

    def _settled(self, as_of: float) -> float:
        """By default, just after the last row, unless that is in the future. Never backwards."""
        latest = self.log.last_moment()
        moments.check_moment(as_of, max(latest, self._before), self._memory.has_dates)
        now = max(time.time(), self._before + self._window)
        past = (
            self._database.value(f"SELECT max({column}) FROM {name} WHERE {column} < ?", now)
            for name, column in TIME_OF.items()
        )
        end = max([self._before, *(math.nextafter(t, math.inf) for t in past if t is not None)])
        if as_of == math.inf:
            as_of = end
        elif not any(as_of <= t < now for f in self._memory.files.values() for t in f["next"]):
            as_of = moments.within_the_rows(as_of, end, self._memory.has_dates)
        as_of = max(as_of, self._before)
        moments.check_unit(as_of, latest, self._memory.has_dates)
        return as_of

    def _warn_of_untimed(self, table: str) -> None:
        """Where silence is a negative, a negative needs no time."""
        if table == "outcomes":
            matters = "outcomes > 0" if self._live.unreported == "negative" else "true"
            untimed = f"SELECT count() FROM outcomes WHERE outcome_times IS NULL AND {matters}"
            doubts.warn_of_untimed(self._database.value(untimed))
            self._database.hide(table, "outcome_times IS NULL")

    def _warn_of_silence(self, as_of: float) -> None:
        for table, column in TIME_OF.items():
            ((n_old, first, n_new),) = self._database.run(
                f"SELECT count() FILTER ({OLD}), min({column}), count() FILTER ({column} >= ?) "
                f"FROM {table}",
                self._before,
            )
            if n_old and not n_new:
                span = first, self._before, as_of
                doubts.warn_of_silence(table, n_old, *span, self._memory.has_dates)

    def _play(self, as_of: float, advance: Advance) -> int:
        """Returns how many punctual outcomes landed after their windows had been closed."""
        log, live, kind = self.log, self._live, self._memory.id_kind
        before, now = double(self._before), double(as_of)
        window = f"coalesce({'windows, ' * bool(log.columns.row_window)}{self._window!r})"
        is_punctual, is_closed = (
            f"outcome_times <= times + {window}",
            f"times + {window} < {before}",
        )
        # A forecast that lands after its window is moved up, with its outcome, until it fits.
        shift = f"greatest(0, {before} + {_MARGIN} - {window} - times)"
        new = f"""(
            SELECT * EXCLUDE (outcome_rows) REPLACE (
                times + {shift} AS times,
                if({shift} > 0 AND NOT {is_punctual}, NULL, outcomes) AS outcomes,
                if(outcomes IS NULL, NULL, least(outcome_times + {shift}, {now})) AS outcome_times)
            FROM joined WHERE NOT {OLD})"""
        answered = f"FROM joined WHERE {OLD} AND outcome_rows >= 0"
        earlier = f"""(
            SELECT rows, ids, 0::DOUBLE AS scores, outcomes, times, outcome_times,
                {window}::DOUBLE AS windows
            {answered} AND NOT ({is_closed} AND {is_punctual}))"""
        survey = log.survey(new, as_of)
        survey.has_outcome_times = True
        plan = Plan(self._memory.batch_size, 0, self._window, live.unreported)
        player = LivePlayer(live, plan, survey)
        for events in log.events(earlier, kind):
            player.expect(events)
        queue = EventQueue(log.events(new, kind))
        while step := plan.next_step(queue, _ROWS_PER_STEP, survey):
            player.play(step)
            advance(len(step))
        player.finish()
        return int(
            self._database.value(f"SELECT count() {answered} AND {is_closed} AND {is_punctual}")
        )
