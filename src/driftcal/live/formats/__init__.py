"""Opening the stored versions of a live state. These use plain data, and no estimator."""
