"""Forecast quality against known truths."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, rel_entr, softmax

import driftcal
from benchmarks import live_scenarios as simulation
from benchmarks.live_scenarios import Scenario, excess_loss, simulate
from driftcal import LiveCalibrator
from driftcal.core.state.saveable import restore, state_of

RARE = Scenario(rate=0.02, hours=300, window=24, positive_delay=4)
POSITIVES_FIRST = replace(RARE, rate=0.3, per_hour=200, positive_delay=2, negative_delay=10)
NEGATIVES_FIRST = replace(POSITIVES_FIRST, positive_delay=10, negative_delay=2)
DELAYS = [RARE, POSITIVES_FIRST, NEGATIVES_FIRST, replace(POSITIVES_FIRST, labelled=0.3)]


def test_keep_rate_corrects_the_first_forecast():
    forecasts = LiveCalibrator(10, keep_rate=0.1).issue([1, 2], [0.5, 0.2])
    assert forecasts == pytest.approx([1 / 11, 1 / 41])


@pytest.mark.parametrize("scenario", [*DELAYS, replace(RARE, segments=300)])
def test_calibrated_streams_are_left_alone_whichever_outcome_comes_first(scenario):
    events = simulate(scenario, 0)
    assert excess_loss(events, simulation.live(scenario, events)) < 0.001
    assert excess_loss(events, simulation.on_arrival(scenario, events)) > 0.001


@pytest.mark.parametrize("scenario", DELAYS)
@pytest.mark.parametrize("step", [1.0, -1.5])
def test_early_reports_correct_a_shift_before_any_of_its_windows_close(scenario, step):
    scenario = replace(scenario, step=step)
    events = simulate(scenario, 0)
    forecasts = simulation.live(scenario, events)

    def error(of, hours):
        return abs(logit(of[hours].mean()) - logit(events.truth[hours].mean()))

    before_closing, while_closing = slice(198, 204), slice(204, 260)
    assert error(forecasts, before_closing) < 0.45 * error(events.scores, before_closing)
    # Counting an outcome twice would overshoot as the calibrator learns it too.
    assert error(forecasts, while_closing) < 0.15 * error(events.scores, while_closing)


@pytest.mark.parametrize(
    ("unreported", "positives", "negatives", "expected"),
    [
        ("negative", 0, 0, 0.2),
        ("ignore", 150, 0, 0.2),
        ("ignore", 0, 700, 0.2),
        ("negative", 400, 0, 0.4),
        ("ignore", 0, 900, 0.1),
        ("ignore", 500, 500, 0.5),
    ],
)
def test_before_delays_are_known_a_forecast_moves_no_further_than_is_certain(
    unreported, positives, negatives, expected
):
    live = LiveCalibrator(100, unreported=unreported)
    live.issue(range(1000), np.full(1000, 0.2), time=0)
    live.resolve(range(positives + negatives), [1] * positives + [0] * negatives, time=50)
    moved, certain = live.calibrate(0.2) - 0.2, expected - 0.2
    assert 0.1 < moved / certain <= 1 if certain else abs(moved) < 0.01


def test_a_stream_that_is_fully_reported_does_not_wait_for_its_window():
    def slope_after(first_reported):
        rng, live = np.random.default_rng(0), LiveCalibrator("30d")
        for step in range(20):
            ids, z = step * 500 + np.arange(500), rng.normal(0, 2, 500)
            live.issue(ids, expit(z), time=step * 60)
            known = ids >= first_reported
            live.resolve(ids[known], (rng.random(500) < expit(z / 2))[known], time=step * 60 + 30)
        return np.ptp(logit(live.calibrate(expit([-2.0, 2.0])))) / 4

    assert slope_after(0) == pytest.approx(0.5, abs=0.06)
    assert slope_after(1) == pytest.approx(0.5, abs=0.06)
    assert slope_after(400) == pytest.approx(0.5, abs=0.06)


def test_early_reports_that_mislead_lose_their_say():
    scenario = replace(RARE, window=48, report_every=24)
    events = simulate(scenario, 0)
    forecasts = simulation.live(scenario, events)
    assert excess_loss(events._replace(truth=events.truth[200:]), forecasts[200:]) < 0.002


@pytest.mark.parametrize(
    "batching", [{"window": 72, "days_off": 2}, {"window": 170, "report_every": 168}]
)
def test_reports_held_for_days_do_not_bias_a_calibrated_model(batching):
    scenario = Scenario(rate=0.03, positive_delay=1.5, **batching)
    events = simulate(scenario, 0)
    ratios = simulation.live(scenario, events).sum(axis=1) / events.truth.sum(axis=1)
    assert 0.7 < ratios.min() < ratios.max() < 1.4


@pytest.mark.parametrize("scenario", [RARE, POSITIVES_FIRST])
def test_a_stall_of_the_positives_is_not_taken_for_a_fall(scenario):
    events = simulate(scenario, 0)
    for hour in range(200, 216):
        due = events.reports[hour]
        events.reports[hour] = due[~events.outcomes.flat[due]]
    stall = slice(200, 216)
    ratios = simulation.live(scenario, events)[stall].sum(axis=1) / events.truth[stall].sum(axis=1)
    assert ratios.min() > 0.8


@pytest.mark.parametrize("calibrator", [driftcal.MWUCalibrator(), driftcal.OnlinePlattScaling()])
def test_other_calibrators_gain_from_early_reports_too(calibrator):
    scenario = replace(POSITIVES_FIRST, step=1.0)
    events = simulate(scenario, 0)
    forecasts = simulation.live(scenario, events, calibrator=calibrator)
    assert excess_loss(events, forecasts) < excess_loss(events, events.scores) / 4


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_multiclass_follows_class_shares_when_each_class_has_its_own_delay(shift):
    rng, delays = np.random.default_rng(0), np.array([1, 5, 12, 18])
    live = LiveCalibrator(20, calibrator=driftcal.AutoMulticlassCalibrator())
    logits = rng.normal(size=(100, 400, 4))
    truth = softmax(logits + shift * np.eye(4)[0] * (np.arange(100) >= 85)[:, None, None], axis=2)
    classes = (rng.random((100, 400, 1)) > truth.cumsum(axis=2)).sum(axis=2)
    due = np.arange(100)[:, None] + delays[classes]
    for step in range(100):
        reported = np.flatnonzero(due == step)
        live.resolve(reported, classes.flat[reported], time=step)
        live.issue(step * 400 + np.arange(400), logits[step], time=step)
    live.advance(99)
    forecasts = live.calibrate(logits[-1])
    uncorrected = rel_entr(truth[-1], softmax(logits[-1], axis=1)).mean()
    assert rel_entr(truth[-1], forecasts).mean() < uncorrected / 4 + 1e-4


def test_multiclass_refuses_what_has_no_meaning_for_it():
    calibrator = driftcal.AutoMulticlassCalibrator()
    for setting in ({"unreported": "negative"}, {"keep_rate": 0.5}):
        with pytest.raises(ValueError, match="binary calibrator"):
            LiveCalibrator(10, calibrator=calibrator, **setting)
    live = LiveCalibrator(10, calibrator=calibrator)
    live.issue(1, [0.0, 1.0, 2.0], time=0)
    with pytest.raises(ValueError, match="earlier rows had 3"):
        live.issue(2, [0.0, 1.0], time=0)
    with pytest.raises(ValueError, match="classes run from 0 to 2"):
        live.resolve(1, 3, time=0)


def feed(live, shifts, steps=60, n=500, **labels):
    """Scores of 0.2, whose true log-odds are off by one shift a row. Outcomes come at once."""
    rng, start = np.random.default_rng(0), int(live.status().clock or 0) + 1
    for step in range(start, start + steps):
        ids = step * n + np.arange(n)
        live.issue(ids, np.full(n, 0.2), time=step, **labels)
        live.resolve(ids, rng.random(n) < expit(logit(0.2) + shifts), time=step)


def test_a_large_segment_gets_its_own_correction_and_the_rest_stay_with_the_whole():
    live, segments = LiveCalibrator(5), np.append(np.arange(100) % 2, np.arange(2, 402))
    feed(live, np.select([segments == 0, segments == 1], [0.8, -1.5]), segment=segments)
    assert live.calibrate(0.2, segment="0") == pytest.approx(expit(logit(0.2) + 0.8), abs=0.04)
    assert live.calibrate(np.full(400, 0.2), segment=segments[100:]).std() < 0.02
    assert live.calibrate(0.2, segment="new") == live.calibrate(0.2)
    assert live.segments()["0"].odds > 1.8


def test_segments_that_take_turns_are_told_apart():
    live = LiveCalibrator(8)
    for _ in range(40):
        feed(live, 0.7, steps=1, segment="high")
        feed(live, -0.7, steps=1, segment="low")
    odds = {name: segment.odds for name, segment in live.segments().items()}
    assert np.log(odds["high"] / odds["low"]) == pytest.approx(1.4, abs=0.3)


def test_an_error_that_all_share_is_not_put_down_to_the_segments_that_saw_it():
    live = LiveCalibrator(5, calibrator=driftcal.MWUCalibrator(eta=1e-6))
    feed(live, 1.0, segment=np.arange(500) % 5)
    assert [s.odds for s in live.segments().values()] == pytest.approx([1] * 5, abs=0.06)


def test_past_max_segments_new_ones_get_the_whole():
    live, segments = LiveCalibrator(5, max_segments=1), np.arange(500) % 2
    feed(live, 1.0 * segments, segment=segments)
    assert list(live.segments()) == ["0"]
    assert live.calibrate(0.2, segment=1) == live.calibrate(0.2) > live.calibrate(0.2, segment=0)


def test_two_versions_at_once_each_learn_their_own_error():
    live, is_new = LiveCalibrator(5), np.arange(500) % 2
    feed(live, np.where(is_new, -1.0, 1.0), model=np.where(is_new, "new", "old"))
    forecasts = live.calibrate([0.2, 0.2], model=["new", "old"])
    assert forecasts == pytest.approx(expit(logit(0.2) + np.array([-1, 1])), abs=0.02)


def test_a_late_outcome_teaches_the_version_that_issued_it_and_its_heir():
    live = LiveCalibrator(10)
    live.issue(range(500), np.full(500, 0.2), time=0, model="old")
    live.issue("first", 0.2, time=1, model="new")
    live.resolve(range(500), np.arange(500) % 2, time=9)
    live.advance(10.5)
    assert live.calibrate(0.2, model="old") > 0.4
    assert live.calibrate(0.2, model="new") == live.calibrate(0.2) > 0.4
    assert live.status().models == {"old": 500, "new": 0}


def test_no_model_means_the_version_used_last_unless_one_is_unnamed():
    named, unnamed = LiveCalibrator(10), LiveCalibrator(10)
    for live, model in ((named, "v1"), (unnamed, None)):
        live.issue(range(500), np.full(500, 0.2), time=0, model=model)
        live.resolve(range(500), np.arange(500) % 2, time=1)
        live.advance(20)
    unnamed.issue("new", 0.2, time=20, model="v2")
    for live in (named, unnamed):
        assert live.calibrate(0.2) == live.issue("stray", 0.2, time=20) > 0.4
    assert [set(live.status().models) for live in (named, unnamed)] == [{"v1"}, {"", "v2"}]


@pytest.mark.parametrize("calibrator", [driftcal.AutoCalibrator(), driftcal.IsotonicCalibrator()])
@pytest.mark.filterwarnings("ignore::driftcal.PairingWarning")
@pytest.mark.parametrize("p", [0.0, 1e-300, 1.0])
@pytest.mark.parametrize("y", [0.0, 0.5, 1.0])
def test_wrong_certainty_leaves_a_finite_state(calibrator, p, y):
    live = LiveCalibrator(3, calibrator=calibrator)
    for step in range(12):
        ids = step * 50 + np.arange(50)
        forecasts = live.issue(ids, np.full(50, p), time=step, segment=ids % 2)
        assert ((forecasts >= 0) & (forecasts <= 1)).all()
        live.resolve(ids, np.full(50, y), time=step)
    assert restore(state_of(live)).status() == live.status()
