import numpy as np
import pytest
import relplot

from benchmarks.rivals import streamcal
from driftcal import (
    classwise_ece,
    debiased_ece,
    expected_calibration_error,
    top_label_ece,
)
from tests.metrics import samples


@pytest.mark.parametrize("n_bins", [1, 7, 10, 20, 100])
def test_ece_agrees_with_streamcal_on_round_forecasts(n_bins):
    y, p = samples.binary(slope=0.9)
    p = np.append(p[2:].round(2), [0, 1])
    oracle = streamcal("0.1.0").expected_calibration_error
    assert expected_calibration_error(y, p, n_bins) == pytest.approx(
        oracle(y, p, n_bins), rel=1e-12
    )
    assert expected_calibration_error(y, p) == pytest.approx(oracle(y, p), rel=1e-12)


def test_weights_can_make_a_forecast_true():
    ece = expected_calibration_error([1, 0], [0.1, 0.1], sample_weight=[1, 9])
    assert ece == pytest.approx(0, abs=1e-15)


def test_the_positive_class_and_the_top_label_differ():
    assert expected_calibration_error([1, 1], [0.2, 0.8], 2) == pytest.approx(0.5)
    assert top_label_ece([1, 1], [0.2, 0.8], n_bins=2) == pytest.approx(0.3)
    assert top_label_ece([1, 1], [[0.8, 0.2], [0.2, 0.8]], n_bins=2) == pytest.approx(0.3)


@pytest.mark.parametrize("n_bins", [0, 2.5, 10**9, [1, 9]])
def test_a_bad_number_of_bins_is_refused(n_bins):
    with pytest.raises((ValueError, TypeError), match="n_bins"):
        expected_calibration_error([1, 0], [0.1, 0.1], n_bins)


def test_top_label_ece_agrees_with_relplot():
    y, p = samples.multiclass(sharpening=1.2)
    confidence, right = relplot.metrics.multiclass_logits_to_confidences(p, y, probs=True)
    assert top_label_ece(y, p) == pytest.approx(relplot.metrics.binnedECE(confidence, right, 20))


def test_classwise_ece_averages_each_class_against_the_rest():
    y, p = samples.multiclass(sharpening=1.2)
    oracle = streamcal("0.1.0").expected_calibration_error
    assert classwise_ece(y, p) == pytest.approx(
        np.mean([oracle(y == k, p[:, k]) for k in range(4)])
    )


@pytest.mark.parametrize("metric", [top_label_ece, classwise_ece])
def test_one_column_means_the_same_as_two(metric):
    y, p = samples.binary(slope=0.7)
    p = p.round(1)
    assert metric(y, p) == pytest.approx(metric(y, np.column_stack([1 - p, p])))


@pytest.mark.parametrize("gap", [0.0, 0.1])
def test_debiased_ece_finds_the_true_gap_where_plain_ece_sees_noise(gap):
    rng = np.random.default_rng(0)
    p = rng.uniform(0.1, 0.8, (400, 2000))
    y = rng.random(p.shape) < p + gap
    debiased, plain = (
        np.median([metric(*rows, n_bins=100) for rows in zip(y, p, strict=True)])
        for metric in (debiased_ece, expected_calibration_error)
    )
    assert debiased == pytest.approx(gap, abs=0.006)
    assert plain > gap + 0.008
