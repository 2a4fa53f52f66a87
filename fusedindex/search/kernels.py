"""The kernels of exact search. They release the GIL, allocate nothing and check no bounds.

heaps: (query_count, k) int64. Each row is a max-heap of a query's smallest keys, so a new hit's key
    must be less than the root, `heaps[query, 0]`.
output: int64, and empty except in a radius search. There `heaps` is constant and the hits go to
    `output[1:]`. `output[0]` counts them, including those that did not fit.
flags: a bit for each code from the position `start`.
"""

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.jit.intrinsics import count_trailing_zeros, prefetch_bytes
from fusedindex.search.bit_planes import (
    FLAGS_ROW,
    WORDS_PER_PLANE,
    match_tile,
    select_planes,
    slice_tile,
)
from fusedindex.search.hamming import VECTOR_LENGTH, compute_distance, load_bits, match_radius
from fusedindex.search.target import EMPTY_KEY, KEY_BITS, ROW_BITS, ROW_MASK, TILE_SIZE, ScanTarget
from fusedindex.types import Array, Codes, Distances, Rows

SLICING_COST = 6  # of one tile, in plain scans of it
_BOUND_CHECK_INTERVAL = 4 * VECTOR_LENGTH  # in codes of a cell
_PREFETCH_DISTANCE_BYTES = 4096
_CELL_PREFETCH_DISTANCE_BYTES = 1024
_HEAP_ARITY = 4  # halves the chain of dependent loads of a binary heap


@inline
def get_row(target: ScanTarget, position: int) -> int:
    return target.first_row + (target.rows[position] if len(target.rows) else position)


@inline
def _get_radius(heaps: Rows, query: int, min_row: int) -> int:
    """Return the largest distance at which a row of at least `min_row` can still be a hit."""
    return int(heaps[query, 0] - 1 - min_row >> ROW_BITS)


@inline
def _get_radius_from(target: ScanTarget, position: int, heaps: Rows, query: int) -> int:
    """Return the largest distance at which a code at or after `position` can still be a hit."""
    min_row = target.first_row if len(target.cell_radii) else get_row(target, position)
    return _get_radius(heaps, query, min_row)


@inline
def replace_root(heaps: Rows, query: int, key: int) -> None:
    """Replace the largest key in `heaps[query]` by `key`, and sift it down."""
    parent = 0
    child = 1
    last_index = heaps.shape[1] - 1
    # Unsigned indices avoid numba's code for negative ones.
    while child <= last_index:
        first_child = child
        max_key = heaps[query, np.uint64(child)]
        for offset in range(1, _HEAP_ARITY):
            sibling = min(first_child + offset, last_index)
            sibling_key = heaps[query, np.uint64(sibling)]
            child = sibling if sibling_key > max_key else child
            max_key = max(sibling_key, max_key)
        if max_key <= key:
            break
        heaps[query, np.uint64(parent)] = max_key
        parent = child
        child = _HEAP_ARITY * child + 1
    heaps[query, np.uint64(parent)] = key


@inline
def mask_flags(target: ScanTarget, start: int, stop: int, flags: int) -> int:
    """Return `flags` without the positions from `stop`, and those that `target` does not allow."""
    if stop - start < 64:
        flags &= (1 << stop - start) - 1
    return flags & load_bits(target.allowed_bitmap, start) if len(target.allowed_bitmap) else flags


@inline
def find_candidates(
    width: int, target: ScanTarget, start: int, queries: Codes, query: int, radius: int
) -> int:
    """Return the flags of those of VECTOR_LENGTH codes from `start` that may be within `radius`."""
    if start + VECTOR_LENGTH > len(target.codes):
        return (1 << VECTOR_LENGTH) - 1
    return int(match_radius(width, target.codes, start, queries, query, radius))


@inline
def _record_hits(
    width: int, target: ScanTarget, start: int, stop: int, flags: int,
    queries: Codes, query: int, heaps: Rows, output: Rows,
) -> None:  # fmt: skip
    """Record the hits among the codes that `flags` marks between `start` and `stop`."""
    flags = mask_flags(target, start, stop, flags)
    while flags:
        position = start + count_trailing_zeros(flags)
        flags &= flags - 1
        key = compute_distance(width, target.codes, position, queries, query) << ROW_BITS
        # The row lookup may miss the CPU cache, so the distance is tested first.
        if key < heaps[query, 0] and (key := key + get_row(target, position)) < heaps[query, 0]:
            if len(output):
                output[0] += 1
                if output[0] < len(output):
                    output[output[0]] = query << KEY_BITS | key
            else:
                replace_root(heaps, query, key)


@inline
def _scan_codes(
    width: int, target: ScanTarget, start: int, stop: int,
    queries: Codes, query: int, heaps: Rows, output: Rows,
) -> None:  # fmt: skip
    """Record one query's hits between `start` and `stop`, by a plain scan without bit planes."""
    radius = _get_radius_from(target, start, heaps, query)
    prefetch_distance = (
        _CELL_PREFETCH_DISTANCE_BYTES if len(target.cell_radii) else _PREFETCH_DISTANCE_BYTES
    )
    vector_bytes = VECTOR_LENGTH * width
    for position in range(start, stop, VECTOR_LENGTH):
        if vector_bytes <= prefetch_distance:
            prefetch_bytes(target.codes, position * width + prefetch_distance, vector_bytes)
        flags = find_candidates(width, target, position, queries, query, radius)
        if flags:
            _record_hits(width, target, position, stop, flags, queries, query, heaps, output)
            radius = _get_radius_from(target, position, heaps, query)


