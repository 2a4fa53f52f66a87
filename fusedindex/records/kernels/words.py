"""Splitting normalized text into words. The keys are part of the file format.

No kernel uses its first argument.
"""

from typing import NamedTuple

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.types import Array, Bits, Floats, Rows

# The flags of a word.
IS_CODE = 1  # it has a digit or a mark, as a model number has
IS_SKIPPED = 2  # it is a placeholder, or a repeat of another word of its record

_SPACE = ord(" ")
_END_OF_FIELD = 0x1F
_MINUS = ord("-")
_POINT = ord(".")
_ZERO = ord("0")
_FIRST_LETTER = ord("a")
_MIN_WIDE_LEAD_BYTE = 0xE3  # from here on, as in Chinese, each character is a word
_FNV_OFFSET = np.uint32(2166136261)
_FNV_PRIME = np.uint32(16777619)
_SLOTS_PER_WORD = 3  # at least, in a hash table of a record's words
MAX_SLOTS_PER_WORD = 2 * _SLOTS_PER_WORD


class Words(NamedTuple):
    """The words of some records, in order. A cell is one field of one record.

    cell_offsets: (record_count * field_count + 1,) int64, the first word of each cell.
    letters: uint8, one byte for each character of each word. Outside ASCII, it is a hash.
    letter_offsets: (word_count + 1,) int64, the first letter of each word.
    keys: (word_count,) uint32 hashes.
    letter_masks: (word_count,) uint32, the set of a word's letters modulo 32.
    flags, fields: (word_count,) uint8.
    value_keys: (record_count, field_count) uint32, a hash of each cell without its spaces.
    numbers: (record_count, field_count) float64, NaN where a cell is not a single number.
    """

    cell_offsets: Rows
    letters: Array
    letter_offsets: Rows
    keys: Array
    letter_masks: Array
    flags: Array
    fields: Array
    value_keys: Array
    numbers: Floats


def split_words(text: Array, record_count: int, field_count: int) -> Words:
    """Return the words of the uint8 `text` of a `RecordText`."""
    cell_count = record_count * field_count
    wide_count = np.count_nonzero(text >= _MIN_WIDE_LEAD_BYTE)
    capacity = int(np.count_nonzero(text == _SPACE) + 2 * wide_count)
    words = Words(
        cell_offsets=np.zeros(cell_count + 1, np.int64),
        letters=np.empty(len(text), np.uint8),
        letter_offsets=np.zeros(capacity + 1, np.int64),
        keys=np.empty(capacity, np.uint32),
        letter_masks=np.empty(capacity, np.uint32),
        flags=np.empty(capacity, np.uint8),
        fields=np.empty(capacity, np.uint8),
        value_keys=np.empty((record_count, field_count), np.uint32),
        numbers=np.full((record_count, field_count), np.nan),
    )
    _split_text(0, text, words)
    word_count = words.cell_offsets[-1]
    return words._replace(
        letter_offsets=words.letter_offsets[: word_count + 1],
        keys=words.keys[:word_count],
        letter_masks=words.letter_masks[:word_count],
        flags=words.flags[:word_count],
        fields=words.fields[:word_count],
    )


@inline
def _parse_number(letters: Array, start: int, stop: int) -> float:
    """Return `letters[start:stop]` as a decimal number, or NaN."""
    is_negative = letters[start] == _MINUS
    digits, divisor = 0.0, 0.0
    for position in range(start + is_negative, stop):
        letter = letters[position]
        if _ZERO <= letter < _ZERO + 10:
            digits, divisor = 10 * digits + (letter - _ZERO), 10 * divisor
        elif letter == _POINT and divisor == 0:
            divisor = 1.0
        else:
            return np.nan
    return (-digits if is_negative else digits) / max(divisor, 1.0)


