"""Delta tables, other tables with a log, and object storage."""

import json
import secrets
import struct
import sys
import zlib
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import driftcal
from driftcal import tables
from driftcal.tables import database, publishing, updating
from tests.cli import shop
from tests.cli.buckets import running_s3
from tests.cli.shop import ARGUMENTS, FLAGS, SCORES, day

pytestmark = pytest.mark.slow

ORDERS, FRAUDS = shop.tables(days=10, per_day=100)
ONE = "--score", "p", "--outcome", "y", "--json"


def on_days(rows, first, last):
    time = pl.col("at" if "at" in rows.columns else "reported")
    return rows.filter(time >= day(first), time < day(last)).with_columns(day=time.dt.date())


def assert_like_one_replay(live, days):
    whole = tables.replay(ORDERS, FRAUDS, **ARGUMENTS, as_of=day(days)).live
    assert live.status().issued == whole.status().issued
    assert live.calibrate(SCORES) == pytest.approx(whole.calibrate(SCORES), abs=1e-12)


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_a_delta_table_is_read_as_its_log_says(run, mapping):
    rows = {"id": range(4), "m": [{"p": p} for p in (0.1, 0.9, 0.2, 0.3)], "y": [0] * 4}
    rows |= {"shop": ["a b:%", "a b:%", None, "c"], "pairs": [[{"label": 1, "prob": 0.5}]] * 4}
    settings = {"delta.columnMapping.mode": mapping}
    write_deltalake("t", pa.table(rows), partition_by=["shop"], configuration=settings)
    DeltaTable("t").delete("id = 1")
    pq.write_table(pa.table(rows), "t/uncommitted.parquet")
    done = run("replay", "t", "--score", "m.p", *ONE[2:], "--out", "out.parquet").json
    assert done["methods"]["raw"]["brier"] == pytest.approx((0.01 + 0.04 + 0.09) / 3)
    out = pl.read_parquet("out.parquet")
    assert out.select("id", "shop").rows() == [(0, "a b:%"), (3, "c"), (2, None)]
    assert run("replay", "t", "--score", "pairs", *ONE[2:]).json["methods"]["raw"]["brier"] == 0.25


def test_a_column_that_a_delta_table_gained_is_blank_in_older_files(run):
    write_deltalake("t", pa.table({"p": [0.5]}))
    write_deltalake("t", pa.table({"p": [0.2], "y": [1]}), mode="append", schema_mode="merge")
    done = run("replay", "t", *ONE, "--out", "out.parquet").json
    assert (done["rows"], done["pending"]) == (1, 1)


@pytest.mark.parametrize("cells", [4, 1000])
def test_rows_under_a_deletion_vector_are_left_out(run, monkeypatch, cells):
    monkeypatch.setattr(database, "CELLS_PER_CHUNK", cells)
    rows = pa.table({"p": [0.1, 0.9, 0.1, 0.9, 0.1, 0.1], "y": [0] * 6, "k": ["a b:%"] * 6})
    settings = {"delta.enableDeletionVectors": "true"}
    write_deltalake("t", rows, partition_by=["k"], configuration=settings)
    # Rows 1 and 3 as a 64-bit roaring bitmap, which deltalake reads but does not write.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 3)
    framed = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    Path("t/deletion_vector_00000000-0000-0000-0000-000000000000.bin").write_bytes(framed)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    log = map(json.loads, Path(f"t/_delta_log/{0:020}.json").read_text().splitlines())
    (added,) = (action["add"] for action in log if "add" in action)
    actions = {"remove": added}, {"add": added | {"deletionVector": vector}}
    Path(f"t/_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    done = run("replay", "t", *ONE).json
    assert (done["rows"], done["methods"]["raw"]["brier"]) == (4, pytest.approx(0.01))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch, run):
    """A function that copies local folders to a new bucket, and returns its URL."""
    client, name = server.enter(monkeypatch), f"b{secrets.token_hex(4)}"
    client.create_bucket(Bucket=name)

    def bucket(*folders):
        for path in (p for folder in folders for p in Path(folder).rglob("*") if p.is_file()):
            client.put_object(Bucket=name, Key=path.as_posix(), Body=path.read_bytes())
        return f"s3://{name}"

    return bucket


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_files_of_a_table_whose_log_is_not_read_are_refused(run, bucket, log, kind):
    for path in map(Path, (f"lake/t/{log}", "lake/t/data/day=1/a.parquet")):
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table({"p": [0.5], "y": [1]}), path)
    Path("link").symlink_to("lake/t/data")
    assert run("replay", "link", *ONE).refused(kind)
    for start in ("", f"{bucket('lake')}/"):
        for path in ("", "/t/data/day=1", "/t/data/day=1/a.parquet", "/*/data", "/**/*.parquet"):
            assert run("replay", f"{start}lake{path}", *ONE).refused(kind, "deleted"), path


