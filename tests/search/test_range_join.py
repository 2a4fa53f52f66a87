from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import limits
from fusedindex.errors import LimitError
from fusedindex.search import partitions, range_join, store


def compute_expected_groups(is_near):
    """Return the groups of the (n, n) adjacency matrix `is_near`, by the literal algorithm."""
    groups = []
    is_unassigned = np.ones(len(is_near), bool)
    for row in range(len(is_near)):
        if is_unassigned[row]:
            groups.append(np.flatnonzero(is_near[row] & is_unassigned).tolist())
            is_unassigned[groups[-1]] = False
    return [group for group in groups if len(group) > 1]


@pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        ("numba", "substrings"),  # FAISS has no substring join, and would repeat "scan"
        *product(["numba", "faiss"], ["scan", "cells", "colliding hashes"]),
    ],
    indirect=["backend"],
)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([0, 1, 2, 40, 700]),
    width=st.sampled_from([4, 32]),
    flip_rate=st.sampled_from([0, 0.002, 0.02, 0.5]),
    radius=st.sampled_from([0, 1, 3, 12, 31, 300]),
    thread_count=st.integers(1, 2),
)
def test_pairs_and_groups_equal_brute_force(
    backend, oracle, strategy, seed, count, width, flip_rate, radius, thread_count
):
    width = 32 if strategy == "cells" else width
    codes = oracle.generate_codes(seed, count, width, centre_count=30, flip_rate=flip_rate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(range_join, "PAIRS_PER_CHUNK", 500)
        patch.setattr(range_join, "MAX_BLOCK_QUERIES", 100)
        patch.setattr(range_join, "SORT_COST", np.inf if strategy in ("scan", "cells") else 0)
        patch.setattr(range_join, "COMPARISON_COST", 0)
        if strategy == "cells":
            patch.setattr(store, "MIN_PARTITIONED_CODES", 100)
            patch.setattr(partitions, "is_clustered", lambda codes: True)
        if strategy == "colliding hashes":
            patch.setattr(range_join, "HASH_MULTIPLIER", np.uint64(1 << 62))
        pairs = range_join.find_pairs(codes, radius, thread_count)
        groups = range_join.find_groups(codes, radius, thread_count)
    distances = oracle.compute_distances(codes, codes)
    lower, higher = np.nonzero(np.triu(distances <= radius, 1))
    np.testing.assert_array_equal(pairs, [lower, higher, distances[lower, higher]])
    assert [group.tolist() for group in groups] == compute_expected_groups(distances <= radius)


def test_groups_are_not_transitive():
    codes = np.array([[0b000], [0b001], [0b011], [0b111]], np.uint8)
    assert [group.tolist() for group in range_join.find_groups(codes, 1, 1)] == [[0, 1], [2, 3]]


def test_many_copies_are_one_group_but_too_many_pairs():
    codes = np.ones((100_000, 32), np.uint8)
    (group,) = range_join.find_groups(codes, 5, 2)
    np.testing.assert_array_equal(group, np.arange(len(codes)))
    with pytest.raises(LimitError, match="smaller radius"):
        range_join.find_pairs(codes, 5, 2)


def test_groups_are_found_where_the_pairs_exceed_the_limit(backend, oracle, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HITS", 50_000)
    monkeypatch.setattr(range_join, "SORT_COST", 0)
    monkeypatch.setattr(range_join, "COMPARISON_COST", 0)
    codes = oracle.generate_codes(0, 1500, 32, centre_count=3, flip_rate=0.02)
    assert len(range_join.find_groups(codes, 40, 2)) == 3
    with pytest.raises(LimitError):
        range_join.find_pairs(codes, 40, 2)
