"""The k-nearest-neighbour graph of the training items, and its Laplacian."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fusedindex.encoding.projection import compute_squared_distances
from fusedindex.matching.labels import Supervision
from fusedindex.types import Floats

CHUNK_ITEM_COUNT = 256


def build_neighbour_graph(
    columns: Floats,
    neighbour_count: int,
    supervision: Supervision | None = None,
    *,
    use_heat_kernel: bool = True,
) -> sparse.csr_array:
    """Return symmetric (n_items, n_items) edges from each item to its `neighbour_count` nearest.

    columns: (n_items, n_columns).
    supervision: if given, only matching items are neighbours.
    use_heat_kernel: weight an edge by exp(-squared distance / its mean over all edges), not by 1.
    """
    item_count = len(columns)
    all_rows = np.arange(item_count)
    neighbour_count = min(neighbour_count, item_count - 1)
    neighbours = np.empty((item_count, neighbour_count), np.int64)
    neighbour_distances = np.empty((item_count, neighbour_count))
    for start in range(0, item_count, CHUNK_ITEM_COUNT):
        rows = all_rows[start : start + CHUNK_ITEM_COUNT]
        distances = compute_squared_distances(columns[rows], columns)
        if supervision is not None:
            distances[~supervision.compute_relevance(rows, all_rows)] = np.inf
        distances[rows - start, rows] = np.inf
        nearest = np.argpartition(distances, neighbour_count - 1, axis=1)[:, :neighbour_count]
        neighbours[rows] = nearest
        neighbour_distances[rows] = np.take_along_axis(distances, nearest, axis=1)

    is_edge = np.isfinite(neighbour_distances)
    edge_distances = neighbour_distances[is_edge]
    if use_heat_kernel and edge_distances.any():
        weights = np.exp(-edge_distances / edge_distances.mean())
    else:
        weights = np.ones(len(edge_distances))
    edges = is_edge.nonzero()[0], neighbours[is_edge]
    graph = sparse.csr_array((weights, edges), (item_count, item_count))
    return graph.maximum(graph.T)


def compute_laplacian(graph: sparse.csr_array, *, normalize: bool = True) -> sparse.csr_array:
    """Return D - S or, with `normalize`, I - D^(-1/2) S D^(-1/2), where S is `graph`.

    The row of an item without edges is zero.
    """
    laplacian: Any = csgraph.laplacian(graph, normed=normalize)
    return sparse.csr_array(laplacian)
