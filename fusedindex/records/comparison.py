"""Comparing pairs of records column by column, each by what it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusedindex.matching.constraints import EMPTY_KEY
from fusedindex.records.cells import Cells
from fusedindex.records.columns import (
    ColumnProfile,
    Kind,
    compute_positions,
    find_placeholders,
)
from fusedindex.records.frequencies import WordFrequencies
from fusedindex.records.kernels import levels as level
from fusedindex.records.kernels.alignment import Alignment, Surprisals, align_words, create_scratch
from fusedindex.records.kernels.words import IS_SKIPPED, skip_repeated_words
from fusedindex.records.key_table import combine_keys
from fusedindex.records.source_effects import find_sources, to_source_pairs
from fusedindex.records.text import RecordText
from fusedindex.records.word_counts import WordCounter
from fusedindex.types import Array, Floats, Rows

_CONTINUOUS_KINDS = Kind.DECIMAL, Kind.AMOUNT, Kind.LATITUDE, Kind.LONGITUDE
_DISTANCE_KINDS = Kind.INTEGER, Kind.DATE, Kind.DECIMAL, Kind.AMOUNT, Kind.LATITUDE, Kind.VECTOR
_RARE_CODE_MARGIN = 1.0  # nats, below the surprisal of a word that one entity has
_EDGE_TOLERANCE = 1e-9  # relative; equal distances may be rounded differently


class Comparisons(NamedTuple):
    """The uint8 `levels` of some pairs, and their float32 shared `information` in nats.

    Both are (column_count, pair_count). `source_pairs` is (pair_count,), from `to_source_pairs`.
    """

    levels: Array
    information: Floats
    source_pairs: Array

    def take_pairs(self, indices: Rows) -> Comparisons:
        return Comparisons(*(array.take(indices, axis=-1) for array in self))

    def slice_pairs(self, pairs: slice) -> Comparisons:
        return Comparisons(*(array[..., pairs] for array in self))

    @staticmethod
    def concatenate(chunks: Sequence[Comparisons]) -> Comparisons:
        return Comparisons(*map(np.hstack, zip(*chunks, strict=True)))


class ParsedRecords:
    """`cells` as `profile` reads them. The constructor changes `cells`.

    placeholder_keys: of the values to clear, from `combine_keys`. By default they are found.
    source_keys: (record_count,), as in `Constraints`. By default no source is known.

    The attribute `positions` has, by column, the (record_count,) numbers whose differences are
    distances. Coordinates are complex numbers.
    """

    def __init__(
        self,
        cells: Cells,
        profile: ColumnProfile,
        placeholder_keys: Rows | None = None,
        source_keys: Rows | None = None,
    ) -> None:
        self.cells = cells
        self.source_keys = (
            np.full(cells.record_count, EMPTY_KEY) if source_keys is None else source_keys
        )
        self.profile = profile
        if placeholder_keys is None:
            placeholder_keys = _find_placeholder_keys(cells, profile)
        self.placeholder_keys = placeholder_keys
        if len(placeholder_keys):
            value_keys = combine_keys(cells.words.value_keys, np.arange(cells.field_count))
            cells.clear_cells(np.isin(value_keys, placeholder_keys))
        numbers, kinds = cells.words.numbers, profile.kinds[: cells.field_count]
        # Exports write 0 for an unknown price or position.
        cells.clear_cells((numbers == 0) & np.isin(kinds, _CONTINUOUS_KINDS))
        self.positions: dict[int, Array] = {
            field: compute_positions(numbers[:, field].copy(), kind)
            for field, kind in enumerate(kinds)
            if kind in _DISTANCE_KINDS
        }
        if Kind.LONGITUDE in kinds:
            longitudes = numbers[:, kinds.index(Kind.LONGITUDE)]
            latitude_field = kinds.index(Kind.LATITUDE)
            self.positions[latitude_field] = self.positions[latitude_field] + 1j * longitudes
            cells.clear_cells(cells.is_filled & (np.array(kinds) == Kind.LONGITUDE))
        table = create_scratch(cells.max_word_count).table
        skip_repeated_words(0, cells.words, profile.is_text, table)

    @np.errstate(invalid="ignore")
    def compute_distances(self, pairs: Rows, vector_distances: Floats) -> dict[int, Floats]:
        """Return, by column, the distances of `pairs`. They are NaN where a value is missing.

        vector_distances: (vector_count, pair_count).
        """
        distances = {
            field: np.abs(positions[pairs[:, 0]] - positions[pairs[:, 1]])
            for field, positions in self.positions.items()
        }
        return distances | dict(enumerate(vector_distances, self.cells.field_count))


def _find_placeholder_keys(cells: Cells, profile: ColumnProfile) -> Rows:
    keys = [
        combine_keys(find_placeholders(cells, profile, field), field)
        for field in range(cells.field_count)
    ]
    return np.sort(np.concatenate(keys))


@dataclass(frozen=True, eq=False)
class Comparator:
    """What a table teaches about comparing its records, before any pair is judged.

    temperatures: (column_count,), which divide the information that several words share, since
        those depend on each other.
    distance_edges: (column_count, bin_count), the upper edges of the levels of nearness.
    placeholder_keys: as for `ParsedRecords`.
    name_information: the least information of an equal value of the identity column.
    source_keys: from `select_source_keys`.
    """

    profile: ColumnProfile
    frequencies: WordFrequencies
    temperatures: Floats
    distance_edges: Floats
    placeholder_keys: Rows
    name_information: float
    source_keys: Rows

    def temper_information(self, alignment: Alignment, source_pairs: Array) -> Comparisons:
        """Return the comparisons for `alignment`, in which a rare word alone counts in full."""
        tempered = alignment.information / self.temperatures[:, None].astype(np.float32)
        information = np.maximum(tempered, alignment.best_word_information)
        if self.name_information:
            identity = self.profile.identity
            is_same_name = np.isin(alignment.levels[identity], [level.EQUAL, level.TYPO])
            information[identity, is_same_name] = information[identity, is_same_name].clip(
                self.name_information
            )
        return Comparisons(alignment.levels, information, source_pairs)

    def parse_records(self, records: RecordText) -> ParsedRecords:
        return ParsedRecords(Cells(records), self.profile, self.placeholder_keys)

    def restrict_to(self, records: ParsedRecords) -> Comparator:
        """Return this comparator without the keys of values that are rare among `records`."""
        counts = WordCounter(records.cells).count_words(np.ones(records.cells.record_count))
        return replace(
            self,
            frequencies=self.frequencies.restrict_to(counts),
            placeholder_keys=np.intersect1d(self.placeholder_keys, records.placeholder_keys),
        )


class RecordComparer:
    """Applies `comparator` to pairs of `records`. Threads may share it."""

    def __init__(self, comparator: Comparator, records: ParsedRecords) -> None:
        self.comparator = comparator
        self.records = records
        self.sources = find_sources(comparator.source_keys, records.source_keys)
        frequencies = comparator.frequencies
        unigram, bigram = frequencies.compute_surprisals(records.cells.words)
        self._surprisals = Surprisals(
            unigram,
            bigram,
            rare=(np.log(frequencies.entity_counts) - _RARE_CODE_MARGIN).astype(np.float32),
        )

    def compare_pairs(self, pairs: Rows, vector_distances: Floats) -> Comparisons:
        """Compare (n, 2) `pairs` of records, whose vectors have (vector_count, n) distances."""
        alignment = self.align_pairs(pairs, vector_distances)
        return self.comparator.temper_information(alignment, to_source_pairs(self.sources[pairs]))

    def align_pairs(self, pairs: Rows, vector_distances: Floats) -> Alignment:
        """As `compare_pairs`, but without the comparator's temperatures."""
        profile, cells = self.comparator.profile, self.records.cells
        shape = len(profile.kinds), len(pairs)
        result = Alignment(np.zeros(shape, np.uint8), *np.zeros((2, *shape), np.float32))
        scratch = create_scratch(cells.max_word_count)
        pairs = np.ascontiguousarray(pairs)
        align_words(0, cells.words, self._surprisals, profile.is_text, pairs, scratch, result)
        for column, distances in self.records.compute_distances(pairs, vector_distances).items():
            self._assign_near_levels(result.levels[column], column, distances)
        # The neighbours of a number are as frequent as it is, however rare that is.
        for field in np.flatnonzero(~profile.is_text):
            levels = result.levels[field]
            has_information = level.HAS_INFORMATION.take(levels) & (levels != level.TYPO)
            result.information[field] *= has_information
            result.best_word_information[field] *= has_information
        return result

    def compute_record_information(self) -> Floats:
        """Return (record_count,): the sum of the surprisals of each record's words."""
        cells = self.records.cells
        surprisals = self._surprisals.bigram * (cells.words.flags & IS_SKIPPED == 0)
        records = cells.repeat_by_record(np.arange(cells.record_count))
        return np.asarray(np.bincount(records, surprisals, cells.record_count))

    def _assign_near_levels(self, levels: Array, column: int, distances: Floats) -> None:
        kind = self.comparator.profile.kinds[column]
        if kind == Kind.VECTOR:
            levels[np.isfinite(distances)] = level.DIFFERENT
        elif kind in _CONTINUOUS_KINDS:
            # A measurement has no typing errors, and a latitude is not the whole position.
            levels[(levels > level.EQUAL) | (distances > 0)] = level.DIFFERENT
        edges = self.comparator.distance_edges[column]
        bins = edges.searchsorted(distances)
        is_near = (bins < len(edges)) & (levels > level.EQUAL)
        near_levels = level.FIRST_NEAR + 2 * bins + (levels == level.TYPO)
        np.copyto(levels, near_levels, "unsafe", is_near)


def fit_distance_edges(distances: dict[int, Floats], column_count: int) -> Floats:
    """Return `Comparator.distance_edges` from the `distances` of random pairs, by column."""
    edges = np.zeros((column_count, len(level.NEAR_BIN_SHARES)))
    for column, values in distances.items():
        positive = values[(values > 0) & np.isfinite(values)]
        if len(positive):
            edges[column] = np.quantile(positive, level.NEAR_BIN_SHARES, method="lower")
    return edges * (1 + _EDGE_TOLERANCE)
