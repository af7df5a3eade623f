"""The estimates: one dynamic logistic regression, and the map that it gives."""
