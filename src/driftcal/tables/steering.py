"""Editing a saved live calibrator, while keeping its metadata consistent."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from driftcal.core.context import SEGMENT
from driftcal.core.state.remote import Place
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.settings import Settings, as_columns
from driftcal.tables.saved_state import SavedState, load_saved, locked, with_metadata

BY_UPDATE = "given to an update"

CHECKPOINT = "live"
"""The key, in Spark's metadata, of a second calibrator, one window behind the first."""


class StateEditor:
    """Edits a live calibrator and its metadata. Each edit applies to Spark's checkpoint too."""

    def __init__(self, saved: SavedState, place: Place) -> None:
        if not isinstance(saved.content, LiveCalibrator):
            raise ValueError(
                f"{place} does not hold a live calibrator: save one from a replay with a window"
            )
        self.live: LiveCalibrator = saved.content
        self.columns, self.updates, self._until = saved.columns, saved.updates, saved.until
        self._trail, self._checkpoint = self.live.changes(), None
        if saved.updates and CHECKPOINT in saved.updates.parts:
            self._checkpoint = restore(saved.updates.parts[CHECKPOINT])

    @property
    def has_changed(self) -> bool:
        """Whether any edit was made, as shown by the audit trail."""
        return self.live.changes()[-1:] != self._trail[-1:]

    def calibrator_name(self, column: str) -> str:
        """The calibrator's name for a column of the log."""
        return self.columns.calibrator_name(column) if self.columns else column

    def apply_settings(self, watch: Any = (), odds_within: Any = None, **settings: Any) -> None:
        """Apply a job's settings. None keeps a setting, and `odds_within=(0, inf)` removes it."""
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
        """As `LiveCalibrator.configure`, but `watch` adds columns and `unwatch` removes them."""
        live, window = self.live, self.live.window
        names = {self.calibrator_name(old): new for old, new in (rename or {}).items()}
        if self.columns:
            names = self._rename_columns(names)
        drop, unwatch = ([self.calibrator_name(name) for name in each] for each in (drop, unwatch))
        watched = [names.get(name, name) for name in settings_of(live).watch]
        if unknown := set(unwatch) - set(watched):
            raise ValueError(f"{min(unknown)!r} is not watched: those are {watched}")
        if self.columns:
            watch = self._choose_columns(watch, drop, settings.get("unreported"))
        watch = [*watch, *(name for name in watched if name not in {*unwatch, *drop})]
        if names or drop:
            self._share_columns()
        for each in filter(None, (live, self._checkpoint)):
            each.configure(watch=watch, drop=drop, rename=names, **settings)
        if self._checkpoint and self.updates and live.window > window:
            self.updates.settings["widened_at"] = self.updates.settings["time"]

    def erase(self, values: Mapping[str, str], reason: str | None) -> None:
        """As `LiveCalibrator.erase`."""
        self._share_columns()
        for each in filter(None, (self.live, self._checkpoint)):
            each.erase(values, reason)

    def to_state(self) -> State:
        """The edited state with its metadata, ready to save."""
        if self._checkpoint and self.updates:
            # The checkpoint may be too old to know the values that an exclusion names.
            stream = self._checkpoint._stream
            own, wanted = (s.archive.exclusions for s in (stream, self.live._stream))
            if (own.n_made, own.in_force) != (wanted.n_made, wanted.in_force):
                self._share_columns()
                own.restore(wanted.to_state())
                stream.relearn()
            self._checkpoint._changes = self.live.changes()
            self.updates.parts[CHECKPOINT] = state_of(self._checkpoint)
        return with_metadata(self.live, self.columns, self.updates, self._until)

    def _share_columns(self) -> None:
        """Add to the checkpoint any context column that the calibrator gained after it."""
        if self._checkpoint:
            kinds, stream = self.live._stream.vocabulary.kinds, self._checkpoint._stream
            empty: Any = {name: np.empty(0) if kinds[name] == "number" else [] for name in kinds}
            stream.vocabulary.add_columns(empty)
            stream._add_columns()

    def _rename_columns(self, names: dict[str, str]) -> dict[str, str]:
        """Rename the log's columns, and return the renamings that the calibrator must make too."""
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
    """A live calibrator's settings, which the caller must not change."""
    return live._stream.settings


@contextmanager
def editing(place: Place) -> Iterator[StateEditor]:
    """Lock and load a state, and save any edit unless the block raises."""
    with locked(place) as lock:
        editor = StateEditor(load_saved(place), place)
        yield editor
        if editor.has_changed:
            lock.save(editor.to_state())
