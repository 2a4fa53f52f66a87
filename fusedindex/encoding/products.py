"""The kernels that compare queries with quantized candidates without copying the candidates.

They are separate from `quantization` so that they are imported only when they are used.
"""

from typing import Any

import numpy as np

from fusedindex.batch import MAX_FEATURE_VALUE
from fusedindex.encoding.stored_features import EPSILON, TRAILER_BYTES
from fusedindex.jit import KernelSpec, inline, kernel
from fusedindex.jit.intrinsics import prefetch_bytes
from fusedindex.jit.kernels import CACHE_LINE_BYTES
from fusedindex.types import Array, Floats, Rows

_PREFETCH_DISTANCE = 6  # in candidates


@inline
def quantize_query(
    values: Floats, moments: Floats, max_level: int, levels: Array
) -> tuple[float, float, float]:
    """Write the int16 `levels` of one query's `values`, which are at most `max_level`.

    Return the query's norm, then the unit of its levels and its product with the columns' centres,
    both for the query at unit length.
    """
    spread, centre = moments[0], moments[1]
    squared_norm = max_magnitude = centre_product = 0.0
    for column in range(len(values)):
        squared_norm += values[column] * values[column]
        centre_product += values[column] * centre[column]
        max_magnitude = max(max_magnitude, abs(values[column] * spread[column]))
    norm = np.sqrt(squared_norm) + EPSILON
    factor = max_level / (max_magnitude + EPSILON)
    for column in range(len(values)):
        levels[column] = np.int32(np.rint(values[column] * spread[column] * factor))
    return norm, 1 / (norm * factor), centre_product / norm


@inline
def prefetch_cell(cells: Array, row: int) -> None:
    prefetch_bytes(cells, row * cells.shape[1], cells.shape[1] + CACHE_LINE_BYTES - 1)


@inline
def compare_cell(
    cell: Array, levels: Array, query_step: float, centre_product: float
) -> tuple[float, float, float]:
    """Return the three results of `compute_products`, for a query as `quantize_query` gives it."""
    width = len(levels)
    level_bytes = len(cell) - TRAILER_BYTES
    if level_bytes == width:
        narrow_total = np.int32(0)
        for column in range(width):
            level = np.int32(np.int8(cell[column]))
            narrow_total = np.int32(narrow_total + level * np.int32(levels[column]))
        total = np.int64(narrow_total)
    else:
        wide_levels = cell[:level_bytes].view(np.int16)
        total = np.int64(0)
        for column in range(width):
            total += np.int32(wide_levels[column]) * np.int32(levels[column])
    trailer = cell[level_bytes:].view(np.float32)
    step, norm, level_norm = trailer[0], trailer[1], trailer[2]
    level_product = total * query_step
    cosine = (level_product * step + centre_product) / (norm + EPSILON)
    return cosine, level_product / (level_norm + EPSILON), np.float64(step) * level_norm


@kernel
def compute_products(
    _: int,
    cells: Array,
    rows: Rows,
    queries: Floats,
    moments: Floats,
    max_level: int,
    level_buffer: Array,
    results: Any,
) -> None:
    """Fill `results` as `DenseQuantizer._compute_products` does.

    max_level: the largest level of a query, small enough that no sum overflows an int32.
    level_buffer: (width,) int16 scratch space for the levels of one query.
    """
    candidate_count = results.shape[2]
    for query in range(len(queries)):
        _norm, step, centre_product = quantize_query(
            queries[query], moments, max_level, level_buffer
        )
        for candidate in range(candidate_count):
            index = query * candidate_count + candidate
            if index + _PREFETCH_DISTANCE < len(rows):
                prefetch_cell(cells, rows[index + _PREFETCH_DISTANCE])
            products = compare_cell(cells[rows[index]], level_buffer, step, centre_product)
            for kind in range(len(products)):
                results[kind, query, candidate] = products[kind]


@kernel
def clip_queries(_: int, queries: Floats, bounds: Floats) -> bool:
    """Clip the float64 `queries` to the (2, width) `bounds`. Return whether all were valid."""
    is_valid = True
    for query in range(len(queries)):
        for column in range(queries.shape[1]):
            value = queries[query, column]
            is_valid &= abs(value) <= MAX_FEATURE_VALUE
            queries[query, column] = min(max(value, bounds[0, column]), bounds[1, column])
    return is_valid


def list_calls() -> list[KernelSpec]:
    """Return the kernels with example arguments of the types that they are compiled for."""
    cells = np.empty((0, 0), np.uint8)
    rows = np.empty(0, np.int64)
    matrix = np.empty((0, 0))
    level_buffer = np.empty(0, np.int16)
    results = np.empty((0, 0, 0), np.float32)
    return [
        KernelSpec(compute_products, 0, (cells, rows, matrix, matrix, 0, level_buffer, results)),
        KernelSpec(clip_queries, 0, (matrix, matrix)),
    ]
