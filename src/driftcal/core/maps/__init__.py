"""Frozen maps: their shapes, their JSON form, and what can be asked of them."""
