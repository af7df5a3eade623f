import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import softmax

import driftcal
from driftcal.core.maps import SoftmaxMap
from driftcal.integrations.onnx import to_onnx
from tests.integrations.maps import BINARY_MAPS, INVALID_SCORES, awkward_scores

INF, NAN = np.inf, np.nan


def run(model, scores):
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(["calibrated"], {"scores": np.asarray(scores)})[0]


def mixture(takes, floor=0.0):
    biases = [[0, 0, 0], [1, -2, 0.5], [-300, 300, 0]]
    return SoftmaxMap(
        takes,
        shares=[0.5, 0.4, 0.1],
        scales=[1, 0.01, 30],
        bends=[0, 5, 0.5],
        tail_scales=[1, 0.002, 2],
        biases=biases,
        floor=floor,
        class_weights=[1, 3, 0.5],
    )


def test_binary_maps_agree_with_python_and_give_nan_for_invalid_scores(binary_map):
    scores = awkward_scores(binary_map)
    forecasts = run(to_onnx(binary_map), np.r_[scores, INVALID_SCORES])
    expected = np.r_[binary_map.calibrate(scores), np.full(len(INVALID_SCORES), NAN)]
    np.testing.assert_allclose(forecasts, expected, rtol=1e-12, atol=1e-15)


def test_float32_models_round_only_their_output(binary_map):
    scores = awkward_scores(binary_map).astype(np.float32)
    forecasts = run(to_onnx(binary_map, "float32"), scores)
    assert forecasts.dtype == np.float32
    np.testing.assert_allclose(forecasts, binary_map.calibrate(scores), atol=6e-8)


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_any_batch_size_will_do(rows):
    for name in ("auto", "one bucket"):
        assert run(to_onnx(BINARY_MAPS[name]()), np.full(rows, 0.3)).shape == (rows,)
    assert run(to_onnx(mixture("logits")), np.zeros((rows, 3))).shape == (rows, 3)


@pytest.mark.parametrize("inputs", ["logits", "probabilities"])
def test_the_self_tuning_multiclass_map_agrees_with_python(inputs):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (2000, 5))
    classes = (logits / 3 + np.arange(5) / 2 + rng.gumbel(size=logits.shape)).argmax(axis=1)
    scores = logits if inputs == "logits" else softmax(logits, axis=1)
    calibrator = driftcal.AutoMulticlassCalibrator(inputs=inputs)
    calibrator.learn(scores, classes)
    forecasts = run(to_onnx(calibrator.freeze()), scores)
    np.testing.assert_allclose(forecasts, calibrator.calibrate(scores), rtol=1e-10)


@pytest.mark.parametrize("floor", [0, 1e-7])
@pytest.mark.parametrize(
    ("takes", "valid", "invalid"),
    [
        (
            "logits",
            [[1000, -1000, 0], [-INF, 2, 1], [-1e38, 0, -INF], [1e300, 1e300, -1e300]],
            [[NAN, 0, 0], [0, 0, NAN], [INF, 0, 0], [-INF, -INF, -INF]],
        ),
        (
            "probabilities",
            [[1, 0, 0], [0.33, 0.33, 0.33], [1e-300, 0.5, 0.5]],
            [[NAN, 0.5, 0.5], [-0.1, 0.6, 0.5], [0, 0, 0], [0.5, 0.5, 0.5], [1.01, 0, 0]],
        ),
    ],
)
def test_masked_classes_are_kept_and_invalid_rows_give_nan(takes, floor, valid, invalid):
    frozen = mixture(takes, floor)
    forecasts = run(to_onnx(frozen), valid + invalid)
    np.testing.assert_allclose(forecasts[: len(valid)], frozen.calibrate(valid), atol=1e-14)
    assert np.isnan(forecasts[len(valid) :]).all()


@pytest.mark.parametrize("n_classes", [2, 1000])
def test_a_temperature_takes_any_number_of_classes(n_classes):
    logits = np.random.default_rng(0).normal(0, 5, (4, n_classes))
    forecasts = run(to_onnx(SoftmaxMap.of_temperature("logits", 2.5)), logits)
    np.testing.assert_allclose(forecasts, softmax(logits / 2.5, axis=1))


def test_old_runtimes_can_read_the_model():
    model = to_onnx(BINARY_MAPS["auto"]())
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (7, [13])


def test_refusals_name_their_cause():
    with pytest.raises(TypeError, match=r"pass calibrator.freeze\(\)"):
        to_onnx(driftcal.AutoCalibrator())
    with pytest.raises(ValueError, match="dtype is 'float16'"):
        to_onnx(BINARY_MAPS["untrained"](), np.float16)
