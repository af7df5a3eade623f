"""How forecasts are made, and how the evidence changes them.

    logit q = curve(version, p) + level(version) + effects(context)

A row teaches its version's curve once, when it settles. The level covers only what the open cohorts
show and the curve does not yet forecast, so no outcome counts twice.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.calibrator import Calibrator
from driftcal.core.jit import kernel, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import shifted, with_odds_scaled
from driftcal.live.evidence.cells import Cells
from driftcal.live.evidence.cohorts import EXPECTED, Cohorts
from driftcal.live.evidence.lessons import Lesson
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.model.context import ContextModel
from driftcal.live.model.delays import MIN_KNOWN, Delays
from driftcal.live.model.feed import Feed
from driftcal.live.model.hindsight import Hindsight, blend
from driftcal.live.model.level import Readings, propose
from driftcal.live.model.releases import shift_if_cured, shift_to_undo
from driftcal.live.model.ripeness import find_ripe
from driftcal.live.model.versions import Version, Versions
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored
from driftcal.live.table import Records

ALL, UNNOTED = slice(None), slice(0)

_FLOAT64 = np.dtype(np.float64)
_PROBE = 512  # How many scores it takes to see how far a curve has moved.
_NEW_FOR = 2  # Windows: one until anything closes, and one for the curve to learn.
_TAKEN_OVER = 0.2  # The forerunner's traffic, as a share of the new version's.
_ANCHORED_FOR = 1 / 8  # Windows. Later, a move in the scores may be a move in the world.
STEADY_FOR = 1 / 2  # Windows, after an upgrade.


class Model(Stored):
    """All the estimates.

    Attributes:
        expected: Each ledger row's forecast before the level's shift.
        steady_until: Until then, nothing is learned early and each level only glides from the one
            that it `carried`, so that an upgrade makes no jump.
    """

    _arrays = ("steady_until",)
    _parts = ("versions", "delays", "feed", "hindsight", "context")

    def __init__(
        self, start: Calibrator, settings: Settings, ledger: Ledger, cohorts: Cohorts, cells: Cells
    ) -> None:
        self._settings, self._ledger, self._cohorts, self._cells = settings, ledger, cohorts, cells
        columns, n_classes = ledger.scores.shape[1], cohorts.sums.shape[1]
        self.n_columns, self.steady_until = columns, UNSET
        self.versions = Versions(start, settings, n_classes)
        self.delays = Delays(cohorts, n_classes, settings.unreported == "negative")
        self.feed = Feed(cohorts, self.delays, settings.window)
        self.hindsight, self.context = (
            Hindsight(cohorts),
            ContextModel(ledger, cells, columns),
        )
        self.expected = ledger.table.column("expected", np.float32, columns)
        # By slot: how far the curve has moved its forecasts since, and 1 + its `n_seen` at issue.
        self._moved: Floats = cohorts.table.column("moved", float, n_classes)
        self._stamps: Ints = cohorts.table.column("stamps", np.int64)

    def forecast(
        self, version: Version, scores: Floats, context: Floats, rows: Any = UNNOTED
    ) -> Floats:
        """A new table of forecasts. How they were made is noted in these rows of the ledger."""
        forecasts, level = self._on_curve(version, scores), version.level
        if not context.shape[1]:
            if rows is not UNNOTED:
                self.expected[rows] = forecasts
            return shifted(forecasts, level)
        self.context.apply(forecasts, level, self._cells.find(context, version.serials), rows)
        if rows is not UNNOTED:
            self.expected[rows] = shifted(forecasts, level, -1.0)
        return forecasts

    def move_notes(self, first: int, kept: Ints) -> None:
        """Of the forecasts noted from row `first` on, only these were entered, in this order."""
        target = slice(first, first + kept.size)
        self.expected[target] = self.expected[first + kept]
        self.context.move_notes(target, first + kept)

    def on_curves(self, rows: Ints) -> Floats:
        """What their versions' curves now give some ledger rows."""
        forecasts = self._ledger.served.take(rows, axis=0)
        for version, own in self._by_version(self._ledger.rows["version"][rows]):
            forecasts[own] = self._on_curve(version, self._ledger.scores.take(rows[own], axis=0))
        return forecasts

    def note(self, rows: slice) -> None:
        """Note how rows that were entered elsewhere would be forecast now."""
        ledger = self._ledger
        self.expected[rows] = ledger.served[rows]  # For a version that is already retired.
        for version, among in self._by_version(ledger.rows["version"][rows]):
            own = rows if among is ALL else rows.start + among
            self.forecast(version, ledger.scores[own], ledger.context[own], own)

    def note_cohorts(self) -> None:
        """Note the model as it stands in the cohorts that have new rows, which it forecast."""
        while (serial := self.hindsight.version_to_note()) >= 0:
            version = self.versions.by_serial.get(serial)
            self.hindsight.note(serial, version.shifts if version else None)
            _stamp(
                self._stamps, self._cohorts.records, serial, self.versions.curve_of(version).n_seen
            )

    def anchor_releases(self) -> None:
        """Undo any jump in a new version's scores, each time that its rows have doubled."""
        cohorts, ledger = self._cohorts, self._ledger
        for version in self.versions.by_name.values() if self.n_columns == 1 else ():
            is_old = ledger.clock.now - version.born > _ANCHORED_FOR * self._settings.window
            if version.own_curve or not version.parent or (is_old and version.n_anchored):
                continue
            if not self.versions.curve_of(version).n_seen:  # The jump may as well be a cure.
                version.n_anchored = NEVER
                continue
            slots = cohorts.active[cohorts.records["version"][cohorts.active] == version.serial]
            if (n_rows := int(cohorts.records["rows"][slots].sum())) <= 2 * version.n_anchored:
                continue
            recent = slice(
                max(ledger.in_play.start, ledger.table.end - 16 * _PROBE), ledger.table.end
            )
            rows = recent.start + np.flatnonzero(ledger.rows["version"][recent] == version.serial)
            version.n_anchored, scores = n_rows, ledger.scores[rows]
            if rows.size:
                since = ledger.rows["version"][rows[0] : recent.stop]
                n_beside = np.count_nonzero(since == version.parent.serial)
                n_alone = np.count_nonzero(ledger.rows["earlier"][rows] == 0)
                is_alike = bool(min(n_beside, n_alone) <= _TAKEN_OVER * rows.size)
                forecasts_at = functools.partial(self._on_curve, version, scores)
                before = self._class_totals(version, scores)
                version.odds *= math.exp(
                    shift_to_undo(version, self.readings(), is_alike, forecasts_at)
                )
                self._follow_curve(slots, self._class_totals(version, scores) / before)

    def readings(self) -> Readings:
        """The cohorts, as the present curves would have forecast them."""
        cohorts, feed = self._cohorts, self.feed
        return Readings(
            cohorts.records,
            cohorts.active,
            cohorts.sums,
            _expected_now(cohorts.sums, self._moved),
            feed.trusted,
            feed.due,
            feed.is_unheard,
        )

    def ripe(self, readings: Readings) -> tuple[NDArray[np.bool_], int]:
        """Which slots can be learned early, and how many rows that would be."""
        is_ripe, delays = np.zeros(len(readings.cohorts), bool), self.delays
        # What has been learned cannot be taken back, if outcomes are revised.
        count = self._ledger.count
        if count.revised or count.amended or self._ledger.clock.now < self.steady_until:
            return is_ripe, 0
        return is_ripe, find_ripe(
            is_ripe, readings, delays.shares, delays.known, delays.is_negative
        )

    def teach_curves(self, lesson: Lesson, worth: float) -> None:
        """Teach each version its own rows, older versions first so that newer ones inherit."""
        ledger, cohorts, versions = self._ledger, self._cohorts, self.versions
        sample = ledger.sample(_PROBE, rows=ledger.in_play)
        for version, own in self._by_version(lesson.versions):
            rows, curve = lesson.rows[own], versions.curve_to_teach(version)
            users = [v.serial for v in versions.by_name.values() if versions.curve_of(v) is curve]
            probe = sample[ledger.rows["version"][sample] == version.serial]
            scores = ledger.scores.take(probe if probe.size else rows[-_PROBE:], axis=0)
            before = self._class_totals(version, scores)
            curve.learn(
                _as_input(ledger.scores.take(rows, axis=0), version.odds),
                lesson.outcomes[own],
                worth * lesson.weights[own] if lesson.weights.size else None,
                np.minimum(self._stamps - 1, curve.n_seen).take(cohorts.slot_of.take(rows)),
            )
            version.n_learned += rows.size
            slots = cohorts.active[_is_among(cohorts.records["version"][cohorts.active], users)]
            self._follow_curve(slots, self._class_totals(version, scores) / before)

    def forget_curves(self) -> None:
        """Go back to the starting calibrator."""
        self.versions.forget_curves()
        self._moved[:] = 0.0

    def learn_from_closed(self, slots: Ints) -> None:
        """Learn the delays, and which experts to trust, from cohorts that were heard out."""
        slots = slots[~self.feed.is_unheard[slots]]
        if slots.size:
            self.hindsight.judge(slots, self.delays.is_negative)
            self.delays.learn(slots, can_fall=bool(self._ledger.count.revised))

    def revise_levels(self, now: int) -> None:
        """Work out each version's level afresh."""
        readings, delays, window = self.readings(), self.delays, self._settings.window
        # The first delays may come from one odd hour or season, so trust in them grows.
        known = self.feed.known_by_class(MIN_KNOWN + 200 * delays.experience**2)
        trust = min(0.25 + delays.experience, 1.0)
        latest = min(self.feed.latest_report, now)
        for version in self.versions.by_name.values():
            version.born, version.last_used = min(version.born, now), min(version.last_used, now)
            is_new = now - version.born < _NEW_FOR * window
            propose(version.shifts, readings, version.lineage(), known, is_new, latest, window)
            blend(version.level, version.shifts, self.hindsight.shares, trust)
            if delays.experience < 1 and version.parent and not version.own_curve:
                version.level += (1 - delays.experience) * shift_if_cured(version, readings)
            if now < self.steady_until:
                kept = min((self.steady_until - now) / (STEADY_FOR * window), 1.0)
                version.level += kept * (version.carried - version.level)

    def _by_version(self, serials: Any) -> Iterator[tuple[Version, Any]]:
        """Each version among some rows' serials, and which of the rows are its own."""
        is_one = not serials.size or serials.min() == serials.max()
        for serial in serials[:1].tolist() if is_one else np.unique(serials).tolist():
            if version := self.versions.by_serial.get(serial):
                yield version, ALL if is_one else np.flatnonzero(serials == serial)

    def _follow_curve(self, slots: Ints, ratios: Floats) -> None:
        """What a curve has learned is no longer a surprise in the cohorts that use it."""
        _scale_expected(self._moved, self._cohorts.records, self._cohorts.sums, slots, ratios)

    def _on_curve(self, version: Version, scores: Floats, shift: float = 0.0) -> Floats:
        given = _as_input(scores, version.odds * math.exp(shift) if shift else version.odds)
        forecasts: Floats = self.versions.curve_of(version).calibrate(given)
        # Kernels will change it in place, and a user's calibrator may return any sort of array.
        is_plain = forecasts.dtype is _FLOAT64 and forecasts.flags.carray
        if not is_plain or forecasts.base is not None or forecasts is given:
            forecasts = np.array(forecasts, np.float64, order="C")
        return forecasts.reshape(scores.shape)

    def _class_totals(self, version: Version, scores: Floats) -> Floats:
        totals: Floats = self._on_curve(version, scores).sum(axis=0)
        if totals.size == 1:
            totals = np.array([max(len(scores) - totals[0], 0.0), totals[0]])
        return totals + 1e-9


