"""streamcal 0.1.0's six drift scenarios, and streams that need no calibrating."""

import numpy as np
from scipy.special import expit, logit

import driftcal
from benchmarks.evidence.common import every_method, forecasts_by, markdown, with_best_in_bold

BATCHES, ROWS = 40, 5000
_TIME = np.arange(1, BATCHES + 1) / BATCHES


def _random_walk(rng):
    shifts = [0.0]
    for step in rng.normal(0, 0.05, BATCHES):
        shifts.append(np.clip(shifts[-1] + step, -0.7, 0.7))
    return np.array(shifts[1:])


SHIFTS = {
    "none": lambda rng: 0 * _TIME,
    "rising": lambda rng: 0.7 * _TIME,
    "falling": lambda rng: 0.7 * (1 - _TIME),
    "wave": lambda rng: 0.35 * np.sin(2 * np.pi * _TIME),
    "jump": lambda rng: 0.5 * (_TIME > 0.5),
    "walk": _random_walk,
}


def simulate(scenario, seed):
    """Scores, outcomes and true probabilities, each of shape (batches, rows)."""
    rng = np.random.default_rng(seed)
    p = rng.beta(2, 5, (BATCHES, ROWS))
    truth = expit(1.5 * logit(p) + SHIFTS[scenario](rng)[:, None])
    return p, rng.random(p.shape) < truth, truth


def excess_loss(truth, forecasts):
    """Expected log loss above that of the true probabilities, in per cent."""
    truth = truth.ravel()
    return 100 * (driftcal.log_loss(truth, forecasts.ravel()) / driftcal.log_loss(truth, truth) - 1)


def six_drifts(seeds):
    columns = []
    for scenario in SHIFTS:
        runs = []
        for seed in range(seeds):
            p, y, truth = simulate(scenario, seed)
            forecasts = forecasts_by(every_method(100), p, y)
            runs.append([excess_loss(truth, q) for q in forecasts.values()])
        columns.append(with_best_in_bold(np.mean(runs, axis=0), ".2f"))
    return markdown(["Method", *SHIFTS], zip(forecasts, *columns, strict=True))


def harm(seeds):
    """Summed log loss above the raw score's on 100,000 calibrated rows: the mean, and the worst."""
    regimes = {
        "Batches of 10": (10, 0),
        "Of 2,000": (2000, 0),
        "Of 50, 1,000 rows late": (50, 1000),
    }
    rows = []
    for rate, centre in (("0.1%", -7.6), ("1%", -5.3), ("10%", -2.7), ("50%", 0.0)):
        runs = []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            p = expit(rng.normal(centre, 1.2, 100_000))
            y = rng.random(p.size) < p
            results = (driftcal.replay(p, y, batch_size=n, delay=d) for n, d in regimes.values())
            runs.append(
                [r.scores["auto"]["log_loss"] - r.scores["raw"]["log_loss"] for r in results]
            )
        nats = p.size * np.transpose(runs)
        rows.append([rate, *(f"{run.mean():.1f} ({run.max():.1f})" for run in nats)])
    return markdown(["Base rate", *regimes], rows)
