"""The JSON that goes in and out. A field's description is also the advice when it is wrong."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12.

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.core.types import Inputs
from driftcal.live import LiveStatus
from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.live.ledger.vocabulary import MAX_COLUMNS
from driftcal.live.settings import MAX_GOALS, Unreported
from driftcal.live.steering import MAX_REASON
from driftcal.serve.limits import MAX_CLASSES, MAX_EVENTS

EXACT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, cache_strings="keys")

ADVICE = {
    "events": f"a list of at most {MAX_EVENTS:,} events",
    "id": f"text of 1 to {MAX_ID_LENGTH:,} characters, or a 64-bit integer",
    "p": "a probability from 0 to 1, or in a stream created with multiclass `inputs`, "
    f"a list of 2 to {MAX_CLASSES:,} numbers",
    "y": "a boolean or a number from 0 to 1, or in a multiclass stream a class index",
    "time": "seconds since 1970, or ISO 8601 text",
    "segment": f"text of at most {MAX_NAME_LENGTH} characters, or a 64-bit integer",
    "window": 'seconds, or text such as "90s", "15m", "72h" or "400d"',
    "unreported": '"ignore" or "negative"',
    "keep_rate": "a number above 0 and at most 1",
    "q": "the forecast that was served: a probability, or in a multiclass stream a list of them",
    "context": f"an object of at most {MAX_COLUMNS} columns, each a number, a boolean, null, or "
    f"text of at most {MAX_NAME_LENGTH} characters. Numbers with a decimal point are amounts, "
    "and integers are categories",
    "numbers": "a list of the context columns whose integers are amounts, not categories",
    "sample_weight": "how many repeats of itself the event counts as, 0 or more",
    "sampling_weight": "1 over the chance that the event was sampled, so at least 1",
    "observed": "a boolean: false if a decision, such as blocking an order, hides the outcome",
    "propensity": "the chance that the outcome would be observed, from 0 to 1",
    "revise": "true if these outcomes replace earlier ones",
    "where": 'a JSON object with values for some of "model", "class" and the columns of context, '
    "as in a finding",
    "with_map": "true to forecast from the numbered map in force, and be told its id",
    "sender": "text of 1 to 64 characters that no other sender uses",
    "sequence": "an integer that rises with each of the sender's requests, given with `sender`",
    "map": "the id of a map",
    "inputs": '"binary", or for a multiclass stream "logits" or "probabilities"',
    "watch": "a list of the context columns that get findings, and never change a forecast",
    "odds_within": "the least and the most factor on a score's odds, such as [0.5, 2], or null",
    "goals": f"an object of at most {MAX_GOALS} named goals, such as "
    '{"review": {"alert_rate": 0.02}}',
    "expect_late": "true if the window defines the outcome, so that later reports are no fault",
    "rename": 'new names for context columns by their old ones, such as {"country": "geo"}',
    "drop": "a list of the context columns to forget, and to ignore from now on",
    "reason": f"text of at most {MAX_REASON:,} characters, for the audit trail",
    "values": 'a value for each of some columns of categories, such as {"user": "u-17"}',
    "ids": f"a list of at most {MAX_EVENTS:,} ids of open forecasts",
    "budget": "how many of them can be labelled, at least 1",
}
ADVICE["model"] = ADVICE["segment"]
ADVICE["at"] = ADVICE["since"] = ADVICE["until"] = ADVICE["time"]


def _about(field: str, **limits: Any) -> Any:
    return Field(description=ADVICE[field], **limits)


def _either(field: str) -> Any:
    return Field(description=ADVICE[field], union_mode="left_to_right")


_Integer = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Id = Annotated[
    Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)] | _Integer, _either("id")
]
_Name = Annotated[
    Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | _Integer | None, _either("segment")
]
_Time = Annotated[float | Annotated[str, Field(max_length=64)] | None, _either("time")]

_Column = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
_Value = Annotated[
    Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | _Integer | float | bool | None,
    Field(union_mode="left_to_right"),
]
Context = Annotated[
    Annotated[dict[_Column, _Value], Field(max_length=MAX_COLUMNS)] | None,
    Field(description=ADVICE["context"]),
]
_Numbers = Annotated[list[_Column], Field(max_length=MAX_COLUMNS, description=ADVICE["numbers"])]
_Duration = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?[smhd]$", max_length=32)]
_OwnWindow = Annotated[Annotated[float, Field(ge=0)] | _Duration | None, _either("window")]
_Sender = Annotated[str, Field(min_length=1, max_length=64, description=ADVICE["sender"])]
_Sequence = Annotated[int, Field(ge=0, lt=2**63, description=ADVICE["sequence"])]
_MapId = Annotated[int, _about("map", ge=1, lt=2**62)]
_Reason = Annotated[str | None, _about("reason", max_length=MAX_REASON)]

Probability = Annotated[float, Field(ge=0, le=1)]
Vector = Annotated[list[float], Field(min_length=2, max_length=MAX_CLASSES, fail_fast=True)]
Score = TypeVar("Score")


@with_config(EXACT)
class Forecast(TypedDict, Generic[Score]):
    """A raw score to calibrate and remember."""

    id: _Id
    p: Annotated[Score, Field(description=ADVICE["p"])]
    time: NotRequired[_Time]
    segment: NotRequired[_Name]
    model: NotRequired[_Name]
    context: NotRequired[Context]
    window: NotRequired[_OwnWindow]
    sample_weight: NotRequired[Annotated[float, Field(ge=0, description=ADVICE["sample_weight"])]]
    sampling_weight: NotRequired[
        Annotated[float, Field(ge=1, description=ADVICE["sampling_weight"])]
    ]


@with_config(EXACT)
class Served(Forecast[Score], Generic[Score]):
    """A forecast that was made elsewhere, from one of the stream's maps."""

    q: Annotated[Score, Field(description=ADVICE["q"])]


