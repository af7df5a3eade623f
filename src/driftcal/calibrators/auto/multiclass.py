"""The self-tuning multiclass calibrator."""

import numpy as np

from driftcal.calibrators.auto.base import SelfTuning
from driftcal.calibrators.auto.history import History, new_history, recall, remember
from driftcal.calibrators.auto.mixing import (
    Mix,
    add_evidence,
    choose_shares,
    fade,
    new_mix,
    reference_share,
)
from driftcal.calibrators.auto.softmax_filter import (
    BIAS_RATES,
    N_EXPERTS,
    SCALE_RATES,
    Experts,
    new_experts,
    observe,
    probability_of,
)
from driftcal.calibrators.auto.steps import BLOCK, block_weight, while_young
from driftcal.calibrators.repeats import next_repeat
from driftcal.core import maps
from driftcal.core.calibrator import MulticlassCalibrator
from driftcal.core.frozen import FrozenMap
from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.mathematics import MASKED_BELOW, total_weight, weight_at
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints, Scale

MAX_CLASSES = 50_000
_HISTORY_DEPTH = 4
_EXACT_REPEATS = 8
_ZERO_FLOOR = 1e-7
_INFORMATION_PER_ROW = 0.25


class AutoMulticlassCalibrator(SelfTuning, MulticlassCalibrator, kind="auto_multiclass"):
    """Calibrates a multiclass classifier under drift, with nothing to tune.

    It mixes experts that learn a temperature, and a bias for each class, at different speeds. A
    class with a logit of -inf is masked, and gets probability 0. So does a probability of exactly
    0, until such a class comes true: from then on zeros are read as merely very small.

    >>> calibrator = AutoMulticlassCalibrator()
    >>> calibrator.learn([[4, 0, 0]] * 1000, [0, 1, 0, 2, 0] * 200)
    >>> calibrator.calibrate([4, 0, 0]).round(1)
    array([0.6, 0.2, 0.2])
    """

    _learned = ("_floor",)
    _experts: Experts

    def __init__(self, *, inputs: Scale = "logits") -> None:
        super().__init__(inputs)
        self.reset()

    @property
    def n_classes(self) -> int | None:
        """How many classes a row must have, or None until it has learned."""
        return self._experts.means.shape[1] - 1 or None

    def reset(self) -> None:
        """Forget everything learned, the number of classes included."""
        super().reset()
        self._floor = 0.0
        self._start(0)

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        if not self._is_trained:
            return maps.SoftmaxMap.of_temperature(self.inputs, 1.0)
        return maps.SoftmaxMap(self.inputs, *self._mixture(), self._floor)

    def _start(self, n_classes: int) -> None:
        if n_classes > MAX_CLASSES:
            raise ValueError(f"logits has {n_classes:,} classes, and the limit is {MAX_CLASSES:,}")
        self._experts, self._mix = new_experts(n_classes), new_mix(N_EXPERTS)
        self._history, self._is_trained = new_history(self._experts.means, _HISTORY_DEPTH), False

    def _mixture(self) -> tuple[Floats, Floats, Floats]:
        in_play = self._mix.shares.nonzero()[0]
        means = self._experts.means[in_play]
        return self._mix.shares[in_play], np.exp(means[:, -1]), means[:, :-1].copy()

    def _forecast(self, logits: Floats) -> Floats:
        if not self._is_trained:
            return maps.apply_temperature(logits, 1.0)
        return maps.mix_softmaxes(maps.raised_to(self._floor, logits), *self._mixture())

    def _learn(self, logits: Floats, classes: Ints, weights: Floats, as_of: Ints | None) -> None:
        stamps = self._stamps(as_of)
        if not self._is_trained:
            self._start(logits.shape[1])
        if self.inputs == "probabilities" and not self._floor:
            surprises = np.isneginf(logits[np.arange(len(classes)), classes])
            if (weights[surprises] if weights.size else surprises).any():
                self._floor = _ZERO_FLOOR
        state, logits = (
            (self._experts, self._history, self._mix),
            maps.raised_to(self._floor, logits),
        )
        _learn_rows(*state, logits, classes, weights, stamps, self._n_seen)
        self._is_trained = True

    def _restore(self, state: State) -> None:
        self._start(state.array("means", np.float64, (N_EXPERTS, None)).shape[1] - 1)
        super()._restore(state)


@kernel
def _learn_rows(
    experts: Experts,
    history: History,
    mix: Mix,
    logits: Floats,
    classes: Ints,
    weights: Floats,
    as_of: Ints,
    n_seen: int,
) -> None:
    """Teach the experts row by row, and renew the mix and the history a step at a time."""
    rows, progress, q = classes.size, history.progress[0], np.empty(logits.shape[1])
    departures, weight = np.empty((N_EXPERTS, 1)), np.empty(1)
    left = batch_weight = total_weight(weights, rows)
    block, row, used = block_weight(batch_weight, rows), 0, 0.0
    while row < rows:
        size = min(left, block, while_young(progress["weight"], batch_weight))
        room, issued, past = size if size < left else np.inf, -1, 0
        while row < rows and room > 0.0:
            stamp = as_of[min(row, as_of.size - 1)] if as_of.size else n_seen
            if stamp != issued:
                past = recall(
                    history, float(stamp), 0.0 if as_of.size else progress["weight"] - BLOCK
                )
                if issued < 0:
                    lag = progress["weight"] - history.weight_at[past]
                    fade(mix, _INFORMATION_PER_ROW * size, size, lag)
                issued = stamp
            rest = weight_at(weights, row) - used
            weight[0] = min(rest, room)
            # A masked true class has infinite loss under every expert, so it teaches nothing.
            if weight[0] > 0.0 and logits[row, classes[row]] > MASKED_BELOW:
                _judge(mix, history.snapshots[past], logits[row], classes[row], departures)
                add_evidence(mix, departures, weight, weight, 1)
                _teach(experts, logits[row], classes[row], weight[0], q)
            row, used, room = (
                (row, used + room, 0.0) if rest > room else (row + 1, 0.0, room - rest)
            )
        left -= size
        choose_shares(mix)
        remember(history, experts.means, n_seen + row + (used > 0.0), size)


@loop_kernel
def _judge(mix: Mix, past: Floats, logits: Floats, true_class: int, departures: Floats) -> None:
    """With q the mix's probability of the true class, d = p / q - 1 has curvature and pull of 1."""
    q = 0.0
    for expert in range(N_EXPERTS):
        departures[expert, 0] = probability_of(true_class, logits, past[expert]) + 1e-12
        q += reference_share(mix, expert) * departures[expert, 0]
    for expert in range(N_EXPERTS):
        departures[expert, 0] = departures[expert, 0] / q - 1.0


@loop_kernel
def _teach(experts: Experts, logits: Floats, true_class: int, weight: float, q: Floats) -> None:
    done = 0.0
    while done < weight:
        share = next_repeat(done, weight, _EXACT_REPEATS)
        done += share
        for expert in range(1, N_EXPERTS):
            mean, variance = experts.means[expert], experts.variances[expert]
            scale_rate, bias_rate = SCALE_RATES[expert], BIAS_RATES[expert]
            observe(mean, variance, scale_rate, bias_rate, logits, true_class, share, q)
