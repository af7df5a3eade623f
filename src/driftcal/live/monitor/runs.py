"""The test that every place gets: has a run of steps been off by more than the tolerance?

A step has n events, of which o were observed where the null allows at most a share p. A bet of d
in log-odds, chosen before the step, gains

    (d·o - n·log(1 - p + p·exp(d))) / dispersion,

whose exponential has a mean of at most 1 under the null. A run sums its gains, and starts afresh at
0: a CUSUM that estimates its own alternative (Lorden and Pollak, 2005). So a run ever reaches h
with a chance of at most exp(-h).
"""

import math

import numpy as np

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.table import Records

SCORES, FORECASTS = range(2)

# A place's sums since its last step. `SHARED` is what would be expected if the place were off only
# as its version is, and `TIME` is Σ events · time of issue.
EVENTS, OBSERVED, EXPECTED, SHARED, TIME = range(5)
N_SUMS = 5


QUIET, RAISED, ENDED = range(3)
MAIN, WORSE = range(2)  # The second run of a side tests whether the first has got worse.

RUN = np.dtype(
    [
        ("state", "i8"),
        ("evidence", "f8"),
        ("peak", "f8"),
        ("since", "f8"),
        ("until", "f8"),  # The time of the peak.
        ("dispersion", "f8"),
        ("sums", "f8", 4),  # Up to the peak. In place of `SHARED`, what the null allows.
        ("tail", "f8", 4),  # Since then.
    ]
)
NULL = SHARED

NOISE = np.dtype(
    [
        ("time", "f8"),  # Of the last step.
        ("usual", "f8"),  # Events in a step.
        ("step", "f8", 4),  # The last step's sums.
        ("opened", "f8"),
        ("block", "f8", 4),  # The sums of a window's worth of steps, from `opened` on,
        ("last_block", "f8", 4),  # and of the one before.
        ("spread", "f8", (2, 2)),
    ]
)
# `spread` has a fading total and count for each of these two.
DISPERSION = 0  # The variance from step to step, over that of independent events.
WANDER = 1  # The variance in log-odds from window to window, beyond that.

_FEWEST = 8.0  # Of each outcome, seen or expected, that make a step.
_MOST_GAIN = 0.4  # Of the threshold, so that one burst is never a finding.
_CEILING = 1.5  # Of the threshold, so that an old error is soon refuted once it ends.
_LARGEST_BET = 3.0
_MEMORY, _POOLED_MEMORY, _POOLED_WEIGHT = 64.0, 256.0, 4.0
_OUTLIER = 9.0  # A squared difference counts for at most this many times the usual.
_UNUSUAL = 3.0  # Standard deviations of the wander.
_AVERAGING = 1 / 3  # The wander of n windows' mean falls as this power: it has long memory.
_WORSE_BY = 0.4  # In log-odds.


@formula
def log_odds(count: float, events: float) -> float:
    """Of a rate, kept finite."""
    return math.log(max(count, 1e-9 * events) / max(events - count, 1e-9 * events))


@formula
def error_of(events: float, observed: float, expected: float) -> float:
    """Observed less expected, in log-odds. Half an event more is taken to be as expected."""
    rate = min(max(expected / events, 1e-9), 1.0 - 1e-9)
    prior = 0.5 / min(rate, 1.0 - rate)
    observed = min(max(observed, 0.0), events)
    return log_odds(observed + prior * rate, events + prior) - log_odds(rate, 1.0)


@formula
def information_of(events: float, count: float) -> float:
    """n·p·(1 - p), and a little more."""
    return max(count * (1.0 - count / events), 0.0) + 0.5


@formula
def is_enough(sums: Floats) -> bool:
    """Whether these sums make a step."""
    most, least = max(sums[OBSERVED], sums[EXPECTED]), min(sums[OBSERVED], sums[EXPECTED])
    return bool(min(most, sums[EVENTS] - least) >= _FEWEST and 0 <= sums[EXPECTED] <= sums[EVENTS])


@loop_kernel
def find_unwatched(found: Ints, places: Ints, sums: Floats, watch_of: Ints) -> int:
    """Write those places that have enough for a step but no watch, and return how many."""
    n = 0
    for place in places:
        for k in range(sums.shape[1] if watch_of[place] == 0 else 0):
            if is_enough(sums[place, k, SCORES]) or is_enough(sums[place, k, FORECASTS]):
                found[n], n = place, n + 1
                break
    return n


