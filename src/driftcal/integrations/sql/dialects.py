"""How each engine writes a name, a double and a look-up."""

from collections.abc import Callable

from driftcal.core.types import Floats

Formula = Callable[..., str]

_FEW_PIECES = 8


class Dialect:
    """Writes SQL about one column of scores. As it stands, it suits DuckDB."""

    quote_mark, double, least, greatest = '"', "DOUBLE", "least", "greatest"

    def __init__(self, column: str) -> None:
        if not column or "\0" in column:
            raise ValueError(f"column is {column!r}: a name cannot be empty or hold a NUL")
        self.column = column
        self.score = f"CAST({self.quoted(column)} AS {self.double})"

    def quoted(self, name: str) -> str:
        mark = self.quote_mark
        return mark + name.replace(mark, mark * 2) + mark

    def number(self, value: float) -> str:
        """A literal that reads back as exactly this double. Without an exponent it is a DECIMAL."""
        digits = repr(float(value))
        return digits if "e" in digits else f"{digits}e0"

    def if_valid(self, forecast: str) -> str:
        """NULL unless the score is a probability. NaN sorts above 1 wherever it exists."""
        return f"CASE WHEN {self.score} >= 0 AND {self.score} <= 1 THEN {forecast} END"

    def clip(self, value: str, low: float, high: float) -> str:
        return f"{self.least}({self.greatest}({value}, {self.number(low)}), {self.number(high)})"

    def product(self, left: str, right: str) -> str:
        return f"{left} * ({right})"

    def piecewise(self, starts: Floats, formula: Formula, *tables: Floats) -> str:
        """`formula` of each table's entry for the score's piece, found by a binary search."""

        def search(first: int, end: int) -> str:
            if end - first == 1:
                return formula(*(self.number(table[first]) for table in tables))
            middle = (first + end) // 2
            return (
                f"CASE WHEN {self.score} < {self.number(starts[middle])} "
                f"THEN {search(first, middle)} ELSE {search(middle, end)} END"
            )

        return search(0, starts.size)


class Postgres(Dialect):
    double = "float8"

    def number(self, value: float) -> str:
        return f"{float(value)!r}::float8"

    def product(self, left: str, right: str) -> str:
        """A product that underflows is an error, so rounding takes each tiny factor to 0 first."""
        return " * ".join(f"({factor} + 1e-140 - 1e-140)" for factor in (left, right))


class SQLite(Dialect):
    # In double quotes, a misspelt name would be taken for a string.
    quote_mark, double, least, greatest = "`", "REAL", "min", "max"

    def number(self, value: float) -> str:
        """The shortest digits can lie near a tie between doubles, which SQLite may misread."""
        return f"{value:.17e}"

    def if_valid(self, forecast: str) -> str:
        """Any text casts to some number, but only text that spells one is equal to its cast."""
        is_number = f"{self.quoted(self.column)} = {self.score}"
        return f"CASE WHEN {is_number} THEN {super().if_valid(forecast)} END"


class Spark(Dialect):
    quote_mark = "`"

    def quoted(self, name: str) -> str:
        if "${" in name:
            raise ValueError(f"column is {name!r}: Spark expands ${{...}} even within quotes")
        return super().quoted(name)

    def number(self, value: float) -> str:
        return f"{float(value)!r}D"

    @staticmethod
    def array(values: Floats) -> str:
        """A constant array. As one string it is a single node for the planner, not hundreds."""
        return f"CAST(split('{','.join(map(repr, values.tolist()))}', ',') AS ARRAY<DOUBLE>)"

    def piecewise(self, starts: Floats, formula: Formula, *tables: Floats) -> str:
        """A search through arrays: a tree of CASEs would outgrow the JVM's limits on a method."""
        if starts.size <= _FEW_PIECES:
            return super().piecewise(starts, formula, *tables)
        # A variable of the same name would hide the column.
        piece, stride = ("piece", "stride") if self.column.lower() in ("i", "j") else ("i", "j")
        strides = ", ".join(str(1 << bit) for bit in range(starts.size.bit_length())[::-1])
        ahead = f"{piece} + {stride}"
        advance = f"if(get({self.array(starts)}, {ahead}) <= {self.score}, {ahead}, {piece})"
        forecast = formula(*(f"{self.array(table)}[{piece}]" for table in tables))
        return (
            f"aggregate(array({strides}), 0, ({piece}, {stride}) -> {advance}, "
            f"{piece} -> {forecast})"
        )


DIALECTS = {"duckdb": Dialect, "postgres": Postgres, "sqlite": SQLite, "spark": Spark}
