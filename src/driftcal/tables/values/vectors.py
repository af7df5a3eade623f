"""Reading cells that hold a probability for each class: by position, or by label."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from driftcal.core import checks
from driftcal.core.types import Floats
from driftcal.tables.values.cells import NUMBER, Cells, as_floats, as_mask
from driftcal.tables.values.outcomes import Label, label_of

_ADVICE = (
    "a vector of scores must hold two probabilities that sum to 1; "
    "for more classes, give each its own --score column"
)
_LABEL_KEYS = "label", "class", "name", "key", "category"
_SCORE_KEYS = "prob", "probability", "score", "confidence", "value", "p"

_label_of = lru_cache(maxsize=1024)(label_of)


def holds_vectors(cells: Cells) -> bool:
    """Whether the cells are lists, maps or Spark's vectors, or any of them as text."""
    if cells.is_text:
        return bool(cells.values[0].as_py().lstrip().startswith(("[", "{")))
    return bool(pa.types.is_nested(cells.values.type))


def positive_class(cells: Cells, positives: Sequence[str]) -> Floats:
    """The probability of the positive labels; or with no labels, the second of two."""
    lists = cells.values
    if cells.is_text:
        if lists[0].as_py().lstrip().removeprefix("[").lstrip().startswith(("[", "{")):
            return _by_label(cells, positives)
        lists = pc.split_pattern_regex(pc.utf8_trim(lists, "[] \r\n"), r"\s*,\s*|\s+")
    elif pa.types.is_struct(lists.type) and lists.type.get_field_index("values") >= 0:
        lists = lists.field("values")
    if "list" not in str(lists.type).partition("<")[0] or lists.type.value_type.num_fields:
        return _by_label(cells, positives)
    cells.require(as_mask(pc.equal(pc.list_value_length(lists), 2).fill_null(False)), _ADVICE)
    values = lists.flatten().cast(pa.string()) if "string" in str(lists.type) else lists.flatten()
    if values.type == pa.string():
        values = pc.if_else(pc.match_substring_regex(values, NUMBER), values, None)
    pairs = as_floats(values).reshape(-1, 2)
    is_fair = (pairs >= 0).all(axis=1) & (np.abs(pairs.sum(axis=1) - 1) <= checks.SUM_TOLERANCE)
    cells.require(is_fair & (pairs[:, 1] <= 1), _ADVICE)
    return pairs[:, 1]


def _by_label(cells: Cells, positives: Sequence[str]) -> Floats:
    wanted, scores = set(map(label_of, positives or ["1"])), np.empty(len(cells.values))
    for row, cell in enumerate(cells.values.to_pylist()):
        try:
            chances = _probabilities_by_label(json.loads(cell) if cells.is_text else cell)
        except (ValueError, TypeError, LookupError):
            cells.refuse(
                row,
                "it must pair each label with a probability; "
                f"or name one field, as in --score {cells.column}.FIELD",
            )
        if not wanted <= chances.keys():
            cells.refuse(row, "it lacks the positive label, which --positive names")
        scores[row] = sum(chances[label] for label in wanted)
    cells.require((scores >= 0) & (scores <= 1 + checks.SUM_TOLERANCE), "it is no probability")
    return np.minimum(scores, 1)


def _probabilities_by_label(cell: Any) -> dict[Label, float]:
    """Parse {label: p}, [(label, p), ...] or [{"label": label, "prob": p}, ...]."""
    chances = {}
    for pair in cell.items() if isinstance(cell, dict) else cell:
        if isinstance(pair, dict):
            fields = {key.lower(): value for key, value in pair.items()}
            pair = [fields[k] for k in _LABEL_KEYS + _SCORE_KEYS if k in fields]
        label, chance = pair
        chances[_label_of(str(label))] = float(chance)
    return chances