@loop_kernel
def take_steps(
    places: Ints,
    sums: Floats,
    watch_of: Ints,
    families: Ints,
    noises: Records,
    runs: Records,
    pooled: Floats,
    thresholds: Floats,
    edge: float,
    window: float,
) -> int:
    """Test the places that have enough, and empty their sums. Counts the changes of state."""
    n_changed = 0
    for place in places:
        watch = watch_of[place]
        for k in range(sums.shape[1] if watch else 0):
            for about in range(2):
                step, noise = sums[place, k, about], noises[watch, k, about]
                if not is_enough(step):
                    continue
                family, time = families[watch], step[TIME] / step[EVENTS]
                time = max(time, noise["time"]) if noise["usual"] else time
                began = (noise["time"] + time) / 2 if noise["usual"] else noise["time"]
                dispersion = _learn_noise(noise, pooled[family, about], step, time, window)
                # Forecasts meet each of the world's usual swings before they can follow it.
                wander = _blend(noises[watch, k, SCORES], pooled[family, SCORES], WANDER, 0.0)
                wander = max(wander, _blend(noise, pooled[family, about], WANDER, 0.0))
                wander = max(wander, _burst_variance(noise, pooled[family, about]))
                for side in range(2):
                    pair, sign = runs[watch, k, about, side], 1.0 - 2.0 * side
                    before, h = pair[MAIN]["state"], thresholds[family]
                    _extend_both(pair, step, sign, edge, dispersion, h, began, time)
                    for run in pair:
                        is_enough_evidence = run["state"] == QUIET and run["evidence"] >= h
                        if is_enough_evidence and _stands_out(run, sign, wander, window):
                            run["state"] = RAISED
                    _promote(pair, h)
                    n_changed += pair[MAIN]["state"] != before
                for column in range(N_SUMS):
                    step[column] = 0.0
    return n_changed


@formula
def _extend_both(
    pair: Records,
    step: Floats,
    sign: float,
    edge: float,
    dispersion: float,
    threshold: float,
    began: float,
    time: float,
) -> None:
    """The null is the tolerance beyond both the forecast and the error that the version shares."""
    main, events = pair[MAIN], step[EVENTS]
    given = log_odds(step[EXPECTED], events)
    null = sign * (max(sign * given, sign * log_odds(step[SHARED], events)) + edge)
    if main["peak"] >= threshold:
        so_far = error_of(main["sums"][EVENTS], main["sums"][OBSERVED], main["sums"][NULL])
        worse = null + so_far + sign * _WORSE_BY
        _extend(pair[WORSE], step, sign, worse, null, dispersion, threshold, began, time)
    # While it may be getting worse, the main run holds the steps in its tail.
    is_held = pair[WORSE]["evidence"] > 0.0
    _extend(main, step, sign, null, null, dispersion, threshold, began, np.nan if is_held else time)


@formula
def _extend(
    run: np.void,
    step: Floats,
    sign: float,
    against: float,
    null: float,
    dispersion: float,
    threshold: float,
    began: float,
    time: float,
) -> None:
    """Add a step to a run, betting against some log-odds. With no `time`, it makes no peak."""
    sums, tail, events = run["sums"], run["tail"], step[EVENTS]
    p = 1.0 / (1.0 + math.exp(-against))
    bet = min(0.5 * math.sqrt(dispersion / information_of(events, events * p)), 1.0)
    if sums[EVENTS]:
        seen = sign * (error_of(sums[EVENTS], sums[OBSERVED], sums[NULL]) + null - against)
        trust = sums[EVENTS] / (sums[EVENTS] + events / 2)
        bet = min(max(bet + trust * (seen - bet), bet / 2), _LARGEST_BET)
    gain = sign * bet * step[OBSERVED] - events * math.log1p(p * math.expm1(sign * bet))
    gain = min(max(gain / dispersion, -threshold), _MOST_GAIN * threshold)
    run["evidence"] = min(run["evidence"] + gain, _CEILING * threshold)
    if run["evidence"] <= 0.0:
        if run["state"] == QUIET:
            _clear(run)
        else:
            run["state"] = ENDED
        return
    if not run["peak"]:
        run["since"] = began
    for column in range(NULL):
        tail[column] += step[column]
    tail[NULL] += events / (1.0 + math.exp(-null))
    if run["evidence"] >= min(run["peak"], _CEILING * threshold) and time == time:
        run["peak"], run["until"], run["dispersion"] = run["evidence"], time, dispersion
        for column in range(sums.size):
            sums[column], tail[column] = sums[column] + tail[column], 0.0


