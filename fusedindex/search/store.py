"""The codes of one segment, held as an immutable serialized FAISS index."""

import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fusedindex.errors import KernelError
from fusedindex.jit import allocate_aligned
from fusedindex.search import partitions
from fusedindex.search.loading import import_numba_scan
from fusedindex.search.partitions import Partition
from fusedindex.search.recall import ProbeParameters, calibrate_probe
from fusedindex.search.target import ScanTarget
from fusedindex.types import Array, Bits, Codes, Rows

# Fewer codes are scanned in about the time that a thread takes to wake.
MIN_PARTITIONED_CODES = 200_000

_CODES_OFFSET = 64  # in a store's bytes: the header is padded so that the codes are aligned
_FAISS_HEADER = struct.Struct("<4siiq?iQ")
_PARAMETERS_PREFIX = "efforts."  # of the saved arrays of `ProbeParameters`
# Format version 1's calibration, which did not cover out-of-distribution queries.
_OBSOLETE_ARRAYS = ("recalls", "reaches")


def create_faiss_index(codes: Codes) -> Any:
    """Return a `faiss.IndexBinaryFlat` that owns a copy of `codes`."""
    import faiss

    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(np.ascontiguousarray(codes))
    return index


def _create_header(code_count: int, width: int) -> bytes:
    """Return what FAISS writes before the codes of an `IndexBinaryFlat`, with leading padding."""
    is_trained = True
    metric_type = 1
    header = _FAISS_HEADER.pack(
        b"IBxF", 8 * width, width, code_count, is_trained, metric_type, code_count * width
    )
    return header.rjust(_CODES_OFFSET, b"\0")


def _allocate_blob(code_count: int, width: int) -> tuple[Array, Codes]:
    """Return the bytes of a serialized index, and the view of its uninitialised codes."""
    blob = allocate_aligned(_CODES_OFFSET + code_count * width)
    blob[:_CODES_OFFSET] = np.frombuffer(_create_header(code_count, width), np.uint8)
    return blob, blob[_CODES_OFFSET:].reshape(code_count, width)


class CodeStore:
    """Immutable codes. Rows are in insertion order, even if `partition` reorders the stored codes.

    blob: uint8, the padded header and the codes.
    """

    def __init__(
        self,
        blob: Array,
        n_bits: int,
        partition: Partition | None = None,
        probe_parameters: ProbeParameters | None = None,
    ) -> None:
        self.n_bits = n_bits
        self.partition = partition
        self._probe_parameters = probe_parameters
        self._blob = blob
        self._codes: Codes = blob[_CODES_OFFSET:].reshape(-1, n_bits // 8)

    @staticmethod
    def from_codes(codes: Codes) -> CodeStore:
        """Return a store of a copy of `codes`."""
        blob, stored_codes = _allocate_blob(*codes.shape)
        stored_codes[:] = codes
        return CodeStore(blob, 8 * codes.shape[1])

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], n_bits: int) -> CodeStore:
        """Return a store over `arrays`, without a copy.

        Raises ValueError unless they are the result of `to_arrays` for codes of `n_bits`.
        """
        width = n_bits // 8
        remaining = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        blob = remaining.pop("faiss", np.empty(0))
        code_count, extra_bytes = divmod(max(0, blob.size - _CODES_OFFSET), width)
        if (
            extra_bytes
            or blob.dtype != np.uint8
            or blob.ndim != 1
            or blob[:_CODES_OFFSET].tobytes() != _create_header(code_count, width)
        ):
            raise ValueError(f"the codes are not a flat FAISS index of {n_bits} bits")
        parameter_arrays = {
            name.removeprefix(_PARAMETERS_PREFIX): remaining.pop(name)
            for name in arrays
            if name.startswith(_PARAMETERS_PREFIX)
        }
        for name in _OBSOLETE_ARRAYS:
            remaining.pop(name, None)
        partition = probe_parameters = None
        if remaining or parameter_arrays:
            partition = Partition.from_arrays(remaining, code_count, width)
        if parameter_arrays:
            probe_parameters = ProbeParameters.from_arrays(parameter_arrays, code_count)
        return CodeStore(blob, n_bits, partition, probe_parameters)

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays to save, by name, without a copy."""
        arrays = {"faiss": self._blob}
        if self.partition:
            arrays |= self.partition.to_arrays()
        if self._probe_parameters:
            for name, array in self._probe_parameters.to_arrays().items():
                arrays[_PARAMETERS_PREFIX + name] = array
        return arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return CodeStore.from_arrays, (self.to_arrays(), self.n_bits)

    def __len__(self) -> int:
        return len(self._codes)

    def take_codes(self, rows: Rows | None = None) -> Codes:
        """Return a copy of the codes at `rows`, or of all codes in order of row."""
        positions = rows
        if self.partition:
            positions = self.partition.positions if rows is None else self.partition.positions[rows]
        return self._codes.copy() if positions is None else self._codes.take(positions, axis=0)

    def with_partition(self, thread_count: int, *, should_calibrate: bool = True) -> CodeStore:
        """Return a partitioned copy, or this store if cells would not help or kernels fail.

        Exact searches need no calibration. Without `should_calibrate`, it is done on demand.
        """
        if self.partition or len(self) < MIN_PARTITIONED_CODES:
            return self
        if not partitions.is_clustered(self._codes):
            return self
        blob, sorted_codes = _allocate_blob(*self._codes.shape)
        try:
            partition = partitions.build_partition(self._codes, sorted_codes, thread_count)
            store = CodeStore(blob, self.n_bits, partition)
            if should_calibrate:
                store.get_probe_parameters(thread_count)
        except KernelError:
            return self
        return store

    def get_probe_parameters(self, thread_count: int) -> ProbeParameters:
        """Return a partitioned store's parameters, after calibrating it if it has none."""
        if self._probe_parameters is None:
            self._probe_parameters = calibrate_probe(self.create_target(), thread_count)
        return self._probe_parameters

    def create_target(self, first_row: int = 0, allowed: Bits | None = None) -> ScanTarget:
        """Return a target whose rows start at `first_row`. `allowed` is a mask indexed by row."""
        if self.partition:
            return self.partition.create_target(self._codes, first_row, allowed)
        return ScanTarget(self._codes, first_row).with_mask(allowed)

    @cached_property
    def tiles(self) -> Array:
        """A copy of the codes as bit planes, for `ScanTarget.tiles`."""
        return np.asarray(import_numba_scan().build_tiles(self._codes))

    @cached_property
    def faiss_index(self) -> Any:
        """A FAISS index over this store's memory. It must not be modified or outlive the store."""
        import faiss

        serialized = self._blob[_CODES_OFFSET - _FAISS_HEADER.size :]
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(serialized), len(serialized))
        return faiss.read_index_binary(reader)
