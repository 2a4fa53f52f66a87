"""Opening a delimited text file, and scanning it in parallel blocks.

Most blocks go straight to the parser. An irregular one is first normalized, record by record.
"""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fusedindex.errors import InputError
from fusedindex.io import arrow
from fusedindex.io.csv import dialect, parser
from fusedindex.io.csv.header import read_column_names
from fusedindex.io.csv.parser import Record
from fusedindex.io.options import ReadOptions, TableHints
from fusedindex.io.paths import EmptyTableError, is_gzipped, open_file
from fusedindex.io.table import HEAD_ROWS, Batches, ScanRequest, Table
from fusedindex.parallel import get_cpu_count, start_job

MAX_BLOCK_BYTES = 4 << 20

_BASE_BLOCK_BYTES = 1 << 20
_BLOCK_BYTES_PER_COLUMN = 1 << 14  # each column costs a call per block, which larger blocks repay
_MAX_THREADS = 8  # each holds a few blocks in memory
_NORMALIZED_BATCH_CHARACTERS = 1 << 20
_ALIGNMENT_PADDING = re.compile(rb"  |^ | \s")
_ALIGNMENT_PROBE_BYTES = 1 << 16


def open_csv(path: Path, options: ReadOptions, hints: TableHints) -> Table:
    """Open the delimited text file at `path`, inferring its dialect and its header."""
    with open_file(path, options.codec) as text:
        lines = dialect.read_sample_lines(text, HEAD_ROWS)
    is_multicolumn = hints.role in ("features", "pairs")
    separator, rows, is_word2vec = dialect.parse_sample(path, lines, is_multicolumn)
    if not rows:
        raise EmptyTableError(f"{path} is empty")
    width = dialect.count_columns(rows)
    file = CsvFile(path, path.absolute(), options.codec, separator, rows[0][0], width, width)
    header_options = replace(options, header=False) if is_word2vec else options
    column_names, has_header = read_column_names(path, rows, file.count_rows, header_options, hints)

    body = rows[1:] if has_header else rows
    first_line, first_row = body[0]
    columns = dialect.transpose_rows([row for _, row in body], width)
    decimal = options.decimal or dialect.detect_decimal_mark(columns)
    cell_count = max(len(first_row), width)
    file = replace(file, first_line=first_line, cell_count=cell_count, decimal=decimal)
    return Table(
        path,
        pa.table(list(map(arrow.from_cells, columns)), column_names),
        file.scan_batches,
        file.locate_row,
        has_header=has_header,
        is_untyped=True,
        decimal=decimal,
        index_columns=column_names[:1] if is_word2vec else (),
        split_scan=None if is_gzipped(path) else file.split_scan,  # gzip has no random access
    )


class _Checkpoint(NamedTuple):
    """Where a scan can start: at `row`, which is `skipped_lines` after the file's `offset`.

    has_irregular_quotes: whether the rest of the file must be normalized.
    """

    row: int
    offset: int
    skipped_lines: int
    has_irregular_quotes: bool = False


class _Block(NamedTuple):
    """Whole UTF-8 lines, which start `skipped_lines` after the file's `offset`."""

    data: bytes
    offset: int
    skipped_lines: int


