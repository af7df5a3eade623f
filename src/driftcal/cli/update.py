"""`driftcal update`."""

from dataclasses import asdict

import typer

from driftcal.cli import display, options

DONE_WITH_WARNINGS = 3


def update(
    state: options.StateFile,
    file: options.LogFile,
    outcomes: options.Outcomes = None,
    as_of: options.AsOf = None,
    publish: options.Publish = None,
    dialect: options.Dialect = "duckdb",
    as_json: options.AsJson = False,
) -> None:
    """Teach a saved state what is new in the tables that it was replayed on.

    It is safe to rerun, to skip, to kill and to start twice. The exit status is 0 when done, 3 when
    done with warnings, and 1 on failure.
    """
    from driftcal.tables.moments import describe
    from driftcal.tables.updating import run_update

    with display.progress("Updating") as advance:
        done = run_update(state, (file, outcomes), as_of, publish, dialect, advance)
    pending = done.live.status().pending
    findings = done.live.findings()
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
                "warnings": done.warnings,
            }
        )
    else:
        print(f"as of {describe(done.as_of, done.has_dates)}")
        print(f"files read: {done.n_files:,}; rows that landed late: {done.n_late:,}")
        print(f"{done.join}\npending: {pending:,}")
        if done.n_skipped:
            print(f"rows skipped for want of a score: {done.n_skipped:,}")
        for finding in findings:
            print(f"finding: {display.printable(finding.text)}")
        if publish:
            print(f"published: map {done.map_number} in {publish}")
    if done.warnings:
        raise typer.Exit(DONE_WITH_WARNINGS)
