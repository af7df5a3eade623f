"""The latest judgement of the feed: which forecasts have lost reports, and whether it is behind."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.feed import GAP, Exposure
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.rows import SILENT
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records


class FeedHealth(Stored):
    """Each judgement replaces the earlier ones for its own periods.

    Attributes:
        as_of: The time up to which the feed has been heard.
        stalled: When it surely stopped, or `NEVER`.
        lag: By how long reports of every age are surely late, as first seen at `lagged`.
    """

    _arrays = ("as_of", "stalled", "lag", "lagged")

    def __init__(self, sources: Sources) -> None:
        self._sources, self.gaps = sources, np.empty(0, GAP)
        self.as_of, self.stalled, self.lag, self.lagged = UNSET, NEVER, 0, NEVER

    def update(self, exposure: Exposure, periods: range) -> None:
        """Take a judgement of some periods."""
        now, settings = self._sources.ledger.clock.now, self._sources.settings
        is_latest = periods.stop > now // settings.period
        if self.gaps.size or exposure.gaps.size:
            last = NEVER if is_latest else periods.stop - 1
            older = _within(self.gaps, UNSET, periods.start - 1)
            new = _within(exposure.gaps, periods.start, last)
            self.gaps = np.concatenate([older, new])
        if is_latest:
            has_heard = exposure.as_of >= periods.start * settings.period
            if has_heard and exposure.as_of > self.stalled and exposure.outcomes.max() > SILENT:
                self.stalled = NEVER
            if has_heard:
                self.as_of = exposure.as_of
            if exposure.is_stalled:
                self.stalled = min(self.stalled, exposure.as_of)
            self.lag = int(exposure.lag * settings.window)
            self.lagged = min(self.lagged, now) if self.lag else NEVER

    def behind(self, now: int) -> tuple[int, int] | None:
        """By how long the feed or a part of it is behind, and since when."""
        since = int(self.gaps["since"].min(initial=self.stalled))
        if since < NEVER:
            return now - since, since
        return (self.lag, self.lagged) if self.lag else None

    def is_unheard(self, times: Ints, context: Floats) -> NDArray[np.bool_]:
        """Which forecasts, issued at these times, may have lost their reports."""
        is_unheard = np.zeros(times.size, bool)
        periods = times // self._sources.settings.period if self.gaps.size else times
        for column, code, first, last, _ in self.gaps.tolist():
            is_own = (periods >= first) & (periods <= last)
            is_unheard |= is_own if column < 0 else is_own & (context[:, column] == code)
        return is_unheard

    def forget_before(self, period: int) -> None:
        """Drop what concerns only earlier periods."""
        self.gaps = self.gaps[self.gaps["last"] >= period]

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays["gaps"] = self.gaps.copy()
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.gaps = state.array("gaps", GAP, (None,))
        require_between(self.gaps["column"], -2, len(self._sources.vocabulary.kinds) - 1, "a gap")


def _within(gaps: Records, first: int, last: int) -> Records:
    gaps = gaps[(gaps["first"] <= last) & (gaps["last"] >= first)]
    gaps["first"], gaps["last"] = gaps["first"].clip(first), gaps["last"].clip(None, last)
    return gaps
