"""The contract that every calibrator obeys."""

import copy
import inspect
import json
import os
import threading
import weakref
from abc import abstractmethod
from operator import attrgetter
from typing import Any, ClassVar, Self, get_args, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks, pairing, sampling
from driftcal.core.checks import UNWEIGHTED, check_scores_and_outcomes, need_no_work
from driftcal.core.maps.frozen import BinaryForecaster, FrozenCopy, FrozenMap, MulticlassForecaster
from driftcal.core.outcomes import check_true_classes, spread_over_classes, without_padding
from driftcal.core.state.saveable import Saveable, State, StateError, is_ours, restore, state_of
from driftcal.core.types import Floats, Inputs, Ints, Scale

_ARRAY = np.ndarray
_ALIVE: "weakref.WeakValueDictionary[int, Calibrator]" = weakref.WeakValueDictionary()


def _unlock_all() -> None:
    """A forked child has none of the threads that held its locks."""
    for calibrator in list(_ALIVE.values()):
        calibrator._learning = calibrator._new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)


class Calibrator(Saveable):
    """Turns raw scores into forecasts, and learns from outcomes.

    Input is checked before any state changes, so a refused batch leaves no trace. One calibrator
    serves one thread at a time, though another may save it; share `freeze()` between threads.
    """

    __slots__ = ("__dict__", "__weakref__", "_learning")

    _learned: ClassVar[dict[str, str]] = {}
    """The schema: each array's name in a saved state, and the attribute that holds it.

    `reset` gives each attribute its shape and type. A subclass lists only what it adds, and a tuple
    of attributes stores each under its own name.
    """
    _scratch: ClassVar[tuple[str, ...]] = ()
    """Attributes that need not come back from a save as they were."""

    _counts_evidence = False
    """Whether the size of the weights, and not only their ratios, sets how far it moves."""

    _n_seen = 0
    _sampling: Floats | None = None  # The sums behind the stream's design effect.
    _new_lock: ClassVar[Any] = staticmethod(threading.RLock)
    _learning: Any  # Held while the state changes, so that a snapshot is whole.

    def __init_subclass__(cls, kind: str | None = None, version: int = 1) -> None:
        super().__init_subclass__(kind, version)
        added = vars(cls).get("_learned", {})
        cls._learned = {"n_seen": "_n_seen"}
        for base in cls.__bases__:
            cls._learned |= getattr(base, "_learned", {})
            cls._scratch += getattr(base, "_scratch", ())
        cls._learned |= added if isinstance(added, dict) else {name: name for name in added}
        if not is_ours(cls) and vars(cls).keys() & {"_forecast", "_learn"}:
            # The base class's fast paths would bypass the subclass's methods.
            short_cuts = {"_forecast_and_learn", "_checks_range"}
            for name in short_cuts.union(["freeze"] * ("_forecast" in vars(cls))) - set(vars(cls)):
                setattr(cls, name, inspect.getattr_static(BinaryCalibrator, name))

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        self = super().__new__(cls)
        self._learning, _ALIVE[id(self)] = cls._new_lock(), self
        return self

    def __init__(self) -> None:
        self.reset()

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
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Learn from raw scores and their outcomes, all or nothing.

        Args:
            scores: The model's raw scores, not the forecasts made from them.
            outcomes: 0 to 1 for a binary calibrator, or for a multiclass one class indices or soft
                labels.
            sample_weight: Each row counts as this many repeats of itself.
            as_of: What `n_seen` was when these forecasts were issued, for the batch or for each
                row. Methods that have no use for it ignore it.
            sampling_weight: 1 over the chance that the row was kept in the log, for the batch or
                for each row. It weighs as many rows, but is the evidence of one.
            ignore_index: An outcome that marks padding, such as -100. Those rows are ignored.
        """

    @abstractmethod
    def update(
        self,
        scores: Any,
        outcomes: ArrayLike,
        /,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> Any:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map. Unless overridden, it holds a copy."""
        return FrozenCopy(copy.deepcopy(self))

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        self._n_seen, self._sampling = 0, None

    def _weigh_sample(
        self, sampling_weight: ArrayLike | None, repeats: Floats, squared_errors: Floats
    ) -> tuple[Floats, Floats | None]:
        """The weights to learn sampled rows with, and what `_sampling` then becomes."""
        weights, factors = sampling.check_sampling(sampling_weight, repeats, squared_errors.size)
        if not self._counts_evidence or (not (factors > 1).any() and self._sampling is None):
            return weights, self._sampling
        return sampling.as_evidence(weights, factors, squared_errors, self._sampling)

    def __repr__(self) -> str:
        shown = (name for name in self._setting_names() if hasattr(self, name))
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__name__.lstrip('_')}({settings})"

    def __reduce__(self) -> Any:
        if is_ours(type(self)):
            return super().__reduce__()
        return Calibrator.__new__, (type(self),), vars(self)  # A user's subclass may hold more.

    @classmethod
    def _setting_names(cls) -> list[str]:
        """The constructor's arguments, and its base's if it passes keywords on."""
        names = []
        for base in (base for base in cls.__mro__[:-1] if "__init__" in vars(base)):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                break
        return list(dict.fromkeys(names))

    def _snapshot(self) -> State:
        with self._learning:
            return super()._snapshot()

    def _to_state(self) -> State:
        settings = {name: _as_setting(self, name) for name in self._setting_names()}
        arrays = {name: np.array(attrgetter(held)(self)) for name, held in self._learned.items()}
        if self._sampling is not None:
            arrays["sampling"] = self._sampling.copy()
        return State(self._kind, settings, arrays)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        calibrator = cls(**state.settings)
        calibrator._restore(state)
        calibrator.freeze()  # A frozen map checks the range of every number that forecasts use.
        return calibrator

    def _restore(self, state: State) -> None:
        for name, held in self._learned.items():
            fresh = np.asarray(attrgetter(held)(self))
            saved = state.array(name, fresh.dtype, fresh.shape)
            if "." in held:
                fresh[...] = saved
            else:
                setattr(self, held, saved if saved.ndim else saved.item())
        checks.check_count(self._n_seen, "n_seen", 0)
        if "sampling" in state.arrays:
            self._sampling = state.array("sampling", np.float64, (2,))

    def _prove_saved(self, state: State) -> None:
        refusal = f"cannot save a {type(self).__name__}"
        with self._learning:
            try:
                twin = vars(restore(self._snapshot()))
            except StateError as error:
                raise TypeError(f"{refusal}, since it would not load: {error}") from error
            for name, value in vars(self).items():
                if name not in self._scratch and not _is_same(value, twin.get(name, ...)):
                    raise TypeError(
                        f"{refusal}: its attribute {name!r} would be lost. Make it an argument "
                        "of __init__, or name it in `_learned`, or in `_scratch` if it may be lost"
                    )


