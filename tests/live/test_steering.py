"""Exclusions, watched columns, limits, explanations, changes of settings and erasure."""

import copy
import io
import json
import zipfile

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import driftcal
from benchmarks.traffic import HOUR, Traffic
from driftcal import LiveCalibrator
from driftcal.core.maps.margins import MarginMap
from driftcal.core.maps.shapes import LogisticMap
from driftcal.integrations.sql import to_sql

SCORES = np.array([0.02, 0.1, 0.4])


def saved(live):
    driftcal.save(live, file := io.BytesIO())
    return file.getvalue()


def reloaded(live):
    return driftcal.load(io.BytesIO(saved(live)))


def factor(forecasts, scores=SCORES):
    return np.exp(logit(forecasts) - logit(scores))


def of_scores(live, **options):
    return [each for each in live.findings(**options) if each.about == "scores"]


@pytest.fixture(scope="module")
def countries():
    """The odds are three times too low in country 0, and twice too high on device 1."""
    t = Traffic(steps=100, each=600)
    t.country, t.device = t.values(4), t.values(2)
    t.shift(np.log(3) * (t.country == 0) - np.log(2) * t.device)
    t.run(country=t.country, device=t.device)
    return t


@pytest.fixture
def live(countries):
    return copy.deepcopy(countries.live)


@pytest.mark.parametrize("unreported", ["negative", "ignore"])
def test_excluded_garbage_is_unlearned_and_a_withdrawal_brings_it_back(unreported):
    t = Traffic(steps=120, unreported=unreported)
    live = t.shift(2.0 * ((t.at >= 95) & (t.at < 118))).run()
    live.advance(119 * HOUR)
    spoiled = live.calibrate(SCORES)
    assert factor(spoiled).min() > 2
    assert of_scores(live)

    exclusion = live.exclude(95 * HOUR, 118 * HOUR, reason="bad labels")
    assert factor(live.calibrate(SCORES)) == pytest.approx(1, abs=0.15)
    assert of_scores(live, ended=True) == []
    assert live.exclude(95 * HOUR, 118 * HOUR).id == exclusion.id

    live = reloaded(live)
    assert [each.reason for each in live.exclusions()] == ["bad labels"]
    live.withdraw(exclusion.id)
    assert live.calibrate(SCORES) == pytest.approx(spoiled, rel=0.02)
    assert [each.action for each in live.changes()] == ["exclude", "withdraw"]
    assert live.exclusions() == []


def test_a_sale_in_one_country_is_excluded_beforehand_for_good():
    t = Traffic(steps=200)
    country = t.values(3)
    t.shift(2.0 * ((t.at >= 60) & (t.at < 90) & (country == 1)) + 1.0 * (country == 2))
    for now, _ in t.play(country=country):
        if now == 10:
            t.live.exclude(60 * HOUR, 90 * HOUR, {"country": 1})
    own = (country == 1) & (t.at >= 60)
    assert t.served[own].mean() == pytest.approx(t.p[own].mean(), rel=0.15)
    assert [each.where for each in of_scores(t.live, ended=True)] == [{"country": "2"}]


def test_a_watched_column_gets_findings_and_changes_no_forecast(countries):
    t, twin = copy.copy(countries), copy.copy(countries)
    live = LiveCalibrator(32 * HOUR, unreported="negative", watch=["country"])
    t.run(live=live, country=t.country, device=t.device)
    twin.run(device=t.device)
    np.testing.assert_allclose(t.served, twin.served, rtol=1e-9)
    assert {"country": "0"} in [each.where for each in of_scores(live)]
    assert all(("watched" in f.advice) == ("country" in f.where) for f in live.findings())
    assert live.history({"country": 0})["forecasts"].sum() == (t.country == 0).sum()
    assert "country" not in live.freeze(context=True).to_json()


@pytest.mark.parametrize(("limits", "keep_rate"), [((1, 2), 1.0), ((0.8, 1.25), 0.5)])
def test_limits_hold_in_every_map_and_a_finding_says_when_they_bind(countries, limits, keep_rate):
    t = copy.copy(countries)
    live = LiveCalibrator(32 * HOUR, unreported="negative", keep_rate=keep_rate, odds_within=limits)
    t.run(live=live, country=t.country, device=t.device)
    factors = factor(t.served, t.p) / keep_rate
    assert limits[0] - 1e-9 <= factors.min() <= factors.max() == pytest.approx(limits[1])
    assert "limited" in [each.kind for each in live.findings()]

    rows = pd.DataFrame({"p": t.p, "country": t.country, "device": t.device}).head(500)
    context, frozen = rows[["country", "device"]], live.freeze(context=True)
    wanted = live.calibrate(rows.p, context=context)
    read = driftcal.FrozenMap.from_json(frozen.to_json())
    np.testing.assert_allclose(read.calibrate(rows.p, context=context), wanted, rtol=1e-9)
    query = f"SELECT {to_sql(frozen, 'p', dialect='duckdb')} FROM rows"
    np.testing.assert_allclose(np.ravel(duckdb.sql(query).fetchall()), wanted, rtol=1e-5)
    plain = factor(frozen.select(context={"country": 0, "device": 0}).calibrate(SCORES))
    assert plain / keep_rate == pytest.approx(limits[1], rel=1e-3)


def test_two_columns_that_are_off_are_named_and_their_pairs_are_not(live):
    assert [each.where for each in of_scores(live)] == [{"country": "0"}, {"device": "1"}]


