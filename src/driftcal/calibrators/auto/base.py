"""What the two self-tuning calibrators share: experts, their history and their mix."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.counts import are_counts, interleave
from driftcal.calibrators.auto.hedging import Hedge
from driftcal.calibrators.auto.history import History
from driftcal.calibrators.auto.mixing import Mix
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.state.saveable import State, adding
from driftcal.core.types import Floats, Ints

NO_STAMPS: Ints = np.empty(0, np.int64)
_SHORT_DELAY = 64  # Delays of fewer rows than this are all alike.


def count_outcomes(state: State) -> State:
    """Version 2 did not count outcomes, and trusted the mix as if it had seen every class."""
    n_classes = max(state.arrays["run_errors"].size, 2)
    learned = state.arrays["progress"]["weight"].sum()
    return adding(outcomes_seen=np.full(n_classes, learned / n_classes))(state)


class SelfTuning(Calibrator):
    """Holds four named tuples of arrays, which kernels change in place."""

    _learned: ClassVar = {
        "means": "_experts.means",
        "snapshots": "_history.snapshots",
        "rows_at": "_history.rows_at",
        "weight_at": "_history.weight_at",
        "progress": "_history.progress",
        "shares": "_mix.shares",
        "start": "_mix.start",
        "evidence": "_mix.evidence",
        "issued_shares": "_hedge.issued_shares",
        "run_errors": "_hedge.run_errors",
        "totals": "_hedge.totals",
        "outcomes_seen": "_hedge.outcomes_seen",
    }
    _counts_evidence = True

    _experts: Any
    _history: History
    _mix: Mix
    _hedge: Hedge
    _is_trained: bool

    @abstractmethod
    def _learn_in_order(
        self, scores: Floats, outcomes: NDArray[Any], weights: Floats, stamps: Ints
    ) -> None: ...

    def _update(
        self, scores: Floats, outcomes: NDArray[Any], weights: Floats, stamps: Ints
    ) -> None:
        if weights.size and are_counts(scores, outcomes, weights):
            rows, interleaved, outcomes, weights = interleave(scores, outcomes, weights)
            stamps = stamps[rows] if stamps.size > 1 else stamps
            self._learn_in_order(interleaved, outcomes, weights, stamps)
            self._cap_rows(
                self._n_seen + len(scores)
            )  # Interleaving made more rows than there were.
        else:
            self._learn_in_order(scores, outcomes, weights, stamps)
        self._is_trained = True

    def _cap_rows(self, rows_seen: int) -> None:
        rows_at = self._history.rows_at
        np.minimum(rows_at, rows_seen, out=rows_at, where=rows_at < np.inf)

    def _stamps(self, as_of: Ints | None) -> Ints:
        """`as_of` for the kernels: none, one, or one a row.

        Rows of very different delays are all scored at their geometric mean. Sorting them instead
        would make runs of one class wherever the delay depends on the outcome.
        """
        if as_of is None:
            return NO_STAMPS
        earliest, latest = checks.extremes(as_of)
        if latest > self._n_seen:
            checks.check_latest_stamp(as_of, self._n_seen)
        origin = self._n_seen + _SHORT_DELAY
        if origin - earliest <= 2 * (origin - latest):
            return as_of
        return np.array([origin - round(np.exp(np.log(origin - as_of).mean()))])

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return super()._from_state(cls._upgraded(state))  # A pickle from 0.1.0 comes straight here.

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._is_trained = bool(self._history.progress["steps"][0])
