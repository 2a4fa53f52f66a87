"""Standardizing the scores of a block of queries by each feature, and combining them."""

import math

import numpy as np

from fusedindex.items.fusion_plan import FusionPlan
from fusedindex.items.scope import SearchScope
from fusedindex.items.signals import FeatureSignal, Queries
from fusedindex.items.text import get_text_extractor
from fusedindex.items.text_signal import TextSignal
from fusedindex.items.vector_signal import VectorSignal, compute_cosine_moments
from fusedindex.types import Floats, Rows

_OUTLIER_MARGIN = 1.0  # z-scores, around sqrt(2 ln n): lower if no feature is a better guide
_OUTLIER_WEIGHT = 8.0
_MAX_SQUARED_COSINE = 0.99


class FusedFeatures:
    """The features of `plan`. Arrays have them on their first axis, in the order of `signals`.

    text: the one of `signals` that is text, if any.
    means, spreads: `(n_features, n_queries, 1)`. A spread is NaN if the query lacks the feature.
    total_weights: `(n_queries, 1)`, the positive sum of the weights of a query's features.
    """

    def __init__(
        self, scope: SearchScope, queries: Queries, plan: FusionPlan, recall: float | None
    ) -> None:
        extractor = get_text_extractor(scope.snapshot.description)
        self.signals: dict[str, FeatureSignal] = {}
        self.text: TextSignal | None = None
        moments = np.empty((2, len(plan.weights.features), len(queries.codes), 1))
        vectors: dict[int, VectorSignal] = {}
        for index, name in enumerate(plan.weights.features):
            if extractor and name == extractor.feature:
                strings = extractor.list_strings(queries.values[name])
                self.text = TextSignal(scope, extractor, strings, queries.rows, not plan.uses_code)
                self.signals[name] = self.text
                moments[:, index] = self.text.compute_moments()
            else:
                self.signals[name] = vectors[index] = VectorSignal(scope, queries, name, recall)
        if vectors:
            moments[:, list(vectors)] = compute_cosine_moments(list(vectors.values()))
        self.means, self.spreads = moments

        self._snapshot = scope.snapshot
        self._unstructured = list(map(list(self.signals).index, plan.weights.unstructured))
        self._weights = np.array(list(plan.weights.features.values()), float)[:, None, None]
        self.total_weights = _replace_zeros((self._weights * np.isfinite(self.spreads)).sum(axis=0))
        factors = np.fmax(self._weights / self.spreads, 0)  # 0 in place of NaN
        self._slopes = _replace_zeros(factors.sum(axis=0))
        self._offsets = (factors * self.means).sum(axis=0)

    @property
    def are_all_unstructured(self) -> bool:
        return len(self._unstructured) == len(self.signals)

    def compute_z_scores(self, rows: Rows) -> Floats:
        """Return the z-scores of `(n_queries, n)` `rows`, NaN where either side lacks a feature."""
        z_scores = np.empty((len(self.signals), *rows.shape))
        for index, signal in enumerate(self.signals.values()):
            z_scores[index] = signal.score_rows(rows)
        z_scores -= self.means
        z_scores /= self.spreads
        return z_scores

    def average_z_scores(self, z_scores: Floats) -> Floats:
        """Return the weighted mean of the finite `z_scores` of each candidate."""
        totals = (self._weights * z_scores).sum(axis=0)
        if np.isfinite(totals).all():
            return np.asarray(totals / self.total_weights)
        is_finite = np.isfinite(z_scores)
        totals = (self._weights * np.where(is_finite, z_scores, 0)).sum(axis=0)
        return np.asarray(totals / _replace_zeros((self._weights * is_finite).sum(axis=0)))

    def score_outliers(self, z_scores: Floats) -> Floats:
        """Return by how much the unstructured `z_scores` exceed the best that noise would give."""
        if not self._unstructured:
            return np.zeros(z_scores.shape[1:])
        z_scores, spreads = z_scores[self._unstructured], self.spreads[self._unstructured]
        # Random cosines in d dimensions have the variance 1 / d, and a bounded tail.
        squares = np.minimum((np.maximum(z_scores, 0) * spreads) ** 2, _MAX_SQUARED_COSINE)
        normal_scores = np.sqrt(np.maximum(spreads**-2 - 2, 0) * -np.log1p(-squares))
        margin = -_OUTLIER_MARGIN if self.are_all_unstructured else _OUTLIER_MARGIN
        threshold = math.sqrt(2 * math.log(max(len(self._snapshot), 2))) + margin
        return np.asarray(_OUTLIER_WEIGHT * np.fmax(normal_scores - threshold, 0).sum(axis=0))

    def convert_to_similarities(self, mean_z_scores: Floats) -> Floats:
        """Return `mean_z_scores` as a weighted mean of the features' own scores, in one order."""
        return np.asarray((mean_z_scores * self.total_weights + self._offsets) / self._slopes)


def _replace_zeros(divisors: Floats) -> Floats:
    return np.asarray(divisors + (divisors == 0))