def _as_setting(calibrator: Calibrator, name: str) -> Any:
    try:
        return json.loads(
            json.dumps(getattr(calibrator, name), allow_nan=False, default=np.generic.item)
        )
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"cannot save a {type(calibrator).__name__}: its argument {name!r} must be kept in an "
            "attribute of that name, and be a JSON value"
        ) from None


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Saveable) and type(one) is type(other):
        return _is_same(state_of(one), state_of(other))
    if isinstance(one, State) and isinstance(other, State):
        return _is_same(vars(one), vars(other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(np.array_equal(one, other))


class BinaryCalibrator(BinaryForecaster, Calibrator):
    """A calibrator of one probability a row. A subclass supplies `_forecast` and `_learn`."""

    _checks_range = False
    """Whether `_forecast_and_learn` refuses rows out of range itself, which saves a pass."""

    @abstractmethod
    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        """Learn from checked rows that have some weight. `n_seen` does not count them yet.

        `weights` is empty when every row counts once.
        """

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
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Learn from raw scores and their outcomes, all or nothing. See `Calibrator.learn`."""
        self._take(False, p_raw, y, sample_weight, as_of, sampling_weight, ignore_index)

    @overload
    def update(
        self,
        p_raw: float,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> float: ...
    @overload
    def update(
        self,
        p_raw: NDArray[Any] | list[float],
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> Floats: ...
    @overload
    def update(
        self,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> Any: ...
    def update(
        self,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> Any:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""
        is_bare = sample_weight is as_of is sampling_weight is ignore_index is None
        if is_bare and type(p_raw) is _ARRAY and need_no_work(p_raw, y):
            self._learning.acquire()
            try:
                forecasts = self._forecast_and_learn(p_raw, y, UNWEIGHTED, None)  # type: ignore[arg-type]
                self._n_seen += len(forecasts)
            finally:
                self._learning.release()
            return forecasts
        return self._take(True, p_raw, y, sample_weight, as_of, sampling_weight, ignore_index)

    def _take(
        self,
        forecasting: bool,
        p_raw: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        as_of: ArrayLike | None,
        sampling_weight: ArrayLike | None,
        ignore_index: int | None,
    ) -> Any:
        """Check a batch and learn it. Returns its forecasts if `forecasting`."""
        sums = self._sampling
        if sample_weight is None and sampling_weight is None and ignore_index is None:
            trust_range = forecasting and self._checks_range
            scores, outcomes = check_scores_and_outcomes(p_raw, y, trust_range)
            rows, weights = len(scores), UNWEIGHTED
            has_weight = rows > 0
        else:
            pairing.check_same_rows(
                **{"p_raw": p_raw} if hasattr(p_raw, "iloc") else {"y": y},
                sample_weight=sample_weight,
                sampling_weight=sampling_weight,
            )
            rows = len(checks.as_scores(p_raw, "p_raw"))
            weights = checks.check_weights(sample_weight, rows)
            y, weights = without_padding(y, "y", weights, ignore_index)
            scores, outcomes = check_scores_and_outcomes(p_raw, y)
            if sampling_weight is not None:
                errors = sampling.squared_errors(outcomes, scores)
                weights, sums = self._weigh_sample(sampling_weight, weights, errors)
            has_weight = bool(weights.item(0) or weights.any() if weights.size else rows)
        if rows and not 0.0 < scores.item(0) < 1.0:
            pairing.warn_if_swapped(scores, outcomes, weights, ("p_raw", "y"))
        stamps = None if as_of is None else checks.check_stamps(as_of, rows)
        self._learning.acquire()  # `with` takes twice as long, which one row would notice.
        try:
            if not has_weight:
                forecasts = self._forecast(scores)
            elif forecasting:
                forecasts = self._forecast_and_learn(scores, outcomes, weights, stamps)
            else:
                self._learn(scores, outcomes, weights, stamps)
            self._n_seen += rows
            self._sampling = sums
        finally:
            self._learning.release()
        if not forecasting:
            return None
        return forecasts.item() if p_raw is not scores and checks.is_number(p_raw) else forecasts


class MulticlassCalibrator(MulticlassForecaster, Calibrator):
    """A calibrator of one score a class. A subclass supplies `_forecast` and `_learn`."""

    _labels: pairing.Labels | None = None  # The columns of the first frame that it learned.

    def __init__(self, inputs: Scale = "logits") -> None:
        self._inputs = checks.check_choice(inputs, "inputs", get_args(Scale))

    @property
    def inputs(self) -> Scale:
        """What scores it takes: "logits" or "probabilities"."""
        return self._inputs

    @abstractmethod
    def _learn(self, logits: Floats, classes: Ints, weights: Floats, as_of: Ints | None) -> None:
        """Learn from checked rows that have some weight. `n_seen` does not count them yet.

        `weights` is empty when every row counts once.
        """

    def learn(
        self,
        logits: ArrayLike,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Learn from raw scores and the true classes, all or nothing. See `Calibrator.learn`."""
        given = logits, true_class, sample_weight, as_of, sampling_weight, ignore_index
        self._check_and_learn(self._check_logits(logits), *given)

    def update(
        self,
        logits: ArrayLike,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> Floats:
        """`calibrate`, then `learn`: the forecasts never depend on these outcomes."""
        centred = self._check_logits(logits)
        forecasts = self._forecast(centred)
        given = logits, true_class, sample_weight, as_of, sampling_weight, ignore_index
        self._check_and_learn(centred, *given)
        return self._shaped_like(logits, forecasts)

    def _check_and_learn(
        self,
        centred: Floats,
        logits: ArrayLike,
        true_class: ArrayLike,
        sample_weight: ArrayLike | None,
        as_of: ArrayLike | None,
        sampling_weight: ArrayLike | None,
        ignore_index: int | None,
    ) -> None:
        rows, shape, sums = len(centred), centred.shape, self._sampling
        if rows > 1:
            pairing.check_same_rows(
                logits=logits,
                true_class=true_class,
                sample_weight=sample_weight,
                sampling_weight=sampling_weight,
            )
        weights = checks.check_weights(sample_weight, rows)
        true_class, weights = without_padding(true_class, "true_class", weights, ignore_index)
        classes = check_true_classes(true_class, "true_class", logits, shape, weights)
        stamps = None if as_of is None else checks.check_stamps(as_of, rows)
        if sampling_weight is not None:
            odds = np.exp(centred)
            right = (odds * classes).sum(1) if classes.ndim == 2 else odds[np.arange(rows), classes]
            errors = (1 - right / odds.sum(axis=1)) ** 2
            weights, sums = self._weigh_sample(sampling_weight, weights, errors)
        if classes.ndim == 2:
            source, classes, shares = spread_over_classes(classes)
            centred, weights = centred[source], shares * weights[source] if weights.size else shares
            stamps = stamps[source] if stamps is not None and stamps.size > 1 else stamps
        with self._learning:
            if weights.any() if weights.size else rows:
                self._learn(centred, classes, weights, stamps)
                labels = self._labels or pairing.labels_of(logits)
                self._labels = None if not labels or pairing.are_positions(labels) else labels
            self._n_seen += rows
            self._sampling = sums

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self._labels = None

    def _known_labels(self) -> pairing.Labels | None:
        return self._labels if self._n_seen else ()

    def _to_state(self) -> State:
        state = super()._to_state()
        if self._labels:
            state.arrays["labels"] = np.array(self._labels)
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        if "labels" in state.arrays:
            self._labels = tuple(map(str, state.arrays["labels"]))
