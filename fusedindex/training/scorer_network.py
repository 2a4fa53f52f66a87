"""Fitting the scorer's networks to labelled pairs of a query and a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from fusedindex.matching.scorer import (
    KnownClassExpert,
    ScorerWeights,
    standardize_comparisons,
    to_probabilities,
)
from fusedindex.types import Array, Bits, Floats

# The network.
HIDDEN_UNIT_COUNT = 8
WEIGHT_PENALTY = 1.0
BIAS_PENALTY = 0.01
MAX_INITIAL_WEIGHT = 0.2
MAX_ITERATIONS = 150
EFFECTIVE_MATCHES_PER_QUERY = 3  # a query's candidates are not independent evidence

# Among classes.
MAX_CLASS_PAIR_COUNT = 50_000
UNSEEN_QUERY_WEIGHT = (
    3.0  # in the network that a `KnownClassExpert` leaves the uncertain queries to
)
# The gate is a steeper function of the log-likelihood ratio of an unseen class than the posterior
# is. So where margins do not tell unseen classes apart, the expert scores every query.
GATE_STEEPNESS = 4.0
GATE_THRESHOLD = 0.625


class _ClassOddsPrior(NamedTuple):
    """How far the log-odds of a common class dominate the other comparison features.

    min_weight: of those log-odds, which is 1 if they are calibrated. Without this linear term,
        saturated hidden units could leave distant candidates unordered.
    other_penalty: replaces `WEIGHT_PENALTY` for the other features.
    """

    min_weight: float
    other_penalty: float


# Items of unseen classes are found only by the other features.
OPEN_SET_PRIOR = _ClassOddsPrior(min_weight=0.1, other_penalty=30.0)
CLOSED_SET_PRIOR = _ClassOddsPrior(min_weight=0.7, other_penalty=3000.0)


@dataclass(frozen=True)
class Examples:
    """Labelled pairs of a query and a candidate.

    comparison_features: (n_pairs, n_features). The other arrays are (n_pairs,).
    query_shares: 1 / the number of its query's matches for a match, and otherwise 0.
    is_unseen: whether the code was fitted without the query's class.
    margins: the query's `ClassDecoder.compute_margins`, or 0 without a decoder.
    """

    comparison_features: Floats
    query_shares: Floats
    weights: Floats
    is_unseen: Bits
    margins: Floats

    @staticmethod
    def from_chunks(chunks: Sequence[Examples]) -> Examples:
        names = [field.name for field in fields(Examples)]
        return Examples(*(np.concatenate([getattr(c, name) for c in chunks]) for name in names))

    @property
    def is_match(self) -> Bits:
        return self.query_shares > 0

    @property
    def positive_query_count(self) -> int:
        """The number of queries with a match among their candidates."""
        return round(float(self.query_shares.sum()))

    def select_pairs(self, mask: Bits) -> Examples:
        return Examples(*(getattr(self, field.name)[mask] for field in fields(self)))


def fit_class_networks(
    examples: Examples, is_closed_set: bool, rng: np.random.Generator
) -> tuple[ScorerWeights, KnownClassExpert | None]:
    """Return a scorer's weights and, if `examples` has both seen and unseen classes, its expert.

    The last similarity of `examples` must be the log-odds of a common class.
    """
    fraction = min(1, MAX_CLASS_PAIR_COUNT / len(examples.weights))
    examples = replace(examples, query_shares=examples.query_shares / fraction)
    examples = examples.select_pairs(rng.random(len(examples.weights)) < fraction)
    seen_examples = examples.select_pairs(~examples.is_unseen)
    if not examples.is_unseen.any() or not seen_examples.positive_query_count:
        prior = CLOSED_SET_PRIOR if is_closed_set else OPEN_SET_PRIOR
        return fit_network(examples, rng, prior), None
    expert = KnownClassExpert(
        fit_network(seen_examples, rng, CLOSED_SET_PRIOR), *_fit_gate(examples)
    )
    weights = examples.weights * np.where(examples.is_unseen, UNSEEN_QUERY_WEIGHT, 1)
    return fit_network(replace(examples, weights=weights), rng, OPEN_SET_PRIOR), expert


def _fit_gate(examples: Examples) -> tuple[float, float]:
    """Return the slope and bias of the gate, from a class-balanced logistic regression."""
    is_unseen = examples.is_unseen
    mean, spread = float(examples.margins.mean()), float(examples.margins.std()) + 1e-6
    inputs = np.c_[(examples.margins - mean) / spread, np.ones(len(is_unseen))]
    signs = np.where(is_unseen, -1, 1)
    weights = 0.5 / np.where(is_unseen, is_unseen.sum(), (~is_unseen).sum())
    penalty = WEIGHT_PENALTY / examples.positive_query_count

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        logits = signs * (inputs @ parameters)
        loss = weights @ np.logaddexp(0, -logits) + penalty * (parameters @ parameters) / 2
        gradient = penalty * parameters - (weights * signs * to_probabilities(-logits)) @ inputs
        return float(loss), gradient

    result = minimize(compute_loss, np.zeros(2), jac=True, bounds=[(0, None), (None, None)])
    slope, bias = result.x[0] / spread, result.x[1] - result.x[0] * mean / spread
    return float(GATE_STEEPNESS * slope), float(GATE_STEEPNESS * (bias + GATE_THRESHOLD))


def fit_network(
    examples: Examples, rng: np.random.Generator, prior: _ClassOddsPrior | None = None
) -> ScorerWeights:
    """Minimize the penalized cross-entropy on `examples`, monotonically in every similarity.

    prior: given if the last similarity is the log-odds of a common class.
    """
    features, is_match = examples.comparison_features, examples.is_match
    match_weight = float(examples.weights @ is_match)
    effective_match_count = EFFECTIVE_MATCHES_PER_QUERY * examples.positive_query_count
    weights = examples.weights * (effective_match_count / max(match_weight, 1))

    finite_features = np.ma.masked_invalid(features)
    mean = finite_features.mean(axis=0).filled(0)
    spread = finite_features.std(axis=0).filled(0) + 1e-3
    # (n_features + 1, n_pairs), with a constant last row for the biases.
    inputs = np.vstack(
        [standardize_comparisons(features, mean, spread).T, np.ones(len(features))],
        dtype=np.float32,
    )
    input_count = len(inputs)
    is_bias = _mark_input_parameters(input_count, -1)
    # Only the last comparison feature is not a similarity, so its weights may be negative.
    is_unbounded = is_bias | _mark_input_parameters(input_count, -2)
    penalties = np.where(is_bias, BIAS_PENALTY, WEIGHT_PENALTY)
    lower_bounds = np.where(is_unbounded, -np.inf, 0)
    if prior is not None:
        lower_bounds[input_count - 3] = prior.min_weight * spread[-2]
        is_secondary = ~is_bias & ~_mark_input_parameters(input_count, -3)
        is_secondary[-HIDDEN_UNIT_COUNT:] = False
        penalties[is_secondary] = prior.other_penalty

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        linear, hidden, output = _split_parameters(parameters.astype(np.float32), input_count)
        activations = np.tanh(hidden.T @ inputs)
        logits = linear @ inputs + output @ activations
        errors = (weights * (to_probabilities(logits) - is_match)).astype(np.float32)
        hidden_gradient = inputs @ (errors * (1 - activations * activations)).T * output
        gradient = np.r_[inputs @ errors, hidden_gradient.ravel(), activations @ errors]
        penalty_gradient = penalties * parameters
        losses = np.maximum(logits, 0) - is_match * logits + np.log1p(np.exp(-np.abs(logits)))
        loss = weights @ losses + penalty_gradient @ parameters / 2
        return float(loss), gradient + penalty_gradient

    initial_parameters = np.where(
        is_unbounded,
        rng.normal(0, 1, len(is_unbounded)),
        rng.uniform(0, MAX_INITIAL_WEIGHT, len(is_unbounded)),
    )
    result = minimize(
        compute_loss,
        initial_parameters,
        jac=True,
        bounds=[(float(bound), None) for bound in lower_bounds],
        options={"maxiter": MAX_ITERATIONS},
    )
    linear, hidden, output = _split_parameters(result.x, input_count)
    return ScorerWeights(mean, spread, linear[:-1], hidden, np.r_[output, linear[-1]])


def _split_parameters(parameters: Array, input_count: int) -> tuple[Array, Array, Array]:
    """Return views of the linear, hidden and output weights in the flat `parameters`."""
    hidden = parameters[input_count:-HIDDEN_UNIT_COUNT].reshape(input_count, HIDDEN_UNIT_COUNT)
    return parameters[:input_count], hidden, parameters[-HIDDEN_UNIT_COUNT:]


def _mark_input_parameters(input_count: int, input_index: int) -> Bits:
    """Mark the flat parameters that multiply the input at `input_index`."""
    mask = np.zeros(input_count * (1 + HIDDEN_UNIT_COUNT) + HIDDEN_UNIT_COUNT, bool)
    linear, hidden, _ = _split_parameters(mask, input_count)
    linear[input_index] = hidden[input_index] = True
    return mask
