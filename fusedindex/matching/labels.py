"""Supervision, which says which items match: classes, several labels per item, or pairs."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import numpy as np
from scipy import sparse

from fusedindex.errors import InputError
from fusedindex.matching.pairs import (
    MATCH,
    NON_MATCH,
    UNSURE,
    PairRows,
    drop_self_pairs,
    merge_repeated_pairs,
    pack_pairs,
    parse_pairs,
    split_by_label,
    to_array,
)
from fusedindex.types import Array, Bits, Rows

# Connected components of matches are taken for classes up to these two limits.
_MAX_JOINED_NON_MATCH_SHARE = 0.1  # of the non-matches, which lie within a component
_MAX_COMPONENT_SHARE = 0.8  # of the matched items, which lie in the largest component

_MAX_MATCH_BLOCK_SIZE = 1 << 24  # queries x items

_PROPAGATION_ROUNDS = 40
_PROPAGATION_EDGES_PER_NODE = 10


@dataclass(frozen=True)
class Labels:
    """Supervision in which two items match if they share a label.

    members: (item_count, label_count) sparse float32 of 0 and 1.
    names: (label_count,), if the labels are classes.
    """

    members: sparse.csr_array
    names: Array | None = None

    @staticmethod
    def from_classes(classes: Array) -> Labels:
        """Return the labels for `classes`, which has one sortable value per item."""
        names, columns = np.unique(classes, return_inverse=True)
        csr_arrays = np.ones(len(columns), np.float32), columns, np.arange(len(columns) + 1)
        return Labels(sparse.csr_array(csr_arrays, shape=(len(columns), len(names))), names)

    def __len__(self) -> int:
        return int(self.members.shape[0])

    @cached_property
    def classes(self) -> Rows | None:
        """(item_count,) class numbers, or None unless every item has exactly one label."""
        is_single_label = (np.diff(self.members.indptr) == 1).all()
        return self.members.indices.astype(np.int64) if is_single_label else None

    @cached_property
    def groups(self) -> Rows:
        """(item_count,): the connected component of each item in the graph of matches."""
        if self.classes is not None:
            return self.classes
        items, labels = self.members.nonzero()
        edges = np.c_[items, labels + len(self)]
        return find_components(edges, sum(self.members.shape))[: len(self)]

    @cached_property
    def has_match(self) -> Bits:
        """(item_count,): whether each item matches any other."""
        return np.asarray(self.members @ (self.members.sum(axis=0) > 1) > 0)

    def take(self, rows: Array) -> Labels:
        """Return the labels of `rows`, renumbered to omit the unused ones."""
        members = self.members[rows]
        return Labels(members[:, np.unique(members.indices)])

    def compute_relevance(self, query_rows: Array, item_rows: Array) -> Bits:
        """Return (query_count, item_count): which of `item_rows` match each of `query_rows`."""
        if self.classes is not None:
            return np.equal.outer(self.classes[query_rows], self.classes[item_rows])
        return np.asarray((self.members[query_rows] @ self.members[item_rows].T).toarray() > 0)

    def sample_pairs(self, limit: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """Return (n, 2) matches and non-matches: all, or uniform samples of at most `limit`."""
        random_pairs = _draw_pairs(len(self), limit, rng)
        is_match = self.count_shared_labels(random_pairs) > 0
        non_matches = random_pairs[~is_match]
        if len(random_pairs) == _count_pairs(len(self)):
            return random_pairs[is_match], non_matches
        return self._draw_matches(limit, rng), non_matches

    def _draw_matches(self, limit: int, rng: np.random.Generator) -> Rows:
        """Return a uniform sample of at most `limit` matches, as (n, 2) rows."""
        by_label = self.members.tocsc()
        sizes = np.diff(by_label.indptr)
        weights = sizes * (sizes - 1.0)
        if not weights.any():
            return np.empty((0, 2), np.int64)
        labels = rng.choice(len(sizes), min(limit, int(weights.sum())), p=weights / weights.sum())
        positions = by_label.indptr[labels, None] + _draw_distinct_indices(sizes[labels], rng)
        matches = by_label.indices[positions]
        # A pair with three labels in common is drawn three times as often.
        is_accepted = rng.random(len(matches)) * self.count_shared_labels(matches) < 1
        return np.asarray(matches[is_accepted], np.int64)

    def count_shared_labels(self, pairs: Array) -> Array:
        """Return how many labels the two items of each of the (n, 2) `pairs` have in common."""
        if self.classes is not None:
            return np.equal(self.classes[pairs[:, 0]], self.classes[pairs[:, 1]])
        return np.asarray((self.members[pairs[:, 0]] * self.members[pairs[:, 1]]).sum(axis=1))

    def count_matches(self, query_rows: Rows, item_count: int) -> Rows:
        """Return how many others of the first `item_count` items match each of `query_rows`."""
        by_label = sparse.csr_array(self.members[:item_count].T)
        step = max(1, _MAX_MATCH_BLOCK_SIZE // max(item_count, 1))
        blocks = np.split(query_rows, range(step, len(query_rows), step))
        counts = np.concatenate(
            [np.diff((self.members[rows] @ by_label).indptr) for rows in blocks]
        )
        return np.asarray(np.maximum(counts - (query_rows < item_count), 0), np.int64)

    def as_labels(self) -> Labels:
        return self


@dataclass(frozen=True)
class Pairs:
    """Supervision by listed pairs.

    matches, non_matches: (n, 2) distinct rows, the lower first. `non_matches` may be empty.
    contradiction_count: how many more pairs were left out for being labelled both ways.
    unsure_pairs: (n, 2) rows, which are stored only so that they are not asked about again.
    """

    item_count: int
    matches: Rows
    non_matches: Rows
    contradiction_count: int = 0
    unsure_pairs: Rows = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def __len__(self) -> int:
        return self.item_count

    @cached_property
    def groups(self) -> Rows:
        """(item_count,): the connected component of each item in the graph of matches."""
        return find_components(self.matches, self.item_count)

    @cached_property
    def are_chained(self) -> bool:
        """Whether chains of matches join different things, so that `groups` are not classes."""
        non_match_groups = self.groups[self.non_matches]
        joined_count = np.count_nonzero(non_match_groups[:, 0] == non_match_groups[:, 1])
        if joined_count > _MAX_JOINED_NON_MATCH_SHARE * len(self.non_matches):
            return True
        sizes = np.bincount(self.groups)
        matched_count = sizes[sizes > 1].sum()
        return bool(sizes.max() > max(_MAX_COMPONENT_SHARE * matched_count, self.item_count / 2))

    def take(self, rows: Array) -> Pairs:
        """Return the pairs that lie within the distinct `rows`, as positions in `rows`."""
        position_by_row = np.full(self.item_count, -1)
        position_by_row[rows] = np.arange(len(rows))

        def renumber_pairs(pairs: Rows) -> Rows:
            positions = np.sort(position_by_row[pairs], axis=1)
            return positions[positions[:, 0] >= 0]

        matches, non_matches = renumber_pairs(self.matches), renumber_pairs(self.non_matches)
        return Pairs(len(rows), matches, non_matches, 0, renumber_pairs(self.unsure_pairs))

    def compute_relevance(self, query_rows: Array, item_rows: Array) -> Bits:
        """Return (query_count, item_count): which `item_rows` share a group with `query_rows`."""
        return np.equal.outer(self.groups[query_rows], self.groups[item_rows])

    def sample_pairs(self, limit: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """Return all matches and non-matches. If no non-match is listed, draw up to `limit`."""
        if len(self.non_matches):
            return self.matches, self.non_matches
        random_pairs = _draw_pairs(self.item_count, limit, rng)
        is_non_match = self.groups[random_pairs[:, 0]] != self.groups[random_pairs[:, 1]]
        if not is_non_match.any():  # all items are in one component
            is_non_match = ~np.isin(pack_pairs(random_pairs), pack_pairs(self.matches))
        return self.matches, random_pairs[is_non_match]

    def as_labels(self) -> Labels:
        """Return a class for each group, or for each community if the groups are chained."""
        classes = _find_communities(self.matches, len(self)) if self.are_chained else self.groups
        return Labels.from_classes(classes)

    def as_labelled_pairs(self) -> Rows:
        """Return (n, 3) rows and match labels: the non-matches, the matches, the unsure pairs."""
        parts = {NON_MATCH: self.non_matches, MATCH: self.matches, UNSURE: self.unsure_pairs}
        return np.vstack([np.insert(pairs, 2, label, axis=1) for label, pairs in parts.items()])


type Supervision = Labels | Pairs


def validate_supervision(
    item_count: int, *, pairs: PairRows | None = None, labels: Any = None, ids: Any = None
) -> Supervision | None:
    """Return a caller's `pairs` or `labels` for `item_count` items, or None if there are neither.

    ids: of each item, if `pairs` hold ids instead of row numbers.
    """
    if pairs is not None and labels is not None:
        raise InputError("give pairs or labels, not both")
    if ids is not None and len(ids) != item_count:
        raise InputError(f"got {len(ids)} ids for {item_count} items")
    if pairs is not None:
        return _validate_pairs(pairs, item_count, ids)
    if labels is None:
        return None
    supervision = validate_labels(labels, item_count)
    largest_label_size = np.bincount(supervision.members.indices, minlength=1).max()
    if largest_label_size < 2:
        raise InputError("no two items share a label, so there is no matching pair")
    if largest_label_size == item_count:
        raise InputError("all items share one label, so there is no non-matching pair")
    return supervision


def validate_labels(labels: Any, item_count: int) -> Labels:
    """Return a caller's `labels`: one class per item, or an items x labels matrix of 0 and 1."""
    if np.ma.is_masked(labels):
        raise InputError(f"the label of row {np.argwhere(labels.mask)[0, 0]} is missing")
    table: Any = labels if sparse.issparse(labels) else to_array(labels, "labels")
    if table.ndim not in (1, 2) or table.shape[0] != item_count:
        raise InputError(
            f"expected labels for {item_count} items, but their shape is {table.shape}"
        )
    if sparse.issparse(table) or (table.ndim == 2 and table.shape[1] != 1):
        return _validate_label_matrix(table)
    classes = table.ravel()
    try:
        if (is_missing := (classes != classes) | (classes == np.array(None))).any():
            raise InputError(f"the label of row {is_missing.argmax()} is missing")
        return Labels.from_classes(classes)
    except TypeError as error:
        raise InputError("labels must be all numbers or all text, with none missing") from error


