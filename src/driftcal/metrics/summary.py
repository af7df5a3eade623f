"""Running metrics of a stream of any length, in constant memory."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks, grid
from driftcal.core.checks import UNWEIGHTED
from driftcal.core.grid import cell_of
from driftcal.core.kernels.jit import kernel
from driftcal.core.mathematics import bucket_of, weight_at
from driftcal.core.sampling import check_sampling, design_effect
from driftcal.core.state.saveable import Saveable, State, adding
from driftcal.core.types import Floats
from driftcal.metrics import bins
from driftcal.metrics.bins import DEFAULT_BINS, EXPECTED, OBSERVED, WEIGHT, add_to_bin
from driftcal.metrics.rows import Rows, check_rows
from driftcal.metrics.scores import ScoredRows, score_rows

Result = TypeVar("Result")

# [0, 1] is cut at the edges of both the grid and the ECE's buckets. Cells and buckets both count
# upwards, so their sum numbers the pieces. Above 1/2, a score on an edge is in the cell below it.
_N_PIECES = grid.N_CELLS + DEFAULT_BINS - 1
_EDGES = np.linspace(0, 1, DEFAULT_BINS + 1)
_FIRST_PIECES = [
    bucket + np.searchsorted(grid.EDGES, edge, "right" if edge <= 0.5 else "left") - 1
    for bucket, edge in enumerate(_EDGES[:-1])
]
_BUCKETS = np.searchsorted(_FIRST_PIECES, np.arange(_N_PIECES), "right") - 1
_LOWEST, _HIGHEST = _EDGES[_BUCKETS], np.append(np.nextafter(_EDGES[1:-1], 0), 1)[_BUCKETS]


class RunningSummary(Saveable, kind="running_summary", version=2):
    """Scores of all the forecasts added so far, in 5 KB. Summaries merge with `+`.

    It takes binary or multiclass forecasts, but not both. For multiclass ones, everything but
    `log_loss` and `brier` describes the top label. Means are NaN until there is some weight.

    >>> monday, tuesday = RunningSummary(), RunningSummary()
    >>> monday.add([1], [0.2])
    >>> tuesday.add([0], [0.2])
    >>> both = monday + tuesday
    >>> both.n_rows, round(both.brier, 6), round(both.ece, 6)
    (2, 0.34, 0.3)
    """

    __slots__ = ("_columns", "_log_loss", "_n_rows", "_noise", "_pieces", "_squared_error")
    _constants: ClassVar = {"grid": grid.LAYOUT, "buckets": np.array(DEFAULT_BINS)}
    _migrations: ClassVar = {1: adding(grid=[-24, 4], buckets=20)}

    def __init__(self) -> None:
        self._n_rows = 0
        self._columns = 0  # Of the forecasts: 1 if binary, and 0 before the first row.
        self._log_loss = self._squared_error = 0.0
        self._pieces = bins.empty_bins(_N_PIECES)
        self._noise: Floats | None = None  # The pieces again with weights w·s, if any s is not 1.

    def add(
        self,
        y_true: ArrayLike,
        y_pred: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Add rows, all or nothing."""
        outcomes, forecasts, repeats = check_rows(
            y_true, y_pred, sample_weight, ignore_index=ignore_index
        )
        weights, sampling = check_sampling(sampling_weight, repeats, len(outcomes))
        if outcomes.size:
            columns = forecasts.size // len(outcomes)
            self._add_scored(score_rows(outcomes, forecasts), weights, columns, sampling)

    def _add_scored(
        self, scored: ScoredRows, weights: Floats, columns: int, sampling: Floats = UNWEIGHTED
    ) -> None:
        """`weights` already count the `sampling` weights."""
        self._columns = self._columns_with(columns)
        if self._noise is not None or (sampling > 1).any():
            self._noise = self._noise_so_far().copy()
            noise = weights * sampling if sampling.size else weights
            _add_rows(self._noise, 0.0, 0.0, *scored, noise)
        self._log_loss, self._squared_error = _add_rows(
            self._pieces, self._log_loss, self._squared_error, *scored, weights
        )
        self._n_rows += scored.outcomes.size

    def _noise_so_far(self) -> Floats:
        return self._pieces if self._noise is None else self._noise

    def _columns_with(self, columns: int) -> int:
        if columns and self._columns and columns != self._columns:
            new, old = ("binary" if n == 1 else f"{n}-class" for n in (columns, self._columns))
            raise ValueError(f"cannot add {new} forecasts to a summary of {old} ones")
        return columns or self._columns

    @property
    def n_rows(self) -> int:
        """How many rows were added, whatever their weights."""
        return self._n_rows

    @property
    def n_classes(self) -> int | None:
        """How many classes multiclass forecasts had; otherwise None."""
        return self._columns if self._columns > 1 else None

    @property
    def weight(self) -> float:
        """The sum of the weights."""
        return float(self._pieces[:, WEIGHT].sum())

    @property
    def observed(self) -> float:
        """How many positives there were: the weighted sum of the outcomes."""
        return float(self._pieces[:, OBSERVED].sum())

    @property
    def expected(self) -> float:
        """How many positives were forecast: the weighted sum of the forecasts."""
        return float(self._pieces[:, EXPECTED].sum())

    @property
    def log_loss(self) -> float:
        """`log_loss` of all the rows."""
        return self._log_loss / (self.weight or math.nan)

    @property
    def brier(self) -> float:
        """`brier_score` of all the rows."""
        return self._squared_error / (self.weight or math.nan)

    @property
    def ece(self) -> float:
        """`expected_calibration_error` of all the rows, or `top_label_ece`, with 20 bins."""
        by_bucket = np.add.reduceat(self._pieces, _FIRST_PIECES)
        return bins.mean_gap(by_bucket) if self.weight else math.nan

    def pooled(self) -> Rows:
        """Outcomes, forecasts and weights of at most 205 rows that stand in for all the others.

        Each pools a narrow range of forecasts. Pass them to a calibration metric, as in
        `reliability_curve(*summary.pooled())`. The weights of sampled rows are scaled down to the
        evidence that they hold on the whole; `measure` allows for sampling range by range.
        """
        used = self._pieces[:, WEIGHT] > 0
        weight, observed, _ = self._pieces[used].T
        excess = max(1.0, 2 * self.weight / checks.MAX_WEIGHT)  # Metrics refuse larger weights.
        if self._noise is not None and weight.size:
            (outcomes, forecasts, weights), sampling = self._by_outcome()
            fitted = forecasts * (self.observed / (self.expected or 1.0))
            excess = max(excess, design_effect(weights, sampling, (outcomes - fitted) ** 2))
        return Rows(np.minimum(observed / weight, 1), self._mean_forecasts()[used], weight / excess)

    def measure(self, metric: Callable[..., Result], **options: Any) -> Result:
        """A calibration metric of the pooled rows, as in `summary.measure(calibration_slope)`."""
        if self._noise is None:
            outcomes, forecasts, weights = self.pooled()
            return metric(outcomes, forecasts, sample_weight=weights, **options)
        (outcomes, forecasts, weights), sampling = self._by_outcome()
        repeats = weights / sampling / max(1.0, 2 * self.weight / checks.MAX_WEIGHT)
        return metric(
            outcomes, forecasts, sample_weight=repeats, sampling_weight=sampling, **options
        )

    def _mean_forecasts(self) -> Floats:
        weight, _, expected = self._pieces.T
        # Rounding must not carry a mean forecast across the edge of its bucket.
        means: Floats = np.clip(expected / np.where(weight > 0, weight, 1), _LOWEST, _HIGHEST)
        return means

    def _by_outcome(self) -> tuple[Rows, Floats]:
        """Each piece as a row of positives and a row of negatives, and their sampling weights."""
        weights, noise = (
            np.concatenate([table[:, OBSERVED], table[:, WEIGHT] - table[:, OBSERVED]])
            for table in (self._pieces, self._noise_so_far())
        )
        used = weights > 0
        outcomes, forecasts = np.repeat([1.0, 0.0], _N_PIECES), np.tile(self._mean_forecasts(), 2)
        sampling = np.clip(noise[used] / weights[used], 1, checks.MAX_WEIGHT)
        return Rows(outcomes[used], forecasts[used], weights[used]), sampling

    def __add__(self, other: "RunningSummary") -> "RunningSummary":
        if not isinstance(other, RunningSummary):
            return NotImplemented
        merged = RunningSummary()
        merged._columns = self._columns_with(other._columns)
        for name in ("_n_rows", "_log_loss", "_squared_error", "_pieces"):
            setattr(merged, name, getattr(self, name) + getattr(other, name))
        if self._noise is not None or other._noise is not None:
            merged._noise = self._noise_so_far() + other._noise_so_far()
        return merged

    def __radd__(self, zero: int) -> "RunningSummary":
        """Lets the built-in `sum` add summaries."""
        return self + RunningSummary() if zero == 0 else NotImplemented

    def __repr__(self) -> str:
        scores = f"log loss {self.log_loss:.4g}, Brier {self.brier:.4g}, ECE {self.ece:.4g}"
        return f"<RunningSummary of {self._n_rows} rows: {scores}>"

    def _to_state(self) -> State:
        losses = np.array([self._log_loss, self._squared_error])
        arrays = {"losses": losses, "pieces": self._pieces.copy()}
        if self._noise is not None:
            arrays["noise"] = self._noise.copy()
        return State(self._kind, {"n_rows": self._n_rows, "columns": self._columns}, arrays)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        def sums(name: str, shape: tuple[int, ...]) -> Floats:
            array = state.array(name, np.float64, shape)
            if not (np.isfinite(array) & (array >= 0)).all():
                raise ValueError(f"array {name!r} holds a negative or infinite sum")
            return array

        summary = cls()
        summary._n_rows = checks.check_count(state.settings["n_rows"], "n_rows", 0)
        summary._columns = checks.check_count(state.settings["columns"], "columns", 0)
        summary._log_loss, summary._squared_error = sums("losses", (2,)).tolist()
        summary._pieces = sums("pieces", summary._pieces.shape)
        if "noise" in state.arrays:
            summary._noise = sums("noise", summary._pieces.shape)
        return summary


@kernel
def _add_rows(
    pieces: Floats,
    log_loss: float,
    squared_error: float,
    outcomes: Floats,
    forecasts: Floats,
    log_losses: Floats,
    squared_errors: Floats,
    weights: Floats,
) -> tuple[float, float]:
    """Add rows strictly in order, so that no sum depends on how the rows were batched."""
    for row in range(outcomes.size):
        y, p, weight = outcomes[row], forecasts[row], weight_at(weights, row)
        add_to_bin(pieces, cell_of(p) + bucket_of(p, DEFAULT_BINS), y, p, weight)
        log_loss += weight * log_losses[row]
        squared_error += weight * squared_errors[row]
    return log_loss, squared_error