@with_config(EXACT)
class Outcome(TypedDict):
    """What happened, and when that became known."""

    id: _Id
    y: Annotated[Annotated[float, Field(ge=0)] | bool, _either("y")]
    time: NotRequired[_Time]


@with_config(EXACT)
class Decision(TypedDict):
    """Whether a forecast's outcome can be seen."""

    id: _Id
    observed: Annotated[bool, Field(description=ADVICE["observed"])]
    propensity: NotRequired[Annotated[Probability, Field(description=ADVICE["propensity"])]]


_BATCH = Field(max_length=MAX_EVENTS, fail_fast=True, description=ADVICE["events"])


@with_config(EXACT)
class Forecasts(TypedDict, Generic[Score]):
    """Scores that are calibrated together, or not at all."""

    events: Annotated[list[Forecast[Score]], _BATCH]
    with_map: NotRequired[Annotated[bool, Field(description=ADVICE["with_map"])]]
    numbers: NotRequired[_Numbers]


class _Numbered(TypedDict):
    sender: NotRequired[_Sender]
    sequence: NotRequired[_Sequence]


@with_config(EXACT)
class ServedForecasts(_Numbered, Generic[Score]):
    """Forecasts that are taken together, or not at all. If numbered, they are taken only once."""

    events: Annotated[list[Served[Score]], _BATCH]
    numbers: NotRequired[_Numbers]


@with_config(EXACT)
class Decisions(_Numbered):
    """Decisions that are taken together, or not at all. If numbered, they are taken only once."""

    events: Annotated[list[Decision], _BATCH]


@with_config(EXACT)
class Outcomes(_Numbered):
    """Outcomes that are taken together, or not at all. If numbered, they are taken only once."""

    events: Annotated[list[Outcome], _BATCH]
    revise: NotRequired[Annotated[bool, Field(description=ADVICE["revise"])]]


@with_config(EXACT)
class Pin(TypedDict):
    """A map, by its id or by a time when it was in force. With neither, the one in force now."""

    map: NotRequired[_MapId]
    at: NotRequired[_Time]
    reason: NotRequired[_Reason]


@with_config(EXACT)
class Exclude(TypedDict):
    """The forecasts issued from `since` up to `until`. An end that is left out is open."""

    since: NotRequired[_Time]
    until: NotRequired[_Time]
    where: NotRequired[Annotated[Context, _about("where")]]
    reason: NotRequired[_Reason]


@with_config(EXACT)
class Erase(TypedDict):
    """Values to remove from all that is kept of a stream."""

    values: Annotated[dict[_Column, _Name], _about("values", min_length=1, max_length=MAX_COLUMNS)]
    reason: NotRequired[_Reason]


@with_config(EXACT)
class Select(TypedDict):
    """Open forecasts, of which some are to be labelled."""

    ids: Annotated[list[_Id], _about("ids", min_length=1, max_length=MAX_EVENTS, fail_fast=True)]
    budget: Annotated[int, _about("budget", ge=1, le=MAX_EVENTS)]


@with_config(EXACT)
class Explain(TypedDict):
    """A score as it was or would be sent, and perhaps the numbered map that calibrated it."""

    p: Annotated[Probability | Vector, _about("p")]
    segment: NotRequired[_Name]
    model: NotRequired[_Name]
    context: NotRequired[Context]
    map: NotRequired[_MapId]


Window = Annotated[
    Annotated[float, Field(ge=0.001, le=1e10)] | _Duration,
    _either("window"),
]
KeepRate = Annotated[float, Field(gt=0, le=1, description=ADVICE["keep_rate"])]


