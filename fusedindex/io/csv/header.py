"""Detecting whether the first row of a text file or a spreadsheet is a header."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.io.columns import InputColumn
from fusedindex.io.conversion import parse_match_labels
from fusedindex.io.csv.dialect import (
    NumberedRows,
    count_columns,
    is_column_numbering,
    transpose_rows,
)
from fusedindex.io.csv.parser import Row
from fusedindex.io.id_columns import find_ids
from fusedindex.io.options import (
    ReadOptions,
    TableHints,
    find_name_index,
    fold_name,
    is_header_cell,
    is_id_name,
    is_position,
)
from fusedindex.io.parsing import MISSING_MARKERS, is_mostly_numeric, is_number, unescape_formula
from fusedindex.io.paths import EmptyTableError
from fusedindex.types import Bits

_VECTOR_OR_CODE = re.compile(r"\d[.,\s]+-?\d|^\[|\S{41}|^(0x)?[0-9a-fA-F]{8,}$")
_COMMON_COLUMN_NAME = re.compile(
    r"(left|right|first|second|source|target|query|anchor|from|to|src|dst|title|text|word|[abijuvxy]"
    r"|(id|item|row|record|image|file)_?[012ab]?)"
)
_PLAIN_WORDS = re.compile(r"[^\W\d]+( [^\W\d]+)?[12]?")

_ID_SAMPLE_SIZE = 1000
_MIN_CLASS_SIZE = 4  # if every other value occurs this often, a unique first cell is a name

# How many numbers in the first row are evidence of a header, in each of these patterns:
_MIN_SHUFFLED_NUMBERING = 4
_MIN_FLOAT_NUMBERING = 3
_MIN_INCREASING_NUMBERS = 8
_MIN_INCREASING_INTEGERS = 3  # above rows of fractions
_MIN_LONG_NUMBERING = 16  # above rows of any numbers
_MIN_CELLS_BELOW_SHORT_NUMBERING = 8


def read_column_names(
    path: Path,
    rows: NumberedRows,
    count_rows: Callable[[], int],
    options: ReadOptions,
    hints: TableHints,
) -> tuple[list[str], bool]:
    """Return the column names of the table at `path`, and whether they come from a header.

    `rows` are its first rows, and `count_rows` counts all of them, including any header. An
    ambiguous first row raises InputError, unless `options.header` resolves it.
    """
    if not rows:
        raise EmptyTableError(f"{path} is empty")
    width = count_columns(rows)
    is_header = (
        _has_requested_name(rows[0][1], options, hints)
        or _HeaderDetector(path, rows, count_rows, options.header, hints).detect_header()
    )
    if not is_header:
        return list(map(str, range(width))), False
    if len(rows) < 2:
        raise EmptyTableError(f"{path} has a header, but no rows")
    return list(map(unescape_formula, rows[0][1][:width])), True


def _has_requested_name(row: Row, options: ReadOptions, hints: TableHints) -> bool:
    """Return whether `row` contains a column name that the caller or the index uses."""
    roles, saved_roles = options.roles, options.index_schema.roles
    selected = (hints.member or "").split(",")
    columns = [*selected, roles.id, roles.label, saved_roles.id, saved_roles.label]
    requested = [column for column in columns if column and not is_position(column)]
    return find_name_index(row, requested) is not None


class _HeaderDetector:
    """The evidence about a table's first row, and a decision rule for each role of a table."""

    def __init__(
        self,
        path: Path,
        rows: NumberedRows,
        count_rows: Callable[[], int],
        header_option: bool | None,
        hints: TableHints,
    ) -> None:
        self.path = path
        self.line_number, self.first_row = rows[0]
        self.body = [row for _, row in rows[1:]]
        self.width = count_columns(rows)
        self.count_rows = count_rows
        self.header_option = header_option
        self.hints = hints

    def detect_header(self) -> bool:
        if self.hints.role == "records":
            return self.header_option is not False
        inferred = _infer_header_from_cells(self.first_row, self.body)
        if self.hints.role == "features":
            return self._detect_feature_header(inferred)
        if self.hints.role == "pairs":
            return self._detect_pair_header(inferred)
        return self._detect_annotation_header(inferred)

    def _detect_feature_header(self, inferred: bool | None) -> bool:
        if inferred is not None or self.header_option is not None:
            return bool(inferred or self.header_option)
        columns = transpose_rows([self.first_row, *self.body], len(self.first_row))
        if any(map(is_mostly_numeric, columns)):
            return self._require_header_option()
        return not any(map(_VECTOR_OR_CODE.search, self.first_row))

    def _detect_pair_header(self, inferred: bool | None) -> bool:
        is_known_id = self._find_known_ids(inferred)
        if self.first_row == ["0", "1"] and is_known_id.all():
            return self._require_header_option()
        if self.first_row == ["0", "1", "2"] or (inferred and not is_known_id[:2].all()):
            return True
        if is_known_id.any() or np.isfinite(parse_match_labels(self._to_column())[2:]).any():
            return False
        if self.header_option is not None:
            return self.header_option
        ids = self.hints.ids
        id_sample = [] if ids is None else list(map(str, ids[:_ID_SAMPLE_SIZE].tolist()))
        return all(_is_likely_name(cell, id_sample) for cell in self.first_row)

    def _detect_annotation_header(self, inferred: bool | None) -> bool:
        """Decide for a table of ids, labels or metadata."""
        first_cell = self.first_row[0]
        starts_with_id = self._find_known_ids(inferred)[0]
        if self.hints.role == "metadata" and self.width > 1:
            if starts_with_id and not is_header_cell(first_cell):
                raise InputError(f"{self.path} starts with an item, but metadata needs a header")
            return True
        if starts_with_id and not is_number(first_cell):
            return False
        if inferred or self.hints.n_items is None:
            return bool(inferred)
        return self._detect_header_by_row_count(self.hints.n_items)

    def _detect_header_by_row_count(self, n_items: int) -> bool:
        """Decide for a table whose rows are matched to `n_items` items by position."""
        surplus_rows = self.count_rows() - n_items
        columns = transpose_rows(self.body, self.width)
        if (
            surplus_rows == 0
            and self.header_option is not False
            and all(map(_is_certain_name, self.first_row, columns, strict=False))
        ):
            raise InputError(
                f"{self.path}, line {self.line_number}: no other row is like "
                f"{', '.join(self.first_row)!r:.40}: if that is a header, one of the "
                f"{n_items:,} rows is missing, and if not, pass --no-header"
            )
        if self.hints.role == "metadata":
            return surplus_rows != 0
        if surplus_rows != 1:
            return False
        if self.header_option is not None:
            return self.header_option
        return is_column_numbering(self.first_row) or all(
            map(_is_likely_name, self.first_row, columns, strict=False)
        )

    def _to_column(self) -> InputColumn:
        """Return the cells of the first row as a column."""
        cells = to_object_array(list(map(unescape_formula, self.first_row)))
        return InputColumn("", cells, str, is_untyped=True)

    def _find_known_ids(self, inferred: bool | None) -> Bits:
        """Return whether each cell of the first row is in `hints.ids`."""
        first_cell, ids = self.first_row[0], self.hints.ids
        # A header such as `0,1` or `id` can equal an id by coincidence.
        if inferred and (is_number(first_cell) or is_id_name(first_cell)):
            return np.zeros(len(self.first_row), bool)
        if isinstance(ids, np.ndarray):
            return find_ids(ids, self._to_column()) >= 0
        return np.array([cell in (ids or ()) for cell in self._to_column().values])

    def _require_header_option(self) -> bool:
        if self.header_option is None:
            raise InputError(
                f"{self.path}, line {self.line_number}: {', '.join(self.first_row)!r:.40} could "
                "name the columns or be an item: pass --header or --no-header"
            )
        return self.header_option


