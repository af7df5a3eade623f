"""`driftcal replay`."""

from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from driftcal.cli import display, options, settings
from driftcal.cli.options import column, place
from driftcal.evaluate.decisions import Costs
from driftcal.evaluate.replaying.methods import NAMES
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan, Unreported
from driftcal.tables.columns import Columns, DateOrder, ForecastRule, OutcomeRule, TimeUnit

_Name = str | None
_Names = list[str] | None
_Number = float | None


def _label(flag: str, help: str) -> object:
    return Option(flag, metavar="LABEL", help=f"Repeatable: {help}")


def _share(help: str) -> object:
    return Option(metavar="SHARE", help=help)


def replay(
    file: options.LogFile,
    score: Annotated[list[str], column("The model's scores; repeat it for one column per class.")],
    outcome: Annotated[
        _Names, column("The outcome, blank while pending; repeat it for one-hot columns.")
    ] = None,
    predicted: Annotated[
        _Name, column("The predicted label. The outcome is then whether it equals --outcome.")
    ] = None,
    outcomes: options.Outcomes = None,
    id: Annotated[_Name, column("The id that joins an outcome to its forecast.")] = None,
    outcome_id: Annotated[_Name, column("The id in --outcomes, if its name differs.")] = None,
    time: Annotated[_Name, column("When each forecast was made. Sorts the log.")] = None,
    weight: Annotated[_Name, column("Frequency weight: how many rows each row counts as.")] = None,
    method: Annotated[
        _Names, Option(metavar="NAME", help=f"Repeatable: {', '.join(NAMES)}.  [default: auto]")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help=f"Rows forecast between updates.  [default: {DEFAULT_BATCH_SIZE}; with --id, "
            "a 10,000th of the log if that is more]",
        ),
    ] = None,
    delay: Annotated[
        int, Option(metavar="ROWS", min=0, help="Rows between a batch and its outcomes.")
    ] = 0,
    outcome_time: Annotated[_Name, column("When each outcome became known.")] = None,
    window: settings.Window = None,
    expect_late: settings.ExpectLate = None,
    unreported: Annotated[Unreported, Option(help=settings.UNREPORTED)] = "ignore",
    as_of: options.AsOf = None,
    keep_rate: Annotated[float, _share("The share of negatives kept in the training data.")] = 1.0,
    segment: options.Segment = None,
    model: options.Model = None,
    context: Annotated[_Names, column("Repeatable: a categorical feature to adjust by.")] = None,
    number: Annotated[_Names, column("Repeatable: a numeric feature to adjust by.")] = None,
    watch: settings.Watch = None,
    odds_within: settings.OddsWithin = None,
    row_window: Annotated[_Name, column("Each row's own window, in seconds or as in 3d.")] = None,
    observed: Annotated[_Name, column("False where a decision hid the outcome.")] = None,
    propensity: Annotated[_Name, column("The probability that the outcome was observed.")] = None,
    sampling_weight: Annotated[_Name, column("1 / the probability that a row was logged.")] = None,
    cost_fp: Annotated[_Number, Option(metavar="COST", help="A false positive's cost.")] = None,
    cost_fn: Annotated[
        _Number, Option(metavar="COST", help="A false negative's cost. Give both to see savings.")
    ] = None,
    precision: Annotated[_Number, _share("Find a cut-off with at least this precision.")] = None,
    recall: Annotated[_Number, _share("Find a cut-off with at least this recall.")] = None,
    false_positive_rate: Annotated[
        _Number, _share("Find a cut-off with at most this false positive rate.")
    ] = None,
    alert_rate: Annotated[_Number, _share("Find a cut-off that flags at most this share.")] = None,
    confidence: Annotated[_Number, _share("Each goal's confidence level.  [default: 0.95]")] = None,
    goal: settings.Goals = None,
    logits: options.Logits = False,
    percent: options.Percent = False,
    log_probs: options.LogProbs = False,
    positive: Annotated[_Names, _label("--positive", "a label of the positive class.")] = None,
    negative: Annotated[_Names, _label("--negative", "a label of the negative class.")] = None,
    classes: Annotated[_Names, _label("--class", "the label of each --score, in order.")] = None,
    ignore_label: Annotated[_Names, _label("--ignore-label", "skip rows with this label.")] = None,
    date_order: Annotated[
        DateOrder | None, Option(help="The order of day, month and year in dates like 01/02/2024.")
    ] = None,
    time_unit: Annotated[
        TimeUnit | None, Option(help="The unit of times that are numbers.  [default: s]")
    ] = None,
    repeated_forecasts: Annotated[
        ForecastRule | None, Option(help="Which forecasts of one id count.  [default: first]")
    ] = None,
    repeated_outcomes: Annotated[
        OutcomeRule | None, Option(help="Which outcome of one id counts.  [default: first]")
    ] = None,
    encoding: options.Encoding = "utf-8",
    out: Annotated[Any, place("FILE", "Write the input's rows with their forecasts.")] = None,
    out_column: options.OutColumn = "calibrated",
    save: Annotated[Any, place("STATE", "Save the calibrator at the end of the log.")] = None,
    report: Annotated[Any, place("PAGE", "Write a one-page HTML report.")] = None,
    publish: options.Publish = None,
    dialect: options.Dialect = "duckdb",
    as_json: options.AsJson = False,
) -> None:
    """Back-test calibration on a log of scores and outcomes.

    Every forecast is made before its outcome is known. --out, --save, --report and --publish use
    the first method.
    """
    flags = locals() | {
        "scale": options.scale_of(logits, percent, log_probs),
        "encoding": None if encoding == "utf-8" else encoding,
    }
    from driftcal.cli import summary
    from driftcal.tables.backtest import Backtest
    from driftcal.tables.database import Database
    from driftcal.tables.files.output import Output
    from driftcal.tables.publishing import publish_map

    targets = precision, recall, false_positive_rate, alert_rate
    plan = Plan(
        delay=delay,
        window=settings.seconds_of(window),
        unreported=unreported,
        keep_rate=keep_rate,
        costs=Costs.of(cost_fp, cost_fn),
        expect_late=bool(expect_late),
        watch=watch or (),
        odds_within=odds_within,
        goals=settings.goals_of(goal, *targets, confidence=confidence),
    )
    # The fields of `Columns` have the names of the flags that set them.
    columns = Columns.of(**{field.name: flags.get(field.name) for field in fields(Columns)})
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
            with display.progress("Replaying", backtest.profile.n_rows) as advance:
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
