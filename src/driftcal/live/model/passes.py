"""One pass of the filter over a sample: from its exposure to the evidence that the filter reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.channels import channels_of
from driftcal.live.exposure.feed import COMPLETE, Exposure, Feed, UsualRates, assess, fit_feed
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.sample import Sample
from driftcal.live.model import sources
from driftcal.live.model.filter import Design, Evidence, Posterior, learn
from driftcal.live.model.fit import Fit, by_source
from driftcal.live.model.level import burstiness
from driftcal.live.model.map import Map
from driftcal.live.table import Records
from driftcal.live.times import SECOND

QUIET = 4.0  # A quiet spell has exp(-QUIET · variance of bursts) of the usual reports.
LEAST_DUE = 0.002  # With less than this due, neither silence nor a stray report is evidence.
CAUTION = 20.0  # The information in a band, as far as a usual cell's share of its bias goes.
PRIOR_EVENTS = 20.0  # By which a period's design effect is drawn to the whole pass's.


class Pass(NamedTuple):
    """The rows that are evidence, and the period of each."""

    exposure: Exposure
    periods: Ints
    design: Design
    evidence: Evidence
    first_variances: Floats

    def update(self, posterior: Posterior, start: int, stop: int) -> None:
        """Update a posterior with some of the rows, which are whole periods."""
        learn(posterior, self.design, self.evidence, self.first_variances, range(start, stop))


def begin(fit: Fit, sample: Sample, before: int, usual: UsualRates, now: int) -> Feed:
    """Lay a fit out for a sample, and fit the feed against what it forecasts so far."""
    settings, vocabulary = fit.setting.settings, fit.setting.vocabulary
    fit.revise(sample, before)
    known, forecasts = Map(fit, fit.posterior, now / SECOND), np.empty(sample.scores.shape)
    serials = sample.rows["version"].astype(np.int64)
    for source, own in by_source(_sources_of(fit, sample)[0]):
        given = serials[own], sample.scores[own], sample.context[own]
        forecasts[own] = known.forecast(known.curve_of(source), *given)
    is_number = [kind == "number" for kind in vocabulary.kinds.values()]
    is_hidden = [name in settings.hidden for name in vocabulary.kinds]
    channels = channels_of(sample, is_number, is_hidden, settings.is_negative)
    quiet = float(np.exp(-QUIET * burstiness(fit.posterior.levels)))
    return fit_feed(sample, channels, forecasts, usual, quiet, now, settings.period)


def prepare(
    fit: Fit, feed: Feed, sample: Sample, before: int, now: int, earlier: Floats | None
) -> Pass:
    """Assess a sample's exposure, and build the design for the periods before `before`.

    If no `earlier` pass has assessed the timing of its feed, a first stage learns now.
    """
    period, rows = fit.setting.settings.period, sample.rows
    exposure = assess(feed, sample, now, period, np.empty(0) if earlier is None else earlier)
    source_of_row, is_sound = _sources_of(fit, sample)
    is_sound &= rows["period"] < before
    for source, own in by_source(np.where(is_sound, source_of_row, -1)):
        if source >= 0:
            np.maximum.at(fit.sources["last_seen"], source, rows["period"][own][-1])
    is_reported, is_censored = exposure.outcomes != SILENT, feed.is_censored[exposure.states]
    is_used = is_sound & (exposure.weights > 0) & (is_reported | is_censored)
    is_used &= (feed.due.max(axis=1) > LEAST_DUE * feed.delays.coverage)[exposure.states]
    if earlier is None and not fit.setting.has_curve:
        is_known = is_reported | feed.delays.channels.is_negative
        own = np.flatnonzero(is_used & is_known & (feed.completeness[exposure.states] >= COMPLETE))
        fit.update_stages(sample.take(own), source_of_row[own], exposure.outcomes[own].clip(0))

    used = np.flatnonzero(is_used)
    sample = sample if used.size == rows.size else sample.take(used)
    outcomes, bands = exposure.outcomes[used], exposure.bands[used]
    periods = sample.rows["period"].copy()
    weights = _as_evidence(exposure.weights[used], sample.rows, outcomes, fit.setting.columns == 1)
    biases = exposure.variance * np.bincount(bands, weights, len(exposure.variance))[:, None]
    least = exposure.variance[:, int(feed.delays.channels.is_negative) :].min(axis=1)
    cautions = 1 / (1 + CAUTION * least)
    tables = feed.due, feed.is_censored, feed.trust, feed.delays.channels.slot_of, biases, cautions
    times, states = periods * (period / SECOND), exposure.states[used]
    evidence = Evidence(times, outcomes, weights, states, bands, *tables)
    design = fit.design_of(sample, source_of_row[used])
    return Pass(exposure, periods, design, evidence, fit.first_variances)


def _sources_of(fit: Fit, sample: Sample) -> tuple[Ints, NDArray[np.bool_]]:
    z = sources.log_odds_of(fit.setting.raw_of(sample.scores))
    blocks = sources.blocks_of(sample.rows, z)
    nearest, belongs = sources.match(fit.sources, blocks)
    return nearest[blocks.of_row], belongs[blocks.of_row]


def _as_evidence(weights: Floats, rows: Records, outcomes: Floats, is_binary: bool) -> Floats:
    """Weights over their period's design effect, by which they overstate it (Kish, 1965).

    That is Σ w·s·e² / Σ w·e², with e a binary outcome's difference from the mean, or else 1.
    """
    if not rows.size:
        return weights
    shares, periods = weights, rows["period"] - rows[0]["period"]
    if is_binary:
        positives = np.maximum(outcomes, 0.0)
        shares = weights * ((positives - np.average(positives, weights=weights)) ** 2 + 1e-9)
    plain, overstated = (np.bincount(periods, each) for each in (shares, shares * rows["sampling"]))
    whole = overstated.sum() / plain.sum()
    factors = (plain + PRIOR_EVENTS * whole) / (overstated + PRIOR_EVENTS * whole**2)
    effective: Floats = weights * factors.take(periods)
    return effective
