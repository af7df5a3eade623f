"""Choosing the experts' shares: the minimum, over the simplex, of a quadratic model of past loss.

With d the experts' forecasts less a reference forecast, a row's loss is about
curvature·(w·d)² / 2 - pull·(w·d). `evidence` sums these: one row of A for each expert, then b.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Ints


_IDENTITY_START = 0.5
_RIDGE = 5.0
_SMOOTHING = 0.05
_MEMORY = 15_000.0
_MEMORY_IN_DELAYS = 20.0


class Mix(NamedTuple):
    """The experts' shares, and the model that chose them. Expert 0 is the identity."""

    shares: Floats
    evidence: Floats


def new_mix(n_experts: int) -> Mix:
    """The mix before any row."""
    shares = np.full(n_experts, (1 - _IDENTITY_START) / (n_experts - 1))
    shares[0] = _IDENTITY_START
    return Mix(shares, np.zeros((n_experts + 1, n_experts)))


@formula
def _start(expert: int, n_experts: int) -> float:
    return _IDENTITY_START if expert == 0 else (1 - _IDENTITY_START) / (n_experts - 1)


@formula
def reference_share(mix: Mix, expert: int) -> float:
    """The shares of the reference forecast. A little of every expert keeps the curvature bounded."""
    return (1.0 - _SMOOTHING) * mix.shares[expert] + _SMOOTHING / mix.shares.size


@loop_kernel
def fade(mix: Mix, information: float, weight: float, lag: float) -> None:
    """Discount the evidence for the passing of one step.

    Memory is counted in Fisher information, so that rare events are remembered for as many
    positives as common ones. It also spans many delays, since it takes one to test an expert.
    """
    kept = math.exp(-min(information / _MEMORY, weight / (_MEMORY_IN_DELAYS * (weight + lag))))
    for row in range(mix.evidence.shape[0]):
        for expert in range(mix.evidence.shape[1]):
            mix.evidence[row, expert] *= kept


@loop_kernel
def add_evidence(mix: Mix, d: Floats, curvature: Floats, pull: Floats, n: int) -> None:
    """A += Σ curvature·d dᵀ and b += Σ pull·d, over the first n columns of d (experts × rows)."""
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
            total += pull[row] * d[expert, row]
        evidence[n_experts, expert] += total


@kernel
def choose_shares(mix: Mix) -> None:
    """Minimise wᵀA w / 2 - b·w + ridge·|w - start|² / 2 over the simplex, from the present shares.

    An active-set method: it is exact, so the shares do not hang on the order in which sums were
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
        level = _best_among(best, in_play[:count], evidence, ridge, system)
        entering = -1
        if _move_towards(shares, best, in_play[:count]):
            entering = _most_missed(shares, evidence, ridge, level)
            if entering < 0:
                return


@loop_kernel
def _best_among(
    best: Floats, in_play: Ints, evidence: Floats, ridge: float, system: Floats
) -> float:
    """Solve (A + ridge·I) w = b + ridge·start + level with Σw = 1, by elimination. Returns level."""
    n, b = in_play.size, evidence[-1]
    for i in range(n):
        for j in range(n):
            system[i, j] = evidence[in_play[i], in_play[j]]
        system[i, i] += ridge
        system[i, n], system[i, n + 1] = b[in_play[i]] + ridge * _start(in_play[i], b.size), 1.0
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
    """Go as far towards `best` as leaves no share negative. Returns whether that was all the way."""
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
def _most_missed(shares: Floats, evidence: Floats, ridge: float, level: float) -> int:
    """The expert with no share that would lower the loss fastest, or -1."""
    entering, steepest = -1, -1e-9 * ridge
    for expert in range(shares.size):
        if shares[expert] == 0.0:
            slope = -evidence[-1, expert] - ridge * _start(expert, shares.size) - level
            for other in range(shares.size):
                slope += evidence[expert, other] * shares[other]
            if slope < steepest:
                entering, steepest = expert, slope
    return entering
