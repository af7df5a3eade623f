"""Nightly updates take each row once, however the nights go."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import duckdb
import polars as pl
import pytest

import driftcal
from driftcal import tables
from driftcal.tables import timestamps, updating
from tests.cli import shop
from tests.cli.shop import ARGUMENTS, FLAGS, SCORES, day

pytestmark = pytest.mark.slow

ORDERS, FRAUDS = shop.tables()
UPDATE = "update", "state", "orders", "--outcomes", "frauds"


def between(rows, first, last):
    time = pl.col("at" if "at" in rows.columns else "reported")
    return rows.filter(time >= day(first), time < day(last))


def assert_like_one_replay(days, orders=ORDERS, frauds=FRAUDS, within=1e-12):
    live = driftcal.load("state")
    whole = tables.replay(orders, frauds, **ARGUMENTS, as_of=day(days)).live
    counts = "issued", "resolved", "pending", "reissued", "duplicates", "unknown", "expired"
    assert [live.status()[name] for name in counts] == [whole.status()[name] for name in counts]
    assert live.calibrate(SCORES) == pytest.approx(whole.calibrate(SCORES), abs=within)
    assert (whole.calibrate(SCORES) < 0.85 * SCORES).all()


@pytest.fixture
def night(run):
    """A state that has seen five days, and a function that runs one night's job."""
    shop.land("orders", between(ORDERS, 0, 5))
    shop.land("frauds", between(FRAUDS, 0, 5))
    assert run("replay", *UPDATE[2:], *FLAGS, "--as-of", day(5), "--save", "state").code == 0

    def night(number, *flags, lands=True):
        for folder, rows in (("orders", ORDERS), ("frauds", FRAUDS)) if lands else ():
            shop.land(folder, between(rows, number - 1, number))
        return run(*UPDATE, "--as-of", day(number), "--json", *flags)

    return night


def test_thirty_nights_agree_with_one_replay_and_read_only_their_own_files(run):
    orders, frauds = shop.tables(days=31, per_day=150)
    shop.land("orders", orders)
    shop.land("frauds", frauds)
    run("replay", *UPDATE[2:], *FLAGS, "--as-of", day(1), "--save", "state")
    for number in range(2, 32):
        done = run(*UPDATE, "--as-of", day(number), "--json").json
        assert (done["files"], done["join"]["forecasts"]) == (
            2,
            len(between(orders, number - 1, number)),
        )
    assert_like_one_replay(31, orders, frauds)


def test_a_rerun_changes_nothing_and_a_skipped_night_is_made_up(night):
    assert night(6, "--publish", "maps").json["map"] == 1
    before = Path("state").read_bytes()
    for number in (6, 5):
        again = night(number, "--publish", "maps", lands=False).json
        assert (again["map"], again["files"], Path("state").read_bytes()) == (1, 0, before)
    shop.land("orders", between(ORDERS, 6, 11))
    shop.land("frauds", between(FRAUDS, 6, 11))
    assert night(12, "--publish", "maps").json["map"] == 2
    assert_like_one_replay(12)


def test_the_published_json_and_sql_are_the_states_map(night):
    night(6, "--publish", "maps")
    wanted = driftcal.load("state").calibrate(SCORES)
    findings = json.loads(Path("maps/findings-000001.json").read_text())
    assert ("scores", "too high") in [(each["about"], each["kind"]) for each in findings]
    for name in ("map-000001", "map-latest"):
        frozen = driftcal.FrozenMap.from_json(Path(f"maps/{name}.json").read_text())
        sql = f"SELECT {Path(f'maps/{name}.sql').read_text()} FROM unnest(?) AS log(p)"
        assert frozen.calibrate(SCORES) == pytest.approx(wanted, abs=1e-6)
        assert [q for (q,) in duckdb.execute(sql, [SCORES]).fetchall()] == pytest.approx(
            wanted, abs=1e-6
        )


