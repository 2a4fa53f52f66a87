"""Search over several stores with masks, and the choice of the scan for each search."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from fusedindex import limits, parallel
from fusedindex.search import faiss_scan, loading
from fusedindex.search.loading import import_numba_scan, import_threshold_scan
from fusedindex.search.probing import Probe
from fusedindex.search.store import CodeStore
from fusedindex.search.target import (
    KEY_BITS,
    KEY_MASK,
    ScanTarget,
    create_hit_limit_error,
    split_keys,
)
from fusedindex.types import Bits, Codes, Distances, Rows

type _Hits = tuple[Distances, Rows]
type _BlockResults = list[tuple[int, list[Rows]]]  # per block of queries: its size and its keys

# A store's allowed codes are copied if they are small in total, or a small fraction of the store.
MAX_COPIED_BYTES = 1 << 19
_MAX_COPIED_FRACTION = 1 / 16

MAX_FAISS_BATCH_HITS = 1 << 24  # the most hits that one batch of a radius search can return
_MAX_FAISS_BLOCK_QUERIES = 4096  # in one call
_MIN_PARALLEL_FAISS_BYTES = 1 << 21  # FAISS compares fewer before another thread has woken

# A single query within these limits holds the GIL.
_MAX_GIL_HOLDING_K = 100
_MAX_GIL_HOLDING_BYTES = 1 << 20

# Codes of a total size in this range are also cached as bit planes, which halves the work of a
# single query as long as they fit in the CPU cache.
TILE_CACHE_BYTE_RANGE = range(1 << 17, 1 << 23)
_SEARCHES_BEFORE_TILE_CACHE = 32  # building the planes costs about as much as these


class _Source(NamedTuple):
    store: CodeStore
    target: ScanTarget
    allowed: Bits | None = None  # indexed by row


class _ProbePlan(NamedTuple):
    """An approximate search: the targets that are probed, and those that are scanned exactly."""

    probes: list[Probe]
    exact_targets: list[ScanTarget]


class Scanner:
    """Hamming search in the concatenation of `stores`. Hits are ordered by distance, then by row.

    masks: for each store, a boolean mask of the rows that may be hits, or None for all.
    count: the number of rows that may be hits.
    """

    def __init__(
        self, stores: Sequence[CodeStore], masks: Sequence[Bits | None], thread_count: int
    ) -> None:
        self._sources, self.count = _create_sources(stores, masks)
        self._thread_count = thread_count
        self._targets = [source.target for source in self._sources]
        self._code_count = sum(len(target.codes) for target in self._targets)
        self._code_bytes = sum(target.codes.size for target in self._targets)
        self._has_cells = any(len(target.cell_radii) for target in self._targets)
        self._can_hold_gil = self._code_bytes <= _MAX_GIL_HOLDING_BYTES and not self._has_cells
        self._search_count = 0
        self._probe_plans: dict[tuple[float, int], _ProbePlan] = {}

    def search_nearest(self, queries: Codes, k: int, recall: float | None = None) -> _Hits:
        """Return the (query_count, k) distances and rows of the nearest hits, for 1 <= k <= count.

        recall: the minimum mean fraction of the true hits to find, or None for an exact search.
        """
        queries = np.ascontiguousarray(queries)
        query_count, width = queries.shape
        if not loading.should_use_numba(width, query_count, self._code_count, k, self._has_cells):
            return self._search_nearest_by_faiss(queries, k)
        self._search_count += 1
        if self._search_count == _SEARCHES_BEFORE_TILE_CACHE:
            self._cache_tiles_if_useful()
        targets = self._targets
        is_single = query_count == 1 and k <= _MAX_GIL_HOLDING_K
        if recall:
            plan = self._probe_plans.get((recall, k)) or self._plan_probes(recall, k)
            if plan.probes:
                hits = is_single and len(targets) == 1 and plan.probes[0].try_search_single(queries)
                return hits or self._run_probes(plan, queries, k)
        if is_single and self._can_hold_gil:
            return cast(_Hits, import_numba_scan().search_single(targets, queries, k))
        threshold_scan = import_threshold_scan()
        thread_count = self._thread_count
        if threshold_scan.is_applicable(targets, query_count, k, self.count):
            keys = threshold_scan.search_nearest(targets, self._sample, queries, k, thread_count)
        else:
            keys = import_numba_scan().search_nearest(targets, queries, k, thread_count)
        return split_keys(keys)

    def search_radius(self, queries: Codes, radius: int) -> tuple[Rows, Distances, Rows]:
        """Return the offsets, distances and rows of all hits within `radius`.

        Query i has the hits `offsets[i]:offsets[i + 1]`. Raises `LimitError` for more than
        `limits.MAX_HITS` in total.
        """
        queries = np.ascontiguousarray(queries)
        blocks = self._search_radius_blocks(queries, min(radius, 8 * queries.shape[1]))
        offsets = np.zeros(len(queries) + 1, np.int64)
        keys = np.concatenate([chunk for _, chunks in blocks for chunk in chunks])
        first_query = first_key = 0
        for query_count, chunks in blocks:
            block_keys = keys[first_key : first_key + sum(map(len, chunks))]
            chunks.clear()  # frees their memory
            block_keys.sort()
            ends = block_keys.searchsorted(np.arange(1, query_count + 1) << KEY_BITS)
            offsets[first_query + 1 : first_query + query_count + 1] = first_key + ends
            first_query += query_count
            first_key += len(block_keys)
        keys &= KEY_MASK
        return offsets, *split_keys(keys)

    def _cache_tiles_if_useful(self) -> None:
        if self._code_bytes in TILE_CACHE_BYTE_RANGE and not self._has_cells:
            self._targets = [
                source.target._replace(tiles=source.store.tiles) for source in self._sources
            ]
            self._can_hold_gil = self._code_bytes <= 2 * _MAX_GIL_HOLDING_BYTES

    @cached_property
    def _sample(self) -> ScanTarget:
        """The sample of the allowed codes for `threshold_scan`."""
        stride = import_threshold_scan().SAMPLE_STRIDE
        samples = []
        for store, _, allowed in self._sources:
            rows = np.arange(len(store)) if allowed is None else np.flatnonzero(allowed)
            samples.append(store.take_codes(rows[::stride]))
        return ScanTarget(np.concatenate(samples))

    def _plan_probes(self, recall: float, k: int) -> _ProbePlan:
        """Return the plan for `recall` and `k`, which replaces the cached plan."""
        plan = _ProbePlan([], [])
        for store, target, allowed in self._sources:
            if store.partition:
                parameters = store.get_probe_parameters(self._thread_count)
                probe = Probe(target, allowed, parameters, k, recall)
                if probe.attempts:
                    plan.probes.append(probe)
                    continue
            plan.exact_targets.append(target)
        self._probe_plans = {(recall, k): plan}
        return plan

    def _run_probes(self, plan: _ProbePlan, queries: Codes, k: int) -> _Hits:
        thread_count = self._thread_count
        results = [probe.search_keys(queries, thread_count) for probe in plan.probes]
        if plan.exact_targets:
            keys = import_numba_scan().search_nearest(plan.exact_targets, queries, k, thread_count)
            results.append(keys)
        return split_keys(results[0] if len(results) == 1 else _merge_keys(results, k))

    def _search_nearest_by_faiss(self, queries: Codes, k: int) -> _Hits:
        if len(queries) == 1 and len(self._sources) == 1:
            store, target, _ = self._sources[0]
            return faiss_scan.search_nearest(store.faiss_index, target, queries, k)
        blocks = self._run_faiss(faiss_scan.search_nearest_keys, queries, k)
        return split_keys(np.vstack([_merge_keys(results, k) for _, results in blocks]))

    def _search_radius_blocks(self, queries: Codes, radius: int) -> _BlockResults:
        query_count, width = queries.shape
        if not self.count or not query_count:
            return [(query_count, [np.empty(0, np.int64)])]
        # The numba scan counts hits before it stores them, so it reaches the limit in less memory.
        may_exceed_limit = query_count * self.count > limits.MAX_HITS
        use_numba = may_exceed_limit and loading.try_load_scan(width)
        if use_numba or loading.should_use_numba(width, query_count, self._code_count):
            numba_scan = import_numba_scan()
            blocks = numba_scan.search_radius(self._targets, queries, radius, self._thread_count)
            return cast(_BlockResults, blocks)
        return self._search_radius_by_faiss(queries, radius)

    def _search_radius_by_faiss(self, queries: Codes, radius: int) -> _BlockResults:
        """Search in batches of queries, so that the hit limit is checked before memory runs out."""
        batch_size = max(self._thread_count, MAX_FAISS_BATCH_HITS // self.count)
        blocks: _BlockResults = []
        hit_count = 0
        for start in range(0, len(queries), batch_size):
            batch = queries[start : start + batch_size]
            batch_blocks = self._run_faiss(faiss_scan.search_radius, batch, radius)
            hit_count += sum(len(chunk) for _, chunks in batch_blocks for chunk in chunks)
            if hit_count > limits.MAX_HITS:
                raise create_hit_limit_error()
            blocks += batch_blocks
        return blocks

    def _run_faiss(
        self,
        search: Callable[[Any, ScanTarget, Codes, int], Rows],
        queries: Codes,
        k_or_radius: int,
    ) -> _BlockResults:
        """Return, for each block of `queries`, its size and the keys from `search` per source."""
        is_parallel = queries.size * self._code_count >= _MIN_PARALLEL_FAISS_BYTES
        thread_count = self._thread_count if is_parallel else 1
        block_size = max(1, min(-(-len(queries) // thread_count), _MAX_FAISS_BLOCK_QUERIES))

        def search_block(start: int) -> tuple[int, list[Rows]]:
            block = queries[start : start + block_size]
            return len(block), [
                search(store.faiss_index, target, block, k_or_radius)
                for store, target, _ in self._sources
            ]

        block_starts = range(0, max(1, len(queries)), block_size)
        return parallel.run_jobs(search_block, block_starts, thread_count)


def _create_sources(
    stores: Sequence[CodeStore], masks: Sequence[Bits | None]
) -> tuple[list[_Source], int]:
    """Return the sources to scan, and the number of allowed rows.

    The allowed codes of small stores and of selective masks are copied into one last source.
    """
    sources = []
    copied_codes = []
    copied_rows = []
    total_allowed = first_row = 0
    for store, mask in zip(stores, masks, strict=True):
        allowed_count = len(store) if mask is None else int(np.count_nonzero(mask))
        if allowed_count == len(store):
            mask = None
        is_small = allowed_count * store.n_bits // 8 <= MAX_COPIED_BYTES
        is_selective = allowed_count < _MAX_COPIED_FRACTION * len(store)
        is_whole_index = mask is None and len(stores) == 1
        rows_fit_int32 = first_row + len(store) < 2**31
        if (is_small or is_selective) and not is_whole_index and rows_fit_int32:
            rows = np.arange(allowed_count) if mask is None else np.flatnonzero(mask)
            copied_codes.append(store.take_codes(rows))
            copied_rows.append((rows + first_row).astype(np.int32))
        elif allowed_count:
            sources.append(_Source(store, store.create_target(first_row, mask), mask))
        total_allowed += allowed_count
        first_row += len(store)
    if any(map(len, copied_rows)):
        store = CodeStore.from_codes(np.concatenate(copied_codes))
        target = store.create_target()._replace(rows=np.concatenate(copied_rows))
        sources.append(_Source(store, target))
    return sources, total_allowed


def _merge_keys(results: list[Rows], k: int) -> Rows:
    """Return each query's `k` smallest keys, sorted, from `results` with one row per query."""
    return np.sort(np.hstack(results))[:, :k].copy()
