"""A scikit-learn classifier whose probabilities stay calibrated as labelled batches arrive."""

import copy
import numbers
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, softmax

from driftcal.calibrators.margins import MarginCalibrator
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.extras import needs_extra
from driftcal.core.maps.margins import KNEE
from driftcal.core.types import Floats, Ints
from driftcal.integrations import class_scores

with needs_extra("sklearn"):
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.exceptions import NotFittedError
    from sklearn.frozen import FrozenEstimator
    from sklearn.model_selection import (
        GroupKFold,
        KFold,
        StratifiedGroupKFold,
        StratifiedKFold,
        check_cv,
        cross_val_predict,
    )
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags
    from sklearn.utils.metadata_routing import (
        MetadataRouter,
        MethodMapping,
        get_routing_for_object,
        process_routing,
    )
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import (
        assert_all_finite,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        has_fit_parameter,
    )

__all__ = ["StreamingCalibratedClassifier"]

_FOLDS = 5


class StreamingCalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier wrapper that calibrates on held-out scores, in `fit` and `partial_fit`.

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
        cv: The folds whose held-out scores fit the calibrator: a number, a splitter or
            a list of splits. By default five, stratified, which keep each of `groups` together.

    Attributes:
        estimator_: The fitted classifier.
        calibrator_: The calibrator. A binary one forecasts the probability of `classes_[1]`.
        calibrators_: With several labels a row, one calibrator for each, and no `calibrator_`.
        classes_: The labels, in the order of `predict_proba`'s columns.
    """

    estimator_: Any
    _outputs: list[Calibrator | MarginCalibrator]  # One, or one for each label of a row.
    _method: str  # The estimator's method that gives the scores.
    _is_multilabel = False

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self, estimator: Any, calibrator: Calibrator | None = None, cv: Any = None
    ) -> None:
        self.estimator = estimator
        self.calibrator = calibrator
        self.cv = cv

    def fit(self, X: Any, y: ArrayLike, *, groups: Any = None, **fit_params: Any) -> Self:
        """Fit from scratch, on a sample in any order.

        The calibrator learns from a frozen estimator's scores, or else from out-of-fold scores.
        Rows of one of `groups` stay in one fold. `fit_params` go to the estimator, and
        `sample_weight` among them weights both.
        """
        labels, weights = _check_rows(X, y, fit_params.pop("sample_weight", None))
        given = fit_params | _weighted_by(weights, self.estimator)
        given, routed = self._params_for("fit", given, groups)
        estimator = clone(self.estimator).fit(X, labels, **routed)
        method = _scoring_method(estimator, X, labels)
        outputs = self._start(estimator, method, labels)
        columns = _columns_of(labels, estimator)
        if self._is_frozen:
            response = getattr(estimator, method)(X)
        elif folds := _folds(self.cv, method, X, labels, groups):
            options = {"cv": folds, "method": method, "params": given}
            own = _WithOwnLabels(self.estimator, np.unique(labels))
            is_single = labels.ndim == 1
            response = cross_val_predict(own if is_single else self.estimator, X, labels, **options)
            if groups is None and isinstance(self.cv, numbers.Integral | None):
                _warn_of_copies(X, labels)
        else:
            response = None
        if response is not None:
            # Samples are often sorted by class, which a calibrator would take for drift.
            order = np.random.default_rng(0).permutation(len(labels))
            scores = [s[order] for s in _scores(response, method, estimator, labels.ndim == 2)]
            _learn(outputs, scores, columns[order], None if weights is None else weights[order])
        return self._set_fitted(estimator, method, outputs, labels)

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **fit_params: Any,
    ) -> Self:
        """Learn the next rows of a stream, in order.

        They are scored first, for the calibrator. Then the estimator learns them too, if it has
        `partial_fit` and is not frozen. One that starts unfitted needs `classes` on the first call.
        """
        labels, weights = _check_rows(X, y, sample_weight)
        if not (hasattr(self, "estimator_") or _is_fitted(self.estimator) or self._keeps_learning):
            _require_classes(classes, np.unique(labels))
            return self.fit(X, labels, sample_weight=weights, **fit_params)
        given = fit_params | _weighted_by(weights, self.estimator)
        _, routed = self._params_for("partial_fit", given, None)
        if hasattr(self, "estimator_"):
            estimator, method, outputs = self.estimator_, self._method, self._outputs
            if (labels.ndim == 2) != self._is_multilabel:
                raise ValueError(f"y has shape {labels.shape}, unlike that of earlier rows")
        else:
            is_new = not _is_fitted(self.estimator)
            if is_new:
                estimator = clone(self.estimator)
                estimator.partial_fit(X, labels, classes=classes, **routed)
            else:
                estimator = self.estimator if self._is_frozen else copy.deepcopy(self.estimator)
            method = _scoring_method(estimator, X, labels)
            outputs = self._start(estimator, method, labels)
            if is_new:  # There was no fitted estimator to score the first batch.
                return self._set_fitted(estimator, method, outputs, labels)
        if labels.ndim == 1:
            _require_classes(classes, estimator.classes_)
        columns = _columns_of(labels, estimator)
        scores = _scores(getattr(estimator, method)(X), method, estimator, labels.ndim == 2)
        if len(scores) != columns.shape[1]:
            raise ValueError(f"y has {columns.shape[1]} labels a row, not {len(scores)}")
        if self._keeps_learning:
            estimator.partial_fit(X, labels, **routed)
        _learn(outputs, scores, columns, weights)
        return self._set_fitted(estimator, method, outputs, labels)

    def predict_proba(self, X: Any) -> Floats:
        """Calibrated probabilities: one column for each of `classes_`, or for each label."""
        check_is_fitted(self)
        if not hasattr(self, "estimator_"):  # A frozen estimator, and nothing learned yet.
            labels = np.asarray(self.estimator.predict(X))
            method = _scoring_method(self.estimator, None, labels)
            outputs = self._start(self.estimator, method, labels)
            return (
                copy.copy(self)
                ._set_fitted(self.estimator, method, outputs, labels)
                .predict_proba(X)
            )
        response = getattr(self.estimator_, self._method)(X)
        scores = _scores(response, self._method, self.estimator_, self._is_multilabel)
        if (unscored := np.isnan(np.hstack(scores)).any(axis=1)).any():
            raise ValueError(
                f"the estimator gives NaN for X[{unscored.argmax()}]: it may need more rows"
            )
        tables = list(map(class_scores.calibrate_table, self._outputs, scores))
        return np.column_stack([t[:, 1] for t in tables]) if self._is_multilabel else tables[0]

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest label after calibration, which may not be the estimator's own choice."""
        table = self.predict_proba(X)
        is_waiting = not hasattr(self, "estimator_")
        if np.ndim(self.estimator.predict(X)) == 2 if is_waiting else self._is_multilabel:
            return (table > 0.5).astype(np.int64)
        columns: Ints = table.argmax(axis=1)
        return self.classes_[columns]

    def get_metadata_routing(self) -> Any:
        """The routing of keyword arguments, for scikit-learn's metadata routing."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        if not self._is_frozen:
            mapping = MethodMapping().add(caller="fit", callee="fit")
            mapping.add(caller="partial_fit", callee="partial_fit")
            router.add(estimator=self.estimator, method_mapping=mapping)
        return router

    @property
    def calibrators_(self) -> list[Calibrator]:
        return [o.calibrator if isinstance(o, MarginCalibrator) else o for o in self._outputs]

    @property
    def calibrator_(self) -> Calibrator:
        if self._is_multilabel:
            raise AttributeError("there are several labels a row: read calibrators_")
        return self.calibrators_[0]

    @calibrator_.setter
    def calibrator_(self, calibrator: Calibrator) -> None:
        if isinstance(self._outputs[0], MarginCalibrator):
            self._outputs[0].calibrator = calibrator
        else:
            self._outputs[0] = calibrator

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

    def _start(self, estimator: Any, method: str, labels: NDArray[Any]) -> list[Any]:
        counts = [2] * labels.shape[1] if labels.ndim == 2 else [len(estimator.classes_)]
        started = [class_scores.start_calibrator(self.calibrator, count) for count in counts]
        return list(map(MarginCalibrator, started)) if method == "decision_function" else started

    def _set_fitted(
        self, estimator: Any, method: str, outputs: list[Any], labels: NDArray[Any]
    ) -> Self:
        self.estimator_, self._method, self._outputs = estimator, method, outputs
        self._is_multilabel = labels.ndim == 2
        return self

    def _params_for(
        self, method: str, given: dict[str, Any], groups: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The estimator's keywords: under the caller's names, and under its own."""
        if self._is_frozen:
            return {}, {}
        if not get_config()["enable_metadata_routing"]:
            if groups is not None and _takes_groups(self.estimator):
                given = given | {"groups": groups}
            return given, given
        given = given | ({} if groups is None else {"groups": groups})
        routed = process_routing(self, method, **given)["estimator"][method]
        wanted = get_routing_for_object(self.estimator).consumes(method, given)
        return {name: given[name] for name in wanted}, dict(routed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from 0.1.0 has no `cv`, and holds one calibrator."""
        super().__setstate__({"cv": None} | state)
        if calibrator := self.__dict__.pop("calibrator_", None):
            self._method = _scoring_method(self.estimator_, None, np.empty(0))
            is_margin = self._method == "decision_function"
            self._outputs = [MarginCalibrator(calibrator) if is_margin else calibrator]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimator_") or (self._is_frozen and _is_fitted(self.estimator))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        tags.classifier_tags.multi_class = not class_scores.is_binary(self.calibrator)
        return tags


class _WithOwnLabels(BaseEstimator):  # type: ignore[misc]
    """Undoes `cross_val_predict`'s encoding, which an `eval_set` or `class_weight` would lack."""

    def __init__(self, estimator: Any, labels: NDArray[Any]) -> None:
        self.estimator, self.labels = estimator, labels

    def fit(self, X: Any, codes: Ints, **params: Any) -> Self:
        self.estimator_ = clone(self.estimator).fit(X, self.labels[codes], **params)
        self.classes_ = np.searchsorted(self.labels, self.estimator_.classes_)
        return self

    def predict(self, X: Any) -> Any:
        return np.searchsorted(self.labels, self.estimator_.predict(X))

    def predict_proba(self, X: Any) -> Any:
        return self.estimator_.predict_proba(X)

    def decision_function(self, X: Any) -> Any:
        return self.estimator_.decision_function(X)

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.estimator)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)


