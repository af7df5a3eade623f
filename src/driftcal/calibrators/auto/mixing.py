"""Choosing the experts' shares: the minimum, over the simplex, of a quadratic model of past loss.

With d the experts' forecasts less a reference forecast, a row's loss is about
curvature·(w·d)² / 2 - descent·(w·d), where descent is the negative gradient. `evidence` sums these:
one row of A for each expert, then b.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.kernels.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Ints

IDENTITY = 0
"""The expert that leaves the scores alone."""

_RIDGE = 7.0
_SMOOTHING = 0.1
_MEMORY = 15_000.0
_MEMORY_IN_DELAYS = 20.0


class Mix(NamedTuple):
    """The experts' shares, the shares they began with, and the model that moved them."""

    shares: Floats
    start: Floats
    evidence: Floats


def new_mix(start: Floats) -> Mix:
    """The mix before any row."""
    return Mix(start.copy(), start.copy(), np.zeros((start.size + 1, start.size)))


@loop_kernel
def subtract_reference(mix: Mix, forecasts: Floats, reference: Floats, n: int) -> None:
    """Write the reference forecast for n columns, and subtract it from each expert's forecast.

    It is the mix with a little of every expert, which keeps the model's curvature bounded.
    """
    for column in range(n):
        reference[column] = 0.0
    for expert in range(mix.shares.size):
        share = (1.0 - _SMOOTHING) * mix.shares[expert] + _SMOOTHING / mix.shares.size
        for column in range(n):
            reference[column] += share * forecasts[expert, column]
    for expert in range(mix.shares.size):
        for column in range(n):
            forecasts[expert, column] -= reference[column]


@formula
def discount_of(information: float, weight: float, lag: float) -> float:
    """The share of the evidence that outlives one step.

    Memory is counted in Fisher information, so that rare events are remembered for as many
    positives as common ones. It also spans many delays, since it takes one to test an expert.
    """
    return math.exp(-min(information / _MEMORY, weight / (_MEMORY_IN_DELAYS * (weight + lag))))


@loop_kernel
def fade(mix: Mix, kept: float) -> None:
    """Discount the evidence."""
    for row in range(mix.evidence.shape[0]):
        for expert in range(mix.evidence.shape[1]):
            mix.evidence[row, expert] *= kept


@loop_kernel
def add_evidence(mix: Mix, d: Floats, curvature: Floats, descent: Floats, n: int) -> None:
    """A += Σ curvature·d dᵀ and b += Σ descent·d, over d's first n columns (experts × rows)."""
    evidence, n_experts = mix.evidence, d.shape[0]
    for expert in range(n_experts):
        for other in range(expert + 1):
            total = 0.0
            for row in range(n):
                total += curvature[row] * d[expert, row] * d[other, row]
            evidence[expert, other] += total
            evidence[other, expert] = evidence[expert, other]
        total = 0.0
        for row in range(n):
            total += descent[row] * d[expert, row]
        evidence[n_experts, expert] += total


@loop_kernel
def gain(mix: Mix) -> float:
    """By how many nats the present shares beat the identity, over the rows in the evidence."""
    shares, evidence = mix.shares, mix.evidence
    saved = evidence[IDENTITY, IDENTITY] / 2 - evidence[-1, IDENTITY]
    for expert in range(shares.size):
        if shares[expert] > 0.0:
            curved = 0.0
            for other in range(shares.size):
                curved += evidence[expert, other] * shares[other]
            saved -= shares[expert] * (curved / 2 - evidence[-1, expert])
    return max(float(saved), 0.0)


@kernel
def choose_shares(mix: Mix) -> None:
    """Minimise wᵀA w / 2 - b·w + ridge·|w - start|² / 2 over the simplex, from the present shares.

    An active-set method: it is exact, so the shares do not depend on the order in which sums were
    rounded, and it usually needs one pass, since few experts come or go in a step.
    """
    shares, evidence, n, ridge = mix.shares, mix.evidence, mix.shares.size, _RIDGE
    for expert in range(n):  # Keeps the system well conditioned under vast weights.
        ridge += 1e-9 * evidence[expert, expert]
    in_play, system, best = np.empty(n, np.int64), np.empty((n, n + 2)), np.empty(n)
    entering = -1
    for _ in range(4 * n):
        count = 0
        for expert in range(n):
            if shares[expert] > 0.0 or expert == entering:
                in_play[count] = expert
                count += 1
        level = _best_among(best, in_play[:count], mix, ridge, system)
        entering = -1
        if _move_towards(shares, best, in_play[:count]):
            entering = _entering_expert(mix, ridge, level)
            if entering < 0:
                return


@loop_kernel
def _best_among(best: Floats, in_play: Ints, mix: Mix, ridge: float, system: Floats) -> float:
    """Solve (A + ridge·I) w = b + ridge·start + level with Σw = 1, by elimination, for level."""
    n, evidence, b = in_play.size, mix.evidence, mix.evidence[-1]
    for i in range(n):
        for j in range(n):
            system[i, j] = evidence[in_play[i], in_play[j]]
        system[i, i] += ridge
        system[i, n], system[i, n + 1] = b[in_play[i]] + ridge * mix.start[in_play[i]], 1.0
    for pivot in range(n):
        inverse = 1.0 / system[pivot, pivot]
        for j in range(pivot + 1, n + 2):
            system[pivot, j] *= inverse
        for i in range(n):
            factor = system[i, pivot] if i != pivot else 0.0
            for j in range(pivot + 1, n + 2):
                system[i, j] -= factor * system[pivot, j]
    unconstrained = per_level = 0.0
    for i in range(n):
        unconstrained += system[i, n]
        per_level += system[i, n + 1]
    level = (1.0 - unconstrained) / per_level
    for i in range(n):
        best[i] = system[i, n] + level * system[i, n + 1]
    return level


@loop_kernel
def _move_towards(shares: Floats, best: Floats, in_play: Ints) -> bool:
    """Go as far towards `best` as leaves no share negative. Returns whether it got there."""
    reach, leaving = 1.0, -1
    for i in range(in_play.size):
        share = shares[in_play[i]]
        if best[i] < 0.0 and share < reach * (share - best[i]):
            reach, leaving = share / (share - best[i]), i
    total = 0.0
    for i in range(in_play.size):
        moved = shares[in_play[i]] + reach * (best[i] - shares[in_play[i]])
        shares[in_play[i]] = max(moved, 0.0) if i != leaving else 0.0
        total += shares[in_play[i]]
    for i in range(in_play.size):
        shares[in_play[i]] /= total
    return leaving < 0


@loop_kernel
def _entering_expert(mix: Mix, ridge: float, level: float) -> int:
    """The expert with no share that would lower the loss fastest, or -1."""
    shares, evidence, entering, steepest = mix.shares, mix.evidence, -1, -1e-9 * ridge
    for expert in range(shares.size):
        if shares[expert] == 0.0:
            slope = -evidence[-1, expert] - ridge * mix.start[expert] - level
            for other in range(shares.size):
                slope += evidence[expert, other] * shares[other]
            if slope < steepest:
                entering, steepest = expert, slope
    return entering
