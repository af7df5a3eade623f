"""A replay's settings, which decide its batches and when each outcome is revealed."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.types import Ints
from driftcal.evaluate.decisions import Costs
from driftcal.evaluate.replaying.diagnostics import diagnose
from driftcal.evaluate.replaying.log import EventQueue, Events, LogProfile
from driftcal.live.settings import Settings
from driftcal.live.settings import Unreported as Unreported
from driftcal.live.times import MAX_SECONDS

DEFAULT_BATCH_SIZE = 100
DAY = 86_400
_UNITS = {"d": DAY, "h": 3600, "m": 60}

_BATCHES_PER_WINDOW = 20
"""The fewest. A batch is forecast from what was known at its start, so it must not last long."""


@dataclass(frozen=True)
class Plan:
    """Outcomes are revealed after `delay` rows, or else at their own times."""

    batch_size: int = DEFAULT_BATCH_SIZE
    delay: int = 0
    window: float | None = None  # In seconds.
    unreported: Unreported = "ignore"
    keep_rate: float = 1.0
    costs: Costs | None = None
    expect_late: bool = False
    watch: Sequence[str] = ()
    odds_within: tuple[float, float] | None = None
    goals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.check_count(self.batch_size, "the batch size", 1, 10**12)
        checks.check_count(self.delay, "the delay", 0, 10**12)
        checks.check_real(self.keep_rate, "the keep rate", 0, 1, above=True)
        object.__setattr__(self, "watch", Settings(1, self.unreported, **self.steering).watch)

    @property
    def steering(self) -> dict[str, Any]:
        """Arguments of a `LiveCalibrator`."""
        return {n: getattr(self, n) for n in ("expect_late", "watch", "odds_within", "goals")}

    @property
    def lag(self) -> int:
        """How many later batches are forecast before a batch's outcomes are known."""
        return -(-self.delay // self.batch_size)

    def n_batches(self, log: LogProfile) -> int:
        """How many batches the log makes."""
        return -(-log.n_rows // self.batch_size)

    def window_for(self, log: LogProfile) -> float | None:
        """The window in seconds; by default the longest delay. None if rows are the only clock."""
        if self.window is None and log.longest_window:
            return log.longest_window
        if self.window is None and log.has_outcome_times:
            return float(max(1, math.ceil(log.longest_delay)))
        return self.window

    def batch_starts(self, events: Events, log: LogProfile) -> Ints:
        """Where each batch begins, among rows of which the first begins one.

        With a window, batches also end on a fixed grid of times that includes every midnight. So a
        log that is played a day at a time has the same batches as one that is played whole.
        """
        window = self.window_for(log)
        if window is None or events.times is None:
            return np.arange(0, len(events), self.batch_size)
        days = np.floor(events.times / DAY)
        per_day = math.ceil(DAY * _BATCHES_PER_WINDOW / window)
        slots = np.floor((events.times - days * DAY) * per_day / DAY)
        firsts = np.flatnonzero(np.append(True, (np.diff(days) != 0) | (np.diff(slots) != 0)))
        counts = -(-np.diff(firsts, append=len(events)) // self.batch_size)
        turns = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        starts: Ints = np.repeat(firsts, counts) + turns * self.batch_size
        return starts

    def next_step(self, queue: EventQueue, n_rows: int, log: LogProfile) -> Events | None:
        """Whole batches that hold about `n_rows` rows; None at the end of the log."""
        wanted = max(1, -(-n_rows // self.batch_size)) * self.batch_size + 1
        events = queue.take(wanted)
        if events is None or len(events) < wanted:
            return events
        last = self.batch_starts(events, log)[-1]
        queue.give_back(events[last:])
        return events[:last]

    def wait_for(self, log: LogProfile) -> float | None:
        """How old a forecast must be at the end of the log to be scored. None if any may be.

        While some forecasts are pending, those of the same age that have an outcome are the quick
        ones, which are a biased sample.
        """
        wait = self.window_for(log)
        if wait is not None and self.unreported == "ignore" and log.has_outcome_times:
            wait = min(wait, log.longest_delay)
        return wait if wait is not None and log.last_pending + wait >= log.end else None

    def is_live(self, log: LogProfile) -> bool:
        """Whether the replay needs what only a `LiveCalibrator` does."""
        is_plain = self.window_for(log) is None and self.unreported == "ignore"
        is_steered = bool(self.goals) or self.odds_within is not None or self.keep_rate != 1
        has_context = not set(log.context) <= set(self.watch)
        return not is_plain or is_steered or has_context or log.has_live_columns

    def check(self, log: LogProfile) -> list[str]:
        """Reject settings that do not suit the log, and warn of those that may mislead.

        Returns the warnings about the data under which a report must not blame the model.
        """
        window = self.window_for(log)
        if unknown := set(self.watch) - set(log.context):
            known = ", ".join(log.context) or "none"
            raise ValueError(f"watch names {min(unknown)!r}, but the context has {known}")
        if window is not None and not log.has_times:
            raise ValueError("a window and outcome times both need the time of each forecast")
        if window is not None and self.delay:
            raise ValueError("a delay in rows cannot be combined with a window or outcome times")
        if window is not None and max(-log.start, log.end) >= MAX_SECONDS:
            raise ValueError(
                f"the times run from {log.start:.0f} to {log.end:.0f}: with a window they must be "
                f"{unit_advice(log.end)}"
            )
        if window is not None and log.longest_window > window:
            raise ValueError(
                f"a row's own window is {format_duration(log.longest_window)}, which is longer "
                f"than the stream's, {format_duration(window)}"
            )
        caveats = diagnose(log, self.wait_for(log), self.unreported == "negative", self.keep_rate)
        for message in self._cautions(log, window) + caveats:
            warnings.warn(message, stacklevel=4)
        return caveats

    def _cautions(self, log: LogProfile, window: float | None) -> list[str]:
        cautions = []
        if window is not None and not log.has_dates and log.end - log.start <= window:
            cautions.append(
                "no window closes: the times are plain numbers, which are read as seconds, and "
                f"they span only {log.end - log.start:g}"
            )
        if log.early_outcomes:
            cautions.append(
                f"outcomes timed before their own forecasts: {log.early_outcomes:,}. "
                "Each is held back until its forecast has been made"
            )
        if self.unreported == "negative" and log.untimed_positives:
            cautions.append(
                f"positives with no outcome time: {log.untimed_positives:,}. "
                "They are scored as positives, but learned as unreported negatives"
            )
        if self.unreported == "ignore" and log.untimed_outcomes:
            cautions.append(
                f"outcomes with no outcome time, and so never learned: {log.untimed_outcomes:,}. "
                "If negatives go unreported, set unreported to negative"
            )
        return cautions

    def describe(self, log: LogProfile) -> dict[str, object]:
        """The settings that have an effect, for people to read."""
        window = self.window_for(log)
        settings: dict[str, object] = {"batch size": self.batch_size}
        if window is None:
            settings["delay"] = f"{self.delay:,} row" + "s" * (self.delay != 1)
        else:
            longest = "of the rows" if log.longest_window else "delay"
            source = f" (the longest {longest})" if self.window is None else ""
            settings["window"] = format_duration(window) + source
        if window is not None or self.unreported != "ignore":
            settings["unreported"] = self.unreported
        if self.expect_late:
            settings["later outcomes"] = "expected"
        if self.keep_rate != 1:
            settings["keep rate"] = self.keep_rate
        if self.watch:
            settings["watch"] = " and ".join(self.watch)
        if self.odds_within is not None:
            settings["odds within"] = "{:g} to {:g} times".format(*self.odds_within)
        return settings


def unit_advice(latest: float) -> str:
    """What times must be, when they are too large for epoch seconds."""
    unit = "ms" if latest < 1e14 else "us" if latest < 1e17 else "ns"
    return f"dates, or epoch seconds rather than milliseconds; for a table, pass --time-unit {unit}"


def format_duration(seconds: float) -> str:
    """A duration in a unit that suits it.

    >>> format_duration(90), format_duration(7200), format_duration(20016 * 60)
    ('90s', '2h', '13.9d')
    """
    for unit, size in _UNITS.items():
        if seconds % size == 0 and (seconds < 100 * size or unit == "d"):
            return f"{seconds / size:.0f}{unit}"
    unit, size = next(((u, s) for u, s in _UNITS.items() if seconds >= 2 * s), ("s", 1))
    return f"{seconds / size:.4g}{unit}"
