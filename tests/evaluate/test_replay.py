import copy
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss

import driftcal
from driftcal.evaluate.replaying import methods as replay_methods
from driftcal.evaluate.replaying.arrays import events_of
from driftcal.evaluate.replaying.engine import Replay
from driftcal.evaluate.replaying.plan import Plan


def stream(n, seed=0):
    """Scores that are too high, at about one a second, with outcomes up to 100 s late."""
    rng = np.random.default_rng(seed)
    p, time = rng.random(n), np.cumsum(rng.exponential(size=n))
    return p, (rng.random(n) < p**2).astype(float), time, time + rng.uniform(0, 100, n)


def by_hand(calibrator, p, y, w, batch, delay):
    forecasts, waiting = [], []
    for start in range(0, len(p), batch):
        while waiting and waiting[0][0] + batch + delay <= start:
            first, stamp = waiting.pop(0)
            rows = first + np.flatnonzero(~np.isnan(y[first : first + batch]))
            calibrator.learn(p[rows], y[rows], w[rows], as_of=stamp)
        waiting.append((start, calibrator.n_seen))
        forecasts.extend(calibrator.calibrate(p[start : start + batch]))
    return forecasts


def event_by_event(p, y, time, known, **settings):
    live, forecasts = driftcal.LiveCalibrator(**settings), []
    events = [(t, 0, row) for row, t in enumerate(time)] + [
        (t, 1, row) for row, t in enumerate(known)
    ]
    for t, is_outcome, row in sorted(events):
        if is_outcome:
            live.resolve(row, y[row], time=t)
        else:
            forecasts.append(live.issue(row, p[row], time=t))
    return np.array(forecasts)


@pytest.mark.parametrize("method", [driftcal.AutoCalibrator(), driftcal.MWUCalibrator(5)], ids=repr)
@pytest.mark.parametrize(("batch", "delay"), [(1, 0), (7, 1), (50, 100), (50, 101), (5000, 0)])
def test_it_agrees_with_a_plain_loop(method, batch, delay):
    p, y, w, _ = stream(1003)
    y[::5] = y[100:200] = np.nan
    result = driftcal.replay(p, y, {"it": method}, sample_weight=w, batch_size=batch, delay=delay)
    known = ~np.isnan(y)
    assert method.n_seen == 0
    assert result.forecasts["it"].tolist() == by_hand(copy.deepcopy(method), p, y, w, batch, delay)
    assert result.n_rows == result.calibrators["it"].n_seen == known.sum()
    loss = log_loss(y[known], result.forecasts["it"][known], sample_weight=w[known])
    assert result.scores["it"]["log_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("plan", [Plan(7, 20), Plan(7, window=100.0)], ids=["rows", "live"])
def test_chunking_changes_nothing(plan):
    p, y, time, known = stream(600)
    events, log = events_of(p, y, "binary", time=time, outcome_time=known if plan.window else None)

    def outcome(size):
        engine = Replay({"auto": driftcal.AutoCalibrator()}, plan, log)
        steps = engine.run(events[start : start + size] for start in range(0, 600, size))
        forecasts = np.concatenate([forecasts["auto"] for _, forecasts in steps])
        return (
            forecasts.tolist(),
            engine.record.summaries["auto"].log_loss,
            list(engine.record.maps),
        )

    assert outcome(1) == outcome(13) == outcome(600)


@pytest.mark.parametrize(
    "as_times",
    [
        lambda seconds: seconds * 1e12,
        lambda seconds: seconds.astype("M8[s]"),
        lambda seconds: pd.Series(pd.to_datetime(seconds, unit="s", utc=True)),
        lambda seconds: pl.from_epoch(pl.Series(seconds)),
    ],
)
def test_rows_are_played_in_time_order_and_returned_in_their_own(as_times):
    p, y, *_ = stream(300)
    seconds = np.random.default_rng(0).integers(1, 30, 300)
    order = np.argsort(seconds, kind="stable")
    shuffled = driftcal.replay(p, y, time=as_times(seconds), batch_size=10).forecasts["auto"]
    ordered = driftcal.replay(p[order], y[order], batch_size=10).forecasts["auto"]
    assert shuffled[order].tolist() == ordered.tolist()


@pytest.mark.parametrize(
    "y",
    [
        [1, 0, None],
        [True, False, np.nan],
        pd.Series([True, False, None], dtype="boolean"),
        pl.Series([1, 0, None]),
        np.ma.array([1, 0, 0], mask=[0, 0, 1]),
    ],
)
def test_a_missing_outcome_is_pending(y):
    result = driftcal.replay([0.2] * 3, y)
    assert (result.n_rows, result.scores["raw"]["brier"]) == (2, pytest.approx(0.34))


def test_refits_are_spaced_out_but_the_last_has_every_row(monkeypatch):
    monkeypatch.setattr(replay_methods, "MAX_REFITS", 3)
    p, y, *_ = stream(1000)
    result, whole = driftcal.replay(p, y, "platt"), driftcal.PlattScaling()
    whole.learn(p, y)
    assert result.record.settings["refits"] == "every 4 batches"
    assert result.calibrators["platt"].calibrate(p) == pytest.approx(whole.calibrate(p))


def test_multiclass_methods_fix_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (3000, 4))
    y = (logits / 3 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    for settings in ({}, {"segment": y * 0}):
        result = driftcal.replay(logits, y, "all", inputs="logits", **settings)
        assert list(result.differences) == ["auto", "online-temperature", "temperature"]
        assert all(difference.log_loss.high < 0 for difference in result.differences.values())


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("unreported", ["ignore", "negative"])
def test_no_outcome_is_known_before_its_time(batch, unreported):
    p, y, time, known = stream(600)
    settings = {"window": 100, "unreported": unreported, "batch_size": batch, "segment": p > 0.5}

    def forecasts(y):
        return driftcal.replay(p, y, time=time, outcome_time=known, **settings).forecasts["auto"]

    honest = forecasts(y)
    for now in time[[250, 333, 402]]:
        changed = forecasts(np.where(known >= now, 1 - y, y)) != honest
        assert not changed[time <= now].any()
        assert changed.any()


def test_batches_stay_close_to_event_by_event():
    p, y, time, known = stream(3000)
    result = driftcal.replay(p, y, time=time, outcome_time=known, window=timedelta(seconds=100))
    exact = log_loss(y, event_by_event(p, y, time, known, window=100))
    assert result.scores["auto"]["log_loss"] == pytest.approx(exact, rel=0.005)
    assert exact < 0.95 * result.scores["raw"]["log_loss"]


@pytest.mark.parametrize("has_outcome_times", [True, False])
def test_an_outcome_at_the_very_end_of_its_window_counts(has_outcome_times):
    p, y, time, _ = stream(1000)
    time = np.round(time) + 1.7e9
    known = time + 100 if has_outcome_times else None
    result = driftcal.replay(p, y, time=time, outcome_time=known, window=100)
    assert result.calibrators["auto"].status().resolved == 1000


def test_silence_is_a_negative_only_once_its_window_has_closed():
    time, y, known = [0, 10, 20, 95, 100], [1, None, 0, None, None], [5, None, None, None, None]
    result = driftcal.replay(
        [0.2] * 5, y, time=time, outcome_time=known, window=30, unreported="negative"
    )
    assert (result.n_rows, result.live.status().pending) == (3, 2)
    assert result.scores["raw"]["brier"] == pytest.approx((0.64 + 0.04 + 0.04) / 3)


def test_segments_alone_keep_the_delay_in_rows():
    p, y, *_ = stream(1000)
    result = driftcal.replay(p, y, segment=["a", "b"] * 500, batch_size=50, delay=100)
    assert np.flatnonzero(~np.isclose(result.forecasts["auto"], p, atol=1e-6))[0] // 50 == 3
    assert result.calibrators["auto"].status().models == {"": 1000}


def test_keep_rate_corrects_the_first_forecast():
    forecasts = driftcal.replay([0.5, 0.2], [0, 0], keep_rate=0.1).forecasts["auto"]
    assert forecasts == pytest.approx([0.090909, 0.024390], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "caveat"),
    [
        ({"outcome_time": [-1, 90]}, "before their own forecasts"),
        ({"outcome_time": [1, None]}, "never learned"),
        (
            {"outcome_time": [None, 51], "unreported": "negative"},
            "positives with no outcome time: 1",
        ),
        ({"window": "1h"}, "no window closes"),
    ],
)
def test_misleading_settings_warn(settings, caveat):
    with pytest.warns(UserWarning, match=caveat):
        driftcal.replay([0.2, 0.4], [1, 0], time=[0, 50], **settings)


