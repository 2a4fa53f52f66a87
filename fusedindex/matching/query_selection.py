"""Choosing the pairs whose labels would change the result the most, one by one or in a batch.

Pairs are (n, 2) items. Labelled pairs are (n, 3): two items and a match label.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusedindex.matching.constraints import Constraints
from fusedindex.matching.labels import find_components
from fusedindex.matching.pairs import pack_pairs, split_by_label
from fusedindex.matching.scorer import to_probabilities
from fusedindex.types import Array, Bits, Floats, Rows

CORE_LOG_ODDS = 2.0
"""From which two items of one table are taken for one group."""

# The first queries are at these multiples of the expected number of matches, down the ranking.
_EXPLORED_RANKS = np.geomspace(0.3, 3, 4)
_MIN_EXPECTED_MATCHES = 20

_POOL_SIZE = 200  # the most useful pairs, of which the next query is one
_POOL_FACTOR = 10  # pairs on each side of the threshold, for each one of a batch
_IMPACT_EXPONENT = 0.25  # of the number of pairs between two groups
_IMPLIED_LOG_ODDS = 3.0  # by which a pair is more certain once one between its groups is labelled

# Log-odds that are added to a pair's cost for each pair of its batch that resembles it.
_SAME_PATTERN_PENALTY = 0.5
_SAME_GROUP_PENALTY = 0.25
_SAME_SIDE_PENALTY = 0.1  # of the threshold
_SAME_ITEM_PENALTY = 1e9


class _Penalty(NamedTuple):
    """A pair's cost rises by `weight` for each selected pair that has one of its (n, k) `keys`."""

    keys: Array
    weight: float