@dataclass(frozen=True)
class CsvFile:
    """A delimited text file whose dialect is known."""

    path: Path  # as the user gave it, for messages
    absolute_path: Path
    encoding: str
    separator: str
    first_line: int  # the line number of row 0, from 1
    column_count: int
    cell_count: int  # exceeds `column_count` if rows end in separators
    decimal: str | None = None

    def locate_row(self, row: int) -> str:
        """Return the path and line of `row`. This rereads the file, so scans count no lines."""
        skipped_lines = self.first_line - 1
        with open_file(self.absolute_path, self.encoding) as text:
            records = parser.iter_records(islice(text, skipped_lines, None), self.separator)
            record = next(islice(records, row, None))
        return f"{self.path}, line {skipped_lines + record.line_number}"

    def count_rows(self) -> int:
        return sum(len(batch) for _, batch in self.scan_batches(ScanRequest([0])))

    def scan_batches(self, request: ScanRequest, start: _Checkpoint | None = None) -> Batches:
        """Yield the columns of `request`, from `start` or else from row 0."""
        for checkpoint, batch in self._scan_with_checkpoints(request, start):
            yield checkpoint.row, batch

    def split_scan(self, max_rows: int) -> dict[int, Callable[[ScanRequest], Batches]]:
        """Implement `Table.split_scan`. Only parsing shows where rows start, so this scans once."""
        scans: dict[int, Callable[[ScanRequest], Batches]] = {}
        for checkpoint, batch in self._scan_with_checkpoints(ScanRequest([0]), None):
            for row in range(len(scans) * max_rows, checkpoint.row + len(batch), max_rows):
                scans[row] = partial(self.scan_batches, start=checkpoint)
        return scans

    def _scan_with_checkpoints(
        self, request: ScanRequest, start: _Checkpoint | None
    ) -> Iterator[tuple[_Checkpoint, pa.Table]]:
        """Yield where each batch starts, and the batch. Parsing runs a few blocks ahead."""
        start = start or _Checkpoint(0, 0, self.first_line - 1)
        blocks = self._iter_blocks(start.offset, start.skipped_lines)
        if start.has_irregular_quotes:
            yield from self._parse_irregular_blocks(blocks, request.positions, start.row, True)
            return
        jobs = (
            (block, start_job(partial(self._parse_regular_block, block.data, request)))
            for block in blocks
        )
        pending = deque(islice(jobs, min(get_cpu_count(), _MAX_THREADS) + 1))
        first_row = start.row
        while pending:
            block, get_result = pending.popleft()
            pending.extend(islice(jobs, 1))
            parsed = get_result()
            batches: Iterable[tuple[_Checkpoint, pa.Table]] = [
                (_Checkpoint(first_row, block.offset, block.skipped_lines), parsed)
            ]
            if parsed is None:
                irregular: Iterable[_Block] = [block]
                if has_quotes := b'"' in block.data:  # a quoted cell may continue in the next block
                    irregular = chain(irregular, [later for later, _ in pending], blocks)
                    pending.clear()
                batches = self._parse_irregular_blocks(
                    irregular, request.positions, first_row, has_quotes
                )
            for checkpoint, batch in batches:
                if len(batch):
                    yield checkpoint, batch
                    first_row += len(batch)

    def _iter_blocks(self, offset: int, lines_to_skip: int) -> Iterator[_Block]:
        """Yield the file from `lines_to_skip` lines after `offset`, a result of its `tell`."""
        size = min(MAX_BLOCK_BYTES, _BASE_BLOCK_BYTES + self.column_count * _BLOCK_BYTES_PER_COLUMN)
        needs_transcoding = self.encoding != "utf-8-sig"
        with open_file(self.absolute_path, self.encoding if needs_transcoding else None) as file:
            file.seek(offset)
            while data := file.read(size) + file.readline():
                if needs_transcoding:
                    data = data.encode()
                skipped_lines = 0
                if lines_to_skip:
                    lines = data.splitlines(keepends=True)
                    skipped_lines = min(lines_to_skip, len(lines))
                    data = b"".join(lines[skipped_lines:])
                    lines_to_skip -= skipped_lines
                yield _Block(data, offset, skipped_lines)
                offset = file.tell()

    def _parse_regular_block(self, block: bytes, request: ScanRequest) -> pa.Table | None:
        """Return the columns of `request`, or None unless each line of `block` is a valid row."""
        if b'"' in block:
            if not parser.has_regular_quotes(block, self.separator):
                return None
        elif self.separator == " " and _ALIGNMENT_PADDING.search(block[:_ALIGNMENT_PROBE_BYTES]):
            block = b"\n".join(b" ".join(line.split()) for line in block.splitlines())
        types = [
            pa.float64() if position in request.numeric_positions else pa.string()
            for position in range(self.column_count)
        ]
        types += [pa.null()] * (self.cell_count - self.column_count)
        try:
            table = parser.parse_block(block, self.separator, types, self.decimal)
        except pa.ArrowInvalid:  # normalization either repairs the row, or reports its line
            return None
        # A line of only separators is not a row, and only normalization drops it.
        if request.numeric_positions:
            may_have_blank_row = table[min(request.numeric_positions)].null_count > 0
        else:
            blank_line = rb'[\r\n][ \t"%b]+[\r\n]' % re.escape(self.separator.encode())
            may_have_blank_row = bool(re.search(blank_line, b"\n%b\n" % block))
        return None if may_have_blank_row else table.select(request.positions)

    def _parse_irregular_blocks(
        self, blocks: Iterable[_Block], positions: Sequence[int], first_row: int, has_quotes: bool
    ) -> Iterator[tuple[_Checkpoint, pa.Table]]:
        """Yield the columns at `positions` as text. `blocks` start at the row `first_row`."""
        # Of each block: the number of its first line among `blocks`, and its location in the file.
        block_starts: list[tuple[int, int, int]] = []

        def iter_line_lists() -> Iterator[list[str]]:
            line_number = 1
            for block in blocks:
                block_starts.append((line_number, block.offset, block.skipped_lines))
                lines = list(io.TextIOWrapper(io.BytesIO(block.data), "utf-8-sig", newline=""))
                line_number += len(lines)
                yield lines

        def parse_batch(row: int, records: list[Record]) -> tuple[_Checkpoint, pa.Table]:
            line_number = records[0].line_number
            block_line_number, offset, skipped_lines = next(
                start for start in reversed(block_starts) if start[0] <= line_number
            )
            skipped_lines += line_number - block_line_number
            batch = parser.parse_records(records, self.separator).select(positions)
            return _Checkpoint(row, offset, skipped_lines, has_quotes), batch

        lines = chain.from_iterable(iter_line_lists())
        records: list[Record] = []
        character_count = 0
        for row, record in enumerate(parser.iter_records(lines, self.separator), first_row):
            if record.cell_count != self.column_count:
                record = self._trim_record(record, row)
            records.append(record)
            character_count += len(record.text)
            if character_count >= _NORMALIZED_BATCH_CHARACTERS:
                yield parse_batch(first_row, records)
                first_row, records, character_count = row + 1, [], 0
        if records:
            yield parse_batch(first_row, records)

    def _trim_record(self, record: Record, row: int) -> Record:
        """Return `record` without its surplus blank cells, or raise the error for `row`."""
        if not record.cell_count:
            raise parser.build_quote_error(self.locate_row(row))
        trimmed = parser.trim_record(record, self.separator, self.column_count)
        if trimmed is None:
            raise InputError(
                f"{self.locate_row(row)}: {record.text!r:.60} has {record.cell_count} cells "
                f"where the table has {self.column_count}"
            )
        return trimmed