@with_fixed_types
@loop_kernel
def _stamp(stamps: Ints, cohorts: Records, serial: int, n_seen: int) -> None:
    for slot, cohort in enumerate(cohorts):
        if cohort["rows"] and cohort["version"] == serial and not stamps[slot]:
            stamps[slot] = 1 + n_seen


@with_fixed_types
@kernel
def _expected_now(sums: Floats, moved: Floats) -> Floats:
    expected = np.empty(moved.shape)
    for slot in range(len(moved)):
        for k in range(moved.shape[1]):
            expected[slot, k] = max(sums[slot, k, EXPECTED] + moved[slot, k], 0.0)
    return expected


@with_fixed_types
@loop_kernel
def _scale_expected(
    moved: Floats, cohorts: Records, sums: Floats, slots: Ints, ratios: Floats
) -> None:
    """Multiply each class's expected events, and keep their total."""
    for slot in slots:
        own, total = moved[slot], 1e-300
        for k in range(own.size):
            own[k] = max(sums[slot, k, EXPECTED] + own[k], 0.0) * ratios[k]
            total += own[k]
        for k in range(own.size):
            own[k] = own[k] * (cohorts[slot]["weight"] / total) - sums[slot, k, EXPECTED]


def _as_input(scores: Floats, odds: float) -> Floats:
    return scores if scores.shape[1] > 1 else with_odds_scaled(scores, odds).reshape(-1)


def _is_among(serials: Any, wanted: list[int]) -> Any:
    return serials == wanted[0] if len(wanted) == 1 else np.isin(serials, wanted)
