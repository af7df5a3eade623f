"""Adapters for other libraries. Import the one you need: sklearn, river, sql, onnx or spark."""
