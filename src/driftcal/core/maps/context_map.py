"""A frozen map of every model version and all context.

For a binary score p, with c the version's curve at p, once its odds are multiplied by `odds`:

    base = logit(c) + level
    span = clip(base - centre, ±MAX_SPAN)
    logit q = base + Σ shifts + max(Σ slopes, LEAST_SLOPE)·span

The sums are over the terms in which the row's values have an entry. A multiclass map has no slopes,
and adds the level and the shifts to the log of each class's probability. What is added to logit(c),
or to a class, is kept within ±MAX_SHIFT. Last, the odds are kept within any `limits`.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, Self, get_args

import numpy as np

from driftcal.core import checks
from driftcal.core.context import (
    MISSING_NUMBER,
    MODEL,
    SEGMENT,
    Kind,
    Labels,
    Values,
    bins_of,
    read_context,
    read_row,
)
from driftcal.core.kernels.jit import numpy_only
from driftcal.core.maps import folding
from driftcal.core.maps.explanation import factors_of, log_odds, name_of
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.inverse import inverse, least_scores, rows_of
from driftcal.core.maps.shapes import LinearMap, between
from driftcal.core.names import UNNAMED, as_names
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Inputs, Ints

MAX_SPAN = 4.0
LEAST_SLOPE = -0.9
"""Above -1, so that within one context a higher score never gets a lower forecast."""

MAX_SHIFT = 30.0
_CLIP = 1e-15


class VersionMap(NamedTuple):
    """One model version: the index of its curve, its level (or each class's), and its `odds`."""

    curve: int
    level: list[float]
    odds: float


@dataclass(frozen=True, eq=False)
class Term:
    """The entries of one column, or of a pair. The model version is the column "model".

    Attributes:
        edges: For each column, None for a category, or where a number is cut.
        keys: For each column, each entry's value. For a number that is its bin: 0 if the number
            is missing, or else 1 more than the count of edges at or below it.
        shifts: Of shape (entries, 1), or one column a class.
    """

    columns: list[str]
    edges: list[list[float] | None]
    keys: list[list[Any]]
    shifts: Floats
    slopes: Floats
    # Built at once, so that no forecast waits for it.
    _entry_of: dict[Any, int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        entry_of = {key: entry for entry, key in enumerate(_joined(self.keys))}
        object.__setattr__(self, "_entry_of", entry_of)

    def entries(self, context: Mapping[str, Values], rows: int) -> Ints:
        """Each row's entry, or -1."""
        columns = []
        for name, edges in zip(self.columns, self.edges, strict=True):
            values: Any = context[name]
            keys = map(str, values) if edges is None else bins_of(values, np.array(edges)).tolist()
            columns.append(keys if len(values) == rows else repeat(*keys, rows))  # type: ignore[call-overload]
        found = map(self._entry_of.get, _joined(columns), repeat(-1))
        return np.fromiter(found, np.int64, rows)


def _joined(columns: Sequence[Iterable[Any]]) -> Iterable[Any]:
    """Each row's key, as `operator.itemgetter` would give it: a tuple only if it has to be."""
    return columns[0] if len(columns) == 1 else zip(*columns, strict=True)


class _OneRow:
    """The formula for one binary score, in plain Python: arrays would cost ten times as much."""

    def __init__(self, whole: "ContextMap") -> None:
        self._centre, self._limits = whole.centre, whole.limits
        curves = list(map(_for_one_score, whole.curves))
        self._versions = {
            name: (curves[v.curve], v.level[0], v.odds) for name, v in whole.versions.items()
        }
        self._newest, self._unnamed = self._versions[whole.models[-1]], whole.meant_by(UNNAMED)
        # A number's bin goes by the column and its edges, since terms may cut a column differently.
        self._cuts: dict[tuple[str, tuple[float, ...]], int] = {}
        self._terms = []
        self._absent: dict[Any, Any] = {}
        for term in whole.terms:
            places = [
                name
                if edges is None
                else self._cuts.setdefault((name, tuple(edges)), len(self._cuts))
                for name, edges in zip(term.columns, term.edges, strict=True)
            ]
            self._absent |= dict.fromkeys(places)
            self._terms.append((itemgetter(*places), term._entry_of, term.shifts, term.slopes))

    def __call__(self, p: float, row: dict[str, Any], model: str) -> float:
        keys = self._absent | row
        keys[MODEL] = model = self._unnamed if model == UNNAMED else model
        for (name, edges), place in self._cuts.items():
            if (value := row.get(name)) is not None:
                keys[place] = 0 if value == MISSING_NUMBER else 1 + bisect_right(edges, value)
        curve, level, odds = self._versions.get(model, self._newest)
        c, shift, slope = curve(folding.scaled(p, odds)), level, 0.0
        for key_of, entry_of, shifts, slopes in self._terms:
            if (entry := entry_of.get(key_of(keys))) is not None:
                shift += shifts.item(entry)
                slope += slopes.item(entry)
        if slope:
            clipped = _within(c, _CLIP, 1 - _CLIP)
            span = math.log(clipped / (1 - clipped)) + level - self._centre
            shift += max(slope, LEAST_SLOPE) * _within(span, -MAX_SPAN, MAX_SPAN)
        q: float = folding.scaled(c, math.exp(_within(shift, -MAX_SHIFT, MAX_SHIFT)))
        return folding.within(q, p, self._limits) if self._limits else q


def _within(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


def _for_one_score(curve: FrozenMap) -> Callable[[float], float]:
    if not isinstance(curve, LinearMap):
        return numpy_only()(curve.calibrate)
    knots, values = curve.knots.tolist(), curve.values.tolist()

    def interpolate(p: float) -> float:
        above = bisect_right(knots, p)
        if not 0 < above < len(knots):
            return float(values[max(above - 1, 0)])
        share = (p - knots[above - 1]) / (knots[above] - knots[above - 1])
        q: float = between.py_func(values[above - 1], values[above], share)  # type: ignore[attr-defined]
        return q

    return interpolate


@dataclass(frozen=True, eq=False, repr=False)
class ContextMap(FrozenMap, kind="context_map"):
    """What `LiveCalibrator.freeze(context=True)` returns.

    Attributes:
        versions: By name, least recently used first. An unknown version is forecast as a new one
            would be: with the curve and level of the last.
        columns: The kind of each column of context, "category" or "number".
        limits: The least and the most that a score's odds are multiplied by, if there are any.
        thresholds: By goal, the forecast from which to act. It is infinite if none will do.
    """

    curves: Sequence[FrozenMap]
    versions: Mapping[str, VersionMap]
    columns: Mapping[str, Kind]
    terms: Sequence[Term]
    centre: float
    limits: tuple[float, float] | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    _one_row: _OneRow | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_one_row", _OneRow(self) if self.inputs == "binary" else None)

    @property
    def inputs(self) -> Inputs:
        """What `calibrate` takes: "binary", "logits" or "probabilities"."""
        return self.curves[0].inputs

    @property
    def n_classes(self) -> int | None:
        """How many classes a multiclass row must have, if that is known."""
        return None if self.inputs == "binary" else len(self.version(None).level) or None

    @property
    def models(self) -> list[str]:
        """The names of the model versions."""
        return list(self.versions)

    def meant_by(self, name: str) -> str:
        """If no version is unnamed, no name means the one used last."""
        return self.models[-1] if name == UNNAMED and name not in self.versions else name

    def version(self, name: str | None) -> VersionMap:
        """The curve and level of a version, or of an unknown one."""
        return self.versions.get(name) or self.versions[self.models[-1]]  # type: ignore[arg-type]

    def calibrate(
        self, scores: Any, /, *, context: Any = None, segment: Any = None, model: Any = None
    ) -> Any:
        """The live calibrator's forecasts when it was frozen, from the same arguments.

        A call gives the same bits in any process, so a logged forecast can be made again.
        """
        if isinstance(scores, float) and self._one_row:
            row, name = self._read_one(scores, context, segment, model)
            return self._one_row(float(scores), row, name)
        with numpy_only():
            return self._calibrate_rows(scores, context, segment, model)

    def _calibrate_rows(self, scores: Any, context: Any, segment: Any, model: Any) -> Any:
        if self.inputs == "binary":
            table, is_lone = checks.check_scores(scores, "p"), checks.is_number(scores)
        else:
            shape = checks.check_logits(scores, "p", self.inputs, self.n_classes).shape
            table = checks.as_floats(scores, "p").reshape(shape)
            is_lone = len(table) == 1 and np.ndim(scores) == 1
        forecasts = self._forecast_rows(table, self._read(context, segment, model, len(table)))
        if is_lone:
            return forecasts.item() if self.inputs == "binary" else forecasts[0]
        return forecasts

    def inverse(
        self, q: Any, /, *, context: Any = None, segment: Any = None, model: Any = None
    ) -> Any:
        """As `FrozenMap.inverse`, for one context, or with a threshold for each row of context."""
        rows = rows_of(context, segment, model)
        forecast = partial(self.calibrate, context=context, segment=segment, model=model)
        solve = partial(least_scores, forecast, self._turns(), is_by_row=rows is not None)
        return inverse(self.inputs, solve, q, rows)

    def _turns(self) -> Floats:
        """Context keeps the order of a curve's forecasts."""
        own = ((self.curves[v.curve]._turns(), 1 / v.odds) for v in self.versions.values())
        return np.concatenate([folding.scaled(*each) for each in own])

    def select(self, *, context: Any = None, segment: Any = None, model: Any = None) -> FrozenMap:
        """The map of one context and one version, in a standard shape, to within 1e-6."""
        row = self._read(context, segment, model, 1)
        version = self.version(str(row[MODEL][0]))
        curve, (shifts, slopes) = self.curves[version.curve], self._sum_terms(row, 1)
        if self.inputs != "binary":
            total = np.clip(shifts[0] + version.level, -MAX_SHIFT, MAX_SHIFT)
            return folding.with_class_weights(curve, total)
        shift = None if slopes[0] or self.limits else float(version.level[0] + shifts[0, 0])
        return folding.folded(curve, version.odds, shift, lambda p: self._forecast_rows(p, row))

    def explain(
        self, scores: Any, /, *, context: Any = None, segment: Any = None, model: Any = None
    ) -> dict[str, Any]:
        """As `FrozenMap.explain`, with factors for the level, the version and the context too."""

        def correct(table: Floats) -> tuple[Floats, dict[str, Floats]]:
            row = self._read(context, segment, model, len(table))
            is_known = self.inputs == "binary" or self.n_classes
            q, parts = self._forecast_rows(table, row), self._parts(table, row) if is_known else {}
            if self.limits:
                unlimited = replace(self, limits=None)._forecast_rows(table, row)
                parts["limit"] = log_odds(q) - log_odds(unlimited)
            return q, parts

        return factors_of(self.inputs, scores, correct, self.n_classes)

    def _parts(self, scores: Floats, row: Mapping[str, Values]) -> dict[str, Floats]:
        """The logs of all factors but the curve's. A version's level counts against the newest's.

        Where a bound cuts a sum short, its terms are all scaled alike.
        """
        names = np.broadcast_to(np.array(row[MODEL], object), n := len(scores))
        levels = np.array([self.version(name).level for name in names])
        level, (curved, spans) = np.array(self.version(None).level), np.zeros((2, n, 1))
        for name in dict.fromkeys(names) if self.inputs == "binary" else ():
            own, version = names == name, self.version(name)
            curve = self.curves[version.curve].calibrate
            after = log_odds(curve(folding.scaled(scores[own], version.odds)))
            curved[own] = after - log_odds(curve(scores[own]))
            spans[own] = (after + version.level - self.centre).clip(-MAX_SPAN, MAX_SPAN)
        shifts = {"level": level + 0 * levels, MODEL: levels - level}
        shifts |= {name_of([column]): 0 * levels for column in sorted(self.columns)}
        slopes = {name: np.zeros((n, 1)) for name in shifts}
        for term in self.terms:
            if all(column in row for column in term.columns):
                entries, name = term.entries(row, n), name_of(term.columns)
                is_found = (entries >= 0)[:, None]
                shifts[name] = shifts.get(name, 0) + term.shifts[entries] * is_found
                slopes[name] = slopes.get(name, 0) + term.slopes[entries, None] * is_found
        kept = LEAST_SLOPE / np.minimum(sum(slopes.values()), LEAST_SLOPE)
        parts = {name: shifts[name] + kept * slopes[name] * spans for name in shifts}
        kept = MAX_SHIFT / np.maximum(np.abs(sum(parts.values())), MAX_SHIFT)
        parts = {name: kept * part for name, part in parts.items()}
        return parts | {MODEL: parts[MODEL] + curved}

    def without(self, column: str, name: str) -> "ContextMap":
        """The same map, with no entry for one value of a category."""
        terms = []
        for term in self.terms:
            keys = term.keys[term.columns.index(column)] if column in term.columns else ()
            if name not in keys:
                terms.append(term)
            elif kept := [entry for entry, key in enumerate(keys) if key != name]:
                own = [[each[entry] for entry in kept] for each in term.keys]
                terms.append(
                    Term(term.columns, term.edges, own, term.shifts[kept], term.slopes[kept])
                )
        return replace(self, terms=terms)

    def _read(self, context: Any, segment: Any, model: Any, rows: int) -> dict[str, Values]:
        columns = with_segment(read_context(context, rows, self.columns), segment, rows)
        names: Labels = [self.meant_by(str(name)) for name in as_names(model, MODEL, rows)]
        return columns | {MODEL: names}

    def _forecast(self, scores: Floats, /) -> Floats:
        return self._forecast_rows(scores, self._read(None, None, None, len(scores)))

    def _read_one(
        self, p: float, context: Any, segment: Any, model: Any
    ) -> tuple[dict[str, Any], str]:
        if not 0.0 <= p <= 1.0:
            checks.check_scores(p, "p")
        row = {} if context is None else read_row(context, self.columns)
        if segment is not None:
            row[SEGMENT] = str(with_segment({name: [] for name in row}, segment, 1)[SEGMENT][0])
        return row, UNNAMED if model is None else str(as_names(model, MODEL, 1)[0])

    def _forecast_rows(self, scores: Floats, context: Mapping[str, Values]) -> Floats:
        if not len(scores):
            return scores.copy()
        shifts, slopes = self._sum_terms(context, len(scores))
        forecasts, levels, names = np.empty(scores.shape), np.empty(shifts.shape), context[MODEL]
        by_row = np.array(names, object)
        for name in dict.fromkeys(names):
            own, version = (
                by_row == name if len(names) > 1 else slice(None),
                self.version(str(name)),
            )
            given = scores[own] if version.odds == 1 else folding.scaled(scores[own], version.odds)
            forecasts[own], levels[own] = self.curves[version.curve].calibrate(given), version.level
        shifts += levels
        if self.inputs != "binary":
            if shifts.size:  # Until the classes are known, there is nothing to add.
                forecasts *= np.exp(np.clip(shifts, -MAX_SHIFT, MAX_SHIFT))
            forecasts /= forecasts.sum(axis=1, keepdims=True)
            return forecasts
        clipped = np.clip(forecasts, _CLIP, 1 - _CLIP)
        spans = np.log(clipped / (1 - clipped)) + levels[:, 0] - self.centre
        shift = shifts[:, 0] + np.maximum(slopes, LEAST_SLOPE) * np.clip(spans, -MAX_SPAN, MAX_SPAN)
        result: Floats = folding.scaled(forecasts, np.exp(np.clip(shift, -MAX_SHIFT, MAX_SHIFT)))
        return folding.within(result, scores, self.limits) if self.limits else result

    def _sum_terms(self, context: Mapping[str, Values], rows: int) -> tuple[Floats, Floats]:
        shifts, slopes = np.zeros((rows, len(self.version(None).level))), np.zeros(rows)
        for term in self.terms:
            if all(name in context for name in term.columns):
                entries = term.entries(context, rows)
                shifts += term.shifts[entries] * (entries >= 0)[:, None]
                slopes += term.slopes[entries] * (entries >= 0)
        return shifts, slopes

    def _to_state(self) -> State:
        terms = [
            {"columns": t.columns, "edges": t.edges, "keys": t.keys}
            | {"shifts": t.shifts.tolist(), "slopes": t.slopes.tolist()}
            for t in self.terms
        ]
        settings = {
            "curves": [json.loads(curve.to_json()) for curve in self.curves],
            "versions": [{"name": name, **v._asdict()} for name, v in self.versions.items()],
            "columns": dict(self.columns),
            "terms": terms,
            "centre": self.centre,
        }
        if self.limits:
            settings["limits"] = list(self.limits)
        if self.thresholds:
            cuts = self.thresholds.items()
            settings["thresholds"] = {name: c if c < math.inf else None for name, c in cuts}
        return State(self._kind, settings)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        saved = state.settings
        curves = [FrozenMap.from_json(json.dumps(curve)) for curve in saved["curves"]]
        versions = {}
        for version in saved["versions"]:
            curve = checks.check_count(version["curve"], "curve", 0, len(curves) - 1)
            odds = checks.check_real(version["odds"], "odds", above=True)
            level = _finite(version["level"], 1).tolist()
            versions[str(version["name"])] = VersionMap(curve, level, odds)
        widths = {len(version.level) for version in versions.values()}
        if len(widths) != 1 or len({c.inputs for c in curves}) != 1:
            raise ValueError("it needs a version, and all versions must take the same scores")
        if (widths == {1}) != (curves[0].inputs == "binary") or ContextMap in map(type, curves):
            raise ValueError("its curves do not suit its levels")
        kinds = dict(saved["columns"])
        for kind in kinds.values():
            checks.check_choice(kind, "a column's kind", get_args(Kind))
        terms = [_checked_term(term, kinds, max(widths)) for term in saved["terms"]]
        limits = None
        if "limits" in saved:
            low, high = _finite(saved["limits"], 1).tolist()
            if not (0 < low <= high and widths == {1}):
                raise ValueError("its limits are out of order, or it is not binary")
            limits = low, high
        thresholds = {
            str(name): math.inf if cut is None else checks.check_real(cut, "a threshold", 0, 1)
            for name, cut in dict(saved.get("thresholds", {})).items()
        }
        centre = float(_finite(saved["centre"], 0))
        return cls(curves, versions, kinds, terms, centre, limits, thresholds)


def threshold_in(frozen: FrozenMap, goal: str) -> float:
    """The cut-off that a map holds for a goal."""
    thresholds = frozen.thresholds if isinstance(frozen, ContextMap) else {}
    if goal not in thresholds:
        raise ValueError(f"the map has no goal {goal!r}: it has {', '.join(thresholds) or 'none'}")
    return thresholds[goal]


def with_segment(context: dict[str, Values], segment: Any, rows: int) -> dict[str, Values]:
    """Checked context, with `segment=` as one more column."""
    if segment is not None:
        if SEGMENT in context:
            raise ValueError('segment is given twice: as segment= and as context["segment"]')
        context[SEGMENT] = as_names(segment, SEGMENT, rows)
    return context


def _finite(values: Any, ndim: int) -> Floats:
    array = checks.as_floats(values, "a number of the map")
    if array.ndim != ndim or not np.isfinite(array).all():
        raise ValueError("a number of the map is not finite, or is out of range")
    return array


def _checked_term(saved: dict[str, Any], kinds: Mapping[str, Kind], width: int) -> Term:
    shifts, slopes = _finite(saved["shifts"], 2), _finite(saved["slopes"], 1)
    for name, edges, keys in zip(saved["columns"], saved["edges"], saved["keys"], strict=True):
        is_number = name != MODEL and kinds[name] == "number"
        is_cut = edges is not None and (np.diff(_finite(edges, 1)) > 0).all()
        has_keys = set(map(type, keys)) == {int if is_number else str} and len(keys) == slopes.size
        if not (is_cut if is_number else edges is None) or not has_keys:
            raise ValueError(f"the entries of {name!r} do not suit it")
    if not saved["columns"] or shifts.shape != (slopes.size, width):
        raise ValueError("a term needs a column, and a shift and a slope for each entry")
    return Term(list(saved["columns"]), list(saved["edges"]), list(saved["keys"]), shifts, slopes)
