"""The rows of a table of records as its source holds them, with every column."""

from functools import partial

import numpy as np
import pyarrow as pa

from fusedindex.errors import InputError
from fusedindex.io import arrow
from fusedindex.io.cell_dictionary import CellDictionary
from fusedindex.io.options import find_name_indices
from fusedindex.io.partitioned_rows import PartitionedRows, concatenate_rows
from fusedindex.io.paths import translate_read_errors
from fusedindex.io.record_table import RecordTable
from fusedindex.io.table_spans import TableSpan

_UNNAMED_ROW_INDEX = "__index_level_0__"


def read_original_rows(table: RecordTable) -> PartitionedRows:
    """Return all the columns of the source of `table`, including the ignored ones.

    A file may be read again. Raises `InputError` if its records are no longer those of `table`.
    """
    _validate_unchanged(table)
    read_span = partial(_read_span, first_shard_names=table.source.names)
    parts = table.executor.submit_all(read_span, table.split.spans)
    return concatenate_rows([PartitionedRows(table.executor, parts, table.boundaries)])


def _read_span(span: TableSpan, first_shard_names: list[str]) -> pa.Table:
    """Return the rows of `span`, with the column names spelled as in the first shard."""
    shard = span.shard
    arrow.validate_columns(shard.head, shard.path)
    with translate_read_errors(shard.path):
        if shard.read_original:
            data = shard.read_original()[span.start : span.stop]
        else:
            batches = span.iter_batches(range(shard.head.num_columns))
            data = pa.concat_tables(batches).rename_columns(shard.head.column_names)
    arrow.validate_columns(data, shard.path)
    columns = [
        column.cast(pa.large_string()) if column.type == pa.string_view() else column
        for column in data.columns
    ]

    names = [*data.column_names, *shard.virtual_columns]
    if names != first_shard_names:
        positions = find_name_indices(names, first_shard_names)
        for name, position in zip(first_shard_names, positions, strict=True):
            if position >= 0:
                names[position] = name
    columns_by_name = dict(zip(names, columns, strict=False))
    for name, values in shard.virtual_columns.items():
        if isinstance(values, str):
            columns_by_name[name] = arrow.from_cells([values] * len(data))
        elif name != _UNNAMED_ROW_INDEX or values != range(len(values)):
            columns_by_name[name] = arrow.from_numbers(np.array(span.get_virtual_values(name)))
    return pa.table(columns_by_name)


def _validate_unchanged(table: RecordTable) -> None:
    """Raise `InputError` unless the source still has the cells that `table` was read from."""
    source = table.source
    expected_columns = [*table.columns, *filter(None, [table.key])]
    fields = [source.fields[source.names.index(column.name)] for column in expected_columns]
    for expected, current in zip(expected_columns, table.split.read_columns(fields), strict=True):
        if any(expected.map_parts(_is_changed, current.parts)):
            raise InputError(
                f"{source.path} has changed since it was read, in column {expected.name!r}: "
                "link it again"
            )


def _is_changed(expected: CellDictionary, current: CellDictionary) -> bool:
    if len(current) != len(expected):
        return True
    if expected.is_text and current.is_text:
        return not expected.take_text().equals(current.take_text())
    # Binary cells were decoded, and lists with NaN never compare as equal.
    if {bytes, list} & current.get_cell_types():
        return False
    expected_cells = expected.take_cells()
    is_missing = expected_cells != expected_cells
    return bool(((current.take_cells() != expected_cells) & ~is_missing).any())
