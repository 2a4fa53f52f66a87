"""What a job compares: a batch of parsed records, and some pairs of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from typing import NamedTuple

import numpy as np

from fusedindex.encoding.quantization import Quantizer
from fusedindex.encoding.stored_features import StoredFeature, StoredRows
from fusedindex.records.cells import Cells
from fusedindex.records.columns import ColumnProfile, infer_profile
from fusedindex.records.comparison import Comparator, Comparisons, ParsedRecords, RecordComparer
from fusedindex.records.kernels.alignment import Alignment
from fusedindex.records.overlap import TextQuantizer
from fusedindex.records.text import RECORD_FEATURE
from fusedindex.records.word_counts import WordCounter
from fusedindex.types import Floats, Rows

_OVERLAP_BYTES_PER_CHUNK = 600_000  # of one side's text, so that its tokens stay in the CPU cache
_MAX_OVERLAP_PAIRS_PER_CHUNK = 2048


class RecordFormat(NamedTuple):
    """How the stored features of records are read.

    vector_quantizers: by the name of each compared feature but the text.
    profile: None to infer it from the records.
    placeholder_keys: as for `ParsedRecords`.
    """

    text_quantizer: TextQuantizer
    vector_quantizers: dict[str, Quantizer]
    profile: ColumnProfile | None = None
    placeholder_keys: Rows | None = None


class RecordBatch:
    """Some records, which are parsed when first needed. Threads may share it.

    source_keys: (record_count,), as in `Constraints`.
    """

    def __init__(
        self, features: dict[str, StoredFeature], record_format: RecordFormat, source_keys: Rows
    ) -> None:
        self.features = features
        self.format = record_format
        self._source_keys = source_keys
        self._comparer: RecordComparer | None = None
        self._lock = Lock()

    @cached_property
    def parsed(self) -> ParsedRecords:
        quantizer, vector_quantizers, profile, placeholder_keys = self.format
        text = quantizer.dequantize_values(self.features[RECORD_FEATURE])
        cells = Cells(text)
        if profile is None:
            profile = infer_profile(cells, text.description["fields"], len(vector_quantizers))
        return ParsedRecords(cells, profile, placeholder_keys, self._source_keys)

    @cached_property
    def word_counter(self) -> WordCounter:
        return WordCounter(self.parsed.cells)

    def get_comparer(self, comparator: Comparator) -> RecordComparer:
        with self._lock:
            if self._comparer is None or self._comparer.comparator is not comparator:
                self._comparer = RecordComparer(comparator, self.parsed)
            return self._comparer


@dataclass(frozen=True, eq=False)
class PairBatch:
    """The (n, 2) `pairs` of nodes, whose records are at `indices` of `records`."""

    records: RecordBatch
    pairs: Rows
    indices: Rows

    def take_pairs(self, selected: Rows) -> PairBatch:
        return replace(self, pairs=self.pairs[selected], indices=self.indices[selected])

    def compute_distances(self) -> dict[int, Floats]:
        """Return the result of `ParsedRecords.compute_distances`."""
        return self.records.parsed.compute_distances(self.indices, self._compute_vector_distances())

    def align_pairs(self, comparator: Comparator) -> Alignment:
        comparer = self.records.get_comparer(comparator)
        return comparer.align_pairs(self.indices, self._compute_vector_distances())

    def compare_pairs(self, comparator: Comparator) -> Comparisons:
        comparer = self.records.get_comparer(comparator)
        return comparer.compare_pairs(self.indices, self._compute_vector_distances())

    def compute_overlap(self, quantizer: TextQuantizer) -> Floats:
        """Return the (feature_count, n) overlap features of `quantizer`."""
        stored = self.records.features[RECORD_FEATURE]
        chunk_size = _OVERLAP_BYTES_PER_CHUNK * len(stored) // max(len(stored.cells), 1)
        chunk_size = min(max(chunk_size, 1), _MAX_OVERLAP_PAIRS_PER_CHUNK)
        chunks = [np.empty((quantizer.comparison_feature_count, 0), np.float32)]
        for start in range(0, len(self.indices), chunk_size):
            chunks.append(quantizer.compare_pairs(stored, self.indices[start : start + chunk_size]))
        return np.hstack(chunks)

    def _compute_vector_distances(self) -> Floats:
        """Return (vector_count, n)."""
        quantizers = self.records.format.vector_quantizers
        distances = np.empty((len(quantizers), len(self.indices)))
        for index, (name, quantizer) in enumerate(quantizers.items() if len(self.pairs) else ()):
            stored = self.records.features[name]
            first = quantizer.dequantize_values(stored.take_rows(self.indices[:, 0]))
            second = StoredRows.from_rows(stored, self.indices[:, 1])
            comparisons = quantizer.compare_candidates(first, second, True)
            distances[index] = to_vector_distances(comparisons).ravel()
        return distances


def to_vector_distances(comparisons: list[Floats]) -> Floats:
    """Return one minus the centred cosine, which is the second of a quantizer's `comparisons`."""
    return np.asarray(np.maximum(1 - comparisons[1], 0))
