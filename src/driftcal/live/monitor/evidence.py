"""What the reports so far say of some forecasts, with no bias at any age.

With a share F_k of class k due, a forecast q has a surprise whose mean is told·(truth - q):

    only positives are reported:  told = F₁                     surprise = y - F₁·q
    every class is reported:      told = r·(1 - r) / q·(1 - q)  surprise = y - r

where r_k ∝ F_k·q_k is the chance of class k among the reported, and a silent row tells nothing.
"""

from typing import Any

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.rows import SILENT
from driftcal.live.monitor.steps import Evidence


def early_evidence(
    forecasts: Floats, outcomes: Floats, due: Floats, is_negative: bool, is_timed: Any = False
) -> tuple[Floats, Floats]:
    """The events that each row is worth, and its surprise. `due` has a column for each class.

    A row that `is_timed` is told what it should be by now, heard or not. That holds for any error.
    """
    if is_negative:
        return due[:, 1:].copy(), outcomes.clip(0)[:, None] - due[:, 1:] * forecasts
    q, is_heard = forecasts.clip(1e-12, 1 - 1e-12), (outcomes != SILENT)[:, None]
    if q.shape[1] == 1:
        seen, own, others = outcomes[:, None], due[:, 1:] * q, due[:, :1] * (1 - q)
    else:
        seen, own = outcomes[:, None] == np.arange(q.shape[1]), due * q
        others = (own.sum(axis=1, keepdims=True) - own).clip(0)
    total = own + others + 1e-100
    exposure = np.where(is_timed, 1.0, is_heard / total)
    return exposure * own * others / (total * q * (1 - q)), is_heard * (seen - own / total)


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
    exposure, surprise = (each * weights[:, None] for each in both.swapaxes(0, 1))
    arrays = times, sampling, forecasts, exposure, surprise
    return Evidence(steps, *(np.ascontiguousarray(each, float) for each in arrays))
