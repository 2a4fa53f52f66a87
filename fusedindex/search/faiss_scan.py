"""The FAISS scan, for jobs that are too small to justify loading the numba scan.

Each `index` is a `faiss.IndexBinaryFlat` over `target.codes`. FAISS is imported at the first scan,
which most commands never run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedindex.search.target import KEY_BITS, ROW_BITS, ScanTarget, split_keys
from fusedindex.types import Codes, Distances, Rows


def call_single_threaded(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a FAISS `function` on this thread only: OpenMP threads would hang a forked child."""
    import faiss

    original_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        return function(*arguments, **options)
    finally:
        faiss.omp_set_num_threads(original_count)


def search_nearest(
    index: Any, target: ScanTarget, queries: Codes, k: int
) -> tuple[Distances, Rows]:
    """Return the (query_count, k) nearest hits. `target` must allow at least `k` codes."""
    distances, positions = _search_allowed(index.search, target, queries, k)
    if not len(target.cell_radii):
        return distances, target.get_rows(positions)
    # FAISS broke ties by position, not by row, so fetch every code within the k-th distance.
    rows = positions
    for query, kth_distance in enumerate(distances[:, -1].tolist()):
        keys = search_radius(index, target, queries[query : query + 1], kth_distance)
        rows[query] = split_keys(np.sort(keys)[:k])[1]
    return distances, rows


def search_nearest_keys(index: Any, target: ScanTarget, queries: Codes, k: int) -> Rows:
    """Return the keys of the nearest hits: (query_count, k), or fewer if `target` allows fewer."""
    allowed_count = int(np.bitwise_count(target.allowed_bitmap).sum()) or len(target.codes)
    distances, rows = search_nearest(index, target, queries, min(k, allowed_count))
    return distances.astype(np.int64) << ROW_BITS | rows


def search_radius(index: Any, target: ScanTarget, queries: Codes, radius: int) -> Rows:
    """Return the unsorted keys of the hits within `radius`, each with its query's index."""
    offsets, distances, positions = _search_allowed(index.range_search, target, queries, radius + 1)
    query_indices = np.repeat(np.arange(len(queries)), np.diff(offsets).astype(np.int64))
    keys: Rows = query_indices << KEY_BITS | distances.astype(np.int64) << ROW_BITS
    return keys | target.get_rows(positions)


def _search_allowed(
    method: Callable[..., Any], target: ScanTarget, queries: Codes, k_or_radius: int
) -> Any:
    """Call the FAISS search `method`, restricted to the positions that `target` allows."""
    if not len(target.allowed_bitmap):
        return call_single_threaded(method, queries, k_or_radius)
    import faiss

    selector = faiss.IDSelectorBitmap(target.allowed_bitmap)
    parameters = faiss.SearchParameters(sel=selector)
    return call_single_threaded(method, queries, k_or_radius, params=parameters)
