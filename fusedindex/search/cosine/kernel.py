"""The kernel that probes an inverted file.

It visits cells in order of their centroids' distance, and estimates from the blocks the distance
of each item's projection. An item is scored by its stored feature unless that estimate, less an
allowance for its error, exceeds the k-th hit's distance. `FIRST_CELL_FACTOR` says when it stops.
"""

from typing import NamedTuple

import numpy as np

from fusedindex.encoding.products import compare_cell, prefetch_cell, quantize_query
from fusedindex.jit import KernelSpec, allocate_aligned, inline, kernel
from fusedindex.jit.intrinsics import count_trailing_zeros, prefetch_bytes
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.search.cosine.intrinsics import (
    ALLOWANCE_TERM,
    LIMIT_TERM,
    SCALE_TERM,
    TERM_COUNT,
    estimate_block,
    find_smallest,
    multiply_panel,
)
from fusedindex.search.cosine.inverted_file import (
    FIRST_CELL_FACTOR,
    GROUP_SIZE,
    LANE_COUNT,
    LEVELS_PER_WORD,
    MAX_LEVEL,
    MAX_MATRIX_LEVEL,
    ROW_FIELD,
    STEP_FIELD,
    VISIT_ROOT_COUNT,
    InvertedFile,
    describe_arrays,
)
from fusedindex.search.kernels import replace_root
from fusedindex.types import Array, Bits, Floats, Rows

_ALLOWED_DEVIATIONS = 2.5  # of an estimate's error
_ROUNDING_VARIANCE = 1 / 12
_MEAN_SQUARED_LEVEL = 8  # of a residual
_COSINE_TOLERANCE = 1e-5  # the error of a score, from the rounding of the query
_MAX_INT8 = 2**7 - 1
_MAX_INT16 = 2**15 - 1
_MAX_INT32 = 2**31 - 1
_TINY = 1e-30
_VISITED = 1e9  # the squared distance of a visited cell
_INITIAL_SCORE = -2.0  # in a heap that is not full, so that every item is within its distance
_INITIAL_ESTIMATE = 100.0
_ROW_BITS = 32
_URGENT_BATCH_SIZE = 8  # candidates whose features are fetched together
_CANDIDATE_CAPACITY = 2048
_PAGE_BYTES = 4096
_PREFETCH_DISTANCE = 6  # in candidates

# The rows of `Workspace.heaps`, which are max-heaps.
_HITS = 0  # keys that sort by descending score, then by row
_ESTIMATES = 1  # the float32 bits of the smallest estimates

# The rows of `Workspace.candidate_rows` and `candidate_bounds`.
_URGENT = 0
_DEFERRED = 1


class ProbeTarget(NamedTuple):
    """An inverted file, with the items and the quantizer of its feature.

    cells: of the `StoredFeature`.
    allowed: by row; empty if all are allowed.
    is_verified: by row, whether its checksum was verified; empty if none needs to be.
    moments, max_level: as in `compute_products`.
    """

    file: InvertedFile
    cells: Array
    allowed: Bits
    is_verified: Bits
    moments: Floats
    max_level: int


class Workspace(NamedTuple):
    """The scratch arrays of one thread. They are float32 unless noted.

    unverified_rows: int64, a count and then the rows that were scored without being verified.
    """

    query_levels: Array  # int16
    centred: Floats
    point: Floats  # the query's projection
    scaled: Floats
    levels: Array  # int16
    weights: Array  # int16
    cell_distances: Floats  # squared
    group_distances: Floats  # the smallest of each group of `cell_distances`
    terms: Floats
    estimates: Floats
    candidate_rows: Rows
    candidate_bounds: Floats  # on the squared distances
    heaps: Rows
    unverified_rows: Rows

    @staticmethod
    def allocate(file: InvertedFile, k: int, unverified_capacity: int) -> Workspace:
        width, dimension, cell_count = map(
            len, (file.mean, file.residual_scales, file.centroid_norms)
        )
        vector_size = max(len(file.axis_steps), dimension)
        group_count = cell_count // GROUP_SIZE
        return Workspace(
            query_levels=np.empty(width, np.int16),
            centred=np.zeros(len(file.axis_steps), np.float32),
            point=np.empty(dimension, np.float32),
            scaled=np.empty(vector_size, np.float32),
            levels=np.empty(vector_size, np.int16),
            weights=allocate_aligned(dimension * LANE_COUNT)
            .view(np.int16)
            .reshape(-1, 2, LANE_COUNT),
            cell_distances=np.empty(cell_count, np.float32),
            group_distances=np.full(group_count + -group_count % LANE_COUNT, _VISITED, np.float32),
            terms=np.empty(TERM_COUNT, np.float32),
            estimates=np.empty(LANE_COUNT, np.float32),
            candidate_rows=np.empty((2, _CANDIDATE_CAPACITY), np.int64),
            candidate_bounds=np.empty((2, _CANDIDATE_CAPACITY), np.float32),
            heaps=np.empty((2, k), np.int64),
            unverified_rows=np.empty(1 + unverified_capacity, np.int64),
        )


