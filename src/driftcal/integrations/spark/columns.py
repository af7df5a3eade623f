"""Resolving the caller's columns to Spark expressions of a checked type."""

from typing import TypeAlias

from pyspark.sql import Column, DataFrame, functions, types

from driftcal.core.checks import SUM_TOLERANCE

ColumnOrName: TypeAlias = Column | str


def column_of(given: ColumnOrName) -> Column:
    """A column by its literal name, including any dots. A nested field needs a `Column`."""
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
    """A column of numbers or booleans, as doubles. A score may be a vector of two probabilities."""
    found = type_of(df, given, argument)
    if argument == "score" and (pair := _as_array(column_of(given), found)) is not None:
        is_pair = (functions.size(pair) == 2) & (
            functions.abs(pair[0] + pair[1] - 1) <= SUM_TOLERANCE
        )
        refusal = f"score {given!r} must hold two probabilities that sum to 1"
        positive = functions.when(is_pair, pair[1]).when(
            pair.isNotNull(), functions.raise_error(refusal)
        )
        return positive.cast("double")
    if not isinstance(found, types.NumericType | types.BooleanType | types.NullType):
        raise TypeError(
            f"{argument} is {given!r}, of type {found.simpleString()}: cast it to a number, "
            "or for outcomes name the positive class, as in col('label') == 'fraud'"
        )
    return column_of(given).cast("double")


def _as_array(column: Column, found: types.DataType) -> Column | None:
    if type(found).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        stored = functions.unwrap_udt(column)  # `vector_to_array` refuses NULL.
        return functions.when(stored.isNotNull(), vector_to_array(column))
    is_array = isinstance(found, types.ArrayType)
    return column if is_array and isinstance(found.elementType, types.FractionalType) else None


def keys_of(df: DataFrame, given: ColumnOrName, argument: str) -> Column:
    """A column of plain values, to group and join by."""
    found = type_of(df, given, argument)
    if not isinstance(found, types.AtomicType):
        raise TypeError(
            f"{argument} is {given!r}, of type {found.simpleString()}: "
            "it must hold numbers, times or strings"
        )
    return column_of(given)