def _validate_label_matrix(matrix: Any) -> Labels:
    if sparse.issparse(matrix) or np.isin(matrix, (0, 1)).all():
        members = sparse.csr_array(matrix.astype(np.float32))
        members.sum_duplicates()
        members.eliminate_zeros()
        if (members.data == 1).all():
            return Labels(members)
    raise InputError("a matrix of labels must hold only 0 and 1")


def _validate_pairs(pairs: PairRows, item_count: int, ids: Any) -> Pairs:
    ids = None if ids is None else np.asarray(ids, dtype=object).ravel()
    find_rows = partial(find_item_rows, item_count=item_count, ids=ids)

    def get_ids(rows: Rows) -> Array:
        return rows if ids is None else np.asarray(ids[rows])

    labelled_pairs = drop_self_pairs(parse_pairs(pairs, find_rows), get_ids)
    labelled_pairs, contradiction_count = merge_repeated_pairs(labelled_pairs, get_ids)
    matches, non_matches = split_by_label(labelled_pairs)
    if not len(matches):
        raise InputError("the pairs hold no match between two different items")
    if len(matches) == _count_pairs(item_count):
        raise InputError("every item matches every other, so there is no non-matching pair")
    unsure_pairs = labelled_pairs[labelled_pairs[:, 2] == UNSURE, :2]
    return Pairs(item_count, matches, non_matches, contradiction_count, unsure_pairs)


