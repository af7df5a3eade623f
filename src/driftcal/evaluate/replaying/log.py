"""The input of a replay: chunks of validated events, and a summary of the whole log."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import SEGMENT
from driftcal.core.types import Floats, Ints

Names = NDArray[np.object_]
"""A string for each row, which is empty where it has no name."""

LIVE_COLUMNS = "models", "windows", "sampling_weights", "observed", "propensities"

_SAMPLED_SCORES = 2**18
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread evenly, whatever the log's period.


@dataclass(frozen=True)
class Events:
    """Consecutive rows of a log. A column that the log lacks is None."""

    rows: Ints  # Where each stood before the log was sorted.
    scores: Floats
    outcomes: Floats  # NaN while pending.
    weights: Floats | None = None
    times: Floats | None = None  # Epoch seconds, or any numbers that give the order.
    outcome_times: Floats | None = None  # NaN where none was reported.
    segments: Names | None = None
    models: Names | None = None
    ids: NDArray[Any] | None = None
    windows: Floats | None = None  # Each row's own, in seconds; NaN for the stream's.
    sampling_weights: Floats | None = None
    observed: NDArray[np.bool_] | None = None  # Whether the outcome could be observed.
    propensities: Floats | None = None
    context: dict[str, NDArray[Any]] | None = None
    unscaled: Floats | None = None  # The model's own scores, if they had to be rescaled.

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def repeats(self) -> Floats:
        """Each row's sample weight."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def sampling(self) -> Floats:
        """How many rows each stands for, counting those that were not logged or not observed."""
        logged = np.ones(len(self)) if self.sampling_weights is None else self.sampling_weights
        return logged if self.propensities is None else logged * (1 / self.propensities)

    @property
    def total_weights(self) -> Floats | None:
        """The product of those two, or None if the log has no weights of any kind."""
        is_sampled = self.sampling_weights is not None or self.propensities is not None
        return self.repeats * self.sampling if is_sampled else self.weights

    def windows_within(self, longest: float) -> Floats | float:
        """Each row's window, in seconds and at most `longest`."""
        return longest if self.windows is None else np.fmin(longest, self.windows)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Events":
        return Events(*(_rows_of(column, rows) for column in vars(self).values()))

    @staticmethod
    def joined(runs: Sequence["Events"]) -> "Events":
        """Runs of the same log, end to end."""
        return Events(*map(_joined, zip(*(vars(run).values() for run in runs), strict=True)))


def _rows_of(column: Any, rows: slice | NDArray[Any]) -> Any:
    if isinstance(column, dict):
        return {name: values[rows] for name, values in column.items()}
    return None if column is None else column[rows]


def _joined(runs: Sequence[Any]) -> Any:
    if isinstance(runs[0], dict):
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
    return None if runs[0] is None else np.concatenate(runs)


class EventQueue:
    """Returns any number of rows at a time, however they were chunked."""

    def __init__(self, chunks: Iterable[Events]) -> None:
        self._chunks = iter(chunks)
        self._rest: deque[Events] = deque()

    def take(self, n_rows: int) -> Events | None:
        """The next `n_rows` rows, or as many as are left; None at the end. No others are copied."""
        runs, rest = [], self._rest
        while n_rows and (run := rest.popleft() if rest else next(self._chunks, None)) is not None:
            if len(run) > n_rows:
                rest.appendleft(run[n_rows:])
                run = run[:n_rows]
            runs += [run] * bool(run)
            n_rows -= len(run)
        return Events.joined(runs) if len(runs) > 1 else next(iter(runs), None)

    def give_back(self, events: Events) -> None:
        """Put back the last rows that were taken."""
        self._rest.appendleft(events)


class EpochWatch:
    """Detects milliseconds among epoch seconds, which would silently sort to the end of a log."""

    ADVICE: ClassVar = "the times mix epoch seconds with milliseconds"

    def __init__(self) -> None:
        self._digit_counts: set[int] = set()

    def fits(self, times: Floats) -> NDArray[np.bool_]:
        """Which of the next times are in the same unit as most. NaN and 0 fit any."""
        powers, ends = 10.0 ** np.arange(20), [times.min(initial=np.inf), times.max(initial=0)]
        least, most = np.searchsorted(powers, np.nan_to_num(ends), side="right")
        if least == most and most in self._digit_counts and len(self._digit_counts) == 1:
            return np.ones(times.size, bool)
        digits = np.searchsorted(powers, np.nan_to_num(times), side="right")
        before = self._digit_counts
        counts = before | set(np.flatnonzero(np.bincount(digits)).tolist()) - {0}
        self._digit_counts = counts
        # Seconds have 9 or 10 digits, and milliseconds 12 or 13. A mere counter has those between.
        if min(counts, default=0) not in (9, 10) or 11 in counts or max(counts) < 12:
            return np.ones(times.size, bool)
        is_long = digits >= 12
        were_long = max(before) >= 12 if before else is_long.mean() > 0.5
        return np.asarray((is_long == were_long) | (digits == 0))


