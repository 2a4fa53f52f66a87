"""Columns of Python values that lose nothing, for returning a user's rows.

`arrow.from_cells` converts a column for comparison: among numbers, "N/A" is null and True is 1.
Here, a column that no one type holds exactly becomes text instead.
"""

from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from fusedindex.conversion import is_missing
from fusedindex.io import arrow
from fusedindex.io.cell_text import to_text_column

_LOSSLESS_TYPES = {str, bytes, bool, int, float, np.ndarray}  # in a column without another type
_MAX_EXACT_FLOAT_INTEGER = 1 << 53


def restore_table(converted: pa.Table, columns: arrow.NamedColumns) -> pa.Table:
    """Return `converted`, which is `arrow.from_columns(columns)`, with every value unaltered."""
    loaders = [
        (name, partial(restore_column, column, values))
        for column, (name, values) in zip(converted.columns, columns, strict=True)
    ]
    return arrow.flatten_structs(arrow.build_table(loaders, len(converted)))


def restore_column(converted: arrow.ArrowColumn, cells: Any) -> arrow.ArrowColumn:
    """Return `converted` if it holds `cells` exactly, and otherwise `cells` as text."""
    has_objects = isinstance(cells, Sequence) or str(getattr(cells, "dtype", "")) == "object"
    if not has_objects or _has_lossless_type(cells):
        return converted
    values = list(map(_to_python_value, cells))
    if _is_exact(values, keeps_decimals=pa.types.is_decimal(converted.type)):
        return converted
    return to_text_column(list(map(_drop_midnight, values)))


def _has_lossless_type(cells: Sequence[Any]) -> bool:
    types = arrow.get_value_types(cells)
    return len(types) <= 1 and types <= _LOSSLESS_TYPES


def _to_python_value(cell: Any) -> Any:
    if isinstance(cell, Decimal | date | dict) and not is_missing(cell):
        return cell
    return arrow.normalize_cell(cell)


def _is_exact(values: list[Any], keeps_decimals: bool = False) -> bool:
    """Return whether one Arrow type holds all of `values`, which are from `_to_python_value`."""
    types = arrow.get_value_types(values)
    if types == {int, float}:
        return all(abs(value) <= _MAX_EXACT_FLOAT_INTEGER for value in values if type(value) is int)
    if types == {list}:
        items = list(chain.from_iterable(filter(None, values)))
        if _has_lossless_type(items):
            return True
        items = list(map(_to_python_value, items))
        return dict not in map(type, items) and _is_exact(items)
    if types == {Decimal}:
        return keeps_decimals
    zones = {value.tzinfo for value in values if isinstance(value, datetime)}
    return len(types) <= 1 and len(zones) <= 1


def _drop_midnight(value: Any) -> Any:
    """Return `value` as a date if it is a naive midnight, which is how a workbook stores one."""
    is_date = isinstance(value, datetime) and value.tzinfo is None and value.time() == time.min
    return value.date() if is_date else value
