"""Aligning the words of two records, which gives each field a level and its shared information.

Information is in nats: the surprisal of a word is minus the logarithm of its frequency.
"""

from typing import NamedTuple

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.records.kernels.levels import (
    CONTAINED,
    DIFFERENT,
    ELSEWHERE,
    EQUAL,
    LITTLE,
    MISSING,
    MOST,
    NUMBER_CONFLICT_MOST,
    NUMBER_CONFLICT_PARTIAL,
    PARTIAL,
    SAME_CODE,
    TYPO,
    WORD_CONFLICT_MOST,
    WORD_CONFLICT_PARTIAL,
)
from fusedindex.records.kernels.spelling import (
    FOUND_AS_PART,
    FOUND_EXACTLY,
    FOUND_WITH_TYPO,
    MAX_PATTERN_LENGTH,
    NOT_FOUND,
    compare_spellings,
    compute_edit_distance,
    find_split_word,
)
from fusedindex.records.kernels.words import (
    IS_CODE,
    IS_SKIPPED,
    MAX_SLOTS_PER_WORD,
    Words,
    clear_table,
    count_letters,
)
from fusedindex.types import Array, Bits, Floats, Rows

# The lowest share of information that each level has.
_TYPO_SHARE = 0.97  # as if a long text has one more word
_MOST_SHARE = 0.6
_PARTIAL_SHARE = 0.33
_LITTLE_SHARE = 0.1
_CODE_SHARE = 0.2  # of the levels that go by codes
_ELSEWHERE_SHARE = 0.5

_MIN_CONFLICT_RARITY = 0.6  # of a missing word, relative to the rarest shared word
_MIN_CODE_LENGTH = 4  # of a code that identifies its record
_MIN_MOVED_LENGTH = 3  # of a word that is looked for in other fields
_MAX_SPELLING_COMPARISONS = 400  # for one field of one pair
_MAX_PART_NATS_PER_LETTER = 2.3
_INEXACT_WORD_NATS = 1.2  # less, since among several words some are similar by chance
_MIN_WORD_NATS = 0.1  # so that a word that every record has is still a share of its value
# The lengths from which a whole value may have one and two typing errors.
_ONE_EDIT_VALUE_LENGTH = 5
_TWO_EDITS_VALUE_LENGTH = 10


class Surprisals(NamedTuple):
    """All are float32.

    unigram: (word_count,).
    bigram: (word_count,), given the word before it.
    rare: (field_count,), from which a code identifies its record.
    """

    unigram: Floats
    bigram: Floats
    rare: Floats


class Alignment(NamedTuple):
    """The output of `align_words`. Each array is (column_count, pair_count), and zeros at first.

    levels: uint8.
    information: float32, of all the words that two cells share.
    best_word_information: float32, of the rarest of them.
    """

    levels: Array
    information: Floats
    best_word_information: Floats


class Scratch(NamedTuple):
    """The working memory of one thread.

    table: a hash table of the first record's words.
    masks: for `compute_edit_distance`.
    outcomes, nats: (2, max_word_count), how each word of each record is found, and its information.
    """

    table: Rows
    masks: Rows
    outcomes: Array
    nats: Floats


def create_scratch(max_word_count: int) -> Scratch:
    """Return the scratch for records of up to `max_word_count` words."""
    return Scratch(
        table=np.empty(MAX_SLOTS_PER_WORD * max_word_count + 1, np.int64),
        masks=np.zeros(256, np.int64),
        outcomes=np.empty((2, max_word_count), np.uint8),
        nats=np.empty((2, max_word_count), np.float32),
    )


class _Cell(NamedTuple):
    """The words `start` to `stop` of a record whose first word is `origin`."""

    origin: int
    start: int
    stop: int


class _Summary(NamedTuple):
    """What the other record has of one cell. All but the last three are in nats."""

    total: float
    found: float
    shared: float  # as `found`, but a phrase counts once
    whole: float  # what `shared` is if the values are equal
    best_word: float
    best_code: float
    worst_missing_word: float
    worst_missing_code: float
    worst_outcome: int
    is_complete: bool
    has_skipped_words: bool


