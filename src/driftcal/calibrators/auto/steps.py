"""Cutting a batch into steps by weight, so that a weight and as many repeats are cut alike."""

import numpy as np

from driftcal.core.kernels.jit import formula

BLOCK = 2048.0
"""A batch heavier than this is learned as if it had come in equal batches of at most this."""

HEAVY = 8.0
"""Rows whose mean weight is over this are no longer learned exactly as their repeats would be."""

_FIRST = 8.0
_LAST = 16.0
_TAPER = 4.0


@formula
def even_step(left: float, batch_weight: float, rows: int, learned: float) -> float:
    """The weight of the next step, when `left` of the batch remains and `learned` came before.

    A step adds at most half to what has been learned, so that a young mix gets evidence. Blocks
    grow where rows are so heavy that there would be a step for every few of them.
    """
    block = max(BLOCK, batch_weight / (16 + rows / 256))
    young = max(_FIRST, np.floor(max(learned / 2, batch_weight / 1e6)))
    return float(min(min(left, young), np.ceil(left / np.ceil(left / block))))


@formula
def tapered_step(left: float, batch_weight: float, rows: int, learned: float) -> float:
    """As `even_step`, but a short batch ends in ever shorter steps, for the short memories.

    A batch that is scored step by step does not taper: that would leave the experts with a higher
    variance than any at which the mix has scored them.
    """
    last = max(_LAST, batch_weight / _TAPER**2)
    step = even_step(left, batch_weight, rows, learned)
    if left <= 2 * last or batch_weight > min(BLOCK, learned):
        return step
    return float(min(step, left - np.floor(max(left / _TAPER, last))))


@formula
def fastest_drift(batch_weight: float, rows: int) -> float:
    """A limit on the drift rate of row-by-row experts, for a memory of about an eighth of a batch.

    An expert is scored once a batch. With a memory of a few rows it would be scored on a few lucky
    or unlucky states, and then forecast the whole next batch from another. So a heavy row counts as
    one, however many events it stands for.
    """
    row_weight = batch_weight / rows if batch_weight > HEAVY * rows else 1.0
    return 10.0 / (min(batch_weight, BLOCK * row_weight) / 8 + 1.0) ** 2
