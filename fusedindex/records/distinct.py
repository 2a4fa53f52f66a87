"""The distinct records of one table or of two, in an order that follows from their content."""

from functools import cached_property

import numpy as np

from fusedindex.matching.constraints import EMPTY_KEY, Constraints
from fusedindex.matching.labels import find_components
from fusedindex.matching.pairs import MATCH, NON_MATCH, UNSURE, pack_pairs
from fusedindex.matching.query_selection import CORE_LOG_ODDS, QuerySelector
from fusedindex.records.source_effects import MAX_MODELLED_SOURCES
from fusedindex.types import Array, Floats, Rows

_FNV_PRIME = np.uint64(0x100000001B3)


class DistinctRecords:
    """Some records without their exact copies, which would displace all other candidates.

    A *node* is a distinct record. The left table's nodes come first, and each table's are in the
    order of their hashes, so nothing depends on the order of the rows. The pair of a node with
    itself stands for the pairs among its copies.

    content_hashes: (row_count,) uint64, which are equal for copies.
    labelled_pairs: (n, 3), two rows and a label. Copies whose labels conflict are separate nodes.
    left_row_count: of the left table, or 0 if there is one table.
    constraints: those of the rows. Copies whose constraints differ are separate nodes too.

    The attribute `nodes` has the node of each row, and `rows` the first row of each node.
    `left_count` is the number of nodes of the left table, and `constraints` are those of the nodes.
    """

    def __init__(
        self,
        content_hashes: Array,
        labelled_pairs: Rows,
        left_row_count: int = 0,
        constraints: Constraints | None = None,
    ) -> None:
        constraints = constraints or Constraints.create_empty(len(content_hashes))
        hashes = content_hashes + constraints.compute_hashes()
        if constraints.has_distinct_sources:  # copies within a source are different entities
            ranks = _rank_copies(hashes) * (constraints.source_keys != EMPTY_KEY)
            hashes += ranks.astype(np.uint64) * _FNV_PRIME
        is_right = np.arange(len(hashes)) >= left_row_count
        keys = hashes >> np.uint64(1) | is_right.astype(np.uint64) << np.uint64(63)
        _, rows, nodes = np.unique(keys, return_index=True, return_inverse=True)
        conflicting_rows = _find_conflicting_rows(
            nodes, labelled_pairs, constraints.take_items(rows)
        )
        if len(conflicting_rows):
            keys = nodes << 32
            keys[conflicting_rows] += conflicting_rows + 1
            _, rows, nodes = np.unique(keys, return_index=True, return_inverse=True)
        self.rows: Rows = rows
        self.nodes: Rows = nodes
        self.copy_counts: Rows = np.bincount(nodes)
        self.left_count = int(np.count_nonzero(rows < left_row_count))
        self.left_row_count = left_row_count
        self.constraints = constraints.take_items(rows)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def table_nodes(self) -> list[Rows]:
        """The nodes of each table."""
        return np.split(np.arange(len(self)), [self.left_count] if self.left_count else [])

    @cached_property
    def _competing_sources(self) -> Rows | None:
        """The index of each node's source, if a node has at most one match in each."""
        if not self.constraints.has_distinct_sources:
            return None
        return np.unique(self.constraints.source_keys, return_inverse=True)[1]

    @cached_property
    def has_competition(self) -> bool:
        """Whether a new model learns from competition: between two tables, or a few sources."""
        if (sources := self._competing_sources) is None:
            return bool(self.left_count)
        are_known = (self.constraints.source_keys != EMPTY_KEY).all()
        return bool(are_known and 0 < sources.max() < MAX_MODELLED_SOURCES)

    def to_endpoints(self, pairs: Rows) -> Rows:
        """Return the (n, 2) `pairs` as edges of a bipartite graph, which compete at its vertices.

        Between sources, a node is one vertex for each other source.
        """
        if (sources := self._competing_sources) is None:
            return pairs
        pairs = np.take_along_axis(pairs, sources[pairs].argsort(axis=1), axis=1)
        return np.asarray(pairs * (sources.max() + 1) + sources[pairs[:, ::-1]])

    def list_sides(self, table_nodes: list[Rows]) -> list[Rows]:
        """Return the vertices of some nodes of each table, on each side of that graph."""
        if (sources := self._competing_sources) is None or not self.has_competition:
            return table_nodes
        [nodes], all_sources = table_nodes, np.arange(sources.max() + 1)
        vertices = nodes[:, None] * len(all_sources) + all_sources
        node_sources = sources[nodes, None]
        return [vertices[node_sources < all_sources], vertices[node_sources > all_sources]]

    @property
    def row_pair_count(self) -> float:
        """The number of all the pairs of rows that may match."""
        row_count = len(self.nodes)
        if self.left_count:
            return self.left_row_count * (row_count - self.left_row_count)
        return row_count * (row_count - 1) / 2

    def count_row_pairs(self, pairs: Rows) -> Rows:
        """Return how many pairs of rows each of the (n, 2) `pairs` of nodes stands for."""
        first, second = self.copy_counts[pairs.T]
        is_self_pair = pairs[:, 0] == pairs[:, 1]
        return np.asarray(np.where(is_self_pair, first * (first - 1) // 2, first * second))

    def to_node_labels(self, labelled_pairs: Rows) -> Rows:
        """Return the (n, 3) `labelled_pairs` with nodes in place of their rows."""
        return np.asarray(np.c_[self.nodes[labelled_pairs[:, :2]], labelled_pairs[:, 2]])

    def create_query_selector(
        self, pairs: Rows, log_odds: Floats, one_to_one: bool
    ) -> QuerySelector:
        """Return the selector among the nodes, whose candidate `pairs` have these `log_odds`."""
        is_one_table = not self.left_count
        core_pairs = pairs[(log_odds > CORE_LOG_ODDS) & is_one_table]
        return QuerySelector(
            self.constraints, self.copy_counts, core_pairs, is_one_table, one_to_one
        )


def get_match_labels(pairs: Rows, node_labels: Rows) -> Floats:
    """Return 1, 0 or NaN for each of the sorted `pairs` of nodes, from the (n, 3) `node_labels`."""
    known = node_labels[node_labels[:, 2] != UNSURE]
    match_labels = np.full(len(pairs), np.nan)
    if len(known) and len(pairs):
        keys, known_keys = pack_pairs(pairs), pack_pairs(known[:, :2])
        positions = keys.searchsorted(known_keys).clip(max=len(keys) - 1)
        is_present = keys[positions] == known_keys
        match_labels[positions[is_present]] = known[is_present, 2]
    return match_labels


def _rank_copies(hashes: Array) -> Rows:
    """Return, for each of `hashes`, the number of equal ones before it."""
    order = hashes.argsort(kind="stable")
    ranks = np.empty(len(hashes), np.int64)
    ranks[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return ranks


def _find_conflicting_rows(nodes: Rows, labelled_pairs: Rows, constraints: Constraints) -> Rows:
    """Return the labelled rows that matches and copies connect against a label or `constraints`."""
    if not len(labelled_pairs):
        return labelled_pairs[:0, 0]
    labels, pairs = labelled_pairs[:, 2], nodes[labelled_pairs[:, :2]]
    components = find_components(pairs[labels == MATCH], len(constraints))
    first, second = components[pairs[labels == NON_MATCH].T]
    conflicting = np.r_[first[first == second], constraints.find_conflicting_clusters(components)]
    return np.unique(labelled_pairs[:, :2][np.isin(components[pairs], conflicting)])
