"""Watched columns, limits, goals, exclusions and erasure, on a state and night after night."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import driftcal
from driftcal import tables
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.state.storage import save_state
from driftcal.evaluate.replaying.live import LivePlayer
from driftcal.tables.columns import Columns
from driftcal.tables.saved_state import load_saved, locked, with_metadata
from tests.cli import shop
from tests.cli.shop import ARGUMENTS, FLAGS, SCORES, day

ORDERS, FRAUDS = shop.tables(days=12, per_day=800, bias=1.0)
_RNG = np.random.default_rng(1)
ORDERS = ORDERS.with_columns(
    shop=_RNG.choice(["o'neil", "acme"], len(ORDERS)), sex=_RNG.choice(["f", "m"], len(ORDERS))
)
_SAFE = (pl.col("shop") == "acme") & (pl.col("order") % 2 == 0)
_SAFE |= (pl.col("sex") == "m") & (pl.col("order") % 3 > 0)
FRAUDS = FRAUDS.join(ORDERS.filter(_SAFE), on="order", how="anti")
UPDATE = "update", "state", "orders", "--outcomes", "frauds"
GOALS = {"review": {"alert_rate": 0.1}}


@pytest.fixture(scope="module")
def first_days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    shop.land(folder / "orders", ORDERS)
    shop.land(folder / "frauds", FRAUDS)
    steering = {"context": "shop", "watch": "sex", "goals": GOALS}
    tables.replay(ORDERS, FRAUDS, **ARGUMENTS, **steering, as_of=day(8), save=folder / "state")
    return folder


@pytest.fixture
def night(run, first_days):
    """A state that has seen eight days, and a function that runs one night's job."""
    shutil.copytree(first_days, ".", dirs_exist_ok=True)

    def night(number, *flags):
        done = run(*UPDATE, "--as-of", day(number), "--publish", "maps", "--json", *flags)
        assert done.code in (0, 3), done.err
        return json.loads(done.out)

    return night


def forecasts(**context):
    return driftcal.load("state").calibrate(SCORES, context=context)


def published(name="latest"):
    return driftcal.FrozenMap.from_json(Path(f"maps/map-{name}.json").read_text())


def in_sql(name):
    rows = ORDERS.head(500).to_arrow()
    query = f"SELECT {Path('maps', name).read_text()} AS x FROM rows"
    return duckdb.from_arrow(rows).query("rows", query).fetchnumpy()["x"], rows


def test_a_watched_column_gets_findings_and_is_in_no_forecast_or_map(night, run):
    found = night(9)["findings"]
    assert {"sex": "m"} in [each["where"] for each in found]
    assert forecasts(sex="f").tolist() == forecasts(sex="m").tolist()
    assert list(published().columns) == ["shop"]
    ORDERS.select("p", "shop").write_csv("new.csv")
    applied = run("apply", "state", "new.csv")
    assert (applied.code, applied.err) == (0, "")
    assert "sex" not in run("export", "state", "--format", "sql").err


@pytest.mark.parametrize("timing", [{}, ARGUMENTS])
def test_a_replay_forecasts_the_same_with_and_without_a_watched_column(timing):
    log = ORDERS.join(FRAUDS, on="order", how="left").head(4000)
    log = log.with_columns(y=pl.col("reported").is_not_null())
    plain, watched = (
        tables.replay(log, **{"score": "p", "outcome": "y"} | timing, watch=watch)
        for watch in ((), "sex")
    )
    np.testing.assert_allclose(watched.forecasts["auto"], plain.forecasts["auto"], rtol=1e-9)
    assert {"sex": "m"} in [each.where for each in watched.findings]


def test_a_watched_segment_changes_no_forecast(run):
    ORDERS.with_columns(y=pl.col("order").is_in(FRAUDS["order"].implode())).write_csv("log.csv")
    flags = "--score", "p", "--outcome", "y", "--segment", "sex", "--context", "shop"
    assert run("replay", "log.csv", *flags, "--watch", "sex", "--save", "state").code == 0
    live = driftcal.load("state")
    assert live.calibrate(0.3, segment="f") == live.calibrate(0.3, segment="m")
    assert run("replay", "log.csv", *flags, "--watch", "SHOP").refused("spell")
    assert run("replay", "log.csv", *flags, "--watch", "y").refused("comes with the outcome")


