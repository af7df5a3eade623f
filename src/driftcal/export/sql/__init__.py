"""Generating SQL for a frozen binary map."""

from driftcal.core import checks
from driftcal.core.maps.context_map import threshold_in
from driftcal.core.maps.frozen import FrozenMap
from driftcal.export.pieces import Renames, check_frozen, sources_of, unscaled
from driftcal.export.sql.dialects import DIALECTS, Dialect
from driftcal.export.sql.forecast import Forecast
from driftcal.export.sql.tables import SOURCE, SqlTables, tables_for

__all__ = ["SqlTables", "to_sql", "to_sql_tables"]


def to_sql(
    frozen: FrozenMap,
    column: str,
    dialect: str = "duckdb",
    *,
    columns: Renames | None = None,
    goal: str | None = None,
) -> str:
    """Translate a map into one SQL expression that calibrates the scores in `column`.

    NULL, NaN and scores outside [0, 1] give NULL.

    >>> import duckdb, driftcal
    >>> calibrator = driftcal.AutoCalibrator()
    >>> calibrator.learn([0.6] * 1000, [1, 0, 0, 0, 0] * 200)
    >>> forecast = to_sql(calibrator.freeze(), "p", dialect="duckdb")
    >>> duckdb.sql(f"SELECT round({forecast}, 2) FROM (VALUES (0.6), (1.5)) AS log(p)").fetchall()
    [(0.2,), (None,)]

    Args:
        frozen: What a binary calibrator's `freeze()` returned.
        column: A column's name, unquoted. Dots are part of the name.
        dialect: "duckdb", "postgres", "sqlite", "spark", "bigquery" or "snowflake".
        columns: A map with context reads each of its columns by name, and the version from
            "model". Give another name for any of them here, or None if the table lacks it.
        goal: One of the map's `thresholds`. The expression is then whether to act.
    """
    sql = _dialect_for(frozen, column, dialect)
    sources = {name: sql.quoted(source) for name, source in sources_of(frozen, columns).items()}
    forecast = Forecast(sql, frozen, sql.quoted(column), sources).expression
    if goal is None:
        return forecast
    cut = threshold_in(unscaled(frozen), goal)
    return f"({forecast}) >= {sql.number(min(cut, 2.0))}"


def to_sql_tables(
    frozen: FrozenMap,
    column: str,
    dialect: str = "duckdb",
    *,
    source: str,
    prefix: str = "driftcal",
    columns: Renames | None = None,
) -> SqlTables:
    """Translate a map into look-up tables and a short query, with the forecasts of `to_sql`.

    Args:
        frozen: As for `to_sql`.
        column: As for `to_sql`.
        dialect: As for `to_sql`.
        source: The table or view that holds the scores, as in "events" or "shop.events".
        prefix: How the look-up tables' names start, with their schema if they need one.
        columns: As for `to_sql`.
    """
    sql = _dialect_for(frozen, column, dialect)
    sources = {n: f"{SOURCE}.{sql.quoted(s)}" for n, s in sources_of(frozen, columns).items()}
    forecast = Forecast(sql, frozen, f"{SOURCE}.{sql.quoted(column)}", sources, may_join=True)
    return tables_for(sql, forecast, source, prefix)


def _dialect_for(frozen: FrozenMap, column: str, dialect: str) -> Dialect:
    check_frozen(frozen)
    if not isinstance(column, str):
        raise TypeError(f"column is {column!r}: it must be a column's name")
    return DIALECTS[checks.check_choice(dialect, "dialect", list(DIALECTS))]
