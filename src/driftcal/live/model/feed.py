"""Which reports to trust, given what the feed is doing.

Each cohort keeps its last trusted reading: its reports, and the share F that was due by then. While
the feed is irregular only cohorts that are all but complete get a new one, so the level keeps its
last good answer. A cohort that closes while the feed is behind has not been heard out.
"""

import math

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cohorts import REPORTED, Cohorts, time_of, window_of, worth_of
from driftcal.live.ledger.clock import UNSET
from driftcal.live.model.delays import MIN_KNOWN, Delays, of_channel, record, share_by
from driftcal.live.model.watermark import (
    BACKLOG,
    HYPOTHESIS,
    LAGGING,
    N_HYPOTHESES,
    NOISE,
    NOTHING,
    ON_TIME,
    UNSURE,
    Arrivals,
    follow,
    heard,
)
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records

_COMPLETE = 0.95  # Of the reports that will ever come.
_TOO_SOON = 0.005  # A report that comes before this share is due says more of clocks than of rates.
_SURE, _NEGLIGIBLE = 0.95, 1e-4  # Chances.

CHANNEL = np.dtype(
    [
        ("prior", HYPOTHESIS, N_HYPOTHESES),
        ("posterior", HYPOTHESIS, N_HYPOTHESES),
        ("noise", NOISE, 2),  # With the prior, and with the posterior.
        ("then", "i8"),  # The time of the prior.
        ("now", "i8"),  # Of the posterior. More reports may yet come at that same time.
        ("reported", "i8"),  # When reports last came,
        ("known", "f8"),  # and how many outcomes the delays rested on then.
    ]
)


