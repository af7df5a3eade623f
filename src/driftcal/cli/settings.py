"""The flags that set a stream's window, watched columns, limits and goals."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from driftcal.cli.options import column
from driftcal.live.times import as_duration
from driftcal.metrics.thresholds import MEASURES

UNREPORTED = "How to treat a forecast whose window closes with no outcome."

Window = Annotated[
    str | None,
    Option(metavar="TIME", help="How long to wait for an outcome, as in 90s, 15m, 72h or 400d."),
]
Watch = Annotated[
    list[str] | None, column("Repeatable: monitor this column, but never adjust forecasts by it.")
]
OddsWithin = Annotated[
    tuple[float, float] | None,
    Option(
        metavar="LOW HIGH",
        help="Keep a forecast's odds within these multiples of the score's. 0 inf sets no limit.",
    ),
]
ExpectLate = Annotated[
    bool | None, Option(help="Outcomes after the window do not count, and are not a feed problem.")
]
Goals = Annotated[
    list[str] | None,
    Option(
        metavar="NAME:GOAL",
        help="Repeatable: a target for a cut-off, as in accept:precision=0.9,confidence=0.95.",
    ),
]
Reason = Annotated[str | None, Option(metavar="TEXT", help="A note for the audit trail.")]


def seconds_of(window: str | None) -> float | None:
    """Parse `--window`. A bare number is refused, since its unit is unclear."""
    if window and window.replace(".", "").isdigit():
        raise ValueError(f"--window {window} needs a unit: s, m, h or d, as in {window}m")
    return None if window is None else as_duration(window).total_seconds()


def pairs_of(texts: Sequence[str] | None, what: str, form: str = "COL=VALUE") -> dict[str, str]:
    """Parse NAME=VALUE arguments, trimming both sides."""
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
    """Parse each `--goal`, and add a goal for each of `MEASURES` that has a target."""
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
