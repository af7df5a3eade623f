"""Cutting a batch into steps by weight, so that a weight and as many repeats are cut alike."""

import math

from driftcal.core.jit import formula

BLOCK = 2048.0
"""The weight of the steps in which a long batch is learned."""

_FIRST = 8.0
_LAST = 16.0
_TAPER = 4.0


@formula
def while_young(learned: float, batch_weight: float) -> float:
    """The most that one step may add to the weight already learned: half as much again."""
    return max(_FIRST, math.floor(max(learned / 2, batch_weight / 1e6)))


@formula
def block_weight(batch_weight: float, rows: int) -> float:
    """`BLOCK`, or more where rows are so heavy that there would be a step for every few of them."""
    return max(BLOCK, math.floor(batch_weight / (16 + rows / 256)))


@formula
def tapered(left: float, batch_weight: float) -> float:
    """Steps shrink towards the end of a batch, since short memories care about its newest rows."""
    last = max(_LAST, min(batch_weight, BLOCK) / _TAPER**2)
    return left if left <= 2 * last else left - math.floor(max(left / _TAPER, last))
