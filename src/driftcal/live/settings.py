"""A live calibrator's validated settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from driftcal.core import checks
from driftcal.core.context import MAX_NAME_LENGTH, MODEL
from driftcal.core.types import Inputs
from driftcal.live.times import MAX_SECONDS, SECOND
from driftcal.metrics.thresholds import Goal

Unreported = Literal["ignore", "negative"]

_USUAL_PERIOD = 15 * 60 * SECOND
_FEWEST_PERIODS, _MOST_PERIODS = 32, 1024  # In a window.

MAX_VERSIONS, MAX_GOALS, MAX_CLASSES = 1000, 16, 10_000
MAX_PENDING = 500_000_000  # The index holds 32-bit row numbers, and the ledger keeps spare rows.
_WIDEST_ODDS = 1e12
USUAL_ALARM_GAP = 1_000_000


@dataclass
class Settings:
    """See `LiveCalibrator`. The window is in microseconds."""

    window: int
    unreported: Unreported = "ignore"
    keep_rate: float = 1.0
    false_alarm_every: float = USUAL_ALARM_GAP
    tolerance: float = 0.1
    max_pending: int = 20_000_000
    max_segments: int = 100_000
    max_models: int = 8
    expect_late: bool = False
    watch: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    odds_within: Sequence[float] | None = None
    goals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.window = checks.check_count(self.window, "window", 1, MAX_SECONDS * SECOND)
        checks.check_choice(self.unreported, "unreported", get_args(Unreported))
        self.keep_rate = checks.check_real(self.keep_rate, "keep_rate", 0, 1, above=True)
        self.false_alarm_every = checks.check_real(
            self.false_alarm_every, "false_alarm_every", 1, 1e18
        )
        self.tolerance = checks.check_real(self.tolerance, "tolerance", 0, 100)
        self.max_pending = checks.check_count(self.max_pending, "max_pending", 1, MAX_PENDING)
        self.max_segments = checks.check_count(self.max_segments, "max_segments", 0, 100_000_000)
        self.max_models = checks.check_count(self.max_models, "max_models", 1, MAX_VERSIONS)
        if not isinstance(self.expect_late, bool):
            raise TypeError(f"expect_late is {self.expect_late!r}: it must be True or False")
        self.watch, self.drop = as_columns(self.watch, "watch"), as_columns(self.drop, "drop")
        self.odds_within, self.goals = _as_limits(self.odds_within), _as_goals(self.goals)

    @property
    def hidden(self) -> set[str]:
        """The context columns that are not given to the model."""
        return {*self.watch, *self.drop}

    @property
    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest factor on a raw score's odds, including `keep_rate`."""
        if self.odds_within is None:
            return None
        return self.odds_within[0] * self.keep_rate, self.odds_within[1] * self.keep_rate

    @property
    def is_negative(self) -> bool:
        """Whether a forecast with no outcome is a negative."""
        return self.unreported == "negative"

    @property
    def period(self) -> int:
        """How long a period lasts. The model treats one period's forecasts as simultaneous."""
        return period_of(self.window)

    @property
    def periods_per_window(self) -> int:
        """How many periods cover a window."""
        return -(-self.window // self.period)

    @property
    def hour(self) -> float:
        """The model's hour, in seconds. It is shorter where the window is under eight hours."""
        return 4 * min(self.period, _USUAL_PERIOD) / SECOND

    def require_suits(self, inputs: Inputs) -> None:
        """Reject settings that have no meaning for a multiclass calibrator."""
        if inputs != "binary" and (self.unreported == "negative" or self.keep_rate != 1):
            raise ValueError(
                'unreported="negative" and keep_rate need a binary calibrator: '
                "a multiclass stream has no negative class"
            )
        if inputs != "binary" and self.odds_within:
            raise ValueError("odds_within needs a binary calibrator")


def as_columns(names: Any, argument: str) -> list[str]:
    """One column name or several, as a sorted list."""
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple | set | frozenset) or not all(
        isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH for name in listed
    ):
        raise TypeError(f"{argument} is {names!r:.200}: it must be a list of columns of context")
    if MODEL in listed:
        raise ValueError(f"{argument} cannot name the model version, which is no column of context")
    return sorted(set(listed))


def _as_limits(limits: Any) -> list[float] | None:
    if limits is None:
        return None
    ends = checks.as_floats(limits, "odds_within")
    if ends.shape != (2,) or not 0 <= ends[0] <= ends[1] > 0:
        raise ValueError(
            f"odds_within is {limits!r:.200}: it must be the least and the most factor, "
            "such as (0.5, 2)"
        )
    clipped: list[float] = ends.clip(1 / _WIDEST_ODDS, _WIDEST_ODDS).tolist()
    return clipped


def _as_goals(goals: Any) -> dict[str, dict[str, float]]:
    if not isinstance(goals, Mapping) or not all(isinstance(g, Mapping) for g in goals.values()):
        raise TypeError('goals must be a dict such as {"accept": {"precision": 0.95}}')
    if len(goals) > MAX_GOALS:
        raise ValueError(f"there are {len(goals):,} goals: the limit is {MAX_GOALS}")
    for name in goals:  # It becomes part of a file's name.
        if not (isinstance(name, str) and re.fullmatch("[a-z0-9_-]{1,64}", name)):
            raise ValueError(f"{name!r:.100} cannot name a goal: use a to z, digits, _ and -")
    checked = {name: Goal.of(given) for name, given in goals.items()}
    return {name: {g.measure: g.target, "confidence": g.confidence} for name, g in checked.items()}


def period_of(window: int) -> int:
    """Fifteen minutes, adjusted so that a window has from 32 to 1,024 periods."""
    return min(max(_USUAL_PERIOD, -(-window // _MOST_PERIODS)), -(-window // _FEWEST_PERIODS))
