"""Compiling hot loops with numba, and keeping them on disk."""
