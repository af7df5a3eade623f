"""A live calibrator's settings, checked."""

from dataclasses import dataclass
from typing import Literal, get_args

from driftcal.core import checks
from driftcal.core.types import Inputs
from driftcal.live.times import MAX_SECONDS, SECOND

Unreported = Literal["ignore", "negative"]

_USUAL_PERIOD = 15 * 60 * SECOND
_FEWEST_PERIODS, _MOST_PERIODS = 32, 1024  # In a window.

MAX_VERSIONS = 1000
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

    def __post_init__(self) -> None:
        self.window = checks.check_count(self.window, "window", 1, MAX_SECONDS * SECOND)
        checks.check_choice(self.unreported, "unreported", get_args(Unreported))
        self.keep_rate = checks.check_real(self.keep_rate, "keep_rate", 0, 1, above=True)
        self.false_alarm_every = checks.check_real(
            self.false_alarm_every, "false_alarm_every", 1, 1e18
        )
        self.tolerance = checks.check_real(self.tolerance, "tolerance", 0, 100)
        # The index holds 32-bit row numbers, and the ledger keeps spare rows.
        self.max_pending = checks.check_count(self.max_pending, "max_pending", 1, 500_000_000)
        self.max_segments = checks.check_count(self.max_segments, "max_segments", 0, 100_000_000)
        self.max_models = checks.check_count(self.max_models, "max_models", 1, MAX_VERSIONS)
        if not isinstance(self.expect_late, bool):
            raise TypeError(f"expect_late is {self.expect_late!r}: it must be True or False")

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
        """Refuse what has no meaning for a multiclass calibrator."""
        if inputs != "binary" and (self.unreported == "negative" or self.keep_rate != 1):
            raise ValueError(
                'unreported="negative" and keep_rate need a binary calibrator: '
                "a multiclass stream has no negative class"
            )


def period_of(window: int) -> int:
    """A quarter of an hour, as far as the limits on the periods in a window allow."""
    return min(max(_USUAL_PERIOD, -(-window // _MOST_PERIODS)), -(-window // _FEWEST_PERIODS))
