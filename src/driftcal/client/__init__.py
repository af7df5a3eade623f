"""A client of `driftcal serve` that forecasts locally, and sends events in the background.

    stream.issue -> the cached map -> a forecast
         '-> buffer (in memory, or a spool on disk) -> worker thread -> transport -> servers

It imports neither numba nor the service.
"""

from driftcal.client.client import Client
from driftcal.client.stream import Stream, StreamStatus

__all__ = ["Client", "Stream", "StreamStatus"]
