"""A Structured Streaming sink that learns each micro-batch once."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pyspark.sql import DataFrame

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.state.storage import load, read_state, save_state
from driftcal.integrations.spark.columns import ColumnOrName
from driftcal.integrations.spark.learning import check_learns_tallies, learn

_PROGRESS = "spark_progress"
_QUERY_ID = "sql.streaming.queryId"  # The checkpoint holds it, so it outlives a restart.


def sink(
    path: str | os.PathLike[str],
    *,
    score: ColumnOrName,
    outcome: ColumnOrName,
    step: ColumnOrName | None = None,
    weight: ColumnOrName | None = None,
) -> Callable[[DataFrame, int], None]:
    """A function for `foreachBatch` that keeps the calibrator saved at `path` current.

    It passes each micro-batch to `learn`, and saves the batch's id in the same atomic write as the
    calibrator, so a batch that Spark delivers again is not learned again. With no file at `path`,
    a new `AutoCalibrator` starts there.
    """
    path = local_path(path)
    if path.exists():
        check_learns_tallies(load(path))

    def learn_batch(batch: DataFrame, batch_id: int) -> None:
        query = batch.sparkSession.sparkContext.getLocalProperty(_QUERY_ID)
        state = _read(path)
        progress = state.parts.pop(_PROGRESS, State(_PROGRESS, {"query": None, "batch": -1}))
        owner, last_batch = progress.settings["query"], progress.settings["batch"]
        if query and owner and query != owner:
            raise ValueError(
                f"{path} is kept by another query, or by this one before its checkpoint was lost, "
                "so its batch ids mean nothing here. If this query brings only rows that it has "
                "not learned, release it with driftcal.save(driftcal.load(path), path)"
            )
        calibrator = restore(state)
        # Even a repeat is read to its end, as a stateful query requires.
        learn(calibrator, batch, score=score, outcome=outcome, step=step, weight=weight)
        if batch_id > last_batch:
            state.parts[_PROGRESS] = State(_PROGRESS, {"query": query or owner, "batch": batch_id})
            save_state(replace(state_of(calibrator), parts=state.parts), path)

    return learn_batch


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuse `dbfs:/x` and its like, which would pass for a local folder. `C:/x` is one."""
    if re.match(r"[A-Za-z][A-Za-z\d+.-]+:/", os.fspath(path)):
        raise ValueError(f"path is {path!r}: it must be a file that the driver can open, not a URL")
    path = Path(path).absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} on the driver, for {path.name}")
    return path


def _read(path: Path) -> State:
    if not path.exists():
        return state_of(AutoCalibrator())
    with path.open("rb") as file:
        return read_state(file)
