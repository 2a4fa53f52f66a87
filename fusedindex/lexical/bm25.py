"""BM25F (Robertson, Zaragoza and Taylor 2004) over the postings of several segments.

All statistics are those of the live rows, so a score does not depend on how they are segmented.
A query takes time in proportion to the postings of its words, not to the number of rows.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np

from fusedindex.lexical import variants
from fusedindex.lexical.postings import Postings, split_unspaced, sum_lengths
from fusedindex.lexical.query import (
    PART_WEIGHT,
    SATURATION,
    QueryWord,
    TextQuery,
    create_exact_word,
    create_misspelt_word,
    create_word,
    list_query_words,
    list_splits,
)
from fusedindex.lexical.scoring import (
    Entries,
    Source,
    gather_frequencies,
    select_top_scores,
    sum_scores,
)
from fusedindex.types import Array, Bits, Floats, Rows

_LENGTH_NORMALIZATION = 0.75  # BM25's b
# A field weighs (the longest field's mean length / its own) to this power, so a title counts more.
_FIELD_WEIGHT_EXPONENT = 0.3
_MIN_WEIGHTED_LENGTH = 8  # a shorter field, such as a price, gains nothing more
_INITIAL_VARIANT_CAPACITY = 256
_INITIAL_ENTRY_CAPACITY = 1 << 15
_ALL_ROWS = np.empty(0, np.bool_)
_NO_ROWS = np.empty(0, np.int64)


class RowScores(NamedTuple):
    """The distinct `rows` that have any of a query's words, unordered, and float32 `scores`."""

    rows: Rows
    scores: Floats

    def find_top(self, count: int, mask: Bits | None = None) -> Rows:
        """Return the indices of the best `count` positive `scores` of rows in `mask`, best first.

        Equal scores are in the order of their rows.
        """
        heap = np.zeros((2, max(min(count, len(self.rows)), 1)), np.int64)
        is_allowed = _ALL_ROWS if mask is None else mask
        found_count = select_top_scores(0, self.rows, self.scores, is_allowed, heap)
        return heap[0, : min(found_count, count)]


def to_dense_scores(queries: Sequence[RowScores], row_count: int) -> Floats:
    """Return (query_count, row_count) float32 scores: 0 for a row without a query's words."""
    dense_scores = np.zeros((len(queries), row_count), np.float32)
    for index, (rows, scores) in enumerate(queries):
        dense_scores[index][rows] = scores
    return dense_scores


class Bm25:
    """Scores the concatenated rows of `segments`, of which those in `live_mask` count."""

    def __init__(self, segments: Sequence[Postings], live_mask: Bits | None) -> None:
        starts = list(accumulate((len(postings.lengths) for postings in segments), initial=0))
        self.row_count = starts[-1]
        self._live_count = self.row_count if live_mask is None else int(np.count_nonzero(live_mask))
        self._sources: list[tuple[variants.Dictionary, Source]] = []
        totals = sum(postings.field_totals for postings in segments) + np.zeros((2, 1), np.int64)
        for postings, start, stop in zip(segments, starts, starts[1:], strict=False):
            is_live = _ALL_ROWS
            if live_mask is not None and not live_mask[start:stop].all():
                is_live = live_mask[start:stop]
                totals -= sum_lengths(postings.lengths[np.flatnonzero(~is_live)])
            arrays = postings.starts, postings.rows, postings.counts, postings.lengths
            dictionary = postings.terms, postings.term_offsets
            self._sources.append((dictionary, (*arrays, is_live, start)))
        self.mean_length = float(totals[0].sum()) / max(self._live_count, 1)
        self._length_factors = _compute_length_factors(totals)

    def score_query(self, query: TextQuery) -> RowScores:
        """A row of typical length that has each of the words of `query` once scores about 1."""
        words, optional_words = list_query_words(query)
        matches = _Matches(_workspace.entries, _workspace.get_zeros(self.row_count))
        if unknown_words := self._gather_words(words, matches):
            misspelt_words = list(map(create_misspelt_word, unknown_words))
            unknown_words = self._gather_words(misspelt_words, matches)
            parts = list(self._iter_compound_parts(unknown_words, matches.totals))
            self._gather_words(parts, matches)
        word_bounds = len(words), len(matches.row_counts)
        self._gather_words(optional_words, matches)

        count = sum_scores(
            0,
            matches.entries,
            matches.entry_count,
            np.array(matches.word_parameters, np.float32).reshape(-1, 2),
            matches.row_counts,
            self._live_count,
            word_bounds,
            matches.totals,
        )
        rows, _, scores = matches.entries
        return RowScores(rows[:count].astype(np.int64), scores[:count].copy())

    def score_equal_rows(self, queries: Sequence[TextQuery]) -> Floats:
        """Return about the score of a row whose first field equals each of `queries`."""
        lengths = np.array(
            [len(split_unspaced(" ".join(query.words)).split()) for query in queries]
        )
        divisors = self._length_factors[0, 0] + self._length_factors[1, 0] * lengths
        return np.asarray((1 + SATURATION) / (1 + SATURATION * divisors))

    def _gather_words(self, words: list[QueryWord], matches: _Matches) -> list[QueryWord]:
        """Add the occurrences of `words` to `matches`. Return the words that no live row has."""
        if not words:
            return []
        first_word = len(matches.row_counts)
        probe_texts: list[str] = []
        probe_values: list[float] = []
        for index, word in enumerate(words, first_word):
            matches.word_parameters += word.weight, word.saturation
            for text, mode, weight in word.probes:
                probe_texts.append(text)
                probe_values += index, mode, weight
        probe_text = np.frombuffer(f"{' '.join(probe_texts)} ".encode(), np.uint8)
        probes = np.array(probe_values, np.float64).reshape(-1, 3)

        matches.extend_row_counts(len(words))
        for dictionary, source in self._sources:
            terms = _workspace.find_variants(dictionary, probe_text, probes)
            matches.gather_entries(source, terms, self._length_factors)
        if all(row_counts := matches.row_counts.tolist()[first_word:]):
            return []
        return [word for word, count in zip(words, row_counts, strict=True) if not count]

    def _iter_compound_parts(self, words: list[QueryWord], totals: Floats) -> Iterator[QueryWord]:
        """Yield the two parts of each of `words` that is two terms without a space."""
        for word in words:
            parts = [create_exact_word(part) for split in list_splits(word) for part in split]
            unknown_parts = self._gather_words(parts, _Matches(_allocate_entries(0), totals))
            for first, second in batched(parts, 2, strict=True):
                if first not in unknown_parts and second not in unknown_parts:
                    yield create_word(first.text, PART_WEIGHT)
                    yield create_word(second.text, PART_WEIGHT)
                    break


