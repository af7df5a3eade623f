"""Inputs that people really bring: swapped, labelled, boxed, soft, padded, multi-label."""

import array
import collections
import io
import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax, xlogy

import driftcal
import driftcal.metrics
from tests.calibrators.roster import MULTICLASS, rows_for

pytestmark = pytest.mark.filterwarnings("error::driftcal.PairingWarning")

P, Y = [0.6] * 1000, [1, 0, 0, 0, 0] * 200
METRICS = [getattr(driftcal, name) for name in driftcal.metrics.__all__ if name.islower()]


def multi():
    return driftcal.AutoMulticlassCalibrator(inputs="probabilities")


def test_swapped_arguments_warn_at_the_callers_line():
    takes_scores_first = [driftcal.AutoCalibrator().learn, driftcal.MWUCalibrator().update]
    calls = [(call, P, Y) for call in (*takes_scores_first, driftcal.Tally.of)]
    for call, first, second in calls + [
        (m, Y, P) for m in (*METRICS, driftcal.RunningSummary().add)
    ]:
        call(first, second)
        with pytest.warns(driftcal.PairingWarning, match="swapped") as caught:
            call(np.array(second, float), np.array(first, float))
        assert caught[0].filename == __file__


def test_a_model_that_says_only_yes_or_no_is_not_taken_for_a_swap():
    (summary := driftcal.RunningSummary()).add([0, 1, 1, 0, 1], [0, 0, 1, 1, 1])
    assert summary.measure(driftcal.observed_over_expected).value == pytest.approx(1)


def test_swapped_multiclass_arguments_are_named():
    table, classes = np.full((5, 3), 1 / 3), np.array([0, 1, 2, 0, 1])
    with pytest.raises(ValueError, match="swapped"):
        driftcal.log_loss(table, classes)
    with pytest.raises(ValueError, match="swapped"):
        driftcal.AutoMulticlassCalibrator().learn(classes, table)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_that_moved_are_refused_wherever_the_calibrator_goes(frame):
    columns, calibrator = {"cat": [0.5] * 99, "dog": [0.3] * 99, "eel": [0.2] * 99}, multi()
    calibrator.learn(frame(columns), [2] * 99)
    driftcal.save(calibrator, file := io.BytesIO())
    loaded, frozen = driftcal.load(io.BytesIO(file.getvalue())), calibrator.freeze()
    for each in (calibrator, loaded, frozen, driftcal.FrozenMap.from_json(frozen.to_json())):
        assert_allclose(each.calibrate(frame(columns))[0], calibrator.calibrate([0.5, 0.3, 0.2]))
        with pytest.raises(ValueError, match="columns eel, dog, cat, where cat, dog, eel were"):
            each.calibrate(frame(dict(reversed(columns.items()))))
        with pytest.warns(driftcal.PairingWarning, match="paired by position"):
            each.calibrate(frame({name.upper(): values for name, values in columns.items()}))
    with pytest.raises(ValueError, match="put them in that order"):
        calibrator.calibrate(pd.Series({"dog": 0.3, "cat": 0.5, "eel": 0.2}))
    with pytest.raises(ValueError, match="put them in that order"):
        driftcal.log_loss(frame(dict(reversed(columns.items()))), frame(columns))


def test_numbered_columns_that_moved_are_refused():
    table, calibrator = pd.DataFrame([[0.5, 0.3, 0.2]] * 9), multi()
    calibrator.learn(table, [2] * 9)
    assert "labels" not in calibrator.freeze().to_json()
    with pytest.raises(ValueError, match="put them in that order"):
        calibrator.calibrate(table[[2, 1, 0]])


