"""One immutable state of an index: a search reads it while a writer builds the next."""

from collections.abc import Callable, Iterator, Set
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from fusedindex.encoding.model import Model
from fusedindex.encoding.quantization import Quantizer, SparseQuantizer
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.errors import InputError, StateError
from fusedindex.extraction import Description, validate_description
from fusedindex.features import Layout, ParsedFeatures, parse_features
from fusedindex.items.filters import (
    Condition,
    Disjunction,
    IdSet,
    Where,
    evaluate_comparison,
    parse_where,
)
from fusedindex.items.ids import ExplicitIds, IdType, check_ids
from fusedindex.items.segment import Segment
from fusedindex.items.values import ColumnKinds
from fusedindex.matching.label_store import LabelStore
from fusedindex.matching.query_log import QueryLog
from fusedindex.matching.scorer import Scorer
from fusedindex.search.scanner import Scanner
from fusedindex.types import Array, Bits, Codes, Rows

INTERNAL_COLUMN_PREFIX = "\x1ffusedindex."
"""Begins the name of a metadata column that an application keeps, and that users do not see."""

_MAX_CACHED_FILTERS = 4  # each holds one byte per item
_ID_CHECK_CHUNK_SIZE = 1 << 18


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The model and the items. A row is an item's position in the concatenated `segments`."""

    n_bits: int
    model: Model | None = None
    segments: tuple[Segment, ...] = ()
    id_type: IdType | None = None
    next_id: int = 0
    column_types: ColumnKinds = field(default_factory=dict)  # of the metadata columns
    method: Any = "auto"  # the training method, as JSON
    seed: int = 0
    layout: Layout = field(default_factory=dict)  # of the training input
    keep_features: bool | None = None
    label_store: LabelStore | None = (
        None  # None before training, and in an index of format version 1
    )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields without the cached properties."""
        return Snapshot, tuple(getattr(self, member.name) for member in fields(self))

    def __len__(self) -> int:
        return sum(len(segment) - len(segment.removed) for segment in self.segments)

    @property
    def trained_model(self) -> Model:
        """`model`, for a caller that needs one."""
        if self.model is None:
            advice = "it takes codes, not features" if len(self) else "train it first"
            raise StateError(f"the index has no encoder: {advice}")
        return self.model

    @property
    def scorer(self) -> Scorer:
        if self.model is None or self.model.scorer is None:
            raise StateError("the index keeps no features: that takes keep_features=True")
        return self.model.scorer

    @property
    def keeps_features(self) -> bool:
        return self.model is not None and self.model.scorer is not None

    @property
    def has_removals(self) -> bool:
        """Whether the model may have been trained on an item that was removed or replaced."""
        return self.label_store is None or self.label_store.has_removals

    @property
    def query_log(self) -> QueryLog:
        return QueryLog() if self.label_store is None else self.label_store.query_log

    @cached_property
    def public_column_types(self) -> ColumnKinds:
        """The kinds of the metadata columns, without the internal ones."""
        items = self.column_types.items()
        return {name: kind for name, kind in items if not name.startswith(INTERNAL_COLUMN_PREFIX)}

    @cached_property
    def description(self) -> Description | None:
        """The feature extractor's, or None for plain vectors. Raises if it is unsupported."""
        description: Description | None = self.layout.get("described")
        validate_description(description)
        return description

    def parse_features(self, features: object) -> ParsedFeatures:
        """Parse a caller's `features`, reading tables by the columns that training saw."""
        layout = self.layout
        if self.description is not None and self.keeps_features:
            layout = self.scorer.resolve_layout(layout, features)
        return parse_features(features, self.trained_model.encoder.widths, layout)

    def describe(self) -> dict[str, Any]:
        """Return the entries of `info()` that do not depend on a commit."""
        return {
            "n_items": len(self),
            "n_bits": self.n_bits,
            "method": None,
            "seed": self.seed,
            "keep_features": self.keeps_features if self.model else bool(self.keep_features),
            "features": dict(self.model.encoder.widths) if self.model else {},
            **(self.model.describe() if self.model else {}),
            **self._describe_fusion(),
            "id_type": self.id_type,
            "columns": dict(self.public_column_types),
            "layout": deepcopy(self.layout),
            "segments": len(self.segments),
        }

    def _describe_fusion(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        if self.keeps_features and (shares := self.scorer.fusion_weights.compute_shares()):
            entries["feature_weights"] = {name: round(share, 3) for name, share in shares.items()}
        if query_count := len(self.query_log):
            entries["n_queries"] = query_count
        return entries

    @cached_property
    def _spans(self) -> list[tuple[Segment, int, int]]:
        """Each segment that has items, with its first row and the row after its last."""
        stops = accumulate(map(len, self.segments))
        return [
            (segment, stop - len(segment), stop)
            for segment, stop in zip(self.segments, stops, strict=True)
            if len(segment)
        ]

    @property
    def row_count(self) -> int:
        """The number of items, including removed ones that no merge has dropped yet."""
        return sum(map(len, self.segments))

    @cached_property
    def live_mask(self) -> Bits | None:
        """A mask of the rows that were not removed, or None if no row was."""
        if len(self) == self.row_count:
            return None
        mask = np.ones(self.row_count, np.bool_)
        for segment in self.segments:
            mask[segment.removed] = False
        return mask

    # Selecting rows

    def find_rows(self, ids: ExplicitIds) -> Rows:
        """Return the row of each of `ids`, or -1."""
        rows = np.full(len(ids), -1)
        for segment, start, _ in self._spans:  # only an id's newest row can be live
            local_rows = segment.ids.find_rows(ids)
            rows = np.where(local_rows >= 0, local_rows + start, rows)
        return rows if self.live_mask is None else np.where(self.live_mask[rows], rows, -1)

    def get_rows(self, ids: object) -> Rows:
        """Return the rows of a caller's `ids`, which must all be in the index."""
        validated_ids = check_ids(ids, self.id_type)
        rows = self.find_rows(validated_ids)
        if len(unknown := np.flatnonzero(rows < 0)):
            others = f", nor are {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
            first_unknown_id = validated_ids.values.item(unknown[0])
            raise InputError(f"id {first_unknown_id!r:.80} is not in the index{others}")
        return rows

    def has_consistent_ids(self) -> bool:
        """Return whether looking up each item's id finds that item. Reads every id."""
        rows = self.select_rows()
        chunks = np.split(rows, range(_ID_CHECK_CHUNK_SIZE, len(rows), _ID_CHECK_CHUNK_SIZE))
        return all(
            np.array_equal(self.find_rows(check_ids(self.read_ids(chunk), self.id_type)), chunk)
            for chunk in chunks
        )

    def select_rows(self, where: Where | None = None) -> Rows:
        """Return the ascending rows of the items that pass the filter `where`."""
        mask = self._compute_mask(self.parse_filter(where))
        return np.arange(self.row_count) if mask is None else np.flatnonzero(mask)

    def get_scanner(
        self, conditions: tuple[Condition, ...], threads: int, first_byte: int = 0
    ) -> Scanner:
        """Return a scanner of the items that meet `conditions`, by code from `first_byte` on."""
        key = (conditions, threads, first_byte)
        return self._scanner_cache.get(key) or _cache_by_filter(
            self._scanner_cache, key, self._create_scanner(conditions, threads, first_byte)
        )

    def iter_segment_masks(
        self, conditions: tuple[Condition, ...]
    ) -> Iterator[tuple[Segment, int, Bits | None]]:
        """Yield each segment that has items, its first row, and its part of `get_mask`."""
        mask = self.get_mask(conditions)
        for segment, start, stop in self._spans:
            segment_mask = None if mask is None or mask[start:stop].all() else mask[start:stop]
            yield segment, start, segment_mask

    def get_mask(self, conditions: tuple[Condition, ...]) -> Bits | None:
        """Return which rows are live and meet `conditions`; None stands for all."""
        if not conditions:
            return self.live_mask
        if (mask := self._mask_cache.get((conditions,))) is None:
            mask = _cache_by_filter(self._mask_cache, (conditions,), self._compute_mask(conditions))
        return mask

    def get_cached[Value](self, key: str, create: Callable[[], Value]) -> Value:
        """Return what `create` derives from this snapshot, calling it at the first use of `key`."""
        if key not in self._derived_values:
            self._derived_values[key] = create()
        value: Value = self._derived_values[key]
        return value

    def get_cached_by_filter[Source, Value](
        self, key: tuple[Any, ...], create: Callable[[Source], Value], source: Source
    ) -> Value:
        """Return `create(source)`, cached under a `key` that starts with a filter's conditions."""
        try:
            value: Value = self._filtered_values[key]
        except KeyError:
            value = _cache_by_filter(self._filtered_values, key, create(source))
        return value

    @cached_property
    def _filtered_values(self) -> dict[tuple[Any, ...], Any]:
        return {}

    @cached_property
    def _derived_values(self) -> dict[str, Any]:
        return {}

    @cached_property
    def _scanner_cache(self) -> dict[tuple[Any, ...], Scanner]:
        return {}

    @cached_property
    def _mask_cache(self) -> dict[tuple[Any, ...], Bits | None]:
        return {}

    def _create_scanner(
        self, conditions: tuple[Condition, ...], threads: int, first_byte: int
    ) -> Scanner:
        segment_masks = [mask for _, _, mask in self.iter_segment_masks(conditions)]
        stores = [segment.get_code_suffixes(first_byte) for segment, _, _ in self._spans]
        return Scanner(stores, segment_masks, threads)

    def parse_filter(self, where: Where | None, ids: object = None) -> tuple[Condition, ...]:
        """Return the conditions that an item must meet to pass `where`, and to be among `ids`."""
        conditions = () if where is None else parse_where(where, self.public_column_types)
        if ids is None:
            return conditions
        valid_ids = check_ids(list(ids) if isinstance(ids, Set) else ids, self.id_type)
        return (*conditions, IdSet(frozenset(valid_ids[np.arange(len(valid_ids))].tolist())))

    def _compute_mask(self, conditions: tuple[Condition, ...]) -> Bits | None:
        mask = self.live_mask
        for condition_mask in map(self._evaluate_condition, conditions):
            mask = condition_mask if mask is None else condition_mask & mask
        return mask

    def _evaluate_condition(self, condition: Condition) -> Bits:
        if isinstance(condition, IdSet):
            rows = self.find_rows(check_ids(list(condition.ids), None))
            mask = np.zeros(self.row_count, np.bool_)
            mask[rows[rows >= 0]] = True
            return mask
        if isinstance(condition, Disjunction):
            mask = np.zeros(self.row_count, np.bool_)
            for branch in condition.branches:
                branch_masks = map(self._evaluate_condition, branch)
                mask |= reduce(np.logical_and, branch_masks) if branch else True
            return mask
        mask = np.empty(self.row_count, np.bool_)
        for segment, start, stop in self._spans:
            mask[start:stop] = evaluate_comparison(segment.get_column(condition.column), condition)
        for segment in self.segments:
            if patch := segment.patches.get(condition.column):
                mask[patch.rows] = evaluate_comparison(patch.column, condition)
        return mask

    # Reading rows

    def read_ids(self, rows: Rows) -> Array:
        """Return the ids of `rows`, in the same shape: int64, or `str` objects."""
        if self.id_type == "integer" and len(self._spans) == 1:
            return self._spans[0][0].ids[rows]
        ids = np.empty(rows.size, object if self.id_type == "text" else np.int64)
        self._gather_rows(ids, rows.ravel(), lambda segment, local_rows: segment.ids[local_rows])
        return ids.reshape(rows.shape)

    def read_codes(self, rows: Rows) -> Codes:
        codes = np.empty((len(rows), self.n_bits // 8), np.uint8)
        self._gather_rows(
            codes, rows, lambda segment, local_rows: segment.codes.take_codes(local_rows)
        )
        return codes

    def read_stored_feature(self, name: str, rows: Rows) -> StoredFeature:
        """Return the feature `name` of `rows`, in its quantized form."""
        if not len(rows):
            return self.scorer.quantizers[name].create_missing_items(0)
        results = [
            (segment.stored_features[name].take_rows(local_rows), positions)
            for segment, positions, local_rows in self._split_by_segment(rows)
        ]
        if len(results) == 1:
            return results[0][0]
        chunks, positions = zip(*results, strict=True)
        return StoredFeature.concatenate_chunks(chunks).take_rows(
            np.argsort(np.concatenate(positions))
        )

    def read_feature(self, name: str, rows: Rows) -> Any:
        """Return the dequantized values of the feature `name` of `rows`."""
        return self.scorer.quantizers[name].dequantize_values(self.read_stored_feature(name, rows))

    def read_metadata(self, ids: object = None) -> dict[str, Array]:
        """Return each column as an object array, None where missing, for `ids` or for all items."""
        rows = self.select_rows() if ids is None else self.get_rows(ids)
        return {name: self.read_column(name, rows) for name in self.public_column_types}

    def read_column(self, name: str, rows: Rows) -> Array:
        """Return the metadata column `name` of `rows` as an object array, None where missing."""
        column_type = self.column_types[name]

        def read_segment(segment: Segment, local_rows: Rows) -> Array:
            return segment.get_column(name).read_values(local_rows, column_type)

        values = np.full(len(rows), None)
        self._gather_rows(values, rows, read_segment)
        for segment in self.segments:
            if patch := segment.patches.get(name):
                positions = patch.rows.searchsorted(rows)
                is_patched = patch.rows.take(positions, mode="clip") == rows
                values[is_patched] = patch.column.read_values(positions[is_patched], column_type)
        return values

    def _gather_rows(self, out: Array, rows: Rows, read: Callable[[Segment, Rows], Array]) -> None:
        """Fill `out`, in the order of `rows`, with what `read` returns for each segment."""
        for segment, positions, local_rows in self._split_by_segment(rows):
            out[positions] = read(segment, local_rows)

    def _split_by_segment(self, rows: Rows) -> Iterator[tuple[Segment, Rows | slice, Rows]]:
        """Yield each segment that holds any of `rows`, with their positions in `rows` and in it."""
        if len(self._spans) == 1:
            yield self._spans[0][0], slice(None), rows
            return
        for segment, start, stop in self._spans:
            if len(positions := np.flatnonzero((rows >= start) & (rows < stop))):
                yield segment, positions, rows[positions] - start

    # Reading the label store

    def get_labelled_pairs(self, rows: Rows) -> Rows:
        """Return `(n, 3)`: two ascending positions in `rows`, and the label of that pair."""
        label_store = self.label_store
        if not label_store or not len(label_store.pairs):
            return np.empty((0, 3), np.int64)
        return label_store.select_pairs(label_store.find_positions(self.read_ids(rows)))


def _cache_by_filter[Value](
    cache: dict[tuple[Any, ...], Value], key: tuple[Any, ...], value: Value
) -> Value:
    """Store `value` under `key`, which starts with conditions. Only the latest few filters stay."""
    filtered_keys = [cached for cached in list(cache) if cached[0]]
    for stale_key in filtered_keys[: -_MAX_CACHED_FILTERS + 1]:
        cache.pop(stale_key, None)
    cache[key] = value
    return value


@dataclass(frozen=True)
class StoredFeatureSource:
    """The stored feature `name` of `rows`, as a source of a `Batch`: it is read by slices.

    With `new_quantizer`, the values are those that it will store of them.
    """

    snapshot: Snapshot
    name: str
    rows: Rows
    new_quantizer: Quantizer | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.snapshot.scorer.quantizers[self.name].width

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.snapshot.scorer.quantizers[self.name], SparseQuantizer)

    def __getitem__(self, positions: slice) -> Any:
        values = self.snapshot.read_feature(self.name, self.rows[positions])
        if self.new_quantizer is None:
            return values
        return self.new_quantizer.dequantize_values(self.new_quantizer.quantize_values(values))
