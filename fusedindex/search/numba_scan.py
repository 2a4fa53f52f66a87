"""The numba scan: dividing a search into short kernel calls for the thread pool.

`kernels` describes the arguments `heaps` and `output`, and `target` the keys.
"""

from collections.abc import Callable, Sequence
from threading import Lock

import numpy as np

from fusedindex import limits, parallel
from fusedindex.jit import KernelSpec
from fusedindex.search import kernels
from fusedindex.search.bit_planes import allocate_tiles, allocate_workspace, slice_tiles
from fusedindex.search.probe_kernel import probe_cells
from fusedindex.search.target import (
    EMPTY_KEY,
    KEY_BITS,
    NO_CODES,
    NO_TILES,
    ROW_BITS,
    TILE_SIZE,
    ScanTarget,
    create_hit_limit_error,
    create_single_stage,
    split_keys,
)
from fusedindex.types import Array, Codes, Distances, Rows

type _Span = tuple[ScanTarget, int, int]  # a target, and a start and a stop position in it
type _ScanJob = tuple[int, _Span]  # the index of a block's first query, and a span

MAX_BLOCK_QUERIES = 512  # that share one sliced tile
# The cost of a scan is counted in the bytes of code that it compares.
BYTES_PER_HIT = 1 << 13  # filling one heap entry costs about as much as comparing these
MIN_PARALLEL_BYTES = 12 << 20  # a smaller search finishes before another thread has woken
MAX_JOB_BYTES = 1 << 31  # tens of milliseconds, so that SIGINT is handled promptly
_MIN_COST_WIDTH = 32  # shorter codes cost as much as codes of this many bytes
_MIN_BYTES_PER_CODE = 1024  # the cost of a code for a whole block, however few its queries
_MAX_BLOCK_KEYS = 1 << 17  # in the heaps of one block
_BALANCED_BLOCKS_PER_THREAD = 4  # from this many, an uneven remainder of blocks is negligible
INITIAL_HIT_CAPACITY = 1 << 17  # of a radius job, until the total is known to be within the limit

_MIN_PROBE_JOB_QUERIES = 32
_MAX_PROBE_JOB_QUERIES = 1024
_VISIT_COST_CELLS = 16  # an exact scan reads this many cells in the time that a probe visits one
_QUICK_STAGES = create_single_stage(margin=8, slack=9)

_NO_KEYS = np.empty(0, np.int64)
_NO_WORKSPACE = allocate_workspace(width=1, query_count=0)


def list_kernels(width: int, has_cells: bool = False) -> list[KernelSpec]:
    """Return the kernels that a search needs, in codes that are partitioned if `has_cells`."""
    target = ScanTarget(NO_CODES)
    heaps = _create_empty_heaps(0, 0)
    scan_arguments = (target, 0, 0, NO_CODES, heaps, _NO_KEYS, *_NO_WORKSPACE)
    specs = [
        KernelSpec(kernels.scan_range, width, scan_arguments),
        KernelSpec(kernels.sort_and_split_keys, 0, (heaps, heaps.astype(np.int32))),
        KernelSpec(slice_tiles, width, (NO_CODES, NO_TILES)),
    ]
    if has_cells:
        specs.append(KernelSpec(probe_cells, width, (target, NO_CODES, heaps, _QUICK_STAGES, 0)))
    return specs


