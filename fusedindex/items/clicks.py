"""Scoring items by the labels of the logged queries that resemble a query.

The labels are read from the label store at search time, so that the model holds no query.
"""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedindex.encoding.stored_features import StoredRows
from fusedindex.items.fused_features import FusedFeatures
from fusedindex.items.paging import NO_ROW
from fusedindex.items.reranking import find_top_scores
from fusedindex.items.scope import SearchScope
from fusedindex.items.signals import CLICK_EXPONENTS, Queries
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import TextExtractor, get_text_extractor
from fusedindex.items.vector_signal import compute_cosines
from fusedindex.lexical.postings import END_OF_FIELD, build_postings
from fusedindex.matching.label_store import hash_ids
from fusedindex.matching.query_log import LoggedFeature, QueryLog
from fusedindex.types import Array, Floats, Rows

if TYPE_CHECKING:
    from fusedindex.items.segment import Segment
    from fusedindex.lexical.bm25 import Bm25

MAX_COMPARED_QUERIES = 20_000  # the newest; each query is compared with all of them

_CANDIDATE_EXPONENT = 4
_MIN_CANDIDATE_SCORE = 1e-4
_MIN_COSINE_RANGE = 1e-6

_id_keys_cache: WeakKeyDictionary[Segment, Array] = WeakKeyDictionary()
_bm25_cache: WeakKeyDictionary[LoggedFeature, Bm25] = WeakKeyDictionary()


class _LabelledItems:
    """The items that the newest logged queries have labels for.

    rows: ascending and distinct.
    labels: sparse `(len(rows), len(log))`, 1 for a match and -1 for a non-match.
    """

    def __init__(self, snapshot: Snapshot, log: QueryLog) -> None:
        from scipy.sparse import csr_array

        self.first_query = max(len(log) - MAX_COMPARED_QUERIES, 0)
        queries, items, labels = log.pairs.T
        item_rows = find_labelled_rows(snapshot)[items]
        is_used = (item_rows != NO_ROW) & (queries >= self.first_query)
        self.rows, positions = np.unique(item_rows[is_used], return_inverse=True)
        entries = 2.0 * labels[is_used] - 1, (positions, queries[is_used] - self.first_query)
        self.labels = csr_array(entries, (len(self.rows), len(log) - self.first_query))


class ClickSignals:
    """For each of `CLICK_EXPONENTS`, an item's labels, weighted by their queries' similarity."""

    def __init__(self, scope: SearchScope, queries: Queries, features: FusedFeatures) -> None:
        self._scope = scope
        self._queries = queries
        self._features = features
        snapshot = scope.snapshot
        self._log = snapshot.query_log
        self._items = snapshot.get_cached("clicks", lambda: _LabelledItems(snapshot, self._log))

    def score_rows(self, rows: Rows) -> dict[str, Floats]:
        """Return the scores of `(n_queries, n)` `rows`, by signal."""
        item_rows = self._items.rows
        if not len(item_rows):
            return {}
        positions = np.minimum(item_rows.searchsorted(rows), len(item_rows) - 1)
        is_labelled = item_rows[positions] == rows
        scores = {}
        for name, exponent in CLICK_EXPONENTS.items():
            totals = np.take_along_axis(self._totals[exponent], positions, 1) * is_labelled
            scores[name] = np.sign(totals) * np.log1p(np.abs(totals))
        return scores

    def find_rows(self, count: int) -> Rows:
        """Return `(n_queries, at most count)` items of the most similar queries, then `NO_ROW`."""
        item_rows, mask = self._items.rows, self._scope.mask
        totals = self._totals[_CANDIDATE_EXPONENT].astype(np.float32, order="C")
        if mask is not None:
            totals *= mask[item_rows]
        order = find_top_scores(totals, count)
        rows = item_rows[order % max(len(item_rows), 1)]
        return np.where(totals.take(order) > _MIN_CANDIDATE_SCORE, rows, NO_ROW)

    @cached_property
    def _totals(self) -> dict[int, Floats]:
        """By exponent, `(n_queries, n_labelled_items)` sums of the weighted labels."""
        similarities = self._compute_similarities()
        is_other = np.ones(similarities.shape, np.bool_)
        if (log_rows := self._queries.log_rows) is not None:
            is_other = log_rows[:, None] != np.arange(self._items.first_query, len(self._log))
        return {
            exponent: (self._items.labels @ (similarities**exponent * is_other).T).T
            for exponent in CLICK_EXPONENTS.values()
        }

    def _compute_similarities(self) -> Floats:
        """Return `(n_queries, n_logged)` means over features: 0 if unrelated, and 1 if equal."""
        log_rows = np.arange(self._items.first_query, len(self._log))
        totals, counts = np.zeros((2, len(self._queries.codes), len(log_rows)))
        extractor = get_text_extractor(self._scope.snapshot.description)
        for name, means in zip(self._features.signals, self._features.means, strict=True):
            logged, values = self._log.features.get(name), self._queries.values[name]
            if logged is None:
                continue
            if logged.quantizer is None:
                assert extractor is not None
                similarities = _compare_strings(extractor, values, logged)[:, log_rows]
            else:
                cosines = compute_cosines(
                    logged.quantizer,
                    values,
                    np.tile(log_rows, (len(totals), 1)),
                    partial(StoredRows, logged.stored),
                )
                similarities = (cosines - means) / np.maximum(1 - means, _MIN_COSINE_RANGE)
            totals += np.nan_to_num(similarities).clip(0, 1)
            counts += np.isfinite(similarities)
        return np.asarray(totals / np.maximum(counts, 1))


def find_labelled_rows(snapshot: Snapshot) -> Rows:
    """Return the live row of each item of the label store, or `NO_ROW`."""
    assert snapshot.label_store is not None
    rows, first_row = np.full(len(snapshot.label_store), NO_ROW), 0
    for segment in filter(len, snapshot.segments):
        if (keys := _id_keys_cache.get(segment)) is None:
            keys = _id_keys_cache[segment] = hash_ids(segment.ids[np.arange(len(segment))])
        positions = snapshot.label_store.find_keys(keys)
        rows = np.where(positions >= 0, positions + first_row, rows)  # the newest row of an id
        first_row += len(segment)
    live_mask = snapshot.live_mask
    return rows if live_mask is None else np.where(live_mask[rows], rows, NO_ROW)


def _compare_strings(extractor: TextExtractor, values: Any, logged: LoggedFeature) -> Floats:
    """Return `(n_queries, len(log))`: the BM25 of each logged query, over that of an equal one."""
    from fusedindex.lexical.bm25 import Bm25, to_dense_scores

    if (bm25 := _bm25_cache.get(logged)) is None:
        word_lists = (extractor.parse_query(string).words for string in logged.list_strings())
        text = "".join(" ".join(["", *words, END_OF_FIELD]) for words in word_lists)
        postings = build_postings([np.frombuffer(text.encode(), np.uint8)], 1)
        bm25 = _bm25_cache[logged] = Bm25([postings], None)
    queries = list(map(extractor.parse_query, extractor.list_strings(values)))
    scores = to_dense_scores(list(map(bm25.score_query, queries)), bm25.row_count)
    return scores / bm25.score_equal_rows(queries)[:, None]
