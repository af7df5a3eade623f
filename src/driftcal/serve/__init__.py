"""The HTTP service around `LiveCalibrator`. Every acknowledged request is committed to a store.

    middleware -> routes -> service -> writer -> stream (a calibrator and its log) -> store
                    |         |-> leases: which streams this server holds
                    |         '-> publishing: their numbered maps
                    '-> forwarding: to the server that holds the stream, if that is another

Its interface is the `driftcal serve` command and the routes: nothing here is public.
"""
