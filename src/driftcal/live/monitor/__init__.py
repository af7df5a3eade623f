"""Statistical tests of a stream, and their findings. Nothing here changes a forecast."""
