"""Telling grouped counts from events in time order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats

_HEAVY = 8.0
_DEALT_ROWS, _DEALT_NUMBERS, _FEWEST_ROUNDS = 4096, 2**23, 16


def rounds_to_deal(scores: Floats, outcomes: NDArray[Any], weights: Floats) -> int:
    """In how many passes over a batch its weights should be learned: 1, unless they are counts.

    As consecutive repeats, 700 negatives and then 300 positives of one score would be a change in
    the world. Heavy rows that share scores, yet never a score and an outcome, come from a group-by.
    """
    rows, mean_weight = len(scores), weights.mean()
    if mean_weight <= _HEAVY:
        return 1
    table = np.column_stack([scores, outcomes])
    if not len(np.unique(scores, axis=0)) < len(np.unique(table, axis=0)) == rows:
        return 1
    rounds = min(mean_weight, max(_DEALT_ROWS / rows, _FEWEST_ROUNDS), _DEALT_NUMBERS / table.size)
    return max(int(rounds), 1)
