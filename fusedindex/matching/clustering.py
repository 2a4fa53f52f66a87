"""Agglomerative clustering in which two clusters are judged as wholes, so links do not chain.

A cluster is identified by its lowest item. Pairs are `(n, 2)`, the lower item first.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusedindex.matching.pairs import pack_pairs, unpack_pairs
from fusedindex.types import Floats, Rows

_NEGLIGIBLE_LOG_ODDS = -5.0  # below the threshold: such a pair makes no two clusters neighbours
# In one round a cluster merges only with a neighbour that is nearly as good as its best.
_MIN_SHARE_OF_BEST = 0.7
_CERTAIN_LOG_ODDS = 3.0

type ClusterScorer = Callable[[Rows, Rows], Floats]
"""Given pairs of clusters and the cluster of each item, returns the log-odds that they are one."""


class Clustering(NamedTuple):
    """The result of `cluster_items`.

    initial_clusters, clusters: (item_count,), the cluster of each item at the start and the end.
    merges, merge_log_odds: the pairs of clusters that were merged, by round, and their log-odds.
    neighbors, neighbor_log_odds: the pairs of final clusters that were judged and left apart.
    """

    initial_clusters: Rows
    clusters: Rows
    merges: list[Rows]
    merge_log_odds: list[Floats]
    neighbors: Rows
    neighbor_log_odds: Floats


def cluster_items(
    initial_clusters: Rows,
    pairs: Rows,
    log_odds: Floats,
    non_matches: Rows,
    score_clusters: ClusterScorer,
    min_log_odds: float,
) -> Clustering:
    """Merge clusters, the likeliest first, while their log-odds exceed `min_log_odds`.

    initial_clusters: (item_count,), as `constraints.join_sets` returns them.
    pairs, log_odds: the candidates. Two clusters are judged if any of their items are candidates.
    non_matches: (n, 2) items that never share a cluster.
    """
    item_count = len(initial_clusters)
    min_edge_log_odds = min(min_log_odds, 0) + _NEGLIGIBLE_LOG_ODDS
    is_edge = (log_odds > min_edge_log_odds) & (pairs[:, 0] != pairs[:, 1])
    edges, log_odds = pairs[is_edge], log_odds[is_edge].astype(float)
    clusters = np.arange(item_count)
    merged = np.c_[initial_clusters, clusters][initial_clusters != clusters]
    merges: list[Rows] = []
    merge_log_odds: list[Floats] = []
    while True:
        targets = np.arange(item_count)
        targets[merged[:, 1]] = merged[:, 0]
        clusters = targets[clusters]
        is_changed = np.zeros(item_count, bool)
        is_changed[merged] = True
        is_stale = is_changed[edges[:, 0]] | is_changed[edges[:, 1]]
        is_promising = log_odds > min_edge_log_odds
        renewed = unpack_pairs(np.unique(pack_pairs(targets[edges[is_stale & is_promising]])))
        renewed = renewed[renewed[:, 0] != renewed[:, 1]]
        edges = np.r_[edges[~is_stale], renewed]
        log_odds = np.r_[log_odds[~is_stale], score_clusters(renewed, clusters)]
        if len(non_matches):
            log_odds[np.isin(pack_pairs(edges), pack_pairs(clusters[non_matches]))] = -np.inf

        selected = _select_merges(edges, log_odds - min_log_odds, item_count)
        if not len(selected):
            return Clustering(initial_clusters, clusters, merges, merge_log_odds, edges, log_odds)
        merged = edges[selected]
        merges.append(merged)
        merge_log_odds.append(log_odds[selected])


def _select_merges(edges: Rows, margins: Floats, item_count: int) -> Rows:
    """Return the indices of disjoint `edges` with positive `margins`: a greedy matching."""
    indices = np.flatnonzero(margins > 0)
    best = np.zeros(item_count)
    np.maximum.at(best, edges[indices].ravel(), margins[indices].repeat(2))
    required = np.minimum(_MIN_SHARE_OF_BEST * best[edges[indices]].max(axis=1), _CERTAIN_LOG_ODDS)
    indices = indices[margins[indices] >= required]
    # Ties are broken by a hash, since a chain of ascending items would take a pass for each edge.
    tie_breaks = pack_pairs(edges[indices]).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    indices = indices[np.lexsort((tie_breaks, -margins[indices].round(3)))]

    # An edge that ranks first at both of its ends is in the greedy matching (Preis 1999).
    selected, is_taken = [indices[:0]], np.zeros(item_count, bool)
    while len(indices):
        ends, ranks = edges[indices], np.arange(len(indices))
        first_ranks = np.full(item_count, len(indices))
        np.minimum.at(first_ranks, ends.ravel(), ranks.repeat(2))
        is_first = (first_ranks[ends] == ranks[:, None]).all(axis=1)
        selected.append(indices[is_first])
        is_taken[ends[is_first]] = True
        indices = indices[~is_taken[ends].any(axis=1)]
    return np.concatenate(selected)
