"""Reading pairs from a file or data frame: which columns hold the ids, and which the match."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusedindex.errors import InputError
from fusedindex.io.answer_hashes import (
    HASH_COLUMNS,
    PAIR_COLUMNS,
    HashedRows,
    has_row_hashes,
    select_applicable_answers,
)
from fusedindex.io.column_set import ColumnSet, read_column_set
from fusedindex.io.columns import InputColumn
from fusedindex.io.id_columns import find_ids
from fusedindex.io.join import JoinedItems
from fusedindex.io.options import MATCH_NAMES, ReadOptions, find_name_index, fold_name
from fusedindex.io.paths import InputSpec
from fusedindex.matching.pairs import MATCH, UNSURE, pack_pairs, parse_match_labels
from fusedindex.types import Array, Rows

type RowHasher = Callable[[], Sequence[str]]
"""Returns the hash of the table row of each item."""

# The headers that the `duplicates` and `link` commands write. All such pairs are matches.
_OUTPUT_HEADERS = (["a", "b", "distance"], ["left", "right", "probability"])
# What `link` writes for one table: each record, after the id of its group's oldest record.
_GROUP_HEADER = ["group", "id", "probability"]
_MIN_KNOWN_ID_SHARE = 0.5  # of the cells of an id column
_RIGHT_COLUMN_PATTERN = re.compile(r"right|rtable|.*_(r|right)$")
_NEGATED_COLUMN_PATTERN = re.compile(
    r"diff|dis(sim|tin|tan|joint|agree)|mismatch|neg|reject|wrong|false|separate|unique|impost"
    r"|(?<![a-z])(no[nt]?|un|isnt)[_ -]?(a[_ ])?(match|same|dup|simil|equal|like|relat|link|pair)"
    r"|(?<![a-z])(not?|dist|apart)(?![a-z])"
)


def read_pairs(
    spec: InputSpec,
    items: JoinedItems,
    feature_paths: Sequence[Path | str],
    options: ReadOptions,
    hash_rows: RowHasher | None = None,
) -> Rows:
    """Return the pairs of `items` in `spec`, as an argument for `train`.

    That is (n, 3) int64, two rows and 1 or 0, or (n, 2) if there is no match column. The match of
    an unsure pair is masked.

    feature_paths: the files that `items` were read from.
    hash_rows: None unless the items are the records of a table.
    """
    ids = np.arange(items.item_count) if items.ids is None else items.ids
    sheet = _drop_group_heads(read_column_set(spec, "pairs", options, ids=ids))
    _validate_single_table(sheet, feature_paths)
    if has_row_hashes(sheet) and not sheet.selected:
        sheet = _apply_row_hashes(sheet, ids, hash_rows, options)
    id_columns, match_column = _split_pair_columns(sheet, ids)
    rows = _find_item_rows(sheet, id_columns, items, ids)
    if match_column is None:
        return rows
    return _mask_unsure_labels(np.column_stack([rows, parse_match_column(sheet, match_column)]))


def _apply_row_hashes(
    sheet: ColumnSet, ids: Array, hash_rows: RowHasher | None, options: ReadOptions
) -> ColumnSet:
    """Return the saved answers in `sheet` that are about the current rows of the items `ids`."""
    if hash_rows is None:
        raise InputError(
            f"{sheet.path} holds answers about the rows of a table, and cannot be checked without "
            "that table: pass it to `link` or `build --records`, or to apply it by id, pass "
            f"{sheet.path}:{','.join(PAIR_COLUMNS)}"
        )
    rows = HashedRows(ids, hash_rows())
    applicable = select_applicable_answers(sheet, rows, rows)
    if not len(applicable):
        raise InputError(f"{sheet.path}: none of its answers is about two rows of this table")
    if skipped_count := len(sheet) - len(applicable):
        options.add_remark(
            f"{sheet.path}: answers about rows that have changed, or are not in this table, were "
            f"left out: {skipped_count:,}"
        )
    return applicable


def _mask_unsure_labels(labelled_pairs: Rows) -> Rows:
    """Return `labelled_pairs` with `UNSURE` masked, or dropped if the pair has a definite label."""
    is_unsure = labelled_pairs[:, 2] == UNSURE
    if not is_unsure.any():
        return labelled_pairs
    keys = pack_pairs(labelled_pairs[:, :2])
    retained = labelled_pairs[~(is_unsure & np.isin(keys, keys[~is_unsure]))]
    return np.ma.masked_equal(retained, UNSURE)  # no row number is negative


def _find_item_rows(
    sheet: ColumnSet, id_columns: list[InputColumn], items: JoinedItems, ids: Array
) -> Rows:
    """Return the (n, 2) rows that `id_columns` name. `ids` are the items' ids or row numbers."""
    rows = np.column_stack([find_ids(ids, column) for column in id_columns])
    is_by_row = items.ids is None
    # A numeric array cannot hold text ids, so it may hold row numbers instead.
    is_numeric_array = sheet.format != "table" and id_columns[0].values.dtype != object
    if is_numeric_array and ids.dtype == object and (rows < 0).all() and not items.is_reordered:
        rows = np.column_stack(
            [find_ids(np.arange(items.item_count), column) for column in id_columns]
        )
        is_by_row = True

    if is_by_row and sheet.format == "matlab" and 0 not in rows:
        raise InputError(
            f"{sheet.path}: its pairs may count rows from 1 or from 0: number the rows with --ids"
        )
    if (rows < 0).any():
        index, side = np.argwhere(rows < 0)[0]
        problem = "no item has that id"
        if is_by_row:
            problem = f"the items have no ids, so pairs name rows, from 0 to {items.item_count - 1}"
        if index == 0 and not sheet.has_header:
            problem += ": if this line names the columns, pass --header"
        raise id_columns[side].build_error(index, problem)
    return rows