class _Matches:
    """The occurrences of the words of one query so far, as the kernels of `scoring` take them.

    entries: a buffer to fill, which is replaced if it is too short.
    """

    __slots__ = ("entries", "entry_count", "row_counts", "totals", "word_parameters")

    def __init__(self, entries: Entries, totals: Floats) -> None:
        self.entries = entries
        self.entry_count = 0
        self.totals = totals
        self.word_parameters: list[float] = []
        self.row_counts = _NO_ROWS

    def extend_row_counts(self, word_count: int) -> None:
        zeros = np.zeros(word_count, np.int64)
        self.row_counts = np.append(self.row_counts, zeros) if self.row_counts.size else zeros

    def gather_entries(self, source: Source, terms: tuple[Rows, Floats], factors: Floats) -> None:
        """Call `gather_frequencies`, with `terms` as its variants."""
        count = gather_frequencies(
            0, source, terms, factors, self.totals, self.entries, self.entry_count, self.row_counts
        )
        if count >= 0:
            self.entry_count = count
            return
        entries = _allocate_entries(self.entry_count - count)
        for new_array, old_array in zip(entries, self.entries, strict=True):
            new_array[: self.entry_count] = old_array[: self.entry_count]
        self.entries = entries
        self.gather_entries(source, terms, factors)


def _allocate_entries(capacity: int) -> Entries:
    return (
        np.empty(capacity, np.uint32),
        np.empty(capacity, np.uint32),
        np.empty(capacity, np.float32),
    )


class _Workspace(threading.local):
    """The buffers that a thread reuses between queries."""

    def __init__(self) -> None:
        self.entries = _allocate_entries(_INITIAL_ENTRY_CAPACITY)
        self._zeros = np.zeros(0, np.float32)
        self._scratch = np.empty(variants.SCRATCH_SHAPE, np.int64)
        self._variants = _allocate_variants(_INITIAL_VARIANT_CAPACITY)

    def get_zeros(self, size: int) -> Floats:
        """Return at least `size` float32 zeros. New ones would cost a page fault for each row."""
        if len(self._zeros) < size:
            self._zeros = np.zeros(size, np.float32)
        return self._zeros

    def find_variants(
        self, dictionary: variants.Dictionary, text: Array, probes: Floats
    ) -> tuple[Rows, Floats]:
        """Return the results of `variants.find_variants`, which are valid until the next call."""
        while True:
            pairs, weights = self._variants
            count = variants.find_variants(
                0, dictionary, text, probes, self._scratch, pairs, weights
            )
            if count <= len(weights):
                return pairs[:count], weights[:count]
            self._variants = _allocate_variants(count)


def _allocate_variants(capacity: int) -> tuple[Rows, Floats]:
    return np.empty((capacity, 2), np.int64), np.empty(capacity)


_workspace = _Workspace()


def _compute_length_factors(totals: Rows) -> Floats:
    """Return the `length_factors` of `gather_frequencies`, for a result of `sum_lengths`."""
    mean_lengths = np.maximum(totals[0] / np.maximum(totals[1], 1), 1)
    weighted_lengths = np.maximum(mean_lengths, _MIN_WEIGHTED_LENGTH)
    weights = (weighted_lengths.max() / weighted_lengths) ** _FIELD_WEIGHT_EXPONENT
    slopes = _LENGTH_NORMALIZATION / mean_lengths
    return np.array([(1 - _LENGTH_NORMALIZATION) / weights, slopes / weights], np.float32)
