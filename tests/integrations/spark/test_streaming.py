import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import driftcal
from driftcal.core.state.saveable import State, state_of
from driftcal.core.state.storage import save_state
from tests.integrations.spark.logs import assert_same, drifting_log, in_one_process

pytestmark = pytest.mark.system
LOG = drifting_log(3000, steps=3)
FIXTURE = Path(__file__).parent / "fixtures" / "progress-1.json"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.driftcal"


@pytest.fixture
def sink(spark, state):
    return spark.sink(state, score="p", outcome="y")


@pytest.fixture
def deliver(session, tmp_path):
    """Writes one step of the log as a new file, and runs the query until it has caught up."""
    (tmp_path / "in").mkdir()

    def deliver(step, function):
        pq.write_table(pa.table(LOG).filter(LOG["step"] == step), tmp_path / f"in/{step}.parquet")
        source = session.readStream.schema("p DOUBLE, y BIGINT").parquet(str(tmp_path / "in"))
        writer = source.writeStream.foreachBatch(function).trigger(availableNow=True)
        writer.start(checkpointLocation=str(tmp_path / "checkpoint")).awaitTermination()

    return deliver


def test_a_batch_delivered_again_after_a_crash_is_learned_once(spark, state, sink, deliver):
    delivered = []

    def restarted(batch, batch_id):
        delivered.append(batch_id)
        spark.sink(state, score="p", outcome="y")(batch, batch_id)

    def crashing(batch, batch_id):
        restarted(batch, batch_id)
        raise RuntimeError("saved, but not committed")

    deliver(0, restarted)
    with pytest.raises(Exception, match="saved, but not committed"):
        deliver(1, crashing)
    deliver(2, restarted)
    assert delivered == [0, 1, 1, 2]
    assert_same(driftcal.load(state), in_one_process(LOG))


def test_a_lost_checkpoint_stops_the_query_until_the_file_is_released(state, sink, deliver):
    deliver(0, sink)
    before = state.read_bytes()
    shutil.rmtree(state.parent / "checkpoint")
    (state.parent / "in/0.parquet").unlink()
    with pytest.raises(Exception, match="kept by another query"):
        deliver(1, sink)
    assert state.read_bytes() == before
    driftcal.save(driftcal.load(state), state)
    deliver(2, sink)
    assert_same(driftcal.load(state), in_one_process(LOG))


def test_an_invalid_batch_is_not_marked_as_learned(state, sink, frame):
    with pytest.raises(ValueError, match="nothing was learned"):
        sink(frame({"p": [0.5, 1.5], "y": [1, 1]}), 0)
    assert not state.exists()
    sink(frame({"p": [0.5], "y": [1]}), 0)
    assert driftcal.load(state).n_seen == 1


def test_a_file_from_format_1_still_knows_its_last_batch(state, sink, frame):
    # Only the sink's own part is a fixture here: the calibrator's layout has its own.
    saved = state_of(driftcal.AutoCalibrator())
    saved.parts["spark_progress"] = State(**json.loads(FIXTURE.read_text()))
    save_state(saved, state)
    for batch_id, n_seen in [(3, 0), (4, 0), (5, 1)]:
        sink(frame({"p": [0.5], "y": [1]}), batch_id)
        assert driftcal.load(state).n_seen == n_seen


def test_refusals_come_before_the_query_starts(spark, state):
    driftcal.save(driftcal.MWUCalibrator(), state)
    with pytest.raises(TypeError, match="has no learn_tally"):
        spark.sink(state, score="p", outcome="y")
    for url in ("s3://bucket/state", "dbfs:/state/x.driftcal", "file:/state"):
        with pytest.raises(ValueError, match="not a URL"):
            spark.sink(url, score="p", outcome="y")
    with pytest.raises(FileNotFoundError, match="no folder"):
        spark.sink(f"{state}.missing/state", score="p", outcome="y")
