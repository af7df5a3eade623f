"""Checks of the live calibrator's own arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.context import Labels
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.versions import Version
from driftcal.live.settings import MAX_VERSIONS
from driftcal.live.times import as_instant

LEAST_PROPENSITY = 1e-6


def _for_each(given: ArrayLike, name: str, rows: int, advice: str) -> Floats:
    values = checks.as_column(given, name, advice, None if checks.is_number(given) else rows)
    return np.resize(values, rows)


def _require(holds: Any, values: Floats, name: str, advice: str) -> None:
    if not holds.all():
        checks.refuse(name, values, int(holds.argmin()), advice)


def weights(given: ArrayLike | None, rows: int, name: str, least: float = 0.0) -> Floats:
    """One weight a row, or none."""
    if given is None:
        return checks.UNWEIGHTED
    advice = f"it must be a number from {least:g} to {checks.MAX_WEIGHT:g}"
    values = _for_each(given, name, rows, advice)
    _require((values >= least) & (values <= checks.MAX_WEIGHT), values, name, advice)
    return values


def propensities(observed: ArrayLike, propensity: ArrayLike, rows: int) -> Floats:
    """Each row's propensity if it is observed, and otherwise 0."""
    seen = _for_each(observed, "observed", rows, advice := "it must be True or False")
    _require((seen == 0) | (seen == 1), seen, "observed", advice)
    advice = f"it must be from 0 to 1, and at least {LEAST_PROPENSITY:g} where observed"
    chances = _for_each(propensity, "propensity", rows, advice)
    _require((chances >= LEAST_PROPENSITY * seen) & (chances <= 1), chances, "propensity", advice)
    return chances * seen


def span(since: Any, until: Any) -> tuple[int, int]:
    """Two times, either of which may be left open."""
    first = UNSET if since is None else as_instant(since, "since")
    stop = NEVER if until is None else as_instant(until, "until")
    if stop <= first:
        raise ValueError(f"until is {until!r}: it must be later than since, {since!r}")
    return first, stop


def by_version(names: Labels, meant_by: Callable[[str], str]) -> dict[str, Any]:
    """Each version's name, and the rows of a call that are its own."""
    if len(names) == 1:
        return {meant_by(str(names[0])): slice(None)}
    meant = {label: meant_by(str(label)) for label in dict.fromkeys(names)}
    distinct = {name: code for code, name in enumerate(dict.fromkeys(meant.values()))}
    if len(distinct) == 1:
        return dict.fromkeys(distinct, slice(None))
    if len(distinct) > MAX_VERSIONS:
        limit = f"at most {MAX_VERSIONS:,} are kept"
        raise ValueError(f"model names {len(distinct):,} versions at once: {limit}")
    code_of = {label: distinct[name] for label, name in meant.items()}
    codes = np.fromiter(map(code_of.__getitem__, names), np.int64, len(names))
    return {name: np.flatnonzero(codes == code) for name, code in distinct.items()}


def serials(groups: dict[str, Any], versions: list[Version], rows: int) -> Ints:
    """The versions' numbers: one for all rows, or one a row."""
    if len(versions) == 1:
        return versions[0].serials
    numbers = np.empty(rows, np.int64)
    for own, version in zip(groups.values(), versions, strict=True):
        numbers[own] = version.serial
    return numbers
