"""`LiveCalibrator` over HTTP, with every acknowledged request on disk.

    routes -> service (one writer) -> stream (a live calibrator and its calls) -> store (SQLite)

Its interface is the `driftcal serve` command and the routes: nothing here is public.
"""
