"""All that a live calibrator learns, and how forecasts are made from it.

    raw score -> keep_rate -> the version's calibrator -> segment -> provisional -> forecast

An event teaches its calibrator, its segment and the delays once, when the book finds it ready. The
provisional correction covers only what open windows show and the calibrator does not yet forecast,
so no outcome counts twice.
"""

import math
from typing import Any

import numpy as np

from driftcal.core.calibrator import Calibrator
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.book import Entries
from driftcal.live.delays import Delays
from driftcal.live.hindsight import Hindsight
from driftcal.live.ids import Rows
from driftcal.live.names import UNNAMED, name_of, names_of
from driftcal.live.part import Part, require
from driftcal.live.segments import Segments, centred
from driftcal.live.settings import Settings
from driftcal.live.versions import Version

Group = tuple[str, Any]
"""A model version's name, and the rows of a call that are its own, as a slice or a mask."""

ALL = slice(None)
_DELAY_MEMORY = 4.0  # In windows.
_WHOLE_MEMORY = 1.0


class Learner(Part):
    """The model versions, least recently used first, and what they share."""

    _arrays = ("_n_versions",)
    _parts = ("segments", "_delays", "_hindsight")

    def __init__(self, start: Calibrator, settings: Settings, n_classes: int) -> None:
        self._start, self._settings, self._n_classes = start, settings, n_classes
        self.versions: dict[str, Version] = {}
        self._n_versions = 0
        self.segments = Segments(n_classes, settings.max_segments)
        self._delays, self._hindsight = Delays(n_classes), Hindsight()

    def restart(self, settings: Settings) -> None:
        """Forget the open forecasts, and the delays too if the settings are new."""
        if settings != self._settings:
            self._delays, self._hindsight = Delays(self._n_classes), Hindsight()
        self._settings = settings
        for version in self.versions.values():
            version.restart(settings)

    def group(self, labels: list[Any]) -> list[Group]:
        """Sort a call's rows by their model version."""
        if len(labels) == 1:
            return [(self._meant_by(name_of(labels[0], "model")), ALL)]
        names = {label: self._meant_by(name) for label, name in names_of(labels, "model").items()}
        distinct = {name: code for code, name in enumerate(dict.fromkeys(names.values()))}
        if len(distinct) == 1:
            return [(next(iter(distinct)), ALL)]
        if len(distinct) > self._settings.max_models:
            limit = self._settings.max_models
            raise ValueError(
                f"model names {len(distinct)} versions at once: at most {limit} are kept"
            )
        codes = np.array([distinct[names[label]] for label in labels])
        return [(name, codes == code) for name, code in distinct.items()]

    def _meant_by(self, name: str) -> str:
        """If no version is unnamed, no name means the one used last."""
        if name == UNNAMED and self.versions and name not in self.versions:
            return next(reversed(self.versions))
        return name

    def use(self, groups: list[Group]) -> list[Version]:
        """The groups' versions. A new one may retire the least recently used."""
        for name, _ in groups:
            if name not in self.versions:
                self.versions[name] = self._new_version()
                self._n_versions += 1
            self.versions[name] = self.versions.pop(name)
        while len(self.versions) > self._settings.max_models:
            del self.versions[next(iter(self.versions))]
        return [self.versions[name] for name, _ in groups]

    def peek(self, name: str) -> Version:
        """A version, without using it."""
        return self.versions.get(name) or self._new_version()

    def _new_version(self) -> Version:
        return Version(self._n_versions, self._start, self._settings, self._n_classes)

    def hear(self, rows: Rows, positions: Ints, time: int) -> list[Version]:
        """Take in the reports just entered in the book. Returns the versions that need revising."""
        return [
            version
            for version in self.versions.values()
            if version.hear(version.cohorts.report(rows, positions, version.serial, time))
        ]

    def revise(self, now: int, versions: list[Version]) -> None:
        """Bring these versions' provisional corrections up to date."""
        for version in versions:
            version.revise(now, self._delays, self._hindsight)

    def end_cohorts(self, horizon: int, learn: bool) -> None:
        """Empty the cohorts that have closed, first judging the experts on them if `learn`."""
        for version in self.versions.values():
            if learn:
                negative = self._settings.unreported == "negative"
                self._hindsight.judge(version.cohorts, horizon, negative)
            else:
                version.cohorts.drop_before(horizon)

    def learn(
        self, ready: Entries, outcomes: Floats, dropped: int, still_open: Entries, windows: float
    ) -> None:
        """Learn from events, which with the `dropped` ones make up this many windows."""
        rows, kept = ready.rows, math.exp(-windows / _DELAY_MEMORY)
        self._delays.learn(outcomes, rows["delay"].copy(), rows["time"], dropped, kept)
        for version in self.versions.values():
            own: Any = rows["version"] == version.serial
            if not own.any():
                continue
            own = ALL if own.all() else own
            scores, known = ready.scores[own], outcomes[own]
            open_scores = still_open.scores[still_open.rows["version"] == version.serial]
            # A calibrator that has just learned these rows has absorbed part of their segments'
            # errors. But one that knows less than they tell would leave its own errors in them.
            is_seasoned = len(self.segments) and version.calibrator.n_seen >= known.size
            forecasts = version.calibrate(scores) if is_seasoned else None
            version.learn(scores, known, rows["as_of"][own], open_scores)
            if len(self.segments):
                forecasts = version.calibrate(scores) if forecasts is None else forecasts
                kept = math.exp(-windows / _WHOLE_MEMORY)
                forecasts = centred(version.whole, forecasts, known, kept)
                self.segments.learn(rows["segment"][own].astype(np.int64), forecasts, known)

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["models"] = list(self.versions)
        for place, version in enumerate(self.versions.values()):
            state.parts[f"version{place}"] = version.to_state()
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        for place, name in enumerate(state.settings["models"]):
            self.versions[name] = version = self._new_version()
            version.restore(state.parts[f"version{place}"])
            require(version.calibrator.inputs == self._start.inputs, "the calibrators differ")
