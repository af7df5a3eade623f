"""A batch of scores and outcomes, summed over the cells of the grid."""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks, grid
from driftcal.core.grid import cells_of
from driftcal.core.kernels.jit import formula, kernel
from driftcal.core.kernels.lanes import add_to
from driftcal.core.mathematics import weight_at
from driftcal.core.pairing import warn_if_swapped
from driftcal.core.state.saveable import Saveable, State, adding
from driftcal.core.types import Floats

_COLUMNS = ("weight", "positives", "score_sum")
WEIGHT, POSITIVES, SCORE_SUM = range(len(_COLUMNS))
BY_CELL = (grid.N_CELLS, 4)
"""The shape in which kernels keep the sums: a row for each cell, padded to fill a vector."""
_ROUNDING = 1e-6  # Another engine adds in another order, so its sums may overshoot a little.


class Tally(Saveable, kind="tally", version=2):
    """Weight, positives and score sum for each cell of a fixed grid. Immutable.

    Tallies add, so any engine can compute one with a group-by and pass its columns here.

    >>> whole = Tally.of([0.1, 0.7], [0, 1]) + Tally.of([0.7], [0], sample_weight=[3])
    >>> whole.n_rows, float(whole.weight.sum()), float(whole.positives.sum())
    (3, 5.0, 1.0)

    Args:
        weight: For each of the 186 cells, the sum of w.
        positives: The sum of w·y.
        score_sum: The sum of w·p.
        n_rows: How many rows were added up.
    """

    __slots__ = ("_n_rows", "_sums")
    _constants: ClassVar = {"grid": grid.LAYOUT}
    _migrations: ClassVar = {1: adding(grid=[-24, 4])}

    def __init__(
        self, weight: ArrayLike, positives: ArrayLike, score_sum: ArrayLike, n_rows: int
    ) -> None:
        self._n_rows = checks.check_count(n_rows, "n_rows", 0, 2**53)
        self._sums = np.empty((len(_COLUMNS), grid.N_CELLS))
        for sums, name, given in zip(
            self._sums, _COLUMNS, (weight, positives, score_sum), strict=True
        ):
            column = checks.as_floats(given, name)
            if column.shape != sums.shape:
                raise ValueError(f"{name} has shape {column.shape}, not {sums.shape}: one a cell")
            sums[:] = column
        total = self.weight
        _require_between(total, 0.0, checks.MAX_WEIGHT * self._n_rows, "weight")
        _require_between(self.positives, 0.0, total, "positives")
        _require_between(
            self.score_sum, total * grid.EDGES[:-1], total * grid.EDGES[1:], "score_sum"
        )

    @classmethod
    def of(cls, p_raw: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add up rows of raw scores and outcomes."""
        scores, outcomes = checks.check_scores_and_outcomes(p_raw, y)
        weights = checks.check_weights(sample_weight, scores.size)
        warn_if_swapped(scores, outcomes, weights, ("p_raw", "y"))
        sums = np.zeros(BY_CELL)
        _add_rows(sums, scores, outcomes, weights)
        return cls(sums[:, WEIGHT], sums[:, POSITIVES], sums[:, SCORE_SUM], scores.size)

    @property
    def weight(self) -> Floats:
        """The sum of w in each cell."""
        return self._column("weight")

    @property
    def positives(self) -> Floats:
        """The sum of w·y in each cell."""
        return self._column("positives")

    @property
    def score_sum(self) -> Floats:
        """The sum of w·p in each cell."""
        return self._column("score_sum")

    @property
    def n_rows(self) -> int:
        """How many rows were added up, whatever their weights."""
        return self._n_rows

    def _column(self, name: str) -> Floats:
        return np.array(self._sums[_COLUMNS.index(name)])

    def __add__(self, other: "Tally") -> "Tally":
        if not isinstance(other, Tally):
            return NotImplemented
        weight, positives, score_sum = self._sums + other._sums
        return Tally(weight, positives, score_sum, self._n_rows + other._n_rows)

    def __radd__(self, zero: int) -> "Tally":
        """Lets the built-in `sum` add tallies."""
        return self if zero == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tally):
            return NotImplemented
        return self._n_rows == other._n_rows and np.array_equal(self._sums, other._sums)

    def __repr__(self) -> str:
        weight, positives, _ = self._sums.sum(axis=1)
        return f"<Tally of {self._n_rows} rows: weight {weight:g}, positives {positives:g}>"

    def _to_state(self) -> State:
        arrays = {name: self._column(name) for name in _COLUMNS}
        return State(self._kind, {"n_rows": self._n_rows}, arrays)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        weight, positives, score_sum = (state.arrays[name] for name in _COLUMNS)
        return cls(weight, positives, score_sum, state.settings["n_rows"])


def _require_between(sums: Floats, low: Floats | float, high: Floats | float, name: str) -> None:
    slack = np.finfo(np.float64).tiny
    possible = (sums >= 0) & (sums >= low * (1 - _ROUNDING) - slack)
    possible &= sums <= high * (1 + _ROUNDING) + slack
    if not possible.all():
        checks.refuse(name, sums, int(possible.argmin()), "no rows in this cell add up to that")


@formula
def add_row(sums: Floats, cell: int, score: float, outcome: float, weight: float) -> None:
    """Add one row into sums of the shape `BY_CELL`."""
    add_to(sums, cell, (weight, weight * outcome, weight * score, 0.0))


@kernel
def _add_rows(sums: Floats, scores: Floats, outcomes: Floats, weights: Floats) -> None:
    cells = cells_of(scores)
    for row in range(scores.size):
        add_row(sums, cells[row], scores[row], outcomes[row], weight_at(weights, row))