def test_series_with_different_indexes_warn():
    p, y = pd.Series(P), pd.Series(Y)
    driftcal.AutoCalibrator().learn(p, y)
    for call in (
        lambda: driftcal.AutoCalibrator().learn(p, y[::-1]),
        lambda: driftcal.AutoCalibrator().learn(p, y, y[::-1] + 1),
        lambda: driftcal.brier_score(y[::-1], p),
        lambda: multi().learn(pd.DataFrame({"no": 1 - p, "yes": p}), y[::-1]),
    ):
        with pytest.warns(driftcal.PairingWarning, match="different indexes"):
            call()


class Boxed:
    def __init__(self, value):
        self.value = value

    def __float__(self):
        return self.value


@pytest.mark.parametrize(
    "contain",
    [
        lambda v: list(map(Boxed, v)),
        lambda v: list(map(Decimal, v)),
        lambda v: tuple(map(Fraction, v)),
        lambda v: pd.Series(list(map(np.array, v)), dtype=object),
        lambda v: [np.array(v[0]), Decimal(v[1])],
        lambda v: list(pa.array(v)),
        lambda v: array.array("f", v),
        collections.deque,
    ],
)
def test_any_sequence_of_real_scalars_is_its_floats(contain):
    found = driftcal.brier_score(contain([1.0, 0.0]), contain([0.25, 0.5]))
    assert found == driftcal.brier_score([1, 0], [0.25, 0.5])


@pytest.mark.parametrize("value", ["0.5", b"1", 1j, np.complex64(1), pa.scalar(None), 10**400])
def test_what_is_no_real_number_is_still_refused(value):
    with pytest.raises((TypeError, ValueError), match=r"y_pred\[1\] is"):
        driftcal.brier_score([1, 0], [Decimal(0), value])


@pytest.mark.parametrize("name", [name for name in MULTICLASS if "probabilities" in name])
def test_soft_labels_equal_to_the_scores_teach_nothing(name):
    calibrator, table = MULTICLASS[name](), [[0.5, 0.3, 0.2]] * 1000
    calibrator.learn(table, table)
    calibrator.update(table[0], table[0], as_of=500)
    assert calibrator.n_seen == 1001
    assert calibrator.calibrate(table[0]) == pytest.approx(table[0], abs=0.002)


@pytest.mark.parametrize("n_classes", [3, 100])
def test_soft_labels_are_learned_and_scored(n_classes):
    logits = np.random.default_rng(0).normal(0, 2, (1000, n_classes))
    raw, truth, calibrator = softmax(logits, axis=1), softmax(logits / 2, axis=1), multi()
    calibrator.learn(raw, truth)
    least = -xlogy(truth, truth).sum(axis=1).mean()
    assert driftcal.log_loss(truth, truth) == pytest.approx(least)
    assert driftcal.log_loss(truth, calibrator.calibrate(raw)) < least + 0.01
    assert driftcal.log_loss(truth, raw) > least + 0.1


def test_one_hot_rows_are_their_classes():
    hard, soft = multi(), multi()
    scores, classes = rows_for(hard)
    hard.learn(scores, classes)
    soft.learn(scores, one_hot := np.eye(4)[classes])
    assert_allclose(soft.calibrate(scores), hard.calibrate(scores))
    for name in ("log_loss", "brier_score", "top_label_ece", "classwise_ece"):
        metric = getattr(driftcal, name)
        assert metric(one_hot, scores) == pytest.approx(metric(classes, scores))


def test_several_labels_a_row():
    y, p = [[1, 1, 0], [0, 0, 0]], [[0.8, 0.6, 0.1], [0.3, 0.2, 0.1]]
    assert driftcal.log_loss(y, p, multilabel=True) == pytest.approx(0.254085, abs=1e-6)
    assert driftcal.brier_score(y, p, [1, 0], multilabel=True) == pytest.approx(0.07)
    with pytest.raises(ValueError, match="multilabel=True"):
        driftcal.log_loss(y, p)


