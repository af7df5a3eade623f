"""Effects of context against known truths, and the one map that holds them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax

import driftcal
from driftcal import FrozenMap, LiveCalibrator
from tests.live.helpers import saved_bytes
from tests.live.world import World


@pytest.fixture(scope="module")
def shop():
    """Effects of a category, of a number's size either way, and of one country on one version."""
    world = World(steps=120, each=600)
    n, rng = world.p.size, world.rng
    country, size, model = (
        rng.choice(["FR", "DE", "US"], n),
        rng.normal(size=n),
        rng.integers(2, size=n),
    )
    amount = np.where(rng.random(n) < 0.1, np.nan, size)
    world.context, world.model = {"country": country, "amount": amount}, model
    shift = 0.5 * (country == "US") + np.where(np.isnan(amount), -1, 0.6 * abs(size))
    world.shift(shift + 0.7 * ((country == "FR") & (model == 1)))
    world.forecasts = world.play(context=world.context, model=model)
    return world


def test_categories_numbers_missing_values_and_pairs_are_learned(shop):
    late = shop.at >= 80
    assert shop.left(shop.forecasts, late) < 0.05
    cell = late & (shop.context["country"] == "FR") & (shop.model == 1)
    assert shop.factor(shop.forecasts, cell) < 1.06
    assert shop.factor(shop.forecasts, late & np.isnan(shop.context["amount"])) < 1.15


def test_the_frozen_map_is_the_live_forecast(shop):
    frozen = FrozenMap.from_json(shop.live.freeze(context=True).to_json())
    p = np.array([0, 1e-9, 0.2, 0.5, 0.9, 1])
    context = {
        "country": ["FR", None, "new", "US", "DE", "FR"],
        "amount": [0.1, -9, np.nan, np.inf, 1, 0],
    }
    for given in (context, {"amount": 0.3}, None):
        for model in (None, "new", [0, 1, 1, 0, 1, 0]):
            expected = shop.live.calibrate(p, context=given, model=model)
            assert frozen.calibrate(p, context=given, model=model) == pytest.approx(
                expected, abs=1e-12
            )


def test_scores_keep_their_order_within_a_context(shop):
    p = np.linspace(0, 1, 2001)
    for country in ("FR", "US"):
        forecasts = shop.live.calibrate(p, context={"country": country, "amount": 2.0}, model=1)
        assert (np.diff(forecasts) > 0).all()


def test_useless_columns_cost_next_to_nothing_and_memory_is_bounded():
    world = World(steps=80)
    n = world.p.size
    context = {f"kind{k}": world.rng.integers(4**k, size=n) for k in range(1, 5)}
    context |= {"number": world.rng.normal(size=n), "unique": np.arange(n).astype(str)}
    assert world.excess(world.play(context=context)) < 15


def test_a_cell_that_reports_quickly_is_not_taken_for_one_that_is_off():
    world = World()
    is_slow = world.rng.random(world.p.size) < 0.5
    forecasts = world.play(world.known + 10 * is_slow, context={"is_slow": is_slow})
    assert world.excess(forecasts) < 15


