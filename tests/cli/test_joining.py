"""A back-test from a table of forecasts and a table of outcomes."""

import errno
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import driftcal
from driftcal import tables
from driftcal.tables import database, joining
from tests.cli import shop
from tests.cli.shop import ARGUMENTS, FLAGS, day

TWO = "replay", "orders", "--outcomes", "frauds", *FLAGS


@pytest.fixture
def joined(run):
    """Replay two small files, with a window of 100 s."""

    def joined(orders, frauds, *flags):
        Path("a.csv").write_text(orders.replace(" ", "\n"))
        Path("b.csv").write_text(frauds.replace(" ", "\n"))
        return run(
            *("replay", "a.csv", "--outcomes", "b.csv", "--id", "id", "--score", "p", "--json"),
            *("--time", "t", "--outcome-time", "u", "--window", "100s", *flags),
        )

    return joined


def test_a_perfect_model_is_not_blamed_for_the_end_of_its_log():
    orders, frauds = shop.tables(days=5, per_day=2000, bias=1, longest_delay=0.1)
    result = tables.replay(orders, frauds, **ARGUMENTS)
    end = max(orders["at"].max(), frauds["reported"].max())
    old = orders.filter(pl.col("at") < end - (day(3) - day(0)))
    y = old["order"].is_in(frauds["order"].to_list())
    assert result.n_rows == len(old)
    assert result.n_left_out == len(frauds) - y.sum() > 1000
    assert result.n_rows + result.n_left_out + result.n_pending == len(orders)
    assert result.scores["raw"]["log_loss"] == pytest.approx(driftcal.log_loss(y, old["p"]))
    ratio = result.differences["auto"].observed_over_expected
    assert ratio.low < 1 < ratio.high


def test_quick_outcomes_are_left_out_while_slow_ones_are_awaited():
    """Positives take 1 s and negatives 50 s, so the last 50 s hold only positives."""
    time, y = np.arange(200.0), np.arange(200) % 2
    known = time + np.where(y, 1, 50)
    y, known = (np.where(known < 200, each, np.nan) for each in (y, known))
    result = driftcal.replay([0.5] * 200, y, time=time, outcome_time=known, window=150)
    assert (result.n_rows, result.n_left_out) == (149, 25)


@pytest.mark.parametrize("name", ["part-0.parquet", "part-0.csv"])
def test_folders_patterns_frames_and_a_join_by_hand_agree(run, name):
    orders, frauds = shop.tables(days=6)
    shop.land("orders", orders, name)
    shop.land("frauds", frauds, name)
    Path("orders/_temporary").mkdir()
    Path("orders/_temporary/part-9.csv").write_text("unfinished")
    log = orders.join(frauds.with_columns(y=1.0), on="order", how="left", maintain_order="left")
    by_hand = driftcal.replay(
        log["p"],
        log["y"],
        time=log["at"],
        outcome_time=log["reported"],
        window="3d",
        unreported="negative",
    )
    printed = run(*TWO, "--json", "--out", "out.parquet")
    # Without ids, the rows of one period are learned in another order.
    assert printed.json["methods"]["auto"] == pytest.approx(by_hand.scores["auto"], abs=1e-4)
    assert (printed.json["methods"]["raw"], printed.err) == (by_hand.scores["raw"], "")
    assert printed.json["join"]["matched"] == len(frauds)
    assert (
        run("replay", "orders/day=*", "--outcomes", "frauds/*/part*", *FLAGS, "--json") == printed
    )
    out = pl.read_parquet("out.parquet")
    assert out["calibrated"].to_numpy() == pytest.approx(by_hand.forecasts["auto"], abs=1e-3)
    assert out["day"].to_list() == orders["at"].dt.date().cast(str).to_list()
    for frames in ((orders, frauds), (orders.to_pandas(), frauds.to_pandas())):
        forecasts = tables.replay(*frames, **ARGUMENTS).forecasts["auto"]
        assert forecasts.tolist() == out["calibrated"].to_list()


def test_as_of_gives_what_the_tables_would_have_given_then():
    orders, frauds = shop.tables(days=8)
    then = orders.filter(pl.col("at") < day(5)), frauds.filter(pl.col("reported") < day(5))
    hidden, cut = (
        tables.replay(*t, **ARGUMENTS, as_of="2025-03-06") for t in ((orders, frauds), then)
    )
    assert (hidden.scores, hidden.join) == (cut.scores, cut.join)
    assert hidden.live.calibrate(0.3) == cut.live.calibrate(0.3)
    assert hidden.n_rows == len(orders.filter(pl.col("at") < day(2)))
    log = orders.join(frauds.with_columns(y=1), on="order", how="left")
    for id in ("order", None):
        one_table = tables.replay(log, **ARGUMENTS | {"id": id}, outcome="y", as_of=day(5))
        assert one_table.scores["raw"] == cut.scores["raw"]
        assert one_table.scores["auto"] == pytest.approx(cut.scores["auto"], abs=0 if id else 1e-6)


