"""The names of segments and model versions."""

from typing import Any

import numpy as np

from driftcal.core.context import MAX_NAME_LENGTH, MISSING, Labels, is_missing

UNNAMED = MISSING


def as_labels(values: Any, argument: str, rows: int) -> list[Any]:
    """One label for the call, or one a row, as plain Python values."""
    if values is None or isinstance(values, (str, int)):
        return [values]
    array = np.asarray(values, dtype=object if isinstance(values, (list, tuple)) else None)
    if array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"{argument} has shape {array.shape}: give one, or one for each of {rows}")
    labels: list[Any] = array.reshape(-1).tolist()
    return labels


def names_of(labels: list[Any], argument: str) -> dict[Any, str]:
    """The name of each distinct label. Equal labels, such as 1 and 1.0, have one name."""
    try:
        return {label: name_of(label, argument) for label in dict.fromkeys(labels)}
    except (TypeError, ValueError):
        for row, label in enumerate(labels):
            name_of(label, f"{argument}[{row}]" if len(labels) > 1 else argument)
        raise


def name_of(label: Any, argument: str) -> str:
    """One label's name. `argument` is where an error says it came from."""
    if isinstance(label, str):
        name = str(label)
    elif is_missing(label):
        name = UNNAMED
    elif isinstance(label, (int, float, np.integer, np.floating)) and label % 1 == 0:
        name = str(int(label))
    else:
        raise TypeError(f"{argument} is {label!r}: a name must be a string, an integer or None")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"{argument} has {len(name):,} characters: the limit is {MAX_NAME_LENGTH}")
    return name


def as_names(values: Any, argument: str, rows: int) -> Labels:
    """One checked name for the call, or one a row."""
    if type(values) is str and len(values) <= MAX_NAME_LENGTH:
        return [values]
    labels = as_labels(values, argument, rows)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return labels
    return list(map(names_of(labels, argument).__getitem__, labels))
