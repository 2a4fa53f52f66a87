"""Whether two words are spellings of the same word."""

from fusedindex.jit import inline
from fusedindex.records.kernels.words import IS_CODE, Words, count_letters
from fusedindex.types import Array, Rows

# How a word is found in the other record, from the best to the worst.
NOT_FOUND = 0
FOUND_EXACTLY = 1
FOUND_WITH_TYPO = 2
FOUND_AS_PART = 3

MAX_PATTERN_LENGTH = 63  # the bits of an int64
# The lengths from which a word may have one, two and three typing errors.
_ONE_EDIT_LENGTH = 4
_TWO_EDITS_LENGTH = 7
_THREE_EDITS_LENGTH = 14
_TWO_EDITS_IDENTIFIER_LENGTH = 10
_ONE_EDIT_CODE_LENGTH = 12  # within text, a shorter number that differs is another number
_MIN_INFIX_LENGTH = 4  # a shorter part must be the start of a word


@inline
def _count_bits(value: int) -> int:
    """Return the number of set bits of a 32-bit `value`."""
    value -= value >> 1 & 0x55555555
    value = (value & 0x33333333) + (value >> 2 & 0x33333333)
    return ((value + (value >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24 & 0xFF


@inline
def compute_edit_distance(
    letters: Array, pattern: int, pattern_length: int, text: int, text_length: int, masks: Rows
) -> int:
    """Return the edits, transpositions included, between two runs of `letters` (Hyyrö 2003).

    pattern, text: where the runs start. `pattern_length` is from 1 to `MAX_PATTERN_LENGTH`.
    masks: (256,) int64 zeros, which are left so.
    """
    for index in range(pattern_length):
        masks[letters[pattern + index]] |= 1 << index
    # Bit i of these describes row i of the current column of the dynamic programming matrix.
    rises, falls, diagonal_zeros, previous_matches = -1, 0, 0, 0
    distance, last_row = pattern_length, 1 << pattern_length - 1
    for index in range(text_length):
        matches = masks[letters[text + index]]
        transpositions = (~diagonal_zeros & matches) << 1 & previous_matches
        diagonal_zeros = ((matches & rises) + rises ^ rises) | matches | falls | transpositions
        horizontal_rises = falls | ~(diagonal_zeros | rises)
        horizontal_falls = diagonal_zeros & rises
        distance += (horizontal_rises & last_row != 0) - (horizontal_falls & last_row != 0)
        horizontal_rises = horizontal_rises << 1 | 1
        rises = horizontal_falls << 1 | ~(diagonal_zeros | horizontal_rises)
        falls, previous_matches = horizontal_rises & diagonal_zeros, matches
    for index in range(pattern_length):
        masks[letters[pattern + index]] = 0
    return distance


@inline
def _is_part(letters: Array, part: int, length: int, whole: int, max_offset: int) -> bool:
    """Return whether the `length` letters at `part` occur within `max_offset` after `whole`."""
    for start in range(whole, whole + max_offset + 1):
        index = 0
        while index < length and letters[part + index] == letters[start + index]:
            index += 1
        if index == length:
            return True
    return False


@inline
def find_split_word(words: Words, first: int, stop: int, whole: int) -> int:
    """Return the end of the words from `first` that together spell word `whole`, or else `first`.

    stop: the end of the words that may be used.
    """
    if words.letter_masks[first] & ~words.letter_masks[whole]:
        return first
    start, length = words.letter_offsets[first], count_letters(words, whole)
    end = first + 1
    while end < stop and words.letter_offsets[end] < start + length:
        end += 1
    if words.letter_offsets[end] != start + length:
        return first
    return end if _is_part(words.letters, start, length, words.letter_offsets[whole], 0) else first


@inline
def _get_max_edits(length: int, code_count: int, is_identifier: bool) -> int:
    """Return the typing errors allowed in a word of `length`, if `code_count` of two are codes."""
    if code_count == 0:
        return (
            (length >= _ONE_EDIT_LENGTH)
            + (length >= _TWO_EDITS_LENGTH)
            + (length >= _THREE_EDITS_LENGTH)
        )
    if is_identifier:
        return (length >= _ONE_EDIT_LENGTH) + (length >= _TWO_EDITS_IDENTIFIER_LENGTH)
    return int(length > _ONE_EDIT_LENGTH if code_count == 1 else length >= _ONE_EDIT_CODE_LENGTH)


@inline
def compare_spellings(words: Words, short: int, long: int, is_text: bool, masks: Rows) -> int:
    """Return `FOUND_WITH_TYPO`, `FOUND_AS_PART` or `NOT_FOUND` for two words that differ.

    short, long: indices of `words`. The first has no more letters than the second.
    is_text: whether their column holds text, and not numbers or identifiers.
    """
    short_length, long_length = count_letters(words, short), count_letters(words, long)
    short_start, long_start = words.letter_offsets[short], words.letter_offsets[long]
    short_mask, long_mask = int(words.letter_masks[short]), int(words.letter_masks[long])
    code_count = (words.flags[short] & IS_CODE) + (words.flags[long] & IS_CODE)
    extra_length = long_length - short_length
    if short_length > MAX_PATTERN_LENGTH:
        return NOT_FOUND

    max_edits = _get_max_edits(long_length, code_count, not is_text)
    if max_edits and extra_length <= max_edits:  # noqa: SIM102 (the distance is the costly test)
        if _count_bits(short_mask ^ long_mask) <= 2 * max_edits:
            distance = compute_edit_distance(
                words.letters, short_start, short_length, long_start, long_length, masks
            )
            if distance <= max_edits:
                return FOUND_WITH_TYPO

    if not is_text or short_mask & ~long_mask or not 0 < extra_length <= MAX_PATTERN_LENGTH:
        return NOT_FOUND
    if code_count and short_length < _MIN_INFIX_LENGTH + (extra_length == 1):
        return NOT_FOUND
    max_offset = extra_length * (short_length >= _MIN_INFIX_LENGTH)
    return FOUND_AS_PART * _is_part(
        words.letters, short_start, short_length, long_start, max_offset
    )
