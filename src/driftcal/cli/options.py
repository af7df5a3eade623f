"""The arguments that several commands share, and their checks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from driftcal.core.state.atomic import replacing
from driftcal.core.state.remote import Place, is_same_file, locate
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import ScoreScale


def _place(text: str) -> Place:
    try:
        return locate(text)
    except ValueError as error:  # Typer would show the text, which may hold a secret, in its place.
        raise BadParameter(str(error)) from None


def place(metavar: str, help: str) -> Any:
    """An option that takes a path or a URL."""
    return Option(metavar=metavar, help=help, parser=_place)


LogFile = Annotated[
    Any,
    Argument(
        metavar="FILE",
        help="A log in CSV, TSV, Parquet or JSON Lines: a file, a folder, a quoted pattern or a "
        "Delta table, here or in object storage.",
        parser=_place,
    ),
]
Outcomes = Annotated[Any, place("FILE", "A second table, of outcomes.")]
Out = Annotated[Any, place("FILE", "Write here, and not to stdout.")]
AsOf = Annotated[
    str | None, Option(metavar="TIME", help="Hide all that was known from this moment on.")
]
Publish = Annotated[Any, place("FOLDER", "Write the numbered map, as JSON and SQL.")]
Engine = Literal["duckdb", "postgres", "sqlite", "spark", "bigquery", "snowflake"]
Dialect = Annotated[Engine, Option(help="SQL: the engine.")]
StateFile = Annotated[
    Any, Argument(metavar="STATE", help="A saved state, or a map.", parser=_place)
]
Lasting = Annotated[
    bool, Option("--lasting", help="Leave out passing effects, for a map that must last.")
]
Logits = Annotated[bool, Option("--logits", help="The scores are logits.")]
LogProbs = Annotated[
    bool, Option("--log-probs", help="The scores are natural logarithms of probabilities.")
]
Percent = Annotated[bool, Option("--percent", help="The scores are percentages.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of a text file.")]
Segment = Annotated[str | None, Option(metavar="COL", help="Each row's segment.")]
Model = Annotated[str | None, Option(metavar="COL", help="The model version that scored each row.")]
Context = Annotated[
    list[str] | None, Option(metavar="COL", help="Repeatable: a category, such as a country.")
]
Number = Annotated[
    list[str] | None, Option(metavar="COL", help="Repeatable: a number, such as an amount.")
]
OutColumn = Annotated[str, Option(metavar="NAME", help="What to call the column of forecasts.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class Command(TyperCommand):
    """Refuses a second value for a flag that takes one, where the last would win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Count the flags first."""
        for flag, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                hint = ". For more columns, use --context" * (flag.name == "segment")
                ctx.fail(f"{flag.opts[0]} is given {count} times, but cannot repeat{hint}.")
        return super().parse_args(ctx, args)


def check_lasting(lasting: bool, saved: object, state: Place) -> None:
    """Only a live calibrator tells passing effects from lasting ones."""
    if lasting and not isinstance(saved, LiveCalibrator):
        raise ValueError(
            f"--lasting needs a state from a replay with a window, which {state} is not"
        )


def scale_of(logits: bool, percent: bool, log_probs: bool) -> ScoreScale | None:
    """The scale that the flags declare, if any."""
    flags: dict[ScoreScale, bool] = {"logits": logits, "percent": percent, "log-probs": log_probs}
    given = [scale for scale, is_given in flags.items() if is_given]
    if len(given) > 1:
        raise ValueError(f"scores cannot be both --{given[0]} and --{given[1]}")
    return next(iter(given), None)


@contextmanager
def drafts(
    inputs: Mapping[str, Place], outputs: Mapping[str, Place | None]
) -> Iterator[dict[str, Path]]:
    """A draft for each output that was asked for. They all take their places, or none does."""
    taken = dict(inputs)
    with ExitStack() as stack:
        found = {}
        for flag, path in outputs.items():
            if path is None:
                continue
            for other, other_path in taken.items():
                if is_same_file(path, other_path):
                    raise ValueError(f"{flag} {path} would overwrite {other}: choose another name")
            taken[f"the {flag} file"], found[flag] = path, stack.enter_context(replacing(path))
        yield found
