"""Choosing id columns, and joining the rows of several feature files by id or by position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn, is_blank
from fusedindex.io.conversion import parse_class_labels
from fusedindex.io.id_columns import (
    find_ids,
    format_ids,
    match_ids,
    parse_row_indices,
    parse_unique_ids,
    try_parse_unique_ids,
)
from fusedindex.io.options import (
    ID_NAMES,
    ReadOptions,
    find_name_index,
    fold_name,
    is_id_name,
    is_position,
    is_row_index_name,
    rank_id_names,
)
from fusedindex.io.parsing import is_number
from fusedindex.io.parts import InputPart
from fusedindex.types import Array, Rows

_MISSING_HINT = "pass --allow-missing to accept items that lack a feature"


@dataclass(frozen=True)
class JoinedItems:
    """The items after a join, in order."""

    item_count: int
    ids: Array | None = None
    id_name: str | None = None  # the name of the column that the ids came from
    is_reordered: bool = (
        False  # whether the files' orders differ, so that row numbers are ambiguous
    )
    has_annotation_ids: bool = False  # whether the ids came from a label or metadata file


def choose_id_column(columns: Sequence[InputColumn]) -> InputColumn | None:
    """Return the first of `columns` that is named `id` or has valid ids, or else the first."""
    if len(columns) > 1:
        for column in columns:
            if is_id_name(column.name) or try_parse_unique_ids(column) is not None:
                return column
    return columns[0] if columns else None


def is_default_row_index(column: InputColumn) -> bool:
    """Return whether `column` is a saved row index with the values 0, 1, 2 and so on."""
    if not is_row_index_name(column.name):
        return False
    return np.array_equal(parse_row_indices(column), np.arange(len(column)))


def find_join_column(
    columns: Sequence[InputColumn], ids: Array | None, id_name: str
) -> InputColumn | None:
    """Return the one of `columns` that holds `ids`: by `id_name`, or else by its values."""
    is_row_index = is_row_index_name(id_name)
    candidates = ID_NAMES if is_row_index or is_position(id_name) else (id_name, *ID_NAMES)
    position = find_name_index([column.name for column in columns], candidates)
    if position is not None:
        return columns[position]
    if ids is None:
        return None
    for column in columns:
        # Any integer column may overlap numeric ids by coincidence, so it needs more evidence.
        if ids.dtype != object or is_number(ids[0]):
            is_plausible = column is columns[0] or rank_id_names([column.name])
            if not is_plausible or (is_default_row_index(column) and not is_row_index):
                continue
        if column.has_only_scalars:
            item_indices = find_ids(ids, column)
            match_count = len(np.unique(item_indices[item_indices >= 0]))
            if 2 * match_count > min(len(column), len(ids)):
                return column
    return None


def join_parts(
    parts: Sequence[InputPart],
    explicit_ids: InputColumn | None,
    options: ReadOptions,
    allow_missing: bool,
) -> tuple[JoinedItems, list[Rows]]:
    """Return the items and, for each of `parts`, the row of each item, or -1.

    `explicit_ids` holds the ids of the parts that have no id column.
    """
    id_columns = _resolve_id_columns(parts, options, has_explicit_ids=explicit_ids is not None)
    primary = explicit_ids or next(filter(None, id_columns), None)
    positional = [part for part, column in zip(parts, id_columns, strict=True) if column is None]
    row_count = len(primary or parts[0])
    for part in positional:
        if len(part) != row_count:
            reference = primary.locate_row(0).rpartition(",")[0] if primary else parts[0].path
            raise InputError(
                f"{part.path} has {len(part):,} rows, but {reference} has {row_count:,}"
            )
    identity = np.arange(row_count)
    if primary is None:
        return JoinedItems(row_count), [identity] * len(parts)

    ids = parse_unique_ids(primary)
    part_items = []  # for each part, the item index of each row
    is_reordered = False
    for part, column in zip(parts, id_columns, strict=True):
        item_indices = identity
        if column is not None and column is not primary:
            ids, item_indices = _extend_ids(ids, column, allow_missing)
            if not explicit_ids and not np.array_equal(item_indices, identity):
                if positional:
                    raise InputError(
                        f"{part.path} lists its ids differently from an earlier file, so the "
                        f"order of {positional[0].path} is ambiguous: give its ids with --ids"
                    )
                is_reordered = True
        part_items.append(item_indices)

    part_rows = []
    for part, item_indices in zip(parts, part_items, strict=True):
        rows = invert_row_mapping(item_indices, len(ids))
        if rows.min() < 0 and not allow_missing:
            missing_id = ids.item(rows.argmin())
            raise InputError(f"{part.path} lacks the id {missing_id!r:.60}: {_MISSING_HINT}")
        part_rows.append(rows)
    return JoinedItems(len(ids), ids, primary.name, is_reordered), part_rows


def invert_row_mapping(item_indices: Rows, item_count: int) -> Rows:
    """Return the row of each item, or -1, given the item index of each row, or -1."""
    rows = np.full(item_count, -1)
    has_item = item_indices >= 0
    rows[item_indices[has_item]] = np.flatnonzero(has_item)
    return rows


def _extend_ids(ids: Array, column: InputColumn, allow_missing: bool) -> tuple[Array, Rows]:
    """Return `ids` with the new ids of `column` appended, and the item index of each row."""
    column_ids = parse_unique_ids(column)
    item_indices = match_ids(ids, replace(column, values=column_ids))
    new_rows = np.flatnonzero(item_indices < 0)
    if len(new_rows):
        if not allow_missing:
            raise column.build_error(new_rows[0], f"an earlier file lacks that id: {_MISSING_HINT}")
        item_indices[new_rows] = len(ids) + np.arange(len(new_rows))
        ids = np.concatenate([ids, column_ids[new_rows]])
        if ids.dtype == object:
            ids = format_ids(ids)
    return ids, item_indices


def _resolve_id_columns(
    parts: Sequence[InputPart], options: ReadOptions, has_explicit_ids: bool
) -> list[InputColumn | None]:
    """Return the id column of each of `parts`, or None where rows are matched by position.

    An inferred column whose values are not valid ids is used only to check the row order.
    """
    id_columns = [part.id_column for part in parts]
    row_indexes = [
        part.id_column
        for part in parts
        if part.id_column and part.has_inferred_ids and is_row_index_name(part.id_column.name)
    ]
    has_better_ids = has_explicit_ids or len(row_indexes) < sum(map(bool, id_columns))
    row_indexes_agree = all(
        np.array_equal(format_ids(column.values), format_ids(row_indexes[0].values))
        for column in row_indexes[1:]
    )
    dropped_by_name: dict[str, InputColumn] = {}
    for index, part in enumerate(parts):
        column = part.id_column
        if not column or not part.has_inferred_ids:
            continue
        ids = try_parse_unique_ids(column)
        is_row_index = column in row_indexes
        if ids is None:
            id_columns[index] = None
            _validate_same_order(dropped_by_name.setdefault(fold_name(column.name), column), column)
            if not is_row_index:
                options.add_remark(f"{part.path}: left out {column.name!r}")
        elif (
            is_row_index
            and row_indexes_agree
            and ids.dtype != object
            and (has_better_ids or is_default_row_index(column))
        ):
            # A saved row index identifies items only if it carries more than the row numbers.
            id_columns[index] = None
        else:
            description = "row index" if is_row_index else f"column {column.name!r}"
            options.add_remark(f"{part.path}: the {description} is taken for the ids")
    return id_columns


def _validate_same_order(first: InputColumn, other: InputColumn) -> None:
    """Raise if `first` and `other` have the same length but different values."""
    if first is other or len(first) != len(other):
        return
    mismatches = np.flatnonzero(format_ids(first.values) != format_ids(other.values))
    if len(mismatches):
        row = int(mismatches[0])
        raise other.build_error(
            row, f"{first.locate_row(row)} differs: the files' rows are misaligned"
        )


def join_labels(
    parts: Sequence[InputPart], part_rows: Sequence[Rows], is_optional: bool
) -> Array | None:
    """Return each item's label from the label columns of `parts`, which must agree.

    `part_rows` comes from `join_parts`. The result is None if no part has labels, or if
    `is_optional` and some item has none.
    """
    columns = [part.labels for part in parts if part.labels]
    if not columns:
        return None
    if is_optional and any(is_blank(value) for column in columns for value in column.values):
        return None

    # Concatenating the columns gives all files' labels the same type and normalization.
    concatenated = InputColumn.concatenate_shards(columns)
    labels = parse_class_labels(concatenated)
    offsets = np.cumsum([0, *map(len, columns[:-1])])
    local_rows = np.array(
        [rows for part, rows in zip(parts, part_rows, strict=True) if part.labels]
    )
    rows = np.where(local_rows < 0, -1, offsets[:, None] + local_rows)  # (n_files, n_items)
    last_rows = rows.max(axis=0)
    differs = (labels[rows] != labels[last_rows]).reshape(*rows.shape, -1).any(axis=2)
    conflicts = np.argwhere(differs & (rows >= 0))
    if len(conflicts):
        file_index, item = conflicts[0]
        raise concatenated.build_error(
            last_rows[item],
            f"{concatenated.locate_row(rows[file_index, item])} differs: "
            "the files' rows are misaligned, or this is not a label column",
        )
    if last_rows.min() >= 0:
        return np.asarray(labels[last_rows])
    if is_optional:
        return None
    raise InputError(f"{(last_rows < 0).sum():,} items are only in files that have no labels")
