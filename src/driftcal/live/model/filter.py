"""A dynamic logistic regression, learned by assumed-density filtering.

    logit q = logit(score) + level + Σ over groups of  x · effect[the row's cell in that group]

With many classes, each has its own level and effects, which are added to the log of its score.
A period is learned in four steps: its cells are brought up to date; the level takes what all its
rows share; the rows update their cells one by one; and each innovation is split among its parts.
Each group's prior scales then take a step on the same errors (recursive maximum likelihood), so a
useless column switches itself off.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.mathematics import exp
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL
from driftcal.live.classes import share_of
from driftcal.live.ledger.rows import SILENT
from driftcal.live.model.effects import (
    LASTING,
    MEAN,
    N_PARTS,
    OWN,
    SLOPE,
    absorb,
    age,
    allow_jump,
    posterior,
    shift_of,
)
from driftcal.live.model.level import level_after, update_level

LEAST_SCALE, MOST_SCALE = 0.004, 3.0
SCALE_DRIFT = 1e-6  # How fast a scale's variance returns to its first, by information.
NEGLIGIBLE = 0.004  # A cell whose shift or slope is smaller is left out of the map.
LARGEST_STEP = 2.0  # In log-odds, for a row or a Newton step.
HEAVY, MOST_SWEEPS = 0.25, 32  # A row's information times its variance, and how finely it is split.
BIAS_INFLATION = 2.0  # Bands of age are not independent.

SHIFT, SHIFT_VARIANCE, TILT, TILT_VARIANCE = range(4)
# The rows of a period's `work`, which has a column for each class.
_LEVEL, _LEVEL_VARIANCE, _MOVE, _FACTOR, _ERROR, _INFORMATION = range(6)
_BIAS, _Q, _OTHER, _OWN_ERROR, _OWN_INFORMATION = range(6, 11)


class Posterior(NamedTuple):
    """All that the filter has learned. Times are in seconds, and infinite for never.

    Attributes:
        effects: By cell, column of forecasts and part.
        updated: When each cell was last learned. `NO_CELL` has the level's time.
        scales: By group and part. 0 is no such part.
    """

    levels: Floats
    effects: Floats
    updated: Floats
    scales: Floats
    scale_variances: Floats


class Design(NamedTuple):
    """The terms of some rows.

    Attributes:
        scores: Probabilities, after `keep_rate` and any first stage.
        cells: By row and group, or `NO_CELL`.
        x: The values of the first few groups. The others' are 1.
        centred: What slopes multiply.
        parents: For the first few cells, the cell that each inherits from, or `NO_CELL`.
        units: The model's hour and the window, in seconds.
    """

    scores: Floats
    cells: NDArray[np.int32]
    x: Floats
    centred: Floats
    parents: Ints
    units: Floats


class Evidence(NamedTuple):
    """What is known of those rows. See `Exposure`.

    Attributes:
        weights: As independent events.
        biases: By band and slot, the exposure's variance times the band's weight.
        cautions: By band, the share of a row's weight that its cells learn from.
    """

    times: Floats
    outcomes: Floats
    weights: Floats
    states: Ints
    bands: Ints
    due: Floats
    is_censored: NDArray[np.bool_]
    trust: Floats
    slot_of: Ints
    biases: Floats
    cautions: Floats


class Moments(NamedTuple):
    """A cache of the mean and the variance of each cell's shift and slope at one time.

    Attributes:
        stamps: Which turn each cell's were worked out in.
    """

    values: Floats
    stamps: Ints
    parts: Floats

    @classmethod
    def like(cls, state: Posterior) -> "Moments":
        """With none worked out."""
        n, columns = state.effects.shape[:2]
        return cls(np.empty((n, columns, 4)), np.zeros(n, np.int64), np.empty((N_PARTS, 2)))


def learn(
    state: Posterior, design: Design, evidence: Evidence, first_variances: Floats, rows: range
) -> None:
    """Update a posterior with whole periods of rows."""
    n_cells, columns = state.effects.shape[:2]
    work = np.zeros((_OWN_INFORMATION + 1, max(columns, 2)))
    opened, loads = np.empty((n_cells, 2), np.int64), np.zeros(n_cells)
    odds, steps = np.empty((len(rows), columns)), np.zeros((*state.scales.shape, 2))
    scratch = Moments.like(state), opened, loads, odds, work, steps
    _learn(state, design, evidence, *scratch, first_variances, rows.start, rows.stop)


@with_fixed_types
@loop_kernel
def look_up(
    sums: Floats,
    cells: NDArray[np.int32],
    x: Floats,
    first_group: int,
    first_cell: int,
    state: Posterior,
    parents: Ints,
    units: Floats,
    moments: Moments,
    time: float,
) -> None:
    """Add up the moments of each row's cells at a time. `moments` keeps them for the next call.

    Groups and cells are counted from the first that are given.
    """
    for row in range(len(cells)):
        for g in range(cells.shape[1]):
            if cells[row, g] == NO_CELL:
                continue
            cell, value = first_cell + cells[row, g], x[row, g] if g < x.shape[1] else 1.0
            for k in range(sums.shape[1]):
                own = moments.values[cell, k]
                if not moments.stamps[cell]:
                    for part in range(N_PARTS):
                        moments.parts[part, 0] = state.effects[cell, k, part, 0]
                        moments.parts[part, 1] = state.effects[cell, k, part, 1]
                    _open(own, moments.parts, state, parents, units, cell, k, first_group + g, time)
                    own[SHIFT] *= not first_cell or abs(own[SHIFT]) >= NEGLIGIBLE
                    own[TILT] *= not first_cell or abs(own[TILT]) >= NEGLIGIBLE
                sums[row, k, SHIFT] += value * own[SHIFT]
                sums[row, k, SHIFT_VARIANCE] += value * value * own[SHIFT_VARIANCE]
                sums[row, k, TILT] += own[TILT]
                sums[row, k, TILT_VARIANCE] += own[TILT_VARIANCE]
            moments.stamps[cell] = 1


@with_fixed_types
@loop_kernel
def levels_at(moments: Floats, levels: Floats, hours: float) -> None:
    """Write the mean and the variance of each column's level, some hours after its last period."""
    for k in range(len(levels)):
        moments[0, k], moments[1, k] = level_after(levels[k], hours)


