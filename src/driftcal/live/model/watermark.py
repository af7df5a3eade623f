"""Telling the feed from the world: up to what moment has the feed delivered?

A change in the world follows the periods of issue, so it touches the youngest cohorts first. A
fault in the feed follows the periods of arrival, and touches every age at once (Verbeek, 1972;
Taylor, 1977). A few hypotheses are kept about the feed. Each has a watermark w, and a share that
leaks past it, so that a cohort issued at t has been heard to the extent

    H = (1 - leak)·F(w - t) + leak·F(now - t).

The n reports that arrive in a cohort are Poisson, with mean θ·expected·ΔH. The world's errors θ are
summed out as steps in the period of issue, so each hypothesis is judged beside its own best world.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.model.changepoints import LOG_ODDS_OF_STEP, N_BLOCKS, block_of
from driftcal.live.model.delays import share_by
from driftcal.live.settings import PER_WINDOW
from driftcal.live.table import Records

ON_TIME, STALLED, LAGGING = range(3)
NOTHING, UNSURE, BACKLOG, EXCESS = range(4)

HYPOTHESIS = np.dtype(
    [
        ("chance", "f8"),
        ("mode", "i8"),
        ("watermark", "f8"),
        ("leak", "f8"),
        ("since", "f8"),  # When it fell behind.
        ("disturbed", "f8"),  # When it was last irregular.
        ("worst_lag", "f8"),  # Since then.
        ("aftermath", "i8"),  # What that may have left in the cohorts issued by then.
    ]
)
N_HYPOTHESES = 5

# What a feed may do in one step: its new mode; how far the watermark moves, in steps, and what
# share of the remaining lag it also makes up; its leak, or -1 to keep it; and the chance of that.
# Leaving ON_TIME is a chance for each period.
_MOVES = np.array(
    [
        # from, to, steps, made up, leak, chance
        (ON_TIME, ON_TIME, 1, 0, 0, 1),
        (ON_TIME, STALLED, 0, 0, 0, 6e-4),
        (ON_TIME, STALLED, 0, 0, 0.03, 2e-4),
        (ON_TIME, STALLED, 0, 0, 0.4, 2e-5),
        (ON_TIME, LAGGING, 0.5, 0, 0, 1e-4),
        (ON_TIME, ON_TIME, 2.5, 0, 0, 2e-5),  # The caller's clock stood still.
        (STALLED, STALLED, 0, 0, -1, 0.92),
        (STALLED, LAGGING, 1, 0, -1, 0.02),
        (STALLED, LAGGING, 1, 0.5, -1, 0.01),
        (STALLED, ON_TIME, 1, 1, 0, 0.05),
        (LAGGING, LAGGING, 1, 0, -1, 0.92),
        (LAGGING, STALLED, 0, 0, -1, 0.01),
        (LAGGING, LAGGING, 1, 0.5, -1, 0.02),
        (LAGGING, ON_TIME, 1, 1, 0, 0.05),
    ]
)
_FROM, _TO, _STEPS, _MADE_UP, _LEAK, _CHANCE = range(6)
_MISTAKEN = 1e-3  # The chance, at each step, that it was the world all along. More if much leaks.

_STRAYS = 0.003  # Of the usual reports, which come whatever the feed does,
_ODDITIES = 1e-4  # and of a cohort's, which come at any age at all.
_FEWEST = 1e-5  # The chance under which a hypothesis is dropped.
_MOST_EVIDENCE = 300.0  # Reports in flight. Beyond that, errors in F would pass for the feed's.
_SHAPE = 1.5  # Of the gamma distribution of an error θ.
_MISFIT_KEPT, _DISPERSION_KEPT = 0.85, 0.998  # At each step.

NOISE = np.dtype([("misfit", "f8"), ("variance", "f8"), ("squares", "f8"), ("steps", "f8")])
"""The recent reports beyond the likeliest hypothesis, and their variance by chance alone. Real
delays wander, so `squares` / `steps` says how much more they usually vary."""


class Arrivals(NamedTuple):
    """One channel's cohorts."""

    time: Floats
    window: Floats
    expected: Floats  # Reports in the end.
    before: Floats  # Reports at the last step.
    after: Floats


@formula
def heard(feed: np.void, shares: Floats, time: float, window: float, now: float) -> float:
    """H."""
    share = share_by(shares, (feed["watermark"] - time) / window)
    if feed["leak"]:
        share += feed["leak"] * (share_by(shares, (now - time) / window) - share)
    return share


