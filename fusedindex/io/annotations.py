"""Reading ids, labels and metadata from separate tables, and aligning their rows with the items."""

from dataclasses import replace
from typing import Any

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.column_set import ColumnSet, read_column_set
from fusedindex.io.columns import InputColumn
from fusedindex.io.conversion import parse_booleans, parse_class_labels, parse_match_labels
from fusedindex.io.id_columns import (
    find_first_duplicate,
    match_ids,
    parse_row_indices,
    parse_unique_ids,
)
from fusedindex.io.join import (
    JoinedItems,
    choose_id_column,
    find_join_column,
    invert_row_mapping,
    is_default_row_index,
)
from fusedindex.io.options import (
    AMBIGUOUS_LABEL_NAMES,
    LABEL_NAMES,
    ReadOptions,
    find_name_index,
    fold_name,
    is_identifier_name,
    is_position,
    is_row_index_name,
    rank_id_names,
)
from fusedindex.io.paths import InputSpec
from fusedindex.types import Array, Rows

_MIN_BOOLEAN_FRACTION = 0.5  # of its cells, above which a column is a label indicator


def read_id_column(
    spec: InputSpec, n_items: int | None, known_ids: Any, options: ReadOptions
) -> InputColumn:
    """Return the id column of `spec`, which must have `n_items` rows unless that is None.

    `known_ids`, an array or an index, distinguishes a first id from a header.
    """
    sheet = read_column_set(spec, "ids", options, n_items, known_ids)
    if n_items is not None:
        _validate_row_count(sheet, n_items)
    position = options.find_position(sheet, options.roles.id)
    if sheet.selected:
        return sheet.selected[0]
    if position is not None:
        return sheet.columns[position]
    candidates = [sheet.columns[position] for position in rank_id_names(sheet.names)]
    candidates = [column for column in candidates if not is_default_row_index(column)]
    id_column = choose_id_column(candidates)
    if id_column is None and len(sheet.get_value_columns()) > 1:
        raise sheet.build_ambiguity_error("ids")
    return id_column or sheet.get_value_columns()[0]


def read_labels(
    spec: InputSpec, items: JoinedItems, options: ReadOptions, allow_subset: bool = False
) -> tuple[Array, JoinedItems]:
    """Return (n_items,) classes or an (n_items, n_labels) indicator matrix, and their items.

    With `allow_subset`, the `items` that `spec` does not list are dropped.
    """
    sheet = read_column_set(spec, "labels", options, items.item_count, items.ids)
    id_column, rows, items = _align_rows(sheet, items, options)
    if items.ids is not None and rows.min() < 0:
        if not allow_subset:
            missing_id = items.ids.item(rows.argmin())
            raise InputError(f"{sheet.path} has no row for the id {missing_id!r:.60}")
        is_listed = rows >= 0
        rows = rows[is_listed]
        items = replace(items, item_count=len(rows), ids=items.ids[is_listed])

    columns = sheet.get_value_columns(id_column)
    if not sheet.selected and len(columns) > 1:
        if id_column is None and items.ids is not None:
            _validate_no_unmatched_ids(sheet, columns, items.ids)
        columns = _select_label_columns(sheet, columns, options)
    columns = [column.take(rows) for column in columns]
    if len(columns) > 1:
        if all(
            np.isfinite(parse_match_labels(column)).mean() > _MIN_BOOLEAN_FRACTION
            for column in columns
        ):
            return np.column_stack(list(map(parse_booleans, columns))).astype(np.uint8), items
        label_names = LABEL_NAMES + AMBIGUOUS_LABEL_NAMES
        columns = [column for column in columns if fold_name(column.name) in label_names]
        if len(columns) != 1:
            raise sheet.build_ambiguity_error("labels")
    return parse_class_labels(columns[0]), items


def _validate_no_unmatched_ids(sheet: ColumnSet, columns: list[InputColumn], ids: Array) -> None:
    """Raise if one of `columns`, none of which matches `ids`, is named like an id column."""
    for column in columns:
        if is_identifier_name(column.name):
            raise column.build_error(
                0,
                f"the items have ids such as {ids.item(0)!r:.60}: to match the rows "
                f"by position, select the labels as {sheet.path}:COLUMN",
            )


def _select_label_columns(
    sheet: ColumnSet, columns: list[InputColumn], options: ReadOptions
) -> list[InputColumn]:
    """Return the column that the user named, or else `label`, or else the non-id `columns`."""
    requested = options.roles.label
    position = None
    if requested and not is_position(requested):
        position = options.find_position(sheet, requested)
    if position is None:
        position = find_name_index(sheet.names, ["labels", "label"])
    if position is not None:
        return [sheet.columns[position]]
    return [column for column in columns if not is_identifier_name(column.name)] or columns


