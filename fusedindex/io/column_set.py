"""Labels, pairs, ids or metadata as columns in memory, from a table or from a file of arrays."""

from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fusedindex.errors import InputError
from fusedindex.io.array_roles import read_array_columns
from fusedindex.io.columns import InputColumn
from fusedindex.io.options import (
    BARE_VALUE_COLUMN,
    LABEL_NAMES,
    FileRole,
    ReadOptions,
    TableHints,
    fold_name,
    format_names,
    is_header_cell,
    is_row_index_name,
)
from fusedindex.io.paths import (
    InputLocation,
    InputSpec,
    build_shard_mismatch_error,
    detect_format,
    locate_input,
)
from fusedindex.types import Array

if TYPE_CHECKING:
    from fusedindex.io.fields import Field
    from fusedindex.io.table import Table


@dataclass(frozen=True)
class ColumnSet:
    """Columns of equal length from one source."""

    path: Path | str
    columns: list[InputColumn]
    selected: list[InputColumn]  # those listed after the path, as in `PATH:A,B`
    has_header: bool = True  # if False, the column names are the positions
    format: str = "table"  # or the name of an array format

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def get_value_columns(self, key: InputColumn | None = None) -> list[InputColumn]:
        """Return the selected columns, or else all but the id column `key` and a row index."""
        if self.selected:
            return self.selected
        if "" in self.names[1:]:
            raise InputError(f"{self.path}: the header leaves a column without a name")
        columns = [column for column in self.columns if column is not key]
        return [column for column in columns if not is_row_index_name(column.name)] or columns

    def build_ambiguity_error(self, role: str, example: str = "COLUMN") -> InputError:
        """Return the error that asks which columns have `role`. `example` is a selection."""
        return InputError(
            f"{self.path} has the columns {format_names(self.names)}: "
            f"say which hold the {role}, as {self.path}:{example}"
        )


def read_column_set(
    spec: InputSpec,
    role: FileRole,
    options: ReadOptions,
    n_items: int | None = None,
    ids: Array | Container[object] | None = None,
) -> ColumnSet:
    """Read the columns of `spec` that may have `role`.

    `n_items` and `ids` describe the annotated items, if they are known, and help detect a header.
    """
    target = locate_input(spec)
    if target.is_tabular:
        from fusedindex.io.table_loader import open_table  # arrays do not need Arrow

        row_count = n_items if len(target.paths) == 1 else None
        table = open_table(target, options, TableHints(role, target.member, row_count, ids))
        column_set = _read_table_columns(table, target, role, options)
    else:
        column_set = _read_array_columns(target, role)
    if not column_set.columns or not len(column_set):
        raise InputError(f"{column_set.path} holds no {role}")
    return column_set


def _read_table_columns(
    table: Table, target: InputLocation, role: FileRole, options: ReadOptions
) -> ColumnSet:
    selected = [
        table.fields[position] for position in options.find_member_positions(table, target.member)
    ]
    label_names = (*LABEL_NAMES, BARE_VALUE_COLUMN) if role == "labels" else ()

    def is_needed(field: Field) -> bool:
        if field in selected:
            return True
        # Vectors and tokens are loaded only if they are the labels.
        if field.is_multivalued and fold_name(field.name) not in label_names:
            return False
        is_unused = bool(selected) or options.is_excluded(field.name)
        return not is_unused or _can_hold_ids_or_labels(field, table)

    fields = list(filter(is_needed, table.fields))
    if role == "metadata":
        options.mark_ignored_as_found(table.names)
    columns, _ = table.read_fields(fields)
    if role == "metadata" and not table.has_header:
        columns = [replace(column, name=target.stem) for column in columns[:1]]
    selected_columns = [columns[fields.index(field)] for field in selected]
    return ColumnSet(table.path, columns, selected_columns, table.has_header)


def _can_hold_ids_or_labels(field: Field, table: Table) -> bool:
    if not all(field.name in shard.names for shard in table.other_shards):
        return False
    has_known_name = is_header_cell(field.name) or is_row_index_name(field.name)
    return has_known_name or field.kind != "other"


def _read_array_columns(target: InputLocation, role: FileRole) -> ColumnSet:
    shards = [read_array_columns(path, target.member, role) for path in target.paths]
    first_path, first = target.paths[0], shards[0]
    for path, shard in zip(target.paths, shards, strict=True):
        if len(shard) != len(first) or (len(first) > 1 and list(shard) != list(first)):
            raise build_shard_mismatch_error(first_path, first, path, shard)
    shards_by_column = zip(*(shard.values() for shard in shards), strict=True)
    columns = list(map(InputColumn.concatenate_shards, shards_by_column))
    return ColumnSet(first_path, columns, [], format=detect_format(target.paths[-1]))
