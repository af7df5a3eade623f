import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, log_loss

import driftcal

FIXTURES = Path(__file__).parent / "fixtures"
FLIGHTS = Path(__file__).parents[2] / "examples" / "flights.parquet"
REPLAY = "replay", "log.parquet", "--score", "p", "--outcome", "y"
CLASSES = "--score", "z0", "--score", "z1", "--score", "z2"


@pytest.fixture
def log(run):
    rng = np.random.default_rng(0)
    p, t, z = rng.random(2000), rng.uniform(0, 1e5, 2000), rng.normal(0, 3, (2000, 3))
    log = pl.DataFrame(
        {"p": p, "y": rng.random(2000) < p**2, "t": t, "known": t + rng.uniform(0, 3600, 2000)}
        | {"shop": rng.choice(["a", "b", None], 2000).tolist(), "version": (t > 5e4) + 1}
        | {f"z{k}": z[:, k] for k in range(3)}
        | {"class": (z / 3 + rng.gumbel(size=z.shape)).argmax(axis=1)}
    )
    log.write_parquet("log.parquet")
    return log


def forecasts_in(run):
    assert run.code == 0, run.err
    return pl.read_csv(io.StringIO(run.out)).select("^calibrated.*$").to_numpy().squeeze()


def test_json_scores_the_forecasts_that_are_written(run, log):
    printed = run(*REPLAY, "--method", "MWU", "--method", "auto", "--json", "--out", "o.csv").json
    written = pl.read_csv("o.csv")["calibrated"]
    assert (printed["rows"], printed["batch_size"]) == (2000, 100)
    assert list(printed["methods"]) == ["raw", "mwu", "auto"]
    assert printed["methods"]["mwu"]["log_loss"] == pytest.approx(log_loss(log["y"], written))
    assert printed["methods"]["raw"]["brier"] == pytest.approx(brier_score_loss(log["y"], log["p"]))
    change = printed["differences"]["auto"]["log_loss"]
    assert change["low"] < change["value"] < change["high"] < 0


def test_the_table_gives_each_method_its_change_and_the_batch_size(run, log):
    flags = "--method", "all", "--batch-size", 250
    methods, table = run(*REPLAY, *flags, "--json").json["methods"], run(*REPLAY, *flags).out
    assert "batch size 250" in table
    assert len(methods) == 10
    for name, scores in list(methods.items())[1:]:
        line = next(line for line in table.splitlines() if line.startswith(f"{name} "))
        assert f"{scores['log_loss'] / methods['raw']['log_loss'] - 1:+.2%}" in line


@pytest.mark.parametrize("method", ["auto", "mwu", "isotonic"])
def test_a_saved_state_has_learned_everything_and_applies(run, log, method):
    run(*REPLAY, "--method", method, "--delay", 500, "--save", "state")
    saved, before = driftcal.load("state"), Path("state").read_bytes()
    assert saved.n_seen == run("inspect", "state", "--json").json["n_seen"] == 2000
    applied = forecasts_in(run("apply", "state", "log.parquet"))
    assert applied.tolist() == saved.calibrate(log["p"]).tolist()
    assert Path("state").read_bytes() == before


def test_multiclass_logits_replay_and_apply(run, log):
    flags = "--outcome", "class", "--logits", "--save", "state", "--out", "o.csv", "--json"
    printed = run("replay", "log.parquet", *CLASSES, *flags).json["methods"]
    logits = log.select("z0", "z1", "z2").to_numpy()
    written = pl.read_csv("o.csv").select("calibrated_z0", "calibrated_z1", "calibrated_z2")
    assert printed["raw"]["log_loss"] == pytest.approx(log_loss(log["class"], softmax(logits, 1)))
    assert printed["auto"]["log_loss"] == pytest.approx(log_loss(log["class"], written))
    for columns in ((), CLASSES):
        applied = forecasts_in(run("apply", "state", "log.parquet", *columns))
        assert applied == pytest.approx(driftcal.load("state").calibrate(logits))
    assert run("apply", "state", "log.parquet", *CLASSES[:4]).refused("3 classes")
    assert run("apply", "state", "log.parquet", *CLASSES[2:], *CLASSES[:2]).refused("z0, z1, z2")


