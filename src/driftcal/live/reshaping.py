"""Changing what a stream holds: its settings, its columns' names, and single values of context."""

import re
from dataclasses import replace

import numpy as np

from driftcal.live.ledger.rows import CLOSED, SKIPPED
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.model.fit import Fit
from driftcal.live.monitor.finding import renamed
from driftcal.live.monitor.outcomes import Lateness, PositivesOnly
from driftcal.live.settings import Settings
from driftcal.live.stream import Stream

ERASED = "(erased)"


def reconfigured(
    old: Stream, settings: Settings, names: dict[str, str], joined: dict[str, str]
) -> Stream:
    """A copy of a stream with other settings, and with some columns renamed.

    First, each of the `joined` columns gives its values to another, both by their old names.
    """
    stream, before = Stream(old.start, settings, old.columns), old.settings
    stream.restore(old.to_state())
    ledger, feed = stream.ledger, stream.monitor.feed
    for source, target in joined.items():
        _join(stream, source, target)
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
        _take_window(stream, before)
    if settings.window != before.window or settings.expect_late:
        feed.lateness = Lateness(len(feed.lateness.recent))
    if settings.unreported != before.unreported:
        if feed.positives_only.is_plain:  # Nothing that was learned is true.
            stream.model.start_from(Fit(stream.model.settled.setting))
        feed.positives_only, stream.model.usual = PositivesOnly(), {}
    stream.model.revise_settings()
    if joined or (settings.unreported, settings.hidden) != (before.unreported, before.hidden):
        stream.relearn()
    stream.review_promises(is_changed=True)
    return stream


def erase_value(stream: Stream, column: str, name: str) -> None:
    """Blank a category's value wherever it is held. The model must then be run afresh."""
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
    """A reason without a value, where that stands as a word."""
    return re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", ERASED, reason) if reason and name else reason


def _join(stream: Stream, source: str, target: str) -> None:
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


def _take_window(stream: Stream, before: Settings) -> None:
    """Delays are shares of each row's window, so closed rows take the new one too."""
    settings, ledger, feed = stream.settings, stream.ledger, stream.monitor.feed
    if settings.window > before.window:
        feed.late_until = (ledger.clock.time or 0) + settings.window - before.window
        if feed.lateness.too_late:  # They lack reports that the new window would have let in.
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