@pytest.mark.filterwarnings("error")
def test_a_window_that_holds_back_most_outcomes_warns():
    times = np.arange(1000).astype("M8[h]")
    log = {"p_raw": [0.2] * 1000, "y": [None, 1, 0, 0] * 250, "time": times}
    driftcal.replay(**log, outcome_time=times + 1, window="2d")
    with pytest.warns(UserWarning, match="only 0 of 750 outcomes"):
        driftcal.replay(**log, outcome_time=times + 1, window="100d")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"p_raw": [0.2, 1.5]}, r"p_raw\[1\] is 1.5"),
        ({"p_raw": [[0.2, 0.8]] * 2}, "column 1"),
        ({"p_raw": [], "y": []}, "empty"),
        ({"y": [1, -1]}, r"y\[1\]"),
        ({"y": ["yes", None]}, "positive"),
        ({"y": [1]}, "1 values for 2 rows"),
        ({"time": [1, None]}, r"time\[1\]"),
        ({"time": [1.7e9, 1.7e12]}, "milliseconds"),
        ({"time": [1.7e12, 1.7e12], "window": 5}, "milliseconds"),
        ({"time": [1, 2], "outcome_time": ["a", "b"]}, r"outcome_time\[0\]"),
        ({"window": "1h"}, "time of each forecast"),
        ({"batch_size": 0}, "batch size"),
        ({"methods": []}, "empty"),
        ({"methods": driftcal.MWUCalibrator}, "not a calibrator"),
        ({"methods": [driftcal.MWUCalibrator()] * 2}, "pass a dict"),
        (
            {"methods": [driftcal.MWUCalibrator(), driftcal.OnlineTemperatureScaling()]},
            "same inputs",
        ),
    ],
)
def test_bad_input_is_named(settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        driftcal.replay(**{"p_raw": [0.2, 0.4], "y": [1, 0]} | settings)
