"""The approximate nearest codes in a large table, by locality-sensitive hashing.

A query is compared only with the codes in its bucket, in several rounds: one by the word of each
field, and some by a few bits of the code (Indyk and Motwani 1998). A job scans some buckets of one
round, and returns only the hits that improve on those of the earlier rounds.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusedindex.jit import import_kernel_module
from fusedindex.records.row_store import Job, RowStore
from fusedindex.records.sorting import argsort_hashes
from fusedindex.types import Array, Codes, Progress, Rows

INDEX_BITS = 32  # of a hit, below its distance
INDEX_MASK = (1 << INDEX_BITS) - 1
_MAX_DISTANCE = np.iinfo(np.int16).max
NO_HIT = _MAX_DISTANCE << INDEX_BITS | INDEX_MASK

# The records with a common word are split into buckets of the size that this budget allows.
_COMPARISONS_PER_FIELD = 1 << 28
_MIN_WORD_BUCKET_SIZE = 256
_MAX_WORD_BUCKET_SIZE = 1024  # for each input
_BIT_BUCKET_SIZE = 64
# The rounds by bits together sort about this many codes.
_BIT_ROUND_BUDGET = 1 << 23
_MIN_BIT_ROUNDS = 16
_MAX_BIT_ROUNDS = 64
_HASH_BYTES = 4  # of a code
_HASH_BITS = 32  # of those bytes, and of a word
_CODES_PER_JOB = 1 << 14


class _Round(NamedTuple):
    """Items are sorted by their word of any `field`, and then by their code's `byte_indices`."""

    field: int | None
    byte_indices: Rows


class _Buckets(NamedTuple):
    """Bucket i has the items `indices[edges[i]:edges[i + 1]]` of one input."""

    indices: Rows
    edges: Rows

    def select_buckets(self, start: int, stop: int) -> _Buckets:
        edges = self.edges[start : stop + 1]
        return _Buckets(self.indices[edges[0] : edges[-1]], edges - edges[0])


class _Scan(NamedTuple):
    """A job, whose codes are those of its queries and then of any other targets.

    edges: those of the buckets of each input.
    max_distances: int16, of each query's last hit so far.
    """

    edges: list[Rows]
    max_distances: Array


