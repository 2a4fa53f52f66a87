"""From the arguments of `evaluate` to the items to search, the queries and what matches."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fusedindex.batch import Batch
from fusedindex.errors import InputError
from fusedindex.evaluation.retrieval import derive_ground_truth
from fusedindex.features import check_features
from fusedindex.items.ids import check_ids
from fusedindex.items.mutations import fill_snapshot
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.labels import Labels, Supervision, validate_labels, validate_supervision
from fusedindex.matching.pairs import split_by_label
from fusedindex.matching.query_conversion import (
    ItemFinder,
    check_queries,
    create_item_finder,
    parse_query_pairs,
)
from fusedindex.types import Array, Progress, Rows
from fusedindex.validation import check_row_alignment


class EvaluationInput(NamedTuple):
    """A caller's arguments of these names, not yet validated. Each may be None."""

    features: Any
    pairs: Any
    labels: Any
    ids: Any
    queries: Any
    query_labels: Any
    query_pairs: Any


class GroundTruth(NamedTuple):
    """labels: of the items, and then of any `queries`.

    supervision: the caller's, if the items are the queries.
    """

    labels: Labels
    queries: Batch | None = None
    supervision: Supervision | None = None


def prepare_evaluation(
    snapshot: Snapshot,
    inputs: EvaluationInput,
    allow_missing: bool,
    threads: int,
    progress: Progress | None,
) -> tuple[Snapshot, GroundTruth]:
    """Return a snapshot with the model of `snapshot` and the items to search, and their matches."""
    check_row_alignment(features=inputs.features, labels=inputs.labels, ids=inputs.ids)
    check_row_alignment(queries=inputs.queries, query_labels=inputs.query_labels)
    if inputs.features is None:
        if inputs.query_pairs is None or inputs.ids is not None:
            raise InputError("evaluation needs features, or only queries and query_pairs")
        rows = snapshot.select_rows()

        def find_stored_items(ids: Array) -> Rows:
            return rows.searchsorted(snapshot.get_rows(ids.tolist()))

        return snapshot, _build_truth_from_pairs(snapshot, inputs, len(rows), find_stored_items)

    parsed = snapshot.parse_features(inputs.features)
    widths = snapshot.trained_model.encoder.widths
    batch = check_features(parsed.features, widths, allow_missing=allow_missing)
    has_pairs = inputs.pairs is not None or inputs.query_pairs is not None
    ids = parsed.resolve_ids(inputs.ids) if has_pairs else inputs.ids
    if ids is not None and len(ids) != len(batch):
        raise InputError(f"got {len(ids)} ids for {len(batch)} items")
    if inputs.query_pairs is None:
        truth = _build_truth_from_labels(snapshot, inputs._replace(ids=ids), len(batch))
    else:
        find_items = create_item_finder(len(batch), ids)
        truth = _build_truth_from_pairs(snapshot, inputs, len(batch), find_items)
    return _name_items(fill_snapshot(snapshot, batch, threads, progress), ids), truth


def _name_items(snapshot: Snapshot, ids: Any) -> Snapshot:
    """Return the filled `snapshot` with `ids`, by which its logged queries know their items."""
    if ids is not None and len(snapshot.query_log):
        with suppress(InputError):  # evaluation accepts ids that an index cannot store
            valid_ids = check_ids(ids, None)
            segments = (replace(snapshot.segments[0], ids=valid_ids),)
            return replace(snapshot, segments=segments, id_type=valid_ids.type)
    return replace(snapshot, label_store=None)


def _build_truth_from_pairs(
    snapshot: Snapshot, inputs: EvaluationInput, item_count: int, find_items: ItemFinder
) -> GroundTruth:
    """Give each query a label of its own, which its matches share."""
    others = inputs.pairs, inputs.labels, inputs.query_labels
    if inputs.queries is None or any(argument is not None for argument in others):
        raise InputError("query_pairs must be given with queries, and without pairs or labels")
    queries = check_queries(snapshot, inputs.queries)
    matches, _ = split_by_label(parse_query_pairs(inputs.query_pairs, len(queries), find_items))
    if not len(matches):
        raise InputError("query_pairs holds no match, so there is nothing to measure")
    query_rows = np.arange(len(queries))
    rows, columns = np.r_[matches[:, 1], item_count + query_rows], np.r_[matches[:, 0], query_rows]
    entries = np.ones(len(rows), np.float32), (rows, columns)
    members = sparse.csr_array(entries, (item_count + len(queries), len(queries)))
    return GroundTruth(Labels(members), queries)


def _build_truth_from_labels(
    snapshot: Snapshot, inputs: EvaluationInput, item_count: int
) -> GroundTruth:
    _, pairs, labels, ids, queries, query_labels, _ = inputs
    if queries is None and query_labels is None:
        supervision = validate_supervision(item_count, pairs=pairs, labels=labels, ids=ids)
        if supervision is None:
            raise InputError("evaluation needs pairs or labels")
        return GroundTruth(derive_ground_truth(supervision), None, supervision)
    if queries is None or query_labels is None or labels is None or pairs is not None:
        raise InputError(
            "queries, query_labels and labels must be given together, without pairs; "
            "or else queries and query_pairs"
        )
    batch = check_queries(snapshot, queries)
    return GroundTruth(_concatenate_labels(labels, item_count, query_labels, len(batch)), batch)


def _concatenate_labels(
    labels: Any, item_count: int, query_labels: Any, query_count: int
) -> Labels:
    """Return `labels` followed by `query_labels`, with one numbering of the classes."""
    if not item_count or not query_count:
        raise InputError(f"cannot evaluate {query_count} queries on {item_count} items")
    item_members = validate_labels(labels, item_count).members
    query_members = validate_labels(query_labels, query_count).members
    width = int(np.prod(np.shape(labels)[1:]))
    query_width = int(np.prod(np.shape(query_labels)[1:]))
    if width != query_width:
        raise InputError(f"labels have {width} columns, but query_labels have {query_width}")
    if width != 1 or sparse.issparse(labels) or sparse.issparse(query_labels):
        return Labels(sparse.csr_array(sparse.vstack([item_members, query_members])))
    classes = [np.asarray(part, object).ravel() for part in (labels, query_labels)]
    return validate_labels(np.concatenate(classes), item_count + query_count)
