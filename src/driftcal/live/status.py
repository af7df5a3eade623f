"""The records that a live calibrator returns, whose fields can be read by attribute or by key."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERDICTS = ("accepted", "duplicate", "unknown", "expired", "contradicting", "revised")
ACCEPTED, DUPLICATE, UNKNOWN, EXPIRED, CONTRADICTING, REVISED = range(len(VERDICTS))


class LateOutcomesWarning(UserWarning):
    """So many outcomes miss their window, or will, that forecasts may be biased."""


@dataclass(frozen=True, eq=False)
class _Record(Mapping[str, Any]):
    """Fields that can be read by attribute or by key."""

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return (each.name for each in fields(self) if each.repr)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values that `json.dumps` takes."""
        return {k: v.to_dict() if isinstance(v, _Record) else v for k, v in self.items()}


@dataclass(frozen=True, eq=False)
class Resolution(_Record):
    """What happened to the rows of one call to `resolve` or `decide`.

    Attributes:
        accepted: Rows that were applied to an open forecast.
        duplicate: Outcomes that repeated an accepted one.
        unknown: Rows whose id was never issued, or is forgotten.
        expired: Rows that came after their forecast's window had closed.
        contradicting: Outcomes that differed from an accepted one, and were ignored.
        revised: Outcomes that replaced an earlier one, with `revise=True`.
    """

    accepted: int
    duplicate: int
    unknown: int
    expired: int
    contradicting: int
    _codes: NDArray[np.uint8] = field(repr=False)
    revised: int = 0

    @classmethod
    def of(cls, codes: NDArray[np.uint8], counts: list[int] | None = None) -> "Resolution":
        """From each row's verdict."""
        n = counts or np.bincount(codes, minlength=len(VERDICTS)).tolist()
        return cls(n[0], n[1], n[2], n[3], n[4], codes, n[REVISED])

    @property
    def verdicts(self) -> NDArray[np.str_]:
        """For each outcome, the name of the count that it went into."""
        return np.array(VERDICTS)[self._codes]


LONE_RESOLUTIONS = [Resolution.of(np.array([code], np.uint8)) for code in range(len(VERDICTS))]
"""Of one outcome, by its verdict."""


@dataclass(frozen=True, eq=False)
class AlarmStatus(_Record):
    """A summary of the findings about the scores, or about the forecasts.

    It is true while one is open, as `active` is, and `count` is how many there have been. The kind
    (`direction`), start (`since`) and time of detection (`raised`) are those of the worst that is
    open, or else of the last to end.
    """

    active: bool
    count: int
    direction: str | None = None
    since: float | None = None
    raised: float | None = None

    def __bool__(self) -> bool:
        return self.active


@dataclass(frozen=True, eq=False)
class Change(_Record):
    """An entry in the audit trail.

    Attributes:
        time: In seconds since 1970.
        action: "exclude", "withdraw", "configure", "erase" or "restart"; in a service, also "pin"
            and "unpin".
    """

    time: float
    action: str
    details: dict[str, Any]
    reason: str | None


@dataclass(frozen=True, eq=False)
class SegmentStatus(_Record):
    """A segment's number of outcomes (`events`), and the factor on its odds or on each class's."""

    events: int
    odds: float | tuple[float, ...]


@dataclass(frozen=True, eq=False)
class LiveStatus(_Record):
    """A live calibrator's counts, scores and alarms. Times are seconds since 1970.

    Attributes:
        issued: Forecasts recorded. Each is resolved, pending, unreported or blocked.
        resolved: Forecasts that have an outcome.
        pending: Forecasts with an open window and no outcome yet.
        unreported: Forecasts whose window closed with no outcome.
        remembered: Forecasts with an open window, which `max_pending` limits.
        skipped: Forecasts left out of the model, because an outage lost their reports or they
            closed under `advance(learn=False)`.
        untracked: Forecasts returned but not recorded, because of `max_pending`.
        reissued: Times that an open id was issued again.
        duplicates: Outcomes that repeated an accepted one.
        unknown: Outcomes for ids that were never issued, or are forgotten.
        expired: Outcomes timed after their window, or sent once the clock had closed it.
        contradicting: Outcomes that differed from an accepted one.
        too_late: Whether so many recent outcomes missed their window as to bias forecasts.
        clock: The latest time that the stream has accepted.
        horizon: One window before that. Forecasts timed earlier are closed, or refused.
        segments: How many segments are known.
        models: For each model version, how many closed forecasts have been learned from.
        scores: Log loss, Brier score and ECE of "raw" and "issued", over those forecasts.
        alarm: Whether there is a finding about the issued forecasts.
        raw_alarm: Whether there is one about the model's own scores.
        blocked: Forecasts with no outcome, of which `decide` said that none can be seen.
        shadowed: Forecasts of an id that was already open under another model version.
        revised: Outcomes that replaced an earlier one.
        amended: Revisions and decisions that a release before 0.2.0 could not apply in full.
        overtaken: Unknown outcomes that were held, and applied when their forecast came.
        behind: Seconds by which the feed of outcomes seems to be late; 0 if it is on time.
        retired: Model versions dropped to stay within `max_models`.
        full_columns: Columns of context with no room for another value.
    """

    issued: int
    resolved: int
    pending: int
    unreported: int
    remembered: int
    skipped: int
    untracked: int
    reissued: int
    duplicates: int
    unknown: int
    expired: int
    contradicting: int
    too_late: bool
    clock: float | None
    horizon: float | None
    segments: int
    models: dict[str, int]
    scores: dict[str, dict[str, float]]
    alarm: AlarmStatus
    raw_alarm: AlarmStatus
    _: KW_ONLY
    blocked: int = 0
    shadowed: int = 0
    revised: int = 0
    amended: int = 0
    overtaken: int = 0
    behind: float = 0.0
    retired: int = 0
    full_columns: list[str] = field(default_factory=list)
