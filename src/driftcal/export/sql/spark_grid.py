"""Grid look-ups in Spark SQL: exact, short enough for the JVM to compile, and with few branches."""

import numpy as np

from driftcal.core.grid import EDGES, LOWEST_EXPONENT, N_CELLS, PARTS
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.types import Floats


def cell_of(p: str) -> str:
    """The cell of a double p, with s = min(p, 1 - p), or NULL unless p is from 0 to 1.

    Spark can neither read a float's bits nor take a quick logarithm. But with a = s·(2^52 + 1),
    rounding makes a - a·(1 - 2^-53) exactly the largest power of two that is at most s (Rump's
    "unit in the first place"). The bits below that power count the doublings.
    """
    scale, lowest = 2**-LOWEST_EXPONENT, float(EDGES[1])
    s = _from_nearer_end(p)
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
    """Each cell's intercept and slope in s, which unlike p is never large beside the cell."""
    values, s = frozen.calibrate(EDGES), np.minimum(EDGES, 1 - EDGES)
    slopes = np.diff(values) / np.diff(s)
    return values[:-1] - slopes * s[:-1], slopes


def interpolate(p: str, intercepts: str, slopes: str) -> str:
    """The forecast from two arrays that hold `lines_on_grid`, or NULL for an invalid score."""
    # Outside any CASE, Spark sees that the two cells are one expression and works it out once.
    cell = cell_of(p)
    return f"({intercepts}[{cell}] + {slopes}[{cell}] * {_from_nearer_end(p)})"


def _from_nearer_end(p: str) -> str:
    return f"abs({p} - rint({p}))"
