"""The part of a stream's page that leads from a finding to its cure, and records what was done."""

import json
import math
import shlex
from datetime import UTC, datetime
from typing import Any, NamedTuple

from driftcal.evaluate.replaying.plan import format_duration
from driftcal.live import Finding
from driftcal.live.ledger.exclusions import Exclusion
from driftcal.live.monitor.finding import CLASS
from driftcal.live.status import Change
from driftcal.report.findings import SUBJECTS, entry_of, place_of
from driftcal.report.words import moment
from driftcal.serve.guard import TOKEN_VARIABLE
from driftcal.serve.store.maps import MapArchive

_MOST_FINDINGS, _MOST_MAPS, _MOST_CHANGES = 8, 10, 20
# Neither an older map nor less to learn would mend these.
_NO_CURE = ("limited", "no forecasts", "positives only", "too late", "blind spot")


class Steered(NamedTuple):
    """How a stream has been steered, and from when its forecasts can still be excluded."""

    changes: list[Change]
    exclusions: list[Exclusion]
    settled: float | None
    conflict: str | None


class Commands(NamedTuple):
    """Writes curl commands for the stream at an address."""

    url: str
    needs_token: bool

    def __call__(self, method: str, route: str, body: dict[str, Any] | None = None) -> str:
        lines = [f"curl -X {method} {shlex.quote(f'{self.url}/{route}')}"]
        lines += [f'-H "Authorization: Bearer ${TOKEN_VARIABLE}"'] * self.needs_token
        lines += [f"-d {shlex.quote(json.dumps(body))}"] if body else []
        return " \\\n  ".join(lines)


def parts_of(
    steered: Steered, findings: list[Finding], now: float, archive: MapArchive, curl: Commands
) -> dict[str, Any]:
    """The values of the template. This reads the store."""
    curable = [each for each in findings if each.kind not in _NO_CURE]
    cures = [_cure(each, steered, now, archive, curl) for each in curable[:_MOST_FINDINGS]]
    return {
        "conflict": steered.conflict,
        "cures": [each for each in cures if each["pin"] or each["exclude"]],
        "unpin": curl("DELETE", "pin"),
        "exclusions": [
            (each, _span_in_words(each), curl("DELETE", f"exclusions/{each.id}"))
            for each in steered.exclusions[::-1][:_MOST_CHANGES]
        ],
        "maps": [(map_id, _second(made)) for map_id, made, _ in archive.listing(2**62, _MOST_MAPS)],
        "changes": [(each, _in_words(each)) for each in steered.changes[::-1][:_MOST_CHANGES]],
    }


def _cure(
    finding: Finding, steered: Steered, now: float, archive: MapArchive, curl: Commands
) -> dict[str, Any]:
    reason = f"{SUBJECTS[finding.about]}: {finding.kind}"
    term = None if finding.from_start else archive.term_at(finding.since)
    settled = -math.inf if steered.settled is None else steered.settled
    # Whole seconds, and `until` is the first time that is left in.
    since = math.floor(finding.since)
    since, until = since if since >= settled else math.ceil(settled), int(finding.until or now) + 1
    span: dict[str, Any] = {"since": _second(since), "until": _second(until)}
    if where := {column: value for column, value in finding.where.items() if column != CLASS}:
        span["where"] = where
    return {
        "id": f"cure-{finding.about}-{finding.kind}-{finding.until}-{place_of(finding.where)}",
        "entry": entry_of(finding),
        "map": term and term.map,
        "pin": term and curl("PUT", "pin", {"map": term.map, "reason": reason}),
        "exclude": since < until and curl("POST", "exclusions", span | {"reason": reason}),
        "settled": _second(since) if finding.since < settled else None,
    }


def _second(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _span_in_words(span: Any) -> str:
    since, until, place = span["since"], span["until"], place_of(span["where"])
    start = "the start" if since is None else moment(since)
    end = "onwards" if until is None else f"to {moment(until)}"
    return f"forecasts{f' for {place}' if place else ''} from {start} {end}"


def _in_words(change: Change) -> str:
    details = change.details
    match change.action:
        case "pin":
            return f"Pinned map {details['map']}"
        case "unpin":
            return "Unpinned the map"
        case "exclude":
            return f"Made exclusion {details['id']}, of {_span_in_words(details)}"
        case "withdraw":
            return f"Withdrew exclusion {details['id']}"
        case "erase":
            return f"Erased a value of {', '.join(details['columns'])}"
    settings = (f"{name} {setting_in_words(name, value)}" for name, value in details.items())
    return f"{'Set' if change.action == 'configure' else 'Restarted with'} {'; '.join(settings)}"


def setting_in_words(name: str, value: Any) -> str:
    """A setting's value, much as it is written in a request."""
    if name == "window":
        return format_duration(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
