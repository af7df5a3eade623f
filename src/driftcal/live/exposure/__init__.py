"""The share of outcomes that should have been reported by now. Pure functions of sampled rows."""
