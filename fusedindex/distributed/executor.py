"""The partitions of tables in the memory of Dask workers.

Each partition is the result of a task, which Dask runs again if its worker is lost.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, override

from dask.utils import funcname
from distributed import Client, Future

from fusedindex.distributed.cluster import gather_results, translate_errors
from fusedindex.distributed.row_store import DaskText
from fusedindex.errors import FusedIndexError
from fusedindex.extraction import Description
from fusedindex.io.partitions import Executor, Partitions


@dataclass(frozen=True)
class DaskExecutor(Executor):
    """Runs each call as a task of `client`, whose future is its handle."""

    client: Client = field(kw_only=True)

    @property
    @override
    def is_remote(self) -> bool:
        return True

    @property
    @override
    def thread_count(self) -> int:
        return 1  # each thread of a worker has a task of its own

    @override
    def submit_all(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Future]:
        task, argument_lists = partial(_call_or_return_error, function), map(list, arguments)
        with translate_errors(self.client):
            return list(self.client.map(task, *argument_lists, key=funcname(function), pure=False))

    @override
    def compute_all[Result](
        self, function: Callable[..., Result], *arguments: Iterable[Any]
    ) -> list[Result]:
        results = gather_results(self.client, self.submit_all(function, *arguments))
        for result in results:
            if isinstance(result, FusedIndexError):
                raise result
        return results

    def wrap_text(self, text: Partitions, description: Description) -> DaskText:
        """Implement `link_job.TextExecutor`."""
        return DaskText(self.client, text, description)


def _call_or_return_error(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or the error that it raises or that is among `arguments`.

    Dask would raise the error of the task that fails first, which need not have the first rows.
    """
    for argument in arguments:
        if isinstance(argument, FusedIndexError):
            return argument
    try:
        return function(*arguments)
    except FusedIndexError as error:
        return error.with_traceback(None)
