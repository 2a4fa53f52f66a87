"""Constraints on clusters: which items must share one, and which cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fusedindex.errors import LimitError
from fusedindex.limits import MAX_CONFLICTING_GROUPS
from fusedindex.types import Array, Bits, Rows

if TYPE_CHECKING:
    from scipy import sparse

EMPTY_KEY = 0
NO_GROUP = 0

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Constraints:
    """What is known of some items beside their features. Keys are positive int64, or `EMPTY_KEY`.

    equal_keys: (item_count, n). A cluster has at most one distinct key of each column.
    match_keys: (item_count, n). Items that share a key of a column are required to match.
    source_keys: (item_count,).
    groups: (item_count,), the positive number of a group that an item is in already, or `NO_GROUP`.
    has_distinct_sources: whether a cluster has at most one item of each source.
    """

    equal_keys: Rows
    match_keys: Rows
    source_keys: Rows
    groups: Rows
    has_distinct_sources: bool = False

    @classmethod
    def create_empty(cls, item_count: int) -> Self:
        no_keys, zeros = np.empty((item_count, 0), np.int64), np.zeros(item_count, np.int64)
        return cls(no_keys, no_keys, zeros, zeros)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def can_conflict(self) -> bool:
        return self.has_distinct_sources or bool(self.equal_keys.shape[1])

    def take_items(self, items: Rows) -> Self:
        return replace(
            self,
            equal_keys=self.equal_keys[items],
            match_keys=self.match_keys[items],
            source_keys=self.source_keys[items],
            groups=self.groups[items],
        )

    def compute_hashes(self) -> Array:
        """Return a uint64 hash of each item's keys and group, which is 0 if it has neither."""
        hashes = np.zeros(len(self), np.uint64)
        for column in (*self.equal_keys.T, *self.match_keys.T, self.source_keys, self.groups):
            hashes = (hashes ^ hashes >> np.uint64(32) ^ column.view(np.uint64)) * _HASH_MULTIPLIER
        return hashes

    def is_compatible(self, pairs: Rows) -> Bits:
        """Return which of the (n, 2) `pairs` of items may match."""
        is_compatible = ~_find_different_keys(self.equal_keys, pairs)
        if self.has_distinct_sources:
            is_compatible &= ~_find_shared_keys(self.source_keys[:, None], pairs)
        return is_compatible

    def is_required(self, pairs: Rows) -> Bits:
        """Return which of the (n, 2) `pairs` of items share a match key and are compatible."""
        return _find_shared_keys(self.match_keys, pairs) & self.is_compatible(pairs)

    def can_merge(self, cluster_pairs: Rows, clusters: Rows) -> Bits:
        """Return which of the (n, 2) `cluster_pairs` may merge, given each item's cluster."""
        can_merge = ~_find_different_keys(self._compute_cluster_keys(clusters), cluster_pairs)
        if self.has_distinct_sources:
            counts = self._count_sources(clusters)
            shared_counts = counts[cluster_pairs[:, 0]].multiply(counts[cluster_pairs[:, 1]])
            can_merge &= shared_counts.sum(axis=1) == 0
        return can_merge

    def find_conflicting_clusters(self, clusters: Rows) -> Rows:
        """Return those of the items' `clusters` that break a constraint, in any order."""
        cluster_keys = self._compute_cluster_keys(clusters)[clusters]
        is_different = (self.equal_keys != EMPTY_KEY) & (self.equal_keys != cluster_keys)
        conflicting: Rows = clusters[is_different.any(axis=1)]
        if self.has_distinct_sources:
            conflicting = np.r_[conflicting, (self._count_sources(clusters) > 1).nonzero()[0]]
        return conflicting

    def list_match_sets(self) -> list[ItemSets]:
        """Return, for each column of `match_keys`, the sets of items that share a key."""
        return list(map(ItemSets.from_keys, self.match_keys.T))

    def _compute_cluster_keys(self, clusters: Rows) -> Rows:
        cluster_keys = np.zeros_like(self.equal_keys)
        np.maximum.at(cluster_keys, clusters, self.equal_keys)
        return cluster_keys

    def _count_sources(self, clusters: Rows) -> sparse.csr_array:
        """Return (item_count, source_count): how many items of each source each cluster has."""
        from scipy import sparse

        keys, sources = np.unique(self.source_keys, return_inverse=True)
        counts = (self.source_keys != EMPTY_KEY).astype(np.int32)
        return sparse.csr_array((counts, (clusters, sources)), (len(self), len(keys)))


def _find_different_keys(keys: Rows, pairs: Rows) -> Bits:
    first, second = keys[pairs[:, 0]], keys[pairs[:, 1]]
    is_different = (first != second) & (first != EMPTY_KEY) & (second != EMPTY_KEY)
    return np.asarray(is_different.any(axis=1))


def _find_shared_keys(keys: Rows, pairs: Rows) -> Bits:
    first, second = keys[pairs[:, 0]], keys[pairs[:, 1]]
    return np.asarray(((first == second) & (first != EMPTY_KEY)).any(axis=1))