def read_metadata(
    spec: InputSpec, items: JoinedItems, options: ReadOptions
) -> tuple[list[InputColumn], JoinedItems]:
    """Return the columns of `spec` in the order of `items`, and the items, which may gain ids."""
    sheet = read_column_set(spec, "metadata", options, items.item_count, items.ids)
    id_column, rows, items = _align_rows(sheet, items, options)
    if missing_count := (rows < 0).sum():
        options.add_remark(
            f"{sheet.path} lacks {missing_count:,} of the {items.item_count:,} items"
        )
    elif id_column is None and items.ids is not None:
        options.add_remark(
            f"{sheet.path} has no column of the items' ids: its rows are matched by position"
        )
    options.mark_ignored_as_found(sheet.names)
    options.validate_not_excluded([column.name for column in sheet.selected])
    columns = sheet.get_value_columns(id_column)
    return [column.take(rows) for column in columns if not options.is_excluded(column.name)], items


def _align_rows(
    sheet: ColumnSet, items: JoinedItems, options: ReadOptions
) -> tuple[InputColumn | None, Rows, JoinedItems]:
    """Return the id column of `sheet`, the row of each item or -1, and the updated `items`.

    Rows are matched by id if both sides have ids, and otherwise by position. Items without ids
    take those of `sheet`.
    """
    id_column = _find_id_column(sheet, items, options)
    identity = np.arange(items.item_count)
    if items.ids is not None and id_column is not None:
        rows = invert_row_mapping(match_ids(items.ids, id_column), len(items.ids))
        if items.has_annotation_ids and not np.array_equal(rows, identity):
            raise InputError(
                f"{sheet.path} lists other ids or another order than the previous file, so the "
                "features' order is ambiguous: give it with --ids"
            )
        return id_column, rows, items

    if items.is_reordered:
        raise InputError(
            f"{sheet.path} has no column of the items' ids, and needs one: "
            "the feature files list the items in different orders"
        )
    _validate_row_count(sheet, items.item_count)
    if items.ids is None and (id_column or is_row_index_name(sheet.names[0])):
        _validate_not_shuffled(sheet, id_column or sheet.columns[0])
    if id_column is not None and not options.is_excluded(id_column.name):
        ids = parse_unique_ids(id_column)
        items = replace(items, ids=ids, id_name=id_column.name, has_annotation_ids=True)
        options.add_remark(f"{sheet.path}: the column {id_column.name!r} is taken for the ids")
    return id_column, identity, items


def _find_id_column(
    sheet: ColumnSet, items: JoinedItems, options: ReadOptions
) -> InputColumn | None:
    if len(sheet.columns) <= 1:
        return None
    requested = options.roles.id or options.index_schema.roles.id
    # If the items have ids, a position referred to the feature files, not to `sheet`.
    refers_to_features = requested and is_position(requested) and items.ids is not None
    position = None if refers_to_features else options.find_position(sheet, requested)
    if position is not None:
        return sheet.columns[position]
    return find_join_column(sheet.columns, items.ids, items.id_name or "id")


def _validate_row_count(sheet: ColumnSet, n_items: int) -> None:
    if len(sheet) == n_items:
        return
    hint = ""
    if len(sheet.columns) == n_items:
        hint = f": if the items are its columns, pass {sheet.path}:NAME.T"
    elif not sheet.has_header and len(sheet) == n_items + 1:
        hint = ": if that is a header, pass --header"
    first_row = ", ".join(str(column.values[0]) for column in sheet.columns)
    raise InputError(
        f"{sheet.path} has {len(sheet):,} rows for {n_items:,} items, "
        f"starting with {first_row!r:.40}{hint}"
    )


def _validate_not_shuffled(sheet: ColumnSet, id_column: InputColumn) -> None:
    """Raise if `id_column` holds row numbers that are out of order.

    They are ambiguous: they may be meant to reorder the rows, or may remain from a shuffle.
    """
    rows = parse_row_indices(id_column)
    if rows.min() >= 0 and not find_first_duplicate(rows) and (np.diff(rows) < 0).any():
        raise id_column.build_error(
            (rows != np.arange(len(rows))).argmax(),
            "the features have no ids to match it with: sort the file by that column, or if "
            f"it is in the features' order already, pass --ids {sheet.path}",
        )
