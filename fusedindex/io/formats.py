"""The reader of each table format.

To add a format, write a function `(path, options, hints) -> Table` under `@register_reader`, and
add its suffixes to `paths.TABLE_FORMATS`. `Table.from_arrow` wraps loaded data.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fusedindex.errors import InputError, MissingExtraError
from fusedindex.io import arrow
from fusedindex.io.columns import format_row_location
from fusedindex.io.csv.dialect import skip_title
from fusedindex.io.csv.header import read_column_names
from fusedindex.io.csv.reader import open_csv
from fusedindex.io.options import BARE_VALUE_COLUMN, ReadOptions, TableHints, is_covered
from fusedindex.io.parsing import is_number
from fusedindex.io.paths import EmptyTableError, open_file, split_suffix
from fusedindex.io.sheet_values import (
    may_hold_times,
    read_sheet_values,
    replace_in_archive,
    restore_times,
    select_column,
)
from fusedindex.io.table import HEAD_ROWS, Batches, ScanRequest, Table

if TYPE_CHECKING:
    from fastexcel import ExcelReader
    from pyarrow.parquet import ParquetFile

type TableReader = Callable[[Path, ReadOptions, TableHints], Table]

READERS: dict[str, TableReader] = {"delimited": open_csv}

_MAX_JSON_BATCH_RECORDS = 1 << 13
_JSON_MEMORY_FACTOR = 32  # divides the batch size, since Python objects are larger than floats
_PARQUET_BUFFER_BYTES = 1 << 16
_XLSX_ERROR_VALUE = re.compile(rb"""(\st=["']e["'][^<>]*>(?:<f[^<>]*>(?:[^<]*</f>)?)?<v>)#[^<]*""")


def register_reader(format_name: str) -> Callable[[TableReader], TableReader]:
    """Return a decorator that adds a function to `READERS` under `format_name`."""

    def add_reader(reader: TableReader) -> TableReader:
        READERS[format_name] = reader
        return reader

    return add_reader


# JSON and JSON Lines


@register_reader("json")
def open_json(path: Path, options: ReadOptions, hints: TableHints) -> Table:
    """Open the JSON or JSON Lines file at `path`. Each record is an object or a bare list.

    Features are streamed, so the first records determine their columns. Any other table is loaded,
    and has the keys of all its records.
    """
    file = _JsonFile(path, path.absolute(), options.codec, options.excluded)
    is_streamed = hints.role == "features"
    records = islice(file.iter_records(), HEAD_ROWS if is_streamed else None)
    columns = arrow.transpose_records([record for _, record in records])
    if not columns:
        raise EmptyTableError(f"{path} is empty")
    if not is_streamed:
        return replace(Table.from_columns(path, columns, hints.role), locate_row=file.locate_row)
    data = arrow.from_columns(columns)
    non_null_names = {name for name in data.column_names if data[name].null_count < len(data)}
    scan = partial(file.scan_batches, data.column_names, non_null_names)
    return Table(path, data, scan, file.locate_row)


@dataclass(frozen=True)
class _JsonFile:
    path: Path  # as the user gave it, for messages
    absolute_path: Path
    encoding: str
    excluded: Sequence[str]  # the ignored columns

    def iter_records(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Yield the location of each record, such as `line 3`, and its flattened fields."""
        with open_file(self.absolute_path, self.encoding) as text:
            first_lines = list(islice(filter(None, map(str.strip, text)), 2))
            text.seek(0)
            if self._is_json_lines(first_lines):
                values = (
                    (f"line {number}", self._parse_value(line, number))
                    for number, line in enumerate(map(str.strip, text), 1)
                    if line
                )
            else:
                records = _extract_records(self.path, self._parse_value(text.read(), 1))
                values = ((f"record {number}", value) for number, value in enumerate(records, 1))
            for location, value in values:
                record = (
                    arrow.flatten_record(value)
                    if isinstance(value, dict)
                    else {BARE_VALUE_COLUMN: value}
                )
                yield location, record

    def _is_json_lines(self, first_lines: list[str]) -> bool:
        """Return whether the file has one value per line, given two non-blank `first_lines`."""
        are_values = all(line[0] + line[-1] in ("{}", "[]") for line in first_lines)
        if are_values and len(first_lines) != 1:
            return True
        return split_suffix(self.path)[1] != ".json" and first_lines[0] != "["

    def _parse_value(self, text: str, line_number: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.path}, line {line_number + error.lineno - 1} is not one JSON value: "
                f"{error.msg} at character {error.colno}"
            ) from None

    def locate_row(self, row: int) -> str:
        location, _ = next(islice(self.iter_records(), row, None))
        return f"{self.path}, {location}"

    def scan_batches(
        self, column_names: Sequence[str], non_null_names: set[str], request: ScanRequest
    ) -> Batches:
        """Yield the columns of `request`. Raise for a vector that is not in `non_null_names`."""
        requested = [column_names[position] for position in request.positions]
        batch_size = min(request.batch_size // _JSON_MEMORY_FACTOR + 1, _MAX_JSON_BATCH_RECORDS)
        records = self.iter_records()
        first_row = 0
        while batch := list(islice(records, batch_size)):
            for location, record in batch:
                for name in record.keys() - non_null_names:
                    is_vector = isinstance(record[name], list) and float in map(type, record[name])
                    if is_vector and not is_covered(name, self.excluded):
                        raise InputError(
                            f"{self.path}, {location}: none of the first {HEAD_ROWS} records has "
                            f"{name!r}: move one that has it to the top"
                        )
            columns = arrow.transpose_records([record for _, record in batch], requested)
            table = arrow.from_columns(columns)
            arrow.validate_columns(table, self.path)
            yield first_row, table
            first_row += len(batch)


def _extract_records(path: Path, document: Any) -> list[Any]:
    """Return the records of `document`: a list, an object that wraps one, or one of columns."""
    if isinstance(document, list):
        is_one_vector = float in map(type, document)
        return [document] if is_one_vector else document
    if not isinstance(document, dict):
        return [document]
    values = list(document.values())
    entry_types = [
        type(value[0]) if isinstance(value, list) and value else None for value in values
    ]
    if entry_types.count(dict) == 1:
        return list(values[entry_types.index(dict)])
    are_lists = None not in entry_types
    if are_lists and {list, str} & set(entry_types) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if len(values) > 1 and (are_lists or all(isinstance(value, dict) for value in values)):
        raise InputError(
            f"{path}: its keys could name items or columns: save it as a list of records, "
            "as pandas' to_json(orient='records') does"
        )
    return [document]


# Parquet


@register_reader("parquet")
def open_parquet(path: Path, options: ReadOptions, hints: TableHints) -> Table:
    """Open the Parquet file at `path`, with the row index that pandas saved in it."""
    with _open_parquet_file(path) as file:
        row_count, schema = file.metadata.num_rows, file.schema_arrow
        if not row_count:
            raise EmptyTableError(f"{path} has no rows")
        head = _read_parquet_head(file)
    index_columns, range_columns = [], {}
    for level in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(level, str):
            index_columns.append(level)
        elif level["name"] not in head.column_names:  # pandas saves a range as its bounds only
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == row_count:
                range_columns[str(level["name"] or "__index_level_0__")] = values
    return Table(
        path,
        head,
        partial(_scan_parquet, path.absolute(), head.column_names),
        partial(format_row_location, path),
        row_count=row_count,
        index_columns=[*index_columns, *range_columns],
        virtual_columns=range_columns,
    )


def _open_parquet_file(path: Path) -> ParquetFile:
    """Open `path` to be read a page at a time, however large its row groups are."""
    from pyarrow import parquet

    return parquet.ParquetFile(
        path,
        buffer_size=_PARQUET_BUFFER_BYTES,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside the years 1677 to 2262
        page_checksum_verification=True,
    )


def _read_parquet_head(file: ParquetFile) -> pa.Table:
    """Read the first rows of `file`. A corrupt column is an error only if it is used."""

    def read_column(name: str) -> pa.Array:
        return next(file.iter_batches(HEAD_ROWS, columns=[name]))[name]

    try:
        return arrow.from_batch(next(file.iter_batches(HEAD_ROWS)))
    except OSError, pa.ArrowException:
        loaders = [(name, partial(read_column, name)) for name in file.schema_arrow.names]
        row_count = min(HEAD_ROWS, file.metadata.num_rows)
        return arrow.flatten_structs(arrow.build_table(loaders, row_count))


def _scan_parquet(path: Path, column_names: Sequence[str], request: ScanRequest) -> Batches:
    requested = list(dict.fromkeys(column_names[position] for position in request.positions))
    # Arrow selects by name, and returns all the columns that share one in the file's order.
    selectors = [
        (column_names[position], column_names[:position].count(column_names[position]))
        for position in request.positions
    ]
    first_row = 0
    with _open_parquet_file(path) as file:
        for group in range(file.num_row_groups):
            row_count = file.metadata.row_group(group).num_rows
            if first_row + row_count <= request.start_row:
                first_row += row_count
                continue
            for batch in file.iter_batches(request.batch_size, [group], requested):
                table = arrow.from_batch(batch)
                find_positions = table.schema.get_all_field_indices
                positions = [find_positions(name)[occurrence] for name, occurrence in selectors]
                yield first_row, table.select(positions)
                first_row += len(batch)


# Excel and OpenDocument


@register_reader("excel")
def open_excel(path: Path, options: ReadOptions, hints: TableHints) -> Table:
    """Open the sheet `hints.member` of `path`, or else the first. Error cells become nulls."""
    try:
        import fastexcel
    except ImportError:
        raise MissingExtraError(f"reading {path} needs: pip install 'fusedindex[excel]'") from None
    content = path.read_bytes()
    try:
        return _open_sheet(path, content, fastexcel.read_excel(content), options, hints)
    except fastexcel.CalamineError as error:
        # The parser has no option to accept the newer error values, such as #SPILL!.
        if "Unsupported cell error value" not in str(error):
            raise
    workbook = fastexcel.read_excel(replace_in_archive(content, _XLSX_ERROR_VALUE, rb"\1#N/A"))
    return _open_sheet(path, content, workbook, options, hints)


def _open_sheet(
    path: Path, content: bytes, workbook: ExcelReader, options: ReadOptions, hints: TableHints
) -> Table:
    sheet_names = workbook.sheet_names
    sheet = hints.member if hints.member in sheet_names else sheet_names[0]
    if sheet != hints.member and len(sheet_names) > 1:
        options.add_remark(f"{path}: read the sheet {sheet!r}; name another as {path}:SHEET")
    load_sheet: Callable[..., Any] = partial(
        workbook.load_sheet, sheet, header_row=None, schema_sample_rows=None
    )
    head = load_sheet(skip_rows=0, n_rows=HEAD_ROWS, dtypes="string").to_arrow()
    texts = ([(cell or "").strip() for cell in column.to_pylist()] for column in head.columns)
    numbered_rows = enumerate(zip(*texts, strict=True), 1)
    rows = skip_title(path, [(line, list(row)) for line, row in numbered_rows if any(row)], ",")

    def read_rows(first_line: int) -> tuple[pa.Table, list[int]]:
        """Return the non-empty rows from `first_line` on, and their line numbers."""
        positions = list(range(head.num_columns))
        columns = _load_sheet_columns(partial(load_sheet, skip_rows=first_line - 1), positions)
        is_filled = np.any([column.is_valid().to_pylist() for column in columns], axis=0)
        data = pa.table(columns, list(map(str, positions))).filter(arrow.from_numbers(is_filled))
        return data, (first_line + np.flatnonzero(is_filled)).tolist()

    def count_rows() -> int:
        return len(read_rows(rows[0][0])[0])

    column_names, has_header = read_column_names(path, rows, count_rows, options, hints)
    first_line, _ = rows[1 if has_header else 0]
    data, line_numbers = read_rows(first_line)
    titles = column_names if has_header else list(map(str, range(data.num_columns)))
    read_original = partial(read_sheet_values, content, sheet, line_numbers, titles)
    requested = list(chain(*options.roles.to_lists())) if has_header else []
    positions = [
        position
        for position, name in enumerate(column_names)
        if data[position].null_count < len(data) or is_covered(name, requested)
    ]
    data = data.select(positions).rename_columns([column_names[position] for position in positions])
    return replace(
        Table.from_arrow(path, data),
        locate_row=partial(format_row_location, path, row_numbers=line_numbers),
        has_header=has_header,
        is_untyped=True,
        decimal=options.decimal,
        sheet=sheet,
        read_original=read_original,
    )


def _load_sheet_columns(load_sheet: Callable[..., Any], positions: list[int]) -> list[pa.Array]:
    """Load the columns at `positions` as Arrow arrays.

    fastexcel infers no type for a column with #NAME?, or with durations among other values. Each
    load parses the whole sheet, so such columns are found by bisection, and given a type.
    """
    import fastexcel

    # `use_columns=positions` would count from column A, not from the first column in use.
    load_columns = partial(load_sheet, use_columns=lambda column: column.index in positions)
    try:
        columns = load_columns().to_arrow().columns
    except fastexcel.CalamineCellError, fastexcel.UnsupportedColumnTypeCombinationError:
        if len(positions) == 1:
            return [restore_times(_load_mixed_column(load_columns), load_columns)]
    else:
        return [
            restore_times(column, select_column(load_sheet, position))
            if may_hold_times(column)
            else column
            for position, column in zip(positions, columns, strict=True)
        ]
    middle = len(positions) // 2
    halves = positions[:middle], positions[middle:]
    return [column for half in halves for column in _load_sheet_columns(load_sheet, half)]


def _load_mixed_column(load_column: Callable[..., Any]) -> pa.Array:
    """Load a column as floats if it has only numbers, which text would round, or else as text."""
    texts = load_column(dtypes="string").to_arrow()[0]
    numbers = load_column(dtypes="float").to_arrow()[0]
    has_only_numbers = all(is_number(text) for text in texts.drop_null().to_pylist())
    return numbers if has_only_numbers and numbers.null_count == texts.null_count else texts
