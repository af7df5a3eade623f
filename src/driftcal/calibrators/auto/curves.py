"""The binary experts' maps: calibrated log-odds as straight lines between knots in raw log-odds."""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core import grid
from driftcal.core.isotonic import pool_adjacent_violators
from driftcal.core.kernels.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.kernels.lanes import load, store
from driftcal.core.mathematics import logit, sigmoid
from driftcal.core.tally import POSITIVES, SCORE_SUM, WEIGHT
from driftcal.core.types import Floats, Indices, Ints

MIN_SLOPE = 0.01
MAX_LOG_ODDS = 20.0

_CLIP = float(grid.EDGES[1]) / 2
_OUTERMOST = math.log((1 - _CLIP) / _CLIP)
_POSITIVE_KNOTS = np.array([0.4, 1.2, 2.2, 3.4, 5.0, 7.5, 11.5, _OUTERMOST])
KNOTS: Floats = np.concatenate([-_POSITIVE_KNOTS[::-1], _POSITIVE_KNOTS])
_EDGES = grid.EDGES

_edge_scores = np.clip(grid.EDGES, _CLIP, 1 - _CLIP)
_edge_places = np.interp(np.log(_edge_scores / (1 - _edge_scores)), KNOTS, np.arange(KNOTS.size))
_EDGE_KNOT = np.minimum(_edge_places, KNOTS.size - 2).astype(np.uint32)
_EDGE_SHARE = _edge_places - _EDGE_KNOT


class Points(NamedTuple):
    """The occupied cells of a tally, in order, each placed between two knots by its mean score."""

    weight: Floats
    positives: Floats
    knot: Indices  # The knot below.
    share: Floats  # How far it is from there to the next.


def new_points(n: int) -> Points:
    """Uninitialised arrays for n cells."""
    return Points(np.empty(n), np.empty(n), np.empty(n, np.uint32), np.empty(n))


@loop_kernel
def take_points(points: Points, sums: Floats) -> tuple[int, float]:
    """Move a tally's sums into `points`, leaving zeros. Returns the points' count and weight."""
    weight, positives, score_sum = sums[:, WEIGHT], sums[:, POSITIVES], sums[:, SCORE_SUM]
    n, total = 0, 0.0
    for cell in range(weight.size):
        if weight[cell] > 0.0:
            mean_score = min(max(score_sum[cell] / weight[cell], _EDGES[cell]), _EDGES[cell + 1])
            z = logit(min(max(mean_score, _CLIP), 1.0 - _CLIP))
            knot = _EDGE_KNOT[cell]
            if knot < KNOTS.size - 2 and z > KNOTS[knot + 1]:
                knot += np.uint32(1)
            points.weight[n], points.positives[n] = weight[cell], min(positives[cell], weight[cell])
            points.knot[n] = knot
            points.share[n] = (z - KNOTS[knot]) / (KNOTS[knot + 1] - KNOTS[knot])
            n, total = n + 1, total + weight[cell]
            weight[cell] = positives[cell] = score_sum[cell] = 0.0
    return n, total


@formula
def height(curve: Floats, knot: int, share: float) -> float:
    """A curve's log-odds part of the way from one knot to the next."""
    return float(curve[knot] + share * (curve[knot + 1] - curve[knot]))


@loop_kernel
def forecast_points(forecasts: Floats, curve: Floats, knot: Indices, share: Floats, n: int) -> None:
    """One curve's probabilities at the first n points."""
    for point in range(n):
        forecasts[point] = height(curve, knot[point], share[point])
    for point in range(n):  # Apart from the look-ups, this loop vectorises.
        forecasts[point] = sigmoid(forecasts[point])


@loop_kernel
def make_increasing(
    curve: Floats, mean: Floats, covariance: Floats, trust: Floats, ends: Ints
) -> None:
    """The curve nearest `mean` with a slope of at least `MIN_SLOPE`. Surer knots move less."""
    store(curve, load(mean) - MIN_SLOPE * load(KNOTS))
    is_in_order = True
    for knot in range(1, KNOTS.size):
        is_in_order &= curve[knot] >= curve[knot - 1]
    if not is_in_order:
        for knot in range(curve.size):
            trust[knot] = 1.0 / max(covariance[knot, knot], 1e-12)
        pool_adjacent_violators(curve, trust, ends)
    if curve[0] < -MAX_LOG_ODDS or curve[KNOTS.size - 1] > MAX_LOG_ODDS:
        for knot in range(KNOTS.size):
            curve[knot] = min(max(curve[knot], -MAX_LOG_ODDS), MAX_LOG_ODDS)
    store(curve, load(curve) + MIN_SLOPE * load(KNOTS))


@with_fixed_types
@kernel
def tabulate(curves: Floats, shares: Floats, first: int, last: int) -> Floats:
    """The mix's forecast at each edge of the grid, filled in from edge `first` to edge `last`."""
    values, n = np.zeros(_EDGES.size), last + 1 - first
    wanted, one_expert = values[first:], np.empty(n)
    for expert in range(shares.size):
        if shares[expert] > 0.0:
            forecast_points(one_expert, curves[expert], _EDGE_KNOT[first:], _EDGE_SHARE[first:], n)
            for edge in range(n):
                wanted[edge] += shares[expert] * one_expert[edge]
    return values