def _warn_of_copies(X: Any, labels: NDArray[Any]) -> None:
    """Warn of duplicated rows. Rows that share features by chance would often differ in label."""
    if hasattr(X, "tocsr"):
        keys = X.tocsr() @ np.random.default_rng(0).random(X.shape[1])
    else:
        rows = X if isinstance(X, list) else np.asarray(X)
        is_plain = isinstance(rows, np.ndarray) and not rows.dtype.hasobject
        keys = [hash(row.tobytes() if is_plain else str(np.ravel(row).tolist())) for row in rows]
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    _, codes, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    n_repeats, n_differing = len(labels) - firsts.size, (codes != codes[firsts[which]]).sum()
    by_chance = n_repeats * (1 - ((counts / len(labels)) ** 2).sum())
    if n_repeats > 0.05 * len(labels) and by_chance > 10 * (1 + n_differing):
        warnings.warn(
            f"{n_repeats:,} rows repeat another row and its label. Copies in different folds make "
            "the held-out scores look too good: pass groups= to keep them together",
            stacklevel=3,
        )


def _check_rows(
    X: Any, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[NDArray[Any], Floats | None]:
    """The labels and weights. Features are the estimator's to check."""
    dense: Any = y.toarray() if hasattr(y, "toarray") else y
    is_table = dense is not None and np.ndim(np.asarray(dense)) == 2
    is_multilabel = is_table and type_of_target(dense) == "multilabel-indicator"
    labels = np.asarray(dense) if is_multilabel else column_or_1d(y, warn=True)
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


def _takes_groups(estimator: Any) -> bool:
    """Whether its `fit` takes `groups`, or it is a search whose splitter needs them."""
    folds = get_routing_for_object(getattr(estimator, "cv", None))
    return bool(has_fit_parameter(estimator, "groups") or folds.consumes("split", ["groups"]))


def _is_fitted(estimator: Any) -> bool:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def _require_classes(classes: ArrayLike | None, known: NDArray[Any]) -> None:
    if classes is not None and not np.array_equal(np.unique(classes), np.sort(known)):
        raise ValueError(f"classes is {classes}, but the estimator is fitted on {known.tolist()}")


def _columns_of(labels: NDArray[Any], estimator: Any) -> Ints:
    """For each row and output, the column of its class."""
    if labels.ndim == 2:
        return (labels > 0).astype(np.int64)
    classes = estimator.classes_
    column_of = {label: column for column, label in enumerate(classes.tolist())}
    columns = np.array([column_of.get(label, -1) for label in labels.tolist()], np.int64)
    if (columns < 0).any():
        row = columns.argmin()
        raise ValueError(
            f"y[{row}] is {labels.item(row)!r}: the estimator's classes are {classes.tolist()}"
        )
    return columns[:, None]


def _scoring_method(estimator: Any, X: Any, labels: NDArray[Any]) -> str:
    """The method of a fitted estimator that gives a score for each class."""
    if hasattr(estimator, "predict_proba"):
        has_margins = X is not None and labels.ndim == 1 and hasattr(estimator, "decision_function")
        return "decision_function" if has_margins and _saturates(estimator, X) else "predict_proba"
    if not hasattr(estimator, "decision_function"):
        raise TypeError(f"{estimator!r} has neither predict_proba nor decision_function")
    # Three classes make three pairs, so the width of the scores would not give this away.
    if labels.ndim == 1 and len(estimator.classes_) > 2 and _scores_pairs(estimator):
        raise ValueError('decision_function_shape="ovo" scores pairs of classes: use "ovr"')
    return "decision_function"


def _saturates(estimator: Any, X: Any) -> bool:
    """Whether its probabilities are the softmax of its margins, and often saturate at 0 or 1."""
    table = np.asarray(estimator.predict_proba(X), np.float64)
    if np.mean(table.max(axis=1) > expit(KNEE + 4)) <= 0.02:
        return False
    margins = np.asarray(estimator.decision_function(X), np.float64)
    margins = np.column_stack([0 * margins, margins]) if margins.ndim == 1 else margins
    return margins.shape == table.shape and np.allclose(softmax(margins, axis=1), table, atol=1e-6)


def _scores_pairs(estimator: Any) -> bool:
    if isinstance(estimator, FrozenEstimator):
        return _scores_pairs(estimator.estimator)
    if isinstance(estimator, Pipeline):
        return _scores_pairs(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _scores_pairs(estimator.best_estimator_)
    return getattr(estimator, "decision_function_shape", None) == "ovo"


def _scores(response: Any, method: str, estimator: Any, is_multilabel: bool) -> list[Floats]:
    """For each output, a table of probabilities or margins with one column a class."""
    if isinstance(response, list) and is_multilabel:  # A table for each label, as from a forest.
        # A label that never varied has one column.
        pairs = zip(response, estimator.classes_, strict=True)
        response = np.column_stack([np.asarray(t)[:, -1] * (c[-1] > 0) for t, c in pairs])
    scores = np.asarray(response, np.float64)
    if is_multilabel or (scores.ndim == 1 and method == "decision_function"):
        columns = scores.reshape(len(scores), -1).T
        is_margin = method == "decision_function"
        tables = [np.column_stack([np.zeros(c.size) if is_margin else 1 - c, c]) for c in columns]
    else:
        tables = [scores]
    if not is_multilabel and tables[0].shape[1:] != (n_classes := len(estimator.classes_),):
        raise ValueError(
            f"{method} gives scores of shape {scores.shape}, and there are {n_classes} classes"
        )
    return tables


def _folds(cv: Any, method: str, X: Any, labels: NDArray[Any], groups: Any) -> list[Any]:
    """The splits, or none if no split would leave enough classes to fit.

    That is two, or three where multiclass decision values are needed.
    """
    if cv is not None and not isinstance(cv, numbers.Integral):
        splitter = check_cv(cv)
        is_grouped = get_routing_for_object(splitter).consumes("split", ["groups"])
        return list(splitter.split(X, labels, groups if is_grouped else None))
    most = len(labels if groups is None else np.unique(groups))
    if labels.ndim == 1:
        counts = np.sort(np.unique_counts(labels).counts)
        if counts[-3 if method == "decision_function" and counts.size > 2 else -2] < 2:
            return []
        most = min(most, counts[-2])
        kind = StratifiedKFold if groups is None else StratifiedGroupKFold
    else:
        kind = KFold if groups is None else GroupKFold
    if most < 2:
        raise ValueError("there is only one group or row, and held-out scores need at least two")
    n_folds = min(_FOLDS, most) if cv is None else cv
    return list(kind(n_folds, shuffle=True, random_state=0).split(X, labels, groups))


def _learn(outputs: list[Any], scores: list[Floats], columns: Ints, weights: Floats | None) -> None:
    for output, table, outcomes in zip(outputs, scores, columns.T, strict=True):
        scored = ~np.isnan(table).any(axis=1)  # Naive Bayes gives NaN until it has seen a variance.
        scaled = class_scores.scores_for(output, table[scored])
        output.learn(scaled, outcomes[scored], None if weights is None else weights[scored])
