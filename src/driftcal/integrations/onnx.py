"""A frozen map as an ONNX model."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from driftcal.core import checks, maps
from driftcal.core.frozen import FrozenMap
from driftcal.core.mathematics import LOGIT_CLIP
from driftcal.core.types import Floats
from driftcal.integrations.extras import needs_extra
from driftcal.integrations.pieces import bucket_starts, check_frozen, lines_of

with needs_extra("onnx"):
    from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

__all__ = ["to_onnx"]

# Old on purpose: a runtime refuses any model stamped with a version newer than its own.
_OPSET = 13
_INPUT, _OUTPUT = "scores", "calibrated"


def to_onnx(frozen: FrozenMap, dtype: DTypeLike = "float64") -> ModelProto:
    """A model with one input, "scores", and one output, "calibrated".

    Both have shape (rows,), or (rows, classes) for a multiclass map. A row that `frozen.calibrate`
    would refuse gives NaN.

    Args:
        frozen: What a calibrator's `freeze()` returned.
        dtype: "float64" or "float32", for the input and output. The arithmetic is always float64.
    """
    check_frozen(frozen)
    dtype = checks.check_choice(np.dtype(dtype).name, "dtype", ("float64", "float32"))
    element_type, graph = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), _Graph()
    scores = graph.op("Cast", _INPUT, to=TensorProto.DOUBLE)
    shape: list[str | int] = ["rows"]
    if isinstance(frozen, maps.SoftmaxMap):
        shape.append(frozen.n_classes or "classes")
        is_valid, forecasts = _multiclass(graph, frozen, scores)
    else:
        is_valid, forecasts = graph.within(scores, 0.0, 1.0), _binary(graph, frozen, scores)
    forecasts = graph.op("Where", is_valid, forecasts, math.nan)
    nodes = [*graph.nodes, helper.make_node("Cast", [forecasts], [_OUTPUT], to=element_type)]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element_type, shape)] for name in (_INPUT, _OUTPUT)
    )
    return helper.make_model_gen_version(
        helper.make_graph(nodes, "driftcal", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="driftcal",
        doc_string=f"Calibrates scores of this kind: {frozen.inputs}.",
    )


class _Graph:
    """Collects nodes. A string stands for a tensor, and anything else becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, operator: str, *inputs: ArrayLike, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"driftcal/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, value: ArrayLike) -> str:
        name = f"driftcal/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def within(self, values: str, low: float, high: float) -> str:
        return self.op(
            "And", self.op("LessOrEqual", low, values), self.op("LessOrEqual", values, high)
        )

    def look_up(self, scores: str, starts: Floats, *tables: Floats) -> list[str]:
        """Each table's entry for the last piece that starts at or below the score."""
        depth = starts.size.bit_length()
        # No score reaches NaN, so the search stays within the tables whatever it is given.
        padded = self.constant(np.pad(starts, (0, 2**depth - starts.size), constant_values=np.nan))
        piece = self.constant(0)
        for bit in reversed(range(depth)):
            ahead = self.op("Add", piece, 1 << bit)
            is_reached = self.op("LessOrEqual", self.op("Gather", padded, ahead), scores)
            piece = self.op("Where", is_reached, ahead, piece)
        return [self.op("Gather", table, piece) for table in tables]


def _binary(graph: _Graph, frozen: FrozenMap, p: str) -> str:
    op = graph.op
    match frozen:
        case maps.LinearMap() | maps.BucketRateMap():
            lines = lines_of(frozen)
            start, width, low, rise = graph.look_up(p, lines.starts, *lines)
            return op("Add", low, op("Mul", rise, op("Div", op("Sub", p, start), width)))
        case maps.BucketOddsMap(multipliers):
            (multiplier,) = graph.look_up(p, bucket_starts(multipliers.size), multipliers)
            scaled = op("Mul", multiplier, p)
            return op("Div", scaled, op("Add", op("Sub", 1.0, p), scaled))
        case maps.LogisticMap(slope, intercept):
            clipped = op("Min", op("Max", p, LOGIT_CLIP), 1 - LOGIT_CLIP)
            logit = op("Log", op("Div", clipped, op("Sub", 1.0, clipped)))
            odds_against = op("Exp", op("Sub", -intercept, op("Mul", slope, logit)))
            return op("Div", 1.0, op("Add", 1.0, odds_against))
    raise ValueError(f"{frozen!r} has no ONNX form: export it as JSON")


def _multiclass(graph: _Graph, frozen: maps.SoftmaxMap, scores: str) -> tuple[str, str]:
    """Whether each row is valid, and its forecasts."""
    op = graph.op

    def count(flags: str) -> str:
        return op("ReduceSum", op("Cast", flags, to=TensorProto.DOUBLE), [1])

    if frozen.takes == "probabilities":
        logits, is_number = op("Log", scores), graph.within(scores, 0.0, 1.0)
        total = op("ReduceSum", scores, [1])
        has_mass = graph.within(total, 1 - checks.SUM_TOLERANCE, 1 + checks.SUM_TOLERANCE)
    else:
        logits, is_number = scores, op("Less", scores, math.inf)
        has_mass = op("Greater", count(op("Greater", scores, -math.inf)), 0.0)
    is_valid = op("And", has_mass, op("Equal", count(op("Not", is_number)), 0.0))

    lowest = math.log(frozen.floor) if frozen.floor else -math.inf
    z = op("Max", op("Sub", logits, op("ReduceMax", logits, axes=[1])), lowest)
    forecasts = graph.constant(0.0)
    for e, share in enumerate(frozen.shares):
        head = op("Mul", frozen.scales[e], op("Max", z, -frozen.bends[e]))
        tail = op("Mul", frozen.tail_scales[e], op("Min", op("Add", z, frozen.bends[e]), 0.0))
        biased = op("Add", op("Add", head, tail), frozen.biases[e] if frozen.biases.size else 0.0)
        forecasts = op("Add", forecasts, op("Mul", share, op("Softmax", biased, axis=1)))
    if frozen.class_weights.size:
        forecasts = op("Mul", forecasts, frozen.class_weights)
    return is_valid, op("Div", forecasts, op("ReduceSum", forecasts, [1]))
