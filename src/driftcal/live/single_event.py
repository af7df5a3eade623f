"""A fast path for a model server, which calls with one scalar event at a time.

It skips the checks and allocations of a batch, and changes the stream exactly as a batch of one
would. Unusual input is declined before anything changes, and takes the general path.
"""

from datetime import datetime
from typing import Any

import numpy as np

from driftcal.core.checks import UNWEIGHTED
from driftcal.core.context import MAX_NAME_LENGTH, SEGMENT, read_row
from driftcal.core.names import UNNAMED
from driftcal.live import recording
from driftcal.live.ids import write_key
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.ledger import Forecasts
from driftcal.live.status import LONE_RESOLUTIONS, Resolution
from driftcal.live.stream import Stream
from driftcal.live.times import Times, as_instant

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_TIMES = (float, int, np.integer, datetime)


class SingleEvent:
    """Preallocated arrays for one event of a binary stream."""

    def __init__(self) -> None:
        self._keys, self._times = np.zeros((1, 2), np.int64), np.zeros(1, np.int64)
        self._scores, self._context = np.zeros((1, 1)), np.zeros((1, 0))
        self._outcomes = np.zeros(1)

    def issue(
        self, stream: Stream, one_id: Any, p: Any, time: Any, segment: Any, model: Any, context: Any
    ) -> tuple[float, list[Warning]] | None:
        """The forecast and any warnings, or None if the event is declined."""
        ledger, versions, vocabulary = stream.ledger, stream.versions, stream.vocabulary
        name = UNNAMED if model is None else model
        if type(name) is not str or (instant := self._take(stream, one_id, p, time)) is None:
            return None
        version = versions.by_name.get(versions.meant_by(name))
        row = {} if context is None else read_row(context, vocabulary.kinds)
        if segment is not None:
            if type(segment) is not str or len(segment) > MAX_NAME_LENGTH or SEGMENT in row:
                return None
            row[SEGMENT] = segment
        if version is None or (row and not row.keys() <= vocabulary.kinds.keys()):
            return None
        ledger.reserve(1)
        stream.advance(instant)
        if n_columns := len(vocabulary.kinds):
            if self._context.size != n_columns:
                self._context = np.zeros((1, n_columns))
            vocabulary.encode_row(row, self._context)
        versions.use_again(version, ledger.clock.now, 1)
        self._scores[0, 0] = p
        served = stream.forecast(version, self._scores, self._context)
        new = Forecasts(
            self._keys,
            self._times,
            stream.longest_window,
            version.serials,
            name != UNNAMED or version.name == UNNAMED,
            self._scores,
            self._context,
            served,
            UNWEIGHTED,
            UNWEIGHTED,
        )
        times = Times(self._times, instant, instant)
        problems = recording.record_forecasts(stream, new, times, instant)
        return served.item(), problems

    def resolve(
        self, stream: Stream, one_id: Any, y: Any, time: Any, revise: bool
    ) -> tuple[Resolution, list[Warning]] | None:
        """The verdict and any warnings, or None if the event is declined."""
        if (instant := self._take(stream, one_id, y, time)) is None:
            return None
        self._outcomes[0], times = y, Times(self._times, instant, instant)
        verdicts, _, problems = recording.record_outcomes(
            stream, self._keys, self._outcomes, times, revise, False
        )
        return LONE_RESOLUTIONS[verdicts.item()], problems

    def _take(self, stream: Stream, one_id: Any, number: Any, time: Any) -> int | None:
        """Write the key and the time. Returns the time, or None unless it is near the clock."""
        clock = stream.ledger.clock
        is_plain = isinstance(number, _NUMBERS) and 0 <= number <= 1 and clock.leap == UNSET
        if not (is_plain and write_key(self._keys, one_id)):
            return None
        if time is None:
            instant = clock.present()
        elif isinstance(time, _TIMES):
            instant = as_instant(time)
        else:
            return None
        self._times[0] = instant
        return instant if abs(instant - clock.now) <= stream.settings.window else None
