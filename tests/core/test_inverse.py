import numpy as np
import pandas as pd
import pytest

from driftcal.core import grid
from driftcal.core.maps import shapes
from driftcal.core.maps.context_map import ContextMap, Term, VersionMap
from driftcal.core.maps.margins import MarginMap, MarginScale

pytestmark = pytest.mark.filterwarnings("error")

LINE = shapes.LinearMap(np.array([0.2, 0.4, 0.6, 0.8]), np.array([0.1, 0.3, 0.3, 0.7]))
HUMP = shapes.LinearMap(np.array([0, 0.3, 0.6, 1]), np.array([0, 0.6, 0.2, 1]))
RISING = [
    LINE,
    shapes.IDENTITY,
    shapes.GridMap(grid.EDGES, grid.EDGES**2),
    shapes.LogisticMap(0.7, -1),
    shapes.BucketOddsMap(np.array([0.5, 1, 3])),
    shapes.BucketRateMap(np.array([0.1, -1, 0.9])),
]


def with_context(curve):
    country = Term(["country"], [None], [["FR"]], np.log([[3.0]]), np.zeros(1))
    versions = {"v1": VersionMap(0, [np.log(2)], 0.5), "v2": VersionMap(0, [0.0], 0.5)}
    return ContextMap([curve], versions, {"country": "category"}, [country], 0.0)


@pytest.mark.parametrize("frozen", RISING, ids=repr)
def test_the_threshold_is_the_first_double_that_reaches_q(frozen):
    q = np.linspace(0.11, 0.69, 59)
    thresholds = frozen.inverse(q)
    assert (frozen.calibrate(thresholds) >= q).all()
    assert (frozen.calibrate(np.nextafter(thresholds, 0)) < q).all()


def test_flat_stretches_and_targets_out_of_reach():
    assert LINE.inverse([0, 0.1, 0.3, 0.5, 0.71]) == pytest.approx([0, 0, 0.4, 0.7, np.inf])
    assert type(LINE.inverse(0.5)) is float
    assert LINE.inverse([]).shape == (0,)


def test_a_map_that_falls_back_says_so_only_where_it_matters():
    assert HUMP.inverse([0.1, 0.8]) == pytest.approx([0.05, 0.9])
    with pytest.warns(RuntimeWarning, match="not monotone"):
        assert HUMP.inverse(0.4) == pytest.approx(0.2)
    with pytest.warns(RuntimeWarning, match="not monotone"):
        assert shapes.LogisticMap(-1, 0).inverse(0.4) == 0
    with pytest.warns(RuntimeWarning, match="not monotone"):
        found = with_context(HUMP).inverse(0.4, model=["v2", "v2"])
    assert found == pytest.approx([1 / 3, 1 / 3])


def test_margins_come_back_as_margins():
    frozen = MarginMap(MarginScale(-30, 10), shapes.IDENTITY)
    expected = [-np.inf, -30 - 10 * np.log(3), -30, np.inf]
    assert frozen.inverse([0, 0.25, 0.5, 1]) == pytest.approx(expected)


def test_each_context_and_version_has_its_own_threshold():
    frozen = with_context(shapes.IDENTITY)
    assert frozen.inverse(0.5) == pytest.approx(2 / 3)
    assert frozen.inverse(0.5, context={"country": "FR"}, model="v1") == pytest.approx(1 / 4)
    rows = pd.DataFrame({"country": ["FR", "DE", None]})
    assert frozen.inverse(0.5, context=rows) == pytest.approx([2 / 5, 2 / 3, 2 / 3])
    assert frozen.inverse([0.5, 0, 0.2], context=rows) == pytest.approx([2 / 5, 0, 1 / 3])
    assert with_context(LINE).inverse(0.8, context=rows)[1] == np.inf


def test_refusals():
    with pytest.raises(TypeError, match="multiclass"):
        shapes.SoftmaxMap.of_temperature("logits", 2).inverse(0.5)
    for q in (1.5, np.nan):
        with pytest.raises(ValueError, match="q"):
            LINE.inverse(q)
