"""Active sampling: chooses which open forecasts to label, and records their propensities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.ledger import ANY_VERSION, Ledger
from driftcal.live.ledger.rows import SILENT

_LEAST_SHARE = 0.1  # Of the budget is spread evenly, in case the forecasts are wrong.


def draw_for_labelling(ledger: Ledger, keys: Ints, budget: int) -> Ints:
    """The positions in `keys` of the forecasts to label. See `LiveCalibrator.select`."""
    rows = ledger.find(keys, ANY_VERSION)
    if (rows < 0).any():
        advice = "issue it first, within the window"
        raise ValueError(f"ids[{rows.argmin()}] has no open forecast: {advice}")
    facts = ledger.rows[rows]
    firsts = np.unique(rows, return_index=True)[1]
    eligible: Ints = firsts[((facts["outcome"] == SILENT) & (facts["propensity"] > 0))[firsts]]
    if not eligible.size:
        return eligible
    chances = _inclusion_probabilities(ledger.served[rows[eligible]], budget)
    seed = [ledger.count.issued, *keys[eligible[0]].view(np.uint64)]
    is_drawn = _systematic_sample(chances, seed)
    ledger.decide(keys[eligible], facts["propensity"][eligible] * chances * is_drawn)
    return np.sort(eligible[is_drawn])


def _inclusion_probabilities(forecasts: Floats, budget: int) -> Floats:
    """Neyman's allocation: in proportion to each outcome's standard deviation, up to 1."""
    q = forecasts.max(axis=1)
    spread = np.sqrt(q * (1 - q))
    sizes = spread + _LEAST_SHARE * spread.mean() + 1e-9
    if budget >= sizes.size:
        return np.ones(sizes.size)
    falling = np.sort(sizes)[::-1]
    scales = (budget - np.arange(sizes.size)) / falling[::-1].cumsum()[::-1]
    chances: Floats = (sizes * scales[(scales * falling <= 1).argmax()]).clip(0, 1)
    return chances


def _systematic_sample(chances: Floats, seed: list[Any]) -> NDArray[np.bool_]:
    """Systematic sampling in a random order: exactly as many as the chances add up to."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(chances.size)
    is_drawn = np.empty(chances.size, bool)
    marks = np.floor(chances[order].cumsum().round(9) + generator.random())
    is_drawn[order] = np.diff(marks, prepend=0) > 0
    return is_drawn
