"""What `link` reads of a table, and that view of the records in an index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from fusedindex.io import arrow
from fusedindex.io.answer_hashes import UNKNOWN_ROW_HASH
from fusedindex.io.cell_dictionary import PartitionedColumn
from fusedindex.io.options import match_name_case
from fusedindex.io.partitioned_rows import PartitionedRows
from fusedindex.items.snapshot import Snapshot
from fusedindex.types import Array, Rows


class RecordRows(Protocol):
    """The rows of `Records`, of an index, or of several of those."""

    @property
    def count(self) -> int: ...

    @property
    def id_column(self) -> str | None: ...

    @property
    def ids_or_rows(self) -> Array: ...

    @property
    def paths(self) -> list[Path]:
        """The absolute paths of the files that the rows were read from."""

    def get_record(self, row: int) -> dict[str, Any]:
        """Return the id of `row`, and then its typed values."""

    def get_cells(self, row: int) -> dict[str, Any]:
        """Return the values of `row` without its id, as the source has them."""

    def read_original_rows(self) -> PartitionedRows:
        """Return all the columns of all the rows."""

    def compute_row_hashes(self) -> list[str]: ...


class TablePart(RecordRows, Protocol):
    """The rows of `Records` or of an index, each of whose columns has one type."""

    @property
    def day_first(self) -> bool | None: ...

    def read_columns(self, names: Sequence[str]) -> list[PartitionedColumn]:
        """Return the typed values of each column that has one of `names`, in any letter case."""


@dataclass(frozen=True, eq=False)
class StoredRecords:
    """The records at `rows` of `snapshot`, whose values are their metadata."""

    snapshot: Snapshot
    rows: Rows

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def id_column(self) -> str | None:
        name: str | None = self.snapshot.layout["described"]["id_column"]
        return name

    @property
    def day_first(self) -> bool | None:
        day_first: bool | None = self.snapshot.layout["described"].get("day_first")
        return day_first

    @cached_property
    def ids_or_rows(self) -> Array:
        return self.snapshot.read_ids(self.rows)

    @property
    def paths(self) -> list[Path]:
        return []

    def get_record(self, row: int) -> dict[str, Any]:
        return build_record(self.id_column, self.ids_or_rows.item(row), self.get_cells(row))

    def get_cells(self, row: int) -> dict[str, Any]:
        metadata = self.snapshot.read_metadata([self.ids_or_rows.item(row)])
        return {name: values[0] for name, values in metadata.items()}

    def read_columns(self, names: Sequence[str]) -> list[PartitionedColumn]:
        selected = select_names(list(self.snapshot.public_column_types), names)
        return [
            PartitionedColumn.from_cells(self.snapshot.read_column(name, self.rows), name)
            for name in selected
        ]

    def read_original_rows(self) -> PartitionedRows:
        columns = {self.id_column: self.ids_or_rows} if self.id_column else {}
        for name in self.snapshot.public_column_types:
            columns.setdefault(name, self.snapshot.read_column(name, self.rows))
        arrays = {name: arrow.from_cells(each.tolist()) for name, each in columns.items()}
        return PartitionedRows.from_table(pa.table(arrays))

    def compute_row_hashes(self) -> list[str]:
        return [UNKNOWN_ROW_HASH] * self.count


def build_record(id_column: str | None, id: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dict that begins with `id`, under "#" if there is no `id_column`."""
    record = {id_column or "#": id}
    for name, value in values.items():
        key = f"metadata.{name}" if name in record else name
        record[key] = value if value == value else None  # NaN is a missing value
    return record


def select_names(names: Sequence[str], requested: Sequence[str]) -> list[str]:
    """Return those of `names` that are `requested`: exactly, or else in another letter case."""
    return [match for name in requested if (match := match_name_case(names, name)) in names]
