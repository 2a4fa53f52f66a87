"""The CPU that kernels are compiled for, and linking their object code into this process."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

_METH_FASTCALL = 0x80


class EntryPoints(NamedTuple):
    """The two functions in a kernel's object code. The field names are their symbols."""

    gil_holding: Callable[..., Any]
    gil_releasing: Callable[..., Any]


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_create_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_PyMethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def detect_cpu() -> Cpu:
    """Return the host CPU, or the one that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` name."""
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some platforms report only the CPU name
            features = ""
    return Cpu(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


def create_target_machine() -> Any:
    """Return an LLVM target machine that is configured like numba's."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = detect_cpu()
    target = llvm.Target.from_triple(cpu.triple)
    relocation_model = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(
        cpu.name, cpu.features, opt=3, reloc=relocation_model, jit=True
    )


def check_executable_memory() -> None:
    """Raise OSError if this process may not make memory executable.

    Linking does not report that failure, and the first call of the kernel would segfault.
    """
    llvm.check_jit_execution()


def link_object_code(object_code: bytes) -> EntryPoints:
    """Return the entry points as built-in functions, whose `self` is the type `np.ndarray`."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    methods = [
        _PyMethodDef(b"kernel", engine.get_function_address(symbol), _METH_FASTCALL)
        for symbol in EntryPoints._fields
    ]
    # Never freed: daemon threads and late finalizers may call a kernel while modules are cleared.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, methods)))
    return EntryPoints(*(_create_builtin_function(method, np.ndarray, None) for method in methods))
