"""The scikit-learn wrapper with wide margins, grouped rows, routed keywords and several labels."""

import numpy as np
import pytest
import sklearn
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import driftcal
from driftcal.integrations.sklearn import StreamingCalibratedClassifier as Calibrated


class Margins(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, note=None):
        self.classes_, self.note_ = np.unique(y), note
        return self

    def decision_function(self, X):
        return X[:, 0]

    def predict(self, X):
        return (X[:, 0] > 0).astype(int)


class Squashed(Margins):
    def predict_proba(self, X):
        return expit(np.column_stack([-X[:, 0], X[:, 0]]))


@pytest.mark.parametrize("kind", [Margins, Squashed])
@pytest.mark.parametrize("offset", [0, 300])
def test_wide_margins_keep_their_rates(kind, offset):
    rng, levels = np.random.default_rng(0), np.array([[-50.0], [-20], [20], [50]])
    X = rng.choice(levels, 20_000)
    y = (rng.random(len(X)) < expit(X[:, 0] / 25)).astype(int)
    streamed = Calibrated(FrozenEstimator(kind().fit(X, y)))
    for rows in np.split(np.arange(len(X)), 20):
        streamed.partial_fit(X[rows] + offset, y[rows])
    for model in (streamed, Calibrated(kind()).fit(X + offset, y)):
        found = model.predict_proba(levels + offset)[:, 1]
        assert found == pytest.approx([0.119, 0.310, 0.690, 0.881], abs=0.02)


def repeated_noise():
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(1200, 5)), rng.integers(0, 2, 1200), np.arange(200).repeat(5)
    return X[groups], y[groups], groups, X[200:], y[200:]


@pytest.mark.parametrize("cv", [None, 4, GroupKFold(3)])
def test_groups_stay_in_one_fold(cv):
    X, y, groups, new_X, new_y = repeated_noise()
    forest = RandomForestClassifier(20, random_state=0)

    def loss(model):
        return driftcal.log_loss(new_y, model.predict_proba(new_X))

    assert loss(Calibrated(forest, cv=cv).fit(X, y, groups=groups)) < 0.72
    with sklearn.config_context(enable_metadata_routing=True):
        assert loss(make_pipeline(Calibrated(forest, cv=cv)).fit(X, y, groups=groups)) < 0.72
    assert cv is not None or loss(Calibrated(forest).fit(X, y)) > 0.9


def test_keywords_reach_the_model_as_they_would_without_the_wrapper():
    X, y, groups, _, _ = repeated_noise()
    assert Calibrated(Margins()).fit(X, y, groups=groups, note="a").estimator_.note_ == "a"
    search = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, cv=GroupKFold(2))
    Calibrated(search, cv=2).fit(X, y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        model = Calibrated(Margins().set_fit_request(note="remark"))
        params = {"remark": "b", "groups": groups}
        fits = cross_validate(model, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
        assert [each.estimator_.note_ for each in fits["estimator"]] == ["b", "b"]
        Calibrated(search, cv=2).fit(X, y, groups=groups)


@pytest.mark.parametrize(
    "estimator",
    [
        OneVsRestClassifier(LogisticRegression(C=0.003)),
        OneVsRestClassifier(LinearSVC()),
        RandomForestClassifier(20, min_samples_leaf=30, random_state=0),
    ],
)
def test_several_labels_a_row_get_a_forecast_each(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    Y = (rng.random(X.shape) < (truth := expit(2 * X - 1))).astype(int)
    model = Calibrated(estimator).fit(X[:2000], Y[:2000]).partial_fit(X[2000:2100], Y[2000:2100])
    assert np.abs(model.predict_proba(X[2100:]) - truth[2100:]).mean() < 0.07
    assert [calibrator.n_seen for calibrator in model.calibrators_] == [2100] * 3
    assert model.predict(X).shape == Calibrated(FrozenEstimator(model)).predict(X).shape == Y.shape


def test_every_fold_is_fitted_on_the_callers_own_labels():
    class Stopping(Squashed):
        def fit(self, X, y, eval_set):
            assert set(eval_set[1]) == set(y)
            return super().fit(X, y)

    X = np.random.default_rng(0).normal(size=(100, 1))
    y = np.where(X[:, 0] > 0, "spam", "ham")
    model = Calibrated(Stopping()).fit(X, y, eval_set=(X, y))
    assert model.predict(np.array([[-2.0], [2.0]])).tolist() == ["ham", "spam"]


@pytest.mark.filterwarnings("error")
def test_copied_rows_without_groups_get_a_warning():
    X, y, groups, _, _ = repeated_noise()
    with pytest.warns(UserWarning, match="pass groups="):
        Calibrated(GaussianNB()).fit(X, y)
    Calibrated(GaussianNB()).fit(X, y, groups=groups)
    Calibrated(GaussianNB()).fit(np.sign(X[:, :2]), y)  # Equal only by chance.
