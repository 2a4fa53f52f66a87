"""Several tables as one, with the source of each row and ids that are unique among all."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import count
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fusedindex.conversion import to_object_array
from fusedindex.errors import InputError
from fusedindex.features import Layout
from fusedindex.io.cell_dictionary import CellDictionary
from fusedindex.io.cell_text import format_cell, to_text_column
from fusedindex.io.options import fold_name, match_name_case
from fusedindex.io.partitioned_rows import PartitionedRows, concatenate_rows
from fusedindex.io.paths import split_suffix
from fusedindex.items.ids import check_ids
from fusedindex.records.record_rows import StoredRecords, TablePart
from fusedindex.records.table import Records
from fusedindex.types import Array

SOURCE_COLUMN = "source"
ADDED_COLUMN_PREFIX = "link_"  # of an added column whose name the table has already
_LAYOUT_KEY = "sources"


@dataclass(frozen=True)
class SourceSpec:
    """How an index knows the sources of its records.

    column: the metadata column that names them.
    is_generated: whether that column is in no table, so that each table is one source.
    qualifies_ids: whether each id is `source:id`.
    """

    column: str
    is_generated: bool
    qualifies_ids: bool

    def to_layout(self) -> Layout:
        return {_LAYOUT_KEY: asdict(self)}

    @classmethod
    def from_layout(cls, layout: Layout) -> Self | None:
        return cls(**layout[_LAYOUT_KEY]) if _LAYOUT_KEY in layout else None


@dataclass(frozen=True, eq=False)
class StackedTable:
    """The rows of `parts`, one part after another.

    sources: (count,) the text of each row's source or None. It is None without `source_spec`.
    """

    parts: list[TablePart]
    ids_or_rows: Array
    sources: Array | None
    source_spec: SourceSpec | None

    @classmethod
    def from_sources(cls, tables: Sequence[Records], source_column: str | None) -> Self:
        """Stack `tables`, whose sources are in `source_column`, or else are the tables."""
        names = [name for table in tables for name in table.whole_table.source.names]
        if source_column is None:
            spec = SourceSpec(choose_added_name(SOURCE_COLUMN, names), True, False)
        else:
            validate_column("source_column", source_column, tables)
            spec = SourceSpec(match_name_case(names, source_column), False, False)
        sources = _read_sources(tables, spec, set())
        ids = _concatenate_ids([table.ids_or_rows for table in tables])
        if not spec.is_generated and all(table.ids is None for table in tables):
            ids = np.arange(len(ids))  # a source may be in several tables
        elif len(set(ids.tolist())) < len(ids):
            spec, ids = replace(spec, qualifies_ids=True), _qualify_ids(ids, sources)
        return cls(list(tables), _validate_unique(ids), sources, spec)

    @classmethod
    def from_index(cls, stored: StoredRecords, tables: Sequence[Records]) -> Self:
        """Stack `tables` below the `stored` records, with the ids that their index gives them."""
        snapshot, spec = stored.snapshot, SourceSpec.from_layout(stored.snapshot.layout)
        sources = None
        if spec:
            stored_sources = read_source_names(stored, spec)
            new_sources = _read_sources(tables, spec, set(stored_sources.tolist()))
            sources = np.r_[stored_sources, new_sources]

        if spec and spec.qualifies_ids:
            has_ids = all(table.ids is not None for table in tables)
            first_number = 0 if has_ids else _find_next_number(stored.ids_or_rows, new_sources)
            ids = _qualify_ids(_concatenate_ids(_list_ids(tables, first_number)), new_sources)
        else:
            for table in tables:
                if table.ids is None and snapshot.id_type == "text":
                    path = table.whole_table.source.path
                    raise InputError(f"the index has text ids, but {path} has no column of ids")
            id_arrays = _list_ids(tables, snapshot.next_id)
            ids = _concatenate_ids(id_arrays, is_text=snapshot.id_type == "text")

        is_stored = snapshot.find_rows(check_ids(_validate_unique(ids), snapshot.id_type)) >= 0
        if is_stored.any():
            raise InputError(
                f"id {ids.item(is_stored.argmax())!r:.80} is already in the index: link only new "
                "records, and upsert changed ones"
            )
        all_ids = np.r_[stored.ids_or_rows, ids] if stored.count else ids
        return cls([stored, *tables], all_ids, sources, spec)

    @property
    def count(self) -> int:
        return len(self.ids_or_rows)

    @property
    def id_column(self) -> str | None:
        return self.parts[-1].id_column

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths]

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(part.count for part in self.parts)])

    def iter_parts(self) -> Iterator[tuple[TablePart, slice]]:
        """Yield each part, and its rows in this table."""
        for part, start in zip(self.parts, self._starts.tolist(), strict=False):
            yield part, slice(start, start + part.count)

    def _locate_row(self, row: int) -> tuple[TablePart, int]:
        index = int(self._starts.searchsorted(row, "right")) - 1
        return self.parts[index], row - int(self._starts[index])

    def _get_source_cell(self, row: int) -> dict[str, Any]:
        if self.source_spec is None or self.sources is None:
            return {}
        return {self.source_spec.column: self.sources[row]}

    def get_record(self, row: int) -> dict[str, Any]:
        part, part_row = self._locate_row(row)
        record = part.get_record(part_row)
        return (
            record | {next(iter(record)): self.ids_or_rows.item(row)} | self._get_source_cell(row)
        )

    def get_cells(self, row: int) -> dict[str, Any]:
        part, part_row = self._locate_row(row)
        return part.get_cells(part_row) | self._get_source_cell(row)

    def read_original_rows(self) -> PartitionedRows:
        """Return the rows of all the parts, without a generated column of sources."""
        tables, names = [], list[str]()
        for part in self.parts:
            table = part.read_original_rows()
            if isinstance(part, StoredRecords):
                table = table.transform_parts(partial(self._restore_stored_rows, stored=part))
            matched_names = _match_name_cases(names, table.column_names)
            tables.append(table.transform_parts(methodcaller("rename_columns", matched_names)))
            names += matched_names
        return concatenate_rows(tables)

    def _restore_stored_rows(self, table: pa.Table, stored: StoredRecords) -> pa.Table:
        """Return the rows `table` of `stored` without what stacking their sources added."""
        spec = self.source_spec
        if spec and self.sources is not None and spec.qualifies_ids and stored.id_column:
            pairs = zip(stored.ids_or_rows.tolist(), self.sources.tolist(), strict=False)
            ids = [id.removeprefix(f"{source or ''}:") for id, source in pairs]
            table = table.set_column(0, stored.id_column, to_text_column(ids))
        # The sources may have had several names for their ids, so the new table's applies.
        if stored.id_column and self.id_column and self.id_column not in table.column_names:
            table = table.rename_columns({stored.id_column: self.id_column})
        if spec is None:
            return table
        is_added = spec.is_generated and spec.column in table.column_names
        return table.drop_columns(spec.column) if is_added else table

    def compute_row_hashes(self) -> list[str]:
        return [row_hash for part in self.parts for row_hash in part.compute_row_hashes()]


def read_source_names(table: TablePart, spec: SourceSpec) -> Array:
    """Return the text of the source column of `table`, with None where it is empty."""
    columns = table.read_columns([spec.column])
    if not columns:
        return np.full(table.count, None)
    return columns[0].transform_parts(_format_source_names).collect().values


def _format_source_names(part: CellDictionary) -> CellDictionary:
    values = part.list_entries()
    names = [format_cell(value).strip() or None if value == value else None for value in values]
    return part.with_entries(to_object_array(names))


def get_file_stems(tables: Sequence[TablePart]) -> list[str] | None:
    """Return the stem of each table's one file, or None unless all have distinct ones."""
    stems = [split_suffix(table.paths[0])[0] for table in tables if len(table.paths) == 1]
    return stems if len(set(map(fold_name, stems))) == len(tables) else None


