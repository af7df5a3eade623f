"""The figures of docs/evidence.md: `python -m benchmarks.study_findings [NAME ...]`.

The studies are `false_findings`, `detection`, `speed`, `nowcasts` and `intervals`. Seeds are fixed.
"""

import sys
import timeit
import warnings

import numpy as np
from scipy.special import expit

from benchmarks.traffic import HOUR, Traffic, keywords

MODES = ("negative", "ignore")


def calibrated(seed, shared):
    """A stream with true scores and its context. Rates, traffic and delays vary with the seed.

    `shared` is the spread of a shock to each hour's log-odds, which the scores average over.
    """
    rng = np.random.default_rng([seed, 1])
    traffic = Traffic(
        steps=160,
        each=int(rng.choice([30, 100, 400])),
        delay=rng.choice([1, 4, 10]),
        rate=rng.choice([0.01, 0.1, 0.4]),
        bursts=1.0,
        unreported=MODES[seed % 2],
        seed=seed,
    )
    context = {"country": traffic.values(20), "device": traffic.values(3)}
    context["amount"] = rng.normal(size=traffic.at.size)
    context["model"] = np.digitize(traffic.at, rng.integers([30, 90], [90, 150]))
    daily = rng.uniform(0, 0.6) * np.sin(traffic.at * np.pi / 12)
    traffic.z += daily + rng.uniform(-0.5, 0.5) * (traffic.at // 24 % 7 > 4)
    if seed % 4 >= 2:
        traffic.delays *= np.array([1.0, 0.3, 2.0])[context["device"]]
    traffic.shift(shared * rng.normal(size=traffic.steps)[traffic.at])
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    traffic.p = expit(traffic.z[:, None] + shared * nodes) @ weights / weights.sum()
    return traffic, context


def false_findings():
    print("| Calibrated streams | Ever a finding about scores | About forecasts | About the feed |")
    print("|---|---|---|---|")
    for name, shared, streams in (
        ("Independent outcomes", 0.0, 200),
        ("Each hour's outcomes move together", 0.3, 40),
    ):
        found = []
        for seed in range(streams):
            traffic, context = calibrated(seed, shared)
            steps = (now for now, _ in traffic.play(**context) if now % 4 == 3)
            seen = {each.about for _ in steps for each in traffic.live.findings(ended=True)}
            found.append([about in seen for about in ("scores", "forecasts", "feed")])
        print(f"| {name} |", *(f"{n} of {streams} |" for n in np.sum(found, axis=0)), flush=True)


def detection(seeds=4):
    print("| Change | Named first | Hours until then | Hours off in `since` |\n|---|---|---|---|")
    changes = {
        "All odds × 2": (2, 0),
        "All odds × 1.3": (1.3, 0),
        "All odds × 0.5": (0.5, 0),
        "Odds × 2 in a country with 9% of traffic": (2, 3),
        "Odds × 5 in a country with 1.4%": (5, 20),
    }
    for name, (factor, rank) in changes.items():
        results = []
        for seed in range(seeds):
            traffic = Traffic(steps=180, each=1000, unreported=MODES[seed % 2], seed=seed)
            country, device = traffic.values(20), traffic.values(3)
            traffic.shift(
                np.log(factor) * (traffic.at >= 100) * ((country == rank - 1) | (not rank))
            )
            where = {"country": str(rank - 1)} if rank else {}
            for now, _ in traffic.play(country=country, device=device):
                first = next(iter(traffic.live.findings()), None)
                if first and first.about == "scores" and first.where == where:
                    results.append((now - 100, abs(first.since / HOUR - 100)))
                    break
        hours, off = np.median(results, axis=0)
        print(f"| {name} | {len(results)} of {seeds} | {hours:.0f} | {off:.1f} |", flush=True)


def speed():
    """Of `findings()`, with 10,000 values of which 100 are off."""
    traffic = Traffic(steps=400, each=1000, window=100, unreported="ignore", delay=1)
    shop = traffic.rng.integers(10_000, size=traffic.at.size)
    live = traffic.shift(0.5 + 4 * (shop < 100)).run(shop=shop)
    seconds = min(timeit.repeat(live.findings, number=1, repeat=5))
    print(f"{len(live.findings())} findings in {1000 * seconds:.0f} ms")


def worlds(seed):
    """Each world's name, its traffic once shifted, and its context."""
    for name in ("Steady", "Drifting", "Jumping", "Rare, 1%", "Biased by context"):
        rate = 0.01 if name.startswith("Rare") else 0.1
        traffic = Traffic(delay=7, rate=rate, bursts=0.5, unreported=MODES[seed % 2], seed=seed)
        rng, shift, context = traffic.rng, 0.3 - 0.2 * (traffic.z - traffic.z.mean()), {}
        if name == "Drifting":
            shift += rng.normal(0, 0.04, traffic.steps).cumsum()[traffic.at]
        if name == "Jumping":
            jumps = (rng.random(traffic.steps) < 0.02) * rng.normal(0, 0.5, traffic.steps)
            shift += jumps.cumsum()[traffic.at]
        if name == "Biased by context":
            context = {"country": traffic.values(30)}
            shift += rng.normal(0, 0.4, 30)[context["country"]]
        yield name, traffic.shift(shift), context


def coverage(heading, measure, seeds):
    """`measure` gives an estimate and the truth, every 12 hours from the third window on."""
    print(f"| World | {heading} | Median of high ÷ low |\n|---|---|---|")
    results = {}
    for seed in range(seeds):
        for name, traffic, context in worlds(seed):
            for now, rows in traffic.play(**context):
                if now >= 2 * traffic.window and now % 12 == 0:
                    (_, low, high), truth = measure(traffic, context, now, rows)
                    is_covered = np.mean((low <= truth) & (truth <= high))
                    results.setdefault(name, []).append((is_covered, np.median(high / low)))
    for name, each in results.items():
        covered, widths = np.transpose(each)
        print(f"| {name} | {covered.mean():.1%} | {np.median(widths):.2f} |", flush=True)


def nowcasts(seeds=8):
    def measure(traffic, context, now, rows):
        truth = traffic.y[(traffic.at > now - 8) & (traffic.at <= now)].mean()
        return traffic.live.nowcast((now - 7) * HOUR), truth

    coverage("Nowcasts that cover the final rate", measure, seeds)


def intervals(seeds=8):
    def measure(traffic, context, now, rows):
        estimate = traffic.live.interval(traffic.p[rows], **keywords(context, rows))
        return estimate, traffic.truth[rows]

    coverage("Intervals that cover the true probability", measure, seeds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = {s.__name__: s for s in (false_findings, detection, speed, nowcasts, intervals)}
    for study in sys.argv[1:] or studies:
        studies[study]()
        print()
