"""A retrieval task: its queries, its ground truth, and the metrics of a ranking."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from fusedindex.errors import InputError
from fusedindex.matching.labels import Labels, Pairs, Supervision
from fusedindex.metrics import DistanceHistogram, compute_distance_histogram, compute_pair_distances
from fusedindex.parallel import run_jobs
from fusedindex.types import Array, Bits, Codes, Progress, Rows

MAX_COMPARISONS = 10**9  # queries x items; above this, the queries are sampled
MIN_QUERY_COUNT = 200
_MAX_HISTOGRAM_CELLS = 1 << 22  # queries x distance bins
_MATCHED_PER_UNMATCHED_QUERY = 4  # the ratio of the limits of the two strata of a sample
_SAMPLING_SEED = 0
_ITEM_BLOCK_SIZE = 1 << 16
_QUERY_BLOCK_SIZE = 64


def derive_ground_truth(supervision: Supervision) -> Labels:
    """Return labels that each item shares with exactly the items that are relevant to it."""
    if isinstance(supervision, Labels):
        return supervision
    groups, matches = supervision.groups, supervision.matches
    if not supervision.are_chained:
        return Labels.from_classes(groups)
    # Matching is not transitive here, so each listed match is a separate label.
    item_rows = matches.ravel()
    label_indices = np.arange(matches.size) // 2
    ones = np.ones(matches.size, np.float32)
    shape = len(groups), len(matches)
    return Labels(sparse.csr_array((ones, (item_rows, label_indices)), shape=shape))


class RetrievalResult(NamedTuple):
    """The distances in a task: a histogram row for each query, and one row for all pairs."""

    per_query: DistanceHistogram
    pooled: DistanceHistogram

    def compute_metrics(self, k: int) -> dict[str, float]:
        """Return the five metrics of a report, with precision and recall at `k`."""
        precision, recall = self.per_query.compute_precision_recall(k)
        return {
            "roc_area": self.pooled.compute_roc_area(),
            "pr_area": self.pooled.compute_pr_area(),
            "mean_average_precision": self.per_query.compute_mean_average_precision(),
            "precision_at_k": precision,
            "recall_at_k": recall,
        }


@dataclass(frozen=True)
class RetrievalTask:
    """A search of all items by a set of queries."""

    labels: Labels  # of the items, then of the queries unless those are items too
    item_count: int
    query_rows: Rows  # in `labels`
    query_weights: Array  # the number of queries that each sampled one represents
    listed_pairs: Pairs | None  # the pairs to pool, or None for all pairs

    @classmethod
    def from_labels(
        cls,
        labels: Labels,
        item_count: int,
        bin_count: int,
        supervision: Supervision | None = None,
    ) -> Self:
        """Select as many queries as time and memory allow, for distances below `bin_count`.

        The rows of `labels` after the first `item_count` are the queries; if there are none, the
        items are. If `supervision` lists both matches and non-matches, only those are pooled.
        """
        queries_are_items = len(labels) == item_count
        query_rows = np.arange(0 if queries_are_items else item_count, len(labels))
        items_per_label = labels.members[:item_count].sum(axis=0, dtype=np.float64)
        has_match = labels.members[query_rows] @ (items_per_label - queries_are_items) > 0
        if not has_match.any():
            raise InputError("no query matches any item, so there is nothing to measure")

        time_limit = max(MAX_COMPARISONS // item_count, MIN_QUERY_COUNT)
        memory_limit = _MAX_HISTOGRAM_CELLS // bin_count
        weights = _sample_query_weights(has_match, min(time_limit, memory_limit))
        is_sampled = weights > 0

        listed_pairs = None
        if (
            isinstance(supervision, Pairs)
            and len(supervision.matches)
            and len(supervision.non_matches)
        ):
            listed_pairs = supervision
        return cls(labels, item_count, query_rows[is_sampled], weights[is_sampled], listed_pairs)

    @property
    def queries_are_items(self) -> bool:
        return len(self.labels) == self.item_count

    def rank_by_codes(
        self, codes: Codes, threads: int, progress: Progress | None = None
    ) -> RetrievalResult:
        """Rank the items by Hamming distance. `codes` has one row for each row of `labels`."""
        bin_count = 8 * codes.shape[1] + 1
        per_query = DistanceHistogram.create_empty(len(self.query_rows), bin_count)

        def count_block(items: slice, query_start: int) -> None:
            block = slice(query_start, query_start + _QUERY_BLOCK_SIZE)
            rows = self.query_rows[block]
            query_labels, item_labels = self._get_dense_labels(rows, items)
            # Every query is compared with itself once, at distance 0, so the first block of items
            # can subtract that pair for all of the blocks.
            subtract_self = self.queries_are_items and items.start == 0
            part = compute_distance_histogram(
                codes[rows], query_labels, codes[items], item_labels, exclude_self=subtract_self
            )
            per_query.add_counts(block, part)

        query_starts = range(0, len(self.query_rows), _QUERY_BLOCK_SIZE)
        for item_start in range(0, self.item_count, _ITEM_BLOCK_SIZE):
            item_stop = min(item_start + _ITEM_BLOCK_SIZE, self.item_count)
            run_jobs(partial(count_block, slice(item_start, item_stop)), query_starts, threads)
            if progress:
                progress("ranking", item_stop, self.item_count)

        if self.listed_pairs is None:
            return RetrievalResult(per_query, self._sum_queries(per_query))
        pairs, is_match = _concatenate_pairs(self.listed_pairs)
        pooled = DistanceHistogram.from_distances(
            compute_pair_distances(codes, pairs), is_match, bin_count
        )
        return RetrievalResult(per_query, pooled)

    def rank_by_distances(self, distances: Array, bin_count: int) -> RetrievalResult:
        """Rank the items by integer `distances` `(item_count, item_count)` below `bin_count`."""
        item_rows = np.arange(self.item_count)
        is_other_item = self.query_rows[:, None] != item_rows
        shape = len(self.query_rows), -1
        query_distances = distances[self.query_rows][is_other_item].reshape(shape)
        is_relevant = self.labels.compute_relevance(self.query_rows, item_rows)[
            is_other_item
        ].reshape(shape)
        per_query = DistanceHistogram.from_distances(query_distances, is_relevant, bin_count)

        if self.listed_pairs is None:
            return RetrievalResult(per_query, self._sum_queries(per_query))
        pairs, is_match = _concatenate_pairs(self.listed_pairs)
        pooled = DistanceHistogram.from_distances(distances[tuple(pairs.T)], is_match, bin_count)
        return RetrievalResult(per_query, pooled)

    def _get_dense_labels(self, query_rows: Rows, items: slice) -> tuple[Array, Array]:
        """Return the labels of `query_rows` and `items`, without those that no query has."""
        if (classes := self.labels.classes) is not None:
            return classes[query_rows], classes[items]
        query_labels = self.labels.members[query_rows]
        item_labels = self.labels.members[items]
        used_columns = np.unique(query_labels.indices)
        return (
            query_labels[:, used_columns].astype(bool).toarray(),
            item_labels[:, used_columns].astype(bool).toarray(),
        )

    def _sum_queries(self, per_query: DistanceHistogram) -> DistanceHistogram:
        """Estimate the histogram of all pairs from the weighted rows of `per_query`."""
        if not per_query.non_matching.any():
            raise InputError("every query matches every item, so there is nothing to measure")
        # Items that query each other count each pair twice.
        weights = self.query_weights[None] / (2 if self.queries_are_items else 1)
        matching = np.ceil(weights @ per_query.matching).astype(np.int64)
        non_matching = np.ceil(weights @ per_query.non_matching).astype(np.int64)
        return DistanceHistogram(matching, non_matching)


def _sample_query_weights(has_match: Bits, max_query_count: int) -> Array:
    """Return the number of queries that each query represents, or 0 if it is not sampled.

    The sample is stratified by `has_match`, since matches may be rare. Queries without a match are
    still needed, for their false positives.
    """
    if len(has_match) <= max_query_count:
        return np.ones(len(has_match))
    rng = np.random.default_rng(_SAMPLING_SEED)
    weights = np.zeros(len(has_match))
    strata = [
        (has_match, max_query_count),
        (~has_match, max_query_count // _MATCHED_PER_UNMATCHED_QUERY),
    ]
    for is_in_stratum, max_count in strata:
        sampled_rows = rng.permutation(np.flatnonzero(is_in_stratum))[:max_count]
        weights[sampled_rows] = np.count_nonzero(is_in_stratum) / max(len(sampled_rows), 1)
    return weights


def _concatenate_pairs(listed_pairs: Pairs) -> tuple[Rows, Bits]:
    """Return the matches and then the non-matches `(n_pairs, 2)`, and which of them match."""
    pairs = np.vstack([listed_pairs.matches, listed_pairs.non_matches])
    return pairs, np.arange(len(pairs)) < len(listed_pairs.matches)
