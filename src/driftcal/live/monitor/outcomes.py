"""Signs that the outcomes do not suit the settings: too late, one-sided, or hidden by decisions."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.status import ACCEPTED, EXPIRED, UNKNOWN
from driftcal.live.stored import Stored

_LATE_MEMORY = 500.0
_MIN_LATE = 9.0
LATE_SHARE = 0.05

_MIN_SILENT = 100
_MIN_MISSED_NEGATIVES = 15.0  # True scores give such a run with a chance of at most exp(-15).

_BANDS = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 1])
_MIN_BLOCKED = 100
_BLIND = 0.2  # The share of a band's forecasts under which its observed ones stand for too few.
_SAMPLE = 2**18


class PositivesOnly(Stored):
    """Watches for a run in which many windows close silent, and all outcomes are positive."""

    _arrays = ("silent", "missed")

    def __init__(self) -> None:
        self.silent, self.missed = 0, 0.0

    @property
    def is_plain(self) -> bool:
        """Whether the run is too long for chance."""
        return self.silent >= _MIN_SILENT and self.missed >= _MIN_MISSED_NEGATIVES

    def has_begun(self, scores: Floats, outcomes: Floats, silent: int) -> bool:
        """Add events, and `silent` more with no outcome. Returns whether that tipped it."""
        if outcomes.min(initial=1.0) < 1.0:
            self.silent, self.missed = 0, 0.0
            return False
        was_plain = self.is_plain
        self.silent += int(silent)
        self.missed += float((1.0 - scores).sum())
        return self.is_plain and not was_plain


class Lateness(Stored):
    """Watches the share of outcomes that miss their window.

    Each class is watched apart, since losing most of a rare one barely shows in the whole.
    """

    _arrays = ("recent", "too_late")

    def __init__(self, n_classes: int) -> None:
        self.recent = np.zeros((n_classes, 2))  # Late outcomes, and all outcomes.
        self.too_late = False

    @property
    def worst(self) -> tuple[int, float]:
        """The class that is most often late, and how often."""
        late, total = self.recent.T
        shares = late * (late > _MIN_LATE) / (total + 1e-9)
        return int(shares.argmax()), float(shares.max())

    def has_begun(
        self, outcomes: Floats, verdicts: NDArray[np.uint8], has_closed_any: bool
    ) -> bool:
        """Add one call's outcomes. Returns whether they are now too late, and were not before.

        Until a window has closed, an unknown id cannot be a late one.
        """
        was_too_late = self.too_late
        worst = _worst_share(self.recent, outcomes, verdicts, has_closed_any)
        self.too_late = worst > (LATE_SHARE / 2 if was_too_late else LATE_SHARE)
        return self.too_late and not was_too_late

    def excuse(self, outcomes: Floats) -> None:
        """Take back unknown outcomes that turned out to be early."""
        np.subtract.at(self.recent[:, 0], (outcomes + 0.5).astype(int), 1.0)
        np.maximum(self.recent, 0.0, out=self.recent)


@with_fixed_types
@loop_kernel
def _worst_share(
    recent: Floats, outcomes: Floats, verdicts: NDArray[np.uint8], unknown_is_late: bool
) -> float:
    """The past fades first, so the order within a call makes no difference."""
    for is_adding in (False, True):
        for row in range(outcomes.size):
            late = verdicts[row] == EXPIRED or (verdicts[row] == UNKNOWN and unknown_is_late)
            if late or verdicts[row] == ACCEPTED:
                k, kept = int(outcomes[row] + 0.5), 1.0 if is_adding else 1.0 - 1.0 / _LATE_MEMORY
                recent[k, 0] = kept * recent[k, 0] + is_adding * late
                recent[k, 1] = kept * recent[k, 1] + is_adding
    worst = 0.0
    for k in range(len(recent)):
        if recent[k, 0] > _MIN_LATE:
            worst = max(worst, recent[k, 0] / recent[k, 1])
    return worst


class BlindSpot(Stored):
    """Watches for a range of scores whose outcomes are blocked, with no sample to stand for them.

    Attributes:
        scores: That range, or two zeros. For a multiclass stream it is of the top forecast.
    """

    _arrays = ("scores", "next_look")

    def __init__(self) -> None:
        self.scores, self.next_look = np.zeros(2), _MIN_BLOCKED

    def has_begun(self, ledger: Ledger) -> bool:
        """Look again if many more have been blocked. Returns whether such a range is new."""
        n_blocked = ledger.count.blocked
        if n_blocked < self.next_look:
            return False
        self.next_look = n_blocked + max(_MIN_BLOCKED, ledger.n_open // 64)
        rows, was_blind = ledger.spread(_SAMPLE), self.scores.any()
        is_binary, propensities = ledger.scores.shape[1] == 1, ledger.rows["propensity"][rows]
        scores = ledger.scores[rows, 0] if is_binary else ledger.served[rows].max(axis=1)
        # A threshold seldom falls on a band's edge, so cut at the ends of what is observed too.
        seen = scores[propensities > 0]
        ends = [seen.min(), np.nextafter(seen.max(), 1)] if seen.size else []
        edges = np.union1d(_BANDS, ends)
        bands = edges[1:-1].searchsorted(scores, "right")
        represented = np.bincount(bands, (propensities > 0) / np.maximum(propensities, 1e-9))
        blocked = np.bincount(bands, propensities == 0)
        is_blind = represented < _BLIND * np.bincount(bands)
        hidden = scores[is_blind[bands]] if blocked[is_blind].sum() >= _MIN_BLOCKED else np.zeros(1)
        self.scores = np.array([hidden.min(), hidden.max()])
        return bool(self.scores.any() and not was_blind)
