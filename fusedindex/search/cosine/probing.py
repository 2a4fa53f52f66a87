"""Probing one inverted file for a batch of queries, on the thread pool."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.quantization import DenseQuantizer, product_kernel
from fusedindex.encoding.stored_features import EPSILON, StoredFeature
from fusedindex.jit import LoadPolicy, import_kernel_module
from fusedindex.search.cosine.clustering import find_nearest_centroids
from fusedindex.search.cosine.inverted_file import InvertedFile, QuantizedMatrix
from fusedindex.search.cosine.projection import Projection
from fusedindex.types import Bits, Floats, Rows

_MIN_JOB_QUERIES = 16
_MAX_JOB_QUERIES = 128
_UNVERIFIED_CAPACITY = 1 << 14  # if a job scores more unverified rows, all rows are verified
_MAX_GIL_HOLDING_BYTES = 1 << 22  # of the blocks, for a single query
# A batch is sorted so that its queries share cached blocks, unless the CPU caches them all.
_MIN_SORTED_QUERIES = 128
_CACHE_BYTES = 1 << 21
_CENTROID_STRIDE = 8
_NO_MASK = np.empty(0, np.bool_)

_import_kernel = partial(import_kernel_module, "search.cosine.kernel")
probe_policy = LoadPolicy(lambda _: _import_kernel().list_kernels())


def try_load_probe() -> bool:
    """Return whether the kernels can run, waiting for the compiler if necessary.

    There is no earlier fallback, as for other kernels: its hits would differ between pages.
    """
    return probe_policy.try_load(0, math.inf) and product_kernel.try_load(0, math.inf)


class CosineProbe:
    """Searches the inverted `file` of `feature` for `k` hits. The kernel must be loaded.

    allowed: by row, which items may be hits, or None for all. At least `k` must be.
    ratios: from `InvertedFile.find_probe_ratios`.
    """

    def __init__(
        self,
        file: InvertedFile,
        quantizer: DenseQuantizer,
        feature: StoredFeature,
        allowed: Bits | None,
        ratios: tuple[float, float],
        k: int,
    ) -> None:
        kernel = _import_kernel()
        self._target = kernel.ProbeTarget(
            file,
            feature.cells,
            _NO_MASK if allowed is None else allowed,
            feature.is_verified if feature.mapped_path else _NO_MASK,
            quantizer.column_moments,
            quantizer.max_query_level,
        )
        self._feature = feature
        self._ratios = ratios
        self._k = k
        self._probe_batch = self._probe_single = kernel.probe_file
        if file.blocks.nbytes <= _MAX_GIL_HOLDING_BYTES:
            self._probe_single = kernel.probe_file.get_gil_holding_entry(0)
        self._idle_workspaces: list[Any] = []

    def search_nearest(self, queries: Floats, thread_count: int) -> tuple[Rows, Floats]:
        """Return the (query_count, k) rows and cosines of the hits of the float64 `queries`."""
        shape = query_count, _ = len(queries), self._k
        rows, scores = np.empty(shape, np.int64), np.empty(shape, np.float32)
        if query_count == 1:
            self._run_kernel(self._probe_single, queries, rows, scores)
        else:
            self._run_jobs(queries, rows, scores, thread_count)
        return rows, scores

    def _run_jobs(self, queries: Floats, rows: Rows, scores: Floats, thread_count: int) -> None:
        query_count = len(queries)
        order = np.arange(query_count)
        if query_count >= _MIN_SORTED_QUERIES and self._target.file.blocks.nbytes > _CACHE_BYTES:
            order = self._find_regions(queries).argsort(kind="stable")
        job_size = -(-query_count // (2 * thread_count))
        job_size = min(max(job_size, _MIN_JOB_QUERIES), _MAX_JOB_QUERIES)

        def run_job(start: int) -> None:
            job = order[start : start + job_size]
            job_rows, job_scores = rows[job], scores[job]
            self._run_kernel(self._probe_batch, queries[job], job_rows, job_scores)
            rows[job], scores[job] = job_rows, job_scores

        parallel.run_jobs(run_job, range(0, query_count, job_size), thread_count)

    def _find_regions(self, queries: Floats) -> Rows:
        """Return a number for each query. Those with near numbers visit many of the same cells."""
        projection, centroids = self._region_model
        norms = np.sqrt(np.vecdot(queries, queries))[:, None] + EPSILON
        with parallel.limit_blas_threads():
            points = projection.project_vectors((queries / norms).astype(np.float32))
            return find_nearest_centroids(points, centroids)

    @cached_property
    def _region_model(self) -> tuple[Projection, Floats]:
        """The projection, and a sample of the centroids, which are in order of their regions."""
        file = self._target.file
        axes = QuantizedMatrix(file.axis_panels, file.axis_steps)
        centroids = QuantizedMatrix(file.centroid_panels, file.centroid_steps).dequantize_values()
        return Projection(file.mean, axes, file.norm_floor), centroids[::_CENTROID_STRIDE].copy()

    def _run_kernel(self, probe: Any, queries: Floats, rows: Rows, scores: Floats) -> None:
        try:
            work = self._idle_workspaces.pop()
        except IndexError:
            work = _import_kernel().Workspace.allocate(
                self._target.file, self._k, _UNVERIFIED_CAPACITY
            )
        unverified_count = probe(0, self._target, work, self._ratios, queries, rows, scores)
        if unverified_count > _UNVERIFIED_CAPACITY:
            self._feature.verify_checksums()
        elif unverified_count:
            self._feature.verify_rows(work.unverified_rows[1 : 1 + unverified_count])
        self._idle_workspaces.append(work)
