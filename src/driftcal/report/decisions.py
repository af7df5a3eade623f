"""What calibration would have saved, in words and as a table."""

from driftcal.evaluate.decisions import Decisions, best_fixed_policy
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.report import words
from driftcal.report.words import count, percent


def saving(decisions: Decisions, rows: float) -> str:
    """How many of the decisions on so many rows it changes, and what that is worth."""
    rule = f"Acting on forecasts of {percent(decisions.threshold)} or more"
    if not decisions.changed:
        return f"{rule}, calibration changes no decision."
    saved, verb = decisions.saved, "saves"
    if saved.value < 0:
        saved, verb = words.negated(saved), "loses"
    interval = words.span(saved, _amount)
    hedge = "" if saved.low > 0 else ", which may be chance"
    return (
        f"{rule}, calibration changes {count(decisions.changed)} decisions "
        f"({percent(decisions.changed / rows)}), and {verb} {_amount(saved.value)}"
        f"{f' ({interval})' if interval else ''} on a cost of {_amount(decisions.raw.cost)}{hedge}."
    )


def policies(record: ReplayRecord) -> list[list[str]]:
    """For each decision rule: how often it acts, its two kinds of error, and their cost."""
    if not (record.costs and (decisions := record.decisions)):
        return []
    rows = {
        "Raw score": decisions.raw,
        "Calibrated": decisions.calibrated,
        "Raw, best fixed threshold": best_fixed_policy(record.summaries[RAW], record.costs),
    }
    return [[name, *map(_amount, policy)] for name, policy in rows.items()]


def _amount(value: float) -> str:
    value = round(value, 9)
    return "\N{MINUS SIGN}" * (value < 0) + count(abs(value))
