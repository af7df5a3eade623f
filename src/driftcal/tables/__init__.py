"""Back-tests and nightly updates, from a table of forecasts and a table of outcomes."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftcal.tables.api import replay, update

__all__ = ["replay", "update"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """A command that only reads a saved state starts sooner without DuckDB and Arrow."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("driftcal.tables.api"), name)
