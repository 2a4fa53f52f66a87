"""Compiling a kernel to object code that depends only on Python's C API, and not on numba."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from fusedindex.jit import machine
from fusedindex.jit.source import JIT_OPTIONS

INT8 = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
POINTER = INT8.as_pointer()

# The fields after the object header in NumPy 2's `PyArrayObject_fields` and `PyArray_Descr`.
_OBJECT_HEADER = ir.ArrayType(INT8, object.__basicsize__)
_ARRAY_FIELDS = {
    "data": POINTER,
    "ndim": INT32,
    "shape": INT64.as_pointer(),
    "strides": POINTER,
    "base": POINTER,
    "dtype": POINTER,
    "flags": INT32,
}
_DTYPE_FIELDS = {
    "typeobj": POINTER,
    "kind": INT8,
    "type": INT8,
    "byteorder": INT8,
    "former_flags": INT8,
    "type_num": INT32,
    "flags": INT64,
    "itemsize": INT64,
}
_C_CONTIGUOUS_FLAG = 1
_SWAPPED_BYTE_ORDER = ord(np.dtype(int).newbyteorder().byteorder)


def compile_object_code(
    function: Callable[..., Any], width: int, examples: tuple[Any, ...]
) -> bytes:
    """Compile `function` for the constant `width` and the types of `examples`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("numba's compiler is disabled (NUMBA_DISABLE_JIT)")
    dispatcher = numba.njit(**JIT_OPTIONS)(function)
    dispatcher.compile((types.literal(width), *map(numba.typeof, examples)))
    [compiled] = dispatcher.overloads.values()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    external_symbols = [symbol.name for symbol in module.functions if symbol.is_declaration]
    numba_symbols = [name for name in external_symbols if name.lower().startswith(("numba", "nrt"))]
    if numba_symbols or compiled.library.has_dynamic_globals:
        raise TypeError(f"{function.__name__} needs numba at run time: {numba_symbols}")
    wrappers = compiled.target_context.create_module("entry_points")
    for symbol in machine.EntryPoints._fields:
        builder = _EntryPointBuilder(wrappers, symbol, compiled)
        builder.emit_body(releases_gil=symbol == "gil_releasing")
    module.link_in(llvm.parse_assembly(str(wrappers)))
    return bytes(machine.create_target_machine().emit_object(module))


