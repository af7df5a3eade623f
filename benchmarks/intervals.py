"""How often a replay's 95% interval covers the truth: `python -m benchmarks.intervals`.

Outcomes follow sigmoid(z + u), where the model sees z but not u, a stationary autoregression. The
raw score and its rival are fixed functions of z, so their true difference is a known integral.
"""

import itertools

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, logit

from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord

UNSEEN_SD = 0.7
RAW_SHIFT = 0.5


def loss_difference(y, z):
    """The rival's log loss less the raw score's. They forecast sigmoid(z) and sigmoid(z + 0.5)."""
    return np.logaddexp(0, z) - np.logaddexp(0, z + RAW_SHIFT) + y * RAW_SHIFT


def true_difference(centre):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    z, unseen = centre + nodes[:, None], UNSEEN_SD * nodes
    return weights @ loss_difference(expit(z + unseen), z) @ weights / weights.sum() ** 2


def coverage(rows, memory, median_score, trials, seed=0):
    """The share of trials covered by the replay's interval, and by one that assumes independence.

    `memory` is the number of rows over which u's correlation falls to 1/e, or 0 for none.
    """
    rng, centre = np.random.default_rng(seed), logit(median_score)
    truth, kept = true_difference(centre), np.exp(-1 / memory) if memory else 0.0
    covered = np.zeros(2)
    for _ in range(trials):
        shocks = rng.normal(0, UNSEEN_SD, rows)
        shocks[1:] *= np.sqrt(1 - kept**2)
        z = rng.normal(centre, 1, rows)
        y = rng.random(rows) < expit(z + lfilter([1], [1, -kept], shocks))
        record = ReplayRecord(["rival"])
        record.add(y, {RAW: expit(z + RAW_SHIFT), "rival": expit(z)})
        value, low, high = compare(record, "rival").log_loss
        naive_margin = 1.96 * loss_difference(y, z).std(ddof=1) / np.sqrt(rows)
        covered += low <= truth <= high, abs(value - truth) <= naive_margin
    return covered / trials


def main():
    print("| Rows | Median score | Correlated over | driftcal | Assuming independence |")
    print("|---|---|---|---|---|")
    designs = [
        (200, 0.2, 0),
        *itertools.product([20_000], [0.2], [0, 20, 200, 1000]),
        *itertools.product([20_000], [0.001], [0, 200]),
    ]
    for rows, median_score, memory in designs:
        ours, naive = coverage(rows, memory, median_score, trials=2000)
        span = f"{memory:,} rows" if memory else "none"
        print(f"| {rows:,} | {median_score:g} | {span} | {ours:.1%} | {naive:.1%} |")


if __name__ == "__main__":
    main()