def test_an_update_takes_other_settings_once_and_keeps_its_open_forecasts(night):
    before = driftcal.load("state").status().pending
    flags = "--window", "4d", "--odds-within", 0.8, 1, "--watch", "shop", "--goal", "a:recall=0.5"
    done = night(8, *flags)
    assert done["changes"][0]["details"]["watch"] == ["sex", "shop"]
    assert (done["pending"], list(done["goals"])) == (before, ["a"])
    assert night(9, *flags)["changes"] == night(10)["changes"] == []
    status = driftcal.load("state").status()
    assert (status.unknown, status.expired) == (0, 0)
    for q in (forecasts(shop="acme"), published().calibrate(SCORES)):
        assert q / (1 - q) == pytest.approx(0.8 * SCORES / (1 - SCORES))
    night(10, "--odds-within", 0, "inf")
    assert published().limits is None


def test_a_goal_is_published_as_sql_that_decides_until_it_is_removed(night, run):
    cut = night(9)["goals"]["review"]["value"]
    acts, rows = in_sql("goal-review-000001.sql")
    q = published().calibrate(rows["p"], context={"shop": rows["shop"]})
    assert published().thresholds == {"review": cut}
    assert acts.tolist() == (q >= cut).tolist()
    assert 0.05 < acts.mean() < 0.14
    exported = run("export", "state", "--format", "sql", "--goal", "review").out
    assert exported == Path("maps/goal-review-latest.sql").read_text()
    assert run("export", "state", "--format", "sql", "--goal", "x").refused("no goal 'x'")
    assert run("configure", "state", "--no-goals").code == 0
    night(9)
    assert [path.name for path in Path("maps").glob("goal*")] == ["goal-review-000001.sql"]


def test_an_exclusion_holds_in_later_nights_and_can_be_withdrawn(night, run):
    junk = ORDERS.filter(pl.col("at").is_between(day(8), day(9))).select("order", reported="at")
    shop.land("frauds", junk, "junk.parquet")
    night(10)
    poisoned, span = forecasts(), ("--since", day(8), "--until", day(9))
    made = run("exclude", "state", *span, "--reason", "bad\nimport")
    assert made.out.startswith("exclusion 1: since 2025-03-09 00:00:00 UTC; until 2025-03-10")
    clean = tables.replay(ORDERS, FRAUDS, **ARGUMENTS, context="shop", as_of=day(10)).live
    assert forecasts() == pytest.approx(clean.calibrate(SCORES), rel=0.15)
    assert poisoned != pytest.approx(clean.calibrate(SCORES), rel=0.3)
    assert run("exclude", "state", "--list").out == made.out
    shutil.copy("state", "excluded")
    assert run("exclude", "state", "--withdraw", 1).out == "no exclusions\n"
    assert forecasts() == pytest.approx(poisoned, rel=0.02)
    trail = run("inspect", "state", "--json").json["changes"]
    assert [each["action"] for each in trail] == ["exclude", "withdraw"]
    assert "exclude: id 1; since 2025-03-09" in run("inspect", "state").out.split("Audit trail")[1]
    shutil.copy("excluded", "state")
    night(12)
    assert forecasts() == pytest.approx(clean.calibrate(SCORES), rel=0.15)


def test_a_renamed_column_keeps_its_effects_and_is_read_by_its_new_name(night, run):
    before = forecasts(shop="acme")
    assert "rename shop=seller" in run("configure", "state", "--rename", "shop=seller").out
    assert forecasts(seller="acme") == pytest.approx(before)
    shutil.rmtree("orders")
    shop.land("orders", ORDERS.rename({"shop": "seller"}))
    night(9)
    assert list(published().columns) == ["seller"]
    assert run("configure", "state", "--drop", "seller", "--unwatch", "sex").code == 0
    night(10)
    assert list(published().columns) == ["sex"]


