"""The sections of a stream's page with rollback and exclusion commands, and the audit trail."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from driftcal.live import Finding
from driftcal.live.monitor.finding import CLASS
from driftcal.live.status import Change
from driftcal.report.findings import SUBJECTS, entry_of, place_of
from driftcal.report.words import moment
from driftcal.serve.pages.curl import curl_command, data_option
from driftcal.serve.pages.stream_page import StreamView, format_setting
from driftcal.serve.store.maps import MapArchive

_MAX_FINDINGS, _MAX_MAPS, _MAX_CHANGES = 8, 10, 20
# Neither a rollback nor an exclusion helps with findings of these kinds.
_UNFIXABLE_KINDS = ("limited", "no forecasts", "positives only", "too late", "blind spot")


def template_values(
    view: StreamView, archive: MapArchive, url: str, needs_token: bool
) -> dict[str, Any]:
    """The variables of interventions.html. This reads the store."""

    def curl(method: str, route: str, body: dict[str, Any] | None = None) -> str:
        target = f"{url}/v1/streams/{view.status.name}/{route}"
        return curl_command(method, target, needs_token, *([data_option(body)] if body else []))

    findings = [each for each in view.findings if each.kind not in _UNFIXABLE_KINDS]
    fixes = [_fix(each, view, archive, curl) for each in findings[:_MAX_FINDINGS]]
    return {
        "fixes": [each for each in fixes if each["pin"] or each["exclude"]],
        "unpin": curl("DELETE", "pin"),
        "exclusions": [
            (each, _describe_exclusion(each), curl("DELETE", f"exclusions/{each.id}"))
            for each in view.exclusions[::-1][:_MAX_CHANGES]
        ],
        "maps": [(map_id, _format_time(made)) for map_id, made, _ in archive.listing(_MAX_MAPS)],
        "changes": [(each, _describe_change(each)) for each in view.changes[::-1][:_MAX_CHANGES]],
    }


def _fix(
    finding: Finding, view: StreamView, archive: MapArchive, curl: Callable[..., str]
) -> dict[str, Any]:
    """The commands that roll back to the map from before a finding, and exclude its period."""
    reason = f"{SUBJECTS[finding.about]}: {finding.kind}"
    before = None if finding.from_start else archive.activation_at(finding.since)
    settled = -math.inf if view.settled is None else view.settled
    # The period is in whole seconds, and does not include `until`.
    since = math.floor(finding.since)
    since = since if since >= settled else math.ceil(settled)
    until = int(finding.until or view.now) + 1
    span: dict[str, Any] = {"since": _format_time(since), "until": _format_time(until)}
    if where := {column: value for column, value in finding.where.items() if column != CLASS}:
        span["where"] = where
    return {
        "id": f"fix-{finding.about}-{finding.kind}-{finding.until}-{place_of(finding.where)}",
        "entry": entry_of(finding),
        "map": before and before.map,
        "pin": before and curl("PUT", "pin", {"map": before.map, "reason": reason}),
        "exclude": since < until and curl("POST", "exclusions", span | {"reason": reason}),
        "settled": _format_time(since) if finding.since < settled else None,
    }


def _format_time(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _describe_exclusion(span: Any) -> str:
    since, until, subgroup = span["since"], span["until"], place_of(span["where"])
    start = "the start" if since is None else moment(since)
    end = "onwards" if until is None else f"to {moment(until)}"
    return f"forecasts{f' for {subgroup}' if subgroup else ''} from {start} {end}"


def _describe_change(change: Change) -> str:
    details = change.details
    match change.action:
        case "pin":
            return f"Pinned map {details['map']}"
        case "unpin":
            return "Unpinned the map"
        case "exclude":
            return f"Made exclusion {details['id']}, of {_describe_exclusion(details)}"
        case "withdraw":
            return f"Withdrew exclusion {details['id']}"
        case "erase":
            return f"Erased a value of {', '.join(details['columns'])}"
    settings = (f"{name} {format_setting(name, value)}" for name, value in details.items())
    return f"{'Set' if change.action == 'configure' else 'Restarted with'} {'; '.join(settings)}"
