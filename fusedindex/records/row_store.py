"""Rows of records that stay where they are stored, and jobs that run on a few of them at a time.

`link` reads its records only through a `RowStore`. So its memory does not depend on how many it
compares, and it gives the same result in one process as on a cluster.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from threading import get_ident
from typing import Any, override

import numpy as np

from fusedindex import parallel
from fusedindex.encoding.model import EncodedItems
from fusedindex.records.text import RecordText
from fusedindex.types import Array, Progress, Rows

type RowValues = Array | RecordText | EncodedItems

type Job[Argument] = tuple[Rows, Argument]
"""The rows that a job reads, which may repeat, and its other input."""


class RowStore[Values: RowValues](ABC):
    """threads: the number of jobs that one process runs at once."""

    threads: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select[View: RowValues](self, view: Callable[[Values], View]) -> RowStore[View]:
        """Return the store of `view`, which maps any rows to as many, and is cheap to repeat."""

    @abstractmethod
    def take_rows(self, rows: Rows) -> Values:
        """Return the values of `rows` in this process."""

    @abstractmethod
    def run_jobs[Input, Argument, Result](
        self,
        function: Callable[[Values, Argument], Result],
        inputs: Sequence[Input],
        create_job: Callable[[Input], Job[Argument]],
        progress: Progress | None = None,
        stage: str = "",
    ) -> list[Result]:
        """Return, for each of `inputs`, `function` of its job's values and argument.

        `function`, the jobs and the results may be pickled, so they must refer to no large object.
        `create_job` runs in this process, shortly before its job.
        """


@dataclass(frozen=True, eq=False)
class LocalStore[Values: RowValues](RowStore[Values]):
    """`values` in the memory of this process."""

    values: Values
    threads: int = 1

    @override
    def __len__(self) -> int:
        values = self.values
        return len(values.codes if isinstance(values, EncodedItems) else values)

    @override
    def select[View: RowValues](self, view: Callable[[Values], View]) -> LocalStore[View]:
        return LocalStore(view(self.values), self.threads)

    @override
    def take_rows(self, rows: Rows) -> Values:
        values: Any = self.values
        if isinstance(values, EncodedItems):
            values = values.take_rows(rows)
        else:
            values = values.take(rows, axis=0) if isinstance(values, np.ndarray) else values[rows]
        taken: Values = values
        return taken

    @override
    def run_jobs[Input, Argument, Result](
        self,
        function: Callable[[Values, Argument], Result],
        inputs: Sequence[Input],
        create_job: Callable[[Input], Job[Argument]],
        progress: Progress | None = None,
        stage: str = "",
    ) -> list[Result]:
        def run_job(job_input: Input) -> Result:
            rows, argument = create_job(job_input)
            return function(self.take_rows(rows), argument)

        return run_in_threads(run_job, inputs, self.threads, progress, stage)


def run_in_threads[Input, Result](
    function: Callable[[Input], Result],
    inputs: Sequence[Input],
    threads: int,
    progress: Progress | None = None,
    stage: str = "",
) -> list[Result]:
    """Return `function` of each of `inputs`. Only the calling thread calls `progress`."""
    calling_thread, finished_counts = get_ident(), count(1)

    def run_job(job_input: Input) -> Result:
        result, finished_count = function(job_input), next(finished_counts)
        if progress and get_ident() == calling_thread and finished_count < len(inputs):
            progress(stage, finished_count, len(inputs))
        return result

    with parallel.limit_blas_threads():
        results = parallel.run_jobs(run_job, inputs, threads)
    if progress and inputs:
        progress(stage, len(inputs), len(inputs))
    return results
