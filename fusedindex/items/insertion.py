"""From the arguments of `add` or `upsert` to a validated insert, on one machine or a cluster."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fusedindex.batch import Batch
from fusedindex.errors import InputError
from fusedindex.items.application import get_application
from fusedindex.items.ids import ExplicitIds
from fusedindex.items.metadata import check_metadata
from fusedindex.items.mutations import NewItems, ValidatedInsert, validate_insert
from fusedindex.items.snapshot import Snapshot
from fusedindex.validation import check_row_alignment


def prepare_insert[BatchType: Batch](
    snapshot: Snapshot,
    features: object,
    ids: object,
    metadata: object,
    allow_replace: bool,
    create_batch: Callable[[Any, Mapping[str, int]], BatchType],
) -> tuple[BatchType, ValidatedInsert]:
    """Validate against `snapshot` all of the input except feature values, before any encoding.

    ids, metadata: the caller's, or None for those that come with `features`.
    allow_replace: whether an id may be in `snapshot` already.
    create_batch: checks the parsed features against the encoder's widths, and wraps them.
    """
    parsed = snapshot.parse_features(features)
    batch = create_batch(parsed.features, snapshot.trained_model.encoder.widths)
    check_row_alignment(features=features, ids=ids, metadata=metadata)
    ids = parsed.resolve_ids(ids)
    if ids is None and allow_replace:
        raise InputError("upsert needs the items' ids")
    metadata = parsed.resolve_metadata(metadata, snapshot.column_types)
    insert = validate_insert(snapshot, len(batch), ids, metadata, allow_replace)
    return batch, _inherit_columns(insert) if len(insert.replaced_rows) else insert


def _inherit_columns(insert: ValidatedInsert) -> ValidatedInsert:
    """Return `insert` with the inherited columns that it lacks, from the items that it replaces."""
    snapshot, ids, columns = insert.snapshot, insert.items.ids, dict(insert.items.columns)
    assert isinstance(ids, ExplicitIds)
    for name in get_application(snapshot.description).list_inherited_columns(snapshot):
        if name not in columns:
            rows, values = snapshot.find_rows(ids), np.full(len(ids), None)
            values[rows >= 0] = snapshot.read_column(name, rows[rows >= 0])
            columns |= check_metadata({name: values}, len(ids))
    return replace(insert, items=NewItems(ids, columns))
