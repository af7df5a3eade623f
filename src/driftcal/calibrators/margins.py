"""Calibrating scores that are not probabilities."""

import copy
import threading
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import checks, pairing
from driftcal.core.calibrator import Calibrator
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import KNEE, MarginMap, MarginScale, check_margins, scores_of
from driftcal.core.outcomes import check_true_classes, without_padding
from driftcal.core.sampling import check_sampling
from driftcal.core.state.saveable import Saveable, State, restore, state_of
from driftcal.core.types import Floats

_KEPT_ROWS, _KEPT_NUMBERS = 4096, 2**18
_COLUMNS = ("margins", "outcomes", "repeats", "sampling")


class MarginCalibrator(Saveable, kind="margins"):
    """Calibrates margins or logits of any scale and offset, with the verbs of a `Calibrator`.

    It finds a `MarginScale` from the newest rows. If later margins no longer fit that, it takes a
    new one, and the calibrator starts again from those rows.

    >>> calibrator = MarginCalibrator()
    >>> calibrator.learn([900, 1100] * 1000, ([0, 1] * 4 + [1, 0]) * 200)
    >>> calibrator.calibrate([900, 1100]).round(1)
    array([0.2, 0.8])

    Args:
        calibrator: It is copied. The default is `AutoCalibrator()`; pass a multiclass one for a
            margin a class. One that has already learned keeps reading margins as plain logits.

    Attributes:
        calibrator: The calibrator at work, which takes the scaled scores.
        scale: The present `MarginScale`.
    """

    def __init__(self, calibrator: Calibrator | None = None) -> None:
        if not isinstance(calibrator, Calibrator | None):
            raise TypeError(f"calibrator is {calibrator!r}: pass one such as AutoCalibrator()")
        self.calibrator = AutoCalibrator() if calibrator is None else copy.deepcopy(calibrator)
        self.scale, self._n_seen = MarginScale(), self.calibrator.n_seen
        self._is_fixed = self._n_seen > 0
        self._kept: list[Floats] = []
        self._learning = threading.RLock()

    @property
    def n_seen(self) -> int:
        """How many rows it has learned from, whatever their weights."""
        return self._n_seen

    def calibrate(self, margins: ArrayLike) -> Any:
        """Forecast without learning. Until it has learned, margins are read as logits."""
        return self.calibrator.calibrate(scores_of(self.scale, margins, self.calibrator.inputs))

    def learn(
        self,
        margins: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        as_of: ArrayLike | None = None,
        *,
        sampling_weight: ArrayLike | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Learn from margins and their outcomes, all or nothing. See `Calibrator.learn`."""
        batch = self._check(margins, y, sample_weight, sampling_weight, ignore_index)
        rows, labels = len(batch[0]), pairing.labels_of(margins) if batch[0].ndim == 2 else None
        stamps = None if as_of is None else checks.check_stamps(as_of, rows)
        if stamps is not None and stamps.size:
            checks.check_latest_stamp(stamps, self._n_seen)
        if not rows:
            return
        self.calibrator.calibrate(self._scores(self.scale, batch[0][:1], labels))  # May refuse.
        with self._learning:
            known = [np.concatenate(c) for c in zip(self._kept, batch, strict=False)] or batch
            scale = self._better_scale(known[0][known[2] > 0], batch[0])
            if scale is None:
                forgotten = self._n_seen - self.calibrator.n_seen
                since = None if stamps is None else np.maximum(stamps - forgotten, 0).squeeze()
                self._update(self.scale, batch, labels, since)
            else:
                labels = labels or getattr(self.calibrator, "_labels", None)
                self.calibrator.reset()
                self._update(scale, known, labels, None)
            most = max(min(_KEPT_ROWS, _KEPT_NUMBERS // batch[0][0].size), 1)
            self._kept = [] if self._is_fixed else [column[-most:].copy() for column in known]
            self.scale, self._n_seen = scale or self.scale, self._n_seen + rows

    def update(self, margins: ArrayLike, y: ArrayLike, *more: Any, **keywords: Any) -> Any:
        """`calibrate`, then `learn` with the same arguments."""
        forecasts = self.calibrate(margins)
        self.learn(margins, y, *more, **keywords)
        return forecasts

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map of margins."""
        return MarginMap(self.scale, self.calibrator.freeze())

    def reset(self) -> None:
        """Forget everything learned, the scale included."""
        self.calibrator.reset()
        self.scale, self._n_seen, self._is_fixed, self._kept = MarginScale(), 0, False, []

    def __repr__(self) -> str:
        return f"MarginCalibrator({self.calibrator!r})"

    def _check(
        self, margins: Any, y: Any, sample_weight: Any, sampling_weight: Any, ignore_index: Any
    ) -> list[Floats]:
        """The batch as full columns. Classes become one-hot rows, to lie beside soft labels."""
        checked = check_margins(margins, self.calibrator.inputs != "binary")
        rows = len(checked)
        if rows > 1:
            pairing.check_same_rows(margins=margins, y=y, sample_weight=sample_weight)
        repeats = checks.check_weights(sample_weight, rows)
        y, repeats = without_padding(y, "y", repeats, ignore_index)
        _, sampling = check_sampling(sampling_weight, repeats, rows)
        if checked.ndim == 1:
            outcomes = checks.check_outcomes(y, "y", rows)
            pairing.warn_if_swapped(checked, outcomes, repeats, ("margins", "y"))
        else:
            outcomes = check_true_classes(y, "y", margins, checked.shape, repeats)
            if outcomes.ndim == 1:
                outcomes = 1.0 * (outcomes[:, None] == np.arange(checked.shape[1]))
        return [checked, outcomes, *(w if w.size else np.ones(rows) for w in (repeats, sampling))]

    def _better_scale(self, known: Floats, new: Floats) -> MarginScale | None:
        """A scale for the known margins, if it is far from the present one.

        It is looked for whenever the rows have doubled or a buffer's worth has come, and when a
        binary margin is past the knee.
        """
        before, after = self._n_seen, self._n_seen + len(new)
        has_doubled = after.bit_length() > before.bit_length()
        is_due = has_doubled or after // _KEPT_ROWS > before // _KEPT_ROWS
        is_due |= new.ndim == 1 and bool((np.abs(self.scale.log_odds(new)) > KNEE).any())
        if self._is_fixed or not is_due or not known.size:
            return None
        old, wanted = self.scale, MarginScale.of(known)
        if wanted == old or (has_doubled and before <= len(self._kept[0] if self._kept else ())):
            return None if wanted == old else wanted
        # Starting again costs all but the kept rows, so a scale that still serves is kept.
        if known.ndim == 2:
            return None if 1 / 20 < wanted.scale / old.scale < 20 else wanted
        z = old.log_odds(known)
        is_lost = np.mean(np.abs(z) > KNEE + 2) > 0.1 or z.std() < 0.03
        return wanted if is_lost and wanted.log_odds(known).std() > 0 else None

    def _scores(self, scale: MarginScale, margins: Floats, labels: pairing.Labels | None) -> Any:
        return scores_of(scale, pairing.labelled(margins, labels), self.calibrator.inputs)

    def _update(
        self, scale: MarginScale, rows: list[Floats], labels: pairing.Labels | None, as_of: Any
    ) -> None:
        margins, outcomes, repeats, sampling = rows
        weights: dict[str, Any] = {"sampling_weight": sampling} if (sampling > 1).any() else {}
        self.calibrator.learn(
            self._scores(scale, margins, labels), outcomes, repeats, as_of, **weights
        )

    def _to_state(self) -> State:
        with self._learning:
            settings = {**vars(self.scale), "n_seen": self._n_seen, "is_fixed": self._is_fixed}
            arrays = {name: kept.copy() for name, kept in zip(_COLUMNS, self._kept, strict=False)}
            return State(self._kind, settings, arrays, {"calibrator": state_of(self.calibrator)})

    def __reduce__(self) -> Any:
        # Not through the state, which a user's own calibrator may not have.
        attributes = {name: value for name, value in vars(self).items() if name != "_learning"}
        return type(self), (), attributes

    @classmethod
    def _from_state(cls, state: State) -> Self:
        self, settings = cls(restore(state.parts["calibrator"])), state.settings
        self.scale = MarginScale(settings["centre"], settings["scale"])
        self._n_seen = checks.check_count(settings["n_seen"], "n_seen", self.calibrator.n_seen)
        self._is_fixed = bool(settings["is_fixed"])
        if state.arrays:
            self._kept = [state.arrays[name] for name in _COLUMNS]
            self._check(*self._kept, None)  # type: ignore[call-arg]
        return self
