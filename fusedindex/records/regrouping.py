"""Extending the stored groups of an index by its new records and labels, at the cost of those."""

from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.items.snapshot import Snapshot
from fusedindex.jit.policy import START_COMPILER_SECONDS
from fusedindex.matching.constraints import EMPTY_KEY, NO_GROUP, Constraints, ItemSets, join_sets
from fusedindex.matching.pairs import split_by_label, unpack_pairs
from fusedindex.records.blocking import MAX_CANDIDATES, list_blocks
from fusedindex.records.candidates import ScoredPairs
from fusedindex.records.code_search import MIN_BUCKETED_CODES, KeyedCodes, find_nearest_pairs
from fusedindex.records.estimates import PairCounts
from fusedindex.records.kernels.words import split_words
from fusedindex.records.matches import match_by_clustering
from fusedindex.records.scorer import get_record_scorer
from fusedindex.records.stored_graph import create_stored_graph
from fusedindex.records.stored_groups import StoredGroups
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.search.loading import scan_policy
from fusedindex.types import Array, Bits, Progress, Rows

_MAX_NEW_SHARE = 0.1  # of the records; above it, the neighbours of the new ones are nearly all
_MAX_RARE_WORD_COUNT = 8  # occurrences in the whole index
_SCANNED_BYTES = 64  # of each code in a large index, where a fresh `link` is approximate too
_HASH_BITS = 32


class Neighborhood(NamedTuple):
    """The records that new ones may join, with all the members of their groups, and the new ones.

    positions: ascending, among the live rows of `snapshot`.
    constraints: those of `positions`, with their groups.
    """

    snapshot: Snapshot
    positions: Rows
    constraints: Constraints

    def score_candidates(self, threads: int, progress: Progress | None = None) -> ScoredPairs:
        snapshot = self.snapshot
        rows = snapshot.select_rows()[self.positions]
        graph = create_stored_graph(
            snapshot, rows, self.constraints, len(snapshot), threads, progress
        )
        return graph.score_candidates()


def find_contradicted_rows(groups: Rows, labelled_pairs: Rows) -> Rows:
    """Return the rows of the (n, 3) `labelled_pairs` that disagree with the rows' `groups`."""
    matches, non_matches = split_by_label(labelled_pairs)
    is_apart, is_together = np.diff(groups[matches]) != 0, np.diff(groups[non_matches]) == 0
    return np.vstack([matches[is_apart.ravel()], non_matches[is_together.ravel()]]).ravel()


def release_split_groups(
    groups: StoredGroups, constraints: Constraints, labelled_pairs: Rows
) -> StoredGroups:
    """Return `groups` without those that the labels do not allow to stay whole."""
    matches, non_matches = split_by_label(labelled_pairs)
    if not len(matches) and not len(non_matches):
        return groups
    sets = ItemSets.from_keys(groups.numbers)
    clusters = join_sets([ItemSets.from_pairs(matches), sets], constraints, non_matches)
    edges = sets.list_edges()
    split_numbers = groups.numbers[edges[clusters[edges[:, 0]] != clusters[edges[:, 1]], 0]]
    is_released = np.isin(groups.numbers, split_numbers)
    released = StoredGroups(
        np.where(is_released, NO_GROUP, groups.numbers),
        np.where(is_released, np.nan, groups.probabilities),
        groups.counts,
    )
    return released._replace(counts=groups.counts.scale_to(released.count_pairs()))


def prepare_neighborhood_scan(record_count: int) -> None:
    """Have the kernel of `find_neighborhood` compiled in a child process, on a cache miss."""
    if record_count >= MIN_BUCKETED_CODES:
        scan_policy.try_load(_SCANNED_BYTES, saved_seconds=START_COMPILER_SECONDS)


