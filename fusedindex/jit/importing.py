"""Lazy import of the modules that define kernels, which small jobs do not need."""

import os
from functools import cache
from importlib import import_module
from threading import Lock, get_ident
from typing import Any

from fusedindex.errors import KernelError
from fusedindex.parallel import run_uninterrupted

IMPORT_TIMEOUT_SECONDS = 300.0
FORK_TIMEOUT_SECONDS = 120.0


class ForkSafeLock:
    """A lock that `os.fork` acquires, so that no child inherits a partial operation.

    After `FORK_TIMEOUT_SECONDS` the fork proceeds, and in the child the lock raises `KernelError`.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._forking_thread_id: int | None = None
        self._is_abandoned = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._acquire_for_fork,
                after_in_parent=self._release_after_fork,
                after_in_child=self._reset_in_child,
            )

    def __enter__(self) -> None:
        if self._is_abandoned:
            raise KernelError(
                "this process was forked during a compilation or import that exceeded the "
                f"timeout of {FORK_TIMEOUT_SECONDS:g} s"
            )
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def _acquire_for_fork(self) -> None:
        if not self._is_abandoned and self._lock.acquire(timeout=FORK_TIMEOUT_SECONDS):
            self._forking_thread_id = get_ident()

    def _release_after_fork(self) -> None:
        if self._forking_thread_id == get_ident():
            self._forking_thread_id = None
            self._lock.release()

    def _reset_in_child(self) -> None:
        self._release_after_fork()
        self._is_abandoned = self._lock.locked()


_import_lock = ForkSafeLock()


@cache
def import_kernel_module(name: str) -> Any:
    """Return the module `fusedindex.<name>`, which `bundled_modules.py` must also list.

    Neither SIGINT nor a fork interrupts the import.
    Raises `KernelError` if the import fails, as it does without llvmlite.
    """

    def import_under_lock() -> Any:
        with _import_lock:
            return import_module(f"fusedindex.{name}")

    try:
        return run_uninterrupted(import_under_lock, IMPORT_TIMEOUT_SECONDS)
    except (ImportError, OSError) as error:
        raise KernelError(f"cannot import the kernel module fusedindex.{name}: {error}") from error
