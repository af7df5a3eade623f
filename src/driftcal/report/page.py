"""The one-page report of a replay."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from driftcal.core.state.atomic import replacing
from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics import Estimate, RunningSummary, calibration_slope
from driftcal.report import breakdown, decisions, findings, goals, over_time, plots, words
from driftcal.report.axes import Replayed
from driftcal.report.markup import TEMPLATES, picture
from driftcal.report.next_steps import next_steps
from driftcal.report.verdict import verdict
from driftcal.report.words import Cell, count, error_cell, number, with_span

Table = Sequence[Sequence[str | Cell]]

_MOST_ENDED = 50


def write_report(result: Replayed, path: str | os.PathLike[str]) -> None:
    """Write a replay's result as one self-contained HTML page, atomically."""
    record = result.record
    judged, clock, chosen = verdict(record), findings.clock_of(record), record.decisions
    found = findings.shown_findings(record)
    n_open = sum(each.until is None for each in found)
    page = TEMPLATES.get_template("report.html").render(
        record=record,
        verdict=judged,
        steps=next_steps(record, judged),
        period=_period(record),
        entries=[findings.entry_of(each, clock) for each in found[: n_open + _MOST_ENDED]],
        n_findings=len(found),
        n_open=n_open,
        saving=chosen and decisions.saving(chosen, record.summaries[RAW].weight),
        policies=decisions.policies(record),
        evidence=_evidence(result) if record.summaries[RAW].weight else None,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _evidence(result: Replayed) -> dict[str, Any]:
    record = result.record
    return {
        "figures": _figures(record),
        "reliability": picture(lambda ax: plots.plot_reliability(result, ax=ax), 4.2),
        "map": picture(lambda ax: plots.plot_map(result, ax=ax), 4.2),
        "loss": picture(lambda ax: over_time.plot_loss(result, ax=ax)),
        "ratio": picture(lambda ax: over_time.plot_observed_over_expected(result, ax=ax)),
        "methods": _methods(record),
        "goals": [_goal(record, name) for name in record.goals],
        "rankings": [_ranked(record, each) for each in breakdown.rankings(record)],
    }


def main_figures(summary: RunningSummary, ratio: Estimate) -> list[str | Cell]:
    """The main metrics of raw or calibrated forecasts, given their observed over expected."""
    slope = summary.measure(calibration_slope)
    return [
        error_cell(ratio),
        number(summary.log_loss, 4),
        number(summary.ece, 2),
        with_span(slope),
    ]


def _figures(record: ReplayRecord) -> Table:
    sides = (
        main_figures(record.summaries[name], compare(record, name).observed_over_expected)
        for name in (RAW, record.headline)
    )
    return list(zip(*sides, strict=True))


def _methods(record: ReplayRecord) -> Table:
    table: list[list[str | Cell]] = []
    for method, summary in record.summaries.items():
        rise = words.negated(compare(record, method).log_loss_cut)
        change = Cell(
            "+" * (rise.value > 0) + words.percent(rise.value), words.span(rise, words.points)
        )
        scores = number(summary.brier, 4), number(summary.ece, 2)
        table.append(
            [method, number(summary.log_loss, 4), "" if method == RAW else change, *scores]
        )
    return table


def _ranked(record: ReplayRecord, ranking: breakdown.Ranking) -> dict[str, Any]:
    height = 0.9 + 0.48 * len(ranking.groups)
    return {
        "column": ranking.column,
        "n_values": ranking.n_values,
        "picture": picture(lambda ax: over_time.draw_error_heatmap(ax, record, ranking), height),
        "table": [
            [
                group.name or "missing",
                Cell(count(group.observed), f"{count(group.expected)} expected"),
                *map(error_cell, (group.raw, group.calibrated)),
            ]
            for group in ranking.groups
        ],
    }


def _goal(record: ReplayRecord, name: str) -> dict[str, Any]:
    sums = record.goals[name]
    result, own = sums.result(), sums.goal.measure
    price = "recall" if own in ("alert_rate", "false_positive_rate") else "alert_rate"
    return {
        "asked": goals.asked(name, sums.goal),
        "reached": goals.reached(result),
        "table": goals.table(result),
        "price": price,
        "pictures": [
            picture(partial(over_time.draw_goal, record=record, goal=sums, measure=measure))
            for measure in (own, price)
        ],
    }


def _period(record: ReplayRecord) -> str:
    times = record.timeline.times
    if times is None or times.dtype.kind != "M":
        return ""
    return " to ".join(dict.fromkeys(map(str, times[[0, -1]].astype("M8[D]"))))
