"""Quantizing a feature's values for storage, and comparing stored values with queries.

Throughout, `values` is (n_items, n_columns): a sparse array, or a dense array that is masked where
items lack the feature. The quantizers' dataclass fields are saved under their own names, so
renaming one changes the file format.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from fusedindex.batch import to_dense
from fusedindex.encoding.projection import compute_row_norms
from fusedindex.encoding.stored_features import EPSILON, TRAILER_BYTES, StoredFeature, StoredRows
from fusedindex.errors import CorruptIndexError
from fusedindex.jit import LoadPolicy, import_kernel_module
from fusedindex.types import Array, Bits, Floats, Rows

_SQUARED_DISTANCE_OFFSET = 1e-3  # keeps the logarithm finite for identical items
_MAX_KERNEL_WIDTH = 8192
_NUMPY_OVERHEAD_SECONDS = 5e-5  # the time that the kernel saves on one query

import_products = partial(import_kernel_module, "encoding.products")
product_kernel = LoadPolicy(lambda _: import_products().list_calls())


class Quantizer(Protocol):
    """Stores one feature of `width` columns, and compares queries with the stored items."""

    @property
    def width(self) -> int: ...

    @property
    def cell_bytes(self) -> int: ...

    @property
    def comparison_feature_count(self) -> int: ...

    def quantize_values(self, values: Any, /) -> StoredFeature: ...

    def create_missing_items(self, count: int, /) -> StoredFeature: ...

    def dequantize_values(self, stored: StoredFeature, /) -> Any: ...

    def compare_candidates(
        self, values: Any, candidates: StoredRows, is_detailed: bool, /
    ) -> list[Floats]: ...


@dataclass(frozen=True, eq=False)
class DenseQuantizer:
    """Scalar quantization: a value is `centre + spread * step * level`, with one step per item.

    centre, spread: (width,), or (1,) if all columns share them.
    n_bytes: the size of a level, which is a signed integer: 1 or 2.
    """

    width: int
    centre: Floats
    spread: Floats
    n_bytes: int
    comparison_feature_count = 3

    @property
    def cell_bytes(self) -> int:
        return self.width * self.n_bytes + TRAILER_BYTES

    @cached_property
    def supports_kernel(self) -> bool:
        return self.width <= _MAX_KERNEL_WIDTH

    def quantize_values(self, values: Any) -> StoredFeature:
        """Return `values` quantized. An item that lacks the feature has a step of NaN."""
        standardized, is_missing = self._standardize_values(values)
        max_level = 2 ** (8 * self.n_bytes - 1) - 1
        steps = np.abs(standardized).max(axis=1, keepdims=True) / max_level
        levels = np.rint(standardized / np.maximum(steps, EPSILON))
        norms = compute_row_norms(self.centre + self.spread * (levels * steps))
        level_norms = compute_row_norms(levels)
        with np.errstate(over="ignore"):
            trailers = np.c_[steps[:, 0], norms, level_norms].astype("<f4")
        if is_missing is not None:
            trailers[is_missing, 0] = np.nan
        integers = levels.astype(f"<i{self.n_bytes}", order="C")
        return StoredFeature.from_cells(
            np.hstack([integers.view(np.uint8), trailers.view(np.uint8)])
        )

    def create_missing_items(self, count: int) -> StoredFeature:
        """Return `count` items that lack the feature."""
        missing_item = self.quantize_values(np.ma.masked_array(np.zeros((1, self.width)), True))
        return missing_item.take_rows(np.zeros(count, np.int64))

    def dequantize_values(self, stored: StoredFeature) -> Any:
        """Return the values of `stored`, in float32 if that represents `centre` exactly."""
        levels, trailers = self._split_cells(stored)
        steps = trailers[:, :1].astype(np.float64)
        values = self.centre + self.spread * (levels * steps)
        if np.array_equal(self.centre, self.centre.astype(np.float32)):
            values = values.astype(np.float32)
        return np.ma.masked_invalid(values) if np.isnan(steps).any() else values

    def read_unit_vectors(self, stored: StoredFeature, rows: Rows) -> Floats:
        """Return the float32 values of `rows` at unit length; zeros for a missing feature."""
        levels, trailers = self._split_cells(stored.take_rows(rows))
        steps, norms = trailers[:, :1], trailers[:, 1:2]
        spread, centre = self.column_moments.astype(np.float32)
        with np.errstate(all="ignore"):
            vectors = (levels * steps * spread + centre) / norms
            vectors[~np.isfinite(np.vecdot(vectors, vectors))] = 0
        return np.asarray(vectors)

    def get_levels(self, stored: StoredFeature) -> Floats:
        """Return the (n_items, width) levels of `stored`, as float32."""
        return self._split_cells(stored)[0].astype(np.float32)

    def get_norms(self, items: StoredRows) -> Floats:
        """Return the norm of each of `items`."""
        trailers = self._split_cells(items.stored_feature)[1]
        return np.asarray(trailers[items.rows, 1])

    def compare_candidates(
        self, values: Any, candidates: StoredRows, is_detailed: bool
    ) -> list[Floats]:
        """Return (n_queries, n) similarities of each query in `values` to its n `candidates`.

        The first is the cosine. If `is_detailed`, the cosine of the standardized values and the
        negative logarithm of their mean squared difference follow. A missing feature gives NaN.
        """
        queries, is_missing = fill_missing(values)
        cosines = self._compute_products(queries, self.column_moments, candidates)[0]
        if is_missing is not None:
            cosines[is_missing] = np.nan
        if not is_detailed:
            return [cosines]

        standardized = self._standardize_values(values)[0]
        _, level_cosines, norms = self._compute_products(
            standardized, self._identity_moments, candidates
        )
        norms = norms.astype(np.float64)
        query_norms = compute_row_norms(standardized)[:, None]
        with np.errstate(all="ignore"):
            level_cosines = level_cosines + 0 * cosines  # propagates NaN
            squared_distances = query_norms**2 + norms**2 - 2 * query_norms * norms * level_cosines
            mean_squares = np.maximum(squared_distances, 0) / self.width
            return [cosines, level_cosines, -np.log(mean_squares + _SQUARED_DISTANCE_OFFSET)]

    def _compute_products(self, queries: Floats, moments: Floats, candidates: StoredRows) -> Floats:
        """Return three (n_queries, n) float32 arrays, stacked, for each query's n `candidates`.

        They hold the cosine with the candidate's values, the cosine with its levels, and the norm
        of its standardized values. `moments` is (2, width): the columns' spreads and centres.

        The queries are quantized too. Sums of integer products are exact in any order, so the
        result does not depend on the batch.
        """
        cells = candidates.stored_feature.cells
        rows = np.ascontiguousarray(candidates.rows, np.int64)
        max_level = self.max_query_level
        query_count = len(queries)
        shape = query_count, len(rows) // query_count
        if self.supports_kernel and product_kernel.try_load(
            0, query_count * _NUMPY_OVERHEAD_SECONDS
        ):
            level_buffer = np.empty(self.width, np.int16)
            results = np.empty((3, *shape), np.float32)
            kernel = import_products().compute_products
            if query_count == 1:
                kernel = kernel.get_gil_holding_entry(0)
            kernel(0, cells, rows, queries, moments, max_level, level_buffer, results)
            return results

        with np.errstate(all="ignore"):
            query_norms = compute_row_norms(queries)[:, None] + EPSILON
            scaled_queries = queries * moments[0]
            factors = max_level / (np.abs(scaled_queries).max(axis=1, keepdims=True) + EPSILON)
            query_levels = np.rint(scaled_queries * factors)

            selected = cells.take(rows, axis=0).reshape(*shape, -1)
            levels = selected[..., :-TRAILER_BYTES].view(f"<i{self.n_bytes}").astype(np.float64)
            trailers = selected[..., -TRAILER_BYTES:].view("<f4").astype(np.float64)
            steps, norms, level_norms = np.moveaxis(trailers, 2, 0)

            level_products = np.vecdot(levels, query_levels[:, None])
            level_products *= 1 / (query_norms * factors)
            centre_products = np.vecdot(queries, moments[1])[:, None] / query_norms
            cosines = (level_products * steps + centre_products) / (norms + EPSILON)
            level_cosines = level_products / (level_norms + EPSILON)
            return np.array((cosines, level_cosines, steps * level_norms), np.float32)

    def _standardize_values(self, values: Any) -> tuple[Floats, Bits | None]:
        """Return `(values - centre) / spread`, zero in missing rows, and the mask of those rows."""
        filled, is_missing = fill_missing(values)
        standardized = (filled - self.centre) / self.spread
        if is_missing is not None:
            standardized[is_missing] = 0
        return standardized, is_missing

    def _split_cells(self, stored: StoredFeature) -> tuple[Array, Floats]:
        """Return views of the (n_items, width) levels and the (n_items, 3) trailers."""
        levels = stored.cells[:, :-TRAILER_BYTES].view(f"<i{self.n_bytes}")
        return levels, stored.cells[:, -TRAILER_BYTES:].view("<f4")

    @cached_property
    def max_query_level(self) -> int:
        """The largest int16 level whose inner product with int8 levels fits in an int32."""
        return min(2**15 - 1, (2**31 - 1) // (127 * min(self.width, _MAX_KERNEL_WIDTH)))

    @cached_property
    def column_moments(self) -> Floats:
        return np.array([self.spread + np.zeros(self.width), self.centre + np.zeros(self.width)])

    @cached_property
    def _identity_moments(self) -> Floats:
        return np.array([np.ones(self.width), np.zeros(self.width)])


@dataclass(frozen=True)
class SparseQuantizer:
    """A cell is a uint32 column index and a float32 value. An empty item lacks the feature."""

    width: int
    cell_bytes = 8
    comparison_feature_count = 3

    def quantize_values(self, values: Any) -> StoredFeature:
        """Return the non-zero entries of `values` as cells."""
        matrix = _to_canonical_csr(values)
        cells = np.c_[matrix.indices.astype("<u4"), matrix.data.astype("<f4").view("<u4")]
        return StoredFeature.from_cells(cells.view(np.uint8), matrix.indptr.astype(np.int64))

    def create_missing_items(self, count: int) -> StoredFeature:
        """Return `count` items that lack the feature."""
        cells = np.empty((0, self.cell_bytes), np.uint8)
        return StoredFeature.from_cells(cells, np.zeros(count + 1, np.int64))

    def dequantize_values(self, stored: StoredFeature) -> Any:
        """Return the values of `stored` as a float32 CSR array."""
        from scipy.sparse import csr_array

        columns, values = np.ascontiguousarray(stored.cells.view("<u4").T)
        if columns.max(initial=0) >= self.width:
            raise CorruptIndexError(
                f"a stored feature has column index {columns.max()}, but only {self.width} columns"
            )
        csr_arrays: Any = values.view("<f4"), columns.view("<i4"), stored.offsets
        return csr_array(csr_arrays, (len(stored), self.width))

    @np.errstate(all="ignore")
    def compare_candidates(
        self, values: Any, candidates: StoredRows, is_detailed: bool
    ) -> list[Floats]:
        """Return (n_queries, n) similarities of each query in `values` to its n `candidates`.

        The first is the cosine. If `is_detailed`, the smaller and the larger of the two overlaps
        follow. An item's overlap is the fraction of its squared norm in the columns that both have.
        """
        queries = _to_canonical_csr(values)
        items = self.dequantize_values(candidates.copy_items()).astype(np.float64)
        query_count = queries.shape[0]
        queries = queries[np.arange(query_count).repeat(len(candidates.rows) // query_count)]
        query_squares, item_squares = queries.power(2), items.power(2)
        query_totals, item_totals = query_squares.sum(axis=1), item_squares.sum(axis=1)
        similarities = [queries.multiply(items).sum(axis=1) / np.sqrt(query_totals * item_totals)]
        if is_detailed:
            query_overlaps = query_squares.multiply(items != 0).sum(axis=1) / query_totals
            item_overlaps = item_squares.multiply(queries != 0).sum(axis=1) / item_totals
            similarities.append(np.minimum(query_overlaps, item_overlaps))
            similarities.append(np.maximum(query_overlaps, item_overlaps))
        return [similarity.reshape(query_count, -1) for similarity in similarities]


def fill_missing(values: Any) -> tuple[Floats, Bits | None]:
    """Return a zero-filled float64 copy of `values`, and its mask of missing rows if it has one."""
    if hasattr(values, "mask"):
        return values.filled(0).astype(np.float64, "C"), np.ma.getmaskarray(values)[:, 0]
    return to_dense(values).astype(np.float64, "C"), None


def _to_canonical_csr(values: Any) -> Any:
    """Return a float64 CSR copy of `values` without duplicate entries or explicit zeros."""
    from scipy.sparse import csr_array

    filled = values.filled(0) if isinstance(values, np.ma.MaskedArray) else values
    matrix = csr_array(filled, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
