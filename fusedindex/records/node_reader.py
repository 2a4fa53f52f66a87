"""Running jobs on the parsed records of nodes, and of pairs of nodes."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np

from fusedindex.encoding.model import EncodedItems
from fusedindex.matching.constraints import Constraints
from fusedindex.records.batches import PairBatch, RecordBatch, RecordFormat
from fusedindex.records.distinct import DistinctRecords
from fusedindex.records.frequencies import WordFrequencies
from fusedindex.records.key_table import KeyTable
from fusedindex.records.row_store import Job, LocalStore, RowStore, run_in_threads
from fusedindex.records.sorting import NODE_BITS, find_distinct
from fusedindex.records.text import RECORD_FEATURE, RecordText
from fusedindex.records.word_counts import WordCounts
from fusedindex.types import Array, Floats, Progress, Rows

MAX_SAMPLE_NODES = 1 << 17
_NODES_PER_JOB = 1 << 14
_PAIRS_PER_JOB = 1 << 14
_MIN_PAIRS_PER_JOB = 1 << 10
_FNV_PRIME = np.uint64(0x100000001B3)


class NodeReader:
    """Reads the nodes of `records` from `store`, which has their rows.

    A sample of them gives the profile of the columns, unless `record_format` has one. If it is the
    whole of a local store, all jobs share it. Otherwise each job parses only its own records.
    """

    def __init__(
        self, store: RowStore[EncodedItems], records: DistinctRecords, record_format: RecordFormat
    ) -> None:
        self.records = records
        self.threads = store.threads
        self._store = store.select(_drop_codes)
        # Nodes are in the order of their hashes, so the first ones are a random sample.
        share = MAX_SAMPLE_NODES / len(records)
        nodes = np.hstack([table[: math.ceil(share * len(table))] for table in records.table_nodes])
        sample = self._read_batch(nodes, record_format)
        parsed, cells = sample.parsed, sample.parsed.cells
        self.profile, self.placeholder_keys = parsed.profile, parsed.placeholder_keys
        self.format = record_format._replace(
            profile=self.profile, placeholder_keys=self.placeholder_keys
        )
        self.mean_word_counts = cells.compute_mean_word_counts()
        self._median_filled_count = float(np.median(cells.is_filled.sum(axis=1)))
        is_shared = isinstance(store, LocalStore) and len(nodes) == len(records)
        self._shared_batch = sample if is_shared else None

    @classmethod
    def from_store(
        cls,
        store: RowStore[EncodedItems],
        record_format: RecordFormat,
        labelled_pairs: Rows,
        left_row_count: int,
        constraints: Constraints | None = None,
    ) -> Self:
        """Return the reader of the distinct records of `store`: see `DistinctRecords`."""
        hashes = store.select(partial(_hash_items, record_format)).take_rows(np.arange(len(store)))
        records = DistinctRecords(hashes, labelled_pairs, left_row_count, constraints)
        return cls(store, records, record_format)

    def read_text(self, nodes: Rows) -> RecordText:
        stored = self._store.take_rows(self.records.rows[nodes]).stored_features[RECORD_FEATURE]
        return self.format.text_quantizer.dequantize_values(stored)

    def read_pairs(self, pairs: Rows) -> PairBatch:
        """Return a few (n, 2) `pairs` of nodes in this process."""
        if self._shared_batch:
            return PairBatch(self._shared_batch, pairs, pairs)
        nodes, indices = _index_nodes(pairs)
        return PairBatch(self._read_batch(nodes, self.format), pairs, indices)

    def _read_batch(self, nodes: Rows, record_format: RecordFormat) -> RecordBatch:
        features = self._store.take_rows(self.records.rows[nodes]).stored_features
        return RecordBatch(features, record_format, self.records.constraints.source_keys[nodes])

    def map_nodes[Result](
        self, function: Callable[[RecordBatch, Array], Result], values: Array | None = None
    ) -> list[Result]:
        """Return `function` of consecutive batches of all nodes, and of the nodes' `values`."""
        node_values = np.empty((len(self.records), 0)) if values is None else values
        if self._shared_batch:
            return [function(self._shared_batch, node_values)]

        def create_job(start: int) -> Job[tuple[Rows, Array]]:
            nodes = slice(start, start + _NODES_PER_JOB)
            source_keys = self.records.constraints.source_keys[nodes]
            return self.records.rows[nodes], (source_keys, node_values[nodes])

        starts = range(0, len(self.records), _NODES_PER_JOB)
        return self._store.run_jobs(
            partial(_run_on_nodes, function, self.format), starts, create_job
        )

    def list_pair_jobs(self, pair_count: int, job_size: int = _PAIRS_PER_JOB) -> list[slice]:
        """Return at least one consecutive slice of `pair_count` pairs."""
        job_size = min(job_size, max(-(-pair_count // self.threads), _MIN_PAIRS_PER_JOB))
        return [slice(start, start + job_size) for start in range(0, pair_count or 1, job_size)]

    def map_pairs[Result](
        self, function: Callable[[PairBatch], Result], pairs: Rows, progress: Progress | None = None
    ) -> list[Result]:
        """Return `function` of consecutive batches of the (n, 2) `pairs` of nodes."""
        return self.run_pair_jobs(
            lambda batch, _: function(batch),
            self.list_pair_jobs(len(pairs)),
            lambda chunk: (pairs[chunk], None),
            progress,
        )

    def run_pair_jobs[Input, Argument, Result](
        self,
        function: Callable[[PairBatch, Argument], Result],
        inputs: Sequence[Input],
        create_job: Callable[[Input], tuple[Rows, Argument]],
        progress: Progress | None = None,
    ) -> list[Result]:
        """As `RowStore.run_jobs`, but a job has (n, 2) pairs of nodes in place of rows."""
        if self._shared_batch:

            def run_job(job_input: Input) -> Result:
                pairs, argument = create_job(job_input)
                return function(self.read_pairs(pairs), argument)

            return run_in_threads(run_job, inputs, self.threads, progress, "scoring")

        def create_row_job(job_input: Input) -> Job[tuple[Array, Array, Rows, Argument]]:
            pairs, argument = create_job(job_input)
            nodes, indices = _index_nodes(pairs)
            source_keys = self.records.constraints.source_keys[nodes]
            job = nodes.astype(np.int32), indices.astype(np.int32), source_keys, argument
            return self.records.rows[nodes], job

        run_on_pairs = partial(_run_on_pairs, function, self.format)
        return self._store.run_jobs(run_on_pairs, inputs, create_row_job, progress, "scoring")

    def compute_frequencies(self, node_weights: Floats) -> WordFrequencies:
        """Return the frequencies if the nodes count by `node_weights`, which are at most 1."""
        listed_bigrams = self.initial_frequencies.bigrams  # no other can be listed
        return WordFrequencies.from_counts(self._count_words(node_weights, listed_bigrams))

    def _count_words(self, node_weights: Floats, bigrams: KeyTable | None) -> WordCounts:
        count_batch = partial(_count_batch, self._median_filled_count, bigrams)
        return WordCounts.merge_batches(self.map_nodes(count_batch, node_weights))

    @cached_property
    def _unweighted_tables(self) -> tuple[WordFrequencies, KeyTable]:
        counts = self._count_words(np.ones(len(self.records)), None)
        is_repeated = counts.words.counts > 1
        repeated_words = KeyTable(counts.words.keys[is_repeated], counts.words.counts[is_repeated])
        return WordFrequencies.from_counts(counts), repeated_words

    @property
    def initial_frequencies(self) -> WordFrequencies:
        """The frequencies if each node is an entity."""
        return self._unweighted_tables[0]

    @property
    def repeated_words(self) -> KeyTable:
        """The count of each word that occurs more than once in its field."""
        return self._unweighted_tables[1]


def _drop_codes(items: EncodedItems) -> EncodedItems:
    return items._replace(codes=items.codes[:, :0])


def _hash_items(record_format: RecordFormat, items: EncodedItems) -> Array:
    """Return a uint64 hash of the compared features of each of `items`."""
    text = record_format.text_quantizer.dequantize_values(items.stored_features[RECORD_FEATURE])
    hashes = text.compute_content_hashes()
    for name in record_format.vector_quantizers:
        hashes = hashes * _FNV_PRIME + items.stored_features[name].checksums
    return hashes


def _count_batch(
    min_filled_count: float, bigrams: KeyTable | None, batch: RecordBatch, weights: Floats
) -> WordCounts:
    counts = batch.word_counter.count_words(weights, min_filled_count)
    return counts if bigrams is None else counts.select_bigrams(bigrams)


def _index_nodes(pairs: Rows) -> tuple[Rows, Rows]:
    """Return the distinct nodes of the (n, 2) `pairs`, and the pairs as indices of those."""
    nodes, indices = find_distinct(pairs.ravel(), NODE_BITS)
    return nodes, indices.reshape(-1, 2)


def _run_on_nodes[Result](
    function: Callable[[RecordBatch, Array], Result],
    record_format: RecordFormat,
    items: EncodedItems,
    job: tuple[Rows, Array],
) -> Result:
    source_keys, values = job
    return function(RecordBatch(items.stored_features, record_format, source_keys), values)


def _run_on_pairs[Argument, Result](
    function: Callable[[PairBatch, Argument], Result],
    record_format: RecordFormat,
    items: EncodedItems,
    job: tuple[Array, Array, Rows, Argument],
) -> Result:
    nodes, indices, source_keys, argument = job
    records = RecordBatch(items.stored_features, record_format, source_keys)
    batch = PairBatch(records, nodes.astype(np.int64)[indices], indices.astype(np.int64))
    return function(batch, argument)