def build_tiles(codes: Codes) -> Array:
    """Return the bit planes of `codes`, for `ScanTarget.tiles`."""
    code_count, width = codes.shape
    tiles = allocate_tiles(width, -(-code_count // TILE_SIZE))
    slice_tiles(width, codes, tiles)
    return tiles


def search_single(targets: Sequence[ScanTarget], query: Codes, k: int) -> tuple[Distances, Rows]:
    """Return one query's (1, k) nearest hits. It holds the GIL, so the search must be small."""
    width = query.shape[1]
    heaps = _create_empty_heaps(1, k)
    scan_range = kernels.scan_range.get_gil_holding_entry(width)
    for target in targets:
        workspace = _create_workspace(target, 1)
        scan_range(width, target, 0, len(target.codes), query, heaps, _NO_KEYS, *workspace)
    return _sort_and_split(heaps)


def probe_single(target: ScanTarget, query: Codes, k: int, stages: Array) -> tuple[Distances, Rows]:
    """Return one query's (1, k) hits from a probe that holds the GIL.

    If none of `stages` accepts the hits, the distances exceed `limits.MAX_BITS`.
    """
    width = query.shape[1]
    keys = np.empty((1, k), np.int64)
    max_visits = len(target.cell_radii) // _VISIT_COST_CELLS
    probe_cells.get_gil_holding_entry(width)(width, target, query, keys, stages, max_visits)
    return _sort_and_split(keys)


def _sort_and_split(keys: Rows) -> tuple[Distances, Rows]:
    distances = np.empty(keys.shape, np.int32)
    kernels.sort_and_split_keys.get_gil_holding_entry(0)(0, keys, distances)
    return distances, keys


def search_nearest(
    targets: Sequence[ScanTarget], queries: Codes, k: int, thread_count: int
) -> Rows:
    """Return the (query_count, k) sorted keys of the nearest hits."""
    heaps = _create_empty_heaps(len(queries), k)
    for target in targets:
        if len(target.cell_radii):
            # An upper bound lets the scan skip most cells. It admits ties, which may win by row.
            kth_distances = probe_nearest_cells(target, queries, k, thread_count)[:, :1] >> ROW_BITS
            np.minimum(heaps, (kth_distances + 1) << ROW_BITS, out=heaps)
    _scan_targets(targets, queries, heaps, thread_count)
    heaps.sort()
    return heaps


def probe_nearest_cells(target: ScanTarget, queries: Codes, k: int, thread_count: int) -> Rows:
    """Return the result of `probe_target` for a cheap probe of only the few nearest cells."""
    return probe_target(target, queries, k, _QUICK_STAGES, thread_count)


def probe_target(
    target: ScanTarget,
    queries: Codes,
    k: int,
    stages: Array,
    thread_count: int,
    max_visits: int | None = None,
) -> Rows:
    """Return the (query_count, k) keys that `probe_cells` finds, the largest first.

    max_visits: by default, the number of visits that cost as much as an exact scan.
    """
    query_count, width = queries.shape
    keys = np.empty((query_count, k), np.int64)
    max_visits = max_visits or len(target.cell_radii) // _VISIT_COST_CELLS
    if query_count == 1:
        probe_cells(width, target, queries, keys, stages, max_visits)
        return keys
    block_size = -(-query_count // (2 * thread_count))
    block_size = min(max(block_size, _MIN_PROBE_JOB_QUERIES), _MAX_PROBE_JOB_QUERIES)

    def probe_block(start: int) -> None:
        block = slice(start, start + block_size)
        probe_cells(width, target, queries[block], keys[block], stages, max_visits)

    parallel.run_jobs(probe_block, range(0, query_count, block_size), thread_count)
    return keys


def search_radius(
    targets: Sequence[ScanTarget], queries: Codes, radius: int, thread_count: int
) -> list[tuple[int, list[Rows]]]:
    """Return, for each block of queries, its size and the chunks of its keys within `radius`.

    The keys are unsorted, and include their query's index in the block.
    """
    block_size = MAX_BLOCK_QUERIES
    heaps = _create_radius_heaps(radius)
    jobs = _plan_jobs(targets, queries, block_size, thread_count)

    def scan_job(job: _ScanJob, output: Rows) -> None:
        start, span = job
        scan_span(span, queries[start : start + block_size], heaps, output)

    chunks = _collect_hits(scan_job, jobs, thread_count, limits.MAX_HITS)
    sizes = [min(block_size, len(queries) - start) for start in range(0, len(queries), block_size)]
    return [(size, chunks[block :: len(sizes)]) for block, size in enumerate(sizes)]


def join_buckets(
    codes: Codes, bucket_sizes: Rows, radius: int, thread_count: int, max_pairs: int
) -> tuple[Rows, Rows]:
    """Return the lower and the higher positions of the pairs within `radius` in each bucket.

    `codes` is ordered by bucket. Raises `LimitError` for more than `max_pairs` pairs.
    """
    width = codes.shape[1]
    stops = np.cumsum(bucket_sizes).repeat(bucket_sizes)
    target = ScanTarget(codes)
    heaps = _create_radius_heaps(radius)

    def join_block(start: int, output: Rows) -> None:
        queries = codes[start : start + MAX_BLOCK_QUERIES]
        kernels.scan_successors(width, target, stops[start:], queries, start, heaps, output)

    starts = np.arange(0, len(codes), MAX_BLOCK_QUERIES)
    chunks = _collect_hits(join_block, starts.tolist(), thread_count, max_pairs)
    keys = np.concatenate([_NO_KEYS, *chunks])
    lower_positions = starts.repeat([len(chunk) for chunk in chunks]) + (keys >> KEY_BITS)
    return lower_positions, split_keys(keys)[1]


def _collect_hits[Job](
    scan_job: Callable[[Job, Rows], None], jobs: Sequence[Job], thread_count: int, max_hits: int
) -> list[Rows]:
    """Return the keys that `scan_job(job, output)` writes for each of `jobs`.

    A job whose hits overflow its buffer only counts them, and is repeated once the total is known
    to be within `max_hits`. Raises `LimitError` otherwise.
    """
    total_count = 0
    lock = Lock()

    def run_with_capacity(job: Job, capacity: int) -> tuple[Rows, int]:
        output = np.empty(1 + capacity, np.int64)
        output[0] = 0
        scan_job(job, output)
        hit_count = int(output[0])
        keys = output[1 : 1 + hit_count].copy() if hit_count <= capacity else _NO_KEYS
        return keys, hit_count

    def count_hits(job: Job) -> tuple[Rows, int]:
        nonlocal total_count
        keys, hit_count = run_with_capacity(job, INITIAL_HIT_CAPACITY)
        with lock:
            total_count += hit_count
        if total_count > max_hits:
            raise create_hit_limit_error()
        return keys, hit_count

    def repeat_if_overflowed(index: int) -> Rows:
        keys, hit_count = first_results[index]
        return keys if len(keys) == hit_count else run_with_capacity(jobs[index], hit_count)[0]

    first_results = parallel.run_jobs(count_hits, jobs, thread_count)
    repeat_thread_count = thread_count if total_count > INITIAL_HIT_CAPACITY else 1
    return parallel.run_jobs(repeat_if_overflowed, range(len(jobs)), repeat_thread_count)


def _create_empty_heaps(query_count: int, k: int) -> Rows:
    heaps = np.empty((query_count, k), np.int64)
    heaps.fill(EMPTY_KEY)
    return heaps


def _create_radius_heaps(radius: int) -> Rows:
    """Return the constant heaps of a block of queries, which accept every key within `radius`."""
    return np.full((MAX_BLOCK_QUERIES, 1), (radius + 1) << ROW_BITS, np.int64)


def _create_bounded_heaps(heaps: Rows) -> Rows:
    """Return heaps without hits, which accept only keys up to the roots of `heaps`."""
    return np.minimum(heaps[:, :1] + 1, EMPTY_KEY).repeat(heaps.shape[1], axis=1)


def _create_workspace(target: ScanTarget, query_count: int) -> tuple[Array, Array]:
    """Return the workspace of `kernels.scan_range`: an empty one if it will use no bit planes."""
    if len(target.tiles) or query_count > kernels.SLICING_COST:
        return allocate_workspace(target.codes.shape[1], query_count, not len(target.tiles))
    return _NO_WORKSPACE


def _plan_jobs(
    targets: Sequence[ScanTarget], queries: Codes, block_size: int, thread_count: int
) -> list[_ScanJob]:
    """Return a job for each span of codes and block of queries. The block varies fastest."""
    query_count, width = queries.shape
    block_starts = range(0, query_count, block_size)
    block_size = min(block_size, query_count)
    span_size = sum(len(target.codes) for target in targets)
    # If a few blocks do not divide evenly among the threads, the codes are divided too.
    block_count = len(block_starts)
    if block_count < _BALANCED_BLOCKS_PER_THREAD * thread_count and block_count % thread_count:
        span_size //= thread_count
    min_span_size = MIN_PARALLEL_BYTES // 2 // (block_size * width)
    bytes_per_code = max(block_size * max(width, _MIN_COST_WIDTH), _MIN_BYTES_PER_CODE)
    span_size = min(max(span_size, min_span_size), MAX_JOB_BYTES // bytes_per_code)
    span_size += TILE_SIZE - span_size % TILE_SIZE
    return [
        (block_start, (target, start, min(start + span_size, len(target.codes))))
        for target in targets
        for start in range(0, len(target.codes), span_size)
        for block_start in block_starts
    ]


def scan_span(span: _Span, queries: Codes, heaps: Rows, output: Rows) -> None:
    """Call `kernels.scan_range` on `span`, with a new workspace."""
    workspace = _create_workspace(span[0], len(queries))
    kernels.scan_range(queries.shape[1], *span, queries, heaps, output, *workspace)


def _scan_targets(
    targets: Sequence[ScanTarget], queries: Codes, heaps: Rows, thread_count: int
) -> None:
    """Merge the hits in `targets` into `heaps`, whose rows are then in no particular order."""
    query_count, k = heaps.shape
    code_bytes = sum(target.codes.size for target in targets)
    if query_count * (code_bytes + k * BYTES_PER_HIT) < MIN_PARALLEL_BYTES:
        for target in targets:
            scan_span((target, 0, len(target.codes)), queries, heaps, _NO_KEYS)
        return
    block_size = max(1, min(MAX_BLOCK_QUERIES, _MAX_BLOCK_KEYS // k))
    if code_bytes < query_count * k * BYTES_PER_HIT:
        # Divide the queries, because threads that divided the codes would each fill every heap.
        block_size = min(block_size, -(-query_count // thread_count))
    # A job borrows its block's heaps. If they are in use it creates new ones, to be merged later.
    idle_heaps: dict[int, list[Rows]] = {
        start: [heaps[start : start + block_size]] for start in range(0, query_count, block_size)
    }

    def scan_job(job: _ScanJob) -> None:
        start, span = job
        try:
            job_heaps = idle_heaps[start].pop()
        except IndexError:
            job_heaps = _create_bounded_heaps(heaps[start : start + block_size])
        scan_span(span, queries[start : start + block_size], job_heaps, _NO_KEYS)
        idle_heaps[start].append(job_heaps)

    jobs = _plan_jobs(targets, queries, block_size, thread_count)
    parallel.run_jobs(scan_job, jobs, thread_count)
    for start, block_heaps in idle_heaps.items():
        if len(block_heaps) > 1:
            heaps[start : start + block_size] = np.partition(np.hstack(block_heaps), k - 1)[:, :k]
