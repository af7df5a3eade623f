"""The effects of context: an online logistic regression with a term for each cell.

A cell keeps its information I = Σ q(1 - q) and its working response S = Σ (y - q + q(1 - q)·θ),
where q is the forecast with every term in it. Its lasting effect is the posterior mean

    θ = τ·S / (1 + τ·I).

Each group's prior variance τ follows the gradient of the loss of rows not yet learned, so a useless
column's falls to nothing. A single column also has a slope in the forecast's log-odds.

The same sums, fading at a few memories, give what the cell has lately done beyond that:

    recent = s / (I + λ + |s| / 3),  where s = S - I·w·θ.

For rare outcomes that is close to log(observed / expected), but it never passes 3. A plain Newton
step has no bound where a cell's positives come sooner than its forecasts fall due.

`stacking` weighs the recent effects, and gives the lasting ones their weight w. So where a long
spell of noise has made w small, the recent effects make up for it when a real effect comes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context_map import LEAST_SLOPE, MAX_SHIFT, MAX_SPAN
from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.mathematics import LOGIT_CLIP, exp, logit, scale_odds, sigmoid
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import share_of
from driftcal.live.evidence.cells import NO_CELL, CellsOfRows
from driftcal.live.table import Records

MEMORIES = np.array([1 / 24, 1 / 4, 2.0, 16.0])  # In windows.
_LAMBDAS = np.array([1.0, 1.5, 3.0, 6.0])
_LARGEST_RECENT = 3.0
# Some memories leave out the error that all cells share, which goes stale as the curve learns it.
_IS_RELATIVE = np.array([False, True, True, False])
N_MEMORIES = MEMORIES.size

# A cell's sums for each class: S and I for its level and for its slope, then for each memory.
# The place of `NO_CELL` has the recent sums of all rows.
SUM, INFORMATION, SLOPE_SUM, SLOPE_INFORMATION, RECENT_SUMS = range(5)
RECENT_INFORMATION = RECENT_SUMS + N_MEMORIES
N_SUMS = RECENT_INFORMATION + N_MEMORIES

PRIOR = np.dtype(
    [
        ("variance", "f8", 2),  # τ of the level and of the slope. 0 is no such term.
        ("curvature", "f8", 2),  # Of the loss in log τ.
        ("share", "f8"),  # Of the offset that keeps the mean forecast where it was.
        ("feature", "i8"),  # The first of its recent features, or 0 if it has none.
    ]
)

TILT, CENTRE = -2, -1
"""`centring` is an offset for each class, an offset to the slope, and where slopes pivot."""

_LEAST_VARIANCE, _MOST_VARIANCE = 1e-4, 2.0
NEGLIGIBLE = 3e-4  # A group with less variance than this is left out of forecasts.
_LEAST_CURVATURE = 0.6
_PLAIN = 16.0  # A squared z-score.
_MEMORY = 1500.0  # In information: about that many rare positives.
_WHOLE_VARIANCE = np.array([1.0, 0.1])
UNIT = 1 / 4096  # Features are kept with each open forecast, in two bytes each.


class Terms(NamedTuple):
    """What some rows' cells add up to."""

    features: Floats  # By class: the lasting effect, then the recent ones.
    slopes: Floats
    known: Floats  # By class: how well the row's cells are known, from 0 to 1.


@formula
def _gain(sums: Floats, term: int, variance: float) -> float:
    """The posterior variance of a cell's level (term 0) or slope (term 1)."""
    return float(variance / (1.0 + variance * sums[2 * term + 1]))


@formula
def _variance_of(sums: Floats, prior: np.void) -> float:
    """A group's τ, and more for a cell that is plainly unlike the rest: one bad merchant, say."""
    variance = float(prior["variance"][0])
    if prior["feature"]:
        excess = sums[SUM] * sums[SUM] - _PLAIN * (sums[INFORMATION] + 1.0)
        if excess > 0:
            variance += excess / (sums[INFORMATION] + 2.0) ** 2
    return variance


