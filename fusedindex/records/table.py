"""`Records`: the rows of a table as features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.io.cell_dictionary import PartitionedColumn
from fusedindex.io.options import (
    ColumnRoles,
    ColumnSpec,
    IndexSchema,
    ReadOptions,
    fold_name,
    get_excluded_columns,
    is_covered,
    list_columns,
)
from fusedindex.io.original_rows import read_original_rows
from fusedindex.io.partitioned_rows import PartitionedRows
from fusedindex.io.partitions import LOCAL_EXECUTOR, Executor
from fusedindex.io.paths import ArrowTableLike, DataFrameLike
from fusedindex.io.record_table import RecordTable, compute_row_hashes, read_record_table
from fusedindex.records.normalized_table import NormalizedTable
from fusedindex.records.record_rows import build_record, select_names
from fusedindex.records.text import RECORD_FEATURE, RecordText, build_description
from fusedindex.types import Array


class IndexLike(Protocol):
    """A `FusedIndex`, which this module cannot import without a cycle."""

    def info(self) -> Mapping[str, Any]: ...


type TableSource = (
    str
    | PathLike[str]
    | DataFrameLike
    | ArrowTableLike
    | Mapping[str, object]
    | Sequence[Mapping[str, object]]
)


class Records(Mapping[str, Any]):
    """The features of a table: a path, a data frame, an Arrow table, a dict or a list of dicts.

    Its text, numbers and dates make the feature "record", and each column of vectors another.

    id_column: the column of ids, by default one that is named like ids.
    metadata_columns: columns that are stored but not compared.
    ignore_columns: columns that are neither compared nor stored.
    keep_columns: columns that are compared even if they look like row numbers, keys or timestamps.
    header, decimal, day_first, encoding: as for `read_features`.
    like: the index that the records are for, whose id column and ignored columns then apply.

    The attribute `ids` is None without an id column. `metadata` holds the other columns, which
    `add` stores unless it is given others. `count` is the number of records. `plain` maps each
    column but the `metadata_columns` to its normalized text, as an Arrow array.
    """

    def __init__(
        self,
        table: TableSource,
        *,
        id_column: ColumnSpec | None = None,
        metadata_columns: Sequence[ColumnSpec] = (),
        ignore_columns: Sequence[ColumnSpec] = (),
        keep_columns: Sequence[ColumnSpec] = (),
        header: bool | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        encoding: str = "utf-8",
        like: IndexLike | None = None,
    ) -> None:
        [whole_table] = _read_tables(
            [table],
            id_column=id_column,
            metadata_columns=metadata_columns,
            ignore_columns=ignore_columns,
            keep_columns=keep_columns,
            header=header,
            decimal=decimal,
            day_first=day_first,
            encoding=encoding,
            like=like,
        )
        self._load_table(whole_table)

    @classmethod
    def from_tables(cls, tables: Sequence[TableSource], **options: Any) -> list[Self]:
        """Read each of `tables` with the constructor's `options`.

        Each of the `ignore_columns` and `metadata_columns` needs to be in only one of them. With
        the option `source_column`, an id may repeat under different values of that column.
        """
        return list(map(cls._from_whole_table, _read_tables(tables, **options)))

    @classmethod
    def _from_whole_table(cls, table: RecordTable) -> Self:
        records = cls.__new__(cls)
        records._load_table(table)
        return records

    def _load_table(self, table: RecordTable) -> None:
        options = table.options
        self.whole_table = table
        shards = [table.source, *table.source.other_shards]
        self.paths = [shard.path.absolute() for shard in shards if isinstance(shard.path, Path)]
        self.ids = table.ids
        self.id_column = table.id_column
        self.count = table.row_count
        self.remarks = options.remarks
        self.excluded_columns = table.excluded
        self.plain = NormalizedTable(table)

        forced_columns = set(map(fold_name, options.roles.keep))
        informative_columns = [
            name
            for name in self.plain
            if fold_name(name) in forced_columns or not self.plain.is_bookkeeping(name)
        ]
        # These are the roles for a new index. An existing one applies its own.
        self.compared_columns = informative_columns or list(self.plain)
        bookkeeping = [name for name in self.plain if name not in self.compared_columns]
        self.uncompared_columns = [*table.uncompared, *bookkeeping]
        is_for_new_index = not options.index_schema.widths
        if is_for_new_index:
            for name in bookkeeping:
                options.add_remark(
                    f"column {name!r} looks like row numbers, keys or timestamps, so is not "
                    "compared: see --keep-column"
                )

    def apply_column_roles(self, layout: Mapping[str, Any]) -> Self:
        """Return these records as an index with this `layout` takes them.

        The columns that it ignores are dropped, and those that it stores do not give the ids.
        Ambiguous dates have the order of day and month that its own had.
        """
        roles = _get_saved_roles(layout)
        fields = layout.get("described", {}).get("fields", ())
        roles = replace(roles, metadata=[*roles.metadata, *chain.from_iterable(fields)])
        records = self._with_table(
            self.whole_table.apply_roles(get_excluded_columns(layout), roles)
        )
        return records.resolve_day_order(layout.get("described", {}).get("day_first"))

    @property
    def day_first(self) -> bool | None:
        """The order of day and month that was given or that the dates show, if there is one."""
        if (day_first := self.whole_table.options.day_first) is not None:
            return day_first
        counts = self.plain.date_counts
        surplus = counts["day_first"] - counts["month_first"]
        return surplus > 0 if surplus else None

    @property
    def has_ambiguous_dates(self) -> bool:
        return self.day_first is None and self.plain.date_counts["ambiguous"] > 0

    def resolve_day_order(self, day_first: bool | None) -> Self:
        """Return these records read with `day_first`, if their dates could be in either order."""
        if day_first is None or not self.has_ambiguous_dates:
            return self
        options = replace(self.whole_table.options, day_first=day_first)
        return self._with_table(replace(self.whole_table, options=options))

    def exclude_from_ids(self, columns: Sequence[str]) -> Self:
        """Return these records without ids, if those were guessed to be in one of `columns`."""
        return self._with_table(self.whole_table.apply_roles((), ColumnRoles(metadata=columns)))

    def _with_table(self, table: RecordTable) -> Self:
        return self if table is self.whole_table else self._from_whole_table(table)

    @property
    def column_names(self) -> list[str]:
        """The names of the `metadata`."""
        return [column.name for column in self.whole_table.columns]

    @cached_property
    def ids_or_rows(self) -> Array:
        """The `ids`, or without any the row numbers from 0."""
        return np.arange(self.count) if self.ids is None else self.ids

    @cached_property
    def metadata(self) -> dict[str, Array]:
        return self.whole_table.convert_metadata(self._kinds)

    @property
    def _kinds(self) -> Mapping[str, Any]:
        return self.whole_table.options.index_schema.metadata_types

    def convert_metadata(self, kinds: Mapping[str, Any]) -> dict[str, Array]:
        """Return the metadata for an index whose columns have these `kinds`."""
        return self.metadata if kinds == self._kinds else self.whole_table.convert_metadata(kinds)

    def compute_row_hashes(self) -> list[str]:
        """Return a hash of each row as its source holds it, whatever roles its columns have."""
        return compute_row_hashes(self.whole_table.split)

    def get_record(self, row: int) -> dict[str, Any]:
        """Return `row` as a dict, which begins with its id, or else with its number as "#"."""
        values = self.whole_table.read_values(row)
        return build_record(self.id_column, self.ids_or_rows.item(row), values)

    def get_cells(self, row: int) -> dict[str, Any]:
        """Return the `metadata` of `row` as the source has it."""
        return self.whole_table.read_cells(row)

    def read_columns(self, names: Sequence[str]) -> list[PartitionedColumn]:
        """Return the typed values of each column that has one of `names`, in any letter case."""
        table = self.whole_table
        columns = {column.name: column for column in [*table.columns, *filter(None, [table.key])]}
        selected = select_names(list(columns), names)
        return [table.convert_values(columns[name].with_cache()) for name in selected]

    def read_original_rows(self) -> PartitionedRows:
        """Return all the columns of the source, including the ignored ones."""
        return read_original_rows(self.whole_table)

    @cached_property
    def _features(self) -> dict[str, Any]:
        fields = [[name] for name in self.compared_columns]
        weights = list(map(self.plain.estimate_distinctness, self.compared_columns))
        description = build_description(fields, weights, self.uncompared_columns, self.id_column)
        description = add_day_order(description, [self])
        return {
            **self.whole_table.vectors,
            RECORD_FEATURE: RecordText.from_table(self, description),
        }

    def __getitem__(self, name: str) -> Any:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.whole_table.vectors, RECORD_FEATURE]))  # joins no text

    def __len__(self) -> int:
        """Return the number of features, as for any mapping. There are `count` records."""
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<Records: {self.count:,} of {', '.join(self.plain)}>"


def find_common_day_order(tables: Sequence[Records]) -> bool | None:
    """Return the `day_first` of those of `tables` that have one, unless they differ."""
    orders = {table.day_first for table in tables} - {None}
    return orders.pop() if len(orders) == 1 else None


def add_day_order(description: Description, tables: Sequence[Records]) -> Description:
    """Return `description` with any common order of day and month, for later records."""
    day_first = find_common_day_order(tables)
    return description if day_first is None else {**description, "day_first": day_first}


def _get_saved_roles(layout: Mapping[str, Any]) -> ColumnRoles:
    """Return the id column of an index of records, and the columns that it only stores."""
    description = layout.get("described", {})
    return ColumnRoles(id=description.get("id_column"), metadata=description.get("ignored", ()))


def _read_tables(
    sources: Sequence[TableSource],
    *,
    id_column: ColumnSpec | None = None,
    metadata_columns: Sequence[ColumnSpec] = (),
    ignore_columns: Sequence[ColumnSpec] = (),
    keep_columns: Sequence[ColumnSpec] = (),
    source_column: str | None = None,
    like: IndexLike | None = None,
    executor: Executor = LOCAL_EXECUTOR,
    **text_options: Any,
) -> list[RecordTable]:
    """Read `sources`. Raise `InputError` for an ignored or metadata column that none has."""
    roles = ColumnRoles(
        id=None if id_column is None else str(id_column),
        metadata=list_columns(metadata_columns),
        ignore=list_columns(ignore_columns),
        keep=list_columns(keep_columns),
    )
    built = IndexSchema()
    if like is not None:
        info = like.info()
        source_column = source_column or info["layout"].get("sources", {}).get("column")
        built = IndexSchema(
            widths=info["features"],
            roles=_get_saved_roles(info["layout"]),
            metadata_types=info["columns"],
            excluded=get_excluded_columns(info["layout"]),
        )
    options = ReadOptions(roles, built, **text_options)
    tables = [
        read_record_table(source, replace(options, remarks=[]), source_column, executor)
        for source in sources
    ]
    for column in (*roles.ignore, *roles.metadata):
        if column not in options.found_columns and not is_covered(column, built.excluded):
            paths = " or ".join(str(table.source.path) for table in tables)
            raise InputError(f"{paths} has no column {column!r}")
    return tables
