"""Formatting exclusions and audit trail entries, one per line."""

from collections.abc import Mapping
from typing import Any

from driftcal.cli.display import printable
from driftcal.evaluate.replaying.plan import format_duration
from driftcal.live.ledger.exclusions import Exclusion
from driftcal.live.status import Change
from driftcal.tables.messages import format_time


def format_exclusion(exclusion: Exclusion) -> str:
    """As in "exclusion 1: since 2025-03-01 00:00:00 UTC; where country=FR (a bad import)"."""
    span = {name: exclusion[name] for name in ("since", "until", "where") if exclusion[name]}
    return _line(f"exclusion {exclusion.id}", span, exclusion.reason)


def format_change(change: Change) -> str:
    """As in "2025-03-01 00:00:00 UTC configure: window 3d"."""
    is_span = change.action == "exclude"
    details = {name: value for name, value in change.details.items() if value or not is_span}
    return _line(f"{format_time(change.time)} {change.action}", details, change.reason)


def _format_value(name: str, value: Any) -> str:
    """A setting's value, in about the form that its flag takes."""
    if value is None or value in ([], {}):
        return "none"
    if name in ("since", "until"):
        return format_time(value)
    if name == "window":
        return format_duration(value)
    if name == "goals":
        return " ".join(f"{goal}:{_format_value('', asked)}" for goal, asked in value.items())
    if isinstance(value, Mapping):
        return ",".join(f"{printable(key)}={printable(each)}" for key, each in value.items())
    return printable(value)


def _line(head: str, details: Mapping[str, Any], reason: str | None) -> str:
    facts = "; ".join(f"{name} {_format_value(name, value)}" for name, value in details.items())
    return f"{printable(head)}: {facts}" + (f" ({printable(reason)})" if reason else "")
