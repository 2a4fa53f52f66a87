"""The normalized columns of a table, and the statistics that decide how they are compared.

Each statistic merges summaries of the partitions, and does not depend on the order of the rows.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from fusedindex.errors import InputError
from fusedindex.extraction import Description
from fusedindex.io import arrow
from fusedindex.io.cell_dictionary import CellDictionary, PartitionedColumn
from fusedindex.io.date_columns import DateCounts, count_dates
from fusedindex.io.partitions import Partitions
from fusedindex.io.record_table import RecordTable
from fusedindex.records import normalization
from fusedindex.records.text import RecordText, assign_columns
from fusedindex.types import Array, Rows

_DISTINCTNESS_SAMPLE_SIZE = 10_000  # records
_HASH_CHUNK_SIZE = 1 << 14  # cells that are Python objects at one time
_MIN_RELEASED_ROWS = 10_000  # after fewer, Arrow's pool has little memory to return

# Detecting bookkeeping columns.
_MIN_BOOKKEEPING_ROWS = 20
_MIN_PATTERN_SHARE = 0.9  # of the cells
_TIMESTAMP_NAME_PATTERN = re.compile("creat|updat|modif|insert|import|ingest|added", re.IGNORECASE)
_TIMESTAMP_PATTERN = r"(\d{8}(\.\d+)?|\d{10}|\d{13})?"  # a date, a Unix time or nothing
_INTEGER_PATTERN = r"\d{1,15}"
_RANDOM_KEY_PATTERN = "[0-9a-f]{24,}"
# Values alone cannot tell a row counter from the numbers of invoices. These words in a column's
# name say that its number belongs to what the record describes.
_MEANINGFUL_NUMBER_PATTERN = re.compile(
    r"(?<![a-z])(invoice|inv|bill|receipt|(?<!sort.)(?<!display.)(?<!row.)order|po|ticket|booking"
    r"|transaction|txn|payment|cheque|check|voucher|shipment|claim|contract|policy|case|issue"
    r"|episode|part|model|sku|ean|upc|gtin|isbn|barcode|ssn|phone|zip|postcode|house|room|year"
    r"|date|price|amount)(no|nr|num|number|id)?(?![a-z])"
)


class NormalizedTable(Mapping[str, pa.Array]):
    """The normalized text of the columns of `table`, except its metadata columns.

    A lookup collects a whole column. `date_counts` are those of all the columns of `table`.
    """

    def __init__(self, table: RecordTable) -> None:
        self._table = table
        self._columns: dict[str, PartitionedColumn] = {}
        self._distinctness: dict[str, float] = {}
        self.date_counts: DateCounts = Counter()
        for column in table.columns:
            column = column.with_cache()  # so that each date is parsed once
            date_counts = count_dates(column)
            self.date_counts += date_counts
            if column.name not in table.uncompared:
                values = table.convert_values(column)
                self._columns[column.name] = normalization.normalize_partitions(
                    values, table.options.day_first, date_counts if values is column else None
                )
        if not self._columns:
            raise InputError(
                f"{table.source.path} has no column of text, numbers or dates beside its ids"
            )
        _release_arrow_memory(table.row_count)

    def __getitem__(self, name: str) -> pa.Array:
        return pa.concat_arrays(self._columns[name].map_parts(CellDictionary.take_text))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def read_head(self, name: str, row_count: int) -> pa.Array:
        """Return the first `row_count` cells of column `name`."""
        rows = np.arange(min(row_count, self._table.row_count))
        return pa.concat_arrays(self._columns[name].map_rows(CellDictionary.take_text, rows))

    def join_records(self, description: Description) -> Partitions:
        """Return partitions that are each a `RecordText` with the fields of `description`."""
        executor, columns = self._table.executor, self._columns.values()
        parts = executor.submit_all(
            partial(_join_partition, list(self), description),
            self._table.boundaries[:-1].tolist(),
            *(column.parts for column in columns),
        )
        executor.compute_all(len, parts)  # raises the error of any part
        return Partitions(executor, parts, self._table.boundaries)

    def read_text(self, description: Description) -> RecordText:
        """Return all the records with the fields of `description`, in this process."""
        return RecordText.append_records(
            *self.join_records(description).map_parts(lambda text: text)
        )

    def estimate_distinctness(self, name: str) -> float:
        """Return the expected share of distinct values in a random sample of column `name`."""
        if name not in self._distinctness:
            counts, row_count = np.sort(self._count_values(name)), self._table.row_count
            sample_size = min(row_count, _DISTINCTNESS_SAMPLE_SIZE)
            inclusion_probabilities = 1 - (1 - sample_size / row_count) ** counts
            self._distinctness[name] = float(inclusion_probabilities.sum() / sample_size)
        return self._distinctness[name]

    def _count_values(self, name: str) -> Rows:
        """Return the number of rows of each distinct value of column `name`."""
        hashes, counts = zip(*self._columns[name].map_parts(_count_hashes), strict=True)
        _, indices = np.unique(np.concatenate(hashes), return_inverse=True)
        return np.bincount(indices, np.concatenate(counts)).astype(np.int64)

    def is_bookkeeping(self, name: str) -> bool:
        """Return whether column `name` holds row counters, keys or write times.

        Those differ between duplicates, and say nothing of what a record describes.
        """
        column = self._columns[name]
        if len(column) < _MIN_BOOKKEEPING_ROWS:
            return False

        def compute_share(pattern: str) -> float:
            return sum(column.map_parts(partial(_count_matches, f"^ {pattern} $"))) / len(column)

        has_timestamp_name = _TIMESTAMP_NAME_PATTERN.search(name)
        if has_timestamp_name and compute_share(_TIMESTAMP_PATTERN) > _MIN_PATTERN_SHARE:
            return True
        first_cell = self.read_head(name, 1)[0].as_py()
        if first_cell.strip().isdecimal() and compute_share(_INTEGER_PATTERN) == 1:
            steps = np.diff(np.sort(np.concatenate(column.map_parts(_parse_integers))))
            is_running_number = steps.min() > 0 and np.median(steps) == 1
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
            return bool(is_running_number and not _MEANINGFUL_NUMBER_PATTERN.search(words))
        is_hexadecimal = compute_share(_RANDOM_KEY_PATTERN) > _MIN_PATTERN_SHARE
        return is_hexadecimal and len(self._count_values(name)) == len(column)


def _join_partition(
    names: Sequence[str], description: Description, first_row: int, *parts: CellDictionary
) -> RecordText:
    fields = assign_columns(list(names), description)
    parts_by_name = dict(zip(names, parts, strict=True))
    text, offsets = normalization.join_parts(parts_by_name, fields, first_row)
    _release_arrow_memory(len(parts[0]))
    return RecordText(text, offsets, description)


def _release_arrow_memory(row_count: int) -> None:
    """Return the memory of temporary arrays of `row_count` rows, which NumPy cannot reuse."""
    if row_count >= _MIN_RELEASED_ROWS:
        pa.default_memory_pool().release_unused()


def _count_hashes(part: CellDictionary) -> tuple[Array, Rows]:
    """Return the hash of each entry of `part`, and its number of rows."""
    entries = part.entries.view(pa.large_binary())
    hashes = np.empty(len(entries), np.uint64)
    for start in range(0, len(entries), _HASH_CHUNK_SIZE):
        chunk = slice(start, start + _HASH_CHUNK_SIZE)
        hashes[chunk] = np.fromiter(map(xxh3_64_intdigest, entries[chunk].to_pylist()), np.uint64)
    return hashes, part.count_entries()


def _count_matches(pattern: str, part: CellDictionary) -> int:
    is_match = pc.match_substring_regex(part.entries, pattern)
    return part.count_rows(arrow.to_vector(is_match, np.uint8))


def _parse_integers(part: CellDictionary) -> Rows:
    return arrow.to_vector(pc.ascii_trim_whitespace(part.entries), np.int64)[part.indices]
