"""Findings, on streams whose truth is known."""

import json
import pickle

import numpy as np
import pytest
from scipy.special import expit, softmax

import driftcal
from benchmarks.traffic import HOUR, Traffic, keywords
from driftcal.core.state.saveable import restore, state_of
from driftcal.live.monitor import history, search
from tests.live.helpers import saved_bytes

both_modes = pytest.mark.parametrize("unreported", ["negative", "ignore"])
pytestmark = pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")


def about(live, subject, **options):
    return [finding for finding in live.findings(**options) if finding.about == subject]


def said(findings):
    return [(finding.kind, finding.where) for finding in findings]


@both_modes
def test_a_bad_cell_is_named_once_with_its_size_and_start(unreported):
    t = Traffic(steps=130, each=900, unreported=unreported)
    country, device, model = t.values(3), t.values(2), t.rng.choice(["v1", "v2"], t.at.size)
    is_bad = (country == 1) & (model == "v2") & (t.at >= 80)
    live = t.shift(1.0 * is_bad).run(country=country, device=device, model=model)
    (finding,) = about(live, "scores")
    assert said([finding]) == [("too low", {"country": "1", "model": "v2"})]
    assert finding.ratio.value == pytest.approx(t.truth[is_bad].sum() / t.p[is_bad].sum(), rel=0.1)
    assert finding.since / HOUR == pytest.approx(80, abs=6)
    assert finding.until is None
    assert "country is 1 and model is v2" in finding.text
    assert json.loads(json.dumps(finding.to_dict(), allow_nan=False))["where"] == finding["where"]


