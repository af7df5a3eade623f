"""`driftcal move`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option


def move(
    source: Annotated[str, Option("--from", metavar="DIR|URL", help="The source store.")],
    target: Annotated[str, Option("--to", metavar="DIR|URL", help="The destination store.")],
    streams: Annotated[
        list[str] | None,
        Argument(metavar="[STREAM]...", help="The streams to move; by default, all."),
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Copy, and keep the originals.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite streams of the same names at the destination.")
    ] = False,
) -> None:
    """Move streams between stores of `driftcal serve`: folders or postgresql:// URLs."""
    from driftcal.serve.store import moving, open_store

    with closing(open_store(source, must_exist=True)) as old, closing(open_store(target)) as new:
        names = list(dict.fromkeys(streams or old.names()))
        moving.require_movable(names, old, new, replace)
        for name in names:
            moving.move(name, old, new, keep, replace)
            print(f"{'copied' if keep else 'moved'} {name}")
