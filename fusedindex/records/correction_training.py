"""Fitting a `Correction` to candidate pairs, of which any number may be labelled.

Between two tables, the probabilities that competition and labels give the pairs are the targets for
their strengths, so a pair that beats its competitors is an example of a match. Labels then correct
the weights of the features and of the competition directly.
"""

import numpy as np

from fusedindex.matching.scorer import to_probabilities
from fusedindex.records.competition import (
    COMPETITION_FEATURE_COUNT,
    MatchRates,
    compute_competition,
    compute_competition_features,
    compute_discount,
    to_odds,
)
from fusedindex.records.correction import LOG_ODDS_SCALE, Correction
from fusedindex.records.logistic import fit_logistic, fit_noisy_logistic
from fusedindex.types import Bits, Floats, Rows

_NEWTON_STEPS = 3
_SAMPLE_SIZE = 6000  # pairs, for one fit
_SAMPLING_FLOOR = 0.01  # added to each pair's priority
_MAX_EFFECTIVE_MATCHES = 500  # the sample's weights are scaled down to this many matches
_SHARPENING_FACTOR = 1.25  # without labels; it moves the boundary to where pairs are few

# Predictions serve as pseudo-labels beside the true labels.
_PSEUDO_LABEL_COUNT = 1500
_PSEUDO_MATCH_COUNT = 25  # what they count as in total
_PSEUDO_LABEL_HALF_LIFE = 20  # the number of true labels at which that is halved
# These two are multiples of the number of matches.
_HARD_NEGATIVE_RANK = 2  # the lowest rank of a hard negative
_MIN_HARD_NEGATIVE_RATIO = 0.25  # how many are enough

# The precisions of the priors.
_STRENGTH_PRECISION = 2.0
_STRENGTH_BIAS_PRECISION = 0.05
_CORRECTION_PRECISION = 1.2
_CORRECTION_BIAS_PRECISION = 0.1
_SLOPE_PRECISION = 16.0
_COMPETITION_PRECISIONS = 4.0, 8.0, 8.0


