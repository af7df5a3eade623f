"""`driftcal exclude`, `configure` and `erase`."""

import math
import warnings
from typing import Annotated, Any

from typer import Argument, Option

from driftcal.cli import display, options, settings
from driftcal.cli.trail import change_in_words, exclusion_in_words
from driftcal.core.state.atomic import writing
from driftcal.tables import moments
from driftcal.tables.columns import Columns
from driftcal.tables.saved import load_noted
from driftcal.tables.steering import Steered, steering


def exclude(
    state: options.StateFile,
    since: Annotated[str | None, Option(metavar="TIME", help="The first to leave out.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The first to count again.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="Repeatable: only these forecasts.")
    ] = None,
    reason: settings.Reason = None,
    withdraw: Annotated[int | None, Option(metavar="ID", help="End this exclusion.")] = None,
    is_listing: Annotated[bool, Option("--list", help="Show those in force.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Learn nothing from the forecasts issued in a span, past or future.

    It prints the exclusions that are then in force.
    """
    if is_listing + (withdraw is not None) + bool(since or until or where) != 1:
        raise ValueError(
            "give one of: a span with --since, --until and --where; --withdraw; --list"
        )
    if is_listing:
        live = Steered(load_noted(state), state).live
    else:
        with steering(state) as steered:
            live = steered.live
            if withdraw is not None:
                live.withdraw(withdraw, reason)
            else:
                _exclude(steered, since, until, settings.pairs_of(where, "--where"), reason)
    if as_json:
        display.print_json({"exclusions": [each.to_dict() for each in live.exclusions()]})
    else:
        print("\n".join(map(exclusion_in_words, live.exclusions())) or "no exclusions")


def _exclude(steered: Steered, since: Any, until: Any, where: dict[str, str], reason: Any) -> None:
    """The library's checks of the times, in the words of the flags."""
    first = -math.inf if since is None else moments.moment_of(since, "--since")
    stop, settled = moments.moment_of(until, "--until"), steered.live.settled
    if stop <= first:
        raise ValueError("--until must be later than --since")
    if settled is not None and first < settled:
        raise ValueError(
            f"forecasts from before {moments.describe(math.ceil(settled), True)} are learned for "
            "good: give that --since or a later one. For the rest, replay without those rows"
        )
    since, until = (None if math.isinf(each) else each for each in (first, stop))
    steered.live.exclude(since, until, {steered.known_as(c): v for c, v in where.items()}, reason)


def configure(
    state: options.StateFile,
    window: settings.Window = None,
    unreported: Annotated[
        settings.Unreported | None, Option(help="What no outcome within the window means.")
    ] = None,
    expect_late: settings.ExpectLate = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Repeatable: a column's new name.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="COL", help="Repeatable: forget it, and ignore it.")
    ] = None,
    watch: settings.Watch = None,
    unwatch: Annotated[
        list[str] | None, Option(metavar="COL", help="Repeatable: let it change forecasts.")
    ] = None,
    odds_within: settings.OddsWithin = None,
    goal: settings.Goals = None,
    no_goals: Annotated[bool, Option("--no-goals", help="Remove every goal.")] = False,
    reason: settings.Reason = None,
) -> None:
    """Change a saved state's settings. It keeps its open forecasts, and all that still applies."""
    if goal and no_goals:
        raise ValueError("give --goal or --no-goals, and not both")
    names = settings.pairs_of(rename, "--rename", "OLD=NEW")
    with steering(state) as steered:
        known = {*steered.live._stream.vocabulary.kinds, *names.values()}
        # A misspelt name would leave the real column to change forecasts.
        if known and (unknown := set(map(steered.known_as, watch or ())) - known):
            raise ValueError(
                f"--watch names {min(unknown)!r}: the columns are {sorted(known)}. "
                "To watch a new one, give it to update"
            )
        steered.follow(
            window=settings.seconds_of(window),
            unreported=unreported and unreported.value,
            expect_late=expect_late,
            rename=names,
            drop=drop or (),
            watch=watch or (),
            unwatch=unwatch or (),
            odds_within=odds_within,
            goals={} if no_goals else settings.goals_of(goal) or None,
            reason=reason,
        )
    print(change_in_words(steered.live.changes()[-1]) if steered.has_changed else "nothing changed")


def erase(
    state: options.StateFile,
    values: Annotated[list[str], Argument(metavar="COL=VALUE", help="A value of a category.")],
    publish: Annotated[Any, options.place("FOLDER", "Erase it from these maps too.")] = None,
    dialect: Annotated[
        options.Engine | None, Option(help="The engine of that SQL, if it cannot be told.")
    ] = None,
    reason: settings.Reason = None,
) -> None:
    """Remove a value of context from a saved state, and from its published maps."""
    from driftcal.tables.erasing import rewritten, under_every_name

    with steering(state) as steered:
        named = {steered.known_as(c): v for c, v in settings.pairs_of(values, "erase").items()}
        categories = steered.live._stream.vocabulary.categories
        absent = [c for c, v in named.items() if c in categories and v not in categories[c].names]
        steered.erase(named, reason)
        erased, columns = (
            under_every_name(steered.live, named),
            steered.columns or Columns(["score"]),
        )
        files = rewritten(publish, erased, columns, dialect) if publish else {}
        for path, text in files.items():
            if text is None:
                path.unlink()
                continue
            with writing(path) as file:
                file.write(text.encode())
    for column in absent:
        warnings.warn(f"{state} held no such value of {column}: check its spelling", stacklevel=1)
    if steered.updates and not publish:
        warnings.warn(
            "published maps are unchanged: name their folder with --publish", stacklevel=1
        )
    print(change_in_words(steered.live.changes()[-1]))
    if publish:
        print(f"files changed in {publish}: {len(files):,}")
