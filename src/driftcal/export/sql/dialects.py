"""Each SQL engine's syntax for identifiers, literals and look-ups."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import numpy as np

from driftcal.core.types import Floats

Formula = Callable[..., str]

_FEW_PIECES = 8
_ESCAPES = {ord("\\"): "\\\\", ord("'"): "\\'", ord("\n"): "\\n", ord("\r"): "\\r"}


class Dialect(ABC):
    """Standard SQL. Each subclass overrides what its engine does differently."""

    quote_mark, least, greatest = '"', "least", "greatest"
    double, integer, string = "DOUBLE", "BIGINT", "VARCHAR"
    after_loading: tuple[str, ...] = ()
    uncollated = "{}"  # Text that compares exactly, whatever its column's collation.
    longest_name = math.inf  # In bytes, for engines that silently truncate names.

    def quoted(self, name: str) -> str:
        if not name or "\0" in name:
            raise ValueError(f"column is {name!r}: a name cannot be empty or hold a NUL")
        return self.quote_mark + self._escaped(name) + self.quote_mark

    def _escaped(self, name: str) -> str:
        return name.replace(self.quote_mark, self.quote_mark * 2)

    def text(self, value: str) -> str:
        return "'" + value.replace("'", "''") + "'"

    def number(self, value: float) -> str:
        """A literal that reads back as exactly this double. Without an exponent it is a DECIMAL."""
        digits = repr(float(value))
        return digits if "e" in digits else f"{digits}e0"

    @property
    def infinity(self) -> str:
        return self.as_double("'inf'")

    def as_double(self, value: str) -> str:
        return f"CAST({value} AS {self.double})"

    def as_text(self, value: str) -> str:
        return f"CAST({value} AS {self.string})"

    def if_between(self, column: str, low: str, high: str, result: str) -> str:
        """NULL unless the column is in range. NaN sorts above infinity, or compares as false."""
        value = self.as_double(column)
        return f"CASE WHEN {value} >= {low} AND {value} <= {high} THEN {result} END"

    def clip(self, value: str, low: float, high: float) -> str:
        return f"{self.least}({self.greatest}({value}, {self.number(low)}), {self.number(high)})"

    def product(self, left: str, right: str) -> str:
        return f"{left} * ({right})"

    @abstractmethod
    def let(self, name: str, value: str, body: Formula) -> str:
        """Bind a double to a variable, so that `body` can use it often and it is evaluated once."""

    def piece_of(self, value: str, starts: Floats) -> str:
        """The number of `starts` at or below a value, which must be at least the first of them."""
        places = np.arange(1.0, starts.size + 1)
        return self.let("_driftcal_p", value, lambda p: self.piecewise(p, starts, str, places))

    def piecewise(self, value: str, starts: Floats, formula: Formula, *tables: Floats) -> str:
        """`formula` of each table's entry for the value's piece, found by a binary search."""

        def search(first: int, end: int) -> str:
            if end - first == 1:
                return formula(*(self.number(table[first]) for table in tables))
            middle = (first + end) // 2
            return (
                f"CASE WHEN {value} < {self.number(starts[middle])} "
                f"THEN {search(first, middle)} ELSE {search(middle, end)} END"
            )

        return search(0, starts.size)

    def look_up(self, key: str, keys: Sequence[str], values: Floats) -> str:
        """The value for a text key, or NULL."""
        pairs = zip(map(self.text, keys), map(self.number, values), strict=True)
        return f"CASE {key} {' '.join(f'WHEN {k} THEN {v}' for k, v in pairs)} END"

    def bin_of(self, column: str, edges: Sequence[float]) -> str:
        """A number's bin, as text."""
        value = self.as_double(column)
        tests = [f"< {self.number(edge)}" for edge in edges] + [f"<= {self.infinity}"]
        cases = " ".join(f"WHEN {value} {test} THEN '{n}'" for n, test in enumerate(tests, 1))
        return f"CASE {cases} ELSE '0' END"

    def name_of(self, column: str, known: Collection[str]) -> str:
        """A category as text, spelled as in Python. `known` holds the map's categories."""
        text, is_float = self.uncollated.format(self.as_text(column)), self._is_float(column)
        if not is_float or not any(name.lstrip("-").isdigit() for name in known):
            return f"coalesce({text}, '')"
        # Integers with a gap are often stored as floats, which print as 3.0 and NaN.
        value = self.as_double(text)
        return (
            f"coalesce(CASE WHEN {is_float} THEN CASE WHEN lower({text}) LIKE '%nan' THEN '' "
            f"WHEN abs({value}) < 9e15 AND {value} = floor({value}) "
            f"THEN {self.as_text(f'CAST({value} AS {self.integer})')} END END, {text}, '')"
        )

    def _is_float(self, column: str) -> str | None:
        """A test of whether a column's type can hold fractions, where the engine has one."""
        return None