class Feed(Stored):
    """The state of each channel, and each cohort's last trusted reading.

    Attributes:
        trusted: By slot and class, the reports at that reading.
        due: By slot and channel, F at that reading times the rows that there were.
        is_unheard: By slot, whether its windows closed while the feed was behind.
    """

    _arrays = ("channels", "updated")

    def __init__(self, cohorts: Cohorts, delays: Delays, window: int) -> None:
        self._cohorts, self._delays, self._window = cohorts, delays, window
        table, n_channels = cohorts.table, delays.n_channels
        self.trusted: Floats = table.column("trusted", float, cohorts.sums.shape[1])
        self.due: Floats = table.column("due", float, n_channels)
        self.is_unheard: NDArray[np.bool_] = table.column("is_unheard", bool)
        self._before: Floats = table.column("before", float, n_channels)
        self._is_regular: NDArray[np.bool_] = table.column("is_regular", bool, n_channels)
        self.channels: Records = np.zeros(n_channels, CHANNEL)
        for time in ("then", "now", "reported"):
            self.channels[time] = UNSET
        self.updated = UNSET

    @property
    def latest_report(self) -> int:
        """When a report last came."""
        return int(max(self.channels["reported"].tolist()))

    def known_by_class(self, most: float) -> Floats:
        """How many outcomes each class's delays rested on at its last reading, up to `most`."""
        known = [min(n, most) for n in self.channels["known"].tolist()]
        known[0] = known[self._delays.channels.start]
        return np.array(known * (self.trusted.shape[1] // len(known)))

    def behind(self) -> tuple[float, float] | None:
        """If a channel is surely behind: by how long, and since when."""
        late = []
        for channel in self.channels:
            if _is_surely_behind(channel["posterior"]):
                feed = channel["posterior"][0]
                late.append((float(channel["now"] - feed["watermark"]), float(feed["since"])))
        return max(late, default=None)

    def commit(self, now: int) -> None:
        """Before later reports are counted: accept the last step, since no more can join it."""
        cohorts, delays = self._cohorts, self._delays
        notes = self._before, self._is_regular, delays.triangle, delays.run_off
        _commit(self.channels, cohorts.records, cohorts.sums, *notes, delays.channels.start, now)

    def update(self, now: int, expected: Floats, is_final: bool) -> bool:
        """Take in the cohorts as they are now. Returns whether any reading has changed.

        The first silence is passed over unless `is_final`, since reports may be in the next call.
        """
        cohorts, delays = self._cohorts, self._delays
        has_changed = _update(
            self.channels,
            cohorts.records,
            cohorts.active,
            cohorts.sums,
            expected,
            self._before,
            self.trusted,
            self.due,
            self._is_regular,
            self.is_unheard,
            delays.shares,
            delays.known,
            delays.channels.start,
            is_final,
            self.updated,
            now,
            self._window,
        )
        self.updated = now
        return has_changed

    def restore(self, state: State) -> None:
        super().restore(state)
        for hypotheses in (self.channels["prior"], self.channels["posterior"]):
            require_between(hypotheses["mode"], ON_TIME, LAGGING, "the feed")
            require_between(hypotheses["watermark"], UNSET, -UNSET, "the feed")


@with_fixed_types
@loop_kernel
def _commit(
    channels: Records,
    cohorts: Records,
    sums: Floats,
    before: Floats,
    is_regular: NDArray[np.bool_],
    triangle: Floats,
    run_off: Floats,
    first: int,
    now: int,
) -> None:
    for number in range(first, channels.size):
        channel = channels[number]
        if channel["then"] == channel["now"] or channel["now"] == now:
            continue
        for slot in range(cohorts.size):
            before[slot, number] = of_channel(sums[slot, :, REPORTED], number, channels.size)
            if is_regular[slot, number]:
                own, reported = triangle[slot, number], before[slot, number]
                record(own, run_off[number], cohorts[slot], reported, channel["now"])
            is_regular[slot, number] = False
        for i in range(N_HYPOTHESES):
            channel["prior"][i] = channel["posterior"][i]
        channel["then"], channel["noise"][0] = channel["now"], channel["noise"][1]


@with_fixed_types
@kernel
def _update(
    channels: Records,
    cohorts: Records,
    active: Ints,
    sums: Floats,
    expected: Floats,
    before: Floats,
    trusted: Floats,
    due: Floats,
    is_regular: NDArray[np.bool_],
    is_unheard: NDArray[np.bool_],
    shares: Floats,
    known: Floats,
    first: int,
    is_final: bool,
    updated: int,
    now: int,
    window: int,
) -> bool:
    """Follow each channel that has reports, or has been silent for two steps."""
    table, has_changed = np.empty((5, active.size)), False
    arrivals = Arrivals(table[0], table[1], table[2], table[3], table[4])
    for number in range(first, channels.size):
        channel, is_fresh = channels[number], False
        for c, slot in enumerate(active):
            worth = worth_of(cohorts[slot])
            reported = of_channel(sums[slot, :, REPORTED], number, channels.size)
            arrivals.time[c], arrivals.window[c] = time_of(cohorts[slot]), window_of(cohorts[slot])
            arrivals.expected[c] = worth * of_channel(expected[slot], number, channels.size)
            arrivals.before[c], arrivals.after[c] = worth * before[slot, number], worth * reported
            is_fresh |= reported != before[slot, number]
        if not (is_fresh or is_final or channel["reported"] < updated < now):
            continue
        prior, posterior, noise = channel["prior"], channel["posterior"], channel["noise"]
        own, then = shares[number], channel["then"]
        if known[number] < MIN_KNOWN or then == UNSET:
            _start_on_time(posterior, now)
        else:
            follow(posterior, prior, noise, arrivals, own, known[number], then, now, window)
        channel["now"] = now
        if is_fresh:
            channel["reported"], channel["known"], has_changed = now, known[number], True
        notes = trusted, due, is_regular, is_unheard
        _read(channel, number, cohorts, active, sums, *notes, arrivals, own, is_fresh, window)
    return has_changed


@formula
def _read(
    channel: np.void,
    number: int,
    cohorts: Records,
    active: Ints,
    sums: Floats,
    trusted: Floats,
    due: Floats,
    is_regular: NDArray[np.bool_],
    is_unheard: NDArray[np.bool_],
    arrivals: Arrivals,
    shares: Floats,
    is_fresh: bool,
    window: int,
) -> None:
    """Mark the cohorts that a channel has failed, and read those that it has not."""
    prior, posterior = channel["prior"], channel["posterior"]
    then, now, feed = channel["then"], channel["now"], posterior[0]
    is_behind, was_behind = _is_surely_behind(posterior), _is_surely_behind(prior)
    for hypothesis in posterior:
        if is_behind and hypothesis["aftermath"] == UNSURE:
            hypothesis["aftermath"] = BACKLOG
    if feed["mode"] == ON_TIME and (
        feed["aftermath"] <= UNSURE or _is_over(feed, arrivals, shares, now)
    ):
        feed["aftermath"], feed["worst_lag"] = NOTHING, 0.0
    # A lag that outlasts a window is the new delay.
    is_new_delay = feed["mode"] == LAGGING and now - feed["since"] > window
    for c, slot in enumerate(active):
        time, own_window, share = arrivals.time[c], arrivals.window[c], 0.0
        for hypothesis in posterior:
            if hypothesis["chance"] > _NEGLIGIBLE:
                share += hypothesis["chance"] * heard(hypothesis, shares, time, own_window, now)
        if cohorts[slot]["start"] + own_window < now:
            by_then = heard(prior[0], shares, time, own_window, then) if was_behind else 1.0
            if min(share if is_behind else 1.0, by_then) < _COMPLETE * shares[-1]:
                is_unheard[slot] = True
        is_doubted = _is_doubted(feed, shares, time, own_window, now)
        is_regular[slot, number] = is_fresh and (is_new_delay or not (is_behind or is_doubted))
        is_too_soon = channel["known"] >= MIN_KNOWN and share < _TOO_SOON * shares[-1]
        is_read = not (is_doubted or is_too_soon)
        # Reports read before the delays were known had nothing due, and would all be a surprise.
        if is_fresh and (is_read or not due[slot, number]):
            due[slot, number] = is_read * share * cohorts[slot]["rows"]
            for k in range(sums.shape[1]):
                if k == number or due.shape[1] == 1:
                    trusted[slot, k] = is_read * sums[slot, k, REPORTED]


@formula
def _start_on_time(hypotheses: Records, now: int) -> None:
    for feed in hypotheses:
        feed["chance"], feed["mode"], feed["watermark"], feed["leak"] = 0.0, ON_TIME, now, 0.0
        feed["aftermath"], feed["worst_lag"] = NOTHING, 0.0
    hypotheses[0]["chance"] = 1.0


@formula
def _is_surely_behind(hypotheses: Records) -> bool:
    chance = 0.0
    for feed in hypotheses:
        chance += feed["chance"] * (feed["mode"] != ON_TIME)
    return chance > _SURE


@formula
def _is_doubted(feed: np.void, shares: Floats, time: float, window: float, now: int) -> bool:
    """Whether a cohort met a disturbance, and would be incomplete under the worst of its lag."""
    if feed["aftermath"] <= UNSURE or (feed["mode"] == ON_TIME and time > feed["disturbed"]):
        return False
    return bool(
        share_by(shares, (now - feed["worst_lag"] - time) / window) < _COMPLETE * shares[-1]
    )


@formula
def _is_over(feed: np.void, cohorts: Arrivals, shares: Floats, now: int) -> bool:
    """Whether no cohort is doubted, or those that are have had their backlog in full.

    Each counts by the share of its reports that the worst of the lag would hold back.
    """
    reports = expected = backlog = n_doubted = 0.0
    other_reports = other_expected = MIN_KNOWN
    for c in range(cohorts.time.size):
        age, window = now - cohorts.time[c], cohorts.window[c]
        share = share_by(shares, age / window)
        due = cohorts.expected[c] * share
        if _is_doubted(feed, shares, cohorts.time[c], window, now):
            held = 1.0 - share_by(shares, (age - feed["worst_lag"]) / window) / (share + 1e-300)
            reports, expected = reports + held * cohorts.after[c], expected + held * due
            backlog, n_doubted = backlog + held * held * due, n_doubted + 1
        else:
            other_reports, other_expected = other_reports + cohorts.after[c], other_expected + due
    rate = other_reports / other_expected
    allowed = (1.0 - _COMPLETE) * rate * backlog + 2.0 * math.sqrt(rate * backlog)
    return not n_doubted or (feed["aftermath"] == BACKLOG and rate * expected - reports <= allowed)
