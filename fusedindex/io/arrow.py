"""Conversions between Arrow and Python values, NumPy arrays and data frames.

Arrays are built from and read as buffers, since `pyarrow.array` and `to_numpy` import pandas, which
takes longer than a whole search.
"""

import json
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from fusedindex.conversion import (
    convert_tensor,
    is_missing,
    is_scalar,
    to_datetime_objects,
    to_object_array,
    widen_floats,
)
from fusedindex.errors import InputError
from fusedindex.io.parsing import MISSING_MARKERS, is_numeric_identifier, parse_number
from fusedindex.types import Array

type ArrowColumn = pa.Array | pa.ChunkedArray
type ColumnLoader = Callable[[], ArrowColumn]
type NamedColumns = list[tuple[str, Any]]  # each column's name, and its values for `from_column`

# What Arrow, NumPy, data frame libraries and codecs raise for values that they cannot convert.
CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)

_NUMBER_TYPES = {bool, int, float}
_UUID_TYPE = pa.binary(16)
_ERROR_KEY = b"fusedindex.error"  # in the field metadata of a column that could not be converted


def from_numbers(values: Array, validity: pa.Buffer | None = None) -> pa.Array:
    """Convert 1-D numeric or boolean `values`. `validity` is the bitmap of the non-null cells."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffers = [validity, pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_cells(cells: Sequence[Any]) -> pa.Array:
    """Convert the Python values `cells` to one array. Without a common type, they become text."""
    types = set(map(type, cells))
    validity = None
    if not (types <= _NUMBER_TYPES or types in ({str}, {list})):
        cells = _convert_to_common_type([normalize_cell(cell) for cell in cells])
        is_valid = np.array([cell is not None for cell in cells], bool)
        validity = from_numbers(is_valid).buffers()[1]
        types = get_value_types(cells)
        placeholder = next(iter(types), int)()
        cells = [placeholder if cell is None else cell for cell in cells]
    if not types:
        return pa.nulls(len(cells))
    if types <= _NUMBER_TYPES:
        values = np.array(cells, float if float in types else None)
        if float in types or values.dtype.kind in "biu":
            return from_numbers(values, validity)
        cells = list(map(str, cells))  # integers that exceed 64 bits
    if types == {list}:
        child = _from_float_lists(cells) or from_cells(list(chain.from_iterable(cells)))
        list_type = pa.large_list(child.type)
        buffers = [validity, _compute_offsets(cells)]
        return pa.Array.from_buffers(list_type, len(cells), buffers, children=[child])
    if types == {bytes}:
        data_type, data = pa.large_binary(), b"".join(cells)
    else:
        data_type, data = pa.large_string(), "".join(cells).encode()
        if not data.isascii():  # the offsets count bytes
            cells = list(map(str.encode, cells))
    buffers = [validity, _compute_offsets(cells), pa.py_buffer(data)]
    return pa.Array.from_buffers(data_type, len(cells), buffers)


def _compute_offsets(cells: Sequence[Sized]) -> pa.Buffer:
    lengths = np.fromiter(chain([0], map(len, cells)), np.int64, len(cells) + 1)
    return pa.py_buffer(lengths.cumsum())


def _from_float_lists(cells: Sequence[list[Any]]) -> pa.Array | None:
    """Concatenate `cells` without checking each value's type. Return None unless all are floats."""
    if float in map(type, cells[0][:1]):
        with suppress(ValueError, TypeError, OverflowError):
            return from_numbers(np.fromiter(chain.from_iterable(cells), np.float64))
    return None


def normalize_cell(cell: Any) -> Any:
    """Convert `cell` to None, str, bytes, list, bool, int or float."""
    if is_missing(cell):
        return None
    if type(cell) in (str, bytes, list, bool, int, float):
        return cell
    cell = convert_tensor(cell)
    if isinstance(cell, np.floating):
        return float(str(cell))
    if isinstance(cell, np.timedelta64):  # a subclass of `np.number`
        return None if np.isnat(cell) else str(cell.astype("m8[us]").item())
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, np.ndarray | np.number | np.bool_):
        return cell.tolist()
    if isinstance(cell, Decimal):
        return int(cell) if cell.as_tuple().exponent == 0 else float(cell)
    if isinstance(cell, tuple | set | frozenset):
        return list(cell) if isinstance(cell, tuple) else sorted(cell, key=str)
    return cell.isoformat() if isinstance(cell, date) else _format_cell(cell)


def _format_cell(cell: object) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def get_value_types(cells: Sequence[Any]) -> set[type]:
    """Return the types of the `cells` that are not None."""
    return set(map(type, cells)) - {type(None)}


