"""The self-tuning binary calibrator."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from driftcal.calibrators.auto.base import NO_STAMPS, SelfTuning, count_outcomes
from driftcal.calibrators.auto.curves import (
    KNOTS,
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
    add_process_noise,
    new_experts,
)
from driftcal.calibrators.auto.filter import new_workspace, observe
from driftcal.calibrators.auto.hedging import blend, new_hedge, note_errors
from driftcal.calibrators.auto.history import (
    age_of,
    begin_batch,
    new_history,
    recall,
    remember,
    stamp_at,
)
from driftcal.calibrators.auto.mixing import (
    add_evidence,
    choose_shares,
    discount_of,
    fade,
    new_mix,
    subtract_reference,
)
from driftcal.calibrators.auto.steps import tapered_step
from driftcal.core import checks, grid
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.checks import UNWEIGHTED
from driftcal.core.grid import N_CELLS, cell_of, interpolate_row_by_row
from driftcal.core.kernels.jit import formula, kernel, with_fixed_types
from driftcal.core.kernels.records import Record, pack
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.mathematics import total_weight, weight_at
from driftcal.core.state.saveable import adding
from driftcal.core.tally import BY_CELL, WEIGHT, Tally, add_row
from driftcal.core.types import Floats, Indices, Ints

_HISTORY_DEPTH = 8
_PATIENCE = 12.0
_PACKED = {"_state", "_experts", "_history", "_mix", "_hedge"}
_FIRST_KNOTS = np.array([0.4, 1.2, 2.2, 3.4, 5.0, 7.5, 11.5, np.log(2**25 - 1)])  # Of version 1.


class AutoCalibrator(SelfTuning, BinaryCalibrator, kind="auto", version=3):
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

    _learned: ClassVar = {"covariances": "_experts.covariances", "curves": "_experts.curves"}
    _constants: ClassVar = {"knots": KNOTS}
    _migrations: ClassVar = {
        1: adding(knots=sorted([*_FIRST_KNOTS, *-_FIRST_KNOTS])),
        2: count_outcomes,
    }

    _scratch = ("_state",)  # The schema covers it, all but its workspace.

    _experts: Experts

    def reset(self) -> None:
        """Forget everything learned."""
        super().reset()
        experts, self._is_trained = new_experts(), False
        self._state, (self._experts, self._history, self._mix, self._hedge, *_) = pack(
            experts=experts,
            history=new_history(experts.curves, _HISTORY_DEPTH),
            mix=new_mix(START),
            hedge=new_hedge(START, 1),
            points=new_points(N_CELLS),
            work=new_workspace(N_CELLS),
            scratch=_new_scratch(),
        )

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A user's subclass is copied by its attributes, which parts the views from the record."""
        AutoCalibrator.reset(self)
        self._state[...] = attributes["_state"]
        vars(self).update({name: attributes[name] for name in attributes.keys() - _PACKED})

    def learn_tally(self, tally: Tally, as_of: int | None = None) -> None:
        """Learn a whole tally as one step, at a cost that does not depend on its rows.

        A tally has no order within it, so keep one shorter than the drift that should be followed.
        """
        if not isinstance(tally, Tally):
            raise TypeError(f"tally is a {type(tally).__name__}: make one with Tally.of(p_raw, y)")
        stamps = self._stamps(None if as_of is None else checks.check_stamps(as_of, 1))
        sums, n_seen = (
            np.column_stack([tally.weight, tally.positives, tally.score_sum]),
            self._n_seen,
        )
        with self._learning:
            if sums.any():
                issued = int(stamps[0]) if stamps.size else n_seen
                _learn_sums(self._state, sums, issued, n_seen, n_seen + tally.n_rows)
                self._is_trained = True
            self._n_seen += tally.n_rows

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable table of 187 points."""
        if not self._is_trained:
            return shapes.IDENTITY
        return shapes.GridMap(grid.EDGES, self._table())

    def _table(self) -> Floats:
        return tabulate(self._experts.curves, self._hedge.issued_shares, 0, N_CELLS)

    def _forecast(self, scores: Floats) -> Floats:
        if not (self._is_trained and scores.size):
            return scores.copy()
        forecasts = np.empty(len(scores))
        if len(scores) < grid.BULK:
            _forecast_rows(self._state, forecasts, scores)
        else:
            grid.interpolate_on_grid(forecasts, scores, self._table())
        return forecasts

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        self._update(scores, outcomes, weights, self._stamps(as_of))

    def _forecast_and_learn(
        self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None
    ) -> Floats:
        if weights is not UNWEIGHTED or as_of is not None or not self._is_trained:
            return super()._forecast_and_learn(scores, outcomes, weights, as_of)
        forecasts = self._forecast(scores)
        _learn_rows(self._state, scores, outcomes, weights, NO_STAMPS, self._n_seen)
        return forecasts

    def _learn_in_order(
        self, scores: Floats, outcomes: Floats, weights: Floats, stamps: Ints
    ) -> None:
        _learn_rows(self._state, scores, outcomes, weights, stamps, self._n_seen)


class _Scratch(NamedTuple):
    """Workspace for one step, so that learning allocates next to nothing."""

    sums: Floats  # A tally's sums. They are zero between steps.
    forecasts: Floats
    reference: Floats
    curvature: Floats
    descent: Floats
    errors: Floats
    ends: Ints
    cells: Indices


def _new_scratch() -> _Scratch:
    sums, forecasts = np.zeros(BY_CELL), np.zeros((N_EXPERTS, N_CELLS))
    reference, curvature, descent = np.zeros((3, N_CELLS))
    ends = np.zeros(KNOTS.size, np.int64)
    return _Scratch(
        sums, forecasts, reference, curvature, descent, np.zeros(1), ends, np.zeros(256, np.uint32)
    )


@with_fixed_types
@kernel
def _forecast_rows(state: Record, forecasts: Floats, scores: Floats) -> None:
    """For a few rows. A lone score needs only the two edges of its cell."""
    model: Any = state[0]
    first, last = 0, N_CELLS
    if scores.size == 1:
        first = int(cell_of(scores[0]))
        last = first + 1
    values = tabulate(model.experts.curves, model.hedge.issued_shares, first, last)
    interpolate_row_by_row(forecasts, scores, values)


@with_fixed_types
@formula
def _learn_rows(
    state: Record, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints, n_seen: int
) -> None:
    """Tally the rows a step at a time, in order. A heavy row may straddle steps."""
    model: Any = state[0]
    sums, progress = model.scratch.sums, model.history.progress[0]
    left = batch_weight = total_weight(weights, scores.size)
    lag = begin_batch(model.history, as_of, n_seen, batch_weight)
    row, used, issued = 0, 0.0, n_seen
    while row < scores.size:
        size = tapered_step(left, batch_weight, scores.size, progress["weight"])
        room, first_row = size if size < left else np.inf, row
        if not weights.size:
            row, room = min(row + int(size), scores.size), 0.0
            _tally(sums, model.scratch.cells, scores[first_row:row], outcomes[first_row:row])
        while row < scores.size and room > 0.0:
            rest = weight_at(weights, row) - used
            add_row(sums, cell_of(scores[row]), scores[row], outcomes[row], min(rest, room))
            if rest > room:
                used += room
                break
            row, used, room = row + 1, 0.0, room - rest
        left -= size
        issued = stamp_at(as_of, (first_row + row) // 2, n_seen)
        _step(model, recall(model.history, issued, lag), n_seen + row + (used > 0.0))
    blend(model.hedge, model.mix, STEADY, _PATIENCE, n_seen - issued, n_seen + row)


@formula
def _tally(sums: Floats, cells: Indices, scores: Floats, outcomes: Floats) -> None:
    """Add unweighted rows. In a loop of its own, finding their cells vectorises."""
    for start in range(0, scores.size, cells.size):
        some, theirs = scores[start : start + cells.size], outcomes[start:]
        for row in range(some.size):
            cells[row] = cell_of(some[row])
        for row in range(some.size):
            add_row(sums, cells[row], some[row], theirs[row], 1.0)


@formula
def _learn_sums(state: Record, sums: Floats, as_of: int, n_seen: int, rows_seen: int) -> None:
    """A tally that outweighs all before it is learned in growing parts, so the mix has evidence."""
    model: Any = state[0]
    left = whole = total_weight(sums[:, WEIGHT], N_CELLS)
    while left > 0.0:
        size = max(model.history.progress[0]["weight"], whole / 16)
        size = left if left < 2 * size or size == 0.0 else size
        left -= size
        for cell in range(N_CELLS):
            for column in range(sums.shape[1]):
                model.scratch.sums[cell, column] = sums[cell, column] * (size / whole)
        _step(model, recall(model.history, as_of, np.inf), rows_seen)
    blend(model.hedge, model.mix, STEADY, _PATIENCE, n_seen - as_of, rows_seen)


@formula
def _step(model: Any, past: int, rows_seen: int) -> None:
    """Score the experts as they were in slot `past`, then update them with the scratch tally."""
    experts, points, work = model.experts, model.points, model.work
    n, weight = take_points(points, model.scratch.sums)
    if n == 0:
        return
    _score_experts(model, past, n, weight)
    # A step's rows are seen at its middle, so the time since the last is half of each.
    elapsed = (model.history.progress[0]["last_weight"] + weight) / 2
    for expert in range(1, N_EXPERTS):
        mean, covariance = experts.means[expert], experts.covariances[expert]
        level, shape = LEVEL_RATES[expert] * elapsed, SHAPE_RATES[expert] * elapsed
        add_process_noise(covariance, level, shape, work.step, work.descent)
        observe(mean, covariance, points, n, weight, work)
        make_increasing(experts.curves[expert], mean, covariance, work.step, model.scratch.ends)
    remember(model.history, experts.curves, rows_seen, weight)


@formula
def _score_experts(model: Any, past: int, n: int, weight: float) -> None:
    """Near q, log loss has curvature n / v and descent (positives - n·q) / v, with v = q(1 - q)."""
    points, mix, scratch = model.points, model.mix, model.scratch
    forecasts, q, curvature, descent = (
        scratch.forecasts,
        scratch.reference,
        scratch.curvature,
        scratch.descent,
    )
    for expert in range(N_EXPERTS):
        curve = model.history.snapshots[past, expert]
        forecast_points(forecasts[expert], curve, points.knot, points.share, n)
    subtract_reference(mix, forecasts, q, n)
    scratch.errors[0] = information = positives = 0.0
    for point in range(n):
        variance = q[point] * (1.0 - q[point])
        error = points.positives[point] - points.weight[point] * q[point]
        curvature[point], descent[point] = points.weight[point] / variance, error / variance
        scratch.errors[0] += error
        positives += points.positives[point]
        information += points.weight[point] * variance
    model.hedge.outcomes_seen[0] += weight - positives
    model.hedge.outcomes_seen[1] += positives
    kept = discount_of(information, weight, age_of(model.history, past))
    fade(mix, kept)
    add_evidence(mix, forecasts, curvature, descent, n)
    choose_shares(mix)
    note_errors(model.hedge, scratch.errors, information, weight, kept)
