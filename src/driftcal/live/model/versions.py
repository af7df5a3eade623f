"""The versions of the model, and how each inherits from the one before it.

A new version forecasts with its forerunner's curve, which goes on learning from the forerunner's
late outcomes. When its own first outcomes settle, it takes a copy of that curve as its own.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.names import UNNAMED
from driftcal.core.state import State, restore, state_of
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.model.level import N_EXPERTS, Lineage
from driftcal.live.settings import MAX_VERSIONS, Settings
from driftcal.live.stored import Stored, require

_LONGEST_LINEAGE = 32
_IDLE_FOR = 2  # Windows, after which a version has no open forecasts and no recent traffic.
_FACTS = ("name", "serial", "born", "last_used", "n_learned", "odds", "n_anchored")


@dataclass(eq=False)
class Version:
    """One version of the model.

    Attributes:
        serial: Its number in the ledger, never used again.
        odds: What its scores' odds are multiplied by before the curve: `keep_rate`, and whatever
            undoes its release.
        n_anchored: How many of its rows that rests on.
        level: The shift of each class in log-odds that early reports call for.
        shifts: The same by each expert.
        carried: The level that it had in an earlier release of driftcal.
    """

    name: str
    serial: int
    born: int
    last_used: int
    n_learned: int
    odds: float
    n_anchored: int
    parent: "Version | None"
    own_curve: Calibrator | None
    level: Floats
    shifts: Floats
    carried: Floats

    @functools.cached_property
    def serials(self) -> Ints:
        """Its serial, as kernels take one for all rows."""
        return np.array([self.serial])

    def lineage(self) -> Lineage:
        """Itself, and the forerunners whose cohorts were forecast with the curve that it uses."""
        version, serials, until = self, [self.serial], [NEVER]
        while version.parent and not version.own_curve and len(serials) < _LONGEST_LINEAGE:
            serials.append(version.parent.serial)
            until.append(version.born)
            version = version.parent
        return Lineage(np.array(serials), np.array(until))


class Versions(Stored):
    """The versions by name, least recently used first.

    Attributes:
        retired: The names of the latest versions to be retired.
    """

    _arrays = ("n_made", "n_retired")

    def __init__(self, start: Calibrator, settings: Settings, n_classes: int) -> None:
        self._start, self.settings, self._n_classes = start, settings, n_classes
        self.by_name: dict[str, Version] = {}
        self.by_serial: dict[int, Version] = {}
        self.retired: dict[str, None] = {}
        self.n_made = self.n_retired = 0

    @property
    def latest(self) -> Version | None:
        """The version used last."""
        return next(reversed(self.by_name.values()), None)

    def meant_by(self, name: str) -> str:
        """If no version is unnamed, no name means the one used last."""
        if name == UNNAMED and self.by_name and name not in self.by_name:
            return next(reversed(self.by_name))
        return name

    def curve_of(self, version: Version | None) -> Calibrator:
        """The calibrator that a version forecasts with."""
        while version and version.own_curve is None:
            version = version.parent
        return version.own_curve if version and version.own_curve else self._start

    def peek(self, name: str, now: int = 0) -> Version:
        """A version, or what a new one would be. This is no use of it."""
        if name in self.by_name:
            return self.by_name[name]
        parent, classes = self.latest, self._n_classes
        level = parent.level.copy() if parent else np.zeros(classes)
        shifts = parent.shifts.copy() if parent else np.zeros((classes, N_EXPERTS))
        carried = parent.carried.copy() if parent else np.zeros(classes)
        n_seen, odds = self._start.n_seen, parent.odds if parent else self.settings.keep_rate
        return Version(
            name, self.n_made, now, now, n_seen, odds, 0, parent, None, level, shifts, carried
        )

    def use(self, names: list[str], now: int) -> list[Version]:
        """These versions. New ones inherit from the version that was used last before them."""
        versions = [self.peek(name, now) for name in names]
        for version in versions:
            if version.name not in self.by_name:
                version.serial, self.n_made = self.n_made, self.n_made + 1
                self.by_name[version.name] = self.by_serial[version.serial] = version
                self.retired.pop(version.name, None)
            self.use_again(version, now)
        return versions

    def use_again(self, version: Version, now: int) -> None:
        """Make a version the one used last."""
        self.by_name[version.name], version.last_used = self.by_name.pop(version.name), now

    def curve_to_teach(self, version: Version) -> Calibrator:
        """The version's own calibrator, which is made now if it has none."""
        if version.own_curve is None:
            version.own_curve = copy.deepcopy(self.curve_of(version))
        return version.own_curve

    def forget_curves(self) -> None:
        """Put every version back on the starting calibrator."""
        for version in self.by_name.values():
            version.own_curve, version.n_learned = None, self._start.n_seen

    def retire_idle(self, now: int) -> bool:
        """Keep within `max_models` by dropping idle versions, and within the limit by any means.

        Returns whether one was dropped while still in use.
        """
        cut_short = False
        while len(self.by_name) > self.settings.max_models:
            oldest = next(iter(self.by_name.values()))
            if oldest.last_used >= now - _IDLE_FOR * self.settings.window:
                if len(self.by_name) <= MAX_VERSIONS:
                    break
                cut_short = True
            self._retire(oldest)
        return cut_short

    def _retire(self, version: Version) -> None:
        del self.by_name[version.name], self.by_serial[version.serial]
        for heir in self.by_name.values():
            if heir.parent is version:
                if version.own_curve:
                    self.curve_to_teach(heir)
                heir.parent = version.parent
        self.retired[version.name], self.n_retired = None, self.n_retired + 1
        if len(self.retired) > MAX_VERSIONS:
            del self.retired[next(iter(self.retired))]

    def to_state(self) -> State:
        state, versions = super().to_state(), self.by_name.values()
        state.settings["retired"] = list(self.retired)
        state.settings["versions"] = [
            {fact: getattr(version, fact) for fact in _FACTS}
            | {"parent": version.parent and version.parent.serial}
            for version in versions
        ]
        for version in versions:
            estimates = np.column_stack([version.level, version.carried, version.shifts])
            state.arrays[f"level{version.serial}"] = estimates
            if version.own_curve:
                state.parts[f"curve{version.serial}"] = state_of(version.own_curve)
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.retired = dict.fromkeys(state.settings["retired"])
        for facts in state.settings["versions"]:
            serial, shape = facts["serial"], (self._n_classes, 2 + N_EXPERTS)
            level, carried, *shifts = state.array(f"level{serial}", float, shape).T
            saved = state.parts.get(f"curve{serial}")
            curve: Any = restore(saved) if saved else None
            require(not curve or curve.inputs == self._start.inputs, "the calibrators differ")
            version = Version(
                str(facts["name"]),
                int(serial),
                int(facts["born"]),
                int(facts["last_used"]),
                int(facts["n_learned"]),
                checks.check_real(facts["odds"], "odds", above=True),
                int(facts["n_anchored"]),
                None,
                curve,
                level.copy(),
                np.column_stack(shifts),
                carried.copy(),
            )
            self.by_name[version.name] = self.by_serial[serial] = version
        for facts in state.settings["versions"]:
            if facts["parent"] is not None:
                require(facts["parent"] < facts["serial"], "a version's parent is astray")
                self.by_serial[facts["serial"]].parent = self.by_serial[facts["parent"]]
