"""Settled rows, with their outcomes and weights, ready to be learned and scored."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.checks import UNWEIGHTED
from driftcal.core.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cohorts import Cohorts
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import SILENT, SKIPPED, weight_of
from driftcal.live.table import Records


class Lesson(NamedTuple):
    """Ledger rows in the order issued."""

    rows: Ints
    outcomes: Floats
    weights: Floats  # How many events each stands for, or `UNWEIGHTED`.
    n_dropped: int  # Rows that had no outcome, and so are not here.
    skipped: Ints  # Rows that could not have been heard.
    times: Ints
    versions: Ints


def lesson_of(ledger: Ledger, rows: Ints, is_unheard: Any, silence_is_negative: bool) -> Lesson:
    """The settled rows that count. `is_unheard` marks those that closed behind the feed."""
    kept, skipped, times, versions = np.empty((4, rows.size), np.int64)
    outcomes, weights = np.empty((2, rows.size))
    n, n_skipped, n_dropped, is_weighted = _sort_out(
        kept, outcomes, weights, skipped, ledger.rows, rows, is_unheard, silence_is_negative
    )
    _describe(times, versions, ledger.rows, kept[:n])
    weights = weights[:n] if is_weighted else UNWEIGHTED
    return Lesson(
        kept[:n], outcomes[:n], weights, n_dropped, skipped[:n_skipped], times[:n], versions[:n]
    )


@with_fixed_types
@loop_kernel
def _sort_out(
    kept: Ints,
    outcomes: Floats,
    weights: Floats,
    skipped: Ints,
    rows: Records,
    positions: Ints,
    is_unheard: NDArray[np.bool_],
    silence_is_negative: bool,
) -> tuple[int, int, int, bool]:
    n, n_skipped, n_dropped, is_weighted = 0, 0, 0, False
    for i, position in enumerate(positions):
        row = rows[position]
        if is_unheard[i] or row["flags"] & SKIPPED:
            skipped[n_skipped] = position
            n_skipped += 1
        elif row["propensity"] and row["outcome"] == SILENT and not silence_is_negative:
            n_dropped += 1
        elif row["propensity"]:
            kept[n], outcomes[n] = position, max(row["outcome"], 0.0)
            weights[n] = weight_of(row, row["propensity"])
            is_weighted |= weights[n] != 1.0 or row["sampling_weight"] != 1.0
            n += 1
    return n, n_skipped, n_dropped, is_weighted


@with_fixed_types
@loop_kernel
def _describe(times: Ints, versions: Ints, rows: Records, positions: Ints) -> None:
    for i, position in enumerate(positions):
        times[i], versions[i] = rows[position]["time"], rows[position]["version"]


def worth_of_all(cohorts: Cohorts) -> float:
    """`worth_of` for all the cohorts together."""
    return _worth_of_all(cohorts.records, cohorts.active)


@with_fixed_types
@formula
def _worth_of_all(cohorts: Records, active: Ints) -> float:
    information = noise = 0.0
    for slot in active:
        information, noise = (
            information + cohorts[slot]["information"],
            noise + cohorts[slot]["noise"],
        )
    return min(information / noise, 1.0) if noise > 0 else 1.0
