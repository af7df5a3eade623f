"""Forecasts whose truth is known."""

import numpy as np
from scipy.special import expit, softmax


def binary(rows=5000, slope=1.0, intercept=0.0, centre=-0.8, seed=0):
    """Outcomes and forecasts, where the true log-odds are slope·logit(p) + intercept."""
    rng = np.random.default_rng(seed)
    z = rng.normal(centre, 1.2, rows)
    return (rng.random(rows) < expit(slope * z + intercept)).astype(float), expit(z)


def multiclass(rows=3000, n_classes=4, sharpening=1.0, seed=0):
    """Classes and forecasts, which are overconfident when `sharpening` is above 1."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, (rows, n_classes))
    classes = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    return classes, softmax(sharpening * logits, axis=1)


def repeats(rows, seed=1):
    """Whole-number weights, some of them 0."""
    return np.random.default_rng(seed).integers(0, 4, rows)
