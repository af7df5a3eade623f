"""The limits on requests and streams."""

MAX_BODY_BYTES = 4 * 2**20
MAX_STATE_BYTES = 8 * 2**30  # Room for the state of a full stream.
MAX_EVENTS = 10_000
MAX_CLASSES = 1000
MAX_STREAMS = 1000
MAX_SECONDS_AHEAD = 300
MAX_SENDERS = 10_000
MAX_MAPS_LISTED = 1000
MAX_MAP_ID = 2**62
STREAM_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
