"""The main metrics on a million rows, beside the libraries that the tests use as oracles."""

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

    def regression(y, p):
        return LogisticRegression(C=np.inf).fit(logit(p)[:, None], y)

    ours, theirs = race(
        partial(driftcal.expected_calibration_error, y, p), partial(rival_ece, y, p)
    )
    yield faster("expected_calibration_error, a million rows", ours, theirs, "streamcal 0.1.0", 10)

    curve, sklearn_curve = driftcal.reliability_curve, partial(calibration_curve, n_bins=10)
    by_counts = partial(curve, bins="equal_count"), partial(sklearn_curve, strategy="quantile")
    decompose = partial(scoring.decompose, scoring_function=scoring.SquaredError())
    contests = {
        "scikit-learn": [
            ("brier_score", driftcal.brier_score, metrics.brier_score_loss, binary),
            ("log_loss", driftcal.log_loss, metrics.log_loss, binary),
            ("log_loss, 10 classes", driftcal.log_loss, metrics.log_loss, multiclass),
            ("calibration_slope", driftcal.calibration_slope, regression, binary),
            ("reliability_curve, log-odds", curve, sklearn_curve, binary),
            ("reliability_curve, equal counts", *by_counts, binary),
        ],
        "relplot": [("smooth_ece", driftcal.smooth_ece, lambda y, p: relplot.smECE(p, y), binary)],
        "model-diagnostics": [("decompose", driftcal.decompose, decompose, binary)],
    }
    for rival, entries in contests.items():
        for name, metric, oracle, rows in entries:
            ours, theirs = race(partial(metric, *rows), partial(oracle, *rows), rounds=3)
            yield faster(f"{name}, a million rows", ours, theirs, rival, 1)

    ours, theirs = race(partial(driftcal.threshold, y, p, precision=0.8), partial(np.sort, p))
    yield costs("threshold, a million rows", ours, theirs, "sorting them", 2)
