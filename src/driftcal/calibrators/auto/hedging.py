"""Shrinking the fitted mix when it has shown little gain, or when outcomes are late and bursty.

Shares fitted to noise always seem to gain a nat or two, and with late outcomes they stay in use
long after. So until the gain is more than chance explains, most of the forecast is the raw score.

While every outcome has been the same, nothing shows whether the other kind will come singly or in
a flood, which would go unanswered for a whole delay. So until a few have come, the gain must also
outweigh what that would cost: about a nat for each row of the delay.

When outcomes come in runs, rows are far from independent, and a few delays' worth of them can make
a poor expert look certain to win. So some of the forecast is handed to a fixed set of steady
learners: more when the errors are bursty, and less as the stream grows long beside the delay.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.mixing import IDENTITY, Mix, gain
from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.types import Floats

RUN = 100.0
"""Errors are summed over about this many events, to see whether they come in runs."""

_CHANCE_GAIN = 4.0  # In nats. Chance seldom gives more.
_LEAST_TRUST = 0.2
_FEW_OUTCOMES = 3.0
_BURSTY = 3.0  # Run sums with less than this many times their expected square are taken as noise.

_TOTALS = np.dtype([("run_variance", "f8"), ("observed", "f8"), ("expected", "f8")])


class Hedge(NamedTuple):
    """The shares that forecasts use, and the measure of burstiness behind them."""

    issued_shares: Floats
    run_errors: Floats  # A fading sum of outcome - forecast, for each class.
    totals: NDArray[np.void]
    outcomes_seen: Floats  # The weight of each class so far.


def new_hedge(shares: Floats, n_classes: int) -> Hedge:
    """The hedge before any row."""
    totals, outcomes_seen = np.zeros(1, _TOTALS), np.zeros(max(n_classes, 2))
    return Hedge(shares.copy(), np.zeros(n_classes), totals, outcomes_seen)


@loop_kernel
def note_errors(hedge: Hedge, errors: Floats, variance: float, weight: float, kept: float) -> None:
    """Add one step's summed errors, whose variance would be `variance` for independent rows."""
    totals, run_kept, squared = hedge.totals[0], math.exp(-weight / RUN), 0.0
    for k in range(errors.size):
        hedge.run_errors[k] = run_kept * hedge.run_errors[k] + errors[k]
        squared += hedge.run_errors[k] * hedge.run_errors[k]
    totals["run_variance"] = run_kept * run_kept * totals["run_variance"] + variance
    totals["observed"] = kept * totals["observed"] + weight * squared
    totals["expected"] = kept * totals["expected"] + weight * totals["run_variance"]


@formula
def burstiness_of(hedge: Hedge) -> float:
    """The share of the variance in running sums of the errors that chance does not explain."""
    totals = hedge.totals[0]
    noise = _BURSTY * (totals["expected"] + 2 * RUN)
    return float(1.0 - noise / max(totals["observed"], noise))


@loop_kernel
def blend(
    hedge: Hedge, mix: Mix, steady: Floats, patience: float, delay: float, rows_seen: int
) -> None:
    """issued = (1 - h)·(trust·fitted + (1 - trust)·identity) + h·steady.

    h is burstiness × lateness, each from 0 to 1, and trust rises to 1 with the mix's gain. Lateness
    has fallen to a half once the stream is `patience` delays long.
    """
    seen = commonest = 0.0
    for weight in hedge.outcomes_seen:
        seen, commonest = seen + weight, max(commonest, weight)
    at_stake = _CHANCE_GAIN + delay / (1.0 + ((seen - commonest) / _FEW_OUTCOMES) ** 2)
    trust = 1.0 - (1.0 - _LEAST_TRUST) / (1.0 + (gain(mix) / at_stake) ** 2)
    hedged = burstiness_of(hedge) * (patience * delay / (patience * delay + rows_seen))
    for expert in range(steady.size):
        trusted = trust * mix.shares[expert] + (1.0 - trust) * (expert == IDENTITY)
        hedge.issued_shares[expert] = (1.0 - hedged) * trusted + hedged * steady[expert]
