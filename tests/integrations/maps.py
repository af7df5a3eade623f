"""A frozen map of every shape, and the scores at which an export is likeliest to go wrong."""

import itertools

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

import driftcal
from driftcal.core import grid
from driftcal.core.maps import shapes
from driftcal.core.maps.context_map import ContextMap, Term, VersionMap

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
    return shapes.LinearMap(np.sort(rng.random(n_knots)), rng.random(n_knots))


BINARY_MAPS = {
    "auto": lambda: trained(driftcal.AutoCalibrator()),
    "untrained": lambda: driftcal.AutoCalibrator().freeze(),
    "steep at both ends": lambda: shapes.GridMap(grid.EDGES, np.linspace(0, 1, grid.EDGES.size)),
    "mwu": lambda: trained(driftcal.MWUCalibrator(eta=2.0)),
    "ema with unseen buckets": lambda: trained(driftcal.PerBucketEMA(n_buckets=70), rows=60),
    "one bucket": lambda: trained(driftcal.PerBucketEMA(n_buckets=1)),
    "platt": lambda: trained(driftcal.PlattScaling()),
    "steep logistic": lambda: shapes.LogisticMap(-90.0, -3.0),
    "isotonic": lambda: trained(driftcal.IsotonicCalibrator()),
    "one knot": lambda: shapes.LinearMap([0.3], [0.6]),
    "tiny knots": lambda: shapes.LinearMap([1e-300, 1e-200, 0.5], [1e-320, 0.4, 0.9]),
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


ODD_VALUES = ["", "FR", "fr", "FR ", "3", "3.0", "O'Hare", 'a"b`c', "\\", "\\'", "a\nb", "größe 😀"]
ODD_VALUES += ["a|b", "a", "b|", "${x}", "%s ?", "'); DROP TABLE log; --", "NULL", "nan", "{a,b}"]
ODD_NAME = "a\"b`c'd e"
EDGES = [-1.5, 0.0, 0.1, 1e300]
VALUES = {
    ODD_NAME: ODD_VALUES,
    "shop": ["", "-7", "12345678901", *map(str, range(40))],
    "new": ["", "true", "false"],
    "amount": list(range(len(EDGES) + 2)),
    "flat": [0, 1],
    "model": ["v'1", "2", "v3"],
}


def context_map(curves=None, odds=(0.25, 3.0, 1.0), classes=1):
    """Every kind of term, with most of its entries, and effects large enough to be clipped."""
    rng = np.random.default_rng(3)
    knots = np.linspace(0, 1, 35)
    curves = curves or [shapes.LinearMap(knots, knots**2), shapes.IDENTITY]
    pairs = [[ODD_NAME, "shop"], [ODD_NAME, "model"], ["new", "amount"], ["amount", "model"]]
    terms = []
    for columns in [[name] for name in VALUES if name != "model"] + pairs:
        entries = list(itertools.product(*(VALUES[name] for name in columns)))
        entries = [entry for entry in entries if len(columns) == 1 or rng.random() < 0.7]
        edges = [{"amount": EDGES, "flat": []}.get(name) for name in columns]
        slopes = rng.normal(0, 0.4, len(entries)) * (len(columns) == classes == 1)
        shifts = rng.normal(0, 0.5, (len(entries), classes))
        terms.append(Term(columns, edges, [*map(list, zip(*entries, strict=True))], shifts, slopes))
    terms[1].shifts[-1, 0] = -50
    versions = {
        name: VersionMap(place % len(curves), rng.normal(0, 1, classes).tolist(), odds[place])
        for place, name in enumerate(VALUES["model"])
    }
    kinds = dict.fromkeys([ODD_NAME, "shop", "new", "unused"], "category")
    kinds |= {"amount": "number", "flat": "number"}
    return ContextMap(curves, versions, kinds, terms, -1.0)


def awkward_rows(rows=400):
    """Known, unknown and missing values of each column of `context_map`, with scores as `p`."""
    rng = np.random.default_rng(4)
    near_edges = np.r_[EDGES, np.nextafter(EDGES, -np.inf), np.nextafter(EDGES, np.inf)]
    choices = {
        "p": [0.0, 1.0, 1e-310, *skewed_log(40)[0].tolist()],
        ODD_NAME: [*ODD_VALUES, None, "unknown", "a|b|", "|"],
        "shop": [None, -7, 12345678901, 0, 1, 3, 39, 99],
        "new": [None, True, False],
        "amount": [None, np.nan, np.inf, -np.inf, *near_edges.tolist()],
        "flat": [None, 2.5],
        "model": [*VALUES["model"], None, "", "unknown"],
    }
    return pa.table(
        {n: pa.array(c).take(rng.integers(len(c), size=rows)) for n, c in choices.items()}
    )


def in_python(frozen, table, scores=None):
    columns = table.to_pydict()
    p, model = columns.pop("p"), columns.pop("model", None)
    return frozen.calibrate(p if scores is None else scores, context=columns, model=model)
