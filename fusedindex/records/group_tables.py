"""The user's rows with the group of each, and one merged row for each group."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fusedindex.conversion import widen_floats
from fusedindex.errors import PACKAGE_PREFIXES
from fusedindex.io import arrow
from fusedindex.io.cell_text import format_cell, list_exact_values, to_text_column
from fusedindex.io.options import fold_name
from fusedindex.io.partitioned_rows import PartitionedRows, concatenate_rows
from fusedindex.matching.labels import find_components, find_first_members
from fusedindex.records.cells import PLACEHOLDERS
from fusedindex.records.linked_tables import LinkedTables
from fusedindex.records.stacked_table import SOURCE_COLUMN, choose_added_name
from fusedindex.types import Bits, Floats, Rows


@dataclass(frozen=True, eq=False)
class GroupTable:
    """A table whose `parts` can be read once, and are fetched only then.

    added_columns: those after the columns of `parts`, for all the rows.
    """

    parts: Iterable[pa.Table]
    added_columns: pa.Table

    def __len__(self) -> int:
        return len(self.added_columns)

    def iter_tables(self) -> Iterator[pa.Table]:
        start = 0
        for part in self.parts:
            added = self.added_columns.slice(start, len(part))
            yield pa.table(part.columns + added.columns, part.column_names + added.column_names)
            start += len(part)

    def collect(self) -> pa.Table:
        return pa.concat_tables(self.iter_tables())


def find_oldest_rows(pairs: Rows, row_count: int) -> Rows:
    """Return, for each row, the first of the rows that the (n, 2) `pairs` connect it with."""
    return find_first_members(find_components(pairs, row_count))


def build_assigned_table(tables: LinkedTables, pairs: Rows, probabilities: Floats) -> GroupTable:
    """Return the result of `Links.assign_groups` for the linked (n, 2) `pairs` of rows."""
    best_probabilities = np.full(tables.row_count, np.nan)
    np.fmax.at(best_probabilities, pairs.ravel(), widen_floats(probabilities).repeat(2))
    validity = arrow.from_numbers(~np.isnan(best_probabilities)).buffers()[1]
    added_columns = {
        "group": _get_group_ids(tables, find_oldest_rows(pairs, tables.row_count)),
        "probability": arrow.from_numbers(best_probabilities, validity),
    }
    if tables.left_count:
        sides = (np.arange(tables.row_count) >= tables.left_count).astype(np.int8)
        names = arrow.from_cells(tables.get_side_names())
        added_columns[SOURCE_COLUMN] = names.take(arrow.from_numbers(sides))
    spec = tables.source_spec
    has_source_column = spec and not spec.is_generated and fold_name(spec.column) == SOURCE_COLUMN
    if tables.sources is not None and not has_source_column:
        added_columns[SOURCE_COLUMN] = to_text_column(tables.sources.tolist())
    original = _read_rows(tables)
    return GroupTable(original.iter_tables(), _name_columns(added_columns, original.column_names))


def build_merged_table(tables: LinkedTables, pairs: Rows) -> GroupTable:
    """Return the result of `Links.merge_groups` for the linked (n, 2) `pairs` of rows."""
    groups = find_oldest_rows(pairs, tables.row_count)
    oldest_rows, record_counts = np.unique(groups, return_counts=True)
    added_columns = {
        "group": _get_group_ids(tables, oldest_rows),
        "record_count": arrow.from_numbers(record_counts),
    }
    original = _read_rows(tables)
    # Each list has the groups whose oldest rows are in one partition.
    rows = groups.argsort(kind="stable")
    cuts = np.unique(groups[rows].searchsorted(original.boundaries))
    row_lists = list(map(np.sort, np.split(rows, cuts[1:-1])))
    key_lists = map(groups.take, row_lists)
    parts = map(_merge_rows, original.iter_selections(row_lists), key_lists, strict=True)
    return GroupTable(parts, _name_columns(added_columns, original.column_names))


def _merge_rows(table: pa.Table, group_keys: Rows) -> pa.Table:
    """Return one row for each of the `group_keys` of the rows of `table`, in ascending order."""
    _, oldest_rows, groups, record_counts = np.unique(
        group_keys, return_index=True, return_inverse=True, return_counts=True
    )
    grouped_rows = np.flatnonzero(record_counts[groups] > 1)
    columns = []
    for column in table.columns:
        codes, is_placeholder = _encode_values(column.take(arrow.from_numbers(grouped_rows)))
        filled_rows = grouped_rows[codes >= 0]
        modal_rows = filled_rows[
            _find_modes(groups[filled_rows], codes[codes >= 0], is_placeholder)
        ]
        selected_rows = oldest_rows.copy()
        selected_rows[groups[modal_rows]] = modal_rows
        columns.append(column.take(arrow.from_numbers(selected_rows)))
    return pa.table(columns, table.column_names)


def _read_rows(tables: LinkedTables) -> PartitionedRows:
    return concatenate_rows([side.read_original_rows() for side in tables.sides])


def _get_group_ids(tables: LinkedTables, rows: Rows) -> pa.Array:
    """Return the ids of `rows`, all as `source:id` if any id is in both tables."""
    if not tables.left_count and tables.left.ids_or_rows.dtype != object:
        return arrow.from_numbers(tables.left.ids_or_rows[rows])
    id_lists = [side.ids_or_rows.tolist() for side in tables.sides]
    if tables.left_count and not set(map(str, id_lists[0])).isdisjoint(map(str, id_lists[1])):
        id_lists = [
            [f"{name}:{id}" for id in ids]
            for name, ids in zip(tables.get_side_names(), id_lists, strict=True)
        ]
    all_ids = [id for ids in id_lists for id in ids]
    has_text = any(isinstance(ids[0], str) for ids in id_lists)
    column = to_text_column(all_ids) if has_text else arrow.from_cells(all_ids)
    return column.take(arrow.from_numbers(rows))


def _encode_values(column: pa.ChunkedArray) -> tuple[Rows, Bits]:
    """Return a code for each cell's value, -1 if it is empty, and the codes' placeholder mask."""
    texts = ["" if value == [] else format_cell(value) for value in list_exact_values(column)]
    code_by_text: dict[str, int] = {}
    codes = [
        code_by_text.setdefault(text, len(code_by_text)) if text.strip() else -1 for text in texts
    ]
    words = ("".join(filter(str.isalnum, text)).lower() for text in code_by_text)
    is_placeholder = [not word or word in PLACEHOLDERS for word in words]
    return np.array(codes, np.int64), np.array(is_placeholder, bool)


def _find_modes(groups: Rows, codes: Rows, is_placeholder: Bits) -> Rows:
    """Return, for each group, the first index of its most frequent code. Placeholders come last."""
    _, indices, counts = np.unique(groups << 32 | codes, return_index=True, return_counts=True)
    ranked_indices = indices[np.lexsort((indices, -counts, is_placeholder[codes[indices]]))]
    _, first_ranks = np.unique(groups[ranked_indices], return_index=True)
    return np.asarray(ranked_indices[first_ranks])


def _name_columns(columns: dict[str, pa.Array], existing_names: list[str]) -> pa.Table:
    """Return `columns`, each renamed if its name is among `existing_names` in any letter case."""
    renamed: dict[str, pa.Array] = {}
    for name, column in columns.items():
        unique_name = choose_added_name(name, [*existing_names, *renamed])
        if unique_name != name:
            warnings.warn(
                f"the table has its own column {name!r}, so the added one is {unique_name!r}",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        renamed[unique_name] = column
    return pa.table(renamed)
