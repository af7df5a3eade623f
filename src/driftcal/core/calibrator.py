"""The contract that every calibrator obeys."""

import inspect
from abc import abstractmethod
from typing import Any, ClassVar, Self, get_args, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks
from driftcal.core.checks import UNWEIGHTED, check_scores_and_outcomes
from driftcal.core.frozen import BinaryForecaster, FrozenMap, MulticlassForecaster
from driftcal.core.state import Saveable, State
from driftcal.core.types import Floats, Inputs, Ints, Scale


class Calibrator(Saveable):
    """Turns raw scores into forecasts, and learns from outcomes.

    Input is checked before any state changes, so a refused batch leaves no trace. One calibrator
    serves one thread at a time; share `freeze()` between threads.
    """

    _learned: ClassVar[tuple[str, ...]] = ()
    """The attributes that `reset` sets and learning changes, each of a fixed shape and type."""

    _n_seen: int

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """What scores it takes: "binary", "logits" or "probabilities"."""

    @property
    def n_seen(self) -> int:
        """How many rows it has learned from, whatever their weights."""
        return self._n_seen

    @abstractmethod
    def calibrate(self, scores: Any, /) -> Any:
        """Forecast without learning. Until it has learned, a calibrator returns its input."""

    @abstractmethod
    def learn(
        self,
        scores: ArrayLike,
        outcomes: ArrayLike,
        /,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> None:
        """Learn from raw scores and their outcomes, all or nothing.

        Args:
            scores: The model's raw scores, not the forecasts made from them.
            outcomes: 0 to 1 for a binary calibrator, or class indices for a multiclass one.
            sample_weight: Each row counts as this many repeats of itself.
            as_of: What `n_seen` was when these forecasts were issued, for the batch or for each
                row. Methods that have no use for it ignore it.
        """

    @abstractmethod
    def update(
        self,
        scores: Any,
        outcomes: ArrayLike,
        /,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> Any:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""

    @abstractmethod
    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        self._n_seen = 0

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__.lstrip('_')}({settings})"

    def __reduce__(self) -> Any:
        if type(self).__module__.startswith("driftcal."):
            return super().__reduce__()
        return object.__new__, (type(self),), vars(self)  # A user's subclass may hold more.

    def _settings(self) -> dict[str, Any]:
        parameters = list(inspect.signature(self._declarer.__init__).parameters)[1:]
        return {name: np.asarray(getattr(self, name)).item() for name in parameters}

    def _to_state(self) -> State:
        names = ("_n_seen", *self._learned)
        arrays = {name.lstrip("_"): np.array(getattr(self, name)) for name in names}
        return State(self._kind, self._settings(), arrays)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        calibrator = cls(**state.settings)
        calibrator._restore(state)
        calibrator.freeze()  # A frozen map checks the range of every number that forecasts use.
        return calibrator

    def _restore(self, state: State) -> None:
        for name in ("_n_seen", *self._learned):
            fresh = np.asarray(getattr(self, name))
            saved = state.array(name.lstrip("_"), fresh.dtype, fresh.shape)
            setattr(self, name, saved if saved.ndim else saved.item())
        checks.check_count(self._n_seen, "n_seen", 0)


class BinaryCalibrator(BinaryForecaster, Calibrator):
    """A calibrator of one probability a row."""

    _checks_range = False
    """Whether `_forecast_and_learn` refuses rows out of range itself, which saves a pass."""

    @abstractmethod
    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        """Learn from checked rows that have some weight. `n_seen` does not count them yet."""

    def _forecast_and_learn(
        self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None
    ) -> Floats:
        """For methods that can do both in one pass to override."""
        forecasts = self._forecast(scores)
        self._learn(scores, outcomes, weights, as_of)
        return forecasts

    def learn(
        self,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> None:
        """Learn from raw scores and their outcomes, all or nothing. See `Calibrator.learn`."""
        scores, outcomes = check_scores_and_outcomes(p_raw, y)
        weights = checks.check_weights(sample_weight, scores.size)
        stamps = None if as_of is None else checks.check_stamps(as_of, scores.size)
        if scores.size and (weights is UNWEIGHTED or weights.any()):
            self._learn(scores, outcomes, weights, stamps)
        self._n_seen += scores.size

    @overload
    def update(
        self,
        p_raw: float,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> float: ...
    @overload
    def update(
        self,
        p_raw: NDArray[Any] | list[float],
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> Floats: ...
    @overload
    def update(
        self,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> Any: ...
    def update(
        self,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> Any:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""
        trust_range = self._checks_range and sample_weight is None
        scores, outcomes = check_scores_and_outcomes(p_raw, y, trust_range)
        rows = len(scores)
        weights = UNWEIGHTED if sample_weight is None else checks.check_weights(sample_weight, rows)
        stamps = None if as_of is None else checks.check_stamps(as_of, rows)
        if rows and (weights is UNWEIGHTED or weights.any()):
            forecasts = self._forecast_and_learn(scores, outcomes, weights, stamps)
        else:
            forecasts = self._forecast(scores)
        self._n_seen += rows
        return forecasts.item() if p_raw is not scores and checks.is_number(p_raw) else forecasts


class MulticlassCalibrator(MulticlassForecaster, Calibrator):
    """A calibrator of one score a class."""

    def __init__(self, inputs: Scale) -> None:
        self._inputs = checks.check_choice(inputs, "inputs", get_args(Scale))

    @property
    def inputs(self) -> Scale:
        """What scores it takes: "logits" or "probabilities"."""
        return self._inputs

    @abstractmethod
    def _learn(self, logits: Floats, classes: Ints, weights: Floats, as_of: Ints | None) -> None:
        """Learn from checked rows that have some weight. `n_seen` does not count them yet."""

    def learn(
        self,
        logits: ArrayLike,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> None:
        """Learn from raw scores and the true classes, all or nothing. See `Calibrator.learn`."""
        self._check_and_learn(self._check_logits(logits), true_class, sample_weight, as_of)

    def update(
        self,
        logits: ArrayLike,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
    ) -> Floats:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""
        centred = self._check_logits(logits)
        forecasts = self._forecast(centred)
        self._check_and_learn(centred, true_class, sample_weight, as_of)
        return self._shaped_like(logits, forecasts)

    def _check_and_learn(
        self,
        logits: Floats,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None,
        as_of: ArrayLike | None,
    ) -> None:
        rows, n_classes = logits.shape
        classes = checks.check_classes(true_class, "true_class", rows, n_classes)
        weights = checks.check_weights(sample_weight, rows)
        stamps = None if as_of is None else checks.check_stamps(as_of, rows)
        if rows and (weights is UNWEIGHTED or weights.any()):
            self._learn(logits, classes, weights, stamps)
        self._n_seen += rows
