"""Features of known names and shapes, whose values are read and validated chunk by chunk."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex.errors import InputError
from fusedindex.types import Array, Bits, Floats, Rows

FOLDED_WIDTH = 4096  # a wider feature is reduced to this many columns by a count sketch
MAX_FEATURE_VALUE = float(np.finfo(np.float32).max)
MAX_CHUNK_VALUES = 1 << 24
MAX_CHUNK_ROWS = 1 << 16
MAX_SPARSE_DENSITY = 0.05  # below it, a sparse product is faster than a dense one

_FINGERPRINT_CHUNK_ROWS = 256
# The hash functions of the count sketch. Saved encoders depend on them.
_SHIFT_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SHIFT_DISCARDED_BITS = np.uint64(40)
_SIGN_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SIGN_BIT = np.uint64(63)


@dataclass(frozen=True)
class FeatureArrays:
    """Validated feature values in memory.

    arrays: by name, floats (n_items, min(width, `FOLDED_WIDTH`)); dense unless `keep_sparse`.
    missing_masks: by name, bool (n_items,), only for features that an item lacks. Those rows of
    `arrays` are zero.
    """

    arrays: dict[str, Floats]
    missing_masks: dict[str, Bits]

    def __len__(self) -> int:
        return int(next(iter(self.arrays.values())).shape[0])

    def to_dense(self) -> FeatureArrays:
        arrays = {name: to_dense(array) for name, array in self.arrays.items()}
        return FeatureArrays(arrays, self.missing_masks)

    def take(self, rows: Array) -> FeatureArrays:
        """Return the items at `rows`, like `np.take`."""
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        masks = {name: mask[rows] for name, mask in self.missing_masks.items() if mask[rows].any()}
        return FeatureArrays(arrays, masks)


@dataclass(frozen=True)
class Batch:
    """Features with valid names and shapes, whose values have not been read yet.

    sources: by name, 2-D objects that support row slicing: arrays, sparse matrices or lazy readers.
    widths: the column count of every feature, including those absent from `sources`.
    allow_missing: whether any feature may have masked rows.
    first_row: the offset of this batch in the caller's input, for error messages.
    optional_features: the features that may have masked rows even without `allow_missing`.
    """

    sources: dict[str, Any]
    widths: dict[str, int]
    allow_missing: bool
    first_row: int = 0
    optional_features: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return int(next(iter(self.sources.values())).shape[0])

    @property
    def n_values(self) -> int:
        """The number of values per item, after wide features are folded."""
        return sum(min(width, FOLDED_WIDTH) for width in self.widths.values())

    @property
    def chunk_size(self) -> int:
        """The number of rows to fetch at a time."""
        values_per_row = sum(
            min(width, FOLDED_WIDTH) if _is_sparse_source(self.sources.get(name)) else width
            for name, width in self.widths.items()
        )
        return max(1, min(MAX_CHUNK_VALUES // values_per_row, MAX_CHUNK_ROWS))

    def fetch_rows(self, start: int, stop: int) -> Batch:
        """Return the rows `start` to `stop` as a batch in memory."""
        stop = min(stop, len(self))
        sources = {name: source[start:stop] for name, source in self.sources.items()}
        first_row = self.first_row + start
        return Batch(sources, self.widths, self.allow_missing, first_row, self.optional_features)

    def fetch_all(self) -> Batch:
        """Return all the rows as a batch in memory."""
        is_in_memory = all(type(source) is np.ndarray for source in self.sources.values())
        return self if is_in_memory else self.fetch_rows(0, len(self))

    def split_rows(self, row_count: int) -> Iterator[Batch]:
        """Lazily fetch consecutive batches of `row_count` rows."""
        starts = range(0, len(self), row_count)
        return (self.fetch_rows(start, start + row_count) for start in starts)

    def iter_chunks(self) -> Iterable[Batch]:
        """Fetch batches of at most `chunk_size` rows: at least one, even if there are no rows."""
        return self.split_rows(self.chunk_size) if len(self) > 1 else [self.fetch_all()]

    def replace_with_zeros(self, name: str) -> Batch:
        """Return the batch with one column of zeros as feature `name`, to read only the others.

        Unlike without that feature, a row may then lack all the others.
        """
        sources = self.sources | {name: np.zeros((len(self), 1), np.float32)}
        return replace(self, sources=sources, widths=self.widths | {name: 1})

    def read_values(self, *, keep_sparse: bool = False) -> FeatureArrays:
        """Validate every value of a fetched batch. Results are dense unless `keep_sparse`."""
        arrays, masks = {}, {}
        for name, width in self.widths.items():
            if name in self.sources:
                arrays[name], is_missing = self._read_feature(name)
            else:
                arrays[name] = np.zeros((len(self), min(width, FOLDED_WIDTH)), np.float32)
                is_missing = np.ones(len(self), bool)
            if is_missing is not None:
                masks[name] = is_missing
        if len(masks) == len(arrays):
            is_empty = np.all(list(masks.values()), axis=0)
            if is_empty.any():
                raise InputError(f"row {self.first_row + is_empty.argmax()} lacks every feature")
        features = FeatureArrays(arrays, masks)
        return features if keep_sparse else features.to_dense()

    def read_rows(self, rows: Rows) -> FeatureArrays:
        """Read the ascending `rows` as dense arrays, validating every chunk that contains one."""
        arrays: dict[str, Floats] = {}
        masks = {name: np.zeros(len(rows), bool) for name in self.widths}
        chunk_size = self.chunk_size
        for start in (np.unique(rows // chunk_size) * chunk_size).tolist():
            stop = start + chunk_size
            output_rows = slice(*np.searchsorted(rows, [start, stop]))
            chunk = self.fetch_rows(start, stop).read_values(keep_sparse=True)
            selected = chunk.take(rows[output_rows] - start).to_dense()
            for name, array in selected.arrays.items():
                if name not in arrays:
                    arrays[name] = np.empty((len(rows), array.shape[1]), array.dtype)
                arrays[name][output_rows] = array
                masks[name][output_rows] = selected.missing_masks.get(name, False)
        return FeatureArrays(arrays, {name: mask for name, mask in masks.items() if mask.any()})

    def sum_over_chunks(self, count: Callable[[Batch, Rows], Array], classes: Rows) -> Array:
        """Return the sum of `count(chunk, chunk_classes)`, given each row's class in `classes`."""
        counts = (
            count(chunk, classes[chunk.first_row - self.first_row :][: len(chunk)])
            for chunk in self.split_rows(self.chunk_size)
        )
        return np.asarray(sum(counts))

    def _read_feature(self, name: str) -> tuple[Floats, Bits | None]:
        """Return the validated values of feature `name`, and the mask of its missing rows."""
        source = self.sources[name]
        if is_sparse(source):
            entries = source.tocoo()
            values = entries.data.astype(np.float64)
            is_invalid = ~(np.abs(values) <= MAX_FEATURE_VALUE)  # true for NaN
            if is_invalid.any():
                index = is_invalid.argmax()
                row, column = entries.row[index], entries.col[index]
                raise self._create_value_error(name, row, column, entries.data[index])
            return _fold_columns(source.shape, entries.row, entries.col, values), None

        is_missing = None
        if type(source) is not np.ndarray:
            source, is_missing = self._split_mask(name, np.asanyarray(source))
        array = source.astype(np.promote_types(source.dtype, np.float32), copy=False)
        # A sum of squares in the range of float32 validates every value in one fast pass.
        if not float(np.vdot(array, array)) <= MAX_FEATURE_VALUE:
            invalid_positions = np.argwhere(~(np.abs(array) <= MAX_FEATURE_VALUE))
            if len(invalid_positions):
                row, column = invalid_positions[0]
                raise self._create_value_error(name, row, column, array[row, column])
        if array.shape[1] > FOLDED_WIDTH:
            rows, columns = array.nonzero()
            values = array[rows, columns].astype(np.float64)
            array = _fold_columns(array.shape, rows, columns, values)
        return array, is_missing

    def _split_mask(self, name: str, source: Array) -> tuple[Array, Bits | None]:
        """Return `source` with its masked rows set to zero, and the mask of those rows."""
        mask: Any = getattr(source, "mask", np.False_)
        if not mask.any():
            return np.asarray(source), None
        is_missing = mask.all(axis=1)
        is_partial = mask.any(axis=1) & ~is_missing
        if is_partial.any():
            row = self.first_row + is_partial.argmax()
            raise InputError(
                f"feature {name!r} is partly masked in row {row}: mask whole rows only"
            )
        if not self.allow_missing and name not in self.optional_features:
            row = self.first_row + is_missing.argmax()
            raise create_missing_feature_error(f"feature {name!r} is missing in row {row}")
        return np.ma.filled(source, 0), is_missing

    def _create_value_error(self, name: str, row: int, column: int, value: float) -> InputError:
        return InputError(
            f"feature {name!r} has {value} in row {self.first_row + row}, column {column}: "
            f"expected a finite number of magnitude at most {MAX_FEATURE_VALUE:.1e}"
        )


