"""The distribution of delays, by the chain ladder (the product-limit estimate under truncation).

With d(b) reports in bin b of delay, and n(b) reports no later from rows at least that old,

    F(b - 1) = F(b)·(1 - d(b) / n(b)).

Delays are shares of each row's own window. There is a curve for each class and, if one column of
context tells much about the delays, for each of its values. The ladder fixes F only up to a factor
until some window has closed. Until then, a shortfall of reports is taken to be still to come.
"""

from typing import Any, NamedTuple

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.channels import BLOCK, WHOLE, Channels, RowChannels
from driftcal.live.table import Records

_QUANTILES = np.r_[0.002, 0.005, 0.01, 0.02, np.linspace(0.04, 0.96, 41), 0.98, 0.99, 0.997, 1]
_BEYOND = 2.0 ** np.arange(-12, 0, 0.5)  # Edges past the longest delay seen.
_PRIOR_REPORTS = 2.0  # By which a curve is drawn to the pooled one, in each bin.
UNSEEN_TAIL = 1.5  # The error in the log of a curve that rests wholly on the forecasts.
_PRIOR_IN_GROUP = 20.0
_COHORTS, _BEYOND_CHANCE = 12, 1.5  # Between which a curve's variation is measured.
_STRETCHES = 6  # Into which the bins are grouped, to test a column.
_INFORMATIVE = 50.0  # The least χ² of a column, beyond twice its degrees of freedom.


class Delays(NamedTuple):
    """What is known of a feed. Curves are by group, slot of the class and bin.

    Attributes:
        block: The block of channels whose members are the groups.
        edges: The longest delay in each bin. The last is 1.
        horizons: For each group, the last bin that any row had reached.
        first: The share of first reports that has come by each edge.
        due: The same net of revisions, and 0 for negatives that are never reported.
        variance: Of the log of each class's pooled curve, by Greenwood's formula, and over time.
        rates: By group and slot, the reports that an event brings in the end.
        channel_rates: The same by channel. It is 0 where nothing came.
        forecast_rates: What the forecasts imply for that.
        coverage: The share of outcomes that are reported in the end.
        per_weight: The effective number of reports in one unit of weight.
        is_complete: Whether any window has closed.
    """

    channels: Channels
    block: int
    edges: Floats
    horizons: Ints
    first: Floats
    due: Floats
    variance: Floats
    rates: Floats
    channel_rates: Floats
    forecast_rates: Floats
    coverage: float
    per_weight: float
    n_reports: float
    is_complete: bool


def fit_delays(
    channels: Channels,
    rows: Records,
    row_channels: RowChannels,
    forecasts: Floats,
    edges: Floats,
    as_of: int,
) -> Delays:
    """From what was known of some rows at a time. `forecasts` has a column for each slot."""
    slots = channels.slots_of(rows["first_outcome"])
    reported = np.flatnonzero(slots >= 0)
    per_weight = 1 / rows["sampling"][reported].mean() if reported.size else 1.0
    ages, delays = bins_of(rows, as_of, edges)
    counts = np.zeros((3, row_channels.shape[1], BLOCK, channels.n_slots, edges.size))
    _count(counts, row_channels, ages, delays, slots, per_weight * rows["weight"], forecasts)
    reports, aged, expected = counts

    at_risk = _at_risk(reports, aged)
    shared = reports[0, WHOLE].sum(axis=0) / (at_risk[0, WHOLE].sum(axis=0) + 0.5)
    hazards = (reports[0, WHOLE] + 0.5 * shared) / (at_risk[0, WHOLE] + 0.5)
    pooled, coverage = _completed(_ladder(hazards)[None], counts[:, 0, :1], channels, None)
    block, first = _most_informative(reports, at_risk, hazards), pooled

    exposed = np.maximum(pooled[0] @ expected[0, WHOLE].sum(axis=0), 1e-9)
    rates = (n_reports := reports[0, WHOLE].sum(axis=1)) / exposed
    shape = pooled[0] + 1e-6  # Even where nothing is due yet, the forecasts imply a rate.
    forecast, volumes = (shape * expected).sum(axis=-1), expected.sum(axis=2)
    ratios = (n_reports + 1) / (forecast[0, WHOLE] + 1) if reported.size else np.ones(rates.size)
    ratios[0] *= not channels.is_negative
    by_channel = np.maximum(volumes @ np.average(shape, axis=0, weights=rates + 1e-9), 1e-12)
    channel_rates = np.append(reports.sum(axis=(2, 3)) / by_channel, rates)
    of_classes = coverage * forecast[0, WHOLE] / np.maximum(shape @ volumes[0, WHOLE], 1e-12)
    forecast_rates = np.append(forecast @ ratios / by_channel, of_classes)

    by_group = rates[None]
    if block:
        own = _hazards_by_group(reports[block], at_risk[block], shared)
        first, _ = _completed(_ladder(own), counts[:, block], channels, ratios)
        by_group = reports[block].sum(axis=2) + _PRIOR_REPORTS
        by_group /= (first * volumes[block, :, None]).sum(axis=2) + _PRIOR_REPORTS / (rates + 1e-12)

    due = first * _development(channels, rows, per_weight, ages, edges, counts[:2, 0, WHOLE])
    due[:, 0] *= not channels.is_negative
    noise = hazards / (at_risk[0, WHOLE] - reports[0, WHOLE] + 1) * (reports[0, WHOLE] > 0)
    variance = noise[:, ::-1].cumsum(axis=1)[:, ::-1] - noise
    variance += (UNSEEN_TAIL * (1 - pooled[0, :, -2:-1]) * (not volumes[0, WHOLE, -1])) ** 2
    variance += _process_variance(pooled[0], slots[reported], ages[reported], delays[reported])
    summary: Any = coverage, float(per_weight), float(n_reports.sum()), bool(volumes[0, WHOLE, -1])
    horizons = np.maximum.reduce(np.arange(edges.size) * (volumes[block, : len(first)] > 0), axis=1)
    all_rates = by_group, channel_rates, forecast_rates
    return Delays(channels, block, edges, horizons, first, due, variance, *all_rates, *summary)


