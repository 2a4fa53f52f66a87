"""The tokens of record text, their inverse document frequency (IDF), and the kernels over them.

A token is a word or a gram, which is a run of three or four letters of a word. It is one uint32: a
20-bit hash (its key), a 4-bit field index and flags. Each word follows its own grams.
`tokenize_text` and `sketch_tokens` are part of the file format. No kernel uses its first argument.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusedindex.errors import KernelError
from fusedindex.jit import KernelSpec, inline, kernel
from fusedindex.types import Array, Floats, Rows

# The layout of a token.
KEY_BITS = 20
KEY_COUNT = 1 << KEY_BITS
KEY_MASK = KEY_COUNT - 1
MAX_FIELDS = 16
_FIELD_MASK = MAX_FIELDS - 1
IS_WORD = 1 << 24
HAS_DIGIT = 1 << 25  # set on words only
ENDS_WORD = 1 << 26  # set on grams only
REPEATS_IN_FIELD = 1 << 27
REPEATS_IN_RECORD = 1 << 28

# A field table maps the low bits of a key to a uint16 mask of the fields that contain the token.
# A bit set of whole keys follows. Without it, `REPEATS_IN_RECORD` of two keys that share a slot
# would depend on the order of their fields.
_FIELD_TABLE_SIZE = 1 << 18
_SLOT_MASK = _FIELD_TABLE_SIZE - 1
_KEYS_PER_SLOT = 16  # in the bit set

MAX_TOKENS_PER_BYTE = 2
SPACE = ord(" ")
END_OF_FIELD = 0x1F
_MINUS = ord("-")
_POINT = ord(".")
_ZERO = ord("0")
_MIN_WIDE_LEAD_BYTE = 0xE3  # from here on, as in Chinese, a character counts as two letters
_MIN_GRAM_LENGTH = 3
_MAX_GRAM_LENGTH = 4
_FNV_PRIME = np.uint32(16777619)
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
_FNV_OFFSET_64 = np.uint64(0xCBF29CE484222325)
_FNV_PRIME_64 = np.uint64(0x100000001B3)
_MIX_MULTIPLIER_64 = np.uint64(0xD6E8FEB86659FD93)

# The statistics that `accumulate_overlap` computes for each field of a record. A gram weighs its
# IDF squared, and a word its IDF. "Found" means anywhere in the other record.
GRAMS = 0
GRAMS_FOUND = 1
GRAMS_FOUND_IN_FIELD = 2  # in the same field of the other record
DISTINCT_GRAMS = 3  # first occurrences in the record
DISTINCT_GRAMS_FOUND = 4
RARE_GRAMS = 5  # weighted by the sixth power of the IDF
RARE_GRAMS_FOUND = 6
WORDS = 7
WORDS_FOUND = 8
WORDS_FUZZY_FOUND = 9  # each word counts by the squared share of its grams that were found
BEST_WORD = 10  # the largest weight of a word that was found
WORST_WORD = 11  # the largest weight that was not found
MISSING_WORD_WEIGHT = 12  # the sum of the learned weights of the words that were not found
SERIAL_GRAMS = 13  # a serial is a word with a digit, such as a model number
SERIAL_GRAMS_FOUND = 14
BEST_SERIAL = 15
WORST_SERIAL = 16
STATISTIC_COUNT = 17

MIN_DOCUMENT_FREQUENCY = 3  # a rarer token is not listed, so a vocabulary reveals no record
_PSEUDO_RECORD_COUNT = 10  # keeps the words that a few records share from appearing common


class Tokens(NamedTuple):
    """The tokens of some records. Record `i` has `values[offsets[i]:offsets[i + 1]]`.

    values: (token_count,) uint32.
    offsets: (record_count + 1,) int64.
    numbers: (record_count, field_count) float64, NaN where a field is not a single number.
    """

    values: Array
    offsets: Rows
    numbers: Floats

    @property
    def record_indices(self) -> Rows:
        """(token_count,): the record of each token."""
        return np.arange(len(self.numbers)).repeat(np.diff(self.offsets))


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The tokens that are not rare, and their IDF. The IDF of any other token is 1.

    keys: (n,) int64 token keys, never empty.
    idf_values: (n,) float32.
    median_record_weight: the median, over records, of the sum of the IDFs of a record's words.
    """

    keys: Array
    idf_values: Floats
    median_record_weight: float = 1.0

    @staticmethod
    def from_counts(counts: Array, record_count: int) -> Vocabulary:
        """Return the vocabulary for `counts`, (KEY_COUNT,): how many records have each token."""
        keys = np.union1d(np.flatnonzero(counts >= MIN_DOCUMENT_FREQUENCY), [0])
        total = record_count + _PSEUDO_RECORD_COUNT
        rare_count = MIN_DOCUMENT_FREQUENCY - 1
        idf = np.log(total / np.maximum(counts[keys], rare_count)) / np.log(total / rare_count)
        return Vocabulary(keys, idf.astype(np.float32))

    @cached_property
    def idf_by_key(self) -> Floats:
        """(KEY_COUNT,) float32."""
        table = np.ones(KEY_COUNT, np.float32)
        table[self.keys] = self.idf_values
        return table

    def get_idf(self, tokens: Tokens) -> Floats:
        """Return the IDF of each of `tokens`: (token_count,) float32."""
        return self.idf_by_key.take(tokens.values & KEY_MASK)

    def is_equal(self, other: Vocabulary) -> bool:
        return (
            self.median_record_weight == other.median_record_weight
            and np.array_equal(self.keys, other.keys)
            and np.array_equal(self.idf_values, other.idf_values)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (
            self.keys,
            self.idf_values,
            self.median_record_weight,
        )  # omits the cached `idf_by_key`


UNIFORM_VOCABULARY = Vocabulary(np.zeros(1, np.int64), np.ones(1, np.float32))


def create_field_table() -> Array:
    """Return the zeroed scratch array that the kernels take as `field_table`, and leave zeroed."""
    return np.zeros(_FIELD_TABLE_SIZE + KEY_COUNT // _KEYS_PER_SLOT, np.uint16)


@inline
def _finalize_hash(state: np.uint32) -> int:
    """Return the key for the hash `state`."""
    return int(np.uint32((state ^ state >> 15) * _HASH_MULTIPLIER) >> 32 - KEY_BITS)


@inline
def _mix_bits(state: np.uint64) -> np.uint64:
    """Return a bijective hash of `state`, in which each bit depends on all the bits of `state`."""
    state = (state ^ state >> np.uint64(32)) * _MIX_MULTIPLIER_64
    return state ^ state >> np.uint64(32)


@inline
def _get_field(token: int) -> int:
    return token >> KEY_BITS & _FIELD_MASK


@inline
def _get_key_slot(token: int) -> int:
    """Return the index of the element of a field table's bit set that has the key of `token`."""
    return _FIELD_TABLE_SIZE + (token & KEY_MASK) // _KEYS_PER_SLOT


@inline
def _is_continuation(byte: int) -> bool:
    """Return whether `byte` is in a UTF-8 character, but not its first."""
    return byte & 0xC0 == 0x80


@kernel
def tokenize_text(
    _: int,
    text: Array,
    text_offsets: Rows,
    tokens: Array,
    token_offsets: Rows,
    numbers: Floats,
    field_table: Array,
) -> None:
    """Fill `tokens`, `token_offsets` and `numbers`, which are the fields of `Tokens`.

    text: uint8 UTF-8, with each word between spaces and each field ended by `END_OF_FIELD`.
    text_offsets: (record_count + 1,), where each record starts in `text`.
    tokens: uint32, with room for `MAX_TOKENS_PER_BYTE`.
    numbers: filled with NaN by the caller.
    """
    token_count = 0
    for record in range(len(text_offsets) - 1):
        first_token, field = token_count, 0
        word_hash, word_flags, word_count = np.uint32(1), 0, 0
        # The field as a number is `sign * digits / divisor`. Any other character makes `sign` NaN.
        digits, divisor, sign = 0.0, 0.0, 1.0
        for position in range(text_offsets[record], text_offsets[record + 1]):
            byte = text[position]
            if byte == END_OF_FIELD:
                if word_count == 1:
                    numbers[record, field] = sign * digits / max(divisor, 1.0)
                field, word_count = field + 1, 0
                digits, divisor, sign = 0.0, 0.0, 1.0
                continue

            # Extend the current word, or emit it.
            if byte != SPACE:
                word_hash = np.uint32((word_hash ^ byte) * _FNV_PRIME)
                word_flags |= IS_WORD
                if _ZERO <= byte < _ZERO + 10:
                    digits, divisor = 10 * digits + (byte - _ZERO), 10 * divisor
                    word_flags |= HAS_DIGIT
                elif byte == _POINT:
                    divisor = 1.0
                else:
                    sign = -1.0 if byte == _MINUS and sign == 1 else np.nan
            elif word_flags:
                tokens[token_count] = _finalize_hash(word_hash) | field << KEY_BITS | word_flags
                token_count += 1
                word_hash, word_flags, word_count = np.uint32(1), 0, word_count + 1

            # Emit the grams that start here. The spaces around a word count as letters.
            if _is_continuation(byte) or text[position + 1] == END_OF_FIELD:
                continue
            gram_hash, gram_length, cursor, lead_byte = np.uint32(0), 0, position, 0
            while gram_length < _MAX_GRAM_LENGTH and (lead_byte != SPACE or gram_length == 1):
                lead_byte = 0
                while _is_continuation(text[cursor]) or lead_byte == 0:
                    lead_byte = lead_byte or text[cursor]
                    gram_hash = np.uint32(gram_hash * _FNV_PRIME + text[cursor])
                    cursor += 1
                gram_length += 1 + (lead_byte >= _MIN_WIDE_LEAD_BYTE)
                if gram_length >= _MIN_GRAM_LENGTH - (byte == SPACE):  # an initial is a gram too
                    gram_flags = ENDS_WORD * (lead_byte == SPACE)
                    tokens[token_count] = _finalize_hash(gram_hash) | field << KEY_BITS | gram_flags
                    token_count += 1

        # Flag the repeated tokens.
        for index in range(first_token, token_count):
            token = tokens[index]
            seen_fields, field_bit = field_table[token & _SLOT_MASK], 1 << _get_field(token)
            in_field = REPEATS_IN_FIELD * (seen_fields & field_bit != 0)
            key_slot, key_bit = _get_key_slot(token), 1 << (token & _KEYS_PER_SLOT - 1)
            in_record = REPEATS_IN_RECORD * (field_table[key_slot] & key_bit != 0)
            tokens[index] = token | in_field | in_record
            field_table[key_slot] |= key_bit
            field_table[token & _SLOT_MASK] = seen_fields | field_bit
        for index in range(first_token, token_count):
            field_table[tokens[index] & _SLOT_MASK] = 0
            field_table[_get_key_slot(tokens[index])] = 0
        token_offsets[record + 1] = token_count


@kernel
def hash_records(_: int, text: Array, offsets: Rows, field_keys: Array, hashes: Array) -> None:
    """Fill `hashes`, (record_count,) uint64, with the sum of the hashes of each record's fields.

    text, offsets: as for `tokenize_text`.
    field_keys: (field_count,) uint64, which are mixed into the FNV-1a hash of each field's text.
    """
    for record in range(len(hashes)):
        total, state, field = np.uint64(0), _FNV_OFFSET_64, 0
        for byte in text[offsets[record] : offsets[record + 1]]:
            state = (state ^ np.uint64(byte)) * _FNV_PRIME_64
            if byte == END_OF_FIELD:
                total += _mix_bits(_mix_bits(state) ^ field_keys[field])
                state, field = _FNV_OFFSET_64, field + 1
        hashes[record] = total


@kernel
def sketch_tokens(
    _: int, tokens: Array, idf: Floats, offsets: Rows, scales: Floats, sketches: Floats
) -> None:
    """Add each token, with a sign, to one column of its record's row: a count sketch of TF-IDF.

    A field counts by the root of its length, so that a description does not outweigh a name.

    tokens, offsets: those of `Tokens`.
    idf: (token_count,) float32.
    scales: (MAX_FIELDS,) float64 scratch.
    sketches: (record_count, width) float32 zeros, where width is a power of two.
    """
    for record in range(len(sketches)):
        # `scales` first holds 1 plus the squared norm of each field.
        for field in range(len(scales)):
            scales[field] = 1
        for index in range(offsets[record], offsets[record + 1]):
            token = tokens[index]
            scales[_get_field(token)] += idf[index] ** 2 * (token & REPEATS_IN_FIELD == 0)
        total = 0.0
        for field in range(len(scales)):
            total += (scales[field] - 1) / np.sqrt(scales[field])
        for field in range(len(scales)):
            scales[field] = 1 / np.sqrt(np.sqrt(scales[field]) * total + 1e-9)

        for index in range(offsets[record], offsets[record + 1]):
            token = tokens[index]
            weight = idf[index] * scales[_get_field(token)] * (token & REPEATS_IN_FIELD == 0)
            sign = 1 - (token >> KEY_BITS - 2 & 2)  # from the key's highest bit
            sketches[record, token & sketches.shape[1] - 1] += weight * sign


@kernel
def accumulate_overlap(
    _: int,
    references: tuple[Array, Rows, Rows],
    queries: tuple[Array, Rows, Rows],
    idf: Floats,
    word_weights: Floats,
    field_table: Array,
    statistics: Floats,
) -> None:
    """For each pair, measure how much of each field of its query record its reference record has.

    references, queries: `Tokens.values`, `Tokens.offsets`, and the record of each pair.
    idf: float32, of each token of `queries`.
    word_weights: float32, indexed by key modulo its length, which is a power of two.
    statistics: (pair_count, field_count, STATISTIC_COUNT) float32 zeros, which are added to.
    """
    reference_tokens, reference_offsets, reference_records = references
    tokens, offsets, records = queries
    loaded = -1  # the reference record whose tokens are in `field_table`
    for pair in range(len(statistics)):
        if reference_records[pair] != loaded:
            for index in range(reference_offsets[max(loaded, 0)], reference_offsets[loaded + 1]):
                field_table[reference_tokens[index] & _SLOT_MASK] = 0
            loaded = reference_records[pair]
            for index in range(reference_offsets[loaded], reference_offsets[loaded + 1]):
                token = reference_tokens[index]
                field_table[token & _SLOT_MASK] |= 1 << _get_field(token)

        # These are totals over the grams of the current word.
        gram_count, found_count, gram_weight, found_weight = 0, 0, 0.0, 0.0
        for index in range(offsets[records[pair]], offsets[records[pair] + 1]):
            token = tokens[index]
            field, found_fields = _get_field(token), field_table[token & _SLOT_MASK]
            sums, is_found = statistics[pair, field], found_fields != 0
            weight = idf[index] * np.float32(token & REPEATS_IN_FIELD == 0)
            if not token & IS_WORD:
                # Without its ending, all of an abbreviation is found in the full word.
                gram_count += token & ENDS_WORD == 0
                found_count += is_found & (token & ENDS_WORD == 0)
                weight *= weight
                overlap = weight * np.float32(is_found)
                is_distinct = np.float32(token & REPEATS_IN_RECORD == 0)
                gram_weight += weight
                found_weight += overlap
                sums[GRAMS_FOUND_IN_FIELD] += weight * np.float32(found_fields >> field & 1)
                sums[DISTINCT_GRAMS] += weight * is_distinct
                sums[DISTINCT_GRAMS_FOUND] += overlap * is_distinct
                sums[RARE_GRAMS] += weight * weight * weight
                sums[RARE_GRAMS_FOUND] += overlap * overlap * overlap
                continue

            fuzzy_weight = weight * (found_count / max(gram_count, 1)) ** 2
            sums[GRAMS] += gram_weight
            sums[GRAMS_FOUND] += found_weight
            sums[WORDS] += weight
            sums[WORDS_FOUND] += weight * is_found
            sums[WORDS_FUZZY_FOUND] += fuzzy_weight
            if not is_found and not token & REPEATS_IN_RECORD:
                sums[MISSING_WORD_WEIGHT] += word_weights[token & len(word_weights) - 1]
            if token & HAS_DIGIT:
                sums[SERIAL_GRAMS] += gram_weight
                sums[SERIAL_GRAMS_FOUND] += found_weight
                sums[BEST_SERIAL] = max(sums[BEST_SERIAL], fuzzy_weight)
                sums[WORST_SERIAL] = max(sums[WORST_SERIAL], weight - fuzzy_weight)
            else:
                sums[BEST_WORD] = max(sums[BEST_WORD], weight * is_found)
                sums[WORST_WORD] = max(sums[WORST_WORD], weight - fuzzy_weight)
            gram_count, found_count, gram_weight, found_weight = 0, 0, 0.0, 0.0
    for index in range(reference_offsets[max(loaded, 0)], reference_offsets[loaded + 1]):
        field_table[reference_tokens[index] & _SLOT_MASK] = 0


def prepare_overlap_kernel() -> None:
    """On a cache miss, compile `accumulate_overlap` in a child process, without waiting for it."""
    records = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.int64)
    weights = np.empty(0, np.float32)
    statistics = np.empty((0, 0, 0), np.float32)
    examples = records, records, weights, weights, np.empty(0, np.uint16), statistics
    call = KernelSpec(accumulate_overlap, 0, examples)
    with suppress(KernelError):  # the kernel's first call tries again, and reports a failure
        if not call.load_if_compiled():
            call.start_compiler()
