"""The bit-sliced scan, for a batch of queries or for repeated single queries.

A tile of 512 codes is transposed once into bit planes: each plane holds one bit of every code. Let
x be a code and q a query of n bits, |x| the number of ones in x, and s the number of ones that x
has at the bits where q has its minority value. With v = 2 s + n - |x|,

    distance = |q| + n - v   if the minority value of q is 1,
    distance = |q| - n + v   otherwise.

So a query sums at most half of the planes, with carry-save adders that process all 512 codes at
once and need no population count. The term n - |x| is computed once for all queries.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from fusedindex.jit import allocate_aligned, inline, kernel
from fusedindex.jit.intrinsics import (
    INT16,
    INT64,
    emit_load,
    emit_loop,
    emit_splat,
    emit_store,
    emit_variable,
    intrinsic,
)
from fusedindex.search.target import TILE_SIZE
from fusedindex.types import Array, Codes

WORDS_PER_PLANE = TILE_SIZE // 64
_PLANE_TYPE = ir.VectorType(INT64, WORDS_PER_PLANE)
_PLANE_BYTES = TILE_SIZE // 8
_PLANES_PER_ITERATION = 16  # of the loop that sums a query's planes

# The rows of a tile's `planes`, an int64 array of shape (row_count, WORDS_PER_PLANE).
FLAGS_ROW = 0  # the output of `match_tile`; cached tiles are shared, so it goes to a workspace
_ZERO_ROW = 1  # all zeros
_FIRST_DIGIT_ROW = 2  # the binary digits of n - |x|
_FIRST_BIT_ROW = 16  # the bit planes


def allocate_tiles(width: int, tile_count: int) -> Array:
    """Return the planes of `tile_count` tiles, uninitialised except for the zero row."""
    row_count = _FIRST_BIT_ROW + 8 * max(width, 8)
    buffer = allocate_aligned(tile_count * row_count * _PLANE_BYTES)
    tiles = buffer.view(np.int64).reshape(tile_count, row_count, WORDS_PER_PLANE)
    tiles[:, _ZERO_ROW] = 0
    return tiles


def allocate_workspace(width: int, query_count: int, has_tile: bool = True) -> tuple[Array, Array]:
    """Return one thread's `planes` and `selections`.

    planes: those of one tile, or only the flags row unless `has_tile`.
    selections: uint16, one row per query, which `select_planes` fills.
    """
    if has_tile:
        planes = allocate_tiles(width, 1)[0]
    else:
        planes = np.empty((FLAGS_ROW + 1, WORDS_PER_PLANE), np.int64)
    return planes, np.empty((query_count, _count_selected_planes(width) + 1), np.uint16)


def _count_selected_planes(width: int) -> int:
    """Return half of the bit count, rounded up to a multiple of _PLANES_PER_ITERATION."""
    return 4 * width + -4 * width % _PLANES_PER_ITERATION


def _count_digits(width: int) -> int:
    """Return enough binary digits for v, which is at most 3n/2, and for one iteration's sum."""
    return max(12 * width + 1, _PLANES_PER_ITERATION).bit_length()


@inline
def select_planes(width: int, queries: Codes, query: int, selections: Array) -> None:
    """Fill `selections[query]` with the planes where the query has its minority value.

    The entries are offsets in words, padded with that of the zero row. The last entry is |q|.
    """
    one_count = 0
    for bit in range(8 * width):
        one_count += queries[query, bit >> 3] >> (bit & 7) & 1
    majority_value = int(one_count > 4 * width)
    selected_count = 0
    for bit in range(8 * width):
        selections[query, selected_count] = (_FIRST_BIT_ROW + bit) * WORDS_PER_PLANE
        selected_count += (queries[query, bit >> 3] >> (bit & 7) & 1) ^ majority_value
    for index in range(selected_count, selections.shape[1]):
        selections[query, index] = _ZERO_ROW * WORDS_PER_PLANE
    selections[query, -1] = one_count


