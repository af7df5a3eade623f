"""Detecting scores and outcomes that are each valid, but are swapped or misaligned."""

import sys
import warnings
from typing import Any

import numpy as np

from driftcal.core.types import Floats

Labels = tuple[str, ...]


class PairingWarning(UserWarning):
    """Scores and outcomes look swapped, or carry labels that do not match."""


def _warn(message: str) -> None:
    """Warn at the caller's own line, however deep in driftcal this is."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("driftcal."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PairingWarning, stacklevel=level)


def look_swapped(scores: Floats, outcomes: Floats) -> bool:
    """Whether every score is 0 or 1, as outcomes are, while some outcomes lie between."""
    if not scores.size or 0.0 < scores.item(0) < 1.0:
        return False
    return bool(((scores == 0) | (scores == 1)).all() and ((outcomes > 0) & (outcomes < 1)).any())


def warn_if_swapped(
    scores: Floats, outcomes: Floats, weights: Floats, names: tuple[str, str]
) -> None:
    """`names` are those of the scores and the outcomes."""
    is_summary = 0 < weights.size <= 2  # The two rates of a model that only says yes or no.
    if not is_summary and look_swapped(scores, outcomes):
        _warn(
            f"{names[0]} holds only 0 and 1, and {names[1]} holds fractions: are they swapped? "
            "Calibrators take (p_raw, y), and metrics take (y_true, y_pred)"
        )


def check_same_rows(**columns: Any) -> None:
    """Warn if pandas objects have different indexes, since rows are paired by position."""
    first_name, first = "", None
    for name, column in columns.items():
        index: Any = getattr(column, "index", None)
        if index is None or not hasattr(index, "equals"):
            continue
        if first is None:
            first_name, first = name, index
        elif len(index) == len(first) and not index.equals(first):
            _warn(
                f"{first_name} and {name} have different indexes, and their rows are paired by "
                f"position: pass `{name}.loc[{first_name}.index]`, or arrays if that is meant"
            )


def labels_of(table: Any) -> Labels | None:
    """The names of a frame's columns, or of the entries of rows that are pandas Series."""
    if isinstance(table, list | tuple) and table and hasattr(table[0], "iloc"):
        first = labels_of(table[0])
        for row, labels in enumerate(map(labels_of, table)):
            check_same_labels(labels, first, f"row {row}")
        return first
    if type(table) is not np.ndarray:
        for attribute in ("column_names", "columns", "index"):
            names = getattr(table, attribute, None)
            if names is not None and not callable(names):
                return tuple(map(str, names))
    return None


class _Labelled(np.ndarray):
    columns: Labels | None = None


def labelled(table: Floats, labels: Labels | None) -> Floats:
    """A table that `labels_of` reads these names from."""
    if labels is None:
        return table
    view = table.view(_Labelled)
    view.columns = labels
    return view


def are_positions(labels: Labels) -> bool:
    """Whether labels are only the 0, 1, 2 that pandas gives to unnamed columns."""
    return labels == tuple(map(str, range(len(labels))))


def check_same_labels(given: Labels | None, known: Labels | None, name: str) -> None:
    """Refuse columns that have moved, and warn of columns that have all been renamed."""
    if given is None or known is None or given == known or len(given) != len(known):
        return
    moved = [label for label, was in zip(given, known, strict=True) if label != was]
    message = f"{name} has the columns {_some(given)}, where {_some(known)} were expected"
    if set(moved) & set(known):
        raise ValueError(f"{message}: put them in that order")
    _warn(f"{message}: they are paired by position")


def _some(labels: Labels) -> str:
    return ", ".join(labels[:10]) + (", …" if len(labels) > 10 else "")
