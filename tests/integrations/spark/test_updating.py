"""A nightly update on the executors agrees with one on a single machine."""

import warnings
import zipfile
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import driftcal
from driftcal import tables
from driftcal.cli import main
from tests.cli import shop
from tests.cli.shop import ARGUMENTS, SCORES, day
from tests.live.test_formats import ARCHIVE

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:forecasts left out")]

ORDERS, FRAUDS = shop.tables(days=9, per_day=20_000)
_RNG = np.random.default_rng(1)
ORDERS = ORDERS.with_columns(
    country=_RNG.choice(["FR", "DE"], len(ORDERS)), amount=_RNG.integers(0, 7, len(ORDERS))
)
_SAFE = ORDERS.filter(pl.col("country") == "DE", pl.col("order") % 2 == 0)
FRAUDS = FRAUDS.join(_SAFE, on="order", how="anti")
CONTEXT = {"context": "country", "number": "amount"}


@pytest.fixture(scope="module")
def both(session, tmp_path_factory):
    """Every row comes twice, and the outcomes' ids are text."""
    folder = tmp_path_factory.mktemp("tables")
    shop.land(folder / "orders", pl.concat([ORDERS, ORDERS]))
    shop.land(folder / "frauds", pl.concat([FRAUDS, FRAUDS]).cast({"order": str}))
    return [session.read.parquet(str(folder / name)) for name in ("orders", "frauds")]


def forecasts_of(forecaster):
    return np.array(
        [forecaster.calibrate(SCORES, context={"country": c, "amount": 3.0}) for c in ("FR", "DE")]
    )


@pytest.fixture(scope="module")
def wanted():
    return tables.replay(ORDERS, FRAUDS, **ARGUMENTS, **CONTEXT, as_of=day(9)).live


def assert_same_counts(live, wanted):
    for name in ("issued", "resolved", "pending", "blocked", "models"):
        assert live.status()[name] == wanted.status()[name], name


def assert_agrees(live, wanted):
    ours, theirs = (each.status().scores["raw"] for each in (live, wanted))
    assert ours["observed"] == pytest.approx(theirs["observed"], rel=1e-6)
    assert forecasts_of(live) == pytest.approx(forecasts_of(wanted), rel=1e-6)
    french, german = forecasts_of(live)
    assert (german < 0.7 * french).all()


def test_nights_agree_with_one_machine_and_a_rerun_changes_nothing(spark, both, wanted, tmp_path):
    state, maps = tmp_path / "state", tmp_path / "maps"
    spark.update(state, *both, **ARGUMENTS, **CONTEXT, as_of=day(5), publish=maps)
    for number in (9, 9):
        live = spark.update(state, *both, as_of=day(number), publish=maps)
    assert_agrees(live, wanted)
    assert forecasts_of(driftcal.load(state)).tolist() == forecasts_of(live).tolist()
    published = driftcal.FrozenMap.from_json((maps / "map-000002.json").read_text())
    assert published.calibrate(SCORES) == pytest.approx(live.calibrate(SCORES), abs=1e-6)
    assert not (maps / "map-000003.json").exists()

    before = state.read_bytes()
    with pytest.raises(ValueError, match="must hold all since 2025-03-07 00:00"):
        spark.update(state, both[0].where("day >= '2025-03-09'"), both[1], as_of=day(10))
    with pytest.raises(ValueError, match=r"score 'p' must be from 0 to 1 \(invalid rows"):
        spark.update(state, both[0].withColumn("p", both[0].p * 2), both[1], as_of=day(10))
    with pytest.raises(ValueError, match="other columns or settings"):
        spark.update(state, *both, unreported="ignore")
    with pytest.raises(ValueError, match="kept by Spark"):
        tables.update(state, ORDERS, FRAUDS)
    assert state.read_bytes() == before


def test_it_carries_on_from_a_replay_on_one_machine(spark, both, wanted, tmp_path):
    tables.replay(ORDERS, FRAUDS, **ARGUMENTS, **CONTEXT, as_of=day(5), save=tmp_path / "state")
    assert_agrees(spark.update(tmp_path / "state", *both, as_of=day(9)), wanted)


def frames(session, *both):
    return [session.createDataFrame(rows.to_arrow()) for rows in both]


