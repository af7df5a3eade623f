"""A map's correction as a product of factors. The curve's is whatever the others leave."""

from collections.abc import Callable
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.types import Floats, Inputs

_OWN = ("curve", "level", "limit")
_EDGE = 1e-12  # A score of 0 or 1 has no odds to multiply.


def factors_of(
    inputs: Inputs,
    scores: Any,
    correct: Callable[[Floats], tuple[Floats, dict[str, Floats]]],
    n_classes: int | None = None,
) -> dict[str, Any]:
    """See `FrozenMap.explain`. `correct` gives forecasts, and the logs of the other factors."""
    if inputs == "binary":
        table = checks.check_scores(scores, "p").clip(_EDGE, 1 - _EDGE)
        forecasts, parts = correct(table)
        whole = log_odds(forecasts) - log_odds(table)
    else:
        odds = np.exp(checks.check_logits(scores, "p", inputs, n_classes))
        forecasts, parts = correct(checks.as_floats(scores, "p").reshape(odds.shape))
        whole = _logs(forecasts) - _logs(odds / odds.sum(axis=1, keepdims=True))
    parts = {"curve": whole - sum(parts.values())} | parts
    factors = {name: np.exp(v[:, 0] if inputs == "binary" else v) for name, v in parts.items()}
    is_lone = np.ndim(scores) == (inputs != "binary")
    return {name: own[0].tolist() if is_lone else own for name, own in factors.items()}


def name_of(columns: list[str]) -> str:
    """The key of a column's factor, or of a pair's."""
    name = " × ".join(sorted(columns))
    return f"{name} (context)" if name in _OWN else name


def log_odds(p: Floats) -> Floats:
    """As one column."""
    return _logs(p[:, None]) - _logs(1 - p[:, None])


def _logs(p: Floats) -> Floats:
    logs: Floats = np.log(p.clip(1e-300))
    return logs
