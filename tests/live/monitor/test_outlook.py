"""History, nowcasts and intervals, against group-bys and known truths."""

import numpy as np
import pandas as pd
import pytest

import driftcal
from benchmarks.traffic import HOUR, Traffic


@pytest.fixture(scope="module", params=["negative", "ignore"])
def played(request):
    """The odds double ten hours before the end."""
    t = Traffic(steps=110, each=1000, delay=6, unreported=request.param)
    t.country, t.model = t.values(100), t.at % 2
    t.shift(np.log(2) * (t.at >= 100)).run(country=t.country, model=t.model)
    return t


@pytest.mark.parametrize("where", [{}, {"country": 1}, {"model": 1}, {"country": 1, "model": 0}])
def test_history_agrees_with_a_group_by(played, where):
    t = played
    log = pd.DataFrame({"raw": t.p, "served": t.served, "observed": t.y, "start": t.at * HOUR})
    for column, value in where.items():
        log = log[getattr(t, column)[log.index] == value]
    history = pd.DataFrame(t.live.history(where)).set_index("start")
    groups = log.groupby("start")
    means = groups.mean().loc[history.index]
    assert len(history) == len(groups) or len(where) == 2
    np.testing.assert_array_equal(history.forecasts, groups.size().loc[history.index])
    np.testing.assert_allclose(history[["raw", "served"]], means[["raw", "served"]])
    is_closed = history.index < 77 * HOUR
    assert is_closed.any()
    np.testing.assert_allclose(history.observed[is_closed], means.observed[is_closed], atol=1e-9)
    assert (history.complete[is_closed] == 1).all()


def test_young_periods_allow_for_the_outcomes_to_come(played):
    young = pd.DataFrame(played.live.history()).tail(9)
    truth = pd.Series(played.truth).groupby(played.at).mean().tail(9).to_numpy()
    assert young.complete.round(4).is_monotonic_decreasing
    assert np.isnan(young.observed.iloc[-1])
    assert ((young.low <= truth) & (truth <= young.high)).sum() >= 8


def test_a_nowcast_sees_a_jump_and_is_exact_once_all_is_in(played):
    t = played
    value, low, high = t.live.nowcast(100 * HOUR)
    assert low < t.y[t.at >= 100].mean() < high < 2.1 * low
    assert value == pytest.approx(t.y[t.at >= 100].mean(), rel=0.1)
    assert low > 1.1 * t.p.mean()
    final = t.y[(t.at >= 10) & (t.at < 30) & (t.country == 0)].mean()
    assert t.live.nowcast(10 * HOUR, 30 * HOUR, where={"country": 0}) == pytest.approx([final] * 3)
    assert np.isnan(t.live.nowcast(200 * HOUR).value)


def test_before_delays_are_known_a_nowcast_claims_only_what_is_certain():
    t = Traffic(steps=10, delay=6)
    live = t.shift(1.5).run()
    _, low, high = live.nowcast()
    assert low < t.y.mean() < high
    assert np.isnan(live.history()["observed"]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": {"city": "x"}}, "only model, country"),
        ({"where": {"country": "x"}}, "country has no value 'x'"),
        ({"where": {"model": "x"}}, "model has no value 'x'"),
        ({"where": "country"}, "must be a dict"),
        ({"where": {"country": 1, "model": 0}}, "kept only from"),
        ({"since": 5, "until": 5}, "later than since"),
        ({"since": "today"}, "since is 'today'"),
    ],
)
def test_a_question_with_no_answer_is_refused(played, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        played.live.nowcast(**arguments)


def test_intervals_cover_the_truth_and_widen_for_what_is_unseen():
    t = Traffic(steps=100, each=600, unreported="ignore")
    country = t.values(20)
    live = t.shift(0.4 + t.rng.normal(0, 0.5, 20)[country]).run(country=country)
    value, low, high = live.interval(t.p[-2000:], context={"country": country[-2000:]})
    calibrated = live.calibrate(t.p[-2000:], context={"country": country[-2000:]})
    np.testing.assert_array_equal(value, calibrated)
    assert ((low <= t.truth[-2000:]) & (t.truth[-2000:] <= high)).mean() > 0.9
    assert ((low <= t.p[-2000:]) & (t.p[-2000:] <= high)).mean() < 0.5
    seen, unseen = (live.interval(0.1, context={"country": name}) for name in ("0", "new"))
    assert unseen.high / unseen.low > 1.5 * seen.high / seen.low


def test_a_new_stream_answers_every_question():
    live = driftcal.LiveCalibrator(10, calibrator=driftcal.AutoMulticlassCalibrator())
    assert (live.findings(time=5), live.history()["start"].size) == ([], 0)
    value, low, high = live.interval([0.0, 1.0, 2.0])
    assert (low < value).all()
    assert (value < high).all()
