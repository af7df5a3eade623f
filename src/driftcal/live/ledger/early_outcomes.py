"""Outcomes that arrived before their forecasts."""

from collections import OrderedDict

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.stored import Stored

MAX_HELD = 100_000
HELD_FOR = 0.25  # In windows.

HELD = np.dtype([("low", "i8"), ("high", "i8"), ("outcome", "f8"), ("heard", "i8")])


class EarlyOutcomes(Stored):
    """Holds the newest `MAX_HELD` outcomes with unknown ids, each for `HELD_FOR` windows."""

    def __init__(self, window: int) -> None:
        self._patience = int(HELD_FOR * window)
        self.held: OrderedDict[tuple[int, int], tuple[float, int]] = OrderedDict()

    def hold(self, keys: Ints, outcomes: Floats, now: int, revise: bool) -> None:
        """Keep outcomes. As for any forecast, the first stands unless it is revised."""
        self._expire(now)
        newest = slice(-MAX_HELD, None)
        for (low, high), y in zip(keys[newest].tolist(), outcomes[newest].tolist(), strict=True):
            first, _ = self.held.pop((low, high), (y, now))
            self.held[low, high] = y if revise else first, now
        while len(self.held) > MAX_HELD:
            self.held.popitem(last=False)

    def claim(self, keys: Ints, now: int) -> tuple[Ints, Floats, Ints]:
        """Give up the keys among these that have an outcome waiting, with outcomes and times."""
        self._expire(now)
        found = sorted(self.held.keys() & zip(*keys.T.tolist(), strict=True))
        held = np.array([(*key, *self.held.pop(key)) for key in found], HELD)
        return (
            np.array(found, np.int64).reshape(-1, 2),
            held["outcome"].copy(),
            held["heard"].copy(),
        )

    def _expire(self, now: int) -> None:
        while self.held and next(iter(self.held.values()))[1] < now - self._patience:
            self.held.popitem(last=False)

    def to_state(self) -> State:
        held = np.array([(*key, *value) for key, value in self.held.items()], HELD)
        return State("part", {}, {"held": held})

    def restore(self, state: State) -> None:
        for low, high, outcome, reported in state.array("held", HELD, (None,)).tolist():
            self.held[low, high] = outcome, reported
