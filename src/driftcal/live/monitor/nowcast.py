"""Nowcasts: the outcomes that open forecasts will have, from the posterior and the exposure.

An unreported row is of class k with probability proportional to q_k·(1 - F_k), where q is what the
map now forecasts for it and F is the share of reports expected by now. An interval combines three
errors: in the log-odds of q, in F, and sampling noise. A suspected outage widens the first two.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.timing import SPEED_NOISE
from driftcal.live.ledger.rows import SILENT
from driftcal.live.model.level import JUMP_VARIANCE, MOST_HAZARD
from driftcal.live.monitor.evidence import early_evidence
from driftcal.live.monitor.history import NOISE, NOISE_REPORTED, REPORTED, WEIGHT
from driftcal.live.monitor.periods import UNREPORTED, Progress
from driftcal.metrics.intervals import Estimate, Z

_UNKNOWN_VARIANCE = 1.0  # In log-odds, while the delays are not known.
_SHIFT_NOISE = 0.4  # The further error in the log of the hazards, while the delays are unusual.
_ERRORS = np.linspace(-4, 4, 161)


class Pending(NamedTuple):
    """Some open ledger rows: their weights, and the latest map's forecasts and variance."""

    rows: Ints
    weights: Floats
    forecasts: Floats
    variance: Floats
    progress: Progress


class Chances(NamedTuple):
    """Each row's probability of one class, and the same with each error at either extreme."""

    value: Floats
    ends: Floats  # By error, low or high, and row.


def chances_of(pending: Pending, k: int, is_negative: bool, has_delay_shift: bool) -> Chances:
    """The probability of class k for each row, given that it is still unreported."""
    _, weights, forecasts, _, progress = pending
    table = np.column_stack([1 - forecasts, forecasts]) if forecasts.shape[1] == 1 else forecasts
    due, is_unsure, column = (
        progress.due.clip(0, 1),
        progress.is_unsure,
        k + (forecasts.shape[1] == 1),
    )
    hazard_error = np.sqrt(
        progress.variance / (1.1 - due) ** 2 + (SPEED_NOISE + _SHIFT_NOISE * has_delay_shift) ** 2
    )
    own = due[:, column]
    error, variance = _shared_error(
        pending, k, own, hazard_error[:, column] * (1 - own), is_negative
    )
    unknown = (JUMP_VARIANCE if progress.is_known else _UNKNOWN_VARIANCE) * is_unsure
    width, is_own = Z * np.sqrt(variance + unknown), np.arange(table.shape[1]) == column
    reported = weights[is_unsure] @ (
        np.ceil(progress.outcomes[is_unsure, None]) == np.arange(is_own.size)
    )
    n_unsure = weights @ is_unsure + 1e-300
    n_silent = max(n_unsure - reported.sum(), 0.0)

    def chance(shift: Floats, speed_error: float) -> Floats:
        """With the class's hazard of a report raised, and the others' lowered."""
        q = table * np.exp(np.outer(error + shift, is_own))
        q /= q.sum(axis=1, keepdims=True)
        silent = (1 - due) ** np.exp(speed_error * hazard_error * np.where(is_own, 1, -1))
        # With unknown delays, the unreported rows lie between a random sample and all the outcomes
        # that were forecast but not reported. The more rows there are, the nearer to the second.
        implied = (1 - reported / (weights[is_unsure] @ q[is_unsure] + 1e-300)).clip(0)
        silent[is_unsure] = (implied + 1e-9) ** (
            n_silent / n_unsure if speed_error == 0 else speed_error > 0
        )
        q *= silent + 1e-9
        result: Floats = q[:, column] / q.sum(axis=1)
        return result

    none = np.zeros(width.size)
    ends = [[chance(-width, 0), chance(width, 0)], [chance(none, Z), chance(none, -Z)]]
    return Chances(chance(none, 0), np.array(ends))


