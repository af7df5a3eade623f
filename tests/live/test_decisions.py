"""Outcomes that are hidden, sampled, taken back, or due at their own times."""

import numpy as np
import pandas as pd
import pytest

from driftcal import LiveCalibrator, OnlinePlattScaling
from tests.live.helpers import saved_bytes
from tests.live.world import World


@pytest.mark.parametrize(("is_told", "low", "high"), [(True, 1, 1.1), (False, 1.4, 9)])
def test_a_sample_that_was_let_through_stands_for_the_blocked(is_told, low, high):
    world = World(steps=90, each=1000)
    is_flagged = world.rng.random(world.p.size) < 0.05
    chance = np.where(is_flagged | (world.p > 0.3), 0.1, 1.0)
    seen = world.shift(2.0 * is_flagged).rng.random(chance.size) < chance

    def decide(now, rows):
        world.live.decide(rows, observed=seen[rows], propensity=chance[rows])

    forecasts = world.play(np.where(seen, world.known, np.inf), then=is_told and decide)
    assert low <= world.factor(forecasts, world.at >= 60) < high


def test_a_late_decision_teaches_the_same_as_a_prompt_one():
    def learned(wait):
        live = LiveCalibrator(10, calibrator=OnlinePlattScaling(), unreported="negative")
        live.issue(range(100), np.full(100, 0.3), time=0)
        live.resolve(range(0, 100, 5), np.ones(20), time=0)
        live.advance(wait)
        live.decide(range(50), observed=np.arange(50) < 10, propensity=0.2)
        live.advance(11)
        return live.calibrate(0.3), live.status().blocked, live.status().unreported

    assert learned(0) == pytest.approx(learned(9))
    assert learned(0)[1:] == (32, 48)


def test_it_warns_once_of_scores_that_are_never_observed():
    live, p = LiveCalibrator(10, unreported="negative"), np.linspace(0, 1, 1000)
    live.issue(range(1000), p, time=0)
    with pytest.warns(RuntimeWarning, match=r"scores from 0\.65\d* to 1"):
        live.decide(range(1000), observed=p < 0.65)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"observed": [1, 0.5]}, r"observed\[1\] is 0.5"),
        ({"observed": True, "propensity": [1, 0]}, r"propensity\[1\] is 0"),
        ({"observed": False, "propensity": np.nan}, "propensity.* is nan"),
        ({"observed": [True]}, "1 values for 2"),
    ],
)
def test_a_refused_decision_changes_nothing(given, message):
    live = LiveCalibrator(10)
    live.issue([1, 2], [0.5, 0.5], time=0)
    before = saved_bytes(live)
    with pytest.raises(ValueError, match=message):
        live.decide([1, 2], **given)
    assert saved_bytes(live) == before


def test_reversed_outcomes_are_not_learned():
    world = World(steps=90)
    is_mistaken = ~world.y & (world.rng.random(world.y.size) < 0.4 * world.truth)
    world.y |= is_mistaken

    def reverse(now, rows):
        ids = np.flatnonzero(is_mistaken & (np.ceil(world.known) + 3 == now))
        assert (
            world.live.resolve(ids, np.zeros(ids.size), time=now, revise=True).revised == ids.size
        )

    assert world.factor(world.play(then=reverse), world.at >= 50) < 1.06


def test_sampled_rows_are_no_more_evidence_than_they_are():
    def forecast(**weights):
        live = LiveCalibrator(10)
        live.issue(range(10), np.full(10, 0.3), time=0, **weights)
        live.resolve(range(10), np.arange(10) < 6, time=1)
        live.advance(11)
        return live.calibrate(0.3), live.summaries()["raw"].weight

    assert forecast(sampling_weight=100) == pytest.approx((forecast()[0], 1000))
    assert forecast(sample_weight=100) == pytest.approx((0.6, 1000), abs=0.03)


def test_each_forecast_may_have_a_shorter_window():
    live = LiveCalibrator("3d", unreported="negative")
    live.issue(list("abcd"), [0.5] * 4, time=0, window=["2d", pd.Timedelta("1h"), 60, None])
    assert live.next_close == 60
    assert live.resolve(["b", "c"], [1, 1], time=3600).verdicts.tolist() == ["accepted", "expired"]
    live.advance(2.5 * 86_400)
    assert (live.status().pending, live.status().models) == (1, {"": 3})
    with pytest.raises(ValueError, match=r"window\[1\].*stream's window"):
        live.issue([1, 2], [0.5, 0.5], time=3e5, window=np.array([1, 4], "m8[D]"))


@pytest.mark.parametrize("amendment", ["revise", "block"])
def test_a_late_revision_or_decision_is_as_if_made_at_once(amendment):
    def play(wait):
        rng, live = np.random.default_rng(0), LiveCalibrator(10)
        for step in range(50):
            ids = step * 200 + np.arange(200)
            live.issue(ids, np.full(200, 0.3), time=step)
            live.resolve(ids, (rng.random(200) < 0.3) | (step == 35), time=step)
            if step == 35 + wait and amendment == "revise":
                live.resolve(range(7000, 7140), np.zeros(140), time=35, revise=True)
            elif step == 35 + wait:
                live.decide(range(7000, 7200), observed=False)
        live.advance(50)
        return live.calibrate(0.3), live.summaries()["raw"].observed

    assert play(9) == pytest.approx(play(0), abs=1e-9)
    assert play(0)[0] == pytest.approx(0.3, abs=0.015)


def test_served_forecasts_that_are_then_blocked_leave_the_history():
    live = LiveCalibrator(10)
    live.issue(range(100), np.full(100, 0.1), time=0, served=np.full(100, 0.9))
    live.decide(range(50), observed=False)
    live.resolve(range(50, 100), np.arange(50) < 45, time=1)
    assert live.history()["served"][0] == pytest.approx(0.9)


def test_a_window_that_has_already_ended_is_closed_at_once():
    live = LiveCalibrator(1000)
    live.advance(500)
    live.issue(1, 0.3, time=0, window=10)
    assert live.decide(1, observed=False).expired == live.status().unreported == 1
