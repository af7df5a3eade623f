"""Every calibrator, and rows to feed each."""

from functools import partial

import numpy as np
from scipy.special import expit, logit, softmax

import driftcal

BINARY = {
    "auto": driftcal.AutoCalibrator,
    "mwu": driftcal.MWUCalibrator,
    "mwu-diminishing": partial(driftcal.MWUCalibrator, 10, diminishing_lr=True),
    "sgd": driftcal.OnlineSGD,
    "ema": driftcal.PerBucketEMA,
    "online-platt": driftcal.OnlinePlattScaling,
    "streaming-isotonic": driftcal.StreamingIsotonicCalibrator,
    "platt": driftcal.PlattScaling,
    "isotonic": driftcal.IsotonicCalibrator,
    "isotonic-every-other": partial(driftcal.IsotonicCalibrator, 2),
    "temperature": driftcal.TemperatureScaling,
}
MULTICLASS = {
    f"{name}-{inputs}": partial(method, inputs=inputs)
    for name, method in {
        "auto": driftcal.AutoMulticlassCalibrator,
        "online-temperature": driftcal.OnlineTemperatureScaling,
        "temperature": driftcal.TemperatureScaling,
    }.items()
    for inputs in ("logits", "probabilities")
}
EVERY = BINARY | MULTICLASS


def draw_classes(rng, logits):
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def rows_for(calibrator, n=300, seed=0):
    """Overconfident scores of the kind that the calibrator takes, and their outcomes."""
    rng = np.random.default_rng(seed)
    if calibrator.inputs == "binary":
        p = rng.beta(1, 2, n)
        return p, (rng.random(n) < expit(0.5 * logit(p) + 0.5)).astype(float)
    logits = rng.normal(0, 3, (n, 4))
    scores = logits if calibrator.inputs == "logits" else softmax(logits, axis=1)
    return scores, draw_classes(rng, logits / 2)


def trained(make, batches=3):
    calibrator = make()
    for seed in range(batches):
        calibrator.learn(*rows_for(calibrator, seed=seed))
    return calibrator
