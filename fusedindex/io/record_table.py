"""A table of records in partitions, for callers that extract its features themselves."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np
import xxhash

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError, LimitError
from fusedindex.io import arrow, join, schema
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn, read_row
from fusedindex.io.column_types import Converter, convert_to_text, infer_converter, parse_metadata
from fusedindex.io.columns import InputColumn, is_blank
from fusedindex.io.fields import Field
from fusedindex.io.id_columns import parse_unique_ids, try_parse_unique_ids
from fusedindex.io.options import (
    TOTAL_ROW_NAMES,
    ColumnRoles,
    ReadOptions,
    TableHints,
    find_name_index,
    fold_name,
    is_covered,
    is_id_name,
    is_row_index_name,
    match_name_case,
    rank_id_names,
)
from fusedindex.io.parsing import is_amount, is_integer
from fusedindex.io.partitions import LOCAL_EXECUTOR, Executor
from fusedindex.io.paths import InputLocation, InputSpec, detect_format, locate_input
from fusedindex.io.sources import Source
from fusedindex.io.table import Table
from fusedindex.io.table_loader import open_table
from fusedindex.io.table_spans import SplitTable
from fusedindex.limits import MAX_RECORD_BYTES
from fusedindex.types import Array, Rows

_TYPE_SAMPLE_SIZE = 500  # cells
_MIN_ROWS_WITH_TOTALS = 3
_STREAMED_FORMATS = ("delimited", "parquet")  # the others are loaded whole when they are opened


@dataclass(frozen=True)
class RecordTable:
    """A table's records. Ignored columns are never read, so only their names are here."""

    split: SplitTable
    boundaries: Rows  # of the partitions of every column
    columns: list[PartitionedColumn]  # all but the ids, the vectors and a saved row index
    vectors: dict[str, Source]
    ids: Array | None
    key: PartitionedColumn | None  # the column that gave the ids
    excluded: list[str]  # the ignored columns, whether or not this table has them
    uncompared: list[str]  # the metadata columns, which are stored but not compared
    options: ReadOptions

    @property
    def source(self) -> Table:
        return self.split.table

    @property
    def executor(self) -> Executor:
        return self.split.executor

    @property
    def row_count(self) -> int:
        return int(self.boundaries[-1])

    @property
    def id_column(self) -> str | None:
        return None if self.key is None else self.key.name

    def apply_roles(self, excluded: Sequence[str], roles: ColumnRoles) -> RecordTable:
        """Return the table without the `excluded` columns, or itself if nothing changes.

        If its ids came from one of those or of `roles.metadata`, `roles.id` gives them instead.
        """
        columns, key, ids = self.columns, self.key, self.ids
        is_guessed = key is not None and self.options.roles.id is None and key.name != roles.id
        ineligible = [*excluded, *roles.metadata] if is_guessed else excluded
        if key and is_covered(key.name, ineligible):
            candidates = [*columns, key]
            position = find_name_index(
                [column.name for column in columns], filter(None, [roles.id])
            )
            key = None if position is None else columns[position]
            ids = None if key is None else parse_unique_ids(key.collect())
            columns = [column for column in candidates if column is not key]
        columns = [column for column in columns if not is_covered(column.name, excluded)]
        vectors = {
            name: rows for name, rows in self.vectors.items() if not is_covered(name, excluded)
        }
        if key is self.key and columns == self.columns and vectors.keys() == self.vectors.keys():
            return self
        return replace(self, columns=columns, vectors=vectors, ids=ids, key=key)

    def convert_metadata(self, kinds: Mapping[str, str | None]) -> dict[str, Array]:
        """Return the columns as metadata, under the names and `kinds` that an index has."""
        titles = {column.name for column in self.columns}
        metadata = {}
        for column in self.columns:
            name = match_name_case(list(kinds), column.name)
            if name in titles or name in metadata:  # two titles differ only in letter case
                name = column.name
            cached = column.with_cache()
            converter = self._find_converter(cached, kinds.get(name))
            metadata[name] = cached.transform_parts(converter).collect().values
        return metadata

    def convert_values(self, column: PartitionedColumn) -> PartitionedColumn:
        """Return `column` typed as metadata. If it is plain text, no cell is converted."""
        rows = np.arange(0, self.row_count, self.row_count // _TYPE_SAMPLE_SIZE + 1)
        with suppress(InputError):
            # The message is discarded, and locating a row for it may read the whole file.
            sample = replace(column.take(rows), locate_row=str)
            converted = parse_metadata(sample, None, replace(self.options, remarks=[]))
            if arrow.get_value_types(converted.tolist()) == {str}:
                return column
        converter = self._find_converter(column, None)
        if converter is convert_to_text and column.cell_types == {str}:
            return column
        return column.transform_parts(converter)

    def read_cells(self, row: int) -> dict[str, Any]:
        """Return the `columns` at `row`, as the source has them."""
        cells = zip(self.columns, read_row(self.columns, row), strict=True)
        return {column.name: cell.item() for column, cell in cells}

    def read_values(self, row: int) -> dict[str, Any]:
        """Return the `columns` at `row`, with the types that all their cells suggest."""
        values = {}
        for column, cell in zip(self.columns, read_row(self.columns, row), strict=True):
            converter = self._find_converter(column, None)
            values[column.name] = converter(CellDictionary.from_cells(cell)).take_cells().item()
        return values

    @cached_property
    def _converters(self) -> dict[tuple[str, str | None], Converter]:
        """The results of `_find_converter`, by the column's name and the kind."""
        return {}

    def _find_converter(self, column: PartitionedColumn, kind: str | None) -> Converter:
        if (column.name, kind) not in self._converters:
            try:
                converter = infer_converter(column, kind, self.options)
            except InputError as error:
                if kind is not None:
                    raise
                # Records are expected to contain mistyped dates and amounts.
                self.options.add_remark(f"column {column.name!r} is kept as text: {error}")
                converter = infer_converter(column, "text", self.options)
            self._converters[column.name, kind] = converter
        return self._converters[column.name, kind]


def read_record_table(
    source: InputSpec,
    options: ReadOptions | None = None,
    source_column: str | None = None,
    executor: Executor = LOCAL_EXECUTOR,
) -> RecordTable:
    """Read `source`: a path, data frame, Arrow table, dataset, dict of columns or list of dicts.

    The ids are a column that `options` names, or that is named like ids. Text that is merely
    unique, such as a title, stays a column. The caller checks `options.found` for unknown columns.

    source_column: if the table has it, ids need to differ only among rows with one value of it.
    executor: reads and holds the columns. Only those of ids and sources are collected.
    """
    options = options or ReadOptions()
    target = locate_input(source)
    if executor.is_remote:
        _validate_remote_input(target)
    table = open_table(target, options, TableHints("records", target.member))

    excluded = [*options.excluded, *_resolve_names(table, options.roles.ignore, options)]
    options.mark_ignored_as_found(table.names)
    saved_metadata = set(map(fold_name, options.index_schema.roles.metadata))
    uncompared = [name for name in table.names if fold_name(name) in saved_metadata]
    uncompared += _resolve_names(table, options.roles.metadata, options)
    allowed = [field for field in table.fields if not is_covered(field.name, excluded)]
    selection = options.find_member_positions(table, target.member)
    selected = {field for field in allowed if not selection or field.position in selection}

    explicit_key = _find_explicit_key(table, allowed, options)
    comparable = [field for field in allowed if field.name not in uncompared]
    key_fields = [explicit_key] if explicit_key else _find_key_candidates(table, comparable)
    compared = [field for field in comparable if field in selected]
    vector_fields = [field for field in compared if field.kind == "vector"]
    if executor.is_remote and vector_fields:
        raise InputError(
            f"{table.path}: column {vector_fields[0].name!r} holds vectors, which a cluster cannot "
            "link: pass --ignore-column, or link on one machine"
        )
    requested = selected.difference(vector_fields).union(key_fields)
    fields = [field for field in allowed if field in requested]

    # The first rows are in memory already, so a long cell among them need not be read again.
    text_fields = [field for field in compared if field.kind == "text"]
    samples = [CellDictionary.from_cells(to_object_array(field.sample)) for field in text_fields]
    _validate_text_length([field.name for field in text_fields], 0, *samples)
    split = SplitTable.from_table(table, executor)
    all_columns = list(map(_decode_text, split.read_columns(fields)))
    if not all_columns or not len(all_columns[0]):
        raise InputError(f"{table.path} holds no records, or only ignored columns")
    groups = [[field] for field in vector_fields]
    vectors = table.read_fields([], groups)[1] if groups else []
    columns = dict(zip(fields, all_columns, strict=True))

    scope_index = find_name_index([each.name for each in fields], filter(None, [source_column]))
    scope = None if scope_index is None else all_columns[scope_index]
    key, ids = _read_key([columns[field] for field in key_fields], explicit_key is not None, scope)
    stored = [
        column
        for field, column in columns.items()
        if field in selected and column is not key and _should_store(column, table, options)
    ]
    if compared_columns := [column for column in stored if column.name not in uncompared]:
        executor.compute_all(
            partial(_validate_text_length, [column.name for column in compared_columns]),
            compared_columns[0].first_rows,
            *(column.parts for column in compared_columns),
        )
    _validate_last_row(all_columns, options)
    return RecordTable(
        split=split,
        boundaries=all_columns[0].boundaries,
        columns=stored,
        vectors={field.name: rows for field, rows in zip(vector_fields, vectors, strict=True)},
        ids=ids,
        key=key,
        excluded=list(dict.fromkeys(excluded)),
        uncompared=uncompared,
        options=options,
    )


def _validate_remote_input(target: InputLocation) -> None:
    if not target.paths:
        raise InputError(
            "the workers of a cluster read files, not a table in memory: save it as Parquet or "
            "CSV, and pass its path"
        )
    for path in target.paths:
        if detect_format(path) not in _STREAMED_FORMATS:
            raise InputError(
                f"{path} cannot be read in partitions on a cluster: save it as Parquet or CSV"
            )


def _resolve_names(table: Table, columns: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the titles that `columns`, given by name or position, have in `table`."""
    return [table.names[position] for position in options.find_positions(table, columns)]


def _find_explicit_key(table: Table, allowed: list[Field], options: ReadOptions) -> Field | None:
    """Return the id column that the caller named, or else the one that the index was built with."""
    position = options.find_position(table, options.roles.id)
    if options.roles.id is not None and position is None:
        raise InputError(f"{table.path} has no column {options.roles.id!r}")
    if position is None:
        position = options.find_position(table, options.index_schema.roles.id)
    if position is None:
        return None
    if (field := table.fields[position]) not in allowed:
        raise InputError(f"{table.path}: column {field.name!r} holds the ids, so cannot be ignored")
    return field


def _find_key_candidates(table: Table, fields: list[Field]) -> Sequence[Field]:
    named_like_ids = [
        field
        for field in fields
        if rank_id_names([field.name]) or field.name in table.index_columns
        if fold_name(field.name) != "name"
    ]
    return schema.select_id_candidates(schema.rank_id_fields(named_like_ids, table.index_columns))


def _read_key(
    candidates: list[PartitionedColumn], is_explicit: bool, scope: PartitionedColumn | None
) -> tuple[PartitionedColumn | None, Array | None]:
    """Return the one of `candidates` that has the ids, and those; or None for both."""
    collected = [column.collect() for column in candidates]
    if (key := join.choose_id_column(collected)) is None:
        return None, None
    ids = _read_ids(key, is_explicit, None if scope is None else scope.collect())
    return None if ids is None else candidates[collected.index(key)], ids


def _read_ids(key: InputColumn, is_explicit: bool, scope: InputColumn | None) -> Array | None:
    """Return the ids in `key`. Unless `is_explicit`, return None if they are not valid ids.

    scope: a column within each of whose values the ids must differ, or None for the whole table.
    """
    if not is_explicit and key.has_only_scalars and join.is_default_row_index(key):
        return None
    scopes = None if scope is None else scope.values
    if is_explicit or is_id_name(key.name):
        return parse_unique_ids(key, scopes)
    return try_parse_unique_ids(key, scopes)


def _decode_text(column: PartitionedColumn) -> PartitionedColumn:
    """Decode a binary column that is all UTF-8, which is how some Parquet writers store text."""
    if bytes in column.cell_types:
        with suppress(UnicodeDecodeError):
            decoded = column.transform_parts(_decode_entries)
            decoded.map_parts(len)  # raises the error of any part
            return decoded
    return column


def _decode_entries(part: CellDictionary) -> CellDictionary:
    cells = [cell.decode() if type(cell) is bytes else cell for cell in part.list_entries()]
    return part.with_entries(to_object_array(cells))


def _should_store(column: PartitionedColumn, table: Table, options: ReadOptions) -> bool:
    """Return False for a saved row index, and for values that have no metadata kind."""
    if not column.has_only_scalars and list not in column.cell_types:
        options.add_remark(
            f"{table.path}: column {column.name!r} is left out, since it holds no text, numbers, "
            "dates or tags"
        )
        return False
    requested = [*options.roles.keep, *options.roles.metadata, *options.index_schema.metadata_types]
    if not is_row_index_name(column.name) or is_covered(column.name, requested):
        return True
    if not all(column.map_parts(_has_only_integers)):
        return True
    if not join.is_default_row_index(column.collect()):
        options.add_remark(
            f"{table.path}: column {column.name!r} is left out as a row index: see --keep-column"
        )
    return False


def _has_only_integers(part: CellDictionary) -> bool:
    return all(is_blank(cell) or is_integer(str(cell)) for cell in part.list_entries())


def _validate_last_row(columns: list[PartitionedColumn], options: ReadOptions) -> None:
    """Raise if the last row of `columns` has only a word such as "Total", and then amounts."""
    last_row = len(columns[0]) - 1
    cells = zip(columns, read_row(columns, last_row), strict=True)
    texts = {column: str(cell[0]) for column, cell in cells if not is_blank(cell[0])}
    if len(texts) < 2 or len(columns[0]) < _MIN_ROWS_WITH_TOTALS:
        return
    column, (label, *amounts) = next(iter(texts)), texts.values()
    is_totals = fold_name(label) in TOTAL_ROW_NAMES and all(map(is_amount, amounts))
    if is_totals and not is_covered(column.name, options.roles.keep):
        advice = f"remove it, or pass --keep-column {column.name}"
        raise column.build_error(last_row, f"a row of totals is no record: {advice}")


def _validate_text_length(names: list[str], first_row: int, *parts: CellDictionary) -> None:
    """Raise for the first record that exceeds `MAX_RECORD_BYTES`, before it is normalized.

    parts: of the columns `names`, in a partition that starts at `first_row`.
    """
    bounds = (
        arrow.count_bytes(part.entries) if part.is_text else _count_characters(part)
        for part in parts
    )
    if sum(lengths.max(initial=0) for lengths in bounds) <= MAX_RECORD_BYTES:
        return
    cell_lengths = np.array([_count_characters(part)[part.indices] for part in parts])
    totals = cell_lengths.sum(axis=0)
    row = int((totals > MAX_RECORD_BYTES).argmax())
    if totals[row] > MAX_RECORD_BYTES:
        raise LimitError(
            f"record {first_row + row:,} has {totals[row]:,} characters of text, most in column "
            f"{names[cell_lengths[:, row].argmax()]!r}, but the limit is {MAX_RECORD_BYTES:,} "
            "bytes: shorten the text, or pass --ignore-column or --metadata-column"
        )


def _count_characters(part: CellDictionary) -> Rows:
    """Return the length of each entry of text or tags, and 0 for any other."""
    lengths = (
        sum(len(str(tag)) for tag in cell) if type(cell) is list else length_hint(cell)
        for cell in part.list_entries()
    )
    return np.fromiter(lengths, np.int64, len(part.entries))


def compute_row_hashes(split: SplitTable) -> list[str]:
    """Return a hash of each row of `split`, whatever the order and the roles of its columns."""
    fields = [field for field in split.table.fields if field.kind != "vector"]
    fields.sort(key=lambda field: field.name)
    parts = (column.parts for column in _read_valid_columns(split, fields))
    return list(chain.from_iterable(split.executor.compute_all(_hash_rows, *parts)))


def _hash_rows(*parts: CellDictionary) -> list[str]:
    rows = zip(*(part.take_cells().tolist() for part in parts), strict=True)
    return [compute_hash(repr(row)) for row in rows]


def compute_hash(text: str) -> str:
    """Return a hash of `text`. It starts with a letter, so spreadsheets do not round it."""
    return f"h{xxhash.xxh3_64_hexdigest(text.encode())}"


def _read_valid_columns(split: SplitTable, fields: list[Field]) -> list[PartitionedColumn]:
    """Return the columns of the `fields` that can be read, which an ignored one need not be."""
    try:
        return split.read_columns(fields)
    except InputError:
        if len(fields) == 1:
            return []
    return [column for field in fields for column in _read_valid_columns(split, [field])]
