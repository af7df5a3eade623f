"""The self-tuning binary calibrator."""

import numpy as np

from driftcal.calibrators.auto.base import SelfTuning
from driftcal.calibrators.auto.curves import (
    Points,
    forecast_points,
    make_increasing,
    new_points,
    tabulate,
    take_points,
)
from driftcal.calibrators.auto.drift import (
    LEVEL_RATES,
    N_EXPERTS,
    SHAPE_RATES,
    Experts,
    let_drift,
    new_experts,
)
from driftcal.calibrators.auto.filter import new_workspace, observe
from driftcal.calibrators.auto.history import History, new_history, recall, remember
from driftcal.calibrators.auto.mixing import (
    Mix,
    add_evidence,
    choose_shares,
    fade,
    new_mix,
    reference_share,
)
from driftcal.calibrators.auto.steps import BLOCK, block_weight, tapered, while_young
from driftcal.core import checks, grid, maps
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.frozen import FrozenMap
from driftcal.core.grid import N_CELLS, cell_of
from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.maps import interpolate_on_grid
from driftcal.core.mathematics import total_weight, weight_at
from driftcal.core.tally import Tally, add_row
from driftcal.core.types import Floats, Ints

_HISTORY_DEPTH = 8


class AutoCalibrator(SelfTuning, BinaryCalibrator, kind="auto"):
    """Calibrates a binary classifier under drift, with nothing to tune.

    It runs a dozen experts, from "leave the scores alone" to "trust only the last few rows", and
    mixes them by how well each forecast rows it had not yet seen. The map is always increasing.

    >>> calibrator = AutoCalibrator()
    >>> calibrator.calibrate(0.6)
    0.6
    >>> calibrator.learn([0.6] * 1000, [1, 0, 0, 0, 0] * 200)
    >>> round(calibrator.calibrate(0.6), 2)
    0.2
    """

    _experts: Experts

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget everything learned."""
        super().reset()
        self._experts, self._mix, self._is_trained = new_experts(), new_mix(N_EXPERTS), False
        self._history = new_history(self._experts.curves, _HISTORY_DEPTH)

    def learn_tally(self, tally: Tally, as_of: int | None = None) -> None:
        """Learn a whole tally as one step, at a cost that does not depend on its rows.

        A tally has no order within it, so keep one shorter than the drift that should be followed.
        """
        if not isinstance(tally, Tally):
            raise TypeError(f"tally is a {type(tally).__name__}: make one with Tally.of(p_raw, y)")
        stamps = self._stamps(None if as_of is None else checks.check_stamps(as_of, 1))
        sums, n_seen = np.stack([tally.weight, tally.positives, tally.score_sum]), self._n_seen
        if sums.any():
            issued = float(stamps[0] if stamps.size else n_seen)
            _learn_sums(
                self._experts, self._history, self._mix, sums, issued, n_seen + tally.n_rows
            )
            self._is_trained = True
        self._n_seen += tally.n_rows

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable table of 187 points."""
        if not self._is_trained:
            return maps.IDENTITY
        return maps.GridMap(
            grid.EDGES, tabulate(self._experts.curves, self._mix.shares, 0, N_CELLS)
        )

    def _forecast(self, scores: Floats) -> Floats:
        if not (self._is_trained and scores.size):
            return scores.copy()
        forecasts = np.empty(scores.size)
        _forecast_rows(forecasts, scores, self._experts.curves, self._mix.shares)
        return forecasts

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        state, stamps = (self._experts, self._history, self._mix), self._stamps(as_of)
        _learn_rows(*state, scores, outcomes, weights, stamps, self._n_seen)
        self._is_trained = True


@kernel
def _forecast_rows(forecasts: Floats, scores: Floats, curves: Floats, shares: Floats) -> None:
    """A lone score needs only the two edges of its cell."""
    first, last = 0, N_CELLS
    if scores.size == 1:
        first = int(cell_of(scores[0]))
        last = first + 1
    interpolate_on_grid(forecasts, scores, tabulate(curves, shares, first, last))


