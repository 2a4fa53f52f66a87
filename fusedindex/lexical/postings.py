"""The inverted index of some texts: for each term, the rows and fields that contain it.

A text is UTF-8. Each of its fields is words between single spaces, followed by `END_OF_FIELD`.
The terms of a text are part of the file format.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fusedindex.types import Array, Rows

END_OF_FIELD = "\x1f"
COUNT_BITS = 4
MAX_COUNT = (1 << COUNT_BITS) - 1  # BM25 saturates well below it

_MAX_FIELD_LENGTH = np.iinfo(np.uint16).max
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED_RUN = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u31f0-\u31ff\u3400-\u9fff\U00020000-\U0003ffff]+"
)
_MIN_UNSPACED_LEAD_BYTE = 0xE0


@dataclass(frozen=True, eq=False)
class Postings:
    """Term i is `terms[term_offsets[i]:term_offsets[i + 1]]`. The terms ascend by their bytes.

    starts: (term_count + 1,) int64. Term i has the entries `starts[i]:starts[i + 1]`.
    rows: (entry_count,) uint32, which ascend within a term.
    counts: (entry_count,) uint8, a field's index above `COUNT_BITS` bits of the term's frequency.
    lengths: (row_count, field_count) uint16, the number of terms in each field.
    """

    terms: Array
    term_offsets: Rows
    starts: Rows
    rows: Array
    counts: Array
    lengths: Array

    @cached_property
    def field_totals(self) -> Rows:
        """The result of `sum_lengths` for all the rows."""
        return sum_lengths(self.lengths)


class _Chunk(NamedTuple):
    """The postings of consecutive rows. `terms` is an unsorted Arrow array."""

    terms: Any
    entry_counts: Rows  # of each term
    rows: Array
    counts: Array
    lengths: Array


def sum_lengths(lengths: Array) -> Rows:
    """Return (2, field_count): each field's total of `lengths`, and how many rows fill it."""
    return np.array([lengths.sum(axis=0, dtype=np.int64), np.count_nonzero(lengths, axis=0)])


def split_unspaced(text: str) -> str:
    """Return `text` with each run of a script without spaces as its characters and bigrams."""

    def list_grams(match: re.Match[str]) -> str:
        run = match[0]
        bigrams = (run[start : start + 2] for start in range(len(run) - 1))
        return " ".join(["", *run, *bigrams, ""])

    return _UNSPACED_RUN.sub(list_grams, text)


def build_postings(texts: Iterable[Array], field_count: int) -> Postings:
    """Return the postings of `texts`: at least one uint8 array, each of some whole rows."""
    import pyarrow as pa
    import pyarrow.compute as pc

    chunks = [_invert_chunk(text, field_count) for text in texts]
    encoded = pa.concat_arrays([chunk.terms for chunk in chunks]).dictionary_encode()
    arrow_order = pc.sort_indices(encoded.dictionary)
    order = _to_indices(arrow_order)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order))
    chunk_bounds = np.cumsum([len(chunk.terms) for chunk in chunks])[:-1]
    terms_by_chunk = np.split(ranks[_to_indices(encoded.indices)], chunk_bounds)

    starts = np.zeros(len(order) + 1, np.int64)
    for chunk, terms in zip(chunks, terms_by_chunk, strict=True):
        starts[terms + 1] += chunk.entry_counts
    starts = starts.cumsum()

    rows, counts = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint8)
    cursors, first_row = starts[:-1].copy(), 0
    for chunk, terms in zip(chunks, terms_by_chunk, strict=True):
        shifts = cursors[terms] - (chunk.entry_counts.cumsum() - chunk.entry_counts)
        positions = shifts.repeat(chunk.entry_counts) + np.arange(len(chunk.rows))
        rows[positions], counts[positions] = chunk.rows + first_row, chunk.counts
        cursors[terms] += chunk.entry_counts
        first_row += len(chunk.lengths)

    _, offset_buffer, term_buffer = encoded.dictionary.take(arrow_order).buffers()
    term_offsets = np.frombuffer(offset_buffer, np.int64, len(order) + 1).copy()
    term_bytes = np.frombuffer(term_buffer or b"", np.uint8, term_offsets[-1]).copy()
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    return Postings(term_bytes, term_offsets, starts, rows, counts, lengths)


def _to_indices(values: Any) -> Rows:
    """Convert an Arrow array without importing pandas, as its own method would."""
    return np.from_dlpack(values).astype(np.int64)


def _invert_chunk(text: Array, field_count: int) -> _Chunk:
    import pyarrow as pa
    import pyarrow.compute as pc

    data = text.tobytes()
    if text.max() >= _MIN_UNSPACED_LEAD_BYTE:
        data = split_unspaced(data.decode(errors="replace")).encode()
    # The prefix gives the two tokens that are not terms the indices 0 and 1.
    data = f" {END_OF_FIELD} ".encode() + data
    buffers = [None, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(data)]
    whole_text = pa.Array.from_buffers(pa.large_binary(), 1, buffers)
    encoded = pc.split_pattern(whole_text, " ").flatten().dictionary_encode()
    tokens = _to_indices(encoded.indices)[2:] - 2

    is_term = tokens >= 0
    cells = np.cumsum(tokens == -1)  # a cell is one field of one row
    cell_count = int(cells[-1])
    cells = cells[is_term]
    keys, frequencies = np.unique(tokens[is_term] * cell_count + cells, return_counts=True)
    terms, entry_cells = np.divmod(keys, cell_count)
    rows, fields = np.divmod(entry_cells, field_count)
    lengths = np.minimum(np.bincount(cells, minlength=cell_count), _MAX_FIELD_LENGTH)
    return _Chunk(
        encoded.dictionary[2:],
        np.bincount(terms).astype(np.int32),
        rows.astype(np.uint32),
        (fields << COUNT_BITS | np.minimum(frequencies, MAX_COUNT)).astype(np.uint8),
        lengths.astype(np.uint16).reshape(-1, field_count),
    )
