"""Writes validated calls to a stream's ledger, and protects its clock from outlying timestamps.

The functions return their warnings, which `emit` raises once the call has taken effect.
"""

import warnings

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET, Clock
from driftcal.live.ledger.ledger import ANY_VERSION, Forecasts, Verdicts
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.monitor.outcomes import LATE_SHARE
from driftcal.live.settings import MAX_VERSIONS
from driftcal.live.status import ACCEPTED, REVISED, UNKNOWN, LateOutcomesWarning
from driftcal.live.stream import Stream
from driftcal.live.times import MICROSECOND, SECOND, Times

_NO_TIMES: Ints = np.empty(0, np.int64)


def emit(problems: list[Warning], stream: Stream) -> None:
    """Raise a call's warnings, and any of the monitor's, at the line that called the calibrator."""
    for warning in problems:
        warnings.warn(warning, stacklevel=3)
    if stream.monitor.lacks_negatives:
        stream.monitor.lacks_negatives = False
        message = (
            "many windows close with no outcome and every reported outcome is positive, so "
            "nothing true can be learned. If silence means a negative, use "
            'configure(unreported="negative")'
        )
        warnings.warn(message, LateOutcomesWarning, stacklevel=3)


def prepare_clock(
    stream: Stream, keys: Ints, serials: Ints, scores: Floats, times: Times, is_trusted: bool
) -> int:
    """Move the clock to the earliest of some forecasts, and return the latest time to accept.

    A large leap is accepted if a second forecast confirms it, or if a version has new scores for
    ids that are still open. `serials` are the versions', or any unused number for a new version.
    """
    ledger, clock, accepted = stream.ledger, stream.ledger.clock, times.latest
    if clock.leap != UNSET or clock.is_leap(times.latest):
        # A retry or a shadow forecast confirms nothing.
        if times.latest != clock.leap or (ledger.find(keys, ANY_VERSION) < 0).any():
            confirm_or_drop_leap(stream, times.earliest, times.latest)
        rows = ledger.find(keys, serials)
        is_earlier = (rows >= 0) & (rows < ledger.table.end - clock.unconfirmed.size)
        is_rescored = (ledger.scores[rows[is_earlier]] != scores[is_earlier]).any()
        if not is_trusted and (not is_rescored or clock.is_far_future(times.latest)):
            accepted = clock.latest_plausible(times.each)
        elif clock.leap != UNSET:
            confirm_or_drop_leap(stream, times.earliest, times.latest)
    stream.advance(min(times.earliest, accepted))
    return accepted


def moved_back_to(stream: Stream, time: int) -> Stream:
    """A copy of a stream whose first timestamp was an outlier, with its open rows at `time`."""
    old, new = stream.ledger, stream.restarted(stream.settings)
    rows = np.flatnonzero(old.rows["flags"][: old.table.end] & CLOSED == 0)
    facts, ledger, times = old.rows[rows], new.ledger, np.array([time])
    keys = np.column_stack([facts["low"], facts["high"]])
    windows = facts["deadline"] - facts["time"]
    made = old.scores[rows], old.context[rows], old.served[rows]
    weights = facts["repeats"], facts["sampling_weight"]
    ledger.reserve(rows.size)
    new.advance(time)
    ledger.add(
        Forecasts(keys, times, windows, facts["version"].astype(np.int64), True, *made, *weights)
    )
    ledger.decide(keys, facts["propensity"].astype(float))
    has_outcome = facts["outcome"] != SILENT
    ledger.resolve(keys[has_outcome], facts["outcome"][has_outcome], times, False)
    ledger.counts[:] = old.counts
    ledger.overtaking.held.update((key, (y, time)) for key, (y, _) in old.overtaking.held.items())
    return new


def confirm_or_drop_leap(stream: Stream, earliest: int, latest: int, learn: bool = True) -> None:
    """Accept an unconfirmed leap of the clock if these times continue from it, or else drop it."""
    clock, window = stream.ledger.clock, stream.settings.window
    leap, move = clock.leap, stream.advance if learn else stream.skip
    goes_on = leap != UNSET and earliest > clock.now + window and leap - window <= latest
    if goes_on and not clock.is_far_future(leap):
        stream.ledger.restamp_unconfirmed()
        move(int(clock.unconfirmed[clock.unconfirmed > clock.now].min(initial=leap)))
        clock.unconfirmed = _NO_TIMES
        move(leap)
    clock.leap, clock.unconfirmed = UNSET, _NO_TIMES


