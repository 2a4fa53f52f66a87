"""Evaluating how well a code ranks the matches within a sample."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusedindex.encoding.projection import (
    Hashes,
    View,
    compute_row_norms,
    compute_squared_distances,
)
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels
from fusedindex.metrics import DistanceHistogram
from fusedindex.types import Bits, Distances, Floats, Rows

NEIGHBOUR_COUNT = 10
MIN_ITEMS_PER_NEIGHBOUR = 4
MIN_COSINE_COLUMNS = 16  # with fewer, an item's length carries too much information to discard
RANK_SMOOTHING = 0.005  # the leading fraction of a ranking, within which the rank hardly matters


@dataclass(frozen=True)
class RankingEvaluator:
    """The ground truth for queries that are themselves among the searched items.

    query_rows: (n_queries,).
    is_match: (n_queries, n_items), False for the query itself.
    """

    query_rows: Rows
    is_match: Bits

    @staticmethod
    def from_sample(
        sample: Sample, views: tuple[View, ...], rng: np.random.Generator
    ) -> RankingEvaluator:
        """Use the labels of `sample` or, if it has none, the nearest neighbours in `views`."""
        if sample.labels is None:
            return RankingEvaluator.from_neighbours(sample.compute_columns(views))
        return RankingEvaluator.from_labels(sample.labels, len(sample), rng)

    @staticmethod
    def from_labels(labels: Labels, max_queries: int, rng: np.random.Generator) -> RankingEvaluator:
        """Use at most `max_queries` of the items that have a match in `labels` as queries."""
        query_rows = rng.permutation(np.flatnonzero(labels.has_match))[:max_queries]
        is_match = labels.compute_relevance(query_rows, np.arange(len(labels)))
        is_match[np.arange(len(query_rows)), query_rows] = False
        return RankingEvaluator(query_rows, is_match)

    @staticmethod
    def from_neighbours(columns: Floats) -> RankingEvaluator:
        """Treat each item's nearest neighbours in (n_items, n_columns) `columns` as its matches."""
        if columns.shape[1] >= MIN_COSINE_COLUMNS:
            columns = normalize_rows(columns)
        distances = compute_squared_distances(columns, columns)
        np.fill_diagonal(distances, np.inf)
        neighbour_count = min(NEIGHBOUR_COUNT, max(len(columns) // MIN_ITEMS_PER_NEIGHBOUR, 1))
        max_distances = np.sort(distances, axis=1)[:, neighbour_count - 1, None]
        return RankingEvaluator(np.arange(len(columns)), distances <= max_distances)

    @property
    def query_count(self) -> int:
        return len(self.query_rows)

    @cached_property
    def is_non_match(self) -> Bits:
        """(n_queries, n_items), False for the query itself."""
        is_non_match = ~self.is_match
        is_non_match[np.arange(self.query_count), self.query_rows] = False
        return is_non_match

    def evaluate_code(self, parts: tuple[Hashes, ...], sample: Sample) -> DistanceHistogram:
        """Count the matches and non-matches in `sample` at each Hamming distance under `parts`."""
        return self.evaluate_bits(sample.compute_bits(parts))

    def evaluate_bits(self, bits: Bits) -> DistanceHistogram:
        """As `evaluate_code`, for the items' (n_items, n_bits) `bits`."""
        signs = to_signs(bits)
        n_bits = signs.shape[1]
        distances = compute_hamming_distances(signs, self.query_rows)
        distances[np.arange(self.query_count), self.query_rows] = n_bits + 1  # ranked last
        return DistanceHistogram.from_distances(distances, self.is_match, n_bits + 2)


def normalize_rows(points: Floats) -> Floats:
    """Return the rows of `points` at unit length."""
    return np.asarray(points / np.maximum(compute_row_norms(points), 1e-20)[:, None])


def to_signs(bits: Bits) -> Floats:
    """Return `bits` as float32 ±1."""
    return bits.astype(np.float32) * 2 - 1


def compute_hamming_distances(signs: Floats, query_rows: Rows) -> Distances:
    """Return the (n_queries, n_items) int32 distances among (n_items, n_bits) ±1 `signs`."""
    return np.asarray((signs.shape[1] - signs[query_rows] @ signs.T) / 2, np.int32)


def compute_roc_areas(counts: DistanceHistogram) -> Floats:
    """Return, for each query in `counts`, the probability that a match precedes a non-match."""
    match_counts = counts.matching[:, :-1]  # the last distance is that of the query itself
    non_match_counts = counts.non_matching[:, :-1]
    totals = np.maximum(non_match_counts.sum(axis=1, keepdims=True), 1)
    farther_fractions = (totals - non_match_counts.cumsum(axis=1) + non_match_counts / 2) / totals
    return np.asarray((match_counts * farther_fractions).sum(axis=1) / match_counts.sum(axis=1))


def compute_log_rank_scores(counts: DistanceHistogram) -> Floats:
    """Return, for each query, -log of the fraction of non-matches that precede its matches.

    Unlike a precision, it tolerates unlabelled matches. Unlike the ROC area, it distinguishes the
    first percentile from the second.
    """
    return np.asarray(-np.log(1 - compute_roc_areas(counts) + RANK_SMOOTHING))