@inline
def _load_record(words: Words, start: int, stop: int, table: Rows) -> int:
    """Put the words `start` to `stop` into `table`, and return its slot mask."""
    slot_mask = clear_table(table, stop - start)
    for word in range(start, stop):
        if not words.flags[word] & IS_SKIPPED:
            slot = words.keys[word] & slot_mask
            while table[slot] >= 0:
                slot = slot + 1 & slot_mask
            table[slot] = word
    return slot_mask


@inline
def _find_equal_words(
    words: Words,
    surprisals: Surprisals,
    is_text: Bits,
    first_origin: int,
    second: _Cell,
    slot_mask: int,
    scratch: Scratch,
) -> None:
    """Mark the words that the loaded record shares with `second`, which spans a whole record."""
    for word in range(second.start, second.stop):
        scratch.outcomes[1, word - second.origin] = NOT_FOUND
        if words.flags[word] & IS_SKIPPED:
            continue
        field, slot = words.fields[word], words.keys[word] & slot_mask
        while scratch.table[slot] >= 0:
            other = scratch.table[slot]
            slot = slot + 1 & slot_mask
            if words.keys[other] != words.keys[word]:
                continue
            other_field = words.fields[other]
            is_movable = is_text[field] and count_letters(words, word) >= _MIN_MOVED_LENGTH
            if other_field == field or (is_movable and is_text[other_field]):
                nats = min(surprisals.unigram[other], surprisals.unigram[word])
                _mark_word(scratch, 0, other - first_origin, FOUND_EXACTLY, nats)
                _mark_word(scratch, 1, word - second.origin, FOUND_EXACTLY, nats)


@inline
def _mark_word(scratch: Scratch, side: int, index: int, outcome: int, nats: float) -> None:
    """Record `outcome` for word `index` of record `side`, unless it has a more informative one."""
    if scratch.outcomes[side, index] == NOT_FOUND or nats > scratch.nats[side, index]:
        scratch.outcomes[side, index] = outcome
        scratch.nats[side, index] = nats


@inline
def _is_settled(words: Words, scratch: Scratch, side: int, cell: _Cell, word: int) -> bool:
    is_found = scratch.outcomes[side, word - cell.origin] == FOUND_EXACTLY
    return bool(is_found or words.flags[word] & IS_SKIPPED != 0)


@inline
def _find_similar_words(
    words: Words, surprisals: Surprisals, is_text: bool, a: _Cell, b: _Cell, scratch: Scratch
) -> None:
    """Mark the remaining words of two cells that are spellings of each other."""
    if (a.stop - a.start) * (b.stop - b.start) > _MAX_SPELLING_COMPARISONS:
        return
    for first in range(a.start, a.stop):
        if _is_settled(words, scratch, 0, a, first):
            continue
        for second in range(b.start, b.stop):
            if _is_settled(words, scratch, 1, b, second):
                continue
            is_shorter = count_letters(words, first) <= count_letters(words, second)
            short, long = (first, second) if is_shorter else (second, first)
            short_side = 0 if is_shorter else 1
            short_cell, long_cell = (a, b) if is_shorter else (b, a)
            stop = find_split_word(words, short, short_cell.stop, long) if is_text else short
            if stop > short:
                nats = float(surprisals.unigram[long])
                _mark_word(scratch, 1 - short_side, long - long_cell.origin, FOUND_EXACTLY, nats)
                for part in range(short, stop):
                    index = part - short_cell.origin
                    _mark_word(scratch, short_side, index, FOUND_EXACTLY, nats / (stop - short))
                continue
            outcome = compare_spellings(words, short, long, is_text, scratch.masks)
            if outcome == NOT_FOUND:
                continue
            nats = float(min(surprisals.unigram[first], surprisals.unigram[second]))
            if outcome == FOUND_AS_PART:
                nats = min(nats, _MAX_PART_NATS_PER_LETTER * count_letters(words, short))
            nats = max(nats - _INEXACT_WORD_NATS * (a.stop - a.start + b.stop - b.start > 2), 0.0)
            _mark_word(scratch, 0, first - a.origin, outcome, nats)
            _mark_word(scratch, 1, second - b.origin, outcome, nats)