@formula
def _open(
    moments: Floats,
    parts: Floats,
    state: Posterior,
    parents: Ints,
    units: Floats,
    cell: int,
    k: int,
    g: int,
    time: float,
) -> None:
    """Bring a cell's parts up to a time, and write the moments of their sum."""
    scales, gap = state.scales[g], abs(time - state.updated[cell])
    age(parts, scales, gap / units[0], gap / units[1])
    parent = cell
    while gap == np.inf and parent < parents.size and parents[parent] != NO_CELL:
        parent = parents[parent]  # A new source starts where its last known ancestor is.
        own = state.effects[parent, k]
        parts[OWN, MEAN] += own[OWN, MEAN] + posterior(own, scales, LASTING)[0]
        gap = abs(time - state.updated[parent])
    moments[SHIFT], moments[SHIFT_VARIANCE] = shift_of(parts, scales)
    moments[TILT], moments[TILT_VARIANCE] = posterior(parts, scales, SLOPE)


@formula
def _close(moments: Floats, parts: Floats, scales: Floats, steps: Floats, may_jump: bool) -> None:
    """Split a period's innovation in a cell's sum among its parts, and sum the scales' steps."""
    mean, variance = shift_of(parts, scales)
    error, information = _innovation(mean, variance, moments[SHIFT], moments[SHIFT_VARIANCE])
    absorb(parts, scales, OWN, error, information)
    if may_jump:
        allow_jump(parts, error, information)
    for part in range(SLOPE + 1):
        if scales[part]:
            if part == SLOPE:
                mean, variance = posterior(parts, scales, SLOPE)
                error, information = _innovation(
                    mean, variance, moments[TILT], moments[TILT_VARIANCE]
                )
            gradient = absorb(parts, scales, part, error, information)
            steps[part, 0] += gradient * error
            steps[part, 1] += gradient * gradient * information


