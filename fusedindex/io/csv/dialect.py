"""Inferring the separator, the title lines and the decimal mark from a file's first lines."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from fusedindex.errors import InputError
from fusedindex.io.csv.parser import Row, build_quote_error, count_cells, iter_records, parse_rows
from fusedindex.io.options import is_header_cell
from fusedindex.io.parsing import is_mostly_numeric, is_number, parse_amount

type NumberedRows = list[tuple[int, Row]]  # each row's line number, from 1, and its cells

_SEPARATORS = "\t;,|"  # on a tie the first wins: in `1,5;2,5` the commas are decimal marks
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?\s*')
_LIBSVM_LINE = re.compile(r"[-+\d.,]+( qid:\d+)?( \d+:[-+\d.eE]+)+\s*(#|$)")
_LIBSVM_CHECKED_LINES = 3

_MIN_SAMPLE_ROWS = 12
_MAX_SAMPLE_ROWS = 200
_TARGET_SAMPLE_CHARACTERS = 1 << 17
_MAX_SAMPLE_CHARACTERS = 1 << 23  # reached only inside a quoted cell
_MAX_NUL_SHARE = 0.25  # more suggests UTF-16 without a byte-order mark
_MIN_TSV_CONSISTENCY = 0.8  # share of rows of equal width, below which a .tsv is one text column
_MAX_TITLE_ROWS = 10
_MAX_NUMBERING_DIGITS = 9
_MIN_COLUMNS_PER_RESTART = 8
_SUFFICIENT_DECIMAL_VOTES = 500


class Sample(NamedTuple):
    """The start of a delimited file."""

    separator: str
    rows: NumberedRows  # from the header or the first data row on
    is_word2vec: bool  # whether a line of dimensions precedes rows of a word and its vector


def read_sample_lines(file: Iterable[str], row_count: int) -> list[str]:
    """Return enough lines of `file` for a title and `row_count` rows, or fewer if they are long."""
    lines = []
    complete_rows = character_count = quote_count = 0
    for line in file:
        lines.append(line)
        character_count += len(line)
        quote_count += line.count('"')
        if quote_count % 2:  # inside a quoted cell
            if character_count > _MAX_SAMPLE_CHARACTERS:
                break
            continue
        complete_rows += 1
        extra_rows = row_count if character_count < _TARGET_SAMPLE_CHARACTERS else 0
        if complete_rows >= _MIN_SAMPLE_ROWS + extra_rows:
            break
    return lines


def parse_sample(path: Path, lines: list[str], is_multicolumn: bool) -> Sample:
    """Detect the separator of the file at `path`, and parse its first `lines`.

    `is_multicolumn` rules out a single column of text, so that spaces may be the separator.
    """
    _validate_delimited_text(path, lines)
    if lines and (directive := _SEPARATOR_DIRECTIVE.fullmatch(lines[0])):
        separator = directive[1]
        lines = ["\n", *lines[1:]]  # keeps the line numbers
    else:
        separator = _detect_separator(path, lines, is_multicolumn)
    records = list(islice(iter_records(lines, separator), _MAX_SAMPLE_ROWS))
    for record in records:
        if not record.cell_count:
            raise build_quote_error(f"{path}, line {record.line_number}")
    rows = [
        (record.line_number, [cell.strip() for cell in cells])
        for record, cells in zip(records, parse_rows(records, separator), strict=True)
    ]
    if separator == " " and len(rows) > 1:
        (_, first_row), (_, second_row) = rows[:2]
        if first_row[1:] == [str(len(second_row) - 1)]:
            return Sample(separator, rows[1:], is_word2vec=True)
    return Sample(separator, skip_title(path, rows, separator), is_word2vec=False)


def _validate_delimited_text(path: Path, lines: list[str]) -> None:
    start = "".join(lines[:2])
    if start.count("\0") > _MAX_NUL_SHARE * len(start):
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "a zero byte")
    if lines and all(map(_LIBSVM_LINE.match, lines[-_LIBSVM_CHECKED_LINES:])):
        raise InputError(
            f"{path} is in LIBSVM's format: load it with sklearn.datasets.load_svmlight_file, "
            "and save the matrix with scipy.sparse.save_npz"
        )


def _find_modal_width(widths: Sequence[int]) -> int:
    """Return the most common value in the second half of `widths`, which is below any title."""
    counts = Counter(widths[len(widths) // 2 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _detect_separator(path: Path, lines: list[str], is_multicolumn: bool) -> str:
    default = "," if ".csv" in map(str.lower, path.suffixes) else "\t"  # for a single column
    if lines and not is_multicolumn and lines[0].strip() == "id":  # from `duplicates --drop`
        return default
    # One huge cell is no evidence of the separator, and would be scanned for each candidate.
    lines = [line for line in lines if len(line) <= _MAX_SAMPLE_CHARACTERS] or lines
    text = "".join(lines)
    consistency = {}  # each candidate's share of rows that have the modal width
    for separator in _SEPARATORS:
        widths = count_cells(text, separator)[:_MAX_SAMPLE_ROWS]
        if (modal_width := _find_modal_width(widths)) > 1:
            consistency[separator] = widths.count(modal_width) / len(widths)
    if consistency:
        best = max(consistency, key=consistency.__getitem__)
        may_be_prose = ".tsv" in path.suffixes and not is_multicolumn
        return default if may_be_prose and consistency[best] < _MIN_TSV_CONSISTENCY else best

    tokens = next(filter(None, map(str.split, reversed(lines))), [])  # of the last non-blank line
    if len(tokens) < 2:
        return default
    is_enclosed = tokens[-1].endswith(('"', ")", "]"))
    return " " if all(map(is_number, tokens)) or (is_multicolumn and not is_enclosed) else default


def skip_title(path: Path, rows: NumberedRows, separator: str) -> NumberedRows:
    """Return the `rows` of `path` from the header or the first data row on."""
    if not rows:
        return rows
    title_count = _count_title_rows(rows, separator)
    (line_number, first_row), *body = rows[title_count:]
    if title_count:
        title_line_number, title = rows[title_count - 1]
        is_adjacent = title_line_number + 1 == line_number
        # A line directly above the data may be a malformed header or row, so it is not dropped.
        if is_adjacent and not title[0].startswith("#") and _is_data_row(first_row, body):
            raise InputError(
                f"{path}, line {title_line_number}: {separator.join(title)!r:.60} does not fit the "
                f"{len(first_row)} columns below it: correct or remove the line"
            )
    return [(line_number, _strip_comment_prefix(first_row, separator)), *body]


def _is_data_row(row: Row, body: NumberedRows) -> bool:
    """Return whether `row` has a number, or no value, above each numeric column of `body`."""
    numbers = list(filter(is_number, row))
    if not numbers or is_column_numbering(numbers):
        return False
    columns = transpose_rows([cells for _, cells in body], len(row))
    return all(
        is_number(cell)
        for cell, column in zip(row, columns, strict=True)
        if cell and is_mostly_numeric(column)
    )


def _strip_comment_prefix(row: Row, separator: str) -> Row:
    """Return `row` without the `# ` that `numpy.savetxt` writes before its header."""
    if separator == " " and row[0] == "#":
        return row[1:] or row
    return [row[0].removeprefix("# "), *row[1:]]


def _count_title_rows(rows: NumberedRows, separator: str) -> int:
    """Return how many of `rows` precede the table. Spreadsheets pad those with empty cells."""
    width = _find_modal_width([len(row) for _, row in rows])
    if (header_index := _find_header_below_title(rows, width)) is not None:
        return header_index
    filled_width = min(width, max(_get_filled_width(row) for _, row in rows[len(rows) // 2 :]))
    for index, (_, row) in enumerate(rows[:-1]):
        row = _strip_comment_prefix(row, separator)
        is_too_short = len(row) < filled_width or 2 * _get_filled_width(row) <= filled_width
        is_too_long = _get_filled_width(row) > width
        if is_number(row[0]) or not (is_too_short or is_too_long):
            return index
    return len(rows) - 1


def _find_header_below_title(rows: NumberedRows, width: int) -> int | None:
    """Return the index of a row of `width` cells with a known column name, below only a title."""
    for index, (line_number, row) in enumerate(rows[:_MAX_TITLE_ROWS]):
        if all(map(is_number, row[1:] or row)):
            return None
        if len(row) == width and any(map(is_header_cell, row)):
            if all("" in cells[1:] for _, cells in rows[:index]):
                return index
            previous_line_number, previous_row = rows[index - 1]
            is_separated = previous_line_number + 1 < line_number or previous_row[0].startswith("#")
            return index if is_separated else None
    return None


def _get_filled_width(row: Row) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1]), 0)


def count_columns(rows: NumberedRows) -> int:
    """Return the length of the first of `rows`, less the trailing columns that are always empty."""
    if not rows:
        return 0
    return min(len(rows[0][1]), max(_get_filled_width(row) for _, row in rows))


def transpose_rows(rows: Sequence[Row], width: int) -> list[list[str]]:
    """Return the first `width` columns of `rows`. Short rows are padded with empty cells."""
    return [
        [row[position] if position < len(row) else "" for row in rows] for position in range(width)
    ]


def is_column_numbering(cells: Sequence[str]) -> bool:
    """Return whether `cells` count 1, 2, 3, ... or 0, 1, 2, ...

    The count may restart from 0, as it does where pandas concatenated frames side by side.
    """
    if not all(cell.isdecimal() and len(cell) <= _MAX_NUMBERING_DIGITS for cell in cells):
        return False
    numbers = list(map(int, cells))
    restarts = [current for previous, current in pairwise(numbers) if current != previous + 1]
    if numbers[0] == 1:
        return len(numbers) > 2 and not restarts
    max_restarts = max(len(numbers) // _MIN_COLUMNS_PER_RESTART, 1) if len(numbers) > 2 else 0
    return numbers[0] == 0 and len(restarts) <= max_restarts and not any(restarts)


def detect_decimal_mark(columns: Sequence[Sequence[str]]) -> str | None:
    """Return the mark that most amounts in `columns` require, or None. `1,234` requires neither."""
    votes: Counter[str] = Counter()
    for cells in columns:
        valid_marks = [
            [mark for mark in ".," if parse_amount(cell, mark)] for cell in cells if cell
        ]
        is_numeric_column = 2 * sum(map(bool, valid_marks)) > len(valid_marks)
        if is_numeric_column:
            votes.update(marks[0] for marks in valid_marks if len(marks) == 1)
        if votes.total() > _SUFFICIENT_DECIMAL_VOTES:
            break
    return max(".,", key=votes.__getitem__) if votes else None
