"""How methods that learn row by row count a weight as repeated rows."""

from driftcal.core.kernels.jit import formula

EXACT_REPEATS = 1000


@formula
def next_repeat(done: float, weight: float, exact: int) -> float:
    """The share of a row's weight that its next step takes, when `done` has been taken.

    Whole steps make a weight exactly equal to repeats. After `exact` of them steps grow
    geometrically, so that a huge weight costs time in its logarithm.
    """
    return min(max(1.0, done / exact), weight - done)
