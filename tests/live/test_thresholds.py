"""A stream's cut-offs, estimates, audits and goals, against known truths."""

import math

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom

import driftcal
from driftcal import LiveCalibrator
from driftcal.integrations.sql import to_sql
from tests.live.helpers import saved_bytes
from tests.live.world import World

GOALS = {"precision": 0.4, "recall": 0.7, "false_positive_rate": 0.1, "alert_rate": 0.1}


def measures(y, acted):
    hits, alarms = y[acted].sum(), (1 - y)[acted].sum()
    values = hits / acted.sum(), hits / y.sum(), alarms / (1 - y).sum(), acted.mean()
    return dict(zip(GOALS, values, strict=True))


def assert_covers(found, y, acted, widest):
    for name, final in measures(1.0 * y, acted).items():
        estimate = getattr(found, name)
        assert estimate.low - 1e-9 <= final <= estimate.high + 1e-9, name
        assert estimate.high - estimate.low < widest, name


def labelled(n=4000, is_seen=lambda p: p >= 0, **settings):
    """Uniform, calibrated scores, some of which get their outcomes at once."""
    rng, live = np.random.default_rng(0), LiveCalibrator(10, **settings)
    p = rng.random(n)
    y, q = rng.random(n) < p, live.issue(np.arange(n), p, time=0)
    live.resolve(np.flatnonzero(is_seen(p)), y[is_seen(p)], time=1)
    return live, y, q


@pytest.fixture(scope="module")
def world():
    """Only positives are reported, and the odds are 1.6 times what the scores say."""
    world = World(steps=70, each=500).shift(0.5)
    world.shop = world.rng.choice(["a", "b"], world.p.size)
    world.served = world.play(context={"shop": world.shop})
    return world


@pytest.mark.parametrize(("measure", "target"), GOALS.items())
def test_a_cut_off_keeps_its_goal_and_the_best_guess_is_close(world, measure, target):
    q = world.live.calibrate(world.p, context={"shop": world.shop})
    safe, guess = (world.live.threshold(**{measure: target}, confidence=c) for c in (0.99, 0.5))
    reached, guessed = (measures(world.truth, q >= each.value)[measure] for each in (safe, guess))
    assert 1 < (reached / target if measure in ("precision", "recall") else target / reached) < 1.5
    assert guessed == pytest.approx(target, rel=0.1)
    assert_covers(safe, world.truth, q >= safe.value, 0.25)


def test_a_cut_off_follows_the_version_in_use():
    live, rng = labelled(20_000)[0], np.random.default_rng(1)
    p = expit(rng.normal(0, 0.3, 4000))  # Far less sharp.
    live.issue(-1 - np.arange(p.size), p, time=2, model="new")
    cut = live.threshold(alert_rate=0.2, confidence=0.5).value
    assert (live.calibrate(p, model="new") >= cut).mean() == pytest.approx(0.2, abs=0.02)


def test_few_labels_give_no_cut_off_and_say_how_many_more():
    found = labelled(is_seen=lambda p: np.arange(p.size) < 20)[0].threshold(precision=0.9)
    assert found.value == math.inf
    assert 20 <= found.labels_needed <= 4000
    assert labelled()[0].threshold(precision=0.9).value < 1


def test_an_empty_stream_promises_nothing():
    live = LiveCalibrator(10)
    assert (live.threshold(precision=0.5).value, live.threshold(recall=0.5).value) == (math.inf, 0)
    assert all(math.isnan(each.value) for each in live.performance(0.5))


def test_a_goal_out_of_reach_asks_for_no_labels(world):
    found = world.live.threshold(precision=0.99)
    assert (found.value, found.labels_needed) == (math.inf, None)


