"""The calls that steer a running stream, and the record of them."""

import dataclasses
import threading
import warnings
from collections.abc import Mapping
from time import time as wall_clock
from typing import Any

from driftcal.core.context import MAX_NAME_LENGTH, MODEL, SEGMENT
from driftcal.core.names import name_of
from driftcal.core.types import Inputs
from driftcal.live import arguments
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.exclusions import MAX_EXCLUSIONS, Exclusion
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.monitor.selection import select
from driftcal.live.reshaping import ERASED, blanked, erase_value, reconfigured
from driftcal.live.settings import as_columns
from driftcal.live.status import Change
from driftcal.live.stream import Stream
from driftcal.live.times import MICROSECOND, SECOND, as_duration, as_instant, in_seconds

MAX_CHANGES, MAX_REASON = 10_000, 1000

_KEEP: Any = type("Unchanged", (), {"__repr__": lambda _: "unchanged"})()


class Steering:
    """The part of `LiveCalibrator` that undoes and changes things.

    Each call takes a `reason` and a `time` for the audit trail. That time is the stream's clock
    by default, and never moves it.
    """

    _stream: Stream
    _lock: threading.Lock
    _changes: list[Change]

    @property
    def inputs(self) -> Inputs:
        """What scores it takes: "binary", "logits" or "probabilities"."""
        return self._stream.start.inputs

    @property
    def settled(self) -> float | None:
        """Forecasts issued before this time are learned for good, and cannot be excluded."""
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
        """Learn nothing from the forecasts issued in a span, and find nothing in them.

        The span may lie in the past, back to `settled`, or in the future. With no `until`, it lasts
        until it is withdrawn.

        Args:
            where: A value for some of "model" and the columns of context, as in a finding.
        """
        first, stop = arguments.span(since, until)
        if since is until is None and not where:
            raise ValueError("that would exclude every forecast: give since, until or where")
        with self._lock:
            stream, made = self._stream, self._entry(reason, time)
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
            self._note(made, "exclude", id=new.id, since=new.since, until=new.until, where=named)
            return new

    def exclusions(self) -> list[Exclusion]:
        """Those in force, oldest first."""
        with self._lock:
            return list(self._stream.archive.exclusions.in_force)

    def withdraw(
        self, exclusion: Exclusion | int, reason: str | None = None, *, time: Any = None
    ) -> None:
        """End an exclusion, given it or its id. Its forecasts are then learned after all.

        Warns:
            RuntimeWarning: Some of them were issued before `settled`, and stay unlearned.
        """
        number = exclusion.id if isinstance(exclusion, Exclusion) else exclusion
        with self._lock:
            in_force, made = self._stream.archive.exclusions.in_force, self._entry(reason, time)
            if (old := next((each for each in in_force if each.id == number), None)) is None:
                known = ", ".join(str(each.id) for each in in_force[-20:]) or "none"
                raise ValueError(f"there is no exclusion {number!r}: those in force are {known}")
            in_force.remove(old)
            self._stream.relearn()
            self._note(made, "withdraw", id=old.id)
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
        """Change a running stream. It keeps all that still applies, and its open forecasts.

        Args:
            window: Open forecasts take it, unless they have a shorter one of their own.
            rename: New names for columns of context, by their old ones. If forecasts have already
                come with the new name in place of the old, the two columns are joined.
            drop: Columns to forget, and to ignore from now on. Watching one brings it back.
            watch: Replaces the list of watched columns, by their new names. Likewise `goals`.
            odds_within: None removes the limits.
        """
        with self._lock:
            stream, made = self._stream, self._entry(reason, time)
            old, names = stream.settings, _checked_renames(rename, stream)
            # A column that is joined to another is left with that one's old name, and is dropped.
            joined = {new: name for name, new in names.items() if _is_successor(stream, name, new)}
            joined = {new: name for new, name in joined.items() if new not in names}
            asked, names = names, names | joined
            _require_distinct([names.get(name, name) for name in stream.vocabulary.kinds])
            kinds = {names.get(name, name) for name in stream.vocabulary.kinds}
            dropped = as_columns(drop or (), "drop")
            if unknown := set(dropped) - kinds:
                raise ValueError(f"drop names {min(unknown)!r}: the columns are {sorted(kinds)}")
            watched = (
                [asked.get(n, n) for n in old.watch]
                if watch is None
                else as_columns(watch, "watch")
            )
            if watch is not None and (both := set(watched) & set(dropped)):
                raise ValueError(f"{min(both)!r} cannot be both watched and dropped")
            dropped += joined.values()
            watched = [name for name in watched if name not in dropped]
            dropped = [name for name in old.drop if name not in joined] + dropped
            given = {"unreported": unreported, "expect_late": expect_late, "goals": goals}
            given["window"] = None if window is None else as_duration(window) // MICROSECOND
            settings = dataclasses.replace(
                old,
                **{name: value for name, value in given.items() if value is not None},
                watch=watched,
                drop=[name for name in dict.fromkeys(dropped) if name not in watched],
                odds_within=old.odds_within if odds_within is _KEEP else odds_within,
            )
            settings.require_suits(self.inputs)
            changed = {k: v for k, v in vars(settings).items() if v != getattr(old, k)}
            if "window" in changed:
                changed["window"] = settings.window / SECOND
            if changed or names:
                self._stream = reconfigured(stream, settings, names, joined)
                self._note(made, "configure", **changed, **({"rename": asked} if names else {}))

    def erase(
        self, values: Mapping[str, Any], reason: str | None = None, *, time: Any = None
    ) -> None:
        """Remove a value of each of some categories from all that the stream holds.

        Its forecasts stay, as if they had had no value there. The audit trail names the column.
        """
        with self._lock:
            made, names = self._entry(reason, time), self._to_erase(values)
            for column, name in names.items():
                erase_value(self._stream, column, name)
            self._stream.relearn()
            self._note(made, "erase", columns=list(names))
            for name in names.values():
                self._changes[:] = [_without(each, name) for each in self._changes]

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
        """A value that has not been seen is a slip, unless the span has yet to begin."""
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
        """What any change's entry has, checked before anything is changed."""
        if not (reason is None or (isinstance(reason, str) and len(reason) <= MAX_REASON)):
            raise ValueError(f"reason must be text of at most {MAX_REASON:,} characters")
        now = self._stream.ledger.clock.time if time is None else as_instant(time)
        return Change(wall_clock() if now is None else now / SECOND, "", {}, reason)

    def _note(self, entry: Change, action: str, **details: Any) -> None:
        self._changes.append(dataclasses.replace(entry, action=action, details=details))
        del self._changes[:-MAX_CHANGES]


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
    """Whether two columns are of one kind, and no forecast that is held has both."""
    kinds = stream.vocabulary.kinds
    if kinds.get(new) != kinds[old]:
        return False
    both = stream.ledger.context[stream.ledger.table.start : stream.ledger.table.end]
    both = both[:, [list(kinds).index(name) for name in (old, new)]]
    return not (both != NOT_GIVEN).all(axis=1).any()


def _require_distinct(columns: list[str]) -> None:
    if twice := {name for name in columns if columns.count(name) > 1}:
        raise ValueError(f"there is already a column {min(twice)!r}, which holds something else")


def _without(change: Change, name: str) -> Change:
    details = change.details
    if name in details.get("where", {}).values():  # Its column may have been renamed since.
        where = {c: ERASED if value == name else value for c, value in details["where"].items()}
        details = details | {"where": where}
    return dataclasses.replace(change, details=details, reason=blanked(change.reason, name))
