"""Measuring the recall of an inverted file at each probe ratio, with stored items as queries.

Each query has four cases. Without itself, it stands for a query like the items. Without its whole
cell, it stands for one that has no near-duplicates, and to which no centroid was fitted. Moved
halfway to another item, it stands for one that is unlike the items. Among the items that are
farthest from their centroids, it stands for one with a filter.

A hit is found at every ratio that reaches its cell, so no search has to run. More hits than ten
need no higher ratio: the cells are then smaller beside the distance of the last hit, and a probe
counts its visits per ten hits.
"""

from collections.abc import Callable
from itertools import chain

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.stored_features import EPSILON
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.search.cosine.clustering import compute_squared_distances
from fusedindex.search.cosine.inverted_file import FIRST_CELL_FACTOR, PROBE_RATIOS, VISIT_ROOT_COUNT
from fusedindex.search.cosine.projection import Projection
from fusedindex.search.recall import bound_recall
from fusedindex.types import Array, Floats, Rows

_QUERY_COUNT = 512
_JOB_QUERY_COUNT = 256
_NEIGHBOUR_COUNT = 32  # by cosine, among which are the `REFERENCE_K` nearest projections
_CHUNK_SIZE = 1 << 12  # in items
_UNSCORED_HIT_FRACTION = 0.002  # that `gap_fraction` may lose
_MAX_GAP_FRACTION = 0.6  # gaps vary more for queries unlike the items
_MIN_GAP = 1e-5  # a smaller one is rounding
_MAX_SQUARED_DISTANCE = 4
_OUTLIER_DIVISOR = 16  # of the item count

type _VectorReader = Callable[[Rows], Floats]


def calibrate_probe(
    read_vectors: _VectorReader,
    projection: Projection,
    centroids: Floats,
    cells: Rows,
    residual_norms: Floats,
    thread_count: int,
) -> tuple[Floats, Floats]:
    """Return the `gap_fraction` and the `recalls`.

    cells, residual_norms: each item's index in `centroids`, and its squared distance from that.
    """
    query_rows, other_rows = np.random.default_rng(1).integers(len(cells), size=(2, _QUERY_COUNT))
    queries = read_vectors(query_rows)
    midpoints = queries + read_vectors(other_rows)
    midpoints /= np.linalg.norm(midpoints, axis=1, keepdims=True) + EPSILON
    all_rows = np.arange(len(cells))
    outliers = np.sort(residual_norms.argsort(kind="stable")[-len(cells) // _OUTLIER_DIVISOR :])
    row_keys, cell_keys = all_rows.astype(np.int32), cells.astype(np.int32)
    searches = (
        (queries, all_rows, [row_keys, cell_keys]),
        (midpoints, all_rows, [row_keys]),
        (queries, outliers, [row_keys]),
    )
    cases = [
        _measure_hits(read_vectors, projection, centroids, cells, vectors, neighbour_rows)
        for vectors, rows, keys in searches
        for neighbour_rows in _find_neighbours(
            read_vectors, rows, vectors, query_rows, keys, thread_count
        )
    ]

    quantiles = [np.quantile(max_fractions, _UNSCORED_HIT_FRACTION) for _, max_fractions in cases]
    gap_fraction = np.clip(min(quantiles), 0, _MAX_GAP_FRACTION)
    curves = []
    for min_ratios, max_fractions in cases:
        is_missed = np.less.outer(PROBE_RATIOS, min_ratios) | (max_fractions < gap_fraction)
        bounds = [bound_recall(is_missed[..., :k].mean(axis=2), k) for k in (1, REFERENCE_K)]
        curves.append(np.minimum(*bounds))
    *unfiltered, filtered = curves
    recalls = np.array([np.min(unfiltered, axis=0), filtered], np.float32)
    return np.array([gap_fraction], np.float32), recalls


def _measure_hits(
    read_vectors: _VectorReader,
    projection: Projection,
    centroids: Floats,
    cells: Rows,
    queries: Floats,
    neighbour_rows: Rows,
) -> tuple[Floats, Floats]:
    """Return the smallest probe ratio and the largest gap fraction that find each true hit.

    Both are (query_count, REFERENCE_K). All the distances here are squared.
    """
    points = projection.project_vectors(queries)
    vectors = read_vectors(neighbour_rows.clip(0).ravel())
    neighbour_points = projection.project_vectors(vectors).reshape(*neighbour_rows.shape, -1)
    estimates = np.square(neighbour_points - points[:, None]).sum(axis=2)
    estimates[neighbour_rows < 0] = _MAX_SQUARED_DISTANCE
    kth_estimates = np.sort(estimates)[:, REFERENCE_K - 1, None]

    cell_distances = compute_squared_distances(points, centroids)
    hit_distances = np.take_along_axis(cell_distances, cells[neighbour_rows[:, :REFERENCE_K]], 1)
    visits = np.count_nonzero(cell_distances[:, None] <= hit_distances[:, :, None], axis=2)
    min_references = FIRST_CELL_FACTOR**2 * cell_distances.min(axis=1, keepdims=True)
    references = np.maximum(kth_estimates, min_references) + EPSILON
    min_ratios = np.sqrt(hit_distances * visits ** (2.0**-VISIT_ROOT_COUNT) / references)

    kth_vectors = vectors.reshape(*neighbour_rows.shape, -1)[:, REFERENCE_K - 1]
    kth_distances = 2 - 2 * np.vecdot(kth_vectors, queries)[:, None]
    gaps = np.maximum(kth_distances - kth_estimates, _MIN_GAP)
    max_fractions = (kth_distances - estimates[:, :REFERENCE_K]) / gaps
    # A projection is no farther than its vector, but for rounding.
    return min_ratios, np.where(gaps > _MIN_GAP, np.maximum(max_fractions, 0), 1)


def _find_neighbours(
    read_vectors: _VectorReader,
    rows: Rows,
    queries: Floats,
    query_rows: Rows,
    exclusion_keys: list[Array],
    thread_count: int,
) -> Rows:
    """Return (len(exclusion_keys), query_count, _NEIGHBOUR_COUNT) of `rows`, padded with -1.

    exclusion_keys: arrays by row. Each also excludes the items that have the key of a query's row.
    """
    import faiss

    from fusedindex.search.faiss_scan import call_single_threaded

    blocks = query_rows.reshape(-1, _JOB_QUERY_COUNT)
    block_queries = np.split(queries, len(blocks))
    heaps = [
        [faiss.ResultHeap(_JOB_QUERY_COUNT, _NEIGHBOUR_COUNT, keep_max=True) for _ in blocks]
        for _ in exclusion_keys
    ]

    def add_chunk(chunk: Rows) -> None:
        vectors = read_vectors(chunk)

        def add_block(block: int) -> None:
            cosines = block_queries[block] @ vectors.T
            for keys, key_heaps in zip(exclusion_keys, heaps, strict=True):
                cosines[keys[blocks[block], None] == keys[chunk]] = -np.inf
                pointers = faiss.swig_ptr(cosines), faiss.swig_ptr(chunk)
                call_single_threaded(key_heaps[block].heaps.addn_with_ids, len(chunk), *pointers)

        parallel.run_jobs(add_block, range(len(blocks)), thread_count)

    for start in range(0, len(rows), _CHUNK_SIZE):
        add_chunk(rows[start : start + _CHUNK_SIZE])
    for heap in chain.from_iterable(heaps):
        call_single_threaded(heap.finalize)
    return np.array([np.vstack([heap.I for heap in key_heaps]) for key_heaps in heaps])
