"""Scores, labels, ids and times in the forms that models and serving systems log them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import log_softmax

import driftcal
from driftcal import tables

Y = [1, 0, 0, 0, 0] * 4
LOSS = pytest.approx(0.8352, abs=1e-4)  # Of p = 0.6.


def loss(run):
    return run.json["methods"]["raw"]["log_loss"]


def write(rows, name):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "replay", name, "--outcome", "y", "--json"


def test_log_probabilities_have_their_own_flag(replay, run):
    text = "p,y\n" + "".join(f"{np.log(0.6)},{y}\n" for y in Y)
    assert replay(text).refused("--log-probs")
    assert loss(replay(text, "--log-probs", "--save", "state")) == LOSS
    applied = run("apply", "state", "log.csv").out.splitlines()[1].split(",")[-1]
    assert float(applied) == pytest.approx(driftcal.load("state").calibrate(0.6))
    assert replay("p,y\n0.6,1\n", "--log-probs").refused("0 or less")


@pytest.mark.parametrize(
    ("scores", "flags"),
    [([-1, 2], ["--logits"]), ([20, 0.5], ["--percent"]), ([0.5] * 50 + [7], [])],
)
def test_a_refusal_advises_only_what_fits(replay, scores, flags):
    refusal = replay("p,y\n" + "".join(f"{p},1\n" for p in scores))
    assert refusal.refused("from 0 to 1")
    assert [f for f in ("--logits", "--percent", "--log-probs") if f in refusal.err] == flags


@pytest.mark.parametrize("mask", [-9999, -100, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("scale", ["logits", "log-probs"])
def test_a_stand_in_for_minus_infinity_is_not_rescaled(mask, scale):
    rng = np.random.default_rng(0)
    z = log_softmax(rng.normal(0, 1.5, (1000, 2)), axis=1)
    columns = {"a": z[:, 0], "b": z[:, 1], "y": 1 * (rng.random(1000) < np.exp(z[:, 1]))}

    def loss_with(mask):
        log = columns | dict.fromkeys("cdef", np.full(1000, mask))
        return tables.replay(log, score=list("abcdef"), outcome="y", scale=scale).scores["auto"]

    assert loss_with(mask)["log_loss"] == pytest.approx(loss_with(-np.inf)["log_loss"], rel=0.002)


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    ("data", "rest"), [("0.6\n", ""), ('{"scores": [0.1, 0.6]}', ".scores.1"), ([0.6], ".0")]
)
def test_dotted_names_reach_nested_fields(run, name, data, rest):
    rows = [
        {"capture": {"out": {"data": data}}, "meta": {"id": k}, "y": y} for k, y in enumerate(Y)
    ]
    command = *write(rows, name), "--score", f"capture.out.data{rest}"
    assert loss(run(*command, "--id", "meta.id")) == LOSS
    assert run(*command, "--context", "meta.shop").refused("no column 'meta.shop'")


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    "as_cell",
    [
        lambda pairs: [{"label": label, "prob": p} for label, p in pairs],
        lambda pairs: [{"score": p, "label": str(label)} for label, p in pairs],
        lambda pairs: {str(label): p for label, p in pairs},
    ],
)
def test_probabilities_are_found_by_label_and_not_by_position(run, name, as_cell):
    pairs = [(1, 0.6), (0, 0.4)]
    rows = [{"p": as_cell(pairs[:: (-1) ** k]), "y": y} for k, y in enumerate(Y)]
    command = *write(rows, name), "--score", "p"
    assert loss(run(*command, "--positive", 1)) == loss(run(*command)) == LOSS
    assert loss(run(*command, "--positive", 0, "--save", "state")) == LOSS
    applied = run("apply", "state", name, "--out", "out.parquet")
    wanted = driftcal.load("state").calibrate(0.4)
    assert (applied.err, pq.read_table("out.parquet")["calibrated"][0].as_py()) == ("", wanted)
    assert run(*command, "--positive", "yes").refused("lacks the positive label")


def test_a_third_label_is_pointed_to_its_flag(replay):
    text = "p,y\n" + "".join(f"0.6,{'YES' if y else 'NO'}\n" for y in Y) + "0.6,MKT\n"
    assert replay(text, "--positive", "YES").refused("'MKT'", "--ignore-label")
    assert loss(replay(text, "--positive", "YES", "--ignore-label", "MKT")) == LOSS


@pytest.mark.parametrize(("unit", "factor"), [("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_epoch_times_in_other_units(replay, unit, factor):
    def log(factor):
        rows = (f"0.6,{y},{(1_700_000_000 + 60 * k) * factor}\n" for k, y in enumerate(Y))
        return "p,y,t\n" + "".join(rows), "--time", "t", "--window", "2m"

    assert replay(*log(factor)).refused(f"--time-unit {unit}")
    assert replay(*log(factor), "--time-unit", unit).json == replay(*log(1)).json


@pytest.mark.parametrize("text", ["0.6 -1\n0.6 1\n", "0.6,yes\n0.4,no\n"])
@pytest.mark.parametrize("names", [("1", "2"), ("p", "y")])
def test_a_missing_header_is_named(run, text, names):
    Path("log.txt").write_text(text)
    assert run("replay", "log.txt", "--score", names[0], "--outcome", names[1]).refused("no header")


@pytest.mark.parametrize("name", ["log.xlsx", "renamed.csv"])
def test_a_workbook_is_named(replay, name):
    assert replay(b"PK\x03\x04\x14\x00\xff\xfe", name=name).refused("workbook")


def test_every_forecast_of_a_question_can_be_scored(tmp_path):
    rng, day = np.random.default_rng(0), 86_400
    question, p = np.repeat(np.arange(300), 10), rng.uniform(0.1, 0.9, 300)
    y, t = rng.random(300) < p, question * 3600 + np.tile(np.arange(10), 300) * day
    forecasts = {"id": question, "p": p[question], "t": t}
    outcomes = {"id": np.arange(300), "y": y, "u": np.arange(300) * 3600 + 10 * day}
    names = {"id": "id", "score": "p", "outcome": "y", "time": "t", "outcome_time": "u"}
    with pytest.warns(UserWarning, match="--repeated-forecasts all"):
        assert tables.replay(forecasts, outcomes, **names).n_rows == 300
    names |= {"repeated_forecasts": "all", "window": "11d"}
    with pytest.warns(UserWarning, match="shared by 10 forecasts"):
        whole = tables.replay(forecasts, outcomes, **names)
    assert (whole.n_rows, whole.join.matched, whole.live.status().resolved) == (3000, 300, 3000)
    assert whole.scores["raw"]["log_loss"] == pytest.approx(driftcal.log_loss(y, p))
    tables.replay(forecasts, outcomes, **names, as_of=12 * day, save=tmp_path / "state")
    assert tables.update(tmp_path / "state", forecasts, outcomes).live.status().resolved == 3000


@pytest.mark.parametrize(("rule", "brier"), [("first", 0.04), ("last", 0.09), ("max", 0.64)])
def test_several_events_for_one_outcome_follow_a_rule(run, rule, brier):
    Path("a.csv").write_text("id,p,t\n7,0.2,0\n")
    Path("b.csv").write_text("id,y,u\n7,0.5,9\n7,1,5\n7,0,1\n")
    flags = "--id", "id", "--score", "p", "--outcome", "y", "--time", "t", "--outcome-time", "u"
    done = run(
        "replay", "a.csv", "--outcomes", "b.csv", *flags, "--json", "--repeated-outcomes", rule
    )
    assert done.json["methods"]["raw"]["brier"] == pytest.approx(brier)
    assert ("--repeated-outcomes" in done.err) == (rule == "first")
