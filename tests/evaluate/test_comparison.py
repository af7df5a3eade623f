import math

import numpy as np
import pytest

import driftcal
from benchmarks.intervals import coverage
from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord
from tests.metrics import samples

TRIALS = 1000
TOLERANCE = 3 * math.sqrt(0.95 * 0.05 / TRIALS)


def compared(y, raw, rival, weights=None):
    record = ReplayRecord(["rival"])
    record.add(y, {RAW: raw, "rival": rival}, weights)
    return compare(record, "rival")


def test_its_values_are_the_exact_differences():
    (y, p), w = samples.binary(3000), samples.repeats(3000)
    result = compared(y, p / 2, p, w)
    before, after = driftcal.log_loss(y, p / 2, w), driftcal.log_loss(y, p, w)
    assert result.log_loss.value == pytest.approx(after - before)
    assert result.log_loss_cut.value == pytest.approx(1 - after / before)
    brier = driftcal.brier_score(y, p, w) - driftcal.brier_score(y, p / 2, w)
    assert result.brier.value == pytest.approx(brier)
    assert result.observed_over_expected.value == pytest.approx((w @ y) / (w @ p))
    assert result.log_loss.high < 0 < result.log_loss_cut.low


@pytest.mark.parametrize("rows", [200, 5000])
def test_intervals_cover_the_truth_on_independent_rows(rows):
    ours, _ = coverage(rows, memory=0, median_score=0.2, trials=TRIALS)
    assert ours == pytest.approx(0.95, abs=TOLERANCE)


def test_intervals_cover_the_truth_on_correlated_rows_where_naive_ones_fail():
    ours, naive = coverage(5000, memory=30, median_score=0.2, trials=TRIALS)
    assert ours == pytest.approx(0.95, abs=TOLERANCE)
    assert naive < 0.75


def test_the_scale_of_the_weights_does_not_narrow_a_difference():
    y, p = samples.binary(1000)
    assert compared(y, p / 2, p, np.full(1000, 1e6)).log_loss == pytest.approx(
        compared(y, p / 2, p).log_loss
    )


def test_a_method_that_changes_nothing_differs_by_exactly_nothing():
    y, p = samples.binary(1000)
    assert compared(y, p, p).log_loss == (0, 0, 0)


def test_a_log_with_no_events_does_not_claim_a_ratio_of_exactly_0():
    p = np.full(1000, 0.001)
    _, low, high = compared(np.zeros(1000), p, p).observed_over_expected
    assert low == 0
    assert high > 1


def test_rows_of_rates_are_no_surer_than_the_rows_behind_them():
    rates, weights = np.full(100, 0.3), np.full(100, 10)
    exact = driftcal.observed_over_expected([1, 0], [0.3, 0.3], [300, 700])
    assert compared(rates, rates, rates, weights).observed_over_expected == pytest.approx(exact)


def test_too_few_rows_give_no_bounds():
    assert compared([1, 0], [0.2, 0.2], [0.5, 0.5]).log_loss[1:] == (-math.inf, math.inf)
    assert math.isnan(compared([], [], []).log_loss.value)


def test_no_interval_cuts_more_than_all_of_the_loss():
    rival = np.r_[np.full(20, 0.1), np.full(180, 1 - 1e-9)]
    cut = compared(np.ones(200), np.full(200, 0.1), rival).log_loss_cut
    assert cut.low < cut.value < cut.high == 1
