"""The discriminative part of the linkage model, which corrects the log-odds of the mixture.

It is learned from labels, and between two tables also from competition.
"""

from dataclasses import dataclass

import numpy as np

from fusedindex.records.comparison import Comparisons
from fusedindex.records.competition import (
    compute_competition,
    compute_competition_features,
    compute_discount,
    to_odds,
)
from fusedindex.records.kernels import levels as level
from fusedindex.records.mixture import MATCH, NAMESAKE, VARIANT, Evidence, to_match_log_odds
from fusedindex.types import Floats, Rows

# Log-odds are divided by this, so that all features have about the same range.
LOG_ODDS_SCALE = 4.0
_MAX_LOG_ODDS = 40.0
_MAX_WEIGHT = 12.0
_PAIR_FEATURE_COUNT = 4
_FEATURES_PER_COLUMN = 4
_FLAG_VALUE = 1.0


def count_mixture_features(column_count: int) -> int:
    return _PAIR_FEATURE_COUNT + _FEATURES_PER_COLUMN * column_count


def compute_mixture_features(
    comparisons: Comparisons, evidence: Evidence, class_log_odds: Floats
) -> Floats:
    """Return (feature_count, pair_count) float32. The last is the scaled log-odds of a match."""
    levels = comparisons.levels
    margins = class_log_odds[MATCH] - class_log_odds[[VARIANT, NAMESAKE]]
    features = [
        evidence.weights.clip(-_MAX_WEIGHT, _MAX_WEIGHT) / LOG_ODDS_SCALE,
        (levels == level.EQUAL) * _FLAG_VALUE,
        level.IS_DISAGREEMENT[levels] * _FLAG_VALUE,
        (levels == level.MISSING) * _FLAG_VALUE,
        np.tanh(margins / LOG_ODDS_SCALE),
        np.tanh(class_log_odds[MATCH] / (2 * LOG_ODDS_SCALE)),
        to_match_log_odds(class_log_odds).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS) / LOG_ODDS_SCALE,
    ]
    return np.vstack(features, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Correction:
    """A linear model of a pair's features and its competition. All arrays are float64.

    coefficients: (2, feature_count + 1), each row with its bias last. The first gives a pair's
        strength as a competitor, and the second its base log-odds. The features are those of the
        records' overlap, if the model uses them, and then those of the mixture.
    mean: (feature_count,), which replaces a missing feature.
    competition_weights: (COMPETITION_FEATURE_COUNT,), which are 0 within one table.
    extra_match_odds: (2,), as in `MatchRates`.
    single_query_weights: (3,), for a query without other queries, the weights of the base
        log-odds, the competition, and 1.
    """

    coefficients: Floats
    mean: Floats
    competition_weights: Floats
    extra_match_odds: Floats
    single_query_weights: Floats

    @property
    def has_competition(self) -> bool:
        return bool(self.competition_weights.any())

    def compute_scores(self, features: Floats) -> Floats:
        """Return (2, ...) float32 strengths and base log-odds for (..., feature_count) `features`.

        The sums are in float64, so that their order does not affect the result.
        """
        features = np.where(np.isnan(features), self.mean, features)
        products = np.moveaxis(features @ self.coefficients[:, :-1].T, -1, 0)
        return np.asarray((products.T + self.coefficients[:, -1]).T, np.float32)

    def predict_query_log_odds(self, features: Floats) -> Floats:
        """Return (query_count, n) log-odds for each query's n candidates, which compete.

        features: (query_count, n, feature_count).
        """
        strengths, base_log_odds = self.compute_scores(features)
        odds = to_odds(strengths)
        competing_odds = odds.sum(axis=-1, keepdims=True) - odds
        competition = np.log(compute_discount(competing_odds, self.extra_match_odds[0]))
        base_weight, competition_weight, bias = self.single_query_weights
        return np.asarray(base_weight * base_log_odds + competition_weight * competition + bias)

    def predict_pair_log_odds(self, pairs: Rows, scores: Floats, match_labels: Floats) -> Floats:
        """Return the log-odds of all (n, 2) candidate `pairs`, given their (2, n) `scores`.

        match_labels: (n,) 1 or 0 where labelled, and otherwise NaN.
        """
        if not self.has_competition:
            return np.asarray(scores[1])
        if pairs.max(initial=0) > pairs.size:  # as between many sources
            pairs = np.unique(pairs, return_inverse=True)[1]
        competition = compute_competition(pairs, scores[0], match_labels, self.extra_match_odds)
        return np.asarray(
            scores[1] + self.competition_weights @ compute_competition_features(competition)
        )
