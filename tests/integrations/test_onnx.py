import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import softmax

import driftcal
from driftcal.core.maps.margins import MarginMap, MarginScale
from driftcal.core.maps.shapes import SoftmaxMap
from driftcal.integrations.onnx import to_onnx
from tests.integrations.maps import (
    BINARY_MAPS,
    INVALID_SCORES,
    ODD_NAME,
    awkward_rows,
    awkward_scores,
    context_map,
    in_python,
)

INF, NAN = np.inf, np.nan


def run(model, scores, context=()):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(
        ["calibrated"], {model.graph.input[0].name: np.asarray(scores), **dict(context)}
    )[0]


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


def inputs_of(rows):
    """Numbers with NaN for a gap, and categories as their names."""
    return {
        name: column.to_numpy()
        if column.type == "double"
        else column.cast("string").fill_null("").to_numpy()
        for name, column in zip(rows.column_names[1:], rows.columns[1:], strict=True)
    }


@pytest.mark.parametrize("absent", [[], ["model"], [ODD_NAME, "amount"]])
@pytest.mark.parametrize("rows", [0, 400])
def test_context_agrees_with_python(absent, rows):
    frozen, table = context_map(), awkward_rows(rows).drop_columns(absent)
    model = to_onnx(frozen, columns=dict.fromkeys(absent))
    forecasts = run(model, table["p"].to_numpy(), inputs_of(table))
    np.testing.assert_allclose(forecasts, in_python(frozen, table), rtol=1e-10, atol=1e-15)
    assert np.isnan(run(model, np.resize(INVALID_SCORES, rows), inputs_of(table))).all()


def test_multiclass_context_agrees_with_python():
    curves = [mixture("logits"), SoftmaxMap.of_temperature("logits", 2)]
    frozen, table = context_map(curves, odds=(1, 1, 1), classes=3), awkward_rows()
    logits = np.random.default_rng(0).normal(0, 3, (len(table), 3))
    forecasts = run(to_onnx(frozen), logits, inputs_of(table))
    np.testing.assert_allclose(forecasts, in_python(frozen, table, logits), rtol=1e-10)


@pytest.mark.parametrize("inputs", ["binary", "probabilities"])
def test_a_live_calibrator_that_has_seen_nothing_exports(inputs):
    multiclass = None if inputs == "binary" else driftcal.AutoMulticlassCalibrator(inputs=inputs)
    frozen = driftcal.LiveCalibrator(window=1, calibrator=multiclass).freeze(context=True)
    scores = [0.2, 0.8] if inputs == "binary" else [[0.2, 0.3, 0.5]]
    np.testing.assert_allclose(run(to_onnx(frozen), scores), frozen.calibrate(scores))


@pytest.mark.parametrize("takes", ["binary", "logits", "probabilities"])
def test_margins_of_any_size(takes):
    then = BINARY_MAPS["auto"]() if takes == "binary" else mixture(takes)
    frozen = MarginMap(MarginScale(-3, 10), then)
    margins = np.array([-INF, -500, -124, -30, -3, 0, 100, 200, 1e3, NAN, 0, 0])
    margins = margins[:10] if takes == "binary" else margins.reshape(-1, 3)
    forecasts = run(to_onnx(frozen), margins)
    np.testing.assert_allclose(forecasts[:-1], frozen.calibrate(margins[:-1]), rtol=1e-9)
    assert np.isnan(forecasts[-1]).all()


def classifier(opset, ir_version, classes=2):
    """The softmax of its features, and a label."""
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {opset}]>
        net (float[N, {classes}] features) => (int64[N] label, float[N, {classes}] probabilities) {{
            label = ArgMax <axis = 1, keepdims = 0> (features)
            probabilities = Softmax <axis = 1> (features)
        }}""")


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 4), (13, 7), (21, 10)])
def test_one_graph_runs_from_features_to_forecasts(opset, ir_version):
    features = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    frozen, table, given = context_map(), awkward_rows(50), classifier(opset, ir_version)
    joined = to_onnx(frozen, behind=given)
    expected = in_python(frozen, table, softmax(features[:, :2], axis=1)[:, 1])
    np.testing.assert_allclose(run(joined, features[:, :2], inputs_of(table)), expected, atol=1e-5)
    assert [each.name for each in joined.graph.output] == ["label", "probabilities", "calibrated"]
    assert joined.ir_version == max(ir_version, 7)
    assert given == classifier(opset, ir_version)

    frozen = mixture("probabilities")
    forecasts = run(to_onnx(frozen, behind=classifier(opset, ir_version, 3)), features)
    np.testing.assert_allclose(forecasts, frozen.calibrate(softmax(features, axis=1)), atol=1e-5)


def test_scores_are_read_from_behind_a_zipmap():
    given = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["ai.onnx.ml" : 1]>
        net (float[N, 2] features) => (seq(map(int64, float)) probabilities) {
            probabilities = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (features)
        }""")
    frozen = BINARY_MAPS["auto"]()
    forecasts = run(to_onnx(frozen, behind=given), np.float32([[0.75, 0.25]]))
    assert forecasts == pytest.approx([frozen.calibrate(0.25)])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"behind": "model.onnx"}, TypeError, "onnx.load"),
        ({"behind": classifier(21, 10, 3)}, ValueError, "3 columns"),
        ({"behind": classifier(21, 10), "output": "label"}, ValueError, "'probabilities'"),
        ({"output": "probabilities"}, ValueError, "behind="),
        ({"columns": {"shop": "scores"}}, ValueError, "'scores' cannot name an input"),
    ],
)
def test_a_join_that_cannot_work_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        to_onnx(context_map([BINARY_MAPS["platt"]()]), **options)
