"""`driftcal update`."""

from dataclasses import asdict

import typer

from driftcal.cli import display, options, settings
from driftcal.cli.audit import format_change
from driftcal.tables.messages import format_time
from driftcal.tables.steering import settings_of

DONE_WITH_WARNINGS = 3


def update(
    state: options.StateFile,
    file: options.LogFile,
    outcomes: options.Outcomes = None,
    as_of: options.AsOf = None,
    publish: options.Publish = None,
    dialect: options.Dialect = "duckdb",
    window: settings.Window = None,
    expect_late: settings.ExpectLate = None,
    watch: settings.Watch = None,
    odds_within: settings.OddsWithin = None,
    goal: settings.Goals = None,
    as_json: options.AsJson = False,
) -> None:
    """Update a saved state with the new rows in the tables that it was replayed on.

    It is safe to rerun, skip, kill or start twice. The exit status is 0 on success, 3 on success
    with warnings, and 1 on failure. A setting that is given replaces the state's, except that
    --watch adds to its list.
    """
    from driftcal.tables.updating import run_update

    with display.progress("Updating") as advance:
        done = run_update(
            state,
            (file, outcomes),
            as_of,
            publish,
            dialect,
            advance,
            window=settings.seconds_of(window),
            expect_late=expect_late,
            watch=watch or (),
            odds_within=odds_within,
            goals=settings.goals_of(goal) or None,
        )
    pending = done.live.status().pending
    findings = done.live.findings()
    goals = {n: done.live.threshold(**g) for n, g in settings_of(done.live).goals.items()}
    if as_json:
        display.print_json(
            {
                "as_of": done.as_of,
                "join": asdict(done.join),
                "files": done.n_files,
                "late": done.n_late,
                "lost": done.n_lost,
                "skipped": done.n_skipped,
                "pending": pending,
                "map": done.map_number,
                "findings": [finding.to_dict() for finding in findings],
                "goals": goals,
                "changes": [change.to_dict() for change in done.changes],
                "warnings": done.warnings,
            }
        )
    else:
        print(f"as of {format_time(done.as_of, done.has_dates)}")
        print(f"files read: {done.n_files:,}; rows that landed late: {done.n_late:,}")
        print(f"{done.join}\npending: {pending:,}")
        if done.n_skipped:
            print(f"rows skipped because they have no score: {done.n_skipped:,}")
        for finding in findings:
            print(f"finding: {display.printable(finding.text)}")
        for change in done.changes:
            print(f"changed: {format_change(change)}")
        for name, cut in goals.items():
            rule = f"act on forecasts from {cut.value:.4g}" if cut.labels_needed == 0 else cut.note
            print(f"goal {name}: {rule}")
        if publish:
            print(f"published: map {done.map_number} in {publish}")
    if done.warnings:
        raise typer.Exit(DONE_WITH_WARNINGS)
