"""Context, and the other columns that only a live calibrator takes."""

import json
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import driftcal
from driftcal import tables
from tests.cli import shop
from tests.cli.shop import ARGUMENTS, FLAGS, day

CONTEXT = "--context", "country", "--context", "new", "--number", "amount"
TWO = "orders", "--outcomes", "frauds"


def with_context(days=8):
    """The scores of orders from FR are right, and the rest's are five times too high."""
    orders, frauds = shop.tables(days, bias=1)
    rng, n = np.random.default_rng(1), len(orders)
    orders = orders.with_columns(
        country=pl.Series(rng.choice(["FR", "DE", None], n).tolist()),
        new=rng.random(n) < 0.5,
        amount=pl.Series(rng.integers(1, 99, n)).set(pl.Series(rng.random(n) < 0.1), None),
    )
    risky = orders.filter((pl.col("country") == "FR") | (pl.col("order") % 5 == 0))
    return orders, frauds.join(risky, on="order", how="semi")


def context_of(orders):
    return orders.select("country", "new", pl.col("amount").cast(float))


def joined(orders, frauds):
    return orders.join(frauds.with_columns(y=1), on="order", how="left", maintain_order="left")


def test_context_is_learned_remembered_published_and_applied(run):
    orders, frauds = with_context()
    shop.land("orders", orders, "part.csv")
    shop.land("frauds", frauds)
    run("replay", *TWO, *FLAGS, *CONTEXT, "--as-of", day(6), "--save", "state")
    assert run("update", "state", *TWO, "--as-of", day(8), "--publish", "maps").code in (0, 3)
    live = driftcal.load("state")
    assert live.columns == {"country": "category", "new": "category", "amount": "number"}
    french, german = live.calibrate([0.3, 0.3], context={"country": ["FR", "DE"]})
    assert french > 0.2 > 0.12 > german
    wanted = live.calibrate(orders["p"], context=context_of(orders))
    whole = tables.replay(
        orders, frauds, **ARGUMENTS, context=["country", "new"], number="amount", as_of=day(8)
    )
    assert whole.live.calibrate(orders["p"], context=context_of(orders)) == pytest.approx(
        wanted, abs=1e-12
    )

    exported = run("export", "state", "--format", "json", "--context").out
    assert json.loads(exported) == json.loads(Path("maps/map-latest.json").read_text())
    assert "add --context" in run("export", "state", "--format", "json").err
    for source in (["state"], ["maps/map-latest.json", "--score", "p"]):
        assert run("apply", source[0], "orders", *source[1:], "--out", "out.parquet").err == ""
        assert pl.read_parquet("out.parquet")["calibrated"].to_numpy() == pytest.approx(wanted)
    orders.drop("amount").write_csv("lacking.csv")
    assert run("apply", "state", "lacking.csv").refused("no column 'amount'")


def test_arrays_and_tables_agree_on_every_live_column():
    orders, frauds = with_context(days=5)
    rng, n = np.random.default_rng(2), len(orders)
    orders = orders.with_columns(
        wait=pl.Series(rng.choice(["2d", "60h", None], n).tolist()),
        seen=rng.random(n) < 0.8,
        chance=rng.uniform(0.5, 1, n),
        kept=rng.uniform(1, 2, n),
    )
    names = {
        "row_window": "wait",
        "observed": "seen",
        "propensity": "chance",
        "sampling_weight": "kept",
    }
    log = joined(orders, frauds)
    by_name = tables.replay(
        orders, frauds, **ARGUMENTS, **names, context=["country", "new"], number="amount"
    )
    by_value = driftcal.replay(
        *(log["p"], log["y"]),
        **{"time": log["at"], "outcome_time": log["reported"], "ids": log["order"]},
        **{"window": "3d", "unreported": "negative", "context": context_of(log)},
        **{argument: log[name] for argument, name in names.items()},
    )
    assert by_name.forecasts["auto"].tolist() == by_value.forecasts["auto"].tolist()
    assert by_name.scores == by_value.scores


def test_blocked_orders_are_not_negatives_and_those_let_through_stand_for_them():
    orders, frauds = shop.tables(bias=1)
    chance = np.where(orders["p"] > 0.3, 0.25, 1)
    seen = np.random.default_rng(1).random(len(orders)) < chance
    orders = orders.with_columns(chance=chance, seen=seen)
    frauds = frauds.join(orders.filter("seen"), on="order", how="semi")
    result = tables.replay(
        orders, frauds, **ARGUMENTS, observed="seen", propensity="chance", as_of=day(12)
    )
    assert result.live.calibrate(0.45) == pytest.approx(0.45, abs=0.06)
    old = joined(orders, frauds).filter("seen", pl.col("at") < day(9))
    wanted = driftcal.log_loss(old["y"].fill_null(0), old["p"], sample_weight=1 / old["chance"])
    assert (result.n_rows, result.scores["raw"]["log_loss"]) == (len(old), pytest.approx(wanted))


def test_a_row_is_scored_once_its_own_window_has_closed():
    orders = {"order": [1, 2, 3], "p": [0.2, 0.4, 0.6], "at": [0, 0, 100], "wait": [10, 500, 10]}
    flags = ARGUMENTS | {"row_window": "wait"}
    result = tables.replay(orders, {"order": [], "reported": []}, **flags | {"window": None})
    assert (result.n_rows, result.live.status().pending) == (1, 2)
    with pytest.raises(ValueError, match="longer than the stream's"):
        tables.replay(orders, {"order": [], "reported": []}, **flags | {"window": 60})


def test_made_up_ids_never_become_negatives():
    log = joined(*shop.tables(days=6, bias=1))
    times = {"time": log["at"], "outcome_time": log["reported"], "window": "3d"}
    live = driftcal.replay(log["p"], log["y"], **times, unreported="negative").calibrators["auto"]
    for number in range(6, 11):
        assert live.calibrate(0.3) == pytest.approx(0.3, abs=0.03)
        live.advance(day(number))


def test_the_outcome_cannot_be_context(replay):
    assert replay("p,y\n0.5,1\n", "--context", "y").refused("comes with the outcome")


def test_published_sql_reads_the_logs_own_columns(run):
    orders, frauds = with_context(days=5)
    log = joined(orders, frauds).with_columns(
        release=pl.when("new").then(pl.lit("b")).otherwise(pl.lit("a"))
    )
    log.write_parquet("log.parquet")
    flags = "--outcome", "y", "--segment", "country", "--model", "release", "--number", "amount"
    run("replay", "log.parquet", *FLAGS, *flags, "--save", "state", "--publish", "maps")
    run("apply", "state", "log.parquet", "--out", "out.parquet")
    wanted = pl.read_parquet("out.parquet")["calibrated"].to_numpy()
    with duckdb.connect() as warehouse:
        warehouse.execute("CREATE TABLE events AS FROM 'log.parquet'")
        query = f"SELECT {Path('maps/map-latest.sql').read_text()} AS calibrated FROM events"
        assert warehouse.sql(query).pl()["calibrated"].to_numpy() == pytest.approx(wanted)
        script = run("export", "state", "--context", "--format", "sql-tables").out
        found = warehouse.sql(script).pl().sort("order")["calibrated"]
        assert found.to_numpy() == pytest.approx(wanted)
