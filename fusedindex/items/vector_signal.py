"""The cosines of queries with a stored feature, and the items that are nearest by it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, override

import numpy as np

from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, product_kernel
from fusedindex.encoding.stored_features import StoredRows
from fusedindex.items.paging import NO_ROW
from fusedindex.items.reranking import select_stored_rows
from fusedindex.items.scope import SearchScope
from fusedindex.items.signals import FeatureSignal, Queries, get_reference_rows
from fusedindex.types import Bits, Codes, Floats, Rows

_MIN_REFERENCE_ROW_COUNT = 30
_MIN_SPREAD = 1e-4
_DEFAULT_SPREAD = 0.15  # if too few items have the feature, or all are equal
_MAX_EXACT_SCAN_COST = 1 << 20  # values that the kernel reads for one query
_APPLICATION_SCAN_FACTOR = 8
_ITEM_OVERHEAD_COST = 128
_DENSE_FALLBACK_COST = 8  # of a value that NumPy reads
_SPARSE_ITEM_COST = 1 << 15
_MAX_CHUNK_COST = 1 << 24
_SECONDS_PER_FALLBACK_VALUE = 2e-9


class VectorSignal(FeatureSignal):
    """The cosine of the feature `name`.

    is_missing: `(n_queries,)`, which queries lack the feature.
    """

    def __init__(
        self, scope: SearchScope, queries: Queries, name: str, recall: float | None
    ) -> None:
        self._scope = scope
        self._queries = queries
        self._name = name
        self._recall = recall
        self._quantizer = scope.snapshot.scorer.quantizers[name]
        self._values = queries.values[name]
        self._scope_cosines: Floats | None = None  # of every row in the scope
        self.is_missing = mark_missing_rows(self._values)

    @override
    def score_rows(self, rows: Rows) -> Floats:
        if self._scope_cosines is not None and self._scope.mask is None:
            return self._scope_cosines[np.arange(len(rows))[:, None], rows]
        select_rows = partial(select_stored_rows, self._scope.snapshot, self._name)
        return compute_cosines(self._quantizer, self._values, rows, select_rows)

    def score_reference_rows(self) -> Floats:
        """Return each query's cosines with `get_reference_rows`."""
        snapshot = self._scope.snapshot
        stored = snapshot.get_cached(
            f"reference rows of {self._name}",
            lambda: snapshot.read_stored_feature(self._name, get_reference_rows(snapshot)),
        )
        rows = np.arange(len(stored))[None].repeat(len(self.is_missing), axis=0)
        return compute_cosines(self._quantizer, self._values, rows, partial(StoredRows, stored))

    @override
    def find_rows(self, count: int) -> Rows:
        """Compare all the items if that is cheap, and otherwise scan for the feature's code."""
        # An application's code is made to find duplicates, so it is a worse guide to a vector.
        limit = _MAX_EXACT_SCAN_COST * (
            _APPLICATION_SCAN_FACTOR if self._scope.snapshot.description else 1
        )
        cost = self._scope.count * (_get_item_cost(self._quantizer) + _ITEM_OVERHEAD_COST)
        rows = self._scan_codes(count) if cost > limit else self._scan_values(count)
        return np.where(self.is_missing[:, None], NO_ROW, rows)

    def _scan_values(self, count: int) -> Rows:
        mask, own_rows = self._scope.mask, self._queries.rows
        scope_rows = np.arange(self._scope.count) if mask is None else np.flatnonzero(mask)
        if self._scope_cosines is None:
            self._scope_cosines = self.score_rows(scope_rows[None].repeat(len(self.is_missing), 0))
        rows = scope_rows[(-self._scope_cosines).argpartition(count - 1, axis=1)[:, :count]]
        return rows if own_rows is None else np.where(rows == own_rows[:, None], NO_ROW, rows)

    def _scan_codes(self, count: int) -> Rows:
        scope, hasher = self._scope, self._scope.snapshot.trained_model.encoder.hasher
        if hasher is None:
            return self._queries.scan_codes(scope.scanner, self._codes, count, self._recall)[1]
        # The bits of another feature would only add noise to the distances.
        first_byte = hasher.n_bits // 8
        if first_byte == self._codes.shape[1]:
            return np.empty((len(self._codes), 0), np.int64)
        scanner = scope.snapshot.get_scanner(scope.conditions, scope.threads, first_byte)
        return self._queries.scan_codes(scanner, self._codes[:, first_byte:], count, None)[1]

    @cached_property
    def _codes(self) -> Codes:
        """The codes of the queries, as if they had no other feature."""
        values = self._values
        features = {self._name: values.filled(0) if np.ma.isMaskedArray(values) else values}
        encoder = self._scope.snapshot.trained_model.encoder
        return encoder.encode_features(features, allow_missing=True)


def compute_cosine_moments(signals: Sequence[VectorSignal]) -> Floats:
    """Return `(2, len(signals), n_queries, 1)`: the means and spreads of `FusedFeatures`."""
    cosines = np.array([signal.score_reference_rows() for signal in signals], np.float64)
    is_missing = ~np.isfinite(cosines)
    counts = np.maximum(cosines.shape[2] - is_missing.sum(axis=2), 1)
    cosines[is_missing] = 0
    means = cosines.sum(axis=2) / counts
    cosines -= means[..., None]
    cosines[is_missing] = 0
    spreads = np.sqrt(np.square(cosines).sum(axis=2) / counts)
    spreads[(counts < _MIN_REFERENCE_ROW_COUNT) | (spreads < _MIN_SPREAD)] = _DEFAULT_SPREAD
    spreads[np.array([signal.is_missing for signal in signals])] = np.nan
    return np.array([means, spreads])[..., None]


def compute_cosines(
    quantizer: Quantizer, values: Any, rows: Rows, select_rows: Callable[[Rows], StoredRows]
) -> Floats:
    """Return the cosine of each query in `values` with each of its `(n_queries, n)` `rows`."""
    if not rows.size:
        return np.empty(rows.shape, np.float32)
    step = _MAX_CHUNK_COST // (rows.shape[1] * _get_item_cost(quantizer))
    saved_seconds = rows.size * quantizer.width * _SECONDS_PER_FALLBACK_VALUE
    if _supports_kernel(quantizer) and not product_kernel.try_load(0, saved_seconds):
        step //= _DENSE_FALLBACK_COST
    if len(rows) <= (step := max(step, 1)):
        cosines = quantizer.compare_candidates(values, select_rows(rows.ravel()), False)[0]
        return cosines.astype(np.float32, copy=False)
    spans = (slice(start, start + step) for start in range(0, len(rows), step))
    return np.vstack(
        [compute_cosines(quantizer, values[span], rows[span], select_rows) for span in spans]
    )


def _supports_kernel(quantizer: Quantizer) -> bool:
    return isinstance(quantizer, DenseQuantizer) and quantizer.supports_kernel


def _get_item_cost(quantizer: Quantizer) -> int:
    if not isinstance(quantizer, DenseQuantizer):
        return _SPARSE_ITEM_COST
    value_cost = quantizer.n_bytes if quantizer.supports_kernel else _DENSE_FALLBACK_COST
    return quantizer.width * value_cost


def mark_missing_rows(values: Any) -> Bits:
    """Return which rows of a dense or sparse feature's `values` lack it."""
    if hasattr(values, "mask"):
        return np.ma.getmaskarray(values)[:, 0]
    if hasattr(values, "indptr"):
        return np.asarray(np.diff(values.indptr) == 0)
    return np.zeros(len(values), np.bool_)