@inline
def _convert_to_bits(value: float) -> int:
    return np.int64(np.float32(value).view(np.int32))  # type: ignore[return-value]


@inline
def _convert_to_float(bits: int) -> float:
    return np.int32(bits).view(np.float32)  # type: ignore[return-value]


@inline
def _reverse_if_negative(bits: int) -> int:
    """Convert between the bits of a float32 and an integer that sorts as the float does."""
    return bits ^ (bits >> 31 & _MAX_INT32)


@inline
def _encode_hit(score: float, row: int) -> int:
    return _reverse_if_negative(_convert_to_bits(0 - score)) << _ROW_BITS | row


@inline
def _decode_score(key: int) -> float:
    return 0 - _convert_to_float(_reverse_if_negative(key >> _ROW_BITS))


@inline
def _compute_max_estimate(file: InvertedFile, heaps: Rows) -> float:
    """Return the largest squared distance that the projection of a further hit may have."""
    kth_distance = max(2 - 2 * (_decode_score(heaps[_HITS, 0]) - _COSINE_TOLERANCE), 0.0)
    gap = max(kth_distance - _convert_to_float(heaps[_ESTIMATES, 0]), 0.0)
    return kth_distance - file.gap_fraction[0] * gap  # type: ignore[no-any-return]


@inline
def _multiply_matrix(
    panels: Array, steps: Floats, vector: Floats, work: Workspace, output: Floats
) -> float:
    """Write the product of a `QuantizedMatrix` and `vector`, in the unit that is returned."""
    max_bits = np.int32(0)  # the integer maximum is vectorised, unlike that of floats
    for column in range(len(steps)):
        work.scaled[column] = vector[column] * steps[column]
        max_bits = max(max_bits, np.float32(abs(work.scaled[column])).view(np.int32))
    max_level = min(_MAX_INT16, _MAX_INT32 // (MAX_MATRIX_LEVEL * len(steps))) - 1
    unit = np.float32(_convert_to_float(max_bits) / max_level + _TINY)  # type: ignore[arg-type]
    factor = np.float32(1) / unit
    for column in range(len(steps)):
        work.levels[column] = np.int32(np.rint(work.scaled[column] * factor))
    for panel in range(len(panels)):
        multiply_panel(panels, panel, panels.shape[1], work.levels, output)
    return unit  # type: ignore[return-value]


@inline
def _project_query(file: InvertedFile, values: Floats, norm: float, work: Workspace) -> float:
    """Write `work.point` as `Projection.project_vectors` does, and return its squared norm."""
    inverse_norm = 1 / norm
    for column in range(len(file.mean)):
        work.centred[column] = values[column] * inverse_norm - file.mean[column]
    unit = _multiply_matrix(file.axis_panels, file.axis_steps, work.centred, work, work.point)
    for axis in range(len(work.point)):
        work.point[axis] *= unit
    retained = _sum_squares(work.point, len(work.point))
    remainder = max(_sum_squares(work.centred, len(work.centred)) - retained, 0.0)
    work.point[-1] = np.sqrt(remainder + file.norm_floor[0])
    return retained + work.point[-1] * work.point[-1]  # type: ignore[no-any-return]


@inline
def _sum_squares(values: Floats, count: int) -> float:
    """Return the sum of the squares of an even `count` of `values`."""
    even_sum = odd_sum = np.float32(0)
    for pair in range(count // 2):
        even_sum += values[2 * pair] * values[2 * pair]
        odd_sum += values[2 * pair + 1] * values[2 * pair + 1]
    return even_sum + odd_sum  # type: ignore[return-value]


@inline
def _compute_cell_distances(file: InvertedFile, squared_norm: float, work: Workspace) -> None:
    distances = work.cell_distances
    unit = _multiply_matrix(file.centroid_panels, file.centroid_steps, work.point, work, distances)
    factor, offset = np.float32(2 * unit), np.float32(squared_norm)
    for cell in range(len(distances)):
        distances[cell] = abs(file.centroid_norms[cell] + offset - factor * distances[cell])
    for group in range(len(distances) // GROUP_SIZE):
        _update_group(work, group)


@inline
def _update_group(work: Workspace, group: int) -> None:
    nearest_cell = find_smallest(work.cell_distances, group * GROUP_SIZE, GROUP_SIZE)
    work.group_distances[group] = work.cell_distances[nearest_cell]


@inline
def _pop_nearest_cell(work: Workspace) -> tuple[int, float]:
    """Return the nearest cell that was not returned before, and its squared distance."""
    group = find_smallest(work.group_distances, 0, len(work.group_distances))
    group = min(group, len(work.cell_distances) // GROUP_SIZE - 1)  # not the padding, after a NaN
    cell = find_smallest(work.cell_distances, group * GROUP_SIZE, GROUP_SIZE)
    distance = work.cell_distances[cell]
    work.cell_distances[cell] = _VISITED
    _update_group(work, group)
    return cell, distance


@inline
def _compute_weights(file: InvertedFile, work: Workspace) -> tuple[int, float]:
    """Write the `weights` and the scale of `estimate_block`.

    Return its initial sum, and the variance that the rounding of the weights adds to a product.
    """
    dimension = len(work.point)
    magnitude = max_magnitude = np.float32(_TINY)
    for axis in range(dimension):
        work.scaled[axis] = work.point[axis] * file.residual_scales[axis]
        magnitude += abs(work.scaled[axis])
        max_magnitude = max(max_magnitude, abs(work.scaled[axis]))
    # A weight fits in an int8, and the sum of a block's item in an int16.
    max_weight_sum = _MAX_INT16 // MAX_LEVEL - dimension // 2
    factor = np.float32(min(max_weight_sum / magnitude, _MAX_INT8 / max_magnitude))
    weight_sum = 0
    for axis in range(dimension):
        work.levels[axis] = np.int32(np.rint(work.scaled[axis] * factor))
        weight_sum += work.levels[axis]
    for word in range(dimension // LEVELS_PER_WORD):
        for parity in range(2):
            axis = LEVELS_PER_WORD * word + parity
            pair = work.levels[axis] & 0xFF | work.levels[axis + 2] << 8
            for lane in range(LANE_COUNT):
                work.weights[word, parity, lane] = pair
    work.terms[SCALE_TERM] = 2 / factor
    variance = dimension * _ROUNDING_VARIANCE * _MEAN_SQUARED_LEVEL / (factor * factor)
    return -MAX_LEVEL * weight_sum, variance  # type: ignore[return-value]


@inline
def _score_rows(
    target: ProbeTarget, work: Workspace, kind: int, count: int, query_terms: tuple[float, float]
) -> None:
    """Score those of the `count` candidates of a `kind` whose bounds still allow a hit.

    query_terms: the last two results of `quantize_query`.
    """
    max_estimate = _compute_max_estimate(target.file, work.heaps)
    rows, bounds = work.candidate_rows[kind], work.candidate_bounds[kind]
    plausible_count = 0
    for index in range(count):
        rows[plausible_count] = rows[index]
        plausible_count += bounds[index] <= max_estimate
    for index in range(-_PREFETCH_DISTANCE, plausible_count):
        if index + _PREFETCH_DISTANCE < plausible_count:
            prefetch_cell(target.cells, rows[index + _PREFETCH_DISTANCE])
        if index < 0:
            continue
        row = rows[index]
        cosine = compare_cell(target.cells[row], work.query_levels, *query_terms)[0]
        key = _encode_hit(cosine if np.isfinite(cosine) else 0.0, row)
        if key < work.heaps[_HITS, 0]:
            replace_root(work.heaps, _HITS, key)
        if len(target.is_verified) and not target.is_verified[row]:
            work.unverified_rows[0] += 1
            work.unverified_rows[min(work.unverified_rows[0], len(work.unverified_rows) - 1)] = row


@inline
def _compute_level_variance(file: InvertedFile, work: Workspace) -> float:
    """Return the variance that the rounding of levels adds to a product with a unit difference."""
    # A difference is largest where the residuals are, and so is their rounding error.
    scales = file.residual_scales
    for axis in range(len(scales)):
        work.scaled[axis] = scales[axis] * scales[axis]
    mean_square = _sum_squares(work.scaled, len(scales)) / _sum_squares(scales, len(scales))
    return _ROUNDING_VARIANCE * mean_square


@inline
def _visit_cells(
    target: ProbeTarget, work: Workspace, ratios: tuple[float, float],
    level_variance: float, query_terms: tuple[float, float],
) -> None:  # fmt: skip
    """Fill `work.heaps` for the query whose `point` and `cell_distances` are in `work`.

    An item with one of the k smallest estimates so far is scored soon, which narrows the search.
    Other plausible items are deferred, since many of them are no longer plausible at the end.
    """
    file, heaps, terms = target.file, work.heaps, work.terms
    block_bytes = 4 * file.blocks.shape[1] * LANE_COUNT
    word_count = len(work.point) // LEVELS_PER_WORD
    initial_sum, weight_variance = _compute_weights(file, work)
    rows, bounds = work.candidate_rows, work.candidate_bounds
    urgent_count = deferred_count = allowed_count = rejected_count = 0
    min_reference = max_estimate = 0.0
    visit_weight = min(REFERENCE_K / heaps.shape[1], 1.0)
    has_stale_terms = True
    next_cell, next_distance = _pop_nearest_cell(work)
    later_cell, later_distance = _pop_nearest_cell(work)
    for visit in range(len(work.cell_distances)):
        cell, cell_distance = next_cell, next_distance
        kth_estimate = _convert_to_float(heaps[_ESTIMATES, 0])
        if kth_estimate == _INITIAL_ESTIMATE:
            min_reference = FIRST_CELL_FACTOR**2 * cell_distance
        # The more of the near items a filter rejects, the less typical the others may be.
        rejected_fraction = rejected_count / (rejected_count + allowed_count + 1)
        ratio = ratios[0] + rejected_fraction * (ratios[1] - ratios[0])
        penalty = 1 + visit * (1 - rejected_fraction) * visit_weight
        for _root in range(VISIT_ROOT_COUNT):
            penalty = np.sqrt(penalty)
        if penalty * cell_distance > ratio * ratio * max(kth_estimate, min_reference):
            break
        next_cell, next_distance = later_cell, later_distance
        later_cell, later_distance = _pop_nearest_cell(work)
        starts = file.cell_starts
        # A prefetch may be dropped until its page is in the TLB, so pages are touched earlier.
        for offset in range(
            starts[later_cell] * block_bytes,
            starts[later_cell + 1] * block_bytes + _PAGE_BYTES - 1,
            _PAGE_BYTES,
        ):
            prefetch_bytes(file.blocks, offset, 1)
        # Each block prefetches one of the next cell, and the last prefetches all that remain.
        prefetch_start, prefetch_end = starts[next_cell], starts[next_cell + 1]
        end_block = starts[cell + 1]
        for block in range(starts[cell], end_block):
            prefetch_count = prefetch_end - prefetch_start
            if block + 1 < end_block:
                prefetch_count = min(prefetch_count, 1)
            prefetch_bytes(file.blocks, prefetch_start * block_bytes, prefetch_count * block_bytes)
            prefetch_start += prefetch_count
            if has_stale_terms:
                max_estimate = _compute_max_estimate(file, heaps)
                deviation = 2 * np.sqrt(max_estimate * level_variance + weight_variance)
                terms[ALLOWANCE_TERM] = _ALLOWED_DEVIATIONS * deviation
            terms[LIMIT_TERM] = max_estimate - cell_distance
            flags = estimate_block(
                file.blocks[block], word_count, work.weights, initial_sum, terms, work.estimates
            )
            has_stale_terms = flags != 0
            while flags:
                lane = count_trailing_zeros(flags)
                flags &= flags - 1
                row = file.blocks[block, ROW_FIELD, lane]
                if len(target.allowed) and not target.allowed[row]:
                    rejected_count += 1
                    continue
                allowed_count += 1
                estimate = cell_distance + work.estimates[lane]
                step = _convert_to_float(file.blocks[block, STEP_FIELD, lane])
                bound = estimate - step * terms[ALLOWANCE_TERM]
                estimate_bits = _convert_to_bits(abs(estimate))
                if estimate_bits < heaps[_ESTIMATES, 0]:
                    replace_root(heaps, _ESTIMATES, estimate_bits)
                    rows[_URGENT, urgent_count], bounds[_URGENT, urgent_count] = row, bound
                    urgent_count += 1
                else:
                    rows[_DEFERRED, deferred_count], bounds[_DEFERRED, deferred_count] = row, bound
                    deferred_count += 1

            if urgent_count >= _URGENT_BATCH_SIZE:
                _score_rows(target, work, _URGENT, urgent_count, query_terms)
                urgent_count = 0
            if deferred_count > _CANDIDATE_CAPACITY - LANE_COUNT:
                _score_rows(target, work, _DEFERRED, deferred_count, query_terms)
                deferred_count = 0
    for kind, count in ((_URGENT, urgent_count), (_DEFERRED, deferred_count)):
        _score_rows(target, work, kind, count, query_terms)


@kernel
def probe_file(
    _: int, target: ProbeTarget, work: Workspace, ratios: tuple[float, float],
    queries: Floats, rows: Rows, scores: Floats,
) -> int:  # fmt: skip
    """Write the (query_count, k) `rows` and float32 `scores` of the float64 `queries`, best first.

    `target` must allow at least k rows. Returns how often an unverified row was scored, which may
    exceed the capacity of `work.unverified_rows`.
    """
    file, heaps = target.file, work.heaps
    k = heaps.shape[1]
    level_variance = _compute_level_variance(file, work)
    work.unverified_rows[0] = 0
    for query in range(len(queries)):
        norm, query_step, centre_product = quantize_query(
            queries[query], target.moments, target.max_level, work.query_levels
        )
        _compute_cell_distances(file, _project_query(file, queries[query], norm, work), work)
        for index in range(k):
            heaps[_HITS, index] = _encode_hit(_INITIAL_SCORE, 0)
            heaps[_ESTIMATES, index] = _convert_to_bits(_INITIAL_ESTIMATE)
        _visit_cells(target, work, ratios, level_variance, (query_step, centre_product))
        for index in range(k - 1, -1, -1):
            rows[query, index] = heaps[_HITS, 0] & (1 << _ROW_BITS) - 1
            scores[query, index] = _decode_score(heaps[_HITS, 0])
            replace_root(heaps, _HITS, -1 << 63)
    return work.unverified_rows[0]  # type: ignore[no-any-return]


def list_kernels() -> list[KernelSpec]:
    """Return the kernel with example arguments of the types that it is compiled for."""
    layout = describe_arrays(0, 0, 0, 0)
    file = InvertedFile(**{name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()})
    mask, matrix = np.empty(0, np.bool_), np.empty((0, 0))
    target = ProbeTarget(file, matrix.astype(np.uint8), mask, mask, matrix, 0)
    outputs = matrix.astype(np.int64), matrix.astype(np.float32)
    arguments = target, Workspace.allocate(file, 0, 0), (0.0, 0.0), matrix, *outputs
    return [KernelSpec(probe_file, 0, arguments)]
