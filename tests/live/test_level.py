"""The bank of filters, against levels that are known."""

import numpy as np
import pytest
from scipy.signal import lfilter

from driftcal.live.model.level import burstiness, first_levels, level_after, update_level

NOISE = 0.2


def predicted(truth, bias=0.0):
    """The mean and the variance for each hour, from the hours before it."""
    levels, rng, moments = first_levels(1), np.random.default_rng(0), []
    for estimate in truth + rng.normal(0, NOISE, truth.size):
        moments.append(level_after(levels[0], 1.0))
        update_level(levels[0], 1.0, 1 / 48, estimate, NOISE**-2, bias, 0.0)
    return *np.transpose(moments), levels


def test_a_steady_level_is_left_alone():
    mean, _, levels = predicted(np.zeros(2000))
    assert np.sqrt(np.mean(mean[500:] ** 2)) < NOISE / 8
    assert burstiness(levels) < 0.01


def test_a_jump_is_followed_within_a_few_periods_and_then_held():
    mean = predicted(np.repeat([0.0, 0.7], 500))[0]
    assert mean[505] == pytest.approx(0.7, abs=0.2)
    assert np.abs(mean[600:] - 0.7).mean() < 0.03


@pytest.mark.parametrize(("memory", "scale"), [(4, 0.3), (30, 0.6)])
def test_bursts_are_predicted_nearly_as_by_a_filter_that_is_told_their_law(memory, scale):
    kept = np.exp(-1 / memory)
    shocks = scale**2 * (1 - kept**2)
    truth = lfilter([shocks**0.5], [1, -kept], np.random.default_rng(1).normal(size=5000))
    least = scale**2
    for _ in range(100):  # The Riccati equation.
        least = kept**2 / (1 / least + NOISE**-2) + shocks
    mean, variance, _ = predicted(truth)
    error = np.mean((mean - truth)[500:] ** 2)
    assert error < 1.25 * least
    assert variance[500:].mean() == pytest.approx(error, rel=0.35)


def test_an_estimate_that_may_be_biased_moves_nothing():
    assert np.abs(predicted(np.full(10, 2.0), bias=400.0)[0]).max() < 0.02
