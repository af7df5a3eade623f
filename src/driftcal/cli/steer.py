"""`driftcal exclude`, `configure` and `erase`."""

import math
from typing import Annotated, Any

from typer import Argument, Option

from driftcal.cli import display, options, settings
from driftcal.cli.audit import format_change, format_exclusion
from driftcal.evaluate.replaying.plan import Unreported
from driftcal.tables import timestamps
from driftcal.tables.columns import Columns
from driftcal.tables.messages import format_time, warn
from driftcal.tables.saved_state import load_saved
from driftcal.tables.steering import StateEditor, editing


def exclude(
    state: options.StateFile,
    since: Annotated[str | None, Option(metavar="TIME", help="The period's start.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Its end, exclusive.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="Repeatable: only matching forecasts.")
    ] = None,
    reason: settings.Reason = None,
    withdraw: Annotated[int | None, Option(metavar="ID", help="Remove this exclusion.")] = None,
    is_listing: Annotated[bool, Option("--list", help="Only list the exclusions.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Exclude the forecasts made in a past or future period from learning.

    Prints the exclusions that are then in force.
    """
    if is_listing + (withdraw is not None) + bool(since or until or where) != 1:
        raise ValueError(
            "give one of: a span with --since, --until and --where; --withdraw; --list"
        )
    if is_listing:
        live = StateEditor(load_saved(state), state).live
    else:
        with editing(state) as editor:
            live = editor.live
            if withdraw is not None:
                live.withdraw(withdraw, reason)
            else:
                _exclude(editor, since, until, settings.pairs_of(where, "--where"), reason)
    if as_json:
        display.print_json({"exclusions": [each.to_dict() for each in live.exclusions()]})
    else:
        print("\n".join(map(format_exclusion, live.exclusions())) or "no exclusions")


def _exclude(
    editor: StateEditor, since: Any, until: Any, where: dict[str, str], reason: Any
) -> None:
    """Add an exclusion, with errors that name the flags."""
    first = -math.inf if since is None else timestamps.parse_time(since, "--since")
    stop, settled = timestamps.parse_time(until, "--until"), editor.live.settled
    if stop <= first:
        raise ValueError("--until must be later than --since")
    if settled is not None and first < settled:
        raise ValueError(
            f"forecasts from before {format_time(math.ceil(settled))} are learned "
            "permanently: give that --since or a later one, or replay without those rows"
        )
    since, until = (None if math.isinf(each) else each for each in (first, stop))
    editor.live.exclude(
        since, until, {editor.calibrator_name(c): v for c, v in where.items()}, reason
    )


def configure(
    state: options.StateFile,
    window: settings.Window = None,
    unreported: Annotated[Unreported | None, Option(help=settings.UNREPORTED)] = None,
    expect_late: settings.ExpectLate = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Repeatable: rename a column.")
    ] = None,
    drop: Annotated[list[str] | None, options.column("Repeatable: forget this column.")] = None,
    watch: settings.Watch = None,
    unwatch: Annotated[
        list[str] | None,
        options.column("Repeatable: start to adjust forecasts by this watched column."),
    ] = None,
    odds_within: settings.OddsWithin = None,
    goal: settings.Goals = None,
    no_goals: Annotated[bool, Option("--no-goals", help="Remove every goal.")] = False,
    reason: settings.Reason = None,
) -> None:
    """Change a saved state's settings. Pending forecasts and what it has learned are kept."""
    if goal and no_goals:
        raise ValueError("give --goal or --no-goals, and not both")
    names = settings.pairs_of(rename, "--rename", "OLD=NEW")
    with editing(state) as editor:
        known = {*editor.live._stream.vocabulary.kinds, *names.values()}
        # A misspelt name would leave the real column to change forecasts.
        if known and (unknown := set(map(editor.calibrator_name, watch or ())) - known):
            raise ValueError(
                f"--watch names {min(unknown)!r}: the columns are {sorted(known)}. "
                "To watch a new one, give it to update"
            )
        editor.apply_settings(
            window=settings.seconds_of(window),
            unreported=unreported,
            expect_late=expect_late,
            rename=names,
            drop=drop or (),
            watch=watch or (),
            unwatch=unwatch or (),
            odds_within=odds_within,
            goals={} if no_goals else settings.goals_of(goal) or None,
            reason=reason,
        )
    print(format_change(editor.live.changes()[-1]) if editor.has_changed else "nothing changed")


def erase(
    state: options.StateFile,
    values: Annotated[list[str], Argument(metavar="COL=VALUE", help="A categorical value.")],
    publish: Annotated[Any, options.place("FOLDER", "Also erase it from these maps.")] = None,
    dialect: Annotated[
        options.Engine | None,
        Option(help="The engine of the published SQL, if it cannot be inferred."),
    ] = None,
    reason: settings.Reason = None,
) -> None:
    """Erase a context value from a saved state and from its published maps."""
    from driftcal.tables.erasing import erase_from_maps, with_former_names

    with editing(state) as editor:
        named = {
            editor.calibrator_name(c): v for c, v in settings.pairs_of(values, "erase").items()
        }
        categories = editor.live._stream.vocabulary.categories
        absent = [c for c, v in named.items() if c in categories and v not in categories[c].names]
        editor.erase(named, reason)
        erased = with_former_names(editor.live, named)
        columns = editor.columns or Columns(["score"])
        n_files = erase_from_maps(publish, erased, columns, dialect) if publish else 0
    for column in absent:
        warn(f"{state} held no such value of {column}: check its spelling")
    if editor.updates and not publish:
        warn("published maps are unchanged: name their folder with --publish")
    print(format_change(editor.live.changes()[-1]))
    if publish:
        print(f"files changed in {publish}: {n_files:,}")