def test_live_flags_match_python_and_save_the_live_calibrator(run, log):
    flags = ["--time", "t", "--outcome-time", "known", "--window", "1h", "--keep-rate", 0.5]
    flags += ["--unreported", "negative", "--segment", "shop", "--model", "version"]
    assert run(*REPLAY, *flags, "--out", "o.csv", "--save", "state", "--report", "r.html").code == 0
    names = {"segment": log["shop"].to_list(), "model": log["version"]}
    settings = {"window": "1h", "keep_rate": 0.5, "unreported": "negative"}
    wanted = driftcal.replay(
        log["p"], log["y"], time=log["t"], outcome_time=log["known"], **settings, **names
    )
    assert pl.read_csv("o.csv")["calibrated"].to_list() == wanted.forecasts["auto"].tolist()
    applied = forecasts_in(run("apply", "state", "log.parquet"))
    assert applied == pytest.approx(driftcal.load("state").calibrate(log["p"], **names))
    assert "--segment" in run("apply", "state", "log.parquet", "--score", "p").err
    assert run("inspect", "state", "--json").json["status"]["resolved"] == 2000
    assert "log.parquet" in Path("r.html").read_text(encoding="utf-8")
    assert run("apply", "state", "log.parquet").err == ""
    Path("new.csv").write_text("p,shop,version\n0.5,,2.0\n0.5,moon,2.0\n0.5,,\n")
    of_segments, of_models = run("apply", "state", "new.csv").err.splitlines()
    assert of_segments.endswith("1, such as 'moon'")
    assert of_models.endswith("2, such as '2.0'")


@pytest.mark.parametrize(
    ("saved", "described"),
    [
        (driftcal.PlattScaling(), "refit_every"),
        (driftcal.TemperatureScaling(inputs="logits"), "temperature"),
        (driftcal.AutoMulticlassCalibrator().freeze(), "logits"),
        (driftcal.AutoCalibrator().freeze(), "0.25"),
        (driftcal.LiveCalibrator("90s"), "90s"),
        (driftcal.Tally.of([0.5], [1]), "n_rows"),
        (driftcal.RunningSummary(), "brier"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_kind_of_state_is_described(run, saved, described):
    driftcal.save(saved, "state")
    assert described in run("inspect", "state").out
    assert run("inspect", "state", "--json").json["class"] in repr(type(saved).__mro__)


def test_apply_says_what_a_state_cannot_do(run, log):
    driftcal.save(driftcal.MWUCalibrator().freeze(), "map")
    driftcal.save(driftcal.Tally.of([0.5], [1]), "tally")
    Path("cut").write_bytes(Path("map").read_bytes()[:100])
    rest = "log.parquet", "--score", "p"
    assert forecasts_in(run("apply", "map", *rest)) == pytest.approx(log["p"].to_numpy())
    assert run("apply", "map", "log.parquet").refused("--score")
    assert run("apply", "map", *rest, "--segment", "shop").refused("no segments")
    assert run("apply", "map", *rest, "--score", "t").refused("binary")
    assert run("apply", "tally", *rest).refused("makes no forecasts")
    assert run("apply", "cut", *rest).refused("truncated")
    assert run("inspect", "missing").refused("missing: No such file")


def test_a_state_of_format_1_still_knows_its_columns(run):
    """Saved from one row of `chance,rain` with --percent --method ema: 20% came true."""
    Path("new.csv").write_text("chance\n20\n70\n")
    applied = run("apply", FIXTURES / "replayed-1.driftcal", "new.csv")
    assert forecasts_in(applied).tolist() == [1, 0.7]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "magic"], "choose from auto"),
        (["--method", "online-temperature"], "binary"),
        (["--batch-size", 0], "--batch-size"),
        (["--window", "1h"], "--time"),
        (["--time", "t", "--window", "soon"], "72h"),
        (["--time", "t", "--window", "1h", "--delay", 5], "delay"),
        (["--time", "t", "--window", 60], "needs a unit: s, m, h or d"),
        (["--keep-rate", 0], "keep rate"),
        (["--logits", "--percent"], "both"),
        (["--score", "p"], "different column"),
    ],
)
def test_flags_that_make_no_sense_are_refused(run, log, flags, cause):
    assert run(*REPLAY, *flags).refused(cause)