def test_a_busy_stream_is_sampled_as_on_one_machine(spark, session, tmp_path):
    both = shop.tables(days=7, per_day=60_000)
    live = spark.update(tmp_path / "state", *frames(session, *both), **ARGUMENTS, as_of=day(7))
    wanted = tables.replay(*both, **ARGUMENTS, as_of=day(7)).live
    assert live.status().issued < 0.7 * wanted.status().issued
    assert live.calibrate(SCORES) == pytest.approx(wanted.calibrate(SCORES), rel=1e-6)


def test_a_state_of_the_last_release_carries_on(spark, session, tmp_path):
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    both = frames(session, *shop.tables())
    live = spark.update(tmp_path / "spark.driftcal", *both, as_of=day(12))
    wanted = tables.replay(*shop.tables(), **ARGUMENTS, as_of=day(12)).live
    assert live.status().issued == wanted.status().issued
    assert live.calibrate(SCORES) == pytest.approx(wanted.calibrate(SCORES), abs=0.03)


def test_retries_reused_ids_and_versions_count_as_on_one_machine(spark, session, tmp_path):
    def later(rows, **delay):
        return rows.with_columns(pl.col(pl.Datetime) + timedelta(**delay))

    orders, frauds = shop.tables(days=11)
    orders = orders.with_columns(v=pl.lit("a"), seen=pl.col("order") % 7 > 0, chance=0.8)
    kind = pl.col("order") % 40
    retries = later(orders.filter(kind < 4), days=1.5).with_columns(p=0.99)  # Over two checkpoints.
    shadows = orders.filter(kind == 4).with_columns(v=pl.lit("b"))
    reused = later(orders.filter(kind == 5), days=3.5)
    after_a_retry = later(orders.filter(kind == 0), days=3.5)
    orders = pl.concat([orders, retries, shadows, reused, after_a_retry])
    frauds = pl.concat([frauds, later(frauds[::9], hours=1)])
    named = ARGUMENTS | {"model": "v", "observed": "seen", "propensity": "chance"}
    state, both = tmp_path / "state", frames(session, orders, frauds)
    for number in (5, 8, 11):
        live = spark.update(state, *both, **named, as_of=day(number))
    assert_same_counts(live, tables.replay(orders, frauds, **named, as_of=day(11)).live)
    with pytest.raises(ValueError, match="lacks the earlier uses of some open ids"):
        spark.update(state, both[0].where("at >= '2025-03-09'"), both[1], as_of=day(12))


def test_a_number_far_from_zero_keeps_its_effect(spark, session, tmp_path):
    orders, frauds = shop.tables(days=6, per_day=5000)
    orders = orders.with_columns(year=2020 + pl.col("order") % 4)
    frauds = frauds.filter((pl.col("order") % 4 > 0) | (pl.col("order") % 12 == 0))
    both = frames(session, orders, frauds)
    live = spark.update(tmp_path / "state", *both, **ARGUMENTS, number="year")
    low, usual = live.calibrate([0.3, 0.3], context={"year": [2020.0, 2021.0]})
    assert (low, usual) == pytest.approx((0.06, 0.18), abs=0.025)


