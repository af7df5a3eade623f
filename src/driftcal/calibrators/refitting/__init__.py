"""The classic methods, which store their rows and fit them afresh."""
