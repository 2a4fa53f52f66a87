"""Searching on a cluster: each worker opens and scans one shard of consecutive segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future

from fusedindex.distributed.cluster import (
    WorkerReplacedError,
    gather_results,
    get_worker_addresses,
    get_worker_thread_count,
    translate_errors,
)
from fusedindex.errors import ClusterError, LimitError
from fusedindex.index import FusedIndex
from fusedindex.items.filters import Condition
from fusedindex.items.queries import RowScanner, find_nearest_rows, find_rows_within_radius
from fusedindex.items.segment import Segment
from fusedindex.items.snapshot import Snapshot
from fusedindex.limits import MAX_HITS
from fusedindex.storage.commit import Commit
from fusedindex.storage.filesystem import MissingFileError
from fusedindex.storage.manifest import SegmentEntry, try_read_manifest
from fusedindex.storage.serialization import read_segment
from fusedindex.types import Codes, Distances, Rows

# A function of a shard's scanner and its first row.
type ShardFunction[Result] = Callable[[RowScanner, int], Result]

MAX_ASSIGNMENT_ATTEMPTS = 3  # in one search, while workers are being replaced


def load(client: Client, path: str | Path) -> FusedIndex:
    """Open the index at `path`. Searches of its saved items run on the workers of `client`."""
    index = _ClusterIndex.load(path)
    index.client = client
    return index


class _ClusterIndex(FusedIndex):
    """An index that scans on the workers whenever it has no unsaved changes."""

    client: Client
    shards: _ShardSet | None = None

    def _get_filtered_scanner(
        self, snapshot: Snapshot, conditions: tuple[Condition, ...]
    ) -> RowScanner:
        commit = self.working_copy.commit
        if commit is None or snapshot is not commit.snapshot or not len(snapshot):
            # The workers can read only what is saved.
            return super()._get_filtered_scanner(snapshot, conditions)
        shards = self.shards
        if shards is None or shards.commit is not commit:
            shards = self.shards = _ShardSet(self.client, commit, self.working_copy.threads)
        count = sum(shards.map_shards(conditions, _count_items)) if conditions else len(snapshot)
        return _ShardedScan(shards, conditions, count)

    def close(self) -> None:
        super().close()
        self.shards = None


@dataclass(frozen=True)
class _Shard:
    """Consecutive segments as a separate index. It pickles without their data."""

    index_directory: Path
    entries: tuple[SegmentEntry, ...]
    start_row: int  # in the whole index
    overlay: Snapshot  # the removals and metadata patches, from any segment, of the shard's rows

    def apply_overlay(self, segments: Sequence[Segment]) -> Snapshot:
        """Return the snapshot of the opened `segments`, with `overlay` replacing their changes."""
        unchanged = [
            replace(segment, removed=segment.removed[:0], patches={}) for segment in segments
        ]
        return replace(self.overlay, segments=(*unchanged, *self.overlay.segments))

    @cached_property
    def snapshot(self) -> Snapshot:
        n_bits = self.overlay.n_bits
        segments = [read_segment(self.index_directory, entry, n_bits, 1) for entry in self.entries]
        return self.apply_overlay(segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shard, (self.index_directory, self.entries, self.start_row, self.overlay)

    def __sizeof__(self) -> int:
        """Make Dask send the queries to the shard, rather than the shard to an idle worker."""
        return sum(entry.file.size for entry in self.entries)


class _ShardAssignment(NamedTuple):
    """A shard on its worker, and the client's own view of the same rows."""

    worker_address: str
    future: Future
    local_snapshot: Snapshot
    start_row: int


def _assign_shards(client: Client, commit: Commit) -> list[_ShardAssignment]:
    """Give each worker about as many rows of `commit`. Dask reopens a lost worker's elsewhere."""
    addresses = get_worker_addresses(client)
    snapshot, entries = commit.snapshot, commit.manifest.segments
    segment_starts = np.array(list(accumulate((entry.item_count for entry in entries), initial=0)))
    balanced_starts = np.linspace(0, segment_starts[-1], len(addresses) + 1)[1:-1]
    boundaries = np.abs(segment_starts - balanced_starts[:, None]).argmin(axis=1).tolist()
    segment_ranges = pairwise([0, *boundaries, len(entries)])

    assignments = []
    for address, (start, stop) in zip(addresses, segment_ranges, strict=True):
        start_row, stop_row = int(segment_starts[start]), int(segment_starts[stop])
        if start_row == stop_row:
            continue
        changes = [segment.slice_changes(start_row, stop_row) for segment in snapshot.segments]
        overlay = Snapshot(
            snapshot.n_bits, segments=tuple(change for change in changes if change.write_cost)
        )
        create_shard = partial(_Shard, commit.directory, entries[start:stop], start_row, overlay)
        future = client.submit(create_shard, workers=address, allow_other_workers=True, pure=False)
        local_snapshot = create_shard().apply_overlay(snapshot.segments[start:stop])
        assignments.append(_ShardAssignment(address, future, local_snapshot, start_row))
    return assignments


