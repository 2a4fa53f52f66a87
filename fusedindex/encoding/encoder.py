"""Encoding features as codes. One encoder type serves every training method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedindex import parallel
from fusedindex.batch import FOLDED_WIDTH, Batch, FeatureArrays, to_dense
from fusedindex.encoding.error_bounds import Float32Projector
from fusedindex.encoding.hasher import FeatureHasher
from fusedindex.encoding.imputation import Imputer
from fusedindex.encoding.projection import ColumnCache, Hashes, list_terms
from fusedindex.features import check_features
from fusedindex.jit import LoadPolicy, import_kernel_module
from fusedindex.parallel import limit_blas_threads
from fusedindex.types import Array, Codes, Floats, Progress, Rows

if TYPE_CHECKING:
    from fusedindex.encoding.single.program import Program

type Bounds = dict[str, Floats]  # by feature, the (2, n_columns) float32 minima and maxima

_MAX_ITEMS_PER_JOB = 2048
_MIN_ITEMS_PER_JOB = 128
_NUMPY_OVERHEAD_SECONDS = 5e-5  # the time that the kernel saves on one item

single_item_kernel = LoadPolicy(
    lambda _: import_kernel_module("encoding.single.program").interpreter.list_calls()
)


@dataclass(frozen=True, eq=False)
class Encoder:
    """A map from features to codes, which concatenate the bits of `hasher` and of `parts`.

    widths: the column count of each trained feature.
    imputer: predicts the outputs for items with missing features.
    bounds: the clipping range of each feature in which training found outliers.
    hasher: an application's bits of its own feature, which `parts` then do not read.
    """

    widths: dict[str, int]
    parts: tuple[Hashes, ...]
    imputer: Imputer | None = None
    bounds: Bounds = field(default_factory=dict)
    hasher: FeatureHasher | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields without the cached properties."""
        return Encoder, (self.widths, self.parts, self.imputer, self.bounds, self.hasher)

    @cached_property
    def n_bits(self) -> int:
        return sum(part.n_bits for part in self.parts) + (self.hasher.n_bits if self.hasher else 0)

    def encode_features(
        self,
        features: Any,
        *,
        allow_missing: bool = False,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> Codes:
        """Return the (n_items, n_bits // 8) codes of `features`.

        An item's code does not depend on the other items in its batch.
        """
        batch = check_features(features, self.widths, allow_missing=allow_missing)
        if not progress and self._can_use_kernel(batch):
            code = self.encode_single(batch.sources)
            if code is not None:
                return code
        byte_count = -(-self.n_bits // 8)
        return _map_batch(self._encode_job, batch, byte_count, np.uint8, threads, progress)

    def compute_projections(
        self, features: Any, *, allow_missing: bool = False, threads: int = 1
    ) -> Floats:
        """Return the (n_items, n_bits) float32 projections, whose signs are the bits."""
        batch = check_features(features, self.widths, allow_missing=allow_missing)
        if self._can_use_kernel(batch) and (result := self.project_single(batch.sources, True)):
            return result[2]
        return _map_batch(self._project_job, batch, self.n_bits, np.float32, threads, None)

    def encode_single(self, features: Any) -> Codes | None:
        """Return the code of one item in NumPy arrays.

        The result is None if the kernel is not loaded, or if `Program.encode_item` returns None.
        """
        program = self._program if single_item_kernel.loaded else None
        result = program and program.encode_item(features, True)
        return result[0] if result else None

    def project_single(
        self, features: Any, needs_projections: bool
    ) -> tuple[Codes, dict[str, Floats], Floats] | None:
        """Return one item's code, clipped features and projections, or None as `encode_single`.

        The projections are exact only if `needs_projections` is true.
        """
        program = self._program if single_item_kernel.loaded else None
        result = program and program.encode_item(features, not needs_projections)
        if not program or not result:
            return None
        code, memory = result
        return code, program.get_inputs(memory), program.get_projections(memory)

    def read_and_encode_rows(
        self, batch: Batch, rows: Rows, threads: int
    ) -> tuple[FeatureArrays, Codes]:
        """Return the values and the codes of the ascending `rows` of `batch`."""
        items = batch.read_rows(rows)

        def encode_job(positions: Rows) -> Codes:
            blocks = [self._compute_codes(items.take(positions))] if self.parts else []
            if self.hasher:
                values = batch.sources[self.hasher.feature].select_items(rows[positions])
                blocks.insert(0, pack_signs(self.hasher.compute_projections(values)))
            return np.hstack(blocks)

        job_count = len(items) // _MAX_ITEMS_PER_JOB + 1
        job_positions = np.array_split(np.arange(len(items)), job_count)
        with limit_blas_threads():
            return items, np.vstack(parallel.run_jobs(encode_job, job_positions, threads))

    def _encode_job(self, job: Batch) -> Codes:
        if self.hasher is None:
            return self._compute_codes(job.read_values(keep_sparse=True))
        projections, items = _apply_hasher(self.hasher, job)
        codes = pack_signs(projections)
        return np.hstack([codes, self._compute_codes(items)]) if self.parts else codes

    def _project_job(self, job: Batch) -> Floats:
        if self.hasher is None:
            return self._project_exactly(job.read_values(keep_sparse=True))
        projections, items = _apply_hasher(self.hasher, job)
        return np.hstack([projections, self._project_exactly(items)]) if self.parts else projections

    def _can_use_kernel(self, batch: Batch) -> bool:
        is_supported = len(batch) == 1 and self.hasher is None
        return is_supported and single_item_kernel.try_load(0, _NUMPY_OVERHEAD_SECONDS)

    @cached_property
    def _program(self) -> Program | None:
        """The single-item program, or None for folded features, landmarks or a hasher."""
        from fusedindex.encoding.single.program import Program

        blocks = [block for term in list_terms(self.parts) for block in term.blocks]
        has_landmarks = any(block.landmarks is not None for block in blocks)
        if self.hasher or has_landmarks or max(self.widths.values()) > FOLDED_WIDTH:
            return None
        return Program(self.widths, self.parts, self.bounds)

    @cached_property
    def _projector(self) -> Float32Projector:
        return Float32Projector(self.parts)

    @np.errstate(all="ignore")
    def _compute_codes(self, items: FeatureArrays) -> Codes:
        if any(mask.all() for mask in items.missing_masks.values()):
            return pack_signs(self._project_exactly(items))
        # Float32 sums round differently in batches of different shapes. The few items that are
        # within the error bound of a threshold, or that overflowed, are recomputed in float64.
        bits, is_certain = self._projector.compute_bits(clip_items(items, self.bounds).arrays)
        if items.missing_masks or np.count_nonzero(is_certain) < is_certain.size:
            needs_float64 = np.any([~is_certain.all(axis=1), *items.missing_masks.values()], axis=0)
            rows = np.flatnonzero(needs_float64)
            bits[rows] = self._project_exactly(items.take(rows)) > 0
        return pack_signs(bits)

    def _project_exactly(self, items: FeatureArrays) -> Floats:
        """Return the (n_items, n_bits) float64 projections, imputed where features are missing."""
        items = clip_items(items.to_dense(), self.bounds)
        terms = list_terms(self.parts)
        if not items.missing_masks or self.imputer is None:
            cache: ColumnCache = {}
            outputs = [term.compute_outputs(items.arrays, np.float64, cache) for term in terms]
            return self._project_outputs(outputs)

        # The imputer takes items that all have the same pattern of missing features.
        is_missing = list(items.missing_masks.values())
        if all(mask.all() for mask in is_missing):
            return self._project_outputs(self.imputer.impute_outputs(terms, items))
        projections = np.empty((len(items), self.n_bits))
        patterns = np.unique(is_missing, axis=1, return_inverse=True)[1].ravel()
        for pattern in range(patterns.max() + 1):
            rows = np.flatnonzero(patterns == pattern)
            outputs = self.imputer.impute_outputs(terms, items.take(rows))
            projections[rows] = self._project_outputs(outputs)
        return projections

    def _project_outputs(self, term_outputs: list[Floats]) -> Floats:
        """Return the concatenated projections, given the outputs of each term of each part."""
        outputs = iter(term_outputs)

        def project_term(term: Hashes) -> Floats:
            return term.apply_rotation(term.apply_activation(next(outputs)))

        return np.hstack([reduce(np.add, map(project_term, part.terms)) for part in self.parts])


def pack_signs(projections: Array) -> Codes:
    """Return the codes for (n_items, n_bits) `projections`, which may be boolean.

    Bit 0 is the least significant bit of byte 0, as in FAISS.
    """
    bits = projections if projections.dtype == bool else projections > 0
    return np.packbits(bits, axis=1, bitorder="little")


def clip_items(items: FeatureArrays, bounds: Bounds) -> FeatureArrays:
    """Return `items` with each value clipped to its column's `bounds`."""
    if not bounds:
        return items
    arrays = dict(items.arrays)
    for name, (minima, maxima) in bounds.items():
        arrays[name] = np.minimum(np.maximum(to_dense(items.arrays[name]), minima), maxima)
    return FeatureArrays(arrays, items.missing_masks)


def _apply_hasher(hasher: FeatureHasher, job: Batch) -> tuple[Array, FeatureArrays]:
    """Return the projections of `job` by `hasher`, and the validated values of the other features.

    The projections are zeros if `job` lacks the hasher's feature.
    """
    name = hasher.feature
    if name not in job.sources:
        return np.zeros((len(job), hasher.n_bits)), job.read_values(keep_sparse=True)
    items = job.replace_with_zeros(name).read_values(keep_sparse=True)
    return hasher.compute_projections(job.sources[name]), items


def _map_batch(
    function: Callable[[Batch], Array],
    batch: Batch,
    width: int,
    dtype: type,
    threads: int,
    progress: Progress | None,
) -> Array:
    """Return the (n_items, width) results of `function` on `batch`, as `dtype`.

    Chunks are fetched in order, and each is split among `threads`.
    """
    item_count = len(batch)
    if item_count == 1 and not progress:
        return function(batch.fetch_all()).astype(dtype, copy=False)
    results: Array = np.empty((item_count, width), dtype)

    def run_job(job: Batch) -> None:
        start = job.first_row - batch.first_row
        results[start : start + len(job)] = function(job)

    for chunk in batch.split_rows(batch.chunk_size):
        if len(chunk) < 2 * _MIN_ITEMS_PER_JOB:
            run_job(chunk)
        else:
            jobs_per_thread = -(-len(chunk) // (threads * _MAX_ITEMS_PER_JOB))
            job_size = max(-(-len(chunk) // (threads * jobs_per_thread)), _MIN_ITEMS_PER_JOB)
            with limit_blas_threads():
                parallel.run_jobs(run_job, list(chunk.split_rows(job_size)), threads)
        if progress:
            progress("encoding", chunk.first_row - batch.first_row + len(chunk), item_count)
    return results
