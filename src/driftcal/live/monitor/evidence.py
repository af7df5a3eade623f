"""Unbiased evidence about forecasts whose outcomes are only partly reported.

With a share F_k of class k reported by now, a forecast q has a residual of mean w·(truth - q):

    only positives are reported:  w = F₁                     residual = y - F₁·q
    every class is reported:      w = r·(1 - r) / q·(1 - q)  residual = y - r

where w is the row's effective weight, and r_k ∝ F_k·q_k is the probability of class k among the
reported rows. In the second case an unreported row has no weight.
"""

from typing import Any

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.rows import SILENT
from driftcal.live.monitor.steps import Evidence


def early_evidence(
    forecasts: Floats, outcomes: Floats, due: Floats, is_negative: bool, is_timed: Any = False
) -> tuple[Floats, Floats]:
    """Each row's effective weight and residual. `due` has a column for each class.

    A row that `is_timed` gets its expected weight, whether it has been reported or not.
    """
    if is_negative:
        return due[:, 1:].copy(), outcomes.clip(0)[:, None] - due[:, 1:] * forecasts
    q, is_reported = forecasts.clip(1e-12, 1 - 1e-12), (outcomes != SILENT)[:, None]
    if q.shape[1] == 1:
        seen, own, others = outcomes[:, None], due[:, 1:] * q, due[:, :1] * (1 - q)
    else:
        seen, own = outcomes[:, None] == np.arange(q.shape[1]), due * q
        others = (own.sum(axis=1, keepdims=True) - own).clip(0)
    total = own + others + 1e-100
    exposure = np.where(is_timed, 1.0, is_reported / total)
    return exposure * own * others / (total * q * (1 - q)), is_reported * (seen - own / total)


def evidence_of(
    steps: Ints,
    times: Any,
    sampling: Floats,
    forecasts: Floats,
    outcomes: Floats,
    weights: Floats,
    due: Floats,
    is_negative: bool,
) -> Evidence:
    """Weighted rows as the tests take them. `forecasts` are the scores, and then those served."""
    both = np.array([early_evidence(q, outcomes, due, is_negative) for q in forecasts])
    exposure, residual = (each * weights[:, None] for each in both.swapaxes(0, 1))
    arrays = times, sampling, forecasts, exposure, residual
    return Evidence(steps, *(np.ascontiguousarray(each, float) for each in arrays))
