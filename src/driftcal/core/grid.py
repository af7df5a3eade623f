"""The one grid on which tallies add up and self-tuning maps are tabled. It is part of the format.

Let s = min(p, 1 - p). Each doubling of s, from 2^-24 up to 1/2, is cut into 4 equal parts, and one
more cell takes s < 2^-24. That gives 93 cells on each side of 1/2, roughly even in log-odds. A
score on an edge belongs to the cell nearer 1/2, and 1/2 itself to the cell above.
"""

import numpy as np

from driftcal.core.kernels.jit import formula, kernel
from driftcal.core.kernels.lanes import WIDTH, load, look_up_pairs, store
from driftcal.core.mathematics import headroom
from driftcal.core.types import Floats, Indices

LOWEST_EXPONENT = -24
PARTS = 4
CELLS_PER_SIDE = 1 + PARTS * (-1 - LOWEST_EXPONENT)
N_CELLS = 2 * CELLS_PER_SIDE
LAYOUT = np.array([LOWEST_EXPONENT, PARTS])
"""What a saved state records of the grid."""

_doublings = 2.0 ** np.arange(LOWEST_EXPONENT, -1)
_lower_edges = np.append(0.0, np.outer(_doublings, 1 + np.arange(PARTS) / PARTS))
EDGES: Floats = np.concatenate([_lower_edges, [0.5], 1 - _lower_edges[::-1]])
EDGES.flags.writeable = False

# A float's exponent and its first two bits of mantissa count these parts for free, and its other
# bits say how far through its part it is.
_OTHER_BITS = np.uint64(50)
_LOWEST = 2.0**LOWEST_EXPONENT
_UNDER_LOWEST, _UNDER_HALF = np.nextafter([_LOWEST, 0.5], 0).tolist()
_FIRST_PART = (1023 + LOWEST_EXPONENT) * PARTS - 1
_OTHER_MASK, _BITS_OF_PARTS = np.uint64(2**50 - 1), np.float64(PARTS).view(np.uint64)

BULK = 256
"""From this many rows up, it is faster to tabulate the line segments first."""

_ROWS_AT_ONCE = 256  # So few that reading the next scores overlaps with the look-ups.


@formula
def _split(s: float) -> tuple[int, float]:
    """How many cells s is from the end of the grid, and its share of the way through the next."""
    bits = np.float64(s).view(np.uint64)
    share = np.uint64(bits & _OTHER_MASK | _BITS_OF_PARTS).view(np.float64) - PARTS
    return int(np.int64(bits >> _OTHER_BITS)) - _FIRST_PART, float(share)


@formula
def cell_of(p: float) -> int:
    """The cell of a score from 0 to 1."""
    depth, _ = _split(min(max(min(p, 1.0 - p), _UNDER_LOWEST), _UNDER_HALF))
    return np.uint32(depth if p < 0.5 else N_CELLS - 1 - depth)  # type: ignore[return-value]


@kernel
def cells_of(scores: Floats) -> Indices:
    """Each score's cell. In a loop of its own this vectorises, and so has no branches to miss."""
    cells = np.empty(scores.size, np.uint32)
    for row in range(scores.size):
        cells[row] = cell_of(scores[row])
    return cells


@formula
def _locate(p: float) -> tuple[int, float]:
    """`_split` for any score. The cell that reaches 0 is squeezed into the part under the rest."""
    s = min(p, 1.0 - p)
    return _split(max(s, s / 8 + _LOWEST * 7 / 8))


@kernel
def interpolate_on_grid(forecasts: Floats, scores: Floats, values: Floats) -> bool:
    """Straight lines between a value at each edge.

    Returns False, unfinished, if a score is not from 0 to 1.
    """
    in_bulk = scores.size // WIDTH * WIDTH if scores.size >= BULK else 0
    return interpolate_row_by_row(forecasts[in_bulk:], scores[in_bulk:], values) and (
        in_bulk == 0 or _interpolate_in_bulk(forecasts, scores[:in_bulk], values)
    )


@kernel
def interpolate_row_by_row(forecasts: Floats, scores: Floats, values: Floats) -> bool:
    """The same, for a few rows. Both halves of the grid run from their end towards 1/2."""
    for row in range(scores.size):
        if headroom(scores[row], 1.0) < 0:
            return False
        depth, share = _locate(scores[row])
        edge, inwards = (depth, 1) if scores[row] < 0.5 else (N_CELLS - depth, -1)
        forecasts[row] = values[edge] + share * (values[edge + inwards] - values[edge])
    return True


@kernel
def _interpolate_in_bulk(forecasts: Floats, scores: Floats, values: Floats) -> bool:
    """First the arithmetic, then look-ups in a table of each line's start and rise."""
    upper = 2 * (CELLS_PER_SIDE + 1)
    places, lines = np.empty(_ROWS_AT_ONCE, np.uint32), np.empty(2 * upper)
    for depth in range(CELLS_PER_SIDE + 1):
        low, high = values[depth], values[N_CELLS - depth]
        lines[2 * depth], lines[2 * depth + 1] = low, values[depth + 1] - low
        lines[upper + 2 * depth] = high
        lines[upper + 2 * depth + 1] = values[N_CELLS - depth - 1] - high
    for first in range(0, scores.size, _ROWS_AT_ONCE):
        some, out, signs = scores[first : first + _ROWS_AT_ONCE], forecasts[first:], 0
        for row in range(some.size):
            p = some[row]
            depth, share = _locate(p)
            places[row], out[row] = 2 * depth + (0 if p < 0.5 else upper), share
            signs |= headroom(p, 1.0)
        if signs < 0:
            return False
        for row in range(0, some.size, WIDTH):
            starts, rises = look_up_pairs(lines, places[row:])
            store(out[row:], starts + load(out[row:]) * rises)
    return True
