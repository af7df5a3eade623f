"""Binary calibration on Spark: executors aggregate the rows, and the driver learns from the sums.

No row passes through Python.
"""

from driftcal.core.extras import needs_extra

with needs_extra("spark"):
    import pyspark  # noqa: F401

from driftcal.integrations.spark.applying import calibrate
from driftcal.integrations.spark.learning import learn, replay
from driftcal.integrations.spark.segments import segment_corrections
from driftcal.integrations.spark.streaming import sink
from driftcal.integrations.spark.updating import update

__all__ = ["calibrate", "learn", "replay", "segment_corrections", "sink", "update"]
