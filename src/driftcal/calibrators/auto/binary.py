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
    START,
    STEADY,
    Experts,
    let_drift,
    new_experts,
)
from driftcal.calibrators.auto.filter import new_workspace, observe
from driftcal.calibrators.auto.hedging import Hedge, blend, new_hedge, note_errors
from driftcal.calibrators.auto.history import (
    History,
    age_of,
    begin_batch,
    new_history,
    recall,
    remember,
    stamp_at,
)
from driftcal.calibrators.auto.mixing import (
    Mix,
    add_evidence,
    choose_shares,
    depart,
    fade,
    kept_after,
    new_mix,
)
from driftcal.calibrators.auto.steps import tapered_step
from driftcal.core import checks, grid, maps
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.frozen import FrozenMap
from driftcal.core.grid import N_CELLS, cell_of, cells_of, interpolate_on_grid
from driftcal.core.jit import kernel, with_fixed_types
from driftcal.core.mathematics import total_weight, weight_at
from driftcal.core.tally import WEIGHT, Tally, add_row
from driftcal.core.types import Floats, Ints

_HISTORY_DEPTH = 8


class AutoCalibrator(SelfTuning, BinaryCalibrator, kind="auto"):
    """Calibrates a binary classifier under drift, with nothing to tune.

    It runs ten experts, from "leave the scores alone" to "trust only the last few rows", and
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
        self._experts, self._mix, self._is_trained = new_experts(), new_mix(START), False
        self._hedge = new_hedge(START, 1)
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
            issued = int(stamps[0]) if stamps.size else n_seen
            _learn_sums(*self._parts(), sums, issued, n_seen, n_seen + tally.n_rows)
            self._is_trained = True
        self._n_seen += tally.n_rows

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable table of 187 points."""
        if not self._is_trained:
            return maps.IDENTITY
        return maps.GridMap(
            grid.EDGES, tabulate(self._experts.curves, self._hedge.issued_shares, 0, N_CELLS)
        )

    def _forecast(self, scores: Floats) -> Floats:
        if not (self._is_trained and scores.size):
            return scores.copy()
        forecasts = np.empty(scores.size)
        _forecast_rows(forecasts, scores, self._experts.curves, self._hedge.issued_shares)
        return forecasts

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        self._teach(_learn_rows, scores, outcomes, weights, self._stamps(as_of))


@with_fixed_types
@kernel
def _forecast_rows(forecasts: Floats, scores: Floats, curves: Floats, shares: Floats) -> None:
    """A lone score needs only the two edges of its cell."""
    first, last = 0, N_CELLS
    if scores.size == 1:
        first = int(cell_of(scores[0]))
        last = first + 1
    interpolate_on_grid(forecasts, scores, tabulate(curves, shares, first, last))


@with_fixed_types
@kernel
def _learn_rows(
    experts: Experts,
    history: History,
    mix: Mix,
    hedge: Hedge,
    scores: Floats,
    outcomes: Floats,
    weights: Floats,
    as_of: Ints,
    n_seen: int,
) -> None:
    """Tally the rows a step at a time, in order. A heavy row may straddle steps."""
    sums, cells, progress = np.zeros((3, N_CELLS)), cells_of(scores), history.progress[0]
    left = batch_weight = total_weight(weights, scores.size)
    lag = begin_batch(history, as_of, n_seen, batch_weight)
    row, used, issued, points = 0, 0.0, n_seen, new_points(min(scores.size, N_CELLS))
    while row < scores.size:
        size = tapered_step(left, batch_weight, scores.size, progress["weight"])
        room, first_row = size if size < left else np.inf, row
        while row < scores.size and room > 0.0:
            rest = weight_at(weights, row) - used
            if rest > room:
                add_row(sums, cells[row], scores[row], outcomes[row], room)
                used += room
                break
            add_row(sums, cells[row], scores[row], outcomes[row], rest)
            row, used, room = row + 1, 0.0, room - rest
        left -= size
        issued = stamp_at(as_of, (first_row + row) // 2, n_seen)
        past = recall(history, issued, lag)
        _step(experts, history, mix, hedge, sums, points, past, n_seen + row + (used > 0.0))
    blend(hedge, mix, STEADY, n_seen - issued, n_seen + row)


@kernel
def _learn_sums(
    experts: Experts,
    history: History,
    mix: Mix,
    hedge: Hedge,
    sums: Floats,
    as_of: int,
    n_seen: int,
    rows_seen: int,
) -> None:
    """A tally that outweighs all before it is learned in growing parts, so the mix has evidence."""
    part, points = np.empty(sums.shape), new_points(N_CELLS)
    left = whole = total_weight(sums[WEIGHT], N_CELLS)
    while left > 0.0:
        size = max(history.progress[0]["weight"], whole / 16)
        size = left if left < 2 * size or size == 0.0 else size
        left -= size
        for column in range(sums.shape[0]):
            for cell in range(N_CELLS):
                part[column, cell] = sums[column, cell] * (size / whole)
        past = recall(history, as_of, np.inf)
        _step(experts, history, mix, hedge, part, points, past, rows_seen)
    blend(hedge, mix, STEADY, n_seen - as_of, rows_seen)


@kernel
def _step(
    experts: Experts,
    history: History,
    mix: Mix,
    hedge: Hedge,
    sums: Floats,
    points: Points,
    past: int,
    rows_seen: int,
) -> None:
    """Judge the experts as they were in slot `past`, then teach them. Empties `sums`."""
    progress = history.progress[0]
    n, weight = take_points(points, sums)
    if n == 0:
        return
    _judge(history, past, mix, hedge, points, n, weight)
    # A step's rows are seen at its middle, so the time since the last is half of each.
    elapsed = (progress["last_weight"] + weight) / 2
    work, ends = new_workspace(n), np.empty(experts.means.shape[1], np.int64)
    for expert in range(1, N_EXPERTS):
        mean, covariance = experts.means[expert], experts.covariances[expert]
        level, shape = LEVEL_RATES[expert] * elapsed, SHAPE_RATES[expert] * elapsed
        let_drift(covariance, level, shape, work.step, work.pull)
        observe(mean, covariance, points, n, weight, work)
        make_increasing(experts.curves[expert], mean, covariance, work.step, ends)
    remember(history, experts.curves, rows_seen, weight)


@kernel
def _judge(
    history: History, past: int, mix: Mix, hedge: Hedge, points: Points, n: int, weight: float
) -> None:
    """Near q, log loss has curvature n / v and pull (positives - n·q) / v, with v = q(1 - q)."""
    forecasts, q, curvature, pull = np.empty((N_EXPERTS, n)), np.empty(n), np.empty(n), np.empty(n)
    for expert in range(N_EXPERTS):
        curve = history.snapshots[past, expert]
        forecast_points(forecasts[expert], curve, points.knot, points.share, n)
    depart(mix, forecasts, q, n)
    errors, information = np.zeros(1), 0.0
    for point in range(n):
        variance = q[point] * (1.0 - q[point])
        error = points.positives[point] - points.weight[point] * q[point]
        curvature[point], pull[point] = points.weight[point] / variance, error / variance
        errors[0] += error
        information += points.weight[point] * variance
    kept = kept_after(information, weight, age_of(history, past))
    fade(mix, kept)
    add_evidence(mix, forecasts, curvature, pull, n)
    choose_shares(mix)
    note_errors(hedge, errors, information, weight, kept)