def test_the_module_sorts_a_log_without_touching_home_or_the_working_folder(run, log):
    Path("home").mkdir()
    command = [sys.executable, "-m", "driftcal.cli", *REPLAY, "--time", "t", "--method", "mwu"]
    env = os.environ | {"HOME": str(Path("home").resolve())}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert (done.stdout.startswith("2,000 rows scored"), done.stderr) == (True, "")
    assert sorted(path.name for path in Path().rglob("*")) == ["home", "log.parquet"]
    assert run("--version").out == f"driftcal {driftcal.__version__}\n"


def test_calibration_helps_on_the_flights(run):
    flags = "--score", "p_late", "--outcome", "late", "--time", "departure", "--delay", 200
    assert (
        run("replay", FLIGHTS, *flags, "--json").json["differences"]["auto"]["log_loss"]["high"] < 0
    )


def test_only_the_remembered_column_keeps_its_scale(run):
    Path("new.csv").write_text("Chance,p\n0.7,0.7\n")
    command = "apply", FIXTURES / "replayed-1.driftcal", "new.csv", "--score"
    assert forecasts_in(run(*command, "Chance")) == pytest.approx(0.007)
    assert forecasts_in(run(*command, "p")) == pytest.approx(0.7)


def test_an_empty_cell_in_a_lone_column_keeps_its_row(run):
    Path("new.csv").write_text('chance\n20\n""\n70\n\n')
    applied = run("apply", FIXTURES / "replayed-1.driftcal", "new.csv")
    assert applied.out.splitlines() == ["chance,calibrated", "20,1", ",", "70,0.7"]
    assert applied.err == "warning: rows with no score, and so no forecast: 1\n"


def test_an_exported_json_map_is_applied_and_described(run, log):
    run(*REPLAY, "--save", "state")
    run("export", "state", "--format", "json", "--out", "map.json")
    applied = forecasts_in(run("apply", "map.json", "log.parquet", "--score", "p"))
    assert applied == pytest.approx(driftcal.load("state").calibrate(log["p"]))
    maps = [run("inspect", name, "--json").json["map"] for name in ("map.json", "state")]
    assert maps[0] == pytest.approx(maps[1])
    Path("cut.json").write_text(Path("map.json").read_text()[:50])
    assert run("inspect", "cut.json").refused("cannot load cut.json")


def test_a_live_state_saved_without_a_window_comes_with_advice(run, log):
    command = *REPLAY, "--segment", "shop", "--save", "state"
    assert "driftcal configure STATE --window" in run(*command).err
    before = driftcal.load("state").calibrate(0.3)
    assert run("configure", "state", "--window", "72h").code == 0
    live = driftcal.load("state")
    assert live.issue("a", 0.3, time=1.7e9) == pytest.approx(before, rel=0.02)
    assert live.resolve("a", 1, time=1.7e9 + 200_000).accepted == 1
    assert run(*command, "--time", "t", "--window", "1h").err == ""


def test_wide_margins_keep_their_ranking_wherever_the_state_goes(run):
    rng = np.random.default_rng(0)
    margins = rng.choice([-50, -20, 20, 50], 8000)
    y = rng.random(8000) < 1 / (1 + np.exp(-margins / 25))
    pl.DataFrame({"p": margins, "y": y}).write_parquet("log.parquet")
    done = run(*REPLAY, "--logits", "--save", "state", "--json")
    assert "not on the scale of log-odds" in done.err
    assert done.json["methods"]["raw"]["brier"] == pytest.approx(np.mean(y != (margins > 0)))
    Path("new.csv").write_text("p\n-50\n-20\n20\n50\n")
    run("export", "state", "--format", "json", "--out", "map.json")
    for source in (["state"], ["map.json", "--score", "p"]):
        applied = forecasts_in(run("apply", source[0], "new.csv", *source[1:]))
        assert applied == pytest.approx([0.119, 0.310, 0.690, 0.881], abs=0.03)


def test_swapped_columns_are_named(run, log):
    log.with_columns(pl.col("y").cast(int)).write_parquet("log.parquet")
    (warning,) = run("replay", "log.parquet", "--score", "y", "--outcome", "p").err.splitlines()
    assert "--score y holds only 0 and 1" in warning
