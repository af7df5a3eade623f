"""The groups of cells in the model, and the prior scale of each part of their effects.

    curve(z) + source + Σ columns + Σ pairs,  where z is the score's log-odds less a fixed centre.

The curve is a slope within `MAX_SPAN` of the centre, a slope in each tail, and hat functions at
two widths. A row lies between an even knot and an odd one, so each width is two groups.
"""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.maps.context_map import MAX_SPAN
from driftcal.core.types import Floats
from driftcal.live.cells import NO_CELL
from driftcal.live.model.effects import LASTING, N_PARTS, RECENT, SLOPE
from driftcal.live.table import Records

WIDTHS = (1.5, 0.5)  # Between knots, in log-odds.
REACH = 8.0  # Of the knots, either side of the centre.
_KNOTS = 2 * int(REACH / min(WIDTHS)) + 4  # At most, at one width.
CURVE_GROUPS = 2 + 2 * len(WIDTHS)
CURVE_CELLS = NO_CELL + 4 + _KNOTS * len(WIDTHS)

# Each prior is a first scale, and the standard deviation of that.
COMMON, RARE = (0.08, 0.1), (0.02, 0.05)
_ALL_RECENT = dict.fromkeys(range(RECENT, LASTING), RARE)
CURVE = [
    {LASTING: (0.15, 0.1)} | dict.fromkeys(range(RECENT + 1, LASTING), RARE),
    {LASTING: (0.3, 0.1)},
    *({LASTING: (0.08 * width, 0.1)} for width in WIDTHS for _ in range(2)),
]
SOURCE = {LASTING: (0.2, 0.1), SLOPE: RARE}
COLUMN = {LASTING: COMMON, SLOPE: RARE} | _ALL_RECENT
FINE_BINS = {LASTING: COMMON}
PAIR = {LASTING: RARE}


def priors_of(groups: Records, has_curve: bool, is_binary: bool) -> tuple[Floats, Floats]:
    """By group and part, the first scale and its variance. A source's slope needs the curve."""
    kinds = [*CURVE * has_curve, SOURCE]
    for _, second, _, is_fine in groups.tolist():
        kinds.append(PAIR if second >= 0 else FINE_BINS if is_fine else COLUMN)
    priors = np.zeros((2, len(kinds), N_PARTS))
    for g, parts in enumerate(kinds):
        for part, prior in parts.items():
            if part != SLOPE or (has_curve if parts is SOURCE else is_binary):
                priors[:, g, part] = prior
    return priors[0], priors[1] ** 2


@with_fixed_types
@loop_kernel
def write_curve(cells: NDArray[np.int32], x: Floats, z: Floats) -> None:
    """Write the curve's cells and values, in the first groups of each row."""
    for row in range(z.size):
        near = min(max(z[row], -MAX_SPAN), MAX_SPAN)
        cells[row, 0], x[row, 0] = NO_CELL + 1, near
        cells[row, 1], x[row, 1] = (NO_CELL + 2 + (near > 0)) * (z[row] != near), z[row] - near
        for w, width in enumerate(WIDTHS):
            place = min(max(z[row], -REACH), REACH) / width + _KNOTS // 2
            below = int(place)
            for knot in (below, below + 1):
                g = 2 + 2 * w + knot % 2
                cells[row, g], x[row, g] = NO_CELL + 4 + _KNOTS * w + knot, 1 - abs(place - knot)