def test_what_it_cannot_honour_is_refused_or_warned_of(spark, session, tmp_path):
    def warnings_of(orders, frauds, number):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "The calibrated forecasts")
            spark.update(state, *frames(session, orders, frauds), **named, as_of=day(number))
        return " ".join(str(each.message) for each in caught if each.category is UserWarning)

    orders, frauds = shop.tables(days=9)
    frauds, state = frauds.with_columns(y=1), tmp_path / "state"
    named, both = ARGUMENTS | {"outcome": "y"}, frames(session, orders, frauds)
    for flag in ("weight", "positive", "negative", "classes", "date_order", "encoding"):
        with pytest.raises(ValueError, match=f"does not take {flag}"):
            spark.update(state, *both, **named, **{flag: "dmy"})
    in_milliseconds = frauds.with_columns(pl.col("reported").dt.epoch("ms"))
    with pytest.raises(ValueError, match=r"outcome_time 'reported' .* not milliseconds"):
        warnings_of(orders, in_milliseconds, 5)

    old = orders.filter(pl.col("at") < day(2))["order"].max()
    is_late = (pl.col("order") <= old) & pl.col("reported").is_between(day(2), day(5))
    assert warnings_of(orders, frauds.filter(~is_late), 5) == ""
    with pytest.raises(ValueError, match="other columns or settings"):
        spark.update(state, *both, keep_rate=0.5)
    assert f"too late to be used: {len(frauds.filter(is_late))}." in warnings_of(orders, frauds, 6)

    new = frauds.filter(pl.col("reported").is_between(day(6), day(7)))
    odd = [
        new[:2].with_columns(y=0, reported=pl.col("reported") + timedelta(seconds=1)),
        new.with_columns(order=-pl.col("order")),
        new[:3].with_columns(order=pl.lit(0, pl.Int64), reported=pl.lit(None, pl.Datetime)),
    ]
    some = orders.filter(pl.col("at") < day(6), pl.col("order") % 100 > 0)
    said = warnings_of(some, pl.concat([frauds, *odd]), 7)
    for doubt in ("same id: 2.", "match no forecast", "never learned: 3", "no forecasts since"):
        assert doubt in said
    assert "rows that were open at the last update" in said


@pytest.mark.filterwarnings("ignore:The limits on the odds")
def test_what_was_steered_holds_in_later_nights_as_on_one_machine(spark, session, tmp_path):
    orders, frauds = shop.tables(days=10, per_day=1500)
    is_new = (pl.col("at") > day(5)) & (pl.col("order") % 2 == 0)
    orders = orders.with_columns(
        shop=pl.when(is_new).then(pl.lit("new")).otherwise((pl.col("order") % 3).cast(str)),
        sex=pl.col("order") % 5,
    )
    junk = orders.filter(is_new).select("order", reported=pl.col("at") + timedelta(hours=20))
    frauds = pl.concat([frauds.join(junk, on="order", how="anti"), junk])
    named = ARGUMENTS | {"context": "shop", "watch": "sex", "goals": {"a": {"alert_rate": 0.1}}}
    ours, theirs, both = tmp_path / "ours", tmp_path / "theirs", frames(session, orders, frauds)
    spark.update(ours, *both, **named, as_of=day(7))
    tables.replay(orders, frauds, **named, as_of=day(7), save=theirs)
    for state in map(str, (ours, theirs)):  # The checkpoint has not yet seen that shop.
        assert main(["exclude", state, "--since", str(day(5)), "--where", "shop=new"]) == 0
        assert main(["erase", state, "shop=gone"]) == 0
    limits = {"odds_within": (0.58, 2), "as_of": day(10)}
    live = spark.update(ours, *both, **named, **limits, publish=tmp_path / "maps")
    wanted = tables.update(theirs, orders, frauds, **limits).live
    assert [each.action for each in live.changes()] == ["exclude", "erase", "configure"]
    got = live.calibrate(SCORES, context={"shop": "new", "sex": 1})
    assert got == pytest.approx(wanted.calibrate(SCORES, context={"shop": "new"}), rel=0.01)
    assert (got < 0.8 * SCORES).all()
    assert got[-1] == pytest.approx(0.58 / 1.58)
    published = driftcal.FrozenMap.from_json((tmp_path / "maps/map-latest.json").read_text())
    assert (list(published.columns), list(published.thresholds)) == (["shop"], ["a"])
    spark.update(ours, *both, watch="shop", as_of=day(10))
    assert not driftcal.load(ours).freeze(context=True).columns


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_longer_window_reaches_the_forecasts_of_the_checkpoint(spark, session, tmp_path):
    orders, frauds = shop.tables(days=9)
    state, both = tmp_path / "state", frames(session, orders, frauds)
    spark.update(state, *both, **ARGUMENTS | {"window": "1d"}, as_of=day(5))
    spark.update(state, *both, window="3d", as_of=day(6))
    status = spark.update(state, *both, as_of=day(9)).status()
    is_quick = pl.col("reported") <= pl.col("at") + timedelta(days=1)
    heard = orders.join(frauds, on="order").filter(is_quick | (pl.col("at") >= day(3)))
    assert (status.resolved, status.duplicates, status.unknown) == (len(heard), 0, 0)
