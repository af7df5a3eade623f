"""SQL for the maps that depend only on the score."""

from functools import partial

from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import BEND, KNEE, MarginScale
from driftcal.core.mathematics import LOGIT_CLIP
from driftcal.export.pieces import bucket_starts, lines_of
from driftcal.export.sql.dialects import Dialect

_EXP_LIMIT = 700.0  # PostgreSQL raises where exp would overflow or underflow.
_FAR = 1e18  # Beyond these log-odds, the scale's soft limit is constant.


def curve(sql: Dialect, frozen: FrozenMap, p: str) -> str:
    """The forecast for a score that is known to be valid."""
    match frozen:
        case shapes.LinearMap() | shapes.BucketRateMap():
            lines = lines_of(frozen)
            return sql.piecewise(p, lines.starts, partial(line, sql, p), *lines)
        case shapes.BucketOddsMap(multipliers):
            starts = bucket_starts(multipliers.size)
            return sql.piecewise(p, starts, partial(scaled_odds, sql, p), multipliers)
        case shapes.LogisticMap(slope, intercept):
            clipped = sql.clip(p, LOGIT_CLIP, 1 - LOGIT_CLIP)
            z = f"{sql.number(slope)} * ln({clipped} / (1 - {clipped})) + {sql.number(intercept)}"
            return f"1 / (1 + exp(-{sql.clip(z, -_EXP_LIMIT, _EXP_LIMIT)}))"
    raise ValueError(f"{frozen!r} has no SQL form")


def line(sql: Dialect, p: str, start: str, width: str, low: str, rise: str) -> str:
    """One piece of `Lines`."""
    return f"{low} + {sql.product(rise, f'({p} - {start}) / {width}')}"


def scaled_odds(sql: Dialect, p: str, multiplier: str) -> str:
    """A probability with its odds multiplied."""
    scaled = sql.product(multiplier, p)
    return f"{scaled} / (1 - {p} + {scaled})"


def probability_of(sql: Dialect, scale: MarginScale, margin: str) -> str:
    """`scale.probabilities`, in a form that neither overflows nor underflows."""
    reach = min(_FAR * scale.scale, 1e300)
    offset = sql.clip(f"{margin} - {sql.number(scale.centre)}", -reach, reach)
    z = f"({sql.product(sql.number(1 / scale.scale), offset)})"
    past_knee = f"{sql.greatest}(abs{z} - {sql.number(KNEE)}, 0)"
    bend = f"{sql.number(BEND)} - {sql.number(BEND**2)} / ({past_knee} + {sql.number(BEND)})"
    return f"1 / (1 + exp(-{sql.clip(z, -KNEE, KNEE)} - sign{z} * ({bend})))"
