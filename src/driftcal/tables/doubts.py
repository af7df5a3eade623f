"""What a join or an update warns of, on one machine and on Spark alike."""

import warnings

from driftcal.live import Finding, LiveCalibrator
from driftcal.tables import moments

_USUAL_SHARE = 0.2  # As of the outcomes whose forecasts are from before the log began.
_SURELY_SOME = 20  # Where this many rows are usual, none is no accident.


def are_many(unmatched: int, total: int) -> bool:
    """Whether so many outcomes without a forecast deserve a look."""
    return unmatched > max(1, _USUAL_SHARE * total) or unmatched == total > 0


def warn_of_repeats(
    forecasts: int, repeated_forecasts: int, contradicting: int, has_rules: bool = False
) -> None:
    """Say so if rows were left out that may be more than retries. Spark has no other rules."""
    if contradicting:
        _warn(
            f"outcomes that contradict an earlier one for the same id: {contradicting:,}. "
            "The first counts" + "; --repeated-outcomes gives a replay other rules" * has_rules
        )
    if repeated_forecasts > _USUAL_SHARE * forecasts:
        _warn(
            f"forecasts left out because their id was already open: {repeated_forecasts:,}. "
            "An id must name one forecast, or one for each --model"
            + "; to score them all, replay with --repeated-forecasts all"
            * has_rules
        )


def warn_of_untimed(count: int) -> None:
    """They cannot be placed."""
    if count:
        _warn(f"outcomes with no time, and so never learned: {count:,}")


def warn_of_lost(count: int) -> None:
    """An earlier update has closed their windows."""
    if count > 0:
        _warn(
            f"rows that landed too late to be used: {count:,}. If that is usual, set --as-of "
            "further back, so that the tables are complete up to it"
        )


def warn_of_silence(
    table: str, n_rows: int, first: float, before: float, as_of: float, has_dates: bool
) -> None:
    """For a table that has rows from `first` to `before`, and none since.

    A partition that has not landed looks like a quiet night.
    """
    if n_rows * (as_of - before) > _SURELY_SOME * (before - first):
        since = moments.describe(before, has_dates)
        _warn(f"there are no {table} since {since}: are files missing?")


def warn_of_findings(live: LiveCalibrator, known: list[Finding]) -> None:
    """Those that are news. The raw scores' faults are what calibration is for."""
    old = {(each.about, each.kind, each.since) for each in known}
    for each in live.findings():
        if each.about != "scores" and (each.about, each.kind, each.since) not in old:
            _warn(f"{each.text} {each.advice}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
