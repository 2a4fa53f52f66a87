"""Counting the words and bigrams of records. The counts of several batches of them add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusedindex.records.cells import Cells
from fusedindex.records.kernels.words import Words
from fusedindex.records.key_table import KEY_BITS, KeyTable, combine_keys
from fusedindex.records.sorting import find_distinct
from fusedindex.records.tokenizer import MIN_DOCUMENT_FREQUENCY
from fusedindex.types import Array, Bits, Floats, Rows

_BIGRAM_MULTIPLIER = np.uint32(0x9E3779B1)
_WEIGHT_STEP = 2.0**-20  # sums of its multiples are exact, and so the same in any order


def list_bigrams(words: Words) -> tuple[Rows, Rows]:
    """Return the index of each word that follows another in its cell, and the key of the two."""
    is_second = np.ones(len(words.keys) + 1, bool)
    is_second[words.cell_offsets] = False
    second = np.flatnonzero(is_second)
    hashes = words.keys[second - 1] * _BIGRAM_MULTIPLIER ^ words.keys[second]
    return second, combine_keys(hashes, words.fields[second])


class _Occurrences(NamedTuple):
    """Distinct ascending `keys`, and the index among them of each occurrence's key."""

    keys: Rows
    indices: Rows

    @staticmethod
    def from_keys(keys: Rows) -> _Occurrences:
        return _Occurrences(*find_distinct(keys, KEY_BITS))

    def sum_weights(self, weights: Array) -> Floats:
        return np.bincount(self.indices, weights, len(self.keys)).astype(float, copy=False)

    def select_highest(self, values: Array) -> Array:
        """Return, for each key, the highest of its occurrences' unsigned `values`."""
        highest = np.zeros(len(self.keys), values.dtype)
        np.maximum.at(highest, self.indices, values)
        return highest


class Tally(NamedTuple):
    """Distinct ascending `keys`, with the int32 `counts` and total `weights` of the occurrences."""

    keys: Rows
    counts: Array
    weights: Floats

    @property
    def is_listed(self) -> Bits:
        """Which keys a saved table may have. A rarer one would reveal its record."""
        return self.counts >= MIN_DOCUMENT_FREQUENCY


class WordCounts(NamedTuple):
    """Sums over records, each with its weight. A *complete* record has many filled cells.

    complete_weights: for each of `words`, its weight among the complete records.
    first_word_hashes: for each of `bigrams`, uint32.
    filled_weights, complete_filled_weights: (field_count,), of the records that have each field.
    """

    words: Tally
    complete_weights: Floats
    bigrams: Tally
    first_word_hashes: Array
    filled_weights: Floats
    complete_filled_weights: Floats

    def select_bigrams(self, table: KeyTable) -> WordCounts:
        """Return these counts without the bigrams that `table` lacks."""
        indices = np.flatnonzero(table.find_indices(self.bigrams.keys) >= 0)
        bigrams = Tally._make(array[indices] for array in self.bigrams)
        return self._replace(bigrams=bigrams, first_word_hashes=self.first_word_hashes[indices])

    @staticmethod
    def merge_batches(batches: Sequence[WordCounts]) -> WordCounts:
        if len(batches) == 1:
            return batches[0]
        word_tallies, complete_weights, bigram_tallies, hashes, filled, complete_filled = zip(
            *batches, strict=True
        )
        words, occurrences = _merge_tallies(word_tallies)
        merged_weights = occurrences.sum_weights(np.concatenate(complete_weights))
        bigrams, occurrences = _merge_tallies(bigram_tallies)
        merged_hashes = occurrences.select_highest(np.concatenate(hashes))
        return WordCounts(
            words,
            merged_weights,
            bigrams,
            merged_hashes,
            np.sum(filled, axis=0),
            np.sum(complete_filled, axis=0),
        )


def _merge_tallies(tallies: Sequence[Tally]) -> tuple[Tally, _Occurrences]:
    keys, counts, weights = zip(*tallies, strict=True)
    occurrences = _Occurrences.from_keys(np.concatenate(keys))
    merged_counts = occurrences.sum_weights(np.concatenate(counts)).astype(np.int32)
    merged_weights = occurrences.sum_weights(np.concatenate(weights))
    return Tally(occurrences.keys, merged_counts, merged_weights), occurrences


class WordCounter:
    """Sorts the words of `cells` once, to count them with any weights."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._words = _Occurrences.from_keys(combine_keys(cells.words.keys, cells.words.fields))
        self._second_words, bigram_keys = list_bigrams(cells.words)
        self._bigrams = _Occurrences.from_keys(bigram_keys)

    def count_words(self, record_weights: Floats, min_filled_count: float = 0) -> WordCounts:
        """Return the counts, in which a record with `min_filled_count` cells is complete.

        record_weights: (record_count,).
        """
        cells, words, bigrams, second = self._cells, self._words, self._bigrams, self._second_words
        record_weights = record_weights // _WEIGHT_STEP * _WEIGHT_STEP
        complete_weights = record_weights * (cells.is_filled.sum(axis=1) >= min_filled_count)
        word_weights = cells.repeat_by_record(record_weights)

        def create_tally(occurrences: _Occurrences, weights: Floats) -> Tally:
            counts = np.bincount(occurrences.indices).astype(np.int32)
            return Tally(occurrences.keys, counts, occurrences.sum_weights(weights))

        return WordCounts(
            create_tally(words, word_weights),
            words.sum_weights(cells.repeat_by_record(complete_weights)),
            create_tally(bigrams, word_weights[second]),
            bigrams.select_highest(cells.words.keys[second - 1]),
            record_weights @ cells.is_filled,
            complete_weights @ cells.is_filled,
        )
