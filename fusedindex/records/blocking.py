"""Blocking: the candidate pairs of records, found by their rare words and by their codes.

Pairs of the nodes of `DistinctRecords` are keys from `pack_pairs`, which take half the memory.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fusedindex.matching.constraints import EMPTY_KEY, NO_GROUP, Constraints
from fusedindex.matching.pairs import pack_pairs, unpack_pairs
from fusedindex.records.batches import RecordBatch
from fusedindex.records.code_search import Block, KeyedCodes, find_nearest_pairs, is_bucketed
from fusedindex.records.distinct import DistinctRecords
from fusedindex.records.kernels.words import IS_SKIPPED
from fusedindex.records.key_table import KeyTable, combine_keys
from fusedindex.records.node_reader import NodeReader
from fusedindex.records.row_store import RowStore
from fusedindex.records.sorting import mask_first_occurrences
from fusedindex.types import Array, Codes, Progress, Rows

# The number of nearest codes of each record.
_PAIR_BUDGET = 400_000
_MIN_CANDIDATES = 5
MAX_CANDIDATES = 12

_WINDOW_SIZE = 3  # the following records with which a record is paired, in a sorted column
_MAX_WORD_COUNT = (1 << 30) - 1
_MAX_BLOCK_SIZE = 1000  # records with one word; among more, the neighbours are chance
_MAX_RARE_BLOCK_SIZE = 30  # in a large table, whose other blocks are buckets of the code search


def find_candidates(
    reader: NodeReader, codes: RowStore[Codes], progress: Progress | None
) -> list[Rows]:
    """Return pairs by rare words, and of each ungrouped node with its nearest compatible nodes.

    codes: those of the rows.
    """
    records = reader.records
    k = int(np.clip(_PAIR_BUDGET / len(records), _MIN_CANDIDATES, MAX_CANDIDATES))
    hit_count = k if records.left_count else k + 1  # in one table, a record finds itself
    keys = compute_blocking_keys(reader)
    blocks = list_blocks(records.table_nodes, records.constraints)
    max_block_size = _MAX_RARE_BLOCK_SIZE if is_bucketed(records.table_nodes) else _MAX_BLOCK_SIZE
    word_pairs = find_word_pairs(records, keys, max_block_size)
    keyed_codes = KeyedCodes(codes, records.rows, keys.astype(np.uint32))
    del keys
    return word_pairs + find_nearest_pairs(keyed_codes, blocks, hit_count, progress)


def list_blocks(tables: list[Rows], constraints: Constraints) -> list[Block]:
    """Return blocks of the items of one or two `tables`, whose queries are not in a group yet.

    Within a block, every query is compatible with every target.
    """
    blocks = list(zip(tables, tables[::-1], strict=True))
    blocks = [(items[constraints.groups[items] == NO_GROUP], targets) for items, targets in blocks]
    for keys in constraints.equal_keys.T:
        blocks = [part for block in blocks for part in _split_by_key(block, keys)]
    if constraints.has_distinct_sources:
        blocks = [part for block in blocks for part in _split_by_source(block, constraints)]
    return [block for block in blocks if all(map(len, block))]


def _split_by_key(block: Block, keys: Rows) -> Iterator[Block]:
    """Yield the parts of `block` whose pairs have equal `keys`, or an empty one."""
    queries, targets = block
    if not (len(queries) and len(targets)):
        return
    is_empty_query = keys[queries] == EMPTY_KEY
    yield queries[is_empty_query], targets
    queries = queries[~is_empty_query]
    yield queries, targets[keys[targets] == EMPTY_KEY]

    queries, targets = (nodes[keys[nodes].argsort(kind="stable")] for nodes in (queries, targets))
    distinct_keys, query_starts = np.unique(np.asarray(keys[queries]), return_index=True)
    starts = keys[targets].searchsorted(distinct_keys, "left")
    stops = keys[targets].searchsorted(distinct_keys, "right")
    for nodes, start, stop in zip(np.split(queries, query_starts)[1:], starts, stops, strict=True):
        yield nodes, targets[start:stop]


def _split_by_source(block: Block, constraints: Constraints) -> Iterator[Block]:
    """Yield the parts of `block` whose pairs have two sources, by halving the set of sources."""
    query_keys, target_keys = (constraints.source_keys[nodes] for nodes in block)
    if not (len(query_keys) and len(target_keys)):
        return
    keys = np.union1d(query_keys, target_keys)
    if len(keys) == 1:
        if keys[0] == EMPTY_KEY:
            yield block
        return
    is_low_query, is_low_target = (
        each < keys[len(keys) // 2] for each in (query_keys, target_keys)
    )
    low_queries, high_queries = block[0][is_low_query], block[0][~is_low_query]
    low_targets, high_targets = block[1][is_low_target], block[1][~is_low_target]
    yield low_queries, high_targets
    yield high_queries, low_targets
    yield from _split_by_source((low_queries, low_targets), constraints)
    yield from _split_by_source((high_queries, high_targets), constraints)


def find_word_pairs(
    records: DistinctRecords, keys: Rows, max_block_size: int = _MAX_BLOCK_SIZE
) -> list[Rows]:
    """Return pairs that share one of their `keys`, if at most `max_block_size` records have it.

    The records with that word are sorted by their required values and by the rarest word of their
    other fields, and paired within a window: the sorted neighbourhood method (Hernández and Stolfo
    1995).
    """
    constraints = records.constraints
    blocks = []
    for field_keys in keys.T:
        nodes = np.flatnonzero(field_keys >> 32 >= _MAX_WORD_COUNT - max_block_size)
        ranked_keys = np.sort(keys[nodes], axis=1)
        is_rarest = field_keys[nodes] == ranked_keys[:, -1]
        other_keys = np.where(is_rarest, ranked_keys[:, keys.shape[1] - 2], ranked_keys[:, -1])
        nodes = nodes[np.lexsort((other_keys, *constraints.equal_keys[nodes].T, field_keys[nodes]))]
        sorted_keys = field_keys[nodes]
        for offset in range(1, _WINDOW_SIZE + 1):
            first, second = nodes[:-offset], nodes[offset:]
            is_pair = sorted_keys[:-offset] == sorted_keys[offset:]
            if records.left_count:
                is_pair &= (first < records.left_count) != (second < records.left_count)
            pairs = np.c_[first[is_pair], second[is_pair]]
            has_query = (constraints.groups[pairs] == NO_GROUP).any(axis=1)
            blocks.append(pack_pairs(pairs[has_query & constraints.is_compatible(pairs)]))
    return blocks


def compute_blocking_keys(reader: NodeReader) -> Rows:
    """Return (node_count, field_count): the rarity and hash of a cell's rarest repeated word."""
    return np.vstack(reader.map_nodes(partial(_compute_batch_keys, reader.repeated_words)))


