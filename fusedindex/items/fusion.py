"""Ranking the candidates of every feature by the sum of their standardized scores."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.items import signals
from fusedindex.items.clicks import ClickSignals
from fusedindex.items.fused_candidates import CandidateFinder, count_code_candidates
from fusedindex.items.fused_features import FusedFeatures
from fusedindex.items.fusion_plan import FusionPlan, MatchRole
from fusedindex.items.paging import NO_ROW, Ranking, list_depths, rank_in_stages, stack_rankings
from fusedindex.items.reranking import find_top_scores, score_stored_rows
from fusedindex.items.scope import SearchOptions, SearchScope
from fusedindex.items.signals import Queries, compute_distances
from fusedindex.items.snapshot import Snapshot
from fusedindex.items.text import TextExtractor, get_text_extractor
from fusedindex.items.text_signal import rank_text
from fusedindex.matching.scorer import to_probabilities
from fusedindex.types import Bits, Floats, Rows

# By how much a less relevant candidate ranks lower. The scorer of vectors has seen their cosines,
# but that of records has not seen BM25.
_LOG_ODDS_PER_Z_SCORE = 0.3
_LOG_ODDS_PER_TEXT_Z_SCORE = 1.5
_MIN_EQUAL_QUERY_SCORE = 0.3
_MAX_BLOCK_QUERIES = 128
_MAX_BLOCK_SCORES = 1 << 22  # queries x rows


def rank_fused(
    scope: SearchScope, queries: Queries, plan: FusionPlan, options: SearchOptions
) -> Ranking:
    """Return the first `options.offset + options.k` hits of each of `queries`."""
    k = min(options.offset + options.k, scope.count)
    if not k or not len(queries.codes):
        return _create_empty_ranking(len(queries.codes), plan)
    extractor = get_text_extractor(scope.snapshot.description)

    def rank_block(span: slice) -> Ranking:
        if extractor and _is_text_only(plan, extractor):
            return _rank_by_text(scope, queries.slice_rows(span), extractor, k)
        block = FusedBlock(scope, queries.slice_rows(span), plan, options)
        return _pad_ranking(rank_in_stages(block.rank_stage, block.is_last_stage, k), k)

    return _rank_blocks(scope, queries, rank_block)


def rank_fused_depth(
    scope: SearchScope, queries: Queries, plan: FusionPlan, options: SearchOptions, count: int
) -> Ranking:
    """Return the best `count` of the candidates for the depth `options.k`, in a single stage."""

    def rank_block(span: slice) -> Ranking:
        block = FusedBlock(scope, queries.slice_rows(span), plan, options)
        return block.rank_stage(options.k, count)

    return _rank_blocks(scope, queries, rank_block)


def _rank_blocks(
    scope: SearchScope, queries: Queries, rank_block: Callable[[slice], Ranking]
) -> Ranking:
    spans = split_queries(scope.snapshot, len(queries.codes))
    if len(spans) == 1:
        return rank_block(spans[0])
    with parallel.limit_blas_threads():
        blocks = parallel.run_jobs(rank_block, spans, scope.threads)
    return stack_rankings(blocks)


def split_queries(snapshot: Snapshot, query_count: int) -> list[slice]:
    """Return blocks of queries whose scores of all the rows fit in memory; at least one."""
    size = max(1, min(_MAX_BLOCK_QUERIES, _MAX_BLOCK_SCORES // max(snapshot.row_count, 1)))
    return [slice(start, start + size) for start in range(0, max(query_count, 1), size)]


def _is_text_only(plan: FusionPlan, extractor: TextExtractor) -> bool:
    has_other_scores = plan.weights.signals or plan.uses_code
    return list(plan.weights.features) == [extractor.feature] and not has_other_scores


def _rank_by_text(
    scope: SearchScope, queries: Queries, extractor: TextExtractor, k: int
) -> Ranking:
    strings = extractor.list_strings(queries.values[extractor.feature])
    rows, scores = np.full((len(strings), k), NO_ROW), np.zeros((len(strings), k), np.float32)
    for query, string in enumerate(strings):
        top_rows, top_scores = rank_text(scope, extractor, string, k)
        rows[query, : len(top_rows)], scores[query, : len(top_rows)] = top_rows, top_scores
    return Ranking(rows, compute_distances(scope.snapshot, queries.codes, rows), scores)


def _create_empty_ranking(query_count: int, plan: FusionPlan) -> Ranking:
    shape = query_count, 0
    scores = np.empty(shape, np.float32)
    log_odds = scores if plan.match_role is MatchRole.FIRST else None
    return Ranking(np.empty(shape, np.int64), np.empty(shape, np.int32), scores, log_odds)


class Candidates(NamedTuple):
    """The distinct candidates of a block of queries. All arrays are `(n_queries, n)`.

    rows: any live row where `is_valid` is false.
    feature_scores: z-scores, with a first axis for the features of `FusionWeights`.
    signal_scores: by the keys of its signals.
    outlier_scores: by the unstructured features.
    log_odds: NaN for a row that the scorer did not get, or None if it got none.
    """

    rows: Rows
    is_valid: Bits
    feature_scores: Floats
    signal_scores: Mapping[str, Floats]
    outlier_scores: Floats
    log_odds: Floats | None


class _ScoredCandidates(NamedTuple):
    """Candidates with their final scores. All arrays are `(n_queries, n)`.

    rows: `NO_ROW` for one that may not be a hit.
    sort_keys: float32, highest for the best.
    """

    rows: Rows
    sort_keys: Floats
    scores: Floats
    log_odds: Floats | None

    def take_first(self, count: int) -> _ScoredCandidates:
        return _ScoredCandidates._make(
            None if array is None else array[:, :count] for array in self
        )


class FusedBlock:
    """The signals of some queries, which all the stages of their ranking share."""

    def __init__(
        self, scope: SearchScope, queries: Queries, plan: FusionPlan, options: SearchOptions
    ) -> None:
        self._scope = scope
        self._snapshot = scope.snapshot
        self._queries = queries
        self._plan = plan
        self._options = options
        self._features = features = FusedFeatures(scope, queries, plan, options.recall)
        self._clicks = None
        has_click_weights = not plan.weights.signals.keys().isdisjoint(signals.CLICK_EXPONENTS)
        if has_click_weights and len(scope.snapshot.query_log):
            self._clicks = ClickSignals(scope, queries, features)
        k = min(options.offset + options.k, scope.count)
        self._last_depth = list_depths(self.is_last_stage, k)[-1]
        self._finder = CandidateFinder(
            scope, queries, plan, features, self._clicks, options.recall, self._last_depth
        )

    def is_last_stage(self, depth: int) -> bool:
        return count_code_candidates(self._scope, depth) >= self._scope.count

    def rank_stage(self, depth: int, count: int) -> Ranking:
        """Return the best `count` of the candidates for `depth` hits."""
        if depth == self._last_depth:
            scored = self._last_stage
        elif self._has_nested_stages:
            scored = self._last_stage.take_first(count_code_candidates(self._scope, depth))
        else:
            scored = self._score_stage(depth)
        order = find_top_scores(scored.sort_keys, count)
        scores = np.minimum.accumulate(scored.scores.take(order).astype(np.float32), axis=1)
        rows, log_odds = scored.rows.take(order), scored.log_odds
        if log_odds is not None:
            # A hit that neither its code nor its words propose as a match is none.
            log_odds = np.nan_to_num(log_odds.take(order), nan=-np.inf)
        distances = compute_distances(self._snapshot, self._queries.codes, rows)
        return _pad_ranking(Ranking(rows, distances, scores, log_odds), count)

    def score_candidates(self, depth: int) -> Candidates:
        """Find the candidates for `depth` hits, and compute all their signals."""
        match_rows = self._finder.find_match_rows(depth)
        rows, is_valid = self._finder.add_other_rows(match_rows, depth)
        log_odds = None
        if self._plan.match_role is not MatchRole.NONE:
            log_odds = np.full(rows.shape, np.nan, np.float32)
            if match_rows.size:
                log_odds[:, : match_rows.shape[1]] = score_stored_rows(
                    self._snapshot, self._queries.values, match_rows
                )
        feature_scores = self._features.compute_z_scores(rows)
        outlier_scores = self._features.score_outliers(feature_scores)
        signal_scores = self._score_signals(rows, log_odds)
        return Candidates(rows, is_valid, feature_scores, signal_scores, outlier_scores, log_odds)

    @cached_property
    def _last_stage(self) -> _ScoredCandidates:
        return self._score_stage(self._last_depth)

    @property
    def _has_nested_stages(self) -> bool:
        """Whether each stage's candidates are the first of the next one's, with equal scores."""
        return (
            self._plan.uses_code
            and self._plan.match_role is MatchRole.NONE
            and self._options.recall is None
            and not (self._finder.sources or self._plan.weights.signals)
        )

    def _score_stage(self, depth: int) -> _ScoredCandidates:
        features, candidates = self._features, self.score_candidates(depth)
        is_valid, log_odds = candidates.is_valid, None
        outlier_scores = self._weigh_outliers(candidates)
        z_scores = self._sum_z_scores(candidates, outlier_scores)
        scores: Floats
        sort_keys: Floats
        match self._plan.match_role:
            case MatchRole.FIRST:
                log_odds = candidates.log_odds
                assert log_odds is not None
                best = z_scores.max(axis=1, keepdims=True, where=is_valid, initial=0)
                has_text = get_text_extractor(self._snapshot.description) is not None
                slope = _LOG_ODDS_PER_TEXT_Z_SCORE if has_text else _LOG_ODDS_PER_Z_SCORE
                penalties = slope * (best - z_scores)
                sort_keys = scores = np.fmax(log_odds, signals.MIN_MATCH_LOG_ODDS) - penalties
                if (min_probability := self._options.min_probability) is not None:
                    is_valid = is_valid & (to_probabilities(log_odds) >= min_probability)
            case MatchRole.SIGNAL:
                sort_keys = scores = z_scores * features.total_weights
            case MatchRole.NONE:
                sort_keys = scores = features.convert_to_similarities(z_scores)
                if self._plan.weights.unstructured:
                    # An outlier ranks earlier, but its score stays a similarity.
                    scores = features.convert_to_similarities(z_scores - outlier_scores)
        sort_keys = np.where(is_valid, sort_keys, -np.inf).astype(np.float32)
        rows = np.where(is_valid, candidates.rows, NO_ROW)
        return _ScoredCandidates(rows, sort_keys, scores, log_odds)

    def _sum_z_scores(self, candidates: Candidates, outlier_scores: Floats) -> Floats:
        """Return the mean of the features' z-scores, plus the other signals and any feedback."""
        features = self._features
        totals = features.average_z_scores(candidates.feature_scores)
        for name, scores in candidates.signal_scores.items():
            totals += self._plan.weights.signals[name] / features.total_weights * scores
        totals += outlier_scores
        if features.text:
            features.text.add_feedback(totals, candidates.rows, candidates.is_valid)
        return totals

    def _score_signals(self, rows: Rows, log_odds: Floats | None) -> dict[str, Floats]:
        names = self._plan.weights.signals
        scores = self._clicks.score_rows(rows) if self._clicks else {}
        if signals.CODE_SIGNAL in names:
            # A random code's distance has the mean n_bits / 2 and the variance n_bits / 4.
            n_bits = self._snapshot.n_bits
            distances = compute_distances(self._snapshot, self._queries.codes, rows)
            scores[signals.CODE_SIGNAL] = (n_bits - 2.0 * distances) / n_bits**0.5
        if self._plan.match_role is MatchRole.SIGNAL:
            assert log_odds is not None
            lowest = np.fmin.reduce(log_odds, axis=1, keepdims=True, initial=0)
            scores[signals.MATCH_SIGNAL] = np.fmax(log_odds, lowest)
        return {name: values for name, values in scores.items() if name in names}

    def _weigh_outliers(self, candidates: Candidates) -> Floats:
        """Return the weighted `outlier_scores`; 0 for a logged query, whose labels decide."""
        weights, scores = self._plan.weights, candidates.outlier_scores
        if not (weights.unstructured and weights.signals):
            return scores
        weight = weights.signals.get(signals.OUTLIER_SIGNAL, 0)
        scores = scores * weight / self._features.total_weights
        if (labels := candidates.signal_scores.get(signals.EQUAL_QUERY_SIGNAL)) is not None:
            is_labelled = candidates.is_valid & (np.abs(labels) > _MIN_EQUAL_QUERY_SCORE)
            scores = scores * ~is_labelled.any(axis=1, keepdims=True)
        return scores


def _pad_ranking(ranking: Ranking, k: int) -> Ranking:
    """Return `ranking` with `k` columns."""
    if ranking.rows.shape[1] == k:
        return ranking
    padding = (0, 0), (0, k - ranking.rows.shape[1])
    return ranking.map_arrays(lambda array: np.pad(array, padding, constant_values=NO_ROW))
