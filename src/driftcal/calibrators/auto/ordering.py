"""Batches whose rows are not in the order in which the events happened."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints

_HEAVY = 8.0
_DEALT_ROWS, _DEALT_NUMBERS, _FEWEST_ROUNDS = 4096, 2**23, 16
_SHORT_DELAY = 64


class Batch(NamedTuple):
    """Checked rows. `weights` may be empty, and `as_of` empty or one for all."""

    scores: Floats
    outcomes: NDArray[Any]
    weights: Floats
    as_of: Ints

    def take(self, rows: Ints) -> "Batch":
        """The rows at these positions."""
        scores, outcomes, weights, as_of = self
        weights = weights[rows] if weights.size else weights
        return Batch(
            scores[rows], outcomes[rows], weights, as_of[rows] if as_of.size > 1 else as_of
        )


def by_delay(batch: Batch, n_seen: int) -> Iterator[Batch]:
    """The rows in the order of their forecasts, in runs whose delays are within a factor of two."""
    longest, shortest = n_seen - batch.as_of.min(), n_seen - batch.as_of.max()
    if longest <= 2 * shortest + _SHORT_DELAY:
        yield batch
        return
    order = np.argsort(batch.as_of, kind="stable")
    _, doublings = np.frexp(n_seen - batch.as_of[order] + _SHORT_DELAY)
    for rows in np.split(order, np.flatnonzero(np.diff(doublings)) + 1):
        yield batch.take(rows)


def dealt(batch: Batch) -> Batch:
    """Deal grouped counts out in rounds, and leave any other batch as it is.

    As consecutive repeats, 700 negatives and then 300 positives of one score would be a change in
    the world. Heavy rows that share scores, yet never a score and an outcome, come from a group-by.
    """
    rows, mean_weight = len(batch.scores), batch.weights.mean()
    if mean_weight <= _HEAVY:
        return batch
    table = np.column_stack([batch.scores, batch.outcomes])
    if not len(np.unique(batch.scores, axis=0)) < len(np.unique(table, axis=0)) == rows:
        return batch
    wanted = min(mean_weight, max(_DEALT_ROWS / rows, _FEWEST_ROUNDS), _DEALT_NUMBERS / table.size)
    rounds = max(int(wanted), 1)
    return batch._replace(weights=batch.weights / rounds).take(np.tile(np.arange(rows), rounds))
