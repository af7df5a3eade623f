"""The bookkeeping: ids, verdicts, windows and limits."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

from driftcal import AutoMulticlassCalibrator, LiveCalibrator, OnlinePlattScaling
from driftcal.live.siphash import digests
from tests.live.helpers import T0, saved_bytes, trained


@pytest.mark.parametrize("stride", [1, 16, 2**32 + 1, -(2**40)])
def test_every_id_is_found_as_the_ledger_grows_and_moves(stride):
    live = LiveCalibrator(30)
    for step in range(100):
        live.issue((step * 1000 + np.arange(1000)) * stride, np.full(1000, 0.5), time=step)
        if step >= 30:
            old = ((step - 30) * 1000 + np.arange(1000)) * stride
            assert live.resolve(old, np.arange(1000) % 2, time=step).accepted == 1000
    assert live.resolve(0, 0, time=99).unknown == 1


def test_ids_that_are_used_again_find_their_latest_forecast():
    rng, live, issued = np.random.default_rng(0), LiveCalibrator(5), {}
    for step in range(150):
        is_free = [issued.get(id, -9) < step - 5 for id in range(40_000)] if step % 3 == 0 else []
        ids = rng.permutation(np.flatnonzero(is_free))[:3000]
        live.issue(ids * 7919, np.full(ids.size, 0.5), time=step)
        issued |= dict.fromkeys(ids.tolist(), step)
        due = np.array([id for id, then in issued.items() if then == step - 4], int)
        assert live.resolve(due * 7919, due % 2, time=step).accepted == due.size
    assert live.status().issued == 150_000


def test_an_outcome_counts_up_to_the_very_end_of_its_window():
    live = LiveCalibrator("72h")
    live.issue(["a", "b"], [0.5, 0.5], time=T0 + 0.1)
    live.advance(T0 + 0.1 + 72 * 3600)
    assert live.resolve("a", 1, time=T0 + 0.1 + 72 * 3600).accepted == 1
    assert live.resolve("b", 1, time=T0 + 0.100001 + 72 * 3600).expired == 1


def test_a_wrapped_calibrator_is_the_first_stage():
    rng, live = np.random.default_rng(0), LiveCalibrator(10, calibrator=OnlinePlattScaling())
    for step in range(40):
        ids, p = step * 500 + np.arange(500), rng.uniform(0.02, 0.98, 500)
        live.issue(ids, p, time=step)
        live.resolve(ids, rng.random(500) < p**2 / (p**2 + (1 - p) ** 2), time=step)
    assert live.calibrate([0.25, 0.75]) == pytest.approx([0.1, 0.9], abs=0.02)


def test_as_of_is_what_the_calibrator_had_seen_at_issue():
    stamps = []

    class Spy(OnlinePlattScaling):
        def _learn(self, scores, outcomes, weights, as_of):
            stamps.extend(as_of.tolist())

    live = LiveCalibrator(10, calibrator=Spy(), unreported="negative")
    for time in (0, 6, 12, 18):
        live.advance(time)
        live.issue([time, time + 1], [0.5, 0.5], time=time)
        live.resolve(time, 1, time=time)
    stamps.clear()
    live.advance(19)
    assert stamps == [0, 0, 0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize(("wait", "is_sent_again"), [(1, False), (1, True), (3, True)])
def test_an_outcome_that_overtakes_its_forecast_counts_once(wait, is_sent_again):
    live = LiveCalibrator(10, unreported="negative")
    assert live.resolve("a", 1, time=0).unknown == 1
    live.issue("a", 0.5, time=wait)
    assert live.status().overtaken == (wait == 1)
    if is_sent_again:
        assert live.resolve("a", 1, time=0).accepted == 1
    live.advance(20)
    assert (live.status().resolved, live.status().scores["raw"]["observed"]) == (1, 1)


def test_a_held_outcome_whose_forecast_comes_already_closed_counts_once():
    live = LiveCalibrator(100)
    live.issue("first", 0.5, time=50)
    live.resolve("a", 1, time=50)
    live.issue("a", 0.5, time=40, window=5)
    status = live.status()
    assert status.overtaken + status.expired <= 1
    assert (status.resolved, status.unreported) == (0, 1)


def test_raw_means_the_same_in_the_status_and_the_history():
    live = LiveCalibrator(10, keep_rate=0.1)
    live.issue(range(110), np.full(110, 0.5), time=0)
    live.resolve(range(110), np.arange(110) < 10, time=1)
    live.advance(11)
    assert live.status().scores["raw"]["expected"] == pytest.approx(10)
    assert live.history()["raw"][0] == pytest.approx(1 / 11)


def test_digests_match_siphashs_published_vectors():
    assert [halves.tobytes().hex() for halves in digests([b"", b"\0"])] == [
        "a3817f04ba25a8e66df67214c7550293",
        "da87c1d86b99af44347659119b22fc45",
    ]


def test_every_byte_of_an_id_counts():
    ids = ["a" * before + "b" + "a" * after for before in range(20) for after in range(20)]
    assert len(np.unique(digests([one.encode() for one in ids]))) == 2 * len(ids)


def test_a_served_forecast_is_what_a_retry_gets():
    live = LiveCalibrator(10)
    assert (live.remembered, live.next_close) == (0, None)
    live.issue(["a", "b"], [0.1, 0.2], time=[3, 4], served=[0.7, 0.2])
    assert (live.remembered, live.next_close) == (2, 13)
    assert live.issue(["a", "b"], [0.5, 0.5], time=5).tolist() == [0.7, 0.2]


def test_ids_that_look_alike_are_distinct():
    ids = [1, "1", -1, 2**64 - 1, 2**64 + 1, hex(2**64 + 1), "", "a", "a\0", "\ud800", "é" * 1024]
    live = LiveCalibrator(10)
    live.issue(ids, np.full(len(ids), 0.5), time=0)
    assert live.status().issued == len(ids)
    assert live.resolve(np.array([2**64 - 1, 1], np.uint64), [1, 1], time=0).accepted == 2


@pytest.mark.parametrize("ids", [[7, 8], ["x", "y"]])
@pytest.mark.parametrize("container", [tuple, np.array, pd.Series, pl.Series, np.vstack])
def test_ids_are_the_same_in_any_container(ids, container):
    live = LiveCalibrator(10)
    live.issue(container(ids), [0.1, 0.2], time=0)
    assert [live.issue(one, 0.9, time=0) for one in (ids[0], np.array(ids)[1])] == [0.1, 0.2]


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("issue", {"ids": ["a", 1.5]}, r"ids\[1\] is 1.5"),
        ("issue", {"ids": [True, False]}, r"ids\[0\] is True"),
        ("issue", {"ids": ["a", "b" * 1025]}, r"ids\[1\] has 1,025 characters"),
        ("issue", {"p": [0.5, np.nan]}, r"p\[1\] is nan"),
        ("issue", {"p": [0.5]}, "1 rows of scores for 2 ids"),
        ("issue", {"time": [T0 + 99, T0 * 1000]}, r"time\[1\].*milliseconds"),
        ("issue", {"time": [T0 + 99, T0]}, r"time\[1\].*horizon"),
        ("issue", {"segment": ["new", 0.5]}, r"segment\[1\] is 0.5"),
        ("issue", {"segment": "s" * 257}, "segment has 257 characters"),
        ("issue", {"segment": ["a", "b", "c"]}, "segment has shape"),
        ("issue", {"model": ["new", {}]}, r"model\[1\] is {}"),
        ("issue", {"sampling_weight": [1, 0.5]}, r"sampling_weight\[1\] is 0.5"),
        ("issue", {"served": [0.5]}, "served has 1 rows for 2 ids"),
        ("resolve", {"y": [1, 2]}, r"y\[1\] is 2"),
        ("resolve", {"y": 1}, "1 values for 2 ids"),
        ("resolve", {"time": T0 * 1000}, "milliseconds"),
    ],
)
def test_a_refused_call_changes_nothing(method, change, message):
    live = LiveCalibrator(10)
    live.issue(["a", "z"], [0.5, 0.5], time=T0 + 20, segment="old")
    before = saved_bytes(live)
    good = {"p": [0.5, 0.5], "segment": "new"} if method == "issue" else {"y": [1, 1]}
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(live, method)(**{"ids": ["a", "b"], "time": T0 + 99, **good, **change})
    assert saved_bytes(live) == before


@pytest.mark.parametrize(
    "setting",
    [
        {"window": 0},
        {"window": "3 days"},
        {"unreported": "positive"},
        {"keep_rate": 0},
        {"keep_rate": 1.5},
        {"tolerance": -1},
        {"false_alarm_every": np.nan},
        {"max_pending": 0},
        {"calibrator": OnlinePlattScaling},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        LiveCalibrator(**{"window": 10, **setting})


def test_empty_calls_do_nothing():
    live = trained(steps=5)
    before = saved_bytes(live)
    assert live.issue([], [], segment=[]).shape == live.calibrate([]).shape == (0,)
    assert live.resolve(np.array([]), [], time=[]).accepted == 0
    assert saved_bytes(live) == before


def test_the_callers_arrays_are_neither_changed_nor_kept():
    live, p = LiveCalibrator(10), np.array([0.1, 0.2])
    live.issue([1, 1], p, time=0)[:] = 0
    assert p.tolist() == [0.1, 0.2]
    p[:] = 0.9
    assert live.issue(1, 0.5, time=0) == 0.1


def test_past_max_pending_forecasts_are_served_but_not_recorded():
    live = LiveCalibrator(10, max_pending=2)
    with pytest.warns(RuntimeWarning, match="max_pending"):
        assert live.issue([1, 2, 3, 1], [0.1, 0.2, 0.3, 0.4], time=0).tolist() == [
            0.1,
            0.2,
            0.3,
            0.1,
        ]
    assert live.resolve([2, 3], [1, 1], time=0).verdicts.tolist() == ["accepted", "unknown"]
    live.issue(4, 0.5, time=11)
    status = live.status()
    assert (status.issued, status.untracked, status.pending) == (3, 1, 1)


def test_unknown_ids_do_not_move_the_clock():
    live = LiveCalibrator(10)
    live.issue("a", 0.2, time=T0)
    live.resolve("stray", 1, time=T0 + 1e8)
    assert live.status().clock == T0
    live.resolve(["stray", "a"], [1, 1], time=[T0 + 1e8, T0 + 2])
    assert live.status().clock == T0 + 2


def test_a_clock_in_the_future_is_named_with_its_cure():
    live = LiveCalibrator(10)
    live.advance(1.8e9)
    with pytest.raises(ValueError, match=r"clock, 1800000000.*restart\(\)"):
        live.issue("a", 0.2, time=1.7e9)
    live.restart()
    assert live.issue("a", 0.2, time=1.7e9) == 0.2


@pytest.mark.parametrize("names", [["7", None], [7, None]])
def test_pandas_missing_value_is_no_name(names):
    live, names = LiveCalibrator(10), pd.Series(names).convert_dtypes()
    live.issue([1, 2], [0.5, 0.5], time=0, segment=names, model=names)
    live.issue(3, 0.5, time=0, segment=pd.NA, model=pd.NA)
    assert (list(live.segments()), set(live.status().models)) == (["7"], {"7", ""})


def test_windows_closed_in_an_outage_teach_nothing():
    live = LiveCalibrator(10, unreported="negative")
    live.issue(range(500), np.full(500, 0.5), time=0)
    live.issue("open", 0.5, time=8)
    live.advance(15, learn=False)
    assert live.calibrate(0.5) == 0.5
    assert (live.status().skipped, live.status().pending, live.status().scores) == (500, 1, {})


def test_restart_keeps_what_was_learned_and_nothing_else():
    live = trained()
    live.restart("1h", "negative")
    status = live.status()
    assert (status.issued, status.pending, status.clock, status.scores) == (0, 0, None, {})
    assert (live.window.total_seconds(), live.unreported) == (3600, "negative")
    assert live.issue("59-1", 0.3, time=5, model="v1") > 0.4


def test_status_reads_by_attribute_by_key_and_as_json():
    live = trained()
    status = live.status()
    assert status["issued"] == status.issued == json.loads(json.dumps(status.to_dict()))["issued"]
    assert status.scores["issued"]["log_loss"] < status.scores["raw"]["log_loss"]
    assert status.scores["raw"]["brier"] == live.summaries()["raw"].brier
    assert status.get("to_dict") is None


def test_threads_lose_nothing():
    live = LiveCalibrator(1)

    def work(_):
        accepted = 0
        for step in range(150):
            ids = step * 20 + np.arange(20)
            live.issue(ids, np.full(20, 0.3), time=0, segment=ids % 7)
            accepted += live.resolve(ids, ids % 2, time=0).accepted
        return accepted

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) == 3000
    live.advance(2)
    assert live.status().models == {"": 3000}


def test_an_outcome_is_held_from_its_own_time_after_a_quiet_spell():
    live = LiveCalibrator("1h")
    live.issue("first", 0.5, time=0)
    live.resolve(1, 1, time=2001)
    live.issue(1, 0.5, time=2000)
    assert live.resolve(1, 0, time=2002).contradicting == live.status().overtaken == 1


def test_an_outcome_may_overtake_a_multiclass_stream_s_first_forecast():
    live = LiveCalibrator(100, calibrator=AutoMulticlassCalibrator(inputs="probabilities"))
    assert live.resolve(["a", "b", "c"], [2, 7, 0], time=0).unknown == 3
    live = copy.deepcopy(live)
    live.issue(["a", "b"], [[0.2, 0.3, 0.5]] * 2, time=1)
    live.issue("c", [0.2, 0.3, 0.5], time=30)  # Too late for what was held.
    assert (live.status().overtaken, live.status().pending) == (1, 2)
