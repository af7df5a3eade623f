"""The map that was being served, as it is stored, and a fit that starts from it.

The stored map means what a `ContextMap` does, with its entries by cell. It holds nothing of how it
was estimated, so any release can start from it: its curves become first stages, and its levels and
shifts become inherited effects.
"""

import math

import numpy as np

from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.live.ledger.clock import UNSET
from driftcal.live.model import terms
from driftcal.live.model.effects import MEAN, OWN, PRECISION, SLOPE, WEIGHTED_MEAN
from driftcal.live.model.fit import Fit, Setting
from driftcal.live.model.map import Map
from driftcal.live.model.sources import SOURCE
from driftcal.live.stored import require

SLOPE_PRECISION = 100.0  # The prior precision of a slope from the map.


def stored_map(served: Map) -> State:
    """A first stage that learns is stored as its calibrator, whose map is the curve."""
    fit, cells = served.fit, served.fit.cells
    shifts, slopes = np.zeros((cells.table.end, fit.setting.columns)), np.zeros(cells.table.end)
    group_of = cells.parts_of(slice(1, cells.table.end))[0]
    for group in np.unique(group_of).tolist():
        some = 1 + np.flatnonzero(group_of == group)
        shifts[some], slopes[some] = served.entries(group, some)
    versions, curves, parts = [], dict[int, str](), {"cells": cells.to_state()}
    for version in fit.setting.versions.by_name.values():
        curve = served.curve_for(version)
        own = curve.frozen if fit.setting.has_curve else fit.learner_of(fit.source_of(version))
        if id(own) not in curves:
            curves[id(own)] = name = f"curve{len(curves)}"
            parts[name] = state_of(own)
        numbers = {"serial": version.serial, "odds": curve.odds, "level": curve.level.tolist()}
        versions.append({**numbers, "curve": curves[id(own)]})
    settings = {"versions": versions, "centre": served.pivot[0]}
    return State("part", settings, {"shifts": shifts, "slopes": slopes}, parts)


def fit_from(state: State, setting: Setting) -> Fit:
    """A fit that has learned nothing, and gives a stored map's forecasts."""
    fit, versions = Fit(setting), state.settings["versions"]
    fit.cells.restore(state.parts["cells"])
    sources = np.zeros(len(versions), SOURCE)
    sources["version"], sources["parent"] = [each["serial"] for each in versions], -1
    sources["last_seen"], sources["deviation"] = UNSET + np.arange(sources.size), np.inf
    sources["anchor"] = [math.log(each["odds"] / setting.settings.keep_rate) for each in versions]
    fit.lay_out(sources, np.ones(n_cells := fit.cells.table.end, bool))
    curves = {name: restore(state.parts[name]) for name in {each["curve"] for each in versions}}
    for name, curve in curves.items():
        require(curve.inputs == setting.start.inputs, "the calibrators differ")
        if setting.has_curve and not isinstance(curve, FrozenMap):
            curves[name] = curve.freeze()
    fit.stages = {each["serial"]: curves[each["curve"]] for each in versions}

    levels = np.reshape([each["level"] for each in versions], (sources.size, setting.columns))
    shifts = np.concatenate([levels, state.array("shifts", float, (n_cells, setting.columns))])
    require(np.isfinite(shifts).all(), "the map is invalid")
    effects = fit.posterior.effects
    effects[terms.CURVE_CELLS :, :, OWN, MEAN] = shifts
    if versions and setting.columns == 1:
        fit.centre = float(state.settings["centre"]) - levels[-1, 0]
        slopes = state.array("slopes", float, (n_cells,))
        own = effects[fit.first_cell :, 0, SLOPE]
        own[:, PRECISION] = SLOPE_PRECISION * (slopes != 0)
        own[:, WEIGHTED_MEAN] = slopes * (SLOPE_PRECISION + terms.RARE[0] ** -2)
    return fit
