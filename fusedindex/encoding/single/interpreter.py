"""The kernel that executes an encoder's steps on one item.

A step is a row of (opcode, source, source_size, target, target_size, constant_offset). It reads
`source_size` values of the memory from `source`, and writes `target_size` values from `target`.
Its constants start at `constant_offset`.

The memory is float64. Matrix products may use float32, which is twice as fast. The value before a
vector bounds the vector's error, as `error_bounds` does for a batch.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from fusedindex.batch import MAX_FEATURE_VALUE
from fusedindex.encoding.error_bounds import FLOAT32_ERROR
from fusedindex.encoding.projection import MIN_SOFTMAX_EXPONENT
from fusedindex.jit import KernelSpec, inline, kernel
from fusedindex.jit.intrinsics import (
    INT64,
    emit_load,
    emit_loop,
    emit_splat,
    emit_store,
    emit_variable,
    intrinsic,
)
from fusedindex.types import Array, Codes, Floats

# The opcodes, with their constants.
CLIP = 0  # the minima, then the maxima
COPY = 1
SET = 2  # the values
SIGNED_SQRT = 3
STANDARDIZE = 4  # the centres, then the scales
NORMALIZE = 5  # the target norm, and the smallest divisor
MULTIPLY = 6  # the matrix's largest column norm
RELU = 7
COSINE = 8
SOFTMAX = 9
CHECK_MARGIN = 10  # fails unless every value is finite and exceeds the error bound in magnitude

TILE_WIDTH = 32  # the outputs accumulated together; a matrix is (n_tiles, n_inputs, TILE_WIDTH)
_TILE_HEIGHT = 32  # the terms summed in registers before they are added to the float64 memory
_FLOAT64_ERROR = 1e-12  # the analogue of `FLOAT32_ERROR`, with a wide margin
_FLOAT32_UNDERFLOW = 1e-35

_FLOAT32 = ir.FloatType()
_FLOAT64 = ir.DoubleType()


def _emit_tile_product(
    float_type: Any,
    builder: Any,
    memory: Any,
    source: Any,
    row_count: Any,
    target: Any,
    weights: Any,
    weight_offset: Any,
) -> None:
    """Emit LLVM IR that multiplies `row_count` values at `source` by a tile of `weights`.

    The products are summed in `float_type`, then added to the `TILE_WIDTH` values at `target`.
    """
    lane_count = 16 if float_type == _FLOAT32 else 8
    zeros = ir.VectorType(float_type, lane_count)(0.0)
    accumulators = {
        column: emit_variable(builder, zeros) for column in range(0, TILE_WIDTH, lane_count)
    }
    with emit_loop(builder, INT64(0), row_count, 1) as (row, _):
        value = emit_load(builder, memory, builder.add(source, row), 8, _FLOAT64)
        value = emit_splat(builder, builder.fptrunc(value, float_type), lane_count)
        row_offset = builder.add(weight_offset, builder.mul(row, INT64(TILE_WIDTH)))
        for column, accumulator in accumulators.items():
            offset = builder.add(row_offset, INT64(column))
            factors = emit_load(builder, weights, offset, 4, ir.VectorType(_FLOAT32, lane_count))
            product = builder.fmul(builder.fpext(factors, value.type), value, flags=["contract"])
            total = builder.fadd(builder.load(accumulator), product, flags=["contract"])
            builder.store(total, accumulator)

    vector_type = ir.VectorType(_FLOAT64, lane_count)
    for column, accumulator in accumulators.items():
        address = builder.add(target, INT64(column))
        previous = emit_load(builder, memory, address, 8, vector_type)
        total = builder.fadd(previous, builder.fpext(builder.load(accumulator), vector_type))
        emit_store(builder, total, memory, address, 8)


_add_float32_tile = intrinsic(partial(_emit_tile_product, _FLOAT32))
_add_float64_tile = intrinsic(partial(_emit_tile_product, _FLOAT64))


@inline
def _compute_norm(values: Floats) -> float:
    """Return the Euclidean norm of `values`. Four accumulators hide the latency of addition."""
    sum0 = sum1 = sum2 = sum3 = 0.0
    for index in range(0, len(values) - 3, 4):
        sum0 += values[index] ** 2
        sum1 += values[index + 1] ** 2
        sum2 += values[index + 2] ** 2
        sum3 += values[index + 3] ** 2
    for index in range(len(values) & ~3, len(values)):
        sum0 += values[index] ** 2
    return float(np.sqrt(sum0 + sum1 + sum2 + sum3))


@inline
def _update_vector(opcode: int, values: Floats, constants: Floats) -> None:
    """Execute a step that overwrites `values`."""
    size = len(values)
    if opcode == SET:
        for index in range(size):
            values[index] = constants[index]
    elif opcode == CLIP:
        for index in range(size):
            values[index] = min(max(values[index], constants[index]), constants[size + index])
    elif opcode == SIGNED_SQRT:
        for index in range(size):
            values[index] = np.copysign(np.sqrt(abs(values[index])), values[index])
    elif opcode == STANDARDIZE:
        scales = constants[size:]
        for index in range(size):
            values[index] = (values[index] - constants[index]) * scales[index]
    elif opcode == RELU:
        for index in range(size):
            values[index] = 0.0 if values[index] < 0 else values[index]
    elif opcode == COSINE:
        for index in range(size):
            values[index] = np.cos(values[index])
    else:
        if opcode == NORMALIZE:
            factor = constants[0] / max(_compute_norm(values), constants[1])
        else:  # SOFTMAX
            maximum = values[0]
            for index in range(size):
                maximum = max(maximum, values[index])
            total = 0.0
            for index in range(size):
                values[index] = np.exp(max(values[index] - maximum, MIN_SOFTMAX_EXPONENT))
                total += values[index]
            factor = 1 / total
        for index in range(size):
            values[index] *= factor


@kernel
def run_steps(
    _: int,
    steps: Array,
    constants: Floats,
    weights: Floats,
    input_count: int,
    memory: Floats,
    code: Codes,
    use_float32: bool,
) -> bool:
    """Execute `steps` and write `code`. Return whether the inputs are valid and all bits certain.

    weights: the float32 tiles of each MULTIPLY step, in order.
    memory: `input_count` feature values, followed by zeros.
    """
    relative_error = FLOAT32_ERROR if use_float32 else _FLOAT64_ERROR
    underflow = _FLOAT32_UNDERFLOW if use_float32 else 0.0
    failure_count = 0
    weight_offset = 0
    for index in range(input_count):
        failure_count += not abs(memory[index]) <= MAX_FEATURE_VALUE  # NaN fails too

    for step in range(len(steps)):
        opcode, source, source_size = steps[step, 0], steps[step, 1], steps[step, 2]
        target, target_size, constant_offset = steps[step, 3], steps[step, 4], steps[step, 5]
        inputs = memory[source : source + source_size]
        outputs = memory[target : target + target_size]
        if opcode == MULTIPLY:
            for tile in range(target, target + target_size, TILE_WIDTH):
                for row in range(0, source_size, _TILE_HEIGHT):
                    height = min(_TILE_HEIGHT, source_size - row)
                    if use_float32:
                        _add_float32_tile(
                            memory, source + row, height, tile, weights, weight_offset
                        )
                    else:
                        _add_float64_tile(
                            memory, source + row, height, tile, weights, weight_offset
                        )
                    weight_offset += height * TILE_WIDTH
            error = memory[source - 1] + relative_error * _compute_norm(inputs) + underflow
            memory[target - 1] += error * constants[constant_offset] + underflow
        elif opcode == COPY:
            for index in range(target_size):
                outputs[index] = inputs[index]
        elif opcode == CHECK_MARGIN:
            error = memory[source - 1]
            for index in range(source_size):
                failure_count += not error < abs(inputs[index]) < np.inf
        else:
            _update_vector(opcode, outputs, constants[constant_offset:])

    projections = memory[input_count:]
    for byte in range(code.shape[1]):
        signs = 0
        for bit in range(8):
            signs |= (projections[8 * byte + bit] > 0) << bit
        code[0, byte] = signs
    return failure_count == 0


def list_calls() -> list[KernelSpec]:
    """Return the kernel with example arguments of the types that it is compiled for."""
    steps = np.empty((0, 6), np.int64)
    vector = np.empty(0)
    weights = np.empty(0, np.float32)
    code = np.empty((0, 0), np.uint8)
    return [KernelSpec(run_steps, 0, (steps, vector, weights, 0, vector, code, False))]