@dataclass(frozen=True, eq=False)
class QuerySelector:
    """Selects among the pairs of some items.

    constraints: those of the items.
    sizes: (item_count,), the number of exact copies that each item stands for.
    core_pairs: sure matches, which form the groups between which a label decides.
    is_transitive: whether a chain of matches is a match, as it is within one table.
    one_to_one: whether each item has at most one match.
    """

    constraints: Constraints
    sizes: Rows
    core_pairs: Rows
    is_transitive: bool = True
    one_to_one: bool = False

    @cached_property
    def _cores(self) -> Rows:
        return find_components(self.core_pairs, len(self.sizes))

    @cached_property
    def _core_sizes(self) -> Floats:
        return np.bincount(self._cores, self.sizes)

    def is_undetermined(self, pairs: Rows, labelled_pairs: Rows) -> Bits:
        """Return which of `pairs` are unasked, and could have either label given all the others."""
        items, indices = np.unique(np.r_[pairs, labelled_pairs[:, :2]], return_inverse=True)
        pairs, labelled_pairs = (
            indices[: len(pairs)],
            np.c_[indices[len(pairs) :], labelled_pairs[:, 2]],
        )
        constraints = self.constraints.take_items(items)
        matches, non_matches = split_by_label(labelled_pairs)
        clusters = find_components(matches, len(items))

        is_determined = np.isin(pack_pairs(pairs), pack_pairs(labelled_pairs[:, :2]))
        is_determined |= (pairs[:, 0] == pairs[:, 1]) | constraints.is_required(pairs)
        is_joined = clusters[pairs[:, 0]] == clusters[pairs[:, 1]]
        is_determined |= ~is_joined & ~constraints.can_merge(clusters[pairs], clusters)
        if self.one_to_one:
            is_determined |= np.isin(pairs, matches).any(axis=1)
        elif self.is_transitive:
            is_separated = np.isin(pack_pairs(clusters[pairs]), pack_pairs(clusters[non_matches]))
            is_determined |= is_joined | is_separated
        return np.asarray(~is_determined)

    def rank_pairs(self, pairs: Rows, log_odds: Floats, labelled_pairs: Rows) -> Rows:
        """Return the indices of the most useful of `pairs`, in the order to ask them one by one.

        The first few locate the threshold. After those, a pair is useful if it is uncertain, and
        if it decides between large groups of which no other pair is labelled.
        """
        if len(labelled_pairs) < len(_EXPLORED_RANKS):
            match_count = max(float(to_probabilities(log_odds).sum()), _MIN_EXPECTED_MATCHES)
            ranks = (match_count * _EXPLORED_RANKS[len(labelled_pairs) :]).astype(np.int64)
            return np.argsort(-log_odds, kind="stable")[np.unique(ranks % len(pairs))]

        keys, costs = pack_pairs(self._cores[pairs]), self._compute_costs(pairs, log_odds)
        costs += _IMPLIED_LOG_ODDS * np.isin(keys, pack_pairs(self._cores[labelled_pairs[:, :2]]))
        pool = np.argpartition(costs, min(_POOL_SIZE, len(pairs) - 1))[:_POOL_SIZE]
        return _rank_distinct_keys(pool, keys, costs)

    def select_varied_batch(
        self,
        pairs: Rows,
        log_odds: Floats,
        labelled_pairs: Rows,
        count: int,
        compute_patterns: Callable[[Rows], Rows],
    ) -> Rows:
        """Return the indices of up to `count` of `pairs`, the most useful first.

        They are on both sides of the threshold, and unlike each other. No answers to them can
        contradict a constraint or `one_to_one`.

        compute_patterns: returns a number for each of some pairs, which is equal for similar ones.
        """
        indices = np.flatnonzero(self.is_undetermined(pairs, labelled_pairs))
        costs = self._compute_costs(pairs, log_odds)
        indices = _rank_distinct_keys(indices, pack_pairs(self._cores[pairs]), costs)
        is_above, side_size = log_odds[indices] > 0, _POOL_FACTOR * count
        pool = np.r_[indices[is_above][:side_size], indices[~is_above][:side_size]]
        if not len(pool):
            return np.asarray(pool)
        penalties = [
            _Penalty(compute_patterns(pairs[pool])[:, None], _SAME_PATTERN_PENALTY),
            _Penalty(self._cores[pairs[pool]], _SAME_GROUP_PENALTY),
            _Penalty(log_odds[pool, None] > 0, _SAME_SIDE_PENALTY),
            *self._list_exclusions(pairs[pool], labelled_pairs),
        ]
        return np.asarray(pool[_select_greedily(costs[pool], penalties, count)])

    def select_disjoint_batch(
        self, pairs: Rows, costs: Floats, labelled_pairs: Rows, count: int
    ) -> Rows:
        """Return the indices of up to `count` undetermined `pairs`; repeated items come last."""
        exclusions = self._list_exclusions(pairs, labelled_pairs)
        return _select_greedily(costs, [_Penalty(pairs, _SAME_ITEM_PENALTY), *exclusions], count)

    def _compute_costs(self, pairs: Rows, log_odds: Floats) -> Floats:
        cores = self._cores[pairs]
        impacts = np.where(cores[:, 0] == cores[:, 1], 1, self._core_sizes[cores].prod(axis=1))
        return np.asarray(np.abs(log_odds) - _IMPACT_EXPONENT * np.log(impacts))

    def _list_exclusions(self, pairs: Rows, labelled_pairs: Rows) -> list[_Penalty]:
        """Return a penalty on chains of `pairs`, if a chain of matches could be a conflict."""
        if not (self.one_to_one or self.constraints.can_conflict):
            return []
        clusters = find_components(split_by_label(labelled_pairs)[0], len(self.sizes))
        return [_Penalty(clusters[pairs], np.inf)]


def _rank_distinct_keys(indices: Rows, keys: Rows, costs: Floats) -> Rows:
    """Return `indices` by ascending `costs`, with only the first for each of `keys`."""
    indices = indices[costs[indices].argsort(kind="stable")]
    return indices[np.sort(np.unique(keys[indices], return_index=True)[1])]


def _select_greedily(costs: Floats, penalties: Sequence[_Penalty], count: int) -> Rows:
    """Return up to `count` indices, each of the lowest finite cost given those before it."""
    key_sets = [list(map(set, penalty.keys.tolist())) for penalty in penalties]
    counters = [Counter[int]() for _ in penalties]

    def compute_cost(index: int) -> float:
        cost = float(costs[index])
        for penalty, keys, counter in zip(penalties, key_sets, counters, strict=True):
            if use_count := sum(counter[key] for key in keys[index]):
                cost += penalty.weight * use_count
        return cost

    # Costs only rise, so an entry is brought up to date when it reaches the top (Minoux 1978).
    heap = [(cost, index) for index, cost in enumerate(costs.tolist()) if cost < np.inf]
    heapq.heapify(heap)
    selected: list[int] = []
    while heap and len(selected) < count:
        known_cost, index = heapq.heappop(heap)
        if (cost := compute_cost(index)) == known_cost:
            selected.append(index)
            for keys, counter in zip(key_sets, counters, strict=True):
                counter.update(keys[index])
        elif cost < np.inf:
            heapq.heappush(heap, (cost, index))
    return np.array(selected, np.int64)
