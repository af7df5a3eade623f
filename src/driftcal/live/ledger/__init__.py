"""The facts: each forecast, what became of it, the versions and the clock. No estimates."""
