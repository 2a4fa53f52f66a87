"""Intrinsics for Hamming distances, in portable LLVM vector instructions. None checks bounds.

`width` is a compile-time constant. `position` indexes `codes`, and `query` indexes `queries`.
"""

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

VECTOR_LENGTH = 16  # the number of codes that one vectorised intrinsic compares
ARGMIN_INDEX_BITS = 16  # in the result of `find_minimum`

_INT16_VECTOR = ir.VectorType(INT16, VECTOR_LENGTH)
_INT32_VECTOR = ir.VectorType(INT32, VECTOR_LENGTH)
_MAX_SCALAR_WIDTH = 64  # scalar population counts are faster up to this width
_REGISTER_BYTES = 32
_PACKED_WIDTHS = (2, 4, 8, 16, 32, 64)  # codes of these widths fill vector registers evenly
_FIELDS_PER_LANE = 4  # 16-bit fields in a 64-bit lane


def _emit_distance(
    builder: Any, width: int, codes: Any, position: Any, queries: Any, query: Any
) -> Any:
    """Emit the distance between `codes[position]` and `queries[query]`, as an i64."""
    vector_bytes = width - width % _REGISTER_BYTES if width > _MAX_SCALAR_WIDTH else 0
    parts = []  # the byte offset and the type of each
    if vector_bytes:
        parts.append((0, ir.VectorType(INT64, vector_bytes // 8)))
    if vector_bytes < width:
        parts.append((vector_bytes, ir.IntType(8 * (width - vector_bytes))))
    total = INT64(0)
    for offset, part_type in parts:
        code_base = builder.gep(codes, [INT64(offset)])
        code_bits = emit_load(builder, code_base, position, width, part_type)
        query_base = builder.gep(queries, [INT64(offset)])
        query_bits = emit_load(builder, query_base, query, width, part_type)
        total = builder.add(total, _emit_popcount(builder, builder.xor(code_bits, query_bits)))
    return total


def _emit_popcount(builder: Any, bits: Any) -> Any:
    """Emit the number of set bits in the integer or vector `bits`, as an i64."""
    if isinstance(bits.type, ir.VectorType):
        counts = emit_vector_call(builder, "ctpop", bits.type, bits)
        return emit_vector_call(builder, "vector.reduce.add", INT64, counts)
    convert = builder.zext if bits.type.width < INT64.width else builder.trunc
    return convert(builder.ctpop(bits), INT64)


def _emit_distances(
    builder: Any, width: int, codes: Any, position: Any, queries: Any, query: Any
) -> Any:
    """Emit the distances of VECTOR_LENGTH codes from `position`, as a vector of i16."""
    if width not in _PACKED_WIDTHS:
        distances = emit_variable(builder, _INT16_VECTOR(None))
        with emit_loop(builder, INT64(0), INT64(VECTOR_LENGTH), 1) as (lane, _):
            code = builder.add(position, lane)
            distance = _emit_distance(builder, width, codes, code, queries, query)
            distance = builder.trunc(distance, INT16)
            emit_store(builder, distance, builder.bitcast(distances, INT8.as_pointer()), lane, 2)
        return builder.load(distances)
    word_type = ir.IntType(8 * min(width, 8))
    words_per_code = 8 * width // word_type.width
    query_words = emit_load(
        builder, queries, query, width, ir.VectorType(word_type, words_per_code)
    )
    query_words = emit_shuffle(builder, query_words, [*range(words_per_code)] * VECTOR_LENGTH)
    code_words = emit_load(builder, codes, position, width, query_words.type)
    differences = builder.xor(code_words, query_words)
    counts = emit_vector_call(builder, "ctpop", differences.type, differences)
    if words_per_code == 1:
        return builder.trunc(counts, _INT16_VECTOR)
    return _emit_code_sums(builder, counts)


def _emit_code_sums(builder: Any, counts: Any) -> Any:
    """Emit each code's sum, as a vector of i16, from the i64 vector of its words' `counts`.

    The counts are small, so several are packed into each lane, which leaves fewer lanes to add.
    """
    field_length = counts.type.count // _FIELDS_PER_LANE
    fields = [
        emit_shuffle(builder, counts, [*range(start, start + field_length)])
        for start in range(0, counts.type.count, field_length)
    ]
    packed = fields.pop()
    for field in reversed(fields):
        packed = builder.or_(builder.shl(packed, packed.type(INT16.width)), field)
    lane_count = VECTOR_LENGTH // _FIELDS_PER_LANE
    while packed.type.count > lane_count:
        even_lanes = emit_shuffle(builder, packed, [*range(0, packed.type.count, 2)])
        odd_lanes = emit_shuffle(builder, packed, [*range(1, packed.type.count, 2)])
        packed = builder.add(even_lanes, odd_lanes)
    code_order = [
        _FIELDS_PER_LANE * lane + field
        for field in range(_FIELDS_PER_LANE)
        for lane in range(lane_count)
    ]
    return emit_shuffle(builder, builder.bitcast(packed, _INT16_VECTOR), code_order)


@intrinsic
def compute_distance(
    builder: Any, width: int, codes: Any, position: Any, queries: Any, query: Any
) -> Any:
    """Return the Hamming distance between `codes[position]` and `queries[query]`."""
    return _emit_distance(builder, width, codes, position, queries, query)


@intrinsic
def match_radius(
    builder: Any, width: int, codes: Any, position: Any, queries: Any, query: Any, radius: Any
) -> Any:
    """Return a bit for each of VECTOR_LENGTH codes from `position`: set if within `radius`."""
    distances = _emit_distances(builder, width, codes, position, queries, query)
    radii = emit_splat(builder, builder.trunc(radius, INT16), VECTOR_LENGTH)
    flags = builder.icmp_signed("<=", distances, radii)
    return builder.zext(builder.bitcast(flags, ir.IntType(VECTOR_LENGTH)), INT64)


@intrinsic
def store_distances(
    builder: Any, width: int, codes: Any, position: Any, queries: Any, query: Any,
    output: Any, offset: Any,
) -> None:  # fmt: skip
    """Write the distances of VECTOR_LENGTH codes from `position` to the int16 `output[offset:]`."""
    distances = _emit_distances(builder, width, codes, position, queries, query)
    emit_store(builder, distances, output, offset, 2)


@intrinsic
def find_minimum(builder: Any, values: Any, start: Any, stop: Any) -> Any:
    """Return the minimum of the int16 `values[start:stop]` as `value << ARGMIN_INDEX_BITS | index`.

    The range is read in whole vectors, so the caller must pad it.
    """
    minima = emit_variable(builder, _INT32_VECTOR(2**31 - 1))
    with emit_loop(builder, start, stop, VECTOR_LENGTH) as (offset, _):
        loaded = builder.zext(emit_load(builder, values, offset, 2, _INT16_VECTOR), _INT32_VECTOR)
        offsets = emit_splat(builder, builder.trunc(offset, INT32), VECTOR_LENGTH)
        indices = builder.add(offsets, _INT32_VECTOR([*range(VECTOR_LENGTH)]))
        keys = builder.or_(builder.shl(loaded, _INT32_VECTOR(ARGMIN_INDEX_BITS)), indices)
        previous = builder.load(minima)
        is_smaller = builder.icmp_unsigned("<", keys, previous)
        builder.store(builder.select(is_smaller, keys, previous), minima)
    minimum = emit_vector_call(builder, "vector.reduce.umin", INT32, builder.load(minima))
    return builder.zext(minimum, INT64)


@intrinsic
def load_bits(builder: Any, bitmap: Any, position: Any) -> Any:
    """Return at least 57 bits of `bitmap` from bit `position`, and 64 if that starts a byte."""
    word = emit_load(builder, bitmap, builder.lshr(position, INT64(3)), 1, INT64)
    return builder.lshr(word, builder.and_(position, INT64(7)))
