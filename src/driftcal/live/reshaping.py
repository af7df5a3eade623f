"""Rewrites a stream's data for new settings, renamed or dropped columns, and erased values."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from driftcal.core.context import MAX_NAME_LENGTH, MODEL, SEGMENT
from driftcal.live.ledger.rows import CLOSED, SKIPPED
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.model.fit import Fit
from driftcal.live.monitor.finding import renamed
from driftcal.live.monitor.outcomes import Lateness, PositivesOnly
from driftcal.live.settings import Settings, as_columns
from driftcal.live.stream import Stream

ERASED = "(erased)"


class ColumnPlan(NamedTuple):
    """What `configure` will do to the context columns.

    Attributes:
        requested: The renames that were asked for.
        merged: For each column that is merged into a renamed one, the old name of that one.
        watch: The new value of that setting. Likewise `drop`.
    """

    requested: dict[str, str]
    merged: dict[str, str]
    watch: list[str]
    drop: list[str]


def plan_columns(stream: Stream, rename: Any, drop: Any, watch: Any) -> ColumnPlan:
    """Validate the arguments of `configure` that name columns.

    A column that is merged into another takes that one's old name, and is then dropped.
    """
    old, requested = stream.settings, _checked_renames(rename, stream)
    merged = {
        new: name
        for name, new in requested.items()
        if new not in requested and _is_successor(stream, name, new)
    }
    columns = [(requested | merged).get(name, name) for name in stream.vocabulary.kinds]
    if twice := {name for name in columns if columns.count(name) > 1}:
        raise ValueError(f"there is already a column {min(twice)!r}, which holds something else")
    dropped = as_columns(drop or (), "drop")
    if unknown := set(dropped) - set(columns):
        raise ValueError(f"drop names {min(unknown)!r}: the columns are {sorted(columns)}")
    if watch is None:
        watched = {requested.get(name, name) for name in old.watch}
    elif both := (watched := set(as_columns(watch, "watch"))) & set(dropped):
        raise ValueError(f"{min(both)!r} cannot be both watched and dropped")
    newly_dropped = {*dropped, *merged.values()}
    watched -= newly_dropped
    all_dropped = (set(old.drop) - merged.keys() - watched) | newly_dropped
    return ColumnPlan(requested, merged, sorted(watched), sorted(all_dropped))


def reconfigured(old: Stream, settings: Settings, columns: ColumnPlan) -> Stream:
    """A copy of a stream with other settings and columns."""
    names = columns.requested | columns.merged
    stream, before = Stream(old.start, settings, old.columns), old.settings
    stream.restore(old.to_state())
    ledger, feed = stream.ledger, stream.monitor.feed
    for source, target in columns.merged.items():
        _merge(stream, source, target)
    stream.vocabulary.rename(names)
    stream.monitor.rename(names)
    exclusions = stream.archive.exclusions.in_force
    exclusions[:] = [replace(e, where=renamed(e.where, names)) for e in exclusions]
    for column, name in enumerate(stream.vocabulary.kinds):
        if name in settings.drop and name not in before.drop:
            ledger.context[:, column] = stream.archive.closed.context[:, column] = NOT_GIVEN
            if category := stream.vocabulary.categories.get(name):
                stream.forget(name, np.arange(len(category.names)))
            stream.monitor.erase(name, None)
    if settings.window != before.window:
        _change_window(stream, before)
    if settings.window != before.window or settings.expect_late:
        feed.lateness = Lateness(len(feed.lateness.recent))
    if is_reinterpreted := settings.unreported != before.unreported:
        if feed.positives_only.is_plain:  # The fit saw only positives, so it is discarded.
            stream.model.start_from(Fit(stream.model.settled.setting))
        feed.positives_only, stream.model.usual = PositivesOnly(), {}
    stream.model.revise_settings()
    if columns.merged or is_reinterpreted or settings.hidden != before.hidden:
        stream.relearn()
    stream.check_constraints(is_reconfigured=True)
    stream.monitor.promises.disown(n for n, g in before.goals.items() if g != settings.goals.get(n))
    return stream


def erase_value(stream: Stream, column: str, name: str) -> None:
    """Remove a categorical value wherever it is stored. The caller must then call `relearn`."""
    code, ledger = stream.vocabulary.categories[column].code_of(name, 0, False), stream.ledger
    if code != NOT_GIVEN:
        values = ledger.context[:, list(stream.vocabulary.kinds).index(column)]
        values[values == code] = NOT_GIVEN
        stream.forget(column, np.array([int(code)]))
    stream.monitor.erase(column, name)
    exclusions = stream.archive.exclusions.in_force
    kept = (each for each in exclusions if each.where.get(column) != name)
    exclusions[:] = [replace(each, reason=blanked(each.reason, name)) for each in kept]


def blanked(reason: str | None, name: str) -> str | None:
    """A reason from the audit trail, with a value blanked out wherever it is a whole word."""
    return re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", ERASED, reason) if reason and name else reason


def _checked_renames(rename: Any, stream: Stream) -> dict[str, str]:
    if not isinstance(rename, Mapping | None):
        raise TypeError(f'rename is {rename!r}: it must be a dict such as {{"country": "geo"}}')
    kinds = stream.vocabulary.kinds
    names = {old: new for old, new in (rename or {}).items() if old != new or old not in kinds}
    for old, new in names.items():
        if old not in kinds or old in stream.settings.drop:
            raise ValueError(f"rename names {old!r}: the columns are {sorted(kinds)}")
        if not isinstance(new, str) or not 0 < len(new) <= MAX_NAME_LENGTH or new == MODEL:
            raise ValueError(f"{new!r:.100} cannot be the name of a column")
        if new == SEGMENT and kinds[old] == "number":
            raise ValueError(f"{old!r} is a number, and a segment must be a category")
    return names


def _is_successor(stream: Stream, old: str, new: str) -> bool:
    """Whether two columns are of one kind, and no forecast in the ledger has both."""
    kinds = stream.vocabulary.kinds
    if kinds.get(new) != kinds[old]:
        return False
    both = stream.ledger.context[stream.ledger.table.start : stream.ledger.table.end]
    both = both[:, [list(kinds).index(name) for name in (old, new)]]
    return not (both != NOT_GIVEN).all(axis=1).any()


def _merge(stream: Stream, source: str, target: str) -> None:
    vocabulary, ledger = stream.vocabulary, stream.ledger
    given, taken = (list(vocabulary.kinds).index(name) for name in (source, target))
    held = ledger.context[ledger.table.start : ledger.table.end]
    for table in (held, stream.archive.closed.context):
        values = table[is_given := table[:, given] != NOT_GIVEN, given]
        if source in vocabulary.categories and values.size:
            labels = np.array(vocabulary.categories[source].names, object)[values.astype(int)]
            category, limit = vocabulary.categories[target], vocabulary.max_values
            values = category.encode(labels.tolist(), limit, False)
        table[is_given, taken] = values


def _change_window(stream: Stream, before: Settings) -> None:
    """Delays are measured as shares of each row's window, so closed rows are rescaled too."""
    settings, ledger, feed = stream.settings, stream.ledger, stream.monitor.feed
    if settings.window > before.window:
        feed.late_until = (ledger.clock.time or 0) + settings.window - before.window
        if feed.lateness.too_late:  # Closed rows lack reports that the new window would accept.
            flags = ledger.rows["flags"]
            flags[flags & CLOSED > 0] |= SKIPPED
            stream.archive.drop_before(stream.archive.until)
    ledger.take_window(before.window, settings.window)
    stream.archive.take_window(before)
    for periods in (
        *(feed.health.gaps[end] for end in ("first", "last")),
        *(fit.sources["last_seen"] for fit in (stream.model.settled, stream.model.fit)),
    ):
        is_time = np.abs(periods) < 2**61 // before.period
        periods[is_time] = periods[is_time] * before.period // settings.period
    ledger.close()
