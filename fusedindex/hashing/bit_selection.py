"""Selecting the bits of a code from a pool of candidates (Jhuo et al., section III).

An index saves its selector by class name and fields, so neither may be renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import blas

from fusedindex.encoding.projection import Hashes
from fusedindex.hashing.graphs import build_neighbour_graph, compute_laplacian
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels
from fusedindex.types import Array, Bits, Floats, Rows

MAX_SAMPLED_PAIRS = 200_000
CHUNK_PAIR_COUNT = 2048  # a chunk's counts must fit in uint16
CHUNK_BIT_COUNT = 256

MAX_GRAPH_BITS = 8192
MAX_GRAPH_ITEMS = 4096
INFORMATION_ROW_COUNT = 64  # computed at once
MAX_REPLICATOR_ITERATIONS = 2000
CONVERGENCE_TOLERANCE = 1e-5
MIN_ACTIVE_WEIGHT_RATIO = 1e-4  # of the largest vertex weight; a lighter vertex can be dropped
MIN_MEMBER_WEIGHT_RATIO = 1e-3  # of the largest vertex weight, for a member of a dominant set
MIN_VERTEX_WEIGHT = 1e-20  # denormal numbers are slow

NDOM_NEIGHBOUR_COUNT = 7
NDOM_INFORMATION_SCALE = 4


@dataclass(frozen=True)
class Pool:
    """Candidate bits, none of them constant on `sample`.

    parts: the hashes of each family on one feature, or on all features.
    bits: (n_items, pool_size) bool, the concatenated bits of `parts` on `sample`.
    """

    sample: Sample
    parts: tuple[Hashes, ...]
    bits: Bits

    @staticmethod
    def from_parts(sample: Sample, parts: Sequence[Hashes]) -> Pool:
        """Return the pool of the bits of `parts` that are not constant on `sample`."""
        bits = sample.compute_bits(parts)
        is_varying = bits.any(axis=0) & ~bits.all(axis=0)
        return Pool(sample, tuple(parts), bits).take_bits(np.flatnonzero(is_varying))

    @property
    def part_indices(self) -> Rows:
        """For each bit, the index of its part."""
        return np.repeat(np.arange(len(self.parts)), [part.n_bits for part in self.parts])

    def take_bits(self, indices: Array) -> Pool:
        """Return the bits at `indices`, in the pool's order."""
        indices = np.sort(indices)
        parts = []
        start = 0
        for part in self.parts:
            stop = start + part.n_bits
            local_indices = indices[(indices >= start) & (indices < stop)] - start
            if len(local_indices):
                parts.append(part.select_bits(local_indices))
            start = stop
        return Pool(self.sample, tuple(parts), self.bits.take(indices, axis=1))


class Selector(Protocol):
    """A strategy for selecting the bits of a code."""

    def select(self, pool: Pool, n_bits: int, rng: np.random.Generator) -> Rows:
        """Return the indices of `n_bits` distinct bits of `pool`, which has at least as many."""
        ...


@dataclass(frozen=True)
class DominantSets:
    """The selector of Jhuo et al.: reliable bits with little mutual information."""

    false_positive_weight: float = 0.5
    false_negative_weight: float = 0.5
    reliability_scale: float = 1.5
    information_scale: float = 4.0

    def select(self, pool: Pool, n_bits: int, rng: np.random.Generator) -> Rows:
        costs = compute_reliability(
            pool, rng, self.false_positive_weight, self.false_negative_weight
        )
        return select_dominant_sets(
            pool, costs, n_bits, self.reliability_scale, self.information_scale
        )


@dataclass(frozen=True)
class MostReliable:
    """The most reliable bits, however redundant they are."""

    def select(self, pool: Pool, n_bits: int, rng: np.random.Generator) -> Rows:
        return np.argsort(compute_reliability(pool, rng), kind="stable")[:n_bits]


@dataclass(frozen=True)
class RandomShares:
    """Random bits, equally many from each part of the pool as far as the parts' sizes allow."""

    def select(self, pool: Pool, n_bits: int, rng: np.random.Generator) -> Rows:
        part_indices = pool.part_indices
        return select_round_robin(rng.random(len(part_indices)), part_indices, n_bits)


@dataclass(frozen=True)
class SimilarityPreserving:
    """NDom (Liu et al., 2013): dominant sets of bits that preserve neighbourhoods."""

    loss_scale: float = 0.3

    def select(self, pool: Pool, n_bits: int, rng: np.random.Generator) -> Rows:
        losses = compute_embedding_losses(pool, NDOM_NEIGHBOUR_COUNT)
        costs = losses / (np.ptp(losses) or 1)
        return select_dominant_sets(pool, costs, n_bits, self.loss_scale, NDOM_INFORMATION_SCALE)


