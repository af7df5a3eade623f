"""A scikit-learn classifier whose probabilities stay calibrated as labelled batches arrive."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, softmax

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.integrations import class_scores
from driftcal.integrations.extras import needs_extra

with needs_extra("sklearn"):
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.exceptions import NotFittedError
    from sklearn.frozen import FrozenEstimator
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        assert_all_finite,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
    )

__all__ = ["StreamingCalibratedClassifier"]

_FOLDS = 5


class StreamingCalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Calibrates a classifier, using only scores of rows that it has not yet learned.

    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> model = StreamingCalibratedClassifier(GaussianNB()).fit(X[::2], y[::2])
    >>> model.partial_fit(X[1::20], y[1::20]).calibrator_.n_seen
    83

    Args:
        estimator: A classifier with `predict_proba` or `decision_function`. Wrap a fitted one in
            `FrozenEstimator` to keep it as it is, and to forecast before any `fit`.
        calibrator: It is copied, with whatever it has learned. The default is self-tuning.

    Attributes:
        estimator_: The fitted classifier.
        calibrator_: The calibrator. A binary one forecasts the chance of `classes_[1]`.
        classes_: The labels, in the order of `predict_proba`'s columns.
    """

    estimator_: Any
    calibrator_: Calibrator

    def __init__(self, estimator: Any, calibrator: Calibrator | None = None) -> None:
        self.estimator = estimator
        self.calibrator = calibrator

    def fit(self, X: Any, y: ArrayLike, **fit_params: Any) -> Self:
        """Start afresh from a sample whose order means nothing, as is usual for `fit`.

        The calibrator learns from a frozen estimator's scores, or else from out-of-fold scores.
        `fit_params` go to the estimator, and `sample_weight` among them weights both.
        """
        labels, weights = _check_rows(X, y, fit_params.pop("sample_weight", None))
        fit_params |= _weighted_by(weights, self.estimator)
        estimator = clone(self.estimator).fit(X, labels, **fit_params)
        calibrator = class_scores.start_calibrator(self.calibrator, len(estimator.classes_))
        columns = _columns_of(labels, estimator.classes_)
        if self._is_frozen:
            scores: Floats | None = _probabilities(estimator, X)
        else:
            scores = _out_of_fold(self.estimator, _scoring_method(estimator), X, labels, fit_params)
        if scores is not None:
            # Samples are often sorted by class, which a calibrator would take for drift.
            order = np.random.default_rng(0).permutation(len(labels))
            weights = None if weights is None else weights[order]
            _teach(calibrator, scores[order], columns[order], weights)
        self.estimator_, self.calibrator_ = estimator, calibrator
        return self

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn the next rows of a stream, in order.

        They are scored first, for the calibrator. Then the estimator learns them too, if it has
        `partial_fit` and is not frozen. One that starts unfitted needs `classes` on the first call.
        """
        labels, weights = _check_rows(X, y, sample_weight)
        if hasattr(self, "estimator_"):
            estimator, calibrator = self.estimator_, self.calibrator_
        elif _is_fitted(self.estimator):
            estimator = self.estimator if self._is_frozen else copy.deepcopy(self.estimator)
            calibrator = class_scores.start_calibrator(self.calibrator, len(estimator.classes_))
        else:
            return self._begin(X, labels, classes, weights)
        _require_classes(classes, estimator.classes_)
        columns, scores = _columns_of(labels, estimator.classes_), _probabilities(estimator, X)
        if self._keeps_learning:
            estimator.partial_fit(X, labels, **_weighted_by(weights, estimator))
        _teach(calibrator, scores, columns, weights)
        self.estimator_, self.calibrator_ = estimator, calibrator
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Calibrated probabilities, with one column for each of `classes_`."""
        check_is_fitted(self)
        if hasattr(self, "calibrator_"):
            calibrator = self.calibrator_
        else:
            calibrator = class_scores.start_calibrator(self.calibrator, len(self.classes_))
        scores = _probabilities(self._scorer, X)
        if (unscored := np.isnan(scores).any(axis=1)).any():
            raise ValueError(
                f"the estimator gives NaN for X[{unscored.argmax()}]: it may need more rows"
            )
        return class_scores.calibrate_table(calibrator, scores)

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest label after calibration, which may not be the estimator's own choice."""
        columns: Ints = self.predict_proba(X).argmax(axis=1)
        return self.classes_[columns]

    @property
    def classes_(self) -> NDArray[Any]:
        return np.asarray(self._scorer.classes_)

    @property
    def n_features_in_(self) -> int:
        return int(self._scorer.n_features_in_)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        return np.asarray(self._scorer.feature_names_in_)

    @property
    def _scorer(self) -> Any:
        """A frozen estimator needs no `fit` to give scores."""
        is_waiting = self._is_frozen and not hasattr(self, "estimator_")
        return self.estimator if is_waiting else self.estimator_

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    @property
    def _keeps_learning(self) -> bool:
        # A FrozenEstimator hands out the `partial_fit` of the model inside it.
        return hasattr(self.estimator, "partial_fit") and not self._is_frozen

    def _begin(
        self, X: Any, labels: NDArray[Any], classes: ArrayLike | None, weights: Floats | None
    ) -> Self:
        """The first batch, when there is no fitted estimator to score it."""
        if not self._keeps_learning:
            _require_classes(classes, np.unique(labels))
            return self.fit(X, labels, sample_weight=weights)
        estimator = clone(self.estimator)
        estimator.partial_fit(X, labels, classes=classes, **_weighted_by(weights, estimator))
        self.calibrator_ = class_scores.start_calibrator(self.calibrator, len(estimator.classes_))
        self.estimator_ = estimator
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimator_") or (self._is_frozen and _is_fitted(self.estimator))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        tags.classifier_tags.multi_class = not class_scores.is_binary(self.calibrator)
        return tags


