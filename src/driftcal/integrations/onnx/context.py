"""A map with context, as ONNX nodes."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core.context import MODEL
from driftcal.core.maps.context_map import LEAST_SLOPE, MAX_SHIFT, MAX_SPAN, ContextMap, Term
from driftcal.core.names import UNNAMED
from driftcal.export.pieces import is_writable, terms_of
from driftcal.integrations.onnx import curves
from driftcal.integrations.onnx.graph import Graph


def with_context(
    graph: Graph, frozen: ContextMap, scores: str, sources: Mapping[str, str]
) -> tuple[str, str]:
    """Whether each row is valid, and its forecasts. `sources` names each column's tensor."""
    op, is_binary = graph.op, frozen.inputs == "binary"
    names = [name for name in dict.fromkeys([UNNAMED, *frozen.models]) if is_writable(name)]
    version = graph.index_of(sources[MODEL], names) if MODEL in sources else graph.constant([0])
    meant = [frozen.meant_by(name) for name in names]
    versions = [*map(frozen.version, meant), frozen.version(None)]

    def pick(table: ArrayLike, places: str) -> str:
        """Rows of a table, without its axis of classes if the map is binary."""
        return op("Gather", np.reshape(table, -1) if is_binary else table, places)

    level = pick([v.level for v in versions], version)
    shift, slope = level, graph.constant(0.0)
    for term in terms_of(frozen, sources):
        entry = _entry(graph, term, sources, version, meant)
        shift = op("Add", shift, pick(np.pad(term.shifts, ((0, 1), (0, 0))), entry))
        if term.slopes.any():
            slope = op("Add", slope, pick(np.append(term.slopes, 0.0), entry))

    which = pick([[v.curve] for v in versions], version)
    if is_binary:
        is_valid = graph.within(scores, 0.0, 1.0)
        p = curves.scaled_odds(graph, scores, pick([float(v.odds) for v in versions], version))
        c, *others = (curves.binary(graph, curve, p) for curve in frozen.curves)
    else:
        each = [curves.multiclass(graph, curve, scores) for curve in frozen.curves]
        (is_valid, *_), (c, *others) = zip(*each, strict=True)
    for place, other in enumerate(others, 1):
        c = op("Where", op("Equal", which, place), other, c)

    if is_binary:
        span = op("Add", curves.logit(graph, c), op("Sub", level, float(frozen.centre)))
        tilt = op("Mul", op("Max", slope, LEAST_SLOPE), graph.clip(span, -MAX_SPAN, MAX_SPAN))
        shift = op("Add", shift, tilt)
    elif frozen.n_classes is None:  # Until the classes are known, there is nothing to add.
        return is_valid, c
    odds = op("Exp", graph.clip(shift, -MAX_SHIFT, MAX_SHIFT))
    if is_binary:
        q = curves.scaled_odds(graph, c, odds)
        for bound, factor in zip(("Max", "Min"), frozen.limits or (), strict=False):
            q = op(bound, q, curves.scaled_odds(graph, scores, graph.constant(factor)))
        return is_valid, q
    return is_valid, curves.normalised(graph, op("Mul", c, odds))


def _entry(
    graph: Graph, term: Term, sources: Mapping[str, str], version: str, meant: list[str]
) -> str:
    """Each row's index in a term, or one past the last. Column codes form a mixed-radix key."""
    op, digits, keys, base = graph.op, [], np.zeros(term.slopes.size, np.int64), 1
    for name, edges, values in zip(term.columns, term.edges, term.keys, strict=True):
        known = list(dict.fromkeys(values))
        code_of = {value: code for code, value in enumerate(known)}
        if name == MODEL:
            codes = op("Gather", [code_of.get(v, len(known)) for v in [*meant, None]], version)
        elif edges is None:
            codes = graph.index_of(sources[name], known)
        else:
            by_bin = np.array([code_of.get(b, len(known)) for b in range(len(edges) + 2)])
            (codes,) = graph.look_up(sources[name], np.array([-np.inf, *edges]), by_bin[1:])
            codes = op("Where", graph.within(sources[name], -np.inf, np.inf), codes, by_bin[0])
        digits.append(op("Mul", codes, base))
        keys += base * np.array([code_of[value] for value in values])
        base *= len(known) + 1
    return graph.index_of(reduce(lambda a, b: op("Add", a, b), digits), keys.tolist())
