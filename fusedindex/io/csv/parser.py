"""The CSV parser, which is Arrow's, and the normalization that irregular text needs before it.

Arrow accepts misplaced quotes, rejects ragged rows and reports no line numbers. So `iter_records`
finds where each record starts and ends, validates its quotes, and rewrites it as RFC 4180 text.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fusedindex.errors import InputError
from fusedindex.io.parsing import is_number

type Row = list[str]

_QUOTED_CONTENT = r'(?:[^"]++|"")*+'
_UNQUOTED_SEPARATORS = "\t "  # files with these seldom use quoting, so a stray quote is literal
_MAX_STRAY_QUOTES = 3
_MAX_ARROW_BLOCK_BYTES = (1 << 31) - 1


class Record(NamedTuple):
    """One row as RFC 4180 text, without its line terminator."""

    line_number: int  # of its first line, from 1
    text: str
    cell_count: int  # 0 if it has a misplaced quote


class _Patterns(NamedTuple):
    complete_line: re.Pattern[str]  # ends outside quotes
    continued_line: re.Pattern[str]  # ends inside a quoted cell
    padded_cell: re.Pattern[str]  # group 1 omits the spaces that are no part of the value
    quoted_cell: re.Pattern[str]  # in normalized text
    lenient_quoted_cell: re.Pattern[str]  # group 1 is the content; the closing quote is optional
    blank_cells: re.Pattern[str]


@cache
def _compile_patterns(separator: str) -> _Patterns:
    delimiter = re.escape(separator)
    cell = rf'(?:"{_QUOTED_CONTENT}"|(?!")[^{delimiter}\r\n]*+)'
    leading_cells = rf"(?: *+{cell}{delimiter})*+"
    padding = " *+" if separator == " " else '(?: ++(?="))?+'
    return _Patterns(
        complete_line=re.compile(rf"{leading_cells} *+{cell}[\r\n]*+"),
        continued_line=re.compile(rf'{leading_cells} *+"{_QUOTED_CONTENT}'),
        padded_cell=re.compile(rf"{padding}({cell}{delimiter}?)"),
        # The quote precedes the lookbehind, since a search for a literal prefix is much faster.
        quoted_cell=re.compile(rf'"(?<![^{delimiter}]"){_QUOTED_CONTENT}"'),
        lenient_quoted_cell=re.compile(rf'(?<![^{delimiter}\r\n]) *+"({_QUOTED_CONTENT})"?'),
        blank_cells=re.compile(rf'(?:[\s{delimiter}]++|"\s*+"(?!"))*+'),
    )


def parse_block(
    block: bytes,
    separator: str,
    types: Sequence[pa.DataType],
    decimal: str | None = None,
    is_normalized: bool = False,
) -> pa.Table:
    """Parse the UTF-8 `block` into columns of `types`, or raise `pyarrow.ArrowInvalid`.

    `decimal` is the decimal mark. If `is_normalized`, the records come from `iter_records`, and may
    have any length and contain line breaks.
    """
    columns = {str(position): data_type for position, data_type in enumerate(types)}
    block_size = min(len(block) + 1, _MAX_ARROW_BLOCK_BYTES) if is_normalized else None
    return csv.read_csv(
        pa.py_buffer(block),
        csv.ReadOptions(use_threads=False, column_names=list(columns), block_size=block_size),
        csv.ParseOptions(delimiter=separator, newlines_in_values=is_normalized),
        csv.ConvertOptions(column_types=columns, null_values=[""], decimal_point=decimal or "."),
    )


def parse_records(records: Sequence[Record], separator: str) -> pa.Table:
    """Parse `records`, which have the same `cell_count`, into columns of text."""
    block = "\n".join([record.text for record in records]).encode() + b"\n"
    types = [pa.string()] * records[0].cell_count
    return parse_block(block, separator, types, is_normalized=True)


def parse_rows(records: Iterable[Record], separator: str) -> list[Row]:
    """Parse `records`, whose `cell_count` may vary, into lists of cells."""
    rows: list[Row] = []
    for _, run in groupby(records, key=lambda record: record.cell_count):
        table = parse_records(list(run), separator)
        rows += map(list, zip(*(column.to_pylist() for column in table.columns), strict=True))
    return rows


def has_regular_quotes(block: bytes, separator: str) -> bool:
    """Return whether the quotes in `block` only enclose whole cells, each on one line."""
    data = np.frombuffer(b"\n%b\n" % block, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    line_ends = np.flatnonzero(data == ord("\n"))
    opening, closing = quotes[::2], quotes[1::2]
    adjacent_bytes = np.concatenate([data[opening - 1], data[closing + 1]])
    return bool(
        np.array_equal(line_ends.searchsorted(opening), line_ends.searchsorted(closing))
        and np.isin(adjacent_bytes, list(f'{separator}"\r\n'.encode())).all()
    )


def iter_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Yield the normalized records in `lines`, except those whose cells are all blank."""
    patterns = _compile_patterns(separator)
    unread = map(str.strip, lines) if separator == " " else iter(lines)
    pushed_back: deque[str] = deque()

    def read_line() -> str | None:
        return pushed_back.popleft() if pushed_back else next(unread, None)

    def read_quoted_lines(first_line: str) -> list[str] | None:
        """Return the lines of the record at `first_line`, or consume none if it is misquoted."""
        record_lines = [first_line]
        line = first_line
        while not (is_complete := patterns.complete_line.fullmatch(line)):
            if not patterns.continued_line.fullmatch(line) or (next_line := read_line()) is None:
                break
            record_lines.append(next_line)
            line = f'"{next_line}'  # it starts inside the quoted cell
        if is_complete and not _are_separate_rows(record_lines, separator):
            return record_lines
        pushed_back.extendleft(reversed(record_lines[1:]))
        return None

    line_number = 1
    while (line := read_line()) is not None:
        line_count = 1
        if '"' not in line:
            text = " ".join(_split_line(line, " ")) if separator == " " else line.rstrip("\r\n")
            cell_count = text.count(separator) + 1
        elif record_lines := read_quoted_lines(line):
            line_count = len(record_lines)
            text = "".join(record_lines).rstrip("\r\n")
            if text.startswith(" ") or f"{separator} " in text:
                text = "".join(patterns.padded_cell.findall(text))
            cell_count = patterns.quoted_cell.sub("", text).count(separator) + 1
        elif separator in _UNQUOTED_SEPARATORS:
            cells = _split_line(line.replace('"', '""'), separator)
            text = separator.join(f'"{cell}"' for cell in cells)
            cell_count = len(cells)
        else:
            text, cell_count = line, 0
        if not cell_count or not patterns.blank_cells.fullmatch(text):
            yield Record(line_number, text, cell_count)
        line_number += line_count


