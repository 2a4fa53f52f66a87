"""The log-odds of pairs of records as a sum of a prior, column weights and context."""

from typing import NamedTuple

import numpy as np

from fusedindex.records.batches import PairBatch
from fusedindex.records.correction import (
    LOG_ODDS_SCALE,
    Correction,
    compute_mixture_features,
    count_mixture_features,
)
from fusedindex.records.kernels import levels as level
from fusedindex.records.mixture import MATCH, NEGLIGIBLE_LOG_ODDS
from fusedindex.records.model import Assessment, PairScorer
from fusedindex.types import Floats


class Explanation(NamedTuple):
    """The terms of the log-odds of some pairs, in nats. All arrays are float64.

    priors: (pair_count,), the log-odds that a random pair of the same two sources matches.
    weights: (column_count, pair_count), 0 where a value is missing. The columns are the fields of
        the records' description, followed by their vector features.
    context: (pair_count,), all that belongs to no column: the related classes, competition, the
        overlap of the whole records, and the rest of the correction.
    """

    priors: Floats
    weights: Floats
    context: Floats

    @property
    def log_odds(self) -> Floats:
        return np.asarray(self.priors + self.weights.sum(axis=0) + self.context)


def explain_pairs(
    scorer: PairScorer, batch: PairBatch, log_odds: Floats | None = None
) -> Explanation:
    """Decompose the log-odds of the n pairs of `batch`, each with its lower node first.

    log_odds: (n,), those of `ScoredPairs`, which include competition. A pair whose entry is not
        finite, as for a label, is scored without competition. By default all are.
    """
    assessment = scorer.assess_pairs(batch)
    totals = scorer.compute_scores(batch, assessment)[1].astype(np.float64)
    if log_odds is not None:
        totals = np.where(np.isfinite(log_odds), log_odds, totals)

    weights = assessment.evidence.weights.astype(np.float64)
    if scorer.model.correction is not None:
        is_corrected = assessment.class_log_odds.max(axis=0) > NEGLIGIBLE_LOG_ODDS
        corrected = _compute_corrected_weights(scorer.model.correction, assessment)
        weights = np.where(is_corrected, corrected, weights)
    priors = scorer.model.mixture.log_priors[MATCH] + assessment.evidence.source_weights
    return Explanation(priors, weights, totals - priors - weights.sum(axis=0))


def _compute_corrected_weights(correction: Correction, assessment: Assessment) -> Floats:
    """Return what each column adds to the base log-odds of `correction`, against being missing.

    A column counts through its own features, and through the log-odds of the mixture.
    """
    column_count, pair_count = assessment.evidence.weights.shape
    feature_count = count_mixture_features(column_count)
    coefficients = correction.coefficients[1, -1 - feature_count : -1]
    terms = coefficients[:, None] * compute_mixture_features(*assessment)

    # The features begin with one block of all columns for each kind, of which "missing" is last.
    block_count = count_mixture_features(1) - count_mixture_features(0)
    shape = block_count, column_count
    column_terms = terms[: block_count * column_count].reshape(*shape, pair_count).sum(axis=0)
    missing_terms = coefficients[: block_count * column_count].reshape(shape)[-1]
    mixture_terms = coefficients[-1] / LOG_ODDS_SCALE * assessment.evidence.weights
    is_missing = assessment.comparisons.levels == level.MISSING
    return np.where(is_missing, 0, mixture_terms + column_terms - missing_terms[:, None])