def find_item_rows(values: Array, item_count: int, ids: Any) -> Rows:
    """Return the row of each of the `(n, m)` `values`, which are `ids` or, if None, rows."""
    if ids is None:
        return _validate_row_numbers(values, item_count)
    return _find_id_rows(values, np.asarray(ids, dtype=object).ravel())


def _validate_row_numbers(values: Array, item_count: int) -> Rows:
    """Return the 2-D `values` as int64, if all are row numbers below `item_count`."""
    try:
        casting: Any = "unsafe" if values.dtype == object else "same_kind"
        numbers = values.astype(np.float64, casting=casting)
    except (TypeError, ValueError) as error:
        raise InputError("pairs must hold row numbers, unless ids are given") from error
    is_valid = (numbers >= 0) & (numbers < item_count) & (numbers == np.rint(numbers))
    if not is_valid.all():
        index, side = np.argwhere(~is_valid)[0]
        raise InputError(
            f"pair {index} names row {values[index, side]}; rows are 0 to {item_count - 1}"
        )
    return numbers.astype(np.int64)


def _find_id_rows(pair_ids: Array, ids: Array) -> Rows:
    """Return the position in `ids` of each of `pair_ids`."""
    item_ids = _normalize_ids(ids)
    row_by_id = {item_id: row for row, item_id in enumerate(item_ids)}
    if len(row_by_id) < len(item_ids):
        repeated = next(id for row, id in enumerate(item_ids) if row_by_id[id] != row)
        raise InputError(f"the id {repeated!r} is given twice")
    try:
        rows = [row_by_id[item_id] for item_id in _normalize_ids(pair_ids.ravel())]
    except KeyError as error:
        raise InputError(f"a pair names {error.args[0]!r}, which is not among the ids") from None
    return np.array(rows, np.int64).reshape(pair_ids.shape)


