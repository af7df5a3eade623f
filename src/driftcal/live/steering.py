"""The methods that reconfigure or correct a running stream, and their audit trail."""

import dataclasses
import threading
import warnings
from collections.abc import Mapping
from time import time as wall_clock
from typing import Any

from driftcal.core.context import MODEL
from driftcal.core.names import name_of
from driftcal.live import arguments
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.exclusions import MAX_EXCLUSIONS, Exclusion
from driftcal.live.monitor.selection import select
from driftcal.live.reshaping import ERASED, blanked, erase_value, plan_columns, reconfigured
from driftcal.live.settings import Settings, Unreported
from driftcal.live.status import Change
from driftcal.live.stream import Stream
from driftcal.live.times import MICROSECOND, SECOND, Duration, as_duration, as_instant, in_seconds

MAX_CHANGES, MAX_REASON = 10_000, 1000

_KEEP: Any = type("Unchanged", (), {"__repr__": lambda _: "unchanged"})()


class Steering:
    """The methods of `LiveCalibrator` that change its settings or withdraw data.

    Each takes a `reason` and a `time` for the audit trail. That time is the stream's clock by
    default, and never moves the clock.
    """

    _stream: Stream
    _lock: threading.Lock
    _changes: list[Change]

    @property
    def settled(self) -> float | None:
        """Forecasts issued before this time, in seconds since 1970, can no longer be excluded."""
        settled = self._stream.monitor.settled
        return None if settled == UNSET else in_seconds(settled)

    def exclude(
        self,
        since: Any = None,
        until: Any = None,
        where: Any = None,
        reason: str | None = None,
        *,
        time: Any = None,
    ) -> Exclusion:
        """Leave some forecasts out of the model and the findings, and return the exclusion.

        Args:
            since: The earliest time of issue to exclude: back to `settled`, or in the future.
            until: The end of the span, exclusive. By default it lasts until it is withdrawn.
            where: Values of "model" or of context columns, as in `Finding.where`.
            reason: Text for the audit trail.
            time: The time for the audit trail; by default, the stream's clock.
        """
        first, stop = arguments.span(since, until)
        if since is until is None and not where:
            raise ValueError("that would exclude every forecast: give since, until or where")
        with self._lock:
            stream, entry = self._stream, self._entry(reason, time)
            if first < stream.monitor.settled:
                raise ValueError(
                    f"since is {since!r}, but forecasts from before {self.settled} are learned for "
                    "good: an exclusion reaches back two to three windows. Give that time or a "
                    "later one, and go back to an earlier map or state for the rest"
                )
            exclusions, named = stream.archive.exclusions, self._named(where, first)
            ends = (
                None if first == UNSET else first / SECOND,
                None if stop == NEVER else stop / SECOND,
            )
            for each in exclusions.in_force:  # So that a retry is harmless.
                if (each.since, each.until, each.where) == (*ends, named):
                    return each
            if len(exclusions.in_force) >= MAX_EXCLUSIONS:
                raise ValueError(f"there are {MAX_EXCLUSIONS:,} exclusions: withdraw an old one")
            exclusions.n_made += 1
            exclusions.in_force.append(new := Exclusion(exclusions.n_made, *ends, named, reason))
            stream.relearn()
            self._note(entry, "exclude", id=new.id, since=new.since, until=new.until, where=named)
            return new

    def exclusions(self) -> list[Exclusion]:
        """The exclusions in force, oldest first."""
        with self._lock:
            return list(self._stream.archive.exclusions.in_force)

    def withdraw(
        self, exclusion: Exclusion | int, reason: str | None = None, *, time: Any = None
    ) -> None:
        """End an exclusion, given it or its id, and learn from its forecasts after all.

        `reason` and `time` are as in `exclude`.

        Warns:
            RuntimeWarning: Some of them were issued before `settled`, and stay excluded.
        """
        number = exclusion.id if isinstance(exclusion, Exclusion) else exclusion
        with self._lock:
            in_force, entry = self._stream.archive.exclusions.in_force, self._entry(reason, time)
            if (old := next((each for each in in_force if each.id == number), None)) is None:
                known = ", ".join(str(each.id) for each in in_force[-20:]) or "none"
                raise ValueError(f"there is no exclusion {number!r}: those in force are {known}")
            in_force.remove(old)
            self._stream.relearn()
            self._note(entry, "withdraw", id=old.id)
        if self.settled is not None and old.span[0] < self.settled:
            message = f"its forecasts from before {self.settled} stay unlearned"
            warnings.warn(f"exclusion {old.id} is withdrawn, but {message}", RuntimeWarning, 2)

    def configure(
        self,
        *,
        window: Any = None,
        unreported: Any = None,
        rename: Mapping[str, str] | None = None,
        drop: Any = None,
        watch: Any = None,
        odds_within: Any = _KEEP,
        expect_late: bool | None = None,
        goals: Any = None,
        reason: str | None = None,
        time: Any = None,
    ) -> None:
        """Change the settings of a running stream, which keeps its calibration and open forecasts.

        Settings are as in the constructor, and `reason` and `time` as in `exclude`.

        Args:
            window: It applies to open forecasts too, unless they have a shorter one of their own.
            rename: New names for context columns, by their old names. If forecasts have already
                been issued with the new name in place of the old, the two columns are merged.
            drop: Columns to forget, and to ignore from now on. Watching one brings it back.
            watch: Replaces the list of watched columns. Use their new names.
            odds_within: None removes the limits.
            goals: Replaces all the goals.
        """
        with self._lock:
            stream, entry = self._stream, self._entry(reason, time)
            columns, old = plan_columns(stream, rename, drop, watch), stream.settings
            given = {"unreported": unreported, "expect_late": expect_late, "goals": goals}
            settings = _updated(
                stream, window, odds_within, watch=columns.watch, drop=columns.drop, **given
            )
            changed = {k: v for k, v in vars(settings).items() if v != getattr(old, k)}
            if "window" in changed:
                changed["window"] = settings.window / SECOND
            if columns.requested:
                changed["rename"] = columns.requested
            if changed:
                self._stream = reconfigured(stream, settings, columns)
                self._note(entry, "configure", **changed)

    def erase(
        self, values: Mapping[str, Any], reason: str | None = None, *, time: Any = None
    ) -> None:
        """Remove categorical values, such as `{"email": "..."}`, from all that the stream holds.

        Their forecasts stay, with that value missing. The audit trail names only the column.
        `reason` and `time` are as in `exclude`.
        """
        with self._lock:
            entry, names = self._entry(reason, time), self._to_erase(values)
            for column, name in names.items():
                erase_value(self._stream, column, name)
            self._stream.relearn()
            self._note(entry, "erase", columns=list(names))
            for name in names.values():
                self._changes[:] = [_without(each, name) for each in self._changes]

    def restart(self, window: Duration | None = None, unreported: Unreported | None = None) -> None:
        """Keep the calibration, but drop the open forecasts, the clock, the counts and findings.

        `window` and `unreported` replace those settings, if they are given.
        """
        with self._lock:
            stream = self._stream
            settings = _updated(stream, window, unreported=unreported)
            stream.catch_up()
            entry, self._stream = self._entry(None, None), stream.restarted(settings)
            if stream.ledger.clock.time is not None:
                seconds = settings.window / SECOND
                self._note(entry, "restart", window=seconds, unreported=settings.unreported)

    def changes(self) -> list[Change]:
        """The audit trail, oldest first."""
        with self._lock:
            return list(self._changes)

    def _to_erase(self, values: Any) -> dict[str, str]:
        if not isinstance(values, Mapping) or not values:
            raise TypeError('erase takes a dict of columns and values, such as {"email": "..."}')
        categories = self._stream.vocabulary.categories
        for column in values:
            if column not in categories:
                raise ValueError(f"{column!r} is not a category: those are {list(categories)}")
        return {
            column: name_of(value, f"the value of {column!r}") for column, value in values.items()
        }

    def _named(self, where: Any, first: int) -> dict[str, str]:
        """Validate `where`. An unseen value is an error, unless the span has yet to begin."""
        stream, named = self._stream, {}
        if isinstance(where, Mapping) and first >= stream.ledger.clock.now:
            is_named = {MODEL, *stream.vocabulary.categories}.__contains__
            named = {c: name_of(v, f"where[{c!r}]") for c, v in where.items() if is_named(c)}
            where = {column: value for column, value in where.items() if column not in named}
        chosen = select(where, stream.monitor.subgroups, stream.monitor.history)
        if chosen.k is not None:
            raise ValueError("a class cannot be excluded, since every forecast is of all classes")
        return named | chosen.where

    def _entry(self, reason: str | None, time: Any) -> Change:
        """Start an audit entry, so that `reason` and `time` are validated before any change."""
        if not (reason is None or (isinstance(reason, str) and len(reason) <= MAX_REASON)):
            raise ValueError(f"reason must be text of at most {MAX_REASON:,} characters")
        now = self._stream.ledger.clock.time if time is None else as_instant(time)
        return Change(wall_clock() if now is None else now / SECOND, "", {}, reason)

    def _note(self, entry: Change, action: str, **details: Any) -> None:
        self._changes.append(dataclasses.replace(entry, action=action, details=details))
        del self._changes[:-MAX_CHANGES]


def _updated(stream: Stream, window: Any, odds_within: Any = _KEEP, **given: Any) -> Settings:
    """The stream's settings with some replaced, validated. None leaves a setting as it is."""
    given["window"] = None if window is None else as_duration(window) // MICROSECOND
    given = {name: value for name, value in given.items() if value is not None}
    if odds_within is not _KEEP:
        given["odds_within"] = odds_within
    settings = dataclasses.replace(stream.settings, **given)
    settings.require_suits(stream.start.inputs)
    return settings


def _without(change: Change, name: str) -> Change:
    details = change.details
    if name in details.get("where", {}).values():  # Its column may have been renamed since.
        where = {c: ERASED if value == name else value for c, value in details["where"].items()}
        details = details | {"where": where}
    return dataclasses.replace(change, details=details, reason=blanked(change.reason, name))
