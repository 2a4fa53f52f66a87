"""Converting supervision to a `LabelStore`, and back.

This is separate from `label_store`, which every index loads, because it needs SciPy and snapshots.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fusedindex.batch import Batch, compute_fingerprints
from fusedindex.encoding.encoder import Encoder
from fusedindex.errors import InputError
from fusedindex.items.ids import check_ids
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.label_store import (
    CODE_COLUMN,
    UNKNOWN_KEY,
    VALUES_COLUMN,
    LabelStore,
    build_item_keys,
    hash_codes,
    hash_texts,
)
from fusedindex.matching.labels import Labels, Pairs, Supervision, find_components, validate_labels
from fusedindex.matching.pairs import PairRows, drop_self_pairs, parse_pairs, split_by_label
from fusedindex.matching.query_log import QueryLog
from fusedindex.training.sampling import get_sample_size, sample_rows
from fusedindex.types import Array, Rows

MAX_STORED_ITEMS = 1 << 16  # of one call to `train`: no method learns from more


def build_store_from_training(
    supervision: Supervision | None,
    query_log: QueryLog,
    ids: Any,
    open_set: bool | None,
    batch: Batch,
    encoder: Encoder,
    threads: int,
) -> LabelStore:
    """Return a store with a sample of the `supervision` on which `encoder` was trained.

    query_log: its items are rows of `batch`.
    ids: the caller's ids for the items of `batch`, or None.
    """
    rows = np.unique(query_log.pairs[:, 1])
    if supervision is not None:
        rows = np.union1d(rows, _sample_supervised_rows(supervision, batch))
    if not len(rows):
        return LabelStore(open_set=open_set)

    keys = np.full((len(rows), 3), UNKNOWN_KEY, np.uint64)
    has_text_ids = False
    if ids is not None:
        with suppress(InputError):  # training accepts ids that an index cannot store
            valid_ids = check_ids(ids, None)
            keys = build_item_keys(valid_ids[rows])
            has_text_ids = valid_ids.type == "text"
    if not has_text_ids:  # integer ids may be reissued as default ids
        items, codes = encoder.read_and_encode_rows(batch, rows, threads)
        keys[:, CODE_COLUMN] = hash_codes(codes)
        keys[:, VALUES_COLUMN] = compute_fingerprints(items.arrays)

    store = LabelStore(keys, open_set=open_set, query_log=_number_items(query_log, rows))
    if isinstance(supervision, Labels):
        return replace(store, labels=_hash_labels(supervision, rows))
    if isinstance(supervision, Pairs):
        return replace(store, pairs=supervision.take(rows).as_labelled_pairs())
    return store


def _sample_supervised_rows(supervision: Supervision, batch: Batch) -> Rows:
    if isinstance(supervision, Pairs):
        rows = np.unique(supervision.as_labelled_pairs()[:, :2])
    else:
        rows = np.flatnonzero(np.diff(supervision.members.indptr))
    size = get_sample_size(batch, MAX_STORED_ITEMS)
    sample = sample_rows(len(rows), supervision.take(rows), size, np.random.default_rng(0))
    return np.asarray(rows[sample])


def build_store_from_queries(snapshot: Snapshot, query_log: QueryLog) -> LabelStore:
    """Return a store with `query_log`, whose items are rows of `snapshot`."""
    rows = np.unique(query_log.pairs[:, 1])
    keys = build_item_keys(snapshot.read_ids(rows))
    return LabelStore(keys, query_log=_number_items(query_log, rows))


def _number_items(query_log: QueryLog, rows: Rows) -> QueryLog:
    """Return `query_log` with each item's position among the ascending `rows` for its row."""
    queries, items, labels = query_log.pairs.T
    return replace(query_log, pairs=np.c_[queries, rows.searchsorted(items), labels])


def build_store_from_labels(snapshot: Snapshot, labels: Any, rows: Rows) -> LabelStore:
    """Return a store with a caller's `labels` for the `rows` of `snapshot`."""
    hashed_labels = _hash_labels(validate_labels(labels, len(rows)), np.arange(len(rows)))
    return LabelStore(build_item_keys(snapshot.read_ids(rows)), hashed_labels)


def build_store_from_pairs(snapshot: Snapshot, pairs: PairRows) -> LabelStore:
    """Return a store with a caller's `pairs` of ids in `snapshot`, in the same order."""

    def find_rows(ids: Array) -> Rows:
        return snapshot.get_rows(ids.ravel().tolist()).reshape(-1, 2)

    labelled_pairs = drop_self_pairs(parse_pairs(pairs, find_rows), snapshot.read_ids)
    if not len(labelled_pairs):
        return LabelStore()
    rows, indices = np.unique(labelled_pairs[:, :2], return_inverse=True)
    indexed_pairs = np.c_[indices.reshape(-1, 2), labelled_pairs[:, 2]]
    return LabelStore(build_item_keys(snapshot.read_ids(rows)), pairs=indexed_pairs)


def _hash_labels(labels: Labels, rows: Rows) -> Rows:
    """Return `LabelStore.labels` for the `rows` of `labels`.

    A class is identified by its name, so 3, 3.0 and "3" are equal; a matrix column by its index.
    """
    names = range(labels.members.shape[1]) if labels.names is None else labels.names.tolist()
    keys = hash_texts([str(name).removesuffix(".0") for name in names]).view(np.int64)
    items, columns = labels.members[rows].nonzero()
    return np.asarray(np.c_[items, keys[columns]], np.int64)


def restore_supervision(store: LabelStore, positions: Rows, item_count: int) -> Supervision | None:
    """Return the supervision in `store` for `item_count` items, or None if it has no match.

    positions: from `store.find_positions`, for the ids of those items.
    """
    matches, non_matches = split_by_label(store.select_pairs(positions))
    labels = store.labels[positions[store.labels[:, 0]] >= 0]
    if not len(labels):
        return Pairs(item_count, matches, non_matches) if len(matches) else None
    members = _propagate_labels(positions[labels[:, 0]], labels[:, 1], matches, item_count)
    supervision = Labels(members)
    return supervision if supervision.has_match.any() and members.shape[1] > 1 else None


def _propagate_labels(
    labelled_rows: Rows, label_keys: Rows, matches: Rows, item_count: int
) -> sparse.csr_array:
    """Return `Labels.members`, in which each of `labelled_rows` has its entry of `label_keys`.

    An unlabelled item in the (n, 2) `matches` takes the labels of the first labelled item of its
    connected component. A component without one becomes a new class.
    """
    distinct_keys, label_columns = np.unique(label_keys, return_inverse=True)
    components = find_components(matches, item_count)
    donor_by_component = np.full(components.max() + 1, -1)
    donor_by_component[components[labelled_rows[::-1]]] = labelled_rows[::-1]
    unlabelled_rows = np.setdiff1d(matches, labelled_rows)
    donors = donor_by_component[components[unlabelled_rows]]

    new_class_rows = unlabelled_rows[donors < 0]
    _, new_classes = np.unique(components[new_class_rows], return_inverse=True)
    rows = np.r_[labelled_rows, new_class_rows]
    columns = np.r_[label_columns, len(distinct_keys) + new_classes]
    entries = np.ones(len(rows), np.float32), (rows, columns)
    members = sparse.csr_array(entries, (item_count, columns.max() + 1))

    source_rows = np.arange(item_count)
    source_rows[unlabelled_rows] = np.where(donors < 0, unlabelled_rows, donors)
    return members[source_rows]