def _normalize_ids(ids: Array) -> list[Any]:
    """Return `ids` with UUIDs as text, which is how an index stores them."""
    return [str(item_id) if isinstance(item_id, UUID) else item_id for item_id in ids.tolist()]


def _count_pairs(item_count: int) -> int:
    return item_count * (item_count - 1) // 2


def _draw_distinct_indices(sizes: Array, rng: np.random.Generator) -> Rows:
    """Return (len(sizes), 2): two different random indices below each of `sizes`."""
    first = rng.integers(sizes)
    return np.stack([first, (first + rng.integers(1, sizes)) % sizes], axis=1)


def _draw_pairs(item_count: int, limit: int, rng: np.random.Generator) -> Rows:
    """Return all (n, 2) pairs of `item_count` items, or `limit` random ones if there are more."""
    if _count_pairs(item_count) <= limit:
        return np.stack(np.triu_indices(item_count, 1), axis=1)
    return _draw_distinct_indices(np.full(limit, item_count), rng)


def _find_communities(edges: Rows, node_count: int) -> Rows:
    """Return the community of each node, by label propagation (Raghavan et al., 2007).

    In each round, a node takes the most common community of its neighbours in the (n, 2) `edges`.
    """
    rng = np.random.default_rng(0)
    edges = edges[rng.permutation(len(edges))[: _PROPAGATION_EDGES_PER_NODE * node_count]]
    nodes, neighbours = np.r_[edges, edges[:, ::-1]].T
    communities = np.arange(node_count)
    for _ in range(_PROPAGATION_ROUNDS):
        # If all nodes were updated at once, two neighbours could swap communities forever.
        is_updated = (rng.random(node_count) < 0.5)[nodes]
        vote_keys = nodes[is_updated] * node_count + communities[neighbours[is_updated]]
        keys, vote_counts = np.unique(vote_keys, return_counts=True)
        voters, choices = np.divmod(keys, node_count)
        community_sizes = np.bincount(communities, minlength=node_count)
        order = np.lexsort((community_sizes[choices], vote_counts, voters))  # size breaks a tie
        winners = order[np.diff(voters[order], append=-1) != 0]
        communities[voters[winners]] = choices[winners]
    return communities


def find_first_members(groups: Rows) -> Rows:
    """Return, for each item, the first item that has the same entry in `groups`."""
    _, first_items, indices = np.unique(groups, return_index=True, return_inverse=True)
    return first_items[indices]


def find_components(edges: Array, node_count: int) -> Rows:
    """Return the connected component of each of `node_count` nodes, given (n, 2) `edges`."""
    from scipy.sparse.csgraph import connected_components

    entries = np.ones(len(edges), bool), tuple(edges.T)
    graph = sparse.coo_array(entries, shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
