"""Opening a live state of version 1, as release 23cb6c9 wrote it.

Its facts are kept. Its calibrators, levels and segments' weights make the last map.
"""

from typing import Any

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.live.formats.version_3 import (
    CLOSED,
    NEVER,
    SCORED,
    SILENT,
    alarm_counts,
    monitor_from,
    part,
    rows_from,
    state_of,
)

_DELAY_BINS = 512  # Even in the square root of the delay.
_COUNTS = (
    *("issued", "resolved", "unreported", "blocked", "skipped", "untracked", "reissued"),
    *("shadowed", "overtaken", "duplicates", "unknown", "expired", "contradicting", "revised"),
    "amended",
)
_HELD = np.dtype([("low", "i8"), ("high", "i8"), ("outcome", "f8"), ("heard", "i8")])
_AXIS = np.dtype([("column", "i8"), ("n_bins", "i8"), ("n_edges", "i8"), ("edges", "f8", 15)])
_GROUP = np.dtype([("first", "i8"), ("second", "i8"), ("is_on", "?"), ("is_fine", "?")])


def upgrade(state: State) -> State:
    """The same state in version 3."""
    old, columns = state.parts["stream"], state.settings["columns"]
    learner, segments = old.parts["learner"], old.parts["learner"].parts["segments"]
    names, now = list(segments.settings["names"]), old.settings["clock"]
    listed, mapped, curves = [], [], {}
    for place, name in enumerate(learner.settings["models"]):
        version = learner.parts[f"version{place}"]
        serial, born = (int(version.arrays[each]) for each in ("serial", "born"))
        curves[key := f"curve{place}"] = curve = version.parts["calibrator"]
        listed.append([name, serial, -1, born, now or born, 0, int(curve.arrays["n_seen"])])
        level = _shifts(version.arrays["weights"], columns)[0].tolist()
        mapped.append(
            {"serial": serial, "odds": state.settings["keep_rate"], "level": level, "curve": key}
        )
    shifts, n_cells = _shifts(segments.arrays["weights"], columns), len(names) + 1
    shifts[0], events = 0.0, segments.arrays["events"].astype(float)
    return state_of(
        state,
        _ledger(old, state.settings["window"], bool(names)),
        vocabulary=part({"columns": [["segment", names]] if names else []}),
        versions=part(
            {"retired": [], "versions": listed}, n_made=learner.arrays["n_versions"], n_retired=0
        ),
        monitor=monitor_from(
            old.parts["monitor"],
            _feed(old),
            cells=_cells(events),
            search=part(
                {"current": [], "ended": []}, n_dropped=alarm_counts(old.parts["monitor"], "watch")
            ),
        ),
        map=part(
            {"versions": mapped, "centre": 0.0},
            shifts=shifts,
            slopes=np.zeros(n_cells),
            cells=_cells(events),
            **curves,
        ),
    )


def _shifts(weights: Any, columns: int) -> Any:
    return np.diff(np.log(weights)) if columns == 1 else np.log(weights)[:, :columns]


def _cells(events: Any) -> State:
    """One for each segment, after the one that stands for none."""
    has_segments = events.size > 1
    axes = np.array([(-1, 0, 0, 0), (0, 0, 0, 0)][: 1 + has_segments], _AXIS)
    groups = np.array([(1, -1, True, False), (1, 0, False, False)] * has_segments, _GROUP)
    keys = np.append(0, np.arange(events.size - 1) << 27)
    return part(axes=axes, group_table=part(groups=groups), table=part(keys=keys, events=events))


def _ledger(old: State, window: int, has_segments: bool) -> State:
    book, now = old.parts["book"].arrays, old.settings["clock"]
    facts, (learned, closed, _) = book["rows"], book["cursors"].tolist()
    rows = rows_from(facts)
    rows["deadline"] = rows["time"] + window
    delays = ((facts["delay"] + 0.5) / _DELAY_BINS) ** 2 * window / 1e6
    rows["delay"] = np.where(rows["outcome"] == SILENT, 0, delays)
    rows["repeats"] = rows["sampling_weight"] = rows["propensity"] = 1
    rows["flags"][:learned] |= SCORED
    rows["flags"][:closed] |= CLOSED
    context = np.where(facts["segment"], facts["segment"] - 1, np.inf)[:, None][:, :has_segments]
    counts = tuple(old.settings["counts"].get(name, 0) for name in _COUNTS)
    return part(
        counts=np.array([counts], [(name, "i8") for name in _COUNTS]),
        finished=min(learned, closed),
        n_forgotten=0,
        clock=part(
            now=-NEVER if now is None else now,
            moves=0,
            longest_gap=0,
            leap=-NEVER,
            doubted=np.empty(0, np.int64),
        ),
        overtaking=part(held=np.empty(0, _HELD)),
        table=part(rows=rows, scores=book["scores"], served=book["forecasts"], context=context),
    )


def _feed(old: State) -> State:
    run = old.parts["positives_only"].arrays
    return part(
        {"current": [], "ended": []},
        first=NEVER,
        late_until=-NEVER,
        lateness=old.parts["lateness"],
        positives_only=part(silent=run["silent"], missed=run["missed_negatives"]),
    )