def _has_mixed_types(cells: Sequence[Any]) -> bool:
    types = get_value_types(cells)
    return len(types) > 1 and not types <= _NUMBER_TYPES


def _convert_to_common_type(cells: list[Any]) -> list[Any]:
    """Give `cells` one type, text if no other. Among numbers, "n/a" is None and "2.5" is 2.5."""

    def parse_text(text: str) -> int | float | str | None:
        value = None if is_numeric_identifier(text) else parse_number(text)
        return text if value is None and text.strip().lower() not in MISSING_MARKERS else value

    if not _has_mixed_types(cells):
        return cells
    parsed = [parse_text(cell) if isinstance(cell, str) else cell for cell in cells]
    if not _has_mixed_types(parsed):
        return parsed
    return [None if cell is None else _format_cell(cell) for cell in cells]


def build_table(loaders: Sequence[tuple[str, ColumnLoader]], row_count: int) -> pa.Table:
    """Build a table from `loaders`: each column's name, and a function that returns its array.

    A column whose loader fails becomes `row_count` nulls, and `get_column_error` returns the
    reason. The error is thus raised only by a caller that uses the column.
    """
    fields, columns = [], []
    for name, load_column in loaders:
        try:
            column, metadata = load_column(), None
        except (*CONVERSION_ERRORS, OSError) as error:
            column, metadata = pa.nulls(row_count), {_ERROR_KEY: str(error)}
        fields.append(pa.field(name, column.type, metadata=metadata))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def get_column_error(field: pa.Field) -> str | None:
    """Return why `build_table` could not load the column of `field`, or None."""
    message: bytes | None = (field.metadata or {}).get(_ERROR_KEY)
    return None if message is None else message.decode()


def validate_columns(table: pa.Table, source: object) -> None:
    """Raise for the first column of `table` that failed to load. `source` names the table."""
    for field in table.schema:
        if (error := get_column_error(field)) is not None:
            raise InputError(f"{source}: column {field.name!r} cannot be read: {error}")


def transpose_records(
    records: Sequence[Mapping[Any, Any]], names: Sequence[str] | None = None
) -> NamedColumns:
    """Return the columns `names` of `records`, or a column for each of their keys."""
    names = names or list(dict.fromkeys(chain.from_iterable(records)))
    return [(str(name), [record.get(name) for record in records]) for name in names]


def flatten_record(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return `record` with the fields of its nested dicts at the top level, under dotted names."""
    if dict not in map(type, record.values()):
        return record
    fields: dict[Any, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            fields |= {f"{key}.{name}": leaf for name, leaf in flatten_record(value).items()}
        else:
            fields[key] = value
    return fields


def from_column(values: Any) -> ArrowColumn:
    """Convert `values`: a column of pandas, Polars or Arrow, an array, a tensor or a list."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    values = convert_tensor(values)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        array = np.asarray(values)
        if array.ndim == 1:
            return from_numbers(array)
        return pa.FixedSizeListArray.from_arrays(from_numbers(array.ravel()), array[0].size)
    if getattr(dtype, "kind", "") == "c":
        raise InputError(f"a table's numbers must be real, but a column's type is {dtype}")
    if hasattr(values, "iloc"):
        with suppress(pa.ArrowException, OverflowError):  # its objects are of several types
            return pa.array(values, from_pandas=True)
    return from_cells(list(values))


def from_columns(columns: NamedColumns) -> pa.Table:
    """Convert `columns`. See `build_table` for those that cannot be converted."""
    loaders = [(name, partial(from_column, values)) for name, values in columns]
    return build_table(loaders, len(columns[0][1]) if columns else 0)


def from_table(table: Any) -> pa.Table:
    """Convert `table`, which is any that `split_columns` takes."""
    return flatten_structs(from_columns(split_columns(table)))


def split_columns(table: Any) -> NamedColumns:
    """Return the columns of a data frame, Arrow table, dataset, dict of columns or list of dicts.

    A dict of scalars is one record.
    """
    if hasattr(table, "with_format"):  # only this applies a dataset's shuffles and filters
        table = table.with_format("arrow")[:]
    if isinstance(table, Mapping) and _is_record(table):
        return transpose_records([flatten_record(table)])
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        return _list_columns(table)
    if hasattr(table, "iter_columns"):  # Polars
        return [(column.name, column) for column in table.iter_columns()]
    if isinstance(table, Sequence):
        return transpose_records(list(map(flatten_record, table)))
    if not isinstance(table, pa.Table):
        table = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
    return list(zip(table.column_names, table.columns, strict=True))


def _is_record(table: Mapping[Any, Any]) -> bool:
    """Return whether `table` has scalars, and otherwise only nested records."""
    values = [value for value in table.values() if not isinstance(value, Mapping)]
    return bool(values) and all(map(_is_scalar_cell, values))


def _is_scalar_cell(value: object) -> bool:
    return is_scalar(value) and not isinstance(value, pa.Array | pa.ChunkedArray)


def _list_columns(table: Any) -> NamedColumns:
    """Return the `(name, values)` pairs of `table.items()`, which must be equally long."""
    columns = []
    for name, values in table.items():
        if _is_scalar_cell(values) or isinstance(values, Mapping | Set):
            raise InputError(
                f"column {name!r} must be a sequence with one value per row, but is the "
                f"{type(values).__name__} {values!r:.40}: for one record, pass [record]"
            )
        columns.append((str(name), values if hasattr(values, "__len__") else list(values)))
    row_counts = {len(values) for _, values in columns}
    if len(row_counts) > 1:
        lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in columns)
        raise InputError(f"a table's columns must be equally long, but {lengths:.200}")
    return columns