def _shared_error(
    pending: Pending, k: int, due: Floats, hazard_error: Floats, is_negative: bool
) -> tuple[float, float]:
    """The posterior mean and variance of the error that these rows share, in log-odds.

    They may have met a change that the rest of the stream has not. Their reports are weighted by
    the share of outcomes still to come, and the interval always includes the map's own forecast.
    """
    _, weights, forecasts, variance, progress = pending
    q = forecasts[:, k].clip(1e-9, 1 - 1e-9)
    effective, residual = early_evidence(
        forecasts, progress.outcomes, progress.due, is_negative, True
    )
    relevance, size = weights * ~progress.is_unsure * (1 - due), effective[:, k] * q * (1 - q)
    prior = float(np.average(variance[:, k], weights=weights * q * (1 - q)))
    if (information := relevance @ size) <= 0:
        return 0.0, prior
    rate = np.average(q, weights=relevance * size)
    odds = np.exp(_ERRORS)
    means = (odds - 1) / (1 + rate * (odds - 1))  # Of the residual over the information.
    noise = (
        (relevance * (1 - due) * progress.sampling) @ size / information**2 * (1 + means).clip(0.2)
    )
    noise += (relevance * size @ hazard_error / information * (1 + means)) ** 2
    densities = [_normal_density(_ERRORS, prior + jump) for jump in (0.0, JUMP_VARIANCE)]
    chances = (1 - MOST_HAZARD) * densities[0] + MOST_HAZARD * densities[1]
    chances *= _normal_density(relevance @ residual[:, k] / information - means, noise) + 1e-300
    mean = float(np.average(_ERRORS, weights=chances))
    spread = float(np.average((_ERRORS - mean) ** 2, weights=chances))
    return mean, max(spread, prior) + (mean / Z) ** 2


def _normal_density(x: Floats, variance: Floats | float) -> Floats:
    density: Floats = np.exp(-(x**2) / variance / 2) / np.sqrt(variance)
    return density


def nowcast(sums: Floats, pending: Pending | None, chances: Chances | None) -> Estimate:
    """The final rate of forecasts with these sums, of which some open ones are `pending`."""
    weight, reported, silent = sums[WEIGHT], sums[REPORTED], sums[UNREPORTED]
    if weight <= 0:
        return Estimate(math.nan, 0.0, 1.0)
    coming, margins = 0.0, np.zeros(2)
    if silent > 0 and pending and chances:
        coming, margins = to_come(pending, chances, silent, sums[NOISE] / weight)
    # Sampling adds variance even to closed forecasts. One pseudo-observation is added at each end.
    rate, others = min((reported + coming) / weight, 1.0), max(sums[NOISE] - weight, 0.0)
    positive = min(max(sums[NOISE_REPORTED] - reported, 0.0) + others * coming / weight, others)
    noise = positive * (1 - rate) ** 2 + (others - positive) * rate**2
    noise += (others / weight) ** 2 * np.array([rate, 1 - rate])
    below, above = np.sqrt(margins + Z**2 * noise) / weight
    return Estimate(float(rate), float(max(rate - below, 0)), float(min(rate + above, 1)))


def to_come(
    pending: Pending, chances: Chances, silent: float, design: float
) -> tuple[float, Floats]:
    """The count among unreported rows of this weight, and the squares of its two margins."""
    shares = pending.weights * pending.progress.to_come * (pending.progress.outcomes == SILENT)
    shares *= silent / shares.sum()
    coming = float(shares @ chances.value)
    moves = chances.ends @ shares - coming
    margins = (np.array([moves.min(axis=1).clip(None, 0), moves.max(axis=1).clip(0)]) ** 2).sum(1)
    margins += _count_margins(coming, silent, design) ** 2
    return coming, np.minimum(margins, np.array([coming, silent - coming]) ** 2)


def _count_margins(mean: float, most: float, design: float) -> Floats:
    """The 95% margins below and above a count. A gamma has the skew of a small count."""
    rarer = max(min(mean, most - mean), 0.0) / design
    ends = gammaincinv(rarer + np.array([1e-9, 1.0]), [0.025, 0.975])
    margins: Floats = np.maximum(np.abs(ends - rarer), Z * math.sqrt(rarer))  # Near half, no skew.
    margins *= design * math.sqrt(1 - rarer * design / most)
    return margins if mean <= most / 2 else margins[::-1]