def test_files_folders_and_patterns_in_a_bucket(run, bucket):
    Path("log/at=10%3A00 é").mkdir(parents=True)
    Path("log/at=10%3A00 é/a.csv").write_text("p,y\n0.2,1\n")
    Path("log/b.jsonl").write_text('{"p": 0.4, "y": 0}\n')
    Path("log/blank.csv").write_text("\n")
    Path("log/_SUCCESS").touch()
    url = bucket("log")
    for path in ("log", "log/", "log/*/*.csv", "log/**/*.jsonl", "log/b.jsonl"):
        assert run("replay", f"{url}/{path}", *ONE) == run("replay", path, *ONE)
    flags = "--save", f"{url}/state", "--out", f"{url}/out.csv"
    assert run("replay", f"{url}/log", *ONE, *flags).json["rows"] == 2
    assert driftcal.load(f"{url}/state").n_seen == 2
    assert "10:00 é" in run("apply", f"{url}/state", f"{url}/out.csv", "--out-column", "q").out
    assert run("replay", f"{url}/log", *ONE, "--save", f"{url}/log/s").refused("become part")
    assert run("replay", f"{url}/nothing", *ONE).refused("no file matches")
    assert run("replay", f"{url}-not/log", *ONE).refused(f"{url}-not")
    assert run("update", f"{url}/none", "log").refused("no such object")
    refusal = run("inspect", "s3://key:hunter2@bucket/state")
    assert (refusal.refused("environment"), "hunter2" in refusal.err) == (True, False)


@pytest.mark.parametrize("is_delta", [False, True])
def test_a_nights_requests_do_not_grow_with_the_history(run, bucket, server, is_delta):
    url = bucket()

    def land(first, last):
        for name, rows in (("orders", ORDERS), ("frauds", FRAUDS)):
            rows = on_days(rows, first, last)
            if is_delta:
                write_deltalake(f"{url}/{name}", rows, mode="append", partition_by=["day"])
            else:
                shop.land(name, rows)
                bucket(name)

    def night(number):
        before = len(server.requests())
        done = run("update", f"{url}/state", *both, "--as-of", day(number), *publish).json
        assert done["files"] == 2
        return [each for each in server.requests()[before:] if "_delta_log" not in each]

    both, publish = (f"{url}/orders", "--outcomes", f"{url}/frauds"), ("--publish", f"{url}/maps")
    publish += ("--json",)
    land(0, 2)
    assert (
        run("replay", *both, *FLAGS, "--as-of", day(2), "--save", f"{url}/state", *publish).code
        == 0
    )
    land(2, 3)
    early = night(3)
    land(3, 9)
    tables.update(f"{url}/state", f"{url}/orders", f"{url}/frauds", as_of=day(9))
    land(9, 10)
    late = night(10)
    assert sum(".parquet" in each for each in late) == 2
    assert len(late) <= len(early) + 3  # Up to three files of the last map are compared.
    live = driftcal.load(f"{url}/state")
    assert_like_one_replay(live, 10)
    mapping = run("inspect", f"{url}/maps/map-latest.json", "--json").json["map"]
    assert mapping["0.5"] == pytest.approx(live.calibrate(0.5), abs=1e-6)


@pytest.mark.parametrize(
    ("module", "step"), [(updating, "join"), (updating, "publish_map"), (publishing, "writing")]
)
def test_a_job_that_another_overtakes_undoes_none_of_its_work(
    bucket, run, monkeypatch, module, step
):
    url, own = bucket(), getattr(module, step)
    tables.replay(ORDERS, FRAUDS, **ARGUMENTS, as_of=day(5), save=f"{url}/state")

    def job(number):
        return tables.update(
            f"{url}/state", ORDERS, FRAUDS, as_of=day(number), publish=f"{url}/maps"
        )

    def after_the_other(*arguments):
        monkeypatch.setattr(module, step, own)
        job(8)
        return own(*arguments)

    monkeypatch.setattr(module, step, after_the_other)
    if module is publishing:
        assert job(6).map_number == 1
    else:
        with pytest.raises(OSError, match="another job has just replaced"):
            job(6)
    assert_like_one_replay(live := driftcal.load(f"{url}/state"), 8)
    findings = publishing._read(
        driftcal.core.state.remote.locate(f"{url}/maps/findings-latest.json")
    )
    assert json.loads(findings) == [each.to_dict() for each in live.findings()]
    mapping = run("inspect", f"{url}/maps/map-latest.json", "--json").json["map"]
    assert mapping["0.5"] == pytest.approx(live.calibrate(0.5), abs=1e-6)


def test_a_missing_library_names_its_extra(run, bucket, monkeypatch):
    Path("t/_delta_log").mkdir(parents=True)
    for library in ("deltalake", "obstore"):
        monkeypatch.setitem(sys.modules, library, None)
    assert run("replay", "t", *ONE).refused("driftcal[delta]")
    assert run("replay", f"{bucket()}/t", *ONE).refused("driftcal[cloud]")
