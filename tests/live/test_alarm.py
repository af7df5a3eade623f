from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

import driftcal
from benchmarks.live_scenarios import HOUR, Scenario, live_hours, simulate
from driftcal.live.monitor.alarm import Alarm
from driftcal.live.times import SECOND


def watch(alarm, truth_of, n=20_000, start=0, seed=0):
    """One event a second, whose true log-odds are a function of the forecast's."""
    rng = np.random.default_rng([seed, start])
    z = rng.normal(-1, 1, n)
    outcomes = (rng.random(n) < expit(truth_of(z))).astype(float)
    alarm.watch(expit(z), outcomes, (start + np.arange(n)) * SECOND)
    return alarm.status()


@pytest.mark.parametrize(("tolerance", "error"), [(0, 0), (0.2, np.log(1.2)), (0.2, -np.log(1.2))])
def test_false_alarms_are_no_more_frequent_than_asked(tolerance, error):
    status = watch(Alarm(2000, tolerance), lambda z: z + error, n=1_000_000)
    assert 20 < status.count <= 1_000_000 / 2000


def test_an_error_within_the_tolerance_stays_quiet_at_any_volume():
    assert not watch(Alarm(1e6, 0.1), lambda z: z + 0.05, n=2_000_000).count
    assert watch(Alarm(1e6, 0.0), lambda z: z + 0.05, n=2_000_000).count


@pytest.mark.parametrize(
    ("direction", "truth_of"),
    [
        ("too low", lambda z: z + 0.7),
        ("too high", lambda z: z - 0.7),
        ("too extreme", lambda z: 0.3 * (z + 0.7) - 0.7),
        ("too timid", lambda z: 2 * (z + 0.7) - 0.7),
    ],
)
def test_it_says_which_way_and_since_when_and_then_clears(direction, truth_of):
    alarm = Alarm(1e6, 0.1)
    assert not watch(alarm, lambda z: z)
    status = watch(alarm, truth_of, n=3000, start=20_000)
    assert (status.active, status.direction) == (True, direction)
    assert status.since == pytest.approx(20_000, abs=500)
    assert status.since < status.raised < 21_500
    assert not watch(alarm, lambda z: z, start=23_000)


def test_positives_arriving_first_raise_no_alarm_but_a_shift_does():
    def status_after(scenario):
        live = driftcal.LiveCalibrator(scenario.window * HOUR, unreported="negative")
        list(live_hours(scenario, simulate(scenario, 0), live))
        return live.status()

    scenario = Scenario(rate=0.05, hours=300, window=24)
    calm, shifted = status_after(scenario), status_after(replace(scenario, step=0.7))
    assert calm.alarm.count == calm.raw_alarm.count == 0
    assert (shifted.raw_alarm.direction, bool(shifted.alarm)) == ("too low", False)
    assert shifted.raw_alarm.since / HOUR == pytest.approx(180, abs=4)


def test_the_raw_model_is_judged_after_keep_rate():
    p = np.full(5000, 0.5)
    for keep_rate, alarmed in ((0.1, False), (1, True)):
        live = driftcal.LiveCalibrator(1, keep_rate=keep_rate)
        live.issue(range(5000), p, time=0)
        live.resolve(range(5000), np.arange(5000) % 11 == 0, time=0)
        live.advance(2)
        assert live.status().raw_alarm.active == alarmed


def test_an_overconfident_multiclass_model_is_too_high():
    live = driftcal.LiveCalibrator(1, calibrator=driftcal.AutoMulticlassCalibrator())
    live.issue(range(900), np.tile([logit(0.9), 0, 0], (900, 1)), time=0)
    live.resolve(range(900), np.arange(900) % 3, time=0)
    live.advance(2)
    assert live.status().raw_alarm.direction == "too high"


def test_outcomes_that_straggle_in_are_not_taken_for_a_run():
    scenario = Scenario(rate=0.3, per_hour=200, positive_delay=12, negative_delay=3)
    live = driftcal.LiveCalibrator(scenario.window * HOUR, false_alarm_every=20_000, tolerance=0)
    list(live_hours(scenario, simulate(scenario, 0), live))
    assert live.status().raw_alarm.count <= live.status().scores["raw"]["n_rows"] / 20_000