@dataclass
class _ShardSet:
    """The shards of one commit. They are assigned again after any failure of the cluster."""

    client: Client
    commit: Commit
    threads: int
    assignments: list[_ShardAssignment] | None = None

    def map_shards[Result](
        self,
        conditions: tuple[Condition, ...],
        function: ShardFunction[Result],
        attempt_count: int = MAX_ASSIGNMENT_ATTEMPTS,
    ) -> list[Result]:
        """Return `function` of each shard's items that satisfy `conditions`, in row order."""
        task = partial(_run_on_shard, conditions, function)  # Dask does not traverse a partial
        try:
            with translate_errors(self.client):
                shards = self._ensure_assigned()
                futures = [self.client.submit(task, shard.future, pure=False) for shard in shards]
                addresses = [shard.worker_address for shard in shards]
                results = gather_results(self.client, futures, pinned_workers=addresses)
        except ClusterError as error:
            self.assignments = None
            if isinstance(error, WorkerReplacedError) and attempt_count > 1:
                return self.map_shards(conditions, function, attempt_count - 1)
            raise
        for shard_index, shard in enumerate(shards):
            if isinstance(results[shard_index], MissingFileError):
                if try_read_manifest(self.commit.directory) == self.commit.manifest:
                    raise results[shard_index]
                # A later commit has merged and deleted the files, but the client still maps them.
                local_scan = shard.local_snapshot.get_scanner(conditions, self.threads)
                results[shard_index] = function(local_scan, shard.start_row)
        return results

    def _ensure_assigned(self) -> list[_ShardAssignment]:
        shards = self.assignments
        if shards is None or any(shard.future.cancelled() for shard in shards):
            shards = self.assignments = _assign_shards(self.client, self.commit)
        return shards


def _run_on_shard[Result](
    conditions: tuple[Condition, ...], function: ShardFunction[Result], shard: _Shard
) -> Result | MissingFileError:
    """On a worker, call `function`. The error of a deleted file is returned, for the client."""
    try:
        snapshot = shard.snapshot
    except MissingFileError as error:
        return error
    return function(snapshot.get_scanner(conditions, get_worker_thread_count()), shard.start_row)


def _count_items(shard_scan: RowScanner, start_row: int) -> int:
    return shard_scan.count


def _search_shard_nearest(
    queries: Codes, k: int, recall: float | None, shard_scan: RowScanner, start_row: int
) -> tuple[Distances, Rows]:
    """Return the distances and the rows in the whole index, both `(n_queries, at most k)`."""
    distances, rows = find_nearest_rows(shard_scan, queries, k, recall)
    return distances, rows + start_row


def _search_shard_radius(
    queries: Codes, radius: int, shard_scan: RowScanner, start_row: int
) -> tuple[Rows, Distances, Rows]:
    """Return each hit's query index, distance and row in the whole index, all `(n_hits,)`."""
    offsets, distances, rows = find_rows_within_radius(shard_scan, queries, radius)
    query_indices = np.arange(len(queries)).repeat(np.diff(offsets))
    return query_indices, distances, rows + start_row


@dataclass(frozen=True)
class _ShardedScan:
    """A scan of all shards. They are in insertion order, so stable sorts break ties by row."""

    shards: _ShardSet
    conditions: tuple[Condition, ...]
    count: int

    def search_nearest(
        self, queries: Codes, k: int, recall: float | None
    ) -> tuple[Distances, Rows]:
        search_shard = partial(_search_shard_nearest, queries, k, recall)
        results = self.shards.map_shards(self.conditions, search_shard)
        distances, rows = map(np.hstack, zip(*results, strict=True))
        top_k = np.argsort(distances, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(distances, top_k, 1), np.take_along_axis(rows, top_k, 1)

    def search_radius(self, queries: Codes, radius: int) -> tuple[Rows, Distances, Rows]:
        search_shard = partial(_search_shard_radius, queries, radius)
        results = self.shards.map_shards(self.conditions, search_shard)
        if sum(len(rows) for _, _, rows in results) > MAX_HITS:
            raise LimitError(f"more than {MAX_HITS:,} hits: use a smaller radius, or fewer queries")
        query_indices, distances, rows = map(np.concatenate, zip(*results, strict=True))
        order = np.lexsort([distances, query_indices])
        offsets = query_indices[order].searchsorted(np.arange(len(queries) + 1))
        return offsets, distances[order], rows[order]
