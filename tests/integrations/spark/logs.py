"""Logs that drift, and the one-process answers that Spark must match."""

import numpy as np
from scipy.special import expit, logit

import driftcal
from driftcal.core.grid import EDGES


def drifting_log(rows=20_000, steps=12):
    """Shuffled rows, whose steps are in a different order as text than as numbers."""
    rng = np.random.default_rng(0)
    p, step = expit(rng.normal(-1, 3, rows)), rng.integers(0, steps, rows)
    y = (rng.random(rows) < expit(0.7 * logit(p) + np.sin(step))).astype(np.int64)
    return {"id": np.arange(rows), "p": p, "y": y, "step": step, "w": rng.integers(0, 4, rows) / 2}


def in_one_process(log, weighted=False):
    calibrator = driftcal.AutoCalibrator()
    for step in np.unique(log["step"]):
        rows = log["step"] == step
        weights = log["w"][rows] if weighted else None
        calibrator.learn_tally(driftcal.Tally.of(log["p"][rows], log["y"][rows], weights))
    return calibrator


def assert_same(calibrator, expected):
    assert calibrator.n_seen == expected.n_seen
    np.testing.assert_allclose(calibrator.calibrate(EDGES), expected.calibrate(EDGES), atol=1e-8)


def forecasts_of(df):
    return df.select("id", "calibrated").toArrow().sort_by("id")["calibrated"].to_numpy()
