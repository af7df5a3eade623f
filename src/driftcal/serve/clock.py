"""A stream's clock, which detects outages: periods in which outcomes could not be received."""

from typing import NamedTuple

MAX_PAUSE_SECONDS = 2.0
"""A longer gap between two readings of the clock is an outage."""

MAX_CATCH_UP_SECONDS = 600.0


class Outage(NamedTuple):
    """A period without service, and the seconds that clients then get to send their backlog."""

    began: float = 0.0
    ended: float = 0.0
    catch_up: float = 0.0

    def affected_until(self, window: float) -> float:
        """Windows that close before this time may be missing outcomes because of the outage."""
        return self.ended + min(self.catch_up, window)


class Clock:
    """The wall clock, made monotonic.

    A restart, a takeover, a suspended process, a full disk and a jump of the wall clock are all
    detected in the same way, as a gap between two readings.
    """

    def __init__(self, last: float | None, outage: Outage) -> None:
        self.now, self.outage = last or 0.0, outage
        self._is_started = self._is_interrupted = last is not None

    def interrupt(self) -> None:
        """Count the time until the next reading as an outage, however short."""
        self._is_interrupted = self._is_started

    def read(self, wall: float) -> float:
        """Advance to the wall clock's time, recording any outage. Returns `now`."""
        last = self.now if self._is_started else wall
        self.now = now = max(wall, last)
        if self._is_interrupted or now - last > MAX_PAUSE_SECONDS:
            catch_up_left = self.outage.ended + self.outage.catch_up - last
            began = self.outage.began if catch_up_left > 0 else last
            self.outage = Outage(
                began, now, min(max(now - last, catch_up_left), MAX_CATCH_UP_SECONDS)
            )
        self._is_started, self._is_interrupted = True, False
        return now
