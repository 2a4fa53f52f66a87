"""The candidates of a fused search: those of the code, of single features, and of clicks."""

from functools import cached_property

import numpy as np

from fusedindex.items.clicks import ClickSignals
from fusedindex.items.fused_features import FusedFeatures
from fusedindex.items.fusion_plan import FusionPlan
from fusedindex.items.paging import NO_ROW, mark_repeats
from fusedindex.items.reranking import count_candidates
from fusedindex.items.scope import SearchScope
from fusedindex.items.signals import FeatureSignal, Queries, get_reference_rows
from fusedindex.types import Bits, Rows

_MIN_SHARE_FOR_CANDIDATES = 0.15  # a feature with less relies on the code and on the others
_MAX_BIT_SHORTFALL = 1.25  # a feature's share of the score over that of the bits, if those suffice
_MIN_FEATURE_CANDIDATES = 200
_TEXT_MATCH_CANDIDATES_PER_HIT = 2  # which the match model scores beside those of the code


class CandidateFinder:
    """Finds the candidates of a block of queries, for the stages up to `last_depth`.

    sources: the features that find candidates of their own, beside those of the code.
    """

    def __init__(
        self,
        scope: SearchScope,
        queries: Queries,
        plan: FusionPlan,
        features: FusedFeatures,
        clicks: ClickSignals | None,
        recall: float | None,
        last_depth: int,
    ) -> None:
        self._scope = scope
        self._queries = queries
        self._plan = plan
        self._features = features
        self._clicks = clicks
        self._recall = recall
        self._last_depth = last_depth
        self.sources = self._select_sources()

    def find_match_rows(self, depth: int) -> Rows:
        """Return the distinct rows that the match model would score, as many for each query."""
        queries, count = self._queries, count_code_candidates(self._scope, depth)
        if not self._plan.uses_code:
            return np.empty((len(queries.codes), 0), np.int64)
        if self._recall is None and depth <= self._last_depth:
            rows = self._nearest_rows[:, :count]
        else:
            _, rows = queries.scan_codes(self._scope.scanner, queries.codes, count, self._recall)
        if self._features.text is None:
            return rows
        text_rows = self._features.text.find_rows(_TEXT_MATCH_CANDIDATES_PER_HIT * depth)
        both = np.hstack([text_rows, rows])
        columns = np.argsort((both == NO_ROW) | mark_repeats(both), axis=1, kind="stable")
        return np.take_along_axis(both, columns[:, : rows.shape[1]], 1)

    def add_other_rows(self, match_rows: Rows, depth: int) -> tuple[Rows, Bits]:
        """Return `match_rows` followed by the other distinct candidates, and which are valid.

        A query that has fewer than others is padded with a live row.
        """
        lists, count = [match_rows], count_code_candidates(self._scope, depth)
        if not self._plan.uses_code or count < self._scope.count:
            feature_count = min(max(count, _MIN_FEATURE_CANDIDATES), self._scope.count)
            lists += [signal.find_rows(feature_count) for signal in self.sources]
            if self._clicks:
                lists.append(self._clicks.find_rows(count))
        rows = np.concatenate(lists, axis=1)
        is_valid = rows != NO_ROW
        if len(lists) > 1:
            is_valid &= ~mark_repeats(rows)
        text = self._features.text
        if text and len(self._features.signals) == 1 and self._queries.rows is None:
            is_valid &= text.has_words[:, None]
        if is_valid.all():
            return rows, is_valid
        # Move the valid ones to the front, so that few others need to be scored.
        counts = is_valid.sum(axis=1, keepdims=True)
        is_filled = np.arange(counts.max()) < counts
        merged = np.full(is_filled.shape, get_reference_rows(self._scope.snapshot)[0])
        merged[is_filled] = rows[is_valid]
        return merged, is_filled

    def _select_sources(self) -> list[FeatureSignal]:
        snapshot, weights = self._scope.snapshot, self._plan.weights
        shares = weights.compute_shares()
        min_share = _MIN_SHARE_FOR_CANDIDATES
        if not self._plan.uses_code:
            min_share = min(min_share, max(shares.values(), default=0))
        bit_counts = {}
        # An application's code, and one that a scorer was fitted to, is made to find matches.
        is_fused_code = snapshot.description is None and snapshot.scorer.weights is None
        if is_fused_code and not self._features.are_all_unstructured:
            bit_counts = snapshot.trained_model.summary["bits_per_feature"]
        return [
            signal
            for name, signal in self._features.signals.items()
            if signal is self._features.text
            or (name in weights.unstructured and not bit_counts)
            or shares[name]
            >= max(min_share, _MAX_BIT_SHORTFALL * bit_counts.get(name, 0) / snapshot.n_bits)
        ]

    @cached_property
    def _nearest_rows(self) -> Rows:
        """The exact scan for the last stage, whose first rows are those of the other stages."""
        queries, count = self._queries, count_code_candidates(self._scope, self._last_depth)
        return queries.scan_codes(self._scope.scanner, queries.codes, count, None)[1]


def count_code_candidates(scope: SearchScope, depth: int) -> int:
    return count_candidates(scope.snapshot.scorer, depth, scope.count)
