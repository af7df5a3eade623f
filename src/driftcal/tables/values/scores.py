"""Reading a model's scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from driftcal.core import checks
from driftcal.core.maps.margins import MarginScale
from driftcal.core.types import Floats
from driftcal.tables.columns import ScoreScale
from driftcal.tables.messages import quoted, warn
from driftcal.tables.values.cells import Cells, as_mask
from driftcal.tables.values.vectors import holds_vectors, positive_class

_NOT_A_NUMBER = "a score must be a number, or blank to skip the row"
_LOGARITHMS = "logits", "log-probs"
_ROUNDING = 1e-5  # How far rounding may lift the logarithm of 1 above 0.
_ADVICE = {
    "probabilities": "a score must be a probability from 0 to 1",
    "log-probs": "with --log-probs, a score must be 0 or less",
    "percent": "with --percent, a score must be from 0 to 100",
    "logits": "a logit must be a finite number, or -inf for a class that is ruled out",
}


class ScoreReader:
    """Converts score columns to a calibrator's input, and infers the file's decimal mark."""

    def __init__(self, scale: ScoreScale, positives: Sequence[str]) -> None:
        self._scale, self._positives = scale, positives
        self._looks_like_probabilities = scale in ("percent", "logits")
        # Taken from the first score that has one: in a score, "1,250" is unambiguous.
        self.decimal_mark: str | None = None

    def read(self, columns: Sequence[Cells]) -> Floats:
        """Checked probabilities or logits: of shape (n,) from one column, or else (n, classes)."""
        if len(columns) == 1 and self._scale == "probabilities" and holds_vectors(columns[0]):
            return positive_class(columns[0], self._positives)
        scores = np.column_stack([self._read_column(cells) for cells in columns])
        if len(columns) == 1:
            return np.exp(scores[:, 0]) if self._scale == "log-probs" else scores[:, 0]
        if self._scale in _LOGARITHMS:
            columns[0].require(scores.max(axis=1) > -np.inf, "one class must have a finite logit")
            for cells, logits in zip(columns, scores.T, strict=True):
                cells.require(logits < np.inf, _ADVICE["logits"])
        elif (wrong := np.abs(scores.sum(axis=1) - 1) > checks.SUM_TOLERANCE).any():
            columns[0].refuse(
                int(wrong.argmax()),
                f"with the other --score columns up to {quoted(columns[-1].column)}, the class "
                f"probabilities sum to {scores[wrong][0].sum():g}, not 1; logits need --logits",
            )
        return scores

    def emit_warnings(self) -> None:
        """After the last row, warn if the declared scale is probably wrong."""
        if self._looks_like_probabilities:
            warn(f"the scores are read as {self._scale}, but all are from 0 to 1")

    def _read_column(self, cells: Cells) -> Floats:
        is_percent = np.full(len(cells.values), self._scale == "percent")
        bare = cells
        if not cells.is_numeric:
            text = cells.text()
            if self.decimal_mark is None:
                marks = pc.extract_regex(text, r"^[^.,]*(?P<mark>[.,])\d").drop_null()
                self.decimal_mark = marks[0]["mark"].as_py() if len(marks) else None
            if (
                self._scale not in _LOGARITHMS
                and (signed := as_mask(pc.ends_with(text, "%"))).any()
            ):
                is_percent |= signed
                self._looks_like_probabilities = False
                bare = replace(cells, values=pc.replace_substring_regex(text, "%$", ""))
        numbers = bare.numbers(self.decimal_mark, _NOT_A_NUMBER)
        if np.isnan(numbers).any():
            cells.require(~cells.blanks(), "a row must have a score for every class, or for none")
            cells.require(~np.isnan(numbers), _NOT_A_NUMBER)
        self._looks_like_probabilities &= bool(((numbers >= 0) & (numbers <= 1)).all())
        scores = np.where(is_percent, numbers / 100, numbers)
        if self._scale == "logits":
            return scores
        low, high = (-np.inf, _ROUNDING) if self._scale == "log-probs" else (0, 1)
        if not (fits := (scores >= low) & (scores <= high)).all():
            cells.require(fits, _ADVICE[self._scale] + _scales_that_fit(numbers, self._scale))
        return np.minimum(scores, 0) if self._scale == "log-probs" else scores


def _scales_that_fit(numbers: Floats, declared: ScoreScale) -> str:
    """Advice that names the scales on which all of these numbers would be valid."""
    low, high = numbers.min(), numbers.max()
    if declared == "probabilities" and np.mean((numbers >= 0) & (numbers <= 1)) > 0.95:
        return ""  # A few bad cells.
    if high <= _ROUNDING:
        return "; none is above 0, so pass --log-probs, or --logits if they are log-odds"
    if low < 0 or high > 100:
        return "; for log-odds or margins, pass --logits"
    return "; for percentages, pass --percent" if high > 1 else f"; leave out --{declared}"


def from_logits(logits: Floats, margin: MarginScale | None) -> Floats:
    """Convert logits to a calibrator's input: a binary probability, or multiclass logits."""
    if logits.ndim == 2:
        return margin.log_odds(logits) if margin else logits
    return margin.probabilities(logits) if margin else np.exp(-np.logaddexp(0, -logits))
