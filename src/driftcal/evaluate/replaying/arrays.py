"""Validates the arrays given to `replay`, and turns them into events."""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks, names
from driftcal.core.context import MISSING_NUMBER, read_context
from driftcal.core.types import Floats, Inputs
from driftcal.evaluate.replaying.log import EpochWatch, Events, LogProfile, Names
from driftcal.live import arguments
from driftcal.live.ids import as_keys
from driftcal.live.times import MAX_SECONDS, SECOND, as_instants, as_windows


def events_of(
    p_raw: ArrayLike,
    y: ArrayLike,
    inputs: Inputs,
    *,
    sample_weight: ArrayLike | None = None,
    time: ArrayLike | None = None,
    outcome_time: ArrayLike | None = None,
    segment: ArrayLike | None = None,
    model: ArrayLike | None = None,
    ids: Any = None,
    context: Any = None,
    row_window: Any = None,
    sampling_weight: Any = None,
    observed: Any = None,
    propensity: Any = None,
) -> tuple[Events, LogProfile]:
    """Validate a whole log, and summarise it. The arguments are those of `replay`."""
    if inputs == "binary":
        scores = checks.check_scores(p_raw, "p_raw")
    elif inputs == "logits":
        scores = checks.check_logits(p_raw, "p_raw", inputs)
    else:
        scores = checks.check_class_probabilities(p_raw, "p_raw")
    rows = len(scores)
    if not rows:
        raise ValueError("p_raw is empty: a replay needs at least one row")
    watch, profile = EpochWatch(), LogProfile()
    times, profile.has_dates = _seconds(time, "time", rows, watch)
    if times is not None and np.isnan(times).any():
        checks.refuse("time", times, int(np.isnan(times).argmax()), "every forecast needs a time")
    events = Events(
        np.arange(rows),
        scores,
        _outcomes(y, scores),
        None if sample_weight is None else checks.check_weights(sample_weight, rows),
        times,
        _seconds(outcome_time, "outcome_time", rows, watch)[0],
        _names(segment, "segment", rows),
        _names(model, "model", rows),
        None if ids is None else _ids(ids, rows),
        None if row_window is None else _windows(row_window, rows),
        context=None if context is None else _context(context, rows),
    )
    if sampling_weight is not None:
        weights = arguments.weights(sampling_weight, rows, "sampling_weight", 1)
        events = replace(events, sampling_weights=weights)
    if observed is not None or propensity is not None:
        observed, propensity = (1 if each is None else each for each in (observed, propensity))
        chances = arguments.propensities(observed, propensity, rows)
        events = replace(events, observed=chances > 0, propensities=np.where(chances, chances, 1.0))
    profile.add(events)
    return events, profile


def _missing(values: NDArray[Any]) -> NDArray[np.bool_]:
    """None, NaN and NaT, and pandas' NA, whose comparisons have no truth value."""
    if values.dtype.kind != "O":
        return np.asarray(values != values)
    is_missing = [value is None or str(value == value) != "True" for value in values.flat]
    return np.array(is_missing, bool).reshape(values.shape)


def _outcomes(y: ArrayLike, scores: Floats) -> Floats:
    values = checks.as_floats(y, "y") if isinstance(y, np.ma.MaskedArray) else np.asarray(y)
    is_pending = _missing(values)
    known = np.where(is_pending, 0, values) if is_pending.any() else y
    if scores.ndim == 1:
        outcomes = checks.check_outcomes(known, "y", len(scores))
    else:
        outcomes = checks.check_classes(known, "y", *scores.shape).astype(float)
    return np.where(is_pending.reshape(-1), np.nan, outcomes)


def _seconds(
    time: ArrayLike | None, name: str, rows: int, watch: EpochWatch
) -> tuple[Floats | None, bool]:
    """Seconds, with NaN where there is no time; and whether they were given as dates."""
    if time is None:
        return None, False
    values = np.asarray(time).reshape(-1)
    if values.size != rows:
        raise ValueError(f"{name} has {values.size} values for {rows} rows of scores")
    is_missing = _missing(values)
    first = values[is_missing.argmin()]
    is_dated = not is_missing.all() and not isinstance(first, numbers.Number)
    filled = np.where(is_missing, first if is_dated else 0, values)
    if is_dated:
        try:
            seconds = as_instants(filled, rows)[0] / SECOND
        except (TypeError, ValueError) as error:
            raise type(error)(name + str(error).removeprefix("time")) from None
    else:
        seconds = checks.as_floats(filled, name)
        for is_good, advice in (
            (np.isfinite(seconds), "a time must be finite"),
            (watch.fits(seconds), watch.ADVICE),
        ):
            if not is_good.all():
                checks.refuse(name, seconds, int(is_good.argmin()), advice)
    return np.where(is_missing, np.nan, seconds), is_dated


def _names(values: ArrayLike | None, argument: str, rows: int) -> Names | None:
    if values is None:
        return None
    labels = names.as_labels(values, argument, rows)
    name_of = names.names_of(labels, argument)
    return np.broadcast_to(np.array([name_of[label] for label in labels], object), rows)


def _ids(ids: Any, rows: int) -> NDArray[Any]:
    values = np.array(ids, object) if isinstance(ids, list | tuple) else np.asarray(ids)
    keys = as_keys(values)[0]
    halves = np.sort(keys[:, 0])  # Sorting whole keys is slow, and needed only where these agree.
    suspects = keys[np.isin(keys[:, 0], halves[1:][halves[1:] == halves[:-1]])]
    if len(np.unique(suspects, axis=0)) < len(suspects) or values.size != rows:
        raise ValueError(
            f"ids must hold a different id for each of {rows} rows. "
            "For retries and shadow forecasts, use driftcal.tables.replay"
        )
    return values.reshape(-1)


def _context(context: Any, rows: int) -> dict[str, NDArray[Any]]:
    """Checked once, so that a column has one kind in every batch."""
    return {
        name: np.broadcast_to(
            np.where(values == MISSING_NUMBER, np.nan, values)
            if isinstance(values, np.ndarray)
            else np.array(list(map(str, values)), object),
            rows,
        )
        for name, values in read_context(context, rows, {}).items()
    }


def _windows(row_window: Any, rows: int) -> Floats:
    """In seconds, with NaN where a row has none of its own."""
    unset = int(MAX_SECONDS * SECOND)
    windows = np.broadcast_to(as_windows(row_window, rows, unset), rows)
    return np.where(windows == unset, np.nan, windows / SECOND)
