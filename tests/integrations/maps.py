"""A frozen map of every shape, and the scores at which an export is likeliest to go wrong."""

import numpy as np
from scipy.special import expit, logit

import driftcal
from driftcal.core import grid, maps

INVALID_SCORES = [np.nan, np.inf, -np.inf, -1e-300, -0.5, np.nextafter(1, 2), 1e300]


def skewed_log(rows, seed=0):
    """Scores far into both tails, and outcomes for which they are too extreme and too high."""
    rng = np.random.default_rng(seed)
    p = expit(rng.normal(0, 4, rows))
    return p, (rng.random(rows) < expit(0.5 * logit(p) - 1)).astype(float)


def trained(calibrator, rows=3000):
    calibrator.learn(*skewed_log(rows))
    return calibrator.freeze()


def random_lines(n_knots):
    rng = np.random.default_rng(1)
    return maps.LinearMap(np.sort(rng.random(n_knots)), rng.random(n_knots))


BINARY_MAPS = {
    "auto": lambda: trained(driftcal.AutoCalibrator()),
    "untrained": lambda: driftcal.AutoCalibrator().freeze(),
    "steep at both ends": lambda: maps.GridMap(grid.EDGES, np.linspace(0, 1, grid.EDGES.size)),
    "mwu": lambda: trained(driftcal.MWUCalibrator(eta=2.0)),
    "ema with unseen buckets": lambda: trained(driftcal.PerBucketEMA(n_buckets=70), rows=60),
    "one bucket": lambda: trained(driftcal.PerBucketEMA(n_buckets=1)),
    "platt": lambda: trained(driftcal.PlattScaling()),
    "steep logistic": lambda: maps.LogisticMap(-90.0, -3.0),
    "isotonic": lambda: trained(driftcal.IsotonicCalibrator()),
    "one knot": lambda: maps.LinearMap([0.3], [0.6]),
    "tiny knots": lambda: maps.LinearMap([1e-300, 1e-200, 0.5], [1e-320, 0.4, 0.9]),
    "2,048 knots": lambda: random_lines(2048),
}


def around(points):
    """Each point and the floats either side of it, within [0, 1]."""
    points = np.asarray(points, float)
    return np.unique(np.r_[points, np.nextafter(points, 0), np.nextafter(points, 1)])


def awkward_scores(frozen):
    buckets = getattr(frozen, "multipliers", getattr(frozen, "rates", [0]))
    edges = getattr(frozen, "knots", np.linspace(0, 1, len(buckets) + 1))
    return np.r_[around([*edges, 0, 1e-310, 1e-15, 0.5, 1]), skewed_log(300, seed=2)[0]]
