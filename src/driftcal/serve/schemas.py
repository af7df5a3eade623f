"""The JSON bodies of requests. Their fields are described in `descriptions`."""

from typing import Annotated, Generic, NotRequired, TypeVar

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12.

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.core.types import Inputs
from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.live.ledger.vocabulary import MAX_COLUMNS
from driftcal.live.settings import MAX_GOALS, Unreported
from driftcal.live.steering import MAX_REASON
from driftcal.serve.limits import MAX_CLASSES, MAX_EVENTS, MAX_MAP_ID

STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, cache_strings="keys")

_IN_ORDER = Field(union_mode="left_to_right")
_BATCH = Field(max_length=MAX_EVENTS, fail_fast=True)

_Integer = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Text = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
_Id = Annotated[Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)] | _Integer, _IN_ORDER]
_Name = Annotated[_Text | _Integer | None, _IN_ORDER]
_Time = Annotated[float | Annotated[str, Field(max_length=64)] | None, _IN_ORDER]
_Duration = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?[smhd]$", max_length=32)]
_NonNegative = Annotated[float, Field(ge=0)]
_Column = Annotated[_Text, Field(min_length=1)]
_Columns = Annotated[list[_Column], Field(max_length=MAX_COLUMNS)]
_Value = Annotated[_Text | _Integer | float | bool | None, _IN_ORDER]
_MapId = Annotated[int, Field(ge=1, lt=MAX_MAP_ID)]
_Reason = Annotated[str | None, Field(max_length=MAX_REASON)]

Context = Annotated[dict[_Column, _Value], Field(max_length=MAX_COLUMNS)] | None
Window = Annotated[Annotated[float, Field(ge=0.001, le=1e10)] | _Duration, _IN_ORDER]
Probability = Annotated[float, Field(ge=0, le=1)]
Vector = Annotated[list[float], Field(min_length=2, max_length=MAX_CLASSES, fail_fast=True)]
Score = TypeVar("Score")


@with_config(STRICT)
class _Strict(TypedDict):
    """Subclasses inherit the configuration."""


class Forecast(_Strict, Generic[Score]):
    """A raw score to calibrate and record."""

    id: _Id
    p: Score
    time: NotRequired[_Time]
    segment: NotRequired[_Name]
    model: NotRequired[_Name]
    context: NotRequired[Context]
    window: NotRequired[Annotated[_NonNegative | _Duration | None, _IN_ORDER]]
    sample_weight: NotRequired[_NonNegative]
    sampling_weight: NotRequired[Annotated[float, Field(ge=1)]]


@with_config(STRICT)  # pydantic 2.9 does not inherit it through a generic base.
class Served(Forecast[Score], Generic[Score]):
    """A forecast that a client made from one of the stream's maps."""

    q: Score


class Outcome(_Strict):
    """What happened, and when that became known."""

    id: _Id
    y: Annotated[_NonNegative | bool, _IN_ORDER]
    time: NotRequired[_Time]


class Decision(_Strict):
    """Whether a forecast's outcome can be observed."""

    id: _Id
    observed: bool
    propensity: NotRequired[Probability]


class Forecasts(_Strict, Generic[Score]):
    """A batch of scores to calibrate."""

    events: Annotated[list[Forecast[Score]], _BATCH]
    with_map: NotRequired[bool]
    numbers: NotRequired[_Columns]


class _Idempotent(_Strict, total=False):
    sender: Annotated[str, Field(min_length=1, max_length=64)]
    sequence: Annotated[int, Field(ge=0, lt=2**63)]


class ServedForecasts(_Idempotent, Generic[Score]):
    """A batch of served forecasts."""

    events: Annotated[list[Served[Score]], _BATCH]
    numbers: NotRequired[_Columns]


class Decisions(_Idempotent):
    """A batch of decisions."""

    events: Annotated[list[Decision], _BATCH]


class Outcomes(_Idempotent):
    """A batch of outcomes."""

    events: Annotated[list[Outcome], _BATCH]
    revise: NotRequired[bool]


class Pin(_Strict, total=False):
    """A map, by its id or by a time when it was in force. With neither, the one in force now."""

    map: _MapId
    at: _Time
    reason: _Reason


class Exclude(_Strict, total=False):
    """The forecasts issued from `since` up to `until`. An omitted end is unbounded."""

    since: _Time
    until: _Time
    where: Context
    reason: _Reason


class Erase(_Strict):
    """Context values to remove from everything that is stored for a stream."""

    values: Annotated[dict[_Column, _Name], Field(min_length=1, max_length=MAX_COLUMNS)]
    reason: NotRequired[_Reason]


class Select(_Strict):
    """Open forecasts, and how many of them can be labelled."""

    ids: Annotated[list[_Id], _BATCH, Field(min_length=1)]
    budget: Annotated[int, Field(ge=1, le=MAX_EVENTS)]


class Explain(_Strict):
    """A raw score with its features, and optionally the numbered map that calibrated it."""

    p: Probability | Vector
    segment: NotRequired[_Name]
    model: NotRequired[_Name]
    context: NotRequired[Context]
    map: NotRequired[_MapId]


class _Changeable(_Strict, total=False):
    unreported: Unreported
    watch: _Columns
    odds_within: Annotated[list[float], Field(min_length=2, max_length=2)] | None
    goals: Annotated[dict[_Column, dict[_Column, float]], Field(max_length=MAX_GOALS)]
    expect_late: bool


class Settings(_Changeable):
    """A new stream's settings."""

    window: Window
    keep_rate: NotRequired[Annotated[float, Field(gt=0, le=1)]]
    inputs: NotRequired[Inputs]


class Configure(_Changeable, total=False):
    """The settings to change. `watch` and `goals` replace the current ones."""

    window: Window
    rename: Annotated[dict[_Column, _Column], Field(max_length=MAX_COLUMNS)]
    drop: _Columns
    reason: _Reason
