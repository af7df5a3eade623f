"""The rate that some forecasts will have, once all of their outcomes are in.

Each period has an error e, as a multiple of q·(1 - q), which its reports so far measure. The count
to come is what the forecasts expect, plus e for the share that is still hidden, plus chance. The
errors are a Gaussian process: a level, a random walk, noise of each period's own and perhaps one
step. Its scales and the step's place are summed out, each by how well it fits the recent periods.
"""

import itertools
import math

import numpy as np
from scipy.special import gammaincinv, softmax

from driftcal.core.types import Floats
from driftcal.live.monitor.history import NOISE, RAW, REPORTED, WEIGHT
from driftcal.live.monitor.outlook import SILENCE, SURPRISE, TOLD, UNSURE, Outlook
from driftcal.metrics import Estimate

_PERIODS = 64  # How many of the latest are fitted, if no more are open.
_WALKS = (0.03, 0.15, 0.5)  # Standard deviations over a window.
_NOISES = (0.0, 0.1, 0.3, 0.8)
_STEP, _STEPS_A_WINDOW, _MOST_STEPS = 0.7, 0.2, 24


def nowcast(outlook: Outlook, k: int, window: int, known: float) -> Estimate:
    """For the chosen forecasts. `known` is how many outcomes the delays were learned from."""
    chosen = outlook.chosen[:, k].T
    total = chosen.sum(axis=1)
    weight, reported, silent = total[WEIGHT], total[REPORTED], total[SILENCE]
    if weight <= 0:
        return Estimate(math.nan, 0.0, 1.0)
    rate, hidden = min(reported / weight, 1.0), np.maximum(chosen[WEIGHT] - chosen[TOLD], 0.0)
    coming, variance = total[RAW] + total[SURPRISE] - reported, 0.0
    if silent > 0 and hidden.any():
        more, variance = errors_of(outlook, k, hidden, window, known)
        coming += more
    coming = min(max(coming, 0.0), silent)
    # Sampled or unheard outcomes leave doubt even about forecasts that are finished.
    sampling = (total[NOISE] - weight) * (share := (reported + coming) / weight) * (1 - share)
    margin = 1.96 * (math.sqrt(variance + max(sampling, 0.0)) - math.sqrt(variance))
    low = high = coming
    if variance:
        mean = max(coming, math.sqrt(variance) / 2)  # A gamma has the skew of a count.
        low, high = gammaincinv(mean**2 / variance, [0.025, 0.975]) * variance / mean
        low, high = max(min(low - 0.5, coming), 0.0), min(max(high + 0.5, coming), silent)
    if unsure := min(total[UNSURE], silent):
        low, high = max(low - unsure, 0.0), min(high + unsure, silent)
    ends = np.clip(rate + np.array([coming, low - margin, high + margin]) / weight, 0, 1)
    return Estimate(*ends.tolist())


def errors_of(
    outlook: Outlook, k: int, hidden: Floats, window: int, known: float
) -> tuple[float, float]:
    """What the errors add to the count in these hidden events, and that count's variance."""
    used = np.flatnonzero(outlook.sums[:, k, WEIGHT] > 0)
    used = used[min(max(used.size - _PERIODS, 0), int((hidden[used] > 0).argmax())) :]
    sums, hidden = outlook.sums[used, k].T, hidden[used]
    times = (outlook.spans[used].mean(axis=1) - outlook.spans[used[0], 0]) / window
    base = (sums[RAW] / sums[WEIGHT]).clip(1e-9, 1 - 1e-9)
    unit, design = base * (1 - base), sums[NOISE] / sums[WEIGHT]
    told = np.maximum(sums[TOLD], 1e-6 * sums[WEIGHT])
    measured, stakes = sums[SURPRISE] / (told * unit), hidden * unit
    priors, log_chances = _priors(times, int((hidden > 0).argmax()))
    # An error in the delays moves all young periods together.
    slip = np.sqrt((sums[WEIGHT] / told - 1).clip(0) / known)
    rate = np.clip(base + unit * sums[SURPRISE].sum() / ((told * unit).sum() + 1), base / 8, None)
    for _ in range(2):  # Chance depends on the rates, which the first pass finds.
        spread = (rate * (1 - rate)).clip(unit / 8)
        shared = slip * spread / unit
        noise = np.diag(design * spread / (told * unit**2))
        noise += np.outer(shared, shared) * np.exp(-4 * np.abs(times[:, None] - times))
        covariances, leverage = priors + noise, priors @ stakes
        solved = np.linalg.solve(covariances, np.stack(np.broadcast_arrays(measured, leverage), -1))
        fits = solved[..., 0] @ measured + np.linalg.slogdet(covariances)[1]
        chances = softmax(log_chances - fits / 2)
        rate = (base + unit * np.einsum("h,hij,hj->i", chances, priors, solved[..., 0])).clip(0, 1)
    means = (leverage * solved[..., 0]).sum(axis=1)
    variances = (leverage * (stakes - solved[..., 1])).sum(axis=1)
    mean, chance = chances @ means, hidden @ (design * (rate * (1 - rate)).clip(unit / 8))
    return float(mean), float(chances @ (variances.clip(0) + (means - mean) ** 2) + chance)


def _priors(times: Floats, first_open: int) -> tuple[Floats, Floats]:
    """The covariance of the errors under each hypothesis, and its log chance."""
    walk, own = np.minimum.outer(times, times), np.eye(times.size)
    priors = [4.0 + w**2 * walk + n**2 * own for w, n in itertools.product(_WALKS, _NOISES)]
    chances = [(4.0 if i == 0 else 1.0) / (len(priors) + 3) for i in range(len(priors))]
    first = max(first_open, 1)
    steps = np.unique(np.linspace(first, times.size - 1, _MOST_STEPS).astype(int))
    for step in steps if first < times.size else ():
        is_after = np.arange(times.size) >= step
        priors.append(priors[0] + _STEP**2 * np.outer(is_after, is_after))
        chances.append(_STEPS_A_WINDOW * min(times[-1] - times[first - 1], 2) / steps.size)
    return np.array(priors), np.log(chances)
