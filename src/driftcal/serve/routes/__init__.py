"""The routes under `/v1`. Their docstrings are their OpenAPI descriptions."""

from driftcal.serve.routes import events, maps, monitoring, steering, streams

_PARTS = events, streams, maps, monitoring, steering

ROUTES = [route for part in _PARTS for route in part.router.routes]
