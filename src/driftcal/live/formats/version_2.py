"""Opening a live state of version 2, as release bcef72a wrote it.

Its facts, findings and history are kept. Of its estimates, only the map that they gave is.
"""

from typing import Any

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats
from driftcal.live.formats.version_3 import (
    CLOSED,
    NEVER,
    OVERTAKEN,
    SCORED,
    SKIPPED,
    alarm_counts,
    monitor_from,
    part,
    rows_from,
    state_of,
)

_BASE = 5  # A sum of the history that is no longer kept.
_HIGHER = 2  # The slot of the higher half of the forecasts.

# What gave that release's sums of context their meaning.
_MEMORIES, _PRIORS = np.array([1 / 24, 1 / 4, 2.0, 16.0]), np.array([1.0, 1.5, 3.0, 6.0])
_IS_RELATIVE = np.array([False, True, True, False])
_NEGLIGIBLE, _PLAIN, _LARGEST_RECENT = 3e-4, 16.0, 3.0


def upgrade(state: State) -> State:
    """The same state in version 3."""
    old = state.parts["stream"].parts
    ledger, versions = old["ledger"], old["model"].parts["versions"]
    table, (finished, counted) = ledger.parts["table"].arrays, ledger.arrays["cursors"].tolist()
    rows = rows_from(table["rows"])
    rows["flags"] &= CLOSED | SCORED | SKIPPED | OVERTAKEN
    rows["flags"][table["survey_is_unheard"]] |= SKIPPED
    listed = [
        [v["name"], v["serial"], _parent(v), v["born"], v["last_used"], 0, v["n_learned"]]
        for v in versions.settings["versions"]
    ]
    return state_of(
        state,
        part(
            counts=ledger.arrays["counts"],
            finished=finished,
            n_forgotten=0,
            clock=ledger.parts["clock"],
            overtaking=ledger.parts["overtaking"],
            table=part(
                rows=rows, **{name: table[name] for name in ("scores", "served", "context")}
            ),
        ),
        vocabulary=old["vocabulary"],
        versions=State("part", {**versions.settings, "versions": listed}, versions.arrays),
        monitor=_monitor(old, int(ledger.parts["clock"].arrays["now"]), counted),
        map=_map(state),
    )


def _parent(version: dict[str, Any]) -> int:
    return -1 if version["parent"] is None else int(version["parent"])


def _cells(old: State, **columns: Any) -> State:
    table = {name: old.parts["table"].arrays[name] for name in ("keys", "events")}
    groups = part(groups=old.parts["group_table"].arrays["groups"])
    return part(axes=old.arrays["axes"], group_table=groups, table=part(**table, **columns))


def _monitor(old: dict[str, State], now: int, counted: int) -> State:
    """The open forecasts have been tested as far as they could be, and are not tested again."""
    survey, cells = old["survey"].parts, old["cells"]
    versions, history = survey["places"].parts["versions"].arrays, survey["history"].arrays
    series = zip(versions["serials"].tolist(), versions["series"].tolist(), strict=True)
    return monitor_from(
        old["monitor"],
        _feed(survey, old["monitor"]),
        settled=now + (now > -NEVER),
        noted=counted,
        next_review=counted + cells.arrays["next_review"] - cells.arrays["n_rows"],
        cells=_cells(cells, series=cells.parts["table"].arrays["survey_series"]),
        search=_search(survey, cells.parts["table"].arrays["survey_watch"], old["monitor"]),
        history=part(
            {"versions": [[serial, n] for serial, n in series if serial >= 0]},
            spans=history["spans"],
            sums=_sums(history["sums"]),
            starts=np.full(len(history["sums"]), -NEVER),
        ),
    )


def _sums(old: Floats) -> Floats:
    """Positives are taken to have been sampled as the rest were."""
    sums = np.delete(old, _BASE, -1)
    weight, noise, reported = (sums[..., [each]] for each in (1, 2, 5))
    return np.concatenate([sums, reported * noise / (weight + 1e-300)], axis=-1)


def _feed(survey: dict[str, State], monitor: State) -> State:
    pulse, first = survey["pulse"], float(survey["search"].arrays["first"])
    current = [(kind, since, None, text) for kind, since, text in pulse.settings["current"]]
    found: dict[str, Any] = {
        key: [[k, a / 1e6, b and b / 1e6, text, {}, None, None] for k, a, b, text in facts]
        for key, facts in (("current", current), ("ended", pulse.settings["ended"]))
    }
    watches = {name: monitor.parts[name] for name in ("lateness", "positives_only", "blind_spot")}
    return part(found, first=int(min(first, NEVER)), late_until=-NEVER, **pulse.parts, **watches)


