"""The grid in Spark SQL, exactly, and in code short enough for the JVM to compile.

Spark can neither read a float's bits nor take a quick logarithm. But the grid repeats with each
doubling, so one small table covers any six doublings once the score is scaled by a power of two.
"""

import numpy as np

from driftcal.core.frozen import FrozenMap
from driftcal.core.grid import CELLS_PER_SIDE, EDGES, LOWEST_EXPONENT, N_CELLS, PARTS
from driftcal.core.types import Floats
from driftcal.integrations.sql.dialects import Spark

_DOUBLINGS = 6
_FINEST = 2.0**LOWEST_EXPONENT / PARTS
_LOWEST_CELLS = np.searchsorted(EDGES, np.arange(PARTS << _DOUBLINGS) * _FINEST, side="right") - 1


def cell_of(p: str) -> str:
    """The cell of a double, or NULL unless it is from 0 to 1."""
    mirrored = f"greatest({N_CELLS - 1} - {_cell_below_half(f'(1 - {p})')}, {CELLS_PER_SIDE})"
    return (
        f"CASE WHEN {p} >= 0 AND {p} < 0.5D THEN {_cell_below_half(p)} "
        f"WHEN {p} >= 0.5D AND {p} <= 1 THEN {mirrored} END"
    )


def _cell_below_half(s: str) -> str:
    table = Spark.array(_LOWEST_CELLS, "INT")

    def look_up(doublings: int) -> str:
        return f"{table}[CAST({s} * {2**-doublings / _FINEST:.0f} AS INT)] + {PARTS * doublings}"

    ranges = " ".join(
        f"WHEN {s} >= {2.0 ** (LOWEST_EXPONENT + doublings)!r}D THEN {look_up(doublings)}"
        for doublings in reversed(range(_DOUBLINGS, -LOWEST_EXPONENT, _DOUBLINGS))
    )
    return f"CASE {ranges} ELSE {look_up(0)} END"


def lines_on_grid(frozen: FrozenMap) -> tuple[Floats, Floats]:
    """The map's value at the start of each cell, and its slope across it."""
    values = frozen.calibrate(EDGES)
    return values[:-1], np.diff(values) / np.diff(EDGES)


def interpolate(p: str, lows: str, slopes: str) -> str:
    """The forecast from two arrays that hold `lines_on_grid`, or NULL for an invalid score."""
    # Outside any CASE, Spark sees that the three are one expression and works it out once.
    cell = cell_of(p)
    return f"({lows}[{cell}] + {slopes}[{cell}] * ({p} - {Spark.array(EDGES)}[{cell}]))"
