"""A replay's goals are judged on decisions that were made before their outcomes were seen."""

import numpy as np
import pytest

import driftcal
from driftcal import report
from driftcal.report.goals import reached

N = 12_000
_RNG = np.random.default_rng(0)
P, TIMES = _RNG.uniform(0.02, 0.98, N), 1.7e9 + 60.0 * np.arange(N)
Y = 1.0 * (_RNG.random(N) < P * np.interp(np.arange(N), [N / 4, N / 2], [1, 0.7]))
GOALS = {"accept": {"precision": 0.6}}


def replayed(y=Y, n=N, goals=GOALS, **more):
    timing = {"time": TIMES[:n], "outcome_time": TIMES[:n] + 3600, "window": "24h"}
    return driftcal.replay(P[:n], y[:n], goals=goals, **timing | more)


@pytest.fixture(scope="module")
def result():
    return replayed()


def test_the_moving_cut_off_keeps_a_goal_that_the_fixed_one_loses_to_drift(result, tmp_path):
    got = result.goals["accept"]
    assert got.fixed.precision.high < 0.6 < got.calibrated.precision.high
    assert got.calibrated.recall.value > 0.1
    assert "raw score missed it at" in reached(got)
    report.write_report(result, tmp_path / "page.html")
    assert reached(got) in (tmp_path / "page.html").read_text("utf-8")


def test_the_fixed_cut_off_is_from_early_rows_and_decides_only_after_their_window(result):
    got, early = result.goals["accept"], N // 5
    assert got.fixed_cut == driftcal.threshold(Y[:early], P[:early], precision=0.6).value
    later = TIMES[early - 1] + 86_400 < TIMES
    assert got.n_rows == later.sum()
    assert got.fixed.precision.value == pytest.approx(Y[later & (got.fixed_cut <= P)].mean())


@pytest.mark.filterwarnings("ignore:over 5%", "ignore:The scores do not rank")
def test_no_decision_turns_on_an_outcome_that_had_not_come():
    late = {"outcome_time": TIMES[:4000] + np.where(np.arange(4000) % 2, 3600, 1e7)}
    flipped = np.where(np.arange(N) % 2, Y, 1 - Y)
    one, other = (replayed(y, 4000, **late).goals["accept"] for y in (Y, flipped))
    assert one.fixed_cut == other.fixed_cut
    assert one.calibrated.alert_rate.value == other.calibrated.alert_rate.value > 0
    assert one.calibrated.precision.value > other.calibrated.precision.value


@pytest.mark.filterwarnings("ignore:no window closes")
def test_a_short_log_and_a_goal_out_of_reach_are_said_to_be_so(tmp_path):
    result = replayed(n=1000, goals={"sure": {"precision": 0.9999}})
    assert result.goals["sure"].fixed is None
    assert "never called for action. The log is too short" in reached(result.goals["sure"])
    report.write_report(result, tmp_path / "page.html")


def test_with_many_classes_and_no_times_the_decision_is_to_accept_the_top_label():
    p = np.random.default_rng(1).dirichlet([0.4] * 3, 4000)
    y = (np.random.default_rng(2).random((4000, 1)) > p.cumsum(axis=1)).sum(axis=1)
    got = driftcal.replay(p, y, inputs="probabilities", goals={"a": {"precision": 0.85}}).goals["a"]
    for way in (got.calibrated, got.fixed):
        assert way.precision.high > 0.85
        assert 0.1 < way.alert_rate.value < 0.9


def test_limits_hold_and_a_misspelt_watched_column_is_refused():
    q = driftcal.replay(P[:2000], Y[:2000] * 0, odds_within=(0.5, 2)).forecasts["auto"]
    assert (q / (1 - q) * (1 - P[:2000]) / P[:2000]).min() == pytest.approx(0.5)
    with pytest.raises(ValueError, match="watch names 'Sex', but the context has sex"):
        driftcal.replay(P[:2], Y[:2], context={"sex": ["f", "m"]}, watch=["Sex"])
