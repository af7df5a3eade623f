"""A proper score's decomposition into miscalibration, discrimination and uncertainty."""

from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.isotonic import fit_isotonic
from driftcal.core.types import Floats
from driftcal.metrics.rows import mean_of, rows_to_score
from driftcal.metrics.scores import brier_score, log_loss

Score = Literal["brier", "log_loss"]


class Decomposition(NamedTuple):
    """score = miscalibration - discrimination + uncertainty."""

    miscalibration: float  # What the best increasing map, fitted in hindsight, would remove.
    discrimination: float  # What the forecasts, so mapped, gain on the base rate.
    uncertainty: float  # The score of always forecasting the base rate.
    score: float


def decompose(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    score: Score = "brier",
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Decomposition:
    """Split a binary score by isotonic regression (Dimitriadis, Gneiting and Jordan, 2021).

    >>> [round(part, 4) for part in decompose([0, 1], [0.4, 0.6])]
    [0.16, 0.25, 0.25, 0.16]
    """
    checks.check_choice(score, "score", get_args(Score))
    metric = brier_score if score == "brier" else log_loss
    (outcomes, forecasts, weights), _ = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index
    )
    _, fitted, totals = fit_isotonic(forecasts, outcomes, weights)
    steps = np.flatnonzero(np.diff(fitted, prepend=-1))
    rates, shares = fitted[steps], np.add.reduceat(totals, steps) / totals.sum()

    def base_rate(like: Floats) -> Floats:
        return np.full(like.size, min(mean_of(outcomes, weights), 1.0))

    # The outcomes on a step of the fit average to its rate, so the rate can stand in for them.
    gain = metric(rates, base_rate(rates), shares) - metric(rates, rates, shares)
    counts = weights if weights.size else None
    uncertainty, total = (metric(outcomes, q, counts) for q in (base_rate(outcomes), forecasts))
    return Decomposition(max(total - uncertainty + gain, 0.0), max(gain, 0.0), uncertainty, total)
