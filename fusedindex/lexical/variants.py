"""The kernel that finds the terms for which a query's word may stand, in a sorted dictionary.

No rule knows a language: an inflection is a term with the same beginning and a short other ending.
Lengths are in characters. The kernel does not use its first argument.
"""

from fusedindex.jit import inline, kernel
from fusedindex.types import Array, Floats, Rows

# How a probe is looked up. The last two are for a word that the others did not find.
EXACT = 0
INFLECTED = 1  # also with another ending
EXTENDED = 2  # an identifier, also with characters added at its end
MISSPELT = 3  # with typing errors after the first character, or completed
PARTIAL = 4  # an identifier with typing errors, with another ending, in a longer one, or in part

MAX_WORD_LENGTH = 48  # bytes; a longer word is only looked up exactly
SCRATCH_SHAPE = (5, MAX_WORD_LENGTH + 4)
TYPO_WEIGHT = 0.7  # for each edit
MIN_LENGTH_FOR_TYPO = 4

_MIN_LENGTH_FOR_TWO_TYPOS = 9
_MIN_PREFIX_LENGTH = 3
_MIN_STEM_LENGTH = 4  # if one word is a prefix of the other, and otherwise one more
_MAX_ENDING_LENGTH = 4
_MIN_STEM_SHARE = 0.55
_INFLECTION_WEIGHT = 0.9
_MIN_PART_LENGTH = 4  # of an identifier
_PART_WEIGHT = 0.8

type Dictionary = tuple[Array, Rows]
"""`Postings.terms` and `Postings.term_offsets`."""


@inline
def _count_characters(text: Array) -> int:
    count = 0
    for byte in text:
        count += byte & 0xC0 != 0x80
    return count


@inline
def _count_shared_bytes(first: Array, second: Array) -> int:
    """Return the length of the common prefix."""
    limit = min(len(first), len(second))
    for index in range(limit):
        if first[index] != second[index]:
            return index
    return limit


@inline
def _find_lower_bound(dictionary: Dictionary, word: Array) -> int:
    """Return the number of terms that sort before `word`."""
    terms, offsets = dictionary
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) >> 1
        term = terms[offsets[middle] : offsets[middle + 1]]
        shared = _count_shared_bytes(term, word)
        if shared < len(word) and (shared == len(term) or term[shared] < word[shared]):
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _find_term(dictionary: Dictionary, word: Array) -> int:
    """Return the index of `word`, or -1."""
    index = _find_lower_bound(dictionary, word)
    terms, offsets = dictionary
    if index == len(offsets) - 1:
        return -1
    term = terms[offsets[index] : offsets[index + 1]]
    is_equal = _count_shared_bytes(term, word) == max(len(term), len(word))
    return index if is_equal else -1


@inline
def _count_prefix_bytes(word: Array, count: int) -> int:
    """Return the size of the first `count` characters of `word`."""
    stop = 0
    while stop < len(word) and (count or word[stop] & 0xC0 == 0x80):
        count -= word[stop] & 0xC0 != 0x80
        stop += 1
    return stop


@inline
def _decode_characters(text: Array, characters: Array) -> int:
    """Fill `characters` with a distinct number for each character, and return their count."""
    count = 0
    for byte in text:
        if byte & 0xC0 != 0x80 or count == 0:
            characters[count] = byte
            count += 1
        else:
            characters[count - 1] = characters[count - 1] << 8 | byte
    return count


@inline
def _bound_edits(word: Array, term: Array) -> int:
    """Return a lower bound on `_count_edits`: how many characters of `word` `term` lacks."""
    term_bytes = 0  # a set of the bytes' low six bits
    for byte in term:
        term_bytes |= 1 << (byte & 0x3F)
    count = is_counted = 0
    for byte in word:
        is_counted &= byte & 0xC0 == 0x80
        is_absent = ~term_bytes >> (byte & 0x3F) & 1
        count += is_absent & ~is_counted
        is_counted |= is_absent
    return count


@inline
def _count_edits(word: Array, term: Array, limit: int, scratch: Array) -> int:
    """Return the optimal string alignment distance, or a larger number than `limit`."""
    if _bound_edits(word, term) > limit:
        return limit + 1
    first, second = scratch[3], scratch[4]
    first_length, second_length = _decode_characters(word, first), _decode_characters(term, second)
    for column in range(second_length + 1):
        scratch[0, column] = column
    for row in range(1, first_length + 1):
        current, above, earlier = scratch[row % 3], scratch[(row - 1) % 3], scratch[(row + 1) % 3]
        current[0] = minimum = row
        for column in range(1, second_length + 1):
            cost = above[column - 1] + (first[row - 1] != second[column - 1])
            cost = min(cost, above[column] + 1, current[column - 1] + 1)
            is_swap = (
                min(row, column) > 1
                and first[row - 1] == second[column - 2]
                and first[row - 2] == second[column - 1]
            )
            current[column] = min(cost, earlier[column - 2] + 1) if is_swap else cost
            minimum = min(minimum, current[column])
        if minimum > limit:
            return minimum
    return int(scratch[first_length % 3, second_length])