def test_an_error_of_the_whole_is_not_blamed_on_its_parts():
    t = Traffic(steps=90)
    live = t.shift(-0.7).run(country=t.values(5), model=t.at // 8)
    assert said(about(live, "scores")) == [("too high", {})]


def test_a_release_is_blamed_for_its_own_error():
    t = Traffic(steps=110)
    live = t.shift(0.7 * (t.at >= 80)).run(model=t.at // 80)
    assert said(about(live, "scores")) == [("too low", {"model": "1"})]


def test_errors_that_cancel_are_each_named():
    t = Traffic(steps=50, rate=0.2, unreported="ignore")
    side = t.rng.choice(["a", "b"], t.at.size)
    live = t.shift(np.where(side == "a", 0.55, -0.9)).run(side=side)
    assert said(about(live, "scores")) == [("too high", {"side": "b"}), ("too low", {"side": "a"})]


@pytest.mark.parametrize(("overall", "is_relative"), [(1.5, False), (2.0, True)])
def test_a_value_that_doubles_is_named_beside_an_opposite_error_of_the_whole(overall, is_relative):
    t = Traffic(steps=140, each=1200)
    country = t.values(4)
    live = t.shift(np.log(2) * (country == 3) * (t.at >= 70) - np.log(overall)).run(country=country)
    whole, part = about(live, "scores")
    assert said([whole, part]) == [("too high", {}), ("too low", {"country": "3"})]
    assert (whole.from_start, whole.since, part.from_start) == (True, 0, False)
    assert part.since / HOUR == pytest.approx(70, abs=8)
    assert ("compared with the rest" in part.text) == is_relative


def test_a_value_that_stays_right_while_the_rest_go_wrong_is_not_named():
    t = Traffic(steps=110, each=1000)
    country = t.values(6)
    live = t.shift(0.7 * (country != 5) * (t.at >= 70)).run(country=country)
    assert said(about(live, "scores")) == [("too low", {})]


def test_of_two_columns_that_say_the_same_one_is_named():
    t = Traffic(steps=60, each=600, unreported="ignore")
    country = t.values(5)
    live = t.shift(1.0 * (country == 2)).run(country=country, currency=country + 10)
    assert len(about(live, "scores")) == 1


def test_counts_are_those_of_the_log_and_alarms_are_views_of_the_findings():
    t = Traffic(steps=110, each=600)
    t.shift(0.7 * (t.at >= 40))
    for _ in t.play():
        status = t.live.status()
        for alarm, subject in ((status.raw_alarm, "scores"), (status.alarm, "forecasts")):
            assert alarm.active == bool(about(t.live, subject))
            assert alarm.count == len(about(t.live, subject, ended=True))
    late = np.flatnonzero(t.y & (t.heard() >= 110))
    t.live.resolve(late, t.y[late], time=t.heard()[late] * HOUR)
    t.live.advance(145 * HOUR)
    (finding,), alarm = about(t.live, "scores"), t.live.status().raw_alarm
    own = t.at >= finding.since / HOUR
    assert (finding.observed, finding.expected) == pytest.approx(
        (t.y[own].sum(), t.p[own].sum()), 0.02
    )
    assert (alarm.direction, alarm.since) == ("too low", finding.since)
    assert alarm.since <= alarm.raised < 48 * HOUR


def test_one_batch_is_judged_after_keep_rate():
    for keep_rate, is_off in ((0.1, False), (1, True)):
        live = driftcal.LiveCalibrator(1, keep_rate=keep_rate)
        live.issue(range(5000), np.full(5000, 0.5), time=0)
        live.resolve(range(5000), np.arange(5000) % 11 == 0, time=0)
        live.advance(2)
        assert live.status().raw_alarm.active == is_off


def test_a_revision_is_counted_once():
    t = Traffic(steps=40, delay=1, unreported="ignore").shift(1.0)
    losses = []
    for is_revised in (False, True):
        for now, _ in t.play():
            if is_revised and now == 8:
                for y in (~t.y[:1], t.y[:1]):
                    t.live.resolve([0], y, time=now * HOUR, revise=True)
        t.live.advance(40 * HOUR)
        losses.append(about(t.live, "scores")[0].loss)
    assert losses[1] == pytest.approx(losses[0], 0.02)


def test_a_pair_s_history_goes_back_to_its_finding():
    t = Traffic(steps=150, each=900, window=16, delay=1)
    country, device = t.values(3), t.values(2)
    live = t.shift(1.0 * (country == 1) * (device == 1) * (t.at >= 60)).run(
        country=country, device=device
    )
    (finding,) = about(live, "scores")
    history = live.history(finding.where)
    own = (country == 1) & (device == 1) & (t.at * HOUR >= history["start"][0])
    assert (len(finding.where), history["start"][0] <= finding.since) == (2, True)
    assert history["forecasts"].sum() == pytest.approx(own.sum(), 0.03)


@both_modes
def test_a_bad_batch_is_found_after_the_feed_has_lost_a_stretch(unreported):
    t = Traffic(steps=220, unreported=unreported)
    t.y |= (t.at >= 170) & (t.at < 173) & (t.rng.random(t.at.size) < 0.6)
    heard = t.heard()
    live = t.run(np.where((heard > 70) & (heard < 120), np.inf, heard))
    (finding,) = about(live, "scores", ended=True)
    assert [finding.since / HOUR, finding.until / HOUR] == pytest.approx([170, 173], abs=1)
    (lost,) = (each for each in live.findings(ended=True) if each.kind == "lost")
    assert lost.since / HOUR < 70 < 110 < lost.until / HOUR < 125
    assert lost.observed < lost.expected / 2


@pytest.mark.parametrize(("comes_back", "kinds"), [(True, {"behind"}), (False, {"behind", "lost"})])
def test_a_value_whose_feed_stops_is_named(comes_back, kinds):
    t = Traffic(steps=150, each=1000)
    partner, heard = t.values(4), t.heard()
    is_held = (partner == 1) & (heard > 100) & (heard < 116)
    live = t.run(np.where(is_held, 116 if comes_back else np.inf, heard), partner=partner)
    found = live.findings(ended=True)
    assert {each.kind for each in found} == kinds
    assert all(each.where == {"partner": "1"} for each in found)


@pytest.mark.parametrize(("factor", "words"), [(2.5, "later"), (0.4, "sooner")])
def test_delays_that_change_are_named_and_the_model_is_not(factor, words):
    t = Traffic(steps=170, each=1000, window=48)
    t.delays *= np.where(t.at >= 110, factor, 1)
    found = t.run().findings(ended=True)
    assert {each.about for each in found} == {"feed"}
    assert "lost" not in {each.kind for each in found}
    (changed,) = (each for each in found if each.kind == "delays have changed")
    assert (words in changed.text, changed.since / HOUR) == (True, pytest.approx(110, abs=16))


@pytest.mark.parametrize("habit", ["dates only", "weekends", "release"])
def test_a_steady_feed_is_not_behind(habit):
    t = Traffic(steps=520 if habit == "weekends" else 260, each=150, window=72)
    if habit == "weekends":
        t.delays *= np.where(t.at // 24 % 7 > 4, 4, 1)
    if habit == "release":
        t.p = expit(t.z + np.log(3) * (t.at >= 200))
    heard = np.ceil(t.heard() / 24) * 24 if habit == "dates only" else None
    assert not about(t.run(heard, model=t.at // 200), "feed", ended=True)


@pytest.mark.parametrize(("per_batch", "seed"), [(5, 3), (20, 2)])
def test_a_quiet_feed_whose_reports_trail_the_clock_has_no_findings(per_batch, seed):
    """Neither many looks at a few delays, nor reports that are in transit, make a fault."""
    rng, n = np.random.default_rng(seed), 3000 * per_batch
    times, p = np.sort(rng.uniform(0, 720 * HOUR, n)), expit(rng.normal(-2, 1, n))
    y, known = rng.random(n) < p, times + rng.uniform(0, 6 * HOUR, n)
    live, last = driftcal.LiveCalibrator("24h"), 0.0
    for ids in np.arange(n).reshape(-1, per_batch)[: 600 if per_batch == 5 else 1850]:
        due = np.flatnonzero((known >= last) & (known < (last := times[ids[0]])))
        live.resolve(due, y[due], time=known[due])
        live.issue(ids, p[ids], time=times[ids])
    assert live.status().resolved > 2500
    assert not live.findings(ended=True)


def test_late_reports_are_not_blamed_on_the_model_and_may_be_expected():
    t = Traffic(steps=100, each=600, window=8, delay=8)
    heard = np.where(t.y, np.ceil(t.at + t.delays), np.inf)
    assert said(t.run(heard).findings(ended=True)) == [("too late", {})]
    live = driftcal.LiveCalibrator(8 * HOUR, unreported="negative", expect_late=True)
    assert said(t.run(heard, live).findings()) == [("too high", {})]
    assert not live.status().too_late


def test_one_small_bad_segment_among_many_comes_first():
    t = Traffic(steps=70, each=1000, unreported="ignore")
    shop = t.rng.integers(0, 300, t.at.size)
    assert t.shift(2.5 * (shop == 7)).run(shop=shop).findings()[0].where == {"shop": "7"}


def test_a_range_of_a_number_is_named_and_has_a_history():
    t = Traffic(steps=60, unreported="ignore")
    amount = t.rng.integers(0, 4, t.at.size) * 10.0
    live = t.shift(1.0 * (amount == 30)).run(amount=amount)
    where = live.findings()[0].where
    assert where == {"amount": "30 or more"}
    assert live.history(where)["forecasts"][-1] == ((amount == 30) & (t.at == 59)).sum()
    for number in (60, 60.0, "60"):
        assert live.nowcast(where={"amount": number}) == live.nowcast(where=where)


@pytest.mark.parametrize(("slope", "kind"), [(0.5, "too extreme"), (1.7, "too timid")])
def test_a_wrong_spread_is_found_though_the_mean_is_right(slope, kind):
    t = Traffic(steps=50, rate=0.5, unreported="ignore")
    assert said(about(t.shift((slope - 1) * t.z).run(), "scores")) == [(kind, {})]


def test_a_class_is_named_and_not_those_that_make_up_for_it():
    rng = np.random.default_rng(0)
    live = driftcal.LiveCalibrator(16 * HOUR, calibrator=driftcal.AutoMulticlassCalibrator())
    for now in range(60):
        ids, logits = now * 300 + np.arange(300), rng.normal(size=(300, 3))
        truth = softmax(logits - [0, 0, 0.8 * (now >= 35)], axis=1)
        live.issue(ids, logits, time=now * HOUR)
        live.resolve(ids, (rng.random((300, 1)) > truth.cumsum(axis=1)).sum(1), time=now * HOUR)
    assert said(about(live, "scores")) == [("too high", {"class": "2"})]
    assert not about(live, "feed")
    assert live.history()["class"][:4].tolist() == [0, 1, 2, 0]
    assert live.nowcast(35 * HOUR, where={"class": 2}).value == pytest.approx(0.21, abs=0.02)
    with pytest.raises(ValueError, match="a rate for each class"):
        live.nowcast()


def test_a_change_is_known_long_before_its_windows_close_and_ends_when_it_does():
    t = Traffic(steps=140, each=1500, window=30, delay=5)
    t.shift(0.7 * ((t.at >= 80) & (t.at < 100)))
    known = [now for now, _ in t.play() if about(t.live, "scores")]
    assert 80 < known[0] <= 90
    assert not about(t.live, "scores")
    (finding,) = about(t.live, "scores", ended=True)
    assert [finding.since / HOUR, finding.until / HOUR] == pytest.approx([80, 100], abs=6)


@both_modes
def test_bursts_and_quick_reporters_are_no_finding(unreported):
    t = Traffic(steps=120, bursts=1.2, delay=8, unreported=unreported)
    country = t.values(4)
    t.delays *= np.where(country == 1, 0.1, 1)
    assert not about(t.run(country=country), "scores", ended=True)


def test_sampled_rows_are_worth_only_their_number():
    t, live = Traffic(steps=60), driftcal.LiveCalibrator(8 * HOUR)
    for now in range(t.steps):
        rows = np.flatnonzero((t.at == now) & (t.y | (t.rng.random(t.at.size) < 0.05)))
        live.issue(rows, t.p[rows], time=now * HOUR, sampling_weight=np.where(t.y[rows], 1, 20))
        live.resolve(rows, t.y[rows], time=now * HOUR)
    assert not about(live, "scores", ended=True)


def test_a_bad_shadow_is_not_the_stream_s_fault():
    t = Traffic(steps=70)
    for now, rows in t.play(model=np.full(t.at.size, "champion")):
        t.live.issue(rows, t.p[rows] / 3, time=now * HOUR, model="challenger")
    assert said(about(t.live, "scores")) == [("too low", {"model": "challenger"})]
    assert t.live.history()["forecasts"].sum() == t.at.size


@both_modes
def test_a_feed_that_stops_is_blamed_and_the_model_is_not(unreported):
    t = Traffic(steps=130, unreported=unreported)
    heard = t.heard()
    steps = t.play(np.where((heard > 90) & (heard < 105), 105, heard))
    named = [now for now, _ in steps if t.live.findings()]
    assert 90 < named[0] <= 95
    assert not t.live.findings()
    assert {finding.about for finding in t.live.findings(ended=True)} == {"feed"}


def test_forecasts_that_stop_are_noticed_at_the_time_given():
    live = Traffic(steps=40).run()
    assert not live.findings(time=41 * HOUR)
    assert said(live.findings(time=50 * HOUR)) == [("no forecasts", {})]


def test_a_daily_file_is_no_finding():
    t = Traffic(steps=260, each=100, window=72)
    assert not t.run(np.ceil(t.heard() / 24) * 24).findings(ended=True)


def test_a_feed_that_cannot_show_the_truth_is_the_only_finding():
    t = Traffic(steps=60)
    (finding,) = t.run(live=driftcal.LiveCalibrator(32 * HOUR)).findings()
    assert (finding.kind, "unreported" in finding.advice) == ("positives only", True)
    assert said(t.run(t.heard() + np.inf).findings()) == [("no outcomes", {})]


@pytest.mark.filterwarnings("ignore:outcomes are next to never")
def test_late_outcomes_and_blind_spots_are_findings():
    t = Traffic(steps=80)
    assert "too late" in [finding.kind for finding in t.run(t.heard() + 28).findings()]
    for _, rows in t.play(np.where(t.p > 0.3, np.inf, t.heard())):
        t.live.decide(rows, observed=t.p[rows] <= 0.3)
    assert said(t.live.findings()) == [("blind spot", {})]


@both_modes
def test_looking_and_saving_change_nothing_even_at_the_limits(unreported, monkeypatch):
    monkeypatch.setattr(search, "MAX_TESTS", 16)
    monkeypatch.setattr(history, "MAX_PERIODS", 16)
    t = Traffic(steps=70, window=8, delay=1, unreported=unreported)
    context = {"country": t.values(20), "model": t.at // 4}
    t.shift(1.5 * (context["country"] == 0) * (t.at < 40))
    expected, served = saved_bytes(t.run(**context)), t.served
    for _, rows in t.play(**context):
        t.live = live = pickle.loads(pickle.dumps(t.live))
        live.findings(ended=True, time=1e6), live.history({"country": 0}), live.nowcast()
        live.interval(t.p[rows], **keywords(context, rows))
    np.testing.assert_array_equal(t.served, served)
    assert saved_bytes(live) == expected
    assert {"country": "0"} in [finding.where for finding in live.findings(ended=True)]
    assert live.history()["forecasts"].sum() == t.at.size
    assert live.history()["start"].size <= 16 + 40


def test_a_restart_drops_findings_and_finds_them_again():
    t = Traffic(steps=40, unreported="ignore")
    country = t.values(3)
    live = t.shift(1.0 * (country == 2)).run(country=country)
    live.restart()
    assert not restore(state_of(live)).findings(ended=True)
    assert said(about(t.run(live=live, country=country), "scores")) == [
        ("too low", {"country": "2"})
    ]


def test_a_damaged_watch_is_refused():
    state = state_of(Traffic(steps=5).run())
    monitor = state.parts["stream"].parts["monitor"]
    monitor.parts["search"].parts["table"].arrays["families"][0] = 999
    with pytest.raises(driftcal.StateError, match="invalid"):
        restore(state)
