"""From a sample's reports to what each row is evidence of, and how much.

A row of age a has been reported as class k with chance q_k·F_k(a). Where all classes are reported,
the reported rows are used, and F_k(a) is an offset for their selection by delay:

    P(k | reported) ∝ q_k·F_k(a).

Silence is evidence only where most outcomes lag far behind the quickest class, as when negatives
are never reported. The likelihood is then the censored one, with P(silent) = Σ q_k·(1 - F_k(a)).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints
from driftcal.live.exposure import backlogs
from driftcal.live.exposure.channels import BLOCK, Channels, RowChannels
from driftcal.live.exposure.delays import Delays, bins_of, edges_for, fit_delays
from driftcal.live.exposure.outages import (
    FEWEST_MISSED,
    PAUSE,
    Clock,
    find_outages,
    thresholds_for,
    touched_by,
)
from driftcal.live.exposure.timing import (
    N_BANDS,
    DelayShift,
    Hypotheses,
    delay_shift_of,
    hypotheses_of,
    uncertainty_of,
)
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import Sample
from driftcal.live.table import Records

UNEVEN = (1.0, 3.0)  # How far delays differ between periods, and between cells: see `trust`.
LOPSIDED = 0.1  # A class lags far behind if its share due is this much of the quickest's.
COMPLETE = 0.95  # With this much due, a row has had all but a few of its reports.

OUTAGE_SPAN = np.dtype(
    [
        ("column", "i8"),  # With the code, a channel's name.
        ("code", "i8"),
        ("first", "i8"),  # The periods whose forecasts have lost reports.
        ("last", "i8"),
        ("since", "i8"),  # When the outage began, or `NEVER` if it is over.
    ]
)

UsualRates = dict[tuple[int, int], float]
"""Each named channel's reports per event, when it last had any."""


class Feed(NamedTuple):
    """How reports usually come. Tables are by state: a group's bin of age.

    Attributes:
        pooled: The share of all reports that is within each edge of the delays.
        rates: Each channel's reports an event in a calm spell, or 0 if it cannot have an outage.
        thresholds: How many of those it must miss to have one.
        due: The share of each slot's outcomes that is reported.
        completeness: The share that has come, of the slowest class that is reported at all.
        is_censored: Whether silence is evidence.
        trust: Where it is, the share of each slot's reports that are counted. The others count as
            silence, since early reports tell more of a cell's delays than of its rate.
    """

    delays: Delays
    hypotheses: Hypotheses
    pooled: Floats
    rates: Floats
    thresholds: Floats
    due: Floats
    completeness: Floats
    is_censored: NDArray[np.bool_]
    trust: Floats

    def states_of(self, row_channels: RowChannels, ages: Ints) -> Ints:
        """Each row's index in the tables."""
        groups = row_channels[:, self.delays.block].astype(np.int64)
        return groups * self.delays.edges.size + np.maximum(ages, 0)


class Exposure(NamedTuple):
    """What is known of each row of a sample.

    Attributes:
        outcomes: `SILENT` where no report counts yet.
        weights: 0 for a row that is left out, and reduced where its channel's timing is suspect.
        states: Each row's index in the feed's tables, and `bands` in `variance`.
        variance: By band of age and slot, the error that its rows share, in log-odds.
        timing: The log-likelihood of each hypothesis about the delays.
        as_of: The time up to which the feed has delivered: its watermark.
        is_stalled: Whether it has surely stopped then.
    """

    feed: Feed
    outcomes: Floats
    weights: Floats
    states: Ints
    bands: Ints
    variance: Floats
    timing: Floats
    gaps: Records
    as_of: int
    is_stalled: bool
    delay_shift: DelayShift | None


def fit_feed(
    sample: Sample,
    channels: Channels,
    forecasts: Floats,
    usual: UsualRates,
    quiet: float,
    now: int,
    period: int,
) -> Feed:
    """`forecasts` are the last trusted model's. Delays are fitted again without any outage."""
    rows, row_channels = sample.rows, channels.of_rows(sample.context)
    if forecasts.shape[1] == 1:
        by_slot = np.column_stack([1 - forecasts, forecasts])
    else:
        by_slot = forecasts @ np.eye(channels.n_slots)[channels.slot_of]
    slots = channels.slots_of(rows["first_outcome"])
    reported = np.flatnonzero(slots >= 0)
    edges = edges_for(
        rows["delay"][reported].astype(float) / rows["window"][reported], slots[reported]
    )
    arrivals = backlogs.arrivals_of(rows, reported, period, now)
    arrivals = backlogs.without_late_start(rows, arrivals, period)
    pooled = backlogs.distribution_of(rows, reported, arrivals, edges)
    clock = Clock(period, arrivals.last, now)
    rows = backlogs.with_imputed_delays(rows, arrivals, edges, pooled)

    delays = fit_delays(channels, rows, row_channels, by_slot, edges, now)
    rates = _usual_rates(delays, usual)
    thresholds = np.full(channels.first_class + channels.n_slots, PAUSE)
    outages, as_of, _ = find_outages(delays, quiet * rates, thresholds, rows, row_channels, clock)
    thresholds = thresholds_for(thresholds.size, outages)
    outages = outages[outages["missed"] >= thresholds[outages["channel"]]]
    if outages.size or as_of < now:
        is_kept = np.ones(rows.size, bool)
        for outage in outages:
            is_kept[touched_by(outage, delays, rows, row_channels, as_of)] = False
        kept = np.flatnonzero(is_kept)
        clean = fit_delays(
            channels, rows.take(kept), row_channels[kept], by_slot[kept], edges, as_of
        )
        if clean.n_reports:
            delays, rates = clean, np.maximum(rates, _usual_rates(clean, usual))
    due = delays.due.transpose(0, 2, 1).reshape(-1, channels.n_slots)
    is_slow = due < LOPSIDED * due.max(axis=1, keepdims=True)
    shares = by_slot.mean(axis=0)
    is_censored = channels.is_negative | (is_slow @ shares > 0.5)
    completeness = due[:, int(channels.is_negative) :].min(axis=1)
    uncertainty = is_censored[:, None] * np.log(due.clip(1e-9, 1)) ** 2
    trust = 1 / (1 + np.array(UNEVEN)[:, None, None] * uncertainty)
    tables = np.ascontiguousarray(due * delays.coverage), completeness, is_censored, trust.copy()
    return Feed(delays, hypotheses_of(delays), pooled, quiet * rates, thresholds, *tables)


