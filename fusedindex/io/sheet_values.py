"""The cells of a worksheet with nothing lost.

fastexcel gives a column one type: "N/A" among numbers is null, and a number among text is rounded.
So the sheet is loaded once as each type, and the loads that accept a cell tell its own type.
The messages for the cells that a load rejects tell error values and durations.
"""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, time, timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from fusedindex.io import arrow
from fusedindex.io.cell_text import list_exact_values, to_text_column
from fusedindex.io.exact_columns import restore_column
from fusedindex.io.options import deduplicate_names

_ERROR_CELL_TYPE = re.compile(rb"""(<(?:\w+:)?c\s[^<>]*?\bt=["'])e(?=["'])""")
_MAX_EXACT_INTEGER = 1 << 53
_ERROR_MESSAGE = re.compile(r"Expected \w+ but got 'Error\((\w+)\)")
_DURATION_MESSAGE = re.compile(r"Expected \w+ but got 'DateTime\(.*TimeDelta")
_ERROR_VALUE_BY_NAME = {
    "Div0": "#DIV/0!",
    "GettingData": "#GETTING_DATA",
    "NA": "#N/A",
    "Name": "#NAME?",
    "Null": "#NULL!",
    "Num": "#NUM!",
    "Ref": "#REF!",
    "Value": "#VALUE!",
}
# fastexcel reads a time of day, and any duration beside one, as a time shortly after
# its epoch, 1900 or 1904.
_NEAR_EPOCH_PATTERN = r"^(189|19[01])\d-\d\d-\d\d "

type SheetLoader = Callable[..., Any]
"""`ExcelReader.load_sheet`, with the sheet and its first row."""


def replace_in_archive(content: bytes, pattern: re.Pattern[bytes], replacement: bytes) -> bytes:
    """Return the ZIP archive `content` with `replacement` for `pattern` in every member."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            target.writestr(name, pattern.sub(replacement, source.read(name)))
    return output.getvalue()


def read_sheet_values(
    content: bytes, sheet: str, line_numbers: Sequence[int], titles: Sequence[str]
) -> pa.Table:
    """Return the rows at `line_numbers`, from 1, of `sheet` in the workbook `content`.

    `titles` names the first columns. A column with neither a title nor a value is left out.
    """
    import fastexcel

    if content.startswith(b"PK"):  # the parser rejects the newer error values, such as #SPILL!
        content = replace_in_archive(content, _ERROR_CELL_TYPE, rb"\1str")
    workbook = fastexcel.read_excel(content)
    load_sheet = partial(workbook.load_sheet, sheet, header_row=None, skip_rows=0)
    names, columns = [], []
    for position, cells in _iter_columns(load_sheet):
        column = _convert_cells([cells[line - 1] for line in line_numbers])
        title = titles[position] if position < len(titles) else ""
        if title or column.null_count < len(column):
            names.append(title)
            columns.append(column)
    return pa.table(columns, deduplicate_names(names))


def select_column(load_sheet: SheetLoader, position: int) -> SheetLoader:
    """Return a loader of the column at `position`, which counts from the first column in use."""
    return partial(load_sheet, use_columns=lambda column: column.index == position)


def may_hold_times(column: pa.Array) -> bool:
    """Return whether fastexcel may have read times of day or durations as the dates of `column`."""
    import pyarrow.compute as pc

    if not (pa.types.is_timestamp(column.type) or pa.types.is_string(column.type)):
        return False
    texts = column.cast(pa.string())
    return bool(pc.any(pc.match_substring_regex(texts, _NEAR_EPOCH_PATTERN)).as_py())


def restore_times(column: pa.Array, load_column: SheetLoader) -> pa.Array:
    """Return `column`, as text if it has times of day or durations. `load_column` loads only it."""
    [(_, cells)] = _iter_columns(load_column)
    if not any(isinstance(cell, time | timedelta) for cell in cells):
        return column
    values = zip(cells, column.to_pylist(), strict=True)
    return to_text_column(
        [cell if isinstance(cell, time | timedelta) else value for cell, value in values]
    )


def _iter_columns(load_sheet: SheetLoader) -> Iterator[tuple[int, list[Any]]]:
    """Yield the position of each column that `load_sheet` loads, and its cells' own values."""
    sheet = load_sheet(dtypes="string")
    positions = [column.index for column in sheet.selected_columns]
    texts, error_cells = _load_with_messages(sheet, _ERROR_MESSAGE)
    loads = [load_sheet(dtypes=dtype).to_arrow() for dtype in ("float", "boolean", "duration")]
    for index, position in enumerate(positions):
        variants = [list_exact_values(load[index]) for load in (texts, *loads)]
        cells = list(map(_select_value, *variants, strict=True))
        for row, match in error_cells.get(position, ()):
            cells[row] = _ERROR_VALUE_BY_NAME[match[1]]
        if any(serial is not None for serial in variants[-1]):
            column = select_column(load_sheet, position)(dtypes="float")
            for row, _ in _load_with_messages(column, _DURATION_MESSAGE)[1].get(position, ()):
                cells[row] = variants[-1][row]
        yield position, cells


def _load_with_messages(
    sheet: Any, pattern: re.Pattern[str]
) -> tuple[pa.RecordBatch, dict[int, list[tuple[int, re.Match[str]]]]]:
    """Return the cells of `sheet`, and by column the rows whose rejection matches `pattern`."""
    batch, rejected = sheet.to_arrow_with_errors()
    matches_by_column: dict[int, list[tuple[int, re.Match[str]]]] = {}
    for cell in rejected.errors if rejected else ():
        if match := pattern.match(cell.detail):
            row, column = cell.offset_position
            matches_by_column.setdefault(column, []).append((row, match))
    return batch, matches_by_column


def _select_value(
    text: str | None, number: Any, flag: bool | None, serial: timedelta | None
) -> Any:
    """Return a cell's own value, given its value as each type.

    Only numbers and booleans have a `flag`. Only dates, times and durations have a `serial`.
    """
    if flag is not None:
        if text in ("true", "false"):
            return flag
        return int(number) if number.is_integer() and abs(number) <= _MAX_EXACT_INTEGER else number
    if serial is None:
        return text
    if text is None:  # a time in OpenDocument, which stores it as a duration
        return serial
    moment = datetime.fromisoformat(text)
    return moment.time() if serial.days == 0 else moment


def _convert_cells(cells: list[Any]) -> arrow.ArrowColumn:
    """Return `cells` as an array of their one type, or else of text."""
    types = arrow.get_value_types(cells)
    if len(types) != 1 or types <= {str, bool, int, float}:
        return restore_column(arrow.from_cells(cells), cells)
    column = pa.array(cells)
    if types == {datetime} and column.cast(pa.date32()).cast(column.type).equals(column):
        return column.cast(pa.date32())
    return column
