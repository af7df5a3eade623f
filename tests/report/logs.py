"""Replays whose "calibrated" forecasts are chosen, so that the right report is known."""

from types import SimpleNamespace

import numpy as np
from scipy.special import expit

from driftcal.core.maps.shapes import LogisticMap
from driftcal.evaluate.offline_monitor import OfflineMonitor
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.evaluate.replaying.log import Events
from driftcal.live import Finding
from driftcal.metrics import Estimate

START = np.datetime64("2024-01-01T00:00", "m")
AWKWARD_NAMES = [
    "<script>alert(1)</script>",
    "$x$",
    r"$\frac{$",
    "東京都渋谷区の店舗",
    "_hidden",
    "{{ 7 * 7 }}",
    "a\x00b\udc80",
    "W" * 5000,
]


def result_of(y, raw, calibrated, *, name="auto", settings=None, classes=None, **columns):
    record, y = ReplayRecord([name], settings, classes), np.asarray(y, float)
    record.add(y, {RAW: raw, name: calibrated}, **columns)
    if y.size:
        watch, weights = OfflineMonitor(y.size, len(classes or "a"), 1.0), columns.get("weights")
        events = Events(np.arange(y.size), y, y, None if weights is None else weights * 1.0)
        watch.add(events, np.asarray(raw, float), np.asarray(calibrated, float))
        record.note_findings(watch.findings(record.timeline))
    return SimpleNamespace(record=record)


def segments_of(names):
    return {"segment": np.array(names, object)}


def world(rows=20_000, centre=-1.0):
    """Outcomes, and their true log-odds."""
    rng = np.random.default_rng(0)
    z = rng.normal(centre, 1.0, rows)
    return rng.random(rows) < expit(z), z


def corrected(rows=20_000, centre=-1.0, segments=("a", "b", "c"), **options):
    """Raw scores that are too high, and forecasts that are true but in the last segment."""
    y, z = world(rows, centre)
    codes = np.arange(rows) % len(segments)
    calibrated = expit(z - 0.5 * (codes == len(segments) - 1))
    columns = {
        "times": START + np.arange(rows),
        "columns": segments_of([segments[c] for c in codes]),
    }
    result = result_of(y, expit(z + 1), calibrated, **columns, **options)
    for row in (rows // 2, rows):
        result.record.add_map(LogisticMap(1.0, -row / rows), row)
    return result


def finding(**fields):
    """One that is open, and began 100 minutes after `START`."""
    since = float((START + 100).astype("M8[s]").astype(int))
    usual = {"about": "scores", "where": {}, "ratio": Estimate(2.0, 1.5, 2.5), "loss": 30.0}
    usual |= {"since": since, "until": None, "text": "Low.", "advice": "Look.", "kind": "too low"}
    return Finding(**usual | fields)


def awkward():
    """A replay with awkward text in every place that a user's text can reach."""
    script = AWKWARD_NAMES[0]
    settings = {"log": script, **{name: name for name in AWKWARD_NAMES}}
    result = corrected(2000, segments=AWKWARD_NAMES, name=script, settings=settings)
    result.record.findings = [finding(where={script: script}, text=script, advice=script)]
    return result
