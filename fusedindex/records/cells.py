"""The cells of records as words, without those that only say that a value is unknown."""

from collections.abc import Iterable
from functools import cache, cached_property

import numpy as np

from fusedindex.records.kernels.words import IS_SKIPPED, Words, split_words
from fusedindex.records.key_table import KeyTable, combine_keys
from fusedindex.records.text import RecordText
from fusedindex.records.tokenizer import END_OF_FIELD
from fusedindex.types import Array, Bits, Floats, Rows

# Other placeholders are found by their frequency: see `columns`.
_PLACEHOLDER_WORDS = """
    unknown na none null nil nan missing tbd notprovided notgiven notknown notavailable
    notapplicable unbekannt inconnu desconocido 19000101 00010101 99991231
"""
_PLACEHOLDER_CHARACTERS = "09x"  # as in 000-000-0000
_PLACEHOLDER_LENGTHS = range(5, 17)
PLACEHOLDERS = frozenset(_PLACEHOLDER_WORDS.split()).union(
    letter * length for letter in _PLACEHOLDER_CHARACTERS for length in _PLACEHOLDER_LENGTHS
)
"""Normalized cells, without their spaces, that stand for no value."""


class Cells:
    """The words of `records`. Arrays of cells are (record_count, field_count).

    is_filled: whether a cell has a value.
    word_counts: of each cell.
    """

    def __init__(self, records: RecordText) -> None:
        self.record_count = len(records)
        self.field_count = len(records.description["fields"])
        self.words: Words = split_words(records.text, self.record_count, self.field_count)
        self.word_counts: Rows = np.diff(self.words.cell_offsets).reshape(-1, self.field_count)
        self.is_filled: Bits = self.word_counts > 0
        indices = _get_placeholders().find_indices(combine_keys(self.words.value_keys.ravel(), 0))
        self.clear_cells(indices.reshape(self.word_counts.shape) >= 0)

    @cached_property
    def max_word_count(self) -> int:
        """Of any record."""
        return int(self.word_counts.sum(axis=1).max(initial=0))

    def compute_mean_word_counts(self) -> Floats:
        """Return (field_count,), over the filled cells. It is 0 for a field without any."""
        filled_counts = np.maximum(self.is_filled.sum(axis=0), 1)
        return np.asarray((self.word_counts * self.is_filled).sum(axis=0) / filled_counts)

    def clear_cells(self, is_cleared: Bits) -> None:
        """Make the cells of the mask `is_cleared` empty."""
        if is_cleared.any():
            self.words.flags[self.repeat_by_cell(is_cleared)] |= IS_SKIPPED
            self.words.numbers[is_cleared] = np.nan
            self.is_filled &= ~is_cleared

    def repeat_by_cell(self, values: Array) -> Array:
        """Return, for each word, its cell's entry of `values`."""
        return values.ravel().repeat(self.word_counts.ravel())

    def repeat_by_record(self, values: Array) -> Array:
        """Return, for each word, its record's entry of the (record_count,) `values`."""
        return values.repeat(self.word_counts.sum(axis=1))

    def get_first_word_keys(self, field: int) -> Array:
        """Return the key of the first word of each filled cell of `field`."""
        first_words = self.words.cell_offsets[field : -1 : self.field_count]
        return np.asarray(self.words.keys[first_words[self.is_filled[:, field]]])


def split_values(values: Iterable[str]) -> Words:
    """Return the words of `values`, each of which is a normalized cell of its own."""
    cells = [f" {value} {END_OF_FIELD:c}" for value in values]
    return split_words(np.frombuffer(bytearray("".join(cells).encode()), np.uint8), len(cells), 1)


@cache
def _get_placeholders() -> KeyTable:
    keys = np.unique(combine_keys(split_values(PLACEHOLDERS).value_keys, 0))
    return KeyTable(keys, np.ones(len(keys), bool))
