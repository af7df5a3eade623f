"""Replays a log through a calibrator, revealing outcomes after a delay counted in rows."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats
from driftcal.evaluate.replaying.log import Events
from driftcal.evaluate.replaying.plan import Plan

_Batch = tuple[Floats, Floats, Floats | None]


class RowPlayer:
    """Forecasts batch by batch, and reveals a batch's outcomes `delay` rows after its end."""

    def __init__(self, calibrator: Calibrator, plan: Plan) -> None:
        self.calibrator = calibrator
        self._batch_size, self._lag = plan.batch_size, plan.lag
        self._unlearned: deque[Events] = deque()
        self._issued_at: deque[int] = deque()  # `n_seen` when each waiting batch was forecast.
        self._batches = self._known_rows_by_batch()

    def play(self, events: Events) -> Floats:
        """Forecast the next rows. They are whole batches, except at the end of the log."""
        self._unlearned.append(events)
        calibrator, issued_at, size = self.calibrator, self._issued_at, self._batch_size
        scores, forecasts = events.scores, np.empty(events.scores.shape)
        for start in range(0, len(scores), size):
            if len(issued_at) > self._lag:
                calibrator.learn(*next(self._batches), issued_at.popleft())
            issued_at.append(calibrator.n_seen)
            forecasts[start : start + size] = calibrator.calibrate(scores[start : start + size])
        return forecasts

    def finish(self) -> None:
        """Learn the outcomes that are still waiting."""
        while self._issued_at:
            self.calibrator.learn(*next(self._batches), self._issued_at.popleft())
        if isinstance(self.calibrator, Refitting) and self.calibrator.refit_every > 1:
            self.calibrator.refit()

    def for_later_use(self) -> Calibrator:
        """The calibrator as it ended."""
        return self.calibrator

    def _known_rows_by_batch(self) -> Iterator[_Batch]:
        while True:
            events = self._unlearned.popleft()
            known = np.flatnonzero(~np.isnan(events.outcomes))
            starts = np.arange(0, len(events) + self._batch_size, self._batch_size)
            edges = np.searchsorted(known, starts).tolist()
            events = events if known.size == len(events) else events[known]
            scores, outcomes, weights = events.scores, events.outcomes, events.weights
            for rows in map(slice, edges, edges[1:]):
                yield scores[rows], outcomes[rows], None if weights is None else weights[rows]