def bins_of(rows: Records, as_of: int, edges: Floats) -> tuple[Ints, Ints]:
    """Each row's last bin that is over, or -1, and the bin of its delay."""
    ages, delays = np.empty((2, rows.size), np.int64)
    _bin(ages, delays, rows, as_of, edges)
    return ages, delays


def edges_for(delays: Floats, slots: Ints) -> Floats:
    """Quantiles that weigh each class alike. They are real delays, to suit a feed in batches."""
    if not delays.size:
        return np.array([0.0, 1.0])
    order = delays.argsort(kind="stable")
    shares = (1 / np.bincount(slots).clip(1))[slots[order]].cumsum()
    seen = delays[order[shares.searchsorted(_QUANTILES * shares[-1] - 1e-9)]].clip(0, 1)
    beyond = _BEYOND[seen[-1] < _BEYOND]
    return np.unique(np.concatenate([[0.0, 1.0], seen, beyond]))


def _at_risk(reports: Floats, aged: Floats) -> Floats:
    at_risk: Floats = ((reports - aged).cumsum(axis=-1) + aged).clip(0)
    return at_risk


def _hazards_by_group(reports: Floats, at_risk: Floats, shared: Floats) -> Floats:
    """Each group's hazard, times a factor for the class that is drawn to its factor in all groups.

    Drawn to its own pooled hazard, a rare class would differ from a common one in every group.
    """
    exposed = at_risk.sum(axis=1) + _PRIOR_REPORTS
    groups = (reports.sum(axis=1) + _PRIOR_REPORTS * shared) / exposed
    expected = at_risk * groups[:, None]
    factors = (reports.sum(axis=0) + _PRIOR_REPORTS) / (expected.sum(axis=0) + _PRIOR_REPORTS)
    prior = (groups[:, None] * factors).clip(0, 1)
    hazards: Floats = (reports + _PRIOR_IN_GROUP * prior) / (at_risk + _PRIOR_IN_GROUP)
    return hazards


def _ladder(hazards: Floats) -> Floats:
    curves = np.ones(hazards.shape)
    curves[..., :-1] = (1 - hazards[..., :0:-1]).clip(0).cumprod(axis=-1)[..., ::-1]
    return curves


def _completed(
    curves: Floats, counts: Floats, channels: Channels, ratios: Floats | None
) -> tuple[Floats, float]:
    """Scale the curves of groups in which no window has closed. Also returns the coverage.

    `ratios` are all traffic's reports over its forecasts, if that is known.
    """
    reports, _, expected = counts
    volumes = expected.sum(axis=1)
    is_closed = volumes[:, -1] > 0
    if not reports.any():  # Nothing is known to be due before the end.
        return curves * 0 + (np.arange(curves.shape[2]) == curves.shape[2] - 1), 1.0
    rates = reports.sum(axis=2) / np.maximum((curves * volumes[:, None]).sum(axis=2), 1e-9)
    silent = (1 - rates.sum(axis=1, keepdims=True)).clip(0)
    forecast = expected.sum(axis=2) / np.maximum(volumes.sum(axis=1, keepdims=True), 1e-9)
    shortfall = np.maximum(forecast * (1 if ratios is None else ratios) - rates, 1e-9)
    if channels.is_negative:
        to_come = np.minimum(shortfall, silent)
    else:
        to_come = silent * shortfall / shortfall.sum(axis=1, keepdims=True)
    rates = rates + 0.5 / (volumes.sum(axis=1, keepdims=True) + 1)  # Half a report more.
    shares = np.where(is_closed[:, None], 1.0, rates / (rates + to_come))
    scaled = curves * shares[..., None]
    scaled[..., -1] = 1.0
    return scaled, 1 - float(silent[0, 0]) if is_closed[0] and not channels.is_negative else 1.0