@kernel
def follow(
    posterior: Records,
    prior: Records,
    noise: Records,
    cohorts: Arrivals,
    shares: Floats,
    known: float,
    then: int,
    now: int,
    window: int,
) -> None:
    """One step of the filter. Hypotheses are kept likeliest first."""
    n = cohorts.time.size
    old, new, due_then, due = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    blocks, work, in_flight = np.empty(n, np.int64), np.empty((3, N_BLOCKS + 1)), 0.0
    for c in range(n):
        blocks[c] = N_BLOCKS - 1 - block_of(now - cohorts.time[c], window)
        due[c] = share_by(shares, (now - cohorts.time[c]) / cohorts.window[c])
        due_then[c] = share_by(shares, (then - cohorts.time[c]) / cohorts.window[c])
        in_flight += cohorts.expected[c] * max(
            abs(due[c] - due_then[c]), due[c] * (shares[-1] - due[c])
        )
    dispersion = max((noise[0]["squares"] + 10.0) / (noise[0]["steps"] + 10.0), 1.0)
    temper = 1.0 / (dispersion + in_flight / min(known, _MOST_EVIDENCE))
    branches, n_branches = np.zeros(N_HYPOTHESES * len(_MOVES), posterior.dtype), 0
    for parent in prior:
        if parent["chance"] < _FEWEST:
            continue
        _hear_all(old, parent, shares, cohorts, then)
        start = math.log(parent["chance"])
        start -= _log_fit(cohorts.expected, cohorts.before, old, blocks, temper, work)
        for move in _MOVES:
            if move[_FROM] == parent["mode"]:
                branches[n_branches] = parent
                branch, n_branches = branches[n_branches], n_branches + 1
                fit = start + math.log(_make(branch, move, then, now, window))
                _hear_all(new, branch, shares, cohorts, now)
                fit += temper * _log_arrivals(cohorts, old, new, due_then, due)
                fit += _log_fit(cohorts.expected, cohorts.after, new, blocks, temper, work)
                branch["chance"], branch["watermark"] = fit, min(branch["watermark"], now)
        if parent["mode"] != ON_TIME:  # Or nothing was ever held back.
            branch, n_branches = branches[n_branches], n_branches + 1
            fit = start + math.log(_MISTAKEN + 0.1 * parent["leak"] ** 2)
            fit += temper * _log_arrivals(cohorts, due_then, due, due_then, due)
            for c in range(n):
                if cohorts.before[c] > 0.0 and due_then[c] != old[c]:
                    odds = (due_then[c] + _ODDITIES) / (old[c] + _STRAYS * due_then[c] + _ODDITIES)
                    fit += temper * cohorts.before[c] * math.log(odds)
            fit += _log_fit(cohorts.expected, cohorts.after, due, blocks, temper, work)
            branch["chance"], branch["watermark"] = fit, now
            if parent["aftermath"] == EXCESS:  # Reports that came early leave a lull.
                branch["aftermath"], branch["disturbed"] = EXCESS, parent["disturbed"]
    _keep_likeliest(posterior, branches[:n_branches])
    if posterior[0]["mode"] == prior[0]["mode"] != STALLED:
        _hear_all(old, prior[0], shares, cohorts, then)
        _hear_all(new, posterior[0], shares, cohorts, now)
        _note_misfit(noise[1], noise[0], cohorts, old, new)


@formula
def _hear_all(out: Floats, feed: np.void, shares: Floats, cohorts: Arrivals, now: int) -> None:
    for c in range(out.size):
        out[c] = heard(feed, shares, cohorts.time[c], cohorts.window[c], now)


@formula
def _make(feed: np.void, move: Floats, then: int, now: int, window: int) -> float:
    """Make a move, and return its chance."""
    step, chance = float(now - then), move[_CHANCE]
    if move[_FROM] == ON_TIME and chance < 1.0:
        chance *= min(step * PER_WINDOW / window, 8.0)
        feed["since"] = then
        feed["aftermath"] = EXCESS if move[_TO] == ON_TIME else max(feed["aftermath"], UNSURE)
    if move[_FROM] != ON_TIME or chance < 1.0:
        feed["disturbed"] = now
    feed["mode"], feed["leak"] = move[_TO], feed["leak"] if move[_LEAK] < 0 else move[_LEAK]
    feed["watermark"] += move[_STEPS] * step
    feed["watermark"] += move[_MADE_UP] * (now - feed["watermark"])
    feed["worst_lag"] = max(feed["worst_lag"], now - feed["watermark"])
    return float(chance) + 1e-300


