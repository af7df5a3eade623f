"""How long a new process takes to its first forecast, with and without cached kernels."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.harness import Result, costs, race

FIRST_EXAMPLE = """
import driftcal
calibrator = driftcal.AutoCalibrator()
calibrator.learn([0.6] * 1000, [1, 0, 0, 0, 0] * 200)
calibrator.calibrate(0.6)
"""
LIVE_STREAM = """
import numpy as np, driftcal
live, rows = driftcal.LiveCalibrator(10, unreported="negative"), np.arange(256)
context = {"amount": rows / 2, "shop": (rows % 3).astype(str)}
for step in range(12):
    ids = [f"{step}-{row}" for row in rows]
    live.issue(ids, (rows * 37 % 97 + 1) / 99, time=4 * step, context=context)
    live.resolve(ids, rows % 3 == 0, time=4 * step + 1)
live.status()
"""
WARM = "import sys; from driftcal.cli import main; sys.exit(main(['warm']))"
TRIVIAL_KERNEL = "import numba; numba.njit(lambda x: x + 1)(1)"
FROZEN_MAP = "import driftcal; driftcal.AutoCalibrator().freeze().calibrate(0.6)"


def launch(program, cache=None):
    """Run a program, with an empty cache unless one is given. Returns the seconds that it took."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache or empty}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", program], env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - started


def first_run(work, program, target, cache):
    """It is too long to repeat, so it runs once, between runs of the baseline."""
    before = [launch(TRIVIAL_KERNEL) for _ in range(2)]
    ours = launch(program, cache)
    baseline = statistics.median(before + [launch(TRIVIAL_KERNEL) for _ in range(2)])
    return costs(f"{work}, with an empty cache", ours, baseline, "one trivial kernel", target)


def run():
    yield first_run("The README's first example", FIRST_EXAMPLE, 10, None)
    yield first_run("A live stream with context", LIVE_STREAM, 12, None)
    with tempfile.TemporaryDirectory() as cache:
        yield first_run("`driftcal warm`", WARM, 22, cache)
        (later,) = race(partial(launch, FIRST_EXAMPLE, cache), rounds=5)
    yield Result("The first example after that, from launch to exit", later, " s", None, 1)
    times = race(partial(launch, FROZEN_MAP), partial(launch, "import numpy"), rounds=7)
    yield costs("Applying a frozen map, from launch to exit", *times, "importing NumPy", 3)
