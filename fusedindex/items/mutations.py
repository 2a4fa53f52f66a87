"""Insert, remove, update and compact. Each validates all its input, then returns a new snapshot."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from fusedindex.batch import Batch
from fusedindex.encoding.model import EncodedItems
from fusedindex.errors import InputError, LimitError
from fusedindex.items.application import erase_removed_items
from fusedindex.items.ids import ExplicitIds, Ids, RangeIds, check_ids
from fusedindex.items.metadata import (
    Column,
    check_metadata,
    concatenate_columns,
    merge_kinds,
    validate_float_promotion,
)
from fusedindex.items.segment import Patch, Segment, append_segments, merge_segments
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.values import MAX_INT64
from fusedindex.limits import MAX_SEGMENT_ITEMS
from fusedindex.matching.label_store import ID_COLUMN
from fusedindex.search.store import CodeStore
from fusedindex.types import Codes, Progress, Rows
from fusedindex.validation import check_row_alignment


@dataclass(frozen=True)
class NewItems:
    """The ids and metadata of items that are not encoded yet."""

    ids: Ids
    columns: Mapping[str, Column]

    def __getitem__(self, span: slice) -> NewItems:
        """Return the items in `span`, for a worker's segment. Default ids restart at 0."""
        rows = np.arange(span.stop - span.start)
        ids: Ids
        if isinstance(self.ids, RangeIds):
            ids = RangeIds(0, len(rows))
        else:
            ids = check_ids(self.ids[rows + span.start], None)
        columns = {
            name: concatenate_columns([Column(column.values, column.ranks[span])], rows)
            for name, column in self.columns.items()
        }
        return NewItems(ids, columns)

    def build_segment(self, encoded: EncodedItems) -> Segment:
        """Return the segment of these items, given their `encoded` features."""
        return Segment(
            CodeStore.from_codes(encoded.codes),
            self.ids,
            self.columns,
            stored_features=encoded.stored_features,
        )


@dataclass(frozen=True)
class ValidatedInsert:
    """New items that were validated against a snapshot, and need only their codes."""

    snapshot: Snapshot  # has the items' id type and column kinds, but not the items
    items: NewItems
    replaced_rows: Rows
    allow_replace: bool

    def validate_against(self, newer_snapshot: Snapshot) -> ValidatedInsert:
        """Validate the same items against `newer_snapshot`, which has other writers' commits."""
        ids = self.items.ids
        explicit_ids = ids if isinstance(ids, ExplicitIds) else None
        return _validate_parsed_insert(
            newer_snapshot, len(ids), explicit_ids, self.items.columns, self.allow_replace
        )

    def apply_encoded(self, encoded: EncodedItems, batch: Batch | None = None) -> Snapshot:
        """Return the snapshot with the items, whose features `batch` were `encoded`."""
        segment = replace(self.items.build_segment(encoded), removed=self.replaced_rows)
        snapshot = self._assign_label_ids(batch, lambda: encoded.codes)
        return _add_segments(snapshot, [segment])

    def apply_segments(self, segments: Sequence[Segment], batch: Batch) -> Snapshot:
        """Return the snapshot with the items as `segments`, the result of `assign_default_ids`."""
        removal = Segment.from_changes(self.snapshot.n_bits, self.replaced_rows, {})
        snapshot = self._assign_label_ids(
            batch, lambda: np.vstack([segment.codes.take_codes() for segment in segments])
        )
        return _add_segments(snapshot, [removal, *segments])

    def assign_default_ids(self, segments: Sequence[Segment]) -> list[Segment]:
        """Return `segments`, which hold consecutive slices of the items, with their final ids."""
        if not isinstance(self.items.ids, RangeIds):
            return list(segments)
        result = []
        first_id = self.items.ids.first
        for segment in segments:
            result.append(replace(segment, ids=RangeIds(first_id, len(segment))))
            first_id += len(segment)
        return result

    def _assign_label_ids(self, batch: Batch | None, get_codes: Callable[[], Codes]) -> Snapshot:
        """Return the snapshot, with the ids of the training items in `batch` in its label store."""
        label_store = self.snapshot.label_store
        if not batch or not label_store or label_store.keys[:, ID_COLUMN].all():
            return self.snapshot
        label_store = label_store.assign_ids(batch, get_codes(), self.items.ids)
        return replace(self.snapshot, label_store=label_store)


def validate_insert(
    snapshot: Snapshot, n_items: int, ids: object, metadata: object, allow_replace: bool
) -> ValidatedInsert:
    """Validate a caller's `ids` and `metadata` for `n_items`, before the cost of encoding.

    An id that is already in `snapshot` is an error unless `allow_replace`.
    """
    from fusedindex.io.options import get_excluded_columns

    check_row_alignment(ids=ids, metadata=metadata)
    explicit_ids = None if ids is None else check_ids(ids, snapshot.id_type)
    if explicit_ids is not None and len(explicit_ids) != n_items:
        raise InputError(f"got {len(explicit_ids):,} ids for {n_items:,} items")
    columns = check_metadata(metadata, n_items, get_excluded_columns(snapshot.layout))
    return _validate_parsed_insert(snapshot, n_items, explicit_ids, columns, allow_replace)


def _validate_parsed_insert(
    snapshot: Snapshot,
    n_items: int,
    explicit_ids: ExplicitIds | None,
    columns: Mapping[str, Column],
    allow_replace: bool,
) -> ValidatedInsert:
    if n_items > MAX_SEGMENT_ITEMS:
        raise LimitError(f"one call adds at most {MAX_SEGMENT_ITEMS:,} items, not {n_items:,}")
    no_rows = np.empty(0, np.int64)
    if n_items == 0:
        return ValidatedInsert(snapshot, NewItems(RangeIds(0, 0), {}), no_rows, allow_replace)
    snapshot = _register_columns(snapshot, columns)
    if explicit_ids is None:
        snapshot, default_ids = _allocate_default_ids(snapshot, n_items)
        return ValidatedInsert(snapshot, NewItems(default_ids, columns), no_rows, allow_replace)
    snapshot, replaced_rows = _register_explicit_ids(snapshot, explicit_ids, allow_replace)
    return ValidatedInsert(snapshot, NewItems(explicit_ids, columns), replaced_rows, allow_replace)


