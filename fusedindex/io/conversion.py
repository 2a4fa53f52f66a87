"""Converting a column to class labels, match labels or precomputed codes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn
from fusedindex.io.options import fold_name
from fusedindex.io.parsing import is_integer, is_number
from fusedindex.types import Array, Codes
from fusedindex.validation import check_codes

_MISSING_LABELS = ("", "nan", "n/a", "#n/a")  # "NA" and "none" may be class names
_MAX_FRACTIONAL_LABEL_SHARE = 0.25  # distinct fractional labels per row; more are measurements
_ALWAYS_ALLOWED_FRACTIONAL_LABELS = 2
_MATCH_LABELS = {
    **dict.fromkeys(["1", "true", "yes", "y", "t", "match", "same"], 1),
    **dict.fromkeys(["0", "false", "no", "n", "f", "non-match", "different"], 0),
    "-1": -1,
}
_EXPECTED_MATCH_LABEL = "yes/no, true/false, 1/0 or 1/-1 is expected"

_DECIMAL_HASH = re.compile(r"0|-?[1-9]\d{0,19}")
_HEX_HASH_LENGTH = 16  # digits of a 64-bit hash


def parse_class_labels(column: InputColumn) -> Array:
    """Return the labels in `column`: (n_items,) int64 or text.

    Lists of labels give a (n_items, n_labels) uint8 indicator matrix.
    """
    if column.values.dtype.kind in "biu":
        return column.values.astype(np.int64)
    from fusedindex.io.cell_dictionary import PartitionedColumn  # imports Arrow
    from fusedindex.io.column_types import has_lists, to_list

    if has_lists(PartitionedColumn.from_column(column)):
        lists = map(to_list, column.values.tolist())
        label_lists = [list(map(column.normalize_cell, cell or ())) for cell in lists]
        return _build_label_matrix(label_lists)
    texts = column.map_cells(column.normalize_cell, "a label is text or a number")
    distinct = dict.fromkeys(texts)
    for text in distinct:
        if text.lower() in _MISSING_LABELS:
            raise column.build_error(texts.index(text), "every item needs a label")
    if all(map(is_integer, distinct)):
        return np.array(texts, np.int64)
    fractions = [text for text in distinct if is_number(text) and not text.lstrip("-").isdecimal()]
    limit = max(_MAX_FRACTIONAL_LABEL_SHARE * len(texts), _ALWAYS_ALLOWED_FRACTIONAL_LABELS)
    if len(fractions) > limit:
        raise column.build_error(texts.index(fractions[0]), "labels are classes, not measurements")
    return to_object_array(texts)


def _build_label_matrix(label_lists: list[list[str]]) -> Array:
    """Return the indicator matrix. `label_lists` holds its rows of 0 and 1, or labels by name."""
    width = len(label_lists[0])
    if width > 1 and all(len(row) == width and set(row) <= {"0", "1"} for row in label_lists):
        return np.array(label_lists).astype(np.uint8)
    rows_by_label = defaultdict(list)
    for row, labels in enumerate(label_lists):
        for label in filter(None, labels):
            rows_by_label[label].append(row)
    matrix = np.zeros((len(label_lists), max(len(rows_by_label), 2)), np.uint8)
    for position, rows in enumerate(rows_by_label.values()):
        matrix[rows, position] = 1
    return matrix


def find_label_variants(labels: Array) -> Iterator[list[str]]:
    """Return the groups of `labels` that differ only in letter case or by a final period."""
    variants = defaultdict(list)
    for label in dict.fromkeys(labels.tolist() if labels.dtype == object else ()):
        variants[fold_name(label).rstrip(".")].append(label)
    return (group for group in variants.values() if len(group) > 1)


def parse_match_labels(column: InputColumn) -> Array:
    """Return a float for each cell of `column`: 1 for yes, 0 or -1 for no, otherwise NaN."""
    if column.values.dtype != object:
        return np.where(np.isin(column.values, (1, 0, -1)), column.values, np.nan)

    def parse_label(cell: object) -> int | None:
        return _MATCH_LABELS.get(column.normalize_cell(cell).lower())

    return np.array(column.map_cells(parse_label, _EXPECTED_MATCH_LABEL), float)


def parse_booleans(column: InputColumn) -> Array:
    """Return the match labels in `column` as booleans. Raise InputError for any other cell."""
    labels = parse_match_labels(column)
    if np.isnan(labels).any():
        raise column.build_error(np.isnan(labels).argmax(), _EXPECTED_MATCH_LABEL)
    if (labels == 0).any() and (labels == -1).any():
        zero_location = column.locate_row(int((labels == 0).argmax()))
        raise column.build_error(labels.argmin(), f"{zero_location} has another way to say no")
    return np.asarray(labels == 1)


def parse_codes(values: Array, path: object) -> Codes:
    """Return `values`, read from `path`, as (n_items, n_bits // 8) uint8 codes.

    In a file, a 64-bit hash may also be signed, or be written in decimal.
    """
    codes: Array | list[Any] = values
    if values.dtype == object:
        codes = values.tolist()
        texts = list(map(str, codes))
        if all(map(_DECIMAL_HASH.fullmatch, texts)) and (
            max(map(len, texts)) > _HEX_HASH_LENGTH or str not in set(map(type, codes))
        ):
            codes = np.array([int(text) % (1 << 64) for text in texts], np.uint64)
    elif values.dtype == np.int64 and values.ndim == 1:
        codes = values.view(np.uint64)
    elif values.dtype.kind == "f" and (values % 1 == 0).all() and np.abs(values).max() < 1 << 8:
        codes = values.astype(np.int8 if values.min() < 0 else np.uint8)
    try:
        return check_codes(codes, None)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
