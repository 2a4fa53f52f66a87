"""The kernels that turn postings into BM25 scores. None uses its first argument."""

from typing import Any

import numpy as np

from fusedindex.jit import inline, kernel
from fusedindex.lexical.postings import COUNT_BITS, MAX_COUNT
from fusedindex.types import Array, Bits, Floats, Rows

_ROW_MASK = 0xFFFFFFFF

type Source = tuple[Rows, Array, Array, Array, Bits, int]
"""A segment: `starts`, `rows`, `counts` and `lengths` of its `Postings`, which of its rows are live
(empty if all are), and its first row among all the segments."""

type Entries = tuple[Array, Array, Floats]
"""For each word in each row: the uint32 row, the word's uint32 index, and its float32 frequency,
which is summed over variants and fields."""


@kernel
def gather_frequencies(
    _: int,
    source: Source,
    variants: tuple[Rows, Floats],
    length_factors: Floats,
    totals: Floats,
    entries: Entries,
    entry_count: int,
    row_counts: Rows,
) -> int:
    """Append to the first `entry_count` of `entries`, and return the new count.

    If `entries` may be too short, do nothing and return the required capacity, negated.

    variants: the results of `find_variants`.
    length_factors: (2, field_count) float32. An occurrence counts 1 / (first + second * length).
    totals: (row_count,) float32 zeros, which are zeros again afterwards.
    row_counts: for each word, is increased by the number of its new entries.
    """
    starts, pairs, weights = source[0], variants[0], variants[1]
    rows, words, frequencies = entries
    required_capacity = entry_count
    for variant in range(len(pairs)):
        required_capacity += starts[pairs[variant, 1] + 1] - starts[pairs[variant, 1]]
    if required_capacity > len(rows):
        return -required_capacity

    variant = 0
    while variant < len(pairs):
        word, first_variant = pairs[variant, 0], variant
        word_rows, word_frequencies = rows[entry_count:], frequencies[entry_count:]
        count = 0
        while variant < len(pairs) and pairs[variant, 0] == word:
            term, weight = pairs[variant, 1], np.float32(weights[variant])
            count += _read_term(
                source, term, weight, length_factors, word_rows[count:], word_frequencies[count:]
            )
            variant += 1
        if variant > first_variant + 1:
            count = _sum_by_row(word_rows[:count], word_frequencies, totals, count)
        words[entry_count : entry_count + count] = word
        row_counts[word] += count
        entry_count += count
    return entry_count


@inline
def _read_term(
    source: Source, term: int, weight: Any, length_factors: Floats, rows: Array, frequencies: Floats
) -> int:
    """Fill `rows` and `frequencies` for the live rows that have `term`, and return their count."""
    starts, posting_rows, posting_counts, lengths, is_live, first_row = source
    term_rows = posting_rows[starts[term] : starts[term + 1]]
    term_counts = posting_counts[starts[term] : starts[term + 1]]
    # The loads of `lengths` miss the cache. In a loop of their own, many are pending at once.
    for index in range(len(term_rows)):
        field = np.uint8(term_counts[index] >> COUNT_BITS)
        length = np.float32(lengths[term_rows[index], field])
        divisor = length_factors[0, field] + length_factors[1, field] * length
        frequencies[index] = weight * np.float32(term_counts[index] & MAX_COUNT) / divisor

    count, previous_row, total = 0, -1, np.float32(0)
    for index in range(len(term_rows)):
        row = term_rows[index]
        if len(is_live) and not is_live[row]:
            continue
        total = frequencies[index] + (total if row == previous_row else np.float32(0))
        count += row != previous_row  # the fields of one row are consecutive
        previous_row = row
        last = np.uint64(count - 1)  # an unsigned index needs no check for wraparound
        rows[last], frequencies[last] = row + first_row, total
    return count


@kernel
def sum_scores(
    _: int,
    entries: Entries,
    entry_count: int,
    words: Floats,
    row_counts: Rows,
    live_count: int,
    word_bounds: tuple[int, int],
    totals: Floats,
) -> int:
    """Replace `entries` by the distinct rows and their scores, and return how many there are.

    words: (word_count, 2) float32, each word's weight and saturation parameter. It is overwritten.
    row_counts: for each word, how many of `live_count` rows have it.
    word_bounds: the words before the first bound set the scale of the scores. Those from the second
        on add only to rows that have an earlier one.
    totals: as in `gather_frequencies`.
    """
    scale_word_count, first_optional = word_bounds
    total_weight = 0.0
    for word in range(len(words)):
        words[word, 0] *= np.log((live_count + 1) / (row_counts[word] + 0.5))
        if word < scale_word_count:
            total_weight += words[word, 0]
    for word in range(len(words)):
        words[word, 0] *= (1 + words[word, 1]) / total_weight

    rows, entry_words, values = entries
    required_count = 0
    for entry in range(entry_count):
        word, frequency = entry_words[entry], values[entry]
        values[entry] = words[word, 0] * frequency / (frequency + words[word, 1])
        required_count += word < first_optional
    return _sum_by_row(rows[:entry_count], values, totals, required_count)


@inline
def _sum_by_row(rows: Array, values: Floats, totals: Floats, required_count: int) -> int:
    """Move the distinct `rows` and their sums of positive `values` to the front; return the count.

    A row that is not among the first `required_count` is dropped.
    """
    count = 0
    for index in range(required_count):
        row = rows[index]
        total = totals[row]
        totals[row] = total + values[index]
        rows[np.uint64(count)] = row
        count += total == 0
    for index in range(required_count, len(rows)):
        totals[rows[index]] += values[index] * (totals[rows[index]] > 0)
    for index in range(count):
        values[index] = totals[rows[index]]
        totals[rows[index]] = 0
    return count


@inline
def _replace_minimum(keys: Rows, values: Rows, key: int, value: int) -> None:
    """Replace the root of the min-heap `keys`, each of which has one of `values`."""
    parent, child = 0, 1
    while child < len(keys):
        child += keys[min(child + 1, len(keys) - 1)] < keys[child]
        if keys[child] >= key:
            break
        keys[parent], values[parent] = keys[child], values[child]
        parent, child = child, 2 * child + 1
    keys[parent], values[parent] = key, value


@kernel
def select_top_scores(_: int, rows: Rows, scores: Floats, is_allowed: Bits, heap: Rows) -> int:
    """Fill `heap[0]` with the indices of the top positive `scores`, and return their count.

    They are best first. Of equal float32 scores, that of the lower of `rows` is better.

    is_allowed: by row, or empty if all rows are allowed.
    heap: (2, count) int64 zeros, where count is at least 1.
    """
    indices, keys = heap[0], heap[1]
    score_bits = scores.view(np.int32)
    min_bits, count = 1, 0
    for index in range(len(rows)):
        if score_bits[index] >= min_bits and (not len(is_allowed) or is_allowed[rows[index]]):
            key = int(score_bits[index]) << 32 | _ROW_MASK - rows[index]
            if key > keys[0]:
                _replace_minimum(keys, indices, key, index)
                min_bits = max(keys[0] >> 32, 1)
                count += 1
    for size in range(len(keys) - 1, 0, -1):
        index = indices[0]
        _replace_minimum(keys[:size], indices, keys[size], indices[size])
        indices[size] = index
    return min(count, len(keys))
