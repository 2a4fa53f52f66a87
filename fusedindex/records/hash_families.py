"""Hash families of record text: random hyperplanes of its TF-IDF vector, with weighted fields.

A family adds the tokens into a count sketch (Charikar et al. 2002), and applies the Walsh-Hadamard
transform to it. So `m` bits take `m log m` additions, and no stored matrix. The sums are integers,
which makes them exact in any batch and for any order of the fields.

`project_tokens` is part of the file format.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusedindex.errors import CorruptIndexError
from fusedindex.jit import inline, kernel
from fusedindex.records.text import RecordText
from fusedindex.records.tokenizer import (
    KEY_BITS,
    KEY_MASK,
    MAX_FIELDS,
    REPEATS_IN_FIELD,
)
from fusedindex.types import Array, Floats, Rows

MAX_SEED = (1 << 24) - 1
_UNIT_LENGTH = 1 << 16  # of a record's vector; the longest record's sums then fit in int32
_TILE_SIZE = 16  # records that are transformed together, one in each SIMD lane
_UNLISTED_TOKEN_WEIGHT = 0.8  # instead of the IDF of 1, since many such tokens are typing errors
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SIGN_BIT = 23  # of a 24-bit token hash, whose low bits select the sketch's column


@dataclass(frozen=True, eq=False)
class HashFamilies:
    """Families of hyperplanes. Each weighs the fields in its own way.

    field_weights: (family_count, field_count) float64, the positive factor of each field's tokens.
    seeds: (family_count,) int64 up to `MAX_SEED`.
    bit_counts: (family_count,) int64, all positive.
    """

    field_weights: Floats
    seeds: Rows
    bit_counts: Rows

    @property
    def n_bits(self) -> int:
        return int(self.bit_counts.sum())

    @cached_property
    def bit_positions(self) -> Rows:
        """(n_bits,): the position in the code of each family's bits, one family after another.

        The families are interleaved, since the bucketed search takes adjacent bits as independent.
        """
        fractions = np.concatenate([(np.arange(count) + 0.5) / count for count in self.bit_counts])
        return fractions.argsort(kind="stable").argsort()

    def compute_projections(self, records: RecordText) -> Array:
        """Return (record_count, n_bits) int32. A record's vector has the length `_UNIT_LENGTH`."""
        if len(records.description["fields"]) != self.field_weights.shape[1]:
            raise CorruptIndexError("the index's encoder does not have the fields of its layout")
        projections = np.empty((len(records), self.n_bits), np.int32)
        families = self.field_weights, self.seeds, self.bit_counts, self.bit_positions
        sketch = np.empty(2 * self.bit_counts.max() * _TILE_SIZE, np.int32)
        scratch = sketch, np.empty((_TILE_SIZE, MAX_FIELDS)), np.empty(MAX_FIELDS)
        start = 0
        for chunk in records.iter_chunks():
            tokens = chunk.compute_tokens()
            idf = records.vocabulary.get_idf(tokens)
            output = projections[start : start + len(chunk)]
            project_tokens(0, tokens.values, idf, tokens.offsets, families, scratch, output)
            start += len(chunk)
        return projections


@inline
def _weigh_tokens(tokens: Array, weights: Floats, squared_norms: Floats) -> None:
    """Turn one record's IDFs in `weights` into its vector, and fill each field's `squared_norms`.

    A field counts by the root of its length, so that a description does not outweigh a name.
    """
    for field in range(MAX_FIELDS):
        squared_norms[field] = 0
    for index in range(len(tokens)):
        token = tokens[index]
        weight = _UNLISTED_TOKEN_WEIGHT if weights[index] == 1 else weights[index]
        weights[index] = weight * (token & REPEATS_IN_FIELD == 0)
        squared_norms[token >> KEY_BITS & MAX_FIELDS - 1] += weights[index] ** 2
    scaled_field, scale = -1, 1.0
    for index in range(len(tokens)):
        field = tokens[index] >> KEY_BITS & MAX_FIELDS - 1
        if field != scaled_field:  # a field's tokens are consecutive
            scaled_field, scale = field, 1 / np.sqrt(np.sqrt(1 + squared_norms[field]))
            squared_norms[field] *= scale * scale
        weights[index] *= scale