def test_tied_forecasts_are_never_split():
    live = LiveCalibrator(10)
    q = live.issue(np.arange(2000), np.repeat([0.9, 0.5], [400, 1600]), time=0)
    assert (q >= live.threshold(alert_rate=0.5).value).mean() == 0.2
    assert live.threshold(alert_rate=0.1).value == math.inf


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_told", [True, False])
def test_scores_that_are_never_observed_get_no_confident_answer(is_told):
    live, y, q = labelled(is_seen=lambda p: p < 0.7)
    if is_told:
        live.decide(np.arange(q.size), observed=q < 0.7)
    live.advance(11)
    found, estimate = live.threshold(precision=0.7), live.performance(0.6).precision
    assert found.value == math.inf
    assert "30% of recent forecasts have scores at which no outcome was observed" in found.note
    assert estimate.low < y[q >= 0.6].mean() - 0.2
    assert live.threshold(alert_rate=0.1).value < 1


def test_recall_is_not_promised_from_the_top_scores_alone():
    found = labelled(is_seen=lambda p: p > 0.5)[0].threshold(recall=0.9)
    assert found.value < 0.15  # It would be 0.32 if the low scores were known to be right.


@pytest.mark.parametrize("shop", [None, "a"])
def test_performance_allows_for_positives_still_to_come(world, shop):
    rows = (world.at >= 65) & ((world.shop == shop) | (shop is None))
    found, acted = (
        world.live.performance(0.3, 65, where=shop and {"shop": shop}),
        world.served >= 0.3,
    )
    assert_covers(found, world.y[rows], acted[rows], 0.25)
    so_far = world.y & (world.known <= 69)
    assert so_far[rows & acted].mean() < found.precision.low


def test_performance_is_exact_once_every_outcome_is_in():
    live, y, q = labelled()
    assert_covers(live.performance(0.5), y, q >= 0.5, 1e-6)
    assert live.performance(math.inf).recall.value == 0


def test_performance_keeps_to_its_times(world):
    rows = (world.at >= 30) & (world.at < 40)
    assert_covers(
        world.live.performance(0.3, 30, 40), world.y[rows], world.served[rows] >= 0.3, 0.1
    )


def test_excluded_outcomes_are_not_believed():
    live, y, q = labelled()
    live.issue(-1 - np.arange(4000), q, time=2, served=q)
    live.resolve(-1 - np.arange(4000), np.zeros(4000), time=2)
    assert live.performance(0.5).precision.high < 0.4
    live.exclude(since=2, until=3)
    assert live.performance(0.5).precision.value == pytest.approx(y[q >= 0.5].mean())


def test_many_classes_accept_the_top_label():
    rng = np.random.default_rng(0)
    p = rng.dirichlet([0.3] * 3, 4000)
    y = (rng.random((4000, 1)) > p.cumsum(axis=1)).sum(axis=1)
    live = LiveCalibrator(10, calibrator=driftcal.AutoMulticlassCalibrator(inputs="probabilities"))
    q = live.issue(np.arange(4000), p, time=0)
    live.resolve(np.arange(3000), y[:3000], time=1)
    assert_covers(live.performance(0.8), y == q.argmax(axis=1), q.max(axis=1) >= 0.8, 0.5)
    q = live.calibrate(p)
    accepted = q.max(axis=1) >= live.threshold(precision=0.85).value
    assert 0.85 < p[np.arange(4000), q.argmax(axis=1)][accepted].mean() < 0.95
    with pytest.raises(ValueError, match="top label"):
        live.performance(0.8, where={"class": 0})


def test_an_audit_favours_doubt_and_leaves_the_rate_unbiased():
    p = np.repeat([0.6, 0.99], [400, 1600])
    y, estimates, plain = np.arange(2000) % 100 < np.where(p > 0.9, 96, 40), [], []
    for run in range(40):
        live, first = LiveCalibrator(10), 2000 * run
        live.issue(first + np.arange(2000), p, time=0)
        chosen = live.select(first + np.arange(2000), 200)
        assert np.unique(chosen).size == 200
        live.resolve(chosen, y[chosen - first], time=1)
        estimates.append(live.performance(0).precision)
        plain.append(y[chosen - first].mean())
    values, low, high = np.array(estimates).T
    assert abs(values.mean() - y.mean()) < 3 * values.std() / math.sqrt(40)
    assert ((low <= y.mean()) & (y.mean() <= high)).sum() >= binom.ppf(0.01, 40, 0.95)
    assert np.mean(plain) < y.mean() - 0.1


