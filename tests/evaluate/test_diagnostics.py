"""A true model is not blamed for what is wrong with its log, and a sound log raises no caveat."""

import warnings

import numpy as np
import pytest
from scipy.special import expit, logit

import driftcal
from driftcal import tables
from driftcal.evaluate.replaying import log

RNG, N = np.random.default_rng(0), 6000
P = RNG.beta(2, 4, N)
Y = (RNG.random(N) < P) * 1.0
TIME, LUCK = np.arange(N) * 2.0, RNG.random(N)
TABLE = RNG.dirichlet([1, 1, 1], N)
CLASSES = (TABLE.cumsum(axis=1) < LUCK[:, None]).sum(axis=1)


def caveats(*arguments, replay=driftcal.replay, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = replay(*arguments, **options).record.caveats
    assert set(found) <= {str(each.message) for each in caught}
    return " ".join(found)


@pytest.mark.parametrize(
    ("scores", "cure"),
    [
        (np.maximum(P, 1 - P), "--predicted"),
        (1 - P, "--positive"),
        (RNG.permutation(P), "do not rank"),
        (P.round(), "predicted label"),
        (expit(P), "second sigmoid"),
        (expit(2 * P - 1), "second sigmoid"),
        (P / 100, "leave out --percent"),
    ],
)
def test_scores_that_mean_something_else(scores, cure):
    assert cure in caveats(scores, Y)
    assert cure in caveats({"p": scores, "y": Y}, replay=tables.replay, score="p", outcome="y")


@pytest.mark.parametrize(
    "scores", [P, P**2, P / 10, expit(3 * logit(P)), expit(logit(P) + 2), np.full(N, 0.6)]
)
def test_a_model_that_is_only_miscalibrated_raises_no_doubt(scores):
    assert caveats(scores, Y) == ""


def test_sound_logs_raise_no_doubt():
    assert caveats(P[P > 0.5], Y[P > 0.5]) == ""
    assert caveats(P, np.where(LUCK < 0.3, np.nan, Y), time=TIME) == ""
    assert caveats(P, np.where(TIME[-2000] < TIME, np.nan, Y), time=TIME) == ""
    counts = np.r_[P, 1 - P] * 100
    assert caveats(np.r_[P, P], np.repeat([1, 0], N), sample_weight=counts) == ""


def test_class_columns_in_another_order():
    assert caveats(TABLE, CLASSES, inputs="probabilities") == ""
    assert "--class" in caveats(TABLE[:, [1, 0, 2]], CLASSES, inputs="probabilities")


def test_log_probabilities_given_as_logits():
    arguments = {"replay": tables.replay, "score": "z", "outcome": "y", "scale": "logits"}
    assert "--log-probs" in caveats({"z": np.log(P), "y": Y}, **arguments)
    assert caveats({"z": logit(P / 3), "y": LUCK < P / 3}, **arguments) == ""


@pytest.mark.parametrize("unreported", ["ignore", "negative"])
def test_cases_that_drop_out_are_censored(unreported):
    event, leaves = np.log(LUCK) / np.log1p(-P) * 3600, RNG.exponential(5000, N)
    end = np.minimum(np.minimum(event, leaves), 3600)
    y = np.where(end == leaves, np.nan, end == event)
    options = {"time": TIME, "outcome_time": TIME + end, "window": "1h", "unreported": unreported}
    assert "censoring" in caveats(P, y, **options)
    assert "censoring" in caveats(P, y)
    columns = {"id": np.arange(N), "p": P, "y": y, "t": TIME, "u": TIME + end}
    names = {"id": "id", "score": "p", "outcome": "y", "time": "t", "outcome_time": "u"}
    assert "censoring" in caveats(columns, replay=tables.replay, **names)


def test_slow_negatives_are_a_doubt_unless_their_times_are_known():
    heard = TIME + np.where(Y, 2, LUCK * TIME[-1] / 2)
    y, heard = (np.where(heard < TIME[-1], each, np.nan) for each in (Y, heard))
    assert "in time" in caveats(np.full(N, Y.mean()), y, time=TIME)
    assert caveats(P, y, time=TIME, outcome_time=heard) == ""


def test_the_sample_is_bounded_and_the_same_in_any_order(monkeypatch):
    monkeypatch.setattr(log, "_SAMPLED_SCORES", 1000)
    events, whole, in_runs = log.Events(np.arange(N), P, Y), log.LogProfile(), log.LogProfile()
    whole.add(events)
    for rows in np.split(RNG.permutation(N), 10):
        in_runs.add(events[rows])
    assert 500 < len(whole.sample) <= 1000
    assert whole.sample.rows.tolist() == sorted(in_runs.sample.rows)
