import sys
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import polars as pl
import pytest

import driftcal
from driftcal.cli import main
from driftcal.core.state.storage import save_state
from driftcal.tables.columns import Columns
from driftcal.tables.saved_state import with_metadata
from tests.integrations.maps import skewed_log

SCORES = np.array([0.0, 0.01, 0.3, 1.0])


@pytest.fixture(autouse=True)
def calibrator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calibrator = driftcal.AutoCalibrator()
    calibrator.learn(*skewed_log(1000))
    driftcal.save(calibrator, "auto")
    return calibrator


@pytest.fixture
def live():
    live, (p, y) = driftcal.LiveCalibrator("1h", keep_rate=0.5), skewed_log(4000)
    shops = np.array(["a", "b"] * 2000)
    for step, rows in enumerate(np.split(np.arange(4000), 10)):
        live.issue(rows, p[rows], time=step * 200, segment=shops[rows], model="v1")
        live.resolve(rows, (y * (shops == "a"))[rows], time=step * 200 + 1)
    live.advance(4000)
    driftcal.save(live, "live")
    return live


@pytest.fixture
def export(capsysbinary):
    return lambda line: (main(["export", *line.split()]), *capsysbinary.readouterr())


def in_duckdb(expression, column):
    query = f"SELECT {expression.decode()} FROM unnest(?) AS log({column})"
    return [q for (q,) in duckdb.execute(query, [SCORES.tolist()]).fetchall()]


def test_every_format_gives_the_calibrators_forecasts(export, calibrator):
    expected = pytest.approx(calibrator.calibrate(SCORES), abs=1e-7)
    assert in_duckdb(export("auto --format sql")[1], "score") == expected
    assert (
        driftcal.FrozenMap.from_json(export("auto --format json")[1]).calibrate(SCORES) == expected
    )
    assert export("auto --format onnx --dtype float32 --out map.onnx") == (0, b"", b"")
    session = onnxruntime.InferenceSession("map.onnx")
    assert session.run(None, {"scores": SCORES.astype(np.float32)})[0] == expected


def test_sql_takes_its_column_from_the_flag_or_the_replay(export, calibrator):
    assert b"CAST(`raw` AS REAL)" in export("auto --format sql --column raw --dialect sqlite")[1]
    save_state(with_metadata(calibrator, Columns(["chance"])), "replayed")
    sql = export("replayed --format sql")[1]
    assert in_duckdb(sql, "chance") == pytest.approx(calibrator.calibrate(SCORES))


@pytest.mark.parametrize("scale", ["percent", "logits"])
def test_sql_is_refused_for_a_column_on_another_scale(export, calibrator, scale):
    save_state(with_metadata(calibrator, Columns(["chance"], scale)), "replayed")
    for flags in ("", "--column chance", "--column CHANCE"):
        code, sql, error = export(f"replayed --format sql {flags}")
        assert (code, sql) == (1, b"")
        assert f"--{scale}" in error.decode()
    _, sql, warning = export("replayed --format sql --column p")
    assert in_duckdb(sql, "p") == pytest.approx(calibrator.calibrate(SCORES))
    assert b"the map takes probabilities" in warning


def test_a_live_state_exports_the_map_of_a_segment(export, live):
    forecasts = in_duckdb(export("live --format sql --segment b --model v1")[1], "score")
    assert forecasts == pytest.approx(live.calibrate(SCORES, segment="b"), abs=1e-6)
    assert forecasts[2] < 0.5 * live.calibrate(0.3)


def test_a_saved_map_exports_as_itself(export, calibrator):
    driftcal.save(calibrator.freeze(), "frozen")
    assert export("frozen --format json")[1].decode() == f"{calibrator.freeze().to_json()}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("multiclass --format sql --out map", "export ONNX or JSON"),
        ("tally --format json --out map", "holds a Tally"),
        ("auto --format json --out auto", "the state"),
        ("auto --format json --segment a", "no segments"),
        ("live --format json --segment c", "no segment 'c'"),
        ("live --format json --model v2", "no model version 'v2'"),
        ("missing --format json", "missing: No such file"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(export, live, tmp_path, line, message):
    driftcal.save(driftcal.AutoMulticlassCalibrator(), "multiclass")
    driftcal.save(driftcal.Tally.of(0.5, 1), "tally")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, error = export(line)
    assert (code, out) == (1, b"")
    assert message in error.decode()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_onnx_goes_down_a_pipe_but_not_to_a_terminal(export, monkeypatch):
    assert (
        onnxruntime.InferenceSession(export("auto --format onnx")[1]).get_inputs()[0].name
        == "scores"
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert b"name a file with --out" in export("auto --format onnx")[2]


def test_rescaled_margins_are_exported_with_their_context(run):
    rng = np.random.default_rng(0)
    z, shop = rng.normal(size=3000), rng.choice(["a", "b"], 3000)
    y = rng.random(3000) < 1 / (1 + np.exp(-z - 2 * (shop == "a")))
    log = pl.DataFrame({"z": 200 * z, "shop": shop, "y": y, "t": 600 * np.arange(3000)})
    log.write_parquet("log.parquet")
    flags = "--score", "z", "--logits", "--outcome", "y", "--time", "t", "--window", "1h"
    flags += "--context", "shop", "--save", "state", "--publish", "maps"
    assert run("replay", "log.parquet", *flags).code == 0
    run("apply", "state", "log.parquet", "--out", "out.parquet")
    applied = pl.read_parquet("out.parquet")["calibrated"].to_numpy()
    assert applied[shop == "a"].mean() > applied[shop == "b"].mean() + 0.2

    query = f"SELECT {Path('maps/map-latest.sql').read_text()} AS q FROM 'log.parquet'"
    assert duckdb.sql(query).fetchnumpy()["q"] == pytest.approx(applied, abs=1e-6)
    run("export", "state", "--context", "--format", "onnx", "--out", "map.onnx")
    inputs = {"scores": 200 * z, "shop": shop.astype(object)}
    (forecasts,) = onnxruntime.InferenceSession("map.onnx").run(None, inputs)
    assert forecasts == pytest.approx(applied, abs=1e-6)
