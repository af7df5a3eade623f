"""`driftcal move`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option


def move(
    source: Annotated[str, Option("--from", metavar="DIR|URL", help="Where the streams are.")],
    target: Annotated[str, Option("--to", metavar="DIR|URL", help="Where they are to go.")],
    streams: Annotated[
        list[str] | None, Argument(metavar="[STREAM]...", help="By default, all.")
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the originals where they are.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite streams of the same names at the destination.")
    ] = False,
) -> None:
    """Move streams whole between stores of `driftcal serve`: folders or postgresql:// URLs."""
    from driftcal.serve.store import moving, open_store

    with closing(open_store(source, must_exist=True)) as old, closing(open_store(target)) as new:
        names = list(dict.fromkeys(streams or old.names()))
        moving.require_movable(names, old, new, replace)
        for name in names:
            moving.move(name, old, new, keep, replace)
            print(f"{'copied' if keep else 'moved'} {name}")
