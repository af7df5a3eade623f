"""What a call may have to warn of. Warnings come once it has taken effect."""

import warnings
from enum import Enum, auto

from driftcal.live.monitor.outcomes import LATE_SHARE
from driftcal.live.settings import MAX_VERSIONS
from driftcal.live.status import LateOutcomesWarning
from driftcal.live.stream import Stream
from driftcal.live.times import MICROSECOND, SECOND, Times


class Sign(Enum):
    """Something that the caller should know."""

    WILD_TIME = auto()
    WILD_START = auto()
    UNTRACKED = auto()
    CUT_SHORT = auto()
    BLIND_SPOT = auto()
    LONG_CALL = auto()
    TOO_LATE = auto()
    POSITIVES_ONLY = auto()


_OF_LATE_OUTCOMES = (Sign.LONG_CALL, Sign.TOO_LATE, Sign.POSITIVES_ONLY)


def warn_of(signs: list[Sign], stream: Stream, times: Times | None = None) -> None:
    """Warn at the line that called the live calibrator."""
    if stream.monitor.lacks_negatives:
        stream.monitor.lacks_negatives, signs = False, [*signs, Sign.POSITIVES_ONLY]
    for sign in signs:
        category = LateOutcomesWarning if sign in _OF_LATE_OUTCOMES else RuntimeWarning
        warnings.warn(_message(sign, stream, times), category, stacklevel=3)


def _message(sign: Sign, stream: Stream, times: Times | None) -> str:
    window = stream.settings.window * MICROSECOND
    match sign:
        case Sign.WILD_TIME:
            assert times
            is_incredible = stream.ledger.clock.is_incredible(times.latest)
            by = "advance()" if is_incredible else "another forecast or advance()"
            return (
                f"the time {times.latest / SECOND:.0f} is far ahead of the clock, which stays at "
                f"{stream.ledger.clock.now / SECOND:.0f} until {by} confirms it"
            )
        case Sign.WILD_START:
            return "the stream's first time was decades ahead, so its events were moved to this one"
        case Sign.UNTRACKED:
            limit = f"{stream.settings.max_pending:,} windows are open"
            return f"{limit}, so new forecasts go unrecorded: raise max_pending"
        case Sign.CUT_SHORT:
            name = next(reversed(stream.versions.retired))
            limit = f"over {MAX_VERSIONS:,} model versions are in use"
            return f"{limit}, so {name!r} was retired, and learns no more"
        case Sign.BLIND_SPOT:
            low, high = stream.monitor.feed.blind_spot.scores
            return (
                f"outcomes are next to never observed for scores from {low:.3g} to {high:.3g}, so "
                "forecasts there are a guess. Let a random sample through, and give its propensity"
            )
        case Sign.LONG_CALL:
            return (
                f"these times span more than the window of {window}, so the earliest have "
                "closed before their outcomes can be reported. To play a log, use driftcal.replay"
            )
        case Sign.TOO_LATE:
            return (
                f"over {LATE_SHARE:.0%} of recent outcomes of one class came too late for the "
                f"window of {window}, or with unknown ids. Unless they are the backlog of a "
                "feed that was down, that biases forecasts: lengthen the window, with "
                "configure(window=...)"
            )
        case Sign.POSITIVES_ONLY:
            return (
                "many windows close with no outcome and every reported outcome is positive, so "
                "nothing true can be learned. If silence means a negative, use "
                'configure(unreported="negative")'
            )
