"""The feature of records: normalized text, its TF-IDF sketches, and its vocabulary."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from fusedindex import parallel
from fusedindex.encoding.stored_features import StoredFeature, take_spans
from fusedindex.errors import CorruptIndexError, InputError
from fusedindex.extraction import Description, ExtractedFeature
from fusedindex.io.options import fold_name
from fusedindex.records import tokenizer
from fusedindex.records.tokenizer import UNIFORM_VOCABULARY, Tokens, Vocabulary
from fusedindex.types import Array, Rows

RECORD_FEATURE = "record"
DESCRIPTION_VERSION = 2
SKETCH_WIDTH = 1024
MAX_COUNTED_RECORDS = 200_000  # for document frequencies
MAX_PROBED_RECORDS = 2000  # for the median record weight
_CHUNK_BYTES = 1 << 19  # of text, so that a chunk's tokens stay in the CPU cache


class NormalizedColumns(Protocol):
    """What `RecordText` uses of a `NormalizedTable`, whose module imports Arrow."""

    def __iter__(self) -> Iterator[str]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, name: str) -> Any: ...

    def read_text(self, description: Description) -> RecordText: ...


class SourceTable(Protocol):
    """What `RecordText` uses of the `Records` that it was made from."""

    ids: Array | None

    @property
    def plain(self) -> NormalizedColumns: ...

    def convert_metadata(self, kinds: Mapping[str, Any]) -> dict[str, Array]: ...


@dataclass(eq=False, repr=False)
class RecordText(ExtractedFeature):
    """The normalized text of records. Record `i` is `text[offsets[i]:offsets[i + 1]]`.

    Indexing returns a `RecordText`, and `np.asarray` the (record_count, SKETCH_WIDTH) sketches.

    text: uint8 UTF-8.
    offsets: (record_count + 1,) int64.
    description: its "fields" list the columns of each field. The last field also takes all other
        columns but the "ignored". A table with none of the listed columns goes to field "main".
    table: the source of the text, or None if this is not the whole of one table.
    strings: the text as it was given, if it is free text: one column that the index lacks.
    """

    text: Array
    offsets: Rows
    description: Description
    vocabulary: Vocabulary = UNIFORM_VOCABULARY
    table: SourceTable | None = None
    strings: Array | None = None
    shape: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self.shape = len(self.offsets) - 1, SKETCH_WIDTH
        self.ids = None if self.table is None else self.table.ids

    @staticmethod
    def from_table(table: SourceTable, description: Description) -> RecordText:
        """Return the text of `table`, with the fields of `description`."""
        return replace(table.plain.read_text(description), table=table)

    @staticmethod
    def from_stored(
        stored: StoredFeature, description: Description, vocabulary: Vocabulary = UNIFORM_VOCABULARY
    ) -> RecordText:
        """Return the `stored` records, after checking the structure that the kernels rely on."""
        assert stored.offsets is not None
        text, field_count = stored.cells.reshape(-1), len(description["fields"])
        field_ends = np.flatnonzero(text == tokenizer.END_OF_FIELD)
        record_ends = field_ends[field_count - 1 :: field_count] + 1
        if (
            not np.array_equal(record_ends, stored.offsets[1:])
            or (text[field_ends - 1] != tokenizer.SPACE).any()  # each field ends in a space
            or (text[:1] == tokenizer.END_OF_FIELD).any()
        ):
            raise CorruptIndexError("a stored record does not have the index's fields")
        return RecordText(text, stored.offsets, description, vocabulary)

    def to_stored(self) -> StoredFeature:
        """Return these records as a stored feature, which shares their memory."""
        return StoredFeature.from_cells(self.text.reshape(-1, 1), self.offsets)

    def append_records(self, *others: RecordText) -> RecordText:
        """Return these records followed by those of `others`, which have the same fields."""
        if not others:
            return self
        parts = self, *others
        offsets = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum()
        text = np.concatenate([part.text for part in parts])
        return RecordText(text, offsets, self.description, self.vocabulary)

    def conform_to(self, saved: Description) -> RecordText:
        """Return the text with an index's `saved` description, and its "vocabulary" if present."""
        if saved.get("kind") != "records":
            raise InputError("the index was not trained on records")
        vocabulary = saved.get("vocabulary", self.vocabulary)
        description = {name: value for name, value in saved.items() if name != "vocabulary"}
        if description != self.description and self.table is not None:
            text = RecordText.from_table(self.table, description)
            return replace(text, vocabulary=vocabulary, strings=read_free_text(self.table, saved))
        if description["fields"] != self.description["fields"]:
            raise InputError("these records were extracted for an index with other columns")
        return replace(self, vocabulary=vocabulary)

    def resolve_metadata(self, given: Any, kinds: Mapping[str, Any]) -> Any:
        """Return the caller's metadata, or by default the table's, converted to `kinds`."""
        if self.table is None:
            return given
        # `vars` avoids computing the cached property.
        is_table_metadata = given is None or given is vars(self.table).get("metadata")
        return self.table.convert_metadata(kinds) if is_table_metadata else given

    def __getitem__(self, rows: Any) -> Self:
        strings = None if self.strings is None else np.atleast_1d(self.strings[rows])
        if isinstance(rows, slice) and rows.step is None:
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            text = self.text[offsets[0] : offsets[-1]]
            return replace(
                self, text=text, offsets=offsets - offsets[0], table=None, strings=strings
            )
        rows = np.arange(len(self))[rows] if isinstance(rows, slice) else np.atleast_1d(rows)
        text, offsets = take_spans(self.text, self.offsets, rows)
        return replace(self, text=text, offsets=offsets, table=None, strings=strings)

    def select_items(self, rows: slice | Rows) -> Self:
        return self[rows]

    def iter_chunks(self) -> Iterator[RecordText]:
        """Yield all records in order, about `_CHUNK_BYTES` of text at a time."""
        starts = np.unique(self.offsets.searchsorted(np.arange(0, len(self.text), _CHUNK_BYTES)))
        for start, stop in zip(starts, [*starts[1:], len(self)], strict=False):
            yield self[start:stop]

    def compute_tokens(self) -> Tokens:
        values = np.empty(tokenizer.MAX_TOKENS_PER_BYTE * len(self.text), np.uint32)
        offsets = np.zeros(len(self) + 1, np.int64)
        numbers = np.full((len(self), len(self.description["fields"])), np.nan)
        field_table = tokenizer.create_field_table()
        tokenizer.tokenize_text(0, self.text, self.offsets, values, offsets, numbers, field_table)
        return Tokens(values[: offsets[-1]], offsets, numbers)

    def compute_field_keys(self) -> Array:
        """Return (field_count,) uint64: a hash of the names of each field's columns."""
        names = ["\0".join(sorted(map(fold_name, field))) for field in self.description["fields"]]
        keys = [xxh3_64_intdigest(name.encode(errors="replace")) for name in names]
        return np.array(keys, np.uint64)

    def compute_content_hashes(self) -> Array:
        """Return (record_count,) uint64, which depend on each column's name and text alone.

        The order of the columns and the other records have no effect.
        """
        hashes = np.empty(len(self), np.uint64)
        tokenizer.hash_records(0, self.text, self.offsets, self.compute_field_keys(), hashes)
        return hashes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return rows of about unit length, whose cosines approximate those of the TF-IDF."""
        sketches = np.zeros(self.shape, np.float32)
        scratch = np.empty(tokenizer.MAX_FIELDS)
        start = 0
        for chunk in self.iter_chunks():
            tokens = chunk.compute_tokens()
            idf = self.vocabulary.get_idf(tokens)
            output = sketches[start : start + len(chunk)]
            tokenizer.sketch_tokens(0, tokens.values, idf, tokens.offsets, scratch, output)
            start += len(chunk)
        return np.asarray(sketches, dtype)


type TextReader = Callable[[Rows], RecordText]
"""Returns the records at some rows."""


def build_description(
    fields: Sequence[Sequence[str]],
    weights: Sequence[float],
    ignored_columns: Sequence[str],
    id_column: str | None,
) -> Description:
    """Return the description of a `RecordText`, which an index saves.

    fields: the names of the columns of each field.
    weights: how distinctive each field is. If there are too many, the lowest share the last field.
    """
    # Ties and the last field's order go by name, so that the order of the columns has no effect.
    order = sorted(range(len(fields)), key=lambda index: (-weights[index], list(fields[index])))
    separate = sorted(order[: tokenizer.MAX_FIELDS - 1])
    merged_columns = sorted(name for index in order[len(separate) :] for name in fields[index])
    # Tables tend to begin with the column that names their records.
    is_distinctive = [2 * weights[index] >= max(weights) for index in separate]
    return {
        "kind": "records",
        "version": DESCRIPTION_VERSION,
        "fields": [*(list(fields[index]) for index in separate), merged_columns],
        "main": is_distinctive.index(True),
        "ignored": list(ignored_columns),
        "id_column": id_column,
    }


def assign_columns(columns: list[str], description: Description) -> list[list[str]]:
    """Return which of `columns` go to each field of `description`, in any order or letter case."""
    ignored = set(map(fold_name, [*description["ignored"], description["id_column"] or ""]))
    unassigned = [name for name in columns if fold_name(name) not in ignored]
    if not unassigned:
        raise InputError("the records have only columns that the index ignores")
    fields = []
    for names in description["fields"]:
        assigned = [
            column
            for name in names
            for column in unassigned
            if fold_name(column) == fold_name(name)
        ]
        fields.append(list(dict.fromkeys(assigned)))
        unassigned = [name for name in unassigned if name not in assigned]
    fields[-1 if any(fields) else description["main"]] += sorted(unassigned)
    return fields


def read_free_text(table: SourceTable, description: Description) -> Array | None:
    """Return the cells of `table` as strings, if it has one column and `description` lacks it."""
    names = [name for field in assign_columns(list(table.plain), description) for name in field]
    known_names = {fold_name(name) for field in description["fields"] for name in field}
    if len(names) > 1 or fold_name(names[0]) in known_names:
        return None
    cells = table.convert_metadata({})[names[0]].tolist()
    normalized_cells = table.plain[names[0]].to_pylist()
    pairs = zip(cells, normalized_cells, strict=True)
    return np.array([cell if isinstance(cell, str) else text for cell, text in pairs], object)


def build_vocabulary(read_text: TextReader, content_hashes: Array, threads: int) -> Vocabulary:
    """Return the vocabulary of the records that have these `content_hashes`.

    Exact copies count by the square root of their number: a few are duplicates, and many are a
    placeholder.
    """
    _, first_rows, copy_counts = np.unique(content_hashes, return_index=True, return_counts=True)
    # These are in the order of their hashes, so any prefix is a random sample.
    counted_rows = first_rows.repeat(np.sqrt(copy_counts).astype(np.int64))[:MAX_COUNTED_RECORDS]
    sample = read_text(np.sort(counted_rows))

    chunks = list(sample.iter_chunks())
    jobs = [chunks[start::threads] for start in range(threads)]
    counts = np.sum(parallel.run_jobs(_count_tokens, jobs, threads), axis=0)
    vocabulary = Vocabulary.from_counts(counts, len(sample))
    probe = read_text(counted_rows[:MAX_PROBED_RECORDS])
    return Vocabulary(
        vocabulary.keys, vocabulary.idf_values, _compute_median_weight(probe, vocabulary)
    )


def _count_tokens(chunks: list[RecordText]) -> Array:
    """Return the number of records in `chunks` that have each token: (KEY_COUNT,) int64."""
    counts = np.zeros(tokenizer.KEY_COUNT, np.int64)
    for chunk in chunks:
        tokens = chunk.compute_tokens().values
        distinct_tokens = tokens[tokens & tokenizer.REPEATS_IN_RECORD == 0]
        np.add.at(counts, distinct_tokens & tokenizer.KEY_MASK, 1)
    return counts


def _compute_median_weight(records: RecordText, vocabulary: Vocabulary) -> float:
    """Return the median, over the `records` that have words, of the sum of their words' IDFs."""
    tokens = records.compute_tokens()
    is_word = tokens.values & (tokenizer.IS_WORD | tokenizer.REPEATS_IN_FIELD) == tokenizer.IS_WORD
    # Float64 sums of these float32 values are exact, and so the same in any order of the fields.
    weights = np.bincount(tokens.record_indices, vocabulary.get_idf(tokens) * is_word, len(records))
    return float(np.median(weights[weights > 0])) if weights.any() else 1.0
