import gc
import threading
import time
import weakref
from contextlib import suppress

import numpy as np
import pytest
import threadpoolctl

from fusedindex import parallel

TIMEOUT_SECONDS = 60


def test_results_are_ordered_and_errors_propagate():
    assert parallel.run_jobs(abs, range(-50, 0), 3) == list(range(50, 0, -1))
    with pytest.raises(ZeroDivisionError):
        parallel.run_jobs(lambda job: 1 / job, range(-20, 20), 3)


@pytest.mark.parametrize("pool_state", ["busy", "idle", "failing"])
def test_the_pool_retains_no_reference_to_a_job(pool_state):
    def execute_job(job):
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.02)
        elif pool_state == "failing":
            raise ZeroDivisionError
        return job

    released = threading.Event()
    if pool_state == "busy":
        for _ in range(parallel.get_cpu_count()):
            parallel.start_job(released.wait)
    array = np.zeros(4)
    reference = weakref.ref(array)
    gc.disable()
    try:
        with suppress(ZeroDivisionError):
            parallel.run_jobs(execute_job, np.split(array, 4), 2)
        del array
        assert reference() is None
    finally:
        gc.enable()
        released.set()


class PerThreadLibrary(threading.local):
    """A mock controller of a library with one limit per thread."""

    internal_api = "mkl"
    filepath = "faiss-demo/libmkl_rt.so"
    num_threads = 4

    def set_num_threads(self, thread_count):
        self.num_threads = thread_count


@pytest.fixture
def per_thread_library(monkeypatch):
    """Make the mock the only loaded library. Its path must not exclude it from the limit."""
    library = PerThreadLibrary()
    controller = threadpoolctl.ThreadpoolController()
    controller.lib_controllers = [library]
    monkeypatch.setattr(controller, "select", lambda user_api: controller)
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: controller)
    parallel._find_blas_libraries.cache_clear()
    yield library
    parallel._find_blas_libraries.cache_clear()


def get_thread_counts():
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return {library["filepath"]: library["num_threads"] for library in libraries}


def start_holder():
    """Hold the limit on another thread, and return a function that releases it."""
    entered, released = threading.Event(), threading.Event()

    def hold_limit():
        with parallel.limit_blas_threads():
            entered.set()
            released.wait(TIMEOUT_SECONDS)

    def release_limit():
        released.set()
        thread.join()

    thread = threading.Thread(target=hold_limit)
    thread.start()
    assert entered.wait(TIMEOUT_SECONDS)
    return release_limit


def test_the_blas_limit_holds_until_the_last_of_overlapping_callers_exits():
    parallel._find_blas_libraries.cache_clear()  # earlier tests may have loaded more libraries
    original_counts = get_thread_counts()
    release_limit = start_holder()
    with parallel.limit_blas_threads():
        release_limit()
        assert set(get_thread_counts().values()) <= {1}
    assert get_thread_counts() == original_counts


def test_a_per_thread_limit_is_restored_while_another_thread_holds_its_own(per_thread_library):
    with parallel.limit_blas_threads():
        release_limit = start_holder()
        with parallel.limit_blas_threads():
            pass
        assert per_thread_library.num_threads == 1
    restored_count = per_thread_library.num_threads
    release_limit()
    assert restored_count == 4


def test_a_per_thread_limit_applies_to_pool_threads_only_while_it_is_held(per_thread_library):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def get_thread_count(job):
        barrier.wait()
        return per_thread_library.num_threads

    with parallel.limit_blas_threads():
        assert parallel.run_jobs(get_thread_count, range(2), 2) == [1, 1]
    assert parallel.run_jobs(get_thread_count, range(2), 2) == [4, 4]