@inline
def slice_tile(width: int, codes: Codes, start: int, stop: int, planes: Array) -> None:
    """Fill `planes` from `codes[start:stop]`. Bit j of a plane belongs to code `start + j`."""
    for word_start in range(0, width, 8):
        byte_offset = max(0, min(word_start, width - 8))  # the last word overlaps the previous one
        first_row = _FIRST_BIT_ROW + 8 * byte_offset
        for code in range(stop - start):
            word = _load_word(width, codes, start + code, byte_offset)
            planes[first_row + (code & 63), code >> 6] = word
        # Transpose each 64 x 64 bit matrix, by swapping off-diagonal blocks of halving size.
        shift = 32
        mask = 0xFFFFFFFF
        while shift:
            for pair in range(32):
                _swap_blocks(planes, first_row + pair + (pair & -shift), shift, mask)
            shift >>= 1
            mask ^= mask << shift
    _store_zero_counts(width, planes)


@kernel
def slice_tiles(width: int, codes: Codes, tiles: Array) -> None:
    """Fill `tiles`, from `allocate_tiles`, with the planes of all `codes`."""
    for tile in range(len(tiles)):
        stop = min((tile + 1) * TILE_SIZE, len(codes))
        slice_tile(width, codes, tile * TILE_SIZE, stop, tiles[tile])


@inline
def match_tile(
    width: int, planes: Array, selections: Array, query: int, radius: int, output: Array
) -> bool:
    """Flag in `output[FLAGS_ROW]` the codes within `radius`, and return whether there is any."""
    bit_count = 8 * width
    one_count = np.int64(selections[query, -1])
    radius = min(radius, bit_count)
    if 2 * one_count <= bit_count:
        threshold = one_count + bit_count - radius
        return bool(_compare_sums(width, planes, selections, query, threshold, 0, output))
    threshold = radius + bit_count - one_count + 1
    return bool(_compare_sums(width, planes, selections, query, threshold, -1, output))


@intrinsic
def _load_word(builder: Any, width: int, codes: Any, position: Any, byte_offset: Any) -> Any:
    """Return up to 8 bytes of `codes[position]` from `byte_offset`."""
    word_type = ir.IntType(8 * min(width, 8))
    word = emit_load(builder, builder.gep(codes, [byte_offset]), position, width, word_type)
    return builder.zext(word, INT64)


@intrinsic
def _swap_blocks(builder: Any, planes: Any, row: Any, shift: Any, mask: Any) -> None:
    """Swap the bits `mask << shift` of plane `row` with the bits `mask` of plane `row + shift`."""
    other_row = builder.add(row, shift)
    low = _emit_plane_load(builder, planes, row)
    high = _emit_plane_load(builder, planes, other_row)
    shifts = emit_splat(builder, shift, WORDS_PER_PLANE)
    masks = emit_splat(builder, mask, WORDS_PER_PLANE)
    differences = builder.and_(builder.xor(builder.lshr(low, shifts), high), masks)
    new_low = builder.xor(low, builder.shl(differences, shifts))
    emit_store(builder, new_low, planes, row, _PLANE_BYTES)
    emit_store(builder, builder.xor(high, differences), planes, other_row, _PLANE_BYTES)


def _emit_plane_load(builder: Any, planes: Any, row: Any) -> Any:
    return emit_load(builder, planes, row, _PLANE_BYTES, _PLANE_TYPE)


