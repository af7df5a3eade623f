"""The studies behind docs/evidence.md. Every forecast is made before its outcome is seen."""
