"""Dictionary-encoded columns, so that equal cells are stored, parsed and normalized once."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.io import arrow
from fusedindex.io.columns import SCALAR_TYPES, InputColumn, RowLocator, concatenate_cells
from fusedindex.io.fields import decode_cells
from fusedindex.io.partitions import LOCAL_EXECUTOR, Partitions, compute_boundaries
from fusedindex.types import Array, Bits, Rows

_ENTRY_TYPE = pa.large_string()
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
# This selects the untyped text that `decode_cells` may change, by a space or an apostrophe.
_UNDECODED_PATTERN = r"^[^!-&(-~]|[^!-~]$"


@dataclass(frozen=True, eq=False)
class CellDictionary:
    """The cells `entries[indices]` of one partition of a column.

    entries: Arrow text, or else values as in `InputColumn`. Each occurs in some row, and two may be
        equal. Text is in the order of its first row.
    cache: the results of `compute_once`, or None if they are not kept.
    """

    entries: pa.Array | Array
    indices: Array
    cache: dict[Hashable, Any] | None = None

    @classmethod
    def from_cells(cls, values: Array) -> Self:
        if values.dtype.kind in "biuf":
            bits = values.view(f"u{values.itemsize}")  # 0.0 and -0.0 are different text
            _, first_rows, indices = np.unique(bits, return_index=True, return_inverse=True)
            return cls(values[first_rows], _narrow_indices(indices))
        cells = values.tolist()
        types = arrow.get_value_types(cells)
        # Cells of other types can be unhashable, or equal as 1 and True are.
        if len(types) > 1 or not types <= SCALAR_TYPES:
            return cls(to_object_array(cells), np.arange(len(cells)))
        index_by_cell = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
        indices = np.fromiter(map(index_by_cell.__getitem__, cells), np.int64, len(cells))
        return cls(to_object_array(list(index_by_cell)), _narrow_indices(indices))

    @classmethod
    def from_arrow(cls, chunks: Sequence[arrow.ArrowColumn], is_untyped: bool) -> Self:
        """Return the cells that `decode_cells` gives for `chunks`."""
        arrays = list(map(arrow.unwrap_column, chunks))
        if all(array.type in _TEXT_TYPES for array in arrays):
            text = pa.chunked_array([array.cast(_ENTRY_TYPE) for array in arrays], _ENTRY_TYPE)
            with suppress(pa.ArrowInvalid):  # `decode_cells` reports text that is not UTF-8
                return cls._from_text(text.combine_chunks(), is_untyped)
        cells = [decode_cells(array, is_untyped) for array in arrays]
        return cls.from_cells(concatenate_cells(cells))

    @classmethod
    def _from_text(cls, text: pa.Array, is_untyped: bool) -> Self:
        import pyarrow.compute as pc  # slow to import, and tables of features do not need it

        encoded = text.dictionary_encode(null_encoding="encode")
        entries = encoded.dictionary
        entries.validate(full=True)
        if is_untyped:
            is_selected = pc.match_substring_regex(entries, _UNDECODED_PATTERN)
            if cells := decode_cells(entries.filter(is_selected), is_untyped).tolist():
                entries = pc.replace_with_mask(entries, is_selected, arrow.from_cells(cells))
        return cls(entries, _narrow_indices(arrow.to_cells(encoded.indices)))

    def __len__(self) -> int:
        return len(self.indices)

    def __sizeof__(self) -> int:
        """Return about the bytes of the cells, by which a cluster's worker manages its memory."""
        return int(self.entries.nbytes + self.indices.nbytes)

    @property
    def is_text(self) -> bool:
        return isinstance(self.entries, pa.Array)

    def get_dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.is_text else self.entries.dtype

    def get_cell_types(self) -> set[type]:
        """Return the types of the cells that are not None."""
        if isinstance(self.entries, pa.Array):
            return {str} if self.entries.null_count < len(self.entries) else set()
        entries = self.entries if self.entries.dtype == object else self.entries[:1]
        return arrow.get_value_types(entries.tolist())

    def with_cache(self) -> CellDictionary:
        return CellDictionary(self.entries, self.indices, {})

    def with_entries(self, entries: pa.Array | Array) -> CellDictionary:
        return CellDictionary(entries, self.indices)

    def compute_once[Result](self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `function(self, *arguments)`, from the `cache` if it is there."""
        cache = {} if self.cache is None else self.cache
        if (function, arguments) not in cache:
            cache[function, arguments] = function(self, *arguments)
        result: Result = cache[function, arguments]
        return result

    def list_entries(self) -> list[Any]:
        return self.compute_once(_list_entries)

    def count_entries(self) -> Rows:
        """Return the number of rows of each entry."""
        return np.bincount(self.indices, minlength=len(self.entries))

    def count_rows(self, is_selected: Bits | Sequence[bool]) -> int:
        """Return the number of rows whose entry `is_selected`."""
        return int(np.count_nonzero(np.asarray(is_selected, bool)[self.indices]))

    def find_first_row(self, is_selected: Bits | Sequence[bool]) -> int | None:
        """Return the first row whose entry `is_selected`, or None."""
        is_selected_row = np.asarray(is_selected, bool)[self.indices]
        return int(is_selected_row.argmax()) if is_selected_row.any() else None

    def take_text(self, rows: Rows | slice = slice(None)) -> pa.Array:
        """Return the cells at `rows`, if `is_text`."""
        return self.entries.take(arrow.from_numbers(self.indices[rows]))

    def take_cells(self, rows: Rows | None = None) -> Array:
        """Return the cells at `rows`, or all of them."""
        indices = self.indices if rows is None else self.indices[rows]
        if not self.is_text:
            return self.entries[indices]
        if rows is None or len(rows) >= len(self.entries):
            return to_object_array(self.list_entries())[indices]
        return to_object_array(self.take_text(rows).to_pylist())


def _list_entries(part: CellDictionary) -> list[Any]:
    return list(part.entries.tolist())


def _narrow_indices(indices: Array) -> Array:
    return indices.astype(np.min_scalar_type(indices.max(initial=0)))


@dataclass(frozen=True, eq=False)
class PartitionedColumn(Partitions):
    """An `InputColumn` whose parts are each a `CellDictionary`."""

    name: str
    locate_row: RowLocator = str
    is_untyped: bool = False
    decimal: str | None = None

    @classmethod
    def from_column(cls, column: InputColumn) -> Self:
        return cls(
            LOCAL_EXECUTOR,
            [CellDictionary.from_cells(column.values)],
            compute_boundaries([len(column)]),
            column.name,
            column.locate_row,
            column.is_untyped,
            column.decimal,
        )

    @classmethod
    def from_cells(cls, values: Array, name: str = "") -> Self:
        return cls.from_column(InputColumn(name, values, str))

    @cached_property
    def cell_types(self) -> set[type]:
        """The types of the cells that are not None."""
        return set().union(*self.map_parts(CellDictionary.get_cell_types))

    @property
    def has_only_scalars(self) -> bool:
        return self.cell_types <= SCALAR_TYPES

    def with_cache(self) -> Self:
        """Return this column with parts that keep what is parsed, for as long as it is in use."""
        return self.transform_parts(CellDictionary.with_cache)

    def find_first_row(self, select_entries: Callable[[CellDictionary], list[bool]]) -> int | None:
        """Return the first row whose entry is selected in its part, or None."""
        rows = self.map_parts(lambda part: part.find_first_row(select_entries(part)))
        found_rows = zip(self.first_rows, rows, strict=True)
        return next((start + row for start, row in found_rows if row is not None), None)

    def take(self, rows: Rows) -> InputColumn:
        """Return the cells at the ascending `rows`, which is not empty."""
        cells = concatenate_cells(self.map_rows(CellDictionary.take_cells, rows))
        return self._build_column(cells, lambda row: self.locate_row(int(rows[row])))

    def collect(self) -> InputColumn:
        """Return all the cells, in this process."""
        cells = concatenate_cells(self.map_parts(CellDictionary.take_cells))
        return self._build_column(cells, self.locate_row)

    def _build_column(self, cells: Array, locate_row: RowLocator) -> InputColumn:
        return InputColumn(self.name, cells, locate_row, self.is_untyped, self.decimal)

    def build_error(self, row: int, expected: str) -> InputError:
        """Return the error for the cell at `row`. `expected` completes "..., but"."""
        return self.take(np.array([row])).build_error(0, expected)


def read_row(columns: Sequence[PartitionedColumn], row: int) -> list[Array]:
    """Return the cell of each of `columns`, which have the same partitions, as a (1,) array."""
    [index], part_rows = columns[0].locate_rows(np.array([row]))
    parts = ([column.parts[index]] for column in columns)
    return columns[0].executor.compute_all(_take_from_each, part_rows, *parts)[0]


def _take_from_each(rows: Rows, *parts: CellDictionary) -> list[Array]:
    return [part.take_cells(rows) for part in parts]
