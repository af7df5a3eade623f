"""Outcomes paid in instalments that have no bias at any age, for sums over cells of context.

An instalment has the residual outcome - share·q, and a row's instalments add up to y - q.

Where only positives are reported, each is paid when it comes, and every row's forecast falls due at
a random age drawn from the positives' own delays. So what is expected keeps pace with what is
observed, and waits for the feed.

Where every class is reported, a row is paid whole: when its outcome comes if all classes come
promptly, and otherwise when it settles, since the first to come would be a biased sample for long.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cohorts import EXPECTED, REPORTED, Cohorts
from driftcal.live.ledger.ledger import Ledger, News
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.stored import Stored
from driftcal.live.table import Records

PAID = np.dtype([("outcome", "f4"), ("share", "u1"), ("due_at", "u1")])

_PROMPT = 0.3  # A mean delay, in windows.
_DELAYS_TO_RUN_IN = 4.0
_FEWEST, _KEPT, _NEARLY_ALL = 5.0, 0.999, 0.8

_STEPS = 256
_GOLDEN = 159  # About 256 / φ, and odd: any run of rows is spread evenly over the steps.


class Instalment(NamedTuple):
    """Ledger rows, with how much of each one's outcome and of its forecast is paid now."""

    rows: Ints
    outcomes: Floats
    shares: Floats


class Instalments(Stored):
    """Notes in the ledger what each row has paid.

    Attributes:
        arrivals: For each class, fading sums of its outcomes and of their delays in windows.
    """

    _arrays = ("arrivals",)

    def __init__(self, ledger: Ledger, cohorts: Cohorts) -> None:
        self._ledger, self._cohorts = ledger, cohorts
        self._paid: Records = ledger.table.column("paid", PAID)
        self.arrivals = np.zeros((cohorts.sums.shape[1], 2))

    def enrol(self, rows: slice, n_before: int) -> None:
        """Draw the new rows' ages. `n_before` is how many rows the stream had before them."""
        _enrol(self._paid, rows.start, rows.stop, n_before)

    @property
    def run_in(self) -> float:
        """How many windows it takes a new flow of outcomes to show the classes in proportion."""
        n_outcomes, delays = map(math.fsum, self.arrivals.T.tolist())
        return _DELAYS_TO_RUN_IN * delays / n_outcomes if n_outcomes else 0.0

    def on_arrival(self, news: News, life: float) -> Instalment:
        """The outcomes that have just come, if all classes come promptly. `life` is in windows."""
        rows = np.concatenate([news.changes["row"], np.arange(news.rows.start, news.rows.stop)])
        is_prompt = _is_prompt(self.arrivals, self._ledger.rows, rows, self._cohorts.sums)
        return self.in_full(rows if is_prompt and life >= self.run_in else rows[:0])

    def in_full(self, rows: Ints) -> Instalment:
        """What those of these rows that have outcomes owe. A binary revision pays the change."""
        owed = Instalment(np.empty(rows.size, np.int64), np.empty(rows.size), np.empty(rows.size))
        n = _pay_in_full(
            owed, self._paid, self._ledger.rows, rows, self._ledger.scores.shape[1] == 1
        )
        return Instalment(owed.rows[:n], owed.outcomes[:n], owed.shares[:n])

    def at_the_pace_of_positives(self, due: Floats, trusted: Floats) -> Instalment:
        """What has fallen due. See `Feed` for `due` and `trusted`, here of the positives alone."""
        cohorts, rows = self._cohorts, self._ledger.in_play
        steps = _STEPS * due / np.maximum(cohorts.records["rows"], 1) - 0.5
        is_current = (trusted == cohorts.sums[:, 1, REPORTED]) & (due > 0)
        size = rows.stop - rows.start
        whole = Instalment(np.empty(size, np.int64), np.empty(size), np.empty(size))
        n = _pay(
            whole,
            self._paid,
            self._ledger.rows,
            cohorts.slot_of,
            steps,
            is_current,
            rows.start,
            rows.stop,
        )
        return Instalment(whole.rows[:n], whole.outcomes[:n], whole.shares[:n])


@with_fixed_types
@loop_kernel
def _enrol(paid: Records, first: int, stop: int, n_before: int) -> None:
    for turn in range(stop - first):
        paid[first + turn]["due_at"] = (n_before + turn) * _GOLDEN % _STEPS


@with_fixed_types
@loop_kernel
def _is_prompt(arrivals: Floats, rows: Records, positions: Ints, sums: Floats) -> bool:
    """Add arrivals. Returns whether the classes that come promptly are nearly all of those due."""
    for position in positions:
        row = rows[position]
        if row["outcome"] != SILENT:
            own = arrivals[int(row["outcome"] + 0.5)]
            own[0] = _KEPT * own[0] + 1.0
            own[1] = _KEPT * own[1] + 1e6 * row["delay"] / (row["deadline"] - row["time"])
    prompt = total = n_prompt = 0.0
    for k in range(len(arrivals)):
        expected = 0.0
        for slot in range(len(sums)):
            expected += sums[slot, k, EXPECTED]
        total += expected
        if arrivals[k, 0] >= _FEWEST and arrivals[k, 1] <= _PROMPT * arrivals[k, 0]:
            prompt, n_prompt = prompt + expected, n_prompt + 1
    return n_prompt >= 2 and prompt >= _NEARLY_ALL * total


@with_fixed_types
@loop_kernel
def _pay_in_full(
    owed: Instalment, paid: Records, rows: Records, positions: Ints, is_binary: bool
) -> int:
    n = 0
    for position in positions:
        outcome, own = np.float32(rows[position]["outcome"]), paid[position]
        if outcome != SILENT and (not own["share"] or (is_binary and outcome != own["outcome"])):
            owed.rows[n], owed.shares[n] = position, 1 - own["share"]
            owed.outcomes[n], own["outcome"], own["share"] = outcome - own["outcome"], outcome, 1
            n += 1
    return n


@with_fixed_types
@loop_kernel
def _pay(
    instalment: Instalment,
    paid: Records,
    rows: Records,
    slot_of: Ints,
    steps: Floats,
    is_current: Ints,
    first: int,
    stop: int,
) -> int:
    n = 0
    for position in range(first, stop):
        slot, own = slot_of[position], paid[position]
        if not is_current[slot]:
            continue
        outcome = np.float32(max(rows[position]["outcome"], 0.0))
        share = not own["share"] and own["due_at"] < steps[slot]
        if (share or outcome != own["outcome"]) and not rows[position]["flags"] & CLOSED:
            instalment.rows[n], instalment.shares[n] = position, share
            instalment.outcomes[n], own["outcome"] = outcome - own["outcome"], outcome
            own["share"], n = own["share"] | share, n + 1
    return n
