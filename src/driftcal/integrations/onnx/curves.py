"""ONNX nodes for the maps that depend only on the scores."""

import math

from onnx import TensorProto

from driftcal.core import checks
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import BEND, KNEE, MarginMap
from driftcal.core.mathematics import LOGIT_CLIP
from driftcal.export.pieces import bucket_starts, lines_of
from driftcal.integrations.onnx.graph import Graph


def binary(graph: Graph, frozen: FrozenMap, p: str) -> str:
    """The forecasts for valid scores."""
    op = graph.op
    match frozen:
        case shapes.LinearMap() | shapes.BucketRateMap():
            lines = lines_of(frozen)
            start, width, low, rise = graph.look_up(p, lines.starts, *lines)
            return op("Add", low, op("Mul", rise, op("Div", op("Sub", p, start), width)))
        case shapes.BucketOddsMap(multipliers):
            (multiplier,) = graph.look_up(p, bucket_starts(multipliers.size), multipliers)
            return scaled_odds(graph, p, multiplier)
        case shapes.LogisticMap(slope, intercept):
            return sigmoid(graph, op("Add", op("Mul", slope, logit(graph, p)), intercept))
    raise ValueError(f"{frozen!r} has no ONNX form")


def multiclass(graph: Graph, frozen: FrozenMap, scores: str) -> tuple[str, str]:
    """Whether each row is valid, and its forecasts."""
    if not isinstance(frozen, shapes.SoftmaxMap):
        raise ValueError(f"{frozen!r} has no ONNX form")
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
    z = op("Max", op("Sub", logits, graph.row_max(logits)), lowest)
    forecasts = graph.constant(0.0)
    for e, share in enumerate(frozen.shares):
        head = op("Mul", frozen.scales[e], op("Max", z, -frozen.bends[e]))
        tail = op("Mul", frozen.tail_scales[e], op("Min", op("Add", z, frozen.bends[e]), 0.0))
        biased = op("Add", op("Add", head, tail), frozen.biases[e] if frozen.biases.size else 0.0)
        forecasts = op("Add", forecasts, op("Mul", share, op("Softmax", biased, axis=1)))
    if frozen.class_weights.size:
        forecasts = op("Mul", forecasts, frozen.class_weights)
    return is_valid, normalised(graph, forecasts)


def scores_of(graph: Graph, frozen: MarginMap, margins: str) -> str:
    """Margins as the scores that `frozen.then` takes."""
    op, centre, scale = graph.op, float(frozen.scale.centre), float(frozen.scale.scale)
    if frozen.inputs != "binary":
        logits = op("Div", op("Sub", margins, graph.row_max(margins)), scale)
        return logits if frozen.then.inputs == "logits" else normalised(graph, op("Exp", logits))
    z = op("Div", op("Sub", margins, centre), scale)
    past_knee = op("Max", op("Sub", op("Abs", z), KNEE), 0.0)
    bend = op("Sub", BEND, op("Div", BEND**2, op("Add", past_knee, BEND)))
    return sigmoid(graph, op("Add", graph.clip(z, -KNEE, KNEE), op("Mul", op("Sign", z), bend)))


def scaled_odds(graph: Graph, p: str, multiplier: str) -> str:
    """Probabilities with their odds multiplied."""
    scaled = graph.op("Mul", multiplier, p)
    return graph.op("Div", scaled, graph.op("Add", graph.op("Sub", 1.0, p), scaled))


def logit(graph: Graph, p: str) -> str:
    """Log-odds, kept finite."""
    clipped = graph.clip(p, LOGIT_CLIP, 1 - LOGIT_CLIP)
    return graph.op("Log", graph.op("Div", clipped, graph.op("Sub", 1.0, clipped)))


def sigmoid(graph: Graph, z: str) -> str:
    """Written out, since a runtime's own Sigmoid may lose small probabilities."""
    return graph.op("Div", 1.0, graph.op("Add", 1.0, graph.op("Exp", graph.op("Neg", z))))


def normalised(graph: Graph, table: str) -> str:
    """Rows that sum to 1."""
    return graph.op("Div", table, graph.op("ReduceSum", table, [1]))
