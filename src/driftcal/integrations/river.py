"""A River classifier whose probabilities are calibrated as it learns."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.extras import needs_extra
from driftcal.core.types import Floats
from driftcal.integrations import class_scores

with needs_extra("river"):
    from river import base, linear_model, naive_bayes

__all__ = ["CalibratedClassifier"]

_RECENT_ROWS = 1000

Label = base.typing.ClfTarget
Probabilities = dict[Label, float]


class CalibratedClassifier(base.Wrapper[base.Classifier], base.Classifier):
    """Calibrates a classifier on the scores it gives each row just before learning it.

    Classes may appear at any time. Each new one restarts the calibrator, which then relearns the
    last 1,000 rows.

    >>> from river import datasets, evaluate, metrics, naive_bayes
    >>> def log_loss(model):
    ...     return evaluate.progressive_val_score(datasets.Phishing(), model, metrics.LogLoss())
    >>> raw = naive_bayes.GaussianNB()
    >>> log_loss(CalibratedClassifier(raw.clone())).is_better_than(log_loss(raw))
    True

    Args:
        classifier: A classifier or pipeline with `predict_proba_one`.
        calibrator: It is copied, with whatever it has learned. The default is self-tuning.

    Attributes:
        calibrator_: The fitted calibrator. Its columns are the labels in sorted order, so a binary
            one forecasts the probability of the greater label.
    """

    def __init__(self, classifier: base.Classifier, calibrator: Calibrator | None = None) -> None:
        self.classifier = classifier
        self.calibrator = calibrator
        n_classes = class_scores.n_classes_of(calibrator) or 2
        self.calibrator_ = class_scores.start_calibrator(calibrator, n_classes)
        self._columns: dict[Label, int] = {}
        self._recent: deque[tuple[Probabilities, Label, float]] = deque(maxlen=_RECENT_ROWS)

    def learn_one(self, x: dict[Any, Any], y: Label, w: float = 1.0, **kwargs: Any) -> None:
        """Score the row for the calibrator, then let the classifier learn it, with weight `w`."""
        w = checks.check_real(w, "w", high=checks.MAX_WEIGHT)
        raw = self.classifier.predict_proba_one(x, **kwargs)
        self._add_labels([*raw, y])
        if w != 1 and _takes_weights(self.classifier):
            kwargs["w"] = w
        self.classifier.learn_one(x, y, **kwargs)
        # If the classifier has not seen the label y, its scores say nothing of calibration.
        if y in raw and _is_forecast(raw):
            self._learn([(raw, y, w)])
            self._recent.append((raw, y, w))

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> Probabilities:
        """The calibrated probability of each label that the classifier gives."""
        raw = self.classifier.predict_proba_one(x, **kwargs)
        if not _is_forecast(raw):
            is_boolean = not self._multiclass and {*self._columns, *raw} <= {False, True}
            return _with_both_labels(raw) if is_boolean else raw
        self._add_labels(raw)
        row = class_scores.calibrate_table(self.calibrator_, self._table([raw]))[0].tolist()
        total = sum(row[self._columns[label]] for label in raw)
        return {label: row[self._columns[label]] / total for label in raw}

    def _add_labels(self, labels: Iterable[Label]) -> None:
        """Give each unseen label a column, and refit the calibrator on the recent rows."""
        if new := set(labels) - self._columns.keys():
            known = sorted([*self._columns, *new], key=lambda y: (isinstance(y, str), y))
            self.calibrator_ = class_scores.start_calibrator(self.calibrator, max(len(known), 2))
            self._columns = {label: column for column, label in enumerate(known)}
            if self._recent:
                self._learn(self._recent)

    def _learn(self, rows: Iterable[tuple[Probabilities, Label, float]]) -> None:
        scores, labels, weights = zip(*rows, strict=True)
        scaled = class_scores.scores_for(self.calibrator_, self._table(scores))
        self.calibrator_.learn(scaled, [self._columns[label] for label in labels], weights)

    def _table(self, rows: Iterable[Probabilities]) -> Floats:
        table = np.array([[raw.get(label, 0.0) for label in self._columns] for raw in rows], float)
        table /= table.sum(axis=1, keepdims=True)
        return table

    @property
    def _wrapped_model(self) -> base.Classifier:
        return self.classifier

    @property
    def _multiclass(self) -> bool:
        return self.classifier._multiclass and not class_scores.is_binary(self.calibrator)

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"classifier": linear_model.LogisticRegression()}
        yield {"classifier": naive_bayes.GaussianNB()}  # type: ignore[no-untyped-call]


def _is_forecast(raw: Probabilities) -> bool:
    """Whether these are usable probabilities. A barely trained classifier may give none."""
    return len(raw) > 1 and sum(raw.values()) > 0


def _with_both_labels(raw: Probabilities) -> Probabilities:
    """River expects False and True of a binary classifier, even before it has met them."""
    chance = raw.get(True, 0.0) if sum(raw.values()) > 0 else 0.5
    return {False: 1 - chance, True: chance}


def _takes_weights(classifier: base.Classifier) -> bool:
    """The test that `progressive_val_score` makes before it passes `w`."""
    parameters = inspect.signature(classifier.learn_one).parameters.values()
    return any(each.name == "w" or each.kind is each.VAR_KEYWORD for each in parameters)
