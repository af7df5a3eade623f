"""`driftcal serve`."""

import logging
import os
from typing import Annotated

from typer import Option


def serve(
    data: Annotated[
        str,
        Option(
            metavar="DIR|URL",
            envvar="DRIFTCAL_DATA",
            help="The folder that holds the streams, which is made if missing; or a "
            "postgresql:// URL, which any number of servers may share.",
        ),
    ],
    port: Annotated[int, Option(metavar="N", min=0, max=65_535, help="0 picks a free one.")] = 8000,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="Where to listen. Any address but loopback, and any proxy in front, needs a "
            "bearer token in the environment variable DRIFTCAL_TOKEN.",
        ),
    ] = "127.0.0.1",
    keep_maps: Annotated[
        float, Option(metavar="DAYS", min=0, help="How long a map is kept once out of force.")
    ] = 30,
) -> None:
    """Calibrate over HTTP, keeping every acknowledged event on disk."""
    try:
        from driftcal.serve.app import run
        from driftcal.serve.middleware import TOKEN_VARIABLE
    except ImportError as error:
        raise ImportError(
            f"driftcal serve needs the extra driftcal[serve] ({error}): "
            'in a checkout of driftcal, run pip install ".[serve]"'
        ) from error
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run(data, host, port, os.environ.get(TOKEN_VARIABLE, "").strip(), keep_maps)
