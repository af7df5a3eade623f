"""Frozen maps as look-up tables, in the form that the SQL and ONNX exporters share."""

import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from driftcal.core.context import MODEL
from driftcal.core.maps import shapes
from driftcal.core.maps.context_map import ContextMap, Term
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.names import UNNAMED
from driftcal.core.types import Floats

Renames = Mapping[str, str | None]
"""For a column of context, or "model": its name in the user's table, or None if that lacks it."""

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class Lines(NamedTuple):
    """Piecewise lines: low + rise·(p - start) / width, in the last piece with start <= p.

    A slope, rise / width, would overflow between knots that nearly touch.
    """

    starts: Floats
    widths: Floats
    lows: Floats
    rises: Floats


def lines_of(frozen: shapes.LinearMap | shapes.BucketRateMap) -> Lines:
    """The pieces of a piecewise linear map. The first starts at 0."""
    if isinstance(frozen, shapes.BucketRateMap):
        starts, is_unseen = bucket_starts(frozen.rates.size), frozen.rates < 0
        lows = np.where(is_unseen, starts, frozen.rates)
        return Lines(starts, np.ones(starts.size), lows, is_unseen.astype(np.float64))
    starts = np.union1d([0.0], frozen.knots)
    lows = frozen.calibrate(starts)
    return Lines(starts, np.append(np.diff(starts), 1.0), lows, np.append(np.diff(lows), 0.0))


def bucket_starts(n_buckets: int) -> Floats:
    """The lower edge of each bucket."""
    return np.linspace(0.0, 1.0, n_buckets + 1)[:-1]


def check_frozen(frozen: object) -> None:
    """Refuse anything but a frozen map."""
    if not isinstance(frozen, FrozenMap):
        raise TypeError(
            f"frozen is a {type(frozen).__name__}, not a frozen map: pass calibrator.freeze()"
        )


def unscaled(frozen: FrozenMap) -> FrozenMap:
    """The map inside a `MarginMap`, or else the map itself."""
    return frozen.then if isinstance(frozen, MarginMap) else frozen


def sources_of(frozen: FrozenMap, columns: Renames | None) -> dict[str, str]:
    """The input column for each context column that can change a forecast."""
    frozen = unscaled(frozen)
    known = [*frozen.columns, MODEL] if isinstance(frozen, ContextMap) else []
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns is {columns!r:.100}: it must be a dict of new names")
    for name, source in (columns or {}).items():
        if name not in known:
            raise ValueError(f"columns names {name!r}, but the map's columns are {known}")
        if not isinstance(source, str | None):
            raise TypeError(f"columns[{name!r}] is {source!r}: it must be a name, or None")
    if not isinstance(frozen, ContextMap):
        return {}
    sources: dict[str, str | None] = {**{name: name for name in known}, **(columns or {})}
    if frozen.models == [UNNAMED] and MODEL not in (columns or {}):
        sources[MODEL] = None
    used = {MODEL} if len(frozen.models) > 1 else set()
    for term in frozen.terms:
        if all(sources[name] is not None or name == MODEL for name in term.columns):
            used.update(term.columns)
    return {name: source for name, source in sources.items() if name in used and source is not None}


def is_numeric(frozen: FrozenMap, column: str) -> bool:
    """Whether a context column holds numbers rather than categories."""
    frozen = unscaled(frozen)
    return isinstance(frozen, ContextMap) and frozen.columns.get(column) == "number"


def terms_of(frozen: ContextMap, sources: Mapping[str, str]) -> list[Term]:
    """The terms whose columns are all available, without entries that cannot be written as text."""
    terms = []
    for term in frozen.terms:
        if all(name in sources or name == MODEL for name in term.columns):
            kept = np.flatnonzero([is_writable(*key) for key in zip(*term.keys, strict=True)])
            keys = [[column[entry] for entry in kept] for column in term.keys]
            terms.append(Term(term.columns, term.edges, keys, term.shifts[kept], term.slopes[kept]))
    return [term for term in terms if term.slopes.size]


def is_writable(*values: object) -> bool:
    """Whether every engine can represent these values. Warns if not, so that the export goes on."""
    if any(_UNWRITABLE.search(str(value)) for value in values):
        warnings.warn(
            "a value that holds a NUL or is not valid Unicode is exported as an unknown one",
            stacklevel=1,
        )
        return False
    return True
