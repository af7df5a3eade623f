"""Frozen maps translated for other engines. The public entry points are in `integrations`."""
