import numpy as np
import pytest
from sklearn.calibration import calibration_curve

from driftcal import reliability_curve
from tests.metrics import samples


@pytest.mark.parametrize(("bins", "strategy"), [("even", "uniform"), ("equal_count", "quantile")])
def test_it_agrees_with_scikit_learn(bins, strategy):
    y, p = samples.binary(slope=0.7)
    observed, forecast = calibration_curve(y, p, n_bins=10, strategy=strategy)
    curve = reliability_curve(y, p, bins=bins)
    assert curve.observed == pytest.approx(observed)
    assert curve.forecast == pytest.approx(forecast)
    assert curve.count.sum() == len(y)


def test_log_odds_bins_are_even_in_log_odds():
    z = np.linspace(-9, 3, 1200)
    curve = reliability_curve(np.zeros(1200), 1 / (1 + np.exp(-z)), n_bins=12)
    assert curve.count.tolist() == [100] * 12


@pytest.mark.parametrize("bins", ["log_odds", "equal_count"])
def test_scores_near_0_stay_apart(bins):
    curve = reliability_curve(np.zeros(2000), np.repeat([0.0001, 0.01], 1000), bins=bins)
    assert curve.forecast == pytest.approx([0.0001, 0.01])
    assert curve.count.tolist() == [1000, 1000]


def test_thin_bins_show_their_counts_and_wilson_intervals():
    curve = reliability_curve([1, 0, 1, 0], [0.3, 0.3, 0.7, 0.7], [1, 1, 500, 500])
    assert curve.count.tolist() == [2, 1000]
    assert curve.low == pytest.approx([0.095, 0.469], abs=5e-4)
    assert curve.high == pytest.approx([0.905, 0.531], abs=5e-4)


def test_certain_forecasts_get_bins_of_their_own():
    assert reliability_curve([0, 1, 1], [0, 0.5, 1]).forecast.tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("bins", ["log_odds", "even", "equal_count"])
def test_a_constant_forecast_is_one_point(bins):
    assert reliability_curve([0, 1, 1, 1], [0.3] * 4, bins=bins).observed.tolist() == [0.75]


def test_unknown_bins_are_refused():
    with pytest.raises(ValueError, match="'log_odds', 'even', 'equal_count'"):
        reliability_curve([0], [0.5], bins="uniform")


def test_equal_count_bins_cut_on_the_nearer_side_of_a_tie():
    curve = reliability_curve([0] * 1000, [0.1] * 499 + [0.9] * 501, bins="equal_count")
    assert curve.count.tolist() == [499, 501]