def _check_rows(
    X: Any, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[NDArray[Any], Floats | None]:
    """The labels and weights. Features are the estimator's to check."""
    labels = column_or_1d(y, warn=True)
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels)
    check_consistent_length(X, labels)
    if sample_weight is None:
        return labels, None
    return labels, checks.check_weights(sample_weight, len(labels))


def _weighted_by(weights: Floats | None, estimator: Any) -> dict[str, Floats]:
    """Some estimators take no `sample_weight`, not even None."""
    keyword = ""
    while isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        step, estimator = estimator.steps[-1]
        keyword += f"{step}__"
    return {} if weights is None else {f"{keyword}sample_weight": weights}


def _is_fitted(estimator: Any) -> bool:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def _require_classes(classes: ArrayLike | None, known: NDArray[Any]) -> None:
    if classes is not None and not np.array_equal(np.unique(classes), np.sort(known)):
        raise ValueError(f"classes is {classes}, but the estimator is fitted on {known.tolist()}")


def _columns_of(labels: NDArray[Any], classes: NDArray[Any]) -> Ints:
    column_of = {label: column for column, label in enumerate(classes.tolist())}
    columns = np.array([column_of.get(label, -1) for label in labels.tolist()], np.int64)
    if (columns < 0).any():
        row = columns.argmin()
        raise ValueError(
            f"y[{row}] is {labels.item(row)!r}: the estimator's classes are {classes.tolist()}"
        )
    return columns


def _scoring_method(estimator: Any) -> str:
    """The method of a fitted estimator that gives a score for each class."""
    if hasattr(estimator, "predict_proba"):
        return "predict_proba"
    if not hasattr(estimator, "decision_function"):
        raise TypeError(f"{estimator!r} has neither predict_proba nor decision_function")
    # Three classes make three pairs, so the width of the scores would not give this away.
    if len(estimator.classes_) > 2 and _scores_pairs(estimator):
        raise ValueError('decision_function_shape="ovo" scores pairs of classes: use "ovr"')
    return "decision_function"


def _scores_pairs(estimator: Any) -> bool:
    if isinstance(estimator, FrozenEstimator):
        return _scores_pairs(estimator.estimator)
    if isinstance(estimator, Pipeline):
        return _scores_pairs(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _scores_pairs(estimator.best_estimator_)
    return getattr(estimator, "decision_function_shape", None) == "ovo"


def _as_probabilities(response: ArrayLike, method: str) -> Floats:
    scores = np.asarray(response, np.float64)
    if method == "predict_proba":
        return scores
    return expit(np.column_stack([-scores, scores])) if scores.ndim == 1 else softmax(scores, 1)


def _probabilities(estimator: Any, X: Any) -> Floats:
    method = _scoring_method(estimator)
    scores = _as_probabilities(getattr(estimator, method)(X), method)
    if scores.shape[1:] != (n_classes := len(estimator.classes_),):
        raise ValueError(
            f"{method} gives scores of shape {scores.shape}, and there are {n_classes} classes"
        )
    return scores


def _out_of_fold(
    estimator: Any, method: str, X: Any, labels: NDArray[Any], fit_params: dict[str, Any]
) -> Floats | None:
    """Each row's scores from a fit without it, or None if no split leaves enough classes to fit.

    That is two, or three where multiclass decision values are needed.
    """
    counts = np.sort(np.unique_counts(labels).counts)
    if counts[-3 if method == "decision_function" and counts.size > 2 else -2] < 2:
        return None
    folds = StratifiedKFold(min(_FOLDS, counts[-2]), shuffle=True, random_state=0)
    response = cross_val_predict(estimator, X, labels, cv=folds, method=method, params=fit_params)
    return _as_probabilities(response, method)


def _teach(calibrator: Calibrator, scores: Floats, columns: Ints, weights: Floats | None) -> None:
    is_scored = ~np.isnan(scores).any(axis=1)  # Naive Bayes gives NaN until it has seen a variance.
    scaled = class_scores.scores_for(calibrator, scores[is_scored])
    calibrator.learn(scaled, columns[is_scored], None if weights is None else weights[is_scored])
