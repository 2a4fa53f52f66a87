"""From scored pairs of records to links or groups, which include the records' exact copies."""

import warnings
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusedindex.errors import PACKAGE_PREFIXES, LimitError
from fusedindex.limits import MAX_LINKS
from fusedindex.matching.clustering import cluster_items
from fusedindex.matching.constraints import NO_GROUP, ItemSets, join_sets
from fusedindex.matching.pairs import Id, pack_pairs, split_by_label, unpack_pairs
from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.candidates import REQUIRED_LOG_ODDS, ScoredPairs
from fusedindex.records.distinct import DistinctRecords
from fusedindex.records.estimates import PairCounts, count_clustered_pairs, count_selected_pairs
from fusedindex.records.grouping import score_groups
from fusedindex.types import Array, Floats, Rows

_EXPANSION_CHUNK_SIZE = 1 << 18  # pairs
_MAX_THRESHOLD = 1000.0  # log-odds, which only a label or a rule exceeds


class Matches(NamedTuple):
    """Sorted `(n, 2)` pairs of rows, the probability of each, and what is expected of them."""

    pairs: Rows
    probabilities: Floats
    counts: PairCounts

    def list_groups(self, ids: Array) -> list[list[Id]]:
        """Return the `ids` of each distinct first row, and of the rows that it is paired with."""
        bounds = np.flatnonzero(np.diff(self.pairs[:, 0], prepend=-1, append=-1))
        rows = np.insert(self.pairs[:, 1], bounds[:-1], self.pairs[bounds[:-1], 0])
        member_ids, group_bounds = ids[rows].tolist(), bounds + np.arange(len(bounds))
        return [member_ids[start:stop] for start, stop in pairwise(group_bounds.tolist())]


def match_all_pairs(scored: ScoredPairs, min_probability: float) -> Matches:
    """Return all the pairs above `min_probability`, with those of their exact copies."""
    scored = _add_required_pairs(scored)
    records = scored.records
    indices = np.flatnonzero(scored.log_odds > _to_threshold(min_probability))
    if records.constraints.can_conflict:
        # The likeliest links come first, and no later one may connect records in conflict.
        ranked_pairs = scored.pairs[indices[np.argsort(-scored.log_odds[indices], kind="stable")]]
        sets = [ItemSets.from_pairs(ranked_pairs)]
        clusters = join_sets(sets, records.constraints, ranked_pairs[:0])[scored.pairs[indices]]
        indices = indices[clusters[:, 0] == clusters[:, 1]]
    probabilities = to_probabilities(scored.log_odds[indices])
    rows, probabilities = expand_copies(scored.pairs[indices], probabilities, records.nodes)
    return Matches(rows, probabilities, count_selected_pairs(scored, probabilities))


def match_one_to_one(scored: ScoredPairs, min_probability: float) -> Matches:
    """Match each record at most once: by its label, or else greedily by probability."""
    scored = _add_required_pairs(scored)
    indices = np.flatnonzero(scored.log_odds > _to_threshold(min_probability))
    indices = indices[np.argsort(-scored.log_odds[indices], kind="stable")]
    pairs, probabilities = scored.pairs[indices], to_probabilities(scored.log_odds[indices])
    nodes = scored.records.nodes
    matches = [
        (first, second, 1.0)
        for first, second, label in scored.labelled_pairs.tolist()
        if label == 1
    ]
    candidate_rows = np.flatnonzero(np.isin(nodes, pairs))
    free_rows = np.setdiff1d(candidate_rows, [match[:2] for match in matches])[::-1]
    # By node, a stack of its unmatched copies with the first on top.
    unmatched: dict[int, list[int]] = {node: [] for node in pairs.ravel().tolist()}
    for row, node in zip(free_rows.tolist(), nodes[free_rows].tolist(), strict=True):
        unmatched[node].append(row)
    for (first, second), probability in zip(pairs.tolist(), probabilities.tolist(), strict=True):
        required_count = 2 if first == second else 1
        while unmatched[first] and len(unmatched[second]) >= required_count:
            matches.append((unmatched[first].pop(), unmatched[second].pop(), probability))
    table = np.array(matches).reshape(-1, 3)
    counts = count_selected_pairs(scored, table[:, 2], is_one_to_one=True)
    return _sort_matches(np.sort(table[:, :2].astype(np.int64)), table[:, 2], counts)


def _add_required_pairs(scored: ScoredPairs) -> ScoredPairs:
    """Return `scored` with all the pairs that a rule requires, whether candidates or not."""
    records = scored.records
    match_sets = records.constraints.list_match_sets()
    if not match_sets:
        return scored
    pairs = np.vstack([_list_set_pairs(sets, records) for sets in match_sets])
    keys = np.r_[
        pack_pairs(scored.pairs), pack_pairs(pairs[records.constraints.is_required(pairs)])
    ]
    keys, indices = np.unique(keys, return_index=True)  # selects a scored pair where there is one
    log_odds = np.r_[scored.log_odds, REQUIRED_LOG_ODDS].take(indices, mode="clip")
    return scored._replace(pairs=unpack_pairs(keys), log_odds=log_odds)


