"""Sources: arrays whose rows are read on demand.

A source has `shape`, `dtype` and `source[start:stop]`. The classes here pickle the means of opening
their file, never their rows. A sparse matrix is held in memory, and is itself a source.
"""

import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusedindex.batch import is_sparse
from fusedindex.errors import InputError, StorageError
from fusedindex.io.paths import translate_read_errors
from fusedindex.types import Array, Bits, Rows

CHUNK_BYTES = 16 << 20
_FLOAT64_BYTES = 8

type Source = Any  # a `LazySource`, an array, an HDF5 dataset or a sparse matrix
type Chunks = Iterator[tuple[int, Array]]  # the index of each chunk's first row, and its rows


def compute_chunk_length(width: int) -> int:
    """Return the number of float64 rows of `width` columns that fit in `CHUNK_BYTES`."""
    return max(1, CHUNK_BYTES // (_FLOAT64_BYTES * max(width, 1)))


def to_dense(rows: Any) -> Array:
    """Return `rows` as a NumPy array. A masked array keeps its mask."""
    array: Array = np.asanyarray(rows.toarray() if is_sparse(rows) else rows)
    return array


def to_validated_csr(matrix: Any) -> Any:
    """Return the sparse `matrix` as CSR, after checking its indices, which SciPy would trust."""
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix.tocsr()


def _stack_rows(arrays: Sequence[Any]) -> Any:
    """Concatenate `arrays`. The result is sparse or masked if any of them is."""
    if len(arrays) == 1:
        return arrays[0]
    if any(map(is_sparse, arrays)):
        from scipy import sparse

        return sparse.vstack([sparse.csr_array(array) for array in arrays], format="csr")
    namespace: Any = np.ma if any(map(np.ma.isMaskedArray, arrays)) else np
    return namespace.concatenate(arrays)


class LazySource(ABC):
    """The base class of sources that read their rows on demand."""

    titles: Sequence[str] = ()  # the column names, if the columns came from a table

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def _read_rows(self, start: int, stop: int) -> Any:
        """Return the rows from `start` to `stop`. The range is valid and not empty."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Any:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("a feature file is read by [start:stop]; [:] loads all of it")
        start, stop, _ = rows.indices(len(self))
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self._read_rows(start, stop)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = to_dense(self[:])
        if np.ma.is_masked(rows):
            raise InputError("some items lack this feature: read it with [:], as a masked array")
        return np.array(rows, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<{' x '.join(map(str, self.shape))} {self.dtype}, read on demand>"


class FileSource(LazySource):
    """An array in the file at `path`, for which `load()` returns a sliceable object.

    If loading is expensive, the caller passes the first result as `loaded`, and it is cached.
    Otherwise each read reopens the file: the shard count may exceed the limit on open files, and
    mapped pages count towards the process's memory while the mapping is open.
    """

    def __init__(self, path: Path | str, load: Callable[[], Source], loaded: Source = None) -> None:
        self.path = path
        self._load = load
        self._cached = loaded
        self._should_cache = loaded is not None
        array = loaded if self._should_cache else load()
        super().__init__(array.shape, array.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": None}

    def open_array(self) -> Source:
        """Return the cached array, or else the result of `load()`."""
        if self._cached is not None:
            return self._cached
        array = self._load()
        if array.shape != self.shape:
            raise InputError(f"{self.path} changed while it was being read")
        if self._should_cache:
            self._cached = array
        return array

    def _read_rows(self, start: int, stop: int) -> Any:
        with translate_read_errors(self.path):
            return self.open_array()[start:stop]


class StreamSource(LazySource):
    """An array in a file that can only be read sequentially.

    `iter_chunks(row)` starts at the chunk that contains `row`, or at an earlier one.
    """

    def __init__(
        self,
        path: Path | str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        iter_chunks: Callable[[int], Chunks],
    ) -> None:
        super().__init__(shape, dtype)
        self.path = path
        self._iter_chunks = iter_chunks
        self._lock = Lock()
        # The first row of the last chunk that was read, that chunk, and the chunks after it.
        self._cursor: tuple[int, Array, Chunks] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.path, self.shape, self.dtype, self._iter_chunks
        return StreamSource, arguments, {"titles": self.titles}

    def _read_rows(self, start: int, stop: int) -> Any:
        with self._lock, translate_read_errors(self.path):
            cursor, self._cursor = self._cursor, None  # an exception must discard the cursor
            if cursor is None or start < cursor[0]:
                cursor = 0, self[:0], self._iter_chunks(start)
            first_row, chunk, remaining_chunks = cursor
            overlaps = []
            while True:
                overlap = chunk[max(start - first_row, 0) : stop - first_row]
                if len(overlap):
                    overlaps.append(overlap)
                if first_row + len(chunk) >= stop:
                    break
                first_row, chunk = next(remaining_chunks)
            # After the last row the file is closed, since there may be many shards.
            if stop < len(self):
                self._cursor = first_row, chunk, remaining_chunks
            return _stack_rows(overlaps)


class ShardedSource(LazySource):
    """The concatenated rows of `shards`."""

    def __init__(self, shards: Sequence[Source]) -> None:
        self.shards = list(shards)
        self._offsets = np.cumsum([0, *(shard.shape[0] for shard in shards)]).tolist()
        dtype = np.result_type(*(shard.dtype for shard in shards))
        super().__init__((self._offsets[-1], shards[0].shape[1]), dtype)

    def _read_rows(self, start: int, stop: int) -> Any:
        spans = zip(self.shards, pairwise(self._offsets), strict=True)
        overlaps = [
            # The rows are copied, because a view would keep the shard's file open.
            shard[max(start - shard_start, 0) : stop - shard_start].copy()
            for shard, (shard_start, shard_stop) in spans
            if shard_start < stop and shard_stop > start
        ]
        return _stack_rows(overlaps).astype(self.dtype, copy=False)


class ReshapedSource(LazySource):
    """The flattened rows of `source` as `width` columns: all values, or those at `columns`."""

    def __init__(self, source: Source, width: int, columns: Sequence[int] | None = None) -> None:
        super().__init__((source.shape[0], width), source.dtype)
        self._source = source
        self._columns = columns

    def _read_rows(self, start: int, stop: int) -> Any:
        rows = self._source[start:stop].reshape(stop - start, -1)
        return rows if self._columns is None else rows.take(self._columns, axis=1)


class ReorderedSource(LazySource):
    """Row i is row `rows[i]` of `source`, or is fully masked if `rows[i]` is -1."""

    def __init__(self, source: Source, rows: Rows) -> None:
        super().__init__((len(rows), source.shape[1]), source.dtype)
        self.titles = getattr(source, "titles", ())
        self._source = source
        self._rows = rows
        self._open_array: Callable[[], Source] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReorderedSource, (self._source, self._rows)

    def _read_rows(self, start: int, stop: int) -> Any:
        if self._open_array is None:
            self._open_array = _make_random_access_opener(self._source)
        rows = self._rows[start:stop]
        values = self._open_array()[np.maximum(rows, 0)]
        if rows.min() < 0:
            values = np.ma.array(to_dense(values), copy=True)
            values[rows < 0] = np.ma.masked
        return values


def _make_random_access_opener(source: Source) -> Callable[[], Source]:
    """Return a function that opens `source`, or a spooled copy, for indexing by any rows."""
    if isinstance(source, FileSource) and isinstance(source.open_array(), np.ndarray | SpoolSlice):
        return source.open_array
    if not isinstance(source, LazySource):
        return lambda: source
    step = compute_chunk_length(source.shape[1])
    copy = spool_chunks(source[start : start + step] for start in range(0, len(source), step))
    return lambda: copy


def transpose_source(source: Source) -> Source:
    if is_sparse(source):
        return source.T.tocsr()
    return FileSource(source.path, partial(_load_transposed, source), _load_transposed(source))


def _load_transposed(source: Source) -> Source:
    array: Source = source.open_array() if isinstance(source, FileSource) else None
    return array.T if hasattr(array, "T") else source[:].T


def concatenate_sources(shards: Sequence[Source]) -> Source:
    if len(shards) == 1 or all(map(is_sparse, shards)):
        return _stack_rows(shards)
    return ShardedSource(shards)


def reorder_source(source: Source, rows: Rows) -> Source:
    """Return a source of the `rows` of `source`, in which -1 gives a masked row."""
    if np.array_equal(rows, np.arange(source.shape[0])):
        return source
    if is_sparse(source) and rows.min() >= 0:
        return source[rows]
    return ReorderedSource(source, rows)


def spool_chunks(chunks: Iterable[Array]) -> SpoolSlice:
    """Copy `chunks` to a new spool, and return all of its rows."""
    spool = RowSpool()
    for chunk in chunks:
        spool.append(chunk)
    return spool.finish_slice()


class RowSpool:
    """Accumulates rows in memory up to `CHUNK_BYTES`, then in an anonymous temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
        self._byte_count = 0
        self._slice_start = 0
        self._missing_masks: list[Array] = []  # of the chunks since `_slice_start`
        self._cached_rows: Array | None = None
        self._lock = Lock()
        weakref.finalize(self, self._file.close)

    def append(self, rows: Array) -> None:
        """Write the (n_rows, width) `rows`, which are masked where the feature is missing."""
        self._row_dtype = np.dtype((rows.dtype, rows.shape[1:]))
        self._missing_masks.append(np.ma.getmaskarray(rows[:, 0]).copy())
        try:
            self._byte_count += self._file.write(np.ascontiguousarray(rows).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot write parsed rows to {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a directory with more free space"
            ) from error

    def finish_slice(self) -> SpoolSlice:
        """Return the rows that were appended since the previous call."""
        is_missing = np.concatenate(self._missing_masks)
        start = self._slice_start
        self._missing_masks = []
        self._slice_start += len(is_missing)
        shape = len(is_missing), *self._row_dtype.shape
        return SpoolSlice(self, start, is_missing, shape, self._row_dtype.base)

    def open_array(self) -> Array:
        """Return all rows, without a mask. They are memory-mapped if they are on disk."""
        with self._lock:
            if self._byte_count > CHUNK_BYTES:
                return np.asarray(np.memmap(self._file, self._row_dtype, "r"))
            if self._cached_rows is None:
                self._file.seek(0)
                self._cached_rows = np.frombuffer(self._file.read(), self._row_dtype)
            return self._cached_rows


@dataclass(frozen=True)
class SpoolSlice:
    """Random access to consecutive rows of `spool`, from `start`."""

    spool: RowSpool
    start: int
    is_missing: Bits
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: slice | Rows) -> Array:
        values = self.spool.open_array()[self.start : self.start + self.shape[0]][rows]
        is_missing = self.is_missing[rows]
        if is_missing.any():
            return np.ma.MaskedArray(values, is_missing[:, None].repeat(values.shape[1], 1))
        return values
