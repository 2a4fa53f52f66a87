"""The linkage model, and its application to pairs of records."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusedindex.records.batches import PairBatch
from fusedindex.records.comparison import Comparisons
from fusedindex.records.correction import (
    Correction,
    compute_mixture_features,
    count_mixture_features,
)
from fusedindex.records.mixture import (
    MATCH,
    NEGLIGIBLE_LOG_ODDS,
    Evidence,
    MixtureModel,
    to_match_log_odds,
)
from fusedindex.records.overlap import TextQuantizer
from fusedindex.types import Floats, Rows

_QUERY_MATCH_RATE = 0.3
_MAX_GROWTH = 2  # beyond it, words that the model takes for rare may be common


@dataclass(frozen=True, eq=False)
class LinkageModel:
    """The probability that two records match.

    correction: None for one table without labels.
    record_count: the number of records that it was fitted to.
    links_two_tables: whether its pairs have one record of each of two tables.
    """

    mixture: MixtureModel
    correction: Correction | None
    record_count: int
    links_two_tables: bool

    @property
    def uses_overlap(self) -> bool:
        """Whether the correction has overlap features, before those of the mixture."""
        mixture_count = count_mixture_features(len(self.mixture.level_weights))
        return self.correction is not None and len(self.correction.mean) > mixture_count

    def can_deduplicate(self, record_count: int) -> bool:
        """Return whether the model applies within its table, which now has `record_count` rows."""
        return not self.links_two_tables and record_count <= _MAX_GROWTH * self.record_count

    def scale_priors(self, record_count: int) -> LinkageModel:
        """Return the model for a table that has grown to `record_count` records."""
        shift = np.log(max(record_count / max(self.record_count, 1), 1))
        return replace(
            self, mixture=replace(self.mixture, log_priors=self.mixture.log_priors - shift)
        )

    @cached_property
    def query_mixture(self) -> MixtureModel:
        """The mixture for a query, which may well have a match even if no stored record has one."""
        if self.correction is not None:
            return self.mixture
        log_priors = self.mixture.log_priors.copy()
        query_log_prior = np.log(_QUERY_MATCH_RATE / max(self.record_count, 1))
        log_priors[MATCH] = max(log_priors[MATCH], query_log_prior)
        return replace(self.mixture, log_priors=log_priors)


class Assessment(NamedTuple):
    """What the mixture says of some pairs. Each array has the pairs as its last axis."""

    comparisons: Comparisons
    evidence: Evidence
    class_log_odds: Floats

    @staticmethod
    def from_comparisons(comparisons: Comparisons, mixture: MixtureModel) -> Assessment:
        evidence = mixture.compute_evidence(comparisons)
        return Assessment(comparisons, evidence, mixture.compute_class_log_odds(evidence))

    def take_pairs(self, indices: Rows) -> Assessment:
        return Assessment(
            self.comparisons.take_pairs(indices),
            Evidence(*(weights.take(indices, axis=-1) for weights in self.evidence)),
            self.class_log_odds.take(indices, axis=-1),
        )


@dataclass(frozen=True, eq=False)
class PairScorer:
    """Applies `model` to batches of pairs. Its overlap features are those of `quantizer`."""

    model: LinkageModel
    quantizer: TextQuantizer

    def assess_pairs(self, batch: PairBatch) -> Assessment:
        mixture = self.model.mixture
        return Assessment.from_comparisons(batch.compare_pairs(mixture.comparator), mixture)

    def compute_features(
        self, batch: PairBatch, assessment: Assessment, uses_overlap: bool
    ) -> Floats:
        """Return the (n, feature_count) inputs of a correction."""
        features = compute_mixture_features(*assessment)
        if uses_overlap:
            features = np.vstack([batch.compute_overlap(self.quantizer), features])
        return features.T

    def compute_scores(self, batch: PairBatch, assessment: Assessment) -> Floats:
        """Return (2, n) float32: the strength of each pair, and its base log-odds."""
        scores = np.tile(to_match_log_odds(assessment.class_log_odds), (2, 1))
        correction = self.model.correction
        indices = np.flatnonzero(assessment.class_log_odds.max(axis=0) > NEGLIGIBLE_LOG_ODDS)
        if correction is not None and len(indices):
            features = self.compute_features(
                batch.take_pairs(indices), assessment.take_pairs(indices), self.model.uses_overlap
            )
            scores[:, indices] = correction.compute_scores(features)
        return scores