@pytest.mark.parametrize("dialect", ["duckdb", "spark"])
def test_an_erased_value_leaves_the_state_and_every_published_file(night, run, dialect):
    night(9, "--dialect", dialect)
    Path("maps/map-000007.sql").write_text("'acme', as a killed job left it")
    other = published("000001").calibrate(SCORES, context={"shop": "o'neil"})
    assert b"acme" in Path("maps/goal-review-000001.sql").read_bytes()
    run("configure", "state", "--rename", "shop=seller")
    done = run("erase", "state", "seller=acme", "--publish", "maps", "--reason", "acme asked")
    assert (done.code, done.err) == (0, "")
    assert not [path for path in Path("maps").iterdir() if b"acme" in path.read_bytes()]
    assert "acme" not in run("inspect", "state", "--json").out
    assert forecasts(seller="acme").tolist() == forecasts(seller="new").tolist()
    kept = published("000001")
    assert kept.calibrate(SCORES, context={"shop": "o'neil"}).tolist() == other.tolist()
    assert ("`p`" in Path("maps/map-000001.sql").read_text()) == (dialect == "spark")
    assert "no such value" in run("erase", "state", "seller=acme", "--publish", "maps").err


def test_the_factors_of_a_state_and_of_a_numbered_map_make_up_the_forecast(night, run):
    night(9)
    told = run("explain", "state", "--score", 0.3, "shop=acme", "sex=m", "--json").json
    odds = 0.3 / 0.7 * np.prod(list(told["factors"].values()))
    assert told["forecast"] == pytest.approx(odds / (1 + odds))
    assert told["forecast"] == pytest.approx(forecasts(shop="acme")[1])
    assert told["factors"]["shop"] < 0.9
    assert told["goals"]["review"]["acts"] is False
    night(10)
    old = "explain", "maps/map-000001.json", "--score", 0.3
    assert run(*old, "shop=acme", "--json").json == told
    assert "left out: shop" in run(*old).err
    assert "no effect of its own for shop 'akme'" in run(*old, "shop=akme").err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("exclude", "state"), "give one of"),
        (("exclude", "state", "--since", "yesterday"), "--since is 'yesterday'"),
        (("exclude", "state", "--since", day(7), "--until", day(6)), "must be later"),
        (("exclude", "state", "--since", day(7), "--where", "shop=akme"), "no value 'akme'"),
        (("exclude", "state", "--since", day(7), "--where", "shop"), "COL=VALUE"),
        (("exclude", "state", "--withdraw", 4), "no exclusion 4"),
        (("configure", "state", "--window", "4"), "needs a unit"),
        (("configure", "state", "--window", "4d", "--odds-within", 2, 1), "odds_within"),
        (("configure", "state", "--watch", "age"), "'age'"),
        (("configure", "state", "--unwatch", "shop"), "not watched"),
        (("configure", "state", "--watch", "shop", "--drop", "shop"), "both"),
        (("configure", "state", "--rename", "shop=sex"), "sex"),
        (("configure", "state", "--unreported", "ignore"), "only positives"),
        (("configure", "state", "--goal", "a:precision"), "write it like"),
        (("configure", "state", "--goal", "../a:precision=0.9"), "cannot name a goal"),
        (("erase", "state", "email=x"), "not a category"),
        (("erase", "state", "shop=acme", "--publish", "orders"), "no published maps"),
        (("explain", "state", "--score", 3), "3"),
        (("explain", "state", "--score", 0.3, "shoe=a"), "does not use 'shoe'"),
        ((*UPDATE, "--as-of", day(8), "--watch", "age"), "age"),
        ((*UPDATE, "--goal", "a:precision=95"), "precision"),
        (("replay", *UPDATE[2:], *FLAGS, "--confidence", 0.9), "needs a goal"),
    ],
)
def test_a_bad_argument_is_refused_and_changes_nothing(night, run, command, cause):
    before = Path("state").read_bytes()
    assert run(*command).refused(cause)
    assert Path("state").read_bytes() == before


def test_an_exclusion_too_far_back_is_refused_with_the_earliest_date(night, run):
    night(12)
    assert run("exclude", "state", "--since", day(0)).refused("before 2025-03-0", "permanently")


