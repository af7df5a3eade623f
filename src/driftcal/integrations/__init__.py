"""driftcal where models already run. Import the one you need: sklearn, river, sql, onnx, spark."""