class DuckDB(Dialect):
    uncollated = "decode(encode({}))"

    def let(self, name: str, value: str, body: Formula) -> str:
        return f"list_transform([{value}], lambda {name}: {body(name)})[1]"

    def look_up(self, key: str, keys: Sequence[str], values: Floats) -> str:
        """A cast to an ENUM hashes the key, where a CASE or a MAP would try each in turn."""
        place = f"enum_code(TRY_CAST({key} AS ENUM({', '.join(map(self.text, keys))})))"
        return f"[{', '.join(map(self.number, values))}][CAST({place} AS BIGINT) + 1]"

    def _is_float(self, column: str) -> str:
        return f"split_part(typeof({column}), '(', 1) IN ('FLOAT', 'DOUBLE', 'DECIMAL')"


class Postgres(Dialect):
    """Tables are single constants, since the JIT compiler takes seconds over a tree of CASEs."""

    double, string = "float8", "text"
    after_loading = ("ANALYZE {}",)
    uncollated, longest_name = '({} COLLATE "C")', 63

    def text(self, value: str) -> str:
        """With an E, a backslash means the same whatever `standard_conforming_strings` says."""
        return "E" * ("\\" in value) + super().text(value.replace("\\", "\\\\"))

    def number(self, value: float) -> str:
        return f"{float(value)!r}::float8"

    def product(self, left: str, right: str) -> str:
        """A product that underflows is an error, so rounding takes each tiny factor to 0 first."""
        return " * ".join(f"({factor} + 1e-140 - 1e-140)" for factor in (left, right))

    def let(self, name: str, value: str, body: Formula) -> str:
        """OFFSET stops the planner from writing the value out again at each use."""
        return f"(SELECT {body(name)} FROM (SELECT {value} AS {name} OFFSET 0) AS {name}_row)"

    def piece_of(self, value: str, starts: Floats) -> str:
        return f"width_bucket({value}, {self._array(starts.tolist())})"

    def piecewise(self, value: str, starts: Floats, formula: Formula, *tables: Floats) -> str:
        piece = self.piece_of(value, starts)
        return formula(*(f"({self._array(table.tolist())})[{piece}]" for table in tables))

    def look_up(self, key: str, keys: Sequence[str], values: Floats) -> str:
        """A jsonb object keeps its keys sorted, and searches them by halves."""
        table = json.dumps(
            dict(zip(keys, map(repr, values.tolist()), strict=True)), ensure_ascii=False
        )
        return f"({self.text(table)}::jsonb ->> ({key}))::float8"

    def bin_of(self, column: str, edges: Sequence[float]) -> str:
        place = f"width_bucket({self.as_double(column)}, {self._array([*edges, math.nan])})"
        names = ",".join(map(str, range(1, len(edges) + 2)))
        return f"coalesce(('{{{names}}}'::text[])[{place} + 1], '0')"

    def name_of(self, column: str, known: Collection[str]) -> str:
        """A cast strips the padding of char(n), which a client receives and `concat` keeps."""
        name, padded = super().name_of(column, known), self.uncollated.format(f"concat({column})")
        if not any(each.endswith(" ") for each in known):
            return name
        return f"CASE WHEN right({padded}, 1) = ' ' THEN {padded} ELSE {name} END"

    def _is_float(self, column: str) -> str:
        return f"pg_typeof({column}) = ANY ('{{float4,float8,numeric}}'::regtype[])"

    @staticmethod
    def _array(values: Sequence[float]) -> str:
        return f"'{{{','.join(map(repr, values))}}}'::float8[]"


class SQLite(Dialect):
    # In double quotes, a misspelt name would be taken for a string.
    quote_mark, least, greatest = "`", "min", "max"
    double, string, infinity = "REAL", "TEXT", "9e999"

    def number(self, value: float) -> str:
        """The shortest digits can lie near a tie between doubles, which SQLite may misread."""
        return f"{value:.17e}"

    def if_between(self, column: str, low: str, high: str, result: str) -> str:
        in_range = super().if_between(column, low, high, result)
        return in_range.replace("WHEN", f"WHEN {self._is_number(column)} AND", 1)

    def let(self, name: str, value: str, body: Formula) -> str:
        return f"(SELECT {body(name)} FROM (SELECT {value} AS {name}))"

    def bin_of(self, column: str, edges: Sequence[float]) -> str:
        found = super().bin_of(column, edges)
        return f"CASE WHEN {self._is_number(column)} THEN {found} ELSE '0' END"

    def name_of(self, column: str, known: Collection[str]) -> str:
        """Booleans are stored as 1 and 0."""
        name = super().name_of(column, known)
        if {"true", "false"}.isdisjoint(known) or not {"0", "1"}.isdisjoint(known):
            return name
        return f"CASE {column} WHEN 1 THEN 'true' WHEN 0 THEN 'false' ELSE {name} END"

    def _is_number(self, column: str) -> str:
        """Any text casts to some number, but only text that spells one is equal to its cast."""
        return f"{column} = {self.as_double(column)}"

    def _is_float(self, column: str) -> str:
        return f"typeof({column}) = 'real'"


