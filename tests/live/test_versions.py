"""Model versions: inheriting, shadowing and retiring."""

import numpy as np
import pytest
from scipy.special import expit

from driftcal import LiveCalibrator
from tests.live.world import World


def test_releases_that_come_faster_than_outcomes_still_learn():
    world = World(delay=5).shift(np.log(0.5))
    assert world.left(world.play(model=world.at // 5), world.at >= 60) < 0.05
    assert world.live.status().retired > 10


def test_a_release_that_cures_the_bias_is_noticed():
    world = World()
    forecasts = world.shift(np.log(0.5) * (world.at < 100)).play(model=world.at // 50)
    assert world.factor(forecasts, (world.at >= 106) & (world.at < 124)) < 1.1


def test_a_jump_in_the_scores_at_a_release_is_undone_before_any_outcome():
    world = World(steps=70, delay=8)
    world.p = expit(world.z + 1.5 * (world.at >= 60))
    assert world.factor(world.play(model=world.at // 60), world.at == 62) < 1.1


def test_a_version_on_riskier_traffic_beside_the_old_is_not_pulled_down():
    world = World(steps=70, delay=8)
    is_canary = (world.at >= 60) & (world.p > 0.2)
    assert world.factor(world.play(model=is_canary.astype(int)), is_canary) < 1.1


def test_a_shadow_gets_its_own_forecast_and_one_outcome_teaches_both():
    live = LiveCalibrator(10)
    forecasts = [
        live.issue("a", p, time=0, model=m) for p, m in [(0.2, 1), (0.9, 2), (0.5, 1), (0.5, 2)]
    ]
    assert forecasts == [0.2, 0.9, 0.2, 0.9]
    assert live.resolve("a", 1, time=1).accepted == 1
    live.advance(20)
    status = live.status()
    assert (status.models, status.shadowed, status.reissued) == ({"1": 1, "2": 1}, 1, 2)
    assert status.scores["raw"]["n_rows"] == 1


def test_a_retry_with_no_model_is_no_shadow():
    live = LiveCalibrator(10)
    live.issue("a", 0.2, time=0, model="v1")
    live.issue("b", 0.3, time=0, model="v2")
    assert live.issue("a", 0.9, time=0) == 0.2


def test_only_idle_versions_are_retired_and_asking_for_one_warns():
    live = LiveCalibrator(10, max_models=2, unreported="negative")
    for event, model in enumerate("abacb"):
        live.issue(event, 0.5, time=0, model=model)
    live.advance(21)
    assert live.status().models == {"a": 2, "c": 1, "b": 2}
    live.issue("next", 0.5, time=21, model="b")
    assert (list(live.status().models), live.status().retired) == (["c", "b"], 1)
    with pytest.warns(RuntimeWarning, match="'a' was retired"):
        live.calibrate(0.5, model="a")
    with pytest.warns(RuntimeWarning, match="'a' was retired"):
        live.interval(0.5, model="a")


def test_past_the_limit_a_version_in_use_is_retired_with_a_warning():
    live = LiveCalibrator(10)
    live.issue(range(1000), np.full(1000, 0.5), time=0, model=np.arange(1000))
    with pytest.warns(RuntimeWarning, match="'0' was retired"):
        live.issue("one more", 0.5, time=0, model="new")
    live.advance(20)
    assert len(live.status().models) == 1000


def test_an_unnamed_version_is_not_served_its_shadows_forecast():
    live = LiveCalibrator(10)
    calls = [(0.1, None), (0.9, "challenger"), (0.5, None)]
    assert [live.issue("a", p, time=0, model=model) for p, model in calls] == [0.1, 0.9, 0.1]
