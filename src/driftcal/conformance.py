"""The contract of a calibrator, as checks that any calibrator can be put through."""

import copy
import io
import pickle
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from driftcal.core.calibrator import Calibrator
from driftcal.core.state.storage import load, save
from driftcal.core.types import Floats

__all__ = ["check_calibrator"]

_ROWS = 300


def check_calibrator(calibrator: Calibrator, *, skip: Collection[str] = ()) -> None:
    """Raise `AssertionError`, naming every broken promise, unless a calibrator keeps the contract.

    The checks run on reset copies, so the calibrator is left as it is.

    >>> import driftcal
    >>> check_calibrator(driftcal.PerBucketEMA())

    Args:
        calibrator: An instance, with the settings to check.
        skip: The names of checks to leave out, as the error gives them.
    """
    if not isinstance(calibrator, Calibrator):
        raise TypeError(f"calibrator is {calibrator!r}: pass an instance of a driftcal.Calibrator")
    if unknown := set(skip) - set(CHECKS):
        raise ValueError(f"there is no check {min(unknown)!r}: choose from {', '.join(CHECKS)}")
    failures: dict[str, Exception] = {}
    for name in (name for name in CHECKS if name not in skip):
        try:
            CHECKS[name](copy.deepcopy(calibrator))
        except Exception as error:
            failures[name] = error
    if failures:
        lines = (f"\n- {name}: {type(error).__name__}: {error}" for name, error in failures.items())
        message = f"{type(calibrator).__name__} breaks the contract:{''.join(lines)}"
        raise AssertionError(message) from next(iter(failures.values()))


