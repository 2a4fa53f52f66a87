from itertools import combinations

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from fusedindex.hashing.bit_selection import (
    MostReliable,
    Pool,
    RandomShares,
    SimilarityPreserving,
    compute_embedding_losses,
    compute_mutual_information,
    compute_reliability,
    count_bits_by_class,
    find_dominant_set,
    select_dominant_sets,
    select_round_robin,
)
from fusedindex.hashing.families import Lsh
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels, validate_supervision

CLASSES = np.r_[np.arange(59) % 4, 4]  # the last item has no match


@pytest.fixture
def pool(rng):
    signal = 3 * rng.normal(size=(5, 8))[CLASSES] + rng.normal(size=(60, 8))
    arrays = {"signal": signal, "noise": rng.normal(size=(60, 8)), "few": rng.normal(size=(60, 3))}
    sample = Sample(arrays, Labels.from_classes(CLASSES))
    bit_counts = {"signal": 40, "noise": 40, "few": 4}
    parts = [Lsh().hashes(sample.select_feature(name), bit_counts[name], rng) for name in arrays]
    return Pool.from_parts(sample, parts)


def compute_reference_reliability(bits, pairs, false_positive_weight, false_negative_weight):
    """Run the paper's algorithm 1, a loop over all (left, right, is_match) `pairs`."""
    false_positives = np.zeros(bits.shape[1])
    false_negatives = np.zeros(bits.shape[1])
    match_count = 0
    for left, right, is_match in pairs:
        if is_match:
            false_negatives += bits[left] != bits[right]
            match_count += 1
        else:
            false_positives += bits[left] == bits[right]
    return (
        false_negative_weight * false_negatives / match_count
        + false_positive_weight * false_positives / (len(pairs) - match_count)
    )


@given(st.integers(0, 2**32), st.integers(6, 25), st.floats(0, 1))
@pytest.mark.parametrize("form", ["classes", "matrix", "pairs"])
def test_reliability_matches_the_algorithm_of_the_paper(form, seed, item_count, weight):
    rng = np.random.default_rng(seed)
    bits = rng.random((item_count, 9)) < rng.random(9)
    classes = rng.integers(4, size=item_count)
    if form == "classes":
        label_matrix = np.eye(4, dtype=bool)[classes]
    else:
        label_matrix = rng.random((item_count, 4)) < 0.3
    pairs = [
        (left, right, bool((label_matrix[left] & label_matrix[right]).any()))
        for left, right in combinations(range(item_count), 2)
    ]
    assume(len({is_match for *_, is_match in pairs}) == 2)
    supervision_by_form = {
        "classes": {"labels": classes},
        "matrix": {"labels": label_matrix},
        "pairs": {"pairs": pairs},
    }
    sample = Sample({"x": bits}, validate_supervision(item_count, **supervision_by_form[form]))
    actual = compute_reliability(Pool(sample, (), bits), rng, weight, 1 - weight)
    assert actual == pytest.approx(compute_reference_reliability(bits, pairs, weight, 1 - weight))


def test_class_counts_sum_over_chunks(rng):
    bits = rng.random((50, 7)) < 0.5
    classes = np.sort(rng.integers(6, size=50))
    chunks = [slice(start, start + 9) for start in range(0, 50, 9)]
    actual = sum(count_bits_by_class(bits[rows], classes[rows], 6) for rows in chunks)
    assert np.array_equal(actual, np.eye(6, dtype=int)[classes].T @ np.c_[bits, np.ones(50)])


def test_mutual_information_matches_scikit_learn(rng):
    bits = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 8)) > rng.normal(size=8)
    expected = [[mutual_info_score(first, second) for second in bits.T] for first in bits.T]
    assert compute_mutual_information(bits) == pytest.approx(np.array(expected), abs=1e-5)


def test_the_dominant_set_is_the_planted_clique_among_the_available_vertices():
    affinity = np.full((40, 40), 0.1, np.float32)
    affinity[:8, :8] = affinity[20:25, 20:25] = 1
    np.fill_diagonal(affinity, 0)
    assert set(find_dominant_set(affinity, np.arange(40) >= 0)) == set(range(8))
    assert set(find_dominant_set(affinity, np.arange(40) >= 8)) == set(range(20, 25))


def test_independent_bits_are_preferred_to_copies_of_a_better_bit(rng):
    sample = Sample({"x": rng.normal(size=(500, 4))})
    bits = rng.random((500, 24)) < 0.5
    bits[:, :12] = bits[:, :1]
    pool = Pool(sample, (Lsh().hashes(sample, 24, rng),), bits)
    costs = np.where(np.arange(24) < 12, 0.30, 0.32)
    assert np.count_nonzero(select_dominant_sets(pool, costs, 8, 1.5, 4) < 12) <= 1
    assert sorted(select_dominant_sets(pool, costs, 24, 1.5, 4)) == list(range(24))


def test_round_robin_selects_the_best_bits_of_every_part():
    costs = np.array([3, 1, 2, 9, 8, 7.0])
    assert select_round_robin(costs, np.repeat([0, 1], 3), 4).tolist() == [1, 2, 4, 5]


def test_most_reliable_selects_the_bits_with_the_fewest_errors(pool, rng):
    left, right = np.triu_indices(60, 1)
    is_match = CLASSES[left] == CLASSES[right]
    is_split = pool.bits[left] != pool.bits[right]
    errors = is_split[is_match].mean(axis=0) + (~is_split[~is_match]).mean(axis=0)
    assert errors[MostReliable().select(pool, 16, rng)] == pytest.approx(np.sort(errors)[:16])


@pytest.mark.parametrize(("n_bits", "expected_counts"), [(12, [4, 4, 4]), (32, [14, 14, 4])])
def test_random_shares_are_as_equal_as_the_pool_allows(pool, rng, n_bits, expected_counts):
    first, second = (set(RandomShares().select(pool, n_bits, rng)) for _ in range(2))
    assert np.bincount(pool.part_indices[list(first)]).tolist() == expected_counts
    assert first != second


def test_the_embedding_loss_is_the_weighted_cut_of_the_graph_of_matching_neighbours(pool):
    columns = pool.sample.standardised()[1]
    distances = np.square(columns[:, None] - columns).sum(axis=2)
    edges = []
    for row in range(60):
        matches = [other for other in range(60) if other != row and CLASSES[other] == CLASSES[row]]
        edges += [(row, other) for other in sorted(matches, key=distances[row].item)[:3]]
    mean_distance = np.mean([distances[edge] for edge in edges])
    graph = np.zeros((60, 60))
    for edge in edges:
        graph[edge] = graph[edge[::-1]] = np.exp(-distances[edge] / mean_distance)
    signs = (pool.bits * 2 - 1)[:59] / np.sqrt(graph.sum(axis=0))[:59, None]
    cuts = np.einsum("ij,ijb->b", graph[:59, :59], np.square(signs[:, None] - signs)) / 2
    assert compute_embedding_losses(pool, 3) == pytest.approx(cuts, rel=1e-4)


def test_ndom_prefers_bits_that_preserve_neighbourhoods(pool, rng):
    selected = SimilarityPreserving().select(pool, 8, rng)
    losses = compute_embedding_losses(pool, 7)
    assert len(set(selected)) == 8
    assert losses[selected].mean() < 0.8 * losses.mean()
