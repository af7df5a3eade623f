"""A map's correction as a product of factors.

Each factor is read off the map's own formula, so none depends on the order of the columns. Where a
bound cuts a sum short, its terms are all scaled alike.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from driftcal.core import checks, folding
from driftcal.core.context import MODEL
from driftcal.core.context_map import LEAST_SLOPE, MAX_SHIFT, MAX_SPAN, ContextMap
from driftcal.core.frozen import FrozenMap
from driftcal.core.types import Floats

_OWN = ("curve", "level", "limit")
_EDGE = 1e-12  # A score of 0 or 1 has no odds to multiply.


def explain(
    frozen: FrozenMap, scores: Any, context: Any, segment: Any, model: Any
) -> dict[str, Any]:
    """See `FrozenMap.explain`."""
    is_binary = frozen.inputs == "binary"
    if is_binary:
        table = checks.check_scores(scores, "p").clip(_EDGE, 1 - _EDGE)
        given = _log_odds(table)
    else:
        logits = checks.check_logits(scores, "p", frozen.inputs, getattr(frozen, "n_classes", None))  # type: ignore[arg-type]
        table, given = (
            checks.as_floats(scores, "p").reshape(logits.shape),
            _logs(softmax(logits, 1)),
        )
    logs = _log_odds if is_binary else _logs
    if isinstance(frozen, ContextMap):
        row = frozen._read(context, segment, model, len(table))
        parts = _parts(frozen, table, row) if is_binary or frozen.n_classes else {}
        final = logs(frozen._forecast_rows(table, row))
        if frozen.limits:
            parts["limit"] = final - logs(replace(frozen, limits=None)._forecast_rows(table, row))
    else:
        parts, final = {}, logs(frozen.calibrate(table))
    parts = {"curve": final - given - sum(parts.values())} | parts
    is_lone = np.ndim(scores) == (0 if is_binary else 1)
    factors = {name: np.exp(part[:, 0] if is_binary else part) for name, part in parts.items()}
    return {name: own[0].tolist() if is_lone else own for name, own in factors.items()}


def _parts(frozen: ContextMap, scores: Floats, row: Any) -> dict[str, Floats]:
    """All but the curve's, in logs. Another version's level counts against the newest's."""
    n, is_binary = len(scores), frozen.inputs == "binary"
    names = np.broadcast_to(np.array(row[MODEL], object), n)
    levels = np.array([frozen.version(name).level for name in names])
    level, curved, spans = np.array(frozen.version(None).level), np.zeros((n, 1)), np.zeros((n, 1))
    for name in dict.fromkeys(names) if is_binary else ():
        own, version = names == name, frozen.version(name)
        curve = frozen.curves[version.curve].calibrate
        after = _log_odds(curve(folding.scaled(scores[own], version.odds)))
        curved[own] = after - _log_odds(curve(scores[own]))
        spans[own] = (after + version.level - frozen.centre).clip(-MAX_SPAN, MAX_SPAN)
    shifts = {"level": level + 0 * levels, MODEL: levels - level}
    shifts |= {_name_of([column]): 0 * levels for column in sorted(frozen.columns)}
    slopes = {name: np.zeros((n, 1)) for name in shifts}
    for term in frozen.terms:
        if all(column in row for column in term.columns):
            entries, name = term.entries(row, n), _name_of(term.columns)
            shifts[name] = shifts.get(name, 0) + term.shifts[entries] * (entries >= 0)[:, None]
            slopes[name] = slopes.get(name, 0) + (term.slopes[entries] * (entries >= 0))[:, None]
    kept = LEAST_SLOPE / np.minimum(sum(slopes.values()), LEAST_SLOPE)
    parts = {name: shifts[name] + kept * slopes[name] * spans for name in shifts}
    kept = MAX_SHIFT / np.maximum(np.abs(sum(parts.values())), MAX_SHIFT)
    parts = {name: kept * part for name, part in parts.items()}
    return parts | {MODEL: parts[MODEL] + curved}


def _name_of(columns: list[str]) -> str:
    name = " × ".join(sorted(columns))
    return f"{name} (context)" if name in _OWN else name


def _log_odds(p: Floats) -> Floats:
    return _logs(p[:, None]) - _logs(1 - p[:, None])


def _logs(p: Floats) -> Floats:
    logs: Floats = np.log(p.clip(1e-300))
    return logs