def _search(survey: dict[str, State], watch_of_cell: Any, monitor: State) -> State:
    """Each incident, with its run's latest sums. One that is open says which subgroup to test."""
    table, versions = survey["search"].parts["table"].arrays, survey["places"].parts["versions"]
    watches = {watch_id: watch for watch, watch_id in enumerate(table["ids"].tolist()) if watch}
    found: dict[str, list[Any]] = {"current": [], "ended": []}
    for key, incidents in found.items():
        for old in survey["incidents"].settings[key]:
            (watch_id, k, about, side), half, sums = old["run"], old["half"], np.array(old["sums"])
            until, dispersion, watch = old["until"], old["dispersion"], watches.get(watch_id, -1)
            tested = sums.copy()
            if key == "current" and watch > 0:
                run = table["runs"][watch, k, about, side, 0]
                sums, dispersion = run["sums"][:3] + old["earlier"], float(run["dispersion"])
                tested = sums + np.array([0, 0, run["sums"][3] - run["sums"][2]])
                until = float(table["noises"]["time"][watch, k, about])
            sign, times = 1 - 2 * side, dict.fromkeys(("first", "since", "raised"), old["since"])
            if half < 0:  # The higher half is off the other way.
                sign, sums, tested = -sign, sums[[0, 2, 1]], tested[[0, 2, 1]]
            facts = {"slot": _HIGHER * abs(half), "k": k, "about": about, "sign": sign, **times}
            facts |= {"until": until, "dispersion": dispersion, "where": old["where"]}
            facts |= {"sums": [(sums / old["worth"]).tolist(), tested.tolist()]}
            facts |= {"is_over": key == "ended"}
            cell = int((watch_of_cell == watch).argmax())
            serial = versions.arrays["serials"][(versions.arrays["watch"] == watch).argmax()]
            incidents.append(facts if key == "ended" else [facts, cell, int(serial)])
    return part(found, n_dropped=alarm_counts(monitor, "state"))


def _map(state: State) -> State:
    old, columns = state.parts["stream"].parts, state.settings["columns"]
    saved, context = (old["model"].parts[name] for name in ("versions", "context"))
    known = {version["serial"]: version for version in saved.settings["versions"]}
    versions, curves = [], {}
    for serial, version in known.items():
        owner = serial  # A version forecasts with the curve of its last ancestor that has one.
        while owner >= 0 and f"curve{owner}" not in saved.parts:
            owner = _parent(known[owner])
        curves[name := f"curve{owner + 1}"] = saved.parts.get(
            f"curve{owner}", state.parts["calibrator"]
        )
        level = saved.arrays[f"level{serial}"][:, 0]
        level = np.diff(level) if columns == 1 else level[:columns]
        versions.append(
            {"serial": serial, "odds": version["odds"], "level": level.tolist(), "curve": name}
        )
    shifts, slopes = _effects(old["cells"], context)
    settings = {"versions": versions, "centre": float(context.arrays["centring"][-1])}
    return part(
        settings, shifts=shifts[:, :columns], slopes=slopes, cells=_cells(old["cells"]), **curves
    )


def _effects(cells: State, context: State) -> tuple[Floats, Floats]:
    """Each cell's shifts and slope: a lasting effect and four recent ones, weighted and centred."""
    table = cells.parts["table"].arrays
    shifts, slopes = np.zeros(table["sums"].shape[:2]), np.zeros(len(table["sums"]))
    priors = cells.parts["group_table"].arrays["priors"][table["keys"][1:] >> 54]
    sums, whole = table["sums"][1:], table["sums"][0]
    weights, centring = context.parts["stack"].arrays["weights"], context.arrays["centring"]
    total, information, first = sums[..., 0], sums[..., 1], priors["feature"][:, None]

    excess = (total**2 - _PLAIN * (information + 1)).clip(0) * (first > 0)
    variance = priors["variance"][:, :1] + excess / (information + 2) ** 2
    gain, is_on = variance / (1 + variance * information), variance > _NEGLIGIBLE
    known = is_on * priors["share"][:, None] * gain * information
    shifts[1:] = weights[0] * (is_on * gain * total + known * centring[:-2])

    fades = np.exp(-context.arrays["age"] / _MEMORIES)
    shared = _IS_RELATIVE * whole[:, 4:8] / (whole[:, 8:] + 1 / fades)
    recent = fades * sums[..., 8:]
    surprise = fades * sums[..., 4:8] - recent * (weights[0] * (gain * total)[..., None] + shared)
    features = surprise / (recent + _PRIORS + np.abs(surprise) / _LARGEST_RECENT)
    stacked = weights.take(first + np.arange(_MEMORIES.size), mode="clip") * (first > 0)
    shifts[1:] += (features * stacked[:, None]).sum(axis=2)

    variance = priors["variance"][:, 1] * (priors["variance"][:, 1] > _NEGLIGIBLE)
    tilts = sums[:, 0, 2] * variance / (1 + variance * sums[:, 0, 3])
    slopes[1:] = weights[0] * (tilts + known[:, 0] * centring[-2])
    return shifts, slopes
