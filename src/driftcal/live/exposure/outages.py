"""Detecting outages: intervals in which a channel of the feed delivered almost no reports.

The delays say when each channel's reports should have come. An outage is a run of periods that
maximises

    Σ (DEAD_SHARE·quiet·expected - arrived),

if that passes a threshold. `quiet` is how low the rate falls naturally: a dry week is not an
outage. A pause that keeps coming, such as a weekend, raises its channel's threshold. Rows whose
reports were due in an outage are left out, and nothing is corrected.
"""

from typing import NamedTuple

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.channels import BLOCK, WHOLE, RowChannels
from driftcal.live.exposure.delays import Delays
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import FEW_SILENT, GOLDEN_RATIO
from driftcal.live.ledger.rows import SILENT
from driftcal.live.table import Records

OUTAGE = np.dtype(
    [
        ("channel", "i8"),
        ("start", "i8"),
        ("end", "i8"),  # `NEVER` while it lasts.
        ("missed", "f8"),  # How many reports, even in a quiet spell.
    ]
)
DEAD_SHARE = 0.08
FEWEST_MISSED = 8.0  # Reports, of all traffic. Chance gives none with a probability of exp(-8).
FEWEST_MISSED_IN_PART = 16.0  # There are many parts.
PAUSE = 3.0  # Missed reports. After so many since the last, silence is no evidence for now.
TOUCHED = 0.1  # The share of a row's exposure that an outage must take.
RECURRENCES, OVER_USUAL = 3, 5.0  # A pause that has come so often must be passed by this factor.


class Clock(NamedTuple):
    """The length of a period, the time of the last report, and the present."""

    period: int
    last: int
    now: int


