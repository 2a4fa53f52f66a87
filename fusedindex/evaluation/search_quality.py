"""Measuring the hits that `search` returns, as opposed to the order of the codes."""

import numpy as np

from fusedindex.evaluation.inputs import GroundTruth
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.searching import rank_batch, rank_neighbors
from fusedindex.metrics import compute_ndcg, compute_reciprocal_ranks
from fusedindex.training.holdout import mark_matching_hits
from fusedindex.types import Rows

_MAX_QUERY_COUNT = 1000
_SAMPLING_SEED = 0


def measure_search(scope: SearchScope, rows: Rows, truth: GroundTruth, k: int) -> dict[str, float]:
    """Return the means of `Report` for the first `k` hits, over the queries that have a match.

    rows: the ascending rows of the items in `scope`.
    """
    labels, queries, _ = truth
    first_query = 0 if queries is None else len(rows)
    item_labels = labels.members[: len(rows)]
    items_per_label = item_labels.sum(axis=0, dtype=np.float64) - (queries is None)
    positions = np.flatnonzero(labels.members[first_query:] @ items_per_label > 0)
    positions = np.sort(
        np.random.default_rng(_SAMPLING_SEED).permutation(positions)[:_MAX_QUERY_COUNT]
    )

    options = SearchOptions(k)
    if queries is None:
        hit_rows = rank_neighbors(scope, rows[positions], options).rows
    else:
        hit_rows = rank_batch(scope, queries, options, positions).rows
    label_rows = first_query + positions
    is_match = mark_matching_hits(labels, label_rows, rows, hit_rows)
    match_counts = labels.count_matches(label_rows, len(rows))
    found_counts = is_match.sum(axis=1)
    return {
        "precision_at_k": float(found_counts.mean() / min(k, len(rows) - (queries is None))),
        "recall_at_k": float((found_counts / match_counts).mean()),
        "ndcg": float(compute_ndcg(is_match, match_counts, k).mean()),
        "reciprocal_rank": float(compute_reciprocal_ranks(is_match).mean()),
    }
