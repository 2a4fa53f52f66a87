from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from fusedindex.metrics import DistanceHistogram, compute_distance_histogram, compute_pair_distances


def compute_hamming_distances(queries, codes):
    return np.unpackbits(queries[:, None] ^ codes, axis=2).sum(axis=2).astype(int)


@given(st.integers(0, 999), st.sampled_from([1, 3, 8, 17]), st.booleans(), st.booleans())
def test_metrics_agree_with_scikit_learn(seed, n_bytes, is_multilabel, exclude_self):
    rng = np.random.default_rng(seed)
    codes = rng.integers(256, size=(9, n_bytes), dtype=np.uint8)[rng.integers(9, size=40)]
    labels = rng.random((40, 70)) < 0.04 if is_multilabel else rng.integers(4, size=40)
    relevant = labels[:8] @ labels.T if is_multilabel else labels[:8, None] == labels
    scores = -compute_hamming_distances(codes[:8], codes)
    if exclude_self:
        is_other_item = ~np.eye(8, 40, dtype=bool)
        relevant, scores = (array[is_other_item].reshape(8, 39) for array in (relevant, scores))

    histogram = compute_distance_histogram(
        codes[:8], labels[:8], codes, labels, exclude_self=exclude_self, threads=2
    )

    pooled = relevant.ravel(), scores.ravel()
    assert histogram.compute_roc_area() == pytest.approx(roc_auc_score(*pooled))
    assert histogram.compute_pr_area() == pytest.approx(average_precision_score(*pooled))
    average_precisions = [
        average_precision_score(query_relevant, query_scores)
        for query_relevant, query_scores in zip(relevant, scores, strict=True)
        if query_relevant.any()
    ]
    assert histogram.compute_mean_average_precision() == pytest.approx(np.mean(average_precisions))


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=5), st.integers(1, 8))
def test_metrics_at_k_are_the_mean_over_every_order_of_ties(items, k):
    items = [*items, (1, True)]
    top_k_lists = [sorted(order, key=lambda item: item[0])[:k] for order in permutations(items)]
    true_positives = np.mean([sum(match for _, match in top_k) for top_k in top_k_lists])
    distances, matches = map(np.array, zip(*items, strict=True))
    expected = true_positives / min(k, len(items)), true_positives / matches.sum()
    histogram = DistanceHistogram.from_distances(distances, matches, 3)
    assert histogram.compute_precision_recall(k) == pytest.approx(expected)


def test_histograms_and_pair_distances_span_several_tiles():
    rng = np.random.default_rng(0)
    codes = rng.integers(256, size=(140_000, 2), dtype=np.uint8)
    labels = rng.integers(3, size=len(codes))
    distances = compute_hamming_distances(codes[:2], codes)
    histogram = compute_distance_histogram(codes[:2], labels[:2], codes, labels)
    for query in range(2):
        is_match = labels == labels[query]
        assert (
            histogram.matching[query] == np.bincount(distances[query, is_match], minlength=17)
        ).all()
        assert (
            histogram.non_matching[query] == np.bincount(distances[query, ~is_match], minlength=17)
        ).all()
    pairs = np.c_[np.zeros(len(codes), int), np.arange(len(codes))]
    assert (compute_pair_distances(codes, pairs) == distances[0]).all()
