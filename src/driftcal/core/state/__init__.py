"""Saved state: its form in memory, its file, and where files live."""