@kernel
def _learn_rows(
    experts: Experts,
    history: History,
    mix: Mix,
    scores: Floats,
    outcomes: Floats,
    weights: Floats,
    as_of: Ints,
    n_seen: int,
) -> None:
    """Tally the rows a step at a time, in order. A heavy row may straddle steps."""
    sums, progress = np.zeros((3, N_CELLS)), history.progress[0]
    left = batch_weight = total_weight(weights, scores.size)
    block, row, used = block_weight(batch_weight, scores.size), 0, 0.0
    while row < scores.size:
        size = min(
            tapered(left, batch_weight), block, while_young(progress["weight"], batch_weight)
        )
        room, first_row = size if size < left else np.inf, row
        while row < scores.size and room > 0.0:
            rest = weight_at(weights, row) - used
            if rest > room:
                add_row(sums, scores[row], outcomes[row], room)
                used += room
                break
            add_row(sums, scores[row], outcomes[row], rest)
            row, used, room = row + 1, 0.0, room - rest
        left -= size
        if as_of.size:
            issued, weight_known = as_of[min((first_row + row) // 2, as_of.size - 1)], 0.0
        else:
            issued, weight_known = n_seen, progress["weight"] - BLOCK
        past = recall(history, float(issued), weight_known)
        _step(experts, history, mix, sums, past, n_seen + row + (used > 0.0))


@kernel
def _learn_sums(
    experts: Experts, history: History, mix: Mix, sums: Floats, as_of: float, rows_seen: int
) -> None:
    """A tally that outweighs all before it is learned in growing parts, to give the mix evidence."""
    part = np.empty(sums.shape)
    left = whole = total_weight(sums[0], N_CELLS)
    while left > 0.0:
        size = min(left, max(history.progress[0]["weight"], whole / 16))
        left = left - size if left - size > 1e-6 * whole else 0.0
        for column in range(sums.shape[0]):
            for cell in range(N_CELLS):
                part[column, cell] = sums[column, cell] * (size / whole)
        _step(experts, history, mix, part, recall(history, as_of, 0.0), rows_seen)


@kernel
def _step(
    experts: Experts, history: History, mix: Mix, sums: Floats, past: int, rows_seen: int
) -> None:
    """Judge the experts as they were in slot `past`, then teach them. Empties `sums`."""
    points, work, progress = new_points(), new_workspace(), history.progress[0]
    n, weight = take_points(points, sums)
    if n == 0:
        return
    forecasts, curvature, pull = np.empty((N_EXPERTS, n)), np.empty(n), np.empty(n)
    for expert in range(N_EXPERTS):
        curve = history.snapshots[past, expert]
        forecast_points(forecasts[expert], curve, points.knot, points.share, n)
    information = _model_loss(mix, points, forecasts, curvature, pull)
    fade(mix, information, weight, progress["weight"] - history.weight_at[past])
    add_evidence(mix, forecasts, curvature, pull, n)
    choose_shares(mix)

    # A step's rows are seen at its middle, so the time since the last is half of each.
    elapsed, ends = (progress["last_weight"] + weight) / 2, np.empty(work.gain.size, np.int64)
    for expert in range(1, N_EXPERTS):
        mean, covariance = experts.means[expert], experts.covariances[expert]
        level, shape = LEVEL_RATES[expert] * elapsed, SHAPE_RATES[expert] * elapsed
        let_drift(covariance, level, shape, work.gain, work.pull)
        observe(mean, covariance, points, n, weight, work)
        make_increasing(experts.curves[expert], mean, covariance, work.gain, ends)
    remember(history, experts.curves, rows_seen, weight)


@loop_kernel
def _model_loss(
    mix: Mix, points: Points, forecasts: Floats, curvature: Floats, pull: Floats
) -> float:
    """Expand log loss about the mix's forecast q, leaving each expert's departure in `forecasts`.

    curvature = n / (q(1 - q)) and pull = (positives - n·q) / (q(1 - q)). Returns Σ n·q(1 - q).
    """
    q, information = pull, 0.0
    for point in range(q.size):
        q[point] = 0.0
    for expert in range(N_EXPERTS):
        share = reference_share(mix, expert)
        for point in range(q.size):
            q[point] += share * forecasts[expert, point]
    for expert in range(N_EXPERTS):
        for point in range(q.size):
            forecasts[expert, point] -= q[point]
    for point in range(q.size):
        weight, variance = points.weight[point], q[point] * (1.0 - q[point])
        information += weight * variance
        curvature[point] = weight / variance
        pull[point] = (points.positives[point] - weight * q[point]) / variance
    return information