def _process_variance(curves: Floats, slots: Ints, ages: Ints, delays: Ints) -> Floats:
    """The squared coefficient of variation of each curve between cohorts, beyond chance.

    This is the process variance of Mack (1993). Cohorts are equal shares of the reports.
    """
    n_slots, n_bins = curves.shape
    offsets = (np.arange(slots.size) * _COHORTS // max(slots.size, 1) * n_slots + slots) * n_bins

    def by_bin(bins: Ints, weights: Floats) -> Floats:
        sums: Any = np.bincount(offsets + bins.clip(0), weights, _COHORTS * n_slots * n_bins)
        totals: Floats = sums.reshape(_COHORTS, n_slots, n_bins).cumsum(axis=2)
        return totals

    is_counted = (delays <= ages).astype(np.float64)
    shares = is_counted / curves[slots, ages].clip(1e-3)
    within = by_bin(delays, is_counted) - by_bin(ages, is_counted)
    first, second = (by_bin(ages, each) for each in (shares, shares**2))
    expected = curves * (first[..., -1:] - first)
    chance = expected - curves**2 * (second[..., -1:] - second)
    excess = ((within - expected) ** 2 - _BEYOND_CHANCE * chance).sum(axis=0)
    variance: Floats = excess.clip(0) / ((expected**2).sum(axis=0) + _COHORTS)
    return variance


def _most_informative(reports: Floats, at_risk: Floats, hazards: Floats) -> int:
    """The block whose channels differ most in their delays, by a log-rank test; or else 0."""
    starts = np.unique(np.arange(_STRETCHES) * hazards.shape[1] // _STRETCHES)
    excess = np.add.reduceat(reports - at_risk * hazards, starts, axis=-1)
    variances = np.add.reduceat(at_risk * hazards * (1 - hazards), starts, axis=-1)
    scores = (excess**2 / (variances + 1) - 2 * variances / (variances + 1)).sum(axis=(1, 2, 3))
    return int(scores.argmax()) if scores.max() > _INFORMATIVE else 0


def _development(
    channels: Channels, rows: Records, per_weight: float, ages: Ints, edges: Floats, counts: Floats
) -> Floats | float:
    """The factor by which revisions change each class's curve: the ladder of the net counts."""
    revised = np.flatnonzero(rows["outcome"].astype(np.float32) != rows["first_outcome"])
    if not revised.size:
        return 1.0
    rows, ages, net = rows.take(revised), ages[revised], counts.copy()
    after = np.maximum(rows["revised_after"], rows["delay"]).astype(float) / rows["window"]
    bins = edges.searchsorted(after.clip(0, 1))
    for name, sign in (("first_outcome", -1), ("outcome", 1)):
        slots = channels.slots_of(rows[name])
        own = (slots >= 0) & (bins <= ages)
        for table, column in zip(net, (bins, ages), strict=True):
            np.add.at(table, (slots[own], column[own]), sign * per_weight * rows["weight"][own])
    before, now = (_ladder(each[0] / (_at_risk(*each) + 0.5)) for each in (counts, net))
    factors: Floats = (now + 1e-3) / (before + 1e-3)
    return factors


@formula
def share_of_window(seconds: float, row: np.void) -> float:
    """An age is rounded as the stored delays are, so that equal ones compare as equal."""
    return float(np.float64(np.float32(seconds)) / row["window"])


@with_fixed_types
@loop_kernel
def _bin(ages: Ints, delays: Ints, rows: Records, as_of: int, edges: Floats) -> None:
    for i in range(rows.size):
        age = share_of_window((as_of - rows[i]["time"]) / 1e6, rows[i])
        delay, n_over, n_shorter = min(share_of_window(rows[i]["delay"], rows[i]), 1.0), 0, 0
        for edge in edges:
            n_over += edge <= age
            n_shorter += edge < delay
        ages[i], delays[i] = n_over - 1, n_shorter


@with_fixed_types
@loop_kernel
def _count(
    counts: Floats,
    row_channels: RowChannels,
    ages: Ints,
    delays: Ints,
    slots: Ints,
    weights: Floats,
    forecasts: Floats,
) -> None:
    """Reports by their delay and by their row's age, and forecasts by age.

    A report counts only once its whole bin is over.
    """
    for i in range(ages.size):
        for block in range(row_channels.shape[1] if ages[i] >= 0 else 0):
            place = row_channels[i, block]
            if slots[i] >= 0 and delays[i] <= ages[i]:
                counts[0, block, place, slots[i], delays[i]] += weights[i]
                counts[1, block, place, slots[i], ages[i]] += weights[i]
            for slot in range(forecasts.shape[1]):
                counts[2, block, place, slot, ages[i]] += weights[i] * forecasts[i, slot]
