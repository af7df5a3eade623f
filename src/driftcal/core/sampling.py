"""Sampling weights: a sampled row represents s rows, but has the information of only one.

A sum Σ w·e of errors with weights w = repeats·s has variance Σ w·s·e², where w real rows would give
Σ w·e². Their ratio is Kish's design effect: the factor by which the weights overstate the evidence.
"""

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.checks import MAX_WEIGHT, UNWEIGHTED
from driftcal.core.types import Floats

_MEMORY = 10_000  # Rows. A change in how a stream is sampled is followed within a few times this.


def check_sampling(
    sampling_weight: ArrayLike | None, repeats: Floats, rows: int
) -> tuple[Floats, Floats]:
    """How many rows each row stands for in all, and its sampling weight. Either may be empty."""
    if sampling_weight is None:
        return repeats, UNWEIGHTED
    name, is_shared = "sampling_weight", checks.is_number(sampling_weight)
    sampling = checks.check_weights(sampling_weight, 1 if is_shared else rows, name)
    if (sampling < 1).any():
        advice = "it is 1 over the chance that the row was kept, and so at least 1"
        checks.refuse(name, sampling.squeeze(), int(sampling.argmin()), advice)
    sampling = sampling.repeat(rows) if is_shared else sampling
    weights = repeats * sampling if repeats.size else sampling
    if (weights > MAX_WEIGHT).any():
        advice = f"it may be at most {MAX_WEIGHT:g}"
        checks.refuse(f"(sample_weight × {name})", weights, int(weights.argmax()), advice)
    return weights, sampling


def squared_errors(outcomes: Floats, forecasts: Floats) -> Floats:
    """(y - q)², with a fractional outcome read as a mix of 0s and 1s."""
    return (outcomes - forecasts) ** 2 + outcomes * (1 - outcomes)


def design_effect(weights: Floats, sampling: Floats, squares: Floats) -> float:
    """Σ w·s·e² / Σ w·e². Where no row has any error, every row counts alike."""
    if not sampling.size:
        return 1.0
    shares = weights * squares
    return float(np.average(sampling, weights=shares if shares.any() else weights))


def as_evidence(
    weights: Floats, sampling: Floats, squares: Floats, sums: Floats | None
) -> tuple[Floats, Floats]:
    """Weights over the stream's design effect so far, and the two fading sums that give it.

    Scaling each batch by its own would undo the weights of a batch of one row.
    """
    shares = weights * (squares + 1e-12)
    before = np.zeros(2) if sums is None else sums * np.exp(-weights.size / _MEMORY)
    after = before + np.array([shares @ sampling, shares.sum()])
    return (weights * (after[1] / after[0]) if after[0] else weights), after