@dataclass
class LogProfile:
    """The statistics of a whole log that its replay needs first. Rows may come in any order."""

    n_rows: int = 0
    has_times: bool = False
    has_outcome_times: bool = False
    has_live_columns: bool = False  # Any that only a live calibrator takes, apart from context.
    context: tuple[str, ...] = ()  # The names of its columns, with "segment" if it has that.
    has_ids: bool = False
    has_dates: bool = False  # Its times were dates, and not plain numbers.
    start: float = math.inf
    end: float = -math.inf  # The last time of either kind.
    last_pending: float = -math.inf  # When the latest forecast that has no outcome was made.
    longest_delay: float = 0.0
    longest_window: float = 0.0  # Of the rows' own.
    pending: int = 0
    positives: int = 0  # Of a binary log.
    early_outcomes: int = 0  # Timed before their own forecasts.
    untimed_outcomes: int = 0
    untimed_positives: int = 0
    names: tuple[str, str] = "p_raw", "y"  # What messages call the scores and the outcomes.
    is_from_logits: bool = False
    is_top_label: bool = False  # The outcome is whether a predicted label was right.
    forecasts_per_outcome: float = 1.0
    _sampled: list[Events] = field(default_factory=list)
    _highest_hash: int = 2**64 - 1

    @property
    def sample(self) -> Events | None:
        """A sample of bounded size, which does not depend on the order of the rows."""
        return Events.joined(self._sampled) if self._sampled else None

    def _add_to_sample(self, events: Events) -> None:
        def thinned(run: Events) -> Events:
            return run[np.flatnonzero(run.rows.astype(np.uint64) * _GOLDEN <= self._highest_hash)]

        # Sized before it is taken, so that a whole log in one run is not copied.
        while self.n_rows * events.scores[:1].size * self._highest_hash >> 64 > _SAMPLED_SCORES:
            self._highest_hash //= 2
            self._sampled = list(map(thinned, self._sampled))
        bare = replace(events, segments=None, models=None, ids=None, context=None)
        self._sampled.append(thinned(bare))

    @property
    def has_only_positives(self) -> bool:
        """Whether it looks like a log in which negatives are never reported."""
        return self.positives > 0 and self.pending == self.n_rows - self.positives > 0

    def add(self, events: Events) -> None:
        """Count some more rows."""
        self.n_rows += len(events)
        self._add_to_sample(events)
        is_known = ~np.isnan(events.outcomes)
        is_pending = ~is_known if events.observed is None else ~is_known & events.observed
        self.pending += int(is_pending.sum())
        if events.scores.ndim == 1:
            self.positives += int((events.outcomes == 1).sum())
        self.has_ids = events.ids is not None
        self.has_live_columns = any(getattr(events, name) is not None for name in LIVE_COLUMNS)
        self.context = (*(events.context or ()), *[SEGMENT] * (events.segments is not None))
        self.has_times = events.times is not None
        self.has_outcome_times = events.outcome_times is not None
        if events.times is None:
            return
        self.start = float(events.times.min(initial=self.start))
        self.end = float(events.times.max(initial=self.end))
        self.last_pending = float(events.times[is_pending].max(initial=self.last_pending))
        if events.windows is not None:
            self.longest_window = float(np.nanmax(events.windows, initial=self.longest_window))
        if events.outcome_times is None:
            return
        is_timed = ~np.isnan(events.outcome_times)
        delays = (events.outcome_times - events.times)[is_known & is_timed]
        self.end = float(events.outcome_times[is_known & is_timed].max(initial=self.end))
        self.longest_delay = float(delays.max(initial=self.longest_delay))
        self.early_outcomes += int((delays < 0).sum())
        self.untimed_outcomes += int((is_known & ~is_timed).sum())
        self.untimed_positives += int((events.outcomes[~is_timed] > 0).sum())