@formula
def _innovation(
    mean: float, variance: float, new_mean: float, new_variance: float
) -> tuple[float, float]:
    """The error and the information that turn one Gaussian into another."""
    precision = 1.0 / variance
    return (new_mean - mean) * precision, max(variance - new_variance, 0.0) * precision * precision


@formula
def _score(work: Floats, odds: Floats, evidence: Evidence, row: int, for_cells: bool) -> None:
    """Write the gradient and the information of a row's log-likelihood, for each class.

    Its forecasts are in proportion to `odds` times each class's factor.
    """
    n_classes, outcome, state = work.shape[1], evidence.outcomes[row], evidence.states[row]
    is_censored, first = evidence.is_censored[state], n_classes - odds.size
    total = silence = 0.0
    trust = evidence.trust[int(for_cells), state]
    reported = 0.0 if outcome == SILENT else trust[evidence.slot_of[math.ceil(outcome)]]
    weight = evidence.weights[row] * (evidence.cautions[evidence.bands[row]] if for_cells else 1.0)
    for c in range(n_classes):
        due = evidence.due[state, evidence.slot_of[c]] * trust[evidence.slot_of[c]]
        q = odds[c - first] * work[_FACTOR, c] if c >= first else 1.0
        work[_Q, c] = q if is_censored else q * (due + 1e-4)
        total, silence = total + work[_Q, c], silence + q * max(1.0 - due, 0.0)
    for c in range(first, n_classes):
        q, seen = work[_Q, c] / total, share_of(c, outcome)
        information = q * (1.0 - q)
        if is_censored:
            due = evidence.due[state, evidence.slot_of[c]] * trust[evidence.slot_of[c]]
            if_silent = work[_Q, c] * max(1.0 - due, 0.0) / (silence + 1e-100)
            information -= silence / total * if_silent * (1.0 - if_silent)
            seen = if_silent + reported * (seen - if_silent)
        if not first:  # A bound on the softmax's curvature, so that classes can step at once.
            information *= min(1.0 / (1.0 - q + 1e-9), 2.0)
        work[_OWN_ERROR, c] = weight * (seen - q)
        work[_OWN_INFORMATION, c] = weight * max(information, 0.0)


@formula
def _predict(moments: Floats, design: Design, row: int, k: int) -> tuple[float, float]:
    """The mean and the variance of the sum of a row's effects on one column."""
    mean = variance = tilt = tilt_variance = 0.0
    for g in range(design.cells.shape[1]):
        cell = design.cells[row, g]
        if cell != NO_CELL:
            x = design.x[row, g] if g < design.x.shape[1] else 1.0
            mean += x * moments[cell, k, SHIFT]
            variance += x * x * moments[cell, k, SHIFT_VARIANCE]
            tilt += moments[cell, k, TILT]
            tilt_variance += moments[cell, k, TILT_VARIANCE]
    centred = design.centred[row]
    return mean + tilt * centred, variance + tilt_variance * centred * centred


@formula
def _odds(design: Design, row: int, k: int, effect: float) -> float:
    p: float = design.scores[row, k]
    odds = p / (1.0 - p) if design.scores.shape[1] == 1 else p
    return odds * exp(min(max(effect, -30.0), 30.0))


