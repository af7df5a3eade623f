"""Signs that the feed of outcomes does not suit the settings."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import loop_kernel
from driftcal.core.types import Floats
from driftcal.live.part import Part
from driftcal.live.status import ACCEPTED, EXPIRED, UNKNOWN

_LATE_MEMORY = 500.0
_MIN_LATE = 9.0
LATE_SHARE = 0.05

_MIN_SILENT = 100
_MIN_MISSED_NEGATIVES = 15.0  # True scores give such a run with a chance of at most exp(-15).


class PositivesOnly(Part):
    """Watches for a run in which many windows close silent, and all outcomes are positive."""

    _arrays = ("_silent", "_missed_negatives")

    def __init__(self) -> None:
        self._silent, self._missed_negatives = 0, 0.0

    def has_begun(self, scores: Floats, outcomes: Floats, silent: int) -> bool:
        """Add events, and `silent` more with no outcome. Returns whether it has just got plain."""
        if outcomes.min(initial=1.0) < 1.0:
            self._silent, self._missed_negatives = 0, 0.0
            return False
        was_plain = self._is_plain()
        self._silent += silent
        self._missed_negatives += float((1.0 - scores).sum())
        return self._is_plain() and not was_plain

    def _is_plain(self) -> bool:
        return self._silent >= _MIN_SILENT and self._missed_negatives >= _MIN_MISSED_NEGATIVES


class Lateness(Part):
    """Watches the share of outcomes that miss their window.

    Each class is watched apart, since losing most of a rare one barely shows in the whole.
    """

    _arrays = ("_recent", "too_late")

    def __init__(self, n_classes: int) -> None:
        self._recent = np.zeros((n_classes, 2))  # Late outcomes, and all outcomes.
        self.too_late = False

    def has_begun(self, outcomes: Floats, verdicts: NDArray[np.uint8]) -> bool:
        """Add outcomes. Returns whether they are now too late, and were not before."""
        was_too_late, worst = self.too_late, _worst_share(self._recent, outcomes, verdicts)
        self.too_late = worst > (LATE_SHARE / 2 if was_too_late else LATE_SHARE)
        return self.too_late and not was_too_late


@loop_kernel
def _worst_share(recent: Floats, outcomes: Floats, verdicts: NDArray[np.uint8]) -> float:
    for row in range(outcomes.size):
        late = verdicts[row] == EXPIRED or verdicts[row] == UNKNOWN
        if late or verdicts[row] == ACCEPTED:
            k = int(outcomes[row] + 0.5)
            recent[k, 0] = recent[k, 0] * (1.0 - 1.0 / _LATE_MEMORY) + late
            recent[k, 1] = recent[k, 1] * (1.0 - 1.0 / _LATE_MEMORY) + 1.0
    worst = 0.0
    for k in range(len(recent)):
        if recent[k, 0] > _MIN_LATE:
            worst = max(worst, recent[k, 0] / recent[k, 1])
    return worst
