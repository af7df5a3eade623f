"""A replay gets its findings from the live calibrator's engine, with a window or without."""

import numpy as np
import pytest
from scipy.special import expit

import driftcal
from driftcal.live.monitor.cusum import RUN
from driftcal.report.next_steps import next_steps
from driftcal.report.verdict import verdict
from tests.report.logs import result_of

N = 6000
RNG = np.random.default_rng(0)
P, LUCK = RNG.uniform(0.1, 0.4, N), RNG.random(N)
MINUTES = np.datetime64("2024-01-01T00:00") + np.arange(N)


def of_scores(result):
    return [each for each in result.findings if each.about == "scores"]


def classes_from(truth):
    truth = truth / truth.sum(axis=1, keepdims=True)
    return (LUCK[:, None] > truth.cumsum(axis=1)[:, :-1]).sum(axis=1)


@pytest.mark.parametrize(
    "options", [{}, {"time": MINUTES}, {"time": MINUTES, "window": "2h"}], ids=len
)
def test_a_change_is_timed_as_the_log_is(options):
    result = driftcal.replay(P, P * np.where(np.arange(N) < 4000, 1, 2) > LUCK, **options)
    first = of_scores(result)[0]
    start = MINUTES[0].astype("M8[s]").astype(int)
    row = (first.since - start) / 60 if options else first.since
    assert (first.where, first.until, row) == ({}, None, pytest.approx(4000, abs=200))
    assert first.ratio.low < 2 < first.ratio.high
    when = "since 2024-01-03" if options else "since row"
    assert when in verdict(result.record).answers["When and where?"]


def test_an_ended_finding_does_not_depend_on_what_fresh_memory_holds(monkeypatch):
    def dirty(*arguments, empty=np.empty, **options):
        array = empty(*arguments, **options)
        if array.dtype == RUN:
            array["sums"] = np.nan
        return array

    monkeypatch.setattr(np, "empty", dirty)
    result = driftcal.replay(P, P * np.where(np.arange(N) < 2000, 2, 1) > LUCK)
    (found,) = of_scores(result)
    assert found.until == pytest.approx(2000, abs=200)
    assert found.ratio.low < 2 < found.ratio.high


@pytest.mark.parametrize(
    "options", [{}, {"segment": np.arange(N) % 7}, {"time": MINUTES, "window": "2h"}], ids=len
)
def test_a_calibrated_log_has_none(options):
    result = driftcal.replay(P, LUCK < P, **options)
    assert result.findings == []
    assert next_steps(result.record, verdict(result.record))[0].text.startswith("Keep")


def test_segments_whose_errors_cancel_are_named():
    segment = np.where(np.arange(N) % 2, "a", "b")
    result = driftcal.replay(P, P * np.where(segment == "a", 0.49, 1.51) > LUCK, segment=segment)
    assert [each.where for each in of_scores(result)] == [{"segment": "a"}, {"segment": "b"}]
    headline = verdict(result.record).headline
    assert "too high where segment is a, and" in headline
    assert "too low where segment is b." in headline


def test_a_small_and_badly_wrong_value_of_context_comes_first():
    shop = np.where(np.arange(N) % 50 == 0, "kiosk", (np.arange(N) % 23).astype(str))
    y = np.where(shop == "kiosk", 0.85, P) > LUCK
    result = driftcal.replay(P, y, context={"shop": shop})
    assert result.findings[0].where == {"shop": "kiosk"}


@pytest.mark.parametrize("n_classes", [3, 80])
def test_a_class_is_named_by_its_label(n_classes):
    p = np.random.default_rng(1).dirichlet([3] * (n_classes - 1) + [n_classes - 1], N)
    y, labels = classes_from(p * np.append(np.ones(n_classes - 1), 0.5)), range(n_classes - 1)
    record = result_of(y, p, p, classes=[*(f"c{k}" for k in labels), "cat"]).record
    first = record.findings[0]
    assert first.where == {"class": "cat"}
    assert "for class cat" in first.text
    assert first.ratio.value == pytest.approx((y == n_classes - 1).mean() / p[:, -1].mean(), 0.1)
    assert "too high for class cat" in verdict(record).headline


def test_a_log_of_positives_alone_is_told_to_set_unreported():
    y = np.where(LUCK < P, 1, np.nan)
    with pytest.warns(UserWarning, match="negative"):
        result = driftcal.replay(P, y, time=MINUTES, outcome_time=MINUTES + 5, window="12h")
    assert [each.kind for each in result.findings] == ["positives only"]
    assert "unreported" in next_steps(result.record, verdict(result.record))[0].text


def test_each_map_is_labelled_with_its_version():
    result = driftcal.replay(P, LUCK < P, model=np.where(np.arange(N) < 3000, "v1", "v2"))
    labels = result.record.map_models
    assert labels == {row: "v1" if row <= 3000 else "v2" for row in result.record.maps}


def late_positives(rows=30_000):
    """A true model's log of one row a minute, whose positives are reported in about two hours."""
    rng = np.random.default_rng(1)
    p, time = rng.uniform(0.1, 0.4, rows), 60.0 * np.arange(rows)
    y = np.where(rng.random(rows) < p, 1, np.nan)
    return p, y, time, time + y * 7200 * rng.lognormal(0, 0.5, rows)


@pytest.mark.parametrize("lost", [(20_000, 40_000), (15_000, 18_000)])
def test_rows_whose_reports_the_feed_lost_are_not_scored(lost):
    p, y, time, heard = late_positives()
    is_lost = (heard > 60 * lost[0]) & (heard < 60 * lost[1])
    y[is_lost] = heard[is_lost] = np.nan
    result = driftcal.replay(
        p, y, time=time, outcome_time=heard, window="24h", unreported="negative"
    )
    raw = result.record.summaries["raw"]
    assert raw.observed / raw.expected == pytest.approx(1, abs=0.04)
    assert {each.about for each in result.findings} == {"feed"}


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
@pytest.mark.parametrize("expect_late", [False, True])
def test_the_verdict_and_the_rates_agree_when_the_window_is_short(expect_late):
    p, y, time, heard = late_positives(10_000)
    settings = {"window": "2h", "unreported": "negative", "expect_late": expect_late}
    result = driftcal.replay(p, y, time=time, outcome_time=heard, **settings)
    raw = result.record.summaries["raw"]
    assert raw.observed / raw.expected == pytest.approx(0.5 if expect_late else 1, abs=0.06)
    assert [f.kind for f in result.findings] == ["too high" if expect_late else "too late"]
    assert verdict(result.record).is_calibrated != expect_late


def test_a_calibrator_that_nothing_can_update_holds_no_passing_effect():
    rng = np.random.default_rng(0)
    hour = np.arange(60_000) // 100
    bursts = rng.normal(0, 0.7, 100).repeat(6)
    bursts[-6:] = 2.0
    p = np.full(hour.size, 0.2)
    y, time = rng.random(hour.size) < expit(-1.5 + bursts[hour]), hour * 3600.0
    result = driftcal.replay(p, y, time=time, outcome_time=time + 60, window="2h")
    assert result.live.calibrate(0.2) > 0.4
    assert result.calibrators["auto"].calibrate(0.2) == pytest.approx(y.mean(), abs=0.03)