@inline
def _summarize_cell(
    words: Words, surprisals: Surprisals, side: int, cell: _Cell, scratch: Scratch
) -> _Summary:
    missing, found, shared, whole = 0.0, 0.0, 0.0, 0.0
    best_word, best_code, worst_word, worst_code = 0.0, 0.0, 0.0, 0.0
    worst_outcome, follows_found_word, has_skipped_words = 0, False, False
    for word in range(cell.start, cell.stop):
        if words.flags[word] & IS_SKIPPED:
            follows_found_word = has_skipped_words = True
            continue
        outcome, is_code = scratch.outcomes[side, word - cell.origin], words.flags[word] & IS_CODE
        whole += surprisals.bigram[word]
        if outcome == NOT_FOUND:
            nats = surprisals.unigram[word] + _MIN_WORD_NATS
            missing += nats
            worst_word = max(worst_word, nats)
            worst_code = max(worst_code, nats * is_code)
        else:
            nats = scratch.nats[side, word - cell.origin]
            found += nats + _MIN_WORD_NATS
            shared += min(nats, surprisals.bigram[word]) if follows_found_word else nats
            worst_outcome = max(worst_outcome, outcome)
            best_word = max(best_word, nats)
            if is_code and outcome == FOUND_EXACTLY:
                best_code = max(best_code, nats * (count_letters(words, word) >= _MIN_CODE_LENGTH))
        follows_found_word = outcome != NOT_FOUND
    return _Summary(
        missing + found,
        found,
        shared,
        whole,
        best_word,
        best_code,
        worst_word,
        worst_code,
        worst_outcome,
        missing == 0,
        has_skipped_words,
    )


@inline
def _choose_level(a: _Summary, b: _Summary, rare_nats: float) -> int:
    """Return the level of two cells that both have words."""
    if a.is_complete and b.is_complete:
        outcome = max(a.worst_outcome, b.worst_outcome)
        if outcome == FOUND_EXACTLY:
            return EQUAL
        return TYPO if outcome == FOUND_WITH_TYPO else CONTAINED

    share = np.sqrt(a.found / a.total * b.found / b.total)
    conflicting_code = min(a.worst_missing_code, b.worst_missing_code)
    best_code = max(a.best_code, b.best_code)
    if share > _CODE_SHARE and best_code >= max(rare_nats, conflicting_code - 2 * _MIN_WORD_NATS):
        return SAME_CODE
    if a.is_complete or b.is_complete:
        return TYPO if share > _TYPO_SHARE else CONTAINED
    if share > _CODE_SHARE and conflicting_code > 0:
        return NUMBER_CONFLICT_MOST if share > _MOST_SHARE else NUMBER_CONFLICT_PARTIAL
    if share <= _PARTIAL_SHARE:
        return LITTLE if share > _LITTLE_SHARE else DIFFERENT
    conflicting_word = min(a.worst_missing_word, b.worst_missing_word)
    if conflicting_word >= _MIN_CONFLICT_RARITY * max(a.best_word, b.best_word):
        return WORD_CONFLICT_MOST if share > _MOST_SHARE else WORD_CONFLICT_PARTIAL
    return MOST if share > _MOST_SHARE else PARTIAL