def _split_line(line: str, separator: str) -> Row:
    """Split `line` at every `separator`, regardless of quotes. A run of spaces counts as one."""
    if separator == " " and line.isascii():
        return line.split()
    cells = line.rstrip("\r\n").split(separator)
    return list(filter(None, cells)) if separator == " " else cells


def _are_separate_rows(lines: list[str], separator: str) -> bool:
    """Return whether `lines`, which one pair of quotes joins, are each a complete row."""
    if len(lines) == 1 or sum(line.count('"') for line in lines) > _MAX_STRAY_QUOTES:
        return False
    rows = [_split_line(line, separator) for line in lines if line.strip()]
    if len(rows) == 1 or len(set(map(len, rows))) > 1:
        return False
    first_numeric, *other_numeric = (
        {position for position, cell in enumerate(row) if is_number(cell)} for row in rows
    )
    if separator == "\t" and not first_numeric:
        return True
    return len(rows[0]) > 1 and any(first_numeric & positions for positions in other_numeric)


def trim_record(record: Record, separator: str, cell_count: int) -> Record | None:
    """Return `record` with `cell_count` cells, or None if it has fewer, or more non-blank ones."""
    if record.cell_count < cell_count:
        return None
    text = record.text.rsplit(separator, record.cell_count - cell_count)[0]
    if not _compile_patterns(separator).blank_cells.fullmatch(record.text, len(text)):
        return None
    return Record(record.line_number, text, cell_count)


def count_cells(text: str, separator: str) -> list[int]:
    """Return the cell count of each non-blank row of `text`, if `separator` is its separator.

    Misplaced quotes are accepted, since a wrong `separator` makes valid quotes look misplaced.
    """
    if '"' in text:
        quoted_cell = _compile_patterns(separator).lenient_quoted_cell
        text = quoted_cell.sub(lambda match: "x" if match[1].strip() else "", text)
    lines = text.replace("\r", "\n").split("\n")
    return [line.count(separator) + 1 for line in lines if line.replace(separator, "").strip()]


def build_quote_error(location: str) -> InputError:
    return InputError(f"{location}: a quote is misplaced or never closed")
