"""Reading outcomes: binary, fractional, labelled, multiclass or one-hot."""

import math
import os
import re
import string
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from driftcal.core.types import Floats
from driftcal.tables.messages import quoted, warn
from driftcal.tables.values.cells import BLANKS, Cells, Mask

_PENDING = (*BLANKS, "nan", "n/a", "#n/a", "<na>", "none", r"\n")  # In lower case.
_BOOLEANS = {"false": 0.0, "true": 1.0}
_NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
_OR_IGNORE = ", or leave its rows out with --ignore-label"

Label = str | float


def label_of(text: str) -> Label:
    """A label's canonical form: "Yes" equals "yes ", and "1" equals "1.0" and "TRUE"."""
    word = unicodedata.normalize("NFKC", text).strip().casefold().replace("\u2212", "-")
    return float(word.replace(",", ".")) if _NUMBER.fullmatch(word) else _BOOLEANS.get(word, word)


class OutcomeReader(ABC):
    """Turns an outcome column into numbers, with NaN while an outcome is pending."""

    def read(self, cells: Cells) -> Floats:
        """Each cell's outcome. An unrecognised label raises an error."""
        texts, codes = cells.distinct()
        outcomes = np.empty(len(texts))
        for code, text in enumerate(texts):
            outcome = self._outcome(label_of(text))
            if outcome is None:
                cells.refuse(int((codes == code).argmax()), self._advice())
            outcomes[code] = outcome
        return outcomes[codes]

    @property
    def negatives(self) -> list[str]:
        """The negative labels, if outcomes are named labels."""
        return []

    def emit_warnings(self) -> None:  # noqa: B027
        """After the last row, warn if the labels given were probably mistaken."""

    @abstractmethod
    def _outcome(self, label: Label) -> float | None: ...

    @abstractmethod
    def _advice(self) -> str: ...


class Fractions(OutcomeReader):
    """Binary outcomes written as numbers from 0 to 1, or as true and false."""

    def _outcome(self, label: Label) -> float | None:
        if isinstance(label, str):
            return math.nan if label in _PENDING else None
        return label if 0 <= label <= 1 else None

    def _advice(self) -> str:
        return (
            "an outcome must be 0 or 1, true or false, a fraction between, or blank while pending; "
            "for other labels, name the positive class with --positive LABEL" + _OR_IGNORE
        )


class NamedPositives(OutcomeReader):
    """Binary outcomes whose positive labels the user names.

    Unless the negative labels are named too, only one is allowed, so that a typo is not counted as
    a negative.
    """

    def __init__(self, positives: Sequence[str], negatives: Sequence[str]) -> None:
        self._positives = set(map(label_of, positives))
        self._negatives = set(map(label_of, negatives))
        if self._positives & self._negatives:
            raise ValueError("a label cannot be both --positive and --negative")
        self._unseen = {label_of(text): text for text in positives}

    @property
    def negatives(self) -> list[str]:
        return sorted(map(str, self._negatives))

    def _outcome(self, label: Label) -> float | None:
        if label in self._positives:
            self._unseen.pop(label, None)
            return 1.0
        if label in _PENDING and label not in self._negatives:
            return math.nan
        self._negatives = self._negatives or {label}
        return 0.0 if label in self._negatives else None

    def _advice(self) -> str:
        positives = _listed(sorted(self._positives, key=str))
        negatives = _listed(sorted(self._negatives, key=str))
        typo = "".join(
            f"no outcome so far is {text!r}: check it; " for text in self._unseen.values()
        )
        return (
            f"it is neither the positive label ({positives}) nor the negative one ({negatives}); "
            f"{typo}if there are more, name each with --positive or --negative{_OR_IGNORE}"
        )

    def emit_warnings(self) -> None:
        for text in self._unseen.values():
            warn(f"no outcome is {text!r}, which --positive names")