def test_an_audit_skips_what_is_known_or_hidden_and_can_be_repeated():
    live, ids = LiveCalibrator(10), list("abcdef")
    live.issue(ids, [0.5] * 6, time=0)
    live.resolve("a", 1, time=0)
    live.decide(["b"], observed=[False])
    chosen = live.select(ids + ids, 2).tolist()
    assert len(set(chosen) - {"a", "b"}) == 2
    assert live.select(ids, 2).tolist() == chosen


def test_goals_travel_with_the_map_through_json_and_sql():
    goals = {"accept": {"precision": 0.8}, "never": {"precision": 0.9999}}
    live, _, p = labelled(goals=goals)
    frozen = driftcal.FrozenMap.from_json(live.freeze(context=True).to_json())
    assert frozen.thresholds == {"accept": live.threshold(precision=0.8).value, "never": math.inf}
    for goal, cut in frozen.thresholds.items():
        rows = duckdb.from_df(pd.DataFrame({"p": p})).select(to_sql(frozen, "p", goal=goal))
        assert [row[0] for row in rows.fetchall()] == (live.calibrate(p) >= cut).tolist()
    with pytest.raises(ValueError, match="it has accept, never"):
        to_sql(frozen, "p", goal="other")


@pytest.mark.parametrize("is_broken", [True, False])
def test_a_goal_is_a_finding_only_while_it_is_missed(is_broken, tmp_path):
    rng, live = np.random.default_rng(0), LiveCalibrator(16, goals={"accept": {"precision": 0.8}})

    def missed(stream, **options):
        return [each for each in stream.findings(**options) if each.kind == "goal missed"]

    for now in range(70):
        p, ids = rng.random(300), 300 * now + np.arange(300)
        served = 1 - p if is_broken and now < 30 else None  # As a faulty client might.
        live.issue(ids, p, time=now, served=served)
        live.resolve(ids, rng.random(300) < p, time=now)
        if now == 29:
            assert ["accept (precision" in f.text for f in missed(live)] == [True] * is_broken
            driftcal.save(live, tmp_path / "live")
            assert repr(missed(driftcal.load(tmp_path / "live"))) == repr(missed(live))
    assert not missed(live)
    assert len(missed(live, ended=True)) == is_broken


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live: live.threshold(), "a goal has one of"),
        (lambda live: live.threshold(recall=0.9, confidence=1), "confidence"),
        (lambda live: live.performance(30), "threshold"),
        (lambda live: live.performance(math.nan), "threshold"),
        (lambda live: live.select([0, -1], 1), r"ids\[1\] has no open forecast"),
        (lambda live: live.select([0], 0), "budget"),
        (lambda live: live.configure(goals={"a": {"accuracy": 0.9}}), "a goal has one of"),
        (lambda live: live.configure(goals={"a b": {"recall": 0.9}}), "cannot name a goal"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(call, message):
    live = labelled(50)[0]
    before = saved_bytes(live)
    with pytest.raises(ValueError, match=message):
        call(live)
    assert saved_bytes(live) == before


def test_outcomes_that_will_never_come_add_no_noise():
    rng, live = np.random.default_rng(0), LiveCalibrator(8)
    p, served = rng.random((30, 1000)), []
    y = rng.random(p.shape) < p
    for now, ids in enumerate(np.arange(p.size).reshape(p.shape)):
        served.append(live.issue(ids, p[now], time=now))
        live.resolve(ids[::10], y[now, ::10], time=now)
    found, acted = live.performance(0.5, since=24).precision, np.array(served[24:]) >= 0.5
    rate = y[24:][acted].mean()
    assert found.low < rate < found.high
    assert found.high - found.low < 2 * 3.92 * math.sqrt(rate * (1 - rate) / (acted.sum() / 10))
