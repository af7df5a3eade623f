"""Builders for the parts of a version 3 state, which the migrations share.

Such a state has facts and the last map, and no estimates. See docs/state.md.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.state.saveable import State

NEVER = 2**62
SILENT = -1.0
ROW = np.dtype(
    [(name, "i8") for name in ("low", "high", "time", "deadline")]
    + [("outcome", "f8")]
    + [(name, "f4") for name in ("first_outcome", "delay", "revised_after")]
    + [(name, "f4") for name in ("repeats", "sampling_weight", "propensity")]
    + [("version", "i4"), ("earlier", "i4"), ("flags", "u1")]
)
CLOSED, SCORED, SKIPPED, OVERTAKEN = 1, 2, 4, 8

_SAMPLED = np.dtype(
    [("period", "i8"), ("time", "i8"), ("weight", "f8"), ("sampling", "f8"), ("outcome", "f8")]
    + [(name, "f4") for name in ("first_outcome", "delay", "revised_after", "window")]
    + [("version", "i4"), ("is_shadow", "i4")]
)


def part(settings: dict[str, Any] | None = None, /, **contents: Any) -> State:
    """A part with these settings, arrays and parts."""
    parts = {name: each for name, each in contents.items() if isinstance(each, State)}
    arrays = {name: np.array(each) for name, each in contents.items() if name not in parts}
    return State("part", settings or {}, arrays, parts)


def rows_from(old: NDArray[np.void]) -> NDArray[np.void]:
    """Ledger rows with the fields that earlier ones have. No revision was recorded."""
    rows = np.zeros(old.size, ROW)
    for name in set(ROW.names or ()) & set(old.dtype.names or ()):
        rows[name] = old[name]
    rows["first_outcome"] = rows["outcome"]
    return rows


def monitor_from(old: State, feed: State, **contents: Any) -> State:
    """A monitor with the summaries of an old one. The parts that it lacks start empty."""
    times = {"settled": -NEVER, "noted": 0, "next_review": 0} | contents
    times |= dict.fromkeys(("tested", "counted"), times["settled"]) | {"pooled": times["noted"]}
    return part(raw=old.parts["raw"], issued=old.parts["issued"], feed=feed, **times)


def alarm_counts(monitor: State, array: str) -> Any:
    """How often an old monitor's alarms have fired. The counts of findings go on from there."""
    return np.array([monitor.parts[n].arrays[array]["count"][0] for n in ("raw_alarm", "alarm")])


def state_of(old: State, ledger: State, **parts: State) -> State:
    """A whole state, whose archive is yet to be filled from its ledger."""
    tables = {name: array[:0] for name, array in ledger.parts["table"].arrays.items()}
    archive = part(until=-NEVER, first=0, **tables | {"rows": np.empty(0, _SAMPLED)})
    times = dict.fromkeys(("refreshed", "exact", "scored"), -NEVER)
    stream = part(**times, n_reports=0, enough_reports=1, ledger=ledger, archive=archive, **parts)
    return State(old.kind, old.settings, {}, {**old.parts, "stream": stream}, version=3)
