"""From the columns that a caller names to expressions of a known type."""

from typing import TypeAlias

from pyspark.sql import Column, DataFrame, functions, types

ColumnOrName: TypeAlias = Column | str


def column_of(given: ColumnOrName) -> Column:
    """A name is taken whole, dots and all. A nested field needs a `Column`."""
    return functions.col(f"`{given.replace('`', '``')}`") if isinstance(given, str) else given


def type_of(df: DataFrame, given: ColumnOrName, argument: str) -> types.DataType:
    """The type of the column that was passed as `argument`."""
    if not isinstance(given, Column | str):
        raise TypeError(f"{argument} is {given!r}: it must be a column or a column's name")
    if isinstance(given, str):
        if given in df.columns:  # The schema is cached, and a query takes a trip to the JVM.
            return df.schema[given].dataType
        if given.lower() not in map(str.lower, df.columns):
            raise ValueError(f"{argument} is {given!r}, but the columns are {df.columns}")
    return df.select(column_of(given)).schema[0].dataType


def doubles_of(df: DataFrame, given: ColumnOrName, argument: str) -> Column:
    """A column of numbers or booleans, as doubles."""
    found = type_of(df, given, argument)
    if not isinstance(found, types.NumericType | types.BooleanType | types.NullType):
        raise TypeError(
            f"{argument} is {given!r}, of type {found.simpleString()}: cast it to a number, "
            "or for outcomes name the positive class, as in col('label') == 'fraud'"
        )
    return column_of(given).cast("double")


def keys_of(df: DataFrame, given: ColumnOrName, argument: str) -> Column:
    """A column of plain values, to group and join by."""
    found = type_of(df, given, argument)
    if not isinstance(found, types.AtomicType):
        raise TypeError(
            f"{argument} is {given!r}, of type {found.simpleString()}: "
            "it must hold numbers, times or strings"
        )
    return column_of(given)