@formula
def _learn_level(
    state: Posterior,
    design: Design,
    evidence: Evidence,
    moments: Floats,
    odds: Floats,
    work: Floats,
    start: int,
    stop: int,
) -> float:
    """Find the period's own estimate by Newton's method, and leave the level's factors in `work`.

    Returns how heavy the heaviest row is for its cells.
    """
    columns, time = odds.shape[1], evidence.times[start]
    first, gap = work.shape[1] - columns, abs(time - state.updated[NO_CELL])
    hours, windows, weight, heaviest = gap / design.units[0], gap / design.units[1], 1e-300, 0.0
    for k in range(columns):
        own = work[:, first + k]
        own[_LEVEL], own[_LEVEL_VARIANCE] = level_after(state.levels[k], hours)
        own[_MOVE] = own[_BIAS] = 0.0
    for row in range(start, stop):
        weight += evidence.weights[row]
        for k in range(columns):
            effect, variance = _predict(moments, design, row, k)
            odds[row - start, k], q = _odds(design, row, k, effect), design.scores[row, k]
            heaviest = max(heaviest, evidence.weights[row] * q * (1.0 - q) * variance)
            bias = evidence.biases[evidence.bands[row], evidence.slot_of[first + k]]
            work[_BIAS, first + k] += evidence.weights[row] * bias
    for turn in range(4):
        for c in range(first, work.shape[1]):
            work[_FACTOR, c] = exp(min(work[_LEVEL, c] + work[_MOVE, c], 30.0))
            work[_ERROR, c] = work[_INFORMATION, c] = 0.0
        for row in range(start, stop):
            _score(work, odds[row - start], evidence, row, False)
            for c in range(first, work.shape[1]):
                work[_ERROR, c] += work[_OWN_ERROR, c]
                work[_INFORMATION, c] += work[_OWN_INFORMATION, c]
        largest = 0.0
        for c in range(first, work.shape[1]):
            own = work[:, c]
            # Far from the data, the curvature is too slight to say how far away they are.
            own[_INFORMATION] = max(own[_INFORMATION], abs(own[_ERROR]) / LARGEST_STEP - 1.0)
            bias = BIAS_INFLATION * own[_BIAS] / weight**2
            precision = 1.0 / (own[_LEVEL_VARIANCE] + bias + 0.02)
            step = (own[_ERROR] - precision * own[_MOVE]) / (own[_INFORMATION] + precision)
            own[_OWN_ERROR] = min(max(step, -LARGEST_STEP), LARGEST_STEP)
            largest = max(largest, abs(step))
        if largest < 0.1 or turn == 3:
            break
        for c in range(first, work.shape[1]):
            work[_MOVE, c] += work[_OWN_ERROR, c]
    for k in range(columns):
        own = work[:, first + k]
        information = own[_INFORMATION] + 1e-6
        estimate = own[_LEVEL] + own[_MOVE] + own[_ERROR] / information
        noises = BIAS_INFLATION * own[_BIAS] / weight**2, own[_OTHER] / weight**2
        within = update_level(state.levels[k], hours, windows, estimate, information, *noises)
        own[_FACTOR] = exp(min(within, 30.0))
    state.updated[NO_CELL] = time
    return heaviest


@formula
def _learn_row(
    moments: Floats,
    design: Design,
    evidence: Evidence,
    odds: Floats,
    work: Floats,
    row: int,
    part: float,
) -> None:
    """Update a row's cells with a part of its weight."""
    first, centred = work.shape[1] - odds.size, design.centred[row]
    for k in range(odds.size):
        effect, work[_LEVEL_VARIANCE, first + k] = _predict(moments, design, row, k)
        odds[k] = _odds(design, row, k, effect)
    _score(work, odds, evidence, row, True)
    for k in range(odds.size):
        variance = work[_LEVEL_VARIANCE, first + k]
        information = part * work[_OWN_INFORMATION, first + k]
        share = 1.0 / (1.0 + information * variance)
        error, information = part * work[_OWN_ERROR, first + k] * share, information * share
        error /= max(abs(error) * variance / LARGEST_STEP, 1.0)
        for g in range(design.cells.shape[1]):
            cell = design.cells[row, g]
            if cell != NO_CELL:
                x = design.x[row, g] if g < design.x.shape[1] else 1.0
                gain = x * moments[cell, k, SHIFT_VARIANCE]
                tilt_gain = centred * moments[cell, k, TILT_VARIANCE]
                moments[cell, k, SHIFT] += gain * error
                moments[cell, k, SHIFT_VARIANCE] -= gain * gain * information
                moments[cell, k, TILT] += tilt_gain * error
                moments[cell, k, TILT_VARIANCE] -= tilt_gain * tilt_gain * information


