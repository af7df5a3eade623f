"""How long a pause in forecasts or in reports is usual."""

import numpy as np

from driftcal.live.ledger.clock import UNSET
from driftcal.live.stored import Stored

HABIT = 3  # A pause is a habit once it has happened this often,
STOPPED = 3.0  # In habitual pauses.

_TURN = 16  # in two turns of this many windows, or of the longest pause if that is longer.
_KNOWN = 20  # Until there have been this many pauses, only one of a whole window is long.
_SHORTEST = 1 / 32  # In windows.


class Pauses(Stored):
    """When something last came, and its longest recent pauses.

    Attributes:
        pauses: The longest since `turned`, shortest first, and the same for the turn before.
    """

    _arrays = ("last", "turned", "n_pauses", "pauses")

    def __init__(self, window: int) -> None:
        self._window, self.last, self.turned, self.n_pauses = window, UNSET, UNSET, 0
        self.pauses = np.zeros((2, HABIT), np.int64)

    @property
    def habit(self) -> int:
        """The longest pause that keeps coming, such as that between daily files."""
        longest = sorted(self.pauses.reshape(-1).tolist())[-HABIT:]
        return next((int(length) for length in longest if length), 0)

    def note(self, time: int) -> None:
        """More came, up to this time. A pause runs from the end of one batch to the next's."""
        if time > self.last > UNSET:
            self.n_pauses += 1
            if time - self.turned > _TURN * max(self._window, int(self.pauses[0, -1])):
                self.pauses[1], self.pauses[0], self.turned = self.pauses[0], 0, time
            if time - self.last > self.pauses[0, 0]:
                self.pauses[0, 0] = time - self.last
                self.pauses[0].sort()
        self.last = max(self.last, time)

    def is_long(self, pause: int) -> bool:
        """Whether a pause is far beyond the habit."""
        least = self._window * (_SHORTEST if self.n_pauses >= _KNOWN else 1)
        return pause > max(STOPPED * self.habit, least)
