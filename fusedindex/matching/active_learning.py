"""Selecting the pairs of stored items whose labels would be the most informative."""

import numpy as np

from fusedindex.items.queries import RowScanner
from fusedindex.items.snapshot import Snapshot
from fusedindex.matching.duplicates import create_duplicate_finder, score_candidate_pairs
from fusedindex.matching.pairs import unpack_pairs
from fusedindex.types import Bits, Rows

# The items among whose hits the pairs are selected.
_MIN_QUERY_COUNT = 1000
_QUERIES_PER_PAIR = 4
_MIN_HITS_PER_QUERY = 5
_RANK_OFFSET_DIVISOR = 20  # of the query count; the offset evens out the sampling of the top ranks


def select_pairs_to_label(
    snapshot: Snapshot, scanner: RowScanner, count: int, threads: int
) -> list[tuple[int | str, int | str]]:
    """Return the ids of up to `count` pairs whose label does not follow from the label store.

    With a calibrated scorer they are those whose probability is nearest to one half. Otherwise they
    are sampled along the ranking, most densely at its top, to find where the matches end.
    """
    from fusedindex.matching.query_selection import QuerySelector  # imports SciPy

    rows = snapshot.select_rows()
    stored_pair_count = len(snapshot.label_store.pairs) if snapshot.label_store else 0
    rng = np.random.default_rng([snapshot.seed, stored_pair_count])
    labelled_pairs = snapshot.get_labelled_pairs(rows)

    query_count = max(_MIN_QUERY_COUNT, _QUERIES_PER_PAIR * count)
    query_rows = rng.permutation(rows[~_has_class_label(snapshot, rows)])[:query_count]
    k = _MIN_HITS_PER_QUERY + 2 * (count + len(labelled_pairs)) // max(len(query_rows), 1)
    keys, scores = score_candidate_pairs(snapshot, scanner, rows, query_rows, k, threads)
    pairs = unpack_pairs(keys)
    finder = create_duplicate_finder(snapshot, None, lambda *_: scanner, threads)
    selector = QuerySelector(finder.read_constraints(), np.ones_like(rows), core_pairs=pairs[:0])
    is_undetermined = selector.is_undetermined(pairs, labelled_pairs)
    pairs, scores = pairs[is_undetermined], scores[is_undetermined]

    if snapshot.keeps_features and snapshot.scorer.is_calibrated:
        costs = np.abs(scores)
    else:
        ranks = np.argsort(np.argsort(-scores, kind="stable"))
        rank_offset = len(query_rows) / _RANK_OFFSET_DIVISOR
        costs = rng.random(len(ranks)) * (ranks + rank_offset)
    first, second = rows[
        pairs[selector.select_disjoint_batch(pairs, costs, labelled_pairs, count)]
    ].T
    return list(
        zip(snapshot.read_ids(first).tolist(), snapshot.read_ids(second).tolist(), strict=True)
    )


def _has_class_label(snapshot: Snapshot, rows: Rows) -> Bits:
    has_label = np.zeros(len(rows), bool)
    label_store = snapshot.label_store
    if label_store and len(label_store.labels):
        positions = label_store.find_positions(snapshot.read_ids(rows))[label_store.labels[:, 0]]
        has_label[positions[positions >= 0]] = True
    return has_label