@inline
def _hash_token(token: int, seed: int) -> int:
    """Return 24 bits that depend on the key of `token` and on `seed`."""
    state = np.uint64(token & KEY_MASK | seed << KEY_BITS) * _KEY_MULTIPLIER
    return int(np.int64((state ^ state >> np.uint64(32)) * _MIX_MULTIPLIER >> np.uint64(40)))


@inline
def _apply_hadamard(sketch: Array, width: int) -> None:
    """Transform `sketch`, which is a flat (width, _TILE_SIZE) array, along its first axis."""
    size, step = width * _TILE_SIZE, _TILE_SIZE
    while step < size:
        for start in range(0, size, 2 * step):
            low, high = sketch[start : start + step], sketch[start + step : start + 2 * step]
            for index in range(step):
                first, second = low[index], high[index]
                low[index], high[index] = first + second, first - second
        step *= 2


@kernel
def project_tokens(
    _: int,
    tokens: Array,
    weights: Floats,
    offsets: Rows,
    families: tuple[Floats, Rows, Rows, Rows],
    scratch: tuple[Array, Floats, Floats],
    projections: Array,
) -> None:
    """Fill `projections`, (record_count, n_bits) int32.

    tokens, offsets: those of `Tokens`.
    weights: (token_count,) float32 IDFs, which are overwritten.
    families: `field_weights`, `seeds`, `bit_counts` and `bit_positions` of `HashFamilies`.
    scratch: int32 with room for the widest sketch of a tile, and float64 of the shapes
        (_TILE_SIZE, MAX_FIELDS) and (MAX_FIELDS,).
    """
    field_weights, seeds, bit_counts, bit_positions = families
    sketch, squared_norms, factors = scratch
    for first_record in range(0, len(projections), _TILE_SIZE):
        lane_count = min(_TILE_SIZE, len(projections) - first_record)
        for lane in range(lane_count):
            start, stop = offsets[first_record + lane], offsets[first_record + lane + 1]
            _weigh_tokens(tokens[start:stop], weights[start:stop], squared_norms[lane])

        first_bit = 0
        for family in range(len(seeds)):
            seed, bit_count, width = seeds[family], bit_counts[family], 1
            while width < bit_count:
                width *= 2
            for index in range(width * _TILE_SIZE):
                sketch[index] = 0

            for lane in range(lane_count):
                squared_norm = 1e-9
                for field in range(field_weights.shape[1]):
                    squared_norm += squared_norms[lane, field] * field_weights[family, field] ** 2
                scale = _UNIT_LENGTH / np.sqrt(squared_norm)
                for field in range(field_weights.shape[1]):
                    factors[field] = field_weights[family, field] * scale
                start, stop = offsets[first_record + lane], offsets[first_record + lane + 1]
                record_tokens, record_weights = tokens[start:stop], weights[start:stop]
                for index in range(len(record_tokens)):
                    token = record_tokens[index]
                    factor = factors[token >> KEY_BITS & MAX_FIELDS - 1]
                    token_hash = _hash_token(token, seed)
                    sign = 1 - 2 * (token_hash >> _SIGN_BIT)
                    position = np.uint64((token_hash & width - 1) * _TILE_SIZE + lane)
                    sketch[position] += sign * int(record_weights[index] * factor)

            _apply_hadamard(sketch, width)
            positions = bit_positions[first_bit : first_bit + bit_count]
            for lane in range(lane_count):
                row, column = projections[first_record + lane], sketch[lane:]
                for bit in range(bit_count):
                    row[np.uint64(positions[bit])] = column[np.uint64(bit * _TILE_SIZE)]
            first_bit += bit_count
