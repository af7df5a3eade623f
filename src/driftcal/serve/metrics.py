"""Prometheus metrics. Requests are timed as they pass, and streams are read when scraped."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from driftcal.serve.middleware import FORWARDED
from driftcal.serve.overview import Overviews

# The counters and gauges that are fields of a stream's status.
_STATUS_COUNTERS = {
    "issued": "Forecasts recorded.",
    "reissued": "Forecasts requested again while their window was open.",
    "resolved": "Outcomes accepted.",
    "unreported": "Forecasts whose window closed with no outcome.",
    "skipped": "Windows left out of learning because of an outage.",
    "duplicates": "Outcomes that repeated an accepted one.",
    "unknown": "Outcomes for ids that were never issued, or are forgotten.",
    "expired": "Outcomes that came after their window.",
    "contradicting": "Outcomes that differed from an accepted one.",
    "revised": "Outcomes that replaced an earlier one.",
    "blocked": "Forecasts whose outcome a decision hid.",
}
_STATUS_GAUGES = {
    "pending": "Forecasts with an open window and no outcome yet.",
    "remembered": "Forecasts with an open window.",
    "segments": "Segments known.",
    "too_late": "1 while so many outcomes miss their window as to bias forecasts.",
}
_COUNTERS = _STATUS_COUNTERS | {"learned": "A model version's closed forecasts with an outcome."}
_GAUGES = _STATUS_GAUGES | {
    "up": "0 while no server answers for the stream.",
    "unloadable": "1 while this server fails to load the stream.",
    "alarm": "1 while a finding about the issued forecasts is open.",
    "raw_alarm": "1 while a finding about the model's own scores is open.",
    "findings": "Open findings.",
    "findings_loss": "Excess log loss of the open findings, in nats.",
    "finding_ratio": "A finding's ratio of observed to expected.",
    "finding_start_timestamp_seconds": "When a finding began.",
    "feed_behind_seconds": "Estimated lag of the feed of outcomes.",
    "map": "The id of the map in force.",
    "pinned": "1 while the map in force is pinned.",
    "log_loss": "Log loss of the forecasts scored so far.",
    "brier": "Brier score of the forecasts scored so far.",
    "ece": "Expected calibration error of the forecasts scored so far.",
}


class Metrics:
    """One application's metrics."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.durations = Histogram(
            "driftcal_request_seconds",
            "Time from a request's start to its response.",
            ["route", "status"],
            registry=self._registry,
            buckets=[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5],
        )

    def exposition(self, overviews: Overviews, is_writable: bool, unloadable: list[str]) -> bytes:
        """The text that Prometheus scrapes."""
        streams = _StreamCollector(overviews, is_writable, unloadable)
        return generate_latest(streams) + generate_latest(self._registry)


class RequestTimer:
    """Middleware that times each request. The label is the route's name, to bound cardinality."""

    def __init__(self, app: ASGIApp, durations: Histogram) -> None:
        self._app, self._durations = app, durations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start" and FORWARDED not in scope:
                route = getattr(scope.get("route"), "name", "other")
                seconds = time.perf_counter() - start
                self._durations.labels(route, message["status"]).observe(seconds)
            await send(message)

        await self._app(scope, receive, timed)


class _StreamCollector(Collector):
    def __init__(self, overviews: Overviews, is_writable: bool, unloadable: list[str]) -> None:
        self._overviews, self._is_writable, self._unloadable = overviews, is_writable, unloadable

    def collect(self) -> Iterable[Metric]:
        families = {
            name: Metric(f"driftcal_{name}", meaning, "counter" if name in _COUNTERS else "gauge")
            for name, meaning in (_COUNTERS | _GAUGES).items()
        }
        for stream, overview in self._overviews.items():
            for name, labels, value in _samples(overview, stream in self._unloadable):
                families[name].add_sample(
                    f"driftcal_{name}_total" if name in _COUNTERS else f"driftcal_{name}",
                    {"stream": stream, **labels},
                    math.nan if value is None else value,
                )
        yield GaugeMetricFamily("driftcal_writable", "0 while writes fail.", self._is_writable)
        yield from families.values()


def _samples(
    overview: dict[str, Any] | None, is_unloadable: bool
) -> Iterator[tuple[str, dict[str, str], float | None]]:
    """The metric, the labels other than `stream`, and the value of each of a stream's samples."""
    yield "up", {}, overview is not None
    yield "unloadable", {}, is_unloadable
    if overview is None:
        return
    status = overview["status"]
    yield from ((name, {}, status[name]) for name in _STATUS_COUNTERS | _STATUS_GAUGES)
    yield from ((name, {}, status[name]["active"]) for name in ("alarm", "raw_alarm"))
    yield from ((name, {}, status["in_force"][name]) for name in ("map", "pinned"))
    yield from (("learned", {"model": model}, n) for model, n in status["models"].items())
    yield "feed_behind_seconds", {}, status["behind"]
    for forecasts, scores in status["scores"].items():
        for name in ("log_loss", "brier", "ece"):
            yield name, {"forecasts": forecasts}, scores[name]
    for about, count in overview["counts"].items():
        yield "findings", {"about": about}, count
        yield "findings_loss", {"about": about}, overview["losses"][about]
    # Truncated names can give two findings the same labels. Only the worse one is reported.
    worst = {(f["about"], f["kind"], f["where"]): f for f in reversed(overview["worst"])}
    for finding in worst.values():
        labels = {label: finding[label] for label in ("about", "kind", "where")}
        yield "finding_ratio", labels, finding["ratio"]
        yield "finding_start_timestamp_seconds", labels, finding["since"]
