"""Tracks the usual gaps between forecasts, or between reports."""

import numpy as np

from driftcal.live.exposure.outages import RECURRENCES
from driftcal.live.ledger.clock import UNSET
from driftcal.live.stored import Stored

STOPPED = 3.0  # A pause is a stop if it is this many times the longest recurring pause.

_TURN = 16  # Pauses are kept for two turns of this many windows, or longest pauses if that is more.
_KNOWN = 20  # Until there have been this many pauses, only one of a whole window is long.
_SHORTEST = 1 / 32  # In windows.


class Pauses(Stored):
    """The time of the last arrival, and the longest recent gaps between arrivals.

    Attributes:
        pauses: The longest since `turned`, shortest first, and the same for the turn before.
    """

    _arrays = ("last", "turned", "n_pauses", "pauses")

    def __init__(self, window: int) -> None:
        self._window, self.last, self.turned, self.n_pauses = window, UNSET, UNSET, 0
        self.pauses = np.zeros((2, RECURRENCES), np.int64)

    @property
    def usual(self) -> int:
        """The longest pause that recurs, such as that between daily files."""
        longest = sorted(self.pauses.reshape(-1).tolist())[-RECURRENCES:]
        return next((int(length) for length in longest if length), 0)

    def note(self, time: int) -> None:
        """Record arrivals up to a time. A pause runs from one batch's end to the next one's."""
        if time > self.last > UNSET:
            self.n_pauses += 1
            if time - self.turned > _TURN * max(self._window, int(self.pauses[0, -1])):
                self.pauses[1], self.pauses[0], self.turned = self.pauses[0], 0, time
            if time - self.last > self.pauses[0, 0]:
                self.pauses[0, 0] = time - self.last
                self.pauses[0].sort()
        self.last = max(self.last, time)

    def is_long(self, pause: int) -> bool:
        """Whether a pause is far longer than any that recurs."""
        least = self._window * (_SHORTEST if self.n_pauses >= _KNOWN else 1)
        return pause > max(STOPPED * self.usual, least)