@pytest.mark.parametrize("renames", range(4))
def test_a_job_that_dies_at_any_step_is_finished_by_the_next(night, monkeypatch, renames):
    shutil.copy("state", "start")
    night(6, "--publish", "wanted")
    shutil.copy("start", "state")
    left, rename = iter(range(renames)), os.replace

    def dying(*paths):
        if next(left, None) is None:
            raise OSError("killed")
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying)
        assert night(6, "--publish", "maps", lands=False).code == 1
    assert night(6, "--publish", "maps", lands=False).code == 0
    wanted, found = (
        {p.name: p.read_bytes() for p in Path(f).iterdir()} for f in ("wanted", "maps")
    )
    assert found == wanted


PAUSING = """
import itertools, sys
from driftcal.cli import main

def pause(event, paths, renames=itertools.count()):
    if event == "os.rename" and ".driftcal-" in str(paths[0]) and next(renames) == int(sys.argv[1]):
        print("paused", flush=True)
        sys.stdin.readline()

sys.addaudithook(pause)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    ("renames", "is_killed"),
    [(0, True), (1, True), (5, True), (0, False)],
    ids=["killed before saving", "killed before publishing", "killed in publishing", "twice"],
)
def test_a_job_waits_for_another_process_and_finishes_its_work(night, renames, is_killed):
    shutil.copy("state", "start")
    night(6, "--publish", "wanted")
    shutil.copy("start", "state")
    flags = *UPDATE, "--as-of", str(day(6)), "--publish", "maps"
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(
            [sys.executable, "-c", PAUSING, str(renames), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(Path.cwd())},
        ) as first,
    ):
        assert first.stdout.readline() == b"paused\n"
        assert_like_one_replay(6 if renames else 5)
        second = pool.submit(
            tables.update, "state", "orders", "frauds", as_of=day(6), publish="maps"
        )
        with pytest.raises(TimeoutError):
            second.result(0.5)
        if is_killed:
            first.kill()
        first.communicate(b"\n")
    assert (first.returncode != 0) == is_killed
    left = len(between(ORDERS, 5, 6)) if is_killed and not renames else 0
    assert second.result().join.forecasts == left
    wanted, found = (
        {p.name: p.read_bytes() for p in Path(f).glob("[!.]*")} for f in ("wanted", "maps")
    )
    assert found == wanted
    assert_like_one_replay(6)


@pytest.mark.parametrize("name", ["job=nightly", "ids=7", "it's [a] *"])
def test_the_temporary_folder_may_have_any_name(night, monkeypatch, name):
    Path(name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path(name).absolute()))
    night(6)
    assert_like_one_replay(6)


def test_a_second_sigterm_does_not_cut_the_cleaning_short(night, run, monkeypatch):
    cleaned = []

    def join(*_):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)

    monkeypatch.setattr(updating, "join", join)
    assert (run(*UPDATE).code, cleaned) == (143, [True])


IN_A_QUERY = """
import sys
from driftcal.cli import main
from driftcal.tables import updating

def join(log, *_):
    print("paused", flush=True)
    while True:
        log.database.run("SELECT sum(hash(range)) FROM range(1e8::BIGINT)")

