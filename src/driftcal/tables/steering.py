"""Changing a saved live calibrator, together with the notes that its updates rely on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from driftcal.core.context import SEGMENT
from driftcal.core.state.remote import Place
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.settings import Settings, as_columns
from driftcal.tables.saved import Saved, claimed, load_noted, noted

BY_UPDATE = "given to an update"

CHECKPOINT = "live"
"""The part of Spark's note that holds a second calibrator, one window behind the first."""


class Steered:
    """A live calibrator and its notes. Whatever is done to it is done to Spark's checkpoint too."""

    def __init__(self, saved: Saved, place: Place) -> None:
        if not isinstance(saved.content, LiveCalibrator):
            raise ValueError(
                f"{place} does not hold a live calibrator: save one from a replay with a window"
            )
        self.live: LiveCalibrator = saved.content
        self.columns, self.updates, self._until = saved.columns, saved.updates, saved.until
        self._trail, self._behind = self.live.changes(), None
        if saved.updates and CHECKPOINT in saved.updates.parts:
            self._behind = restore(saved.updates.parts[CHECKPOINT])

    @property
    def has_changed(self) -> bool:
        """Every change leaves an entry in the audit trail."""
        return self.live.changes()[-1:] != self._trail[-1:]

    def known_as(self, column: str) -> str:
        """What the calibrator calls a column of the log."""
        return self.columns.known_as(column) if self.columns else column

    def follow(self, watch: Any = (), odds_within: Any = None, **settings: Any) -> None:
        """Take a job's settings, of which None keeps the state's. A watched column stays so."""
        if odds_within is not None:
            is_unlimited = np.array_equal(odds_within, (0, np.inf))
            settings["odds_within"] = None if is_unlimited else odds_within
        self.configure(watch=as_columns(watch, "watch"), **settings)

    def configure(
        self,
        watch: Sequence[str] = (),
        unwatch: Sequence[str] = (),
        drop: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        """As `LiveCalibrator.configure`, but `watch` adds: to learn from a column is no default."""
        live, window = self.live, self.live.window
        names = {self.known_as(old): new for old, new in (rename or {}).items()}
        if self.columns:
            names = self._rename_columns(names)
        drop, unwatch = ([self.known_as(name) for name in each] for each in (drop, unwatch))
        watched = [names.get(name, name) for name in settings_of(live).watch]
        if unknown := set(unwatch) - set(watched):
            raise ValueError(f"{min(unknown)!r} is not watched: those are {watched}")
        if self.columns:
            watch = self._choose_columns(watch, drop, settings.get("unreported"))
        watch = [*watch, *(name for name in watched if name not in {*unwatch, *drop})]
        if names or drop:
            self._share_columns()
        for each in filter(None, (live, self._behind)):
            each.configure(watch=watch, drop=drop, rename=names, **settings)
        if self._behind and self.updates and live.window > window:
            self.updates.settings["widened_at"] = self.updates.settings["time"]

    def erase(self, values: Mapping[str, str], reason: str | None) -> None:
        """As `LiveCalibrator.erase`."""
        self._share_columns()
        for each in filter(None, (self.live, self._behind)):
            each.erase(values, reason)

    def to_state(self) -> State:
        """As it is to be saved."""
        if self._behind and self.updates:
            # The checkpoint may be too old to know the values that an exclusion names.
            stream = self._behind._stream
            own, wanted = (s.archive.exclusions for s in (stream, self.live._stream))
            if (own.n_made, own.in_force) != (wanted.n_made, wanted.in_force):
                self._share_columns()
                own.restore(wanted.to_state())
                stream.relearn()
            self._behind._changes = self.live.changes()
            self.updates.parts[CHECKPOINT] = state_of(self._behind)
        return noted(self.live, self.columns, self.updates, self._until)

    def _share_columns(self) -> None:
        """Give the checkpoint any column that came after it."""
        if self._behind:
            kinds, stream = self.live._stream.vocabulary.kinds, self._behind._stream
            empty: Any = {name: np.empty(0) if kinds[name] == "number" else [] for name in kinds}
            stream.vocabulary.add_columns(empty)
            stream._add_columns()

    def _rename_columns(self, names: dict[str, str]) -> dict[str, str]:
        """Returns those that the calibrator must rename. It knows the segment by its part."""
        assert self.columns
        columns, parts = self.columns, dict[str, Any]()
        for part in (SEGMENT, "model"):
            if getattr(columns, part) and part in names:
                parts[part] = names.pop(part)
        for kind in ("context", "number"):
            parts[kind] = [names.get(name, name) for name in getattr(columns, kind)]
        self.columns = replace(columns, **parts)
        return names

    def _choose_columns(self, watch: Sequence[str], drop: list[str], unreported: Any) -> list[str]:
        assert self.columns
        columns, kinds = self.columns, self.live._stream.vocabulary.kinds
        if unreported == "ignore" and not columns.outcome:
            raise ValueError("its outcomes list only positives, so unreported must stay negative")
        back = [n for n in watch if kinds.get(n) == "number" and n not in columns.number]
        columns, watched = replace(columns, number=columns.number + back).watching(watch)
        segment = None if SEGMENT in drop else columns.segment
        self.columns = replace(columns.without(drop), segment=segment)
        return watched


def settings_of(live: LiveCalibrator) -> Settings:
    """All of them, to be read only."""
    return live._stream.settings


@contextmanager
def steering(place: Place) -> Iterator[Steered]:
    """Hold the lock that an update takes, and save any change unless the block raises."""
    if isinstance(place, Path):
        place.stat()  # A missing state leaves no lock file behind.
    with claimed(place) as claim:
        steered = Steered(load_noted(place), place)
        yield steered
        if steered.has_changed:
            claim.save(steered.to_state())