class Classes(OutcomeReader):
    """Multiclass outcomes: the labels given, or score columns' names, suffixes or positions."""

    def __init__(self, labels: Sequence[str], columns: Sequence[str]) -> None:
        if labels and not len(set(map(label_of, labels))) == len(labels) == len(columns):
            raise ValueError(
                f"give one different --class for each of the {len(columns)} --score columns"
            )
        self._labels = list(map(label_of, labels or _short_names(columns)))
        self._classes = {label: float(k) for k, label in enumerate(self._labels)}
        if labels:
            return
        self._classes |= {label_of(column): k for k, column in enumerate(columns)}
        # A number is a position, from 0, only if no name gives numbers another meaning.
        if all(isinstance(label, str) or label == k for label, k in self._classes.items()):
            self._labels = [float(k) for k in range(len(columns))]
            self._classes |= {label: k for k, label in enumerate(self._labels)}

    def _outcome(self, label: Label) -> float | None:
        return self._classes.get(label, math.nan if label in _PENDING else None)

    def _advice(self) -> str:
        return (
            f"the classes are {_listed(self._labels)}, in the order of the --score columns; "
            "for other labels, give each column's with --class LABEL" + _OR_IGNORE
        )


def _short_names(columns: Sequence[str]) -> list[str]:
    """The part of each name that distinguishes it from the others.

    >>> _short_names(["p_cat", "p_cow"]), _short_names(["z[10]", "z[1]"])
    (['cat', 'cow'], ['10', '1'])
    """
    shared = os.path.commonprefix(list(columns))  # noqa: RUF071
    if len({re.sub(r"\d+", "0", column) for column in columns}) == 1:
        prefix = shared.rstrip(string.digits)
        return [re.sub(r"\D*$", "", column.removeprefix(prefix)) for column in columns]
    prefix = re.sub(r"[^\W_]*$", "", shared)
    return [column.removeprefix(prefix) for column in columns]


def is_among(cells: Cells, labels: Collection[Label]) -> Mask:
    """Which cells hold one of these labels."""
    texts, codes = cells.distinct()
    return np.array([label_of(text) in labels for text in texts])[codes]


def agreement(actual: Cells, predicted: Cells) -> Floats:
    """1 where two columns hold the same label, 0 where they differ, and NaN while pending."""
    numbers: dict[Label, float] = dict.fromkeys(_PENDING, math.nan)
    sides = []
    for cells in (actual, predicted):
        texts, codes = cells.distinct()
        sides.append(
            np.array([numbers.setdefault(label_of(t), len(numbers)) for t in texts])[codes]
        )
    is_pending = np.isnan(sides[0])
    predicted.require(is_pending | ~np.isnan(sides[1]), "a row with an outcome needs a prediction")
    return np.where(is_pending, np.nan, sides[0] == sides[1])


def one_hot(columns: Sequence[Cells], scores: Sequence[str]) -> Floats:
    """The index of the column that holds the 1. Columns are matched to scores by name or order."""
    own, theirs = ([*map(label_of, _short_names(n))] for n in ([c.column for c in columns], scores))
    if len(set(own)) == len(own) and set(own) == set(theirs):
        columns = [columns[own.index(label)] for label in theirs]
    table = np.column_stack([Fractions().read(cells) for cells in columns])
    is_pending = ~(table > 0).any(axis=1)  # A row with no 1 is pending.
    is_one = ((table == 1).sum(axis=1) == 1) & ((table > 0).sum(axis=1) == 1)
    columns[0].require(is_pending | is_one, "just one of a row's --outcome columns must be 1")
    return np.where(is_pending, np.nan, (table == 1).argmax(axis=1))


def outcome_reader(
    columns: Sequence[str],
    positives: Sequence[str],
    negatives: Sequence[str],
    classes: Sequence[str],
) -> OutcomeReader:
    """The reader for these score columns and the labels that the user named."""
    if len(columns) > 1:
        if positives or negatives:
            raise ValueError("with several --score columns, name their labels with --class")
        return Classes(classes, columns)
    if classes or (negatives and not positives):
        raise ValueError("with one --score column, name the positive label with --positive")
    return NamedPositives(positives, negatives) if positives else Fractions()


def _listed(labels: Sequence[Label]) -> str:
    shown = [quoted(label) if isinstance(label, str) else f"{label:g}" for label in labels]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:3], "...", shown[-1]])
