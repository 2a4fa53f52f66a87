"""A column of input cells that can report the file and line of each."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusedindex.conversion import is_missing, to_datetime_objects, to_object_array, widen_floats
from fusedindex.errors import InputError
from fusedindex.io.parsing import parse_number
from fusedindex.io.paths import translate_read_errors
from fusedindex.types import Array, Rows

type RowLocator = Callable[[int], str]  # from a row index to its file and line, for a message

IN_MEMORY_PATH = "the table"  # what messages call a table that has no file

SCALAR_TYPES = {str, int, float, bool, date, datetime, type(None)}


@dataclass(frozen=True, eq=False)
class InputColumn:
    """All the cells of one column, in memory."""

    name: str
    values: Array  # (row_count,) numbers, or objects with None or "" for a missing value
    locate_row: RowLocator
    is_untyped: bool = False  # whether the format has only text, so that text may represent numbers
    decimal: str | None = None  # the decimal mark, if the user or the file determines it

    @classmethod
    def from_array(cls, path: Path, name: str, values: Array) -> InputColumn:
        """Build the column `name` from the 1-D array `values` of the array file at `path`."""
        if values.dtype.kind == "f":
            values = widen_floats(values)
        elif values.dtype.kind == "M":
            values = to_datetime_objects(values)
        elif values.dtype.kind not in "biu":
            with translate_read_errors(path):
                values = to_object_array(
                    [cell.decode() if isinstance(cell, bytes) else cell for cell in values.tolist()]
                )
        return cls(name, values, partial(format_row_location, path))

    @classmethod
    def concatenate_shards(cls, shards: Sequence[InputColumn]) -> InputColumn:
        """Concatenate `shards`. Each row keeps the location that it has in its shard."""
        if len(shards) == 1:
            return shards[0]
        starts = np.cumsum([0, *map(len, shards)])
        locate_row = partial(locate_shard_row, [shard.locate_row for shard in shards], starts)
        values = concatenate_cells([shard.values for shard in shards])
        return replace(shards[0], values=values, locate_row=locate_row)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_only_scalars(self) -> bool:
        """Whether every cell is missing, text, a number, a boolean, a date or a time."""
        return self.values.dtype != object or set(map(type, self.values)) <= SCALAR_TYPES

    def take(self, rows: Rows) -> InputColumn:
        """Return the cells at `rows`. The index -1 gives a missing value."""
        values = self.values[rows]
        if (rows < 0).any():
            values = values.astype(object)
            values[rows < 0] = None
        return replace(self, values=values, locate_row=lambda row: self.locate_row(rows[row]))

    def map_cells[Result](self, convert: Callable[[Any], Result], expected: str) -> list[Result]:
        """Return `convert(cell)` for each row, with one call for each distinct cell.

        A cell that is not a scalar raises an InputError that ends with `expected`.
        """
        cells = self.values.tolist()
        if invalid_types := set(map(type, cells)) - SCALAR_TYPES:
            row = next(row for row, cell in enumerate(cells) if type(cell) in invalid_types)
            raise self.build_error(row, expected)
        converted = {cell: convert(cell) for cell in set(cells)}
        return [converted[cell] for cell in cells]

    def normalize_cell(self, cell: Any) -> str:
        """Return `cell` as text that is equal for 1 and 1.0, or for both Unicode forms of é."""
        if isinstance(cell, str | date):
            text = unicodedata.normalize("NFC", str(cell).strip())
            cell = parse_number(text, "," if "," in text else ".") if self.is_untyped else None
            if cell is None or text.isdecimal() or cell % 1:
                return text
        if is_missing(cell):
            return ""
        return str(int(cell) if cell % 1 == 0 else cell)

    def build_error(self, row: int | np.integer[Any], expected: str) -> InputError:
        """Return the error for the cell at `row`. `expected` completes "..., but"."""
        return build_cell_error(
            self.locate_row(int(row)), self.name, self.values.item(row), expected
        )


def locate_shard_row(locators: Sequence[RowLocator], starts: Rows, row: int) -> str:
    """Return the location of `row` among shards that have these `locators` and first rows."""
    index = int(starts.searchsorted(row, "right")) - 1
    return locators[index](int(row - starts[index]))


def format_row_location(path: object, row: int, row_numbers: Sequence[int] | None = None) -> str:
    """Format the location of `row` in `path`. `row_numbers` maps it to the file's numbering."""
    return f"{path}, row {row if row_numbers is None else row_numbers[row]}"


def build_cell_error(location: str, column_name: str, cell: object, expected: str) -> InputError:
    """Return the error for the invalid `cell` at `location`. `expected` completes "..., but"."""
    actual = "has no value" if is_blank(cell) else f"holds {cell!r:.60}"
    return InputError(f"{location}: column {column_name!r} {actual}, but {expected}")


def is_blank(cell: object) -> bool:
    return is_missing(cell) or cell == ""


def concatenate_cells(chunks: Sequence[Array]) -> Array:
    """Concatenate the 1-D `chunks`, as objects if their dtypes differ, so integers stay exact."""
    has_mixed_dtypes = len({chunk.dtype for chunk in chunks}) > 1
    return np.concatenate(chunks, dtype=object if has_mixed_dtypes else None)
