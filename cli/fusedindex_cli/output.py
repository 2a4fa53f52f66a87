"""Results on stdout; progress and messages on stderr.

User data is escaped, so that neither a terminal nor a spreadsheet interprets it.
"""

import csv
import errno
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal

import typer

if TYPE_CHECKING:
    from fusedindex import FusedIndex

OutputFormat = Literal["table", "csv", "json", "jsonl"]  # an assignment, for Typer to inspect
type Row = Sequence[Any]
type Columns = Mapping[str, Any]  # lists or 1-D arrays of equal length, by name
type ProgressCallback = Callable[[str, int, int], None]  # stage, completed steps, total steps

TABLE_DECIMALS = 3  # of scores and probabilities in the table format

# Control characters, line separators, bidirectional overrides and unpaired surrogates.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_ID_DELIMITERS = re.compile(r'[,;|"]')
_ZERO_WIDTH_CATEGORIES = ("Mn", "Me", "Cf")
_BUFFERED_ROW_COUNT = 1000  # these rows determine a table's column widths
_MAX_PADDED_WIDTH = 60
_METADATA_CHUNK_SIZE = 1 << 14  # rows
_PROGRESS_EPSILON = 1e-9  # Rich stops a task's clock once it completes, but more stages follow


def escape_controls(text: str) -> str:
    """Return `text` with the characters that a terminal interprets replaced by escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(message: str = "") -> None:
    """Print `message` as one line on stderr."""
    print(escape_controls(message), file=sys.stderr)


def print_messages(messages: Iterable[str]) -> None:
    for message in messages:
        print_message(message)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: `1 item`, `2,000 items`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback | None]:
    """Yield a callback that updates a progress bar, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    with progress.Progress(
        "{task.description:<10}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("starting", total=None)

        def update_bar(stage: str, completed: int, total: int) -> None:
            bar.update(
                task, description=stage, completed=completed, total=total + _PROGRESS_EPSILON
            )

        yield update_bar


def iter_chunks(columns: Columns, chunk_size: int) -> Iterator[dict[str, Any]]:
    """Yield `columns` in chunks of `chunk_size` rows. Empty columns give one empty chunk."""
    row_count = len(next(iter(columns.values())))
    for start in range(0, row_count or 1, chunk_size):
        yield {name: values[start : start + chunk_size] for name, values in columns.items()}


def iter_chunks_with_metadata(index: FusedIndex, columns: Columns) -> Iterator[dict[str, Any]]:
    """Yield `columns` in chunks, each followed by the metadata in `index` for its `id` column."""
    from fusedindex.items import append_metadata_columns

    for chunk in iter_chunks(columns, _METADATA_CHUNK_SIZE):
        yield append_metadata_columns(chunk, index.metadata(chunk["id"]))


def write_rows(names: Sequence[str], rows: Iterable[Row], output_format: OutputFormat) -> None:
    """Stream `rows` to stdout under the column `names`. If the first rows raise, print nothing."""
    rows = iter(rows)
    first_rows = list(islice(rows, _BUFFERED_ROW_COUNT))
    all_rows = chain(first_rows, rows)
    with _open_stdout(is_data=output_format != "table"):
        if output_format == "table":
            sys.stdout.writelines(_format_table(names, first_rows, all_rows))
        elif output_format == "csv":
            _write_csv(chain([names], all_rows))
        else:
            records = (_format_json(dict(zip(names, row, strict=True))) for row in all_rows)
            if output_format == "json":
                sys.stdout.writelines(_format_json_array(records))
            else:
                sys.stdout.writelines(map("{}\n".format, records))


def write_chunks(chunks: Iterable[Columns], output_format: OutputFormat) -> None:
    """Write `chunks`, which have the same columns, as one table. There must be at least one."""
    chunks = iter(chunks)
    first_chunk = next(chunks)
    rows = chain.from_iterable(map(_convert_to_rows, chain([first_chunk], chunks)))
    write_rows(list(first_chunk), rows, output_format)


def write_ids(ids: Iterable[object]) -> None:
    """Write one of `ids` per line, escaped and quoted so that `--ids` reads it back unchanged."""
    from fusedindex.io import escape_formula

    def format_id(item_id: object) -> str:
        text = str(item_id)
        if text.startswith("'"):
            text = escape_formula(text)
        if _ID_DELIMITERS.search(text):
            return '"' + text.replace('"', '""') + '"'
        return text

    write_lines(map(format_id, ids))


def write_record(
    record: Mapping[str, Any], output_format: OutputFormat, table_lines: Iterable[str]
) -> None:
    """Write one result: `table_lines` in the table format, and `record` in the others."""
    if output_format == "table":
        write_lines(table_lines)
    elif output_format == "csv":
        row = [
            json.dumps(value) if isinstance(value, dict | list) else value
            for value in record.values()
        ]
        write_rows(list(record), [row], output_format)
    else:
        with _open_stdout(is_data=True):
            print(json.dumps(record, indent=2 if output_format == "json" else None))


def write_lines(lines: Iterable[str]) -> None:
    """Write `lines` of human-readable text to stdout."""
    with _open_stdout(is_data=False):
        sys.stdout.writelines(f"{escape_controls(line)}\n" for line in lines)


@contextmanager
def _open_stdout(is_data: bool) -> Iterator[None]:
    """Configure stdout, and exit successfully if its reader, such as `head`, closes the pipe.

    With `is_data`, the output is the same bytes on every platform and in every locale.
    """
    settings = {"encoding": "utf-8", "newline": "\n"} if is_data else {}
    sys.stdout.reconfigure(errors="backslashreplace", **settings)  # type: ignore[union-attr]
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises EINVAL
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def _convert_to_rows(columns: Columns) -> Iterator[Row]:
    lists = [values if isinstance(values, list) else values.tolist() for values in columns.values()]
    return zip(*lists, strict=True)


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_controls(value)
    if isinstance(value, list):
        return escape_controls(", ".join(value))
    if isinstance(value, date):
        return value.isoformat()
    return "" if value is None else str(value).lower()


class _CsvLinePrinter:
    """Prints the lines of a `csv.writer` with LF instead of CRLF.

    The writer keeps its CRLF terminator, since only then does it quote a carriage return.
    """

    def write(self, line: str) -> None:
        line = line.removesuffix("\r\n")
        print(escape_controls(line) if sys.stdout.isatty() else line)


def _write_csv(rows: Iterable[Row]) -> None:
    from fusedindex.io import escape_formula

    def format_csv_cell(value: object) -> str:
        if isinstance(value, list):
            return json.dumps(value, ensure_ascii=False)
        return escape_formula(value) if isinstance(value, str) else _format_cell(value)

    csv.writer(_CsvLinePrinter()).writerows(map(format_csv_cell, row) for row in rows)


def _format_json(record: Mapping[str, Any]) -> str:
    """Return `record` as one line of JSON, in ASCII if it has an unprintable character."""
    text = json.dumps(record, ensure_ascii=False, default=_format_cell)
    return text if text.isprintable() else json.dumps(record, default=_format_cell)


def _format_json_array(records: Iterable[str]) -> Iterator[str]:
    prefix = "["
    for record in records:
        yield f"{prefix}\n  {record}"
        prefix = ","
    yield "[]\n" if prefix == "[" else "\n]\n"


def _measure_width(text: str) -> int:
    """Return the number of terminal cells that `text` takes. Rich is too slow to import here."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
        for char in text
        if unicodedata.category(char) not in _ZERO_WIDTH_CATEGORIES
    )


def _format_table(
    names: Sequence[str], sample_rows: Sequence[Row], rows: Iterable[Row]
) -> Iterator[str]:
    """Yield the lines of `names` and `rows`, with the widths and alignments of `sample_rows`."""
    widths, right_aligned = [], []
    for name, *values in zip(names, *sample_rows, strict=True):
        max_width = max(_measure_width(_format_cell(value)) for value in (name, *values))
        widths.append(min(max_width, _MAX_PADDED_WIDTH))
        right_aligned.append(not any(type(value) in (str, list) for value in values))

    is_bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR")  # only the header
    for row in chain([names], rows):
        cells = []
        for text, width, is_right in zip(
            map(_format_cell, row), widths, right_aligned, strict=True
        ):
            padding = " " * (width - _measure_width(text))
            cells.append(padding + text if is_right else text + padding)
        line = "  ".join(cells).rstrip()
        yield f"{typer.style(line, bold=True) if is_bold else line}\n"
        is_bold = False
