"""A table of any format as Arrow batches, and reading selected columns from its shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.io import arrow, options
from fusedindex.io.columns import (
    InputColumn,
    RowLocator,
    build_cell_error,
    concatenate_cells,
    format_row_location,
)
from fusedindex.io.exact_columns import restore_table
from fusedindex.io.fields import (
    Field,
    decode_cells,
    decode_numbers,
    decode_vectors,
    explain_invalid_vector,
)
from fusedindex.io.parsing import is_number
from fusedindex.io.paths import EmptyTableError, build_shard_mismatch_error, translate_read_errors
from fusedindex.io.sources import (
    FileSource,
    RowSpool,
    Source,
    StreamSource,
    compute_chunk_length,
    concatenate_sources,
    spool_chunks,
)
from fusedindex.types import Array

type Batches = Iterator[tuple[int, pa.Table]]  # the index of each batch's first row, and the batch

HEAD_ROWS = 100

_DEFAULT_BATCH_ROWS = 1 << 16
_WIDTH_PROBE_BATCH_ROWS = 256
_NOMINAL_ROW_WIDTH = 32  # sets the batch size of a scan that reads no feature
_EXACT_IN_FLOAT32 = (pa.float16(), pa.float32(), pa.uint8(), pa.int8(), pa.bool_())


class ScanRequest(NamedTuple):
    """The columns that a scan must return, in order. A format may ignore the other fields."""

    positions: Sequence[int]
    batch_size: int = _DEFAULT_BATCH_ROWS
    start_row: int = 0  # earlier rows are not needed
    numeric_positions: frozenset[int] = frozenset()  # columns that are needed only as numbers


@dataclass(frozen=True)
class Table:
    """An opened table: its first rows, and a function that scans all of them."""

    path: Path | str
    head: pa.Table  # the first rows
    scan: Callable[[ScanRequest], Batches]
    locate_row: RowLocator
    _: KW_ONLY
    row_count: int | None = None  # None if counting the rows requires parsing them
    has_header: bool = True  # if False, the column names are the positions
    is_untyped: bool = False  # whether text may represent numbers
    decimal: str | None = None  # the decimal mark
    sheet: str | None = None  # of a workbook
    index_columns: Sequence[str] = ()  # the columns that the format declares as its row index
    virtual_columns: Mapping[str, range | str] = field(default_factory=dict)  # not in the batches
    other_shards: Sequence[Table] = ()  # those after this one
    excluded: Sequence[str] = ()  # ignored columns, in which the shards may differ
    # Returns this shard with every value as the source has it, if `scan` may alter some.
    read_original: Callable[[], pa.Table] | None = None
    # For `n`, maps row 0 and each `n`th row to a `scan` that starts near it. It is needed only if
    # `scan` ignores `start_row`.
    split_scan: Callable[[int], dict[int, Callable[[ScanRequest], Batches]]] | None = None

    @classmethod
    def from_arrow(cls, path: Path | str, data: pa.Table) -> Table:
        """Wrap the in-memory `data`, with its structs flattened. `path` names it in messages."""
        if not len(data):
            raise EmptyTableError(f"{path} has no rows")
        data = arrow.flatten_structs(data)
        scan = partial(_scan_in_memory, data)
        locate_row = partial(format_row_location, path)
        return cls(path, data.slice(0, HEAD_ROWS), scan, locate_row, row_count=len(data))

    @classmethod
    def from_columns(cls, path: Path | str, columns: arrow.NamedColumns, role: str) -> Table:
        """Convert and wrap `columns`. For the `role` of records, keep their exact values too."""
        data = arrow.from_columns(columns)
        table = cls.from_arrow(path, data)
        if role != "records":
            return table
        # Restored now, since the caller may change its objects later.
        original = restore_table(data, columns)
        return replace(table, read_original=partial(_rename_columns_uniquely, original))

    @cached_property
    def names(self) -> list[str]:
        return [*self.head.column_names, *self.virtual_columns]

    @cached_property
    def fields(self) -> list[Field]:
        heads = list(self.head.columns)
        errors = list(map(arrow.get_column_error, self.head.schema))
        stored_count = len(heads)
        for values in self.virtual_columns.values():
            heads.append(arrow.from_cells(expand_virtual_column(values, len(self.head)).tolist()))
            errors.append(None)
        return [
            Field(position, name, heads[position], self.is_untyped, position < stored_count, error)
            for position, (name, error) in enumerate(zip(self.names, errors, strict=True))
        ]

    def validate_readable(self, fields: Sequence[Field]) -> None:
        """Raise for the first of `fields` whose first cells cannot be read."""
        for column in fields:
            if column.error is not None:
                raise self.build_column_error(column.name, column.error)

    def build_column_error(self, name: str, reason: object) -> InputError:
        return InputError(
            f"{self.path}: column {name!r} cannot be read: {reason}; "
            "if it is not needed, pass --ignore-column"
        )

    def read_fields(
        self, fields: Sequence[Field], groups: Sequence[Sequence[Field]] = ()
    ) -> tuple[list[InputColumn], list[Source]]:
        """Read all the shards. Return `fields` in memory, and a source for each of `groups`.

        A group is one feature: several columns of numbers, or one column of vectors.
        """
        spools = [RowSpool() for _ in groups]
        vector_widths = [self._find_vector_width(group[0]) for group in groups]
        requested = list(chain(fields, *groups))
        columns_by_shard, sources_by_shard = [], []
        for shard in (self, *self.other_shards):
            order = self.align_shard(shard, requested)
            shard.validate_readable([shard.fields[order[column.position]] for column in requested])
            decoders = [
                FeatureDecoder(shard, [order[column.position] for column in group], width)
                for group, width in zip(groups, vector_widths, strict=True)
            ]
            positions = [order[column.position] for column in fields]
            columns, sources = shard._read_shard(positions, decoders, spools)
            columns_by_shard.append(columns)
            sources_by_shard.append(sources)

        sources = [concatenate_sources(shards) for shards in zip(*sources_by_shard, strict=True)]
        for source, group, width in zip(sources, groups, vector_widths, strict=True):
            source.titles = () if width else [column.name for column in group]
        columns = [
            InputColumn.concatenate_shards(shards) for shards in zip(*columns_by_shard, strict=True)
        ]
        return columns, sources

    def _find_vector_width(self, column: Field) -> int:
        """Return the length of the first valid vector in `column`, or 0 if it holds numbers."""
        if column.kind != "vector":
            return 0
        request = ScanRequest([column.position], _WIDTH_PROBE_BATCH_ROWS)
        batches = (batch[0] for _, batch in self.scan(request))
        with translate_read_errors(self.path):
            for cells in chain([column.head.slice(0, 1), column.head], batches):
                lengths, _ = decode_vectors(cells)
                if (lengths > 0).any():
                    return int(lengths[lengths > 0][0])
        raise InputError(f"{self.path}: column {column.name!r} holds no vector")

    def align_shard(self, shard: Table, requested: Sequence[Field]) -> list[int]:
        """Return the position in `shard` of each column, or -1 for an ignored one that it lacks."""
        if shard.names == self.names:
            return list(range(len(self.names)))
        order = options.find_name_indices(shard.names, self.names)
        matched = {position for position in order if position >= 0}
        missing = [name for name, position in zip(self.names, order, strict=True) if position < 0]
        surplus = [name for position, name in enumerate(shard.names) if position not in matched]
        is_one_to_one = len(matched) + len(missing) == len(order)
        if (
            not is_one_to_one
            or any(order[column.position] < 0 for column in requested)
            or not all(options.is_covered(name, self.excluded) for name in missing + surplus)
        ):
            raise build_shard_mismatch_error(self.path, self.names, shard.path, shard.names)
        return order

    def _read_shard(
        self,
        positions: Sequence[int],
        decoders: Sequence[FeatureDecoder],
        spools: Sequence[RowSpool],
    ) -> tuple[list[InputColumn], list[Source]]:
        """Return this shard's columns at `positions`, and a source for each of `decoders`.

        If `row_count` is unknown, the file is parsed once, now, and its features go to `spools`.
        Otherwise they are decoded on demand.
        """
        chunks: dict[int, list[Array]] = {
            position: [] for position in positions if position < self.head.num_columns
        }
        row_count = self.row_count or 0
        if chunks or not self.row_count:
            eager_decoders = () if self.row_count else decoders
            with translate_read_errors(self.path):
                for first_row, batch, features in self.iter_batches(list(chunks), eager_decoders):
                    for position, values in zip(chunks, batch.columns, strict=False):
                        chunks[position].append(self._decode_cells(position, values))
                    for spool, rows in zip(spools, features, strict=False):
                        spool.append(rows)
                    row_count = first_row + len(batch)

        def build_column(position: int) -> InputColumn:
            name = self.names[position]
            if position in chunks:
                values, is_untyped = concatenate_cells(chunks[position]), self.is_untyped
            else:
                values = expand_virtual_column(self.virtual_columns[name], row_count)
                is_untyped = True
            return InputColumn(name, values, self.locate_row, is_untyped, self.decimal)

        def build_source(decoder: FeatureDecoder, spool: RowSpool) -> Source:
            if self.row_count:
                shape = row_count, decoder.width
                return StreamSource(self.path, shape, decoder.dtype, decoder.scan_rows)
            return FileSource(self.path, decoder.read_into_spool, spool.finish_slice())

        sources = list(map(build_source, decoders, spools, strict=True))
        return list(map(build_column, positions)), sources

    def _decode_cells(self, position: int, values: arrow.ArrowColumn) -> Array:
        try:
            return decode_cells(values, self.is_untyped)
        except arrow.CONVERSION_ERRORS as error:
            raise self.build_column_error(self.names[position], error) from error

    def iter_batches(
        self, positions: Sequence[int], decoders: Sequence[FeatureDecoder], start_row: int = 0
    ) -> Iterator[tuple[int, pa.Table, list[Array]]]:
        """Yield each batch's first row index, the batch, and the rows from each of `decoders`.

        The columns at `positions` come first in the batch. Rows before `start_row` may be skipped.
        """
        feature_positions = chain.from_iterable(decoder.positions for decoder in decoders)
        # At least one column is scanned, to count the rows.
        scanned = list(dict.fromkeys(chain(positions, feature_positions))) or [0]
        batch_positions = {position: index for index, position in enumerate(scanned)}
        selections = [
            [batch_positions[position] for position in decoder.positions] for decoder in decoders
        ]
        numeric = chain(*(decoder.positions for decoder in decoders if not decoder.is_vector))
        batch_size = compute_chunk_length(
            sum(decoder.width for decoder in decoders) or _NOMINAL_ROW_WIDTH
        )
        request = ScanRequest(scanned, batch_size, start_row, frozenset(numeric) - set(positions))
        for first_row, batch in self.scan(request):
            features = [
                decoder.decode_batch(batch.select(selection), first_row)
                for decoder, selection in zip(decoders, selections, strict=True)
            ]
            yield first_row, batch, features


def expand_virtual_column(values: range | str, row_count: int) -> Array:
    """Return `row_count` cells: the start of a range, or a repeated constant."""
    if isinstance(values, range):
        return np.array(values[:row_count])
    return to_object_array([values] * row_count)


def _rename_columns_uniquely(data: pa.Table) -> pa.Table:
    return data.rename_columns(options.deduplicate_names(data.column_names))


def _scan_in_memory(data: pa.Table, request: ScanRequest) -> Batches:
    for first_row in range(request.start_row, len(data), request.batch_size):
        yield first_row, data.select(request.positions).slice(first_row, request.batch_size)


class FeatureDecoder:
    """Decodes the columns of `table` at `positions` as the rows of one feature.

    `vector_width` is the length of the vectors in a single column, or 0 for columns of numbers.
    """

    def __init__(self, table: Table, positions: Sequence[int], vector_width: int) -> None:
        # A source pickles without rows.
        self.table = replace(table, head=None, other_shards=(), read_original=None)
        self.positions = positions
        self.column_names = [table.names[position] for position in positions]
        self.is_vector = vector_width > 0
        self.width = vector_width or len(positions)
        types = (arrow.unwrap_column(table.head[position]).type for position in positions)
        value_types = (getattr(data_type, "value_type", data_type) for data_type in types)
        fits_float32 = table.row_count and all(each in _EXACT_IN_FLOAT32 for each in value_types)
        self.dtype = np.float32 if fits_float32 else np.float64

    def scan_rows(self, start_row: int) -> Iterator[tuple[int, Array]]:
        """Yield each batch's first row index and rows. Those before `start_row` may be skipped."""
        for first_row, _, (rows,) in self.table.iter_batches([], [self], start_row):
            yield first_row, rows

    def read_into_spool(self) -> Source:
        """Parse the file again, as an unpickled source must."""
        return spool_chunks(rows for _, rows in self.scan_rows(0))

    def decode_batch(self, batch: pa.Table, first_row: int) -> Array:
        """Return `batch`, which starts at `first_row`, as a (len(batch), width) array."""
        if self.is_vector:
            rows = self._decode_vectors(batch[0], first_row)
        else:
            rows = decode_numbers(batch, self.table.decimal, self.dtype)
        # In a text format, NaN is rejected here, where its line is known.
        if self.table.is_untyped or not self.table.row_count:
            is_finite = np.isfinite(np.asarray(rows))
            if not is_finite.all():
                row, position = np.argwhere(~is_finite)[0].tolist()
                position = 0 if self.is_vector else position
                cell = batch[position][row].as_py()
                raise self._build_number_error(first_row + row, self.column_names[position], cell)
        return rows

    def _build_number_error(self, row: int, column_name: str, cell: object) -> InputError:
        expected = "a feature needs a finite number"
        other_mark = "." if self.table.decimal == "," else ","
        if isinstance(cell, str) and other_mark in cell and is_number(cell):
            expected += f": if {other_mark!r} is the decimal mark, pass --decimal {other_mark}"
        elif row == 0 and not self.table.has_header:
            expected += ": if this line names the columns, pass --header"
        if isinstance(cell, float):  # or NaN would be reported as a blank cell
            cell = str(cell)
        return build_cell_error(self.table.locate_row(row), column_name, cell, expected)

    def _decode_vectors(self, column: arrow.ArrowColumn, first_row: int) -> Array:
        """Return the vectors in `column` as rows. A missing vector is a masked row."""
        lengths, values = decode_vectors(column, self.dtype)
        is_invalid = (lengths != self.width) & (lengths != 0)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            location, name = self.table.locate_row(first_row + row), self.column_names[0]
            if lengths[row] < 0:
                cell = column[row].as_py()
                expected = f"a feature needs numbers: it {explain_invalid_vector(cell)}"
                raise build_cell_error(location, name, cell, expected)
            raise InputError(
                f"{location}: column {name!r} has {lengths[row]} values, "
                f"but earlier rows have {self.width}"
            )
        if lengths.all():
            return values.reshape(-1, self.width)
        rows: Array = np.ma.MaskedArray(np.zeros((len(lengths), self.width), self.dtype), True)
        rows[lengths > 0] = values.reshape(-1, self.width)
        return rows
