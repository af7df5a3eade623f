"""A stream with a known truth, in which only positives are reported. Times are in steps."""

import numpy as np
from scipy.special import expit, logit

import driftcal


class World:
    def __init__(self, steps=150, each=400, window=24, delay=2.0, rate=0.1, seed=0):
        self.steps, self.each, self.window = steps, each, window
        self.rng = rng = np.random.default_rng(seed)
        self.at = np.repeat(np.arange(steps), each)
        self.z = logit(rate) + rng.normal(size=self.at.size)
        self.p = expit(self.z)
        delays = delay * np.exp(0.5 * rng.normal(size=self.at.size))
        self.known = self.at + np.minimum(delays, window / 2)
        self.shift(0)

    def shift(self, log_odds):
        self.truth = expit(self.z + log_odds)
        self.y = self.rng.random(self.at.size) < self.truth
        return self

    def play(self, heard=None, clock=lambda now: now, then=None, **by_row):
        """The forecasts. `heard` is when each positive is delivered, and `then` runs each step."""
        self.live = driftcal.LiveCalibrator(self.window, unreported="negative")
        heard = np.where(self.y, np.ceil(self.known if heard is None else heard), np.inf)
        forecasts = []
        for now in range(self.steps):
            rows, reports = np.flatnonzero(self.at == now), np.flatnonzero(heard == now)
            self.live.resolve(reports, np.ones(reports.size), time=clock(now))
            extra = {
                name: {c: x[rows] for c, x in given.items()} if name == "context" else given[rows]
                for name, given in by_row.items()
            }
            forecasts.append(self.live.issue(rows, self.p[rows], time=clock(now), **extra))
            if then:
                then(now, rows)
        return np.concatenate(forecasts)

    def factor(self, q, rows):
        """How far out the forecasts of some rows are in all, either way."""
        return np.exp(abs(np.log(q[rows].sum() / self.truth[rows].sum())))

    def worst_step(self, q):
        return np.exp(abs(np.log(np.bincount(self.at, q) / np.bincount(self.at, self.truth))).max())

    def excess(self, q, rows=slice(None)):
        """Expected log loss beyond the truth's, in nats."""
        t, q = self.truth[rows], q[rows]
        return (t * np.log(t / q) + (1 - t) * np.log((1 - t) / (1 - q))).sum()

    def left(self, q, rows=slice(None)):
        """The share of the scores' excess loss that is left."""
        return self.excess(q, rows) / self.excess(self.p, rows)

    def between(self, first, last):
        return (self.known > first) & (self.known < last)
