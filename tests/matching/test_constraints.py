"""Joined sets obey every constraint and leave no allowed merge undone, by a brute-force check."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import LimitError
from fusedindex.matching.constraints import Constraints, join_sets
from fusedindex.records.blocking import list_blocks

ITEM_COUNT = 14
seeds = st.integers(0, 2**32 - 1)


def draw_constraints(rng):
    def draw_keys(*shape):
        return rng.integers(1, 5, shape) * (rng.random(shape) < rng.random())

    groups = np.zeros(ITEM_COUNT, np.int64)
    keys = draw_keys(ITEM_COUNT, 2), draw_keys(ITEM_COUNT, 2), draw_keys(ITEM_COUNT)
    return Constraints(*keys, groups, has_distinct_sources=bool(rng.integers(2)))


def is_allowed(items, constraints, non_matches=()):
    sources = [key for key in constraints.source_keys[items] if key]
    return (
        all(len(set(keys) - {0}) < 2 for keys in constraints.equal_keys[items].T)
        and not (constraints.has_distinct_sources and len(set(sources)) < len(sources))
        and not any(set(pair) <= set(items) for pair in non_matches)
    )


@given(seeds)
def test_items_that_share_a_key_are_apart_only_where_they_must_be(seed):
    rng = np.random.default_rng(seed)
    constraints, non_matches = draw_constraints(rng), rng.permutation(ITEM_COUNT)[:4].reshape(2, 2)
    clusters = join_sets(constraints.list_match_sets(), constraints, non_matches)
    for cluster in set(clusters):
        items = np.flatnonzero(clusters == cluster)
        assert items[0] == cluster and is_allowed(items, constraints, non_matches)
    for first, second in combinations(range(ITEM_COUNT), 2):
        keys = constraints.match_keys[[first, second]]
        if clusters[first] != clusters[second] and (keys[0] == keys[1])[keys[0] > 0].any():
            union = np.flatnonzero(np.isin(clusters, clusters[[first, second]]))
            assert not is_allowed(union, constraints, non_matches)


@given(seeds)
def test_two_clusters_can_merge_if_their_union_is_allowed(seed):
    constraints = draw_constraints(np.random.default_rng(seed))
    clusters = join_sets(constraints.list_match_sets(), constraints, np.empty((0, 2), np.int64))
    pairs = np.array(list(combinations(set(clusters), 2)), np.int64).reshape(-1, 2)
    expected = [is_allowed(np.flatnonzero(np.isin(clusters, pair)), constraints) for pair in pairs]
    assert constraints.can_merge(pairs, clusters).tolist() == expected


@given(seeds)
def test_the_blocks_have_each_compatible_pair_once_and_no_other(seed):
    constraints = draw_constraints(np.random.default_rng(seed))
    blocks = list_blocks([np.arange(ITEM_COUNT)], constraints)
    actual = [(a, b) for queries, targets in blocks for a in queries for b in targets if a != b]
    expected = [
        (a, b)
        for a, b in np.ndindex(ITEM_COUNT, ITEM_COUNT)
        if a != b and is_allowed([a, b], constraints)
    ]
    assert sorted(actual) == expected


def test_a_key_that_is_divided_into_very_many_groups_is_refused():
    distinct, equal = np.arange(1, 1100), np.ones(1099, np.int64)
    constraints = Constraints(distinct[:, None], equal[:, None], 0 * equal, 0 * equal)
    with pytest.raises(LimitError, match="1,099 records share a match_on value"):
        join_sets(constraints.list_match_sets(), constraints, np.empty((0, 2), np.int64))
