"""Data-quality warnings that joins and updates share, on one machine and on Spark."""

from driftcal.live import Finding, LiveCalibrator
from driftcal.tables.messages import format_time, warn

_TOLERATED_SHARE = 0.2  # Of unmatched outcomes, whose forecasts may predate the log.
_MIN_EXPECTED_ROWS = 20  # If this many rows are expected, finding none is not chance.


def is_suspicious(unmatched: int, total: int) -> bool:
    """Whether more outcomes lack a forecast than the start of a log would explain."""
    return unmatched > max(1, _TOLERATED_SHARE * total) or unmatched == total > 0


def warn_of_repeats(
    forecasts: int, repeated_forecasts: int, contradicting: int, has_rules: bool = False
) -> None:
    """Warn of repeats that may not be retries. `has_rules` if the --repeated flags apply."""
    if contradicting:
        warn(
            f"outcomes that contradict an earlier one for the same id: {contradicting:,}. "
            "The first counts" + "; --repeated-outcomes gives a replay other rules" * has_rules
        )
    if repeated_forecasts > _TOLERATED_SHARE * forecasts:
        warn(
            f"forecasts left out because their id was already open: {repeated_forecasts:,}. "
            "An id must name one forecast, or one for each --model"
            + "; to score them all, replay with --repeated-forecasts all"
            * has_rules
        )


def warn_of_untimed(count: int) -> None:
    """Warn of outcomes that have no time."""
    if count:
        warn(f"outcomes with no time, and so never learned: {count:,}")


def warn_of_lost(count: int) -> None:
    """Warn of rows that arrived after an earlier update had closed their windows."""
    if count > 0:
        warn(
            f"rows that landed too late to be used: {count:,}. If that is usual, set --as-of "
            "further back, so that the tables are complete up to it"
        )


def warn_of_missing_rows(
    table: str, n_rows: int, first: float, before: float, as_of: float, has_dates: bool
) -> None:
    """Warn if a table has no rows since `before`, although its earlier rate predicts many.

    It had `n_rows` rows from `first` to `before`. A missing partition looks like a quiet night.
    """
    if n_rows * (as_of - before) > _MIN_EXPECTED_ROWS * (before - first):
        since = format_time(before, has_dates)
        warn(f"there are no {table} since {since}: are files missing?")


def warn_of_findings(live: LiveCalibrator, known: list[Finding]) -> None:
    """Warn of findings that are not in `known`, except those about the uncalibrated scores."""
    old = {(each.about, each.kind, each.since) for each in known}
    for each in live.findings():
        if each.about != "scores" and (each.about, each.kind, each.since) not in old:
            warn(f"{each.text} {each.advice}")
