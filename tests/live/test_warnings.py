"""Warnings that the outcomes do not suit the settings."""

import warnings

import numpy as np
import pytest

from driftcal import LateOutcomesWarning, LiveCalibrator


@pytest.mark.parametrize(("positive_delay", "warnings_due"), [(10, 0), (11, 1)])
def test_it_warns_once_when_a_rare_class_comes_too_late(positive_delay, warnings_due):
    live = LiveCalibrator(10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(50):
            ids = step * 100 + np.arange(100)
            live.issue(ids, np.full(100, 0.01), time=step)
            live.resolve(ids[1:], np.zeros(99), time=step)
            if step >= positive_delay:
                live.resolve((step - positive_delay) * 100, 1, time=step)
    assert [warning.category for warning in caught] == [LateOutcomesWarning] * warnings_due
    assert live.status().too_late == bool(warnings_due)


@pytest.mark.parametrize(
    ("unreported", "reported", "warnings_due"),
    [("ignore", 5, 1), ("negative", 5, 0), ("ignore", 10, 0)],
)
def test_it_warns_once_when_only_positives_are_reported(unreported, reported, warnings_due):
    live = LiveCalibrator(10, unreported=unreported)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(50):
            ids = step * 100 + np.arange(100)
            live.issue(ids, np.full(100, 0.05), time=step)
            live.resolve(ids[:reported], np.arange(reported) < 5, time=step)
    assert len(caught) == warnings_due
    assert all('unreported="negative"' in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error")
def test_it_warns_when_one_call_outlasts_the_window():
    LiveCalibrator(10).issue([1, 2], [0.5, 0.5], time=[0, 10])
    with pytest.warns(LateOutcomesWarning, match=r"driftcal\.replay"):
        LiveCalibrator(10).issue([1, 2], [0.5, 0.5], time=[0, 11])


@pytest.mark.parametrize("late_first", [True, False])
def test_late_outcomes_are_noticed_wherever_they_stand_in_a_call(late_first):
    live = LiveCalibrator("1h")
    for start, time in ((0, 0), (5000, 7200)):
        live.issue(start + np.arange(5000), np.full(5000, 0.5), time=time)
    ids = np.concatenate([np.arange(2000), 5000 + np.arange(2000)])
    with pytest.warns(LateOutcomesWarning, match="too late"):
        live.resolve(ids if late_first else ids[::-1], np.ones(4000), time=7300)


def test_the_outcomes_of_forecasts_that_a_restart_dropped_are_not_too_late():
    live = LiveCalibrator("1h")
    live.issue(range(100), np.full(100, 0.5), time=0)
    live.restart()
    with warnings.catch_warnings(action="error"):
        live.resolve(range(100), np.ones(100), time=10)
    assert not live.status().too_late
