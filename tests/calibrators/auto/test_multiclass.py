"""`AutoMulticlassCalibrator` on streams whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import driftcal
from driftcal import AutoMulticlassCalibrator
from driftcal.core.state.saveable import restore, state_of
from tests.calibrators.roster import draw_classes


def stream(rows, n_classes, biases=0.0):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (rows, n_classes))
    return logits, draw_classes(rng, logits + biases)


def excess(calibrator, scores, classes, true_logits, last):
    """Log loss above the truth's, per row, over the last rows."""
    batches = zip(np.split(scores, len(scores) // 100), classes.reshape(-1, 100), strict=True)
    forecasts = np.concatenate([calibrator.update(*batch) for batch in batches])
    ours, ideal = (
        driftcal.log_loss(classes[-last:], q[-last:]) for q in (forecasts, softmax(true_logits, 1))
    )
    return ours - ideal


@pytest.mark.parametrize(("n_classes", "scale"), [(2, 3), (10, 0.1), (10, 30), (1000, 2)])
def test_it_finds_the_temperature(n_classes, scale):
    logits, classes = stream(4000, n_classes)
    assert excess(AutoMulticlassCalibrator(), scale * logits, classes, logits, 2000) < 0.02
    never_fits = driftcal.TemperatureScaling(10**9, inputs="logits")
    assert excess(never_fits, scale * logits, classes, logits, 2000) > 0.1


@pytest.mark.parametrize("n_classes", [2, 5, 50])
def test_it_does_no_harm(n_classes):
    logits, classes = stream(30_000, n_classes)
    assert excess(AutoMulticlassCalibrator(), logits, classes, logits, 30_000) * 30_000 < 8


def test_it_follows_class_shares_where_temperature_cannot():
    biases = np.outer(np.arange(20_000) >= 10_000, [2, 0, 0, -2])
    logits, classes = stream(20_000, 4, biases)
    ours, temperature = (
        excess(method(), logits, classes, logits + biases, 5000)
        for method in (AutoMulticlassCalibrator, driftcal.OnlineTemperatureScaling)
    )
    assert ours < 0.02 < 0.2 < temperature


def test_a_class_never_yet_seen_keeps_a_chance_and_recovers():
    calibrator = AutoMulticlassCalibrator()
    calibrator.learn(np.zeros((100_000, 3)), np.arange(100_000) % 2)
    assert 0 < calibrator.calibrate([0, 0, 0])[2] < 0.01
    for _ in range(30):
        calibrator.learn(np.zeros((99, 3)), np.arange(99) % 3)
    assert calibrator.calibrate([0, 0, 0]) == pytest.approx([1 / 3] * 3, abs=0.05)


def test_a_zero_that_comes_true_stops_being_a_mask_but_minus_infinity_never_does():
    for inputs, row, expected in (("probabilities", [1, 0], 0.1), ("logits", [0, -np.inf], 0)):
        calibrator = AutoMulticlassCalibrator(inputs=inputs)
        calibrator.learn([row] * 3000, np.arange(3000) % 10 == 0)
        assert calibrator.calibrate(row)[1] == pytest.approx(expected, rel=0.3, abs=0)


def test_too_many_classes_are_refused():
    calibrator = AutoMulticlassCalibrator()
    with pytest.raises(ValueError, match="the limit is 50,000"):
        calibrator.learn(np.zeros(50_001), 0)
    assert calibrator.n_classes is None


@pytest.mark.parametrize(
    "spell", [lambda z: z.argmin(1), lambda z: z.argmax(1)], ids=["bad", "good"]
)
def test_it_recovers_from_a_spell_of_perfectly_bad_or_good_scores(spell):
    logits, classes = stream(20_000, 3)
    calibrator = AutoMulticlassCalibrator()
    calibrator.learn(logits, spell(logits))
    assert (calibrator.calibrate(logits) >= 0.99e-4 * softmax(logits, axis=1)).all()
    assert excess(calibrator, logits, classes, logits, 10_000) < 0.02


@pytest.mark.parametrize(("days", "size"), [(1, 1), (3, 1), (1, 1e3), (1, 1e10)])
def test_grouped_counts_are_not_mistaken_for_a_change(days, size):
    calibrator, counts = AutoMulticlassCalibrator(), size * np.tile([6000, 3000, 1000], days)
    calibrator.learn([[0, 0, 0]] * 3 * days, [0, 1, 2] * days, sample_weight=counts)
    assert calibrator.calibrate([0, 0, 0]) == pytest.approx([0.6, 0.3, 0.1], abs=0.015)


@pytest.mark.parametrize("groups", [1, 30, 3000])
def test_grouped_counts_need_no_equal_scores(groups):
    classes, calibrator = np.repeat([0, 1, 2], groups), AutoMulticlassCalibrator()
    logits = np.random.default_rng(0).normal(0, 1e-3, (classes.size, 3))
    calibrator.learn(logits, classes, np.repeat([6000, 3000, 1000], groups))
    assert calibrator.calibrate([0, 0, 0]) == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


def late_losses(shares, drift, seed):
    """Log loss over the raw scores', with outcomes 1,000 rows late."""
    rng = np.random.default_rng(seed)
    classes = draw_classes(rng, shares)
    logits = 2 * (rng.normal(size=shares.shape) + 2 * np.eye(6)[classes]) + drift
    scores = driftcal.replay(logits, classes, inputs="logits", batch_size=50, delay=1000).scores
    return scores["auto"]["log_loss"] / scores["raw"]["log_loss"]


def in_runs(seed):
    return 6 * np.eye(6)[np.random.default_rng(seed).integers(6, size=20).repeat(500)]


def test_the_tilt_limits_the_cost_of_chasing_runs_that_are_over():
    """Untilted experts lose about 1.55 times the raw score's loss here."""
    assert np.mean([late_losses(in_runs(seed), 0, seed) for seed in range(6)]) < 1.25


def test_it_learns_the_errors_of_a_model_through_runs_and_a_lasting_change_in_shares():
    assert late_losses(in_runs(0), np.array([4, 0, 0, 0, 0, -4]), 0) < 0.65
    assert late_losses(np.outer(np.arange(10_000) >= 2000, [4, 0, 0, 0, 0, 0]), 0, 0) < 0.8


def test_a_state_from_before_runs_were_counted_opens_and_goes_on():
    logits, classes = stream(2000, 6)
    calibrator = AutoMulticlassCalibrator()
    calibrator.learn(logits, np.sort(classes))
    state = state_of(calibrator)
    arrays = {name: state.arrays[name] for name in state.arrays.keys() - {"recent", "usual"}}
    opened = restore(replace(state, arrays=arrays, version=3))
    assert (opened.calibrate(logits) == calibrator.calibrate(logits)).all()
    assert excess(opened, logits, classes, logits, 500) < 0.1
