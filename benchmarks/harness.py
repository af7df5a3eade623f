"""Side-by-side timing, and the result that every benchmark reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One measured figure beside its target, if it has one."""

    work: str
    value: float
    unit: str  # as in "× faster than streamcal 0.1.0" or " MB"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        too_high = self.at_most is not None and self.value > self.at_most
        return not (too_low or too_high)


def race(
    *contenders: Callable[[], object], rounds: int = 15, seconds: float = 0.005
) -> list[float]:
    """Each contender's best seconds per call. They take turns, so noise falls on all alike."""
    calls = []
    for contender in contenders:
        # The first calls compile and fill caches, and an untrained calibrator skips work.
        warm = min(_time(contender, 1) for _ in range(3))
        calls.append(max(1, int(seconds / warm)))
    laps = [[_time(c, n) for c, n in zip(contenders, calls, strict=True)] for _ in range(rounds)]
    return [min(times) for times in zip(*laps, strict=True)]


def _time(work: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


def faster(work: str, ours: float, theirs: float, rival: str, at_least: float | None) -> Result:
    """How many times faster than a rival, from seconds."""
    detail = f"{duration(ours)} against {duration(theirs)}"
    return Result(work, theirs / ours, f"× the speed of {rival}", at_least, None, detail)


def costs(work: str, ours: float, theirs: float, baseline: str, at_most: float) -> Result:
    """How many times the time of a baseline, from seconds."""
    detail = f"{duration(ours)} against {duration(theirs)}"
    return Result(work, ours / theirs, f"× the time of {baseline}", None, at_most, detail)
