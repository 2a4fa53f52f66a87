"""Ranking at a given recall by any score, for which the code only proposes candidates.

A query's candidates grow until multiplying their number changes almost none of its hits. Nothing is
calibrated, so this holds alike for any filter, segments and size of the index.

The argument: a further true hit comes later among the candidates than all k known ones with a
probability of about 1 / k. If the fraction of hits beyond c candidates falls as c ** -0.5 or
faster, then m times as many candidates miss at most m ** -0.5 / k of the hits.
"""

import math
import sys
from collections.abc import Callable

import numpy as np

from fusedindex.items.paging import NO_ROW, Ranking, list_depths, mark_repeats, rank_in_stages
from fusedindex.items.signals import Queries
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.search.recall import MAX_RECALL

_CANDIDATE_GROWTH = 2.5  # from one depth to the next
_TAIL_EXPONENT = 0.5
_CHANGED_HIT_SHARE = 0.5  # of the misses that `recall` allows

type DepthRanker = Callable[[Queries, int, int], Ranking]
"""Takes queries, a depth and a count, and returns that many of the depth's best candidates."""


def rank_at_recall(
    rank_depth: DepthRanker,
    is_last_stage: Callable[[int], bool],
    queries: Queries,
    k: int,
    recall: float,
) -> Ranking:
    """Return the first `k` hits of the staged ranking of `queries`. See `rank_in_stages`."""
    all_depths = list_depths(is_last_stage, sys.maxsize)
    if recall > MAX_RECALL:
        return rank_depth(queries, all_depths[-1], k)
    candidate_factor = (REFERENCE_K * (1 - recall)) ** (-1 / _TAIL_EXPONENT)
    step_count = max(1, math.ceil(math.log(candidate_factor, _CANDIDATE_GROWTH)))

    def rank_stage(depth: int, count: int) -> Ranking:
        depths = all_depths[all_depths.index(depth) :]
        if len(depths) <= step_count + 1:
            return rank_depth(queries, depths[-1], count)
        max_changes = int(_CHANGED_HIT_SHARE * (1 - recall) * depth)
        ranking = _rank_until_stable(rank_depth, queries, depths, step_count, max_changes)
        return ranking.map_arrays(lambda array: array[:, :count])

    return rank_in_stages(rank_stage, is_last_stage, k)


def _rank_until_stable(
    rank_depth: DepthRanker, queries: Queries, depths: list[int], step_count: int, max_changes: int
) -> Ranking:
    """Return `depths[0]` hits of each query, from the first of `depths` at which they are stable.

    They are if at most `max_changes` of them were no hits `step_count` depths earlier.
    """
    count = depths[0]
    result = rank_depth(queries, count, count)
    history = [result.rows.copy()]
    pending = np.arange(len(queries.codes))
    for depth in depths[1:]:
        ranking = rank_depth(queries.take_rows(pending), depth, count)
        for array, new_array in zip(result, ranking, strict=True):
            if array is not None and new_array is not None:
                array[pending] = new_array
        history.append(result.rows.copy())
        if len(history) > step_count:
            earlier_rows = history[-1 - step_count][pending]
            is_old = mark_repeats(np.hstack([earlier_rows, ranking.rows]))[:, count:]
            change_counts = np.count_nonzero(~is_old & (ranking.rows != NO_ROW), axis=1)
            pending = pending[change_counts > max_changes]
        if not len(pending):
            break
    return result