_Limits = Annotated[list[float], Field(min_length=2, max_length=2)]
_Goals = dict[_Column, dict[_Column, float]]
_Dropped = Annotated[list[_Column], _about("drop", max_length=MAX_COLUMNS)]


class _Changeable(TypedDict, total=False):
    unreported: Annotated[Unreported, _about("unreported")]
    watch: Annotated[list[_Column], _about("watch", max_length=MAX_COLUMNS)]
    odds_within: Annotated[_Limits | None, _about("odds_within")]
    goals: Annotated[_Goals, _about("goals", max_length=MAX_GOALS)]
    expect_late: Annotated[bool, _about("expect_late")]


@with_config(EXACT)
class Settings(_Changeable):
    """A new stream's settings."""

    window: Window
    keep_rate: NotRequired[KeepRate]
    inputs: NotRequired[Annotated[Inputs, Field(description=ADVICE["inputs"])]]


class PresentSettings(Settings):
    """The window in seconds, `unreported`, `keep_rate`, `inputs`, and any other that is set."""

    drop: NotRequired[_Dropped]


@with_config(EXACT)
class Configure(_Changeable, total=False):
    """The settings to change. `watch` and `goals` replace the present ones."""

    window: Window
    rename: Annotated[dict[_Column, _Column], _about("rename", max_length=MAX_COLUMNS)]
    drop: _Dropped
    reason: _Reason


class Calibrated(TypedDict):
    """One forecast an event, in order, and if a numbered map was used, its id for each.

    That id is null for a repeated event whose first forecast was not this map's.
    """

    calibrated: list[float] | list[list[float]]
    maps: NotRequired[list[int | None]]


class Recorded(TypedDict):
    """How many served forecasts were taken, and how many came after their window had ended."""

    recorded: int
    expired: int


class InForce(TypedDict):
    """The map that clients are given, since when, and whether an operator chose it."""

    map: int
    since: float
    pinned: bool


class Pinned(InForce):
    """The map in force, and in what way it goes against the stream's settings, if it does."""

    warning: NotRequired[str]


class Exclusion(TypedDict):
    """Forecasts that teach nothing and raise no finding. A null end is open."""

    id: int
    since: float | None
    until: float | None
    where: dict[str, str]
    reason: str | None


class Exclusions(TypedDict):
    """Those in force. Forecasts from before `settled` are learned for good."""

    exclusions: list[Exclusion]
    settled: float | None


class Changed(TypedDict):
    """The stream after a change, any exclusion that it made, and what it could not do."""

    settings: PresentSettings
    in_force: InForce
    exclusion: NotRequired[Exclusion]
    warning: NotRequired[str]


class Change(TypedDict):
    """An entry in the audit trail."""

    time: float
    action: str
    details: dict[str, Any]
    reason: str | None


class Changes(TypedDict):
    """The audit trail, oldest first."""

    changes: list[Change]


class Selected(TypedDict):
    """The forecasts to have labelled."""

    ids: list[str | int]


class Explanation(TypedDict):
    """A forecast, and the factors that make its correction. `map` is null if it has no number."""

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
    """What became of the outcomes. An unknown one is held for a while, for its forecast."""

    accepted: int
    duplicate: int
    unknown: int
    expired: int
    contradicting: int
    revised: NotRequired[int]


class Decided(TypedDict):
    """What became of the decisions. Only accepted ones have any effect."""

    accepted: int
    unknown: int
    expired: int


@dataclass(frozen=True, eq=False)
class Status(LiveStatus):
    """A stream's counts, scores and alarms. Times are seconds since 1970."""

    name: str
    settings: PresentSettings
    in_force: InForce


class Interval(TypedDict):
    """A figure and the ends of its 95% interval. One that the events cannot give is null."""

    value: float | None
    low: float | None
    high: float | None


class Performance(TypedDict):
    """What acting on the forecasts at or above a cut-off gives."""

    precision: Interval
    recall: Interval
    false_positive_rate: Interval
    alert_rate: Interval


class Threshold(Performance):
    """A cut-off that meets a goal. If none is known to, `value` is null: act on nothing."""

    value: float | None
    labels_needed: int | None
    note: str


class Finding(TypedDict):
    """Something that is wrong, and what to do about it. `ratio` is observed over expected."""

    about: Literal["scores", "forecasts", "feed"]
    kind: str
    where: dict[str, str]
    ratio: Interval
    since: float
    until: float | None
    loss: float | None
    text: str
    advice: str
    observed: float | None
    expected: float | None
    cost: float | None
    from_start: bool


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
    """Why a request was refused, with the position and the id of any event at fault.

    `full` says that the stream has no room for these forecasts, but still takes outcomes.
    """

    detail: str
    event: NotRequired[int]
    id: NotRequired[str | int]
    full: NotRequired[bool]
