"""A fit: the layout of the model's terms, and the posterior of their effects.

The effects are numbered: the curve's cells, then the sources, then the cells of context. The layout
changes only in `revise`, from a sample alone, so equal samples give equal fits.
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import grid
from driftcal.core.calibrator import Calibrator
from driftcal.core.maps.context_map import MAX_SPAN
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.shapes import IDENTITY, GridMap
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, SAMPLE, Cells
from driftcal.live.classes import probabilities, with_odds_scaled
from driftcal.live.ledger.sample import Sample
from driftcal.live.ledger.versions import Version, Versions
from driftcal.live.ledger.vocabulary import Vocabulary
from driftcal.live.model import sources, terms
from driftcal.live.model.effects import N_PARTS, OWN, VARIANCE
from driftcal.live.model.filter import Design, Posterior
from driftcal.live.model.level import first_levels
from driftcal.live.model.sources import SCORE_CLIP, SOURCE, log_odds_of, with_sources_of
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, arrays_of, require, tuple_from
from driftcal.live.table import Records
from driftcal.live.times import SECOND

REACH = 17  # Of a clipped score, in log-odds.
STEPS_PER_WINDOW = 16  # In which a first stage learns.


class Setting(NamedTuple):
    """What a stream's fits are made in."""

    start: Calibrator
    settings: Settings
    columns: int
    vocabulary: Vocabulary
    versions: Versions

    @property
    def has_curve(self) -> bool:
        """Whether the filter learns the curve. If not, the calibrator does, as a first stage."""
        return type(self.start) is AutoCalibrator

    def raw_of(self, scores: Floats) -> Floats:
        """Scores as probabilities, after `keep_rate`."""
        return probabilities(scores, self.start.inputs, self.settings.keep_rate)


