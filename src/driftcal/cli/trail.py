"""Exclusions, settings and the audit trail, each as one line."""

from collections.abc import Mapping
from typing import Any

from driftcal.cli.display import printable
from driftcal.evaluate.replaying.plan import format_duration
from driftcal.live.ledger.exclusions import Exclusion
from driftcal.live.status import Change
from driftcal.tables.moments import describe


def exclusion_in_words(exclusion: Exclusion) -> str:
    """As in "exclusion 1: since 2025-03-01 00:00:00 UTC; where country=FR (a bad import)"."""
    span = {name: exclusion[name] for name in ("since", "until", "where") if exclusion[name]}
    return _line(f"exclusion {exclusion.id}", span, exclusion.reason)


def change_in_words(change: Change) -> str:
    """As in "2025-03-01 00:00:00 UTC configure: window 3d"."""
    is_span = change.action == "exclude"
    details = {name: value for name, value in change.details.items() if value or not is_span}
    return _line(f"{describe(change.time, True)} {change.action}", details, change.reason)


def in_words(name: str, value: Any) -> str:
    """A setting or a detail, much as a flag would take it."""
    if value is None or value in ([], {}):
        return "none"
    if name in ("since", "until"):
        return describe(value, True)
    if name == "window":
        return format_duration(value)
    if name == "goals":
        return " ".join(f"{goal}:{in_words('', asked)}" for goal, asked in value.items())
    if isinstance(value, Mapping):
        return ",".join(f"{printable(key)}={printable(each)}" for key, each in value.items())
    return printable(value)


def _line(head: str, details: Mapping[str, Any], reason: str | None) -> str:
    facts = "; ".join(f"{name} {in_words(name, value)}" for name, value in details.items())
    return f"{printable(head)}: {facts}" + (f" ({printable(reason)})" if reason else "")
