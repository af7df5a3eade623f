"""Test vectors: a JSON map, with the forecasts that a port of it must give."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from driftcal.core.context import MODEL
from driftcal.core.maps.context_map import ContextMap, Term
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap

TOLERANCE = 1e-9

_ENTRIES = 20  # Of each term.
_UNSEEN = "a name that the map lacks"
_SPREADS = (0.3, 3.0, 30.0)  # In log-odds: the middle, the tails, and beyond every bend.


def vectors_of(frozen: FrozenMap) -> str:
    """JSON with the `map`, a `tolerance`, and `cases` that reach every branch of its formula."""
    rng = np.random.default_rng(0)
    scores = _scores_for(frozen, rng)
    cases: list[dict[str, Any]] = [{"score": score} for score in scores]
    if isinstance(frozen, ContextMap):
        for given in _contexts_for(frozen, rng):
            cases.append({"score": scores[rng.integers(len(scores))], **given})
    for case in cases:
        given = {key: value for key, value in case.items() if key != "score"}
        case["forecast"] = np.asarray(frozen.calibrate(case["score"], **given)).tolist()
    return json.dumps({"map": json.loads(frozen.to_json()), "tolerance": TOLERANCE, "cases": cases})


def _scores_for(frozen: FrozenMap, rng: np.random.Generator) -> list[Any]:
    inner = frozen.then if isinstance(frozen, MarginMap) else frozen
    width = 1 if frozen.inputs == "binary" else getattr(inner, "n_classes", None) or 3
    z = rng.normal(size=(60, width)) * np.resize(_SPREADS, 60)[:, None]
    if isinstance(frozen, MarginMap):
        z = frozen.scale.centre + frozen.scale.scale * z
    elif frozen.inputs == "binary":  # Round scores fall on the edges of buckets.
        z = np.append(expit(z), np.arange(101) / 100)[:, None]
    elif frozen.inputs == "probabilities":
        z = np.vstack([softmax(z, axis=1), np.eye(1, width)])
    scores: list[Any] = (z[:, 0] if width == 1 else z).tolist()
    return scores


def _contexts_for(frozen: ContextMap, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Each version; missing and unseen values; and entries, alone and then piled on one another."""
    yield from ({MODEL: name} for name in (*frozen.models, _UNSEEN))
    yield {"context": dict.fromkeys(frozen.columns)}
    yield {"context": {c: _UNSEEN for c, kind in frozen.columns.items() if kind == "category"}}
    piled: dict[str, Any] = {}
    for term in frozen.terms:
        for entry in rng.permutation(term.slopes.size)[:_ENTRIES]:
            piled |= (alone := _values_of(term, entry))
            for values in (alone, piled):
                context = {name: value for name, value in values.items() if name != MODEL}
                yield {"context": context, MODEL: values.get(MODEL)}


def _values_of(term: Term, entry: int) -> dict[str, Any]:
    """A number is put on the lower edge of its bin, where a port is likeliest to slip."""
    values = {}
    for name, edges, keys in zip(term.columns, term.edges, term.keys, strict=True):
        if edges is None:
            values[name] = keys[entry] or None
        else:
            lowest = edges[0] - abs(edges[0]) - 1.0 if edges else 0.0
            values[name] = [None, lowest, *edges][keys[entry]]
    return values
