"""The tables of one `link` call, and the rows that a caller's ids and pairs refer to."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np

from fusedindex.errors import PACKAGE_PREFIXES, InputError
from fusedindex.io.options import fold_name, is_covered
from fusedindex.io.parsing import is_integer
from fusedindex.io.paths import DataFrameLike
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.pairs import (
    Id,
    LabelledPair,
    PairRows,
    drop_self_pairs,
    merge_repeated_pairs,
    parse_pairs,
    to_optional_bool,
)
from fusedindex.records.answer_files import read_labelled_pairs
from fusedindex.records.record_rows import RecordRows, StoredRecords
from fusedindex.records.rules import Rules
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.stacked_table import (
    SourceSpec,
    StackedTable,
    get_file_stems,
    validate_column,
)
from fusedindex.records.table import Records, find_common_day_order
from fusedindex.types import Array, Rows

type PairSource = str | PathLike[str] | DataFrameLike | PairRows


@dataclass(frozen=True)
class LinkedTables:
    """The tables being linked, whose rows are numbered consecutively. For groups, `left is right`.

    left_count: the row at which the right table starts, which is 0 for groups.
    new_tables: those that are in no index yet.
    """

    left: RecordRows
    right: RecordRows
    left_count: int
    new_tables: list[Records]

    @classmethod
    def from_records(
        cls,
        tables: Sequence[Records],
        source_column: str | None = None,
        rule_columns: Sequence[str] = (),
    ) -> Self:
        """Return two `tables` to link, unless they have a `source_column`, or else one to group."""
        day_first = find_common_day_order(tables)
        tables = [table.resolve_day_order(day_first) for table in tables]
        if len(tables) == 2 and source_column is None:
            return cls(tables[0], tables[1], tables[0].count, tables)
        # A column whose values are unique in one table may repeat in a later one.
        value_columns = [*rule_columns, *filter(None, [source_column])]
        tables = [table.exclude_from_ids(value_columns) for table in tables]
        if len(tables) == 1 and source_column is None:
            return cls(tables[0], tables[0], 0, tables)
        stacked = StackedTable.from_sources(tables, source_column)
        return cls(stacked, stacked, 0, tables)

    @classmethod
    def from_index(
        cls, snapshot: Snapshot, tables: Sequence[Records], source_column: str | None = None
    ) -> Self:
        """Return the records of `snapshot` followed by `tables`, as one table to group."""
        if (snapshot.description or {}).get("kind") != "records":
            raise InputError("the index holds no records, so link cannot add to it")
        if get_record_scorer(snapshot.trained_model).trained_model.links_two_tables:
            raise InputError(
                "the index holds one of two linked tables, and no groups: search it, or link the "
                "tables again with source_column (--source-column)"
            )
        spec = SourceSpec.from_layout(snapshot.layout)
        if source_column and fold_name(source_column) != fold_name(spec.column if spec else ""):
            raise InputError(
                f"source_column names {source_column!r:.80}, but the index "
                + (f"has its sources in {spec.column!r}" if spec else "has no sources")
            )
        tables = [table.apply_column_roles(snapshot.layout) for table in tables]
        stacked = StackedTable.from_index(StoredRecords(snapshot, snapshot.select_rows()), tables)
        return cls(stacked, stacked, 0, tables)

    @property
    def sides(self) -> list[RecordRows]:
        return [self.left, self.right] if self.left_count else [self.left]

    @property
    def row_count(self) -> int:
        return self.left_count + self.right.count

    @property
    def paths(self) -> list[Path]:
        """The absolute paths of the files that the tables were read from."""
        return [path for table in self.new_tables for path in table.paths]

    @property
    def source_spec(self) -> SourceSpec | None:
        return self.left.source_spec if isinstance(self.left, StackedTable) else None

    @property
    def sources(self) -> Array | None:
        """The text of each row's source, if the tables are grouped as several sources."""
        return self.left.sources if isinstance(self.left, StackedTable) else None

    def get_side_names(self) -> list[str]:
        """Return the stems of two tables' files if they differ, or else "left" and "right"."""
        return get_file_stems(self.new_tables) or ["left", "right"]

    def validate_rule_columns(self, rules: Rules) -> None:
        """Raise `InputError` for a column of `rules` that no table has."""
        parts = self.left.parts if isinstance(self.left, StackedTable) else self.new_tables
        for option, column in rules.list_columns():
            validate_column(option, column, parts)
            if not self.left_count and any(
                is_covered(part.id_column, [column]) for part in parts if part.id_column
            ):
                raise InputError(f"{option} names {column!r:.80}, but that column holds the ids")

    def list_id_pairs(self, labelled_pairs: Rows) -> list[LabelledPair]:
        """Return the (n, 3) `labelled_pairs` of rows as callers see them."""
        left_ids, right_ids = self.get_pair_ids(labelled_pairs)
        labels = map(to_optional_bool, labelled_pairs[:, 2].tolist())
        return list(zip(left_ids.tolist(), right_ids.tolist(), labels, strict=True))

    def get_ids(self, rows: Rows) -> Array:
        """Return the id of each of `rows` as an object, since the tables' id types may differ."""
        return np.concatenate([side.ids_or_rows for side in self.sides], dtype=object)[rows]

    def get_pair_ids(self, pairs: Rows) -> tuple[Array, Array]:
        """Return the left ids and the right ids of `pairs`, from their first two columns."""
        right_rows = pairs[:, 1] - self.left_count
        return self.left.ids_or_rows[pairs[:, 0]], self.right.ids_or_rows[right_rows]

    def find_pair_rows(self, left_id: Id, right_id: Id) -> Rows:
        """Return the (2,) rows of two ids, each of which may be given as its text."""
        rows = []
        for side, (table, id) in enumerate([(self.left, left_id), (self.right, right_id)]):
            rows += _find_id_rows(table.ids_or_rows, [id])
            if rows[-1] < 0:
                raise InputError(f"{id!r:.80} is no id of the {self._titles[side]}")
        return np.array([rows[0], rows[1] + self.left_count])

    def parse_labelled_pairs(self, pairs: PairSource | None) -> Rows:
        """Return the caller's `pairs` as sorted (n, 3) rows and labels, each pair once."""
        if isinstance(pairs, str | PathLike | DataFrameLike):
            labelled_pairs = read_labelled_pairs(pairs, self.left, self.right)
        else:
            labelled_pairs = parse_pairs([] if pairs is None else pairs, self._find_table_rows)
        labelled_pairs[:, 1] += self.left_count
        labelled_pairs = drop_self_pairs(labelled_pairs, self.get_ids)
        labelled_pairs, contradiction_count = merge_repeated_pairs(labelled_pairs, self.get_ids)
        if contradiction_count:
            warnings.warn(
                "pairs labelled both as a match and as a non-match were left out: "
                f"{contradiction_count:,}",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        return labelled_pairs

    @property
    def _titles(self) -> tuple[str, str]:
        if self.left_count:
            return "left table", "right table"
        is_qualified = self.source_spec and self.source_spec.qualifies_ids
        title = (
            f"tables, whose ids are like {self.left.ids_or_rows[0]!r:.80}"
            if is_qualified
            else "table"
        )
        return title, title

    def _find_table_rows(self, pair_ids: Array) -> Rows:
        """Return the row, within its own table, of each of the (n, 2) `pair_ids`.

        An id may be given as its text.
        """
        rows = np.empty(pair_ids.shape, np.int64)
        for side, table in enumerate((self.left, self.right)):
            rows[:, side] = _find_id_rows(table.ids_or_rows, pair_ids[:, side].tolist())
            if len(unknown_indices := np.flatnonzero(rows[:, side] < 0)):
                index = unknown_indices[0]
                raise InputError(
                    f"pair {index} names {pair_ids.item(index, side)!r:.80}, which is no id of "
                    f"the {self._titles[side]}"
                )
        return rows


def _find_id_rows(ids: Array, requested: Sequence[object]) -> list[int]:
    """Return the row in `ids` of each of `requested`, which may be given as text, or -1."""
    if not requested:
        return []
    texts = list(map(_format_id, requested))
    if ids.dtype == object:
        is_requested = np.fromiter(map(set(texts).__contains__, ids), bool, len(ids))
    else:
        is_requested = np.isin(ids, [int(text) for text in texts if is_integer(text)])
    row_by_text = {str(ids[row]): row for row in np.flatnonzero(is_requested).tolist()}
    return [row_by_text.get(text, -1) for text in texts]


def _format_id(id: object) -> str:
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)