@inline
def _can_contain_hit(
    width: int, target: ScanTarget, cell: int, position: int, cell_distance: int,
    heaps: Rows, query: int,
) -> bool:  # fmt: skip
    """Return whether `cell` can contain a hit at or after `position`, by the triangle inequality.

    cell_distance: between the query and the cell's centre.
    """
    if cell_distance - target.cell_radii[cell] > _get_radius(heaps, query, target.first_row):
        return False
    remaining_radius = compute_distance(width, target.codes, position, target.cell_centres, cell)
    # Copies of the centre are last, ordered by row: if one loses a tie, so do the rest.
    min_row = target.first_row if remaining_radius else get_row(target, position)
    return bool(cell_distance - remaining_radius <= _get_radius(heaps, query, min_row))


@inline
def _scan_cell(
    width: int, target: ScanTarget, cell: int, start: int, stop: int, cell_distance: int,
    queries: Codes, query: int, heaps: Rows, output: Rows,
) -> int:  # fmt: skip
    """Scan `cell` from `start` to `stop` while it can contain a hit. Return the code count read."""
    position = start
    while position < stop and _can_contain_hit(
        width, target, cell, position, cell_distance, heaps, query
    ):
        end = min(position + _BOUND_CHECK_INTERVAL, stop)
        _scan_codes(width, target, position, end, queries, query, heaps, output)
        position = end
    return position - start


@kernel
def scan_range(
    width: int, target: ScanTarget, start: int, stop: int,
    queries: Codes, heaps: Rows, output: Rows, planes: Array, selections: Array,
) -> None:  # fmt: skip
    """Record all queries' hits from the position `start`, a multiple of TILE_SIZE, to `stop`.

    planes, selections: from `allocate_workspace`. Unless `target.tiles` is cached, a tile is sliced
    once the cost of the previous queries predicts a saving, and never if `selections` is empty.
    """
    for query in range(len(selections)):
        select_planes(width, queries, query, selections)
    first_cell = end_cell = 0  # the range of cells that overlap the tile
    for tile_start in range(start, stop, TILE_SIZE):
        tile_stop = min(tile_start + TILE_SIZE, stop)
        if len(target.cell_radii):
            while target.cell_starts[first_cell + 1] <= tile_start:
                first_cell += 1
            while target.cell_starts[end_cell] < tile_stop:
                end_cell += 1
        scanned_count = 0
        is_sliced = len(target.tiles) > 0
        tile_planes = target.tiles[tile_start // TILE_SIZE] if is_sliced else planes
        for query in range(len(queries)):
            if not is_sliced and len(selections) and scanned_count >= TILE_SIZE:
                remaining_queries = len(queries) - query
                is_sliced = scanned_count * remaining_queries > SLICING_COST * TILE_SIZE * query
                if is_sliced:
                    slice_tile(width, target.codes, tile_start, tile_stop, planes)

            # Scan without planes, or else determine whether the tile can contain a hit.
            use_planes = is_sliced and heaps[query, 0] < EMPTY_KEY
            needs_tile = not len(target.cell_radii)
            if needs_tile and not use_planes:
                _scan_codes(width, target, tile_start, tile_stop, queries, query, heaps, output)
                scanned_count += TILE_SIZE
            for cell in range(first_cell, end_cell):
                cell_distance = compute_distance(width, target.cell_centres, cell, queries, query)
                low = max(tile_start, target.cell_starts[cell])
                high = min(tile_stop, target.cell_starts[cell + 1])
                if not use_planes:
                    scanned_count += _scan_cell(
                        width, target, cell, low, high, cell_distance, queries, query, heaps, output
                    )
                elif _can_contain_hit(width, target, cell, low, cell_distance, heaps, query):
                    needs_tile = True
                    break
            if not (needs_tile and use_planes):
                continue

            radius = _get_radius_from(target, tile_start, heaps, query)
            if match_tile(width, tile_planes, selections, query, radius, planes):
                for word in range(WORDS_PER_PLANE):
                    low = tile_start + 64 * word
                    flags = planes[FLAGS_ROW, word]
                    if flags and low < tile_stop:
                        _record_hits(
                            width, target, low, tile_stop, flags, queries, query, heaps, output
                        )


@kernel
def scan_successors(
    width: int, target: ScanTarget, stops: Rows, queries: Codes, start: int,
    heaps: Rows, output: Rows,
) -> None:  # fmt: skip
    """Search for each query, the code at `start + query`, in later codes up to `stops[query]`."""
    for query in range(len(queries)):
        successor = start + query + 1
        if successor < stops[query]:
            _scan_codes(width, target, successor, stops[query], queries, query, heaps, output)


@kernel
def sort_and_split_keys(_: int, keys: Rows, distances: Distances) -> None:
    """Insertion-sort each query's `keys`, fill `distances`, and overwrite `keys` with the rows."""
    k = keys.shape[1]
    for query in range(len(keys)):
        for index in range(k - 2, -1, -1):
            key = keys[query, index]
            while index + 1 < k and keys[query, index + 1] < key:
                keys[query, index] = keys[query, index + 1]
                index += 1
            keys[query, index] = key
        for index in range(k):
            distances[query, index] = keys[query, index] >> ROW_BITS
            keys[query, index] &= ROW_MASK
