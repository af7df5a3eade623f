"""The cost of LiveCalibrator, in a steady state where windows close as others open."""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

import driftcal
from benchmarks.harness import Result, costs, race

BATCH = 1000
FLAT = 1.5


class Traffic:
    """One batch a second. Each is resolved half a window later, and closes after a whole one."""

    def __init__(self, pending: int, segments: int = 0, batch: int = BATCH) -> None:
        rng = np.random.default_rng(0)
        self.batch, self.window = batch, pending // batch
        self.scores = rng.beta(1, 9, (64, batch))
        self.outcomes = (rng.random(self.scores.shape) < self.scores).astype(float)
        self.segments = rng.integers(segments, size=self.scores.shape) if segments else [None] * 64

    def ids(self, second: int) -> np.ndarray:
        return np.arange(second * self.batch, (second + 1) * self.batch)

    def through_live(self) -> Callable[[], None]:
        live = driftcal.LiveCalibrator(self.window)

        def step(now: int, then: int) -> None:
            live.issue(
                self.ids(now), self.scores[now % 64], time=now, segment=self.segments[now % 64]
            )
            if then >= 0:
                live.resolve(self.ids(then), self.outcomes[then % 64], time=now)

        return self._warmed(step)

    def through_dict(self) -> Callable[[], None]:
        pending = {}

        def step(now: int, then: int) -> None:
            for key, p in zip(self.ids(now).tolist(), self.scores[now % 64].tolist(), strict=True):
                pending[key] = (p, now)
            if then >= 0:
                for key in self.ids(then).tolist():
                    pending.pop(key)

        return self._warmed(step)

    def _warmed(self, step: Callable[[int, int], None]) -> Callable[[], None]:
        seconds = itertools.count()

        def next_second() -> None:
            now = next(seconds)
            step(now, now - self.window // 2)

        for _ in range(self.window * 3 // 2):
            next_second()
        return next_second


def per_event(*steps: Callable[[], None], calls: int, rounds: int = 3) -> list[float]:
    """Seconds an event, over laps long enough to include the occasional compaction."""

    def lap(step: Callable[[], None]) -> Callable[[], None]:
        return lambda: [step() for _ in range(calls)]

    return [seconds / (calls * BATCH) for seconds in race(*map(lap, steps), rounds=rounds)]


def peak_megabytes(pending: int) -> float:
    tracemalloc.start()
    step = Traffic(pending, segments=100).through_live()
    for _ in range(2 * pending // BATCH):
        step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def single_event() -> float:
    """Seconds for one call, averaged over issue and resolve, with string ids and a segment."""
    live, events = driftcal.LiveCalibrator(100), itertools.count()

    def step() -> None:
        event = next(events)
        live.issue(f"id{event}", 0.1, time=event / 100, segment="fr", model="v7")
        live.resolve(f"id{max(event - 500, 0)}", event % 10 == 0, time=event / 100)

    for _ in range(20_000):
        step()
    return race(step, rounds=5, seconds=0.2)[0] / 2


def run() -> Iterator[Result]:
    usual = Traffic(100_000)
    ours, theirs = per_event(usual.through_live(), usual.through_dict(), calls=300, rounds=9)
    yield costs("Live issue and resolve, batches of 1,000", ours, theirs, "a dict", 5)

    few, many = per_event(
        *(Traffic(100_000, segments).through_live() for segments in (10, 10_000)), calls=700
    )
    yield costs("The same, 10,000 segments", many, few, "10 segments", FLAT)

    small, large = per_event(
        usual.through_live(), Traffic(10_000_000).through_live(), calls=9000, rounds=2
    )
    yield costs("The same, ten million pending", large, small, "100,000 pending", FLAT)

    yield Result("A million pending forecasts, at peak", peak_megabytes(10**6), " MB", at_most=200)
    yield Result("One live call on one event", single_event() * 1e6, " µs")
