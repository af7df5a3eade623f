"""Attribution: choosing the few miscalibrated subgroups that explain the rest.

An error in one subgroup also shows in its parents, its children, those that overlap it and the
other classes. This is stepwise regression of the residuals on membership of the incidents. It
needs only each one's excess count, and how much each pair overlaps in rows and in time.
"""

import numpy as np

from driftcal.core.context import MODEL
from driftcal.core.types import Floats, Ints
from driftcal.live.monitor.finding import CLASS
from driftcal.live.monitor.incidents import Incident
from driftcal.live.monitor.steps import HIGHER
from driftcal.metrics.intervals import Z

MAX_CANDIDATES = 200

_UNEXPLAINED = 0.4  # The share of an error that must be its own.
_SLACK = 0.05  # The error of an overlap, as a share.
_PREFERENCE = 1.3  # By which the more plausible of two explanations may explain less.


def attribute(
    incidents: list[Incident], slots: Ints, forecasts: Floats, window: float
) -> list[Incident]:
    """The incidents to report. `slots` and `forecasts` are those of a sample of rows."""
    if len(incidents) > MAX_CANDIDATES:
        incidents = sorted(incidents, key=lambda each: -each.loss)[:MAX_CANDIDATES]
    if not incidents:
        return []
    facts = [(i.sign, i.excess, abs(i.tested_excess), i.information, i.noise) for i in incidents]
    table: Floats = np.array(facts)
    signs, excess, tested, information, noise = table.T
    is_spread = np.array([each.slot == HIGHER for each in incidents])
    excess[is_spread] = (signs * tested)[is_spread]  # The contrast of the two halves.
    information[is_spread] *= 2
    gram = _gram(incidents, information, slots, forecasts)
    since = np.array([each.since for each in incidents])
    is_relative = np.array([each.is_relative for each in incidents]) & ~is_spread
    sizes: Floats = np.where(is_relative, tested, np.minimum(tested, np.abs(excess)))
    priors = np.array([_prior_weight(each) for each in incidents])

    def margins(left: Floats, own: Floats, rows: list[int] | slice) -> Floats:
        """By how much what is left of each excess passes for its own, given the share left."""
        least = _UNEXPLAINED * own * sizes[rows]
        least += (own < 1 - _SLACK) * (Z * noise[rows] * np.sqrt(own) + _SLACK * sizes[rows])
        result: Floats = np.where(own > _SLACK, signs[rows] * left / least - 1, -1.0)
        return result

    named: list[int] = []
    left, rest = excess.copy(), gram.copy()
    while True:
        own = (rest.diagonal() / information).clip(1e-9, 1)
        # An error relative to the rest is reported if the subgroup changed, not if the rest did.
        parents = np.abs(gram[:, named]) > _SLACK * information[:, None]
        is_later = since[:, None] > since[named] + window
        has_changed = parents.any(axis=1) & (is_later | ~parents).all(axis=1)
        is_wanted = (margins(left, own, slice(None)) > 0) & (has_changed | ~is_relative)
        if not is_wanted.any():
            break
        named.append(best := int((is_wanted * priors * left**2 / (own * information)).argmax()))
        factors = rest[:, best] / rest[best, best]
        left, rest = left - factors * left[best], rest - np.outer(factors, rest[best])
    while len(named) > 1:
        inverse = np.linalg.inv(gram[np.ix_(named, named)])
        alone = inverse @ excess[named] / inverse.diagonal()
        margin = margins(alone, (1 / inverse.diagonal() / information[named]).clip(1e-9, 1), named)
        if margin.min() > 0:
            break
        del named[margin.argmin()]
    return [incidents[i] for i in named]


def _prior_weight(incident: Incident) -> float:
    """Favour a version that was off from its release, and a single value over a pair."""
    if columns := incident.where.keys() - {MODEL, CLASS}:
        return _PREFERENCE ** (1 - len(columns))
    if MODEL not in incident.where:
        return 1.0
    return _PREFERENCE if incident.since <= incident.first else 1 / _PREFERENCE


def _gram(incidents: list[Incident], information: Floats, slots: Ints, forecasts: Floats) -> Floats:
    """The information that each pair has in common."""
    classes = np.array([each.k for each in incidents])
    q = forecasts.T[classes]
    members = np.empty(q.shape)
    for own, p, each in zip(members, q, incidents, strict=True):
        if each.slot == HIGHER:
            own[:] = np.sign(p * (p * (1 - p)).sum() - (p * p * (1 - p)).sum())
        else:
            own[:] = (slots == (each.slot or -1)).any(axis=1)
    weighted = members * q
    common = weighted @ members.T * (classes[:, None] == classes) - weighted @ weighted.T
    inside = common / (common.diagonal()[:, None] + 1e-100)  # The share of a row's in a column's.
    is_held = np.array([[outer.holds(inner) for outer in incidents] for inner in incidents])
    inside[is_held] = 1.0

    since, until = np.array([(each.since, each.until) for each in incidents]).T
    lengths = (until - since).clip(0) + 1
    overlap = (np.minimum.outer(until, until) - np.maximum.outer(since, since) + 1).clip(0)
    gram = information[:, None] * inside * overlap / lengths[:, None]
    # The share is known better for the smaller of two, and exactly for one that the other holds.
    rates = information / lengths
    is_smaller = np.where(is_held == is_held.T, rates[:, None] <= rates, is_held)
    gram = np.where(is_smaller, gram, gram.T)
    most = np.sqrt(np.outer(information, information))
    clipped: Floats = gram.clip(-most, most)
    np.fill_diagonal(clipped, information)
    return clipped
