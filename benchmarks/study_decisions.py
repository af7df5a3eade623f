"""Thresholds, estimates and audits, in simulation: `python -m benchmarks.study_decisions`."""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit
from scipy.stats import binomtest

import driftcal
from benchmarks.study_live import print_table
from driftcal.metrics.thresholds import Goal

STEPS, WINDOW, RELEASE_EVERY = 96, 16, 12
DATES = range(40, STEPS, 13)
CUT = 0.3
GOALS = {"precision": 0.4, "recall": 0.7, "false_positive_rate": 0.1, "alert_rate": 0.1}


@dataclass(frozen=True)
class World:
    """Delays are medians in steps, and changes are in log-odds. No delay means never reported."""

    each: int = 400
    positive_delay: float = 3.0
    negative_delay: float | None = None
    labelled: float = 1.0
    slope: float = 1.0
    drift: float = 0.0
    jump: float = 0.0
    release_spread: float = 0.0


WORLDS = {
    "Only positives reported": World(),
    "Positives first": World(positive_delay=1, negative_delay=4),
    "Negatives first": World(positive_delay=4, negative_delay=1),
    "A tenth labelled": World(negative_delay=3, labelled=0.1),
    "Overconfident, 40 rows a step": World(each=40, slope=0.6),
    "Odds drift to a half": World(drift=-0.7),
    "A release every 12 steps": World(release_spread=0.5),
    "Odds halve at step 60": World(jump=-0.7),
}
JUDGES = {  # Stated confidences, their shares, and how often each is right.
    "Mostly sure, and then seldom wrong": (
        [0.6, 0.8, 0.9, 0.95, 0.99],
        [0.05, 0.07, 0.1, 0.18, 0.6],
        [0.5, 0.7, 0.88, 0.97, 0.995],
    ),
    "Evenly spread": ([0.6, 0.8, 0.9, 0.95, 0.99], [0.2] * 5, [0.5, 0.7, 0.88, 0.97, 0.995]),
    "Confidence tells little": (
        [0.6, 0.8, 0.9, 0.95, 0.99],
        [0.05, 0.07, 0.1, 0.18, 0.6],
        [0.7, 0.8, 0.85, 0.9, 0.93],
    ),
}


def measures(y, acted):
    """Of outcomes or of their true chances."""
    with np.errstate(invalid="ignore"):
        hits, alarms = y @ acted, (1 - y) @ acted
        values = hits / acted.sum(), hits / y.sum(), alarms / (1 - y).sum(), acted.mean()
    return dict(zip(GOALS, values, strict=True))


def play(world, seed):
    """At each date: whether all intervals held the final values, and each goal was kept."""
    rng, at = np.random.default_rng(seed), np.repeat(np.arange(STEPS), world.each)
    z, version = rng.normal(logit(0.15), 1.2, at.size), at // RELEASE_EVERY
    version *= world.release_spread > 0
    scales = rng.normal(0, world.release_spread, version[-1] + 1)
    level = world.drift * np.arange(STEPS) / STEPS + world.jump * (np.arange(STEPS) >= 60)
    y = 1.0 * (rng.random(at.size) < expit(world.slope * z + level[at]))
    delays = np.where(y, world.positive_delay, world.negative_delay or np.inf)
    heard = at + np.ceil(np.minimum(delays * rng.lognormal(0, 0.5, at.size), WINDOW - 2))
    heard[np.isinf(delays) | (rng.random(at.size) > world.labelled)] = np.inf
    unreported = "ignore" if world.negative_delay else "negative"
    live, served = driftcal.LiveCalibrator(WINDOW, unreported=unreported), np.empty(at.size)
    future = rng.normal(logit(0.15), 1.2, 20_000)
    for now in range(DATES[-1] + 1):
        rows, news = np.flatnonzero(at == now), np.flatnonzero(heard == now)
        model = int(version[rows[0]])
        live.resolve(news, y[news], time=now)
        served[rows] = live.issue(rows, expit(z[rows] + scales[model]), time=now, model=model)
        if now not in DATES:
            continue
        recent, found = (at > now - 6) & (at <= now), live.performance(CUT, since=now - 5)
        final = measures(y[recent], served[recent] >= CUT)
        covers = [
            each.low <= final[name] <= each.high
            for name, each in zip(GOALS, found, strict=True)
            if name != "alert_rate"  # It is counted, not estimated.
        ]
        q, kept = live.calibrate(expit(future + scales[model])), []
        truth = expit(world.slope * future + level[now])
        cuts = {name: live.threshold(**{name: target}).value for name, target in GOALS.items()}
        for name, target in GOALS.items():
            reached = measures(truth, q >= cuts[name])[name]
            is_floor = Goal.of({name: target}).is_floor
            kept.append(not (reached < target if is_floor else reached > target))
        # A cut-off that acts on nothing keeps most goals, so see what caution costs.
        falling = np.sort(truth)[::-1]
        most = (falling.cumsum() / np.arange(1, q.size + 1) >= GOALS["precision"]).sum()
        acted = (q >= cuts["precision"]).sum()
        yield min(covers), found.precision.high - found.precision.low, *kept, acted / most


def streams(seeds):
    def row(name, world):
        results = [each for seed in range(seeds) for each in play(world, seed)]
        return [name, *(f"{share:.0%}" for share in np.mean(results, axis=0))]

    names = [name.replace("_", " ") for name in GOALS]
    header = ["Stream", "Covers", "Width", *(f"Keeps {name}" for name in names), "Acts on"]
    print_table(header, (row(*each) for each in WORLDS.items()))


def audit(judge, seed, is_uniform, rounds=10, each=5000, budget=200):
    """The last half's interval: its width, whether it covers, and the plain binomial's width."""
    rng, live = np.random.default_rng(seed), driftcal.LiveCalibrator(2)
    stated, shares, truth = map(np.array, judge)
    kinds = rng.choice(stated.size, (rounds, each), p=shares)
    y, labels = rng.random(kinds.shape) < truth[kinds], []
    for now, ids in enumerate(np.arange(y.size).reshape(y.shape)):
        live.issue(ids, stated[kinds[now]], time=now)
        if is_uniform:
            chosen = rng.choice(ids, budget, replace=False)
            live.decide(ids, observed=np.isin(ids, chosen), propensity=budget / each)
        else:
            chosen = live.select(ids, budget)
        live.resolve(chosen, y.flat[chosen], time=now)
        labels.append(y.flat[chosen])
    found, sample = live.performance(0, since=rounds - 2).precision, np.concatenate(labels[-2:])
    plain = binomtest(int(sample.sum()), sample.size).proportion_ci(method="wilson")
    return found.high - found.low, found.low <= y[-2:].mean() <= found.high, plain.high - plain.low


def audits(seeds):
    """A width falls as the root of the labels, so the square of a ratio is one of labels."""

    def row(name, judge):
        ours, uniform = (
            np.mean([audit(judge, seed, is_uniform) for seed in range(4 * seeds)], axis=0)
            for is_uniform in (False, True)
        )
        saved = (f"{1 - (ours[0] / width) ** 2:.0%}" for width in uniform[[2, 0]])
        return [name, f"{ours[0]:.3f}", f"{ours[1]:.0%}", *saved]

    header = ["Judge", "Width", "Covers", "Labels saved", "Saved by the draw alone"]
    print_table(header, (row(*each) for each in JUDGES.items()))


if __name__ == "__main__":
    studies = {"streams": streams, "audits": audits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--seeds", type=int, default=6)
    args = parser.parse_args()
    warnings.simplefilter("ignore", driftcal.LateOutcomesWarning)
    for study in args.only:
        studies[study](args.seeds)
