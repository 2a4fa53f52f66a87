"""Intrinsics for an inverted file, in LLVM vector instructions. None checks bounds."""

from typing import Any

from llvmlite import ir

from fusedindex.jit.intrinsics import (
    INT8,
    INT16,
    INT32,
    INT64,
    emit_load,
    emit_loop,
    emit_shuffle,
    emit_splat,
    emit_store,
    emit_variable,
    emit_vector_call,
    intrinsic,
)
from fusedindex.jit.machine import detect_cpu
from fusedindex.search.cosine.inverted_file import (
    BIAS_FIELD,
    FIELD_COUNT,
    LANE_COUNT,
    LEVEL_BITS,
    LEVELS_PER_WORD,
    STEP_FIELD,
)

# The indices in the `terms` of `estimate_block`.
SCALE_TERM = 0
ALLOWANCE_TERM = 1
LIMIT_TERM = 2
TERM_COUNT = 3

_INDEX_MASK = (1 << 10) - 1  # the bits of a float32 that `find_smallest` replaces by its index
_EVEN_LEVELS_MASK = 0x0F0F  # of a word
_UNROLLED_WORDS = LANE_COUNT // LEVELS_PER_WORD  # a dimension is a multiple of LANE_COUNT
_FLOAT = ir.FloatType()
_FLOAT_VECTOR = ir.VectorType(_FLOAT, LANE_COUNT)
_INT16_VECTOR = ir.VectorType(INT16, LANE_COUNT)
_INT32_VECTOR = ir.VectorType(INT32, LANE_COUNT)


@intrinsic
def multiply_panel(
    builder: Any, panels: Any, panel: Any, pair_count: Any, levels: Any, output: Any
) -> None:
    """Write the products of the rows of `panels[panel]` and the int16 `levels`.

    They go to the float32 `output`, from `panel * LANE_COUNT`.
    """
    value_count = 2 * LANE_COUNT
    wide_type = ir.VectorType(INT32, value_count)
    first_pair = builder.mul(panel, pair_count)
    sums = emit_variable(builder, _INT32_VECTOR(None))
    with emit_loop(builder, INT64(0), pair_count, 1) as (pair, _):
        index = builder.add(first_pair, pair)
        values = emit_load(builder, panels, index, value_count, ir.VectorType(INT8, value_count))
        level_pairs = emit_splat(builder, emit_load(builder, levels, pair, 4, INT32), LANE_COUNT)
        factors = builder.bitcast(level_pairs, ir.VectorType(INT16, value_count))
        products = builder.mul(builder.sext(values, wide_type), builder.sext(factors, wide_type))
        halves = [
            emit_shuffle(builder, products, [*range(first, value_count, 2)]) for first in (0, 1)
        ]
        builder.store(builder.add(builder.load(sums), builder.add(*halves)), sums)
    emit_store(
        builder, builder.sitofp(builder.load(sums), _FLOAT_VECTOR), output, panel, 4 * LANE_COUNT
    )


def _emit_pair_products(builder: Any, levels: Any, weights: Any) -> Any:
    """Emit, for each i16 lane, the sum of its two unsigned bytes times the two signed `weights`."""
    if "+avx2" in detect_cpu().features:
        # LLVM does not select this instruction for the portable form, which is half as fast.
        bytes_type = ir.VectorType(INT8, 2 * LANE_COUNT)
        function_type = ir.FunctionType(_INT16_VECTOR, [bytes_type, bytes_type])
        function = builder.module.declare_intrinsic("llvm.x86.avx2.pmadd.ub.sw", fnty=function_type)
        return builder.call(
            function, [builder.bitcast(value, bytes_type) for value in (levels, weights)]
        )
    byte_bits = _INT16_VECTOR(INT8.width)
    low_weights = builder.ashr(builder.shl(weights, byte_bits), byte_bits)
    low_products = builder.mul(builder.and_(levels, _INT16_VECTOR(0xFF)), low_weights)
    high_products = builder.mul(builder.lshr(levels, byte_bits), builder.ashr(weights, byte_bits))
    return builder.add(low_products, high_products)


