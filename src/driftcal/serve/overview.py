"""A summary of each stream's health, for the list of streams and for `/metrics`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from driftcal.live import Finding
from driftcal.report.findings import SUBJECTS, entry_of, place_of
from driftcal.serve.stream import Stream

State = Literal["no server", "feed", "forecasts", "scores", "waiting", "well"]
"""In order of urgency. Miscalibrated scores come late, since calibration may correct them."""

_MAX_FINDINGS_PER_SUBJECT = 5

Overviews = dict[str, dict[str, Any] | None]


def overview(stream: Stream) -> Any:
    """A stream's status, totals of its open findings, and the worst of them."""
    status, findings = stream.status(), stream.live.findings(time=stream.clock.now)
    about = {name: [each for each in findings if each.about == name] for name in SUBJECTS}
    state = state_of(findings, bool(status.scores))
    return {
        "status": status.to_dict(),
        "state": state,
        "lead": entry_of(about[state][0])._asdict() if state in about else None,
        "counts": {name: len(found) for name, found in about.items()},
        "losses": {name: sum(each.loss for each in found) for name, found in about.items()},
        "worst": [
            {**each.to_dict(), "where": place_of(each.where), "ratio": each.ratio.value}
            for found in about.values()
            for each in found[:_MAX_FINDINGS_PER_SUBJECT]
        ],
    }


def state_of(findings: Sequence[Finding], is_scored: bool) -> State:
    """A stream's most urgent state, given its open findings."""
    subjects = {each.about for each in findings}
    states: list[State] = [state for state in get_args(State) if state in subjects]
    return states[0] if states else "well" if is_scored else "waiting"


def by_urgency(overviews: Overviews) -> Overviews:
    """Streams sorted by state, and then by the excess log loss of their findings."""

    def urgency(name: str) -> tuple[int, float]:
        each = overviews[name]
        if each is None:
            return 0, 0.0
        return get_args(State).index(each["state"]), -sum(filter(None, each["losses"].values()))

    return {name: overviews[name] for name in sorted(overviews, key=urgency)}
