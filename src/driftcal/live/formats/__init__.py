"""Migrations of saved live states. They work on plain data, and import no estimator."""
