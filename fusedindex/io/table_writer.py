"""Writing Arrow tables as CSV, Parquet, JSON Lines or Excel."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from fusedindex.errors import InputError, MissingExtraError
from fusedindex.io.cell_text import format_cell, list_exact_values
from fusedindex.io.output_file import open_atomically, validate_output_path
from fusedindex.io.parsing import is_number

_BATCH_ROWS = 1 << 14
_PARQUET_GROUP_ROWS = 1 << 17
# Text that a spreadsheet could run. Without a letter, as in a phone number, it names no function.
_EXECUTABLE_TEXT = re.compile(r"\s*(?:[=@]|[+-].*?[^\W\d])", re.DOTALL)


class _TableStream(NamedTuple):
    """Consecutive `parts` of one table. What is written does not depend on where they end."""

    schema: pa.Schema
    row_count: int
    parts: Iterator[pa.Table]

    def iter_batches(self, size: int) -> Iterator[pa.Table]:
        """Yield `size` rows at a time, and then any that remain."""
        pending = pa.Table.from_batches([], self.schema)
        for part in self.parts:
            pending = pa.concat_tables([pending, part])
            while len(pending) >= size:
                yield pending[:size]
                pending = pending[size:]
        if len(pending):
            yield pending


def validate_table_path(path: Path, inputs: Iterable[str | PathLike[str]]) -> None:
    """Raise now what `write_table` would raise for `path`, before the cost of the table."""
    validate_output_path(path, inputs)
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"the output {path} has no known format: use {', '.join(_WRITERS)}")
    if suffix == ".xlsx" and not find_spec("xlsxwriter"):
        raise MissingExtraError(f"writing {path} needs: pip install 'fusedindex[excel]'")


def write_table(
    parts: Iterable[pa.Table], row_count: int, path: Path, inputs: Iterable[str | PathLike[str]]
) -> None:
    """Write a table atomically in the format of the suffix of `path`, which is none of `inputs`.

    parts: at least one, with the same schema and `row_count` rows in all. They are read one by one.
    """
    validate_table_path(path, inputs)
    remaining_parts = iter(parts)
    first_parts = iter([first_part := next(remaining_parts)])
    table = _TableStream(first_part.schema, row_count, chain(first_parts, remaining_parts))
    del first_part  # so that it is freed once it is written
    with open_atomically(path) as file:
        _WRITERS[path.suffix.lower()](table, file)


def _iter_rows(
    table: _TableStream, convert_column: Callable[[pa.ChunkedArray], list[Any]]
) -> Iterator[tuple[Any, ...]]:
    for batch in table.iter_batches(_BATCH_ROWS):
        yield from zip(*map(convert_column, batch.columns), strict=True)


def _write_delimited(table: _TableStream, file: BinaryIO, delimiter: str) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_escape_executable_text, table.schema.names))
    writer.writerows(_iter_rows(table, _list_csv_cells))
    text.detach()  # flushes, and leaves `file` open


def _list_csv_cells(column: pa.ChunkedArray) -> list[str]:
    return [
        _escape_executable_text(format_cell(value))
        if isinstance(value, str | bytes)
        else format_cell(value)
        for value in list_exact_values(column)
    ]


def _escape_executable_text(text: str) -> str:
    return f"'{text}" if _EXECUTABLE_TEXT.match(text) and not is_number(text) else text


def _write_json_lines(table: _TableStream, file: BinaryIO) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=format_cell).encode
    names = table.schema.names
    for row in _iter_rows(table, _list_json_values):
        file.write(f"{encode(dict(zip(names, row, strict=True)))}\n".encode())


def _list_json_values(column: pa.ChunkedArray) -> list[Any]:
    values = list_exact_values(column)
    if pa.types.is_floating(column.type) or pa.types.is_nested(column.type):
        return list(map(_replace_non_finite, values))
    return values


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with None for NaN and text for an infinity, since JSON has neither."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return value


def _write_parquet(table: _TableStream, file: BinaryIO) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(file, table.schema) as writer:
        for batch in table.iter_batches(_PARQUET_GROUP_ROWS):
            writer.write_table(batch.combine_chunks())


def _write_excel(table: _TableStream, file: BinaryIO) -> None:
    from fusedindex.io.excel_writer import write_workbook

    write_workbook(table.schema.names, _iter_rows(table, list_exact_values), table.row_count, file)


_WRITERS: dict[str, Callable[[_TableStream, BinaryIO], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".xlsx": _write_excel,
}