@formula
def _write_fades(fades: Floats, sums: Floats, age: float) -> None:
    """Row 0 is each memory's fade. Then for each class, the recent error that all cells share."""
    for m in range(N_MEMORIES):
        fades[0, m] = exp(-age / MEMORIES[m])
        for k in range(sums.shape[1]):
            information = sums[NO_CELL, k, RECENT_INFORMATION + m] + 1 / fades[0, m]
            fades[1 + k, m] = _IS_RELATIVE[m] * sums[NO_CELL, k, RECENT_SUMS + m] / information


@loop_kernel
def _add_terms(
    terms: Terms, cells: CellsOfRows, sums: Floats, priors: Records, fades: Floats, weights: Floats
) -> None:
    """Group by group, so that reading one row's cell overlaps with the next's."""
    for g, prior in enumerate(priors):
        first = prior["feature"]
        if not first and prior["variance"][0] <= NEGLIGIBLE:
            continue
        for row in range(len(cells)):
            cell = cells[row, g]
            for k in range(sums.shape[1] if cell != NO_CELL else 0):
                own = sums[cell, k]
                variance = _variance_of(own, prior)
                gain = _gain(own, 0, variance)
                effect = gain * own[SUM]
                if variance > NEGLIGIBLE:
                    terms.features[row, k, 0] += effect
                    terms.known[row, k] += prior["share"] * gain * own[INFORMATION]
                for m in range(N_MEMORIES if first else 0):
                    information = fades[0, m] * own[RECENT_INFORMATION + m]
                    usual = information * (weights[0] * effect + fades[1 + k, m])
                    surprise = fades[0, m] * own[RECENT_SUMS + m] - usual
                    evidence = information + _LAMBDAS[m] + abs(surprise) * (1 / _LARGEST_RECENT)
                    terms.features[row, k, first + m] += surprise / evidence
    for g, prior in enumerate(priors):
        for row in range(len(cells) if prior["variance"][1] > NEGLIGIBLE else 0):
            if cells[row, g] != NO_CELL:
                own = sums[cells[row, g], 0]
                terms.slopes[row] += own[SLOPE_SUM] * _gain(own, 1, prior["variance"][1])


@with_fixed_types
@kernel
def terms_of(
    cells: CellsOfRows, sums: Floats, priors: Records, age: float, weights: Floats
) -> Terms:
    """What some rows' cells hold, when the recent sums have grown for `age` windows."""
    n_rows, n_classes = len(cells), sums.shape[1]
    features = np.zeros((n_rows, n_classes, weights.size))
    terms = Terms(features, np.zeros(n_rows), np.zeros((n_rows, n_classes)))
    fades = np.empty((1 + n_classes, N_MEMORIES))
    _write_fades(fades, sums, age)
    _add_terms(terms, cells, sums, priors, fades, weights)
    return terms


@with_fixed_types
@kernel
def apply(
    forecasts: Floats,
    base: Floats,
    kept: NDArray[np.int16],
    cells: CellsOfRows,
    sums: Floats,
    priors: Records,
    age: float,
    level: Floats,
    weights: Floats,
    centring: Floats,
) -> None:
    """Turn the curve's forecasts into the final ones, as `ContextMap` does.

    Unless they are empty, `base` gets each one's log-odds before any effect, and `kept` its
    features in `UNIT`s. The first feature is the whole lasting effect, with slope and centring.
    """
    n_classes = forecasts.shape[1]
    features, slopes, known = terms_of(cells, sums, priors, age, weights)
    for row in range(len(forecasts)):
        total = 0.0
        for k in range(n_classes):
            q, own = forecasts[row, k], features[row, k]
            own[0] += known[row, k] * centring[k]
            shift = level[1] - level[0] if n_classes == 1 else level[k]
            z = shift + (logit(q) if n_classes == 1 else math.log(max(q, LOGIT_CLIP)))
            if n_classes == 1:
                slope = slopes[row] + known[row, 0] * centring[TILT]
                own[0] += _span_of(z, centring) * max(slope, LEAST_SLOPE / max(weights[0], 1e-9))
            shift += _weigh(own, weights)
            odds = exp(min(max(shift, -MAX_SHIFT), MAX_SHIFT))
            if shift:
                forecasts[row, k] = scale_odds(q, odds) if n_classes == 1 else q * odds
            total += forecasts[row, k]
            if len(base):
                base[row, k] = z
                for i in range(own.size):
                    kept[row, k, i] = min(max(own[i] * (1 / UNIT), -32_767.0), 32_767.0)
        for k in range(n_classes if n_classes > 1 else 0):
            forecasts[row, k] /= total


