"""How much of each outcome should have been heard by now. Pure functions of sampled rows."""