class Fit(Stored):
    """The model after some rows.

    Attributes:
        stages: By version, what its scores pass through first, if that is not its parent's.
        centre: The log-odds about which slopes turn; infinite until there are rows.
        density: The share of recent scores at each whole number of log-odds, from `-REACH`.
    """

    _arrays = ("centre", "density")
    _parts = ("cells",)

    def __init__(self, setting: Setting) -> None:
        self.setting, columns = setting, setting.columns
        self.cells = Cells(setting.vocabulary, max(columns, 1), setting.settings.hidden)
        self.centre = math.inf
        self.density: Floats = np.zeros(2 * REACH + 1)
        self.sources: Records = np.empty(0, SOURCE)
        self.stages: dict[int, Calibrator | FrozenMap] = {}
        self.units = np.array([setting.settings.hour, setting.settings.window / SECOND])
        self.n_curve_groups = terms.CURVE_GROUPS * setting.has_curve
        none = np.empty((0, N_PARTS))
        effects = np.empty((0, columns, N_PARTS, 2))
        self.posterior = Posterior(first_levels(columns), effects, np.empty(0), none, none)
        self._frozen: dict[int, FrozenMap] = {}
        self.lay_out(self.sources, np.ones(1, bool))

    @property
    def first_cell(self) -> int:
        """What is added to a cell of context's number, to give its effect's."""
        return terms.CURVE_CELLS + self.sources.size

    def copy(self, setting: Setting) -> "Fit":
        """One that shares nothing that changes."""
        fit = Fit(setting)
        fit.cells.restore(self.cells.to_state())
        fit.centre, fit.sources, fit.posterior = self.centre, self.sources.copy(), self.posterior
        fit.density = self.density
        fit.stages = dict(self.stages) if setting.has_curve else copy.deepcopy(self.stages)
        fit.lay_out(fit.sources, np.ones(fit.cells.table.end, bool))
        return fit

    def revise(self, sample: Sample, before: int) -> None:
        """Suit the layout to a sample, of which the periods before one are about to be learned."""
        setting, raw = self.setting, self.setting.raw_of(sample.scores)
        window = setting.settings.periods_per_window
        found = with_sources_of(self.sources, sample.rows, raw, setting.versions, before, window)
        self.cells.add_columns()
        some = sample.thinned(SAMPLE)
        self.lay_out(found, self.cells.review(some.context, np.unique(found["version"]).tolist()))
        if setting.columns == 1:
            p = self.staged(self.newest, some.scores).clip(SCORE_CLIP, 1 - SCORE_CLIP)
            z = log_odds_of(p)
            if self.centre == math.inf:  # Where the information is.
                weights = some.rows["weight"] * (p * (1 - p))[:, 0]
                self.centre = float(np.average(z, weights=weights))
            nearest = np.rint(z).astype(np.int64) + REACH
            self.density = np.bincount(nearest, minlength=2 * REACH + 1) / z.size

    def lay_out(self, found: Records, is_kept: NDArray[np.bool_], is_wanted: Any = None) -> None:
        """Renumber the effects, for sources that follow the present ones, and fewer cells."""
        n_known, old, first = self.sources.size, self.posterior, self.first_cell
        is_wanted = np.ones(found.size, bool) if is_wanted is None else is_wanted
        old = self.grown(old, first + is_kept.size)
        own = np.minimum(terms.CURVE_CELLS + np.arange(found.size), first)  # New ones are blank.
        order = np.r_[: terms.CURVE_CELLS, own[is_wanted], first + np.flatnonzero(is_kept)]
        effects, updated = old.effects[order], old.updated[order]
        places = np.append(np.where(is_wanted, is_wanted.cumsum() - 1, -1), -1)
        new = terms.CURVE_CELLS + places[n_known:-1]
        effects[new, :, OWN, VARIANCE] = found["variance"][n_known:, None]
        self.sources = found[is_wanted]
        self.sources["parent"] = parents = places[self.sources["parent"]]
        inherited = np.where(parents < 0, NO_CELL, terms.CURVE_CELLS + parents)
        self.parents: Ints = np.append(np.full(terms.CURVE_CELLS, NO_CELL), inherited)
        kind = self.setting.has_curve, self.setting.columns == 1
        scales, self.first_variances = terms.priors_of(self.cells.groups, *kind)
        variances = self.first_variances.copy()
        scales[: len(old.scales)], variances[: len(old.scales)] = old.scales, old.scale_variances
        self.posterior = Posterior(old.levels, effects, updated, scales, variances)

    def drop_sources(self, serials: list[int]) -> None:
        """Keep only those of some versions."""
        is_wanted = np.isin(self.sources["version"], serials)
        self.stages = {
            int(serial): self.learner_of(s)
            for s, serial in enumerate(self.sources["version"])
            if is_wanted[s] and self.stages
        }
        self.lay_out(self.sources, np.ones(self.cells.table.end, bool), is_wanted)

    def grown(self, posterior: Posterior, n_cells: int | None = None) -> Posterior:
        """A copy with room for the cells that have been made since."""
        n_old = len(posterior.effects)
        n_cells = self.first_cell + self.cells.table.end if n_cells is None else n_cells
        effects, updated = np.empty((n_cells, *posterior.effects.shape[1:])), np.empty(n_cells)
        effects[:n_old], effects[n_old:] = posterior.effects, 0.0
        updated[:n_old], updated[n_old:] = posterior.updated, np.inf
        scales = posterior.scales.copy(), posterior.scale_variances.copy()
        return Posterior(posterior.levels.copy(), effects, updated, *scales)

    def source_of(self, version: Version) -> int:
        """The source whose curve and level a version is forecast with, or -1."""
        known: Version | None = version
        while known:
            if (source := sources.serving(self.sources, known.serial)) >= 0:
                return source
            known = self.setting.versions.by_serial.get(known.parent)
        return self.newest

    @property
    def newest(self) -> int:
        """The source that was seen last, or -1."""
        seen = self.sources["last_seen"]
        return int(seen.size - 1 - seen[::-1].argmax()) if seen.size else -1

    def odds_of(self, source: int) -> float:
        """What a source's scores' odds are multiplied by."""
        anchor = self.sources["anchor"][source] if source >= 0 else 0.0
        return self.setting.settings.keep_rate * math.exp(anchor)

    def stage_of(self, source: int) -> FrozenMap:
        """A source's first stage."""
        stage = self.learner_of(source)
        if id(stage) not in self._frozen:
            self._frozen[id(stage)] = stage if isinstance(stage, FrozenMap) else stage.freeze()
        return self._frozen[id(stage)]

    def staged(self, source: int, scores: Floats) -> Floats:
        """A source's scores after their anchor and their first stage."""
        return through(self.stage_of(source), self.odds_of(source), scores)

    def update_stages(self, sample: Sample, source_of_row: Ints, outcomes: Floats) -> None:
        """Update each version's calibrator with its rows. It starts as a copy of its parent's."""
        step = -(-self.setting.settings.periods_per_window // STEPS_PER_WINDOW)
        for source in np.unique(source_of_row).tolist():
            serial = int(self.sources["version"][source])
            stage = self.learner_of(source)
            if serial not in self.stages or sum(s is stage for s in self.stages.values()) > 1:
                self.stages[serial] = stage = copy.deepcopy(stage)
            assert isinstance(stage, Calibrator)
            own = np.flatnonzero(source_of_row == source)
            times = sample.rows["time"][own]
            as_of = stage.n_seen + np.sort(times).searchsorted(times - self.setting.settings.window)
            cuts = 1 + np.flatnonzero(np.diff(sample.rows["period"][own] // step))
            for some, seen in zip(np.split(own, cuts), np.split(as_of, cuts), strict=True):
                rows = sample.rows.take(some)
                scores = _as_input(sample.scores[some], self.odds_of(source))
                sampling = rows["sampling"].clip(1) if rows["sampling"].max() > 1 else None
                repeats = rows["weight"] / rows["sampling"]
                weights = None if (repeats == 1).all() else repeats
                seen = np.minimum(seen, stage.n_seen)
                stage.learn(scores, outcomes[some], weights, seen, sampling_weight=sampling)
        self._frozen.clear()

    def design_of(self, sample: Sample, source_of_row: Ints) -> Design:
        """The terms of some rows. Cells are made for any that are new."""
        n_own, scores = self.n_curve_groups + 1, np.empty(sample.scores.shape)
        for source, own in by_source(source_of_row):
            scores[own] = self.staged(source, sample.scores[own])
        cells = np.empty((len(scores), n_own + len(self.cells.groups)), np.int32)
        x, centred = np.empty((len(scores), self.n_curve_groups)), np.zeros(len(scores))
        if self.setting.columns == 1:
            centred = log_odds_of(scores := scores.clip(SCORE_CLIP, 1 - SCORE_CLIP)) - self.centre
        if self.n_curve_groups:
            terms.write_curve(cells, x, centred)
        cells[:, n_own - 1] = terms.CURVE_CELLS + source_of_row
        if len(self.cells.groups):
            found = self.cells.find(sample.context, sample.rows["version"].astype(np.int64), True)
            cells[:, n_own:] = np.where(found == NO_CELL, found, found + self.first_cell)
        return Design(scores, cells, x, centred.clip(-MAX_SPAN, MAX_SPAN), self.parents, self.units)

    def learner_of(self, source: int) -> Calibrator | FrozenMap:
        """The calibrator or the map behind a source's first stage."""
        while source >= 0 and self.stages:
            if (stage := self.stages.get(int(self.sources["version"][source]))) is not None:
                return stage
            source = self.sources["parent"][source]
        return self.setting.start

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays["sources"] = self.sources.copy()
        state.parts["posterior"] = arrays_of(self.grown(self.posterior))
        stages = {str(serial): state_of(stage) for serial, stage in self.stages.items()}
        state.parts["stages"] = State("part", parts=stages)
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.sources = state.array("sources", SOURCE, (None,))
        parents = self.sources["parent"]
        require(
            ((parents >= -1) & (parents < np.arange(parents.size))).all(), "a source is invalid"
        )
        self.stages = {int(k): restore(s) for k, s in state.parts["stages"].parts.items()}
        inputs = {stage.inputs for stage in self.stages.values()}
        require(inputs <= {self.setting.start.inputs}, "the calibrators differ")
        self.posterior = self.checked(state.parts["posterior"])
        self.lay_out(self.sources, np.ones(self.cells.table.end, bool))

    def checked(self, state: State) -> Posterior:
        """A saved posterior, if it suits this layout."""
        saved, own = tuple_from(Posterior, state), self.posterior
        n_groups, n_cells = self.n_curve_groups + 1 + len(self.cells.groups), len(saved.updated)
        effects, scales = (n_cells, *own.effects.shape[1:]), (n_groups, N_PARTS)
        shapes = own.levels.shape, effects, (n_cells,), scales, scales
        is_whole = self.first_cell < n_cells <= self.first_cell + self.cells.table.end
        is_whole &= tuple(a.shape for a in saved if a.dtype == float) == shapes
        require(is_whole, "the effects are invalid")
        return saved


def by_source(source_of_row: Ints) -> list[tuple[int, Any]]:
    """Each source among some rows', and which of the rows are its own."""
    if source_of_row.size and (source_of_row == source_of_row[0]).all():
        return [(int(source_of_row[0]), slice(None))]
    return [(s, np.flatnonzero(source_of_row == s)) for s in np.unique(source_of_row).tolist()]


def through(curve: FrozenMap, odds: float, scores: Floats) -> Floats:
    """A new table of a map's forecasts, for scores whose odds are multiplied first."""
    if curve is IDENTITY:
        return scores.copy() if odds == 1 else with_odds_scaled(scores, odds)
    if type(curve) is GridMap:  # Its scores are checked already.
        forecasts = np.empty(scores.size)
        grid.interpolate_on_grid(forecasts, _as_input(scores, odds), curve.values)
        return forecasts.reshape(scores.shape)
    # Kernels will change it in place, and a user's calibrator may return any sort of array.
    forecasts = np.array(curve.calibrate(_as_input(scores, odds)), np.float64, order="C")
    return forecasts.reshape(scores.shape)


def _as_input(scores: Floats, odds: float) -> Floats:
    return scores if scores.shape[1] > 1 else with_odds_scaled(scores, odds).reshape(-1)
