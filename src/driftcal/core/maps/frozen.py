"""What every frozen map shares: immutability, checked input and a JSON form."""

import json
from abc import abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks, grid, pairing
from driftcal.core.maps.explanation import factors_of
from driftcal.core.maps.inverse import inverse, least_scores
from driftcal.core.state.saveable import (
    Saveable,
    State,
    StateError,
    check_format,
    restore,
    state_of,
)
from driftcal.core.types import Floats, Inputs

JSON_FORMAT = 1
"""The version of a map's JSON form, which is independent of the state file's."""


@dataclass(frozen=True, eq=False, repr=False)
class FrozenMap(Saveable):
    """A calibrator's forecasts at one moment: immutable, and safe to share between threads."""

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """What `calibrate` takes: "binary", "logits" or "probabilities"."""

    @abstractmethod
    def calibrate(self, scores: Any, /) -> Any:
        """The forecasts that the calibrator gave when it was frozen."""

    @abstractmethod
    def _forecast(self, scores: Floats, /) -> Floats: ...

    def inverse(self, q: Any, /) -> Any:
        """The least raw score whose forecast is at least q: act where `score >= inverse(q)`.

        A number gives a float, and an array an array. If no score reaches q, the result is `inf`,
        and if every score does, it is 0. Where the map is flat at q, it is the start of that part.

        Warns:
            RuntimeWarning: The map is not monotone, and some higher score falls short of q.

        Raises:
            TypeError: The map is multiclass.
        """
        return inverse(self.inputs, self._least_scores, q)

    def _least_scores(self, targets: Floats) -> tuple[Floats, Any]:
        return least_scores(self.calibrate, self._turns(), targets)

    def _corners(self) -> Floats:
        """The scores between which a binary map is smooth."""
        return np.array(grid.EDGES)

    def _turns(self) -> Floats:
        """The scores between which it only rises or only falls."""
        return self._corners()

    def explain(self, scores: Any, /) -> dict[str, Any]:
        """The factors on a score's odds whose product is the whole correction, by what makes each.

        A number gives floats, and an array arrays. With many classes, they are factors on each
        class's probability.
        """
        return factors_of(self.inputs, scores, lambda table: (self.calibrate(table), {}))

    def to_json(self) -> str:
        """The map as JSON that any language can evaluate. Equal maps give equal text."""
        return json.dumps({"format": JSON_FORMAT, **self._to_document()})

    def _to_document(self) -> dict[str, Any]:
        state = self._to_state()
        tables = {name: array.tolist() for name, array in state.arrays.items()}
        return {"kind": state.kind, **state.settings, **tables}

    @staticmethod
    def from_json(text: str | bytes) -> "FrozenMap":
        """Read what `to_json` wrote.

        Raises:
            StateError: The text is damaged, not a map, or from a newer release.
        """
        try:
            document = json.loads(text)
            check_format(document, JSON_FORMAT)
            del document["format"]
            return FrozenMap._from_document(document)
        except (ValueError, RecursionError) as error:
            raise StateError(f"cannot read the map: {error}") from None

    @staticmethod
    def _from_document(document: dict[str, Any]) -> "FrozenMap":
        settings = dict(document)
        frozen = restore(State(str(settings.pop("kind", None)), settings))
        if not isinstance(frozen, FrozenMap):
            raise StateError(f"it holds a {type(frozen).__name__}")
        return frozen

    def __repr__(self) -> str:
        return f"<FrozenMap {self._kind}>"

    def _seal(self, name: str, ndim: int, low: float, high: float) -> Floats:
        """Swap a field for a checked, read-only copy."""
        table = checks.as_floats(getattr(self, name), name)
        if table.ndim != ndim or not ((table >= low) & (table <= high)).all():
            raise ValueError(f"{name} must be {ndim}-dimensional, from {low:g} to {high:g}")
        # An array over bytes cannot be made writeable again.
        sealed: Floats = np.frombuffer(table.tobytes()).reshape(table.shape)
        object.__setattr__(self, name, sealed if ndim else float(sealed))
        return sealed

    def _to_state(self) -> State:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        settings = {name: value for name, value in values.items() if name not in arrays}
        return State(self._kind, settings, arrays)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return cls(**state.settings, **state.arrays)