def assess(feed: Feed, sample: Sample, now: int, period: int, earlier: Floats) -> Exposure:
    """The exposure of some rows. `earlier` is the `timing` of the last assessment of older ones."""
    delays, rows = feed.delays, sample.rows
    row_channels = delays.channels.of_rows(sample.context)
    reported = np.flatnonzero(delays.channels.slots_of(rows["first_outcome"]) >= 0)
    arrivals = backlogs.arrivals_of(rows, reported, period, now)
    rows = backlogs.with_imputed_delays(rows, arrivals, delays.edges, feed.pooled)
    clock = Clock(period, arrivals.last, now)
    outages, as_of, missed = find_outages(
        delays, feed.rates, feed.thresholds, rows, row_channels, clock
    )
    ages, bins = bins_of(rows, as_of, delays.edges)
    is_final = ages == delays.edges.size - 1
    ages = np.where(
        is_final, ages, np.minimum(ages, delays.horizons[row_channels[:, delays.block]])
    )
    weights = rows["weight"] * (ages >= 0)
    states, gaps = feed.states_of(row_channels, ages), []
    for outage in outages:
        if (own := touched_by(outage, delays, rows, row_channels, as_of)).size:
            name = delays.channels.names()[outage["channel"]]
            since = outage["start"] if outage["end"] == NEVER else NEVER
            weights[own] = 0.0
            gaps.append((*(name or ()), *rows["period"][own[[0, -1]]], since))
    if as_of < now:  # Rows that still await reports are taken as they stood, and are not final.
        waiting = rows["period"][(feed.completeness[states] < COMPLETE) | (ages < 0)]
        gaps += [(-1, 0, first, NEVER, NEVER) for first in waiting[:1]]
    bands = np.where(is_final, N_BANDS, feed.hypotheses.band_of_bin[ages])
    is_censored = np.bincount(bands, feed.is_censored[states] - 0.5, N_BANDS + 1)[:-1] > 0
    judged = rows, row_channels, (ages, bins), weights, is_censored
    blur = backlogs.blur_of(sample.rows, reported, arrivals)
    uncertainty = uncertainty_of(delays, feed.hypotheses, *judged, blur, earlier)
    if uncertainty.discounts.min() < 1:
        discounts = np.column_stack([uncertainty.discounts, np.ones(len(uncertainty.discounts))])
        blocks = np.flatnonzero(discounts.reshape(-1, BLOCK * (N_BANDS + 1)).min(axis=1) < 1)
        weights *= discounts[row_channels[:, blocks] + BLOCK * blocks, bands[:, None]].min(axis=1)
    outcomes = np.where(bins <= ages, rows["outcome"], SILENT)
    if delays.channels.is_negative:  # A negative tells no more than silence, at this age.
        outcomes = np.where(outcomes > 0, outcomes / np.maximum(feed.due[states, 1], 1), SILENT)
    variance = np.concatenate([uncertainty.variance, np.zeros((1, uncertainty.variance.shape[1]))])
    delay_shift = delay_shift_of(
        uncertainty, delays, feed.hypotheses, 1e6 * float(rows["window"].max())
    )
    health = np.array(gaps, OUTAGE_SPAN), as_of, missed >= FEWEST_MISSED, delay_shift
    return Exposure(feed, outcomes, weights, states, bands, variance, uncertainty.fits, *health)


def reported_rates(feed: Feed) -> UsualRates:
    """The rates of the channels that had any report."""
    rates = zip(feed.delays.channels.names(), feed.delays.channel_rates.tolist(), strict=True)
    return {name: rate for name, rate in rates if name and rate}


def _usual_rates(delays: Delays, usual: UsualRates) -> Floats:
    """A channel that has fallen silent is held to its last rate, or else to its forecasts."""
    rates = np.zeros(delays.channel_rates.size)
    for channel, name in enumerate(delays.channels.names()):
        if name:
            now = delays.channel_rates[channel]
            rates[channel] = now or usual.get(name, delays.forecast_rates[channel])
    return rates