@inline
def _contains_word(term: Array, word: Array) -> bool:
    for start in range(len(term) - len(word) + 1):
        if term[start] == word[0] and _count_shared_bytes(term[start:], word) == len(word):
            return True
    return False


@inline
def _compute_term_weight(
    word: Array, word_length: int, term: Array, mode: int, scratch: Array
) -> float:
    """Return how much an occurrence of `term` counts for `word`, from 0 to 1."""
    shared_bytes = _count_shared_bytes(word, term)
    if shared_bytes == max(len(word), len(term)):
        return 1.0
    if not shared_bytes and not _contains_word(term, word):  # most terms of a `PARTIAL` probe
        return 0.0
    is_prefix = shared_bytes == min(len(word), len(term))
    term_length = _count_characters(term)
    shared = word_length - _count_characters(word[shared_bytes:])
    if not is_prefix and word[shared_bytes] & 0xC0 == 0x80:
        shared -= 1  # they differ within a character
    longer_length = max(word_length, term_length)
    share = shared / longer_length

    if mode == INFLECTED:
        if is_prefix and longer_length == shared + 1:
            return _INFLECTION_WEIGHT
        has_stem = shared >= _MIN_STEM_LENGTH + (not is_prefix) and share >= _MIN_STEM_SHARE
        is_inflection = has_stem and longer_length - shared <= _MAX_ENDING_LENGTH
        return _INFLECTION_WEIGHT * share if is_inflection else 0.0
    if mode == EXTENDED:
        return _PART_WEIGHT * share if shared_bytes == len(word) else 0.0

    weight = 0.0
    if shared_bytes == len(word) or (mode == PARTIAL and shared >= _MIN_PART_LENGTH):
        weight = share * share
    if mode == PARTIAL and _contains_word(term, word):
        weight = _PART_WEIGHT * word_length / term_length
    limit = 1 + (mode == MISSPELT and word_length >= _MIN_LENGTH_FOR_TWO_TYPOS)
    is_comparable = abs(term_length - word_length) <= limit and len(term) <= MAX_WORD_LENGTH
    if is_comparable and shared and word_length >= MIN_LENGTH_FOR_TYPO:
        edit_count = _count_edits(word, term, limit, scratch)
        if edit_count <= limit:
            weight = max(weight, TYPO_WEIGHT**edit_count)
    return weight


@inline
def _append_variant(
    variants: Rows, weights: Floats, count: int, probe: Floats, term: int, weight: float
) -> int:
    """Store a variant if `count` is below the capacity, and return the new `count`."""
    if count < len(weights):
        variants[count, 0], variants[count, 1], weights[count] = probe[0], term, weight * probe[2]
    return count + 1


@kernel
def find_variants(
    _: int,
    dictionary: Dictionary,
    text: Array,
    probes: Floats,
    scratch: Array,
    variants: Rows,
    weights: Floats,
) -> int:
    """Fill `variants` and `weights` up to their capacity, and return the number required.

    text: uint8, the word of each probe, followed by a space.
    probes: (probe_count, 3) float64: the index of the query's word, the mode, and a weight.
    scratch: int64 of `SCRATCH_SHAPE`.
    variants: (capacity, 2) int64, the index of the query's word, and that of a term.
    """
    terms, offsets = dictionary
    count = stop = 0
    for probe_index in range(len(probes)):
        probe = probes[probe_index]
        start = stop
        while text[stop] != 0x20:
            stop += 1
        word, mode = text[start:stop], int(probe[1])
        stop += 1
        word_length = _count_characters(word)
        if mode == EXACT or word_length < _MIN_PREFIX_LENGTH or len(word) > MAX_WORD_LENGTH:
            term = _find_term(dictionary, word)
            if term >= 0:
                count = _append_variant(variants, weights, count, probe, term, 1.0)
            continue

        if mode == INFLECTED:
            stem_length = max(_MIN_STEM_LENGTH, word_length - _MAX_ENDING_LENGTH)
            prefix_length = max(_MIN_PREFIX_LENGTH, min(stem_length, word_length - 1))
        elif mode == EXTENDED:
            prefix_length = word_length
        else:
            prefix_length = 1 if mode == MISSPELT else 0
        prefix = word[: _count_prefix_bytes(word, prefix_length)]
        for term in range(_find_lower_bound(dictionary, prefix), len(offsets) - 1):
            term_text = terms[offsets[term] : offsets[term + 1]]
            if _count_shared_bytes(term_text, prefix) < len(prefix):
                break
            weight = _compute_term_weight(word, word_length, term_text, mode, scratch)
            if weight > 0:
                count = _append_variant(variants, weights, count, probe, term, weight)

        if mode == PARTIAL:
            for length in range(max(_MIN_PART_LENGTH, len(word) // 3), len(word)):
                for first in range(len(word) - length + 1):
                    term = _find_term(dictionary, word[first : first + length])
                    if term >= 0:
                        weight = _PART_WEIGHT * length / len(word)
                        count = _append_variant(variants, weights, count, probe, term, weight)
    return count
