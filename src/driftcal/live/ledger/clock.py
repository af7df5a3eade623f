"""A stream's clock. A time far in the future is ignored until a second forecast confirms it."""

from time import time_ns

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Ints
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.stored import Stored, require_between
from driftcal.live.times import MAX_SECONDS, SECOND

UNSET = -NEVER

_MOVES_TO_KNOW = 20  # Until the clock has moved this often, its usual gaps are unknown,
_UNKNOWN_GAP = 100  # and a gap of up to this many windows is accepted.
_FAR_FUTURE = 20 * 365 * 86_400 * SECOND  # Beyond the system's time.


class Clock(Stored):
    """The latest accepted time.

    Attributes:
        leap: The time of a forecast that jumped ahead, until the next confirms or refutes it.
        unconfirmed: The times of the rows that came with it. They are the ledger's last rows, and
            have the clock's time until the next call decides.
    """

    _arrays = ("now", "moves", "longest_gap", "leap")

    def __init__(self, window: int) -> None:
        self._window = window
        self.now, self.moves, self.longest_gap, self.leap = UNSET, 0, 0, UNSET
        self.unconfirmed: Ints = np.empty(0, np.int64)

    @property
    def time(self) -> int | None:
        """The clock, if it has been set."""
        return None if self.now == UNSET else self.now

    @property
    def longest_leap(self) -> int:
        """How far ahead a time may be, and still be accepted at once."""
        windows = 1 if self.moves >= _MOVES_TO_KNOW else _UNKNOWN_GAP
        return max(windows * self._window, 2 * self.longest_gap)

    def is_leap(self, time: int) -> bool:
        """Whether a time is further ahead than that."""
        gap = time - self.now
        return gap > self._window and (gap > self.longest_leap or self.is_far_future(time))

    def is_far_future(self, time: int) -> bool:
        """Whether a time would take the clock decades into the real future."""
        return UNSET < self.now < _far_future() < time

    def began_in_far_future(self, time: int) -> bool:
        """Whether the only time so far was decades into the real future, and this one is not."""
        is_refused = time + self._window < self.now
        return not self.moves and is_refused and time < _far_future() < self.now

    def present(self) -> int:
        """The system's time. That may be set back, but not behind a clock that is credible."""
        time = time_ns() // 1000
        return time if time >= self.now or self.began_in_far_future(time) else self.now

    def latest_plausible(self, times: Ints) -> int:
        """The latest of these times that the clock reaches with no large jump; else the clock."""
        steps = np.sort(times if self.now == UNSET else np.append(times, self.now))
        gaps, far = np.diff(steps), _far_future()
        is_far_future = (gaps > self._window) & (steps[:-1] < far) & (steps[1:] > far)
        leaps = ((gaps > self.longest_leap) | is_far_future) & (steps[:-1] >= self.now)
        return int(steps[leaps.argmax() if leaps.any() else -1])

    def move_to(self, time: int) -> None:
        """Accept a later time."""
        if self.now != UNSET:
            self.moves += 1
            if time - self.now > self.longest_gap:
                self.longest_gap = time - self.now
        self.now = time

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays["doubted"] = self.unconfirmed.copy()
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.unconfirmed, limit = state.array("doubted", np.int64, (None,)), MAX_SECONDS * SECOND
        require_between(np.append(self.unconfirmed, self.time or 0), -limit, limit, "the clock")


def _far_future() -> int:
    return time_ns() // 1000 + _FAR_FUTURE
