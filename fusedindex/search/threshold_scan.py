"""Exact search for many hits among few codes, where maintaining heaps costs more than the scan.

A sample of the codes gives an estimate of a radius that contains slightly more than k. All hits
within it are collected and sorted. If they are too few, or overflow the buffer, heaps are used.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np

from fusedindex import parallel
from fusedindex.search import numba_scan
from fusedindex.search.target import KEY_BITS, KEY_MASK, ROW_BITS, ScanTarget
from fusedindex.types import Codes, Rows

SAMPLE_STRIDE = 16  # the sample contains one code in this many
_SAFETY_MARGIN = 2.5  # in standard deviations of the sample's hit count
_CAPACITY_FACTOR = 4  # the buffer's size, relative to the expected hit count
_HITS_PER_JOB = 1 << 15
_MIN_K = 32
_MIN_TOTAL_HITS = 128
_MIN_CODES_PER_HIT = 4


def is_applicable(
    targets: Sequence[ScanTarget], query_count: int, k: int, allowed_count: int
) -> bool:
    """Return whether this scan is faster than heaps, for `targets` with `allowed_count` codes."""
    if k < _MIN_K or query_count * k < _MIN_TOTAL_HITS or allowed_count < _MIN_CODES_PER_HIT * k:
        return False
    if any(len(target.cell_radii) for target in targets):
        return False
    return sum(target.codes.size for target in targets) < 2 * k * numba_scan.BYTES_PER_HIT


def search_nearest(
    targets: Sequence[ScanTarget], sample: ScanTarget, queries: Codes, k: int, thread_count: int
) -> Rows:
    """Return the (query_count, k) sorted keys of the nearest hits.

    sample: one in every SAMPLE_STRIDE of the allowed codes of `targets`.
    """
    sample_k = ceil(k / SAMPLE_STRIDE + _SAFETY_MARGIN * (k / SAMPLE_STRIDE) ** 0.5)
    queries_per_thread = -(-len(queries) // thread_count)
    block_size = min(max(_HITS_PER_JOB // k, 1), numba_scan.MAX_BLOCK_QUERIES, queries_per_thread)

    def search_block(start: int) -> Rows:
        block = queries[start : start + block_size]
        radii = numba_scan.search_nearest([sample], block, sample_k, 1)[:, -1:] >> ROW_BITS
        key_bounds = (radii + 1) << ROW_BITS
        output = np.empty(1 + _CAPACITY_FACTOR * SAMPLE_STRIDE * sample_k * len(block), np.int64)
        output[0] = 0
        for target in targets:
            numba_scan.scan_span((target, 0, len(target.codes)), block, key_bounds, output)
        hit_count = output[0]
        if not k <= hit_count < len(output):
            return numba_scan.search_nearest(targets, block, k, 1)
        keys = output[1 : 1 + hit_count]
        keys.sort()
        if len(block) == 1:
            return keys[None, :k]
        offsets = keys.searchsorted(np.arange(len(block) + 1) << KEY_BITS)
        nearest_keys: Rows = keys.take(offsets[:-1, None] + np.arange(k), mode="clip") & KEY_MASK
        is_incomplete = np.diff(offsets) < k
        if is_incomplete.any():
            retried = block[is_incomplete]
            nearest_keys[is_incomplete] = numba_scan.search_nearest(targets, retried, k, 1)
        return nearest_keys

    blocks = parallel.run_jobs(search_block, range(0, len(queries), block_size), thread_count)
    return blocks[0] if len(blocks) == 1 else np.vstack(blocks)