def test_early_reports_move_the_cell_that_they_belong_to():
    world = World(steps=200, window=40)
    country = world.rng.integers(8, size=world.p.size)
    bursts = world.rng.normal(0, 0.6, (world.steps // 20, 8))
    forecasts = world.shift(bursts[world.at // 20, country]).play(context={"country": country})
    assert (
        world.left(forecasts, world.at >= 120) < 0.7
    )  # Each burst is over before its windows close.


def test_one_bad_value_among_many_is_corrected():
    world = World(steps=100)
    merchant = world.rng.integers(100, size=world.p.size)
    forecasts = world.shift(1.6 * (merchant == 7)).play(context={"merchant": merchant})
    assert world.factor(forecasts, (merchant == 7) & (world.at >= 70)) < 1.3


def test_multiclass_streams_have_context():
    rng, live = (
        np.random.default_rng(0),
        LiveCalibrator(10, calibrator=driftcal.AutoMulticlassCalibrator()),
    )
    for step in range(30):
        ids, logits, kind = (
            step * 300 + np.arange(300),
            rng.normal(size=(300, 3)),
            rng.integers(3, size=300),
        )
        truth = softmax(logits + np.eye(3)[kind], axis=1)
        forecasts = live.issue(ids, logits, time=step, context={"kind": kind})
        live.resolve(ids, (rng.random((300, 1)) > truth.cumsum(axis=1)).sum(axis=1), time=step + 1)
    assert np.abs(forecasts - truth).mean() < 0.2 * np.abs(softmax(logits, axis=1) - truth).mean()
    frozen = live.freeze(context=True).calibrate(logits, context={"kind": kind})
    assert frozen == pytest.approx(live.calibrate(logits, context={"kind": kind}), abs=1e-12)


@pytest.mark.parametrize(
    ("column", "kind", "names"),
    [
        ([1.5, None], "number", None),
        (pd.Series([1.5, None], dtype="Float64"), "number", None),
        ([7, None], "category", ["7", ""]),
        (pd.Series([7, None], dtype="Int64"), "category", ["7", ""]),
        (pl.Series([7, None]), "category", ["7", ""]),
        (np.array([True, False]), "category", ["true", "false"]),
        (pd.Series([0.5, 2.0], dtype="category"), "category", ["0.5", "2"]),
        (pd.Categorical([0.5, 2.0]), "category", ["0.5", "2"]),
        (pd.Series(pd.cut([1, 7], [0, 5, 10])), "category", ["(0, 5]", "(5, 10]"]),
        (pd.Series(["a", None]), "category", ["a", ""]),
    ],
)
def test_floats_are_numbers_and_all_else_is_a_category(column, kind, names):
    live = LiveCalibrator(10)
    live.issue([1, 2], [0.5, 0.5], time=0, context={"x": column})
    assert live.columns == {"x": kind}
    assert names is None or live._stream.vocabulary.categories["x"].names == names


def test_frames_and_dicts_give_the_same_state_and_a_column_may_come_late():
    def state(frame):
        live = LiveCalibrator(10)
        for step in range(6):
            context = (
                frame({"a": ["x", "y"] * 20, "b": np.arange(40.0)}) if step in (2, 4) else None
            )
            live.issue(step * 40 + np.arange(40), np.full(40, 0.3), time=step, context=context)
            live.resolve(step * 40 + np.arange(40), np.arange(40) % 2, time=step)
        return saved_bytes(live)

    assert state(dict) == state(pd.DataFrame) == state(pl.DataFrame)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"country": [0.5, 1.0]}, r"\['country'\]\[0\] is 0.5, but this column holds categories"),
        ({"amount": [1.0, "x"]}, r"\['amount'\]\[1\] is 'x', but this column holds numbers"),
        ({"new": "x", "country": ["a"] * 3}, "has shape"),
        ({"new": ["x" * 257, "y"]}, "257 characters"),
        ({"model": "v1"}, "pass it as model="),
        ({1: "x"}, "a name must be text"),
        ({f"c{i}": "x" for i in range(31)}, "33 columns"),
        (["FR", "DE"], "dict of columns"),
    ],
)
def test_bad_context_is_named_and_changes_nothing(context, message):
    live = LiveCalibrator(10)
    live.issue(0, 0.5, time=0, context={"country": "FR", "amount": 1.0})
    before = saved_bytes(live)
    with pytest.raises((ValueError, TypeError), match=message):
        live.issue([1, 2], [0.5, 0.5], time=5, context=context)
    assert saved_bytes(live) == before


def test_a_full_column_says_so_and_makes_room_as_values_fall_out_of_use():
    live = LiveCalibrator(1, max_segments=40)
    for step in range(40):
        ids = step * 1000 + np.arange(1000)
        live.issue(ids, np.full(1000, 0.5), time=step, segment=ids % 40 + 40 * (step > 2))
        live.resolve(ids, ids // 40 % 2, time=step)
        assert step or live.status().full_columns == ["segment"]
    assert len(live.segments()) <= 40
    assert "45" in live.segments()


@pytest.mark.parametrize(
    "returned",
    [
        lambda p: np.column_stack([1 - p, p])[:, 1],
        lambda p: p.astype(np.float32),
        lambda p: np.frombuffer(p.tobytes()),
        lambda p: p,
    ],
)
def test_a_user_s_calibrator_may_return_any_sort_of_array(returned):
    class Unchanged(driftcal.BinaryCalibrator):
        def _forecast(self, scores):
            return returned(scores)

        def _learn(self, *batch):
            pass

    live, p = LiveCalibrator(2, calibrator=Unchanged()), np.tile([0.125, 0.25, 0.375, 0.5], 50)
    assert live.issue(range(200), p, time=0).tolist() == p.tolist()
    for step in range(1, 20):
        ids, given = step * 200 + np.arange(200), p.copy()
        q = live.issue(ids, given, time=step, segment=ids % 2)
        live.resolve(ids, ids % 2, time=step)
        assert (given == p).all()
    assert q[1] > 0.5 > q[2]