def test_a_plain_live_state_can_be_steered_and_another_kind_cannot(run):
    live = driftcal.LiveCalibrator("1h")
    live.issue([1, 2], [0.2, 0.4], time=1e9, context={"sex": ["f", "m"]})
    driftcal.save(live, "state")
    assert run("configure", "state", "--window", "2h", "--watch", "sex").code == 0
    assert run("configure", "state", "--window", "2h").out == "nothing changed\n"
    assert driftcal.load("state").resolve(1, 1, time=1e9 + 5000).accepted == 1
    driftcal.save(driftcal.AutoCalibrator(), "plain")
    assert run("configure", "plain", "--window", "2h").refused("not hold a live calibrator")
    assert run("export", "plain", "--format", "json", "--lasting").refused("--lasting needs")


def test_a_change_waits_for_a_running_update(night, monkeypatch):
    from driftcal.tables import steering

    asked = threading.Event()
    monkeypatch.setattr(steering, "locked", lambda place: asked.set() or locked(place))

    def configure():
        with steering.editing(Path("state")) as editor:
            editor.apply_settings(window="5d")

    with ThreadPoolExecutor(1) as pool:
        with locked(Path("state")):
            waiting = pool.submit(configure)
            asked.wait()
            driftcal.save(driftcal.LiveCalibrator("1h", keep_rate=0.5), "state")
        waiting.result()
    live = driftcal.load("state")
    assert (live.window.days, live.keep_rate) == (5, 0.5)


def test_rows_long_after_the_state_get_its_lasting_map_and_a_warning(night, run):
    times = [str(day(9)), str(day(30)), ""]
    pl.DataFrame({"p": 0.3, "shop": "acme", "at": times}).write_csv("new.csv")
    done = run("apply", "state", "new.csv")
    assert "since 2025-03-09 00:00:00 UTC: 1. They get its lasting map" in done.err
    assert "no readable time" in done.err
    live, row = driftcal.load("state"), {"context": {"shop": "acme"}}
    now, lasting = (
        live.freeze(context=True, lasting=x).calibrate(0.3, **row) for x in (False, True)
    )
    assert abs(now - lasting) > 1e-4
    assert pl.read_csv(done.out.encode())["calibrated"].to_list() == pytest.approx(
        [now, lasting, now]
    )
    exported = run("export", "state", "--format", "json", "--context", "--lasting").out
    assert driftcal.FrozenMap.from_json(exported).calibrate(0.3, **row) == lasting


def test_a_state_with_no_clock_warns_of_later_rows_too(run):
    log = ORDERS.head(1000).with_columns(y=pl.col("order") % 4 == 0)
    log.write_csv("log.csv")
    ORDERS.write_csv("later.csv")
    run("replay", "log.csv", "--score", "p", "--outcome", "y", "--time", "at", "--save", "state")
    assert not run("apply", "state", "log.csv").err
    assert "may have been transient" in run("apply", "state", "later.csv").err


def test_a_checkpoint_older_than_every_column_is_steered_too(run):
    live, behind = driftcal.LiveCalibrator("1h"), driftcal.LiveCalibrator("1h")
    live.issue([1, 2], [0.2, 0.4], time=1e9, context={"shop": ["a", "b"], "sum": [1.0, 2.0]})
    note = State("spark_updates", {"time": 1e9 - 3600}, {}, {"live": state_of(behind)})
    columns = Columns(["p"], context=["shop"], number=["sum"])
    save_state(with_metadata(live, columns, note), "state")
    assert run("exclude", "state", "--where", "shop=a").code == 0
    assert run("configure", "state", "--rename", "shop=seller", "--drop", "sum").code == 0
    assert run("erase", "state", "seller=b").code == 0
    behind = restore(load_saved(Path("state")).updates.parts["live"])
    assert [each.where for each in behind.exclusions()] == [{"seller": "a"}]
    assert (behind.columns, len(behind.changes())) == ({"seller": "category"}, 3)


def test_a_replay_whose_old_rows_are_all_in_an_outage_says_so(night, run, monkeypatch):
    monkeypatch.setattr(LivePlayer, "is_in_outage", lambda _, events: np.ones(len(events), bool))
    done = run("replay", *UPDATE[2:], *FLAGS, "--as-of", day(4), "--json", "--report", "page.html")
    assert (done.json["rows"], done.json["in_doubt"]) == (
        0,
        len(ORDERS.filter(pl.col("at") < day(1))),
    )
    assert "when the feed was losing outcomes" in done.err