def _rows(calibrator: Calibrator, seed: int, n: int = _ROWS) -> tuple[Floats, Any]:
    """Overconfident scores of the kind that the calibrator takes, and their outcomes."""
    rng = np.random.default_rng(seed)
    if calibrator.inputs == "binary":
        z = rng.normal(-0.7, 1.6, n)
        return 1 / (1 + np.exp(-z)), (z / 2 + 0.5 > rng.logistic(size=n)).astype(float)
    logits = rng.normal(0, 3, (n, getattr(calibrator, "n_classes", None) or 4))
    classes = (logits / 2 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits if calibrator.inputs == "logits" else _softmax(logits), classes


def _softmax(logits: Floats) -> Floats:
    odds: Floats = np.exp(logits)
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def _after(batches: int, calibrator: Calibrator) -> Calibrator:
    """A copy that has learned only these batches."""
    twin = copy.deepcopy(calibrator)
    twin.reset()
    for seed in range(batches):
        twin.learn(*_rows(twin, seed))
    return twin


def _future(calibrator: Calibrator) -> Floats:
    """Forecasts now and after more learning, which between them expose all of the state."""
    return np.concatenate([calibrator.update(*_rows(calibrator, seed)) for seed in (7, 8, 9)])


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _require_same(one: Any, other: Any, fault: str, tolerance: float = 0.0) -> None:
    _require(np.shape(one) == np.shape(other), f"{fault} in shape")
    gap = np.abs(np.subtract(one, other)).max()
    _require(gap <= tolerance, f"{fault}, by up to {gap:.3g}")


def _untrained_returns_its_input(calibrator: Calibrator) -> None:
    untrained, (scores, _) = _after(0, calibrator), _rows(calibrator, 0)
    expected = _softmax(scores) if calibrator.inputs == "logits" else scores
    _require_same(untrained.calibrate(scores), expected, "forecasts and scores differ", 1e-13)


def _forecasts_are_probabilities(calibrator: Calibrator) -> None:
    trained, (scores, outcomes) = _after(3, calibrator), _rows(calibrator, 5)
    if calibrator.inputs == "binary":
        scores[:4], outcomes[:4] = [0, 1, 0, 1], [0, 1, 1, 0]
    trained.learn(scores, outcomes)
    forecasts = trained.calibrate(scores)
    _require(np.shape(forecasts) == scores.shape, "forecasts and scores differ in shape")
    _require(np.all((forecasts >= 0) & (forecasts <= 1)), "a forecast is not from 0 to 1")
    _require(scores.ndim == 1 or np.allclose(forecasts.sum(axis=1), 1), "a row does not sum to 1")


def _learning_lowers_the_loss(calibrator: Calibrator) -> None:
    learner, (scores, outcomes) = _after(0, calibrator), _rows(calibrator, 99, 5000)

    def squared_error() -> float:
        truth = outcomes if scores.ndim == 1 else np.eye(scores.shape[1])[outcomes]
        return float(np.square(learner.calibrate(scores) - truth).mean())

    before = squared_error()
    for seed in range(6):
        learner.learn(*_rows(learner, seed, 5000))
    _require(squared_error() < before, "30,000 overconfident rows did not improve its forecasts")


def _update_is_calibrate_then_learn(calibrator: Calibrator) -> None:
    one, other, (scores, outcomes) = (*(_after(3, calibrator) for _ in "12"), _rows(calibrator, 5))
    _require_same(one.update(scores, outcomes), other.calibrate(scores), "forecasts differ", 1e-14)
    other.learn(scores, outcomes)
    _require(one.n_seen == other.n_seen == 4 * _ROWS, "n_seen does not count the rows learned")
    _require_same(_future(one), _future(other), "later forecasts differ")


def _looking_changes_nothing(calibrator: Calibrator) -> None:
    looked, (scores, outcomes) = _after(3, calibrator), _rows(calibrator, 5)
    looked.calibrate(scores)
    looked.freeze()
    looked.learn([], [])
    _require(len(looked.update(scores[:0], outcomes[:0])) == 0, "no rows got some forecasts")
    _require_same(_future(looked), _future(_after(3, calibrator)), "later forecasts differ")


def _reset_forgets_everything(calibrator: Calibrator) -> None:
    used = _after(3, calibrator)
    used.reset()
    _require(used.n_seen == 0, "n_seen is not 0")
    _require_same(_future(used), _future(_after(0, calibrator)), "later forecasts differ")


def _a_weight_is_that_many_repeats(calibrator: Calibrator) -> None:
    weighted, repeated = _after(0, calibrator), _after(0, calibrator)
    weighted.learn(*_rows(calibrator, 5), sample_weight=np.zeros(_ROWS))
    for seed in range(4):
        scores, outcomes = _rows(calibrator, seed)
        weights = np.random.default_rng(seed).integers(0, 4, _ROWS)
        weighted.learn(scores, outcomes, sample_weight=weights)
        repeated.learn(scores.repeat(weights, axis=0), outcomes.repeat(weights))
    _require(weighted.n_seen == 5 * _ROWS, "n_seen does not count rows, whatever their weights")
    _require_same(_future(weighted), _future(repeated), "later forecasts differ", 1e-8)


def _as_of_is_one_number_or_one_a_row(calibrator: Calibrator) -> None:
    one, each = _after(3, calibrator), _after(3, calibrator)
    one.learn(*_rows(one, 5), as_of=_ROWS)
    each.learn(*_rows(each, 5), as_of=[_ROWS] * _ROWS)
    _require_same(_future(one), _future(each), "later forecasts differ")


def _a_bad_row_is_refused_and_leaves_no_trace(calibrator: Calibrator) -> None:
    refuser = _after(1, calibrator)
    for position, what in enumerate(("score", "outcome", "weight")):
        for verb in (refuser.learn, refuser.update):
            arguments = [*(a.astype(float) for a in _rows(calibrator, 5)), np.ones(_ROWS)]
            arguments[position][-1] = np.nan
            try:
                verb(*arguments)
            except (ValueError, TypeError):
                continue
            raise AssertionError(f"{verb.__name__} took NaN for a {what}")
    _require_same(_future(refuser), _future(_after(1, calibrator)), "later forecasts differ")


def _arrays_are_neither_changed_nor_kept(calibrator: Calibrator) -> None:
    lent, untouched = _after(0, calibrator), _after(0, calibrator)
    arrays = [*_rows(calibrator, 5), np.ones(_ROWS)]
    originals = copy.deepcopy(arrays)
    forecasts = lent.update(*arrays)
    untouched.learn(*copy.deepcopy(originals))
    for array, original in zip(arrays, originals, strict=True):
        _require_same(array, original, "it changed the caller's array")
        _require(not np.shares_memory(array, forecasts), "it returned the caller's array")
        array[...] = 0
    _require_same(_future(lent), _future(untouched), "later forecasts differ")


def _a_frozen_map_keeps_its_moment(calibrator: Calibrator) -> None:
    trained, (scores, _) = _after(3, calibrator), _rows(calibrator, 5)
    frozen, expected = trained.freeze(), trained.calibrate(scores)
    _future(trained)
    _require(frozen.inputs == calibrator.inputs, "the map takes other inputs")
    _require_same(frozen.calibrate(scores), expected, "the map's forecasts differ", 1e-13)


def _continuing_after(duplicate: Callable[[Calibrator], Any]) -> Callable[[Calibrator], None]:
    def check(calibrator: Calibrator) -> None:
        for original in (_after(0, calibrator), _after(3, calibrator)):
            twin = duplicate(original)
            _require(type(twin) is type(original), f"it came back as a {type(twin).__name__}")
            _require(twin.n_seen == original.n_seen, "n_seen differs")
            _require_same(_future(twin), _future(original), "later forecasts differ")

    return check


def _saved_and_loaded(calibrator: Calibrator) -> Any:
    save(calibrator, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


CHECKS: dict[str, Callable[[Calibrator], None]] = {
    "untrained": _untrained_returns_its_input,
    "probabilities": _forecasts_are_probabilities,
    "learning": _learning_lowers_the_loss,
    "update": _update_is_calibrate_then_learn,
    "looking": _looking_changes_nothing,
    "reset": _reset_forgets_everything,
    "weights": _a_weight_is_that_many_repeats,
    "as_of": _as_of_is_one_number_or_one_a_row,
    "bad_rows": _a_bad_row_is_refused_and_leaves_no_trace,
    "arrays": _arrays_are_neither_changed_nor_kept,
    "freeze": _a_frozen_map_keeps_its_moment,
    "pickle": _continuing_after(lambda calibrator: pickle.loads(pickle.dumps(calibrator))),
    "save": _continuing_after(_saved_and_loaded),
}
