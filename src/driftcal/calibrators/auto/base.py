"""What the two self-tuning calibrators share: experts, their history and their mix."""

from abc import abstractmethod
from typing import Any

import numpy as np

from driftcal.calibrators.auto.hedging import Hedge
from driftcal.calibrators.auto.history import History
from driftcal.calibrators.auto.mixing import Mix
from driftcal.calibrators.auto.ordering import Batch, by_delay, dealt
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.state import State
from driftcal.core.types import Ints

_NO_STAMPS: Ints = np.empty(0, np.int64)


class SelfTuning(Calibrator):
    """Holds four named tuples of arrays, which kernels change in place."""

    _experts: Any
    _history: History
    _mix: Mix
    _hedge: Hedge
    _is_trained: bool

    @abstractmethod
    def _learn_in_order(self, batch: Batch, n_seen: int) -> None: ...

    def _learn_batch(self, batch: Batch) -> None:
        n_seen = self._n_seen
        for run in by_delay(batch, n_seen) if batch.as_of.size > 1 else (batch,):
            if not run.weights.size:
                self._learn_in_order(run, n_seen)
            elif run.weights.any():
                self._learn_in_order(dealt(run), n_seen)
                rows_at = self._history.rows_at  # Dealing made more rows than there really were.
                np.minimum(rows_at, n_seen + len(run.scores), out=rows_at, where=rows_at < np.inf)
            n_seen += len(run.scores)
        self._is_trained = True

    def _stamps(self, as_of: Ints | None) -> Ints:
        """`as_of` for the kernels: none, one, or one a row."""
        if as_of is None:
            return _NO_STAMPS
        latest = int(as_of.argmax()) if as_of.size > 1 else 0
        if as_of[latest] > self._n_seen:
            advice = f"it cannot be more than n_seen, which is {self._n_seen}"
            checks.refuse("as_of", as_of.squeeze(), latest, advice)
        return as_of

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