class Spark(Dialect):
    quote_mark, string = "`", "STRING"
    uncollated = "CAST(CAST({} AS BINARY) AS STRING)"  # COLLATE is unknown before Spark 4.

    def quoted(self, name: str) -> str:
        if "${" in name:
            raise ValueError(f"column is {name!r}: Spark expands ${{...}} even within quotes")
        return super().quoted(name)

    def text(self, value: str) -> str:
        return "'" + value.translate(_ESCAPES | {ord("$"): "\\u0024"}) + "'"

    def number(self, value: float) -> str:
        return f"{float(value)!r}D"

    @staticmethod
    def array(values: Floats) -> str:
        """A constant array. As one string it is a single node for the planner, not hundreds."""
        return f"CAST(split('{','.join(map(repr, values.tolist()))}', ',') AS ARRAY<DOUBLE>)"

    def let(self, name: str, value: str, body: Formula) -> str:
        return f"transform(array({value}), {name} -> {body(name)})[0]"

    def piecewise(self, value: str, starts: Floats, formula: Formula, *tables: Floats) -> str:
        """A search through arrays: a tree of CASEs would outgrow the JVM's limits on a method."""
        if starts.size <= _FEW_PIECES:
            return super().piecewise(value, starts, formula, *tables)
        piece, stride = "_driftcal_piece", "_driftcal_stride"
        strides = ", ".join(str(1 << bit) for bit in range(starts.size.bit_length())[::-1])
        ahead = f"{piece} + {stride}"
        advance = f"if(get({self.array(starts)}, {ahead}) <= {value}, {ahead}, {piece})"
        forecast = formula(*(f"{self.array(table)}[{piece}]" for table in tables))
        return (
            f"aggregate(array({strides}), 0, ({piece}, {stride}) -> {advance}, "
            f"{piece} -> {forecast})"
        )

    def look_up(self, key: str, keys: Sequence[str], values: Floats) -> str:
        names = ", ".join(map(self.text, keys))
        return f"try_element_at(map_from_arrays(array({names}), {self.array(values)}), {key})"

    def _is_float(self, column: str) -> str:
        return f"substring_index(typeof({column}), '(', 1) IN ('float', 'double', 'decimal')"


class BigQuery(Dialect):
    quote_mark, double, integer, string = "`", "FLOAT64", "INT64", "STRING"
    uncollated = "COLLATE({}, '')"

    def _escaped(self, name: str) -> str:
        """Names take the same escapes as strings, and a doubled mark would end them."""
        if "." in name:
            raise ValueError(f"column is {name!r}: a name in BigQuery cannot hold a dot")
        return name.translate(_ESCAPES | {ord("`"): "\\`", ord("'"): "'"})

    def text(self, value: str) -> str:
        return "'" + value.translate(_ESCAPES) + "'"

    def let(self, name: str, value: str, body: Formula) -> str:
        return f"(SELECT {body(name)} FROM UNNEST([{value}]) AS {name})"

    def piece_of(self, value: str, starts: Floats) -> str:
        return f"RANGE_BUCKET({value}, {self._array(starts)})"

    def piecewise(self, value: str, starts: Floats, formula: Formula, *tables: Floats) -> str:
        piece = self.piece_of(value, starts)
        return formula(*(f"{self._array(table)}[SAFE_ORDINAL({piece})]" for table in tables))

    def _array(self, values: Floats) -> str:
        return f"[{', '.join(map(self.number, values))}]"


class Snowflake(Dialect):
    uncollated = "COLLATE({}, '')"

    def text(self, value: str) -> str:
        return "'" + value.translate(_ESCAPES) + "'"

    def number(self, value: float) -> str:
        """A bare constant is a NUMBER, which keeps at most 37 decimal places."""
        return f"'{float(value)!r}'::DOUBLE"

    def let(self, name: str, value: str, body: Formula) -> str:
        return self.as_double(f"TRANSFORM([{value}], {name} DOUBLE -> {body(name)})[0]")


DIALECTS: dict[str, Dialect] = {
    "duckdb": DuckDB(),
    "postgres": Postgres(),
    "sqlite": SQLite(),
    "spark": Spark(),
    "bigquery": BigQuery(),
    "snowflake": Snowflake(),
}
