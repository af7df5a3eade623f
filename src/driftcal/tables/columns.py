"""The roles of a log's columns, and the formats of their values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from driftcal.core import checks
from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap, MarginScale
from driftcal.core.types import Inputs
from driftcal.export.pieces import unscaled
from driftcal.live.settings import as_columns

ScoreScale = Literal["probabilities", "percent", "logits", "log-probs"]
DateOrder = Literal["dmy", "mdy", "ymd"]
TimeUnit = Literal["s", "ms", "us", "ns"]
ForecastRule = Literal["first", "all"]
OutcomeRule = Literal["first", "last", "max"]
_CHOICES = {
    "date_order": DateOrder,
    "time_unit": TimeUnit,
    "repeated_forecasts": ForecastRule,
    "repeated_outcomes": OutcomeRule,
}


@dataclass(frozen=True)
class Columns:
    """The columns and value formats of a log.

    Most fields are named after the flags of `driftcal replay`. Saved states store the field names,
    so they must not change.
    """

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
        for name, choices in _CHOICES.items():
            if value := getattr(self, name):
                checks.check_choice(value, name, get_args(choices))
        for name, value in vars(self).items():
            is_text = all(isinstance(each, str) for each in _listed(value))
            if value and name != "margin" and not is_text:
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
        context = self.context + self.number
        if twice := {name for name in context if context.count(name) > 1}:
            raise ValueError(f"{min(twice)!r} is named twice by --context and --number")
        if MODEL in context:
            raise ValueError("a column named 'model' cannot be context: name it with --model")
        if leaks := set(context) & {*self.outcome, self.outcome_time}:
            raise ValueError(f"{leaks.pop()!r} cannot be context: it comes with the outcome")
        if self.time is None and (self.outcome_time or self.row_window):
            raise ValueError(
                "--outcome-time and --row-window need --time, the time of each forecast"
            )

    @classmethod
    def of(cls, **given: Any) -> "Columns":
        """Build from arguments where None means the default, and one name may stand for a list."""
        lists = {each.name for each in fields(cls) if each.type == list[str]}
        given = {k: _listed(v) if k in lists else v for k, v in given.items() if v is not None}
        for name in {"positive", "negative", "classes", "ignore_label"} & given.keys():
            given[name] = list(map(str, given[name]))
        return cls(**given)

    @property
    def inputs(self) -> Inputs:
        """The kind of input that these score columns give a calibrator."""
        if len(self.score) == 1:
            return "binary"
        return "logits" if self.scale in ("logits", "log-probs") else "probabilities"

    @property
    def context_names(self) -> tuple[str, ...]:
        """The names of the context columns, as the calibrator knows them."""
        return (*self.context, *self.number, *[SEGMENT] * bool(self.segment))

    def calibrator_name(self, column: str) -> str:
        """The calibrator's name for a column of the log."""
        if column in self.context_names:
            return column
        return {self.segment: SEGMENT, self.model: MODEL}.get(column, column)

    def watching(self, watch: Any) -> tuple["Columns", list[str]]:
        """Add any watched column that is missing as a category. Also returns the watched names."""
        given = as_columns(watch, "watch")
        # A segment's column may also be context, and is then watched in both roles.
        names = [*map(self.calibrator_name, given), *[SEGMENT] * (self.segment in given)]
        names = as_columns(names, "watch")
        new = [name for name in names if name not in self.context_names]
        if twins := {name.casefold() for name in new} & {
            str(name).casefold() for name in (*self.context_names, self.segment)
        }:
            raise ValueError(f"--watch must spell {min(twins)!r} as the other flags do")
        return replace(self, context=self.context + new), names

    def without(self, names: Sequence[str]) -> "Columns":
        """A copy without these context columns."""
        context = [name for name in self.context if name not in names]
        return replace(self, context=context, number=[n for n in self.number if n not in names])

    @property
    def margin_scale(self) -> MarginScale | None:
        """The rescaling that the logits need, if any."""
        return MarginScale(**self.margin) if self.margin else None

    def with_margin_scale(self, frozen: FrozenMap) -> FrozenMap:
        """Wrap a map so that it takes the log's own margins, if those were rescaled."""
        scale = self.margin_scale
        return MarginMap(scale, frozen) if scale and scale != MarginScale() else frozen

    def renames(self, frozen: FrozenMap) -> dict[str, str | None] | None:
        """The log's columns for the segment and the model version, if the map uses context."""
        inner = unscaled(frozen)
        if not isinstance(inner, ContextMap):
            return None
        has_segments = self.segment and SEGMENT in inner.columns
        return {MODEL: self.model} | ({SEGMENT: self.segment} if has_segments else {})

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set. `segment` and `model` are always included."""
        return {k: v for k, v in vars(self).items() if v or k in ("segment", "model")}

    def reads(self, columns: Sequence[str]) -> bool:
        """Whether these names are its score columns, ignoring letter case and spacing."""
        from driftcal.tables.files.file import folded

        return list(map(folded, columns)) == list(map(folded, self.score))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