def _compute_batch_keys(repeated_words: KeyTable, batch: RecordBatch, _: Array) -> Rows:
    cells = batch.parsed.cells
    words = cells.words
    indices = repeated_words.find_indices(combine_keys(words.keys, words.fields))
    usable = np.flatnonzero((indices >= 0) & (words.flags & IS_SKIPPED == 0))
    counts = repeated_words.values[indices[usable]].astype(np.int64)
    word_keys = np.zeros(len(indices) + 1, np.int64)
    word_keys[usable] = (_MAX_WORD_COUNT - counts) << 32 | words.keys[usable]
    keys = np.maximum.reduceat(word_keys, words.cell_offsets[:-1])
    return np.asarray(keys.reshape(cells.word_counts.shape) * cells.is_filled)


def merge_candidates(records: DistinctRecords, chunks: list[Rows]) -> Rows:
    """Return the distinct (n, 2) pairs of `chunks`, sorted, and in one table those of exact copies.

    `chunks` is emptied, to release its memory.
    """
    is_ungrouped = records.constraints.groups == NO_GROUP
    copied_nodes = np.flatnonzero(
        (records.copy_counts > 1) & is_ungrouped & (records.left_count == 0)
    )
    keys = np.concatenate([pack_pairs(np.c_[copied_nodes, copied_nodes]), *chunks])
    chunks.clear()
    keys.sort()
    keys = keys[mask_first_occurrences(keys)]
    return unpack_pairs(keys)
