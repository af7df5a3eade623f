"""A fit's forecasts at one time, in the form of a `ContextMap`.

    logit q = logit(curve(odds·p)) + level + Σ shifts + Σ slopes·span

Each source's curve is tabled on the grid, and made to rise by isotonic regression. The filter's
slopes multiply the score's log-odds and the map's multiply the curve's, so they are divided by the
curve's own slope.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression
from scipy.special import expit

from driftcal.core import grid
from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.maps.context_map import (
    LEAST_SLOPE,
    MAX_SHIFT,
    MAX_SPAN,
    ContextMap,
    Term,
    VersionMap,
)
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.shapes import GridMap
from driftcal.core.mathematics import exp, logit, scale_odds
from driftcal.core.names import UNNAMED
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, VERSION, CellsOfRows
from driftcal.live.classes import shifted
from driftcal.live.ledger.versions import Version
from driftcal.live.model import terms
from driftcal.live.model.effects import SLOPE
from driftcal.live.model.filter import (
    SHIFT,
    SHIFT_VARIANCE,
    TILT,
    TILT_VARIANCE,
    Moments,
    Posterior,
    levels_at,
    look_up,
)
from driftcal.live.model.fit import REACH, Fit, through
from driftcal.live.model.level import LASTING, burstiness
from driftcal.live.model.sources import log_odds_of

LEAST_RISE = 0.02  # Of the curve, in log-odds for each of the score's.
LEAST_DIVISOR = 0.25  # Of slopes.

_LONG_AFTER = 1e10  # Seconds.
_NODES, _WEIGHTS = np.array([-1, 0, 1]) * 3**0.5, np.array([1, 4, 1]) / 6  # Gauss-Hermite.
_NO_VALUES = np.empty((0, 0))
_EDGES = grid.EDGES.clip(2.0 ** (grid.LOWEST_EXPONENT - 1), 1 - 2.0 ** (grid.LOWEST_EXPONENT - 1))


class Curve(NamedTuple):
    """One source's part of the map, and that curve's log-odds and slope at the centre."""

    frozen: FrozenMap
    odds: float
    level: Floats
    middle: float
    slope: float


class Map:
    """Works out each curve and cell when it is first needed."""

    def __init__(self, fit: Fit, posterior: Posterior, time: float) -> None:
        self.fit, self.posterior, self.time = fit, posterior, time
        self._moments, self._level = Moments.like(posterior), np.empty((2, fit.setting.columns))
        hours = abs(time - posterior.updated[NO_CELL]) / fit.units[0]
        levels_at(self._level, posterior.levels, hours)
        self._curves: dict[int, Curve] = {}
        self._of_version: dict[tuple[int, int], Curve] = {}

    def lasting(self, shift: float = 0.0) -> "Map":
        """The same once every passing effect has faded, with a shift in its level."""
        levels = self.posterior.levels.copy()
        levels[:, :, LASTING] += shift
        return Map(self.fit, self.posterior._replace(levels=levels), self.time + _LONG_AFTER)

    def curve_for(self, version: Version) -> Curve:
        """The curve and the level that a version is forecast with."""
        if (key := (version.serial, version.parent)) not in self._of_version:
            self._of_version[key] = self.curve_of(self.fit.source_of(version))
        return self._of_version[key]

    def curve_of(self, source: int) -> Curve:
        """The same for a source, or with -1 for a fit that has none."""
        if source not in self._curves:
            self._curves[source] = self._tabulate(source)
        return self._curves[source]

    @functools.cached_property
    def pivot(self) -> tuple[float, float]:
        """The forecast log-odds about which slopes turn, and what they are multiplied by."""
        curve = self.curve_of(self.fit.newest)
        return curve.middle + float(curve.level[:1].sum()), 1 / max(curve.slope, LEAST_DIVISOR)

    def forecast(self, curve: Curve, serials: Ints, scores: Floats, context: Floats) -> Floats:
        """A new table of forecasts, for rows of one source."""
        forecasts, cells = through(curve.frozen, curve.odds, scores), self.fit.cells
        if not len(cells.groups):
            return shifted(forecasts, curve.level)
        sums = self.sums_of(cells.find(context, serials))
        _add_context(forecasts, curve.level, sums, *self.pivot)
        return forecasts

    def variance(self, version: Version, scores: Floats, context: Floats | None) -> Floats:
        """The posterior variance of the log-odds of each of a version's forecasts.

        Without context, it is the part that all values share.
        """
        fit, source = self.fit, self.fit.source_of(version)
        z = np.zeros(len(scores))
        if scores.shape[1] == 1 and fit.centre < math.inf:
            z = log_odds_of(fit.staged(source, scores)) - fit.centre
        sums, unseen = self._own_sums(source, z), np.zeros(len(scores))
        priors = self.posterior.scales[fit.n_curve_groups :] ** 2
        if context is not None:
            found = fit.cells.find(context, version.serials)
            sums += self.sums_of(found)
            unseen = (found == NO_CELL) * fit.cells.groups["is_on"] @ priors[1:, :SLOPE].sum(axis=1)
        is_new = version.serial not in fit.sources["version"]
        spans = z.clip(-MAX_SPAN, MAX_SPAN)[:, None]
        variance: Floats = sums[..., SHIFT_VARIANCE] + sums[..., TILT_VARIANCE] * spans**2
        variance += self._level[1] + unseen[:, None] + is_new * priors[0, :SLOPE].sum()
        return variance

    def sums_of(self, cells: CellsOfRows, first_group: int = 0) -> Floats:
        """The moments of the sum of each row's cells of context."""
        fit = self.fit
        return self._sums(cells, _NO_VALUES, fit.n_curve_groups + 1 + first_group, fit.first_cell)

    def entries(self, group: int, cells: NDArray[np.integer]) -> tuple[Floats, Floats]:
        """The shifts and the slope of each of one group's cells."""
        sums = self.sums_of(cells.astype(np.int32).reshape(-1, 1), group)
        return sums[..., SHIFT].copy(), sums[:, 0, TILT] * self.pivot[1]

    def freeze(self, only: tuple[str, str] | None = None) -> ContextMap:
        """The whole map, or with `only` as much as it takes for one segment and one version."""
        cells, (*_, vocabulary, versions) = self.fit.cells, self.fit.setting
        names = [only[1]] if only else list(versions.by_name) or [UNNAMED]
        curves = {name: self.curve_for(versions.peek(name)) for name in names}
        distinct = {id(curve.frozen): curve.frozen for curve in curves.values()}
        maps = {
            name: VersionMap(list(distinct).index(id(c.frozen)), c.level.tolist(), c.odds)
            for name, c in curves.items()
        }
        group_of, *codes = cells.parts_of(slice(1, cells.table.end))
        found = []
        for g, group in enumerate(cells.groups):
            axes = [int(axis) for axis in (group["first"], group["second"]) if axis >= 0]
            columns = [
                MODEL if a == VERSION else [*vocabulary.kinds][cells.axes["column"][a]]
                for a in axes
            ]
            if not group["is_on"] or (only and set(columns) - {SEGMENT, MODEL}):
                continue
            own = np.flatnonzero(group_of == g)
            if only:
                code = vocabulary.categories[SEGMENT].encode([only[0]], 0, True)
                own = own[codes[0][own] == code]
            if MODEL in columns:
                own = own[np.isin(codes[1][own], list(versions.by_serial))]
            shifts, slopes = self.entries(g, own + 1)
            if (matters := shifts.any(axis=1) | (slopes != 0)).any():
                keys = [
                    self._names(c[own[matters]], n) for c, n in zip(codes, columns, strict=False)
                ]
                edges = [
                    cells.edges_of(a).tolist() if cells.axes["n_bins"][a] else None for a in axes
                ]
                found.append(Term(columns, edges, keys, shifts[matters], slopes[matters]))
        frozen = list(distinct.values())
        settings = self.fit.setting.settings
        kinds = {name: k for name, k in vocabulary.kinds.items() if name not in settings.hidden}
        return ContextMap(frozen, maps, kinds, found, self.pivot[0], settings.limits)

    def _names(self, codes: Ints, column: str) -> list[object]:
        *_, vocabulary, versions = self.fit.setting
        if column == MODEL:
            return [versions.by_serial[serial].name for serial in codes.tolist()]
        if column in vocabulary.categories:
            return list(map(vocabulary.categories[column].names.__getitem__, codes.tolist()))
        return list(codes.tolist())

    def _sums(self, cells: CellsOfRows, x: Floats, first_group: int, first_cell: int) -> Floats:
        fit, sums = self.fit, np.zeros((len(cells), self.fit.setting.columns, 4))
        state = self.posterior, fit.parents, fit.units, self._moments
        look_up(sums, cells, x, first_group, first_cell, *state, self.time)
        return sums

    def _own_sums(self, source: int, z: Floats) -> Floats:
        """The moments of the curve's and a source's cells, at some centred log-odds."""
        n = self.fit.n_curve_groups
        cells, x = np.empty((z.size, n + 1), np.int32), np.empty((z.size, n))
        cells[:, n] = terms.CURVE_CELLS + source if source >= 0 else NO_CELL
        if n:
            terms.write_curve(cells, x, z)
        return self._sums(cells, x, 0, 0)

    def _tabulate(self, source: int) -> Curve:
        fit = self.fit
        stage, odds = fit.stage_of(source), fit.odds_of(source)
        centre = fit.centre if fit.centre < math.inf else 0.0
        at_centre = self._own_sums(source, np.zeros(1))[0, :, SHIFT]
        level = (self._level[0] + at_centre).clip(-MAX_SHIFT, MAX_SHIFT)
        if not (fit.n_curve_groups and self.posterior.updated[NO_CELL] < math.inf):
            return Curve(stage, odds, level, centre, 1.0)
        given = through(stage, 1.0, _EDGES[:, None])[:, 0].clip(_EDGES[0], _EDGES[-1])
        z = np.log(given / (1 - given)) - centre
        sums = self._own_sums(source, z)[:, 0]
        tilt = sums[:, TILT] * z.clip(-MAX_SPAN, MAX_SPAN)
        rest = (1 - LEAST_RISE) * z + sums[:, SHIFT] - at_centre + tilt
        density = np.interp(z + centre, np.arange(-REACH, REACH + 1), fit.density) + 1e-6
        rising = isotonic_regression(rest, weights=density).x + LEAST_RISE * z
        # The forecast is a mean over the bursts that may come.
        bursts = np.sqrt(min(self._level[1, 0], burstiness(self.posterior.levels))) * _NODES
        possible = expit((centre + rising + level)[:, None] + bursts)
        mean = (_WEIGHTS * possible).sum(axis=1).clip(1e-15, 1 - 1e-15)
        rising = np.log(mean / (1 - mean)) - level - centre
        low, middle, high = np.interp([-1, 0, 1], z, rising)
        values = np.maximum.accumulate(expit(centre + rising))
        return Curve(GridMap(grid.EDGES, values), odds, level, centre + middle, (high - low) / 2)


@with_fixed_types
@loop_kernel
def _add_context(
    forecasts: Floats, level: Floats, sums: Floats, pivot: float, factor: float
) -> None:
    """Turn a curve's forecasts into the final ones, as `ContextMap` does."""
    columns = forecasts.shape[1]
    for row in range(len(forecasts)):
        total = 0.0
        for k in range(columns):
            q, shift = forecasts[row, k], level[k] + sums[row, k, SHIFT]
            if sums[row, k, TILT]:
                span = min(max(logit(q) + level[k] - pivot, -MAX_SPAN), MAX_SPAN)
                shift += max(factor * sums[row, k, TILT], LEAST_SLOPE) * span
            if shift:
                odds = exp(min(max(shift, -MAX_SHIFT), MAX_SHIFT))
                forecasts[row, k] = scale_odds(q, odds) if columns == 1 else q * odds
            total += forecasts[row, k]
        for k in range(columns if columns > 1 else 0):
            forecasts[row, k] /= total
