"""Findings for a replay with no window, from the live monitor's tests run on the scored rows."""

import dataclasses

import numpy as np

from driftcal.core.types import Floats
from driftcal.evaluate.groups import Timeline
from driftcal.evaluate.replaying.log import EventQueue, Events
from driftcal.live import Finding, arguments
from driftcal.live.classes import with_odds_scaled
from driftcal.live.ledger.ledger import GOLDEN_RATIO, spread_over
from driftcal.live.ledger.versions import Versions
from driftcal.live.ledger.vocabulary import Vocabulary
from driftcal.live.monitor.evidence import evidence_of
from driftcal.live.monitor.finding import in_order
from driftcal.live.monitor.score_drift import MOST_ROWS, Block, ScoreDrift
from driftcal.live.monitor.search import SAMPLE_SIZE, Rows, Search
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import MAX_VERSIONS, Settings
from driftcal.live.times import SECOND

_FEWEST_STEPS, _MOST_STEPS, _USUAL_ROWS = 64, 512, 256
_WINDOWS = 128  # In a log. An error is judged against the usual swings from window to window.
_MOST_NUMBERS = 2**17  # In a step.


class OfflineMonitor:
    """Tests the scored rows of a log in order. Its clock advances one second for each row."""

    def __init__(self, n_rows: int, columns: int, keep_rate: float) -> None:
        n_steps = min(max(n_rows // _USUAL_ROWS, _FEWEST_STEPS), _MOST_STEPS)
        self._step = min(-(-n_rows // n_steps), -(-_MOST_NUMBERS // columns))
        window = max(n_rows // _WINDOWS, self._step) * SECOND
        settings = Settings(window, max_models=MAX_VERSIONS)
        self._vocabulary, self._versions = Vocabulary(settings.max_segments), Versions(settings, 0)
        self._subgroups = Subgroups(self._vocabulary, self._versions, columns, lambda raw: raw)
        self._search = Search(self._subgroups, settings)
        self._drift = ScoreDrift(self._subgroups, n_rows * SECOND // 8)
        self._keep_rate, self._every = keep_rate, -(-n_rows // SAMPLE_SIZE)
        self._waiting: list[Events] = []
        self._samples: list[Rows] = []
        self._n_rows = 0

    def add(self, events: Events, raw: Floats, served: Floats) -> None:
        """Take the next rows, with their scores as probabilities and their forecasts."""
        both = np.stack([raw, served], axis=1).reshape(len(events), 2, self._subgroups.columns)
        self._waiting.append(dataclasses.replace(events, scores=both, unscaled=None, ids=None))
        queue = EventQueue(self._waiting)
        while (step := queue.take(self._step)) and len(step) == self._step:
            self._test(step)
        self._waiting = [step] if step else []

    def findings(self, timeline: Timeline) -> list[Finding]:
        """All findings, with their times converted to the log's."""
        while self._waiting:
            self._test(self._waiting.pop())
        serials, is_shadow, context, forecasts = zip(*self._samples, strict=True)
        columns = map(np.concatenate, (serials, is_shadow, context))
        incidents = self._search.incidents(Rows(*columns, np.concatenate(forecasts, axis=1)))  # type: ignore[call-arg]
        current = [each for each in incidents if not each.is_over]
        found = [each.finding(0, current) for each in incidents] + self._drift.findings(None)
        return [
            dataclasses.replace(
                each,
                since=timeline.moment_of(each.since),
                until=None if each.until is None else timeline.moment_of(each.until),
            )
            for each in in_order(found)
        ]

    def _test(self, events: Events) -> None:
        n, vocabulary, cells = len(events), self._vocabulary, self._subgroups.cells
        numbers, step = np.arange(self._n_rows, self._n_rows + n), self._n_rows // self._step
        given = vocabulary.read(events.context, events.segments, n)
        vocabulary.add_columns(given)
        cells.add_columns()
        context = vocabulary.encode(given, n, admit=True)
        names = [""] if events.models is None else events.models.tolist()
        groups = arguments.by_version(names, self._versions.meant_by)
        versions = self._versions.use(dict.fromkeys(groups, 0), self._n_rows * SECOND)
        serials = np.resize(arguments.serials(groups, versions, n), n)
        cells.choose_pairs(self._versions.n_made)
        if len(cells.groups) and not step & (step + 1):  # Numbers are cut afresh at doubling ages.
            seen = np.concatenate([context, *(each.context for each in self._samples)])
            cells.review(seen, list(self._versions.by_serial))
        forecasts = events.scores.swapaxes(0, 1).copy()
        forecasts[0] = with_odds_scaled(forecasts[0], self._keep_rate)
        rows, times = Rows(serials, np.zeros(n, bool), context, forecasts), numbers * SECOND
        weights = events.repeats * events.sampling
        known = events.outcomes, weights, np.ones((1, max(forecasts.shape[2], 2))), False
        evidence = evidence_of(np.full(n, step), times, events.sampling, forecasts, *known)
        self._search.test(rows, evidence, weights)
        some = spread_over(n, MOST_ROWS)
        self._drift.add(Block(times[some], serials[some], forecasts[0, some], context[some]))
        kept = np.flatnonzero(numbers * GOLDEN_RATIO % 1 * self._every < 1)
        self._samples.append(
            Rows(serials[kept], rows.is_shadow[kept], context[kept], forecasts[:, kept])
        )
        self._n_rows += n
