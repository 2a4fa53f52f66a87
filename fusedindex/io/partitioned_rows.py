"""An Arrow table in partitions, which is collected or else written one partition at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from math import isqrt
from operator import attrgetter
from typing import Self

import numpy as np
import pyarrow as pa

from fusedindex.io import arrow
from fusedindex.io.cell_text import list_exact_values, to_text_column
from fusedindex.io.partitions import LOCAL_EXECUTOR, Partitions, compute_boundaries
from fusedindex.types import Rows

_TEXT_TYPES = {pa.string(), pa.large_string()}

type _TargetTypes = dict[str, pa.DataType | None]  # None if the values are to be formatted as text


@dataclass(frozen=True, eq=False)
class PartitionedRows(Partitions):
    """Parts that are Arrow tables. After `concatenate_rows`, they have one schema."""

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        return cls(LOCAL_EXECUTOR, [table], compute_boundaries([len(table)]))

    @cached_property
    def column_names(self) -> list[str]:
        return list(self.executor.compute_all(attrgetter("column_names"), self.parts[:1])[0])

    def iter_tables(self) -> Iterator[pa.Table]:
        """Yield each part, fetched only when it is requested."""
        for part in self.parts:
            yield from self.executor.compute_all(lambda table: table, [part])

    def collect(self) -> pa.Table:
        return pa.concat_tables(self.iter_tables())

    def iter_selections(self, row_lists: Iterable[Rows]) -> Iterator[pa.Table]:
        """Yield a table for each of `row_lists`, which are ascending, disjoint and not empty.

        Each may have rows of every part. To avoid a call for each list and each part, the rows of
        several lists are first copied to fewer parts.
        """
        fan_in = isqrt(len(self.parts))
        for batch in batched(row_lists, fan_in, strict=False):
            batch_rows = np.sort(np.concatenate(batch))
            selection = self._select_rows(batch_rows, fan_in)
            for rows in batch:
                yield pa.concat_tables(
                    selection.map_rows(_take_rows, batch_rows.searchsorted(rows))
                )

    def _select_rows(self, rows: Rows, fan_in: int) -> Partitions:
        """Return the ascending `rows`, in parts that each come from `fan_in` of these."""
        indices, part_rows = self.locate_rows(rows)
        pieces = self.executor.submit_all(_take_rows, [self.parts[i] for i in indices], part_rows)
        # Lists, since Dask takes a tuple for a task or a key.
        piece_lists = map(list, batched(pieces, fan_in, strict=False))
        row_counts = map(sum, batched(map(len, part_rows), fan_in, strict=False))
        parts = self.executor.submit_all(_combine_tables, piece_lists)
        return Partitions(self.executor, parts, compute_boundaries(list(row_counts)))


def _combine_tables(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).combine_chunks()


def _take_rows(table: pa.Table, rows: Rows) -> pa.Table:
    return table if len(rows) == len(table) else table.take(arrow.from_numbers(rows))


def concatenate_rows(tables: Sequence[PartitionedRows]) -> PartitionedRows:
    """Return the rows of `tables` under all their column names, with null where one lacks a column.

    A column becomes text if its types differ in more than their width.
    """
    partitions = Partitions.concatenate(tables)
    rows = PartitionedRows(partitions.executor, partitions.parts, partitions.boundaries)
    types_by_name: dict[str, set[pa.DataType]] = {}
    for schema in rows.map_parts(attrgetter("schema")):
        for field in schema:
            types_by_name.setdefault(field.name, set()).add(field.type)
    target_types = {
        name: _find_common_type(rows, name, types - {pa.null()})
        for name, types in types_by_name.items()
    }
    return rows.transform_parts(partial(_convert_table, target_types))


def _find_common_type(
    rows: PartitionedRows, name: str, types: set[pa.DataType]
) -> pa.DataType | None:
    """Return the type that holds all the values of column `name`, which has `types`, or None."""
    if len(types) <= 1:
        return next(iter(types), pa.null())
    if not (types <= _TEXT_TYPES or all(map(pa.types.is_integer, types))):
        return None
    schemas = [pa.schema([(name, data_type)]) for data_type in types]
    try:
        common_type = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        rows.map_parts(lambda table: len(_convert_table({name: common_type}, table)))
    except pa.ArrowException:  # no type holds both a uint64 and a negative integer
        return None
    return common_type


def _convert_table(target_types: _TargetTypes, table: pa.Table) -> pa.Table:
    columns = {}
    for name, data_type in target_types.items():
        if name not in table.column_names or table[name].type == pa.null():
            columns[name] = pa.nulls(len(table), data_type or pa.large_string())
        elif data_type is None:
            columns[name] = to_text_column(list_exact_values(table[name]))
        else:
            columns[name] = table[name].cast(data_type)
    return pa.table(columns)
