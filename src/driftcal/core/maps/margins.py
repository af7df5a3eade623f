"""Bringing margins and logits of any scale into the range where probabilities tell them apart."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks, pairing
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.inverse import bisect
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.types import Floats, Inputs

KNEE = 12.0
"""Log-odds pass unchanged up to this size. Beyond, they bend toward the end of the grid."""

BEND = 4.5
_FEW = 20
_NARROWEST, _WIDEST_GAPS = 0.05, 40.0  # The spreads that are taken for real logits.
_USUAL_SPREAD, _USUAL_GAPS = 1.5, 5.0


@dataclass(frozen=True)
class MarginScale:
    """Turns margins into probabilities without losing their order, whatever their scale or offset.

    z = (margin - centre) / scale is read as log-odds. Past ±12 it becomes ±(16.5 - 4.5² / (|z| -
    7.5)), so that no two margins saturate to one probability. A table, with one column a class, is
    only divided by `scale`.

    >>> MarginScale.of([-50, -20, 20, 50]).probabilities([-50, -20, 20, 50]).round(2)
    array([0.12, 0.31, 0.69, 0.88])
    """

    centre: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        checks.check_real(self.centre, "centre", -math.inf)
        checks.check_real(self.scale, "scale", above=True)

    @classmethod
    def of(cls, margins: ArrayLike) -> Self:
        """The scale for margins like these. Ones that already look like logits are left alone.

        It sees no outcomes. Shape (rows,) is binary, and (rows, classes) multiclass.
        """
        sample = check_margins(margins)
        if sample.ndim == 2:
            gaps = _unmasked(-sample[np.isfinite(sample) & (sample < 0)], len(sample))
            usual = float(np.median(gaps)) if gaps.size else 1.0
            return cls() if _NARROWEST <= usual <= _WIDEST_GAPS else cls(0.0, usual / _USUAL_GAPS)
        sample = _unmasked(sample[np.isfinite(sample)], len(sample))
        if not sample.size:
            return cls()
        low, high = np.quantile(sample, [0.01, 0.99], method="nearest").tolist()
        sample, unit = sample.clip(low, high), max(abs(low), abs(high))
        centre, spread = (unit * float(f(sample / (unit or 1.0))) for f in (np.mean, np.std))
        if unit <= KNEE and (spread >= _NARROWEST or low == high):
            return cls()
        # A margin's sign is the model's decision, so 0 stays put unless it is clearly far off.
        if abs(centre) <= 3 * spread or sample.size < _FEW or low == high:
            is_wide = unit > KNEE or abs(centre) <= 3 * spread
            return cls(0.0, max(spread / _USUAL_SPREAD, unit / KNEE)) if is_wide else cls()
        scale = max(spread / _USUAL_SPREAD, (high - low) / 2 / KNEE)
        level = centre if unit <= KNEE else 0.0  # Narrow logits still say how rare the event is.
        return cls(centre - level * scale, scale)

    def log_odds(self, margins: ArrayLike) -> Floats:
        """Binary log-odds of shape (rows,), or centred logits of shape (rows, classes)."""
        checked = check_margins(margins)
        with np.errstate(over="ignore"):
            if checked.ndim == 2:
                return checked / self.scale
            z = (checked - self.centre) / self.scale
        bent = KNEE + BEND - BEND**2 / (np.maximum(np.abs(z), KNEE) - KNEE + BEND)
        return np.where(np.abs(z) > KNEE, np.copysign(bent, z), z)

    def probabilities(self, margins: ArrayLike) -> Floats:
        """Raw scores for any calibrator, `replay` or `LiveCalibrator`."""
        odds: Floats = np.exp(self.log_odds(margins))
        return odds / (1 + odds if odds.ndim == 1 else odds.sum(axis=1, keepdims=True))


def _unmasked(values: Floats, n_rows: int) -> Floats:
    """Without stand-ins for infinity, such as -9999: those far beyond a run of real logits."""
    sizes = np.sort(np.abs(values))
    is_last = (sizes[:-1] <= 2 * _WIDEST_GAPS) & (
        sizes[1:] > 2 * np.maximum(sizes[:-1], _WIDEST_GAPS)
    )
    is_last[: max(1, n_rows // 4) - 1] = False
    return values[np.abs(values) <= sizes[is_last.argmax()]] if is_last.any() else values


def check_margins(margins: ArrayLike, is_table: bool | None = None) -> Floats:
    """Binary margins of shape (n,), or multiclass ones of shape (n, classes) less their largest."""
    values = checks.as_floats(margins, "margins")
    if is_table or (is_table is None and values.ndim == 2 and values.shape[1] > 1):
        return checks.check_logits(values, "margins", "logits")
    values = checks.as_column(values, "margins", "it must be a number")
    if np.isnan(values).any():
        checks.refuse("margins", values, int(np.isnan(values).argmax()), "it must be a number")
    return values


def scores_of(scale: MarginScale, margins: ArrayLike, inputs: Inputs) -> Any:
    """Margins as the scores that `inputs` names, in their own shape and with their own labels."""
    checked = check_margins(margins, inputs != "binary")
    scores = scale.log_odds(checked) if inputs == "logits" else scale.probabilities(checked)
    if checks.is_number(margins):
        return scores.item()
    scores = scores[0] if inputs != "binary" and np.ndim(margins) == 1 and scores.size else scores
    return scores if inputs == "binary" else pairing.labelled(scores, pairing.labels_of(margins))


@dataclass(frozen=True, eq=False, repr=False)
class MarginMap(FrozenMap, kind="margin_map"):
    """A `MarginScale`, and then another map."""

    scale: MarginScale
    then: FrozenMap

    @property
    def inputs(self) -> Inputs:
        """Whether it takes one margin a row, "binary", or one a class, "logits"."""
        return "binary" if self.then.inputs == "binary" else "logits"

    def calibrate(self, margins: Any, /) -> Any:
        """The forecasts that the calibrator gave when it was frozen."""
        return self.then.calibrate(scores_of(self.scale, margins, self.then.inputs))

    def explain(self, margins: Any, /) -> dict[str, Any]:
        """The factors on the odds that the scale gives these margins."""
        return self.then.explain(scores_of(self.scale, margins, self.then.inputs))

    def _least_scores(self, targets: Floats) -> tuple[Floats, Any]:
        (scores, falls_back), ends = self.then._least_scores(targets), np.full(targets.size, np.inf)
        return bisect(self.scale.probabilities, scores, -ends, ends), falls_back

    def _forecast(self, margins: Floats, /) -> Floats:
        forecasts: Floats = self.calibrate(margins)
        return forecasts

    def _to_state(self) -> State:
        return State(self._kind, vars(self.scale).copy(), parts={"then": state_of(self.then)})

    def _to_document(self) -> dict[str, Any]:
        return super()._to_document() | {"then": self.then._to_document()}

    @classmethod
    def _from_state(cls, state: State) -> Self:
        settings = dict(state.settings)
        is_json = "then" in settings
        then = cls._from_document(settings.pop("then")) if is_json else restore(state.parts["then"])
        if not isinstance(then, FrozenMap):
            raise ValueError("`then` is not a map")
        return cls(MarginScale(**settings), then)
