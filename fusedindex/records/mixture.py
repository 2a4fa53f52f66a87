"""The mixture model of pairs: a Fellegi-Sunter (1969) model with classes of related records.

A pair is a match, unrelated, or of one of two related classes (compare Winkler 1992):

- A variant differs in the identity column: a relative, or another size of a product.
- A namesake agrees in it: another branch of a firm, or another disc of the same title.

A related pair shares each other column with some probability, and otherwise agrees in it only by
chance. So a rare value that two records share shows that they are related, and the other columns
decide whether they match.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.comparison import Comparator, Comparisons
from fusedindex.records.kernels import levels as level
from fusedindex.records.source_effects import SourceEffects
from fusedindex.types import Array, Floats

# The rows of arrays by class.
MATCH = 0
VARIANT = 1
NAMESAKE = 2
CLASS_COUNT = 3

_MAX_WEIGHT = 60.0  # nats; its exponential fits a float32
_MOVE_WEIGHT = -3.5  # the logarithm of the share of duplicates whose contact details all differ

NEGLIGIBLE_LOG_ODDS = -8.0
"""A pair is dropped if the log-odds of all its classes are lower."""


class Evidence(NamedTuple):
    """Log likelihood ratios of some pairs against being unrelated. All are float32.

    weights: (column_count, pair_count), each column's for a match.
    variant_weights: (pair_count,), the identity column's for a variant.
    source_weights: (pair_count,), for a match, of the two records' sources themselves.
    """

    weights: Floats
    variant_weights: Floats
    source_weights: Floats


@dataclass(frozen=True, eq=False)
class MixtureModel:
    """All arrays are float64.

    level_weights: (column_count, LEVEL_COUNT), the log of m over u. At a level with shared
        information, that information is added, and u is only its normalization.
    variant_level_weights: (LEVEL_COUNT,), what a variant adds to those of the identity column.
    dependence: (column_count, column_count), the probability that unmatched records which agree in
        the first column agree in the second for that reason.
    sharing: (CLASS_COUNT - 1, column_count), the probability that a related pair shares a column.
    log_priors: (CLASS_COUNT,), the log-odds of each class against being unrelated.
    source_effects: None unless the table has several sources.
    """

    comparator: Comparator
    level_weights: Floats
    variant_level_weights: Floats
    dependence: Floats
    sharing: Floats
    log_priors: Floats
    source_effects: SourceEffects | None = None

    def compute_evidence(self, comparisons: Comparisons) -> Evidence:
        levels = comparisons.levels
        weights = comparisons.information.copy()
        for column, level_weights in enumerate(self.level_weights.astype(np.float32)):
            weights[column] += level_weights.take(levels[column])
        identity = self.comparator.profile.identity
        variant_offsets = self.variant_level_weights.astype(np.float32).take(levels[identity])
        source_weights = np.zeros(levels.shape[1], np.float32)
        if (effects := self.source_effects) is not None:
            source_pairs = comparisons.source_pairs
            offsets = effects.level_offsets[np.arange(len(levels))[:, None], source_pairs, levels]
            weights += offsets
            variant_offsets -= offsets[identity]
            source_weights += effects.prior_offsets[source_pairs]
        weights[(levels == level.ELSEWHERE) & (weights < 0)] = 0
        weights = self._discount_dependent_columns(np.minimum(weights, _MAX_WEIGHT), levels)
        self._count_move_once(weights)
        return Evidence(weights, weights[identity] + variant_offsets, source_weights)

    def _count_move_once(self, weights: Floats) -> None:
        """Scale down the negative `weights` of contact details, to those of a single move."""
        columns = self.comparator.profile.contact_columns
        if len(columns):
            negative = weights[columns].clip(max=0)
            total = negative.sum(axis=0, dtype=np.float64).astype(np.float32)
            weights[columns] -= negative * (1 - _MOVE_WEIGHT / np.minimum(total, _MOVE_WEIGHT))

    def _discount_dependent_columns(self, weights: Floats, levels: Array) -> Floats:
        """Return `weights`, each positive one reduced as far as a greater one predicts it."""
        discounted = weights.copy()
        for column in np.flatnonzero(self.dependence.any(axis=0)):
            indices = np.flatnonzero(weights[column] > 0)
            column_weights = weights[column].take(indices)
            predicted = np.zeros(len(indices), np.float32)
            for other in np.flatnonzero(self.dependence[:, column]):
                other_weights = weights[other].take(indices)
                is_greater = (
                    other_weights >= column_weights
                    if other < column
                    else other_weights > column_weights
                )
                is_predictor = is_greater & level.IS_OVERLAP.take(levels[other].take(indices))
                dependence = np.float32(self.dependence[other, column])
                np.maximum(predicted, dependence * is_predictor, out=predicted)
            discounted[column, indices] = -np.log(
                predicted + (1 - predicted) * np.exp(-column_weights)
            )
        return discounted

    def compute_class_log_odds(self, evidence: Evidence) -> Floats:
        """Return (CLASS_COUNT, pair_count) float32: of each class, against being unrelated."""
        identity = self.comparator.profile.identity
        # Sums in float64 depend neither on the order of the columns nor on the batch.
        log_odds = np.zeros((CLASS_COUNT, len(evidence.variant_weights))) + self.log_priors[:, None]
        log_odds[MATCH] += evidence.source_weights
        log_odds[VARIANT] += evidence.variant_weights
        log_odds[NAMESAKE] += evidence.weights[identity]
        for column, weights in enumerate(evidence.weights):
            log_odds[MATCH] += weights
            if column != identity and weights.any():
                sharing = self.sharing[:, column, None].astype(np.float32)
                log_odds[VARIANT:] += np.log(sharing * np.exp(weights) + (1 - sharing))
        return log_odds.astype(np.float32)

    def predict_class_log_odds(self, comparisons: Comparisons) -> Floats:
        return self.compute_class_log_odds(self.compute_evidence(comparisons))

    def predict_log_odds(self, comparisons: Comparisons) -> Floats:
        """Return the (pair_count,) log-odds of a match."""
        return to_match_log_odds(self.predict_class_log_odds(comparisons))


def _compute_non_match_log_odds(class_log_odds: Floats) -> Floats:
    """Return the log-odds of being related or unrelated, against being unrelated."""
    largest = class_log_odds[VARIANT:].max(axis=0).clip(0)
    total = np.exp(-largest) + np.exp(class_log_odds[VARIANT:] - largest).sum(axis=0)
    return np.asarray(largest + np.log(total))


def compute_posteriors(class_log_odds: Floats, context: Floats | float) -> Floats:
    """Return (CLASS_COUNT, n) probabilities, with `context` added to the log-odds of a match."""
    non_match_log_odds = _compute_non_match_log_odds(class_log_odds)
    matches = to_probabilities(class_log_odds[MATCH] - non_match_log_odds + context)
    related = np.exp(class_log_odds[VARIANT:] - non_match_log_odds) * (1 - matches)
    return np.vstack([matches, related])


def to_match_log_odds(class_log_odds: Floats) -> Floats:
    """Return the log-odds of a match against all other classes."""
    return np.asarray(class_log_odds[MATCH] - _compute_non_match_log_odds(class_log_odds))
