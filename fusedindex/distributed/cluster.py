"""Connecting to a Dask cluster, and waiting for its tasks with a timeout.

Dask itself would wait indefinitely for tasks that no worker can run.
"""

import asyncio
import concurrent.futures
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, LocalCluster, Nanny, get_worker
from distributed.comm import CommClosedError

from fusedindex.errors import ClusterError
from fusedindex.parallel import get_cpu_count
from fusedindex.types import Progress

TIMEOUT_SECONDS = 30.0  # for a reply of the scheduler, and for a job on which no worker is active
POLL_INTERVAL_SECONDS = 0.2

_LOCAL_CONFIG = {
    # By default Dask's workers return each freed array to the system, and page-fault the next one.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 1 << 28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 1 << 25,
    "distributed.worker.profile.enabled": False,  # only a dashboard would show the profile
    # Dask drops a worker permanently if it takes over 15 s to restart, as on a busy machine.
    "distributed.deploy.lost-worker-timeout": "1h",
}
_PARENT_PID_VARIABLES = ("__DASK_PARENT_PID", "DASK_PARENT")  # the second in older Dask releases


class WorkerReplacedError(ClusterError):
    """Tasks are pinned to workers that have left, and Dask does not assign them to new ones."""


class _EnvironmentRestoringNanny(Nanny):  # type: ignore[misc]
    """Restores `os.environ`, which Dask modifies to pass variables to a new worker process."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        names = [*self.pre_spawn_env, *_PARENT_PID_VARIABLES]
        self._original_variables = {name: os.environ.get(name) for name in names}

    async def instantiate(self) -> Any:
        try:
            return await super().instantiate()
        finally:
            for name, value in self._original_variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


@contextmanager
def connect(address: str = "local", *, workers: int | None = None) -> Iterator[Client]:
    """Yield a client of the scheduler at `address`.

    The address "local" starts a cluster that listens on the loopback interface only. It has
    `workers` single-threaded processes, by default one per core.
    """
    with ExitStack() as stack:
        target: Any = address
        if address == "local":
            stack.enter_context(dask.config.set(_LOCAL_CONFIG))
            target = stack.enter_context(_start_local_cluster(workers or get_cpu_count()))
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError) as error:
            raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        yield client


def _start_local_cluster(worker_count: int) -> LocalCluster:
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        worker_class=_EnvironmentRestoringNanny,
        memory_limit=0,  # a limit would count memory-mapped pages, which the system can reclaim
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,  # a task's exception is raised in the client
    )


def get_worker_thread_count() -> int:
    """Return the thread count of the worker that runs the calling task."""
    return int(get_worker().state.nthreads)


def get_worker_addresses(client: Client) -> list[str]:
    """Return the sorted addresses of the workers of `client`. Raise if there are none."""
    with translate_errors(client):
        addresses = sorted(_query_scheduler(client, client.scheduler.ncores))
        if not addresses:
            raise ClusterError("the cluster has no workers")
    return addresses


@contextmanager
def translate_errors(client: Client) -> Iterator[None]:
    """Convert cluster failures of `client` to `ClusterError`. A task's exception propagates."""
    if client.status != "running":
        raise ClusterError(f"the Dask client is {client.status}: connect to the cluster again")
    try:
        yield
    except (KilledWorker, CommClosedError, concurrent.futures.CancelledError) as error:
        raise ClusterError(f"the cluster could not finish the job: {error}") from error
    except Exception as error:
        if client.status == "running":
            raise
        raise ClusterError(f"the Dask client has lost its scheduler: {error}") from error


def compute_collections(client: Client, collections: list[Any]) -> list[Any]:
    """Return the values of the Dask `collections`, computed by `client`."""
    with translate_errors(client):
        return gather_results(client, client.compute(collections))


def gather_results(
    client: Client,
    futures: Sequence[Future],
    progress: Progress | None = None,
    stage: str = "",
    *,
    dependencies: Sequence[Future] = (),
    pinned_workers: Collection[str] = (),
) -> list[Any]:
    """Return the results of `futures`, or raise the first error. Dask reruns lost tasks.

    `dependencies` are tasks that `futures` wait for. They count in the `progress` of `stage`, and
    are released as they finish. `pinned_workers` are the addresses that tasks were submitted to.
    """
    task_count = len(dependencies) + len(futures)
    pending_dependencies = list(dependencies)
    with translate_errors(client):
        gathering = _start_call(client, lambda: client.gather(futures, asynchronous=True))
        try:
            last_active_time = time.monotonic()
            while not concurrent.futures.wait([gathering], POLL_INTERVAL_SECONDS).done:
                pending_dependencies = _release_finished(pending_dependencies)
                unfinished_count = sum(future.status != "finished" for future in futures)
                done_count = task_count - len(pending_dependencies) - unfinished_count
                if progress and 0 < done_count < task_count:
                    progress(stage, done_count, task_count)

                running_workers = set(_query_scheduler(client, client.scheduler.ncores_running))
                tasks_by_worker = _query_scheduler(client, client.scheduler.processing)
                if not unfinished_count or any(map(tasks_by_worker.get, running_workers)):
                    last_active_time = time.monotonic()
                    continue
                has_lost_workers = bool(set(pinned_workers).difference(tasks_by_worker))
                has_new_workers = bool(running_workers.difference(pinned_workers))
                if has_lost_workers and has_new_workers:
                    raise WorkerReplacedError("the cluster's workers keep being replaced")
                if time.monotonic() - last_active_time > TIMEOUT_SECONDS:
                    paused_workers = tasks_by_worker.keys() - running_workers
                    raise ClusterError(_describe_timeout(paused_workers, running_workers))
            results = list(gathering.result())
        finally:
            for future in (*pending_dependencies, *futures):
                future.release()  # a traceback's references would keep the other tasks running
    if progress:
        progress(stage, task_count, task_count)
    return results


def _start_call(
    client: Client, call: Callable[[], Awaitable[Any]]
) -> concurrent.futures.Future[Any]:
    """Start `call` on the event loop of `client`. The returned future supports a timeout."""

    async def run_call() -> Any:
        return await call()

    return asyncio.run_coroutine_threadsafe(run_call(), client.loop.asyncio_loop)


def _query_scheduler(client: Client, request: Callable[[], Awaitable[Any]]) -> Any:
    """Return the reply to `request`, a remote call of the scheduler, within `TIMEOUT_SECONDS`."""
    reply = _start_call(client, request)
    try:
        return reply.result(TIMEOUT_SECONDS)
    except OSError as error:  # includes TimeoutError
        reply.cancel()
        raise ClusterError("the Dask scheduler does not respond") from error


def _release_finished(futures: Sequence[Future]) -> list[Future]:
    """Release those of `futures` that have finished, and return the others."""
    pending = []
    for future in futures:
        if future.status == "finished":
            future.release()
        else:
            pending.append(future)
    return pending


def _describe_timeout(paused_workers: Collection[str], running_workers: Collection[str]) -> str:
    if paused_workers:
        cause = (
            f"Dask has paused {min(paused_workers)} for its memory use, which includes the pages "
            "of memory-mapped files: raise the workers' memory limit, or set it to 0"
        )
    elif running_workers:
        cause = "its workers start none of the tasks"
    else:
        cause = "it has no workers left"
    return f"the cluster has been idle for {TIMEOUT_SECONDS:g} s, because {cause}"
