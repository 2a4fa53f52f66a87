"""Immutable segments, and the policy that merges them.

A row is an item's index in the concatenation of all segments, so rows are in insertion order.
A segment holds new items, and changes to the rows of earlier segments. Only the newest segments
are merged, so a merge renumbers no row that another segment references.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import LimitError
from fusedindex.items.ids import Ids, RangeIds, concatenate_ids
from fusedindex.items.metadata import Column, concatenate_columns
from fusedindex.lexical.postings import Postings
from fusedindex.limits import MAX_SEGMENT_ITEMS
from fusedindex.search.cosine.inverted_file import InvertedFile
from fusedindex.search.store import CodeStore
from fusedindex.types import Bits, Rows

# Costs are in the units of `Segment.write_cost`.
MERGE_RATIO = 4  # a segment merges with all later ones unless it costs this many times more
SMALL_SEGMENT_COST = 256  # a segment up to this cost always merges with the next
MAX_MERGE_COST = 1 << 24  # of an automatic merge
MAX_MERGE_FEATURE_BYTES = 1 << 29  # of an automatic merge

_suffix_cache: WeakKeyDictionary[CodeStore, dict[int, CodeStore]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Patch:
    """New values of one metadata column, for `rows` that are distinct and ascending."""

    rows: Rows
    column: Column


@dataclass(frozen=True, eq=False)
class Segment:
    """Items that were written together, and the earlier rows that they remove or patch."""

    codes: CodeStore
    ids: Ids
    columns: Mapping[str, Column] = field(default_factory=dict)
    removed: Rows = field(default_factory=lambda: np.empty(0, np.int64))
    patches: Mapping[str, Patch] = field(default_factory=dict)
    stored_features: Mapping[str, StoredFeature] = field(
        default_factory=dict
    )  # by name; empty without items
    postings: Postings | None = None  # of the items' text, once the segment is saved
    inverted_file: InvertedFile | None = None  # of their one feature, likewise

    @classmethod
    def from_changes(cls, n_bits: int, removed: Rows, patches: Mapping[str, Patch]) -> Self:
        """Return a segment that has `removed` rows and `patches`, but no items."""
        codes = CodeStore.from_codes(np.empty((0, n_bits // 8), np.uint8))
        return cls(codes, RangeIds(0, 0), {}, removed, patches)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def write_cost(self) -> int:
        """The cost of rewriting the segment: its number of items, removals and patched values."""
        patched_count = sum(len(patch.rows) for patch in self.patches.values())
        return len(self) + len(self.removed) + patched_count

    @property
    def feature_bytes(self) -> int:
        return sum(feature.cells.nbytes for feature in self.stored_features.values())

    def get_column(self, name: str) -> Column:
        """Return the column `name`, or a column of missing values if the segment lacks it."""
        return self.columns.get(name) or Column.create_empty(len(self))

    def get_code_suffixes(self, first_byte: int) -> CodeStore:
        """Return the codes without their bytes before `first_byte`, copied at their first use."""
        if not first_byte:
            return self.codes
        if first_byte not in (cache := _suffix_cache.setdefault(self.codes, {})):
            cache[first_byte] = CodeStore.from_codes(self.codes.take_codes()[:, first_byte:].copy())
        return cache[first_byte]

    def slice_changes(self, start: int, stop: int) -> Segment:
        """Return the removals and patches of rows `start` to `stop`, renumbered from `start`."""
        patches = {}
        for name, patch in self.patches.items():
            is_in_range = (patch.rows >= start) & (patch.rows < stop)
            if is_in_range.any():
                column = Column(patch.column.values, patch.column.ranks[is_in_range])
                patches[name] = Patch(patch.rows[is_in_range] - start, column)
        removed = self.removed[(self.removed >= start) & (self.removed < stop)] - start
        return Segment.from_changes(self.codes.n_bits, removed, patches)

    def partition_codes(self, threads: int) -> Segment:
        """Return the segment with partitioned codes, or `self` if partitioning changes nothing."""
        codes = self.codes.with_partition(threads)
        return self if codes is self.codes else replace(self, codes=codes)


def append_segments(
    segments: Sequence[Segment], new_segments: Sequence[Segment]
) -> tuple[Segment, ...]:
    """Append the `new_segments` of one mutation to `segments`, merging them as a single unit.

    Costs decrease geometrically along the result, so the number of segments stays small.
    """
    merge_start = len(segments)
    merge_cost = sum(segment.write_cost for segment in new_segments)
    merge_bytes = sum(segment.feature_bytes for segment in new_segments)
    for previous in reversed(segments):
        previous_cost = previous.write_cost
        if previous_cost > max(MERGE_RATIO * merge_cost, SMALL_SEGMENT_COST):
            break
        merge_cost += previous_cost
        merge_bytes += previous.feature_bytes
        if merge_cost > MAX_MERGE_COST or merge_bytes > MAX_MERGE_FEATURE_BYTES:
            break
        merge_start -= 1

    unchanged = segments[:merge_start]
    if merge_start < len(segments):
        first_row = sum(map(len, unchanged))
        new_segments = [merge_segments([*segments[merge_start:], *new_segments], first_row)]
    return (*unchanged, *(segment for segment in new_segments if segment.write_cost))


def merge_segments(segments: Sequence[Segment], first_row: int) -> Segment:
    """Merge the newest `segments` of an index, which start at `first_row`."""
    row_count = sum(map(len, segments))
    removed = np.concatenate([segment.removed for segment in segments])
    is_live = np.ones(row_count, np.bool_)
    is_live[removed[removed >= first_row] - first_row] = False
    live_count = np.count_nonzero(is_live)
    if live_count > MAX_SEGMENT_ITEMS:
        raise LimitError(f"a segment holds at most {MAX_SEGMENT_ITEMS:,} items, not {live_count:,}")
    keep_mask = None if live_count == row_count else is_live

    columns, patches = {}, {}
    names = (name for segment in segments for name in (*segment.columns, *segment.patches))
    for name in dict.fromkeys(names):
        column, patch = _merge_column(segments, name, first_row, is_live)
        if column.kind:
            columns[name] = column
        if len(patch.rows):
            patches[name] = patch

    codes = np.concatenate([segment.codes.take_codes() for segment in segments])
    return Segment(
        CodeStore.from_codes(codes if keep_mask is None else codes[keep_mask]),
        concatenate_ids([segment.ids for segment in segments], keep_mask),
        columns,
        np.sort(removed[removed < first_row]),
        patches,
        _merge_features(segments, is_live),
    )


def _merge_features(segments: Sequence[Segment], is_live: Bits) -> dict[str, StoredFeature]:
    """Concatenate the stored features of the rows in `is_live`.

    The other rows are not read, so removing a corrupt item repairs the index.
    """
    masks = np.split(is_live, np.cumsum([len(segment) for segment in segments])[:-1])
    parts_by_name: dict[str, list[StoredFeature]] = {}
    for segment, mask in zip(segments, masks, strict=True):
        if not mask.any():
            continue
        for name, feature in segment.stored_features.items():
            part = feature if mask.all() else feature.take_rows(np.flatnonzero(mask))
            parts_by_name.setdefault(name, []).append(part)
    return {name: StoredFeature.concatenate_chunks(parts) for name, parts in parts_by_name.items()}


def _merge_column(
    segments: Sequence[Segment], name: str, first_row: int, is_live: Bits
) -> tuple[Column, Patch]:
    """Return the patched column `name` of the live rows, and its patch before `first_row`."""
    patches = [segment.patches[name] for segment in segments if name in segment.patches]
    patch_columns = [patch.column for patch in patches]

    # Find the newest value of each patched row, as an index into the concatenated patches.
    all_rows = np.concatenate([np.empty(0, np.int64), *(patch.rows for patch in patches)])
    patched_rows, reversed_indexes = np.unique(all_rows[::-1], return_index=True)
    newest_indexes = len(all_rows) - 1 - reversed_indexes
    is_merged = patched_rows >= first_row

    # Each row takes its value from the segments' columns, or from the patches that follow them.
    source_rows = np.arange(len(is_live))
    source_rows[patched_rows[is_merged] - first_row] = len(is_live) + newest_indexes[is_merged]
    source_columns = [segment.get_column(name) for segment in segments] + patch_columns
    column = concatenate_columns(source_columns, source_rows[is_live])

    if is_merged.all():
        remaining_values = Column.create_empty(0)
    else:
        remaining_values = concatenate_columns(patch_columns, newest_indexes[~is_merged])
    return column, Patch(patched_rows[~is_merged], remaining_values)
