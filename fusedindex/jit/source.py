"""The inputs of a compilation: a kernel's source with its digest, and numba's settings."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from fusedindex import __version__

# Kernels allocate nothing, so they need no reference counting (`_nrt`), which would cost more than
# the scan of a small cell.
JIT_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

_SUPPORTED_VARIABLES = frozenset(
    {
        "NUMBA_CACHE_DIR",
        "NUMBA_CPU_FEATURES",
        "NUMBA_CPU_NAME",
        "NUMBA_NUM_THREADS",  # affects only `parallel=True`, which no kernel uses
    }
)
_CONFIG_FILE = Path(".numba_config.yaml")  # numba reads it from the current directory


def is_override_variable(name: str) -> bool:
    """Return whether environment variable `name` is a numba setting that kernels must ignore."""
    return name.startswith("NUMBA_") and name not in _SUPPORTED_VARIABLES


def list_numba_overrides() -> list[str]:
    """Return the settings that may stop numba in this process or change the code it generates."""
    overrides = sorted(filter(is_override_variable, os.environ))
    if os.path.isfile(_CONFIG_FILE):  # noqa: PTH113 (`Path.is_file` can raise PermissionError)
        overrides.append(str(_CONFIG_FILE))
    if getattr(sys.modules.get("numba.core.config"), "DISABLE_JIT", False):
        overrides.append("numba.config.DISABLE_JIT")
    return overrides


class KernelSource(NamedTuple):
    """A kernel's Python function, and the digest that invalidates its cached object code.

    digest: of `fusedindex.jit`, and of the packages of `function` and of the functions defined
        before it that it calls, as they were at import time.
    """

    function: Callable[..., Any]
    digest: str

    @staticmethod
    def from_function(function: Callable[..., Any]) -> KernelSource:
        module_names = [callee.__module__ for callee in _list_functions(function)]
        digests = dict.fromkeys(map(_hash_package, [*module_names, __name__]))
        return KernelSource(function, " ".join([__version__, *digests]))

    @property
    def qualified_name(self) -> tuple[str, str]:
        return self.function.__module__, self.function.__qualname__

    def collect_constants(self) -> dict[str, Number]:
        """Return the global numbers that numba compiles into the kernel, by qualified name.

        `digest` does not cover those that are imported from another package. A kernel must read
        them as plain names, not as attributes of a module.
        """
        return {
            f"{function.__module__}.{name}": value
            for function in _list_functions(self.function)
            for name in _iter_global_names(function.__code__)
            if isinstance(value := function.__globals__.get(name), Number)
        }


def _list_functions(kernel_function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Return `kernel_function`, and the inlined functions and intrinsics that it reaches."""
    functions = [kernel_function]
    for function in functions:  # grows by each function that is called
        for name in _iter_global_names(function.__code__):
            callee = _unwrap_function(function.__globals__.get(name))
            if callee and callee not in functions:
                functions.append(callee)
    return functions


def _iter_global_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


def _unwrap_function(value: object) -> FunctionType | None:
    """Return the Python function of `value`, if that is an inlined function or an intrinsic."""
    function = getattr(value, "python_function", None)
    if isinstance(function, partial):
        function = function.func
    return function if isinstance(function, FunctionType) else None


def get_module_directory(module_name: str) -> Path:
    """Return the directory of an imported module. In a frozen program it may not exist."""
    return Path(sys.modules[module_name].__file__ or "").parent


def _hash_package(module_name: str) -> str:
    """Return a digest of all modules in the package that contains `module_name`."""
    return _hash_directory(get_module_directory(module_name), module_name.rpartition(".")[0])


@cache
def _hash_directory(directory: Path, package_name: str) -> str:
    sources = [path.read_bytes() for path in sorted(directory.glob("*.py"))]
    return xxh3_128_hexdigest(b"".join(sources or _iter_bytecode(directory, package_name)))


def _iter_bytecode(directory: Path, package_name: str) -> Iterator[bytes]:
    """Yield the bytecode of each module of a frozen, zipped or sourceless package."""
    for module in pkgutil.iter_modules([str(directory)], f"{package_name}."):
        spec: Any = find_spec(module.name)
        yield repr(_normalize_constant(spec.loader.get_code(module.name))).encode()


def _normalize_constant(value: Any) -> Any:
    """Return a code object or one of its constants in a form whose `repr` is reproducible.

    The output of `marshal` is not: it depends on reference counts.
    """
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, list(map(_normalize_constant, value.co_consts))
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value