@inline
def _is_misspelt_value(words: Words, a: _Cell, b: _Cell, masks: Rows) -> bool:
    """Return whether two cells differ by a typing error, if spaces are ignored."""
    a_start, b_start = words.letter_offsets[a.start], words.letter_offsets[b.start]
    a_length = words.letter_offsets[a.stop] - a_start
    b_length = words.letter_offsets[b.stop] - b_start
    length = max(a_length, b_length)
    max_edits = 1 + (length >= _TWO_EDITS_VALUE_LENGTH)
    if not _ONE_EDIT_VALUE_LENGTH <= length <= MAX_PATTERN_LENGTH:
        return False
    if abs(a_length - b_length) > max_edits:
        return False
    distance = compute_edit_distance(words.letters, a_start, a_length, b_start, b_length, masks)
    return bool(distance <= max_edits)


@inline
def _compare_cells(
    words: Words,
    surprisals: Surprisals,
    field: int,
    is_equal: bool,
    a: _Cell,
    b: _Cell,
    scratch: Scratch,
) -> tuple[int, float, float]:
    """Return the entries of `Alignment` for two cells whose words have been marked."""
    first = _summarize_cell(words, surprisals, 0, a, scratch)
    second = _summarize_cell(words, surprisals, 1, b, scratch)
    shared = (first.shared + second.shared) / 2
    if first.total == 0 or second.total == 0:
        is_moved = first.found + second.found > _ELSEWHERE_SHARE * (first.total + second.total)
        level = ELSEWHERE if is_moved else MISSING
    elif is_equal:
        level, shared = EQUAL, min(first.whole, second.whole)
    else:
        level = _choose_level(first, second, surprisals.rare[field])
        has_number_conflict = min(first.worst_missing_code, second.worst_missing_code) > 0
        has_skipped_words = first.has_skipped_words or second.has_skipped_words
        # A typing error may split a word or join two. In Chinese, it replaces a whole word.
        is_split_otherwise = a.stop - a.start != b.stop - b.start
        has_single_letter_words = (
            a.stop - a.start == words.letter_offsets[a.stop] - words.letter_offsets[a.start]
        )
        may_be_typo = has_single_letter_words or (is_split_otherwise and not has_skipped_words)
        if level > TYPO and may_be_typo and not has_number_conflict:  # noqa: SIM102
            if _is_misspelt_value(words, a, b, scratch.masks):
                level, shared = TYPO, min(first.whole, second.whole)
    if level in (MISSING, DIFFERENT):
        return level, 0.0, 0.0
    return level, shared, min(shared, max(first.best_word, second.best_word))


@kernel
def align_words(
    _: int,
    words: Words,
    surprisals: Surprisals,
    is_text: Bits,
    pairs: Rows,
    scratch: Scratch,
    result: Alignment,
) -> None:
    """Compare the records of each of the (pair_count, 2) `pairs`, best sorted by their first.

    is_text: (field_count,), the fields between which words may move.
    """
    offsets, field_count = words.cell_offsets, len(is_text)
    loaded_record, slot_mask = -1, 0
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        a_cell, b_cell = first * field_count, second * field_count
        a_origin, b_origin = offsets[a_cell], offsets[b_cell]
        a_stop = offsets[a_cell + field_count]
        if first != loaded_record:
            loaded_record, slot_mask = first, _load_record(words, a_origin, a_stop, scratch.table)
        for index in range(a_stop - a_origin):
            scratch.outcomes[0, index] = NOT_FOUND
        whole_record = _Cell(b_origin, b_origin, offsets[b_cell + field_count])
        _find_equal_words(words, surprisals, is_text, a_origin, whole_record, slot_mask, scratch)

        for field in range(field_count):
            a = _Cell(a_origin, offsets[a_cell + field], offsets[a_cell + field + 1])
            b = _Cell(b_origin, offsets[b_cell + field], offsets[b_cell + field + 1])
            if a.start == a.stop and b.start == b.stop:
                continue
            _find_similar_words(words, surprisals, is_text[field], a, b, scratch)
            is_equal = words.value_keys[first, field] == words.value_keys[second, field]
            level, nats, best = _compare_cells(words, surprisals, field, is_equal, a, b, scratch)
            result.levels[field, pair] = level
            result.information[field, pair] = nats
            result.best_word_information[field, pair] = best
