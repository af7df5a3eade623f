"""The versions of the model that a stream has seen, and which came after which."""

import functools
from dataclasses import astuple, dataclass

import numpy as np

from driftcal.core.names import UNNAMED
from driftcal.core.state.saveable import State
from driftcal.core.types import Ints
from driftcal.live.settings import MAX_VERSIONS, Settings
from driftcal.live.stored import Stored, require

NO_VERSION = -1

_IDLE_FOR = 2  # Windows, after which a version has no open forecasts and no recent traffic.


@dataclass(eq=False)
class Version:
    """One version of the model.

    Attributes:
        serial: Its number in the ledger, never used again.
        parent: The serial of the version that was used last before it.
        n_issued: How many forecasts it was asked for.
        n_learned: How many of them have closed with an outcome that counts.
    """

    name: str
    serial: int
    parent: int
    born: int
    last_used: int
    n_issued: int = 0
    n_learned: int = 0

    @functools.cached_property
    def serials(self) -> Ints:
        """Its serial, as kernels take one for all rows."""
        return np.array([self.serial])


class Versions(Stored):
    """The versions by name, least recently used first.

    Attributes:
        retired: The names of the latest versions to be retired.
    """

    _arrays = ("n_made", "n_retired")

    def __init__(self, settings: Settings, n_pretrained: int) -> None:
        self._settings, self._n_pretrained = settings, n_pretrained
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

    def peek(self, name: str, now: int = 0) -> Version:
        """A version, or what a new one would be. This is no use of it."""
        if name in self.by_name:
            return self.by_name[name]
        parent = self.latest.serial if self.latest else NO_VERSION
        return Version(name, self.n_made, parent, now, now, 0, self._n_pretrained)

    def use(self, counts: dict[str, int], now: int) -> list[Version]:
        """The versions of so many forecasts each. New ones follow the one used last before them."""
        versions = [self.peek(name, now) for name in counts]
        for version in versions:
            if version.name not in self.by_name:
                version.serial, self.n_made = self.n_made, self.n_made + 1
                self.by_name[version.name] = self.by_serial[version.serial] = version
                self.retired.pop(version.name, None)
            self.use_again(version, now, counts[version.name])
        return versions

    def use_again(self, version: Version, now: int, n_forecasts: int) -> None:
        """Make a version the one used last."""
        self.by_name[version.name], version.last_used = self.by_name.pop(version.name), now
        version.n_issued += n_forecasts

    def retire_idle(self, now: int) -> bool:
        """Keep within `max_models` by dropping idle versions, and within the limit by any means.

        Returns whether one was dropped while still in use.
        """
        cut_short = False
        while len(self.by_name) > self._settings.max_models:
            oldest = next(iter(self.by_name.values()))
            if oldest.last_used >= now - _IDLE_FOR * self._settings.window:
                if len(self.by_name) <= MAX_VERSIONS:
                    break
                cut_short = True
            del self.by_name[oldest.name], self.by_serial[oldest.serial]
            self.retired[oldest.name], self.n_retired = None, self.n_retired + 1
            if len(self.retired) > MAX_VERSIONS:
                del self.retired[next(iter(self.retired))]
        return cut_short

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["retired"] = list(self.retired)
        state.settings["versions"] = [list(astuple(each)) for each in self.by_name.values()]
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.retired = dict.fromkeys(state.settings["retired"])
        for name, *numbers in state.settings["versions"]:
            version = Version(str(name), *map(int, numbers))
            require(NO_VERSION <= version.parent < version.serial, "a version's parent is invalid")
            self.by_name[version.name] = self.by_serial[version.serial] = version
