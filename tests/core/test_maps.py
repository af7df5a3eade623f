import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from driftcal import FrozenMap, StateError
from driftcal.core import grid, mathematics
from driftcal.core.maps import shapes


def around(points):
    return np.sort(np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, 1)]))


def test_exp_agrees_with_numpy():
    x = np.linspace(-700, 700, 20_001)
    assert_allclose([mathematics.exp(value) for value in x], np.exp(x), rtol=1e-15)
    assert mathematics.exp(-np.inf) == 0


@pytest.mark.parametrize("n_buckets", [1, 3, 10, 49, 50, 100, 997])
def test_buckets_have_the_edges_of_linspace(n_buckets):
    edges = np.linspace(0, 1, n_buckets + 1)
    p = np.concatenate([around(edges), np.arange(1001) / 1000])
    expected = np.minimum(np.digitize(p, edges) - 1, n_buckets - 1)
    assert_array_equal(mathematics.buckets_of(p, n_buckets), expected)


@pytest.mark.parametrize("shape", [shapes.LinearMap, shapes.GridMap])
@pytest.mark.parametrize("seed", range(5))
def test_linear_maps_interpolate_and_never_fall(shape, seed):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.random(187) ** 9)
    p = around(np.concatenate([grid.EDGES, rng.random(2000), rng.random(500) ** 20]))
    forecasts = shape(grid.EDGES, values).calibrate(p)
    assert_allclose(forecasts, np.interp(p, grid.EDGES, values), rtol=1e-14, atol=1e-18)
    assert (np.diff(forecasts) >= 0).all()


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -5e-324, np.nextafter(1, 2)])
@pytest.mark.parametrize("row", [0, 255, 256, 999])
def test_the_grid_map_checks_every_score_as_it_goes(row, bad):
    frozen, p = shapes.GridMap(grid.EDGES, grid.EDGES), np.resize([-0.0, 0.0, 1.0], 1000)
    assert_array_equal(frozen.calibrate(p), p)
    p[row] = bad
    with pytest.raises(ValueError, match=rf"p_raw\[{row}\] is"):
        frozen.calibrate(p)


def test_the_softmax_map_follows_its_formula():
    rng = np.random.default_rng(0)
    logits, biases, weights = rng.normal(0, 4, (50, 3)), rng.normal(size=(2, 3)), rng.random(3)
    z = logits - logits.max(axis=1, keepdims=True)
    first = softmax(np.where(z > -2, 0.5 * z, -1 + 3 * (z + 2)) + biases[0], axis=1)
    expected = (0.25 * first + 0.75 * softmax(z + biases[1], axis=1)) * weights
    frozen = shapes.SoftmaxMap("logits", [0.25, 0.75], [0.5, 1], [2, 9], [3, 1], biases, 0, weights)
    assert_allclose(frozen.calibrate(logits), expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer"),
        ({"kind": "spline_map"}, "upgrade driftcal"),
        ({"kind": "grid_map"}, "edges of the grid"),
        ({"values": [0]}, "one value each"),
        ({"values": [0, 2]}, "values must be"),
        ({"knots": [1, 0]}, "must increase"),
    ],
)
def test_a_bad_json_map_is_refused(change, message):
    with pytest.raises(StateError, match=message):
        FrozenMap.from_json(json.dumps(json.loads(shapes.IDENTITY.to_json()) | change))
