"""Matching saved answers to the rows that they are about, by the hashes of those rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusedindex.io.column_set import ColumnSet
from fusedindex.io.columns import InputColumn, is_blank
from fusedindex.io.id_columns import find_ids
from fusedindex.types import Array, Rows

PAIR_COLUMNS = ("left", "right", "match")
HASH_COLUMNS = ("left_hash", "right_hash", "tables_hash")
UNKNOWN_ROW_HASH = "stored"
"""The hash of a record in an index, which keeps no original row. Its id identifies it."""


@dataclass(frozen=True, eq=False)
class HashedRows:
    """The id and the hash of each row of a table."""

    ids: Array
    hashes: Sequence[str]

    def find_rows(self, ids: InputColumn, hashes: InputColumn) -> Rows:
        """Return the row that has each of `hashes`, or -1. `ids` decide between equal rows.

        They also decide where a hash is not known, as for a record in an index.
        """
        rows_by_hash = defaultdict(list)
        for row, row_hash in enumerate(self.hashes):
            rows_by_hash[row_hash].append(row)
        rows = find_ids(self.ids, ids)
        for position, row_hash in enumerate(hashes.values.tolist()):
            if row_hash == UNKNOWN_ROW_HASH:
                continue
            row, candidates = rows[position], rows_by_hash[row_hash]
            if row < 0 or self.hashes[row] not in (row_hash, UNKNOWN_ROW_HASH):
                rows[position] = candidates[0] if len(candidates) == 1 else -1
        return rows


def has_row_hashes(sheet: ColumnSet) -> bool:
    """Return whether `sheet` has the columns of saved answers."""
    return {*PAIR_COLUMNS, *HASH_COLUMNS} <= set(sheet.names)


def select_applicable_answers(sheet: ColumnSet, left: HashedRows, right: HashedRows) -> ColumnSet:
    """Return the answers in `sheet` whose two rows are unchanged, under their current ids.

    For one table, `left is right`. An answer without hashes is returned as it is.
    """
    columns = dict(zip(sheet.names, sheet.columns, strict=True))
    has_hash = np.array([not is_blank(cell) for cell in columns["left_hash"].values], bool)
    id_columns, rows = [], []
    for side, table in (("left", left), ("right", right)):
        rows.append(table.find_rows(columns[side], columns[f"{side}_hash"]))
        ids = np.where(has_hash, table.ids[rows[-1]].astype(object), columns[side].values)
        id_columns.append(replace(columns[side], values=ids))
    is_found = (rows[0] >= 0) & (rows[1] >= 0)
    if left is right:
        is_found &= rows[0] != rows[1]  # two equal rows, of which one was deleted
    selected = np.flatnonzero(is_found | ~has_hash)
    pair_columns = [column.take(selected) for column in (*id_columns, columns["match"])]
    return replace(sheet, columns=pair_columns, selected=[])
