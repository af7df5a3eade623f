"""Keeping rows, and deciding when to fit them again."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.types import Floats, Ints

_COLUMNS = ("scores", "outcomes", "weights")
_Rows = tuple[Floats, Floats, Floats]


class Refitting(Calibrator):
    """Stores the newest `max_rows` rows, and fits them on every `refit_every`-th call."""

    _learned: ClassVar = {"calls": "_calls"}
    _scratch = ("_batches",)  # They come back as one.

    def __init__(self, refit_every: int = 1, *, max_rows: int | None = None) -> None:
        self.refit_every = checks.check_count(refit_every, "refit_every")
        self.max_rows = None if max_rows is None else checks.check_count(max_rows, "max_rows")
        self.reset()

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self._calls = 0
        self._batches: list[_Rows] = []
        self._map = self._unfitted()

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return self._map

    def refit(self) -> None:
        """Fit the stored rows now, without waiting for `refit_every`."""
        with self._learning:
            if self._batches:
                self._adopt(self._newest(self._batches))

    @abstractmethod
    def _unfitted(self) -> FrozenMap: ...

    @abstractmethod
    def _fit(self, scores: Floats, outcomes: Floats, weights: Floats) -> FrozenMap: ...

    def _forecast(self, scores: Floats) -> Floats:
        return self._map._forecast(scores)

    def _learn(
        self, scores: Floats, outcomes: NDArray[Any], weights: Floats, as_of: Ints | None
    ) -> None:
        weights = weights if weights.size else np.ones(len(scores))
        kept = weights > 0  # Indexing with it also copies the caller's arrays.
        batch = (scores[kept], outcomes[kept].astype(np.float64), weights[kept])
        if (self._calls + 1) % self.refit_every == 0:
            self._adopt(self._newest([*self._batches, batch]))
        else:
            self._batches.append(batch)
            if self.max_rows is not None:
                self._batches = [self._newest(self._batches)]
        self._calls += 1

    def _adopt(self, rows: _Rows) -> None:
        self._map, self._batches = self._fit(*rows), [rows]

    def _newest(self, batches: list[_Rows]) -> _Rows:
        start = -(self.max_rows or 0)
        scores, outcomes, weights = (
            np.concatenate(column)[start:] for column in zip(*batches, strict=True)
        )
        return scores, outcomes, weights

    def _to_state(self) -> State:
        state = super()._to_state()
        if self._batches:
            state.arrays.update(zip(_COLUMNS, self._newest(self._batches), strict=True))
        state.parts["map"] = state_of(self._map)
        return state

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._map = restore(state.parts["map"])
        if not isinstance(self._map, FrozenMap) or self._map.inputs != self.inputs:
            raise ValueError("its map is for another kind of score")
        if self._calls:
            scores, outcomes, weights = (state.arrays[name] for name in _COLUMNS)
            if self.inputs == "binary":
                scores, outcomes = checks.check_scores_and_outcomes(scores, outcomes)
            else:
                scores = checks.check_logits(scores, "scores", "logits")
                checks.check_classes(outcomes, "outcomes", *scores.shape)
            weights = checks.check_weights(weights, len(scores))
            self._batches = [(scores.copy(), outcomes.copy(), weights.copy())]
