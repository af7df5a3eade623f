"""Repeated misses of a goal make one finding, where they overlap."""

import numpy as np
import pytest

from driftcal import LiveCalibrator
from driftcal.live.monitor.constraints import Constraints, goal_missed
from driftcal.live.times import SECOND
from driftcal.metrics import Estimate
from driftcal.metrics.thresholds import Goal


def miss(name, since):
    goal, reached = Goal("precision", 0.9, 0.95), Estimate(0.5, 0.4, 0.6)
    return {name: goal_missed(name, goal, reached, since * SECOND, 0.1)}


def missed_from_0_to_20():
    constraints = Constraints()
    constraints.update(10 * SECOND, miss("a", 0))
    constraints.update(20 * SECOND, {"a": None})
    return constraints


def spans(findings):
    return [(each.since, each.until) for each in findings]


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize(
    ("name", "since", "expected"),
    [("a", 15, [(0, None)]), ("a", 25, [(0, 20), (25, None)]), ("b", 15, [(0, 20), (15, None)])],
)
def test_a_miss_joins_only_an_overlapping_one_of_the_same_goal(name, since, expected, is_reloaded):
    constraints = missed_from_0_to_20()
    if is_reloaded:
        state, constraints = constraints.to_state(), Constraints()
        constraints.restore(state)
    constraints.update(30 * SECOND, miss(name, since))
    assert spans(constraints.findings) == expected


def test_an_ended_finding_that_was_saved_without_its_name_is_kept():
    state, constraints = missed_from_0_to_20().to_state(), Constraints()
    state.settings["findings"][0][0] = None
    constraints.restore(state)
    assert (spans(constraints.findings), constraints.current) == ([(0, 20)], {})


@pytest.mark.parametrize(("target", "n_findings"), [(0.8, 1), (0.7, 2)])
def test_a_miss_outlasts_a_reconfiguration_unless_the_goal_changes(target, n_findings):
    rng, live = np.random.default_rng(0), LiveCalibrator(16, goals={"a": {"precision": 0.8}})
    for now in range(40):
        p, ids = rng.random(300), 300 * now + np.arange(300)
        live.issue(ids, p, time=now, served=1 - p)
        live.resolve(ids, rng.random(300) < p, time=now)
        if now == 29:
            live.configure(goals={"a": {"precision": target}}, expect_late=True)
    missed = [each for each in live.findings(ended=True) if each.kind == "goal missed"]
    assert [each.until for each in missed] == [None, 29][:n_findings]
