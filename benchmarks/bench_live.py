"""The cost of LiveCalibrator, in a steady state where windows close as others open."""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

import driftcal
from benchmarks.harness import Result, costs, race
from benchmarks.rivals import LAST_RELEASE, last_release

BATCH = 1000
FLAT, NEAR_RELEASE = 1.5, 1.25


class Traffic:
    """One batch a second. Each is resolved half a window later, and closes after a whole one."""

    def __init__(self, pending: int, segments: int = 0, columns: int = 0) -> None:
        rng = np.random.default_rng(0)
        self.batch, self.window = BATCH, pending // BATCH
        self.scores = rng.beta(1, 9, (64, BATCH))
        self.outcomes = (rng.random(self.scores.shape) < self.scores).astype(float)
        self.rng, self.n_segments = rng, segments
        # Half are categories, as text, and half are numbers.
        self.contexts = [
            {
                f"x{k}": rng.random(BATCH)
                if k % 2
                else rng.integers(5 * 2**k, size=BATCH).astype(str)
                for k in range(columns)
            }
            for _ in range(61)  # Out of step with the outcomes, or context would foretell them.
        ]

    def ids(self, second: int) -> np.ndarray:
        return np.arange(second * self.batch, (second + 1) * self.batch)

    def through_live(self, library: ModuleType = driftcal) -> Callable[[], None]:
        live = library.LiveCalibrator(self.window)

        def step(now: int, then: int) -> None:
            segment = self.rng.integers(self.n_segments, size=BATCH) if self.n_segments else None
            ids, p, context = self.ids(now), self.scores[now % 64], self.contexts[now % 61]
            given = {"context": context} if context else {}
            live.issue(ids, p, time=now, segment=segment, **given)
            if then >= 0:
                live.resolve(self.ids(then), self.outcomes[then % 64], time=now)

        return self._warmed(step)

    def _warmed(self, step: Callable[[int, int], None]) -> Callable[[], None]:
        seconds = itertools.count()

        def next_second() -> None:
            now = next(seconds)
            step(now, now - self.window // 2)

        for _ in range(self.window * 3):
            next_second()
        return next_second


def per_event(*steps: Callable[[], None], calls: int, rounds: int = 3) -> list[float]:
    """Seconds an event, over laps long enough to include the occasional compaction."""

    def lap(step: Callable[[], None]) -> Callable[[], None]:
        return lambda: [step() for _ in range(calls)]

    return [seconds / (calls * BATCH) for seconds in race(*map(lap, steps), rounds=rounds)]


def peak_megabytes(pending: int) -> float:
    tracemalloc.start()
    step = Traffic(pending).through_live()
    for _ in range(2 * pending // BATCH):
        step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def single_event(library: ModuleType) -> Callable[[], None]:
    """One issue and one resolve, with a string id and a named model."""
    live, events = library.LiveCalibrator(100), itertools.count()

    def step() -> None:
        event = next(events)
        live.issue(f"id{event}", 0.1, time=event / 100, model="v7")
        live.resolve(f"id{max(event - 500, 0)}", event % 10 == 0, time=event / 100)

    for _ in range(40_000):
        step()
    return step


def week_after(days: int) -> Callable[[], None]:
    """A week of hourly batches, with a window of three days and a release every week."""
    rng, live, hours = np.random.default_rng(0), driftcal.LiveCalibrator("3d"), itertools.count()

    def week() -> None:
        for hour in itertools.islice(hours, 168):
            ids, context = hour * 100 + np.arange(100), {"shop": rng.integers(50, size=100)}
            live.issue(ids, np.full(100, 0.2), time=hour * 3600, context=context, model=hour // 168)
            if hour >= 6:
                live.resolve(ids - 600, rng.random(100) < 0.2, time=hour * 3600)

    for _ in range(days // 7):
        week()
    return week


def exclusion_and_refresh(pending: int) -> list[float]:
    """A refresh is an `advance` into the next period. Each exclusion is of another span."""
    rng, live, calls = np.random.default_rng(0), driftcal.LiveCalibrator(1000), itertools.count()
    size = pending // 1000
    for now in range(2000):
        ids = now * size + np.arange(size)
        live.issue(ids, np.full(size, 0.1), time=now, context={"shop": rng.integers(50, size=size)})
        live.resolve(ids, rng.random(size) < 0.1, time=now + 0.5)
    return race(
        lambda: live.exclude(1500 + next(calls), 1900),
        lambda: live.advance(live.status().clock + 32),
        rounds=3,
    )


def run() -> Iterator[Result]:
    usual = Traffic(100_000)
    libraries, rival = (driftcal, last_release()), f"release {LAST_RELEASE}"
    for work, traffic in (
        ("Live issue and resolve, batches of 1,000", usual),
        ("The same, six columns of context", Traffic(100_000, columns=6)),
    ):
        times = per_event(*map(traffic.through_live, libraries), calls=200, rounds=5)
        yield costs(work, *times, rival, NEAR_RELEASE)
    few, many = per_event(
        *(Traffic(100_000, values).through_live() for values in (10, 100_000)), calls=200, rounds=5
    )
    yield costs("The same, 100,000 values in a column", many, few, "10 values", FLAT)

    small, large = per_event(
        usual.through_live(), Traffic(10_000_000).through_live(), calls=5000, rounds=1
    )
    yield costs("The same, ten million pending", large, small, "100,000 pending", FLAT)

    late, early = race(week_after(365), week_after(28), rounds=3)
    yield costs("A week's traffic after a year", late, early, "a week after a month", FLAT)

    times = exclusion_and_refresh(10**6)
    yield costs("An exclusion, with a million open forecasts", *times, "a refresh", 10)

    yield Result("A million pending forecasts, at peak", peak_megabytes(10**6), " MB", at_most=200)

    steps = map(single_event, libraries)
    times = race(*(lambda step=step: [step() for _ in range(10_000)] for step in steps), rounds=5)
    times = [seconds / 10_000 for seconds in times]
    yield costs("One issue and one resolve", *times, rival, NEAR_RELEASE)
