"""Shared by the tests of the live calibrator."""

import io

import numpy as np
from scipy.special import expit, logit, softmax

import driftcal
from driftcal.core.state.saveable import state_of
from driftcal.core.state.storage import write_state

T0 = 1_767_225_600.0  # The start of 2026.


def saved_bytes(live):
    file = io.BytesIO()
    write_state(state_of(live), file)
    return file.getvalue()


def draw(rng, n, classes=None):
    """Scores, and outcomes that are likelier (or likelier to be class 0) than they say."""
    if classes is None:
        p = rng.beta(2, 5, n)
        return p, (rng.random(n) < expit(logit(p) + 0.8)).astype(float)
    logits = rng.normal(size=(n, classes))
    truth = softmax(logits + np.eye(classes)[0], axis=1)
    return logits, (rng.random((n, 1)) > truth.cumsum(axis=1)).sum(axis=1)


def traffic(steps, classes=None, n=40, seed=0):
    """Calls as (method, args, keywords), with two segments and two versions, one step a second."""
    rng, calls, outcomes = np.random.default_rng(seed), [], []
    for step in range(steps):
        p, y = draw(rng, n, classes)
        ids = [f"{step}-{row}" if row % 2 else step * n + row for row in range(n)]
        outcomes.append((ids, y))
        segment = np.where(y == 1, rng.choice(["a", "a", "b"], n), rng.choice(["a", "b"], n))
        where = {"segment": segment, "model": rng.choice(["v1", "v2"], n)}
        calls.append(("issue", (ids, p), {"time": T0 + step, **where}))
        if step >= 3:
            ids, y = outcomes[step - 3]
            calls.append(("resolve", (ids[4:], y[4:]), {"time": T0 + step}))
    return calls


def play(live, calls):
    """The forecasts that the calls return."""
    results = [getattr(live, name)(*args, **keywords) for name, args, keywords in calls]
    return [result for result in results if isinstance(result, np.ndarray)]


def trained(calibrator=None, classes=None, steps=60, **settings):
    live = driftcal.LiveCalibrator(10, calibrator=calibrator, **settings)
    play(live, traffic(steps, classes))
    return live
