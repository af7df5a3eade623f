"""A frozen binary map as one SQL expression."""

from driftcal.core import checks, maps
from driftcal.core.frozen import FrozenMap
from driftcal.core.mathematics import LOGIT_CLIP
from driftcal.integrations.pieces import bucket_starts, check_frozen, lines_of
from driftcal.integrations.sql import spark_grid
from driftcal.integrations.sql.dialects import DIALECTS, Dialect, Spark

__all__ = ["to_sql"]

_EXP_LIMIT = 700.0  # PostgreSQL raises where exp would overflow or underflow.


def to_sql(frozen: FrozenMap, column: str, dialect: str = "duckdb") -> str:
    """One expression that turns the raw scores in `column` into forecasts.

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
        dialect: "duckdb", "postgres", "sqlite" or "spark".
    """
    check_frozen(frozen)
    if not isinstance(column, str):
        raise TypeError(f"column is {column!r}: it must be a column's name")
    sql = DIALECTS[checks.check_choice(dialect, "dialect", list(DIALECTS))](column)
    if isinstance(sql, Spark) and isinstance(frozen, maps.GridMap):
        return spark_grid.interpolate(sql.score, *map(sql.array, spark_grid.lines_on_grid(frozen)))
    return sql.if_valid(_forecast(frozen, sql))


def _forecast(frozen: FrozenMap, sql: Dialect) -> str:
    """The forecast for a score that is known to be valid."""
    p = sql.score

    def line(start: str, width: str, low: str, rise: str) -> str:
        return f"{low} + {sql.product(rise, f'({p} - {start}) / {width}')}"

    def scaled_odds(multiplier: str) -> str:
        scaled = sql.product(multiplier, p)
        return f"{scaled} / (1 - {p} + {scaled})"

    match frozen:
        case maps.LinearMap() | maps.BucketRateMap():
            lines = lines_of(frozen)
            return sql.piecewise(lines.starts, line, *lines)
        case maps.BucketOddsMap(multipliers):
            return sql.piecewise(bucket_starts(multipliers.size), scaled_odds, multipliers)
        case maps.LogisticMap(slope, intercept):
            clipped = sql.clip(p, LOGIT_CLIP, 1 - LOGIT_CLIP)
            z = f"{sql.number(slope)} * ln({clipped} / (1 - {clipped})) + {sql.number(intercept)}"
            return f"1 / (1 + exp(-{sql.clip(z, -_EXP_LIMIT, _EXP_LIMIT)}))"
    raise ValueError("a multiclass map has no form as one SQL expression: export ONNX or JSON")
