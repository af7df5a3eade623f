"""A live calibrator's settings, checked."""

from dataclasses import dataclass
from typing import Literal, get_args

from driftcal.core import checks
from driftcal.core.types import Inputs
from driftcal.live.times import MAX_SECONDS, SECOND

Unreported = Literal["ignore", "negative"]

PER_WINDOW = 128
"""How many periods a window is cut into."""

MAX_VERSIONS = 1000


@dataclass
class Settings:
    """See `LiveCalibrator`. The window is in microseconds."""

    window: int
    unreported: Unreported
    keep_rate: float
    false_alarm_every: float
    tolerance: float
    max_pending: int
    max_segments: int
    max_models: int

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

    @property
    def period(self) -> int:
        """How long a period lasts."""
        return -(-self.window // PER_WINDOW)

    def require_suits(self, inputs: Inputs) -> None:
        """Refuse what has no meaning for a multiclass calibrator."""
        if inputs != "binary" and (self.unreported == "negative" or self.keep_rate != 1):
            raise ValueError(
                'unreported="negative" and keep_rate need a binary calibrator: '
                "a multiclass stream has no negative class"
            )
