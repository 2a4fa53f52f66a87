"""Retrieval metrics, from histograms of the distances to matching and non-matching items.

Histograms keep memory independent of the number of items, and make every metric independent of
their order: items at one distance enter a ranking together, as in scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fusedindex.parallel import run_jobs
from fusedindex.types import Array, Bits, Codes, Distances, Floats, Rows

_TILE_SIZE = 1 << 16  # pairs compared at once, so that the temporaries stay in the CPU cache
_ROW_BITS = 32
_WORD_BYTES = 8


@dataclass(frozen=True)
class DistanceHistogram:
    """The number of items at each distance from each query.

    Both arrays are int64 `(n_queries, bin_count)`. The curves and their areas pool all pairs, and
    need both matches and non-matches. The other metrics average over the queries with a match.
    """

    matching: Rows
    non_matching: Rows

    @classmethod
    def from_distances(cls, distances: Array, is_match: Bits, bin_count: int) -> Self:
        """Count integer `distances`, which are all below `bin_count`.

        `distances` and `is_match` are `(n_queries, n_items)`, or `(n_items,)` for one query.
        """
        # One `bincount` fills the whole table, by a flat index of (query, distance, is_match).
        bins = np.atleast_2d(distances * np.int32(2) + is_match)
        bins = bins + np.arange(len(bins))[:, None] * (2 * bin_count)
        flat_counts = np.bincount(bins.ravel(), minlength=len(bins) * 2 * bin_count)
        counts = flat_counts.reshape(-1, bin_count, 2)
        return cls(counts[..., 1], counts[..., 0])

    @classmethod
    def from_parts(cls, parts: Sequence[DistanceHistogram]) -> Self:
        """Concatenate the queries of `parts`, in order."""
        matching = np.vstack([part.matching for part in parts])
        non_matching = np.vstack([part.non_matching for part in parts])
        return cls(matching, non_matching)

    @classmethod
    def create_empty(cls, query_count: int, bin_count: int) -> Self:
        """Return a histogram of zeros, for `add_counts` to fill."""
        return cls(*np.zeros((2, query_count, bin_count), np.int64))

    def add_counts(self, query_rows: slice, part: DistanceHistogram) -> None:
        """Add the counts of `part` to the queries at `query_rows`, in place."""
        self.matching[query_rows] += part.matching
        self.non_matching[query_rows] += part.non_matching

    def compute_roc_curve(self) -> tuple[Floats, Floats]:
        """Return the false and true positive rates: the origin, then a point for each radius."""
        false_positives = np.r_[0, self.non_matching.sum(axis=0).cumsum()]
        true_positives = np.r_[0, self.matching.sum(axis=0).cumsum()]
        return false_positives / false_positives[-1], true_positives / true_positives[-1]

    def compute_pr_curve(self) -> tuple[Floats, Floats]:
        """Return the recall and the precision at each distance that some pair has."""
        pair_counts = (self.matching + self.non_matching).sum(axis=0)
        is_occupied = pair_counts > 0
        true_positives = self.matching.sum(axis=0)[is_occupied].cumsum()
        retrieved_counts = pair_counts[is_occupied].cumsum()
        return true_positives / true_positives[-1], true_positives / retrieved_counts

    def compute_roc_area(self) -> float:
        """Return the probability that a match is nearer than a non-match. A tie counts half."""
        false_positive_rates, true_positive_rates = self.compute_roc_curve()
        return float(np.trapezoid(true_positive_rates, false_positive_rates))

    def compute_pr_area(self) -> float:
        """Return the area under the precision-recall curve, without interpolation."""
        recall, precision = self.compute_pr_curve()
        return float(np.diff(recall, prepend=0) @ precision)

    def compute_average_precisions(self) -> Floats:
        """Return the precision-recall area of each query that has a match."""
        match_counts, item_counts = self._select_queries_with_matches()
        precision = match_counts.cumsum(axis=1) / np.maximum(item_counts.cumsum(axis=1), 1)
        areas: Floats = (match_counts * precision).sum(axis=1) / match_counts.sum(axis=1)
        return areas

    def compute_mean_average_precision(self) -> float:
        return float(self.compute_average_precisions().mean())

    def compute_precision_recall(self, k: int) -> tuple[float, float]:
        """Return the precision and recall at `k`, averaged over every order of tied items."""
        match_counts, item_counts = self._select_queries_with_matches()
        nearer_counts = item_counts.cumsum(axis=1) - item_counts
        retrieved_counts = np.clip(k - nearer_counts, 0, item_counts)
        retrieved_fractions = retrieved_counts / np.maximum(item_counts, 1)
        true_positives = (match_counts * retrieved_fractions).sum(axis=1)
        precision = true_positives / retrieved_counts.sum(axis=1)
        recall = true_positives / match_counts.sum(axis=1)
        return float(precision.mean()), float(recall.mean())

    def _select_queries_with_matches(self) -> tuple[Rows, Rows]:
        """Return the counts of matches and of all items, for the queries that have a match."""
        has_match = self.matching.any(axis=1)
        match_counts = self.matching[has_match]
        return match_counts, match_counts + self.non_matching[has_match]


class MatchTable:
    """The distinct matches of numbered queries: each of `query_rows` with its `item_rows`."""

    def __init__(self, query_rows: Rows, item_rows: Rows) -> None:
        self._keys = np.unique(query_rows << _ROW_BITS | item_rows)

    def mark_matches(self, query_rows: Rows, hit_rows: Rows) -> Bits:
        """Return which of the `(n_queries, k)` `hit_rows` match. A negative row is no hit."""
        return np.isin(query_rows[:, None] << _ROW_BITS | hit_rows, self._keys)

    def count_matches(self, query_rows: Rows) -> Rows:
        starts, stops = (
            self._keys.searchsorted(rows << _ROW_BITS) for rows in (query_rows, query_rows + 1)
        )
        return np.asarray(stops - starts)


def compute_ndcg(is_match: Bits, match_counts: Rows, k: int) -> Floats:
    """Return each query's normalized discounted cumulative gain at `k`, with gains of 0 and 1.

    is_match: `(n_queries, at most k)`, for the hits in their order.
    match_counts: `(n_queries,)`, the positive number of all its matches.
    """
    ideal_counts = np.minimum(match_counts, min(k, int(match_counts.max(initial=0))))
    discounts = 1 / np.log2(2 + np.arange(max(is_match.shape[1], ideal_counts.max(initial=0))))
    return np.asarray(
        is_match @ discounts[: is_match.shape[1]] / discounts.cumsum()[ideal_counts - 1]
    )


def compute_reciprocal_ranks(is_match: Bits) -> Floats:
    """Return 1 over the rank of each query's first match in `(n_queries, k)`, or 0 without one."""
    return np.asarray((is_match / np.arange(1, is_match.shape[1] + 1)).max(axis=1, initial=0))