def from_batch(batch: pa.RecordBatch) -> pa.Table:
    """Convert `batch` to a table without struct columns."""
    return flatten_structs(pa.Table.from_batches([batch]))


def flatten_structs(table: pa.Table) -> pa.Table:
    """Return `table` with each field of a struct as a separate column, under a dotted name."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def unwrap_column(column: ArrowColumn) -> pa.Array:
    """Return `column` as one array, without dictionary encoding or an extension type."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def is_number(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a float, integer, boolean or decimal type."""
    return bool(
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def to_cells(column: ArrowColumn) -> Array:
    """Convert `column` to a 1-D array: numeric if possible, else objects with None for null."""
    column = unwrap_column(column)
    data_type = column.type
    if pa.types.is_timestamp(data_type):
        timestamps = _read_buffer(column, np.int64).astype(f"M8[{data_type.unit}]")
        cells = to_datetime_objects(timestamps, bool(data_type.tz))
    elif pa.types.is_date(data_type):
        cells = to_datetime_objects(
            _read_buffer(column.cast(pa.date32()), np.int32).astype("M8[D]")
        )
    elif pa.types.is_floating(data_type):
        cells = widen_floats(_read_buffer(column, data_type.to_pandas_dtype()))
    elif pa.types.is_integer(data_type):
        cells = _read_buffer(column, data_type.to_pandas_dtype())
    else:
        return to_object_array(_to_python_values(column))
    if column.null_count:
        cells = cells.astype(object)
        cells[column.is_null().to_pylist()] = None
    return cells


def _to_python_values(column: pa.Array) -> list[Any]:
    """Convert `column`. Times of day and UUIDs become text, and decimals become numbers."""
    if pa.types.is_time(column.type):
        column = column.cast(pa.string())
    values: list[Any] = column.to_pylist()
    if pa.types.is_decimal(column.type):
        return list(map(normalize_cell, values))
    if column.type == _UUID_TYPE:
        return [value and str(UUID(bytes=value)) for value in values]
    return values


def _read_buffer(column: pa.Array, dtype: DTypeLike) -> Array:
    values: Array = np.frombuffer(column.buffers()[1] or b"", dtype, column.offset + len(column))
    return values[column.offset :]


def count_bytes(text: pa.Array) -> Array:
    """Return the int64 length of each cell of the `large_string` array `text`, and 0 for null."""
    lengths = np.diff(np.frombuffer(text.buffers()[1], np.int64, text.offset + len(text) + 1))
    lengths = lengths[text.offset :]
    return lengths * to_vector(text.is_valid(), np.uint8) if text.null_count else lengths


def to_vector(column: ArrowColumn, dtype: DTypeLike = np.float64) -> Array:
    """Convert a numeric or boolean `column` to a 1-D `dtype` array, with NaN for null."""
    return to_matrix(pa.table([column], [""]), dtype)[:, 0]


def to_matrix(table: pa.Table, dtype: DTypeLike = np.float64) -> Array:
    """Convert a numeric `table` to a (row_count, column_count) `dtype` array, with NaN for null."""
    data_type = pa.from_numpy_dtype(dtype)
    if set(table.schema.types) != {data_type}:
        columns = [column.cast(data_type, safe=False) for column in table.columns]
        table = pa.table(columns, table.schema.names)
    matrix = np.empty(table.shape, dtype)
    start = 0
    for batch in filter(len, table.to_batches()):
        tensor = batch.to_tensor(null_to_nan=True, row_major=False)
        matrix[start : start + len(batch)] = tensor.to_numpy()
        start += len(batch)
    return matrix
