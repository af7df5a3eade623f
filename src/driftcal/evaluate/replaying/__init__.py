"""Backtesting calibrators on a log, with each forecast made before its outcome is known."""