def _pack_words(packed: Codes) -> Array:
    """Convert uint8 `(n, n_bytes)` to zero-padded, word-major uint64 `(n_words, n)`."""
    row_count, byte_count = packed.shape
    word_count = -(-byte_count // _WORD_BYTES)
    padded = np.zeros((row_count, word_count * _WORD_BYTES), np.uint8)
    padded[:, :byte_count] = packed
    return np.ascontiguousarray(padded.view(np.uint64).T)


def pack_labels(labels: Array) -> Array:
    """Convert `labels` to the input of `match_labels`, whose last axis is the items.

    Integer classes `(n,)` stay as they are. A 0/1 matrix `(n, n_labels)` becomes uint64
    `(n_words, n)`.
    """
    return labels if labels.ndim == 1 else _pack_words(np.packbits(labels, axis=1))


def match_labels(query_labels: Array, item_labels: Array) -> Bits:
    """Return bool `(n_queries, n_items)`: whether a query and an item share a class or a label.

    `query_labels` and `item_labels` come from `pack_labels`.
    """
    if query_labels.ndim == 1:
        return np.equal.outer(query_labels, item_labels)
    shared_bits = np.zeros((query_labels.shape[1], item_labels.shape[1]), np.uint64)
    for query_word, item_word in zip(query_labels, item_labels, strict=True):
        shared_bits |= query_word[:, None] & item_word
    return np.not_equal(shared_bits, 0)


def compute_pair_distances(codes: Codes, pairs: Rows) -> Distances:
    """Return the Hamming distance of each of `pairs`, which are `(n_pairs, 2)` rows of `codes`."""
    distances = np.empty(len(pairs), np.int32)
    for start in range(0, len(pairs), _TILE_SIZE):
        tile = slice(start, start + _TILE_SIZE)
        left_rows, right_rows = pairs[tile].T
        distances[tile] = np.bitwise_count(codes[left_rows] ^ codes[right_rows]).sum(axis=1)
    return distances


def compute_distance_histogram(
    queries: Codes,
    query_labels: Array,
    codes: Codes,
    labels: Array,
    *,
    exclude_self: bool = False,
    threads: int = 1,
) -> DistanceHistogram:
    """Compare each of `queries` with each of `codes`, both uint8 `(n, n_bytes)`.

    `query_labels` and `labels` are integer classes `(n,)` or 0/1 matrices `(n, n_labels)`.
    `exclude_self` means that each query is also one of `codes`, and omits that pair.
    """
    bin_count = 8 * codes.shape[1] + 1
    query_words = _pack_words(queries)
    item_words = _pack_words(codes)
    packed_query_labels = pack_labels(query_labels)
    packed_item_labels = pack_labels(labels)
    queries_per_tile = max(1, _TILE_SIZE // max(len(codes), bin_count))
    histogram = DistanceHistogram.create_empty(len(queries), bin_count)

    def count_query_block(query_start: int) -> None:
        rows = slice(query_start, query_start + queries_per_tile)
        for item_start in range(0, len(codes), _TILE_SIZE):
            columns = slice(item_start, item_start + _TILE_SIZE)
            is_match = match_labels(
                packed_query_labels[..., rows], packed_item_labels[..., columns]
            )
            distances = np.zeros(is_match.shape, np.uint16)
            for query_word, item_word in zip(
                query_words[:, rows], item_words[:, columns], strict=True
            ):
                distances += np.bitwise_count(query_word[:, None] ^ item_word)
            histogram.add_counts(
                rows, DistanceHistogram.from_distances(distances, is_match, bin_count)
            )

    run_jobs(count_query_block, range(0, len(queries), queries_per_tile), threads)
    if exclude_self:
        # An item without a label does not match even itself.
        has_label = query_labels.any(axis=1) if labels.ndim == 2 else np.ones(len(queries), bool)
        histogram.matching[:, 0] -= has_label
        histogram.non_matching[:, 0] -= ~has_label
    return histogram
