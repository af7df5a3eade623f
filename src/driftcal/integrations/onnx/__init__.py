"""A frozen map as an ONNX model."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from driftcal.core import checks
from driftcal.core.extras import needs_extra
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.export.pieces import Renames, check_frozen, is_numeric, sources_of

with needs_extra("onnx"):
    from onnx import ModelProto, TensorProto, helper

    from driftcal.integrations.onnx import curves, joining
    from driftcal.integrations.onnx.context import with_context
    from driftcal.integrations.onnx.graph import ML_DOMAIN, Graph

__all__ = ["to_onnx"]

# Deliberately old: a runtime refuses a model with a later version than its own.
_OPSET, _IR_VERSION = 13, 7
_INPUT, _OUTPUT = "scores", "calibrated"


def to_onnx(
    frozen: FrozenMap,
    dtype: DTypeLike = "float64",
    *,
    columns: Renames | None = None,
    behind: ModelProto | None = None,
    output: str | None = None,
) -> ModelProto:
    """Translate a map into an ONNX model with the output "calibrated".

    Its inputs are "scores" and one for each context column. Scores and forecasts have shape
    (rows,), or (rows, classes) for a multiclass map. An invalid row gives NaN.

    Args:
        frozen: What a calibrator's `freeze()` returned.
        dtype: "float64" or "float32", for scores and forecasts. The arithmetic is always float64.
        columns: Another name for the input of a column of context, or of "model". None leaves it
            out. Numbers are float64, and categories are strings.
        behind: The model that makes the scores. The result is a copy of it that also gives
            "calibrated", and has no input "scores".
        output: Which output of `behind` holds the scores, if several could. Of two columns, a
            binary map reads the second.
    """
    check_frozen(frozen)
    dtype = checks.check_choice(np.dtype(dtype).name, "dtype", ("float64", "float32"))
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shape: list[str | int] = ["rows"]
    if frozen.inputs != "binary":
        shape.append(getattr(frozen, "n_classes", None) or "classes")
    if behind is not None:
        model = joining.copy_to_extend(behind, _OPSET)
        graph = Graph(max(joining.opset_of(model), _OPSET))
        scores = joining.scores_from(graph, model, output, frozen.inputs == "binary")
    elif output is not None:
        raise ValueError(f"output is {output!r}, but there is no model to read: pass behind= too")
    else:
        given = helper.make_tensor_value_info(_INPUT, element_type, shape)
        model = ModelProto(
            graph=helper.make_graph([], "driftcal", [given], []),
            producer_name="driftcal",
            doc_string=f"Calibrates scores of this kind: {frozen.inputs}.",
        )
        graph = Graph(_OPSET)
        scores = graph.op("Cast", _INPUT, to=TensorProto.DOUBLE)
    sources = sources_of(frozen, columns)
    _check_names(model, sources)
    for name, source in sources.items():
        kind = TensorProto.DOUBLE if is_numeric(frozen, name) else TensorProto.STRING
        model.graph.input.append(helper.make_tensor_value_info(source, kind, ["rows"]))
    forecasts = graph.op("Where", *_forecasts(graph, frozen, scores, sources), math.nan)
    joining.require(model, "", _OPSET)
    if any(node.domain == ML_DOMAIN for node in graph.nodes):
        joining.require_label_encoder(model)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    model.graph.initializer.extend(graph.constants)
    model.graph.node.extend(graph.nodes)
    model.graph.node.append(helper.make_node("Cast", [forecasts], [_OUTPUT], to=element_type))
    model.graph.output.append(helper.make_tensor_value_info(_OUTPUT, element_type, shape))
    return model


def _check_names(model: ModelProto, sources: Mapping[str, str]) -> None:
    taken = {each.name for each in (*model.graph.input, *model.graph.initializer)}
    taken.update(name for node in model.graph.node for name in node.output)
    if _OUTPUT in taken:
        raise ValueError(f"behind already has a tensor named {_OUTPUT!r}")
    for name, source in sources.items():
        if source in {*taken, _OUTPUT, ""} or source.startswith("driftcal/"):
            raise ValueError(f"{source!r} cannot name an input: pass columns={{{name!r}: ...}}")
        taken.add(source)


def _forecasts(
    graph: Graph, frozen: FrozenMap, scores: str, sources: Mapping[str, str]
) -> tuple[str, str]:
    """Whether each row is valid, and its forecasts."""
    if isinstance(frozen, ContextMap):
        return with_context(graph, frozen, scores, sources)
    if isinstance(frozen, MarginMap):
        return _forecasts(graph, frozen.then, curves.scores_of(graph, frozen, scores), sources)
    if frozen.inputs == "binary":
        return graph.within(scores, 0.0, 1.0), curves.binary(graph, frozen, scores)
    return curves.multiclass(graph, frozen, scores)