@pytest.mark.parametrize("as_id", [int, "#{}".format])
def test_a_saved_state_takes_later_outcomes_by_their_real_ids(tmp_path, as_id):
    orders, frauds = (
        t.with_columns(order=pl.Series(map(as_id, t["order"]))) for t in shop.tables(days=9, bias=1)
    )
    tables.replay(orders, frauds, **ARGUMENTS, as_of=day(6), save=tmp_path / "state")
    live = driftcal.load(tmp_path / "state")
    later = frauds.join(orders, on="order").filter(
        pl.col("at") < day(6), pl.col("reported") >= day(6)
    )
    later = later.sort("reported")
    assert live.resolve(later["order"], [1] * len(later), time=later["reported"]).accepted == len(
        later
    )
    live.advance(day(10))
    assert live.calibrate(0.3) == pytest.approx(0.3, abs=0.03)


def test_without_ids_pending_forecasts_do_not_become_negatives(run):
    orders, frauds = shop.tables(days=6, bias=1)
    orders.join(frauds.with_columns(y=1), on="order", how="left").write_parquet("log.parquet")
    assert "--id" in run("replay", "log.parquet", *FLAGS[2:], "--outcome", "y", "--save", "s").err
    live = driftcal.load("s")
    live.advance(day(8))
    live.advance(day(10))
    assert live.calibrate(0.3) == pytest.approx(0.3, abs=0.03)


def test_the_join_is_counted(joined):
    orders = "id,p,t 1,.2,0 2,.2,0 2,.9,5 3,.2,0 4,.2,0 5,.2,0 6,.2,500"
    run = joined(orders, "id,y,u 1,1,9 1,1,10 2,1,30 2,0,20 x7,1,5 3.0,0,9 4,,", "--outcome", "y")
    assert run.json["join"] == {
        "forecasts": 6,
        "matched": 3,
        "unmatched": 1,
        "repeated": 2,
        "contradicting": 1,
        "repeated_forecasts": 1,
        "id_types": {"forecasts": "integers", "outcomes": "text"},
        "unmatched_id": "x7",
    }
    assert run.json["methods"]["raw"]["brier"] == pytest.approx((0.64 + 0.04 + 0.04) / 3)
    assert "contradict" in run.err


def test_an_id_may_be_used_again_once_its_window_has_closed(joined):
    orders = "id,p,t 1,.1,0 1,.9,60 1,.2,120 1,.3,240 2,.5,0 2,.5,999"
    run = joined(orders, "id,u 1,130", "--unreported", "negative").json
    assert (run["join"]["forecasts"], run["join"]["repeated_forecasts"]) == (5, 1)
    assert run["methods"]["raw"]["brier"] == pytest.approx((0.01 + 0.64 + 0.09 + 0.25) / 4)


def test_one_outcome_serves_each_model_that_scored_its_id(joined):
    orders = "id,p,t,m 1,.2,0,a 1,.4,1,b 2,.5,999,a"
    run = joined(orders, "id,u 1,9", "--unreported", "negative", "--model", "m").json
    assert (run["rows"], run["join"]["matched"], run["join"]["repeated_forecasts"]) == (2, 1, 0)
    assert run["methods"]["raw"]["brier"] == pytest.approx((0.64 + 0.36) / 2)


@pytest.mark.parametrize(
    ("orders", "frauds", "flags", "causes"),
    [
        ("007,.2,0", "id,u 7,5", [], ["match no forecast", "leading zeros"]),
        (",.2,0", "id,u 7,5", [], ["row 1 (line 2) of a.csv", "must have an id"]),
        ("1.23457E+15,.2,0", "id,u 7,5", [], ["lost digits"]),
        ("7,.2,0", "key,u 7,5", [], ["b.csv has no column 'id'"]),
        ("7,.2,0", "id,u 7,2025-03-01", [], ["of b.csv", "plain numbers"]),
        ("7,.2,9", "id,u 7,15", ["--as-of", 9], ["no forecast from before 9"]),
        ("7,.2,0", "id,u 7,5", ["--as-of", "01/03/2025"], ["like 2025-03-01"]),
        ("7,.2,0", "id,u 7,5", ["--as-of", "2205-03-01"], ["in the future"]),
    ],
)
def test_tables_that_do_not_fit_are_refused(joined, orders, frauds, flags, causes):
    assert joined(f"id,p,t {orders}", frauds, "--unreported", "negative", *flags).refused(*causes)


