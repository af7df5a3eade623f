"""The HTTP routes.

A route's docstring is its OpenAPI description. Its function's name is both its operation id and
its label in the metrics, so renaming one changes the interface.
"""

from driftcal.serve.routes import (
    changes,
    events,
    health,
    internal,
    maps,
    monitoring,
    pages,
    streams,
)

_MODULES = events, streams, maps, monitoring, changes, pages, internal, health

ROUTES = [route for module in _MODULES for route in module.router.routes]
