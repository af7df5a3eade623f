import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from driftcal import calibration_intercept, calibration_slope, observed_over_expected
from tests.metrics import samples


def test_observed_over_expected_agrees_with_scikit_learn():
    y, p = samples.binary(intercept=0.4)
    observed, expected = calibration_curve(y, p, n_bins=1)
    assert observed_over_expected(y, p).value == pytest.approx(observed[0] / expected[0])


def test_a_constant_forecast_gets_wilsons_interval():
    low, high = binomtest(100, 100_000).proportion_ci(method="wilson")
    estimate = observed_over_expected([1, 0], [0.003, 0.003], [100, 99_900])
    assert estimate == pytest.approx((1 / 3, low / 0.003, high / 0.003))


@pytest.mark.parametrize(
    "metric", [observed_over_expected, calibration_intercept, calibration_slope]
)
def test_rows_of_rates_give_the_interval_of_the_rows_behind_them(metric):
    rates = metric([0.1, 0.7], [0.2, 0.6], [1000, 1000])
    assert rates == pytest.approx(metric([1, 0, 1, 0], [0.2, 0.2, 0.6, 0.6], [100, 900, 700, 300]))


def test_slope_agrees_with_scikit_learn():
    y, p = samples.binary(slope=0.6, intercept=0.4)
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    assert calibration_slope(y, p).value == pytest.approx(
        oracle.fit(logit(p)[:, None], y).coef_[0, 0]
    )


def test_intercept_minimises_log_loss_with_the_slope_held_at_1():
    y, p = samples.binary(slope=0.6, intercept=0.4)
    best = minimize_scalar(lambda shift: log_loss(y, expit(logit(p) + shift))).x
    assert calibration_intercept(y, p).value == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("centre", [0.0, -4.5])
@pytest.mark.parametrize(
    ("metric", "world", "truth", "broken"),
    [
        (observed_over_expected, {}, 1.0, {"intercept": 1.0}),
        (calibration_intercept, {"intercept": 0.5}, 0.5, {"intercept": -0.5}),
        (calibration_slope, {"slope": 0.8}, 0.8, {"slope": 0.3}),
    ],
)
def test_intervals_cover_the_truth_and_miss_a_falsehood(metric, world, truth, broken, centre):
    def coverage(world, trials):
        rows = (samples.binary(2000, centre=centre, seed=seed, **world) for seed in range(trials))
        return np.mean([low <= truth <= high for _, low, high in (metric(*each) for each in rows)])

    assert coverage(world, 500) == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / 500))
    assert coverage(broken, 50) < 0.1


def test_one_class():
    y, p = np.zeros(1000), np.linspace(0.01, 0.03, 1000)
    value, low, high = observed_over_expected(y, p)
    assert (value, low) == (0, 0)
    assert high == pytest.approx(3.83 / 20, abs=0.001)
    assert calibration_intercept(y, p).value == -math.inf
    assert calibration_intercept(1 - y, p).value == math.inf
    assert math.isnan(calibration_slope(y, p).value)


def test_nothing_was_expected():
    assert observed_over_expected([0, 1], [0, 0]).value == math.inf
    assert math.isnan(observed_over_expected([0, 0], [0, 0]).value)


def test_a_slope_that_the_rows_cannot_give():
    assert math.isnan(calibration_slope([0, 1, 1], [0.3, 0.3, 0.3]).value)
    assert calibration_slope([0, 1], [0.3, 0.4]) == (math.inf, -math.inf, math.inf)
    assert calibration_slope([1, 0], [0.3, 0.4]).value == -math.inf


def test_a_slope_from_forecasts_that_barely_differ():
    p = expit(np.array([-9, -9 + 1e-6]))
    assert calibration_slope(expit([0, 1]), p).value == pytest.approx(1e6, rel=1e-6)