def _list_set_pairs(sets: ItemSets, records: DistinctRecords) -> Rows:
    """Return the pairs of nodes within each of `sets`: across two tables, or all within one."""
    is_left = sets.items < records.left_count
    positions = np.flatnonzero(is_left | (records.left_count == 0))
    stops = sets.indices.searchsorted(sets.indices[positions], "right")
    if records.left_count:  # a set's left nodes come first
        right_counts = np.r_[0, np.cumsum(~is_left)]
        starts = stops - (right_counts[stops] - right_counts[positions])
    else:
        starts = positions + (records.copy_counts[sets.items] == 1)
    counts = stops - starts
    if counts.sum() > MAX_LINKS:
        raise LimitError(
            f"match_on requires {counts.sum():,} links, but the limit is {MAX_LINKS:,}: it needs a "
            "column that identifies an entity"
        )
    partners = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
    return np.asarray(sets.items[np.c_[positions.repeat(counts), partners]])


def match_by_clustering(scored: ScoredPairs, min_probability: float) -> Matches:
    """Pair each group's first row with each other row, at the probability that it belongs there.

    Labels come first, then the groups that exist already, then `match_on`, and then the scores.
    """
    records, threshold = scored.records, _to_threshold(min_probability)
    constraints = records.constraints
    matches, non_matches = (records.nodes[pairs] for pairs in split_by_label(scored.labelled_pairs))
    set_lists = [
        ItemSets.from_pairs(unpack_pairs(np.sort(pack_pairs(matches)))),
        ItemSets.from_keys(constraints.groups),
        *constraints.list_match_sets(),
    ]
    initial_clusters = join_sets(set_lists, constraints, non_matches)
    if rejected_count := np.count_nonzero(np.diff(initial_clusters[matches])):
        warnings.warn(
            "labelled matches that would join a labelled non-match were left out: "
            f"{rejected_count:,}",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    score_clusters = partial(score_groups, scored)
    clustering = cluster_items(
        initial_clusters, scored.pairs, scored.log_odds, non_matches, score_clusters, threshold
    )

    # Copies join their node's group, unless it has no other and is too blank to match even itself.
    is_self_pair = scored.pairs[:, 0] == scored.pairs[:, 1]
    copy_log_odds = np.full(len(records), -np.inf)
    copy_log_odds[scored.pairs[is_self_pair, 0]] = scored.log_odds[is_self_pair]
    copy_log_odds[(constraints.groups != NO_GROUP) | constraints.match_keys.any(axis=1)] = np.inf
    is_grouped = np.bincount(clustering.clusters)[clustering.clusters] > 1
    includes_copies = is_grouped | (copy_log_odds > threshold)
    counts, node_probabilities = count_clustered_pairs(
        scored, clustering, to_probabilities(copy_log_odds), includes_copies
    )

    rows = np.flatnonzero(includes_copies[records.nodes])
    groups = clustering.clusters[records.nodes[rows]]
    first_rows = np.full(len(records), len(records.nodes))
    np.minimum.at(first_rows, groups, rows)
    pairs = np.c_[first_rows[groups], rows][first_rows[groups] != rows]
    return _sort_matches(pairs, node_probabilities[records.nodes[pairs]].min(axis=1), counts)


@np.errstate(divide="ignore")
def _to_threshold(min_probability: float) -> float:
    log_odds = np.log(min_probability) - np.log1p(-min_probability)
    return float(np.clip(log_odds, -_MAX_THRESHOLD, _MAX_THRESHOLD))


def _sort_matches(pairs: Rows, probabilities: Floats, counts: PairCounts) -> Matches:
    order = pack_pairs(pairs).argsort()
    return Matches(pairs[order], probabilities[order], counts)


def expand_copies(pairs: Rows, probabilities: Floats, nodes: Rows) -> tuple[Rows, Floats]:
    """Return the sorted pairs of rows that `pairs` of nodes stand for, and their probabilities.

    nodes: the node of each row.
    """
    keys, probabilities = _list_copy_keys(pairs, probabilities, nodes)
    # The result may be large, so it is sorted with few temporary arrays.
    probabilities = probabilities[keys.argsort()]
    keys.sort()
    return unpack_pairs(keys), probabilities


def _list_copy_keys(pairs: Rows, probabilities: Floats, nodes: Rows) -> tuple[Rows, Floats]:
    """As `expand_copies`, but return unsorted keys. Temporary arrays hold one chunk."""
    members = nodes.argsort(kind="stable")
    copy_counts = np.bincount(nodes)
    member_starts = copy_counts.cumsum() - copy_counts
    product_sizes = copy_counts[pairs].prod(axis=1)
    is_self_pair = pairs[:, 0] == pairs[:, 1]
    link_counts = np.where(
        is_self_pair, (product_sizes - copy_counts[pairs[:, 0]]) // 2, product_sizes
    )
    if link_counts.sum() > MAX_LINKS:
        raise LimitError(
            f"{copy_counts[pairs].max():,} records are exact copies of each other, and all the "
            f"pairs pass the limit of {MAX_LINKS:,}: group that table's duplicates first"
        )
    keys = np.empty(link_counts.sum(), np.int64)
    key_count = 0
    product_starts = product_sizes.cumsum() - product_sizes
    total_size = int(product_sizes.sum())
    for start in range(0, total_size, _EXPANSION_CHUNK_SIZE):
        positions = np.arange(start, min(start + _EXPANSION_CHUNK_SIZE, total_size))
        sources = product_starts.searchsorted(positions, "right") - 1
        offsets = np.divmod(positions - product_starts[sources], copy_counts[pairs[sources, 1]])
        rows = members[member_starts[pairs[sources]] + np.column_stack(offsets)]
        chunk_keys = pack_pairs(rows[~is_self_pair[sources] | (rows[:, 0] < rows[:, 1])])
        keys[key_count : key_count + len(chunk_keys)] = chunk_keys
        key_count += len(chunk_keys)
    return keys, probabilities.repeat(link_counts)
