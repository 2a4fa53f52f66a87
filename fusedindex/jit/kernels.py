"""The decorators that mark functions for compilation, and calling a kernel without numba."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, cast

import numpy as np

from fusedindex.jit.loader import KernelLoader
from fusedindex.jit.source import JIT_OPTIONS, KernelSource
from fusedindex.types import Array

if TYPE_CHECKING:
    from fusedindex.jit.machine import EntryPoints

CACHE_LINE_BYTES = 64


class LazyNumbaFunction:
    """A proxy for the numba function that `factory` returns, which is created at compile time.

    python_function: its source, whose global numbers are part of each caller's cache key.
    """

    def __init__(
        self, factory: Callable[[], Any], python_function: Callable[..., Any] | None = None
    ) -> None:
        self.python_function = python_function
        self._factory = factory

    @cached_property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target

        self._function = self._factory()  # numba holds only a weak reference
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._function)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a function that only kernels call. It is inlined at each call site."""

    def create_dispatcher() -> Any:
        import numba

        return numba.njit(forceinline=True, **JIT_OPTIONS)(function)

    return cast(Function, LazyNumbaFunction(create_dispatcher, function))


class Kernel[**Arguments, Result]:
    """A compiled function that releases the GIL. Its first argument is a compile-time constant.

    The others are contiguous arrays, numbers and tuples of those, and must have the same types in
    each call, or the call raises TypeError. A kernel allocates nothing, checks no bounds and
    returns a number or None.
    """

    def __init__(self, function: Callable[Concatenate[int, Arguments], Result]) -> None:
        self.source = KernelSource.from_function(function)
        self._loaders: dict[int, KernelLoader] = {}
        self._gil_holding: dict[int, Callable[Concatenate[int, Arguments], Result]] = {}
        self._gil_releasing: dict[int, Callable[Concatenate[int, Arguments], Result]] = {}

    def __call__(self, width: int, *arguments: Arguments.args, **_: Arguments.kwargs) -> Result:
        """The first call waits for the compiler on a cache miss, and may raise `KernelError`."""
        if width not in self._gil_releasing:
            KernelSpec(self, width, arguments).load()
        return self._gil_releasing[width](width, *arguments, **_)

    def get_gil_holding_entry(self, width: int) -> Callable[Concatenate[int, Arguments], Result]:
        """Return the entry point that holds the GIL, or this kernel if it is not loaded yet.

        It is for calls of a few microseconds, which is less than a GIL switch takes.
        """
        return self._gil_holding.get(width, self)

    def get_loader(self, width: int, examples: tuple[Any, ...]) -> KernelLoader:
        if width not in self._loaders:
            loader = KernelLoader(self.source, width, _create_empty_like(examples))
            self._loaders.setdefault(width, loader)  # another thread may have added one
        return self._loaders[width]

    def set_entry_points(self, width: int, entry_points: EntryPoints) -> None:
        self._gil_holding[width] = entry_points.gil_holding
        self._gil_releasing[width] = entry_points.gil_releasing


kernel = Kernel


class KernelSpec(NamedTuple):
    """A kernel to load, with example arguments of the types that it will be called with."""

    kernel: Kernel[..., Any]
    width: int
    examples: tuple[Any, ...]

    def load(self) -> None:
        """Load the kernel, waiting for the compiler on a cache miss. May raise `KernelError`."""
        self.kernel.set_entry_points(self.width, self._loader.load())

    def load_if_compiled(self) -> bool:
        """Return whether the kernel is loaded after `KernelLoader.poll`, which may raise."""
        entry_points = self._loader.poll()
        if entry_points:
            self.kernel.set_entry_points(self.width, entry_points)
        return entry_points is not None

    def start_compiler(self) -> None:
        self._loader.start_compiler()

    @property
    def _loader(self) -> KernelLoader:
        return self.kernel.get_loader(self.width, self.examples)


def _create_empty_like(value: Any) -> Any:
    """Return an empty value of the same numba type, with read-only arrays made writable."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_create_empty_like, value))
    if isinstance(value, np.ndarray):
        return np.empty((0,) * value.ndim, value.dtype)
    return type(np.asarray(value).item())()


def allocate_aligned(byte_count: int) -> Array:
    """Return `byte_count` uninitialised bytes, aligned to a cache line for fast vector loads."""
    buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count]
