"""The records of `link` in the memory of Dask workers.

Each partition is a task, which Dask runs again if its worker is lost. A task of jobs gets its rows
from a small task for each partition, so rows move between workers and never through the client.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, pairwise
from typing import Any, override

import dask
import numpy as np
from distributed import Client, Future

from fusedindex.batch import Batch
from fusedindex.distributed.cluster import gather_results, get_worker_addresses, translate_errors
from fusedindex.encoding.model import EncodedItems, Model
from fusedindex.extraction import Description
from fusedindex.io.partitions import Partitions
from fusedindex.records.feature_source import FeatureSource, LocalFeatures
from fusedindex.records.row_store import Job, LocalStore, RowStore, RowValues
from fusedindex.records.sorting import NODE_BITS, argsort_hashes
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.types import Array, Progress, Rows

# A pass over the rows has a task for each partition and each task of jobs. So both have a share of
# all rows, within these bounds.
_PARTITION_COUNT = 16
MIN_PARTITION_ROWS = 1 << 17
_MAX_PARTITION_ROWS = 1 << 20
_TASKS_PER_WORKER = 3  # that are submitted at once; the rows that they read take memory


@dataclass(frozen=True, eq=False)
class DaskStore[Values: RowValues](RowStore[Values]):
    """The rows of `partitions`, whose parts are futures of `client`.

    views: the functions from `select`, which turn a partition into `Values`.
    """

    client: Client
    partitions: Partitions
    views: tuple[Callable[[Any], Any], ...] = ()
    threads: int = 1

    @override
    def __len__(self) -> int:
        return len(self.partitions)

    @property
    def rows_per_task(self) -> int:
        return min(max(len(self) // _PARTITION_COUNT, MIN_PARTITION_ROWS), _MAX_PARTITION_ROWS)

    @override
    def select[View: RowValues](self, view: Callable[[Values], View]) -> DaskStore[View]:
        return DaskStore(self.client, self.partitions, (*self.views, view))

    @override
    def take_rows(self, rows: Rows) -> Values:
        futures, positions = self._request_rows(rows)
        values: Values = _concatenate_parts(gather_results(self.client, futures))
        return LocalStore(values).take_rows(positions)

    @override
    def run_jobs[Input, Argument, Result](
        self,
        function: Callable[[Values, Argument], Result],
        inputs: Sequence[Input],
        create_job: Callable[[Input], Job[Argument]],
        progress: Progress | None = None,
        stage: str = "",
    ) -> list[Result]:
        results: list[Result] = []
        shared_function = submit_task(self.client, lambda: function)  # is sent only once
        max_task_count = _TASKS_PER_WORKER * len(get_worker_addresses(self.client))
        tasks = _group_jobs(map(create_job, inputs), self.rows_per_task)
        futures = (self._submit_jobs(shared_function, jobs) for jobs in tasks)
        for running in batched(futures, max_task_count, strict=False):
            for task_results in gather_results(self.client, running):
                results += task_results
            if progress:
                progress(stage, len(results), len(inputs))
        return results

    def _submit_jobs(self, function: Future, jobs: list[Job[Any]]) -> Future:
        row_lists, arguments = zip(*jobs, strict=True)
        parts, positions = self._request_rows(np.concatenate(row_lists))
        job_positions = np.split(positions, np.cumsum(list(map(len, row_lists)))[:-1])
        task = partial(_run_jobs, list(zip(job_positions, arguments, strict=True)))
        return submit_task(self.client, task, function, parts)

    def _request_rows(self, rows: Rows) -> tuple[list[Future], Array]:
        """Return at least one task with some of `rows`, and each row's position among all those."""
        order = argsort_hashes(rows, NODE_BITS)
        sorted_rows, positions = rows[order], np.empty(len(rows), np.int32)
        positions[order] = np.arange(len(rows))
        indices, part_rows = self.partitions.locate_rows(sorted_rows)
        futures = []
        for index, offsets in zip(indices or [0], part_rows or [sorted_rows], strict=True):
            task = partial(_take_rows, self.views, offsets.astype(np.int32))
            futures.append(submit_task(self.client, task, self.partitions.parts[index]))
        return futures, positions


class DaskText(FeatureSource):
    """The records of `partitions`, whose parts are futures of `RecordText`."""

    text: DaskStore[RecordText]

    def __init__(self, client: Client, partitions: Partitions, description: Description) -> None:
        self.description = description
        self.text = DaskStore(client, partitions)

    @override
    def encode_items(
        self, model: Model, threads: int, progress: Progress | None
    ) -> DaskStore[EncodedItems]:
        client, text = self.text.client, self.text.partitions
        shared_model = submit_task(client, lambda: model)
        first_rows = np.arange(0, len(self), self.text.rows_per_task)
        bounds = np.union1d(text.boundaries.searchsorted(first_rows), len(text.parts))
        encoded = [
            submit_task(client, _encode_text, shared_model, text.parts[start:stop])
            for start, stop in pairwise(bounds.tolist())
        ]
        completions = [submit_task(client, lambda _: None, future) for future in encoded]
        gather_results(client, completions, progress, "encoding")
        return DaskStore(client, Partitions(text.executor, encoded, text.boundaries[bounds]))


def submit_task(client: Client, function: Callable[..., Any], *arguments: Any) -> Future:
    """Return the future of `function`, whose own state may be a model or the rows of its jobs."""
    is_large_graph_expected = {"distributed.admin.large-graph-warning-threshold": "2GB"}
    with translate_errors(client), dask.config.set(is_large_graph_expected):
        return client.submit(function, *arguments, pure=False)


def _group_jobs[Argument](
    jobs: Iterator[Job[Argument]], min_row_count: int
) -> Iterator[list[Job[Argument]]]:
    """Yield consecutive `jobs`, as soon as they have `min_row_count` rows together."""
    group, row_count = [], 0
    for job in jobs:
        group.append(job)
        row_count += len(job[0])
        if row_count >= min_row_count:
            yield group
            group, row_count = [], 0
    if group:
        yield group


def _concatenate_parts(parts: Sequence[Any]) -> Any:
    match parts[0]:
        case EncodedItems():
            return EncodedItems.concatenate(parts)
        case RecordText():
            return RecordText.append_records(*parts)
        case _:
            return np.concatenate(parts)


def _take_rows(views: Sequence[Callable[[Any], Any]], rows: Rows, partition: Any) -> Any:
    for view in views:
        partition = view(partition)
    return LocalStore(partition).take_rows(rows)


def _run_jobs(
    jobs: list[Job[Any]], function: Callable[[Any, Any], Any], parts: list[Any]
) -> list[Any]:
    return LocalStore(_concatenate_parts(parts)).run_jobs(function, jobs, lambda job: job)


def _encode_text(model: Model, parts: list[RecordText]) -> EncodedItems:
    text = _concatenate_parts(parts)
    batch = Batch({RECORD_FEATURE: text}, model.encoder.widths, allow_missing=True)
    return LocalFeatures(batch).encode_items(model, 1, None).values
