import pickle

import numpy as np
import pytest
from river import checks, datasets, evaluate, linear_model, metrics, naive_bayes, preprocessing

import driftcal
from driftcal.integrations.river import CalibratedClassifier

MODELS = [CalibratedClassifier(**params) for params in CalibratedClassifier._unit_test_params()]


def blobs(labels, rows, rng):
    """One noisy feature five times over, which makes naive Bayes far too sure."""
    for index in rng.integers(0, len(labels), rows):
        yield dict.fromkeys(range(5), rng.normal(index, 1)), labels[index]


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.slow
def test_rivers_own_checks(model):
    checks.check_estimator(model)


@pytest.mark.parametrize(
    ("dataset", "metric"),
    [(datasets.Phishing(), metrics.LogLoss), (datasets.ImageSegments(), metrics.CrossEntropy)],
)
def test_lowers_the_log_loss_of_naive_bayes(dataset, metric):
    raw, calibrated = (
        evaluate.progressive_val_score(dataset.take(1000), model, metric()).get()
        for model in (naive_bayes.GaussianNB(), CalibratedClassifier(naive_bayes.GaussianNB()))
    )
    assert calibrated < 0.7 * raw


def test_the_calibrator_sees_each_score_from_before_the_row_was_learned():
    pipeline = preprocessing.StandardScaler() | linear_model.LogisticRegression()
    given, calibrator = driftcal.OnlinePlattScaling(), driftcal.OnlinePlattScaling()
    model = CalibratedClassifier(pipeline.clone(), given)
    for row, (x, y) in enumerate(datasets.Phishing().take(200)):
        w = 1 + row % 3
        expected = calibrator.update(pipeline.predict_proba_one(x)[True], y, sample_weight=w)
        assert model.predict_proba_one(x) == pytest.approx({False: 1 - expected, True: expected})
        model.learn_one(x, y, w=w)
        pipeline.learn_one(x, y, w=w)
    assert given.n_seen == model.clone().calibrator_.n_seen == 0


def test_a_weight_is_kept_from_a_classifier_that_takes_none():
    rows = [(x, y, {"w": 2.0}) for x, y in datasets.Phishing().take(50)]
    model = CalibratedClassifier(naive_bayes.GaussianNB())
    evaluate.progressive_val_score(rows, model, metrics.LogLoss())
    assert model.classifier.class_counts.total() == 50


def test_a_late_class_joins_without_losing_the_calibration():
    rng, model = np.random.default_rng(0), CalibratedClassifier(naive_bayes.GaussianNB())
    for x, y in [*blobs(["b", "c"], 1500, rng), *blobs(["b", "c", 0], 20, rng)]:
        model.learn_one(x, y)
    on_b = dict.fromkeys(range(5), -0.5)  # The true chance of "b" there is 0.69.
    assert model.classifier.predict_proba_one(on_b)["b"] > 0.98
    assert model.predict_proba_one(on_b)["b"] == pytest.approx(0.69, abs=0.1)
    for x, y in blobs(["b", "c", 0], 300, rng):
        model.learn_one(x, y)
    assert model.predict_one(dict.fromkeys(range(5), 3.0)) == 0


def test_a_trained_pair_is_calibrated_from_the_first_forecast():
    classifier, calibrator = linear_model.LogisticRegression(), driftcal.AutoCalibrator()
    calibrator.learn([0.5] * 1000, [1, 0, 0, 0] * 250)
    model = CalibratedClassifier(classifier, calibrator)
    assert model.predict_proba_one({"x": 1})[True] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("y", "w", "message"), [("c", 1, "3 classes"), ("a", -1, "w is -1")])
def test_a_refused_row_changes_nothing(y, w, message):
    model = CalibratedClassifier(naive_bayes.GaussianNB(), driftcal.AutoCalibrator())
    for x, label in blobs(["a", "b"], 20, np.random.default_rng(0)):
        model.learn_one(x, label)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.learn_one(x, y, w=w)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("calibrator", [driftcal.AutoCalibrator(), driftcal.MWUCalibrator()])
@pytest.mark.slow
def test_rivers_own_checks_with_a_binary_calibrator(calibrator):
    checks.check_estimator(CalibratedClassifier(naive_bayes.GaussianNB(), calibrator))


def test_other_labels_are_not_joined_by_false_and_true():
    model = CalibratedClassifier(naive_bayes.GaussianNB(), driftcal.AutoCalibrator())
    model.learn_one({"x": 1}, "a")
    assert list(model.predict_proba_one({"x": 1})) == ["a"]