class CorrectionTrainer:
    """Starts from the mixture's log-odds. Set `match_labels`, and call `run_em` to refine them.

    pairs: (n, 2) nodes.
    endpoints: those pairs, from `DistinctRecords.to_endpoints`.
    features: (n, feature_count) float32, which are centred in place.
    is_sampled: (n,), a uniform sample of all the candidates. The others are only competitors,
        unless they are labelled.
    sides: for each side, endpoints whose candidates are all in `pairs`.
    match_rates: None if the pairs do not compete.

    The attribute `match_labels` is (n,), 1 or 0 where labelled and otherwise NaN, and `query_count`
    the number of labels from active learning. `log_odds` and `probabilities` are the predictions.
    """

    def __init__(
        self,
        pairs: Rows,
        endpoints: Rows,
        features: Floats,
        is_sampled: Bits,
        sides: list[Rows],
        match_rates: MatchRates | None,
    ) -> None:
        self.pairs = pairs
        self.is_sampled = is_sampled
        self.match_labels = np.full(len(pairs), np.nan)
        self.query_count = 0
        self._endpoints = endpoints
        self._sides = sides
        self._is_bipartite = match_rates is not None
        self._match_rates = match_rates or MatchRates(np.zeros(2), np.ones(2))
        self._uniform_draws = np.random.default_rng(0).random(len(pairs))
        self._mean = _center_features(features)
        self.features = features
        self._prior_mean = np.zeros(len(self._mean) + 1)
        self._prior_mean[-2:] = LOG_ODDS_SCALE, LOG_ODDS_SCALE * self._mean[-1]
        self._strength_coefficients: Floats = self._prior_mean

    def _compute_scores(self, coefficients: Floats) -> Floats:
        weights, bias = coefficients[:-1].astype(np.float32), np.float32(coefficients[-1])
        return np.asarray(self.features @ weights + bias)

    def _build_design(self, indices: Rows, *extra_columns: Floats) -> Floats:
        columns = [self.features[indices], np.ones(len(indices)), *extra_columns]
        return np.column_stack(columns).astype(np.float32)

    def run_em(self, round_count: int) -> None:
        """Update the predictions, and then refit and update them `round_count` times."""
        self._run_expectation()
        has_labels = np.isfinite(self.match_labels).any()
        for _ in range(round_count if self._is_bipartite else 0):
            self._run_maximization(bool(has_labels))
            self._run_expectation()

    def _run_maximization(self, has_labels: bool) -> None:
        indices, weights = self._sample_pairs(
            self.probabilities + to_probabilities(self._strengths)
        )
        weights *= min(
            _MAX_EFFECTIVE_MATCHES / max(float(self.probabilities @ self.is_sampled), 1), 1
        )
        if has_labels:
            targets = self.probabilities[indices]
        else:
            targets = to_probabilities(_SHARPENING_FACTOR * self.log_odds[indices])
        precision = np.r_[np.full(len(self._mean), _STRENGTH_PRECISION), _STRENGTH_BIAS_PRECISION]
        self._strength_coefficients = fit_logistic(
            self._build_design(indices),
            targets,
            weights,
            (self._prior_mean, precision),
            self._strength_coefficients,
            _NEWTON_STEPS,
        )

    def _sample_pairs(self, priorities: Floats, count: int = _SAMPLE_SIZE) -> tuple[Rows, Floats]:
        """Return the indices of about `count` pairs drawn by `priorities`, and their weights."""
        rates = (priorities + _SAMPLING_FLOOR) * self.is_sampled
        rates *= count / (rates.sum() + 1)
        rates[self.match_labels == 1] = 1
        indices = np.flatnonzero(self._uniform_draws < rates)
        return indices, 1 / np.minimum(rates[indices], 1)

    def _run_expectation(self) -> None:
        is_labelled = np.isfinite(self.match_labels)
        rates = self._applied_rates = self._match_rates
        self._strengths = self._compute_scores(self._strength_coefficients)
        self._base_coefficients = self._strength_coefficients.copy()
        self._base_coefficients[-1] += rates.bias
        self._competition_weights = -np.eye(COMPETITION_FEATURE_COUNT)[0] * self._is_bipartite
        log_odds = self._strengths + rates.bias
        competition: Floats = np.zeros((COMPETITION_FEATURE_COUNT, len(log_odds)))
        if self._is_bipartite:
            competition = compute_competition_features(
                compute_competition(
                    self._endpoints, log_odds, self.match_labels, rates.extra_match_odds
                )
            )
            log_odds = log_odds - competition[0]
        if is_labelled.any():
            labelled = np.flatnonzero(is_labelled)
            self._fit_label_correction(labelled, competition, to_probabilities(log_odds))
            base_log_odds = self._compute_scores(self._base_coefficients)
            log_odds = base_log_odds + self._competition_weights @ competition
        self.log_odds = log_odds
        self.probabilities = np.where(is_labelled, self.match_labels, to_probabilities(log_odds))
        if self._is_bipartite:
            self._match_rates = MatchRates.from_probabilities(
                self._endpoints, self.probabilities, self._sides
            )

    def _compute_pseudo_label_weight(self, labelled: Rows, predicted: Floats) -> float:
        """Return the weight of a `predicted` probability, where each of the `labelled` pairs has 1.

        Together the predictions count as a few labels, so that one wrong label does not overturn
        them. Each counts in full if the labels have no hard negatives to locate the threshold.
        """
        base_weight = _PSEUDO_MATCH_COUNT / (predicted @ self.is_sampled + _PSEUDO_MATCH_COUNT)
        labels = self.match_labels[labelled]
        rank = min(
            int(_HARD_NEGATIVE_RANK * max(predicted.sum(), labels.sum())), len(predicted) - 1
        )
        is_hard = self._strengths[labelled] >= -np.partition(-self._strengths, rank)[rank]
        hard_count = np.count_nonzero(is_hard & (labels == 0)) + self.query_count
        shortfall = 1 - hard_count / (_MIN_HARD_NEGATIVE_RATIO * labels.sum() + 1e-9)
        decay = 1 + (len(labelled) / _PSEUDO_LABEL_HALF_LIFE) ** 3
        return float(max(shortfall, base_weight / decay))

    def _fit_label_correction(self, labelled: Rows, competition: Floats, predicted: Floats) -> None:
        """Refit the base and competition weights to the `labelled` pairs and to pseudo-labels."""
        sampled, sample_weights = self._sample_pairs(predicted, _PSEUDO_LABEL_COUNT)
        is_unlabelled = np.isnan(self.match_labels[sampled])
        sampled, sample_weights = sampled[is_unlabelled], sample_weights[is_unlabelled]
        pseudo_label_weight = self._compute_pseudo_label_weight(labelled, predicted)
        indices = np.r_[labelled, sampled]
        targets = np.r_[self.match_labels[labelled], predicted[sampled]]
        weights = np.r_[np.ones(len(labelled)), pseudo_label_weight * sample_weights]

        # The columns are the features, a bias, the strength and the competition features.
        design = self._build_design(indices, self._strengths[indices], *competition[:, indices])
        size = len(self._strength_coefficients)
        mean = np.r_[np.zeros(size - 1), self._applied_rates.bias, 1, self._competition_weights]
        precision = np.r_[
            np.full(size - 1, _CORRECTION_PRECISION),
            _CORRECTION_BIAS_PRECISION,
            _SLOPE_PRECISION,
            _COMPETITION_PRECISIONS,
        ]
        fitted = fit_noisy_logistic(design, targets, weights, (mean, precision))
        self._base_coefficients = fitted[:size] + fitted[size] * self._strength_coefficients
        self._competition_weights = fitted[size + 1 :]

    def build_correction(self) -> Correction:
        """Return the current fit, as a model of features that are not centred."""
        coefficients = np.array([self._strength_coefficients, self._base_coefficients])
        coefficients[0, -1] += self._applied_rates.bias
        coefficients[:, -1] -= coefficients[:, :-1] @ self._mean
        return Correction(
            coefficients,
            self._mean,
            self._competition_weights,
            self._applied_rates.extra_match_odds,
            self._fit_single_query_weights(),
        )

    def _fit_single_query_weights(self) -> Floats:
        """Return the weights that best predict `probabilities` from one query's candidates."""
        strengths = self._strengths + self._applied_rates.bias
        base_log_odds = self._compute_scores(self._base_coefficients)
        odds, queries = to_odds(strengths), self._endpoints[:, 0]
        competing_odds = np.bincount(queries, odds)[queries] - odds
        extra_match_odds = self._applied_rates.extra_match_odds[0]
        competition = np.log(compute_discount(competing_odds, extra_match_odds))
        indices, weights = self._sample_pairs(self.probabilities + to_probabilities(strengths))
        design = np.c_[base_log_odds[indices], competition[indices], np.ones(len(indices))]
        mean = np.array([1, min(self._competition_weights[0], 0), 0])
        precision = np.array([_SLOPE_PRECISION, _SLOPE_PRECISION, 1])
        fitted = fit_logistic(design, self.probabilities[indices], weights, (mean, precision))
        return fitted.clip([0.1, -np.inf, -np.inf], [np.inf, 0, np.inf])


def _center_features(features: Floats) -> Floats:
    """Impute NaN and subtract the column means in place, and return those means as float64."""
    for column in np.flatnonzero(np.isnan(features.sum(axis=0))):  # some items lack the vector
        known = np.ma.masked_invalid(features[:, column])
        features[:, column] = known.filled(known.mean() if known.count() else 0)
    mean = features.mean(axis=0, dtype=np.float64) if len(features) else np.zeros(features.shape[1])
    features -= mean.astype(np.float32)
    return np.asarray(mean)
