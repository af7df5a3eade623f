"""What every metric owes its caller, whatever it measures."""

from dataclasses import astuple, is_dataclass
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import driftcal
from tests.metrics import samples

NAMES = [name for name in driftcal.metrics.__all__ if name.islower()]
METRICS = {name: getattr(driftcal, name) for name in NAMES} | {
    "even_curve": partial(driftcal.reliability_curve, bins="even"),
    "equal_count_curve": partial(driftcal.reliability_curve, bins="equal_count"),
    "decompose_log_loss": partial(driftcal.decompose, score="log_loss"),
}
MULTICLASS = ["brier_score", "log_loss", "top_label_ece", "classwise_ece"]
ESTIMATES = ["observed_over_expected", "calibration_intercept", "calibration_slope"]
every_metric = pytest.mark.parametrize("name", METRICS)


def figures(name, *rows, **options):
    result = METRICS[name](*rows, **options)
    return np.ravel(astuple(result) if is_dataclass(result) else result)


@every_metric
def test_weights_equal_repeated_rows(name):
    y, p = samples.binary(400, intercept=0.6)
    p, w = p.round(2), samples.repeats(400)
    repeated = figures(name, y.repeat(w), p.repeat(w))
    assert figures(name, y, p, sample_weight=w) == pytest.approx(repeated, rel=1e-7)
    assert not np.array_equal(figures(name, y, p), repeated)


@pytest.mark.parametrize("name", MULTICLASS)
def test_weights_equal_repeated_multiclass_rows(name):
    (y, p), w = samples.multiclass(400), samples.repeats(400)
    assert figures(name, y, p, w) == pytest.approx(figures(name, y.repeat(w), p.repeat(w, axis=0)))


@every_metric
def test_containers_and_label_codings_agree(name):
    y, p = samples.binary(200, intercept=0.6)
    p = p.astype(np.float32).astype(float)
    locked = np.frombuffer(p.tobytes())
    expected = figures(name, y, p)
    for outcomes, forecasts in [
        (y.tolist(), p.tolist()),
        (y.astype(bool), p.astype(np.float32)),
        (y.astype(np.int8)[:, None], p[:, None]),
        (y.repeat(2)[::2], locked),
        (pd.Series(y, index=range(200, 0, -1)), pd.Series(p)),
        (pl.Series(y), pl.Series(p)),
    ]:
        assert figures(name, outcomes, forecasts) == pytest.approx(expected)


@every_metric
def test_inputs_are_left_alone(name):
    rows = np.array([*samples.binary(100), samples.repeats(100)])
    before = rows.copy()
    figures(name, rows[0], rows[1], sample_weight=rows[2])
    assert np.array_equal(rows, before)


@every_metric
@pytest.mark.parametrize(
    ("y", "p", "w", "message"),
    [
        ([], [], None, "empty"),
        ([0, 1], [0.5, 0.5], [0, 0], "sample_weight is 0 on every row"),
        ([0, 1], [0.5, np.nan], None, r"y_pred\[1\] is nan"),
        ([0, 1], [1.5, 0.5], None, r"y_pred\[0\] is 1.5"),
        ([0, None], [0.5, 0.5], None, r"y_true\[1\] is None"),
        ([0, 1], [0.5, 0.5], [1, -1], r"sample_weight\[1\] is -1"),
        ([-1, 1], [0.5, 0.5], None, "name the positive class"),
        (["no", "yes"], [0.5, 0.5], None, "name the positive class"),
        ([1], [0.1, 0.2, 0.3, 0.4], None, "1 values for 4 rows"),
    ],
)
def test_bad_input_is_named(name, y, p, w, message):
    with pytest.raises((ValueError, TypeError), match=message):
        METRICS[name](y, p, sample_weight=w)


@pytest.mark.parametrize("name", [name for name in METRICS if name not in MULTICLASS])
def test_binary_metrics_ask_for_one_column_of_predict_proba(name):
    with pytest.raises(ValueError, match="pass column 1"):
        METRICS[name]([0, 1], [[0.7, 0.3], [0.4, 0.6]])


@pytest.mark.parametrize("name", MULTICLASS)
def test_bad_multiclass_input_is_named(name):
    with pytest.raises(ValueError, match=r"y_true\[1\] is 3.0.*from 0 to 2"):
        METRICS[name]([0, 3], np.full((2, 3), 1 / 3))
    with pytest.raises(ValueError, match=r"y_pred\[0\] sums to 1.5"):
        METRICS[name]([0], [[0.5, 0.5, 0.5]])


AWKWARD_ROW = st.tuples(
    st.sampled_from([0, 1, 0.5]),
    st.sampled_from([0, 1, 0.5, 5e-324, 1e-17, 1 - 1e-16]) | st.floats(0, 1),
    st.sampled_from([1, 1e-9, 0.3, 1e15]),
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@every_metric
@settings(max_examples=60, derandomize=True, deadline=None)
@given(rows=st.lists(AWKWARD_ROW, min_size=1, max_size=6))
def test_awkward_rows_give_sensible_figures(name, rows):
    y, p, w = np.array(rows).T
    result = figures(name, y, p, sample_weight=w)
    if name in ESTIMATES:
        value, low, high = result
        assert low <= value <= high or (np.isnan(value) and high == np.inf)
    else:
        assert (np.isfinite(result) & (result >= 0)).all()
