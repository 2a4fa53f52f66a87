"""The labelled queries that an index keeps: their features, and the items that they matched."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from fusedindex.encoding.quantization import DenseQuantizer, Quantizer, SparseQuantizer
from fusedindex.encoding.stored_features import StoredFeature
from fusedindex.types import Bits, Rows

_MIN_SINGLE_BYTE_WIDTH = 64


@dataclass(frozen=True, eq=False)
class LoggedFeature:
    """One feature of all the logged queries. It does not depend on the index's model.

    quantizer: of `stored`, or None if that is UTF-8 text, which is empty for a query without any.
    """

    stored: StoredFeature
    quantizer: Quantizer | None

    def take_rows(self, rows: Rows) -> LoggedFeature:
        return replace(self, stored=self.stored.take_rows(rows))

    def create_missing_rows(self, count: int) -> StoredFeature:
        if self.quantizer is None:
            return StoredFeature.from_cells(
                np.empty((0, 1), np.uint8), np.zeros(count + 1, np.int64)
            )
        return self.quantizer.create_missing_items(count)

    def list_bytes(self) -> list[bytes]:
        """Return the stored form of each query."""
        cells, offsets = self.stored.cells, self.stored.offsets
        bounds = range(len(cells) + 1) if offsets is None else offsets.tolist()
        return [cells[start:stop].tobytes() for start, stop in pairwise(bounds)]

    def list_strings(self) -> list[str]:
        return [text.decode(errors="replace") for text in self.list_bytes()]


@dataclass(frozen=True, eq=False)
class QueryLog:
    """features: by name, with a row for each query, oldest first.

    pairs: (n, 3) int64, a query's row, an item's index in `LabelStore.keys`, and 1 for a match or
        0 for a non-match. Every query has one at least.
    """

    features: Mapping[str, LoggedFeature] = field(default_factory=dict)
    pairs: Rows = field(default_factory=lambda: np.empty((0, 3), np.int64))

    def __len__(self) -> int:
        return max((len(feature.stored) for feature in self.features.values()), default=0)

    def select_pairs(self, mask: Bits) -> QueryLog:
        """Return the log with only the `pairs` in `mask`, and only the queries of those."""
        if mask.all():
            return self
        if not mask.any():
            return QueryLog()
        rows, new_rows = np.unique(self.pairs[mask, 0], return_inverse=True)
        features = {name: feature.take_rows(rows) for name, feature in self.features.items()}
        return QueryLog(features, np.c_[new_rows, self.pairs[mask, 1:]])

    def select_features(self, widths: Mapping[str, int]) -> QueryLog:
        """Return the log with only the features of `widths`, and the queries that have any."""
        features = {
            name: feature
            for name, feature in self.features.items()
            if name in widths and (not feature.quantizer or feature.quantizer.width == widths[name])
        }
        if len(features) == len(self.features):
            return self
        has_feature = np.zeros(len(self), np.bool_)
        for feature in features.values():
            [missing] = replace(feature, stored=feature.create_missing_rows(1)).list_bytes()
            has_feature |= np.array([content != missing for content in feature.list_bytes()])
        return QueryLog(features, self.pairs).select_pairs(has_feature[self.pairs[:, 0]])

    def renumber_items(self, new_indices: Rows) -> QueryLog:
        """Return the log with `new_indices` of the items, and without those that have -1."""
        if not len(self.pairs):
            return self
        pairs = self.pairs.copy()
        pairs[:, 1] = new_indices[pairs[:, 1]]
        return replace(self, pairs=pairs).select_pairs(pairs[:, 1] >= 0)

    def append_newer(self, newer: QueryLog) -> QueryLog:
        """Return the queries of both logs. A feature that both have must have one quantizer."""
        if not len(self) or not len(newer):
            return self if len(self) else newer
        features = {}
        for name, feature in {**newer.features, **self.features}.items():
            chunks = [
                log.features[name].stored
                if name in log.features
                else feature.create_missing_rows(len(log))
                for log in (self, newer)
            ]
            features[name] = replace(feature, stored=StoredFeature.concatenate_chunks(chunks))
        pairs = np.r_[self.pairs, newer.pairs + np.array([len(self), 0, 0])]
        return QueryLog(features, pairs)


def create_log_quantizer(width: int, is_sparse: bool) -> Quantizer:
    """Return the quantizer of a logged feature. It has no statistics, of items or of queries."""
    if is_sparse:
        return SparseQuantizer(width)
    return DenseQuantizer(
        width, np.zeros(1), np.ones(1), 1 if width >= _MIN_SINGLE_BYTE_WIDTH else 2
    )
