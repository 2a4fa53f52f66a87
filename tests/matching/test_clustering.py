from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage

from fusedindex.matching.clustering import cluster_items
from fusedindex.matching.constraints import Constraints, ItemSets, join_sets
from fusedindex.matching.pairs import split_by_label

NO_LABELS = np.empty((0, 3), np.int64)
seeds = st.integers(0, 2**32 - 1)


def cluster_matrix(log_odds, reduce, labelled_pairs=NO_LABELS):
    """Cluster items whose clusters have the `reduce` of the symmetric matrix `log_odds`."""

    def score_clusters(cluster_pairs, clusters):
        blocks = (log_odds[clusters == a][:, clusters == b] for a, b in cluster_pairs)
        return np.array(list(map(reduce, blocks)))

    pairs = np.array(list(combinations(range(len(log_odds)), 2)))
    scores = log_odds[tuple(pairs.T)]
    matches, non_matches = split_by_label(labelled_pairs)
    constraints = Constraints.create_empty(len(log_odds))
    initial_clusters = join_sets([ItemSets.from_pairs(matches)], constraints, non_matches)
    return cluster_items(initial_clusters, pairs, scores, non_matches, score_clusters, 0)


def draw_log_odds(seed, item_count):
    positions = np.random.default_rng(seed).uniform(0, 3, item_count)
    return 2 - 6 * np.abs(positions[:, None] - positions)


@given(seeds, st.integers(2, 14))
def test_scoring_by_the_best_pair_gives_single_linkage(seed, item_count):
    log_odds = draw_log_odds(seed, item_count)
    distances = 2 - log_odds[np.triu_indices(item_count, 1)]
    expected = fcluster(linkage(distances, "single"), 2, "distance").tolist()
    assert cluster_matrix(log_odds, np.max).clusters.tolist() == list(map(expected.index, expected))


@given(seeds, st.integers(2, 14))
def test_scoring_by_the_worst_pair_leaves_no_conflict_and_no_possible_merge(seed, item_count):
    log_odds = draw_log_odds(seed, item_count)
    clusters = cluster_matrix(log_odds, np.min).clusters
    assert (log_odds[clusters[:, None] == clusters] > 0).all()
    for a, b in combinations(set(clusters), 2):
        assert log_odds[clusters == a][:, clusters == b].min() <= 0


@given(seeds)
def test_consistent_labels_hold_whatever_the_scores(seed):
    rng = np.random.default_rng(seed)
    entities, pairs = rng.integers(4, size=12), np.sort(rng.permutation(24).reshape(-1, 2) % 12)
    labels = entities[pairs[:, 0]] == entities[pairs[:, 1]]
    result = cluster_matrix(draw_log_odds(seed, 12), np.mean, np.c_[pairs, labels])
    assert (
        result.clusters[pairs[:, 0]] == result.clusters[pairs[:, 1]]
    ).tolist() == labels.tolist()


def test_a_chain_of_matches_never_joins_a_non_match():
    labelled_pairs = np.array([[0, 1, 1], [1, 2, 1], [0, 2, 0]])
    result = cluster_matrix(np.full((3, 3), 5.0), np.mean, labelled_pairs)
    assert result.clusters.tolist() == [0, 0, 2]