def read_link_sheet(spec: InputSpec, left_ids: Array, right_ids: Array, encoding: str) -> ColumnSet:
    """Read the cells of `spec`, which holds pairs of `left_ids` and `right_ids`.

    For one table, both are the same object.
    """
    options = ReadOptions(encoding=encoding)
    sheet = read_column_set(spec, "pairs", options, ids=_merge_ids(left_ids, right_ids))
    if sheet.names == _GROUP_HEADER and left_ids is not right_ids:
        raise InputError(
            f"{sheet.path} holds groups within one table, but pairs of two tables are expected"
        )
    return _drop_group_heads(sheet)


def _drop_group_heads(sheet: ColumnSet) -> ColumnSet:
    """If `sheet` lists groups, drop the rows that pair each oldest record with itself."""
    if sheet.names != _GROUP_HEADER or sheet.selected:
        return sheet
    rows = np.flatnonzero(sheet.columns[0].values != sheet.columns[1].values)
    return replace(sheet, columns=[column.take(rows) for column in sheet.columns])


def parse_link_sheet(sheet: ColumnSet, left_ids: Array, right_ids: Array) -> Rows:
    """Return `sheet` as (n, 3) int64: a position in `left_ids`, one in `right_ids`, and a label."""
    id_columns, match_column = _split_pair_columns(sheet, _merge_ids(left_ids, right_ids))
    is_right = [bool(_RIGHT_COLUMN_PATTERN.match(fold_name(column.name))) for column in id_columns]
    if is_right == [True, False]:
        id_columns.reverse()

    labelled_pairs = np.full((len(sheet), 3), MATCH, np.int64)
    for side, (ids, title) in enumerate([(left_ids, "left table"), (right_ids, "right table")]):
        rows = find_ids(ids, id_columns[side])
        if (is_unknown := rows < 0).any():
            problem = f"the {'table' if left_ids is right_ids else title} has no such id"
            raise id_columns[side].build_error(is_unknown.argmax(), problem)
        labelled_pairs[:, side] = rows
    if match_column is not None:
        labelled_pairs[:, 2] = parse_match_column(sheet, match_column)
    return labelled_pairs


def _merge_ids(left_ids: Array, right_ids: Array) -> Array:
    if left_ids is right_ids:
        return left_ids
    return np.concatenate([left_ids.astype(str), right_ids.astype(str)]).astype(object)


def parse_match_column(sheet: ColumnSet, column: InputColumn) -> Rows:
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name).lower()
    if _NEGATED_COLUMN_PATTERN.search(snake_case_name):
        raise InputError(
            f"{sheet.path}: column {column.name!r} seems to say which pairs differ, but 1 must "
            "mean that they match: invert its values, and rename it to 'match'"
        )
    return parse_match_labels(column.values, column.build_error)


def _validate_single_table(sheet: ColumnSet, feature_paths: Sequence[Path | str]) -> None:
    """Raise `InputError` if `sheet` pairs the records of one of `feature_paths` with another's.

    Feature files are joined by id, which would fuse record 3 of one table with record 3 of another.
    """

    def normalize_name(name: str) -> str:
        return re.sub(r"[\W_]", "", fold_name(name))

    titles = list(map(normalize_name, sheet.names))
    stems = {normalize_name(Path(path).stem) for path in feature_paths}
    tables = {stem for stem in stems if f"{stem}id" in titles or f"id{stem}" in titles}
    if len(stems) > 1:  # Magellan's `ltable_id` and `rtable_id`
        tables |= {title[0] for title in titles if title.startswith(("ltable", "rtable"))}
    sources = [  # Splink's `source_dataset_l` and `source_dataset_r`
        column.values
        for column, title in zip(sheet.columns, titles, strict=True)
        if "sourcedataset" in title
    ]
    if len(tables) > 1 or (len(sources) == 2 and (sources[0] != sources[1]).any()):
        raise InputError(
            f"{sheet.path} pairs the records of two tables, each with its own ids, but feature "
            "files describe the same items and are joined by id: to match two tables, use `link`"
        )


def _split_pair_columns(
    sheet: ColumnSet, ids: Array
) -> tuple[list[InputColumn], InputColumn | None]:
    """Return the two columns of `sheet` that hold `ids`, and its match column if it has one."""
    columns = [column for column in sheet.get_value_columns() if column.name not in HASH_COLUMNS]
    if sheet.names in (*_OUTPUT_HEADERS, _GROUP_HEADER):
        return columns[:2], None
    titles = [fold_name(column.name) for column in columns]
    # Beside "source", "target" is the other end of an edge.
    match_titles = [title for title in MATCH_NAMES if title != "target" or "source" not in titles]
    match_index = find_name_index(titles, match_titles)
    if match_index is None and len(columns) == 3:
        match_index = 2

    id_columns = [column for index, column in enumerate(columns) if index != match_index]
    if len(id_columns) > 2 and match_index is not None:
        id_columns = [
            column
            for column in id_columns
            if (find_ids(ids, column) >= 0).mean() > _MIN_KNOWN_ID_SHARE
        ]
    if len(id_columns) != 2:
        raise sheet.build_ambiguity_error("two items and their match", "A,B,MATCH")
    return id_columns, None if match_index is None else columns[match_index]