@formula
def _log_arrivals(cohorts: Arrivals, old: Floats, new: Floats, then: Floats, due: Floats) -> float:
    """Σ n·log ΔH. `then` and `due` are H for a feed that is on time."""
    total = 0.0
    for c in range(old.size):
        if cohorts.after[c] > cohorts.before[c]:
            rise = max(new[c] - old[c], 0.0) + _STRAYS * abs(due[c] - then[c]) + _ODDITIES
            total += (cohorts.after[c] - cohorts.before[c]) * math.log(rise)
    return total


@loop_kernel
def _log_fit(
    expected: Floats, reports: Floats, shares: Floats, blocks: Ints, temper: float, work: Floats
) -> float:
    """log E[Π θ^reports · exp(-θ·expected·share)], with θ stepping at the likeliest blocks.

    For each stretch between steps, that is a gamma-Poisson, by Stirling's formula.
    """
    seen, due, best = work[0], work[1], work[2]
    for block in range(N_BLOCKS + 1):
        seen[block] = due[block] = best[block] = 0.0
    for c in range(reports.size):
        seen[blocks[c]] += temper * max(reports[c], 0.0)
        due[blocks[c]] += temper * expected[c] * (shares[c] + _ODDITIES)
    n_blocks = 0
    for block in range(N_BLOCKS):  # Blocks with little in them join the one before.
        if n_blocks and max(seen[block], due[block]) < 0.5:
            seen[n_blocks - 1] += seen[block]
            due[n_blocks - 1] += due[block]
        else:
            seen[n_blocks], due[n_blocks], n_blocks = seen[block], due[block], n_blocks + 1
    for last in range(n_blocks):
        n, x, best[last + 1] = _SHAPE, _SHAPE, -np.inf
        for first in range(last, -1, -1):
            n, x = n + seen[first], x + due[first]
            fit = n * math.log(n / x) - n + _SHAPE - math.log(n / _SHAPE) / 2
            best[last + 1] = max(best[last + 1], fit + best[first] + LOG_ODDS_OF_STEP * (first > 0))
    return float(best[n_blocks])


@formula
def _note_misfit(
    noise: np.void, before: np.void, cohorts: Arrivals, old: Floats, new: Floats
) -> None:
    """Whatever θ is, a share ΔH / H of a cohort's reports so far should have come in this step."""
    misfit, variance = _MISFIT_KEPT * before["misfit"], _MISFIT_KEPT**2 * before["variance"]
    for c in range(old.size):
        share = (new[c] - old[c]) / (new[c] + _ODDITIES)
        misfit += cohorts.after[c] * (1.0 - share) - cohorts.before[c]
        variance += max(cohorts.after[c], 0.0) * abs(share * (1.0 - share))
    noise["misfit"], noise["variance"] = misfit, variance
    noise["squares"] = _DISPERSION_KEPT * before["squares"] + min(misfit**2 / (variance + 3), 30.0)
    noise["steps"] = _DISPERSION_KEPT * before["steps"] + variance / (variance + 3)


@loop_kernel
def _keep_likeliest(kept: Records, branches: Records) -> None:
    """Turn log chances into chances. All that are on time become the likeliest of them."""
    best, on_time = -np.inf, -1
    for i in range(branches.size):
        best = max(best, branches[i]["chance"])
        is_better = on_time < 0 or branches[i]["chance"] > branches[on_time]["chance"]
        if branches[i]["mode"] == ON_TIME and is_better:
            on_time = i
    for branch in branches:
        branch["chance"] = math.exp(branch["chance"] - best)
    for i in range(branches.size):
        if branches[i]["mode"] == ON_TIME and i != on_time:
            branches[on_time]["chance"] += branches[i]["chance"]
            branches[i]["chance"] = 0.0
    total = 0.0
    for place in range(kept.size):
        likeliest = 0
        for i in range(branches.size):
            if branches[i]["chance"] > branches[likeliest]["chance"]:
                likeliest = i
        kept[place] = branches[likeliest]
        total, branches[likeliest]["chance"] = total + kept[place]["chance"], 0.0
    for hypothesis in kept:
        hypothesis["chance"] /= total
