"""What the two self-tuning calibrators share: experts, their history and their mix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.counts import deal
from driftcal.calibrators.auto.hedging import Hedge
from driftcal.calibrators.auto.history import History
from driftcal.calibrators.auto.mixing import Mix
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints

_NO_STAMPS: Ints = np.empty(0, np.int64)
_SHORT_DELAY = 64  # Delays of fewer rows than this are all alike.


class SelfTuning(Calibrator):
    """Holds four named tuples of arrays, which kernels change in place."""

    _experts: Any
    _history: History
    _mix: Mix
    _hedge: Hedge
    _is_trained: bool

    def _teach(
        self,
        learn_rows: Callable[..., None],
        scores: Floats,
        outcomes: NDArray[Any],
        weights: Floats,
        stamps: Ints,
    ) -> None:
        dealt = deal(scores, outcomes, weights) if weights.size else None
        if dealt is None:
            learn_rows(*self._parts(), scores, outcomes, weights, stamps, self._n_seen)
        else:
            rows, weights = dealt
            stamps = stamps[rows] if stamps.size > 1 else stamps
            learn_rows(*self._parts(), scores[rows], outcomes[rows], weights, stamps, self._n_seen)
            rows_at = self._history.rows_at  # Dealing made more rows than there really were.
            np.minimum(rows_at, self._n_seen + len(scores), out=rows_at, where=rows_at < np.inf)
        self._is_trained = True

    def _stamps(self, as_of: Ints | None) -> Ints:
        """`as_of` for the kernels: none, one, or one a row.

        Rows of very different delays are all judged at their geometric mean. Sorting them instead
        would make runs of one class wherever the delay depends on the outcome.
        """
        if as_of is None:
            return _NO_STAMPS
        latest = int(as_of.argmax()) if as_of.size > 1 else 0
        if as_of[latest] > self._n_seen:
            advice = f"it cannot be more than n_seen, which is {self._n_seen}"
            checks.refuse("as_of", as_of.squeeze(), latest, advice)
        origin = self._n_seen + _SHORT_DELAY
        if as_of.size == 1 or origin - as_of.min() <= 2 * (origin - as_of[latest]):
            return as_of
        return np.array([origin - round(np.exp(np.log(origin - as_of).mean()))])

    def _parts(self) -> tuple[Any, History, Mix, Hedge]:
        return self._experts, self._history, self._mix, self._hedge

    def _arrays(self) -> dict[str, Any]:
        return {name: array for part in self._parts() for name, array in part._asdict().items()}

    def _to_state(self) -> State:
        state = super()._to_state()
        state.arrays.update({name: array.copy() for name, array in self._arrays().items()})
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        for name, array in self._arrays().items():
            array[...] = state.array(name, array.dtype, array.shape)
        self._is_trained = bool(self._history.progress["steps"][0])