def _is_likely_name(text: str, cells: Sequence[str]) -> bool:
    """Return whether `text` is unlike the `cells` below it: they repeat, or only it is a word."""
    if is_number(text) or _mask_digits(text) in map(_mask_digits, cells):
        return False
    is_common_name = _COMMON_COLUMN_NAME.fullmatch
    if is_common_name(fold_name(text)) and not any(map(is_common_name, cells)):
        return True
    if _PLAIN_WORDS.fullmatch(text) and not any(map(str.isalpha, cells)):
        return True
    return len(set(cells)) < len(cells) and not re.search(r"[\d.]", text)


def _is_certain_name(text: str, cells: Sequence[str]) -> bool:
    """As `_is_likely_name`, if `text` also names a text column, or none of `cells` is rare."""
    has_rare_value = min(Counter(cells).values(), default=0) < _MIN_CLASS_SIZE
    is_text_column_name = fold_name(text) in ("title", "text", "word")
    return _is_likely_name(text, cells) and (is_text_column_name or not has_rare_value)


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _infer_header_from_cells(first_row: Row, body: Sequence[Row]) -> bool | None:
    """Return whether `first_row` is a header, given the `body` below it. None if ambiguous."""
    columns = transpose_rows(body or [first_row], len(first_row))
    if body and not first_row[0] and all(columns[0]):  # pandas leaves its row index unnamed
        numbers = list(filter(is_number, first_row[1:]))
        if not numbers or is_column_numbering(numbers):
            return True

    cells_and_columns = list(zip(first_row, columns, strict=True))
    above_numbers = [cell for cell, column in cells_and_columns if is_mostly_numeric(column)]
    numbers = list(filter(is_number, above_numbers))
    for cell, column in cells_and_columns:
        if is_header_cell(cell):
            recurs = any(cell in row for row in body)
            if not recurs and not (body and all(map(is_header_cell, column))):
                return True if all(map(str.isdecimal, numbers)) else None

    has_words = any(
        not is_number(cell) and cell.lower() not in MISSING_MARKERS for cell in above_numbers
    )
    if not numbers:
        return has_words if above_numbers else None
    if is_column_numbering(numbers):
        return True if has_words or _is_numbering_unlike_body(len(numbers), body) else None
    return _infer_numeric_header(first_row, numbers, body) if body else False