def compute_reliability(
    pool: Pool,
    rng: np.random.Generator,
    false_positive_weight: float = 0.5,
    false_negative_weight: float = 0.5,
) -> Floats:
    """Return each bit's weighted error rate as a test of whether two items match.

    This is r_b of section III-B, equation 4. Smaller is better.
    """
    false_positive_rates, false_negative_rates = _compute_error_rates(pool, rng)
    return (
        false_positive_weight * false_positive_rates + false_negative_weight * false_negative_rates
    )


def count_bits_by_class(bits: Bits, classes: Rows, class_count: int) -> Rows:
    """Count the items of each class that have each bit set. The counts of chunks can be summed.

    bits: (n_items, pool_size). classes: (n_items,).
    Returns (class_count, pool_size + 1) int64, with the class sizes in the last column.
    """
    class_sizes = np.bincount(classes, minlength=class_count)
    counts = np.zeros((class_count, bits.shape[1] + 1), np.int64)
    counts[:, -1] = class_sizes
    order = np.argsort(classes)
    stops = class_sizes.cumsum()
    for label in np.flatnonzero(class_sizes):
        rows = order[stops[label] - class_sizes[label] : stops[label]]
        counts[label, :-1] = bits[rows].sum(axis=0)
    return counts


def _compute_error_rates(pool: Pool, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return each bit's false positive rate (p_fp) and false negative rate (p_fn)."""
    sample = pool.sample
    supervision = sample.require_supervision("bit reliability")
    if sample.count_bits is not None:
        return _compute_class_error_rates(sample.count_bits(pool.parts))
    classes = supervision.classes if isinstance(supervision, Labels) else None
    if classes is not None:
        counts = count_bits_by_class(pool.bits, classes, int(classes.max()) + 1)
        return _compute_class_error_rates(counts)
    matches, non_matches = supervision.sample_pairs(MAX_SAMPLED_PAIRS, rng)
    return 1 - _compute_split_rates(pool.bits, non_matches), _compute_split_rates(
        pool.bits, matches
    )


def _compute_class_error_rates(counts: Rows) -> tuple[Floats, Floats]:
    """Return the error rates over all pairs, given the `counts` of `count_bits_by_class`."""
    set_counts = counts[:, :-1].astype(np.float64)
    class_sizes = counts[:, -1].astype(np.float64)
    item_count = class_sizes.sum()
    match_count = class_sizes @ (class_sizes - 1) / 2
    non_match_count = item_count * (item_count - 1) / 2 - match_count
    split_matches = class_sizes @ set_counts - np.einsum("cb,cb->b", set_counts, set_counts)
    split_pairs = set_counts.sum(axis=0) * (item_count - set_counts.sum(axis=0))
    false_positive_rates = 1 - (split_pairs - split_matches) / max(non_match_count, 1)
    return false_positive_rates, split_matches / max(match_count, 1)


def _compute_split_rates(bits: Bits, pairs: Array) -> Floats:
    """Return the fraction of `pairs`, (n_pairs, 2) rows of `bits`, in which each bit differs."""
    split_counts = np.zeros(bits.shape[1])
    for start in range(0, len(pairs), CHUNK_PAIR_COUNT):
        left, right = pairs[start : start + CHUNK_PAIR_COUNT].T
        split_counts += (bits[left] ^ bits[right]).view(np.uint8).sum(axis=0, dtype=np.uint16)
    return split_counts / max(len(pairs), 1)


def compute_embedding_losses(pool: Pool, neighbour_count: int) -> Floats:
    """Return y' L y for each bit y in ±1: how much it separates neighbouring, matching items."""
    sample = pool.sample
    graph = build_neighbour_graph(sample.standardised()[1], neighbour_count, sample.supervision)
    laplacian = compute_laplacian(graph)
    losses = []
    for start in range(0, pool.bits.shape[1], CHUNK_BIT_COUNT):
        signs = pool.bits[:, start : start + CHUNK_BIT_COUNT] * 2.0 - 1
        losses.append((signs * (laplacian @ signs)).sum(axis=0))
    return np.concatenate(losses)


def select_dominant_sets(
    pool: Pool, costs: Floats, n_bits: int, cost_scale: float, information_scale: float
) -> Rows:
    """Remove normalized dominant sets (Liu et al., 2013) from `pool` until `n_bits` are selected.

    The bits form a graph (section III-C). A vertex has the weight `exp(-cost_scale * cost)`, and an
    edge `exp(-information_scale * mutual information)`.
    """
    candidates = select_round_robin(costs, pool.part_indices, max(MAX_GRAPH_BITS, n_bits))
    item_count = len(pool.bits)
    rows = np.linspace(0, item_count - 1, min(item_count, MAX_GRAPH_ITEMS)).astype(int)
    affinity = compute_mutual_information(pool.bits[rows].take(candidates, axis=1))
    affinity *= -information_scale
    np.exp(affinity, out=affinity)
    vertex_weights = np.exp(-cost_scale * (costs[candidates] - costs.min())).astype(np.float32)
    affinity *= vertex_weights
    affinity *= vertex_weights[:, None]
    np.fill_diagonal(affinity, 0)

    is_available = np.ones(len(candidates), bool)
    while (missing_count := n_bits - np.count_nonzero(~is_available)) > 0:
        is_available[find_dominant_set(affinity, is_available)[:missing_count]] = False
    return candidates[~is_available]


def find_dominant_set(affinity: Floats, is_available: Bits) -> Rows:
    """Return a dense subgraph of the available vertices, by descending weight.

    affinity: symmetric (n_vertices, n_vertices) float32, on which replicator dynamics are run.
    """
    vertices = np.arange(len(affinity))
    weights: Floats = (is_available / is_available.sum()).astype(np.float32)
    cohesion = 0.0
    for _ in range(MAX_REPLICATOR_ITERATIONS):
        # Most weights vanish early, and dropping their vertices makes later iterations cheap.
        is_active = weights > MIN_ACTIVE_WEIGHT_RATIO * weights.max()
        if 2 * np.count_nonzero(is_active) < len(is_active):
            vertices, weights = vertices[is_active], weights[is_active]
            affinity = affinity[is_active].compress(is_active, axis=1)
        payoffs = weights * blas.ssymv(1.0, affinity.T, weights)  # it reads only one triangle
        previous_cohesion = cohesion
        cohesion = float(payoffs.sum(dtype=np.float64))
        if cohesion <= previous_cohesion * (1 + CONVERGENCE_TOLERANCE):
            break
        weights = payoffs / np.float32(cohesion)
        weights[weights < MIN_VERTEX_WEIGHT] = 0
    order = np.argsort(-weights, kind="stable")
    is_member = weights[order] >= MIN_MEMBER_WEIGHT_RATIO * weights.max()
    return np.asarray(vertices[order[is_member]])


def compute_mutual_information(bits: Bits) -> Floats:
    """Return the mutual information between the columns of `bits`, in nats.

    bits: (n_items, pool_size). Returns (pool_size, pool_size) float32.
    """
    item_count = len(bits)
    values = bits.astype(np.float32)
    set_counts = values.sum(axis=0)

    def compute_log_terms(counts: Floats) -> Floats:
        """Return p log p. The offset, which makes the logarithm of 0 finite, is lost otherwise."""
        probabilities = counts * np.float32(1 / item_count)
        return np.asarray(probabilities * np.log(probabilities + np.float32(1e-30)))

    entropies = -compute_log_terms(set_counts) - compute_log_terms(item_count - set_counts)
    information = np.empty((len(set_counts), len(set_counts)), np.float32)
    for start in range(0, len(set_counts), INFORMATION_ROW_COUNT):
        rows, columns = slice(start, start + INFORMATION_ROW_COUNT), slice(start, None)
        both_counts = values[:, rows].T @ values[:, columns]
        row_only_counts = set_counts[rows, None] - both_counts
        block = entropies[rows, None] + entropies[columns]
        block += compute_log_terms(both_counts)
        block += compute_log_terms(row_only_counts)
        block += compute_log_terms(set_counts[columns] - both_counts)
        block += compute_log_terms(item_count - set_counts[columns] - row_only_counts)
        information[rows, columns] = block
        information[columns, rows] = block.T
    return information


def select_round_robin(costs: Floats, part_indices: Rows, count: int) -> Rows:
    """Return `count` ascending bit indices, taking each part's lowest remaining cost in turn."""
    order = np.lexsort((costs, part_indices))
    rank_in_part = np.arange(len(order)) - np.searchsorted(part_indices, part_indices[order])
    return np.sort(order[np.argsort(rank_in_part, kind="stable")[:count]])