def find_neighborhood(
    snapshot: Snapshot, constraints: Constraints, labelled_pairs: Rows, threads: int
) -> Neighborhood:
    """Return the neighborhood of the ungrouped records. `constraints` are those of all."""
    groups = constraints.groups
    is_new = groups == NO_GROUP
    if is_new.mean() > _MAX_NEW_SHARE:
        return Neighborhood(snapshot, np.arange(len(groups)), constraints)

    rows = snapshot.select_rows()
    is_selected = is_new | _find_rare_word_sharers(snapshot, rows, is_new, threads)
    scanned_bytes = _SCANNED_BYTES if len(rows) >= MIN_BUCKETED_CODES else None
    blocks = list_blocks([np.arange(len(rows))], constraints)
    codes = KeyedCodes.from_codes(snapshot.read_codes(rows)[:, :scanned_bytes], threads)
    for keys in find_nearest_pairs(codes, blocks, MAX_CANDIDATES + 1):
        is_selected[unpack_pairs(keys)] = True
    for keys in constraints.match_keys.T:
        is_selected |= np.isin(keys, keys[is_new][keys[is_new] != EMPTY_KEY])
    is_selected[find_contradicted_rows(groups, labelled_pairs)] = True
    positions = np.flatnonzero(np.isin(groups, groups[is_selected]))
    return Neighborhood(snapshot, positions, constraints.take_items(positions))


def _find_rare_word_sharers(snapshot: Snapshot, rows: Rows, is_new: Bits, threads: int) -> Bits:
    """Return which of the live `rows` have a rare word of a new record, or one of equal hash."""
    quantizer = get_record_scorer(snapshot.trained_model).text_quantizer
    field_count = len(quantizer.description["fields"])

    def split_chunk(text: RecordText) -> tuple[Array, Rows]:
        words = split_words(text.text, len(text), field_count)
        return words.keys, np.diff(words.cell_offsets[::field_count])

    chunks = [
        chunk
        for segment in filter(len, snapshot.segments)
        for chunk in quantizer.dequantize_values(
            segment.stored_features[RECORD_FEATURE]
        ).iter_chunks()
    ]
    key_chunks, count_chunks = zip(*parallel.run_jobs(split_chunk, chunks, threads), strict=True)
    keys, word_counts = np.concatenate(key_chunks), np.concatenate(count_chunks)

    bit_count = min(len(keys).bit_length() + 1, _HASH_BITS)
    buckets = keys >> np.uint32(_HASH_BITS - bit_count)
    is_new_row = np.zeros(snapshot.row_count, bool)
    is_new_row[rows[is_new]] = True
    is_searched = np.zeros(1 << bit_count, bool)
    is_searched[buckets[is_new_row.repeat(word_counts)]] = True
    occurrences = np.flatnonzero(is_searched[buckets])
    counts = np.bincount(buckets[occurrences])[buckets[occurrences]]
    occurrences = occurrences[counts <= _MAX_RARE_WORD_COUNT]
    return np.isin(rows, word_counts.cumsum().searchsorted(occurrences, "right"))


def extend_groups(
    groups: StoredGroups, positions: Rows, scored: ScoredPairs, min_probability: float
) -> StoredGroups:
    """Return `groups` after clustering the `scored` pairs of the records at `positions`."""
    matches = match_by_clustering(scored, min_probability)
    before = groups._replace(numbers=groups.numbers[positions])
    after = StoredGroups.from_matches(matches, len(positions))
    oldest = after.find_oldest_rows()

    # A group keeps the number of its oldest record, so that few records are written.
    numbers, probabilities = groups.numbers.copy(), groups.probabilities.copy()
    is_new_group = before.numbers[oldest] == NO_GROUP
    new_numbers = groups.numbers.max() + 1 + oldest
    numbers[positions] = np.where(is_new_group, new_numbers, before.numbers[oldest])
    probabilities[positions] = np.fmin(probabilities[positions], after.probabilities)

    known_count = before.count_pairs()  # `matches` counts these pairs as certain
    old, new = groups.counts, matches.counts
    counts = PairCounts(
        old.found + new.found - known_count,
        old.correct + new.correct - known_count,
        old.missed + new.missed,
        old.doubtful + new.doubtful,
    )
    return StoredGroups(numbers, probabilities, counts)


def list_merged_rows(old: StoredGroups, new: StoredGroups) -> Rows:
    """Return (n, 2): the oldest row of each `old` group that was merged, and of its `new` group."""
    rows = np.flatnonzero(old.find_oldest_rows() == np.arange(len(old.numbers)))
    rows = rows[old.numbers[rows] != NO_GROUP]
    pairs = np.c_[rows, new.find_oldest_rows()[rows]]
    return np.asarray(pairs[pairs[:, 0] != pairs[:, 1]])