@dataclass(frozen=True, eq=False, repr=False)
class FrozenCopy(FrozenMap, kind="frozen_copy"):
    """The map of a user's calibrator that has no table of its own: a copy that never learns."""

    _calibrator: Any

    @property
    def inputs(self) -> Inputs:
        """What `calibrate` takes: "binary", "logits" or "probabilities"."""
        inputs: Inputs = self._calibrator.inputs
        return inputs

    def calibrate(self, scores: Any, /) -> Any:
        """The forecasts that the calibrator gave when it was frozen."""
        return self._calibrator.calibrate(scores)

    def _forecast(self, scores: Floats, /) -> Floats:
        forecasts: Floats = getattr(self._calibrator, "_forecast", self.calibrate)(scores)
        return forecasts

    def _to_document(self) -> dict[str, Any]:
        name = type(self._calibrator).__name__
        raise TypeError(f"this map has no JSON form, since {name} has no `freeze` of its own")

    def __reduce__(self) -> Any:
        return FrozenCopy, (self._calibrator,)

    def _to_state(self) -> State:
        return State(self._kind, parts={"calibrator": state_of(self._calibrator)})

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return cls(restore(state.parts["calibrator"]))


class BinaryForecaster:
    """The checked `calibrate` of binary calibrators and their frozen maps."""

    @property
    def inputs(self) -> Inputs:
        """What `calibrate` takes: one probability a row."""
        return "binary"

    @abstractmethod
    def _forecast(self, scores: Floats) -> Floats:
        """A new array of forecasts for checked scores."""

    @overload
    def calibrate(self, p_raw: float) -> float: ...
    @overload
    def calibrate(self, p_raw: NDArray[Any] | list[float]) -> Floats: ...
    @overload
    def calibrate(self, p_raw: ArrayLike) -> Any: ...
    def calibrate(self, p_raw: ArrayLike) -> Any:
        """Forecast without learning. A number gives a float, and an array gives an array."""
        forecasts = self._check_and_forecast(p_raw)
        return forecasts.item() if checks.is_number(p_raw) else forecasts

    def _check_and_forecast(self, p_raw: ArrayLike) -> Floats:
        """For maps that can do both in one pass through memory to override."""
        return self._forecast(checks.check_scores(p_raw, "p_raw"))


class MulticlassForecaster:
    """The checked `calibrate` of multiclass calibrators and their frozen maps."""

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """What `calibrate` takes: "logits" or "probabilities"."""

    @property
    def n_classes(self) -> int | None:
        """How many classes a row must have, or None while any number will do."""
        return None

    @abstractmethod
    def _forecast(self, logits: Floats) -> Floats:
        """A new array of forecasts for centred logits of shape (n, classes)."""

    def calibrate(self, logits: ArrayLike) -> Floats:
        """Forecast without learning. Takes and returns shape (classes,) or (rows, classes)."""
        return self._shaped_like(logits, self._forecast(self._check_logits(logits)))

    def _check_logits(self, logits: ArrayLike) -> Floats:
        assert self.inputs != "binary"
        centred = checks.check_logits(logits, "logits", self.inputs, self.n_classes)
        if given := pairing.labels_of(logits):
            known, positions = self._known_labels(), tuple(map(str, range(len(given))))
            is_numbered = known is None and set(given) == set(positions)
            pairing.check_same_labels(given, positions if is_numbered else known, "logits")
        return centred

    @abstractmethod
    def _known_labels(self) -> pairing.Labels | None:
        """The names of the columns that it learned: None if they had none, or () for any."""

    @staticmethod
    def _shaped_like(logits: ArrayLike, forecasts: Floats) -> Floats:
        return forecasts[0] if len(forecasts) == 1 and np.ndim(logits) == 1 else forecasts
