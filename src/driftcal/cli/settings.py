"""The flags that set a stream's window, watched columns, limits and goals."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

from typer import Option

from driftcal.live.times import as_duration
from driftcal.metrics.thresholds import MEASURES


class Unreported(StrEnum):
    """What a forecast becomes when its window closes with no outcome."""

    ignore = "ignore"
    negative = "negative"


Window = Annotated[
    str | None,
    Option(metavar="TIME", help="How long an outcome is awaited, as in 90s, 15m, 72h or 400d."),
]
Watch = Annotated[
    list[str] | None,
    Option(metavar="COL", help="Repeatable: it gets findings, and never changes a forecast."),
]
OddsWithin = Annotated[
    tuple[float, float] | None,
    Option(metavar="LOW HIGH", help="The least and the most factor on a score's odds."),
]
ExpectLate = Annotated[
    bool | None, Option(help="The window defines the outcome, so later reports are no fault.")
]
Goals = Annotated[
    list[str] | None,
    Option(metavar="NAME:GOAL", help="Repeatable, as in accept:precision=0.9,confidence=0.95."),
]
Target = Annotated[
    float | None, Option(metavar="SHARE", help="A goal for decisions, named after its flag.")
]
Reason = Annotated[str | None, Option(metavar="TEXT", help="Why, for the audit trail.")]


def seconds_of(window: str | None) -> float | None:
    """A bare number is refused, since it may be meant as days."""
    if window and window.replace(".", "").isdigit():
        raise ValueError(f"--window {window} needs a unit: s, m, h or d, as in {window}m")
    return None if window is None else as_duration(window).total_seconds()


def pairs_of(texts: Sequence[str] | None, what: str, form: str = "COL=VALUE") -> dict[str, str]:
    """Each text split at its first equals sign, and trimmed as a table's cells are."""
    pairs = {}
    for text in texts or ():
        name, sign, value = (part.strip() for part in text.partition("="))
        if not (name and sign):
            raise ValueError(f"{what} has {text!r}: write it as {form}")
        if name in pairs:
            raise ValueError(f"{what} names {name!r} twice")
        pairs[name] = value
    return pairs


def goals_of(
    named: Sequence[str] | None, *targets: float | None, confidence: float | None = None
) -> dict[str, dict[str, float]]:
    """From each `--goal`, and from a target or None for each of the measures."""
    goals = {m: {m: t} for m, t in zip(MEASURES, targets, strict=False) if t is not None}
    for text in named or ():
        name, _, rest = text.partition(":")
        if name in goals:
            raise ValueError(f"there are two goals named {name!r}")
        try:
            given = pairs_of(rest.split(","), "--goal")
            goals[name] = {key.replace("-", "_"): float(value) for key, value in given.items()}
        except ValueError:
            raise ValueError(
                f"--goal is {text!r}: write it like accept:precision=0.9,confidence=0.95"
            ) from None
    if confidence is None:
        return goals
    if not goals:
        raise ValueError("--confidence needs a goal, such as --precision 0.9")
    return {name: {"confidence": confidence} | goal for name, goal in goals.items()}
