"""The grid in Spark SQL: exact, short enough for the JVM to compile, and with no branch to miss."""

import numpy as np

from driftcal.core.frozen import FrozenMap
from driftcal.core.grid import EDGES, LOWEST_EXPONENT, N_CELLS, PARTS
from driftcal.core.types import Floats
from driftcal.integrations.sql.dialects import Spark


def cell_of(p: str) -> str:
    """The cell of a double p, with s = min(p, 1 - p), or NULL unless p is from 0 to 1.

    Spark can neither read a float's bits nor take a quick logarithm. But with a = s·(2^52 + 1),
    rounding makes a - a·(1 - 2^-53) exactly the largest power of two that is at most s (Rump's
    "unit in the first place"). The bits below that power count the doublings.
    """
    scale, lowest = 2**-LOWEST_EXPONENT, float(EDGES[1])
    s = f"abs({p} - rint({p}))"
    a = f"{s} * {(2**52 + 1) * scale}D"
    power = f"({a} - {a} * {1 - 2**-53}D)"
    doublings = f"bit_count(floor({power}) - 1)"
    depth = f"{PARTS}D * {doublings} + floor({s} * {PARTS * scale} / {power}) - {PARTS - 1}"
    # rint takes 1/2 to 0, from which its depth is the first cell of the upper side.
    end = f"{N_CELLS - 1} * rint({p})"
    return (
        f"CAST(CASE WHEN {p} >= {lowest}D AND {p} <= {1 - lowest}D THEN abs({depth} - {end}) "
        f"WHEN {p} >= 0 AND {p} <= 1 THEN {end} END AS INT)"
    )


def lines_on_grid(frozen: FrozenMap) -> tuple[Floats, Floats]:
    """The map's value at the start of each cell, and its slope across it."""
    values = frozen.calibrate(EDGES)
    return values[:-1], np.diff(values) / np.diff(EDGES)


def interpolate(p: str, lows: str, slopes: str) -> str:
    """The forecast from two arrays that hold `lines_on_grid`, or NULL for an invalid score."""
    # Outside any CASE, Spark sees that the three are one expression and works it out once.
    cell = cell_of(p)
    return f"({lows}[{cell}] + {slopes}[{cell}] * ({p} - {Spark.array(EDGES)}[{cell}]))"
