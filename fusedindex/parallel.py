"""The shared thread pool for work that releases the GIL, and the limit on BLAS's own threads.

The pool is not a `ThreadPoolExecutor`, which rejects jobs once the main thread has exited: a save
from `atexit`, and threads that outlive the main thread, need the pool too.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from itertools import filterfalse
from queue import SimpleQueue
from threading import Lock, Thread, get_ident, local
from typing import Any

type _Task = tuple[Future[Any], Callable[[], Any]]
type _ContextFactory = Callable[[], AbstractContextManager[Any]]
type _OriginalLimits = dict[str, tuple[Any, int]]  # library path to controller and thread count

# Libraries that are imported lazily, such as filelock, may need this module, whose first import
# fails once the main thread has exited.
with suppress(RuntimeError):
    import_module("concurrent.futures.thread")


def get_cpu_count() -> int:
    """Return the number of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


class _ThreadState(local):
    def __init__(self) -> None:
        self.worker_context: _ContextFactory = nullcontext


_thread_state = _ThreadState()


@contextmanager
def _set_worker_context(create_context: _ContextFactory) -> Iterator[None]:
    """Make pool threads enter `create_context()` while they execute this thread's jobs."""
    previous = _thread_state.worker_context
    try:
        _thread_state.worker_context = create_context
        yield
    finally:
        _thread_state.worker_context = previous


def _execute_task(future: Future[Any], function: Callable[[], Any]) -> None:
    """Complete `future` with the result or exception of `function()`, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def _serve_tasks(tasks: SimpleQueue[_Task]) -> None:
    while True:
        _execute_task(*tasks.get())


@cache
def _get_task_queue() -> SimpleQueue[_Task]:
    """Return the pool's queue. The first call starts its threads."""
    tasks: SimpleQueue[_Task] = SimpleQueue()
    with suppress(RuntimeError):  # at interpreter shutdown: callers then execute their own jobs
        for _ in range(get_cpu_count()):
            Thread(target=_serve_tasks, args=(tasks,), name="fusedindex", daemon=True).start()
    return tasks


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_get_task_queue.cache_clear)


def run_jobs[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], thread_count: int
) -> list[Result]:
    """Return `function(job)` for each of `jobs`, in order, from at most `thread_count` threads.

    The calling thread also executes jobs, so a busy pool delays nothing. After an error or SIGINT
    no further job starts, and running jobs are awaited: keep each job short. Afterwards the pool
    references no job, result or error, since Windows cannot delete a file that one of those maps.
    """
    if thread_count == 1 or len(jobs) < 2:
        return [function(job) for job in jobs]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    # A cancelled task stays in the queue, so its closure must reach `function` only via this list.
    pending = [(index, function, job) for index, job in enumerate(jobs)][::-1]
    create_context = _thread_state.worker_context

    def run_pending_jobs() -> None:
        try:
            while True:
                try:
                    index, job_function, job = pending.pop()
                except IndexError:
                    return
                results[index] = job_function(job)
        finally:
            pending.clear()

    def run_worker() -> None:
        try:
            with create_context():
                run_pending_jobs()
        except BaseException as error:
            errors.append(error)

    workers: list[Future[None]] = [Future() for _ in range(min(thread_count, len(jobs)) - 1)]
    try:
        try:
            for worker in workers:
                _get_task_queue().put((worker, run_worker))
            run_pending_jobs()
        finally:
            pending.clear()
            for worker in [worker for worker in workers if not worker.cancel()]:
                worker.result()
        if errors:
            raise errors[0]
        return [results[index] for index in range(len(jobs))]
    finally:
        errors.clear()
        results.clear()


def start_job[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Queue `function` on the pool, and return a callable that waits for its result.

    If no pool thread has started `function` by then, that callable executes it.
    """
    future: Future[Result] = Future()
    _get_task_queue().put((future, function))
    return lambda: function() if future.cancel() else future.result()


def run_uninterrupted[Result](
    function: Callable[[], Result], timeout_seconds: float | None = None
) -> Result:
    """Call `function` on its own thread. SIGINT or the timeout ends the wait, but not the call."""
    future: Future[Result] = Future()
    try:
        Thread(target=_execute_task, args=(future, function), daemon=False).start()
    except RuntimeError:  # at interpreter shutdown, or at the thread limit
        return function()
    if not wait([future], timeout_seconds).done:
        raise TimeoutError(f"timed out after {timeout_seconds:g} s")
    return future.result()


def _has_per_thread_limit(library: Any) -> bool:
    """Return whether threadpoolctl limits `library` for the calling thread only.

    It does so for MKL, and for OpenBLAS on OpenMP, except with the process-wide OpenMP of Windows.
    """
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp") and os.name != "nt"
    return bool(library.internal_api == "mkl")


@cache
def _find_blas_libraries(is_scipy_loaded: bool) -> list[Any]:
    """Return the loaded libraries. The slow search is repeated only when SciPy loads its own."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_thread_count(library: Any, thread_count: int) -> None:
    library.set_num_threads(thread_count)
    # threadpoolctl ignores other threads' calls for OpenBLAS until this thread gives up control.
    if library.internal_api == "openblas":
        library.clear_controlling_thread()


def _apply_limits(libraries: Iterable[Any], original_limits: _OriginalLimits) -> None:
    """Limit each library that is not in `original_limits`, and record its thread count there."""
    # All are read first, because libraries that share an OpenMP runtime share one setting.
    new_limits = {
        library.filepath: (library, library.num_threads)
        for library in libraries
        if library.filepath not in original_limits
    }
    original_limits.update(new_limits)
    for library, _ in new_limits.values():
        _set_thread_count(library, 1)


def _restore_limits(original_limits: _OriginalLimits) -> None:
    while original_limits:
        _, (library, thread_count) = original_limits.popitem()
        _set_thread_count(library, thread_count)


class _ProcessWideLimit:
    """The limit on libraries with one setting per process. The last holder restores it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._holders: dict[object, int] = {}  # token to thread id
        self._original_limits: _OriginalLimits = {}

    def acquire(self, token: object, libraries: Iterable[Any]) -> None:
        with self._lock:
            self._holders[token] = get_ident()
            _apply_limits(libraries, self._original_limits)

    def release(self, token: object) -> None:
        with self._lock:
            self._holders.pop(token, None)
            self._restore_if_unheld()

    def reset_after_fork(self) -> None:
        """Drop the holders of all threads but the one that forked."""
        self._lock = Lock()
        self._holders = {
            token: thread_id
            for token, thread_id in self._holders.items()
            if thread_id == get_ident()
        }
        self._restore_if_unheld()

    def _restore_if_unheld(self) -> None:
        if not self._holders:
            _restore_limits(self._original_limits)


_process_wide_limit = _ProcessWideLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_wide_limit.reset_after_fork)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run each BLAS call on its calling thread, here and in the jobs of `run_jobs`."""
    libraries = _find_blas_libraries("scipy.linalg" in sys.modules)
    token = object()
    thread_limits: _OriginalLimits = {}
    try:
        _apply_limits(filter(_has_per_thread_limit, libraries), thread_limits)
        _process_wide_limit.acquire(token, filterfalse(_has_per_thread_limit, libraries))
        with _set_worker_context(limit_blas_threads):
            yield
    finally:
        _process_wide_limit.release(token)
        _restore_limits(thread_limits)