class _EntryPointBuilder:
    """Emits a `METH_FASTCALL` function that checks and unboxes its arguments for the kernel."""

    def __init__(self, module: Any, symbol: str, compiled: Any) -> None:
        function_type = ir.FunctionType(POINTER, [POINTER, POINTER.as_pointer(), INT64])
        self.function = ir.Function(module, function_type, symbol)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.context = compiled.target_context
        self.descriptor = compiled.fndesc

    def emit_body(self, releases_gil: bool) -> None:
        builder = self.builder
        _, arguments, argument_count = self.function.args
        argument_types, return_type = self.descriptor.argtypes, self.descriptor.restype
        self.emit_check(argument_count, len(argument_types))
        values = [
            self.unbox_value(numba_type, builder.load(builder.gep(arguments, [INT64(index)])))
            for index, numba_type in enumerate(argument_types)
        ]
        self.emit_check(builder.ptrtoint(self.call_c_api("PyErr_Occurred", POINTER), INT64), 0)
        thread_state = self.call_c_api("PyEval_SaveThread", POINTER) if releases_gil else None
        callee = self.context.declare_function(builder.module, self.descriptor)
        status, result = self.context.call_conv.call_function(
            builder, callee, return_type, argument_types, values
        )
        if releases_gil:
            self.call_c_api("PyEval_RestoreThread", ir.VoidType(), thread_state)
        self.emit_check(status.is_error, 0)
        builder.ret(self.box_result(return_type, result))

    def call_c_api(self, name: str, return_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        callee = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(callee, arguments)

    def emit_check(self, value: Any, expected: int, operator: str = "==") -> None:
        """Emit code that raises TypeError unless `value <operator> expected`."""
        is_valid = self.builder.icmp_signed(operator, value, value.type(expected))
        with self.builder.if_then(self.builder.not_(is_valid), likely=False):
            self.call_c_api("PyErr_BadArgument", INT32)
            self.builder.ret(POINTER(None))

    def unbox_value(self, numba_type: Any, value: Any) -> Any:
        if isinstance(numba_type, types.Array):
            return self.unbox_array(numba_type, value)
        if isinstance(numba_type, types.BaseTuple):
            return self.unbox_tuple(numba_type, value)
        if isinstance(numba_type, types.Float):
            return self.call_c_api("PyFloat_AsDouble", ir.DoubleType(), value)
        if isinstance(numba_type, types.Boolean):
            return self.builder.trunc(
                self.call_c_api("PyObject_IsTrue", INT32, value), ir.IntType(1)
            )
        return self.call_c_api("PyLong_AsLongLong", INT64, value)

    def unbox_tuple(self, numba_type: Any, value: Any) -> Any:
        self.emit_check(self.call_c_api("PyTuple_Size", INT64, value), len(numba_type))
        items = [
            self.call_c_api("PyTuple_GetItem", POINTER, value, INT64(index))
            for index in range(len(numba_type))
        ]
        unboxed_items = list(map(self.unbox_value, numba_type, items, strict=True))
        return self.context.make_tuple(self.builder, numba_type, unboxed_items)

    def unbox_array(self, numba_type: Any, value: Any) -> Any:
        builder = self.builder
        expected_dtype = np.dtype(as_dtype(numba_type.dtype))
        ndarray_type = self.function.args[0]
        self.emit_check(self.call_c_api("PyObject_IsInstance", INT32, value, ndarray_type), 1)
        fields = self.load_fields(value, _ARRAY_FIELDS)
        dtype = self.load_fields(fields["dtype"], _DTYPE_FIELDS)
        self.emit_check(fields["ndim"], numba_type.ndim)
        self.emit_check(
            builder.and_(fields["flags"], INT32(_C_CONTIGUOUS_FLAG)), _C_CONTIGUOUS_FLAG
        )
        self.emit_check(dtype["kind"], ord(expected_dtype.kind))
        self.emit_check(dtype["byteorder"], _SWAPPED_BYTE_ORDER, "!=")
        self.emit_check(dtype["itemsize"], expected_dtype.itemsize)
        shape = [
            builder.load(builder.gep(fields["shape"], [INT64(axis)]))
            for axis in range(numba_type.ndim)
        ]
        strides = [INT64(expected_dtype.itemsize)]
        for size in shape[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        array = self.context.make_array(numba_type)(self.context, builder)
        data = builder.bitcast(fields["data"], array.data.type)
        populate_array(array, data, shape, strides, strides[-1], meminfo=None)
        return array._getvalue()

    def load_fields(self, value: Any, field_types: dict[str, Any]) -> dict[str, Any]:
        struct_type = ir.LiteralStructType([_OBJECT_HEADER, *field_types.values()])
        struct = self.builder.bitcast(value, struct_type.as_pointer())
        return {
            name: self.builder.load(self.builder.gep(struct, [INT32(0), INT32(index)]))
            for index, name in enumerate(field_types, 1)
        }

    def box_result(self, numba_type: Any, value: Any) -> Any:
        builder, context = self.builder, self.context
        if numba_type == types.none:
            empty_format = context.insert_const_string(builder.module, "")
            return self.call_c_api("Py_BuildValue", POINTER, empty_format)
        if isinstance(numba_type, types.Float):
            number = context.cast(builder, value, numba_type, types.float64)
            return self.call_c_api("PyFloat_FromDouble", POINTER, number)
        number = context.cast(builder, value, numba_type, types.int64)
        return self.call_c_api("PyLong_FromLongLong", POINTER, number)
