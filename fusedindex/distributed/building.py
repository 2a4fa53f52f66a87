"""Adding items on a cluster: the workers encode and write segments, and the client commits."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask import delayed, is_dask_collection
from dask.delayed import Delayed
from distributed import Client

from fusedindex.batch import Batch
from fusedindex.distributed.cluster import (
    compute_collections,
    gather_results,
    get_worker_addresses,
    get_worker_thread_count,
    translate_errors,
)
from fusedindex.distributed.dask_batch import DistributedBatch, spread
from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.errors import ConflictError
from fusedindex.extraction import Description
from fusedindex.index import FusedIndex
from fusedindex.items.cosine import CosineFeature, add_inverted_file, find_cosine_feature
from fusedindex.items.insertion import prepare_insert
from fusedindex.items.mutations import NewItems, ValidatedInsert
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import add_postings
from fusedindex.storage.commit import StagedInsert
from fusedindex.storage.directory import (
    check_destination,
    create_staging_directory,
    lock_directory,
    resolve_directory,
)
from fusedindex.storage.manifest import SegmentEntry, serialize_notes
from fusedindex.storage.serialization import write_segment
from fusedindex.storage.working_copy import WorkingCopy
from fusedindex.types import Progress

MAX_SEGMENT_BYTES = 1 << 27  # of codes and stored features, in a segment that a worker writes
MIN_SEGMENT_ITEMS = 1 << 12


def build(
    client: Client,
    index: FusedIndex,
    path: str | Path,
    features: Any,
    ids: Any = None,
    metadata: Any = None,
    *,
    overwrite: bool = False,
    allow_missing: bool = False,
    progress: Progress | None = None,
) -> FusedIndex:
    """Save the trained `index`, with the items added, as a new index at `path`, and return that.

    `features`, `ids` and `metadata` are as for `FusedIndex.add`, and may be Dask arrays. `index`
    itself does not change.
    """
    index_directory = resolve_directory(path)
    check_destination(index_directory, overwrite=overwrite)
    working_copy = WorkingCopy(index.working_copy.snapshot, index.working_copy.threads)
    working_copy.notes = json.loads(serialize_notes(index.notes))  # a validated deep copy
    batch, insert = _prepare_distributed_insert(
        client, working_copy.snapshot, features, ids, metadata, False, allow_missing
    )
    with create_staging_directory(index_directory) as staging_directory:
        entries = _write_segments(staging_directory, batch, insert, progress)
        staged = StagedInsert(insert, batch, staging_directory, entries)
        working_copy.save(index_directory, overwrite, staged)
    return FusedIndex.from_working_copy(working_copy)


def add(
    client: Client,
    path: str | Path,
    features: Any,
    ids: Any = None,
    metadata: Any = None,
    *,
    upsert: bool = False,
    allow_missing: bool = False,
    progress: Progress | None = None,
) -> FusedIndex:
    """Add items to the index at `path` in one commit, and return the index.

    With `upsert`, an item replaces one with the same id. Other writers may commit concurrently.
    """
    index = FusedIndex.load(path)
    working_copy = index.working_copy
    index_directory = working_copy.saved_commit.directory
    model = working_copy.snapshot.trained_model
    batch, insert = _prepare_distributed_insert(
        client, working_copy.snapshot, features, ids, metadata, upsert, allow_missing
    )
    with create_staging_directory(index_directory) as staging_directory:
        entries = _write_segments(staging_directory, batch, insert, progress)
        with lock_directory(index_directory):
            if working_copy.refresh():
                if working_copy.snapshot.model is not model:
                    raise ConflictError(f"{index_directory} was retrained during the build")
                insert = insert.validate_against(working_copy.snapshot)
            staged = StagedInsert(insert, batch, staging_directory, entries)
            working_copy.save(index_directory, False, staged)
    return index


def _prepare_distributed_insert(
    client: Client,
    snapshot: Snapshot,
    features: Any,
    ids: Any,
    metadata: Any,
    upsert: bool,
    allow_missing: bool,
) -> tuple[DistributedBatch, ValidatedInsert]:
    """As `prepare_insert`, for input that may be Dask collections and is read on the workers."""
    ids = _fetch_values(client, ids)
    metadata = _fetch_values(client, metadata)
    create_batch = partial(spread, client, allow_missing=allow_missing)
    return prepare_insert(snapshot, features, ids, metadata, upsert, create_batch)


def _fetch_values(client: Client, values: Any) -> Any:
    """Return `values`, a column or a mapping of columns, with any Dask collection computed."""
    if isinstance(values, Mapping) and any(map(is_dask_collection, values.values())):
        return {name: _fetch_values(client, column) for name, column in values.items()}
    return compute_collections(client, [values])[0] if is_dask_collection(values) else values


def _choose_segment_count(batch: DistributedBatch, model: Model) -> int:
    """Return a multiple of the worker count, unless `batch` is too small for that many segments."""
    worker_count = len(get_worker_addresses(batch.client))
    bytes_per_item = model.encoder.n_bits // 8 + (
        model.scorer.input_value_count if model.scorer else 0
    )
    segments_per_worker = -(-len(batch) * bytes_per_item // (MAX_SEGMENT_BYTES * worker_count))
    max_count = min(len(batch.partitions), max(1, len(batch) // MIN_SEGMENT_ITEMS))
    return min(segments_per_worker * worker_count, max_count)


def _write_segments(
    staging_directory: Path,
    batch: DistributedBatch,
    insert: ValidatedInsert,
    progress: Progress | None,
) -> list[SegmentEntry]:
    """Encode `batch` and write its segments to `staging_directory`, both on the workers."""
    if not len(batch):
        return []
    client, partitions = batch.client, batch.partitions
    model = insert.snapshot.trained_model
    description = insert.snapshot.description
    cosine_feature = find_cosine_feature(insert.snapshot)
    segment_count = _choose_segment_count(batch, model)
    shared_model = _create_model_task(model)
    segment_futures = []
    with translate_errors(client):
        encoding_futures = client.compute(
            [batch.create_task(_encode_partition, rows, shared_model) for rows in partitions]
        )
        for partition_indices in np.array_split(np.arange(len(partitions)), segment_count):
            first, last = partition_indices[0], partition_indices[-1]
            items = insert.items[partitions[first].start : partitions[last].stop]
            task = partial(
                _write_staged_segment, staging_directory, items, description, cosine_feature
            )
            future = client.submit(task, encoding_futures[first : last + 1], pure=False)
            segment_futures.append(future)
    return gather_results(
        client, segment_futures, progress, "encoding", dependencies=encoding_futures
    )


def _create_model_task(model: Model) -> Delayed:
    """Return a task that rebuilds `model` from its saved form.

    A pickle of `model` would include its cached float64 weights, which triple the graph's size.
    """
    header, arrays = model.to_arrays()
    return delayed(Model.from_arrays)(
        delayed(header, traverse=False), delayed(arrays, traverse=False)
    )


def _encode_partition(model: Model, partition: Batch) -> EncodedItems:
    return model.encode_items(partition, 1, None)


def _write_staged_segment(
    staging_directory: Path,
    items: NewItems,
    description: Description | None,
    cosine_feature: CosineFeature | None,
    parts: list[EncodedItems],
) -> SegmentEntry:
    """Write one segment. Each retry writes a new file, and only the returned one is committed."""
    threads = get_worker_thread_count()
    segment = items.build_segment(EncodedItems.concatenate(parts)).partition_codes(threads)
    segment = add_inverted_file(segment, cosine_feature, threads)
    return write_segment(staging_directory, add_postings(segment, description), 1)[1]
