"""Every metric on a million rows, beside the library that its tests use as an oracle."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import relplot
from model_diagnostics import scoring
from scipy.special import expit, logit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

import driftcal
from benchmarks.harness import Result, costs, faster, race
from benchmarks.rivals import streamcal

ROWS = 1_000_000


def run() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    p = rng.beta(2, 5, ROWS)
    y = (rng.random(ROWS) < expit(1.5 * logit(p) + 0.3)).astype(float)
    table = softmax(rng.normal(size=(ROWS, 10)), axis=1)
    classes = rng.integers(0, 10, ROWS)
    binary, multiclass = (y, p), (classes, table)
    rival_ece = streamcal("0.1.0").expected_calibration_error

    def top_label_by_relplot(classes, table):
        confidence, right = relplot.metrics.multiclass_logits_to_confidences(table, classes, True)
        return relplot.metrics.binnedECE(confidence, right, 20)

    def each_class_by_streamcal(classes, table):
        return [rival_ece(classes == k, column) for k, column in enumerate(table.T)]

    def regression(y, p):
        return LogisticRegression(C=np.inf).fit(logit(p)[:, None], y)

    def ratio_of_one_bin(y, p):
        return np.divide(*calibration_curve(y, p, n_bins=1))

    ours, theirs = race(
        partial(driftcal.expected_calibration_error, y, p), partial(rival_ece, y, p)
    )
    yield faster("expected_calibration_error, a million rows", ours, theirs, "streamcal 0.1.0", 10)

    curve, sklearn_curve = driftcal.reliability_curve, partial(calibration_curve, n_bins=10)
    contests = {
        "scikit-learn": [
            ("brier_score", driftcal.brier_score, metrics.brier_score_loss, binary),
            ("brier_score, 10 classes", driftcal.brier_score, metrics.brier_score_loss, multiclass),
            ("log_loss", driftcal.log_loss, metrics.log_loss, binary),
            ("log_loss, 10 classes", driftcal.log_loss, metrics.log_loss, multiclass),
            ("observed_over_expected", driftcal.observed_over_expected, ratio_of_one_bin, binary),
            ("calibration_slope", driftcal.calibration_slope, regression, binary),
            ("calibration_intercept", driftcal.calibration_intercept, regression, binary),
            ("reliability_curve, log-odds", curve, sklearn_curve, binary),
            (
                "reliability_curve, equal counts",
                partial(curve, bins="equal_count"),
                partial(sklearn_curve, strategy="quantile"),
                binary,
            ),
        ],
        "relplot": [
            ("smooth_ece", driftcal.smooth_ece, lambda y, p: relplot.smECE(p, y), binary),
            ("top_label_ece, 10 classes", driftcal.top_label_ece, top_label_by_relplot, multiclass),
        ],
        "streamcal 0.1.0": [
            ("debiased_ece", driftcal.debiased_ece, rival_ece, binary),
            (
                "classwise_ece, 10 classes",
                driftcal.classwise_ece,
                each_class_by_streamcal,
                multiclass,
            ),
        ],
        "model-diagnostics": [
            (
                "decompose",
                driftcal.decompose,
                partial(scoring.decompose, scoring_function=scoring.SquaredError()),
                binary,
            )
        ],
    }
    for rival, entries in contests.items():
        for name, metric, oracle, rows in entries:
            ours, theirs = race(partial(metric, *rows), partial(oracle, *rows), rounds=3)
            yield faster(f"{name}, a million rows", ours, theirs, rival, 1)

    for goal in ({"precision": 0.8}, {"recall": 0.9}, {"precision": 0.9999}):
        ours, theirs = race(partial(driftcal.threshold, y, p, **goal), partial(np.sort, p))
        yield costs(f"threshold, {goal}, a million rows", ours, theirs, "sorting them", 2)

    add = driftcal.RunningSummary().add
    one, many = race(partial(add, y[:1], p[:1]), partial(add, y[:10_000], p[:10_000]))
    yield Result("RunningSummary.add, one row", one * 1e6, " µs")
    yield Result("RunningSummary.add, 10,000 rows", many * 1e5, " ns a row")
