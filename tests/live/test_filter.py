"""The filter, against a regression that is known and against a batch fit of it."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from driftcal import LiveCalibrator

SHIFTS, STEPS, EACH = np.array([-0.6, -0.2, 0.0, 0.3, 0.8]), 80, 500


@pytest.fixture(scope="module")
def stream():
    rng, n = np.random.default_rng(0), STEPS * EACH
    z, shop, noise = rng.normal(-1, 1.2, n), rng.integers(5, size=n), rng.integers(20, size=n)
    y = rng.random(n) < expit(0.3 + 0.7 * z + SHIFTS[shop])
    live = LiveCalibrator("10h")
    for step, rows in enumerate(np.arange(n).reshape(STEPS, EACH)):
        context = {"shop": shop[rows], "noise": noise[rows]}
        live.issue(rows, expit(z[rows]), time=step * 3600, context=context)
        live.resolve(rows, y[rows], time=step * 3600 + 60)
    return live, z, shop, noise, y


def test_it_comes_close_to_a_batch_fit_of_the_right_model(stream):
    live, z, shop, noise, y = stream
    design = np.column_stack([z, np.eye(5)[shop]])
    batch = LogisticRegression(C=1e6).fit(design, y).decision_function(design)
    ours = logit(live.calibrate(expit(z), context={"shop": shop, "noise": noise}))
    assert np.abs(ours - batch).mean() < 0.1 * np.abs(z - batch).mean()


def test_a_useless_column_has_next_to_no_effect(stream):
    context = {"shop": np.full(20, 2), "noise": np.arange(20)}
    assert logit(stream[0].calibrate(np.full(20, 0.3), context=context)).std() < 0.02


def test_intervals_cover_the_truth(stream):
    live, z, shop, noise, _ = stream
    told = live.interval(expit(z), context={"shop": shop, "noise": noise})
    truth = expit(0.3 + 0.7 * z + SHIFTS[shop])
    assert ((told.low < truth) & (truth < told.high)).mean() > 0.9
    assert np.median(logit(told.high) - logit(told.low)) < 0.8
