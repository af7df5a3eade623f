"""What one cell adds to the log-odds, and how that is kept from period to period.

    effect = lasting + Σ recent + own + slope·(centred score)

Each part has a Gaussian posterior. The recent parts revert to 0, each with its own memory. The
lasting part and the slope are kept as the data's precision I and precision-weighted mean S, so that
their prior scale can change at any time: mean = S / (I + 1 / scale²).

A group's scales suit its usual cell. The `own` part is for one that is plainly unlike the rest: it
has no variance until the cell's recent errors are too large for chance, and then may jump. It also
holds whatever the cell inherited.
"""

import numpy as np

from driftcal.core.kernels.jit import formula
from driftcal.core.mathematics import exp
from driftcal.core.types import Floats

MEMORIES = np.array([2.0, 16.0, 128.0, 1024.0])  # In hours.
RECENT = 0  # The first of those parts.
LASTING, SLOPE, OWN, ERRORS = range(MEMORIES.size, MEMORIES.size + 4)
N_PARTS = ERRORS + 1
MEAN, VARIANCE = range(2)
WEIGHTED_MEAN, PRECISION = range(2)

JUMP_THRESHOLD = 14.0  # A squared z-score.
JUMP_VARIANCE = 0.5**2
ERROR_MEMORY = 2.0  # In windows.


@formula
def age(parts: Floats, scales: Floats, hours: float, windows: float) -> None:
    """Let time pass over one cell's parts. Before any evidence, that time is infinite."""
    for m in range(MEMORIES.size):
        if scales[m]:
            kept, own = exp(-hours / MEMORIES[m]), parts[RECENT + m]
            own[MEAN] *= kept
            own[VARIANCE] = scales[m] ** 2 + kept * kept * (own[VARIANCE] - scales[m] ** 2)
    kept = 1.0 / (1.0 + windows / ERROR_MEMORY)
    parts[ERRORS, WEIGHTED_MEAN] *= kept
    parts[ERRORS, PRECISION] *= kept


@formula
def posterior(parts: Floats, scales: Floats, part: int) -> tuple[float, float]:
    """The mean and the variance of one part."""
    if part != LASTING and part != SLOPE:
        return parts[part, MEAN], parts[part, VARIANCE]
    variance = scales[part] ** 2 / (1.0 + scales[part] ** 2 * parts[part, PRECISION])
    return parts[part, WEIGHTED_MEAN] * variance, variance


@formula
def shift_of(parts: Floats, scales: Floats) -> tuple[float, float]:
    """The mean and the variance of all parts but the slope."""
    mean, variance = posterior(parts, scales, LASTING)
    for part in range(LASTING):
        mean, variance = mean + parts[part, MEAN], variance + parts[part, VARIANCE]
    return mean + parts[OWN, MEAN], variance + parts[OWN, VARIANCE]


@formula
def absorb(parts: Floats, scales: Floats, part: int, error: float, information: float) -> float:
    """Update one part, given the cell's error and information net of its own uncertainty.

    Returns the derivative of the part's former mean by its scale.
    """
    mean, variance = posterior(parts, scales, part)
    if part != LASTING and part != SLOPE:
        parts[part, MEAN] += variance * error
        parts[part, VARIANCE] -= variance * variance * information
    else:
        others = 1.0 / max(1.0 - variance * information, 1e-9)
        parts[part, WEIGHTED_MEAN] += (error + information * mean) * others
        parts[part, PRECISION] += information * others
    scale: float = scales[part]
    return 2.0 * mean * min(variance, scale**2) / (scale**3 + 1e-300)


@formula
def allow_jump(parts: Floats, error: float, information: float) -> None:
    """Add to a cell's recent errors, and let it jump if they pass Bernstein's bound."""
    total, precision = parts[ERRORS, WEIGHTED_MEAN] + error, parts[ERRORS, PRECISION] + information
    if total * total > JUMP_THRESHOLD * (precision + abs(total) / 3.0 + 1.0):
        parts[OWN, VARIANCE], total, precision = max(parts[OWN, VARIANCE], JUMP_VARIANCE), 0.0, 0.0
    parts[ERRORS, WEIGHTED_MEAN], parts[ERRORS, PRECISION] = total, precision
