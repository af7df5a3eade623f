"""A feed that misbehaves moves no forecast, and a world that changes is still followed."""

import numpy as np
import pytest

from benchmarks import live_scenarios
from driftcal import LateOutcomesWarning, LiveCalibrator
from tests.live.world import World

MISHAPS = {
    "lags a step": lambda w: w.known + w.between(90, 115),
    "lags six": lambda w: w.known + 6 * w.between(90, 115),
    "trickles": lambda w: np.where(
        w.between(90, 102) & (w.rng.random(w.y.size) > 0.01), 102, w.known
    ),
    "comes in files": lambda w: np.ceil(w.known / 8) * 8,
    "turns to files": lambda w: np.where(w.known > 90, np.ceil(w.known / 8) * 8, w.known),
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_right_model_stays_right(mishap):
    world = World()
    assert world.worst_step(world.play(mishap(world))) < 1.3


def test_a_leak_may_pass_for_a_fall_until_its_backlog_comes():
    world = World()
    is_held = world.between(90, 98) & (world.rng.random(world.y.size) > 0.5)
    forecasts = world.play(np.where(is_held, 98, world.known))
    assert world.factor(forecasts, (world.at > 90) & (world.at < 100)) < 1.4
    assert world.factor(forecasts, (world.at >= 102) & (world.at < 106)) < 1.1


@pytest.mark.parametrize("delay", [0.3, 2])
def test_a_clock_that_stands_still(delay):
    world = World(delay=delay)
    assert world.worst_step(world.play(clock=lambda now: min(now, max(100, now - 2)))) < 1.3


@pytest.mark.parametrize(("odds", "left"), [(2, 0.1), (0.2, 0.3)])
def test_a_real_change_is_followed_long_before_its_windows_close(odds, left):
    """A fall takes longer, since with few reports it looks like a slower feed."""
    world = World()
    forecasts = world.shift(np.log(odds) * (world.at >= 100)).play()
    assert world.left(forecasts, (world.at >= 108) & (world.at < 124)) < left
    assert world.live.status().skipped == world.live.status().behind == 0


def test_windows_that_close_in_an_outage_are_skipped_and_the_backlog_is_reported():
    world, lags = World(), {}
    heard = np.where(world.between(70, 125), 125, world.known)
    with pytest.warns(LateOutcomesWarning, match="backlog"):
        forecasts = world.play(
            heard, then=lambda now, _: lags.update({now: world.live.status().behind})
        )
    status, too_late = world.live.status(), world.y & (np.ceil(heard) > world.at + world.window)
    assert world.worst_step(forecasts) < 1.2
    assert (lags[69], lags[110], lags[149]) == (0, pytest.approx(40, abs=1), 0)
    assert status.expired + status.unknown == too_late.sum()
    assert 30 <= status.skipped / world.each <= 40
    assert status.scores["raw"]["observed"] == pytest.approx(status.scores["raw"]["expected"], 0.05)


def test_delays_that_wander_never_lock_the_feed_out():
    world = World(steps=300, each=200, rate=0.3)
    pace = np.exp(np.sin(world.at / 9))
    forecasts = world.shift(0.6 * (world.at >= 150)).play(
        world.at + (world.known - world.at) * pace / 2
    )
    assert world.live.status().skipped == 0
    assert world.factor(forecasts, world.at >= 200) < 1.08


def test_reports_read_before_the_delays_were_known_are_no_surprise_later():
    """The first file after a window has closed leaves the cohorts of the one before it in doubt."""
    scenario = live_scenarios.Scenario(report_every=24)
    events = live_scenarios.simulate(scenario, 1)
    assert live_scenarios.excess_loss(events, live_scenarios.live(scenario, events)) < 0.001


@pytest.mark.parametrize("seed", range(2, 4))
def test_uneven_batches_of_forecasts_do_not_make_a_punctual_feed_seem_behind(seed):
    rng, n, day = np.random.default_rng(seed), 24_000, 86_400
    time, p = np.sort(rng.uniform(0, 12 * day, n)), rng.beta(2, 5, n)
    y, heard = rng.random(n) < p, time + rng.uniform(0, 2 * day, n)
    live, start = LiveCalibrator("2d"), 0
    for end in np.cumsum(rng.choice([300, 3600, 7200], 260)):
        new, told = (np.flatnonzero((t >= start) & (t < end)) for t in (time, heard))
        live.issue(new, p[new], time=time[new])
        live.resolve(told, y[told], time=heard[told])
        start = end
    assert [each.text for each in live.findings(ended=True)] == []
