"""The service's clock, which notices when the service could not have heard an outcome."""

import logging
from collections.abc import Callable
from typing import NamedTuple

LONGEST_PAUSE = 2.0
"""Seconds without a turn of the writer that count as an outage."""

LONGEST_CATCH_UP = 600.0

_log = logging.getLogger(__name__)


class Outage(NamedTuple):
    """A time without service, and the seconds that clients get to send their backlog after it."""

    began: float
    ended: float
    catch_up: float

    def deaf_until(self, window: float) -> float:
        """Windows that end by this time may lack outcomes. None that opened after it does."""
        return self.ended + min(self.catch_up, window)


class Clock:
    """The wall clock, except that it never runs backwards.

    A stop, a suspended process, a full disk and a jump of the wall clock all look the same: a gap
    between two readings.
    """

    def __init__(self, wall: Callable[[], float], last: float | None, outage: Outage) -> None:
        self._wall, self._now, self.outage = wall, last, outage
        self._was_down, self._is_behind = last is not None, False

    def interrupt(self) -> None:
        """Count the time until the next reading as an outage, however short."""
        self._was_down = True

    def read(self) -> float:
        """The time, for a writer that is able to take requests."""
        wall = self._wall()
        last = wall if self._now is None else self._now
        self._now = now = max(wall, last)
        was_behind, self._is_behind = self._is_behind, now - wall > LONGEST_PAUSE
        if self._is_behind and not was_behind:
            _log.warning("the clock went back %.0f s: no window closes meanwhile", now - wall)
        if self._was_down or now - last > LONGEST_PAUSE:
            owed = self.outage.ended + self.outage.catch_up - last
            began = self.outage.began if owed > 0 else last
            self.outage = Outage(began, now, min(max(now - last, owed), LONGEST_CATCH_UP))
            self._was_down = False
            _log.warning("resuming after %.1f s without a sign of life", now - last)
        return now
