"""Arrow cells as Python values and as text, without the loss of a digit."""

import json
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from fusedindex.io import arrow


def list_exact_values(column: arrow.ArrowColumn) -> list[Any]:
    """Return the cells of `column`, with None for null and NaN.

    A float32 is the value that it prints as. Times that Python cannot hold exactly become text.
    """
    if pa.types.is_dictionary(column.type):
        column = arrow.unwrap_column(column)
    values: list[Any]
    if pa.types.is_floating(column.type):
        values = arrow.to_cells(column).tolist()
        return [value if value == value else None for value in values]
    try:
        values = _to_microseconds(column).to_pylist()
    except pa.ArrowInvalid, OverflowError:
        values = column.cast(pa.string()).to_pylist()
    return values


def _to_microseconds(column: arrow.ArrowColumn) -> arrow.ArrowColumn:
    """Return `column` in Python's resolution, or raise `ArrowInvalid` if that would round it."""
    if getattr(column.type, "unit", None) != "ns":
        return column
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("us", column.type.tz))
    return column.cast(pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us"))


def format_cell(value: object) -> str:
    """Return `value` as text: dates in ISO 8601, lists in JSON, and binary data in hexadecimal."""
    match value:
        case str():
            return value
        case None:
            return ""
        case bool():
            return str(value).lower()
        case date() | time():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
        case list() | dict():
            return json.dumps(value, ensure_ascii=False, default=format_cell)
        case bytes():
            with suppress(UnicodeDecodeError):  # some Parquet writers store text as binary
                return value.decode()
            return value.hex()
    return str(value)


def format_stored_value(value: object) -> str:
    """As `format_cell`, but a whole number that is stored as a float has no fraction."""
    return format_cell(int(value) if isinstance(value, float) and value.is_integer() else value)


def to_text_column(values: list[Any]) -> pa.Array:
    """Return `values` as an array of text, in which None is null."""
    texts = [None if value is None else format_cell(value) for value in values]
    return arrow.from_cells(texts).cast(pa.large_string())
