"""`driftcal serve`."""

import logging
import os
from typing import Annotated

from typer import Option

from driftcal.core.extras import needs_extra


def serve(
    data: Annotated[
        str,
        Option(
            metavar="DIR|URL",
            envvar="DRIFTCAL_DATA",
            help="The folder that stores the streams, created if missing; or a "
            "postgresql:// URL, which any number of servers may share.",
        ),
    ],
    port: Annotated[
        int, Option(metavar="N", min=0, max=65_535, help="The port; 0 picks a free one.")
    ] = 8000,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback, or a proxy in front, needs a "
            "bearer token in the environment variable DRIFTCAL_TOKEN.",
        ),
    ] = "127.0.0.1",
    keep_maps: Annotated[
        float, Option(metavar="DAYS", min=0, help="How long to keep a map after it is replaced.")
    ] = 30,
) -> None:
    """Run the HTTP calibration service, which stores every event that it acknowledges."""
    with needs_extra("serve", "driftcal serve"):
        from driftcal.serve.app import run
        from driftcal.serve.middleware import TOKEN_VARIABLE
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run(data, host, port, os.environ.get(TOKEN_VARIABLE, "").strip(), keep_maps)
