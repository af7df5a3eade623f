"""Learning from a group-by's counts, whose order is not the order in which things happened.

As consecutive repeats, 700 negatives and then 300 positives of one score would be a change in the
world. So counts are cut into periods, and the rows of each period are interleaved.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.steps import BLOCK, HEAVY
from driftcal.core.checks import all_within
from driftcal.core.grid import N_CELLS, cells_of
from driftcal.core.kernels.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints

_INTERLEAVED_ROWS, _INTERLEAVED_NUMBERS, _FEWEST_ROUNDS = 4096, 2**23, 16
_SAME_SCORE = 1e-6  # Relative. Scores this close differ by rounding.
_GOLDEN = (5**0.5 - 1) / 2


def are_counts(scores: Floats, outcomes: NDArray[Any], weights: Floats) -> bool:
    """Whether rows are heavy, or are weighted and come sorted as no stream of events does."""
    return weights.size > 1 and _are_counts(_levels(scores), np.asarray(outcomes, float), weights)


@with_fixed_types
@loop_kernel
def _are_counts(levels: Floats, outcomes: Floats, weights: Floats) -> bool:
    total = squares = 0.0
    for row in range(weights.size):
        total, squares = total + weights[row], squares + weights[row] * weights[row]
    if all_within(weights, 1.0):
        return False
    if total > HEAVY * weights.size or squares > HEAVY**2 * total:
        return True
    return weights.size >= 32 and (_is_sorted(outcomes) or _is_sorted(levels))


def interleave(
    scores: Floats, outcomes: NDArray[Any], weights: Floats
) -> tuple[Ints, Floats, NDArray[Any], Floats]:
    """Counts as a stream in which each stretch of a period is like the whole of it.

    Returns a row that each new row came from, then the new scores, outcomes and weights.
    """
    rows = np.flatnonzero(weights)
    scores, outcomes, weights = scores[rows], outcomes[rows], weights[rows]
    levels = _levels(scores)
    periods = _periods(levels, outcomes, weights)
    if scores.ndim == 1:  # Binary rows of one cell add up, which leaves no order to matter.
        keys = periods * N_CELLS + cells_of(scores)
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        totals = np.bincount(groups, weights).astype(np.float64)
        scores, outcomes = (np.bincount(groups, weights * c) / totals for c in (scores, outcomes))
        rows, periods, weights = rows[firsts], periods[firsts], totals
        order = np.arange(firsts.size)
    else:
        order = np.lexsort((weights, levels, outcomes, periods))
    n, most = order.size, _INTERLEAVED_NUMBERS / (scores.size + order.size)
    rounds = max(int(min(weights.mean(), max(_INTERLEAVED_ROWS / n, _FEWEST_ROUNDS), most)), 1)
    order = order[np.argsort(np.arange(n) * _GOLDEN % 1)]  # Neighbours end up far apart.
    visits = np.tile(order, rounds)
    visits = visits[periods[visits].argsort(kind="stable")]
    return rows[visits], scores[visits], outcomes[visits], weights[visits] / rounds


def _levels(scores: Floats) -> Floats:
    """One number for each row's scores."""
    if scores.ndim == 1:
        return scores
    levels: Floats = np.exp(scores) @ np.sqrt(np.arange(2, scores.shape[1] + 2))
    return levels


@formula
def _is_sorted(column: Floats) -> bool:
    """Whether a column that has some variety only rises, or only falls."""
    rises, falls, varied = False, False, 0
    for row in range(column.size):
        step = column[row] - column[max(row - 1, 0)]
        rises, falls = rises or step > 0.0, falls or step < 0.0
        if rises and falls:
            return False
        varied += column[row] != column[column.size // 2]
    return varied >= 4


def _periods(levels: Floats, outcomes: NDArray[Any], weights: Floats) -> Ints:
    """Each row's period. Unless the rows show that they are in time order, there is one."""
    distinct, places = np.unique(levels, return_inverse=True)
    score_codes = np.append(0, np.cumsum(np.diff(distinct) > _SAME_SCORE * distinct[1:]))[places]
    outcome_codes = np.unique(outcomes, return_inverse=True)[1]
    pairs, pair_codes = np.unique(score_codes * levels.size + outcome_codes, return_inverse=True)
    # A group-by for each day holds most pairs of score and outcome. Chance repeats one far sooner.
    days = _runs_without_repeats(pair_codes)
    is_daily = levels.size / (days[-1] + 1) >= min(0.9 * pairs.size, 8 + pairs.size / 3)
    if days[-1] and is_daily:
        return days
    blocks = np.arange(levels.size) * int(np.ceil(levels.size / BLOCK)) // levels.size
    errors = weights * (outcomes - np.average(outcomes, weights=weights))
    drifts = (np.bincount(blocks, errors) ** 2 > 16 * np.bincount(blocks, errors**2)).any()
    return blocks if drifts and all(map(_is_mixed, (levels, outcomes, weights))) else 0 * blocks


def _is_mixed(column: NDArray[Any]) -> bool:
    """Whether a column crosses its mean at least a quarter as often as it would if shuffled."""
    above = column > column.mean()
    return bool(np.count_nonzero(np.diff(above)) >= above.sum() * (1 - above.mean()) / 2)


@kernel
def _runs_without_repeats(codes: Ints) -> Ints:
    """Number the runs of rows, each as long as it can be with no code twice."""
    runs, seen_in, run = np.empty_like(codes), np.full(codes.size, -1), 0
    for row in range(codes.size):
        run += seen_in[codes[row]] == run
        runs[row] = seen_in[codes[row]] = run
    return runs