def _allocate_default_ids(snapshot: Snapshot, count: int) -> tuple[Snapshot, RangeIds]:
    if snapshot.id_type == "text":
        raise InputError("this index has text ids, so new items need ids too")
    ids = RangeIds(snapshot.next_id, count)
    next_id = ids.first + count
    if next_id > MAX_INT64:
        raise LimitError("no default ids are left above this index's largest id: pass ids")
    label_store = snapshot.label_store and snapshot.label_store.clear_reissued_ids(ids.first, count)
    return replace(snapshot, id_type="integer", next_id=next_id, label_store=label_store), ids


def _register_explicit_ids(
    snapshot: Snapshot, ids: ExplicitIds, allow_replace: bool
) -> tuple[Snapshot, Rows]:
    """Return `snapshot` updated for `ids`, and the ascending rows that they replace."""
    ids.validate_unique()
    rows = snapshot.find_rows(ids)
    existing = np.flatnonzero(rows >= 0)
    if len(existing) and not allow_replace:
        value = ids.values.item(existing[0])
        raise InputError(f"id {value!r:.80} is already in the index: upsert replaces an item")
    max_id = int(ids.values.max()) if isinstance(ids.values, np.ndarray) else -1
    snapshot = replace(snapshot, id_type=ids.type, next_id=max(snapshot.next_id, max_id + 1))
    if len(existing) and snapshot.label_store is not None:
        snapshot = replace(
            snapshot, label_store=snapshot.label_store.clear_content_keys(ids[existing])
        )
    return snapshot, np.sort(rows[existing])


def fill_snapshot(
    snapshot: Snapshot, batch: Batch, threads: int, progress: Progress | None
) -> Snapshot:
    """Return a snapshot with the model of `snapshot`, and only `batch`, whose ids are its rows."""
    encoded = snapshot.trained_model.encode_items(batch, threads, progress)
    segment = NewItems(RangeIds(0, len(batch)), {}).build_segment(encoded)
    return replace(snapshot, segments=(segment,), id_type="integer", column_types={})


def remove_items(snapshot: Snapshot, ids: object) -> Snapshot:
    """Return `snapshot` without the items `ids`, which must all exist, or their labels."""
    rows = np.unique(snapshot.get_rows(list(ids) if isinstance(ids, Set) else ids))
    if len(rows) and snapshot.label_store is not None:
        snapshot = replace(
            snapshot, label_store=snapshot.label_store.remove_items(snapshot.read_ids(rows))
        )
    return _add_segments(snapshot, [Segment.from_changes(snapshot.n_bits, rows, {})])


def set_metadata(snapshot: Snapshot, ids: object, metadata: object) -> Snapshot:
    """Return `snapshot` with the columns of `metadata` replaced for the items `ids`."""
    from fusedindex.items.application import validate_metadata_update

    check_row_alignment(ids=ids, metadata=metadata)
    explicit_ids = check_ids(ids, snapshot.id_type)
    explicit_ids.validate_unique()
    rows = snapshot.get_rows(explicit_ids)
    columns = check_metadata(metadata, len(rows))
    validate_metadata_update(snapshot, rows, columns)
    if not len(rows):
        return snapshot
    order = np.argsort(rows)
    patches = {
        name: Patch(rows[order], Column(column.values, column.ranks[order]))
        for name, column in columns.items()
    }
    segment = Segment.from_changes(snapshot.n_bits, np.empty(0, np.int64), patches)
    return _add_segments(_register_columns(snapshot, columns), [segment])


def compact_snapshot(snapshot: Snapshot, threads: int) -> Snapshot:
    """Merge the live items into one segment, partitioned if that helps, and erase the others."""
    if len(snapshot.segments) > 1:
        merged = merge_segments(snapshot.segments, first_row=0)
        snapshot = replace(snapshot, segments=(merged,) if len(merged) else ())
    snapshot = erase_removed_items(snapshot, threads)
    segments = tuple(segment.partition_codes(threads) for segment in snapshot.segments)
    return snapshot if segments == snapshot.segments else replace(snapshot, segments=segments)


def _add_segments(snapshot: Snapshot, new_segments: Sequence[Segment]) -> Snapshot:
    if not any(segment.write_cost for segment in new_segments):
        return snapshot
    return replace(snapshot, segments=append_segments(snapshot.segments, new_segments))


def _register_columns(snapshot: Snapshot, columns: Mapping[str, Column]) -> Snapshot:
    """Return `snapshot` with the kinds of `columns`, which must be compatible with its own."""
    kinds = merge_kinds(snapshot.column_types, columns)
    if kinds != snapshot.column_types:
        snapshot = replace(snapshot, column_types=kinds)
    for name, column in columns.items():
        if column.kind == "number":
            _validate_number_column(snapshot, name, column)
    return snapshot


def _validate_number_column(snapshot: Snapshot, name: str, new_column: Column) -> None:
    """Check that merging `new_column` with the stored column `name` would round no integer."""
    parts = [new_column]
    for segment in snapshot.segments:
        parts.append(segment.get_column(name))
        if name in segment.patches:
            parts.append(segment.patches[name].column)
    extremes = [part.values[np.array([0, len(part.values) - 1])] for part in parts if part.kind]
    validate_float_promotion(extremes, f"metadata column {name!r}")
