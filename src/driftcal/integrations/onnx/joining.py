"""Appending a map to the ONNX model whose scores it calibrates."""

import math

from onnx import ModelProto, TensorProto, ValueInfoProto, version_converter

from driftcal.integrations.onnx.graph import ML_DOMAIN, Graph

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def opset_of(model: ModelProto, domain: str = "") -> int:
    """The version of one family of operators that a model imports, or 0."""
    names = (domain, domain or "ai.onnx")
    return max((each.version for each in model.opset_import if each.domain in names), default=0)


def require(model: ModelProto, domain: str, version: int) -> None:
    """Raise an opset import to at least this version. No node's meaning may depend on that."""
    for each in model.opset_import:
        if each.domain in (domain, domain or "ai.onnx"):
            each.version = max(each.version, version)
    if not opset_of(model, domain):
        model.opset_import.add(domain=domain, version=version)


def copy_to_extend(model: ModelProto, opset: int) -> ModelProto:
    """A copy of the user's model, of this opset or a later one."""
    if not isinstance(model, ModelProto):
        raise TypeError(f"behind is a {type(model).__name__}: pass what onnx.load returns")
    if 0 < opset_of(model) < opset:
        return version_converter.convert_version(model, opset)
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def require_label_encoder(model: ModelProto) -> None:
    """Import version 2 of the ML opset, which changed only LabelEncoder."""
    if opset_of(model, ML_DOMAIN) == 1 and any(
        n.op_type == "LabelEncoder" for n in model.graph.node
    ):
        raise ValueError(f"behind has a LabelEncoder of {ML_DOMAIN} 1: export it with 2 or later")
    require(model, ML_DOMAIN, 2)


def scores_from(graph: Graph, model: ModelProto, output: str | None, is_binary: bool) -> str:
    """The model's scores as doubles, of shape (rows,) for a binary map."""
    outputs = {each.name: each for each in model.graph.output}
    found = {name: tensor for name, each in outputs.items() if (tensor := _floats_of(model, each))}
    if output is None and len(found) == 1:
        (output,) = found
    if output is None or output not in found:
        raise ValueError(f"output is {output!r}: name one that holds scores, of {list(found)}")
    scores = graph.op("Cast", found[output], to=TensorProto.DOUBLE)
    sizes = [size.dim_value for size in outputs[output].type.tensor_type.shape.dim]
    if not is_binary:
        return scores
    if math.prod(sizes[1:]) > 2:
        raise ValueError(f"output {output!r} has {math.prod(sizes[1:])} columns: the map is binary")
    table = graph.op("Flatten", scores, axis=1)
    is_narrow = graph.op("LessOrEqual", graph.op("Gather", graph.op("Shape", table), 1), 2)
    return graph.op("Where", is_narrow, graph.op("Gather", table, -1, axis=1), math.nan)


def _floats_of(model: ModelProto, output: ValueInfoProto) -> str | None:
    """The tensor behind an output. Converters often wrap probabilities in a ZipMap."""
    if output.type.tensor_type.elem_type in _FLOATS:
        return output.name
    makers = {name: node for node in model.graph.node for name in node.output}
    node = makers.get(output.name)
    while node is not None and node.op_type == "Identity":
        node = makers.get(node.input[0])
    return node.input[0] if node is not None and node.op_type == "ZipMap" else None
