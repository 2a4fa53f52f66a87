"""Converting a column to ids, and looking its cells up among known ids."""

import re
import unicodedata
from dataclasses import replace

import numpy as np

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn, is_blank
from fusedindex.io.parsing import INT64_LIMIT, is_integer
from fusedindex.types import Array, Rows

# How pandas saves integer ids from a column that once had a missing value.
_INTEGRAL_FLOAT = re.compile(r"(0|-?[1-9]\d{0,14})[.,]0+")
_EXACT_FLOAT_LIMIT = 1 << 53
_EXPECTED_ID = "an id is text or a whole number"


def parse_ids(column: InputColumn) -> Array:
    """Return the ids in `column`: int64 if every one converts losslessly, otherwise text."""
    if column.values.dtype.kind in "iu" and column.values.max(initial=0) < INT64_LIMIT:
        return column.values.astype(np.int64)
    cells = column.values.tolist()
    if set(map(type, cells)) == {str} and all(cells):
        if column.is_untyped and all(map(is_integer, cells)):
            return np.array(cells, np.int64)
        if column.is_untyped and all(map(_INTEGRAL_FLOAT.fullmatch, cells)):
            return np.array(column.map_cells(column.normalize_cell, _EXPECTED_ID), np.int64)
        return column.values
    for row, cell in enumerate(cells):
        is_integral = type(cell) is float and cell.is_integer() and abs(cell) < _EXACT_FLOAT_LIMIT
        if is_blank(cell) or not (is_integral or type(cell) in (str, int)):
            raise column.build_error(row, _EXPECTED_ID)
    if any(isinstance(cell, str) or abs(cell) >= INT64_LIMIT for cell in cells):
        return to_object_array(
            [cell if isinstance(cell, str) else str(int(cell)) for cell in cells]
        )
    return np.array(cells, np.int64)


def parse_unique_ids(column: InputColumn, scopes: Array | None = None) -> Array:
    """Return the ids in `column`, as `parse_ids` does. Raise InputError for a duplicate.

    scopes: a value for each row. Rows with different ones may have the same id.
    """
    ids = parse_ids(column)
    if scopes is None:
        _validate_unique(column, ids)
    else:
        scoped_ids = zip(scopes.tolist(), ids.tolist(), strict=True)
        _validate_unique(column, to_object_array(list(map(repr, scoped_ids))))
    return ids


def try_parse_unique_ids(column: InputColumn, scopes: Array | None = None) -> Array | None:
    """Return the ids in `column`, or None if one is invalid or a duplicate."""
    try:
        # The message is discarded, and locating a row for it may read the whole file.
        return parse_unique_ids(replace(column, locate_row=str), scopes)
    except InputError:
        return None


def format_ids(ids: Array) -> Array:
    """Return `ids` as an object array of text."""
    return to_object_array(list(map(str, ids.tolist())))


def _validate_unique(column: InputColumn, ids: Array) -> None:
    if duplicate := find_first_duplicate(ids):
        first_row, row = duplicate
        raise column.build_error(
            row, f"so does {column.locate_row(first_row)}, and ids must differ"
        )


def find_first_duplicate(ids: Array) -> tuple[int, int] | None:
    """Return the first two rows of `ids` that are equal, or None."""
    # Sorted hashes take a tenth of the memory of a set.
    keys = np.fromiter(map(hash, ids), np.int64, len(ids)) if ids.dtype == object else ids
    if np.diff(np.sort(keys)).all():
        return None
    first_rows: dict[object, int] = {}
    for row, value in enumerate(ids.tolist()):
        if first_rows.setdefault(value, row) != row:
            return first_rows[value], row
    return None


def find_ids(ids: Array, column: InputColumn) -> Rows:
    """Return the index in `ids` of each cell of `column`, or -1."""
    if ids.dtype == column.values.dtype and np.array_equal(ids, column.values):
        return np.arange(len(ids))
    return _find_text_ids(ids, column) if ids.dtype == object else _find_integer_ids(ids, column)


def match_ids(ids: Array, column: InputColumn) -> Rows:
    """As `find_ids`, but raise InputError if `column` has none of `ids`, or has one twice."""
    rows = find_ids(ids, column)
    if rows.max() < 0:
        raise column.build_error(0, f"none of its ids is an item's, such as {ids.item(0)!r:.60}")
    distinct_negatives = -1 - np.arange(len(rows))
    _validate_unique(column, np.where(rows < 0, distinct_negatives, rows))
    return rows


def parse_row_indices(column: InputColumn) -> Rows:
    """Return each cell as a row index of `column` itself, or -1."""
    return find_ids(np.arange(len(column)), column)


def _find_text_ids(ids: Array, column: InputColumn) -> Rows:
    row_by_id = {text: row for row, text in enumerate(ids.tolist())}
    for text in [text for text in row_by_id if not text.isascii()]:
        row_by_id.setdefault(unicodedata.normalize("NFC", text), row_by_id[text])
    normalize_cell = replace(column, is_untyped=False).normalize_cell

    def find_row(cell: object) -> int:
        return row_by_id[cell] if cell in row_by_id else row_by_id.get(normalize_cell(cell), -1)

    return np.array(column.map_cells(find_row, _EXPECTED_ID), np.int64)


def _find_integer_ids(ids: Array, column: InputColumn) -> Rows:
    normalize_cell = replace(column, is_untyped=True).normalize_cell

    def parse_integer(cell: object) -> int | None:
        if isinstance(cell, str) and is_integer(cell):
            return int(cell)
        text = normalize_cell(cell)
        return int(text) if is_integer(text) else None

    values = column.values
    is_valid = np.ones(len(column), bool)
    if values.dtype.kind != "i":
        integers = column.map_cells(parse_integer, _EXPECTED_ID)
        is_valid[:] = [integer is not None for integer in integers]
        values = np.array([integer or 0 for integer in integers], np.int64)
    order = np.argsort(ids, kind="stable")
    rows = order.take(np.searchsorted(ids[order], values), mode="clip")
    return np.where(is_valid & (ids[rows] == values), rows, -1)
