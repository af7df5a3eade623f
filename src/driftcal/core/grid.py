"""The one grid on which tallies add up and self-tuning maps are tabled. It is part of the format.

Let s = min(p, 1 - p). Each doubling of s, from 2^-24 up to 1/2, is cut into 4 equal parts, and one
more cell takes s < 2^-24. That gives 93 cells on each side of 1/2, roughly even in log-odds. A
score on an edge belongs to the cell nearer 1/2, and 1/2 itself to the cell above.
"""

import numpy as np

from driftcal.core.jit import formula
from driftcal.core.types import Floats

LOWEST_EXPONENT = -24
PARTS = 4
CELLS_PER_SIDE = 1 + PARTS * (-1 - LOWEST_EXPONENT)
N_CELLS = 2 * CELLS_PER_SIDE

_doublings = 2.0 ** np.arange(LOWEST_EXPONENT, -1)
_lower_edges = np.append(0.0, np.outer(_doublings, 1 + np.arange(PARTS) / PARTS))
EDGES: Floats = np.concatenate([_lower_edges, [0.5], 1 - _lower_edges[::-1]])
EDGES.flags.writeable = False

# A float's exponent and its first two bits of mantissa count these parts for free.
_SPARE_BITS = 50
_FIRST_PART = (1023 + LOWEST_EXPONENT) * PARTS


@formula
def cell_of(p: float) -> int:
    """The cell of a score from 0 to 1."""
    bits = np.float64(min(p, 1.0 - p)).view(np.int64)
    depth = min(max(int(bits >> _SPARE_BITS) - _FIRST_PART + 1, 0), CELLS_PER_SIDE - 1)
    return np.uint32(depth if p < 0.5 else N_CELLS - 1 - depth)  # type: ignore[return-value]
