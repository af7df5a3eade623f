"""`Finding`, and the phrases that the texts of all findings share."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from driftcal.live.status import _Record
from driftcal.metrics import Estimate

About = Literal["scores", "forecasts", "feed"]

CLASS = "class"
"""The key of a class in `where`."""

MAX_ENDED = 50
"""How many ended findings of each source are kept."""

NO_RATIO = Estimate(math.nan)

_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))


@dataclass(frozen=True, eq=False)
class Finding(_Record):
    """A problem that monitoring detected: what, where, how large, since when, and what to do.

    Fields can be read by attribute or by key.

    Attributes:
        about: "scores" for the model, "forecasts" for what is served, or "feed" for the data.
        where: The subgroup: values of "model", "class" or context columns. Empty for all rows.
        ratio: `observed` over `expected`. For scores that moved, the factor on their odds.
        since: When the first affected forecasts were issued, in seconds since 1970.
        until: When the last were; None while the finding is open.
        loss: The log loss that it has cost, summed over events, in nats. 0 if that is not known.
        text: What is wrong.
        advice: What to do.
        kind: A short label that is stable across releases, such as "too low".
        observed: The number of positives, of cases of a class, or for the feed of reports.
        expected: The number that was expected. Both are None where nothing was counted.
        cost: Their difference times the cost of a false negative, if costs were given.
        from_start: Whether it has been present since the first forecast.
    """

    about: About
    where: dict[str, str]
    ratio: Estimate
    since: float
    until: float | None
    loss: float
    text: str
    advice: str
    kind: str
    _: KW_ONLY
    observed: float | None = None
    expected: float | None = None
    cost: float | None = None
    from_start: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values that `json.dumps` takes. An unknown number is None."""
        ratio = {k: v if math.isfinite(v) else None for k, v in self.ratio._asdict().items()}
        return {**self, "where": dict(self.where), "ratio": ratio}


def in_order(findings: list[Finding]) -> list[Finding]:
    """Open ones first, and then the costliest, and then the latest."""
    return sorted(findings, key=lambda each: (each.until is not None, -each.loss, -each.since))


def renamed(where: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """A `where` with some of its columns under new names."""
    return {names.get(column, column): value for column, value in where.items()}


def with_place(finding: Finding, where: dict[str, str], shown: Mapping[str, str]) -> Finding:
    """A finding with a new `where`, and with `shown` as the subgroup in its text."""
    old, new = place_in_words(finding.where), place_in_words(shown)
    return replace(finding, where=where, text=finding.text.replace(old, new, bool(old)))


def in_words(seconds: float) -> str:
    """A duration.

    >>> in_words(5 * 3600), in_words(90)
    ('5 hours', '90 seconds')
    """
    unit, size = next(((u, s) for u, s in _UNITS if seconds >= 2 * s), ("seconds", 1))
    return f"{seconds / size:,.0f} {unit}" if seconds >= 2 else f"{seconds:.2g} {unit}"


def times_in_words(ratio: float) -> str:
    """A ratio or its inverse, whichever is above 1."""
    factor = max(ratio, 1 / ratio)
    return f"{factor:,.{2 if factor < 1.995 else 1 if factor < 9.95 else 0}f} times"


def off_by(ratio: float) -> str:
    """Observed over expected, as the forecasts' error. Every error is worded by this.

    >>> off_by(1.94), off_by(0.4)
    ('1.94 times too low', '2.5 times too high')
    """
    size = times_in_words(ratio) if 1e-4 < ratio < 1e4 else "far"
    return f"{size} too {'low' if ratio > 1 else 'high'}"


def place_in_words(where: Mapping[str, str]) -> str:
    """As in " for class 2 where country is FR". Empty for all rows."""
    values = [f"{name} is {value or 'missing'}" for name, value in where.items() if name != CLASS]
    place = f" where {' and '.join(values)}" if values else ""
    return f" for class {where[CLASS]}{place}" if CLASS in where else place
