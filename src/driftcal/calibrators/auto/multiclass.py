"""The self-tuning multiclass calibrator."""

from typing import ClassVar

import numpy as np

from driftcal.calibrators.auto.base import SelfTuning, count_outcomes
from driftcal.calibrators.auto.hedging import Hedge, blend, burstiness_of, new_hedge, note_errors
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
    IDENTITY,
    Mix,
    add_evidence,
    choose_shares,
    discount_of,
    fade,
    new_mix,
    subtract_reference,
)
from driftcal.calibrators.auto.runs import Runs, count_class, new_runs, tilt_into
from driftcal.calibrators.auto.softmax_filter import (
    BENDS,
    N_EXPERTS,
    SCALE,
    START,
    STEADY,
    TAIL,
    Experts,
    new_experts,
    observe,
    scales_of,
)
from driftcal.calibrators.auto.steps import even_step, fastest_drift
from driftcal.calibrators.repeats import next_repeat
from driftcal.core.calibrator import MulticlassCalibrator
from driftcal.core.kernels.jit import kernel, loop_kernel, with_fixed_types
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.mathematics import MASKED_BELOW, softmax_into, total_weight, weight_at
from driftcal.core.state.saveable import State, adding
from driftcal.core.types import Floats, Ints, Scale

MAX_CLASSES = 50_000
_HISTORY_DEPTH = 4
_PATIENCE = 3.0
_EXACT_REPEATS = 8
_RAW_SHARE = 1e-4  # Always kept, so that a streak of right answers cannot rule a class out.
_ZERO_FLOOR = 1e-7
_INFORMATION_PER_ROW = 0.25
_COLUMNS_AT_ONCE = 256


def _count_runs(state: State) -> State:
    """Version 3 kept no fading counts of the classes. They start empty, which tilts nothing."""
    return adding(**new_runs(state.array("run_errors", np.float64, (None,)).size)._asdict())(state)


class AutoMulticlassCalibrator(SelfTuning, MulticlassCalibrator, kind="auto_multiclass", version=4):
    """Calibrates a multiclass classifier under drift, with nothing to tune.

    It mixes experts that learn a temperature, and a bias for each class, at different speeds. A
    class with a logit of -inf is masked, and gets probability 0. So does a probability of exactly
    0, until such a class comes true: from then on zeros are read as 1e-7.

    >>> calibrator = AutoMulticlassCalibrator()
    >>> calibrator.learn([[4, 0, 0]] * 1000, [0, 1, 0, 2, 0] * 200)
    >>> calibrator.calibrate([4, 0, 0]).round(1)
    array([0.6, 0.2, 0.2])
    """

    _learned: ClassVar = {
        "floor": "_floor",
        "variances": "_experts.variances",
        "recent": "_runs.recent",
        "usual": "_runs.usual",
    }
    _constants: ClassVar = {"bends": BENDS}
    _migrations: ClassVar = {
        1: adding(bends=[5, 3, 8, 6, 4, 5, 8, 5, 8]),
        2: count_outcomes,
        3: _count_runs,
    }

    _experts: Experts

    def __init__(self, *, inputs: Scale = "logits") -> None:
        super().__init__(inputs)
        self.reset()

    @property
    def n_classes(self) -> int | None:
        """How many classes a row must have, or None until it has learned."""
        return self._hedge.run_errors.size or None

    def reset(self) -> None:
        """Forget everything learned, the number of classes included."""
        super().reset()
        self._floor = 0.0
        self._start(0)

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        if not self._is_trained:
            return shapes.SoftmaxMap.of_temperature(self.inputs, 1.0)
        return shapes.SoftmaxMap(self.inputs, *self._mixture(), self._floor, labels=self._labels)

    def _start(self, n_classes: int) -> None:
        if n_classes > MAX_CLASSES:
            raise ValueError(f"logits has {n_classes:,} classes, and the limit is {MAX_CLASSES:,}")
        self._experts, self._mix = new_experts(n_classes), new_mix(START)
        self._hedge, self._runs = new_hedge(START, n_classes), new_runs(n_classes)
        self._history, self._is_trained = new_history(self._experts.means, _HISTORY_DEPTH), False

    def _mixture(self) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        in_play = self._hedge.issued_shares.nonzero()[0]
        means = self._experts.means[in_play]
        scales, tail_scales = np.exp(means[:, SCALE]), np.exp(means[:, SCALE] + means[:, TAIL])
        shares, biases = self._hedge.issued_shares[in_play], means[:, :TAIL].copy()
        return shares, scales, BENDS[in_play], tail_scales, biases

    def _forecast(self, logits: Floats) -> Floats:
        if not self._is_trained:
            return shapes.apply_temperature(logits, 1.0)
        return shapes.mix_softmaxes(shapes.raised_to(self._floor, logits), *self._mixture())

    def _learn(self, logits: Floats, classes: Ints, weights: Floats, as_of: Ints | None) -> None:
        stamps = self._stamps(as_of)
        if not self._is_trained:
            self._start(logits.shape[1])
        self._cap_rows(self._n_seen)  # Soft labels make several rows of one.
        if self.inputs == "probabilities" and not self._floor:
            surprises = np.isneginf(logits[np.arange(len(classes)), classes])
            if (weights[surprises] if weights.size else surprises).any():
                self._floor = _ZERO_FLOOR
        self._update(shapes.raised_to(self._floor, logits), classes, weights, stamps)

    def _learn_in_order(self, logits: Floats, classes: Ints, weights: Floats, stamps: Ints) -> None:
        parts = self._experts, self._runs, self._history, self._mix, self._hedge
        _learn_rows(*parts, logits, classes, weights, stamps, self._n_seen)

    def _restore(self, state: State) -> None:
        self._start(state.array("run_errors", np.float64, (None,)).size)
        super()._restore(state)
        self._is_trained = self.n_classes is not None


