"""The sampled rows of periods that have closed, until the model has settled them."""

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Ints
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.exclusions import Exclusions
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import SAMPLED, Sample, sample_of
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require, require_between


class Archive(Stored):
    """Gives the sample of every period that is not settled, from here or from the ledger.

    Attributes:
        until: The first period that is still read from the ledger.
        first: No row of that period or a later one has a smaller number than this.
    """

    _arrays = ("until", "first")
    _parts = _optional = ("exclusions",)

    def __init__(self, ledger: Ledger, settings: Settings, exclusions: Exclusions) -> None:
        self.exclusions = exclusions
        self._ledger, self._settings, self.until, self.first = ledger, settings, UNSET, 0
        tables = (table[:0].copy() for table in (ledger.scores, ledger.served, ledger.context))
        self.closed = Sample(np.empty(0, SAMPLED), *tables)

    @property
    def first_open(self) -> int:
        """The first period that has a window open, or may yet get a forecast."""
        return (self._ledger.clock.now - self._settings.window) // self._settings.period

    def close(self, patience: int) -> None:
        """Take over from the ledger the periods that have closed, if there are more than a few."""
        ledger, settings = self._ledger, self._settings
        while self.until < self.first_open - patience:
            times = ledger.rows["time"][self.first - ledger.n_moved : ledger.end]
            if self.until < self.first_open - settings.periods_per_window:  # Skip any gap.
                earliest = int(times.min(initial=ledger.clock.now)) // settings.period
                self.until = min(max(self.until, earliest), self.first_open)
            stop = min(self.first_open, self.until + settings.periods_per_window)
            sample, firsts = sample_of(ledger, self.first, range(self.until, stop), settings.period)
            self.closed = self.closed.joined(sample)
            self.until, self.first = stop, int(firsts[-1])

    def since(self, period: int, first: int) -> tuple[Sample, range, Ints]:
        """The sample from a period on, less what is excluded. No row has a number under `first`.

        Also returns the periods that were read from the ledger, and that number for each.
        """
        length = self._settings.period
        periods = range(max(period, self.until), self._ledger.clock.now // length + 1)
        sample, firsts = sample_of(self._ledger, max(first, self.first), periods, length)
        closed = self.closed.take(slice(self.closed.start_of(period), None))
        return self.exclusions.applied_to(closed.joined(sample)), periods, firsts

    def drop_before(self, period: int) -> None:
        """Let go of periods that are settled."""
        kept = np.arange(self.closed.start_of(period), self.closed.rows.size)
        self.closed = self.closed.take(kept)

    def take_window(self, before: Settings) -> None:
        """Follow the settings, which had another window and perhaps another period."""
        rows, window, length = self.closed.rows, self._settings.window / 1e6, self._settings.period
        is_usual = rows["window"] == np.float32(before.window / 1e6)
        rows["window"] = np.where(is_usual, window, rows["window"].clip(0, window))
        rows["period"] = rows["time"] // length
        self.closed = self.closed.take(rows["period"].argsort(kind="stable"))
        self.until = UNSET if self.until == UNSET else self.until * before.period // length

    def widen(self) -> None:
        """Follow the ledger, which has more columns of context."""
        context = np.full((self.closed.rows.size, self._ledger.context.shape[1]), NOT_GIVEN)
        context[:, : self.closed.context.shape[1]] = self.closed.context
        self.closed = self.closed._replace(context=context)

    def forget(self, column: int, codes: Ints) -> None:
        """Blank some values of a category, whose codes are to be used again."""
        values = self.closed.context[:, column]
        values[np.isin(values, codes)] = NOT_GIVEN

    def to_state(self) -> State:
        state = super().to_state()
        state.arrays.update({name: own.copy() for name, own in self.closed._asdict().items()})
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        ledger, rows = self._ledger, state.array("rows", SAMPLED, (None,))
        tables = (
            state.array(name, float, (rows.size, getattr(ledger, name).shape[1]))
            for name in Sample._fields[1:]
        )
        self.closed, largest = Sample(rows, *tables), max(ledger.scores.shape[1] - 1, 1)
        require((np.diff(rows["period"]) >= 0).all(), "the archive is invalid")
        require_between(self.first - ledger.n_moved, 0, ledger.end, "a cursor")
        for outcomes in (rows["outcome"], rows["first_outcome"]):
            require_between(outcomes[outcomes != SILENT], 0, largest, "an outcome")
