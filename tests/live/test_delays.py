"""The chain ladder, against delays that are known."""

import numpy as np
import pytest
from scipy.stats import expon

from driftcal.live.exposure.channels import channels_of
from driftcal.live.exposure.feed import assess, fit_feed
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import SAMPLED, Sample

HOUR, WINDOW, NOW = 3600 * 10**6, 48, 120


def observed(means, rate=0.3, is_negative=False, deliver=lambda ready: ready, n=60_000):
    """Rows as they stand now, and their feed. `means` are in hours, by group and class."""
    rng, rows = np.random.default_rng(0), np.zeros(n, SAMPLED)
    at, y = np.sort(rng.uniform(0, NOW, n)), (rng.random(n) < rate).astype(int)
    groups = rng.integers(len(means), size=n)
    heard = deliver(at + rng.exponential(np.array(means)[groups, y]))
    is_reported = (heard <= np.minimum(at + WINDOW, NOW)) & (y >= is_negative)
    rows["time"], rows["period"], rows["window"] = at * HOUR, at, WINDOW * 3600
    rows["weight"] = rows["sampling"] = 1
    rows["outcome"] = rows["first_outcome"] = np.where(is_reported, y, SILENT)
    rows["delay"] = np.where(is_reported, heard - at, 0) * 3600
    scores = np.full((n, 1), 0.3)
    sample = Sample(rows, scores, scores, groups[:, None].astype(float))
    channels = channels_of(sample, [False], [False], is_negative)
    return sample, fit_feed(sample, channels, scores, {}, 1.0, NOW * HOUR, HOUR)


def assert_is_exponential(delays, group, slot, mean, tolerance):
    truth = expon.cdf(delays.edges * WINDOW, scale=mean) / expon.cdf(WINDOW, scale=mean)
    place = delays.channels.of_rows(np.array([[float(group)]]))[0, delays.block]
    np.testing.assert_allclose(delays.first[place, slot], truth, atol=tolerance)


def test_each_class_gets_its_own_curve_though_new_rows_are_truncated():
    delays = observed([(12, 3), (12, 3)])[1].delays
    assert delays.block == 0
    assert_is_exponential(delays, 0, 0, 12, 0.015)
    assert_is_exponential(delays, 0, 1, 3, 0.015)


def test_a_column_that_tells_the_delays_is_found():
    delays = observed([(2, 2), (10, 10)])[1].delays
    for group, mean in enumerate((2, 10)):
        assert_is_exponential(delays, group, 1, mean, 0.03)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_the_curve_does_not_depend_on_the_forecasts_being_right(rate):
    delays = observed([(8, 8)], rate, is_negative=True)[1].delays
    assert_is_exponential(delays, 0, 1, 8, 0.025)
    assert delays.rates[0, 1] == pytest.approx(rate, rel=0.04)


def test_files_do_not_hide_the_true_delays():
    feed = observed([(8, 8)], is_negative=True, deliver=lambda ready: np.ceil(ready / 12) * 12)[1]
    assert_is_exponential(feed.delays, 0, 1, 8, 0.06)


def test_only_rows_that_lost_reports_are_left_out():
    sample, feed = observed(
        [(1, 1)], is_negative=True, deliver=lambda t: np.where((t > 60) & (t < 80), np.inf, t)
    )
    left_out = sample.rows["period"][
        assess(feed, sample, NOW * HOUR, HOUR, np.empty(0)).weights == 0
    ]
    assert set(range(59, 79)) <= set(left_out) <= {*range(54, 83), NOW - 1}
    assert feed.delays.rates[0, 1] == pytest.approx(0.3, rel=0.03)
