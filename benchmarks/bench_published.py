"""The published methods against their originals, through the public API with checks on."""

from functools import partial

import numpy as np

import driftcal
from benchmarks.harness import faster, race
from benchmarks.rivals import streamcal
from benchmarks.streams import binary_batch, multiclass_batch, streaming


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
    for rows, count, target in ((2000, 100, 20), (1, 1000, 30), (1_000_000, 2, 10)):
        batches = [binary_batch(rows, seed) for seed in range(count)]
        pair = (streaming(package.MWUCalibrator(50), batches) for package in (driftcal, old))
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
