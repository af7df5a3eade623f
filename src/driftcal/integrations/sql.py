"""A frozen binary map as SQL: one expression, or a query that joins look-up tables."""

from driftcal.export.sql import SqlTables, to_sql, to_sql_tables

__all__ = ["SqlTables", "to_sql", "to_sql_tables"]