@intrinsic
def estimate_block(
    builder: Any, block: Any, word_count: Any, weights: Any, initial_sum: Any,
    terms: Any, estimates: Any,
) -> Any:  # fmt: skip
    """Write `bias - step * scale * sum` of each item in `block` to the float32 `estimates`.

    Return a bit for each item: set if its estimate, less `step * allowance`, is within the limit.
    The sum is `initial_sum` plus the item's levels times their weights, modulo 2 ** 16.

    weights: (word_count, 2, LANE_COUNT) int16. Each lane has two int8: first the weights of a
        word's even levels, and then those of its odd levels.
    """
    words = builder.gep(block, [INT64(4 * LANE_COUNT * FIELD_COUNT)])
    vector_bytes = 2 * LANE_COUNT
    initial_sums = emit_splat(builder, builder.trunc(initial_sum, INT16), LANE_COUNT)
    sums = emit_variable(builder, initial_sums)
    with emit_loop(builder, INT64(0), word_count, _UNROLLED_WORDS) as (first_word, _):
        total = builder.load(sums)
        for offset in range(_UNROLLED_WORDS):
            word = builder.add(first_word, INT64(offset))
            values = emit_load(builder, words, word, vector_bytes, _INT16_VECTOR)
            for parity in range(2):
                shifted = builder.lshr(values, _INT16_VECTOR(LEVEL_BITS * parity))
                levels = builder.and_(shifted, _INT16_VECTOR(_EVEN_LEVELS_MASK))
                index = builder.add(builder.add(word, word), INT64(parity))
                factors = emit_load(builder, weights, index, vector_bytes, _INT16_VECTOR)
                total = builder.add(total, _emit_pair_products(builder, levels, factors))
        builder.store(total, sums)

    steps, biases = (
        emit_load(builder, block, INT64(field), 4 * LANE_COUNT, _FLOAT_VECTOR)
        for field in (STEP_FIELD, BIAS_FIELD)
    )
    scale, allowance, limit = (
        emit_splat(builder, emit_load(builder, terms, INT64(term), 4, _FLOAT), LANE_COUNT)
        for term in (SCALE_TERM, ALLOWANCE_TERM, LIMIT_TERM)
    )
    products = builder.fmul(builder.sitofp(builder.load(sums), _FLOAT_VECTOR), scale)
    results = builder.fsub(biases, builder.fmul(steps, products))
    emit_store(builder, results, estimates, INT64(0), 4)
    flags = builder.fcmp_ordered("<=", builder.fsub(results, builder.fmul(steps, allowance)), limit)
    return builder.zext(builder.bitcast(flags, ir.IntType(LANE_COUNT)), INT64)


@intrinsic
def find_smallest(builder: Any, values: Any, start: Any, count: Any) -> Any:
    """Return the index of the smallest of `count` non-negative float32 `values` from `start`.

    `count` is a multiple of LANE_COUNT, up to 1024. Values within 1 part in 8,000 count as equal.
    """
    minima = emit_variable(builder, _INT32_VECTOR(2**31 - 1))
    with emit_loop(builder, INT64(0), count, LANE_COUNT) as (offset, _):
        bits = emit_load(builder, values, builder.add(start, offset), 4, _INT32_VECTOR)
        offsets = emit_splat(builder, builder.trunc(offset, INT32), LANE_COUNT)
        indices = builder.add(offsets, _INT32_VECTOR([*range(LANE_COUNT)]))
        keys = builder.or_(builder.and_(bits, _INT32_VECTOR(~_INDEX_MASK)), indices)
        previous = builder.load(minima)
        is_smaller = builder.icmp_unsigned("<", keys, previous)
        builder.store(builder.select(is_smaller, keys, previous), minima)
    minimum = emit_vector_call(builder, "vector.reduce.umin", INT32, builder.load(minima))
    return builder.add(start, builder.zext(builder.and_(minimum, INT32(_INDEX_MASK)), INT64))
