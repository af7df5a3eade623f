"""The arguments that several commands share, and their checks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from driftcal.core.calibrator import Calibrator
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.state.atomic import replacing
from driftcal.core.state.remote import Place, is_same_file, locate
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import ScoreScale
from driftcal.tables.saved_state import SavedState, load_saved


def _place(text: str) -> Place:
    try:
        return locate(text)
    except ValueError as error:  # Typer would print the URL, which may hold a secret.
        raise BadParameter(str(error)) from None


def column(help: str) -> Any:
    """An option that takes a column's name."""
    return Option(metavar="COL", help=help)


def place(metavar: str, help: str) -> Any:
    """An option that takes a path or a URL."""
    return Option(metavar=metavar, help=help, parser=_place)


LogFile = Annotated[
    Any,
    Argument(
        metavar="FILE",
        help="A table in CSV, TSV, Parquet or JSON Lines: a file, a folder, a quoted glob pattern "
        "or a Delta table, local or in object storage.",
        parser=_place,
    ),
]
Outcomes = Annotated[Any, place("FILE", "A second table that holds the outcomes.")]
Out = Annotated[Any, place("FILE", "Write to this file instead of stdout.")]
AsOf = Annotated[
    str | None,
    Option(metavar="TIME", help="Use only what was known before this date, or time in seconds."),
]
Publish = Annotated[Any, place("FOLDER", "Add a numbered map to this folder, as JSON and SQL.")]
Engine = Literal["duckdb", "postgres", "sqlite", "spark", "bigquery", "snowflake"]
Dialect = Annotated[Engine, Option(help="The engine to write SQL for.")]
StateFile = Annotated[
    Any, Argument(metavar="STATE", help="A saved state or a JSON map.", parser=_place)
]
Lasting = Annotated[
    bool,
    Option("--lasting", help="Leave out transient effects, for a map that is rarely replaced."),
]
Logits = Annotated[bool, Option("--logits", help="The scores are logits or margins.")]
LogProbs = Annotated[
    bool, Option("--log-probs", help="The scores are natural logarithms of probabilities.")
]
Percent = Annotated[bool, Option("--percent", help="The scores are percentages.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of text files.")]
Segment = Annotated[str | None, column("Each row's segment, which gets its own correction.")]
Model = Annotated[str | None, column("The model version that scored each row.")]
OutColumn = Annotated[str, Option(metavar="NAME", help="The name of the forecasts' column.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class Command(TyperCommand):
    """A command that refuses a repeated single-valued flag, instead of using the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                hint = ". For more columns, use --context" * (flag.name == "segment")
                ctx.fail(f"{flag.opts[0]} is given {count} times, but cannot repeat{hint}.")
        return super().parse_args(ctx, args)


def load_forecaster(state: Place, lasting: bool) -> SavedState:
    """Load a calibrator or a map, and check that it supports `--lasting` if that was given."""
    saved = load_saved(state)
    if lasting and not isinstance(saved.content, LiveCalibrator):
        raise ValueError(
            f"--lasting needs a state from a replay with a window, which {state} is not"
        )
    if not isinstance(saved.content, Calibrator | FrozenMap | LiveCalibrator):
        kind = type(saved.content).__name__
        raise ValueError(f"{state} holds a {kind}, which makes no forecasts")
    return saved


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
    """Yield a temporary file for each output, and move them into place if the block succeeds."""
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
