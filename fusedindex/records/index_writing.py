"""Storing the tables of a `link` call in an index."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fusedindex.encoding.model import EncodedItems
from fusedindex.errors import PACKAGE_PREFIXES
from fusedindex.io.cell_text import format_stored_value
from fusedindex.items import mutations
from fusedindex.items.metadata import Column, check_metadata
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.values import ColumnKinds, find_common_kind
from fusedindex.matching.pairs import LabelledPair
from fusedindex.records.stacked_table import StackedTable
from fusedindex.records.table import Records
from fusedindex.types import Array


def append_table(
    snapshot: Snapshot,
    table: Records,
    ids: Array | None,
    encoded: EncodedItems,
    added_columns: Mapping[str, Array],
) -> Snapshot:
    """Return `snapshot` with the `encoded` records of `table`, which also get `added_columns`.

    A column becomes text if the table's values are of another type than the stored ones.
    """
    for name in _list_conflicting_columns(snapshot.column_types, table):
        snapshot = _convert_to_text(snapshot, name)
    metadata = {**table.convert_metadata(snapshot.column_types), **added_columns}
    insert = mutations.validate_insert(snapshot, table.count, ids, metadata, False)
    return insert.apply_encoded(encoded)


def append_stacked_tables(
    snapshot: Snapshot,
    table: StackedTable,
    encoded: EncodedItems,
    added_columns: Mapping[str, Array],
) -> Snapshot:
    """As `append_table`, for each part of `table` that is not stored yet, with its sources."""
    first_row = table.count - len(encoded.codes)
    if table.source_spec and table.sources is not None:
        added_columns = {**added_columns, table.source_spec.column: table.sources}
    for part, rows in table.iter_parts():
        if isinstance(part, Records):
            snapshot = append_table(
                snapshot,
                part,
                table.ids_or_rows[rows],
                encoded.take_rows(np.arange(rows.start, rows.stop) - first_row),
                {name: values[rows] for name, values in added_columns.items()},
            )
    return snapshot


def store_labels(snapshot: Snapshot, pairs: Sequence[LabelledPair]) -> Snapshot:
    """Return `snapshot` with the labelled `pairs` of ids in its label store."""
    if not pairs:
        return snapshot
    from fusedindex.training.snapshots import SupervisionInput, add_labels  # imports much of SciPy

    return add_labels(snapshot, SupervisionInput(pairs, None, None))


def mark_labels_learned(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` without labels that `retrain` would check against its present model."""
    if (store := snapshot.label_store) is None:
        return snapshot
    return replace(snapshot, label_store=replace(store, unlearned_items=store.unlearned_items[:0]))


def _list_conflicting_columns(kinds: ColumnKinds, table: Records) -> list[str]:
    """Return the stored columns whose `kinds` cannot hold the values that `table` has in them."""
    names = []
    for name, stored_kind in kinds.items():
        for column in table.read_columns([name]) if stored_kind not in (None, "text") else ():
            kind = check_metadata({name: column.collect().values}, table.count)[name].kind
            if kind and not find_common_kind({kind, stored_kind}):
                names.append(name)
    return names


def _convert_to_text(snapshot: Snapshot, name: str) -> Snapshot:
    """Return `snapshot` with the values of its column `name` as text."""
    kind = snapshot.column_types[name]
    warnings.warn(
        f"column {name!r} is stored as text, since not all its values are of the type {kind}",
        skip_file_prefixes=PACKAGE_PREFIXES,
    )

    def convert_column(column: Column) -> Column:
        values = column.read_values(np.arange(len(column)), kind).tolist()
        texts = [None if value is None else format_stored_value(value) for value in values]
        return check_metadata({name: texts}, len(texts))[name]

    segments = []
    for segment in snapshot.segments:
        if column := segment.columns.get(name):
            segment = replace(segment, columns={**segment.columns, name: convert_column(column)})
        if patch := segment.patches.get(name):
            patch = replace(patch, column=convert_column(patch.column))
            segment = replace(segment, patches={**segment.patches, name: patch})
        segments.append(segment)
    column_types: ColumnKinds = {**snapshot.column_types, name: "text"}
    return replace(snapshot, segments=tuple(segments), column_types=column_types)
