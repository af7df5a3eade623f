"""Simulated production streams whose true probabilities are known, and ways to forecast them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr, ndtri, rel_entr

import driftcal

HOUR = 3600.0
WEEK = 168  # In hours.


@dataclass(frozen=True)
class Scenario:
    """Times are in hours, and shifts and spreads in log-odds."""

    rate: float = 0.01
    per_hour: int = 500
    hours: int = 600
    window: int = 48
    positive_delay: float = 8.0  # The median of a log-normal, cut off at the window.
    negative_delay: float | None = None  # None: negatives are never reported.
    labelled: float = 1.0  # The share of events that ever get an outcome.
    report_every: int = 1  # Reports are held back until the hour is a multiple of this.
    days_off: int = 0  # Reports due on the last days of a week are held until the next begins.
    step: float = 0.0  # The world moves by this much, 60% of the way through.
    bursts: float = 0.0  # The spread of a level that wanders with a memory of 12 hours.
    segments: int = 0
    segment_spread: float = 0.0
    redeploy_spread: float = 0.0  # Each 150 hours, a new model has a new bias of this size.

    @property
    def unreported(self) -> str:
        return "negative" if self.negative_delay is None else "ignore"


class Events(NamedTuple):
    """Row h holds the events of hour h."""

    scores: np.ndarray
    truth: np.ndarray
    outcomes: np.ndarray
    segments: np.ndarray
    models: np.ndarray  # One an hour.
    reports: list[np.ndarray]  # For each hour, the flat positions of the outcomes reported then.


def simulate(s: Scenario, seed: int) -> Events:
    rng, shape, hour = np.random.default_rng(seed), (s.hours, s.per_hour), np.arange(s.hours)
    risk = rng.normal(logit(s.rate) - 0.7 * (1 - 2 * s.rate), 1.2, shape)
    kept = np.exp(-1 / 12)
    wander = lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=s.hours))
    level = s.step * (hour >= 0.6 * s.hours) + s.bursts * wander
    n_segments = max(s.segments, 1)
    segments = (n_segments ** rng.random(shape)).astype(int) - 1  # A few large, and many thin.
    offsets = s.segment_spread * rng.normal(size=n_segments)
    truth = expit(risk + level[:, None] + offsets[segments])
    outcomes = rng.random(shape) < truth
    models = hour // 150 * bool(s.redeploy_spread)
    biases = s.redeploy_spread * (-1.0) ** models

    medians = np.where(outcomes, s.positive_delay, s.negative_delay or 1.0)
    longest = s.window - s.report_every + 1 - 24 * s.days_off
    delays = medians * np.exp(ndtri(rng.random(shape) * ndtr(np.log(longest / medians))))
    due = np.ceil((hour[:, None] + delays) / s.report_every) * s.report_every
    due = np.where(due % WEEK >= WEEK - 24 * s.days_off, np.ceil(due / WEEK) * WEEK, due)
    reported = (rng.random(shape) < s.labelled) & (outcomes | (s.negative_delay is not None))
    due = np.where(reported, due, np.inf).reshape(-1)
    order = due.argsort(kind="stable")
    reports = np.split(order, np.searchsorted(due[order], hour, side="right"))[:-1]
    return Events(expit(risk + biases[:, None]), truth, outcomes, segments, models, reports)


def live_hours(s: Scenario, events: Events, live: driftcal.LiveCalibrator):
    """Run a live calibrator, yielding each hour's forecasts."""
    for hour, reported in enumerate(events.reports):
        live.resolve(reported, events.outcomes.flat[reported], time=hour * HOUR)
        yield live.issue(
            hour * s.per_hour + np.arange(s.per_hour),
            events.scores[hour],
            time=hour * HOUR,
            segment=events.segments[hour] if s.segments else None,
            model=events.models[hour],
        )


def live(s: Scenario, events: Events, **settings) -> np.ndarray:
    calibrator = driftcal.LiveCalibrator(s.window * HOUR, unreported=s.unreported, **settings)
    return np.array(list(live_hours(s, events, calibrator)))


def arrivals(s: Scenario, events: Events, hour: int) -> np.ndarray:
    """The positions of the outcomes that become known in an hour, assumed negatives included."""
    if s.unreported == "ignore" or hour <= s.window:
        return events.reports[hour]
    closed = hour - s.window - 1
    negatives = closed * s.per_hour + np.flatnonzero(~events.outcomes[closed])
    return np.concatenate([events.reports[hour], negatives])


def on_arrival(s: Scenario, events: Events) -> np.ndarray:
    """One `AutoCalibrator`, fed outcomes as they become known."""
    return _fed(s, events, lambda hour: arrivals(s, events, hour))


def on_closing(s: Scenario, events: Events) -> np.ndarray:
    """One `AutoCalibrator`, fed outcomes when their window closes."""
    known = np.full(events.outcomes.size, s.unreported == "negative")
    known[np.concatenate(events.reports)] = True

    def closing(hour: int) -> np.ndarray:
        start = (hour - s.window - 1) * s.per_hour
        return start + np.flatnonzero(known[start : start + s.per_hour] & (start >= 0))

    return _fed(s, events, closing)


def _fed(s: Scenario, events: Events, lesson: Callable[[int], np.ndarray]) -> np.ndarray:
    calibrator, forecasts = driftcal.AutoCalibrator(), np.empty(events.scores.shape)
    seen = np.zeros(s.hours, int)
    for hour in range(s.hours):
        rows = lesson(hour)
        as_of = seen[rows // s.per_hour]
        calibrator.learn(events.scores.flat[rows], events.outcomes.flat[rows], as_of=as_of)
        forecasts[hour], seen[hour] = calibrator.calibrate(events.scores[hour]), calibrator.n_seen
    return forecasts


def excess_loss(events: Events, forecasts: np.ndarray) -> float:
    """Expected log loss over that of the true probabilities, as a share of it. All hours count."""
    truth = events.truth
    divergence = rel_entr(truth, forecasts) + rel_entr(1 - truth, 1 - forecasts)
    return float(divergence.sum() / -(rel_entr(truth, 1) + rel_entr(1 - truth, 1)).sum())