@formula
def _promote(pair: Records, threshold: float) -> None:
    """An error that has got much worse is a new one. A raised run is left for its owner to end."""
    main, worse = pair[MAIN], pair[WORSE]
    if main["state"] == QUIET and (worse["evidence"] >= threshold or not main["peak"]):
        if worse["peak"]:
            pair[MAIN] = worse
            _clear(worse)
    elif worse["state"] == RAISED:
        main["state"] = ENDED


@formula
def _clear(run: np.void) -> None:
    run["state"] = QUIET
    run["evidence"] = run["peak"] = run["since"] = run["until"] = run["dispersion"] = 0.0
    for column in range(run["sums"].size):
        run["sums"][column] = run["tail"][column] = 0.0


@formula
def _stands_out(run: np.void, sign: float, wander: float, window: float) -> bool:
    """Whether the usual wander does not explain a run."""
    sums, lasted = run["sums"], run["until"] - run["since"]
    excess = sign * error_of(sums[EVENTS], sums[OBSERVED], sums[NULL])
    return bool(excess > _UNUSUAL * math.sqrt(wander) / max(lasted / window, 0.25) ** _AVERAGING)


@formula
def _learn_noise(noise: np.void, pooled: Floats, step: Floats, time: float, window: float) -> float:
    """Learn from differences, which a lasting error leaves alone. Returns the step's dispersion."""
    block, events = noise["block"], step[EVENTS]
    if noise["usual"]:
        squared, variance = _difference(step, noise["step"])
        most = _OUTLIER * max(_blend(noise, pooled, DISPERSION, 1.0), 1.0)
        is_early = pooled[DISPERSION, 1] < _POOLED_WEIGHT
        _add(noise, pooled, DISPERSION, min(squared / variance, np.inf if is_early else most))
    else:
        noise["usual"], noise["opened"] = events, time
    dispersion = max(_blend(noise, pooled, DISPERSION, 1.0), 1.0)
    if time - noise["opened"] >= window:
        if noise["last_block"][EVENTS]:
            squared, variance = _difference(block, noise["last_block"])
            usual = 2.0 * max(_blend(noise, pooled, WANDER, 0.0), 0.0) + dispersion * variance
            _add(
                noise, pooled, WANDER, (min(squared, _OUTLIER * usual) - dispersion * variance) / 2
            )
        for column in range(block.size):
            noise["last_block"][column], block[column] = block[column], 0.0
        noise["opened"] = time
    for column in range(block.size):
        noise["step"][column] = step[column]
        block[column] += step[column]
    # What a step's events have in common counts for more when there are more of them.
    dispersion += (dispersion - 1.0) * max(events / noise["usual"] - 1.0, 0.0)
    noise["usual"] += (events - noise["usual"]) / 8
    noise["time"] = time
    return float(dispersion * (1.0 + 4.0 / (1.0 + pooled[DISPERSION, 1])))


@formula
def _burst_variance(noise: np.void, pooled: Floats) -> float:
    """What a step's events share, in log-odds. Delays can spread one burst over many steps."""
    step, excess = noise["step"], max(_blend(noise, pooled, DISPERSION, 1.0) - 1.0, 0.0)
    usual = information_of(noise["usual"], noise["usual"] * step[EXPECTED] / step[EVENTS])
    return excess / (2.0 * usual)


@formula
def _difference(one: Floats, other: Floats) -> tuple[float, float]:
    """The squared difference between two errors, and its mean for independent events."""
    difference = error_of(one[EVENTS], one[OBSERVED], one[SHARED])
    difference -= error_of(other[EVENTS], other[OBSERVED], other[SHARED])
    variance = 1.0 / information_of(one[EVENTS], one[OBSERVED])
    return difference**2, variance + 1.0 / information_of(other[EVENTS], other[OBSERVED])


@formula
def _add(noise: np.void, pooled: Floats, which: int, value: float) -> None:
    for spread, memory in ((noise["spread"][which], _MEMORY), (pooled[which], _POOLED_MEMORY)):
        kept = 1.0 - 1.0 / memory
        spread[0], spread[1] = kept * spread[0] + value, kept * spread[1] + 1.0


@formula
def _blend(noise: np.void, pooled: Floats, which: int, default: float) -> float:
    """A place's own mean, drawn towards that of its family."""
    own = noise["spread"][which]
    prior = pooled[which, 0] / pooled[which, 1] if pooled[which, 1] else default
    return float((own[0] + _POOLED_WEIGHT * prior) / (own[1] + _POOLED_WEIGHT))
