"""Whether the feed still keeps to its delays, and how wrong the exposure is if it does not.

Rows are put in bands of doubling age. Under a hypothesis h about the feed (slower, quicker,
lagging, or leaking since some time), a band's n reports and exposure E_h have the likelihood

    Π f_h(delay) / (a + E_h)^(n + a),

in which the rate is integrated out against a wide gamma prior of shape a. So timing tells a slower
feed from a fall. Nothing is corrected: the posterior mean of log²(E_h / E) is a variance.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from driftcal.core.kernels.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.channels import BLOCK, WHOLE, RowChannels
from driftcal.live.exposure.delays import Delays
from driftcal.live.table import Records

N_BANDS = 10
SPEEDS = np.exp(0.3 * np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]))
LAGS = np.array([0.25, 0.5, 1, 2, 4, 8])  # In median delays, like the next.
LEAKS = np.array([0.5, 1, 2, 3])
LEAKED = 0.55  # The share of reports that a leak holds back.
LOG_PRIOR = np.log(np.r_[1, np.full(SPEEDS.size - 1, 0.01), np.full(LAGS.size + LEAKS.size, 0.002)])
LOG_PRIOR_OF_PART = np.log(0.05)  # That a fault is of one class or one value alone.
RATE_SHAPE = 1.0
LARGEST_MOVE = 3.0  # In the log of an exposure.
STRAY = 0.02  # The share of reports that may come at any time.
SPEED_NOISE = 0.25  # Even a steady feed's speed varies, by this share of the step between speeds.
_N_HYPOTHESES, _FIRST_LAG, _FIRST_LEAK = LOG_PRIOR.size, SPEEDS.size, SPEEDS.size + LAGS.size
_SLIGHT = 3  # The first hypotheses: the usual speed, and the next either way.
# In log-odds. Every band is tested in every period: a Bonferroni bound of 5% over 1,000 periods.
_SURE_SHIFT = np.log(N_BANDS * 1000 / 0.05)
_FEWEST = 3.0  # Reports that a value must expect in a band, to be tested there.


class Hypotheses(NamedTuple):
    """Tables by group, slot of the class, bin and hypothesis.

    Attributes:
        exposure: The reports that an event has brought by the end of a bin.
        log_density: Of a report in a bin, and `log_exposure` of one by its end.
        spans: Each hypothesis's lag, or how long it has leaked, as a share of the window.
    """

    exposure: Floats
    log_density: Floats
    log_exposure: Floats
    spans: Floats
    band_of_bin: Ints


class Uncertainty(NamedTuple):
    """The uncertainty in the exposure that comes from the feed's timing.

    Attributes:
        variance: By band and slot, in the log-odds that the band's reports suggest.
        discounts: By channel and band, a factor on the weight of rows whose timing is suspect.
        fits: The log-likelihoods, by kind, slot, band and hypothesis. The second kind is given each
            report's own row, and so holds however the rate varies.
        part_fits: The same by channel in the block whose delays differ.
    """

    variance: Floats
    discounts: Floats
    fits: Floats
    part_fits: Floats


class DelayShift(NamedTuple):
    """A channel, by its name, whose reports surely do not keep to their delays.

    Those of every age `lag`, or else those of forecasts up to some `age` come at another `speed`.
    Both times are in microseconds.
    """

    column: int
    code: int
    lag: int
    speed: float
    age: int


def hypotheses_of(delays: Delays) -> Hypotheses:
    """The alternatives to the delays that were fitted."""
    edges, first = delays.edges, delays.first
    pooled = (delays.rates[..., None] * first).sum(axis=(0, 1))
    median = edges[pooled.searchsorted(pooled[max(pooled.size - 2, 0)] / 2)]
    spans = np.r_[0 * SPEEDS, LAGS, LEAKS] * median
    ages = edges[:, None] * np.r_[SPEEDS, np.ones(_N_HYPOTHESES - SPEEDS.size)] - spans
    below, share = np.divmod(np.interp(ages, edges, np.arange(edges.size)), 1)
    lower = below.astype(np.int64)
    upper = np.minimum(lower + 1, edges.size - 1)
    curves = (first[..., lower] * (1 - share) + first[..., upper] * share) * (ages >= 0)
    curves[..., _FIRST_LEAK:] += (1 - LEAKED) * (first[..., None] - curves[..., _FIRST_LEAK:])
    curves += STRAY * (edges[:, None] + 1e-3)
    density = np.diff(curves, axis=2, prepend=0.0)
    density[..., _FIRST_LEAK:] = density[..., :1]
    bands = (np.log2(edges.clip(2.0**-N_BANDS)) + N_BANDS - 1e-9).clip(0).astype(np.int64)
    exposure = np.ascontiguousarray(delays.rates[..., None, None] * curves)
    logs = [np.ascontiguousarray(np.log(each.clip(1e-12))) for each in (density, curves)]
    return Hypotheses(exposure, logs[0], logs[1], spans, bands)


def uncertainty_of(
    delays: Delays,
    tables: Hypotheses,
    rows: Records,
    row_channels: RowChannels,
    bins: tuple[Ints, Ints],
    weights: Floats,
    is_censored: NDArray[np.bool_],
    blur: float,
    earlier: Floats,
) -> Uncertainty:
    """From the first reports of some open rows, which have these bins of age and delay.

    `is_censored` is by band. Reports say less about the speed when batching adds `blur`. The
    `earlier` fits, if there are any, stand for the bands that these rows are too young to fill.
    """
    channels = delays.channels
    sums = np.zeros((channels.first_class + channels.n_slots, N_BANDS, 3 * _N_HYPOTHESES + 2))
    slots = channels.slots_of(rows["first_outcome"])
    curves: Any = *tables, delays.edges, delays.variance
    _add_rows(sums, row_channels, delays.block, *bins, slots, delays.per_weight * weights, *curves)

    by_class = sums[channels.first_class :]
    exposure, fits = by_class[..., :_N_HYPOTHESES], _log_likelihoods(by_class)
    moves = np.log((exposure + 0.1) / (exposure[..., :1] + 0.1)).clip(-LARGEST_MOVE, LARGEST_MOVE)
    # A class's log-odds are against the other classes, in proportion to their reports, or silence.
    totals = exposure[..., 0] + 1e-9
    contrasts = -totals / (totals.sum(axis=0) - totals + 1e-300)[:, None]
    contrasts *= ~is_censored
    contrasts[np.diag_indices(len(totals))] = 1.0
    shared = np.einsum("kjb,jbh->kbh", contrasts, moves) ** 2

    posteriors = _posteriors(fits[0]) * (exposure.sum(axis=(0, 2)) > 0)[:, None]
    if earlier.size:
        oldest = tables.band_of_bin[bins[0].max()]
        fits[:, :, oldest + 1 :] += earlier[:, :, oldest + 1 :]
        # A fault's end leaves rows short too.
        posteriors = np.maximum(posteriors, _posteriors(earlier[0]))
    together = _posteriors(fits[0].sum(axis=1, keepdims=True))
    # A fault may begin inside a band.
    posteriors[:, 1:] = np.maximum(posteriors[:, 1:], posteriors[:, :-1])
    posteriors = np.maximum(posteriors, together)
    alone = (posteriors[1:] * moves**2).sum(axis=2) + by_class[..., -1] / totals
    variance = (posteriors[0] * shared).sum(axis=2) + np.einsum("kjb,jb->kb", contrasts**2, alone)
    variance += max(SPEED_NOISE, blur**2) ** 2 * shared[..., 1:3].mean(axis=2).clip(0, 1)

    discounts = np.ones((channels.first_class, N_BANDS))
    expected = sums[BLOCK : channels.first_class, :, 0]
    is_whole = expected >= 0.999 * totals.sum(axis=0)
    parts, bands = np.nonzero((expected > _FEWEST) & ~is_whole)
    if parts.size:
        own = sums[BLOCK + parts, bands]
        odds = _log_likelihoods(own)[0] + LOG_PRIOR
        odds[:, 1:] += LOG_PRIOR_OF_PART
        errors = shared.max(axis=0) if not channels.is_negative else shared[1]
        excess = (softmax(odds, 1) * errors[bands]).sum(axis=1) - variance.max(axis=0)[bands]
        information = own[:, 0] * (1.0 if channels.is_negative else 0.25)
        discounts[BLOCK + parts, bands] = 1 / (1 + information * excess.clip(0))
    part_fits = _log_likelihoods(sums[BLOCK * delays.block :][: BLOCK * (delays.block > 0)])
    return Uncertainty(np.ascontiguousarray(variance.T), discounts, fits, part_fits)


def delay_shift_of(
    uncertainty: Uncertainty, delays: Delays, tables: Hypotheses, window: float
) -> DelayShift | None:
    """The most probable hypothesis about the delays, if it is far likelier than a slight change."""
    fits = np.concatenate(
        [uncertainty.fits.sum(1, keepdims=True), uncertainty.fits, uncertainty.part_fits], axis=1
    )
    odds = fits.cumsum(axis=2).min(axis=0) + LOG_PRIOR
    odds[1:] += LOG_PRIOR_OF_PART
    odds[:, :-1, _FIRST_LAG:] = -np.inf  # These touch every age.
    best, band, h = np.unravel_index(odds.argmax(), odds.shape)
    rival = odds[..., :_SLIGHT].max()
    if h < _FIRST_LAG:  # Where faster and slower both fit well, it is the curve that is off.
        rival = max(rival, odds[..., :_FIRST_LAG][..., (SPEEDS > 1) != (SPEEDS[h] > 1)].max())
    if odds[best, band, h] - rival < _SURE_SHIFT or (h < _FIRST_LAG and not delays.is_complete):
        return None
    names = delays.channels.names()
    names = [names[WHOLE], *names[delays.channels.first_class :], *names[BLOCK * delays.block :]]
    speed, age = SPEEDS[h] if h < _FIRST_LAG else 1.0, 2.0 ** (band + 1 - N_BANDS) * window
    name = names[best] or (-1, 0)
    return DelayShift(*name, int(tables.spans[h] * window), float(speed), int(age))


def _log_likelihoods(sums: Floats) -> Floats:
    """Against the delays as they were fitted."""
    n = _N_HYPOTHESES
    exposure, timing, truncation = sums[..., :n], sums[..., n : 2 * n], sums[..., 2 * n : -2]
    rate = (sums[..., -2:-1] + RATE_SHAPE) * np.log(RATE_SHAPE + exposure)
    fits: Floats = timing - np.array([rate, truncation])
    return fits - fits[..., :1]


def _posteriors(fits: Floats) -> Floats:
    """By band and hypothesis: that it holds for all classes, and then for each class alone."""
    odds = np.concatenate([fits.sum(axis=0, keepdims=True), fits + LOG_PRIOR_OF_PART]) + LOG_PRIOR
    odds[1:, :, 0] = -np.inf
    posteriors: Floats = softmax(odds, (0, 2))
    return posteriors


@with_fixed_types
@loop_kernel
def _add_rows(
    sums: Floats,
    row_channels: RowChannels,
    block: int,
    ages: Ints,
    delays: Ints,
    slots: Ints,
    weights: Floats,
    exposure: Floats,
    log_density: Floats,
    log_exposure: Floats,
    spans: Floats,
    band_of_bin: Ints,
    edges: Floats,
    variance: Floats,
) -> None:
    """By channel and band: exposures, the reports' two logs, reports, and exposure × variance."""
    first_class, n, leaked = BLOCK * row_channels.shape[1], _N_HYPOTHESES, np.log(1 - LEAKED)
    for i in range(ages.size):
        age, weight, group = ages[i], weights[i], row_channels[i, block]
        if not (weight and 0 <= age < edges.size - 1):
            continue
        own, band = sums[WHOLE, 0], band_of_bin[age]  # All traffic's entry holds one row.
        for h in range(own.size):
            own[h] = 0.0
        for slot in range(exposure.shape[1]):
            total, curve = sums[first_class + slot, band], exposure[group, slot, age]
            for h in range(n):
                total[h] += weight * curve[h]
                own[h] += weight * curve[h]
            total[3 * n + 1] += weight * curve[0] * variance[slot, age]
        is_reported = slots[i] >= 0 and delays[i] <= age
        if is_reported:
            total, since = sums[first_class + slots[i], band], edges[age] - edges[delays[i]]
            density = log_density[group, slots[i], delays[i]]
            for h in range(n):
                is_leaking = h >= _FIRST_LEAK and since < spans[h]
                own[n + h] = weight * (density[h] + leaked * is_leaking)
                own[2 * n + h] = weight * log_exposure[group, slots[i], age, h]
            own[3 * n] = weight
            for h in range(n, 3 * n + 1):
                total[h] += own[h]
        for column in range(1, row_channels.shape[1]):
            total = sums[BLOCK * column + row_channels[i, column], band]
            for h in range(3 * n + 1 if is_reported else n):
                total[h] += own[h]