def test_an_explanation_multiplies_out_and_finds_the_true_effects(live):
    def explained(source=live, **context):
        return source.explain(0.1, context=context)

    parts = explained(country=0, device=1)
    forecast = live.calibrate(0.1, context={"country": 0, "device": 1})
    assert np.prod(list(parts.values())) == pytest.approx(factor(forecast, 0.1))
    assert explained(device=1, country=0) == parts
    others = explained(country=1, device=0)
    assert parts["country"] / others["country"] == pytest.approx(3, rel=0.3)
    assert parts["device"] / others["device"] == pytest.approx(0.5, rel=0.2)
    kept = driftcal.FrozenMap.from_json(live.freeze(context=True).to_json())
    assert explained(kept, country=0, device=1) == pytest.approx(parts)


def test_a_margin_is_explained_on_its_own_scale():
    frozen = MarginMap(driftcal.MarginScale(0, 10), LogisticMap(1.0, np.log(2)))
    assert frozen.explain([0.5, -30])["curve"] == pytest.approx([2, 2])


def test_a_renamed_column_keeps_its_effects_and_its_findings(live):
    before = live.calibrate(SCORES, context={"country": 0})
    live.configure(rename={"country": "geo"}, reason="new schema")
    live = reloaded(live)
    assert live.calibrate(SCORES, context={"geo": 0}) == pytest.approx(before)
    assert {"geo": "0"} in [each.where for each in live.findings()]
    (change,) = live.changes()
    assert (change.time, change.reason) == (99 * HOUR, "new schema")


def test_a_rename_after_the_fact_joins_the_two_columns(live):
    before, ids = live.calibrate(SCORES, context={"country": 0}), -1 - np.arange(300)
    live.issue(ids, np.linspace(0.01, 0.4, 300), time=100 * HOUR, context={"geo": ids % 4})
    assert any("country went missing" in each.text for each in live.findings())
    live.configure(rename={"country": "geo"})
    assert list(live.columns) == ["geo", "device"]
    assert live.calibrate(SCORES, context={"geo": 0}) == pytest.approx(before, rel=0.05)
    live.configure(rename={"geo": "country"})
    assert list(reloaded(live).columns) == ["country", "device"]
    assert live.calibrate(SCORES, context={"country": 0}) == pytest.approx(before, rel=0.05)


@pytest.mark.parametrize("setting", ["drop", "watch"])
def test_a_column_that_is_dropped_or_watched_loses_its_effect(live, setting):
    live.configure(**{setting: ["country"]})
    first, second = (live.calibrate(0.1, context={"country": k, "device": 0}) for k in (0, 1))
    assert first == second
    assert any("country" in each.where for each in live.findings()) == (setting == "watch")


@pytest.mark.parametrize(("hours", "accepted"), [(64, 1), (16, 0)])
def test_open_forecasts_take_a_new_window(live, hours, accepted):
    live.issue("late", 0.1, time=99 * HOUR)
    before = live.calibrate(SCORES, context={"country": 0})
    live.configure(window=hours * HOUR)
    assert live.calibrate(SCORES, context={"country": 0}) == pytest.approx(before, rel=0.05)
    live.advance((99 + 0.7 * hours) * HOUR)
    assert live.resolve("late", 1, time=(99 + 0.9 * hours + 4) * HOUR).accepted == accepted


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
def test_the_cure_for_positives_only_works_on_the_running_stream():
    t = Traffic(steps=120)
    for now, _ in t.play(live=LiveCalibrator(32 * HOUR)):
        if now == 80:
            assert "positives only" in [each.kind for each in t.live.findings()]
            t.live.configure(unreported="negative")
    assert t.served[t.at > 80].mean() == pytest.approx(t.p.mean(), rel=0.1)
    assert t.live.findings() == []


def test_an_erased_value_is_nowhere_in_the_state():
    t, name = Traffic(steps=100), "someone@example.org"
    email = np.array([name, "a", "b", "c"])[t.values(4)]
    live = t.shift(1.5 * (email == name)).run(email=email)
    live.exclude(98 * HOUR, where={"email": name}, reason=f"{name} was testing")
    assert name in json.dumps([each.to_dict() for each in live.findings()])
    n_open = live.remembered
    live.erase({"email": name})
    with zipfile.ZipFile(io.BytesIO(saved(live))) as state:
        assert [each for each in state.namelist() if name.encode() in state.read(each)] == []
    first, second = (live.calibrate(0.1, context={"email": each}) for each in (name, "new"))
    assert (first, live.remembered) == (second, n_open)
    assert live.changes()[-1].details == {"columns": ["email"]}


@pytest.mark.parametrize(
    ("call", "arguments", "cause"),
    [
        ("exclude", {}, "every forecast"),
        ("exclude", {"since": 0}, "learned for good"),
        ("exclude", {"since": 90 * HOUR, "until": 80 * HOUR}, "since"),
        ("exclude", {"since": 90 * HOUR, "where": {"contry": 0}}, "contry"),
        ("exclude", {"since": 90 * HOUR, "reason": 3}, "reason"),
        ("withdraw", {"exclusion": 7}, "no exclusion 7"),
        ("configure", {"window": "soon"}, "soon"),
        ("configure", {"window": "2h", "unreported": "zero"}, "unreported"),
        ("configure", {"rename": {"country": "device"}}, "already a column"),
        ("configure", {"rename": {"contry": "geo"}}, "contry"),
        ("configure", {"drop": ["contry"]}, "contry"),
        ("configure", {"drop": ["device"], "watch": ["device"]}, "both"),
        ("configure", {"odds_within": (2, 1)}, "odds_within"),
        ("erase", {"values": {"country": 0, "email": "a"}}, "email"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(live, call, arguments, cause):
    def contents():
        with zipfile.ZipFile(io.BytesIO(saved(live))) as state:
            return {name: state.read(name) for name in state.namelist()}

    before = contents()
    with pytest.raises((TypeError, ValueError), match=cause):
        getattr(live, call)(**arguments)
    assert contents() == before
