"""Each method's sums over groups of rows: stretches of time, values of context and classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import kernel
from driftcal.core.mathematics import weight_at
from driftcal.core.types import Floats, Ints
from driftcal.metrics.scores import ScoredRows

MAX_BLOCKS = 512
MAX_VALUES = 10_000
OTHER_VALUES = "(all others)"

_VALUE_BLOCKS = 32
_DIGITS = 3  # To which numbers are rounded down.

FIELDS = "weight", "observed", "expected", "squared_error", "log_loss"
SUMS = np.dtype([(field, float) for field in FIELDS])
"""One method's weighted sums over one group of rows.

`squared_error` includes the y·(1 - y) that `count_ratio` needs, which cancels between methods.
"""

WEIGHT, OBSERVED, EXPECTED, SQUARED_ERROR = 0, 1, 2, 4
"""A breakdown's sums. The last two are of the raw score, and the first method's follow each."""

Sums = NDArray[np.void]


def joined(sums: Sums, starts: Ints) -> Sums:
    """The sums over runs of neighbouring groups, given where each run starts."""
    table = np.add.reduceat(sums.view(float).reshape(-1, len(FIELDS)), starts)
    return table.view(SUMS)[:, 0]


class Timeline:
    """Sums over blocks of consecutive rows. Whenever 512 blocks are full, they join in pairs."""

    def __init__(self, methods: Sequence[str]) -> None:
        self._sums = {name: np.zeros(MAX_BLOCKS, SUMS) for name in methods}
        self._n_rows, self._block_rows = 0, 1
        self._times: NDArray[Any] | None = None

    @property
    def _n_blocks(self) -> int:
        return -(-self._n_rows // self._block_rows)

    def blocks(self, method: str) -> Sums:
        """A method's sums over each block. The last block may be short."""
        return self._sums[method][: self._n_blocks]

    @property
    def edges(self) -> Ints:
        """The row at which each block starts, and then the number of rows."""
        return np.append(np.arange(self._n_blocks) * self._block_rows, self._n_rows)

    @property
    def times(self) -> NDArray[Any] | None:
        """The time at which each block starts, and then the last time; None without times."""
        return None if self._times is None else self._times[: self._n_blocks + 1]

    def moment_of(self, row: float) -> float:
        """About when a row came, with dates as seconds since 1970. Without times, the row."""
        if (times := self.times) is None:
            return float(row)
        seconds = times.astype(np.int64) / 1e6 if times.dtype.kind == "M" else times
        return float(np.interp(row, self.edges, seconds))

    def add(
        self, scored: Mapping[str, ScoredRows], weights: Floats, times: NDArray[Any] | None
    ) -> None:
        """Add the next rows."""
        start, n = 0, len(next(iter(scored.values())).outcomes)
        while start < n:
            if self._n_rows == MAX_BLOCKS * self._block_rows:
                self._join_pairs()
            count = min(n - start, MAX_BLOCKS * self._block_rows - self._n_rows)
            blocks = np.arange(self._n_rows, self._n_rows + count) // self._block_rows
            for name, rows in scored.items():
                _add_to_groups(self._sums[name], blocks, start, *rows, weights)
            if times is not None:
                self._add_times(times[start : start + count])
            self._n_rows += count
            start += count

    def _add_times(self, times: NDArray[Any]) -> None:
        if self._times is None:
            self._times = np.empty(MAX_BLOCKS + 1, "M8[us]" if times.dtype.kind == "M" else float)
        block_starts = times[-self._n_rows % self._block_rows :: self._block_rows]
        end = self._n_blocks + block_starts.size
        self._times[self._n_blocks : end], self._times[end] = block_starts, times[-1]

    def _join_pairs(self) -> None:
        half = MAX_BLOCKS // 2
        for sums in self._sums.values():
            sums[:half], sums[half:] = joined(sums, np.arange(0, MAX_BLOCKS, 2)), 0
        if self._times is not None:
            self._times[: half + 1] = self._times[::2]
        self._block_rows *= 2