def _infer_numeric_header(first_row: Row, numbers: list[str], body: Sequence[Row]) -> bool | None:
    """Decide for a `first_row` that has `numbers`, not counting in order, above numeric columns."""
    are_integers = all(map(str.isdecimal, numbers))
    if (
        are_integers
        and len(numbers) >= _MIN_SHUFFLED_NUMBERING
        and is_column_numbering(sorted(numbers, key=int))
    ):
        return _has_fraction_in_every_row(body)
    # Column numbers that a spreadsheet formatted with decimals.
    if len(numbers) >= _MIN_FLOAT_NUMBERING and is_column_numbering(
        [f"{value:g}" for value in _parse_numbers(first_row)]
    ):
        return False if _is_increasing(body[0]) else None
    # Years or wavelengths.
    differs_in_type = are_integers and _has_fraction_in_every_row(body)
    min_count = _MIN_INCREASING_INTEGERS if differs_in_type else _MIN_INCREASING_NUMBERS
    if len(numbers) >= min_count and _is_increasing(first_row):
        return False if any(map(_is_increasing, body)) else None
    return False


def _is_numbering_unlike_body(column_count: int, body: Sequence[Row]) -> bool:
    """Return whether a first row that numbers `column_count` columns cannot belong to `body`."""
    if column_count >= _MIN_LONG_NUMBERING:
        return bool(body) and not any(map(_is_increasing, body))
    has_enough_cells = column_count * len(body) >= _MIN_CELLS_BELOW_SHORT_NUMBERING
    return column_count > 1 and has_enough_cells and _has_fraction_in_every_row(body)


def _has_fraction_in_every_row(rows: Sequence[Row]) -> bool:
    """Return whether each of `rows` has a number that is not written as an integer."""
    return all(
        any(is_number(cell) and not cell.lstrip("-").isdecimal() for cell in row) for row in rows
    )


def _parse_numbers(row: Row) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in row if is_number(cell)]


def _is_increasing(row: Row) -> bool:
    return all(previous < current for previous, current in pairwise(_parse_numbers(row)))
