"""The model is right, and something ordinary goes wrong around it."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from driftcal import AutoMulticlassCalibrator, LiveCalibrator
from tests.live.world import World

pytestmark = pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")


def slower(world, factor, rows):
    delays = np.minimum((world.known - world.at) * np.where(rows, factor, 1), world.window - 1)
    return world.at + delays


def mishap_for(world, country, rng):
    """When each report is delivered, in a world with one fault of the feed."""
    start = rng.integers(40, 80)
    stop, known = start + rng.integers(4, 30), world.known
    is_hit = world.between(start, stop)
    is_hit_in_part = is_hit & (country == 0)
    return [
        np.where(is_hit, np.inf, known),
        np.where(is_hit, stop, known),
        np.where(is_hit_in_part, np.inf, known),
        np.where(is_hit_in_part, stop, known),
        np.maximum(known, start / 2),
        np.where(known > start, np.ceil(known / 6) * 6, known),
        slower(world, rng.choice([0.5, 2]), world.at >= start),
    ][rng.integers(7)]


@pytest.mark.parametrize("seed", range(12))
def test_in_a_random_world_no_harm_is_done_and_a_later_change_is_followed(seed):
    rng = np.random.default_rng([seed, 1])
    delay, rate, odds = rng.uniform(1, 4), rng.uniform(0.05, 0.25), rng.choice([0.5, 2])
    world = World(steps=200, delay=delay, rate=rate, seed=seed)
    country = rng.integers(3, size=world.p.size)
    world.shift(np.log(odds) * (world.at >= 160))
    forecasts = world.play(mishap_for(world, country, rng), context={"country": country})
    for first in range(0, 160, 4):
        assert world.factor(forecasts, (world.at >= first) & (world.at < first + 4)) < 1.3
    assert world.factor(forecasts, world.at >= 185) < 1.15


def test_a_value_that_reports_late_may_take_over_the_traffic():
    world = World(window=48, steps=220, delay=1.0)
    is_slow = world.rng.random(world.p.size) < np.where(world.at < 150, 0.1, 0.8)
    forecasts = world.play(slower(world, 10, is_slow), context={"slow": is_slow})
    for first in range(150, 220, 10):
        for rows in (is_slow, ~is_slow):
            assert world.factor(forecasts, rows & (world.at // 10 == first // 10)) < 1.25


def test_a_partner_that_stops_for_good_keeps_its_forecasts_and_is_not_blamed():
    world = World(steps=220)
    partner = world.rng.integers(8, size=world.p.size)
    heard = np.where((partner == 0) & (world.known > 80), np.inf, world.known)
    forecasts = world.play(heard, context={"partner": partner})
    for rows in (partner == 0, partner > 0):
        assert world.factor(forecasts, rows & (world.at >= 190)) < 1.15
    assert {each.about for each in world.live.findings(ended=True)} == {"feed"}


@pytest.mark.parametrize(
    ("broken", "steps"), [(lambda z: 0 * z, 1), (lambda z: z - 1.5, 16)], ids=["constant", "low"]
)
def test_broken_scores_teach_nothing_about_sound_ones(broken, steps):
    world = World()
    is_broken = (world.at >= 80) & (world.at < 80 + steps)
    world.p = expit(np.where(is_broken, broken(world.z), world.z))
    forecasts = world.play()
    for step in range(80 + steps, 150):
        assert world.factor(forecasts, world.at == step) < 1.08


def test_outcomes_may_be_sent_more_often_for_some_scores():
    rng, live = np.random.default_rng(0), LiveCalibrator(24)
    for step in range(100):
        ids, p = step * 4000 + np.arange(4000), expit(rng.normal(2, 1.5, 4000))
        live.issue(ids, p, time=step)
        is_sent = rng.random(4000) < np.where(p <= 0.8, 0.06, 0.007)
        live.resolve(ids[is_sent], (rng.random(4000) < p)[is_sent], time=step + 0.5)
    scores = np.array([0.6, 0.8, 0.95])
    assert logit(live.calibrate(scores)) == pytest.approx(logit(scores), abs=0.12)


@pytest.mark.parametrize("classes", [3, 9])
def test_one_class_may_stall(classes):
    rng, live = np.random.default_rng(0), LiveCalibrator(24, calibrator=AutoMulticlassCalibrator())
    at, logits = np.repeat(np.arange(120), 300), rng.normal(size=(36_000, classes))
    truth = softmax(logits, axis=1)
    y = (rng.random((at.size, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    heard = at + rng.integers(1, 5, at.size)
    heard[(y == 0) & (heard > 70) & (heard < 86)] = 86
    for now in range(120):
        live.resolve(np.flatnonzero(heard == now), y[heard == now], time=now)
        served = live.issue(np.flatnonzero(at == now), logits[at == now], time=now)
        assert served[:, 0].sum() == pytest.approx(truth[at == now, 0].sum(), rel=0.25)
