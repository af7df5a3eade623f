"""`driftcal move`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def move(
    source: Annotated[str, Option("--from", metavar="DIR|URL", help="Where the streams are.")],
    target: Annotated[str, Option("--to", metavar="DIR|URL", help="Where they are to go.")],
    streams: Annotated[
        list[str] | None, Argument(metavar="[STREAM]...", help="By default, all.")
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the originals where they are.")] = False,
) -> None:
    """Move streams whole between stores of `driftcal serve`: folders or postgresql:// URLs."""
    from driftcal.serve.store import moving, open_store
    from driftcal.serve.store.sqlite import FILE_NAME

    if "://" not in source and not Path(source, FILE_NAME).exists():
        raise ValueError(f"{source} is not a store: it has no {FILE_NAME}")
    with closing(open_store(source)) as old, closing(open_store(target)) as new:
        names = list(dict.fromkeys(streams or old.names()))
        moving.require_movable(names, old, new)
        for name in names:
            moving.move(name, old, new, keep)
            print(f"{'copied' if keep else 'moved'} {name}")
