"""The published methods against their originals, through the public API with checks on."""

import subprocess
import sys
import time
from functools import partial

import numpy as np

import driftcal
from benchmarks.harness import Result, duration, faster, race
from benchmarks.rivals import streamcal
from benchmarks.streams import binary_batch, multiclass_batch


def numpy_temperature_loop(logits, classes, rate=0.01):
    temperature = 1.0
    for z, true_class in zip(logits, classes, strict=True):
        scaled = z / temperature
        odds = np.exp(scaled - scaled.max())
        gradient = (z[true_class] - z @ (odds / odds.sum())) / temperature**2
        temperature = min(max(temperature - rate * gradient, 0.01), 100.0)
    return temperature


def run():
    old = streamcal("0.1.0")
    for rows, target in ((2000, 12), (1, 15), (1_000_000, 10)):
        p, y = binary_batch(rows)
        pair = (partial(package.MWUCalibrator(50).update, p, y) for package in (driftcal, old))
        work = f"`MWUCalibrator.update`, {rows:,} row{'s' * (rows > 1)}, 50 buckets"
        yield faster(work, *race(*pair), "streamcal 0.1.0's MWU", target)

    batches = [binary_batch(2000, seed) for seed in range(20)]

    def stream(make):
        calibrator = make()
        for p, y in batches:
            calibrator.update(p, y)

    times = race(
        partial(stream, partial(driftcal.MWUCalibrator, 50)),
        partial(stream, old.PlattScaling),
        rounds=5,
    )
    yield faster("`MWUCalibrator.update`, 20 batches", *times, "streamcal 0.1.0's Platt", 500)

    logits, classes = multiclass_batch(2000, 10)
    times = race(
        partial(driftcal.OnlineTemperatureScaling().learn, logits, classes),
        partial(numpy_temperature_loop, logits, classes),
    )
    work = "`OnlineTemperatureScaling.learn`, 2,000 rows, 10 classes"
    yield faster(work, *times, "a NumPy loop", 70)

    pair = (
        partial(package.StreamingIsotonicCalibrator().update, *batches[0])
        for package in (driftcal, streamcal("0.2.0"))
    )
    work = "`StreamingIsotonicCalibrator.update`, 2,000 rows"
    yield faster(work, *race(*pair), "streamcal 0.2.0", 50)

    program = "import driftcal; c = driftcal.AutoCalibrator(); c.learn(.3, 1); c.calibrate(.3)"
    first, *later = (seconds_to_run(program) for _ in range(6))
    work = "Start Python, import, learn and forecast, from the second run on"
    yield Result(work, float(np.median(later)), " s", at_most=1, detail=f"first {duration(first)}")


def seconds_to_run(program):
    start = time.perf_counter()
    # -E ignores any setting that would stop Python from caching its own bytecode.
    subprocess.run([sys.executable, "-E", "-c", program], check=True)
    return time.perf_counter() - start