class Blocks:
    """Sums of any shape over blocks of consecutive rows, which join in pairs as a timeline's do."""

    def __init__(self, most: int, *shape: int) -> None:
        self._sums = np.zeros((most, *shape))
        self._n_rows, self._block_rows = 0, 1

    @property
    def sums(self) -> Floats:
        """By block. The last may be short."""
        return self._sums[: -(-self._n_rows // self._block_rows)]

    @property
    def edges(self) -> Ints:
        """The row at which each block starts, and then the number of rows."""
        return np.append(np.arange(0, self._n_rows, self._block_rows), self._n_rows)

    def _place(self, n_rows: int) -> Ints:
        """Make room for the next rows, and return each one's block."""
        start, self._n_rows = self._n_rows, self._n_rows + n_rows
        while self._n_rows > len(self._sums) * self._block_rows:
            pairs = self._sums[::2] + self._sums[1::2]
            self._sums = np.concatenate([pairs, np.zeros_like(pairs)])
            self._block_rows *= 2
        return np.arange(start, self._n_rows) // self._block_rows


class Breakdown(Blocks):
    """Sums by block and by value of one column, or by class. Values past the 10,000th are pooled.

    Attributes:
        lines: The place of each value, which is text or else a number to three digits.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__(_VALUE_BLOCKS, len(names), SQUARED_ERROR + 2)
        self.lines: dict[Any, int] = {name: line for line, name in enumerate(names)}

    def add(
        self, values: NDArray[Any], raw: ScoredRows, calibrated: ScoredRows, weights: Floats
    ) -> None:
        """Add the next rows."""
        listed, known = (_rounded(values) if values.dtype == float else values).tolist(), self.lines
        lines = {}
        for value in dict.fromkeys(listed):
            fits = value in known or len(known) < MAX_VALUES
            lines[value] = known.setdefault(value if fits else OTHER_VALUES, len(known))
        if (n_new := len(known) - self._sums.shape[1]) > 0:
            self._sums = np.pad(self._sums, [(0, 0), (0, max(n_new, len(known) // 4)), (0, 0)])
        blocks, own = self._place(len(listed)), np.fromiter(map(lines.get, listed), np.int64)
        for side, (y, q, _, squares) in enumerate((raw, calibrated)):
            _add_to_values(self._sums, blocks, own, side, y, q, squares, weights)

    def add_classes(self, classes: Ints, raw: Floats, calibrated: Floats, weights: Floats) -> None:
        """Add multiclass rows to every class's sums against the rest."""
        blocks = self._place(classes.size)
        _add_to_classes(self._sums, blocks, classes, raw, calibrated, weights)


def _rounded(values: Floats) -> Floats:
    """A missing number becomes minus infinity, which equals itself."""
    sizes = np.abs(np.nan_to_num(values)).clip(1e-100, 1e100)
    units = 10.0 ** (np.floor(np.log10(sizes)) + 1 - _DIGITS)
    rounded = np.floor(values.clip(-1e100, 1e100) / units + 1e-9) * units
    return np.where(np.isnan(values), -np.inf, rounded)


@kernel
def _add_to_groups(
    groups: Sums,
    lines: Ints,
    start: int,
    outcomes: Floats,
    forecasts: Floats,
    log_losses: Floats,
    squared_errors: Floats,
    weights: Floats,
) -> None:
    """Add the rows from `start` on, in order, each to its line of `groups`."""
    for offset in range(lines.size):
        row, sums = start + offset, groups[lines[offset]]
        y, weight = outcomes[row], weight_at(weights, row)
        sums["weight"] += weight
        sums["observed"] += weight * y
        sums["expected"] += weight * forecasts[row]
        sums["squared_error"] += weight * (squared_errors[row] + y * (1.0 - y))
        sums["log_loss"] += weight * log_losses[row]


@kernel
def _add_to_values(
    sums: Floats,
    blocks: Ints,
    lines: Ints,
    side: int,
    outcomes: Floats,
    forecasts: Floats,
    squared_errors: Floats,
    weights: Floats,
) -> None:
    for row in range(lines.size):
        own, y, weight = sums[blocks[row], lines[row]], outcomes[row], weight_at(weights, row)
        own[side] += weight * y if side == OBSERVED else weight
        own[EXPECTED + side] += weight * forecasts[row]
        own[SQUARED_ERROR + side] += weight * (squared_errors[row] + y * (1.0 - y))


@kernel
def _add_to_classes(
    sums: Floats, blocks: Ints, classes: Ints, raw: Floats, calibrated: Floats, weights: Floats
) -> None:
    for row in range(classes.size):
        weight = weight_at(weights, row)
        for k in range(raw.shape[1]):
            own, y = sums[blocks[row], k], k == classes[row]
            own[WEIGHT] += weight
            own[OBSERVED] += weight * y
            for side, q in enumerate((raw[row, k], calibrated[row, k])):
                own[EXPECTED + side] += weight * q
                own[SQUARED_ERROR + side] += weight * (q - y) ** 2
