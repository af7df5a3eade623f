"""Prometheus metrics: those of requests as they pass, and those of streams when scraped."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from driftcal.serve.guard import RELAYED
from driftcal.serve.overview import Overviews

_COUNTERS = {
    "issued": "Forecasts recorded.",
    "reissued": "Forecasts asked for again while their window was open.",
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
_GAUGES = {
    "pending": "Forecasts with an open window and no outcome yet.",
    "remembered": "Forecasts with an open window.",
    "segments": "Segments known.",
    "too_late": "1 while so many outcomes miss their window as to bias forecasts.",
    "alarm": "1 while a finding about the issued forecasts is open.",
    "raw_alarm": "1 while a finding about the model's own scores is open.",
}
_SCORES = {"log_loss": "Log loss", "brier": "Brier score", "ece": "Expected calibration error"}


class Metrics:
    """One app's metrics."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.durations = Histogram(
            "driftcal_request_seconds",
            "Time from a request's start to its reply.",
            ["route", "status"],
            registry=self._registry,
            buckets=[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5],
        )

    def exposition(self, overviews: Overviews, is_writable: bool, unloadable: list[str]) -> bytes:
        """The text that Prometheus scrapes."""
        scrape = _Scrape(overviews, is_writable, unloadable)
        return generate_latest(scrape) + generate_latest(self._registry)


class Timer:
    """Times each request, by the name of its route so that no client can add labels."""

    def __init__(self, app: ASGIApp, durations: Histogram) -> None:
        self._app, self._durations = app, durations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start" and RELAYED not in scope:
                route = getattr(scope.get("route"), "name", "other")
                seconds = time.perf_counter() - start
                self._durations.labels(route, message["status"]).observe(seconds)
            await send(message)

        await self._app(scope, receive, timed)


class _Scrape(Collector):
    def __init__(self, overviews: Overviews, is_writable: bool, unloadable: list[str]) -> None:
        self._is_up = {name: each is not None for name, each in overviews.items()}
        self._overviews = {name: each for name, each in overviews.items() if each}
        self._statuses = [each["status"] for each in self._overviews.values()]
        self._is_writable, self._unloadable = is_writable, unloadable

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("driftcal_writable", "0 while writes fail.", self._is_writable)
        up = _gauge("up", "0 while no server answers for it.", ["stream"])
        unloadable = _gauge("unloadable", "1 while this server fails to load it.", ["stream"])
        for name, is_up in self._is_up.items():
            up.add_metric([name], is_up)
            unloadable.add_metric([name], name in self._unloadable)
        yield from (up, unloadable)
        yield from self._findings()
        yield from self._maps()
        yield from self._counts()
        learned = CounterMetricFamily(
            "driftcal_learned", "Outcomes a model version has learned.", labels=["stream", "model"]
        )
        for status in self._statuses:
            for model, count in status["models"].items():
                learned.add_metric([status["name"], model], count)
        yield learned
        for score, title in _SCORES.items():
            meaning = f"{title} of the forecasts scored so far."
            gauge = _gauge(score, meaning, ["stream", "forecasts"])
            for status in self._statuses:
                for forecasts, scores in status["scores"].items():
                    gauge.add_metric([status["name"], forecasts], _or_nan(scores[score]))
            yield gauge

    def _findings(self) -> Iterator[Metric]:
        by_subject, by_finding = ["stream", "about"], ["stream", "about", "kind", "where"]
        counts = _gauge("findings", "Current findings.", by_subject)
        losses = _gauge("findings_loss", "Nats that the current findings have cost.", by_subject)
        ratios = _gauge("finding_ratio", "A finding's observed over expected.", by_finding)
        starts = _gauge("finding_start_timestamp_seconds", "When a finding began.", by_finding)
        behind = _gauge("feed_behind_seconds", "How late the outcomes seem to be.", ["stream"])
        for name, overview in self._overviews.items():
            behind.add_metric([name], overview["status"]["behind"])
            for about, count in overview["counts"].items():
                counts.add_metric([name, about], count)
                losses.add_metric([name, about], _or_nan(overview["losses"][about]))
            # Long names are cut, and two series may not share their labels. The worse one stays.
            worst = {(f["about"], f["kind"], f["where"]): f for f in reversed(overview["worst"])}
            for labels, finding in worst.items():
                ratios.add_metric([name, *labels], _or_nan(finding["ratio"]))
                starts.add_metric([name, *labels], finding["since"])
        yield from (counts, losses, ratios, starts, behind)

    def _maps(self) -> Iterator[Metric]:
        for field, meaning in (("map", "The id of the map in force."), ("pinned", "1 if pinned.")):
            gauge = _gauge(field, meaning, ["stream"])
            for status in self._statuses:
                gauge.add_metric([status["name"]], status["in_force"][field])
            yield gauge

    def _counts(self) -> Iterator[Metric]:
        for field, meaning in (_COUNTERS | _GAUGES).items():
            kind = CounterMetricFamily if field in _COUNTERS else GaugeMetricFamily
            family = kind(f"driftcal_{field}", meaning, labels=["stream"])
            for status in self._statuses:
                value = status[field]
                family.add_metric([status["name"]], value["active"] if "alarm" in field else value)
            yield family


def _gauge(name: str, meaning: str, labels: list[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"driftcal_{name}", meaning, labels=labels)


def _or_nan(value: float | None) -> float:
    return float("nan") if value is None else value
