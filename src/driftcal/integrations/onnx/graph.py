"""Writing ONNX nodes as nested calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from driftcal.core.types import Floats

ML_DOMAIN = "ai.onnx.ml"


class Graph:
    """Collects nodes. A string stands for a tensor, and anything else becomes a constant."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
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

    def clip(self, values: str, low: float, high: float) -> str:
        return self.op("Min", self.op("Max", values, low), high)

    def row_max(self, table: str) -> str:
        if self.opset < 18:
            return self.op("ReduceMax", table, axes=[1])
        return self.op("ReduceMax", table, [1])

    def index_of(self, values: str, keys: Sequence[str] | Sequence[int]) -> str:
        """Each value's index among the keys, or the number of keys if it is absent."""
        if not keys:
            return self.constant([0])
        given = {"keys_strings" if isinstance(keys[0], str) else "keys_int64s": keys}
        places = {"values_int64s": range(len(keys)), "default_int64": len(keys)}
        return self.op("LabelEncoder", values, domain=ML_DOMAIN, **given, **places)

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
