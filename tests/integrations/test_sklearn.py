import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris, make_classification
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import driftcal
from driftcal.integrations.sklearn import StreamingCalibratedClassifier as Calibrated

pytestmark = pytest.mark.usefixtures("array_api")


@pytest.fixture
def array_api(monkeypatch):
    """Without this, scikit-learn skips one of its checks."""
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")


def redundant_features(n_classes=2):
    """Naive Bayes counts their evidence many times over, so it is far too sure."""
    return make_classification(
        6000, 30, n_informative=4, n_redundant=26, n_classes=n_classes, random_state=0
    )


@parametrize_with_checks(
    [
        Calibrated(LogisticRegression()),
        Calibrated(GaussianNB(), driftcal.OnlinePlattScaling()),
        Calibrated(SGDClassifier(random_state=0)),
    ]
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_sample_weights_list,
        estimator_checks.check_sample_weights_not_an_array,
        estimator_checks.check_sample_weights_not_overwritten,
        estimator_checks.check_sample_weights_pandas_series,
        estimator_checks.check_sample_weights_shape,
    ],
)
def test_scikit_learns_checks_of_weights(check):
    """It runs these only where `fit` names its weights. Repeats would fall in other folds."""
    check("Calibrated", Calibrated(LogisticRegression()))


def test_feature_names_are_kept_and_checked():
    check_dataframe_column_names_consistency("Calibrated", Calibrated(GaussianNB()))


@pytest.mark.parametrize("labels", [[False, True], [7, -1], ["ok", "fraud"], ["c", "a", "b"]])
@pytest.mark.parametrize("how", ["fit", "frozen", "partial_fit"])
def test_lowers_log_loss_for_labels_of_any_type(labels, how):
    X, y = redundant_features(len(labels))
    y = np.array(labels)[y]
    raw = GaussianNB().fit(X[:2000], y[:2000])
    if how == "fit":
        model = Calibrated(GaussianNB()).fit(X[:2000], y[:2000])
    elif how == "frozen":
        model = Calibrated(FrozenEstimator(raw)).fit(X[2000:4000], y[2000:4000])
    else:
        model = Calibrated(GaussianNB())
        for rows in np.split(np.arange(2000), 20):
            model.partial_fit(X[rows], y[rows], classes=labels)
    losses = [log_loss(y[4000:], each.predict_proba(X[4000:])) for each in (model, raw)]
    assert losses[0] < 0.8 * losses[1]
    assert set(model.predict(X)) == set(labels)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_memoriser_of_coin_flips_is_not_believed(method):
    rng = np.random.default_rng(0)
    X, y = rng.random((3000, 2)), rng.integers(0, 2, 3000)
    model = getattr(Calibrated(KNeighborsClassifier(1)), method)(X[:2000], y[:2000])
    assert log_loss(y[2000:], model.predict_proba(X[2000:])) < 0.75  # ln 2 is 0.693.
    leaky = Calibrated(FrozenEstimator(model.estimator_)).fit(X[:2000], y[:2000])
    assert log_loss(y[2000:], leaky.predict_proba(X[2000:])) > 3


@pytest.mark.parametrize("frozen", [False, True])
def test_partial_fit_scores_each_batch_before_the_estimator_learns_it(frozen):
    X, y = redundant_features()
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    given = GaussianNB().fit(X[:100], y[:100])
    before = pickle.dumps(given)
    model = Calibrated(FrozenEstimator(given) if frozen else given)
    estimator, calibrator = pickle.loads(before), driftcal.AutoCalibrator()
    for rows in np.split(np.arange(100, 600), 5):
        model.partial_fit(X[rows], y[rows], sample_weight=weights[rows])
        calibrator.learn(estimator.predict_proba(X[rows])[:, 1], y[rows], weights[rows])
        if not frozen:
            estimator.partial_fit(X[rows], y[rows], sample_weight=weights[rows])
    expected = calibrator.calibrate(estimator.predict_proba(X)[:, 1])
    np.testing.assert_array_equal(model.predict_proba(X)[:, 1], expected)
    assert pickle.dumps(given) == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_stream_may_start_one_row_at_a_time(n_classes):
    (X, y), model = redundant_features(n_classes), Calibrated(GaussianNB())
    for row in range(60):
        model.partial_fit(X[[row]], y[[row]], classes=range(n_classes))
    assert 0 < model.calibrator_.n_seen < 59
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("piped", [False, True])
def test_weights_in_fit_reach_the_estimator_and_the_calibrator(piped):
    rng = np.random.default_rng(0)
    X, y = rng.random((4000, 1)), rng.integers(0, 2, 4000)
    estimator = make_pipeline(StandardScaler(), GaussianNB()) if piped else GaussianNB()
    model = Calibrated(estimator).fit(X, y, sample_weight=np.where(y, 1 / 4, 1))
    fitted = model.estimator_[-1] if piped else model.estimator_
    assert fitted.class_prior_[1] == pytest.approx(0.2, abs=0.02)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("estimator", [GaussianNB(), LinearSVC()])
