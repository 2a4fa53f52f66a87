"""The kernel of approximate search, which scans only the cells whose centres are nearest.

The distance of a cell or a group is that between its centre and the query. A probe runs in stages,
each with a margin, a slack and a maximum distance. A stage opens the groups whose distance is
within the margin of the nearest group's. It then visits their cells, nearest first, while

    cell distance - mean distance of the hits' cells + VISIT_PENALTY * log(v / v0) <= slack,

where v counts the visits, and v0 those that it took to find any k codes. So a probe continues where
many cells are about equally near, and stops early where a few are much nearer than the rest. It
ends after the first stage whose maximum distance covers the k-th hit. Ties are not resolved by row.
"""

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.jit.intrinsics import allocate_on_stack, count_trailing_zeros, prefetch_bytes
from fusedindex.search.hamming import (
    ARGMIN_INDEX_BITS,
    VECTOR_LENGTH,
    compute_distance,
    find_minimum,
    store_distances,
)
from fusedindex.search.kernels import find_candidates, get_row, mask_flags, replace_root
from fusedindex.search.target import (
    DISTANCE_BITS,
    EMPTY_KEY,
    MAX_FANOUT,
    PROBE_SCALE,
    ROW_BITS,
    ScanTarget,
)
from fusedindex.types import Array, Codes, Rows

VISIT_PENALTY = 6
_MAX_OPEN_CELLS = 1 << ARGMIN_INDEX_BITS  # in all open groups, including padding
_MAX_VISITS = 2048
_GROUP_CAPACITY = MAX_FANOUT + VECTOR_LENGTH  # of an array with one entry per group, and padding
_EXCLUDED = 2**15 - 1  # the distance of padding, of an open group and of a queued cell
_PREFETCHED_CELLS = 4  # the number of cells that are queued ahead of their visit
_PREFETCH_BYTES = 4096  # of each cell
_BOUND_CHECK_INTERVAL = 16 * VECTOR_LENGTH  # in codes of a cell

# Until the hits are final, a key is
# `distance << _DISTANCE_SHIFT | cell_distance << _POSITION_BITS | position`.
_POSITION_BITS = 31
_DISTANCE_SHIFT = _POSITION_BITS + DISTANCE_BITS
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_DISTANCE_MASK = (1 << DISTANCE_BITS) - 1
_EMPTY_PROBE_KEY = EMPTY_KEY >> ROW_BITS << _DISTANCE_SHIFT


@inline
def _store_centre_distances(
    width: int, centres: Codes, start: int, stop: int,
    queries: Codes, query: int, distances: Array, offset: int,
) -> int:  # fmt: skip
    """Write the distances of `centres[start:stop]` to `distances[offset:]`.

    They are padded to whole vectors. Returns the index after the padding.
    """
    done = 0
    while start + done < stop and start + done + VECTOR_LENGTH <= len(centres):
        store_distances(width, centres, start + done, queries, query, distances, offset + done)
        done += VECTOR_LENGTH
    for index in range(done, stop - start):
        distances[offset + index] = compute_distance(width, centres, start + index, queries, query)
    padded_count = stop - start + (start - stop) % VECTOR_LENGTH
    for index in range(stop - start, padded_count):
        distances[offset + index] = _EXCLUDED
    return offset + padded_count


@inline
def _find_nearest(distances: Array, start: int, stop: int) -> tuple[int, int]:
    """Return the index, relative to `start`, and the value of `min(distances[start:stop])`."""
    key = find_minimum(distances, start, stop)
    return (key & (1 << ARGMIN_INDEX_BITS) - 1) - start, key >> ARGMIN_INDEX_BITS


@inline
def _visit_cell(
    width: int, target: ScanTarget, cell: int, queries: Codes, query: int, heaps: Rows
) -> int:
    """Record the hits in `cell`, and return the change in the sum of the hits' cell distances."""
    start = target.cell_starts[cell]
    stop = target.cell_starts[cell + 1]
    sum_change = 0
    cell_distance = compute_distance(width, target.cell_centres, cell, queries, query)
    radius = (heaps[query, 0] >> _DISTANCE_SHIFT) - 1
    for first in range(start, stop, VECTOR_LENGTH):
        # A large cell may consist of copies of its centre, which the triangle inequality skips.
        if (first - start + VECTOR_LENGTH) % _BOUND_CHECK_INTERVAL == 0:
            cell_radius = compute_distance(width, target.codes, first, target.cell_centres, cell)
            if cell_distance - cell_radius > radius:
                break
        if (stop - first) * width > _PREFETCH_BYTES:
            prefetch_bytes(target.codes, first * width + _PREFETCH_BYTES, VECTOR_LENGTH * width)
        flags = find_candidates(width, target, first, queries, query, radius)
        flags = mask_flags(target, first, stop, flags)
        while flags:
            position = first + count_trailing_zeros(flags)
            flags &= flags - 1
            distance = compute_distance(width, target.codes, position, queries, query)
            if distance <= radius:
                sum_change += cell_distance - (heaps[query, 0] >> _POSITION_BITS & _DISTANCE_MASK)
                key = distance << _DISTANCE_SHIFT | cell_distance << _POSITION_BITS | position
                replace_root(heaps, query, key)
                radius = (heaps[query, 0] >> _DISTANCE_SHIFT) - 1
    return sum_change


@inline
def _prefetch_cell(width: int, target: ScanTarget, cell: int) -> None:
    start = target.cell_starts[cell]
    code_count = target.cell_starts[cell + 1] - start
    prefetch_bytes(target.codes, start * width, min(code_count * width, _PREFETCH_BYTES))


