"""Entering checked calls in a stream's ledger, and guarding its clock against wild times."""

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.ledger import ANY_VERSION, Forecasts, Verdicts
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.signs import Sign
from driftcal.live.status import ACCEPTED, REVISED, UNKNOWN
from driftcal.live.stream import Stream
from driftcal.live.times import Times

_NO_TIMES: Ints = np.empty(0, np.int64)


def prepare_clock(
    stream: Stream, keys: Ints, serials: Ints, scores: Floats, times: Times, is_trusted: bool
) -> int:
    """Move the clock to the earliest of some forecasts. Returns the latest time to believe.

    A leap is real if a second forecast makes it too, or if a version has new scores for its open
    ids. `serials` are the versions', or any unused number for a new one.
    """
    ledger, clock, believed = stream.ledger, stream.ledger.clock, times.latest
    if clock.leap != UNSET or clock.is_leap(times.latest):
        # A retry or a shadow settles nothing.
        if times.latest != clock.leap or (ledger.find(keys, ANY_VERSION) < 0).any():
            settle_doubt(stream, times.earliest, times.latest)
        rows = ledger.find(keys, serials)
        is_earlier = (rows >= 0) & (rows < ledger.table.end - clock.doubted.size)
        is_rescored = (ledger.scores[rows[is_earlier]] != scores[is_earlier]).any()
        if not is_trusted and (not is_rescored or clock.is_incredible(times.latest)):
            believed = clock.latest_believed(times.each)
        elif clock.leap != UNSET:
            settle_doubt(stream, times.earliest, times.latest)
    stream.advance(min(times.earliest, believed))
    return believed


def begun_again(stream: Stream, time: int) -> Stream:
    """A stream whose first time was wild, with all that is open moved to this time."""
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


def settle_doubt(stream: Stream, earliest: int, latest: int, learn: bool = True) -> None:
    """Believe a leap if these later times go on from it. If not, it was wild."""
    clock, window = stream.ledger.clock, stream.settings.window
    leap, move = clock.leap, stream.advance if learn else stream.skip
    goes_on = leap != UNSET and earliest > clock.now + window and leap - window <= latest
    if goes_on and not clock.is_incredible(leap):
        stream.ledger.restamp_doubted()
        move(int(clock.doubted[clock.doubted > clock.now].min(initial=leap)))
        clock.doubted = _NO_TIMES
        move(leap)
    clock.leap, clock.doubted = UNSET, _NO_TIMES


def record_forecasts(stream: Stream, new: Forecasts, times: Times, believed: int) -> list[Sign]:
    """Enter forecasts in time order. Each retry gets its first forecast in `new.served`."""
    ledger, signs, n_untracked = stream.ledger, [], stream.ledger.count.untracked
    is_spread = times.earliest < times.latest
    is_unsorted = is_spread and (times.each[1:] < times.each[:-1]).any()
    order = times.each.argsort(kind="stable") if is_unsorted else None
    in_order = new if order is None else new.take(order)
    if believed < times.latest:
        signs.append(Sign.WILD_TIME)
        true_times = np.broadcast_to(in_order.times, len(new.keys))
        in_order = in_order._replace(times=np.minimum(true_times, believed))
    entered = ledger.add(in_order)
    if signs:
        # Doubted rows must be the last, so any ordinary ones after them are listed too.
        doubted = true_times[entered & ((true_times > believed) | (ledger.clock.doubted.size > 0))]
        ledger.clock.leap = times.latest
        ledger.clock.doubted = np.append(ledger.clock.doubted, doubted)
    if order is not None:
        new.served[order] = in_order.served
    n_early = 0
    if ledger.overtaking.held:
        early = ledger.apply_overtaking(in_order.keys[entered])
        stream.monitor.feed.lateness.excuse(early)
        n_early = early.size
    ledger.close()  # A short window may have ended already.
    if is_spread or n_early:
        stream.advance(believed, n_early)
    if stream.model.awaits_anchor():
        stream.refresh(flush=False, is_exact=False)
    if ledger.count.untracked > n_untracked:
        signs.append(Sign.UNTRACKED)
    if stream.versions.retire_idle(ledger.clock.now):
        signs.append(Sign.CUT_SHORT)
    if believed - times.earliest > stream.settings.window:
        signs.append(Sign.LONG_CALL)
    return signs


def record_outcomes(
    stream: Stream, keys: Ints, outcomes: Floats, times: Times, revise: bool, is_trusted: bool
) -> tuple[Verdicts, list[int], list[Sign]]:
    """Enter outcomes, and then move the clock. Returns the verdicts and the count of each."""
    ledger, clock, signs = stream.ledger, stream.ledger.clock, []
    verdicts, counts = ledger.resolve(keys, outcomes, times.each, revise)
    known_times, latest = times.each, times.latest
    if counts[UNKNOWN]:  # An unknown id may be a stray, with any time at all.
        is_unknown = verdicts == UNKNOWN
        known_times = np.broadcast_to(times.each, len(keys))[~is_unknown]
        latest = int(known_times.max(initial=UNSET))
    if not is_trusted and clock.is_leap(latest):
        believed = clock.latest_believed(known_times)
        signs += [Sign.WILD_TIME] * (believed < latest and clock.leap == UNSET)
        latest = believed
    elif clock.leap != UNSET and latest > clock.now:
        settle_doubt(stream, latest, latest)
    if counts[UNKNOWN] < len(keys):
        stream.advance(latest, counts[ACCEPTED] + counts[REVISED])
    if counts[UNKNOWN]:
        heard = max(clock.now, clock.latest_believed(times.each))
        ledger.overtaking.hold(keys[is_unknown], outcomes[is_unknown], heard, revise)
    is_watched = not stream.settings.expect_late and clock.now >= stream.monitor.feed.late_until
    if is_watched and stream.monitor.feed.lateness.has_begun(
        outcomes, verdicts, ledger.has_closed_any
    ):
        signs.append(Sign.TOO_LATE)
    return verdicts, counts, signs


def record_decisions(
    stream: Stream, keys: Ints, propensities: Floats
) -> tuple[Verdicts, list[Sign]]:
    """Enter each outcome's chance of being seen, or 0 if it will not be."""
    verdicts = stream.ledger.decide(keys, propensities)
    is_blind = stream.monitor.feed.blind_spot.has_begun(stream.ledger)
    return verdicts, [Sign.BLIND_SPOT] * is_blind
