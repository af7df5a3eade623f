"""What `driftcal replay` prints."""

import math
from dataclasses import asdict

from driftcal.cli import display
from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.report import goals
from driftcal.report.decisions import saving
from driftcal.report.findings import clock_of, shown_findings
from driftcal.report.next_steps import next_steps
from driftcal.report.verdict import verdict
from driftcal.report.words import moment
from driftcal.tables.backtest import Backtest

_MAX_STEPS = 2


def print_json(backtest: Backtest) -> None:
    """Print the result as JSON."""
    result, plan = backtest.result({}), backtest.plan  # Forecasts were never kept.
    differences = result.differences if result.n_rows else {}
    judged = verdict(result.record)
    display.print_json(
        {
            "rows": result.n_rows,
            "methods": result.scores if result.n_rows else {},
            "differences": {name: each._asdict() for name, each in differences.items()},
            "pending": result.n_pending,
            "left_out": result.n_left_out,
            "in_doubt": result.record.n_in_outage,
            "skipped": result.n_skipped,
            "ignored": result.n_ignored,
            "join": result.join and asdict(result.join),
            "batch_size": plan.batch_size,
            "delay": plan.delay,
            "window": plan.window_for(backtest.profile),
            "refit_every": backtest.engine.refit_every,
            "alarms": result.record.n_alarms,
            "verdict": f"{judged.headline} {judged.gain}",
            "findings": [finding.to_dict() for finding in result.findings],
            "decisions": result.decisions,
            "goals": result.goals,
        }
    )


def print_summary(backtest: Backtest) -> None:
    """Print the row counts, each method's scores, the verdict, findings and next steps."""
    result = backtest.result({})
    record, scored = result.record, f"{result.n_rows:,} row{'s' * (result.n_rows != 1)} scored"
    counts = {
        "pending": result.n_pending,
        "with an outcome left out as too recent to score fairly": result.n_left_out,
        "left out since the feed may have lost their outcomes": record.n_in_outage,
        "skipped with no score": result.n_skipped,
        "with an ignored label": result.n_ignored,
    }
    print(", ".join([scored, *(f"{count:,} {what}" for what, count in counts.items() if count)]))
    if result.join:
        print(result.join)
    print(", ".join(f"{name} {value}" for name, value in backtest.engine.conditions.items()))
    if result.n_rows:
        print()
        _print_table(record)
        _print_verdict(record)
    elif found := [each for each in record.findings if each.about == "feed"]:
        display.print_findings(found, moment)


def _print_verdict(record: ReplayRecord) -> None:
    judged = verdict(record)
    print(f"\n{judged.headline}")
    for caveat in record.caveats:
        print(caveat)
    print(f"{record.headline}: {judged.gain}")
    if record.decisions:
        print(saving(record.decisions, record.summaries[RAW].weight))
    for name, sums in record.goals.items():
        print(f"{goals.asked(name, sums.goal)}. {goals.reached(sums.result())}")
    if found := shown_findings(record):
        print()
        display.print_findings(found, clock_of(record))
    print("\nNext")
    for step in next_steps(record, judged)[:_MAX_STEPS]:
        print(f"  - {step.text} {step.code}".rstrip())


def _print_table(record: ReplayRecord) -> None:
    """Print each method beside the raw score."""
    table = [["method", "log loss", "Brier", "ECE", "log loss vs raw", "95% interval"]]
    for name, summary in record.summaries.items():
        change = ["", ""]
        if name != RAW:
            value, high, low = (0.0 - cut for cut in compare(record, name).log_loss_cut)
            interval = f"{low:+.2%} to {high:+.2%}" if math.isfinite(low) else "too few rows"
            change = [f"{value:+.2%}", interval]
        scores = (f"{score:#.4g}" for score in (summary.log_loss, summary.brier, summary.ece))
        table.append([name, *scores, *change])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        print("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]).rstrip())
