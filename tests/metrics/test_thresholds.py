"""Cut-offs from labelled rows, against known truths and SciPy's exact intervals."""

import math

import numpy as np
import pytest
from scipy.stats import binom, binomtest
from sklearn.metrics import confusion_matrix

from driftcal import threshold

GOALS = {"precision": 0.8, "recall": 0.8, "false_positive_rate": 0.2, "alert_rate": 0.3}
RUNS = 300


def draw(rng, n):
    """Scores are uniform and calibrated, so every measure has a closed form."""
    p = rng.random(n)
    return rng.random(n) < p, p


def slack(measure, cut):
    """How far inside its goal a cut-off truly is."""
    cut = min(cut, 1)
    return {
        "precision": (1 + cut) / 2 - GOALS["precision"],
        "recall": 1 - cut**2 - GOALS["recall"],
        "false_positive_rate": GOALS["false_positive_rate"] - (1 - cut) ** 2,
        "alert_rate": GOALS["alert_rate"] - (1 - cut),
    }[measure]


@pytest.mark.parametrize("measure", GOALS)
@pytest.mark.parametrize("sampled_by", [None, "outcome", "score"])
def test_the_goal_is_missed_no_more_often_than_the_confidence_allows(measure, sampled_by):
    rng, slacks = np.random.default_rng(0), []
    for _ in range(RUNS):
        y, p = draw(rng, 1200)
        chance = {"outcome": np.where(y, 1, 0.2), "score": 0.1 + 0.9 * p}.get(sampled_by, 1 + 0 * p)
        kept = rng.random(p.size) < chance
        weights = 1 / chance[kept] if sampled_by else None
        goal = {measure: GOALS[measure], "confidence": 0.9, "sampling_weight": weights}
        slacks.append(slack(measure, threshold(y[kept], p[kept], **goal).value))
    assert (np.array(slacks) < 0).sum() <= binom.ppf(0.99, RUNS, 0.1)
    assert np.median(slacks) < 0.1  # Never acting would keep the promise too.


@pytest.mark.parametrize("measure", GOALS)
def test_a_best_guess_misses_far_more_often(measure):
    rng, goal = np.random.default_rng(0), {measure: GOALS[measure], "confidence": 0.5}
    misses = [slack(measure, threshold(*draw(rng, 1200), **goal).value) < 0 for _ in range(100)]
    assert sum(misses) > binom.ppf(0.99, 100, 0.1)


def test_positives_are_not_called_precise_because_few_negatives_were_kept():
    y, p = np.append(np.ones(100), np.zeros(5)), np.linspace(0.9, 0.1, 105)
    assert threshold(y, p, precision=0.9).value < math.inf
    assert threshold(y, p, precision=0.9, sampling_weight=np.where(y, 1, 100)).value == math.inf


def test_errors_among_the_top_few_do_not_hide_a_goal_that_many_labels_show():
    p = np.linspace(0.5, 0, 20_000)
    y = (p > 0.25) & (np.arange(p.size) % 50 > 0)
    assert 0.23 < threshold(y, p, precision=0.95).value < 0.25


def test_estimates_are_those_of_the_rows_acted_on():
    y, p = draw(np.random.default_rng(0), 2000)
    found = threshold(y, p, precision=0.8)
    passes, alarms, misses, hits = confusion_matrix(y, p >= found.value).ravel()
    pairs = (hits, alarms), (hits, misses), (alarms, passes), (hits + alarms, misses + passes)
    for name, (part, rest) in zip(GOALS, pairs, strict=True):
        exact = binomtest(part, part + rest)
        assert getattr(found, name) == pytest.approx((exact.statistic, *exact.proportion_ci()))


@pytest.mark.parametrize("n", [1, 30, 58])
def test_too_few_labels_give_infinity_and_how_many_more(n):
    found, enough = threshold([1] * n, [0.9] * n, precision=0.95), math.ceil(math.log(0.05, 0.95))
    assert (found.value, found.labels_needed) == (math.inf, enough - n)
    assert "too few labels" in found.note
    assert math.isnan(found.precision.value)
    assert threshold([1] * enough, [0.9] * enough, precision=0.95).value == 0.9


def test_too_few_labels_for_recall_act_on_everything():
    found = threshold([1, 0, 1], [0.9, 0.5, 0.3], recall=0.9)
    assert (found.value, found.alert_rate.value) == (0, 1)
    assert found.labels_needed > 0


def test_a_goal_out_of_reach_asks_for_no_labels():
    rng = np.random.default_rng(0)
    found = threshold(rng.random(5000) < 0.5, rng.random(5000), precision=0.9)
    assert (found.value, found.labels_needed) == (math.inf, None)
    assert "no cut-off reaches the precision of at least 90%" in found.note


@pytest.mark.parametrize("order", [1, -1])
def test_tied_scores_are_never_split(order):
    y, p = ([1] * 300 + [0] * 200)[::order], ([1.0] * 100 + [0.7] * 400)[::order]
    assert threshold(y, p, precision=0.9).value == 1
    assert threshold(y, p, alert_rate=0.5).alert_rate.value == 0.2
    assert threshold(y, p, alert_rate=0.1).value == math.inf


def test_a_cut_off_for_precision_stays_among_the_labelled_scores():
    assert threshold([1] * 200, np.linspace(0.7, 0.9, 200), precision=0.9).value == 0.7


def test_weights_are_repeated_rows():
    (y, p), repeats = draw(rng := np.random.default_rng(0), 400), rng.integers(0, 4, 400)
    weighted = threshold(y, p, precision=0.8, sample_weight=repeats)
    assert weighted == threshold(y.repeat(repeats), p.repeat(repeats), precision=0.8)


def test_many_classes_accept_the_top_label():
    rng = np.random.default_rng(0)
    p = rng.dirichlet([0.3] * 4, 2000)
    y = (rng.random((2000, 1)) > p.cumsum(axis=1)).sum(axis=1)
    found = threshold(y, p, precision=0.85)
    assert found == threshold(y == p.argmax(axis=1), p.max(axis=1), precision=0.85)
    assert found == threshold(np.eye(4)[y], p, precision=0.85)
    assert found.value < 1


def test_the_note_does_not_round_the_confidence_to_certainty():
    assert "99.9% confidence" in threshold([1] * 99, [1] * 99, recall=0.5, confidence=0.999).note


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "a goal has one of"),
        ({"precision": 0.9, "recall": 0.9}, "a goal has one of"),
        ({"precision": 95}, "precision"),
        ({"recall": math.nan}, "recall"),
        ({"precision": 0.9, "confidence": 0.05}, "confidence"),
        ({"precision": 0.9, "sampling_weight": [0.1, 1]}, "at least 1"),
        ({"precision": 0.9, "sample_weight": [0, 0]}, "weight"),
        ({"precision": 0.9, "p": [0.5, 2]}, r"\[1\]"),
        ({"precision": 0.9, "y": [], "p": []}, "empty"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        threshold(**{"y": [0, 1], "p": [0.2, 0.8]} | arguments)
