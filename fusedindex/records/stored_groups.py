"""The groups that an index of records stores, in two internal metadata columns and its layout."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusedindex.features import Layout
from fusedindex.items import mutations
from fusedindex.items.snapshot import INTERNAL_COLUMN_PREFIX, Snapshot
from fusedindex.matching.constraints import NO_GROUP
from fusedindex.matching.labels import find_first_members
from fusedindex.matching.pairs import pack_pairs
from fusedindex.records.estimates import PairCounts
from fusedindex.records.matches import Matches
from fusedindex.types import Array, Floats, Rows

_NUMBER_COLUMN = f"{INTERNAL_COLUMN_PREFIX}group"
_PROBABILITY_COLUMN = f"{INTERNAL_COLUMN_PREFIX}probability"
_LAYOUT_KEY = "groups"


class StoredGroups(NamedTuple):
    """The groups of some records, of which the oldest comes first.

    numbers: (record_count,), equal within a group, and `NO_GROUP` for a record not linked yet.
    probabilities: (record_count,), that a record matches its group's oldest, or NaN for that one.
    counts: of the pairs within and between the groups.
    """

    numbers: Rows
    probabilities: Floats
    counts: PairCounts

    @staticmethod
    def from_matches(matches: Matches, record_count: int) -> StoredGroups:
        """Invert `to_matches`."""
        numbers, probabilities = np.arange(record_count) + 1, np.full(record_count, np.nan)
        numbers[matches.pairs[:, 1]] = matches.pairs[:, 0] + 1
        probabilities[matches.pairs[:, 1]] = matches.probabilities
        return StoredGroups(numbers, probabilities, matches.counts)

    def find_oldest_rows(self) -> Rows:
        """Return the first row of each record's group, or its own if it has none."""
        own_rows = np.arange(len(self.numbers))
        return np.where(self.numbers == NO_GROUP, own_rows, find_first_members(self.numbers))

    def to_matches(self) -> Matches:
        """Return the pairs of each group's oldest record with each of its others."""
        oldest_rows = self.find_oldest_rows()
        pairs = np.c_[oldest_rows, np.arange(len(oldest_rows))]
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        pairs = pairs[pack_pairs(pairs).argsort()]
        return Matches(pairs, self.probabilities[pairs[:, 1]], self.counts)

    def count_pairs(self) -> float:
        """Return the number of pairs of records within the groups."""
        _, sizes = np.unique(self.numbers[self.numbers != NO_GROUP], return_counts=True)
        return float(sizes @ (sizes - 1) / 2)

    def to_columns(self, rows: Rows | slice) -> dict[str, Array]:
        """Return the metadata of the records at `rows`."""
        return {_NUMBER_COLUMN: self.numbers[rows], _PROBABILITY_COLUMN: self.probabilities[rows]}

    def to_layout(self) -> Layout:
        counts = self.counts._asdict()
        return {_LAYOUT_KEY: {"counts": counts, "record_count": len(self.numbers)}}


def has_groups(snapshot: Snapshot) -> bool:
    return _LAYOUT_KEY in snapshot.layout


def read_groups(snapshot: Snapshot, rows: Rows) -> StoredGroups:
    """Return the groups of all the live `rows` of `snapshot`."""

    def read_numbers(name: str) -> Floats:
        if name not in snapshot.column_types:
            return np.full(len(rows), np.nan)
        return snapshot.read_column(name, rows).astype(float)

    numbers = np.nan_to_num(read_numbers(_NUMBER_COLUMN), nan=NO_GROUP).astype(np.int64)
    saved = snapshot.layout.get(_LAYOUT_KEY)
    counts = PairCounts(**saved["counts"]) if saved else PairCounts(0, 0, 0, 0)
    groups = StoredGroups(numbers, read_numbers(_PROBABILITY_COLUMN), counts)
    return groups._replace(counts=counts.scale_to(groups.count_pairs()))


def is_current(snapshot: Snapshot, groups: StoredGroups) -> bool:
    """Return whether `snapshot` has the records and the model that its `groups` were saved with."""
    saved_count = snapshot.layout.get(_LAYOUT_KEY, {}).get("record_count")
    return saved_count == len(groups.numbers) and bool((groups.numbers != NO_GROUP).all())


def mark_outdated(layout: Layout) -> Layout:
    """Return `layout` for a new model, under which no groups are current."""
    saved: dict[str, Any] | None = layout.get(_LAYOUT_KEY)
    return {**layout, _LAYOUT_KEY: saved | {"record_count": None}} if saved else layout


def write_groups(snapshot: Snapshot, old: StoredGroups, new: StoredGroups) -> Snapshot:
    """Return `snapshot` with the `new` groups of all its records. Only the changes are written."""
    is_equal = np.isclose(new.probabilities, old.probabilities, 0, 0, equal_nan=True)
    changed = np.flatnonzero((new.numbers != old.numbers) | ~is_equal)
    ids = snapshot.read_ids(snapshot.select_rows()[changed])
    snapshot = mutations.set_metadata(snapshot, ids, new.to_columns(changed))
    return replace(snapshot, layout={**snapshot.layout, **new.to_layout()})
