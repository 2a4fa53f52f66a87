"""A batch of features that the workers read, one partition of consecutive rows per task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, batched, pairwise
from typing import Any

import numpy as np
from dask import delayed, is_dask_collection
from dask.delayed import Delayed
from distributed import Client

from fusedindex.batch import Batch, FeatureArrays
from fusedindex.distributed.cluster import compute_collections, get_worker_addresses
from fusedindex.errors import InputError, LimitError
from fusedindex.extraction import ExtractedFeature
from fusedindex.features import Layout, check_features, parse_features
from fusedindex.limits import MAX_SENT_BYTES
from fusedindex.types import Array, Rows

MAX_PARTITION_VALUES = 1 << 25  # that one task reads
MIN_PARTITIONS_PER_WORKER = 4  # so that the workers finish at about the same time
_REDUCTION_FAN_IN = 8


@dataclass(frozen=True)
class DistributedBatch(Batch):
    """A batch whose values are read on the workers, so that the client holds only a sample."""

    client: Client = field(kw_only=True)
    layout: Layout = field(kw_only=True)  # saved by `train`

    @cached_property
    def partitions(self) -> list[slice]:
        """The rows that each task reads."""
        worker_count = len(get_worker_addresses(self.client))
        # Splitting across a Dask array's chunks would copy them, and move them between workers.
        for source in filter(is_dask_collection, self.sources.values()):
            boundaries = sorted({0, *accumulate(source.chunks[0])})
            if len(boundaries) > worker_count:
                break
        else:
            balanced_size = -(-len(self) // (MIN_PARTITIONS_PER_WORKER * worker_count))
            size = max(1, min(MAX_PARTITION_VALUES // self.n_values, balanced_size))
            boundaries = [*range(0, len(self), size), len(self)]
        return [slice(start, stop) for start, stop in pairwise(boundaries)]

    def create_task(
        self, function: Callable[..., Any], partition: slice, *arguments: Any
    ) -> Delayed:
        """Return the delayed `function(*arguments, batch)`, where `batch` holds `partition`."""
        sliced_sources = {}
        for name, source in self.sources.items():
            if name in self._file_sources:
                continue
            if name in self._dask_blocks:
                sliced_sources[name] = self._dask_blocks[name][partition.start]
            elif isinstance(source, ExtractedFeature):
                sliced_sources[name] = source.select_items(partition)
            else:
                sliced_sources[name] = source[partition]
        return delayed(_run_on_partition, pure=False)(
            function,
            arguments,
            sliced_sources,
            self._file_sources,
            self.widths,
            self.allow_missing,
            partition.start,
            partition.stop,
        )

    @cached_property
    def _dask_blocks(self) -> dict[str, dict[int, Delayed]]:
        """The delayed partitions of each Dask array, by their first row."""
        starts = [partition.start for partition in self.partitions]
        sizes = tuple(partition.stop - partition.start for partition in self.partitions)
        return {
            name: dict(zip(starts, source.rechunk((sizes, -1)).to_delayed().ravel(), strict=True))
            for name, source in self.sources.items()
            if is_dask_collection(source)
        }

    @cached_property
    def _file_sources(self) -> dict[str, Delayed]:
        """The sources that pickle as references to their files. Each worker receives them once."""
        return {
            name: delayed(source, traverse=False)
            for name, source in self.sources.items()
            if not is_dask_collection(source)
            and not isinstance(source, ExtractedFeature)
            and not _count_in_memory_bytes(source)
        }

    def read_rows(self, rows: Rows) -> FeatureArrays:
        """Read the ascending `rows` on the workers."""
        boundaries = [partition.start for partition in self.partitions[1:]]
        rows_by_partition = np.split(rows, rows.searchsorted(boundaries))
        tasks = [
            self.create_task(_take_rows, partition, partition_rows - partition.start)
            for partition, partition_rows in zip(self.partitions, rows_by_partition, strict=True)
            if len(partition_rows)
        ]
        parts: list[FeatureArrays] = compute_collections(self.client, tasks)
        arrays, missing_masks = {}, {}
        for name in self.widths:
            arrays[name] = np.concatenate([part.arrays[name] for part in parts])
            if any(name in part.missing_masks for part in parts):
                masks = [part.missing_masks.get(name, np.zeros(len(part), bool)) for part in parts]
                missing_masks[name] = np.concatenate(masks)
        return FeatureArrays(arrays, missing_masks)

    def sum_over_chunks(self, count: Callable[[Any, Rows], Array], classes: Rows) -> Array:
        """Sum `count(chunk, classes of its items)` over all chunks, by a tree reduction."""
        shared_function = delayed(count, traverse=False)
        sums = [
            self.create_task(_sum_partition, partition, shared_function, classes[partition])
            for partition in self.partitions
        ]
        while len(sums) > 1:
            groups = batched(sums, _REDUCTION_FAN_IN, strict=False)
            sums = [delayed(sum)(list(group)) for group in groups]
        return np.asarray(compute_collections(self.client, sums)[0])


def spread(
    client: Client,
    features: Any,
    widths: Mapping[str, int] | None = None,
    *,
    allow_missing: bool = False,
) -> DistributedBatch:
    """Wrap `features` so that `train` reads them on the workers of `client`.

    `features` are Dask arrays or the result of `read_features`. `widths` are the expected column
    counts by feature name, if an index is trained already.
    """
    _validate_dask_arrays(features)
    parsed = parse_features(features, widths)
    batch = check_features(parsed.features, widths, allow_missing=allow_missing)
    byte_count = sum(map(_count_in_memory_bytes, batch.sources.values()))
    if byte_count > MAX_SENT_BYTES:
        raise LimitError(
            f"{byte_count:,} bytes of features would pass through the client, but the limit is "
            f"{MAX_SENT_BYTES:,}: pass Dask arrays, or .npy, HDF5 or Parquet files by read_features"
        )
    return DistributedBatch(
        batch.sources, batch.widths, batch.allow_missing, client=client, layout=parsed.layout
    )


def _validate_dask_arrays(features: Any) -> None:
    """Raise unless each Dask collection in `features` is an array of known shape."""
    sources = features if isinstance(features, Mapping) else {"": features}
    for name, source in sources.items():
        if not is_dask_collection(source):
            continue
        if not hasattr(source, "chunks"):
            raise InputError(
                f"feature {name!r} must be a Dask array: call to_dask_array(lengths=True)"
            )
        if np.isnan(source.shape).any():
            raise InputError(f"feature {name!r} has an unknown shape: call compute_chunk_sizes()")


def _count_in_memory_bytes(source: Any) -> int:
    """Return the size of `source` if it pickles as its values (dense or sparse), or else 0."""
    values = source.data if hasattr(source, "nnz") else source
    return values.nbytes if isinstance(values, np.ndarray) else 0


def _run_on_partition(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    sliced_sources: dict[str, Any],
    file_sources: dict[str, Any],
    widths: dict[str, int],
    allow_missing: bool,
    start: int,
    stop: int,
) -> Any:
    """On a worker, read rows `start` to `stop` of `file_sources` and call `function`."""
    sources = sliced_sources | {name: source[start:stop] for name, source in file_sources.items()}
    return function(*arguments, Batch(sources, widths, allow_missing, first_row=start))


def _take_rows(rows: Rows, partition: Batch) -> FeatureArrays:
    return partition.read_rows(rows)


def _sum_partition(count: Callable[[Any, Rows], Array], classes: Rows, partition: Batch) -> Array:
    return partition.sum_over_chunks(count, classes)