def record_forecasts(stream: Stream, new: Forecasts, times: Times, accepted: int) -> list[Warning]:
    """Record forecasts in time order. A retry gets its first forecast in `new.served`."""
    ledger, n_untracked = stream.ledger, stream.ledger.count.untracked
    is_spread = times.earliest < times.latest
    is_unsorted = is_spread and (times.each[1:] < times.each[:-1]).any()
    order = times.each.argsort(kind="stable") if is_unsorted else None
    in_order = new if order is None else new.take(order)
    if is_leap := accepted < times.latest:
        true_times = np.broadcast_to(in_order.times, len(new.keys))
        in_order = in_order._replace(times=np.minimum(true_times, accepted))
    entered = ledger.add(in_order)
    if is_leap:
        # Unconfirmed rows must be the ledger's last, so ordinary rows after them are listed too.
        unconfirmed = true_times[
            entered & ((true_times > accepted) | (ledger.clock.unconfirmed.size > 0))
        ]
        ledger.clock.leap = times.latest
        ledger.clock.unconfirmed = np.append(ledger.clock.unconfirmed, unconfirmed)
    if order is not None:
        new.served[order] = in_order.served
    n_early = 0
    if ledger.overtaking.held:
        early = ledger.apply_early_outcomes(in_order.keys[entered])
        stream.monitor.feed.lateness.excuse(early)
        n_early = early.size
    ledger.close()  # A short window may have ended already.
    if is_spread or n_early:
        stream.advance(accepted, n_early)
    if stream.model.awaits_anchor():
        stream.refresh(flush=False, is_exact=False)
    problems = [_leap_warning(ledger.clock, times)] if is_leap else []
    if ledger.count.untracked > n_untracked:
        limit = f"{stream.settings.max_pending:,} windows are open"
        problems.append(
            RuntimeWarning(f"{limit}, so new forecasts go unrecorded: raise max_pending")
        )
    if stream.versions.retire_idle(ledger.clock.now):
        name = next(reversed(stream.versions.retired))
        limit = f"over {MAX_VERSIONS:,} model versions are in use"
        problems.append(RuntimeWarning(f"{limit}, so {name!r} was retired, and learns no more"))
    if accepted - times.earliest > stream.settings.window:
        message = (
            f"these times span more than the window of {stream.settings.window * MICROSECOND}, so "
            "the earliest have closed before their outcomes can be reported. To play a log, use "
            "driftcal.replay"
        )
        problems.append(LateOutcomesWarning(message))
    return problems


def record_outcomes(
    stream: Stream, keys: Ints, outcomes: Floats, times: Times, revise: bool, is_trusted: bool
) -> tuple[Verdicts, list[int], list[Warning]]:
    """Record outcomes, then move the clock. Returns the verdicts, their counts and warnings."""
    ledger, clock, is_new_leap = stream.ledger, stream.ledger.clock, False
    verdicts, counts = ledger.resolve(keys, outcomes, times.each, revise)
    known_times, latest = times.each, times.latest
    if counts[UNKNOWN]:  # An unknown id may be a stray, with any time at all.
        is_unknown = verdicts == UNKNOWN
        known_times = np.broadcast_to(times.each, len(keys))[~is_unknown]
        latest = int(known_times.max(initial=UNSET))
    if not is_trusted and clock.is_leap(latest):
        accepted = clock.latest_plausible(known_times)
        is_new_leap = accepted < latest and clock.leap == UNSET
        latest = accepted
    elif clock.leap != UNSET and latest > clock.now:
        confirm_or_drop_leap(stream, latest, latest)
    if counts[UNKNOWN] < len(keys):
        stream.advance(latest, counts[ACCEPTED] + counts[REVISED])
    if counts[UNKNOWN]:
        heard = max(clock.now, clock.latest_plausible(times.each))
        ledger.overtaking.hold(keys[is_unknown], outcomes[is_unknown], heard, revise)
    problems, feed = [_leap_warning(clock, times)] if is_new_leap else [], stream.monitor.feed
    is_checked = not stream.settings.expect_late and clock.now >= feed.late_until
    if is_checked and feed.lateness.has_begun(outcomes, verdicts, ledger.has_closed_any):
        message = (
            f"over {LATE_SHARE:.0%} of recent outcomes of one class came too late for the window "
            f"of {stream.settings.window * MICROSECOND}, or with unknown ids. Unless they are the "
            "backlog of a feed that was down, that biases forecasts: lengthen the window, with "
            "configure(window=...)"
        )
        problems.append(LateOutcomesWarning(message))
    return verdicts, counts, problems


def record_decisions(
    stream: Stream, keys: Ints, propensities: Floats
) -> tuple[Verdicts, list[Warning]]:
    """Record each outcome's probability of being observed, or 0 if it will not be."""
    verdicts, blind_spot = stream.ledger.decide(keys, propensities), stream.monitor.feed.blind_spot
    if not blind_spot.has_begun(stream.ledger):
        return verdicts, []
    low, high = blind_spot.scores
    message = (
        f"outcomes are next to never observed for scores from {low:.3g} to {high:.3g}, so "
        "forecasts there are a guess. Let a random sample through, and give its propensity"
    )
    return verdicts, [RuntimeWarning(message)]


def _leap_warning(clock: Clock, times: Times) -> Warning:
    by = "advance()" if clock.is_far_future(times.latest) else "another forecast or advance()"
    return RuntimeWarning(
        f"the time {times.latest / SECOND:.0f} is far ahead of the clock, which stays at "
        f"{clock.now / SECOND:.0f} until {by} confirms it"
    )