def _fold_columns(shape: tuple[int, ...], rows: Array, columns: Array, values: Array) -> Any:
    """Return the entries of a matrix of `shape` as a CSR array of at most `FOLDED_WIDTH` columns.

    Each column of a wider matrix is added, with a fixed sign, to one output column. This count
    sketch preserves inner products in expectation, and needs no stored matrix.
    """
    from scipy.sparse import csr_array

    if shape[1] > FOLDED_WIDTH:
        # Each block of FOLDED_WIDTH columns is rotated as a whole, so its columns never collide.
        block_hashes = (columns // FOLDED_WIDTH).astype(np.uint64) * _SHIFT_MULTIPLIER
        column_hashes = (block_hashes ^ columns.astype(np.uint64)) * _SIGN_MULTIPLIER
        values = values * (1.0 - 2.0 * (column_hashes >> _SIGN_BIT))
        shifts = (block_hashes >> _SHIFT_DISCARDED_BITS).astype(np.int64)
        columns = (columns + shifts) % FOLDED_WIDTH
    return csr_array((values, (rows, columns)), (shape[0], min(shape[1], FOLDED_WIDTH)))


def is_sparse(value: object) -> bool:
    """Return whether `value` is a SciPy sparse array or matrix."""
    # A caller that has one has imported SciPy, so dense input never causes the import.
    sparse = sys.modules.get("scipy.sparse")
    return hasattr(value, "nnz") and sparse is not None and bool(sparse.issparse(value))


def _is_sparse_source(source: object) -> bool:
    """Return whether slicing `source` gives sparse rows."""
    return is_sparse(source) or getattr(source, "is_sparse", None) is True


def is_mostly_zero(array: Any) -> bool:
    """Return whether the density of the dense or sparse `array` is below `MAX_SPARSE_DENSITY`."""
    nonzero_count = np.count_nonzero(array) if type(array) is np.ndarray else array.nnz
    return bool(nonzero_count < MAX_SPARSE_DENSITY * array.shape[0] * array.shape[1])


def to_dense(array: Any) -> Floats:
    """Return a dense or sparse `array` as a NumPy array."""
    values: Floats = array if isinstance(array, np.ndarray) else array.toarray()
    return values


def create_missing_feature_error(message: str) -> InputError:
    return InputError(f"{message}; to accept this, pass allow_missing=True (--allow-missing)")


def compute_fingerprints(arrays: Mapping[str, Floats]) -> Array:
    """Return a uint64 hash of each row of `arrays`, which does not depend on their dtypes."""
    row_count = len(next(iter(arrays.values())))
    fingerprints: list[int] = []
    for start in range(0, row_count, _FINGERPRINT_CHUNK_ROWS):
        stop = start + _FINGERPRINT_CHUNK_ROWS
        rows = np.hstack([array[start:stop] for array in arrays.values()])
        normalized = np.add(rows, 0.0, dtype=np.float64, order="C")  # turns -0.0 into 0.0
        fingerprints += map(xxh3_64_intdigest, normalized)
    return np.array(fingerprints, np.uint64)
