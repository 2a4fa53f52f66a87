"""The nearest codes of each record of a table, by an exhaustive or a bucketed search.

A hit is the int64 `distance << 32 | index`, where the index is that of its target in a block.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fusedindex.errors import KernelError
from fusedindex.matching.pairs import pack_pairs
from fusedindex.records.bucket_search import INDEX_BITS, INDEX_MASK, NO_HIT, search_buckets
from fusedindex.records.row_store import Job, LocalStore, RowStore
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore
from fusedindex.types import Array, Codes, Progress, Rows

# With fewer queries or targets, the search is exhaustive. Between two tables the limit is twice as
# high, since no group makes up for a missed pair there.
MIN_BUCKETED_CODES = 1 << 15
_QUERIES_PER_JOB = 1 << 13
_TARGETS_PER_JOB = 1 << 19
_QUERIES_PER_CHUNK = 1 << 16  # of the result

type Block = tuple[Rows, Rows]
"""Some queries, and the targets among which their neighbours are searched."""


class KeyedCodes(NamedTuple):
    """The codes of some items, and words that bring them into one bucket.

    rows: (item_count,), the row of each item in `store`.
    word_keys: (item_count, field_count) uint32, a rare word's hash or 0.
    """

    store: RowStore[Codes]
    rows: Rows
    word_keys: Array

    @staticmethod
    def from_codes(codes: Codes, threads: int = 1) -> KeyedCodes:
        store = LocalStore(np.ascontiguousarray(codes), threads)
        return KeyedCodes(store, np.arange(len(codes)), np.empty((len(codes), 0), np.uint32))


def is_bucketed(inputs: Sequence[Rows]) -> bool:
    """Return whether the search within one of `inputs`, or between two, is approximate."""
    return min(map(len, inputs)) >= MIN_BUCKETED_CODES * len(inputs)


def find_nearest_pairs(
    codes: KeyedCodes, blocks: Sequence[Block], k: int, progress: Progress | None = None
) -> list[Rows]:
    """Return each query of `blocks` with those of its `k` nearest targets that are not itself.

    The result has chunks of keys from `pack_pairs`.
    """
    chunks = []
    for (queries, targets), hits in _iter_block_hits(codes, blocks, k, progress):
        for start in range(0, len(queries), _QUERIES_PER_CHUNK):
            chunk = slice(start, start + _QUERIES_PER_CHUNK)
            is_hit = hits[chunk] != NO_HIT
            hit_queries = queries[chunk].repeat(is_hit.sum(axis=1))
            pairs = np.column_stack([hit_queries, targets[hits[chunk][is_hit] & INDEX_MASK]])
            chunks.append(pack_pairs(pairs)[pairs[:, 0] != pairs[:, 1]])
    return chunks


def _iter_block_hits(
    codes: KeyedCodes, blocks: Sequence[Block], k: int, progress: Progress | None
) -> Iterator[tuple[Block, Rows]]:
    """Yield parts of `blocks`, and their hits with a row for each query.

    The search is exhaustive for a small block, and if the kernel of the buckets cannot load.
    """
    small_blocks = []
    for block in blocks:
        queries, targets = block
        if len(targets) <= k:
            yield block, np.tile(np.arange(len(targets)), (len(queries), 1))
            continue
        inputs = [targets] if np.array_equal(queries, targets) else [queries, targets]
        if is_bucketed(inputs):
            with suppress(KernelError):
                yield block, search_buckets(*codes, inputs, k, progress)
                continue
        small_blocks += [
            (queries[start : start + _QUERIES_PER_JOB], targets)
            for start in range(0, len(queries), _QUERIES_PER_JOB)
        ]
    yield from zip(small_blocks, _scan_blocks(codes, small_blocks, k, progress), strict=True)


class _Scan(NamedTuple):
    """A job for the queries of a block, and its targets from `first_target` on."""

    block_index: int
    first_target: int


def _scan_blocks(
    codes: KeyedCodes, blocks: Sequence[Block], k: int, progress: Progress | None
) -> Iterator[Rows]:
    """Yield the exact (query_count, k) hits of each of `blocks`."""
    scans = [
        _Scan(index, first_target)
        for index, (_, targets) in enumerate(blocks)
        for first_target in range(0, len(targets), _TARGETS_PER_JOB)
    ]

    def create_job(scan: _Scan) -> Job[tuple[int, int]]:
        queries, targets = blocks[scan.block_index]
        items = np.concatenate([queries, targets[scan.first_target :][:_TARGETS_PER_JOB]])
        return codes.rows[items], (len(queries), scan.first_target)

    scan_codes = partial(_scan_codes, k, max(codes.store.threads // max(len(scans), 1), 1))
    results = iter(codes.store.run_jobs(scan_codes, scans, create_job, progress, "searching"))
    for _, block_scans in groupby(scans, attrgetter("block_index")):
        yield np.sort(np.hstack([next(results) for _ in block_scans]), axis=1)[:, :k]


def _scan_codes(k: int, threads: int, codes: Codes, job: tuple[int, int]) -> Rows:
    """Return the hits of the first of `codes` among the others."""
    query_count, first_target = job
    queries, targets = codes[:query_count], codes[query_count:]
    scanner = Scanner([CodeStore.from_codes(targets)], [None], threads)
    distances, indices = scanner.search_nearest(queries, min(k, len(targets)), None)[:2]
    return np.asarray(distances.astype(np.int64) << INDEX_BITS | indices + first_target)
