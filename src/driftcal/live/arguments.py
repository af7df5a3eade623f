"""Validates the arguments of a live calibrator, and groups a call's rows by model version."""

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
    """One weight for each row, or an empty array if none is given."""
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
    """A span of time in microseconds. Either end may be None, for unbounded."""
    first = UNSET if since is None else as_instant(since, "since")
    stop = NEVER if until is None else as_instant(until, "until")
    if stop <= first:
        raise ValueError(f"until is {until!r}: it must be later than since, {since!r}")
    return first, stop


def by_version(names: Labels, meant_by: Callable[[str], str]) -> dict[str, Any]:
    """The rows of a call that belong to each version, by the version's name."""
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


def per_version(
    compute: Callable[[Version, Floats, Floats], Floats],
    groups: dict[str, Any],
    versions: list[Version],
    scores: Floats,
    context: Floats,
) -> Floats:
    """Apply a function to each version's scores and context, and put its results in row order."""
    if len(versions) == 1:
        return compute(versions[0], scores, context)
    each = zip(versions, groups.values(), strict=True)
    results = np.concatenate([compute(v, scores[rows], context[rows]) for v, rows in each])
    results[np.concatenate(list(groups.values()))] = results.copy()
    return results


def serials(groups: dict[str, Any], versions: list[Version], rows: int) -> Ints:
    """The versions' serial numbers: one for all rows, or one for each row."""
    if len(versions) == 1:
        return versions[0].serials
    numbers = np.empty(rows, np.int64)
    for own, version in zip(groups.values(), versions, strict=True):
        numbers[own] = version.serial
    return numbers
