"""The relevance of items to a text query: BM25, refined among the best rows."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np

from fusedindex.items.paging import NO_ROW
from fusedindex.items.reranking import score_stored_rows
from fusedindex.items.scope import SearchScope
from fusedindex.items.signals import MIN_MATCH_LOG_ODDS, FeatureSignal, get_reference_rows
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import TextExtractor
from fusedindex.matching.scorer import REFERENCE_K
from fusedindex.types import Bits, Floats, Rows

if TYPE_CHECKING:
    from fusedindex.lexical.bm25 import Bm25, RowScores

# The mean z-score of the best hits by text. Most rows have none of a query's words, so the standard
# deviation would say more about the size of the index than about the hits.
_TOP_Z_SCORE = 3.0
_MAX_TOP_RATIO = 4.0  # of the best score to that mean, where few rows have any
_MIN_DOCUMENT_LENGTH = 50  # the mean number of terms in an item
_FEEDBACK_ROW_COUNT = 100
_MAX_TIED_ROWS = 8
_TIED_SCORE_RATIO = 0.7
_SCORE_RATIO_PER_LOG_ODDS = 0.05


def rank_text(
    scope: SearchScope, extractor: TextExtractor, string: str, count: int
) -> tuple[Rows, Floats]:
    """Return the best `count` rows, or fewer, for a query that is only `string`, and the scores."""
    snapshot = scope.snapshot
    bm25 = extractor.get_bm25(snapshot)
    relevance = _score_text(snapshot, extractor, bm25, string, is_free_text=True)
    if bm25.mean_length >= _MIN_DOCUMENT_LENGTH:
        _add_feedback(snapshot, relevance)
    indices = relevance.find_top(count, scope.mask)
    return relevance.rows[indices], relevance.scores[indices]


class TextSignal(FeatureSignal):
    """BM25, where 1 is the score of a typical row that has each of the query's words once.

    own_rows: those of queries that are stored items, each of which scores 0 for itself.
    is_free_text: whether `strings` are a caller's words, rather than whole records.
    """

    def __init__(
        self,
        scope: SearchScope,
        extractor: TextExtractor,
        strings: Sequence[str],
        own_rows: Rows | None,
        is_free_text: bool,
    ) -> None:
        self._scope = scope
        self.has_words = np.array([bool(extractor.parse_query(text).words) for text in strings])
        bm25 = extractor.get_bm25(scope.snapshot)
        self._uses_feedback = is_free_text and bm25.mean_length >= _MIN_DOCUMENT_LENGTH
        self._relevances = [
            _score_text(scope.snapshot, extractor, bm25, string, is_free_text) for string in strings
        ]
        if own_rows is not None:
            for (rows, scores), own_row in zip(self._relevances, own_rows, strict=True):
                scores[rows == own_row] = 0

    @override
    def score_rows(self, rows: Rows) -> Floats:
        return self._dense_scores[np.arange(len(rows))[:, None], rows]

    @override
    def find_rows(self, count: int) -> Rows:
        rows = np.full((len(self._relevances), count), NO_ROW)
        for query, relevance in enumerate(self._relevances):
            indices = relevance.find_top(count, self._scope.mask)
            rows[query, : len(indices)] = relevance.rows[indices]
        return rows

    def add_feedback(self, z_scores: Floats, rows: Rows, is_valid: Bits) -> None:
        """Raise the fused `z_scores` of the valid candidate `rows`, if the items are documents."""
        if not self._uses_feedback:
            return
        for scores, query_rows, mask in zip(z_scores, rows, is_valid, strict=True):
            scores[mask] += _compute_feedback(self._scope.snapshot, query_rows[mask], scores[mask])

    def compute_moments(self) -> Floats:
        """Return `(2, n_queries, 1)`: the means and spreads of `FusedFeatures`."""
        moments = [
            _compute_moments(self._scope.snapshot, relevance, relevance.find_top(REFERENCE_K))
            for relevance in self._relevances
        ]
        return np.array(moments).T[:, :, None]

    @cached_property
    def _dense_scores(self) -> Floats:
        from fusedindex.lexical.bm25 import to_dense_scores

        return to_dense_scores(self._relevances, self._scope.snapshot.row_count)


def _score_text(
    snapshot: Snapshot, extractor: TextExtractor, bm25: Bm25, string: str, is_free_text: bool
) -> RowScores:
    query = extractor.parse_query(string)
    relevance = bm25.score_query(query)
    if is_free_text and query.has_identifier:
        _rerank_near_ties(snapshot, extractor, string, relevance)
    return relevance


def _rerank_near_ties(
    snapshot: Snapshot, extractor: TextExtractor, string: str, relevance: RowScores
) -> None:
    """If `string`, which has a model number, has several best hits, favour the likeliest match.

    Such a query names one item, which the scorer tells from its variants better than BM25.
    """
    rows, scores = relevance
    indices = relevance.find_top(_MAX_TIED_ROWS)
    top_scores = scores[indices]
    indices = indices[top_scores >= _TIED_SCORE_RATIO * top_scores[:1]]
    if len(indices) < 2:
        return
    text = {extractor.feature: extractor.convert_strings([string])}
    values = snapshot.parse_features(text).features
    [log_odds] = score_stored_rows(snapshot, values, rows[indices][None])
    evidence = np.maximum(log_odds - MIN_MATCH_LOG_ODDS, 0)
    scores[indices] += top_scores[0] * _SCORE_RATIO_PER_LOG_ODDS * evidence


def _add_feedback(snapshot: Snapshot, relevance: RowScores) -> None:
    """Raise the best scores of `relevance` by `lexical.feedback`."""
    rows, scores = relevance
    indices = relevance.find_top(_FEEDBACK_ROW_COUNT)
    _, spread = _compute_moments(snapshot, relevance, indices[:REFERENCE_K])
    scores[indices] += spread * _compute_feedback(snapshot, rows[indices], scores[indices] / spread)


def _compute_feedback(snapshot: Snapshot, rows: Rows, z_scores: Floats) -> Floats:
    from fusedindex.lexical.feedback import compute_feedback

    return compute_feedback(snapshot.read_codes(rows), z_scores)


def _compute_moments(
    snapshot: Snapshot, relevance: RowScores, top_indices: Rows
) -> tuple[float, float]:
    """Return the mean and the spread of the scores, of which `top_indices` are the best."""
    rows, scores = relevance
    if not (top_scores := scores[top_indices].tolist()):
        return 0.0, np.nan
    # An exact sum does not depend on the order of the rows, and so on the segments.
    reference_total = math.fsum(scores[_get_reference_mask(snapshot)[rows]].tolist())
    mean = reference_total / len(get_reference_rows(snapshot))
    top_mean = max(sum(top_scores) / REFERENCE_K, top_scores[0] / _MAX_TOP_RATIO)
    return mean, max(top_mean - mean, top_mean / 2) / _TOP_Z_SCORE


def _get_reference_mask(snapshot: Snapshot) -> Bits:
    def create_mask() -> Bits:
        mask = np.zeros(snapshot.row_count, np.bool_)
        mask[get_reference_rows(snapshot)] = True
        return mask

    return snapshot.get_cached("reference mask", create_mask)
