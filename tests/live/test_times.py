import time
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest

from driftcal import LiveCalibrator
from driftcal.live.times import as_duration, as_instants
from tests.live.helpers import T0

MIDNIGHT = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    "one",
    [
        T0,
        int(T0),
        np.int64(T0),
        MIDNIGHT,
        MIDNIGHT.replace(tzinfo=None),
        MIDNIGHT.astimezone(timezone(timedelta(hours=-5))),
        date(2026, 1, 1),
        np.datetime64("2026-01-01"),
        np.datetime64("2026-01-01", "ns"),
        pd.Timestamp("2026-01-01 01:00", tz="Europe/Paris"),
    ],
)
def test_every_spelling_of_a_time_is_the_same_instant(one):
    for given in (one, np.array(one), [one, one], pd.Series([one, one])):
        assert as_instants(given, 2)[0].tolist() == [T0 * 10**6] * 2


def test_polars_times_keep_their_zone():
    times = pl.Series([MIDNIGHT]).dt.convert_time_zone("Asia/Tokyo")
    assert as_instants(times, 1)[0].tolist() == [T0 * 10**6]


@pytest.mark.parametrize(
    "bad", [T0 * 1000, 10**400, np.nan, -np.inf, pd.NaT, np.datetime64("NaT", "s"), "noon", True]
)
def test_what_is_not_a_time_is_refused(bad):
    for given in (bad, [bad]):
        with pytest.raises((ValueError, TypeError), match="seconds since 1970"):
            as_instants(given, 1)


@pytest.mark.parametrize(
    "window", ["90m", "1.5h", 5400, pd.Timedelta("90min"), np.timedelta64(90, "m")]
)
def test_every_spelling_of_a_window(window):
    assert as_duration(window) == timedelta(minutes=90)


def test_the_clock_is_now_by_default_and_never_goes_back():
    live, before = LiveCalibrator(60), time.time()
    live.issue(1, 0.5)
    clock = live.status().clock
    assert before - 1e-6 <= clock <= time.time() + 1e-6
    live.issue(2, 0.5, time=clock - 0.001)
    live.advance(0)
    assert (live.status().clock, live.status().pending) == (clock, 2)


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
def test_windows_that_close_during_a_call_do_not_reach_its_earlier_rows():
    live = LiveCalibrator(10)
    live.issue(range(201), np.full(201, 0.2), time=0)
    live.resolve(range(200), np.arange(200) % 2, time=1)
    live.advance(2)
    known = live.calibrate([0.3, 0.1])
    assert live.issue(["late", "early"], [0.3, 0.1], time=[14, 2]).tolist() == known.tolist()
    assert live.status().models == {"": 200}
    assert live.resolve(["late", "early"], [1, 1], time=14).verdicts.tolist() == [
        "accepted",
        "expired",
    ]


def test_each_outcome_is_judged_by_its_own_time():
    live = LiveCalibrator(10)
    live.issue([1, 2], [0.5, 0.5], time=0)
    assert live.resolve([1, 2], [1, 1], time=[50, 9]).verdicts.tolist() == ["expired", "accepted"]
