"""Sampled rows teach the rates of all rows, with the confidence of the few that were kept."""

import copy

import numpy as np
import pytest
from scipy.special import expit, softmax

import driftcal
from driftcal.core.state.saveable import restore, state_of
from tests.calibrators.roster import BINARY, EVERY, draw_classes, rows_for


def few_negatives(seed, shift, rows=200_000, centre=-3.0):
    rng = np.random.default_rng(seed)
    z = rng.normal(centre, 1, rows)
    y = rng.random(rows) < expit(z + shift)
    kept = y | (rng.random(rows) < 0.02)
    return expit(z[kept]), y[kept], np.where(y[kept], 1, 50)


@pytest.mark.parametrize(
    ("name", "batch"), [("auto", 1), ("auto", 200), ("online-platt", 1), ("platt", 10**6)]
)
def test_it_learns_the_rate_of_all_rows(name, batch):
    (p, y, s), calibrator = few_negatives(0, shift=-1), BINARY[name]()
    for rows in (slice(start, start + batch) for start in range(0, p.size, batch)):
        calibrator.learn(p[rows], y[rows], sampling_weight=s[rows])
    assert calibrator.calibrate(expit(-3)) == pytest.approx(expit(-4), rel=0.15)


@pytest.mark.parametrize("centre", [-1, -5])
def test_a_true_model_is_left_alone_unless_the_weights_are_read_as_repeats(centre):
    def harm(keyword):
        (p, y, s), calibrator = few_negatives(1, 0, centre=centre), driftcal.AutoCalibrator()
        batches = np.array_split(np.arange(p.size), p.size // 20)
        q = np.concatenate([calibrator.update(p[b], y[b], **{keyword: s[b]}) for b in batches])
        return driftcal.log_loss(p, q, s) / driftcal.log_loss(p, p, s) - 1

    assert harm("sampling_weight") < 0.002
    assert harm("sampling_weight") < harm("sample_weight")


def test_multiclass_rows_sampled_by_class():
    rng, calibrator = np.random.default_rng(0), driftcal.AutoMulticlassCalibrator()
    logits = rng.normal([3, 0, 0], 1, (60_000, 3))
    classes = draw_classes(rng, logits)
    kept = np.flatnonzero((classes > 0) | (rng.random(classes.size) < 0.05))
    for rows in np.array_split(kept, 200):
        weights = np.where(classes[rows], 1, 20)
        calibrator.learn(logits[rows], classes[rows], sampling_weight=weights)
    assert calibrator.calibrate([3, 0, 0]) == pytest.approx(softmax([3, 0, 0]), abs=0.01)


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_the_sampling_is_saved_and_a_refusal_leaves_no_trace(make):
    calibrator, weights = make(), np.tile([1, 30], 150)
    calibrator.learn(*rows_for(calibrator), sampling_weight=weights)
    twins = [restore(state_of(calibrator)), copy.deepcopy(calibrator)]
    with pytest.raises(ValueError, match="as_of"):
        calibrator.learn(*rows_for(calibrator), as_of=-1, sampling_weight=99)
    for each in (calibrator, *twins):
        each.update(*rows_for(each, seed=1), sampling_weight=5)
    scores, _ = rows_for(calibrator, seed=2)
    assert all((twin.calibrate(scores) == calibrator.calibrate(scores)).all() for twin in twins)
