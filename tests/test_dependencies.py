"""One short use of each dependency, to prove the lowest versions that are declared."""

import io

import deltalake
import duckdb
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.linear_model import LogisticRegression

import driftcal
from driftcal import tables
from driftcal.cli import main
from driftcal.integrations.onnx import to_onnx
from driftcal.integrations.sklearn import StreamingCalibratedClassifier
from driftcal.integrations.sql import to_sql
from tests.calibrators.roster import rows_for, trained
from tests.serve.servers import InProcess

pytestmark = pytest.mark.quick

P, Y = rows_for(driftcal.AutoCalibrator(), 3000)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = pa.table({"p": P, "y": Y, "t": np.random.default_rng(0).permutation(P.size)})
    pyarrow.csv.write_csv(log, "log.csv")
    replay = "replay log.csv --score p --outcome y --time t --save state --report report.html"
    for command in (replay, "apply state log.csv --score p --out out.parquet", "replay --help"):
        assert main(command.split()) == 0
    assert "--outcome" in capsys.readouterr().out
    assert "svg" in (tmp_path / "report.html").read_text("utf-8")
    applied = pyarrow.parquet.read_table("out.parquet")["calibrated"].to_numpy()
    assert applied == pytest.approx(driftcal.load("state").calibrate(P))
    assert main(["replay", "--nonsense"]) == 2


def test_a_delta_table(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"p": P, "y": Y}))
    deltalake.DeltaTable(tmp_path).delete("p > 0.5")
    assert tables.replay(tmp_path, score="p", outcome="y").n_rows == (P <= 0.5).sum()


def test_exports():
    frozen = trained(driftcal.AutoCalibrator).freeze()
    query = f"SELECT {to_sql(frozen, 'p', dialect='duckdb')} FROM (SELECT 0.3 AS p)"
    assert duckdb.sql(query).fetchall()[0][0] == pytest.approx(frozen.calibrate(0.3))
    onnx.checker.check_model(to_onnx(frozen), full_check=True)


def test_the_service(tmp_path):
    server = InProcess(tmp_path)
    try:
        server.create()
        server.send_biased("a", 200)
        assert server.post("forecasts", [{"id": "b", "p": 2}]).status_code == 422
        for path in ("/", "/metrics", "/openapi.json"):
            assert server.http.get(path).status_code == 200
        state = server.http.get("/v1/streams/s/state").content
        assert driftcal.load(io.BytesIO(state)).status().issued == 200
    finally:
        server.stop()


def test_scikit_learn():
    model = StreamingCalibratedClassifier(LogisticRegression()).fit(P[:, None], Y)
    assert model.predict_proba(P[:, None])[:, 1].mean() == pytest.approx(Y.mean(), abs=0.02)


def test_river():
    naive_bayes = pytest.importorskip("river.naive_bayes")
    from driftcal.integrations.river import CalibratedClassifier

    model = CalibratedClassifier(naive_bayes.GaussianNB())
    for p, y in zip(P[:200], Y[:200], strict=True):
        model.learn_one({"p": p}, bool(y))
    assert model.predict_proba_one({"p": 0.9})[True] > model.predict_proba_one({"p": 0.1})[True]
