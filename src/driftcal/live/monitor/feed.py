"""The current state of the outcome feed: its outages, and any change in its delays."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.delays import bins_of
from driftcal.live.exposure.feed import Exposure
from driftcal.live.exposure.timing import DelayShift
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records

GAP = np.dtype(
    [(name, "i8") for name in ("column", "code", "first", "last", "since")]
    + [("observed", "f8"), ("expected", "f8")]
)
"""An `OUTAGE_SPAN`, with the reports that its forecasts have had and should have had."""

MAX_GAPS = 1000


class FeedHealth(Stored):
    """The latest estimate for each period.

    Attributes:
        gaps: The outages, as `GAP` records.
        as_of: The time up to which reports are known to have been delivered.
        stalled: When the feed clearly stopped, or `NEVER`.
        delay_shift: How the delays clearly differ from the usual ones, if they do.
    """

    _arrays = ("as_of", "stalled")

    def __init__(self, subgroups: Subgroups, settings: Settings) -> None:
        self._subgroups, self._settings, self.gaps = subgroups, settings, np.empty(0, GAP)
        self.as_of, self.stalled = UNSET, NEVER
        self.delay_shift: DelayShift | None = None

    def update(self, sample: Sample, exposure: Exposure, periods: range, now: int) -> None:
        """Replace what is known of some periods with a new estimate of their exposure."""
        length = self._settings.period
        is_latest = periods.stop > now // length
        if self.gaps.size or exposure.gaps.size:
            start = max(periods.start, int(sample.rows[0]["period"]))
            new = _within(exposure.gaps, start, NEVER if is_latest else periods.stop - 1)
            older = _within(self.gaps, UNSET, start - 1)
            uncut = self.gaps[self.gaps["first"] < start]
            share = (older["last"] - older["first"] + 1) / (uncut["last"] - uncut["first"] + 1)
            for name in ("observed", "expected"):
                older[name] *= share
            counted = np.array([_counted(gap, sample, exposure, now) for gap in new.tolist()], GAP)
            self.gaps = np.concatenate([older, counted])[-MAX_GAPS:]
        if is_latest:
            has_reports = exposure.as_of >= periods.start * length
            if has_reports and exposure.as_of > self.stalled and exposure.outcomes.max() > SILENT:
                self.stalled = NEVER
            if has_reports:
                self.as_of = exposure.as_of
            if exposure.is_stalled:
                self.stalled = min(self.stalled, exposure.as_of)
            self.delay_shift = exposure.delay_shift

    def is_in_outage(self, times: Ints, context: Floats) -> NDArray[np.bool_]:
        """Which forecasts, issued at these times, may have lost their reports."""
        is_in_outage = np.zeros(times.size, bool)
        if self.gaps.size and times.size:
            periods = times // self._settings.period
            for gap in _within(self.gaps, periods.min(), periods.max()).tolist():
                is_in_outage |= _is_in(gap, periods, context)
        return is_in_outage

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays["gaps"] = self.gaps.copy()
        state.settings["pace"] = self.delay_shift and [*self.delay_shift]
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.gaps = state.array("gaps", GAP, (None,))
        self.delay_shift = state.settings["pace"] and DelayShift(*state.settings["pace"])
        require_between(self.gaps["column"], -2, len(self._subgroups.vocabulary.kinds) - 1, "a gap")


def _within(gaps: Records, first: int, last: int) -> Records:
    gaps = gaps[(gaps["first"] <= last) & (gaps["last"] >= first)]
    gaps["first"], gaps["last"] = gaps["first"].clip(first), gaps["last"].clip(None, last)
    return gaps


def _is_in(gap: tuple[int, ...], periods: Ints, context: Floats) -> NDArray[np.bool_]:
    column, code, first, last = gap[:4]
    is_own = (periods >= first) & (periods <= last)
    return is_own if column < 0 else is_own & (context[:, column] == code)


def _counted(
    gap: tuple[int, ...], sample: Sample, exposure: Exposure, now: int
) -> tuple[float, ...]:
    """An outage, with the reports that it had and those that the usual delays would give."""
    sample = sample.take(np.flatnonzero(_is_in(gap, sample.rows["period"], sample.context)))
    q, feed, channels = sample.served, exposure.feed, exposure.feed.delays.channels
    ages, outcomes = bins_of(sample.rows, now, feed.delays.edges)[0], sample.rows["outcome"]
    due = feed.due[feed.states_of(channels.of_rows(sample.context), ages)][:, channels.slot_of]
    expected = due * (np.column_stack([1 - q, q]) if q.shape[1] == 1 else q)
    if gap[0] == -2:
        counts = outcomes == gap[1], expected[:, gap[1]]
    else:
        counts = channels.slots_of(outcomes) >= 0, expected.sum(axis=1)
    return *gap, *(float(sample.rows["weight"] @ each) for each in counts)
