"""The JSON bodies of responses, for the OpenAPI document."""

from dataclasses import dataclass
from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12.

from driftcal import live
from driftcal.live.ledger.exclusions import Exclusion
from driftcal.live.status import Change
from driftcal.serve.schemas import Settings


class PresentSettings(Settings):
    """`window` in seconds, `unreported`, `keep_rate`, `inputs`, and any other that is set."""

    drop: NotRequired[list[str]]


class Calibrated(TypedDict):
    """A forecast for each event, in order. If a numbered map was used, `maps` has its id for each.

    That id is null for a repeated event whose first forecast came from elsewhere.
    """

    calibrated: list[float] | list[list[float]]
    maps: NotRequired[list[int | None]]


class Recorded(TypedDict):
    """How many served forecasts were recorded, and how many arrived after their window."""

    recorded: int
    expired: int


class InForce(TypedDict):
    """The map that is served to clients, since when, and whether it is pinned."""

    map: int
    since: float
    pinned: bool


class Pinned(InForce):
    """The map in force, with a warning if it conflicts with the stream's settings."""

    warning: NotRequired[str]


class Exclusions(TypedDict):
    """The exclusions in force. Forecasts from before `settled` can no longer be excluded."""

    exclusions: list[Exclusion]
    settled: float | None


class Changed(TypedDict):
    """The stream after a change, any new exclusion, and a warning of what could not be done."""

    settings: PresentSettings
    in_force: InForce
    exclusion: NotRequired[Exclusion]
    warning: NotRequired[str]


class Changes(TypedDict):
    """The audit trail, oldest first."""

    changes: list[Change]


class Selected(TypedDict):
    """The forecasts to label."""

    ids: list[str | int]


class Explanation(TypedDict):
    """A forecast, and the factors of its correction. `map` is null for the live calibrator."""

    calibrated: float | list[float]
    factors: dict[str, float | list[float | None] | None]
    map: int | None


class MapEntry(TypedDict):
    """A map's id, when it was made, and the digest of its JSON."""

    id: int
    made: float
    digest: str


class Maps(TypedDict):
    """The map in force, and the maps that are kept, newest first."""

    in_force: InForce
    maps: list[MapEntry]


class Counts(TypedDict):
    """The outcomes, counted by result. An unknown one is kept briefly, for its forecast."""

    accepted: int
    duplicate: int
    unknown: int
    expired: int
    contradicting: int
    revised: NotRequired[int]


class Decided(TypedDict):
    """The decisions, counted by result. Only accepted ones have any effect."""

    accepted: int
    unknown: int
    expired: int


@dataclass(frozen=True, eq=False)
class Status(live.LiveStatus):
    """A stream's counts, scores and alarms. Times are seconds since 1970."""

    name: str
    settings: PresentSettings
    in_force: InForce


class Interval(TypedDict):
    """An estimate and its 95% interval. A value that cannot be estimated is null."""

    value: float | None
    low: float | None
    high: float | None


class Performance(TypedDict):
    """The rates that result from acting on the forecasts at or above a threshold."""

    precision: Interval
    recall: Interval
    false_positive_rate: Interval
    alert_rate: Interval


class Threshold(Performance):
    """A threshold that meets a goal. If none is known to, `value` is null: act on nothing."""

    value: float | None
    labels_needed: int | None
    note: str


@with_config(ConfigDict(json_schema_serialization_defaults_required=True))
@dataclass(frozen=True, eq=False)
class Finding(live.Finding):
    """A detected problem, with advice. `ratio` is observed over expected."""

    ratio: Interval  # type: ignore[assignment]
    loss: float | None  # type: ignore[assignment]


class Findings(TypedDict):
    """Findings, worst first."""

    findings: list[Finding]


class Streams(TypedDict):
    """The names of all streams."""

    streams: list[str]


class Health(TypedDict):
    """The service is up, and its last write reached the disk."""

    status: Literal["ok"]


class Problem(TypedDict):
    """Why a request was rejected, with the position and the id of any invalid event.

    `full` is true if the stream has no room for more forecasts. It still accepts outcomes.
    """

    detail: str
    event: NotRequired[int]
    id: NotRequired[str | int]
    full: NotRequired[bool]
