"""Telling grouped counts from events in time order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.steps import HEAVY
from driftcal.core.jit import kernel
from driftcal.core.types import Floats, Ints

_DEALT_ROWS, _DEALT_NUMBERS, _FEWEST_ROUNDS = 4096, 2**23, 16


def deal(scores: Floats, outcomes: NDArray[Any], weights: Floats) -> tuple[Ints, Floats] | None:
    """If the weights are counts, several visits to each row, and the weight of each; else None.

    As consecutive repeats, 700 negatives and then 300 positives of one score would be a change in
    the world. Heavy rows that share a score come from a group-by, and are interleaved. Where a
    score and an outcome come again, the next group-by begins, such as the next day's. Each holds
    most of the batch's pairs of score and outcome, whereas events repeat a pair far sooner.
    """
    rows, mean_weight = len(scores), weights.mean()
    most = _DEALT_NUMBERS / (scores.size + rows)
    rounds = int(min(mean_weight, max(_DEALT_ROWS / rows, _FEWEST_ROUNDS), most))
    if mean_weight <= HEAVY or rounds < 2:
        return None
    score_codes = np.unique(scores, axis=0, return_inverse=True)[1].reshape(-1)
    outcome_codes = np.unique(outcomes, return_inverse=True)[1]
    pairs, pair_codes = np.unique(score_codes * rows + outcome_codes, return_inverse=True)
    periods = _periods(pair_codes)
    is_periodic = rows / (periods[-1] + 1) >= pairs.size / 2
    if not is_periodic or np.unique(periods * rows + score_codes).size == rows:
        return None
    visits = np.tile(periods, rounds).argsort(kind="stable") % rows
    return visits, weights[visits] / rounds


@kernel
def _periods(codes: Ints) -> Ints:
    """Number the runs of rows, each as long as it can be with no code twice."""
    periods, seen_in, period = np.empty_like(codes), np.full(codes.size, -1), 0
    for row in range(codes.size):
        period += seen_in[codes[row]] == period
        periods[row] = seen_in[codes[row]] = period
    return periods
