"""Compilation in a child process, so that this process continues to answer queries.

A thread is not sufficient: numba's many objects make the garbage collector pause every thread for
about 0.1 s at a time, and neither exit nor fork is safe during an LLVM call.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import Lock, Thread
from typing import Any, NamedTuple

from fusedindex.jit.source import KernelSource, get_module_directory, is_override_variable

COMPILER_TIMEOUT_SECONDS = 120.0
_ORPHAN_TIMEOUT_SECONDS = 2 * COMPILER_TIMEOUT_SECONDS

_get_compiler_lock = cache(Lock)  # allows one child process at a time
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_compiler_lock.cache_clear)


class CompilerResult(NamedTuple):
    """The outcome of a compiler process.

    content: a serialized cache entry, or empty after a failure that `error` describes.
    was_killed: whether a signal or the timeout terminated the child process.
    """

    content: bytes = b""
    error: str = ""
    was_killed: bool = False


def start_compiler(
    source: KernelSource, width: int, examples: tuple[Any, ...]
) -> Future[CompilerResult]:
    """Queue the compilation of `source` for the constant `width` and the types of `examples`.

    If this process exits first, a running child still writes its kernel to the cache.
    """
    future: Future[CompilerResult] = Future()

    def complete_future() -> None:
        try:
            with _get_compiler_lock():
                result = _run_compiler(source, width, examples)
        except Exception as error:
            result = CompilerResult(error=f"the compiler process did not start: {error}")
        future.set_result(result)

    try:
        Thread(target=complete_future, name="fusedindex compiler", daemon=True).start()
    except RuntimeError as error:  # at interpreter shutdown, or at the thread limit
        future.set_result(CompilerResult(error=f"the compiler process did not start: {error}"))
    return future


def _run_compiler(source: KernelSource, width: int, examples: tuple[Any, ...]) -> CompilerResult:
    interpreter = find_interpreter()
    if interpreter is None:
        return CompilerResult(error="there is no Python executable for a compiler process")
    try:
        process = subprocess.run(
            # -P and -s omit the working directory and the user's site directory from `sys.path`.
            [interpreter, "-P", "-s", "-c", f"import {__name__}; {__name__}.serve_request()"],
            env=build_environment([__name__, source.function.__module__]),
            cwd=interpreter.parent,
            input=pickle.dumps((*source.qualified_name, width, examples)),
            capture_output=True,
            timeout=COMPILER_TIMEOUT_SECONDS,
            start_new_session=True,  # so that it does not receive the terminal's SIGINT
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        error = f"the compiler process timed out after {COMPILER_TIMEOUT_SECONDS:g} s"
        return CompilerResult(error=error, was_killed=True)
    if process.returncode == 0:
        return CompilerResult(process.stdout)
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    error = f"the compiler process exited with status {process.returncode} {last_line}".strip()
    return CompilerResult(error=error, was_killed=process.returncode < 0)


def serve_request() -> None:
    """Compile the kernel that stdin names, and write its cache entry to stdout (in the child)."""
    # The parent cannot enforce its timeout once it has exited.
    faulthandler.dump_traceback_later(_ORPHAN_TIMEOUT_SECONDS, exit=True)
    from fusedindex.jit.cache import CacheEntry

    module_name, kernel_name, width, examples = pickle.load(sys.stdin.buffer)
    source = getattr(import_module(module_name), kernel_name).source
    entry = CacheEntry(source, width, examples)
    object_code = entry.read()
    if object_code is None:
        from fusedindex.jit.compiler import compile_object_code

        object_code = compile_object_code(source.function, width, examples)
        entry.write(object_code)
    sys.stdout.buffer.write(entry.serialize(object_code))


def find_interpreter() -> Path | None:
    """Return the executable of the running Python installation, or None if it has none.

    `sys.executable` is not used: in an embedded interpreter it is empty or the host application.
    """
    if getattr(sys, "frozen", False):
        return None
    if sys.platform == "win32":
        relative_paths = ["Scripts/python.exe", "python.exe"]
    else:
        version = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
        relative_paths = [f"bin/python{version}"]
    for prefix in (sys.exec_prefix, sys.base_exec_prefix):
        for relative_path in relative_paths:
            path = Path(prefix, relative_path)
            if path.is_absolute() and os.access(path, os.X_OK):
                return path
    return None


def build_environment(module_names: Iterable[str]) -> dict[str, str]:
    """Return the environment of a child that imports `module_names`, with numba's defaults."""
    environment = {
        name: value for name, value in os.environ.items() if not is_override_variable(name)
    }
    environment["PYTHONPATH"] = os.pathsep.join(map(str, _build_import_path(module_names)))
    return environment


def _build_import_path(module_names: Iterable[str]) -> list[Path]:
    """Return `sys.path` without relative entries and without the current directory.

    The directories that `module_names` were imported from are always included.
    """
    roots = [_get_import_root(name) for name in module_names]
    entries = [Path(entry) for entry in sys.path if isinstance(entry, str)]
    retained = [entry for entry in entries if entry in roots or _is_independent_of_cwd(entry)]
    # A root that `sys.path` names only by a relative entry must precede other installed copies.
    missing_roots = [root for root in roots if root not in retained]
    return [entry.absolute() for entry in dict.fromkeys([*missing_roots, *retained])]


def _get_import_root(module_name: str) -> Path:
    """Return the directory that contains the top-level package of `module_name`."""
    module_directory = get_module_directory(module_name)
    return [module_directory, *module_directory.parents][module_name.count(".")]


def _is_independent_of_cwd(entry: Path) -> bool:
    """Return whether `entry` is absolute and is not the current directory."""
    try:
        return entry.is_absolute() and not entry.samefile(os.curdir)
    except OSError:  # one of the two is missing or inaccessible
        return True
