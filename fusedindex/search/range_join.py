"""The self-join of codes within a Hamming radius: the pairs, and non-transitive duplicate groups.

A small radius uses multi-index hashing. By the pigeonhole principle, two codes that differ in at
most r bits agree on one of any r + 1 disjoint sets of bits, so only codes that share such a
substring are compared. Otherwise each code is a radius query.

A pair key is the int64 `lower_row << 32 | higher_row`.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from fusedindex import limits, parallel
from fusedindex.errors import KernelError, LimitError
from fusedindex.search import loading
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore
from fusedindex.search.target import create_hit_limit_error
from fusedindex.types import Array, Bits, Codes, Distances, Rows

PAIRS_PER_CHUNK = 1 << 18
MAX_BLOCK_QUERIES = 4096
_INITIAL_BLOCK_QUERIES = 16
_MAX_BLOCK_CHUNKS = 4  # after a block with this many chunks of hits, the block size is halved
_SUFFIX_COUNT = 16  # of the codes: scanning a suffix skips the rows before the queries

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_CHUNK_SIZE = 1 << 14  # in codes
_COLLISION_SAMPLE_SIZE = 1 << 14
# The costs of multi-index hashing, in comparisons of the batched scan.
SORT_COST = 300  # per code and substring
COMPARISON_COST = 8  # per pair of codes in one bucket


def find_pairs(codes: Codes, radius: int, thread_count: int) -> tuple[Rows, Rows, Distances]:
    """Return the lower rows, higher rows and distances of all pairs within `radius`, sorted by row.

    Raises `LimitError` for more than `limits.MAX_HITS` pairs.
    """
    words = _to_words(codes)
    if _count_pairs(np.bincount(_find_first_copies(words))) > limits.MAX_HITS:
        raise create_hit_limit_error()
    key_chunks = [np.empty(0, np.int64)]
    pair_count = 0
    for keys in _iter_pair_keys(codes, radius, thread_count, np.zeros(len(codes), bool)):
        key_chunks.append(keys)
        pair_count += len(keys)
        if pair_count > limits.MAX_HITS:
            raise create_hit_limit_error()
    lower_rows, higher_rows = _unpack_pairs(np.concatenate(key_chunks))
    distances = np.empty(pair_count, np.int32)
    for start in range(0, pair_count, PAIRS_PER_CHUNK):
        chunk = slice(start, start + PAIRS_PER_CHUNK)
        differences = words.take(lower_rows[chunk], 0) ^ words.take(higher_rows[chunk], 0)
        distances[chunk] = np.bitwise_count(differences).sum(axis=1)
    return lower_rows, higher_rows, distances


def find_groups(codes: Codes, radius: int, thread_count: int) -> list[Rows]:
    """Return groups of ascending rows, each within `radius` of the first, its representative.

    In order of row, a code joins the first representative within `radius`, or else becomes one.
    """
    first_copies = _find_first_copies(_to_words(codes))
    distinct_rows = np.flatnonzero(first_copies == np.arange(len(codes)))
    is_assigned = np.zeros(len(distinct_rows), bool)
    distinct_codes = codes.take(distinct_rows, axis=0)
    key_chunks = _iter_pair_keys(distinct_codes, radius, thread_count, is_assigned)
    representatives = np.arange(len(codes))
    representatives[distinct_rows] = distinct_rows[_assign_representatives(key_chunks, is_assigned)]
    return _split_groups(representatives[first_copies])


def group_pairs(pairs: Rows, row_count: int) -> list[Rows]:
    """Return groups as `find_groups` does, from sorted (n, 2) `pairs` with the lower row first."""
    keys = _pack_pairs(pairs[:, 0], pairs[:, 1])
    return _split_groups(_assign_representatives([keys], np.zeros(row_count, bool)))


def _pack_pairs(first_rows: Rows, second_rows: Rows) -> Rows:
    return first_rows << 32 | second_rows


def _unpack_pairs(keys: Rows) -> tuple[Rows, Rows]:
    return keys >> 32, keys & 0xFFFFFFFF


def _count_pairs(group_sizes: Rows) -> int:
    return int((group_sizes * (group_sizes - 1) // 2).sum())


def _split_groups(representatives: Rows) -> list[Rows]:
    """Return the groups of two or more rows that have the same entry in `representatives`."""
    rows = np.flatnonzero(np.bincount(representatives)[representatives] > 1)
    labels, rows = _unpack_pairs(np.sort(_pack_pairs(representatives[rows], rows)))
    edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1)).tolist()
    return [rows[start:stop] for start, stop in pairwise(edges)]


def _assign_representatives(key_chunks: Iterable[Rows], is_assigned: Bits) -> Rows:
    """Return each row's representative, from the sorted pair keys in `key_chunks`.

    is_assigned: set in place, after each chunk, for the rows that have joined another's group.
    """
    representatives = np.arange(len(is_assigned))
    for keys in key_chunks:
        lower_rows, higher_rows = _unpack_pairs(keys)
        is_eligible = ~(is_assigned[lower_rows] | is_assigned[higher_rows])
        pairs = zip(
            lower_rows[is_eligible].tolist(), higher_rows[is_eligible].tolist(), strict=True
        )
        assignments: dict[int, int] = {}
        for lower_row, higher_row in pairs:
            if lower_row not in assignments:
                assignments.setdefault(higher_row, lower_row)
        assigned_rows = list(assignments)
        representatives[assigned_rows] = list(assignments.values())
        is_assigned[assigned_rows] = True
    return representatives


def _iter_pair_keys(
    codes: Codes, radius: int, thread_count: int, is_skipped: Bits
) -> Iterator[Rows]:
    """Yield the sorted keys of the pairs within `radius`, in chunks.

    A pair may be omitted once the caller has set its lower row in `is_skipped`.
    """
    code_count, width = codes.shape
    if loading.should_use_numba(width, code_count // 2, code_count):
        keys = _join_by_substrings(codes, radius, thread_count, max_pairs=limits.MAX_HITS // 4)
        if keys is not None:
            yield from np.split(keys, range(PAIRS_PER_CHUNK, len(keys), PAIRS_PER_CHUNK))
            return
    start = 0
    block_size = _INITIAL_BLOCK_QUERIES
    for scanner, first_row, stop in _iter_scanners(codes, thread_count):
        while start < stop:
            block_stop = min(start + block_size, stop)
            rows = start + np.flatnonzero(~is_skipped[start:block_stop])
            offsets, _, hit_rows = scanner.search_radius(codes.take(rows, axis=0), radius)
            query_rows = rows.repeat(np.diff(offsets))
            hit_rows = hit_rows + first_row
            yield np.sort(_pack_pairs(query_rows, hit_rows)[query_rows < hit_rows])
            start = block_stop
            if len(hit_rows) < _MAX_BLOCK_CHUNKS * PAIRS_PER_CHUNK:
                block_size = min(2 * block_size, MAX_BLOCK_QUERIES)
            else:
                block_size = max(1, block_size // 2)


def _iter_scanners(codes: Codes, thread_count: int) -> Iterator[tuple[Scanner, int, int]]:
    """Yield `(scanner, start, stop)`: a scanner of `codes[start:]` for the queries up to `stop`."""
    store = CodeStore.from_codes(codes).with_partition(thread_count, should_calibrate=False)
    if store.partition:
        yield Scanner([store], [None], thread_count), 0, len(codes)
        return
    step = max(MAX_BLOCK_QUERIES, -(-len(codes) // _SUFFIX_COUNT))
    for start in range(0, len(codes), step):
        suffix = CodeStore.from_codes(codes[start:])
        yield Scanner([suffix], [None], thread_count), start, min(start + step, len(codes))


def _join_by_substrings(
    codes: Codes, radius: int, thread_count: int, max_pairs: int
) -> Rows | None:
    """Return the sorted keys of the pairs within `radius`, by multi-index hashing.

    Return None if a scan is cheaper, there are more than `max_pairs`, or the kernel cannot load.
    """
    code_count, width = codes.shape
    substring_count = radius + 1
    cost_budget = code_count / 2 / substring_count - SORT_COST  # per code and substring
    if radius >= 8 * width or cost_budget <= 0:
        return None
    # Interleaved, because adjacent bits tend to come from one feature and to be correlated.
    mask_bits = np.arange(8 * width) % substring_count == np.arange(substring_count)[:, None]
    masks = _to_words(np.packbits(mask_bits, axis=1))
    words = _to_words(codes)
    if _estimate_comparison_cost(words, masks) > cost_budget:
        return None
    keys = np.empty(0, np.int64)
    for start in range(0, substring_count, thread_count):
        mask_batch = list(masks[start : start + thread_count])
        for rows, sizes in parallel.run_jobs(
            lambda mask: _build_buckets(words, mask), mask_batch, thread_count
        ):
            try:
                lower, higher = loading.import_numba_scan().join_buckets(
                    codes.take(rows, axis=0), sizes, radius, thread_count, max_pairs
                )
            except KernelError, LimitError:
                return None
            keys = np.concatenate([keys, _pack_pairs(rows[lower], rows[higher])])
            keys.sort()
            keys = keys[np.diff(keys, prepend=-1) != 0]
            if len(keys) > max_pairs:
                return None
    return keys


def _estimate_comparison_cost(words: Array, masks: Array) -> float:
    """Return the cost of comparing the codes in each bucket, per code and mask, from a sample."""
    rng = np.random.default_rng(0)
    sample = words[rng.choice(len(words), min(len(words), _COLLISION_SAMPLE_SIZE), replace=False)]
    sizes = np.concatenate([_build_buckets(sample, mask)[1] for mask in masks])
    collisions_per_mask = _count_pairs(sizes) / len(masks)
    return COMPARISON_COST * collisions_per_mask * len(words) / len(sample) ** 2


def _to_words(codes: Codes) -> Array:
    """Return `codes` as (code_count, word_count) uint64, padded with zeros."""
    if padding := -codes.shape[1] % 8:
        codes = np.pad(codes, ((0, 0), (0, padding)))
    return np.ascontiguousarray(codes).view(np.uint64)


def _build_buckets(words: Array, mask: Array) -> tuple[Rows, Rows]:
    """Hash the rows of `words` on the bits of `mask`, and return the buckets of two or more rows.

    Returns their rows, ordered by bucket and then by row, and their sizes. Codes that agree on
    those bits always share a bucket, and others rarely do.
    """
    row_mask = np.uint64((1 << len(words).bit_length()) - 1)
    keys = np.zeros(len(words), np.uint64)  # the hash in the high bits, and the row in the low bits
    for start in range(0, len(words), _HASH_CHUNK_SIZE):
        chunk = slice(start, start + _HASH_CHUNK_SIZE)
        hashes = keys[chunk]
        for column in np.flatnonzero(mask):
            hashes ^= words[chunk, column] & mask[column]
            hashes ^= hashes >> 32
            hashes *= HASH_MULTIPLIER
        hashes &= ~row_mask
        hashes |= np.arange(start, start + len(hashes), dtype=np.uint64)
    keys.sort()
    matches_previous = np.zeros(len(keys) + 1, bool)
    matches_previous[1:-1] = (keys[1:] ^ keys[:-1]) <= row_mask
    colliding = np.flatnonzero(matches_previous[:-1] | matches_previous[1:])
    sizes = np.diff(np.flatnonzero(~matches_previous[colliding]), append=len(colliding))
    return (keys[colliding] & row_mask).view(np.int64), sizes


def _find_first_copies(words: Array) -> Rows:
    """Return, for each row, itself or an earlier row with the same code.

    That is the first such row, except after a hash collision.
    """
    rows, sizes = _build_buckets(words, ~np.zeros(words.shape[1], np.uint64))
    first_rows = rows[np.cumsum(sizes) - sizes].repeat(sizes)
    is_copy = (words.take(rows, axis=0) == words.take(first_rows, axis=0)).all(axis=1)
    first_copies = np.arange(len(words))
    first_copies[rows[is_copy]] = first_rows[is_copy]
    return first_copies