@loop_kernel
def _weigh(features: NDArray[Any], weights: Floats) -> float:
    total = 0.0
    for i in range(weights.size):
        total += weights[i] * features[i]
    return total


@formula
def _span_of(z: float, centring: Floats) -> float:
    """What slopes multiply, for a binary forecast's log-odds."""
    return float(min(max(z - centring[CENTRE], -MAX_SPAN), MAX_SPAN))


@with_fixed_types
@kernel
def spans_of(base: Floats, centring: Floats) -> Floats:
    """The same for a table. A multiclass stream has no slopes."""
    spans = np.zeros(len(base))
    for row in range(len(base) if base.shape[1] == 1 else 0):
        spans[row] = _span_of(base[row, 0], centring)
    return spans


@with_fixed_types
@kernel
def errors_of(
    rows: Ints,
    outcomes: Floats,
    shares: Floats,
    base: Floats,
    spans: Floats,
    weights: Floats,
    kept: NDArray[np.int16],
    whole: Floats,
    stack: Floats,
) -> tuple[Floats, Floats, Floats]:
    """For each row and class: its `kept` features, and its residual and variance under a stack."""
    n_classes = base.shape[1]
    features, q = np.empty((stack.size, rows.size * n_classes)), np.empty(n_classes)
    residuals, variances = np.empty(features.shape[1]), np.empty(features.shape[1])
    for i, row in enumerate(rows):
        for k in range(n_classes):
            for feature in range(stack.size):
                features[feature, i * n_classes + k] = kept[row, k, feature] * UNIT
            q[k] = base[i, k] + UNIT * _weigh(kept[row, k], stack)
            q[k] += _shared(whole[k], 0) + spans[i] * _shared(whole[k], 1)
        _to_chances(q)
        for k in range(n_classes):
            outcome = outcomes[i] if n_classes == 1 else share_of(k, outcomes[i])
            residuals[i * n_classes + k] = weights[i] * shares[i] * (outcome - q[k])
            variances[i * n_classes + k] = weights[i] * shares[i] * q[k] * (1.0 - q[k])
    return features, residuals, variances


@formula
def _shared(whole: Floats, term: int) -> float:
    """The error in level (term 0) or slope (term 1) that all cells share."""
    return float(whole[2 * term] * _gain(whole, term, _WHOLE_VARIANCE[term]))


@formula
def _to_chances(z: Floats) -> None:
    """From log-odds, or from one logit a class."""
    if z.size == 1:
        z[0] = sigmoid(z[0])
        return
    largest, total = -np.inf, 0.0
    for k in range(z.size):
        largest = max(largest, z[k])
    for k in range(z.size):
        z[k] = exp(z[k] - largest)
        total += z[k]
    for k in range(z.size):
        z[k] /= total


@with_fixed_types
@kernel
def learn(
    sums: Floats,
    whole: Floats,
    priors: Records,
    growth: Floats,
    cells: CellsOfRows,
    base: Floats,
    spans: Floats,
    outcomes: Floats,
    shares: Floats,
    weights: Floats,
    is_lasting: bool,
    is_recent: bool,
) -> None:
    """Learn rows in turn, each with the residual outcome - share·q.

    `base` is the forecast before any effect, as log-odds, and `spans` is what slopes multiply. The
    `whole` takes up whatever error all cells share, and is no part of any forecast.
    """
    n_classes = base.shape[1]
    q, doubt = np.empty(n_classes), np.empty(n_classes)
    gains = np.empty((n_classes, priors.size, 2))
    for row in range(len(cells)):
        own, x, n_cells = cells[row], spans[row], 0
        for cell in own:
            n_cells += cell != NO_CELL
        if not n_cells:
            continue
        for k in range(n_classes):
            z, doubt[k] = _effects_of(gains[k], own, sums, k, priors, x)
            q[k] = base[row, k] + z
            for term, scale in enumerate((1.0, x) if is_lasting else (0.0, 0.0)):
                q[k] += scale * _shared(whole[k], term)
                doubt[k] += scale * scale * _gain(whole[k], term, _WHOLE_VARIANCE[term])
        _to_chances(q)
        for k in range(n_classes):
            outcome = outcomes[row] if n_classes == 1 else share_of(k, outcomes[row])
            residual = weights[row] * (outcome - shares[row] * q[k])
            variance = weights[row] * shares[row] * q[k] * (1.0 - q[k])
            damping = 1.0 / (1.0 + variance * doubt[k])  # The terms share one row between them.
            if is_recent:
                _learn_recent(sums, k, own, priors, gains[k], growth, residual, variance)
            if is_lasting:
                residual, variance = damping * residual, damping * variance
                _observe(whole[k], 0, _shared(whole[k], 0), residual, variance)
                _observe(whole[k], 1, _shared(whole[k], 1), x * residual, x * x * variance)
                _learn_lasting(sums, k, own, priors, gains[k], x, residual, variance)