@inline
def _finalize_keys(target: ScanTarget, heaps: Rows, query: int) -> None:
    """Convert `heaps[query]` to keys with rows, whose lookup is deferred as it misses the cache."""
    for index in range(heaps.shape[1]):
        row = get_row(target, heaps[query, index] & _POSITION_MASK)
        heaps[query, index] = heaps[query, index] >> _DISTANCE_SHIFT << ROW_BITS | row


@kernel
def probe_cells(
    width: int, target: ScanTarget, queries: Codes, heaps: Rows, stages: Array, max_visits: int
) -> None:
    """Write each query's keys to `heaps`, the largest first.

    heaps: (query_count, k) int64. A query's keys are all EMPTY_KEY if no stage accepts its hits, or
        if it needs more than `max_visits` cells.
    stages: (stage_count, 3) float64, the margin, the slack and the maximum distance.
    """
    group_distances = allocate_on_stack(_GROUP_CAPACITY)
    cell_distances = allocate_on_stack(_MAX_OPEN_CELLS)
    # Each open group has a slot in these arrays. A cell is identified by its index in its group.
    open_groups = allocate_on_stack(_GROUP_CAPACITY)
    slot_edges = allocate_on_stack(_GROUP_CAPACITY)  # its range of `cell_distances`, in vectors
    next_cells = allocate_on_stack(_GROUP_CAPACITY)  # its nearest cell that is not queued
    next_distances = allocate_on_stack(_GROUP_CAPACITY)  # the distance of that cell
    queued_groups = allocate_on_stack(_MAX_VISITS)
    queued_cells = allocate_on_stack(_MAX_VISITS)

    k = heaps.shape[1]
    unit = np.sqrt(PROBE_SCALE * width)
    inverse_k = 1 / k
    max_visits = min(max_visits, _MAX_VISITS)
    for query in range(len(queries)):
        for index in range(k):
            heaps[query, index] = _EMPTY_PROBE_KEY
        centres = target.group_centres
        groups_end = _store_centre_distances(
            width, centres, 0, len(centres), queries, query, group_distances, 0
        )
        group, group_distance = _find_nearest(group_distances, 0, groups_end)
        min_group_distance = group_distance
        open_count = queued_count = visited_count = 0
        cell_distance_sum = 0  # over the hits
        slot_edges[0] = 0
        penalty = 0.0
        is_accepted = False
        is_within_limits = True
        for stage in range(len(stages)):
            # Open the groups within the margin.
            while (
                is_within_limits and group_distance <= min_group_distance + unit * stages[stage, 0]
            ):
                first_cell = target.group_starts[group]
                end_cell = target.group_starts[group + 1]
                start = VECTOR_LENGTH * slot_edges[open_count]
                is_within_limits = start + end_cell - first_cell + VECTOR_LENGTH < _MAX_OPEN_CELLS
                if is_within_limits:
                    padding = VECTOR_LENGTH * (open_count % VECTOR_LENGTH == 0)
                    for index in range(open_count, open_count + padding):
                        next_distances[index] = _EXCLUDED
                    group_distances[group] = _EXCLUDED
                    open_groups[open_count] = group
                    group, group_distance = _find_nearest(group_distances, 0, groups_end)
                    stop = _store_centre_distances(
                        width, target.cell_centres, first_cell, end_cell,
                        queries, query, cell_distances, start,
                    )  # fmt: skip
                    slot_edges[open_count + 1] = stop // VECTOR_LENGTH
                    nearest_cell = _find_nearest(cell_distances, start, stop)
                    next_cells[open_count], next_distances[open_count] = nearest_cell
                    open_count += 1

            # Queue and visit the cells within the slack, unless all k hits are at distance 0.
            while is_within_limits and heaps[query, 0] >> _DISTANCE_SHIFT:
                slot, cell_distance = _find_nearest(next_distances, 0, open_count)
                is_heap_full = heaps[query, 0] < _EMPTY_PROBE_KEY
                next_penalty = penalty + is_heap_full * VISIT_PENALTY / (queued_count + 1)
                excess_distance = cell_distance - cell_distance_sum * inverse_k
                is_near = excess_distance <= unit * (stages[stage, 1] - next_penalty)
                should_queue = (cell_distance < _EXCLUDED) & (is_near | (not is_heap_full))
                is_within_limits = not should_queue or queued_count < max_visits
                if should_queue and is_within_limits:
                    cell_index = next_cells[slot]
                    start = VECTOR_LENGTH * slot_edges[slot]
                    stop = VECTOR_LENGTH * slot_edges[slot + 1]
                    queued_groups[queued_count] = open_groups[slot]
                    queued_cells[queued_count] = cell_index
                    queued_count += 1
                    penalty = next_penalty
                    cell = target.group_starts[open_groups[slot]] + cell_index
                    _prefetch_cell(width, target, cell)
                    cell_distances[start + cell_index] = _EXCLUDED
                    nearest_cell = _find_nearest(cell_distances, start, stop)
                    next_cells[slot], next_distances[slot] = nearest_cell
                elif visited_count == queued_count:
                    break
                backlog = queued_count - visited_count
                if not should_queue or backlog > min(visited_count, _PREFETCHED_CELLS):
                    first_cell = target.group_starts[queued_groups[visited_count]]
                    cell = first_cell + queued_cells[visited_count]
                    cell_distance_sum += _visit_cell(width, target, cell, queries, query, heaps)
                    visited_count += 1

            kth_distance = heaps[query, 0] >> _DISTANCE_SHIFT
            is_accepted = is_within_limits & (kth_distance <= stages[stage, 2])
            if is_accepted:
                break

        if is_accepted:
            _finalize_keys(target, heaps, query)
        else:
            for index in range(k):
                heaps[query, index] = EMPTY_KEY
