"""What context adds to a forecast: the cells' effects, weighed by the stack and centred."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from driftcal.core.jit import kernel, loop_kernel, with_fixed_types
from driftcal.core.mathematics import LOGIT_CLIP
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cells import NO_CELL, VERSION, Cells, CellsOfRows
from driftcal.live.evidence.instalments import Instalment
from driftcal.live.ledger.ledger import GOLDEN_RATIO, Ledger
from driftcal.live.ledger.rows import weight_of
from driftcal.live.model import effects
from driftcal.live.model.effects import CENTRE, MEMORIES, N_MEMORIES, N_SUMS, PRIOR, Terms
from driftcal.live.model.stacking import Stack
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records

_FIRST_VARIANCE = {"single": 0.015, "slope": 1e-3, "pair": 1e-3}
_MAX_CLASSES_WITH_RECENT = 16
_REBASE_AFTER = 2.0  # Windows.
_WHOLE_MEMORY = 0.08  # Windows: short, or a burst would pass for an effect of every cell. But
_LEAST_WHOLE = 3.0  # it keeps at least this much information.
_CENTRING_SAMPLE, _CENTRE_EVERY, _NEWTON_STEPS = 1024, 16_384, 3


class ContextModel(Stored):
    """The effects of all columns of context.

    Recent sums are not faded: later rows are added with a weight that grows instead.

    Attributes:
        age: Windows since the recent sums were last brought back to a weight of 1.
        life: Windows since the first context.
    """

    _arrays = ("whole", "centring", "age", "life", "n_learned", "next_centring", "has_settled")
    _parts = ("stack",)

    def __init__(self, ledger: Ledger, cells: Cells, columns: int) -> None:
        self._ledger, self._cells, self._columns = ledger, cells, columns
        self.sums: Floats = cells.table.column("sums", float, columns, N_SUMS)
        self.priors: Records = cells.group_table.column("priors", PRIOR)
        self.whole, self.centring = np.zeros((columns, 4)), np.zeros(columns + 2)
        self.stack = Stack()
        self._base = ledger.table.column("base", np.float32, 0)
        self._features = ledger.table.column("features", np.int16, columns, 0)
        self.age = self.life = 0.0
        self.n_learned = self.next_centring = 0
        self.has_settled = False

    def add_groups(self) -> None:
        """Start the groups that are new."""
        first = np.count_nonzero(self.priors["variance"][:, 0])
        groups, n_features = self._cells.groups, self.stack.weights.size
        for group, prior in zip(groups[first:], self.priors[first:], strict=True):
            is_column = group["second"] < 0 and not group["is_fine"]
            prior["variance"][0] = _FIRST_VARIANCE["single" if group["second"] < 0 else "pair"]
            prior["variance"][1] = _FIRST_VARIANCE["slope"] * (is_column and self._columns == 1)
            if is_column and self._columns <= _MAX_CLASSES_WITH_RECENT:
                prior["feature"], n_features = n_features, n_features + N_MEMORIES
        self._base = self._ledger.table.column("base", np.float32, self._columns)
        self.widen(n_features)

    def follow_versions(self) -> None:
        """Once there are several, all pairs with the version share one set of recent features."""
        is_pair, features = self._cells.groups["second"] == VERSION, self.priors["feature"]
        if self._columns <= _MAX_CLASSES_WITH_RECENT and not features[is_pair].all():
            if not (first := features[is_pair].max()):
                first = self.stack.weights.size
                self.widen(first + N_MEMORIES)
            features[is_pair] = first

    def widen(self, n_features: int) -> None:
        """Make room for this many features, if there are fewer."""
        if n_features > self._features.shape[2]:
            shape = self._columns, n_features
            self._features = self._ledger.table.column("features", np.int16, *shape)
            self.stack.widen(n_features)

    def terms_of(self, cells: CellsOfRows, priors: Records) -> Terms:
        """What these cells hold now."""
        return effects.terms_of(cells, self.sums, priors, self.age, self.stack.weights)

    def apply(self, forecasts: Floats, level: Floats, cells: CellsOfRows, rows: Any) -> None:
        """Add a level and the effects to a curve's forecasts.

        What they were made from is noted in these ledger rows, for their outcomes to judge.
        """
        base, features = self._base[rows], self._features[rows]
        state = self.sums, self.priors, self.age, level, self.stack.weights, self.centring
        effects.apply(forecasts, base, features, cells, *state)
        if type(rows) is not slice:
            self._base[rows], self._features[rows] = base, features

    def move_notes(self, target: slice, source: Ints) -> None:
        """Follow rows that were entered in another order than they were forecast."""
        self._base[target], self._features[target] = self._base[source], self._features[source]

    def let_pass(self, windows: float) -> None:
        """Let time pass."""
        self.age, self.life = self.age + windows, self.life + windows
        if self.age > _REBASE_AFTER:
            fades, self.age = np.exp(self.age / -MEMORIES), 0.0
            self.sums[: self._cells.table.end, :, effects.RECENT_SUMS :] *= np.tile(fades, 2)
        _fade_whole(self.whole, math.exp(-windows / min(_WHOLE_MEMORY, self.life / 4)))

    def learn(
        self,
        paid: Instalment,
        worth: float,
        is_lasting: bool,
        is_recent: bool,
        young: Sequence[int] = (),
    ) -> None:
        """Learn instalments, as lasting effects or recent ones or both.

        The cells of `young` versions are left out, since their outcomes so far are the quick ones.
        """
        if not paid.rows.size:
            return
        paid, ledger = _shuffled(paid), self._ledger
        cells = self._cells.of(paid.rows, admit=True)
        _leave_out(cells, self._cells.groups, ledger.rows, paid.rows, np.array(young, np.int64))
        if is_lasting:
            self._cells.count(cells, paid.rows, paid.shares)
        base, spans, weights = _as_issued(ledger.rows, self._base, self.centring, paid.rows, worth)
        effects.learn(
            self.sums,
            self.whole,
            self.priors,
            np.exp(self.age / MEMORIES),
            cells,
            base,
            spans,
            paid.outcomes,
            paid.shares,
            weights,
            is_lasting,
            is_recent,
        )
        self.n_learned += paid.rows.size * is_lasting

    def judge(self, paid: Instalment, worth: float, is_settled: bool) -> None:
        """Let outcomes weigh the effects that their forecasts were made with.

        The first to arrive would flatter effects that were learned from the first to arrive. So
        they are used only until settled ones are to be had, and until then no effect is taken
        on trust.
        """
        self.has_settled |= is_settled and bool(paid.rows.size)
        if not paid.rows.size or is_settled != self.has_settled:
            return
        issued = _as_issued(self._ledger.rows, self._base, self.centring, paid.rows, worth)
        errors = effects.errors_of(*paid, *issued, self._features, self.whole, self.stack.weights)
        windows = paid.rows.size / max(self._ledger.n_open, paid.rows.size)
        self.stack.learn(*errors, windows, prior=float(self.has_settled))

    def restore(self, state: State) -> None:
        super().restore(state)
        last = max(self.stack.weights.size - N_MEMORIES, 0)
        require_between(self.priors["feature"], 0, last, "a feature")

    def centre(self, on_curves: Callable[[Ints], Floats]) -> None:
        """Now and then, offset the lasting effects so that they leave the curves right on average.

        A curve already gives the rate at each score. So over recent rows, forecasts with effects
        should agree with it, in mean and in slope. That takes Newton's method, and no outcomes.
        """
        if self.n_learned <= self.next_centring:
            return
        self.next_centring = self.n_learned + min(self.n_learned // 16, _CENTRE_EVERY)
        variances = self.priors["variance"][:, 0] * (self._cells.groups["second"] < 0)
        self.priors["share"] = variances / variances.sum()
        rows = self._ledger.sample(_CENTRING_SAMPLE, self.n_learned)
        terms = self.terms_of(self._cells.of(rows), self.priors)
        weights = terms.known.any(axis=1) * self._ledger.rows["sampling_weight"][rows]
        if not weights.any():
            return
        target = np.clip(on_curves(rows), LOGIT_CLIP, 1 - LOGIT_CLIP)
        base = np.log(target / (1 - target) if self._columns == 1 else target)
        weights, trust = weights[:, None] / weights.mean(), max(self.stack.weights[0], 0.1)
        if self._columns == 1:
            information = (weights * target * (1 - target))[:, 0]
            self.centring[CENTRE] = information @ base[:, 0] / information.sum()
        spans, offsets = effects.spans_of(base, self.centring), self.centring[:CENTRE]
        base += trust * (terms.features[:, :, 0] + (terms.slopes * spans)[:, None])
        known, before = trust * terms.known, offsets.copy()
        for _ in range(_NEWTON_STEPS):
            q = _chances(base + known * (offsets[:-1] + offsets[-1] * spans[:, None]))
            errors, variances = weights * (target - q), weights * q * (1 - q)
            if self._columns == 1:
                x = known * np.column_stack([np.ones(rows.size), spans])
                step = np.linalg.solve(
                    x.T @ (variances * x) + np.eye(2), errors[:, 0] @ x - offsets
                )
            else:
                pull = (errors * known).sum(axis=0) - offsets[:-1]
                step = np.append(pull / ((variances * known * known).sum(axis=0) + 1), 0.0)
            offsets += np.clip(step, -0.5, 0.5)
        # Small moves are mostly the luck of the sample.
        offsets -= np.clip((offsets - before) / 2, -0.03, 0.03)


@with_fixed_types
@loop_kernel
def _fade_whole(whole: Floats, kept: float) -> None:
    for own in whole:
        share = max(kept, _LEAST_WHOLE / max(own[effects.INFORMATION], _LEAST_WHOLE))
        for column in range(own.size):
            own[column] *= share


def _shuffled(paid: Instalment) -> Instalment:
    """Callers sort rows by anything, even by outcome. This order is far from any such."""
    n = paid.rows.size
    stride = next(s for s in itertools.count(round(n * GOLDEN_RATIO)) if math.gcd(s, n) == 1)
    order = np.arange(0, n * stride, stride) % n
    return Instalment(paid.rows[order], paid.outcomes[order], paid.shares[order])


@with_fixed_types
@loop_kernel
def _leave_out(
    cells: CellsOfRows, groups: Records, facts: Records, rows: Ints, young: Ints
) -> None:
    """Drop young versions' cells, and a shadow's others, which have been counted already."""
    for i, row in enumerate(rows):
        is_shadow, is_young = facts[row]["earlier"] > 0, False
        for serial in young:
            is_young |= facts[row]["version"] == serial
        for g in range(groups.size if is_shadow or is_young else 0):
            if is_young if groups[g]["second"] == VERSION else is_shadow:
                cells[i, g] = NO_CELL


@with_fixed_types
@kernel
def _as_issued(
    facts: Records, noted: Floats, centring: Floats, rows: Ints, worth: float
) -> tuple[Floats, Floats, Floats]:
    """Some ledger rows' log-odds before any effect, their spans, and their weights as evidence."""
    base, weights = np.empty((rows.size, noted.shape[1])), np.empty(rows.size)
    for i, row in enumerate(rows):
        weights[i] = worth * weight_of(facts[row], facts[row]["propensity"])
        for k in range(noted.shape[1]):
            base[i, k] = noted[row, k]
    return base, effects.spans_of(base, centring), weights


def _chances(z: Floats) -> Floats:
    """From log-odds, or from one logit a class."""
    odds: Floats = np.exp(z if z.shape[1] == 1 else z - z.max(axis=1, keepdims=True))
    odds /= odds + 1 if z.shape[1] == 1 else odds.sum(axis=1, keepdims=True)
    return odds