@loop_kernel
def _effects_of(
    gains: Floats, cells: CellsOfRows, sums: Floats, k: int, priors: Records, x: float
) -> tuple[float, float]:
    """The sum of one row's lasting effects, and its variance. Writes each term's own."""
    total = doubt = 0.0
    for g, prior in enumerate(priors):
        if cells[g] != NO_CELL:
            own = sums[cells[g], k]
            gains[g, 0] = gain = _gain(own, 0, _variance_of(own, prior))
            total, doubt = total + gain * own[SUM], doubt + gain
            if prior["variance"][1]:
                gains[g, 1] = gain = _gain(own, 1, prior["variance"][1])
                total, doubt = total + gain * own[SLOPE_SUM] * x, doubt + gain * x * x
    return total, doubt


@loop_kernel
def _learn_recent(
    sums: Floats,
    k: int,
    cells: CellsOfRows,
    priors: Records,
    gains: Floats,
    growth: Floats,
    residual: float,
    variance: float,
) -> None:
    _add_recent(sums[NO_CELL, k], growth, residual, variance)
    for g, prior in enumerate(priors):
        if prior["feature"] and cells[g] != NO_CELL:
            own = sums[cells[g], k]
            _add_recent(own, growth, residual + variance * gains[g, 0] * own[SUM], variance)


@loop_kernel
def _learn_lasting(
    sums: Floats,
    k: int,
    cells: CellsOfRows,
    priors: Records,
    gains: Floats,
    x: float,
    residual: float,
    variance: float,
) -> None:
    for g, prior in enumerate(priors):
        if cells[g] != NO_CELL:
            own = sums[cells[g], k]
            _learn_term(own, prior, 0, gains[g, 0], residual, variance)
            if prior["variance"][1]:
                _learn_term(own, prior, 1, gains[g, 1], x * residual, x * x * variance)


@formula
def _learn_term(
    sums: Floats, prior: np.void, term: int, gain: float, residual: float, variance: float
) -> None:
    effect = gain * sums[2 * term]
    pull = effect * (1.0 - gain * sums[2 * term + 1])  # The effect's derivative in log τ.
    _tune(prior, term, residual * pull, variance * pull * pull)
    _observe(sums, term, effect, residual, variance)


@formula
def _add_recent(sums: Floats, growth: Floats, response: float, variance: float) -> None:
    for m in range(N_MEMORIES):
        sums[RECENT_SUMS + m] += growth[m] * response
        sums[RECENT_INFORMATION + m] += growth[m] * variance


@formula
def _observe(sums: Floats, term: int, effect: float, residual: float, variance: float) -> None:
    """Add a row to a term's S and I."""
    kept = max(1.0 - variance * (1.0 / _MEMORY), 0.0)
    sums[2 * term] = kept * sums[2 * term] + residual + variance * effect
    sums[2 * term + 1] = kept * sums[2 * term + 1] + variance


@formula
def _tune(prior: np.void, term: int, gradient: float, curvature: float) -> None:
    """An online Newton step in log τ."""
    prior["curvature"][term] += curvature
    step = min(max(gradient / (prior["curvature"][term] + _LEAST_CURVATURE), -0.5), 0.5)
    variance = prior["variance"][term] * (1.0 + step + step * step / 2)
    prior["variance"][term] = min(max(variance, _LEAST_VARIANCE), _MOST_VARIANCE)
