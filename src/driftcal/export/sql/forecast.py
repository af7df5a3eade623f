"""A map's forecast as one SQL expression, with optional joins for its long look-ups."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from driftcal.core.context import MODEL
from driftcal.core.maps import shapes
from driftcal.core.maps.context_map import LEAST_SLOPE, MAX_SHIFT, MAX_SPAN, ContextMap, Term
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.names import UNNAMED
from driftcal.core.types import Floats
from driftcal.export.pieces import Lines, is_writable, lines_of, terms_of
from driftcal.export.sql import curves, spark_grid
from driftcal.export.sql.dialects import Dialect, Spark

_FEW_ENTRIES = 32
_MAX_JOINS = 40  # SQLite allows 64 tables in a query.
_TINY = 1e-290  # Odds from this to its reciprocal stay in range under any shift.


class Join(NamedTuple):
    """A left join that finds the expression `key` among `keys`, and gives that row of `columns`."""

    alias: str
    key: str
    keys: list[str]
    columns: dict[str, Floats]


class Forecast:
    """The `expression` for a binary map, and the `joins` whose columns it reads.

    `column` and the values of `sources` are SQL, already quoted.
    """

    def __init__(
        self,
        sql: Dialect,
        frozen: FrozenMap,
        column: str,
        sources: Mapping[str, str],
        may_join: bool = False,
    ) -> None:
        if frozen.inputs != "binary":
            raise ValueError(
                "a multiclass map has no form as one SQL expression: export ONNX or JSON"
            )
        self._sql, self._sources, self._may_join = sql, sources, may_join
        self.joins: list[Join] = []
        self.expression = self._checked(frozen, column)

    def _checked(self, frozen: FrozenMap, column: str) -> str:
        sql = self._sql
        score = sql.as_double(column)
        if isinstance(sql, Spark) and isinstance(frozen, shapes.GridMap):
            return spark_grid.interpolate(score, *map(sql.array, spark_grid.lines_on_grid(frozen)))
        if isinstance(frozen, MarginMap):
            p = curves.probability_of(sql, frozen.scale, score)
            if isinstance(frozen.then, ContextMap):  # A join's key cannot see a `let` variable.
                forecast = self._with_context(frozen.then, f"({p})")
            else:
                forecast = sql.let("_driftcal_p", p, lambda p: curves.curve(sql, frozen.then, p))
            return sql.if_between(column, f"-{sql.infinity}", sql.infinity, forecast)
        if isinstance(frozen, ContextMap):
            return sql.if_between(column, "0", "1", self._with_context(frozen, score))
        forecast = self._joined_curves([frozen], "0", score) or curves.curve(sql, frozen, score)
        return sql.if_between(column, "0", "1", forecast)

    def _with_context(self, frozen: ContextMap, p: str) -> str:
        sql, terms = self._sql, terms_of(frozen, self._sources)
        names = self._names(frozen, terms)
        level = self._by_version(frozen, names, [v.level[0] for v in frozen.versions.values()])
        shifts, slopes = [level], []
        for term in sorted(terms, key=lambda term: -term.slopes.size):
            shift, slope = self._entry(term, names)
            shifts += [f"coalesce({shift}, 0)"] * bool(term.shifts.any())
            slopes += [f"coalesce({slope}, 0)"] * bool(term.slopes.any())

        def corrected(c: str) -> str:
            tiny, shift = sql.number(_TINY), " + ".join(shifts)
            against = f"{sql.greatest}(1 / {sql.greatest}({c}, {tiny}) - 1, {tiny})"
            if slopes:
                slope = f"{sql.greatest}({' + '.join(slopes)}, {sql.number(LEAST_SLOPE)})"
                span = f"{level} - {sql.number(frozen.centre)} - ln({against})"
                shift += f" + {sql.product(slope, sql.clip(span, -MAX_SPAN, MAX_SPAN))}"
            return f"1 / (1 + {against} * exp(-{sql.clip(shift, -MAX_SHIFT, MAX_SHIFT)}))"

        q = sql.let("_driftcal_curve", self._curves(frozen, names, p), corrected)
        if frozen.limits:
            low, high = (curves.scaled_odds(sql, p, sql.number(each)) for each in frozen.limits)
            q = f"{sql.least}({sql.greatest}({q}, {low}), {high})"
        return q

    def _names(self, frozen: ContextMap, terms: Sequence[Term]) -> dict[str, str]:
        """Each category's value, and the version's name, as text."""
        sql, known = self._sql, {MODEL: set(frozen.models)}
        for term in terms:
            for name, edges, keys in zip(term.columns, term.edges, term.keys, strict=True):
                if edges is None:
                    known.setdefault(name, set()).update(keys)
        names = {n: sql.name_of(s, known[n]) for n, s in self._sources.items() if n in known}
        unnamed = sql.text(frozen.meant_by(UNNAMED))
        model = f"coalesce(nullif({names[MODEL]}, ''), {unnamed})" if MODEL in names else unnamed
        return names | {MODEL: model}

    def _by_version(self, frozen: ContextMap, names: dict[str, str], values: list[float]) -> str:
        """One of `values`, by the row's version. An unknown one takes the last."""
        sql, others = self._sql, dict(zip(frozen.models, values, strict=True))
        if MODEL not in self._sources:
            return sql.number(others[frozen.meant_by(UNNAMED)])
        others = {name: v for name, v in others.items() if v != values[-1] and is_writable(name)}
        if not others:
            return sql.number(values[-1])
        found = sql.look_up(names[MODEL], list(others), np.array([*others.values()], float))
        return f"coalesce({found}, {sql.number(values[-1])})"

    def _curves(self, frozen: ContextMap, names: dict[str, str], p: str) -> str:
        """The forecast of the row's version's curve."""
        sql, choices = self._sql, frozen.curves
        which = self._by_version(frozen, names, [v.curve for v in frozen.versions.values()])
        if MODEL not in self._sources:
            choices, which = [choices[frozen.version(frozen.meant_by(UNNAMED)).curve]], "0"
        odds = [version.odds for version in frozen.versions.values()]
        if set(odds) != {1}:  # A join reads its key for invalid scores too, hence the clip.
            p, multiplier = sql.clip(p, 0, 1), self._by_version(frozen, names, odds)
            p = f"({curves.scaled_odds(sql, p, multiplier)})"

        def chosen(p: str) -> str:
            each = [curves.curve(sql, choice, p) for choice in choices]
            cases = " ".join(f"WHEN {place} THEN {curve}" for place, curve in enumerate(each))
            return f"CASE {which} {cases} END" if len(each) > 1 else each[0]

        return self._joined_curves(choices, which, p) or sql.let("_driftcal_p", p, chosen)

    def _joined_curves(self, choices: Sequence[FrozenMap], which: str, p: str) -> str | None:
        """One join for all the curves, if they are lines that start at the same scores."""
        sql = self._sql
        lines = [lines_of(each) for each in choices if isinstance(each, shapes.LinearMap)]
        if not self._may_join or len(lines) < len(choices):
            return None
        starts = max((each.starts for each in lines), key=len)
        if starts.size <= _FEW_ENTRIES or not all(np.isin(e.starts, starts).all() for e in lines):
            return None
        by_curve = [np.array(e)[:, e.starts.searchsorted(starts, "right") - 1] for e in lines]
        columns = dict(zip(Lines._fields, np.hstack(by_curve), strict=True))
        piece = sql.piece_of(p, starts)
        key = sql.as_text(f"CAST({which} * {starts.size} + {piece} AS {sql.integer})")
        keys = list(map(str, range(1, columns["starts"].size + 1)))
        return curves.line(sql, p, *self._join(key, keys, columns))

    def _entry(self, term: Term, names: dict[str, str]) -> list[str]:
        """The row's shift and slope in one term, or NULLs."""
        sql = self._sql
        parts = [
            names[name] if edges is None else sql.bin_of(self._sources[name], edges)
            for name, edges in zip(term.columns, term.edges, strict=True)
        ]
        # With a separator that no known value contains, keys cannot collide.
        used = set("".join(str(value) for column in term.keys for value in column))
        marks = itertools.chain("|~^", map(chr, itertools.count(0xE000)))
        mark = next(mark for mark in marks if mark not in used)
        key = f" || {sql.text(mark)} || ".join(parts)
        keys = [mark.join(map(str, values)) for values in zip(*term.keys, strict=True)]
        columns = {"shifts": term.shifts[:, 0], "slopes": term.slopes}
        if self._may_join and len(keys) > _FEW_ENTRIES and len(self.joins) < _MAX_JOINS:
            return self._join(key, keys, columns)
        return [sql.look_up(key, keys, values) for values in columns.values()]

    def _join(self, key: str, keys: list[str], columns: dict[str, Floats]) -> list[str]:
        alias = f"_driftcal_{len(self.joins)}"
        self.joins.append(Join(alias, key, keys, columns))
        return [f"{alias}.{self._sql.quoted(name)}" for name in columns]
