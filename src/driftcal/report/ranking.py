"""Segments or classes, ranked by how wrong their forecasts surely were."""

from typing import NamedTuple

import numpy as np

from driftcal.evaluate.groups import Sums
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics.intervals import Estimate, count_ratio

MOST_SHOWN = 10


class Group(NamedTuple):
    """One segment or class, with its observed over expected before and after calibration."""

    name: str
    weight: float
    observed: float
    raw: Estimate
    calibrated: Estimate


def ratios(sums: Sums) -> list[Estimate]:
    """Observed over expected in each group."""
    fields = ["weight", "observed", "expected", "squared_error"]
    return [count_ratio(*group) for group in sums[fields].tolist()]


def worst_segments(record: ReplayRecord) -> list[Group]:
    """The segments that calibration left most wrong, worst first."""
    segments = record.segments
    return _worst(segments.names, segments.sums(RAW), segments.sums(record.headline))


def worst_classes(record: ReplayRecord) -> list[Group]:
    """The classes that calibration left most wrong, worst first."""
    return _worst(record.class_names, record.classes[RAW], record.classes[record.headline])


def _worst(names: list[str], raw: Sums, calibrated: Sums) -> list[Group]:
    columns = names, raw["weight"], calibrated["observed"], ratios(raw), ratios(calibrated)
    groups = [Group(*group) for group in zip(*columns, strict=True)]
    return sorted((group for group in groups if group.weight), key=_sure_error)[::-1][:MOST_SHOWN]


def _sure_error(group: Group) -> float:
    """The factor by which the interval misses 1, so that a thin group does not lead by luck."""
    _, low, high = group.calibrated
    error = max(low, 1 / high if high else np.inf)
    return error if error > 1 else error * min(1.0, low / high) ** 0.5