@pytest.mark.parametrize("make", [multi, driftcal.AutoCalibrator])
@pytest.mark.parametrize("padding", [-100, 255])
def test_padding_is_left_out(make, padding):
    padded, clean = make(), make()
    scores, outcomes = rows_for(clean)
    real = np.arange(len(outcomes)) % 3 > 0
    labels = np.where(real, outcomes, padding)
    assert len(padded.update(scores, labels, ignore_index=padding)) == len(scores)
    clean.learn(scores[real], outcomes[real])
    assert_allclose(padded.calibrate(scores), clean.calibrate(scores))
    found = driftcal.top_label_ece(labels, scores, ignore_index=padding)
    assert found == pytest.approx(driftcal.top_label_ece(outcomes[real], scores[real]))
    if scores.ndim == 2:
        assert driftcal.log_loss(labels, scores, real) == driftcal.log_loss(outcomes, scores, real)
        with pytest.raises(ValueError, match="ignore_index"):
            clean.learn(scores, labels)


def test_ones_own_bin_edges():
    y, p, edges = [0, 0, 0, 1, 1, 1], [0.01, 0.02, 0.06, 0.08, 0.3, 0.5], [0, 0.05, 0.1, 1]
    curve = driftcal.reliability_curve(y, p, bins=edges)
    assert_allclose([curve.forecast, curve.observed], [[0.015, 0.07, 0.4], [0, 0.5, 1]])
    assert driftcal.expected_calibration_error(y, p, bins=edges) == pytest.approx(1.045 / 3)
    on_edges = driftcal.reliability_curve([0, 0, 1, 1], edges, bins=edges)
    assert_array_equal(on_edges.count, np.histogram(edges, edges)[0])
    for bad, message in (
        ([0, 0.4], "only from 0 to 0.4"),
        ([0, 1, 0.5], "increasing"),
        (5, "n_bins"),
    ):
        with pytest.raises(ValueError, match=message):
            driftcal.reliability_curve(y, p, bins=bad)


def test_one_hot_scores_with_soft_labels_look_swapped():
    soft, one_hot = np.tile([0.5, 0.3, 0.2], (6, 1)), np.eye(3)[[0, 1, 2] * 2]
    calibrator = driftcal.AutoMulticlassCalibrator(inputs="probabilities")
    with pytest.warns(driftcal.PairingWarning, match="swapped"):
        calibrator.learn(one_hot, soft)
    with pytest.warns(driftcal.PairingWarning, match="swapped"):
        driftcal.log_loss(soft, one_hot)
    with warnings.catch_warnings(action="error"):
        calibrator.learn(soft, one_hot)
        driftcal.AutoMulticlassCalibrator().learn(0 * soft, soft)


def test_a_list_of_labelled_rows_is_not_matched_by_position():
    frame = pd.DataFrame([[0.5, 0.3, 0.2]] * 2, columns=["cat", "dog", "eel"])
    calibrator = driftcal.AutoMulticlassCalibrator(inputs="probabilities")
    calibrator.learn(frame, [0, 1])
    row = frame.iloc[0]
    assert (calibrator.calibrate([row, row]) == calibrator.calibrate(frame)).all()
    for rows in ([row[::-1], row[::-1]], [row, row[::-1]]):
        with pytest.raises(ValueError, match="put them in that order"):
            calibrator.calibrate(rows)


def test_outcomes_and_weights_with_different_indexes_are_noticed_beside_plain_scores():
    outcomes, weights = pd.Series([0, 1]), pd.Series([1, 9], index=[1, 0])
    with pytest.warns(driftcal.PairingWarning, match="y and sample_weight have different indexes"):
        driftcal.MWUCalibrator().learn([0.2, 0.7], outcomes, weights)


@pytest.mark.parametrize("scores", [{0.2, 0.7}, {"cat": 0.2}, iter([0.2, 0.7])])
def test_a_container_that_is_no_sequence_is_named_as_the_fault(scores):
    with pytest.raises(ValueError, match="must be a sequence"):
        driftcal.MWUCalibrator().calibrate(scores)
