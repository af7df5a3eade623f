"""Playing a log to calibrators, each forecast made before its outcome is known."""
