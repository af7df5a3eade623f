"""`driftcal replay`."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from driftcal.cli import display, options, settings
from driftcal.cli.settings import Unreported
from driftcal.evaluate.decisions import Costs
from driftcal.evaluate.replaying.methods import NAMES
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan
from driftcal.tables.columns import Columns, ForecastRule, OutcomeRule, TimeUnit


class DateOrder(StrEnum):
    """The order of day, month and year."""

    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


def _column(help: str) -> object:
    return Option(metavar="COL", help=help)


def _labels(flag: str, help: str) -> object:
    return Option(flag, metavar="LABEL", help=help)


def replay(
    file: options.LogFile,
    score: Annotated[list[str], _column("The model's scores. Repeat it for a column a class.")],
    outcome: Annotated[
        list[str] | None, _column("What happened; a blank is pending. Repeat it if one-hot.")
    ] = None,
    predicted: Annotated[
        str | None, _column("The predicted label: the outcome is whether --outcome agrees with it.")
    ] = None,
    outcomes: options.Outcomes = None,
    id: Annotated[str | None, _column("What joins an outcome to its forecast.")] = None,
    outcome_id: Annotated[str | None, _column("The id in --outcomes, if its name differs.")] = None,
    time: Annotated[str | None, _column("When each forecast was made; sorts the log.")] = None,
    weight: Annotated[str | None, _column("How many rows each row stands for.")] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Repeatable: {', '.join(NAMES)}.  [default: auto]"),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help=f"Rows forecast between one lesson and the next.  [default: {DEFAULT_BATCH_SIZE}]",
        ),
    ] = None,
    delay: Annotated[
        int,
        Option(metavar="ROWS", min=0, help="Rows that pass before a batch's outcomes are known."),
    ] = 0,
    outcome_time: Annotated[str | None, _column("When each outcome became known.")] = None,
    window: settings.Window = None,
    expect_late: settings.ExpectLate = None,
    unreported: Annotated[
        Unreported, Option(help="What no outcome within the window means.")
    ] = Unreported.ignore,
    as_of: options.AsOf = None,
    keep_rate: Annotated[
        float, Option(metavar="SHARE", help="The share of negatives that training kept.")
    ] = 1.0,
    segment: options.Segment = None,
    model: options.Model = None,
    context: options.Context = None,
    number: options.Number = None,
    watch: settings.Watch = None,
    odds_within: settings.OddsWithin = None,
    row_window: Annotated[
        str | None, _column("Each row's own window: seconds, or as in 3d.")
    ] = None,
    observed: Annotated[
        str | None, _column("False where a decision, such as a block, hid the outcome.")
    ] = None,
    propensity: Annotated[str | None, _column("The chance that the row was observed.")] = None,
    sampling_weight: Annotated[
        str | None, _column("1 over the chance that the row was kept in the log.")
    ] = None,
    cost_fp: Annotated[
        float | None, Option(metavar="COST", help="What acting on a negative costs.")
    ] = None,
    cost_fn: Annotated[
        float | None,
        Option(metavar="COST", help="What missing a positive costs. With both, it counts savings."),
    ] = None,
    precision: settings.Target = None,
    recall: settings.Target = None,
    false_positive_rate: settings.Target = None,
    alert_rate: settings.Target = None,
    confidence: Annotated[
        float | None, Option(metavar="SHARE", help="That each goal is met.  [default: 0.95]")
    ] = None,
    goal: settings.Goals = None,
    logits: options.Logits = False,
    percent: options.Percent = False,
    log_probs: options.LogProbs = False,
    positive: Annotated[list[str] | None, _labels("--positive", "The positive outcome.")] = None,
    negative: Annotated[
        list[str] | None, _labels("--negative", "Each negative outcome, if there are several.")
    ] = None,
    classes: Annotated[
        list[str] | None, _labels("--class", "The outcome that each --score stands for, in order.")
    ] = None,
    ignore_label: Annotated[
        list[str] | None, _labels("--ignore-label", "Leave out rows with this outcome, as padding.")
    ] = None,
    date_order: Annotated[
        DateOrder | None, Option(help="How to read dates such as 01/02/2024.")
    ] = None,
    time_unit: Annotated[
        TimeUnit | None, Option(help="The unit of times that are numbers.  [default: s]")
    ] = None,
    repeated_forecasts: Annotated[
        ForecastRule | None, Option(help="Which of an id's forecasts count.  [default: first]")
    ] = None,
    repeated_outcomes: Annotated[
        OutcomeRule | None, Option(help="Which of an id's outcomes counts.  [default: first]")
    ] = None,
    encoding: options.Encoding = "utf-8",
    out: Annotated[Any, options.place("FILE", "Write the rows with their forecasts.")] = None,
    out_column: options.OutColumn = "calibrated",
    save: Annotated[Any, options.place("STATE", "Save the calibrator as it ends.")] = None,
    report: Annotated[Any, options.place("PAGE", "Write a one-page HTML report.")] = None,
    publish: options.Publish = None,
    dialect: options.Dialect = "duckdb",
    as_json: options.AsJson = False,
) -> None:
    """Show how much calibration would have helped on a log.

    Every forecast is made before its outcome is known. --out, --save, --report and --publish use
    the first method.
    """
    from driftcal.cli import summary
    from driftcal.tables.backtest import Backtest
    from driftcal.tables.database import Database
    from driftcal.tables.files.output import Output
    from driftcal.tables.publishing import publish_map

    targets = precision, recall, false_positive_rate, alert_rate
    plan = Plan(
        delay=delay,
        window=settings.seconds_of(window),
        unreported=unreported.value,
        keep_rate=keep_rate,
        costs=Costs.of(cost_fp, cost_fn),
        expect_late=bool(expect_late),
        watch=watch or (),
        odds_within=odds_within,
        goals=settings.goals_of(goal, *targets, confidence=confidence),
    )
    columns = Columns.of(
        score=score,
        scale=options.scale_of(logits, percent, log_probs),
        segment=segment,
        model=model,
        context=context,
        number=number,
        row_window=row_window,
        observed=observed,
        propensity=propensity,
        sampling_weight=sampling_weight,
        id=id,
        time=time,
        weight=weight,
        outcome=outcome,
        predicted=predicted,
        outcome_id=outcome_id,
        outcome_time=outcome_time,
        positive=positive,
        negative=negative,
        classes=classes,
        ignore_label=ignore_label,
        date_order=date_order and date_order.value,
        time_unit=time_unit,
        repeated_forecasts=repeated_forecasts,
        repeated_outcomes=repeated_outcomes,
        encoding=None if encoding == "utf-8" else encoding,
    )
    names = [name.lower() for name in method or ["auto"]]
    wanted = {"--out": out, "--save": save, "--report": report}
    with Database() as database:
        backtest = Backtest(database, (file, outcomes), columns, names, plan, batch_size, as_of)
        log = backtest.log
        for flag, path in (wanted | {"--publish": publish}).items():
            if path:
                log.refuse_to_overwrite(path, flag)
        with options.drafts({}, wanted) as drafts:
            output = out and Output(log.forecasts, out, out_column, score)
            with display.progress("Reading") as advance:
                backtest.read(advance)
            engine = backtest.engine
            with display.progress("Replaying", backtest.survey.n_rows) as advance:
                for events, forecasts in backtest.play():
                    advance(len(events))
                    if output:
                        output.add(events.rows, forecasts[engine.record.headline])
            if output:
                with display.progress("Writing"), drafts["--out"].open("wb") as draft:
                    output.write(draft, log.reader.scores.decimal_mark)
            if save:
                backtest.save(drafts["--save"])
                engine.record.is_saved = True
            if report:
                from driftcal.report import write_report

                write_report(backtest.result({}), drafts["--report"])
            if publish:
                headline = engine.calibrators[engine.record.headline]
                publish_map(headline, publish, log.columns, dialect)
    (summary.print_json if as_json else summary.print_summary)(backtest)
