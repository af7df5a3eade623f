"""What each goal asked for and what was reached, in words and as a table."""

import math

from driftcal.evaluate.goals import GoalResult
from driftcal.metrics.thresholds import Goal, Performance
from driftcal.report import words
from driftcal.report.words import Cell, percent


def asked(name: str, goal: Goal) -> str:
    """As in "Goal accept: precision of at least 90%, with 95% confidence"."""
    named = "" if name == goal.measure else f" {name}"
    return f"Goal{named}: {goal}, with {100 * goal.confidence:.6g}% confidence"


def reached(result: GoalResult) -> str:
    """A sentence for each decision rule."""
    goal, rows = result.goal, f"{result.n_rows:,} scored rows"
    moving = f"calibrated forecasts {_outcome(goal, result.calibrated)}."
    if result.fixed is None:
        return f"On all {rows}, {moving} The log is too short to try a fixed cut-off beside them."
    fixed = (
        "The first fifth of the log gave no fixed cut-off on the raw score that meets the goal."
        if result.fixed_cut == math.inf
        else f"A fixed cut-off of {words.number(result.fixed_cut or 0.0)} on the raw score "
        f"{_outcome(goal, result.fixed)}."
    )
    return f"On the last {rows}, {moving} {fixed}"


def table(result: GoalResult) -> list[list[str | Cell]]:
    """All four measures, for each decision rule."""
    ways = {"Calibrated forecasts": result.calibrated, "Raw score, fixed cut-off": result.fixed}
    return [
        [name, *(Cell(percent(e.value), words.span(e, words.points) * (e.value >= 0)) for e in way)]
        for name, way in ways.items()
        if way
    ]


def _outcome(goal: Goal, got: Performance) -> str:
    if not got.alert_rate.value:
        return "never called for action"
    own, acting = getattr(got, goal.measure), f"acting on {percent(got.alert_rate.value)} of rows"
    if math.isnan(own.value):
        return f"could not be judged, {acting}"
    sign = 1 if goal.is_floor else -1
    is_met = [sign * end >= sign * goal.target for end in own]
    verb = (
        "met it" if is_met[0] else "missed it, perhaps by chance," if any(is_met) else "missed it"
    )
    cost = acting if goal.measure != "alert_rate" else f"with {percent(got.recall.value)} recall"
    return f"{verb} at {percent(own.value)} ({words.span(own, words.points)}), {cost}"
