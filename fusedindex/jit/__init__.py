"""Kernels: functions that numba compiles once per machine, and that then load without numba.

Importing this package imports neither numba nor llvmlite. The modules that do are imported lazily:
`cache`, `machine` and `intrinsics` need llvmlite, and only `compiler` needs numba.
"""

from fusedindex.jit.importing import import_kernel_module
from fusedindex.jit.kernels import KernelSpec, allocate_aligned, inline, kernel
from fusedindex.jit.policy import LoadPolicy

__all__ = [
    "KernelSpec",
    "LoadPolicy",
    "allocate_aligned",
    "import_kernel_module",
    "inline",
    "kernel",
]
