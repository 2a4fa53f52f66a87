"""Loading a kernel from the cache, from a compiler process, or by compiling it in this process.

Every failure is raised as a `KernelError`.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from fusedindex.errors import KernelError
from fusedindex.jit.importing import ForkSafeLock, import_kernel_module
from fusedindex.jit.source import KernelSource, list_numba_overrides
from fusedindex.parallel import run_uninterrupted

if TYPE_CHECKING:
    from fusedindex.jit.background import CompilerResult
    from fusedindex.jit.cache import CacheEntry
    from fusedindex.jit.machine import EntryPoints

# The wait for a compiler process, after which the kernel is compiled in this process.
JOB_TIMEOUT_SECONDS = 20.0
# The wait for any step in this process, including the compilations that other threads began first.
LOAD_TIMEOUT_SECONDS = 300.0

_llvm_lock = ForkSafeLock()  # held while LLVM is imported or used
_jobs: dict[KernelLoader, Future[CompilerResult]] = {}
if hasattr(os, "register_at_fork"):
    # The threads that complete these futures do not exist in a forked child.
    os.register_at_fork(after_in_child=_jobs.clear)


class KernelLoader:
    """Loads one kernel for one `width`. examples: empty values of its argument types."""

    def __init__(self, source: KernelSource, width: int, examples: tuple[Any, ...]) -> None:
        self._source = source
        self._width = width
        self._examples = examples
        self._entry_points: EntryPoints | None = None

    def load(self) -> EntryPoints:
        """Return the entry points. On a cache miss, wait for the compiler."""
        content = b""
        details: list[str] = []
        with self._translate_errors(details):
            if entry_points := self._link_code(self._read_cache):
                return entry_points
            timeout = JOB_TIMEOUT_SECONDS
            if overrides := list_numba_overrides():
                # Only a child process can compile with numba's default settings.
                details.append(f"numba is configured by {', '.join(overrides)}")
                timeout = LOAD_TIMEOUT_SECONDS
                self.start_compiler()
            if job := _jobs.get(self):
                try:
                    result = job.result(timeout)
                except TimeoutError:
                    details.append(f"the compiler process did not finish in {timeout:g} s")
                else:
                    content = result.content
                    details.append(result.error)
            entry_points = self._link_code(partial(self._receive_or_compile, content))
            assert entry_points is not None
            return entry_points

    def poll(self) -> EntryPoints | None:
        """Return the entry points, or None while the kernel is neither cached nor compiled.

        If the compiler process could not run, the kernel is compiled in this process. If it was
        killed, that is not attempted, because the cause (such as lack of memory) may recur here.
        """
        if self._entry_points:
            return self._entry_points
        job = _jobs.get(self)
        if job is None:
            with self._translate_errors([]):
                return None if _llvm_lock.locked() else self._link_code(self._read_cache)
        if not job.done():
            return None
        if job.result().was_killed:
            raise self._create_error([job.result().error])
        return self.load()

    def start_compiler(self) -> None:
        """Start compiling in a child process, unless that was already done."""
        if self._entry_points is None and self not in _jobs:
            background = import_kernel_module("jit.background")
            _jobs[self] = background.start_compiler(self._source, self._width, self._examples)

    def _link_code(self, get_code: Callable[[CacheEntry], bytes | None]) -> EntryPoints | None:
        """Link the object code that `get_code` returns, unless the kernel is already linked."""

        def link_under_lock() -> None:
            with _llvm_lock:
                from fusedindex.jit import machine
                from fusedindex.jit.cache import CacheEntry

                if self._entry_points:
                    return
                machine.check_executable_memory()
                entry = CacheEntry(self._source, self._width, self._examples)
                if object_code := get_code(entry):
                    self._entry_points = machine.link_object_code(object_code)

        if self._entry_points is None:
            run_uninterrupted(link_under_lock, LOAD_TIMEOUT_SECONDS)
        return self._entry_points

    @staticmethod
    def _read_cache(entry: CacheEntry) -> bytes | None:
        return entry.read()

    def _receive_or_compile(self, content: bytes, entry: CacheEntry) -> bytes:
        """Return the code in `content` or in the cache, or else compile it in this process."""
        if object_code := entry.deserialize(content) or entry.read():
            return object_code
        from fusedindex.jit.compiler import compile_object_code

        object_code = compile_object_code(self._source.function, self._width, self._examples)
        if not list_numba_overrides():  # they are not part of the cache key
            entry.write(object_code)
        return object_code

    @contextmanager
    def _translate_errors(self, details: list[str]) -> Iterator[None]:
        """Raise any exception as a `KernelError`, whose message ends with `details`."""
        try:
            yield
        except Exception as error:
            raise self._create_error([f"{type(error).__name__}: {error}", *details]) from error

    def _create_error(self, causes: list[str]) -> KernelError:
        name = ".".join(self._source.qualified_name)
        return KernelError(f"cannot load the kernel {name}: {'; '.join(filter(None, causes))}")