@formula
def _learn_scales(
    state: Posterior, steps: Floats, first_variances: Floats, information: float
) -> None:
    """One Kalman step for all scales. They compete for the same errors, so they share its size."""
    total = 1.0
    for g in range(len(steps)):
        for part in range(N_PARTS):
            total += state.scale_variances[g, part] * steps[g, part, 1]
    for g in range(len(steps)):
        for part in range(N_PARTS):
            scale, variance = state.scales[g, part], state.scale_variances[g, part]
            if variance:
                step = min(max(variance * steps[g, part, 0] / total, -0.3 * scale), 0.5 * scale)
                state.scales[g, part] = min(max(scale + step, LEAST_SCALE), MOST_SCALE)
                variance -= variance * variance * steps[g, part, 1] / total
                drift = min(SCALE_DRIFT * information, 1.0) * (first_variances[g, part] - variance)
                state.scale_variances[g, part] = variance + drift
            steps[g, part, 0] = steps[g, part, 1] = 0.0


@with_fixed_types
@loop_kernel
def _learn(
    state: Posterior,
    design: Design,
    evidence: Evidence,
    moments: Moments,
    opened: Ints,
    loads: Floats,
    odds: Floats,
    work: Floats,
    steps: Floats,
    first_variances: Floats,
    start: int,
    end: int,
) -> None:
    columns = odds.shape[1]
    while start < end:
        time, stop, n_opened = evidence.times[start], start, 0
        while stop < end and evidence.times[stop] == time:
            for g in range(design.cells.shape[1]):
                cell = design.cells[stop, g]
                if cell != NO_CELL and moments.stamps[cell] != start + 1:
                    for k in range(columns):
                        own, parts = moments.values[cell, k], state.effects[cell, k]
                        _open(own, parts, state, design.parents, design.units, cell, k, g, time)
                    moments.stamps[cell], state.updated[cell] = start + 1, time
                    opened[n_opened, 0], opened[n_opened, 1] = cell, g
                    n_opened, loads[cell] = n_opened + 1, 0.0
                x = design.x[stop, g] if g < design.x.shape[1] else 1.0
                loads[cell] += evidence.weights[stop] * x
            stop += 1
        for k in range(columns):  # An effect that most rows share is no error of the level's.
            other = 0.0
            for cell in opened[:n_opened, 0]:
                other += loads[cell] ** 2 * moments.values[cell, k, SHIFT_VARIANCE]
            work[_OTHER, work.shape[1] - columns + k] = other
        heaviest = _learn_level(state, design, evidence, moments.values, odds, work, start, stop)
        # Cells would follow whichever heavy row came last, so such rows are learned in parts.
        n_sweeps = int(min(heaviest / HEAVY + 1.0, MOST_SWEEPS))
        part = 1.0 / max(n_sweeps, heaviest / HEAVY)
        for _ in range(n_sweeps):
            for row in range(start, stop):
                _learn_row(moments.values, design, evidence, odds[0], work, row, part)
        for i in range(n_opened):
            cell, g = opened[i, 0], opened[i, 1]
            for k in range(columns):
                own, parts = moments.values[cell, k], state.effects[cell, k]
                _close(own, parts, state.scales[g], steps[g], g >= design.x.shape[1])
        _learn_scales(state, steps, first_variances, work[_INFORMATION, -1])
        start = stop