updating.join = join
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("script", [PAUSING, IN_A_QUERY], ids=["in saving", "in a query"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_is_told_to_stop_leaves_nothing_behind(night, script, stop):
    night(6)
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    with subprocess.Popen(
        [sys.executable, "-c", script, "0", *UPDATE, "--as-of", str(day(7))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(Path.cwd())},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            assert job.stdout.readline() == b"paused\n"
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(0.3)
            job.send_signal(stop)
            assert job.wait(30) == 128 + stop
        finally:
            job.kill()
        assert b"Traceback" not in job.stderr.read()
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


def test_a_second_job_waits_for_the_first(night, monkeypatch):
    shop.land("orders", between(ORDERS, 5, 6))
    shop.land("frauds", between(FRAUDS, 5, 6))
    both, load = threading.Barrier(2), updating.load_saved

    def load_with_the_other(path):
        saved = load(path)
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.3)
        return saved

    monkeypatch.setattr(updating, "load_saved", load_with_the_other)
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(tables.update, "state", "orders", "frauds", as_of=day(6)) for _ in "ab"]
    assert sorted(job.result().join.forecasts for job in jobs) == [0, len(between(ORDERS, 5, 6))]


@pytest.mark.parametrize("how", ["a new file", "a rewritten file"])
@pytest.mark.parametrize("folder", ["orders", "frauds"])
def test_rows_that_land_late_in_an_old_partition_are_taken(night, folder, how):
    rows = {"orders": ORDERS, "frauds": FRAUDS}
    own = between(rows[folder], 5, 6)
    is_late = pl.col("order") % 10 == 0
    if folder == "frauds":  # Their windows are still open two nights later.
        is_late &= pl.col("order").is_in(between(ORDERS, 4, 6)["order"].to_list())
    for name in rows:
        shop.land(name, own.filter(~is_late) if name == folder else between(rows[name], 5, 6))
    night(6, lands=False)
    night(7)
    if how == "a new file":
        shop.land(folder, own.filter(is_late), "part-1.parquet")
    else:
        shop.land(folder, own)
    done = night(8).json
    assert (done["late"], done["lost"]) == (len(own.filter(is_late)), 0)
    assert done["late"] > 0
    assert_like_one_replay(8, within=0.02)


def test_forecasts_that_land_after_their_window_still_find_their_outcomes(night):
    shop.land("frauds", between(FRAUDS, 5, 6))
    warned = night(6, lands=False)
    assert (warned.code, "there are no forecasts since 2025-03-06" in warned.err) == (3, True)
    for number in range(7, 12):
        night(number)
    shop.land("orders", between(ORDERS, 5, 6))
    assert night(12).json["late"] == len(between(ORDERS, 5, 6))
    assert_like_one_replay(12, within=0.03)


def test_rows_that_land_too_late_are_counted(night):
    shop.land("orders", between(ORDERS, 5, 11))
    shop.land("frauds", between(FRAUDS, 6, 11))
    night(12)
    shop.land("frauds", between(FRAUDS, 5, 6))
    shop.land("orders", ORDERS[:3].with_columns(order=-pl.col("order")), "part-1.parquet")
    run = night(12, lands=False)
    assert run.code == 3
    assert f"too late to be used: {len(between(FRAUDS, 5, 6)) + 3}." in run.err


def test_files_that_are_moved_compacted_or_deleted_teach_nothing_twice(night, run):
    for number in range(6, 12):
        night(number)
    shutil.rmtree("orders")
    Path("orders").mkdir()
    between(ORDERS, 0.5, 11).write_csv("orders/all.csv")
    shutil.copytree("frauds", "copy", copy_function=shutil.copy)
    shutil.rmtree("frauds")
    shutil.move("copy", "frauds")
    done = night(12).json
    assert (done["late"], done["lost"]) == (0, 0)
    assert_like_one_replay(12)


@pytest.mark.parametrize("days_given", [1, 99])
def test_frames_give_what_files_give(night, days_given):
    then = between(ORDERS, 0, 5), between(FRAUDS, 0, 5)
    tables.replay(*then, **ARGUMENTS, as_of=day(5), save="other")
    for number in (6, 7):
        night(number)
        orders, frauds = (between(rows, number - days_given, number) for rows in (ORDERS, FRAUDS))
        done = tables.update("other", orders.to_pandas(), frauds, as_of=day(number))
        assert done.warnings == []
    assert done.live.calibrate(SCORES).tolist() == driftcal.load("state").calibrate(SCORES).tolist()


def test_one_table_whose_outcomes_fill_in_is_followed_without_as_of(run):
    for number in (5, 6, 9):
        known = between(FRAUDS, 0, number).with_columns(y=1)
        between(ORDERS, 0, number).join(known, on="order", how="left").write_csv("log.csv")
        first = "replay", "log.csv", *FLAGS, "--outcome", "y", "--save", "state"
        assert run(*(first if number == 5 else ("update", "state", "log.csv"))).code == 0
    status = driftcal.load("state").status()
    assert (status.issued, status.resolved) == (len(between(ORDERS, 0, 9)), len(known))


def test_a_night_is_read_as_the_whole_log_was(run):
    Path("log.csv").write_text("id,p,t,y,u\n1,.5,25/02/2025,ok,26/02/2025\n2,.5,28/02/2025,,\n")
    flags = "--id", "id", "--score", "p", "--time", "t", "--outcome", "y", "--outcome-time", "u"
    run("replay", "log.csv", *flags, "--window", "9d", "--positive", "bad", "--save", "state")
    Path("new.csv").write_text("id,p,t,y,u\nA3,.5,01/03/2025,,\n2,.5,28/02/2025,bda,02/03/2025\n")
    assert run("update", "state", "new.csv").refused("'bda'", "'ok'")
    Path("new.csv").write_text(Path("new.csv").read_text().replace("bda", "bad"))
    assert "as of 2025-03-02" in run("update", "state", "new.csv").out
    live = driftcal.load("state")
    assert (live.status().resolved, live.resolve("A3", 1, time=day(2)).accepted) == (2, 1)


def test_a_failure_changes_nothing(night, run):
    before = Path("state").read_bytes()
    Path("orders/bad.csv").write_text("order,p,at\n1,7,2025-03-06\n")
    failed = night(6, "--publish", "maps")
    assert (failed.code, failed.refused("of orders/bad.csv", "probability")) == (1, True)
    assert run(*UPDATE[:3]).refused("--outcomes")
    assert (Path("state").read_bytes(), Path("maps").exists()) == (before, False)
    driftcal.save(driftcal.load("state"), "state")
    assert run(*UPDATE).refused("replay with --id")


def test_blank_files_are_passed_over_and_unscored_rows_are_counted(night):
    Path("frauds/none.json.gz").write_bytes(gzip.compress(b""))
    Path("frauds/none.jsonl").write_text("\n")
    Path("orders/unscored.csv").write_text("order,p,at\n1,,2025-03-06\n")
    assert night(6).json["skipped"] == 1
    assert_like_one_replay(6)


def test_outputs_and_inputs_that_are_no_folders_are_refused_at_once(night, run):
    before = Path("state").read_bytes()
    Path("maps").touch()
    assert night(6, "--publish", "maps").refused("must be a folder")
    assert run("update", "state", "hdfs://orders", "--outcomes", "frauds").refused("URL")
    assert Path("state").read_bytes() == before


@pytest.mark.parametrize("as_of", [None, day(6)])
def test_a_night_in_milliseconds_is_not_taken_for_the_future(tmp_path, as_of):
    def epochs(first, last, unit):
        both = (between(rows, first, last) for rows in (ORDERS, FRAUDS))
        return [rows.with_columns(pl.col(pl.Datetime).dt.epoch(unit)) for rows in both]

    tables.replay(*epochs(0, 5, "s"), **ARGUMENTS, save=tmp_path / "state")
    with pytest.raises(ValueError, match="rather than milliseconds"):
        tables.update(tmp_path / "state", *epochs(5, 6, "ms"), as_of=as_of)


def test_a_replay_warns_of_a_row_that_takes_its_clock_into_the_future(monkeypatch):
    monkeypatch.setattr(timestamps, "time", SimpleNamespace(time=day(12).timestamp))
    orders = pl.concat([ORDERS, ORDERS[:1].with_columns(order=-pl.col("order"), at=day(365))])
    with pytest.warns(UserWarning, match="ends in the future, at 2026-03-01"):
        tables.replay(orders, FRAUDS, **ARGUMENTS)


def test_a_date_far_beyond_the_rows_loses_no_later_night(night, run):
    night(6)
    slip = night(36, lands=False)
    assert (slip.code, "days after the last row" in slip.err) == (3, True)
    assert [night(number).json["lost"] for number in (7, 8, 9)] == [0, 0, 0]
    assert_like_one_replay(9)
    replayed = run("replay", *UPDATE[2:], *FLAGS, "--as-of", day(36), "--save", "other")
    assert "may lose the rows between" in replayed.err
