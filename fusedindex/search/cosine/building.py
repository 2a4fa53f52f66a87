"""Building the inverted file of a stored feature. It is seeded, and needs no kernel."""

import math
from functools import partial

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.quantization import DenseQuantizer
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.jit import allocate_aligned
from fusedindex.search.cosine.calibration import calibrate_probe
from fusedindex.search.cosine.clustering import fit_clustering
from fusedindex.search.cosine.inverted_file import (
    BIAS_FIELD,
    FIELD_COUNT,
    GROUP_SIZE,
    LANE_COUNT,
    LEVEL_BITS,
    LEVELS_PER_WORD,
    MAX_CELLS,
    MAX_LEVEL,
    ROW_FIELD,
    STEP_FIELD,
    InvertedFile,
    QuantizedMatrix,
)
from fusedindex.search.cosine.projection import fit_projection
from fusedindex.types import Array, Floats, Rows

_CELL_COUNT_FACTOR = 0.8  # n items get this many times n ** (2 / 3) cells
_SAMPLES_PER_CELL = 32
_PROJECTION_SAMPLE_SIZE = 1 << 13
_CHUNK_SIZE = 1 << 12  # in items that are read together
_ASSIGNMENT_BATCH_SIZE = 1 << 18  # in items, enough that each region has many
_PADDING_NORM = 1e6  # the squared norm of a padding centroid, beyond any probe
_MIN_SCALE = 1e-6


def build_inverted_file(
    quantizer: DenseQuantizer, feature: StoredFeature, thread_count: int
) -> InvertedFile:
    """Return the calibrated inverted file of all the items of `feature`."""
    with parallel.limit_blas_threads():
        return _build_inverted_file(quantizer, feature, thread_count)


def _build_inverted_file(
    quantizer: DenseQuantizer, feature: StoredFeature, thread_count: int
) -> InvertedFile:
    read_vectors = partial(quantizer.read_unit_vectors, feature)
    item_count = len(feature)
    shuffled_rows = np.random.default_rng(0).permutation(item_count)
    projection = fit_projection(read_vectors(shuffled_rows[:_PROJECTION_SAMPLE_SIZE]))

    def project_rows(rows: Rows) -> Floats:
        def project_chunk(start: int) -> Floats:
            return projection.project_vectors(read_vectors(rows[start : start + _CHUNK_SIZE]))

        starts = range(0, len(rows), _CHUNK_SIZE)
        return np.vstack(parallel.run_jobs(project_chunk, starts, thread_count))

    cell_count = min(round(_CELL_COUNT_FACTOR * item_count ** (2 / 3)), MAX_CELLS // 2)
    sample = project_rows(shuffled_rows[: _SAMPLES_PER_CELL * cell_count])
    clustering = fit_clustering(sample, cell_count, thread_count)
    cell_count = len(clustering.centroids)
    padding = -cell_count % GROUP_SIZE
    matrix = QuantizedMatrix.from_values(np.pad(clustering.centroids, ((0, padding), (0, 0))))
    centroids = matrix.dequantize_values()[:cell_count]
    clustering = clustering._replace(centroids=centroids)

    sample = sample[:_PROJECTION_SAMPLE_SIZE]
    residuals = sample - centroids[clustering.assign_points(sample, thread_count)]
    scales = np.maximum(np.sqrt(np.square(residuals).mean(axis=0)), _MIN_SCALE)

    def encode_batch(start: int) -> tuple[Rows, Floats, Array]:
        rows = np.arange(start, min(start + _ASSIGNMENT_BATCH_SIZE, item_count))
        points = project_rows(rows)
        cells = clustering.assign_points(points, thread_count)

        def encode_chunk(start: int) -> tuple[Floats, Array]:
            chunk = slice(start, start + _CHUNK_SIZE)
            residuals = points[chunk] - centroids[cells[chunk]]
            entries = _encode_points(points[chunk], residuals, scales, rows[chunk])
            return np.vecdot(residuals, residuals), entries

        starts = range(0, len(rows), _CHUNK_SIZE)
        chunks = parallel.run_jobs(encode_chunk, starts, thread_count)
        residual_norms, entries = map(np.concatenate, zip(*chunks, strict=True))
        return cells, residual_norms, entries

    batches = map(encode_batch, range(0, item_count, _ASSIGNMENT_BATCH_SIZE))
    cells, residual_norms, entries = map(np.concatenate, zip(*batches, strict=True))
    cell_starts, blocks = _arrange_blocks(entries, cells, cell_count + padding)
    norms = np.pad(np.vecdot(centroids, centroids), (0, padding), constant_values=_PADDING_NORM)
    calibration = calibrate_probe(
        read_vectors, projection, centroids, cells, residual_norms, thread_count
    )
    return InvertedFile(
        projection.mean, *projection.axes, projection.norm_floor,
        *matrix, norms, scales, cell_starts, blocks, *calibration,
    )  # fmt: skip


def _encode_points(points: Floats, residuals: Floats, scales: Floats, rows: Rows) -> Array:
    """Return each item's entry: its fields and then its words, as one row of int32."""
    scaled = residuals / scales
    steps = np.maximum(np.abs(scaled).max(axis=1, keepdims=True) / MAX_LEVEL, _MIN_SCALE)
    levels = np.rint(scaled / steps)
    # With this bias an estimate errs by 2 (query - point) . (point - decoded point), which is
    # small for a near query.
    biases = 2 * np.vecdot(points, steps * scales * levels) - np.vecdot(residuals, residuals)

    fields = np.empty((len(points), FIELD_COUNT), np.int32)
    fields[:, STEP_FIELD] = steps[:, 0].view(np.int32)
    fields[:, BIAS_FIELD] = biases.view(np.int32)
    fields[:, ROW_FIELD] = rows
    digits = (levels + MAX_LEVEL).reshape(-1, LEVELS_PER_WORD)
    words = digits @ (1 << LEVEL_BITS * np.arange(LEVELS_PER_WORD)).astype(np.float32)
    return np.hstack([fields, words.astype(np.uint16).reshape(len(points), -1).view(np.int32)])


def _arrange_blocks(entries: Array, cells: Rows, cell_count: int) -> tuple[Array, Array]:
    """Return the `cell_starts` and the `blocks` of the `entries` of items in `cells`."""
    sizes = np.bincount(cells, minlength=cell_count)
    cell_starts = np.cumulative_sum(-(-sizes // LANE_COUNT), dtype=np.int32, include_initial=True)
    first_slots = LANE_COUNT * cell_starts[:-1].astype(np.int64)
    slots = np.empty(len(cells), np.int64)
    padding_before = (first_slots - (sizes.cumsum() - sizes)).repeat(sizes)
    slots[cells.argsort(kind="stable")] = np.arange(len(cells)) + padding_before
    block_indices, lanes = np.divmod(slots, LANE_COUNT)

    shape = int(cell_starts[-1]), entries.shape[1], LANE_COUNT
    blocks = allocate_aligned(4 * math.prod(shape)).view(np.int32).reshape(shape)
    blocks.fill(0)
    blocks[:, BIAS_FIELD] = np.float32(np.nan).view(np.int32)
    blocks[block_indices, :FIELD_COUNT, lanes] = entries[:, :FIELD_COUNT]
    words = blocks.view(np.uint16).reshape(len(blocks), -1, LANE_COUNT)
    words[block_indices, 2 * FIELD_COUNT :, lanes] = entries[:, FIELD_COUNT:].view(np.uint16)
    return cell_starts, blocks
