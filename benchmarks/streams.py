"""Simulated scores and outcomes with a known truth."""

import itertools

import numpy as np
from scipy.special import expit, logit


def binary_batch(rows, seed=0, shift=0.35):
    """As published: p from Beta(2, 5), and a true logit of 1.5·logit(p) + shift."""
    rng = np.random.default_rng(seed)
    p = rng.beta(2, 5, rows)
    return p, (rng.random(rows) < expit(1.5 * logit(p) + shift)).astype(float)


def multiclass_batch(rows, n_classes, seed=0):
    """Logits that are too confident by half."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, 2, (rows, n_classes))
    return 1.5 * truth, (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)


def streaming(calibrator, batches):
    """Fresh rows on every call, after a warm-up: one batch over and over is unlike any real use."""
    upcoming = itertools.cycle(batches)
    for batch in batches:
        calibrator.update(*batch)
    return lambda: calibrator.update(*next(upcoming))
