"""Partitions of consecutive rows, and the executor that holds them and runs functions on them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fusedindex.parallel import get_cpu_count
from fusedindex.types import Rows

type Handle = Any  # refers to a value that an `Executor` holds


@dataclass(frozen=True)
class Executor:
    """Runs functions in this process, where a handle is the value itself.

    partition_rows: the most rows of a partition, or None for one partition per file.
    """

    partition_rows: int | None = None

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def thread_count(self) -> int:
        """The number of threads that one call may use."""
        return get_cpu_count()

    def submit_all(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Handle]:
        """Return handles of `map(function, *arguments)`, in which a handle stands for its value.

        An error is raised now, or else by the `compute_all` that depends on the failed call.
        """
        return list(map(function, *arguments, strict=True))

    def compute_all[Result](
        self, function: Callable[..., Result], *arguments: Iterable[Any]
    ) -> list[Result]:
        """As `submit_all`, but return the results, or raise the error of the first failed call."""
        return self.submit_all(function, *arguments)


LOCAL_EXECUTOR = Executor()


@dataclass(frozen=True, eq=False)
class Partitions:
    """The handles `parts`. Part `i` has the rows from `boundaries[i]` to `boundaries[i + 1]`."""

    executor: Executor
    parts: list[Handle]
    boundaries: Rows

    @staticmethod
    def concatenate(sequence: Sequence[Partitions]) -> Partitions:
        """Return the parts of all of `sequence`, which have one executor."""
        parts = [part for partitions in sequence for part in partitions.parts]
        row_counts = [count for partitions in sequence for count in partitions.row_counts]
        return Partitions(sequence[0].executor, parts, compute_boundaries(row_counts))

    def __len__(self) -> int:
        return int(self.boundaries[-1])

    @property
    def first_rows(self) -> list[int]:
        return list(self.boundaries[:-1].tolist())

    @property
    def row_counts(self) -> list[int]:
        return list(np.diff(self.boundaries).tolist())

    def map_parts[Result](
        self, function: Callable[..., Result], *arguments: Iterable[Any]
    ) -> list[Result]:
        """Return `function(part, ...)` for each part. Each of `arguments` has a value per part."""
        return self.executor.compute_all(function, self.parts, *arguments)

    def transform_parts(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> Self:
        """As `map_parts`, but the results stay with the executor, as the new parts."""
        return replace(self, parts=self.executor.submit_all(function, self.parts, *arguments))

    def locate_rows(self, rows: Rows) -> tuple[list[int], list[Rows]]:
        """Return the index of each part that has some of the ascending `rows`, and those in it."""
        cuts = rows.searchsorted(self.boundaries)
        indices = np.flatnonzero(np.diff(cuts)).tolist()
        return indices, [rows[cuts[i] : cuts[i + 1]] - self.boundaries[i] for i in indices]

    def map_rows[Result](self, function: Callable[[Any, Rows], Result], rows: Rows) -> list[Result]:
        """Return `function(part, rows in it)` for each part with some of the ascending `rows`."""
        indices, part_rows = self.locate_rows(rows)
        return self.executor.compute_all(function, [self.parts[i] for i in indices], part_rows)


def compute_boundaries(row_counts: Sequence[int]) -> Rows:
    return np.cumsum([0, *row_counts], dtype=np.int64)
