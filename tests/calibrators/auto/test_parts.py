"""The self-tuning calibrators' mathematics, against textbook versions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss

from driftcal import Tally
from driftcal.calibrators.auto import curves, drift, history, mixing
from driftcal.calibrators.auto import filter as logistic_filter


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_are_the_minimum_over_the_simplex(seed):
    rng = np.random.default_rng(seed)
    start, d = rng.dirichlet(np.ones(8)), rng.normal(size=(8, 40))
    curvature, pull = rng.random(40), rng.normal(size=40) * 3
    mix = mixing.new_mix(start)
    mixing.add_evidence(mix, d, curvature, pull, 40)
    mixing.choose_shares(mix)

    def loss(w):
        return curvature @ (w @ d) ** 2 / 2 - pull @ (w @ d) + 7 * ((w - start) ** 2).sum() / 2

    on_simplex = {"type": "eq", "fun": lambda w: w.sum() - 1}
    oracle = minimize(loss, start, bounds=[(0, 1)] * 8, constraints=on_simplex, tol=1e-13)
    assert_allclose(mix.shares, oracle.x, atol=1e-5)


def test_the_gain_is_close_to_the_log_loss_saved():
    rng = np.random.default_rng(0)
    q = expit(rng.normal(size=5000) + np.array([[0], [0.3], [-0.2]]))
    y, mix = rng.random(5000) < q[1], mixing.new_mix(np.array([0.2, 0.7, 0.1]))
    d, reference = q.copy(), np.empty(5000)
    mixing.subtract_reference(mix, d, reference, 5000)
    variance = reference * (1 - reference)
    mixing.add_evidence(mix, d, 1 / variance, (y - reference) / variance, 5000)
    saved = log_loss(y, q[0], normalize=False) - log_loss(y, mix.shares @ q, normalize=False)
    assert mixing.gain(mix) == pytest.approx(saved, rel=0.05)


@pytest.mark.parametrize("rows", [1, 30, 3000])
def test_the_filter_agrees_with_dense_laplace_approximation(rows):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 3, rows)
    tally = Tally.of(expit(z), rng.random(rows) < expit(z / 2 + 1))
    points = curves.new_points(tally.weight.size)
    n, weight = curves.take_points(
        points, np.column_stack([tally.weight, tally.positives, tally.score_sum])
    )
    features = np.zeros((n, curves.KNOTS.size))
    features[np.arange(n), points.knot[:n]] = 1 - points.share[:n]
    features[np.arange(n), points.knot[:n] + 1] = points.share[:n]

    experts = drift.new_experts()
    mean, covariance = experts.means[2], experts.covariances[2]
    prior_mean, precision, mode = mean.copy(), np.linalg.inv(covariance), mean.copy()
    for _ in range(200):
        q = expit(features @ mode)
        errors = points.weight[:n] * q - points.positives[:n]
        hessian = precision + features.T * (points.weight[:n] * q * (1 - q)) @ features
        mode -= np.linalg.solve(hessian, precision @ (mode - prior_mean) + features.T @ errors) / 4

    logistic_filter.observe(mean, covariance, points, n, weight, logistic_filter.new_workspace(n))
    spread = np.sqrt(np.diag(np.linalg.inv(hessian)))
    assert (np.abs(mean - mode) < 0.25 * spread).all()
    assert_allclose(np.sqrt(np.diag(covariance)), spread, rtol=0.15)


def test_history_recalls_a_state_a_little_older_than_asked_and_never_newer():
    state = np.zeros((1, 1))
    record = history.new_history(state, depth=8)
    for step in range(1, 20_001):
        history.remember(record, state + step, step, 1.0)
    for age in (0, 1, 7, 100, 1234, 9999):
        recalled_age = (
            20_000 - record.snapshots[history.recall(record, 20_000 - age, np.inf)].item()
        )
        assert age <= recalled_age <= age * 1.25