@with_fixed_types
@kernel
def _learn_rows(
    experts: Experts,
    runs: Runs,
    history: History,
    mix: Mix,
    hedge: Hedge,
    logits: Floats,
    classes: Ints,
    weights: Floats,
    as_of: Ints,
    n_seen: int,
) -> None:
    """Update the experts row by row, and the mix and the history a step at a time."""
    rows, progress, work = classes.size, history.progress[0], np.empty((2, logits.shape[1]))
    left = batch_weight = total_weight(weights, rows)
    lag = begin_batch(history, as_of, n_seen, batch_weight)
    fastest = fastest_drift(batch_weight, rows)
    row, used, issued = 0, 0.0, n_seen
    taken, taken_weight = np.empty(rows, np.int64), np.empty(rows)
    while row < rows:
        size = even_step(left, batch_weight, rows, progress["weight"])
        room, first_row, n = size if size < left else np.inf, row, 0
        burstiness = burstiness_of(hedge)
        while row < rows and room > 0.0:
            rest = weight_at(weights, row) - used
            # A masked true class has infinite loss under every expert, so it is skipped.
            if rest > 0.0 and logits[row, classes[row]] > MASKED_BELOW:
                taken[n], taken_weight[n] = row, min(rest, room)
                _update(
                    experts,
                    runs,
                    logits[row],
                    classes[row],
                    taken_weight[n],
                    fastest,
                    burstiness,
                    work,
                )
                n += 1
            if rest > room:
                used += room
                break
            row, used, room = row + 1, 0.0, room - rest
        left -= size
        if n:
            issued = stamp_at(as_of, (first_row + row) // 2, n_seen)
            past = recall(history, issued, lag)
            _score_experts(history, past, mix, hedge, logits, classes, taken[:n], taken_weight[:n])
            remember(history, experts.means, n_seen + row + (used > 0.0), size)
    blend(hedge, mix, STEADY, _PATIENCE, n_seen - issued, n_seen + row)
    for expert in range(N_EXPERTS):
        hedge.issued_shares[expert] *= 1.0 - _RAW_SHARE
    hedge.issued_shares[IDENTITY] += _RAW_SHARE


@loop_kernel
def _update(
    experts: Experts,
    runs: Runs,
    logits: Floats,
    true_class: int,
    weight: float,
    fastest: float,
    burstiness: float,
    work: Floats,
) -> None:
    done, q, tilt = 0.0, work[0], work[1, : logits.size if burstiness else 0]
    while done < weight:
        share = next_repeat(done, weight, _EXACT_REPEATS)
        done += share
        tilt_into(tilt, runs, burstiness)
        for expert in range(1, N_EXPERTS):
            observe(experts, expert, logits, true_class, share, fastest, tilt, q)
        count_class(runs, true_class, share)


@kernel
def _score_experts(
    history: History,
    past: int,
    mix: Mix,
    hedge: Hedge,
    logits: Floats,
    classes: Ints,
    rows: Ints,
    weights: Floats,
) -> None:
    """About forecasts q, log loss has curvature w / q_k in each class, and descent w / q_c."""
    n_classes, weight = logits.shape[1], total_weight(weights, rows.size)
    kept = discount_of(_INFORMATION_PER_ROW * weight, weight, age_of(history, past))
    fade(mix, kept)
    group = min(max(_COLUMNS_AT_ONCE // n_classes, 1), rows.size)  # Long loops vectorise.
    forecasts, q = np.empty((N_EXPERTS, group * n_classes)), np.empty(group * n_classes)
    curvature, descent = np.empty(q.size), np.empty(q.size)
    errors, variance = np.zeros(n_classes), 0.0
    for first in range(0, rows.size, group):
        members = rows[first : first + group]
        _forecast_side_by_side(forecasts, history.snapshots[past], logits, members)
        subtract_reference(mix, forecasts, q, members.size * n_classes)
        for member, row in enumerate(members):
            w, start = weights[first + member], np.uint64(member * n_classes)
            for k in range(np.uint64(n_classes)):
                curvature[start + k], descent[start + k] = w / (q[start + k] + 1e-12), 0.0
                errors[k] -= w * q[start + k]
                variance += w * q[start + k] * (1.0 - q[start + k])
            true_column = start + np.uint64(classes[row])
            descent[true_column] = curvature[true_column]
            errors[classes[row]] += w
            hedge.outcomes_seen[classes[row]] += w
        add_evidence(mix, forecasts, curvature, descent, members.size * n_classes)
    choose_shares(mix)
    note_errors(hedge, errors, variance, weight, kept)


@loop_kernel
def _forecast_side_by_side(forecasts: Floats, means: Floats, logits: Floats, rows: Ints) -> None:
    """Each expert's forecasts for some rows, one row after another along its line."""
    n_classes = logits.shape[1]
    for expert in range(N_EXPERTS):
        scale, tail_scale = scales_of(means[expert])
        for member, row in enumerate(rows):
            out = forecasts[expert][member * n_classes : (member + 1) * n_classes]
            softmax_into(out, logits[row], scale, BENDS[expert], tail_scale, means[expert])