class ItemSets(NamedTuple):
    """Sets of items: `items[i]` is in set `indices[i]`. The `indices` are ascending."""

    items: Rows
    indices: Rows

    @staticmethod
    def from_pairs(pairs: Rows) -> ItemSets:
        return ItemSets(pairs.ravel(), np.arange(len(pairs)).repeat(2))

    @staticmethod
    def from_keys(keys: Rows) -> ItemSets:
        """Return a set for each distinct one of the items' `keys`, except for 0."""
        items = np.flatnonzero(keys)
        items = items[keys[items].argsort(kind="stable")]
        return ItemSets(items, keys[items])

    def list_edges(self) -> Rows:
        """Return (n, 2) pairs of items that connect each set."""
        is_same_set = self.indices[1:] == self.indices[:-1]
        return np.asarray(np.c_[self.items[:-1], self.items[1:]][is_same_set])


def join_sets(set_lists: Sequence[ItemSets], constraints: Constraints, non_matches: Rows) -> Rows:
    """Return the cluster of each item, named by its lowest, after joining each set in turn.

    No cluster breaks `constraints`, or has both items of one of the (n, 2) `non_matches`. A set
    that would do so is joined as far as it can be.
    """
    from fusedindex.matching.labels import find_components, find_first_members  # imports SciPy

    no_edges = np.empty((0, 2), np.int64)
    edges = np.vstack([no_edges, *(sets.list_edges() for sets in set_lists)])
    components = find_components(edges, len(constraints))
    first, second = components[non_matches.T]
    conflicting = np.r_[constraints.find_conflicting_clusters(components), first[first == second]]
    if len(conflicting):
        # Only in the few components that have a conflict does the order matter.
        is_conflicting = np.isin(components, conflicting)
        joined_edges = _join_in_order(set_lists, constraints, non_matches, is_conflicting)
        edges = np.vstack([edges[~is_conflicting[edges[:, 0]]], joined_edges])
        components = find_components(edges, len(constraints))
    return find_first_members(components)


@dataclass(eq=False)
class _Cluster:
    """excluded_items: those that are labelled as non-matches of any of `items`."""

    items: set[int]
    excluded_items: set[int]
    equal_keys: list[int]
    source_keys: set[int]

    def can_merge(self, other: _Cluster) -> bool:
        key_pairs = zip(self.equal_keys, other.equal_keys, strict=True)
        return (
            all(first == second or EMPTY_KEY in (first, second) for first, second in key_pairs)
            and self.source_keys.isdisjoint(other.source_keys)
            and self.excluded_items.isdisjoint(other.items)
        )

    def merge(self, other: _Cluster) -> None:
        self.items |= other.items
        self.excluded_items |= other.excluded_items
        self.equal_keys = list(map(max, self.equal_keys, other.equal_keys, strict=True))
        self.source_keys |= other.source_keys


def _join_in_order(
    set_lists: Sequence[ItemSets], constraints: Constraints, non_matches: Rows, is_selected: Bits
) -> Rows:
    """Return the (n, 2) pairs that join the sets of the selected items, as far as is allowed."""
    items = np.flatnonzero(is_selected)
    source_keys = constraints.source_keys[items] * constraints.has_distinct_sources
    clusters = {
        item: _Cluster({item}, set(), equal_keys, {source_key} - {EMPTY_KEY})
        for item, equal_keys, source_key in zip(
            items.tolist(),
            constraints.equal_keys[items].tolist(),
            source_keys.tolist(),
            strict=True,
        )
    }
    for first, second in non_matches[is_selected[non_matches].all(axis=1)].tolist():
        clusters[first].excluded_items.add(second)
        clusters[second].excluded_items.add(first)

    edges: list[tuple[int, int]] = []
    for sets in set_lists:
        members = np.c_[sets.indices, sets.items][is_selected[sets.items]].tolist()
        for _, set_members in groupby(members, itemgetter(0)):
            edges += _join_set([item for _, item in set_members], clusters)
    return np.array(edges, np.int64).reshape(-1, 2)


def _join_set(items: list[int], clusters: dict[int, _Cluster]) -> list[tuple[int, int]]:
    """Merge the cluster of each of `items` with the first earlier one that allows it."""
    edges = []
    representatives: list[int] = []  # one item of each of the set's clusters
    for item in items:
        cluster = clusters[item]
        if any(clusters[other] is cluster for other in representatives):
            continue
        for other in representatives:
            small, large = sorted((cluster, clusters[other]), key=lambda each: len(each.items))
            if large.can_merge(small):
                large.merge(small)
                clusters |= dict.fromkeys(small.items, large)
                edges.append((other, item))
                break
        else:
            representatives.append(item)
        if len(representatives) > MAX_CONFLICTING_GROUPS:
            raise LimitError(
                f"{len(items):,} records share a match_on value, but other rules divide them into "
                f"more than the limit of {MAX_CONFLICTING_GROUPS:,} groups: match_on needs a "
                "column that identifies an entity"
            )
    return edges
