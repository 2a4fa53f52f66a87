"""A ranking whose first hits do not depend on how many are requested, so that pages are disjoint.

More hits need more candidates, among which a better hit may turn up. So a ranking grows in stages.
Each has a fixed depth, and appends the best of its candidates that no earlier stage has ranked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.types import Array, Distances, Floats, Rows

NO_ROW = -1

_DEPTH_GROWTH = 10**0.5  # 10, 32, 100, 316, 1000


class Ranking(NamedTuple):
    """Arrays of `(n_queries, k)`, best first. A query with fewer hits has `NO_ROW` after them.

    scores: None in the order of `distances`.
    log_odds: of a match, or None unless they are calibrated.
    """

    rows: Rows
    distances: Distances
    scores: Floats | None = None
    log_odds: Floats | None = None

    def map_arrays(self, function: Callable[[Array], Array]) -> Ranking:
        return Ranking._make(None if array is None else function(array) for array in self)

    def take_columns(self, columns: Rows) -> Ranking:
        """Return the hits at each query's own `columns`."""
        indices = columns + self.rows.shape[1] * np.arange(len(columns))[:, None]
        return self.map_arrays(lambda array: array.take(indices))


def rank_in_stages(
    rank_stage: Callable[[int, int], Ranking],
    is_last_stage: Callable[[int], bool],
    k: int,
    first_depth: int = REFERENCE_K,
) -> Ranking:
    """Return the first `k` hits of the staged ranking.

    rank_stage: takes a depth and a count, and returns that many of the depth's best candidates.
    is_last_stage: whether no greater depth has other candidates than this one.
    """
    if k <= first_depth:
        return rank_stage(first_depth, k)
    depths = list_depths(is_last_stage, k, first_depth)
    counts = [*depths[:-1], k]
    ranking = rank_stage(depths[0], counts[0])
    for depth, count, previous_count in zip(depths[1:], counts[1:], counts, strict=False):
        if ranking.rows.shape[1] < previous_count or (ranking.rows[:, -1] == NO_ROW).all():
            break
        ranking = _append_new_hits(ranking, rank_stage(depth, count), count)
    return ranking


def list_depths(
    is_last_stage: Callable[[int], bool], k: int, first_depth: int = REFERENCE_K
) -> list[int]:
    """Return the depths of the stages that rank `k` hits."""
    depths = [first_depth]
    while depths[-1] < k and not is_last_stage(depths[-1]):
        depths.append(round(first_depth * _DEPTH_GROWTH ** len(depths)))
    return depths


def _append_new_hits(ranking: Ranking, best: Ranking, count: int) -> Ranking:
    """Return `ranking`, followed by the other hits of `best`, up to `count` hits a query."""
    merged = _concatenate_rankings([ranking, best], partial(np.concatenate, axis=1))
    rows = merged.rows
    rows[mark_repeats(rows)] = NO_ROW
    rows[ranking.rows[:, -1] == NO_ROW, ranking.rows.shape[1] :] = NO_ROW  # these have ended
    width = max(ranking.rows.shape[1], min(count, best.rows.shape[1]))
    merged = merged.take_columns(np.argsort(rows == NO_ROW, axis=1, kind="stable")[:, :width])
    if merged.scores is None:
        return merged
    # A hit that an earlier stage missed reports the score of the hit before it.
    return merged._replace(scores=np.minimum.accumulate(merged.scores, axis=1))


def mark_repeats(rows: Rows) -> Array:
    """Return which of the `(n_queries, n)` `rows` equal an earlier one of the same query."""
    # Integers that pack a row and its index sort many times faster than a stable `argsort`.
    index_bits = rows.size.bit_length()
    keys = rows.astype(np.int64, copy=False) << index_bits
    keys |= np.arange(rows.size).reshape(rows.shape)
    keys.sort()
    ascending = keys >> index_bits
    is_repeat = np.zeros(rows.shape, np.bool_)
    is_repeat.put(keys[:, 1:][ascending[:, 1:] == ascending[:, :-1]] & (1 << index_bits) - 1, True)
    return is_repeat


def stack_rankings(blocks: Sequence[Ranking]) -> Ranking:
    """Return the ranking of all the queries of `blocks`, as wide as the narrowest."""
    if len(blocks) == 1:
        return blocks[0]
    k = min(block.rows.shape[1] for block in blocks)
    return _concatenate_rankings(
        [block.map_arrays(lambda array: array[:, :k]) for block in blocks], np.vstack
    )


def _concatenate_rankings(
    rankings: Sequence[Ranking], stack: Callable[[Sequence[Array]], Array]
) -> Ranking:
    return Ranking._make(
        None if arrays[0] is None else stack(arrays) for arrays in zip(*rankings, strict=True)
    )