def find_outages(
    delays: Delays,
    rates: Floats,
    thresholds: Floats,
    rows: Records,
    row_channels: RowChannels,
    clock: Clock,
) -> tuple[Records, int, float]:
    """The outages among some rows' reports, the watermark, and the reports missed since the last.

    `rates` are each channel's reports per event in a quiet spell, or 0 if it is not tested.
    """
    slots, first = delays.channels.slots_of(rows["first_outcome"]), int(rows[0]["period"])
    period, last, now = clock
    n_periods = min(now // period, int(rows[-1]["period"]) + 2**11) - first + 1
    arrived, expected = np.zeros((2, n_periods, rates.size))
    totals = delays.rates.sum(axis=1, keepdims=True)
    mixed = (delays.rates[..., None] * delays.first).sum(axis=1) / np.maximum(totals, 1e-12)
    mixed[:, -1] = 1.0
    curves = np.concatenate([mixed[:, None], delays.first], axis=1)
    curves = np.ascontiguousarray(curves[:, : 1 if delays.channels.is_negative else None])
    given = rows, row_channels, slots, curves, delays.edges, delays.block, clock
    missed = delays.per_weight * rates[WHOLE] * _count_by_period(arrived, expected, *given)
    as_of = last if missed >= PAUSE else now

    n_delivered = min(as_of // period - first + 1, n_periods)
    found = np.zeros(n_periods * 4 + rates.size, OUTAGE)
    n = _scan(
        found, arrived[:n_delivered], expected[:n_delivered], rates, thresholds, delays.per_weight
    )
    outages = found[:n]
    if n:  # It may have begun in the period before, and ended in the one after.
        outages["start"] = (first + outages["start"] - 1) * period
        ends = (first + outages["end"] + 2) * period
        outages["end"] = np.where(outages["end"] == n_delivered - 1, NEVER, ends)
    return outages, as_of, missed


def thresholds_for(n_channels: int, pauses: Records) -> Floats:
    """How many reports each channel must miss, given every pause that the channels have had.

    A fault of one part may show in others, so they share only the pauses that many have had.
    """
    usual = np.zeros(n_channels)
    for channel in np.flatnonzero(np.bincount(pauses["channel"]) >= RECURRENCES):
        usual[channel] = np.sort(pauses["missed"][pauses["channel"] == channel])[-RECURRENCES]
    shared = np.maximum(usual, np.sort(usual)[-RECURRENCES])
    thresholds: Floats = np.maximum(OVER_USUAL * shared, FEWEST_MISSED_IN_PART)
    thresholds[WHOLE] = max(OVER_USUAL * usual[WHOLE], FEWEST_MISSED)
    return thresholds


def touched_by(
    outage: np.void, delays: Delays, rows: Records, row_channels: RowChannels, as_of: int
) -> Ints:
    """The rows that had lost part of their exposure to an outage, as they stood at a time."""
    channel, start, end, _ = outage.tolist()
    channels, times, windows = delays.channels, rows["time"], rows["window"].astype(float) * 1e6
    is_own = (times < end) & (times + windows > start)
    slots = slice(int(channels.is_negative), None)
    if channel < channels.first_class:
        is_own &= row_channels[:, channel // BLOCK] == channel % BLOCK
    else:
        slots = slice(channel - channels.first_class, channel - channels.first_class + 1)
    own = np.flatnonzero(is_own)
    ages = (np.array([[start], [min(end, as_of)], [as_of]]) - times[own]) / windows[own]
    bins = delays.edges.searchsorted(ages + 1e-7, "right") - 1
    due = delays.first[row_channels[own, delays.block], slots, bins] * (bins >= 0)[..., None]
    lost: Ints = own[(due[1] - due[0] > TOUCHED * due[2]).any(axis=1)]
    weights, periods = delays.per_weight * rows["weight"][lost], rows["period"][lost]
    silent = (weights * (rows["outcome"][lost] == SILENT)).cumsum()
    if channel >= channels.first_class and silent[-1:].sum() < FEWEST_MISSED:
        return lost[:0]  # A class that has merely stopped happening leaves no row silent.
    # Nor have the oldest periods lost anything, if their outcomes have all come since.
    if channel >= channels.first_class:
        weights = weights * (channels.slots_of(rows["outcome"][lost]) == slots.start)
    is_whole = (silent + 1 <= FEW_SILENT * weights.cumsum()) & (np.diff(periods, append=NEVER) > 0)
    return lost[np.flatnonzero(is_whole).max(initial=-1) + 1 :]


@with_fixed_types
@loop_kernel
def _count_by_period(
    arrived: Floats,
    expected: Floats,
    rows: Records,
    row_channels: RowChannels,
    slots: Ints,
    curves: Floats,
    edges: Floats,
    block: int,
    clock: Clock,
) -> float:
    """Each row falls due once, at a delay that a low-discrepancy sequence draws from its curve.

    Curve 0 is that of all reports, and the others each class's. Returns the weight that has
    fallen due since the last report. That is left out of `expected`, since it may be in transit.
    """
    period, last, now = clock
    origin = rows[0]["period"] * period
    first_class, since_last, draw = BLOCK * row_channels.shape[1], 0.0, 0.5
    for i in range(rows.size):
        row, draw = rows[i], draw + GOLDEN_RATIO
        draw -= draw >= 1.0
        if slots[i] >= 0:
            time = min(row["time"] + int(np.rint(row["delay"] * 1e6)), last)
            own = arrived[min((time - origin) // period, len(arrived) - 1)]
            _add(own, row_channels[i], row["weight"])
            own[first_class + slots[i]] += row["weight"]
        for k in range(curves.shape[1]):
            curve, n_passed = curves[row_channels[i, block], k], 0
            for share in curve:
                n_passed += share <= draw
            seconds = edges[min(n_passed, edges.size - 1)] * row["window"]
            time = row["time"] + int(np.rint(seconds * 1e6))
            if time <= last:
                own = expected[min((time - origin) // period, len(expected) - 1)]
                if k:
                    own[first_class + k - 1] += row["weight"]
                else:
                    _add(own, row_channels[i], row["weight"])
            elif time <= now and not k:
                since_last += row["weight"]
    return since_last


@formula
def _add(totals: Floats, row_channels: RowChannels, weight: float) -> None:
    for block in range(row_channels.size):
        totals[BLOCK * block + row_channels[block]] += weight


@with_fixed_types
@loop_kernel
def _scan(
    found: Records,
    arrived: Floats,
    expected: Floats,
    rates: Floats,
    thresholds: Floats,
    per_weight: float,
) -> int:
    """Kadane's algorithm on each channel. Parts are not tested where the whole is out."""
    n, n_periods = 0, len(arrived)
    for channel in range(rates.size):
        start = end = 0
        lead = best = 0.0
        for period in range(n_periods + 1 if rates[channel] else 0):
            if period < n_periods:
                gain = DEAD_SHARE * rates[channel] * expected[period, channel]
                start = start if lead > 0.0 else period
                lead += per_weight * (gain - arrived[period, channel])
                if lead >= best:
                    best, end = lead, period
                if lead > 0.0:
                    continue
            if best >= DEAD_SHARE * thresholds[channel] and n < found.size:
                own, n = found[n], n + 1
                own["channel"], own["start"], own["end"] = channel, start, end
                own["missed"] = best / DEAD_SHARE
                is_whole = channel == WHOLE and own["missed"] > FEWEST_MISSED
                for dead in range(start, end + 1 if is_whole else 0):
                    for part in range(rates.size):
                        expected[dead, part] *= part == WHOLE
            lead = best = 0.0
    return n
