"""How often each word occurs by chance in its column, and after the word before it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusedindex.records.kernels.words import IS_CODE, Words
from fusedindex.records.key_table import KeyTable, combine_keys
from fusedindex.records.tokenizer import MAX_FIELDS
from fusedindex.records.word_counts import WordCounts, list_bigrams
from fusedindex.types import Floats

_MIN_RARE_COUNT = 0.05
_PSEUDO_ENTITY_COUNT = 50  # in a tiny table, a word that two records share is still rare
_COMPARED_RECORD_COUNT = 2  # which a count leaves out
# The most that a letter or a digit of a rare word can surprise, in nats.
_MAX_LETTER_NATS = 3.0
_MAX_DIGIT_NATS = 2.6


@dataclass(frozen=True, eq=False)
class WordFrequencies:
    """Frequencies among entities, so that a record's duplicates do not make its words common.

    entity_counts: (field_count,), the entities that have each field.
    rare_counts: (field_count,), the expected number of other entities with a pair's unlisted word.
    words: that number for each listed word, as float32.
    bigrams: the float32 probability of a word, given the one before it, beyond chance.
    """

    entity_counts: Floats
    rare_counts: Floats
    words: KeyTable
    bigrams: KeyTable

    @staticmethod
    def from_counts(counts: WordCounts) -> WordFrequencies:
        """In `counts`, a record weighs one over the number of records of its entity."""
        words, bigrams = counts.words, counts.bigrams
        entity_counts = counts.filled_weights + 1
        rare_counts = _estimate_rare_counts(counts)
        other_counts = np.maximum(words.weights - _COMPARED_RECORD_COUNT, 0)
        word_counts = other_counts + rare_counts[words.keys % MAX_FIELDS]

        listed = np.flatnonzero(bigrams.is_listed & (bigrams.weights > _COMPARED_RECORD_COUNT))
        bigram_keys = bigrams.keys[listed]
        first_keys = combine_keys(counts.first_word_hashes[listed], bigram_keys % MAX_FIELDS)
        first_counts = other_counts[words.keys.searchsorted(first_keys)]
        excess = (bigrams.weights[listed] - _COMPARED_RECORD_COUNT) / (first_counts + 1)
        return WordFrequencies(
            entity_counts,
            rare_counts,
            KeyTable(words.keys[words.is_listed], word_counts[words.is_listed].astype(np.float32)),
            KeyTable(bigram_keys, np.minimum(excess, 1).astype(np.float32)),
        )

    @cached_property
    def _word_surprisals(self) -> Floats:
        """float32: of an unlisted word of each field, and then of each of `words`."""
        fields = np.r_[np.arange(len(self.rare_counts)), self.words.keys % MAX_FIELDS]
        counts = np.r_[self.rare_counts, self.words.values]
        totals = self.entity_counts[fields] + _PSEUDO_ENTITY_COUNT * (counts <= 1)
        return np.asarray(np.log(totals / counts).clip(0), np.float32)

    def compute_surprisals(self, words: Words) -> tuple[Floats, Floats]:
        """Return the float32 surprisal of each of `words`: alone, and given the previous."""
        indices = self.words.find_indices(combine_keys(words.keys, words.fields))
        rare = np.flatnonzero(indices < 0)
        indices += len(self.rare_counts)
        indices[rare] = words.fields[rare]
        unigram = self._word_surprisals.take(indices)
        lengths = words.letter_offsets[rare + 1] - words.letter_offsets[rare]
        letter_nats = np.where(words.flags[rare] & IS_CODE, _MAX_DIGIT_NATS, _MAX_LETTER_NATS)
        unigram[rare] = np.minimum(unigram[rare], lengths * letter_nats)

        second, bigram_keys = list_bigrams(words)
        indices = self.bigrams.find_indices(bigram_keys)
        listed = np.flatnonzero(indices >= 0)
        second, excess = second[listed], self.bigrams.values[indices[listed]]
        bigram = unigram.copy()
        bigram[second] = -np.log(excess + (1 - excess) * np.exp(-unigram[second]))
        return unigram, bigram

    def restrict_to(self, counts: WordCounts) -> WordFrequencies:
        """Return these frequencies without the words that `counts` may not list."""
        return WordFrequencies(
            self.entity_counts,
            self.rare_counts,
            self.words.select_keys(counts.words.keys[counts.words.is_listed]),
            self.bigrams.select_keys(counts.bigrams.keys[counts.bigrams.is_listed]),
        )


def _estimate_rare_counts(counts: WordCounts) -> Floats:
    """Return the Good-Turing count of a word that one entity has, for each field (Good 1953).

    It counts only the more complete records, since the others' duplicates may be unrecognized.
    """
    weights, fields = counts.complete_weights, counts.words.keys % MAX_FIELDS
    field_count = len(counts.filled_weights)
    once = np.bincount(fields, (weights > 0) & (weights < 1.5), field_count)
    twice = np.bincount(fields, (weights >= 1.5) & (weights < 2.5), field_count)
    counted_shares = (counts.complete_filled_weights + 1) / (counts.filled_weights + 1)
    return np.asarray(np.clip((2 * twice / counted_shares + 1) / (once + 3), _MIN_RARE_COUNT, 1))