def _emit_plane_sum(
    builder: Any,
    digits: list[Any],
    plane_count: int,
    planes_per_iteration: int,
    load_plane: Callable[[Any], Any],
) -> list[Any]:
    """Emit the addition of `load_plane(index)`, for each index below `plane_count`, to counters.

    digits: the counters' initial binary digits, least significant first, each a plane.
    planes_per_iteration: a power of two that divides `plane_count`.
    Returns the final digits.
    """
    variables = [emit_variable(builder, digit) for digit in digits]
    with emit_loop(builder, INT64(0), INT64(plane_count), planes_per_iteration) as (start, _):
        digits = [builder.load(variable) for variable in variables]

        def emit_carry(offset: int, level: int) -> Any:
            """Add `2**level` planes to the lowest `level` digits, and return the carry."""
            if level == 0:
                return load_plane(builder.add(start, INT64(offset)))
            left = emit_carry(offset, level - 1)
            right = emit_carry(offset + 2 ** (level - 1), level - 1)
            digit = digits[level - 1]
            parity = builder.xor(left, right)
            digits[level - 1] = builder.xor(digit, parity)
            return builder.or_(builder.and_(left, right), builder.and_(parity, digit))

        level_count = planes_per_iteration.bit_length() - 1
        carry = emit_carry(0, level_count)
        for level, digit in enumerate(digits[level_count:], level_count):
            digits[level] = builder.xor(digit, carry)
            carry = builder.and_(digit, carry)
        for variable, digit in zip(variables, digits, strict=True):
            builder.store(digit, variable)
    return [builder.load(variable) for variable in variables]


@intrinsic
def _store_zero_counts(builder: Any, width: int, planes: Any) -> None:
    """Write the digits of each code's n - |x| to `planes`."""

    def load_inverted_plane(bit: Any) -> Any:
        row = builder.add(bit, INT64(_FIRST_BIT_ROW))
        return builder.not_(_emit_plane_load(builder, planes, row))

    zeros = [_PLANE_TYPE(0)] * _count_digits(width)
    digits = _emit_plane_sum(builder, zeros, 8 * width, 8, load_inverted_plane)
    for row, digit in enumerate(digits, _FIRST_DIGIT_ROW):
        emit_store(builder, digit, planes, INT64(row), _PLANE_BYTES)


@intrinsic
def _compare_sums(
    builder: Any, width: int, planes: Any, selections: Any, query: Any,
    threshold: Any, invert_mask: Any, output: Any,
) -> Any:  # fmt: skip
    """Flag the codes with v >= `threshold`, or the others if `invert_mask` is -1 rather than 0.

    The flags go to `output[FLAGS_ROW]`. Returns whether any is set.
    """
    plane_count = _count_selected_planes(width)
    selection = builder.gep(selections, [builder.mul(query, INT64(2 * (plane_count + 1)))])

    def load_selected_plane(index: Any) -> Any:
        word_offset = builder.zext(emit_load(builder, selection, index, 2, INT16), INT64)
        return emit_load(builder, planes, word_offset, 8, _PLANE_TYPE)

    digit_rows = range(_FIRST_DIGIT_ROW, _FIRST_DIGIT_ROW + _count_digits(width))
    digits = [_emit_plane_load(builder, planes, INT64(row)) for row in digit_rows]
    # Skipping the lowest digit adds 2 s.
    digits[1:] = _emit_plane_sum(
        builder, digits[1:], plane_count, _PLANES_PER_ITERATION, load_selected_plane
    )
    # After each level, `flags` is the result of the comparison on the digits up to that level.
    flags = _PLANE_TYPE(-1)
    for level, digit in enumerate(digits):
        threshold_bit = builder.ashr(builder.shl(threshold, INT64(63 - level)), INT64(63))
        either_is_set = builder.or_(digit, flags)
        threshold_is_zero = emit_splat(builder, builder.not_(threshold_bit), WORDS_PER_PLANE)
        passes_zero = builder.and_(either_is_set, threshold_is_zero)
        flags = builder.or_(builder.and_(digit, flags), passes_zero)
    flags = builder.xor(flags, emit_splat(builder, invert_mask, WORDS_PER_PLANE))
    emit_store(builder, flags, output, INT64(FLAGS_ROW), _PLANE_BYTES)
    tile_integer = ir.IntType(TILE_SIZE)
    has_match = builder.icmp_unsigned("!=", builder.bitcast(flags, tile_integer), tile_integer(0))
    return builder.zext(has_match, INT64)