def test_rows_sorted_by_class_are_not_taken_for_drift(estimator):
    X, y = load_iris(return_X_y=True)
    model = make_pipeline(StandardScaler(), Calibrated(estimator)).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X).mean(axis=0), 1 / 3, atol=0.05)
    assert model.score(X, y) > 0.9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [GaussianNB(), LinearSVC()])
def test_a_class_with_one_row_does_not_stop_calibration(estimator):
    X, y = load_iris(return_X_y=True)
    y[0] = 3
    model = Calibrated(estimator).fit(X, y)
    assert model.calibrator_.n_seen == 150
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_wraps_a_pipeline_over_text_and_can_be_searched():
    texts, y = pd.Series(["win cash now", "lunch at noon"] * 20), ["spam", "ham"] * 20
    model = Calibrated(make_pipeline(CountVectorizer(), MultinomialNB()))
    grid = {
        "estimator__multinomialnb__alpha": [0.1, 1],
        "calibrator": [None, driftcal.MWUCalibrator()],
    }
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=2).fit(texts, y)
    assert search.predict(["cash", "lunch"]).tolist() == ["spam", "ham"]


@pytest.mark.parametrize("given", [driftcal.MWUCalibrator(), driftcal.OnlineTemperatureScaling()])
def test_a_given_calibrator_is_copied_with_what_it_learned(given):
    X, y = redundant_features()
    given.update(0.5 if given.inputs == "binary" else [1.0, 0.0], 1)
    model = Calibrated(GaussianNB(), given)
    for each in (model, model, clone(model)):
        assert each.fit(X[:200], y[:200]).calibrator_.n_seen == 201
    assert given.n_seen == 1


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        (["a", "z"], {}, r"y\[1\] is 'z': the estimator's classes are \['a', 'b'\]"),
        (["a", "b"], {"sample_weight": [1, -1]}, r"sample_weight\[1\] is -1"),
        (["a", "b"], {"classes": ["a", "b", "c"]}, "the estimator is fitted on"),
        (["a"], {}, "inconsistent numbers of samples"),
    ],
)
def test_a_refused_batch_changes_nothing(y, arguments, message):
    model = Calibrated(GaussianNB()).fit([[0], [1], [2], [3], [4], [5]], list("aaabbb"))
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit([[0], [1]], y, **arguments)
    assert pickle.dumps(model) == before


def test_refusals_name_their_cause():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="there are 3 classes"):
        Calibrated(GaussianNB(), driftcal.AutoCalibrator()).fit(X, y)
    trained = driftcal.AutoMulticlassCalibrator()
    trained.learn([0, 1, 2, 3], 0)
    with pytest.raises(ValueError, match="has learned 4 classes, and there are 3"):
        Calibrated(GaussianNB(), trained).fit(X, y)
    with pytest.raises(TypeError, match="calibrator is 'auto'"):
        Calibrated(GaussianNB(), "auto").fit(X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_frozen_estimator_forecasts_before_it_learns(n_classes):
    X, y = redundant_features(n_classes)
    fitted = LogisticRegression().fit(X[:500], y[:500])
    model = Calibrated(FrozenEstimator(fitted))
    np.testing.assert_allclose(model.predict_proba(X), fitted.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal(model.predict(X), fitted.predict(X))
    assert model.partial_fit(X[500:600], y[500:600]).calibrator_.n_seen == 100


def test_scores_for_pairs_of_classes_are_refused():
    (X, y), svc = load_iris(return_X_y=True), SVC(decision_function_shape="ovo")
    piped = make_pipeline(StandardScaler(), clone(svc)).fit(X, y)
    for estimator in (svc, FrozenEstimator(piped), GridSearchCV(svc, {"C": [1]})):
        with pytest.raises(ValueError, match="pairs of classes"):
            Calibrated(estimator).fit(X, y)
    assert Calibrated(svc).fit(X, y > 0).score(X, y > 0) == 1


def test_scores_must_have_a_column_for_each_class():
    X, y = load_iris(return_X_y=True)
    fitted = LinearSVC().fit(X, y)
    fitted.classes_ = np.arange(4)
    with pytest.raises(ValueError, match=r"shape \(150, 3\), and there are 4 classes"):
        Calibrated(FrozenEstimator(fitted)).partial_fit(X, y)


def test_too_few_classes_to_split_leave_the_calibrator_untaught():
    X, y = load_iris(return_X_y=True)
    model = Calibrated(LinearSVC()).fit(X[:101], y[:101])
    assert (model.calibrator_.n_seen, model.predict_proba(X).shape) == (0, (150, 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_estimator_that_gives_nan_is_named():
    model = Calibrated(GaussianNB()).partial_fit([[1.0]], [0], classes=[0, 1])
    with pytest.raises(ValueError, match=r"estimator gives NaN for X\[0\]"):
        model.predict_proba([[1.0]])