def test_a_list_of_positives_must_be_meant(joined):
    orders = "id,p,t 7,.2,0 8,.2,999"
    assert joined(orders, "id,u 7,5").refused("--outcome", "--unreported negative")
    assert "column 'label'" in joined(orders, "id,u,Label 7,5,0", "--unreported", "negative").err
    assert joined(orders, "id,u", "--unreported", "negative").json["rows"] == 1


def test_a_log_younger_than_its_window_is_saved_but_not_scored(joined):
    run = joined("id,p,t 7,.2,0 8,.2,1", "id,u 7,5", "--unreported", "negative", "--save", "state")
    assert [run.json[key] for key in ("rows", "left_out", "pending")] == [0, 1, 1]
    assert "nothing can be scored yet" in run.err
    assert driftcal.load("state").resolve(8, 1, time=9).accepted == 1


def test_ids_that_a_float_may_have_rounded_are_refused():
    orders = {"order": [2**60 + 1], "p": [0.5], "at": [0]}
    with pytest.raises(ValueError, match=r"of the outcomes.*lost digits"):
        tables.replay(orders, {"order": [2.0**60], "reported": [1]}, **ARGUMENTS)


def test_what_is_in_a_folder_is_never_passed_over_in_silence(run):
    orders, frauds = shop.tables(days=4, per_day=50)
    shop.land("orders", orders)
    shop.land("frauds", frauds)
    assert run(*TWO, "--out", "orders/out.csv").refused("would become part of orders")
    assert run("replay", "nothing/*.csv", *TWO[2:]).refused("no file matches")
    Path("frauds/part-1.orc").write_text("rows")
    assert "unknown format are left out: 1, such as frauds/part-1.orc" in run(*TWO).err
    Path("orders/_delta_log").mkdir()
    assert run(*TWO).refused("Delta")


def test_repeats_are_found_when_the_ids_are_sorted_in_shares(monkeypatch):
    monkeypatch.setattr(joining, "_HASHES_PER_PASS", 100)
    orders = {"order": [*range(1000), *range(0, 1000, 10)], "p": [0.5] * 1100}
    outcomes = {"order": [*range(900), 7], "y": [0, 1] * 450 + [1]}
    found = tables.replay(orders, outcomes, id="order", score="p", outcome="y").join
    assert (found.forecasts, found.repeated_forecasts, found.repeated) == (1000, 100, 1)


@pytest.mark.parametrize("is_timed", [True, False])
@pytest.mark.parametrize("kind", [pl.Int64, pl.String])
def test_a_log_sorted_in_ranges_gives_the_same(monkeypatch, kind, is_timed):
    orders, frauds = (t.with_columns(pl.col("order").cast(kind)) for t in shop.tables(days=6))
    orders = orders.sample(fraction=1, shuffle=True, seed=0)
    orders = orders.with_columns(pl.col("at").dt.truncate("6h"))  # Ties lie on every edge.
    untimed = {"id": "order", "score": "p", "unreported": "negative"}
    arguments = ARGUMENTS if is_timed else untimed
    whole = tables.replay(orders, frauds, **arguments)
    monkeypatch.setattr(database, "_CELLS_PER_SORT", len(orders))
    in_parts = tables.replay(orders, frauds, **arguments)
    assert (in_parts.scores, in_parts.join) == (whole.scores, whole.join)
    assert whole.join.matched == len(frauds)


def test_files_may_differ_in_the_type_of_their_ids(run):
    Path("orders").mkdir()
    pl.DataFrame({"id": [1, 2], "p": [0.2, 0.4]}).write_parquet("orders/a.parquet")
    pl.DataFrame({"id": ["x", "03"], "p": [0.6, 0.8]}).write_parquet("orders/b.parquet")
    Path("told.csv").write_text("id,y\n2,1\nx,0\n03,1\n1,0\n")
    flags = "--id", "id", "--score", "p", "--outcome", "y", "--json"
    found = run("replay", "orders", "--outcomes", "told.csv", *flags).json
    assert found["methods"]["raw"]["brier"] == pytest.approx((0.04 + 0.36 + 0.36 + 0.04) / 4)


def test_a_full_scratch_folder_is_named(joined, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", refuse)
    failed = joined("id,p,t 1,0.5,0", "id,y,u 1,1,5", "--outcome", "y", "--save", "state")
    assert failed.refused("cannot work on the log in", "No space left")
    assert not Path("state").exists()