def search_buckets(
    store: RowStore[Codes],
    rows: Rows,
    word_keys: Array,
    inputs: list[Rows],
    k: int,
    progress: Progress | None,
) -> Rows:
    """Return the (query_count, k) ascending hits of the queries, padded with `NO_HIT`.

    store, rows, word_keys: those of `KeyedCodes`.
    inputs: the items that are queries, and those that are targets unless they are the same.
    """
    kernels = import_kernel_module("search.bucket_kernel")
    items = np.concatenate(inputs)
    item_rows = rows[items]
    input_rows = np.split(item_rows, [len(inputs[0])])[: len(inputs)]
    hits = np.full((len(inputs[0]), k), NO_HIT)

    def create_job(tables: list[_Buckets]) -> Job[_Scan]:
        job_rows = [each[table.indices] for each, table in zip(input_rows, tables, strict=True)]
        max_distances = (hits[tables[0].indices, -1] >> INDEX_BITS).astype(np.int16)
        return np.concatenate(job_rows), _Scan([table.edges for table in tables], max_distances)

    width = store.take_rows(item_rows[:1]).shape[1]
    fields = np.flatnonzero(word_keys[inputs[-1]].any(axis=0)).tolist()
    rounds = _list_rounds(fields, width, len(items))
    word_bucket_size = max(_COMPARISONS_PER_FIELD // len(items), _MIN_WORD_BUCKET_SIZE)
    word_bucket_size = min(word_bucket_size, _MAX_WORD_BUCKET_SIZE * len(inputs))
    for round_index, (field, byte_indices) in enumerate(rounds):
        keys = store.select(partial(_read_hashes, byte_indices)).take_rows(item_rows)
        words = None if field is None else word_keys[items, field]
        buckets = _partition_items(keys, words, word_bucket_size)
        jobs = list(_iter_jobs(_split_inputs(buckets, inputs)))
        results = store.run_jobs(partial(_scan_buckets, k), jobs, create_job)
        for tables, (queries, job_hits) in zip(jobs, results, strict=True):
            targets = tables[-1].indices[job_hits & INDEX_MASK]
            kernels.merge_hits(
                0, tables[0].indices[queries], job_hits & ~INDEX_MASK | targets, hits
            )
        del results
        if progress:
            progress("searching", round_index + 1, len(rounds))
    return hits


def _list_rounds(fields: list[int], width: int, item_count: int) -> list[_Round]:
    """Return the rounds for `item_count` codes of `width` bytes."""
    rng = np.random.default_rng(0)
    bit_round_count = np.clip(_BIT_ROUND_BUDGET // item_count, _MIN_BIT_ROUNDS, _MAX_BIT_ROUNDS)
    # The first byte of a hash matters most, so no two rounds share it while there are others.
    hash_bytes = rng.integers(width, size=(bit_round_count + 1, _HASH_BYTES))
    hash_bytes[:, 0] = np.resize(rng.permutation(width), len(hash_bytes))
    word_bytes, *bit_round_bytes = hash_bytes  # the same for all fields, whose order has no effect
    return [
        *(_Round(field, word_bytes) for field in fields),
        *(_Round(None, indices) for indices in bit_round_bytes),
    ]


def _read_hashes(byte_indices: Rows, codes: Codes) -> Array:
    return codes.take(byte_indices, axis=1).view(">u4")[:, 0].astype(np.uint32)


def _partition_items(keys: Array, words: Array | None, word_bucket_size: int) -> _Buckets:
    """Return buckets of the items with similar `keys`, and with equal non-zero `words` if given."""
    if words is None:
        order = argsort_hashes(keys, _HASH_BITS)
        return _Buckets(order, np.r_[np.arange(0, len(order), _BIT_BUCKET_SIZE), len(order)])
    order = np.flatnonzero(words)
    order = order[argsort_hashes(keys[order], _HASH_BITS)]
    order = order[argsort_hashes(words[order], _HASH_BITS)]
    word_starts = np.flatnonzero(np.diff(words[order], prepend=np.uint32(0)))
    ranks = np.arange(len(order)) - word_starts.repeat(np.diff(word_starts, append=len(order)))
    return _Buckets(order, np.r_[np.flatnonzero(ranks % word_bucket_size == 0), len(order)])


def _split_inputs(buckets: _Buckets, inputs: list[Rows]) -> list[_Buckets]:
    """Return `buckets`, which are of all `inputs` in turn, for each input."""
    if len(inputs) == 1:
        return [buckets]
    query_count = len(inputs[0])
    is_query = buckets.indices < query_count
    query_edges = np.r_[0, is_query.cumsum()][buckets.edges]
    return [
        _Buckets(buckets.indices[is_query], query_edges),
        _Buckets(buckets.indices[~is_query] - query_count, buckets.edges - query_edges),
    ]


def _iter_jobs(tables: list[_Buckets]) -> Iterator[list[_Buckets]]:
    """Yield the same buckets of all `tables`, about `_CODES_PER_JOB` items at a time."""
    edges = np.sum([table.edges for table in tables], axis=0)
    starts = edges.searchsorted(np.arange(0, edges[-1], _CODES_PER_JOB))
    for start, stop in pairwise(np.union1d(starts, len(edges) - 1).tolist()):
        yield [table.select_buckets(start, stop) for table in tables]


def _scan_buckets(k: int, codes: Codes, scan: _Scan) -> tuple[Array, Rows]:
    """Return the int32 query of each new hit, and the hit. Both have the indices of this job."""
    kernels = import_kernel_module("search.bucket_kernel")
    width, chunk_bytes = codes.shape[1], kernels.CHUNK_BYTES
    if padding := -width % chunk_bytes:
        codes = np.pad(codes, [(0, 0), (0, padding)])
    query_codes, target_codes = codes[: scan.edges[0][-1]], codes[len(codes) - scan.edges[-1][-1] :]
    queries = kernels.HashTable(query_codes.reshape(-1, chunk_bytes), scan.edges[0])
    targets = kernels.HashTable(target_codes.reshape(-1, chunk_bytes), scan.edges[-1])
    bounds = scan.max_distances.astype(np.int64)[:, None] << INDEX_BITS | INDEX_MASK
    hits = bounds.repeat(k, axis=1)
    tile = np.empty((kernels.TILE_SIZE, chunk_bytes), np.uint8)
    kernels.scan_buckets(chunk_bytes, width, queries, targets, tile, hits)
    positions = np.flatnonzero(hits < bounds)
    return (positions // k).astype(np.int32), hits.take(positions)
