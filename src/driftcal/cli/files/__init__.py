"""Reading logs as people save them, and writing them back with forecasts added."""