def choose_added_name(name: str, existing_names: Sequence[str]) -> str:
    """Return `name`, with a prefix if it is among `existing_names` in any letter case."""
    while name in map(fold_name, existing_names):
        name = ADDED_COLUMN_PREFIX + name
    return name


def validate_column(option: str, column: str, tables: Sequence[TablePart]) -> None:
    """Raise `InputError` unless any of `tables` has the `column` that `option` names."""
    if not any(table.read_columns([column]) for table in tables):
        names = dict.fromkeys(
            name for table in tables if table.count for name in table.get_cells(0)
        )
        raise InputError(
            f"{option} names {column!r:.80}, but the stored columns are "
            f"{', '.join(map(repr, names)):.400}"
        )


def _read_sources(tables: Sequence[Records], spec: SourceSpec, used_names: set[str]) -> Array:
    """Return each row's source, in the letter case that it first had, as in `used_names`.

    A table that lacks the column is one source, named by its file.
    """
    new_names = (name for number in count(1) if (name := f"table{number}") not in used_names)
    table_names = get_file_stems(tables) or [next(new_names) for _ in tables]
    names: list[str | None] = []
    for table, table_name in zip(tables, table_names, strict=True):
        has_column = table.read_columns([spec.column])
        names += (
            read_source_names(table, spec).tolist() if has_column else [table_name] * table.count
        )
    spellings = {fold_name(name): name for name in used_names if name}
    return to_object_array([name and spellings.setdefault(fold_name(name), name) for name in names])


def _list_ids(tables: Sequence[Records], first_number: int) -> list[Array]:
    """Return the ids of each table. Rows without any are numbered from `first_number` on."""
    id_arrays = []
    for table in tables:
        id_arrays.append(first_number + table.ids_or_rows if table.ids is None else table.ids)
        first_number += table.count * (table.ids is None)
    return id_arrays


def _find_next_number(qualified_ids: Array, sources: Array) -> int:
    """Return the number after the highest that any of `sources` has among `qualified_ids`."""
    prefixes = {source or "" for source in sources.tolist()}
    parts = (id.rpartition(":") for id in qualified_ids.tolist())
    numbers = (
        int(suffix) for prefix, _, suffix in parts if prefix in prefixes and suffix.isdecimal()
    )
    return max(numbers, default=-1) + 1


def _concatenate_ids(id_arrays: list[Array], is_text: bool = False) -> Array:
    """Return all of `id_arrays`: as text if any of them is, or if `is_text`."""
    if is_text or any(ids.dtype == object for ids in id_arrays):
        return to_object_array([str(id) for ids in id_arrays for id in ids.tolist()])
    return np.concatenate(id_arrays)


def _qualify_ids(ids: Array, sources: Array) -> Array:
    pairs = zip(sources.tolist(), ids.tolist(), strict=True)
    return to_object_array([f"{source or ''}:{id}" for source, id in pairs])


def _validate_unique(ids: Array) -> Array:
    [(id, id_count)] = Counter(ids.tolist()).most_common(1)
    if id_count > 1:
        raise InputError(f"{id_count:,} records have the id {id!r:.80}")
    return ids


def _match_name_cases(known_names: list[str], names: list[str]) -> list[str]:
    """Return `names` in the letter case of `known_names`, unless two would then be equal."""
    matched = [match_name_case(known_names, name) for name in names]
    return matched if len(set(matched)) == len(names) else names
