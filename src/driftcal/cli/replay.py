"""`driftcal replay`."""

import warnings
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from driftcal.cli import display, options
from driftcal.cli.saved import Source, save_with_source
from driftcal.evaluate.record import RAW
from driftcal.evaluate.replaying.engine import Replay
from driftcal.evaluate.replaying.methods import NAMES, methods_named
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan
from driftcal.evaluate.replaying.replay import ReplayResult
from driftcal.live.clock import as_duration

if TYPE_CHECKING:
    from driftcal.cli.files.log import LogReader


class Unreported(StrEnum):
    """What a forecast becomes when its window closes with no outcome."""

    ignore = "ignore"
    negative = "negative"


class DateOrder(StrEnum):
    """The order of day, month and year."""

    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


def _column(help: str) -> object:
    return Option(metavar="COL", help=help)


def _labels(flag: str, help: str) -> object:
    return Option(flag, metavar="LABEL", help=help)


def _path(metavar: str, help: str) -> object:
    return Option(metavar=metavar, help=help, readable=False)


def replay(
    file: options.LogFile,
    score: Annotated[list[str], _column("The model's scores. Repeat it for a column a class.")],
    outcome: Annotated[str, _column("What happened. A blank is pending.")],
    time: Annotated[str | None, _column("When each forecast was made; sorts the log.")] = None,
    weight: Annotated[str | None, _column("How many rows each row stands for.")] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Repeatable: {', '.join(NAMES)}.  [default: auto]"),
    ] = None,
    batch_size: Annotated[
        int, Option(metavar="N", min=1, help="Rows forecast between one lesson and the next.")
    ] = DEFAULT_BATCH_SIZE,
    delay: Annotated[
        int,
        Option(metavar="ROWS", min=0, help="Rows that pass before a batch's outcomes are known."),
    ] = 0,
    outcome_time: Annotated[str | None, _column("When each outcome became known.")] = None,
    window: Annotated[
        str | None,
        Option(metavar="TIME", help="How long an outcome is awaited, as in 90s, 15m, 72h or 400d."),
    ] = None,
    unreported: Annotated[
        Unreported, Option(help="What no outcome within the window means.")
    ] = Unreported.ignore,
    keep_rate: Annotated[
        float, Option(metavar="SHARE", help="The share of negatives that training kept.")
    ] = 1.0,
    segment: options.Segment = None,
    model: options.Model = None,
    logits: options.Logits = False,
    percent: options.Percent = False,
    positive: Annotated[list[str] | None, _labels("--positive", "The positive outcome.")] = None,
    negative: Annotated[
        list[str] | None, _labels("--negative", "Each negative outcome, if there are several.")
    ] = None,
    classes: Annotated[
        list[str] | None, _labels("--class", "The outcome that each --score stands for, in order.")
    ] = None,
    date_order: Annotated[
        DateOrder | None, Option(help="How to read dates such as 01/02/2024.")
    ] = None,
    encoding: options.Encoding = "utf-8",
    out: Annotated[Path | None, _path("FILE", "Write the rows with their forecasts.")] = None,
    out_column: options.OutColumn = "calibrated",
    save: Annotated[Path | None, _path("STATE", "Save the calibrator as it ends.")] = None,
    report: Annotated[Path | None, _path("PAGE", "Write a one-page HTML report.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show how much calibration would have helped on a log.

    Every forecast is made before its outcome is known. --out, --save and --report use the first
    method.
    """
    from driftcal.cli.files.log import Columns, LogReader
    from driftcal.cli.files.outcomes import outcome_reader
    from driftcal.cli.files.output import Output
    from driftcal.cli.files.scores import inputs_of

    if time is None and (window or outcome_time):
        raise ValueError("--window and --outcome-time need --time, the time of each forecast")
    if window and window.replace(".", "").isdigit():
        raise ValueError(f"--window {window} needs a unit: s, m, h or d, as in {window}m")
    seconds = None if window is None else as_duration(window).total_seconds()
    plan = Plan(batch_size, delay, seconds, unreported.value, keep_rate)
    source = Source(score, options.scale_of(logits, percent) or "probabilities", segment, model)
    names = [name.lower() for name in method or ["auto"]]
    inputs = inputs_of(source.scale, len(score))
    methods_named(names, inputs)  # A wrong name is refused before a long read.
    log = LogReader(
        file,
        Columns(score, outcome, weight, time, outcome_time, segment, model),
        source.scale,
        encoding,
        outcome_reader(score, positive or [], negative or [], classes or []),
        date_order and date_order.value,
    )
    with ExitStack() as stack:
        wanted = {"--out": out, "--save": save, "--report": report}
        drafts = stack.enter_context(options.drafts({"the log": file}, wanted))
        output = out and stack.enter_context(Output(log.table, out, out_column, score))
        with display.progress("Reading") as advance:
            chunks = stack.enter_context(log.in_time_order(advance))
        if not log.survey.n_rows:
            raise ValueError(f"{file} has no rows with a score")
        engine = Replay(
            methods_named(names, inputs, plan.n_batches(log.survey)),
            plan,
            log.survey,
            (classes or score) if len(score) > 1 else None,
            {
                "log": file.name,
                "score": ", ".join(score),
                "outcome": outcome,
                "time": time,
                "outcome time": outcome_time,
                "weight": weight,
                "segment": segment,
                "model": model,
                "rows without a score": log.n_skipped or None,
            },
        )
        with display.progress("Replaying", log.survey.n_rows) as advance:
            for events, forecasts in engine.run(chunks):
                advance(len(events))
                if output:
                    output.add_forecasts(events.rows, forecasts[engine.record.headline])
        if not engine.record.n_rows:
            raise ValueError(f"no row of {file} has both a score and an outcome in {outcome!r}")
        if not engine.record.summaries[RAW].weight:
            raise ValueError(f"every scored row has a weight of 0 in {weight!r}")
        if output:
            with display.progress("Writing"), drafts["--out"].open("wb") as draft:
                output.write(draft)
        if save:
            save_with_source(engine.calibrators[engine.record.headline], source, drafts["--save"])
        if report:
            from driftcal.report import write_report

            write_report(engine, drafts["--report"])
    if save and plan.is_live(log.survey) and plan.window_for(log.survey) is None:
        warnings.warn(
            f"with no --window, the window in {save} is only a placeholder. It suits apply and "
            "export; for live use, call restart(window=...), give the service ?window=..., or "
            "replay with --time and --window",
            stacklevel=1,
        )
    (_print_json if as_json else _print_summary)(engine, plan, log)


def _print_json(engine: Replay, plan: Plan, log: "LogReader") -> None:
    result = ReplayResult({}, engine.calibrators, engine.record)  # Forecasts were never kept.
    display.print_json(
        {
            "rows": result.n_rows,
            "methods": result.scores,
            "differences": {name: each._asdict() for name, each in result.differences.items()},
            "pending": engine.n_pending,
            "skipped": log.n_skipped,
            "batch_size": plan.batch_size,
            "delay": plan.delay,
            "window": plan.window_for(log.survey),
            "refit_every": engine.refit_every,
            "alarms": engine.record.n_alarms,
        }
    )


def _print_summary(engine: Replay, plan: Plan, log: "LogReader") -> None:
    from driftcal.report.verdict import verdict

    record = engine.record
    counts = {
        "row scored" if record.n_rows == 1 else "rows scored": record.n_rows,
        "pending": engine.n_pending,
        "skipped for want of a score": log.n_skipped,
    }
    print(", ".join(f"{count:,} {what}" for what, count in counts.items() if count))
    print(", ".join(f"{name} {value}" for name, value in engine.conditions.items()), end="\n\n")
    display.print_table(record)
    print(f"\n{record.headline}: {verdict(record).headline}")