@kernel
def _split_text(_: int, text: Array, words: Words) -> None:
    """Fill `words`, which has room for all the words of `text`."""
    record, field, cell, word, letter_count = 0, 0, 0, 0, 0
    word_hash, value_hash = _FNV_OFFSET, _FNV_OFFSET
    letter_mask, flags, is_wide = 0, 0, False
    for position in range(len(text)):
        byte = text[position]
        if byte == _END_OF_FIELD:
            words.value_keys[record, field] = value_hash
            if word - words.cell_offsets[cell] == 1:
                start = words.letter_offsets[word - 1]
                words.numbers[record, field] = _parse_number(words.letters, start, letter_count)
            cell, field, value_hash = cell + 1, field + 1, _FNV_OFFSET
            words.cell_offsets[cell] = word
            if field == words.value_keys.shape[1]:
                record, field = record + 1, 0
            continue
        if byte == _SPACE:
            continue

        word_hash = np.uint32((word_hash ^ byte) * _FNV_PRIME)
        value_hash = np.uint32((value_hash ^ byte) * _FNV_PRIME)
        if byte & 0xC0 != 0x80:  # the first byte of a character
            is_wide = byte >= _MIN_WIDE_LEAD_BYTE
        next_byte = text[position + 1]
        if next_byte & 0xC0 == 0x80:
            continue
        letter = byte if byte < 0x80 else 0x80 | text[position - 1] << 6 & 0x40 | byte & 0x3F
        words.letters[letter_count] = letter
        letter_count += 1
        letter_mask |= 1 << (letter & 31)
        flags |= IS_CODE * (byte < _FIRST_LETTER)

        if is_wide or next_byte == _SPACE or next_byte >= _MIN_WIDE_LEAD_BYTE:
            words.keys[word] = word_hash ^ word_hash >> 15
            words.letter_masks[word] = letter_mask
            words.flags[word] = flags
            words.fields[word] = field
            word += 1
            words.letter_offsets[word] = letter_count
            word_hash, letter_mask, flags = _FNV_OFFSET, 0, 0


@inline
def clear_table(table: Rows, word_count: int) -> int:
    """Empty a part of `table` that is large enough for `word_count` words, and return its mask."""
    slot_count = 1
    while slot_count <= _SLOTS_PER_WORD * word_count:
        slot_count *= 2
    for slot in range(slot_count):
        table[slot] = -1
    return slot_count - 1


@inline
def count_letters(words: Words, word: int) -> int:
    return int(words.letter_offsets[word + 1] - words.letter_offsets[word])


@kernel
def skip_repeated_words(_: int, words: Words, is_text: Bits, table: Rows) -> None:
    """Flag each word that its cell has earlier, or that a shorter text cell of its record has.

    So a full name adds only what the first and last names lack.

    is_text: (field_count,).
    table: scratch, with `MAX_SLOTS_PER_WORD` for each word of the longest record, plus one.
    """
    offsets, field_count = words.cell_offsets, len(is_text)
    for first_cell in range(0, len(offsets) - 1, field_count):
        start, stop = offsets[first_cell], offsets[first_cell + field_count]
        slot_mask = clear_table(table, stop - start)
        for word in range(start, stop):
            if words.flags[word] & IS_SKIPPED:
                continue
            field = words.fields[word]
            size = offsets[first_cell + field + 1] - offsets[first_cell + field]
            slot, is_repeat = words.keys[word] & slot_mask, False
            while table[slot] >= 0:
                other = table[slot]
                slot = slot + 1 & slot_mask
                if words.keys[other] != words.keys[word]:
                    continue
                other_field = words.fields[other]
                other_cell = first_cell + other_field
                other_size = offsets[other_cell + 1] - offsets[other_cell]
                is_repeat |= other_field == field
                if is_text[field] and is_text[other_field] and count_letters(words, word) > 1:
                    words.flags[word] |= IS_SKIPPED * (other_size < size)
                    words.flags[other] |= IS_SKIPPED * (size < other_size)
            if is_repeat:
                words.flags[word] |= IS_SKIPPED
            else:
                table[slot] = word
