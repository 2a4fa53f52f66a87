"""Writing rows as an Excel workbook. A value that Excel would alter is written as text."""

import io
import math
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from tempfile import TemporaryDirectory
from typing import BinaryIO

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from fusedindex.errors import LimitError
from fusedindex.io.cell_text import format_cell

_MAX_ROWS = (1 << 20) - 1  # below the header
_MAX_COLUMNS = 1 << 14
_MAX_CELL_CHARACTERS = (1 << 15) - 1
_MAX_DIGITS = 15  # significant ones
_MIN_YEAR = 1901  # Excel has no date before 1900, and takes that for a leap year
_COLUMN_WIDTH = 18  # characters; a date that does not fit is shown as ####
_LIMIT_ADVICE = "write .csv or .parquet instead"


def write_workbook(
    names: Sequence[str], rows: Iterable[Sequence[object]], row_count: int, file: BinaryIO
) -> None:
    """Write one sheet of the `row_count` `rows` to `file`, under the column `names`."""
    if row_count > _MAX_ROWS or len(names) > _MAX_COLUMNS:
        raise LimitError(
            f"the table has {row_count:,} rows and {len(names):,} columns, but a sheet holds "
            f"{_MAX_ROWS:,} and {_MAX_COLUMNS:,}: {_LIMIT_ADVICE}"
        )
    content = io.BytesIO()  # after a failed write, the library would leave its archive open
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        try:
            with Workbook(content, options) as workbook:
                writer = _SheetWriter(workbook, names)
                for row_index, row in enumerate(rows, 1):
                    for column_index, value in enumerate(row):
                        writer.write_cell(row_index, column_index, value)
        except FileCreateError as error:
            raise OSError(str(error)) from error
    file.write(content.getbuffer())


class _SheetWriter:
    """Adds a sheet to `workbook`, with a frozen header of `names`."""

    def __init__(self, workbook: Workbook, names: Sequence[str]) -> None:
        self._names = names
        self._sheet = workbook.add_worksheet()
        self._text_format = workbook.add_format({"num_format": "@"})
        self._integer_format = workbook.add_format({"num_format": "0"})
        self._date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        self._time_format = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._clock_format = workbook.add_format({"num_format": "hh:mm:ss"})
        self._duration_format = workbook.add_format({"num_format": "[h]:mm:ss"})
        self._sheet.set_column(0, len(names) - 1, _COLUMN_WIDTH)
        self._sheet.freeze_panes(1, 0)
        header_format = workbook.add_format({"num_format": "@", "bold": True})
        for column, name in enumerate(names):
            self._write_text(0, column, name, header_format)

    def write_cell(self, row: int, column: int, value: object) -> None:
        match value:
            case None | "":
                pass
            case str():
                self._write_text(row, column, value, self._text_format)
            case bool():
                self._sheet.write_boolean(row, column, value)
            case int() if abs(value) < 10**_MAX_DIGITS:
                self._sheet.write_number(row, column, value, self._integer_format)
            case float() if math.isfinite(value):
                self._sheet.write_number(row, column, value)
            case Decimal() if len(value.as_tuple().digits) <= _MAX_DIGITS:
                self._sheet.write_number(row, column, value)
            case datetime(tzinfo=None, microsecond=0) if value.year >= _MIN_YEAR:
                self._sheet.write_datetime(row, column, value, self._time_format)
            case date() if not isinstance(value, datetime) and value.year >= _MIN_YEAR:
                self._sheet.write_datetime(row, column, value, self._date_format)
            case time(tzinfo=None, microsecond=0):
                self._sheet.write_datetime(row, column, value, self._clock_format)
            case timedelta(microseconds=0) if value.days >= 0:  # Excel shows no negative one
                self._sheet.write_number(row, column, value / timedelta(1), self._duration_format)
            case _:
                self._write_text(row, column, format_cell(value), self._text_format)

    def _write_text(self, row: int, column: int, text: str, cell_format: object) -> None:
        if len(text) > _MAX_CELL_CHARACTERS:
            raise LimitError(
                f"row {row:,} has {len(text):,} characters in column {self._names[column]!r:.80}, "
                f"but a cell of a sheet holds {_MAX_CELL_CHARACTERS:,}: {_LIMIT_ADVICE}"
            )
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter would copy this into the sheet as XML. It escapes fragments of rich text.
            self._sheet.write_rich_string(row, column, text[0], text[1], text[2:], cell_format)
        else:
            self._sheet.write_string(row, column, text, cell_format)
