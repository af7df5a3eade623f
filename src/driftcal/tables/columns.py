"""Which column plays which part, and how its cells are spelled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from driftcal.core import checks
from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap, MarginScale
from driftcal.export.pieces import unscaled
from driftcal.live.settings import as_columns

ScoreScale = Literal["probabilities", "percent", "logits", "log-probs"]
TimeUnit = Literal["s", "ms", "us", "ns"]
ForecastRule = Literal["first", "all"]
OutcomeRule = Literal["first", "last", "max"]


@dataclass(frozen=True)
class Columns:
    """A saved state remembers these under the same names. Most are those of `replay`'s flags."""

    score: list[str]
    scale: ScoreScale = "probabilities"
    segment: str | None = None
    model: str | None = None
    context: list[str] = field(default_factory=list)
    number: list[str] = field(default_factory=list)
    id: str | None = None
    time: str | None = None
    weight: str | None = None
    row_window: str | None = None
    sampling_weight: str | None = None
    observed: str | None = None
    propensity: str | None = None
    outcome: list[str] = field(default_factory=list)
    predicted: str | None = None
    outcome_id: str | None = None
    outcome_time: str | None = None
    positive: list[str] = field(default_factory=list)
    negative: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    ignore_label: list[str] = field(default_factory=list)
    date_order: str | None = None
    encoding: str | None = None
    time_unit: TimeUnit | None = None
    repeated_forecasts: ForecastRule | None = None
    repeated_outcomes: OutcomeRule | None = None
    margin: dict[str, float] | None = None  # The `MarginScale` of logits that needed one.

    def __post_init__(self) -> None:
        checks.check_choice(self.scale, "scale", get_args(ScoreScale))
        checks.check_choice(self.date_order or "dmy", "date_order", ("dmy", "mdy", "ymd"))
        checks.check_choice(self.time_unit or "s", "time_unit", get_args(TimeUnit))
        for name, rule in ("repeated_forecasts", ForecastRule), ("repeated_outcomes", OutcomeRule):
            checks.check_choice(getattr(self, name) or "first", name, get_args(rule))
        for name, value in vars(self).items():
            if (
                value
                and name != "margin"
                and not all(isinstance(each, str) for each in _listed(value))
            ):
                raise TypeError(f"{name} is {value!r}: a name or a label must be text")
        if not self.score:
            raise ValueError("name at least one score column")
        if len(self.outcome) > 1 and len(self.outcome) != len(self.score):
            raise ValueError(
                f"--outcome is given {len(self.outcome)} times: give it once, or for one-hot "
                f"outcomes once for each --score, of which there are {len(self.score)}"
            )
        if len(self.outcome) > 1 and self.positive + self.negative + self.classes:
            raise ValueError("one-hot outcomes have no labels to name")
        if self.predicted and (len(self.score + self.outcome) != 2 or self.positive):
            raise ValueError("--predicted takes one --score, one --outcome and no --positive")
        if twice := {
            n for n in self.context + self.number if (self.context + self.number).count(n) > 1
        }:
            raise ValueError(f"{min(twice)!r} is named twice by --context and --number")
        if MODEL in self.context + self.number:
            raise ValueError("a column named 'model' cannot be context: name it with --model")
        if leaks := set(self.context + self.number) & {*self.outcome, self.outcome_time}:
            raise ValueError(f"{leaks.pop()!r} cannot be context: it comes with the outcome")
        if self.time is None and (self.outcome_time or self.row_window):
            raise ValueError(
                "--outcome-time and --row-window need --time, the time of each forecast"
            )

    @classmethod
    def of(cls, **given: Any) -> "Columns":
        """From arguments that may be None, or one name where there can be several."""
        lists = {each.name for each in fields(cls) if each.type == list[str]}
        given = {k: _listed(v) if k in lists else v for k, v in given.items() if v is not None}
        for name in {"positive", "negative", "classes", "ignore_label"} & given.keys():
            given[name] = list(map(str, given[name]))
        return cls(**given)

    @property
    def context_names(self) -> tuple[str, ...]:
        """The columns of context, as a calibrator knows them."""
        return (*self.context, *self.number, *[SEGMENT] * bool(self.segment))

    def known_as(self, column: str) -> str:
        """What a calibrator calls a column of the log."""
        if column in self.context_names:
            return column
        return {self.segment: SEGMENT, self.model: MODEL}.get(column, column)

    def watching(self, watch: Any) -> tuple["Columns", list[str]]:
        """With any new column to watch as a category; and the calibrator's names for them all."""
        given = as_columns(watch, "watch")
        # The segment's column may be context too, and must then be hidden in both parts.
        names = [*map(self.known_as, given), *[SEGMENT] * (self.segment in given)]
        names = as_columns(names, "watch")
        new = [name for name in names if name not in self.context_names]
        if twins := {name.casefold() for name in new} & {
            str(name).casefold() for name in (*self.context_names, self.segment)
        }:
            raise ValueError(f"--watch must spell {min(twins)!r} as the other flags do")
        return replace(self, context=self.context + new), names

    def without(self, names: Sequence[str]) -> "Columns":
        """With some columns of context left out."""
        context, number = (
            [n for n in own if n not in names] for own in (self.context, self.number)
        )
        return replace(self, context=context, number=number)

    @property
    def margin_scale(self) -> MarginScale | None:
        """How logits are brought into range, if they must be."""
        return MarginScale(**self.margin) if self.margin else None

    def on_own_scale(self, frozen: FrozenMap) -> FrozenMap:
        """A map that rescales the logits itself, since no reader could guess how."""
        scale = self.margin_scale
        return (
            frozen if scale in (None, MarginScale()) else MarginMap(scale or MarginScale(), frozen)
        )

    def renames(self, frozen: FrozenMap) -> dict[str, str | None] | None:
        """Where SQL finds the segment and the model version, if the map needs them."""
        inner = unscaled(frozen)
        if not isinstance(inner, ContextMap):
            return None
        has_segments = self.segment and SEGMENT in inner.columns
        return {MODEL: self.model} | ({SEGMENT: self.segment} if has_segments else {})

    def to_dict(self) -> dict[str, Any]:
        """Those that are set, and those that every state has."""
        return {k: v for k, v in vars(self).items() if v or k in ("segment", "model")}

    def reads(self, columns: Sequence[str]) -> bool:
        """Whether these are its score columns, as a file's header would match them."""
        from driftcal.tables.files.file import folded

        return list(map(folded, columns)) == list(map(folded, self.score))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
