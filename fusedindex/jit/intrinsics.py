"""Helpers that emit portable LLVM vector instructions for kernels. None checks bounds."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from llvmlite import ir

from fusedindex.jit.kernels import CACHE_LINE_BYTES, LazyNumbaFunction

INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

# The arguments of `llvm.prefetch` after the address.
_READ_ACCESS = INT32(0)
_MAX_LOCALITY = INT32(3)
_DATA_CACHE = INT32(1)


def intrinsic(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)`, which returns an i64 or None, callable in kernels.

    It receives a Python int for `width`, a byte pointer for an array, and an i64 for a number.
    """
    return LazyNumbaFunction(partial(_create_intrinsic, emit), emit)


def _create_intrinsic(emit: Callable[..., Any]) -> Any:
    from numba import extending, types

    emit_signature = signature(emit)
    parameter_names = list(emit_signature.parameters)[1:]

    def infer_types(_: Any, *argument_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, values: Sequence[Any]) -> Any:
            def lower_argument(name: str, numba_type: Any, value: Any) -> Any:
                if name == "width":
                    return numba_type.literal_value
                if isinstance(numba_type, types.Array):
                    value = context.make_array(numba_type)(context, builder, value).data
                if isinstance(value.type, ir.PointerType):
                    return builder.bitcast(value, INT8.as_pointer())
                return context.cast(builder, value, numba_type, types.int64)

            arguments = map(lower_argument, parameter_names, argument_types, values, strict=False)
            return emit(builder, *arguments) or INT64(0)

        return types.int64(*argument_types), generate_code

    infer_types.__signature__ = emit_signature  # type: ignore[attr-defined]
    return extending.intrinsic(prefer_literal=True)(infer_types)


def _compute_address(builder: Any, base: Any, index: Any, stride: int, value_type: Any) -> Any:
    byte_pointer = builder.gep(base, [builder.mul(index, INT64(stride))])
    return builder.bitcast(byte_pointer, value_type.as_pointer())


def emit_load(builder: Any, base: Any, index: Any, stride: int, value_type: Any) -> Any:
    """Emit an unaligned load from the address `base + index * stride`."""
    return builder.load(_compute_address(builder, base, index, stride, value_type), align=1)


def emit_store(builder: Any, value: Any, base: Any, index: Any, stride: int) -> None:
    """Emit an unaligned store to the address `base + index * stride`."""
    builder.store(value, _compute_address(builder, base, index, stride, value.type), align=1)


def emit_shuffle(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    """Emit a vector of the elements of `vector` at the indices `lanes`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(lanes))


def emit_splat(builder: Any, value: Any, lane_count: int) -> Any:
    """Emit a vector of `lane_count` copies of the scalar `value`."""
    vector = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
    return emit_shuffle(builder, vector, [0] * lane_count)


def emit_vector_call(builder: Any, name: str, return_type: Any, vector: Any) -> Any:
    """Emit a call of the intrinsic `llvm.<name>` on `vector`."""
    symbol = f"llvm.{name}.v{vector.type.count}{vector.type.element}"
    function_type = ir.FunctionType(return_type, [vector.type])
    return builder.call(builder.module.declare_intrinsic(symbol, fnty=function_type), [vector])


def emit_variable(builder: Any, value: Any) -> Any:
    """Return a pointer to a stack slot that is initialised to `value`."""
    from numba.core import cgutils

    return cgutils.alloca_once_value(builder, value)


def emit_loop(builder: Any, start: Any, stop: Any, step: int) -> Any:
    """Return a context manager that emits a loop, and yields its index and iteration number."""
    from numba.core import cgutils

    return cgutils.for_range_slice(builder, start, stop, INT64(step))


@intrinsic
def count_trailing_zeros(builder: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, which must not be zero."""
    return builder.cttz(word, ir.IntType(1)(1))


@intrinsic
def prefetch_bytes(builder: Any, array: Any, offset: Any, byte_count: Any) -> None:
    """Prefetch `byte_count` bytes of `array` from byte `offset`. They may be out of bounds."""
    function_type = ir.FunctionType(ir.VoidType(), [array.type, INT32, INT32, INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
    start = builder.gep(array, [offset])
    with emit_loop(builder, INT64(0), byte_count, CACHE_LINE_BYTES) as (index, _):
        address = builder.gep(start, [index])
        builder.call(function, [address, _READ_ACCESS, _MAX_LOCALITY, _DATA_CACHE])


def _create_stack_allocation_intrinsic() -> Any:
    from numba import extending, types
    from numba.core import cgutils

    def infer_types(_: Any, count: Any) -> Any:
        def generate_code(_: Any, builder: Any, *unused: Any) -> Any:
            return cgutils.alloca_once(builder, INT16, size=count.literal_value)

        return types.CPointer(types.int16)(count), generate_code

    return extending.intrinsic(prefer_literal=True)(infer_types)


allocate_on_stack: Any = LazyNumbaFunction(_create_stack_allocation_intrinsic)
"""Allocate a constant number of int16 values on the stack, and return a pointer to them."""
