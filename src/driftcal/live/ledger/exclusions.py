"""Spans of forecasts that are left out of learning and of findings."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MISSING_NUMBER, MODEL
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats
from driftcal.live.ledger.sample import Sample
from driftcal.live.ledger.versions import Versions
from driftcal.live.ledger.vocabulary import NOT_GIVEN, Vocabulary
from driftcal.live.status import _Record
from driftcal.live.stored import Stored
from driftcal.live.times import SECOND

MAX_EXCLUSIONS = 1000


@dataclass(frozen=True, eq=False)
class Exclusion(_Record):
    """Forecasts issued from `since` up to `until`, in seconds since 1970. None is no limit."""

    id: int
    since: float | None
    until: float | None
    where: dict[str, str]
    reason: str | None

    @property
    def span(self) -> tuple[float, float]:
        """Its ends, which may be infinite."""
        since, until = self.since, self.until
        return -math.inf if since is None else since, math.inf if until is None else until


class Exclusions(Stored):
    """Those in force. They name their values, so that one may come before its first forecast."""

    _arrays = ("n_made",)

    def __init__(self, vocabulary: Vocabulary, versions: Versions) -> None:
        self._vocabulary, self._versions, self.n_made = vocabulary, versions, 0
        self.in_force: list[Exclusion] = []

    def applied_to(self, sample: Sample) -> Sample:
        """The rows that are not excluded."""
        if not (self.in_force and sample.rows.size):
            return sample
        times, is_out = sample.rows["time"] / SECOND, np.zeros(sample.rows.size, bool)
        first, last = times.min(), times.max()
        for each in self.in_force:
            since, until = each.span
            if since <= last and first < until:
                is_own = (times >= since) & (times < until)
                for column, name in each.where.items():
                    is_own &= self._has(sample, column, name)
                is_out |= is_own
        return sample.take(np.flatnonzero(~is_out)) if is_out.any() else sample

    def _has(self, sample: Sample, column: str, name: str) -> NDArray[np.bool_] | bool:
        if column == MODEL:
            version = self._versions.by_name.get(name)
            return version is not None and sample.rows["version"] == version.serial
        values = sample.context[:, list(self._vocabulary.kinds).index(column)]
        category = self._vocabulary.categories.get(column)
        is_own = (
            _in_range(values, name)
            if category is None
            else values == category.code_of(name, 0, False)
        )
        result: NDArray[np.bool_] = is_own & (values != NOT_GIVEN)
        return result

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["in_force"] = [each.to_dict() for each in self.in_force]
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.in_force = [Exclusion(**facts) for facts in state.settings["in_force"]]


def _in_range(values: Floats, name: str) -> NDArray[np.bool_]:
    """For a range as findings name it. That outlasts the bins, which may be cut afresh."""
    if not name:
        return np.equal(values, MISSING_NUMBER)
    ends = name.replace("under", "-inf to").replace("or more", "to inf").split(" to ")
    low, high = map(float, ends) if len(ends) == 2 else (-math.inf, math.inf)
    is_within: NDArray[np.bool_] = (values >= low) & (values < high) & (values != MISSING_NUMBER)
    return is_within
